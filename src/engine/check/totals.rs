//! Keeps the counts and exact sums of a check's small aggregates in its record, and adds the changes to them.
//!
//! Each of a few groups has a large share of the rows, so computing the affected ones again would read all of history.
//! With those aggregates known, the rest of the query is simply run.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::catalog::MemTable;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::functions_aggregate::count::{count_all, count_udaf};
use datafusion::functions_aggregate::sum::{sum, sum_udaf};
use datafusion::logical_expr::{
    Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Projection, lit, when,
};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::duplicates::repeating_groups;
use super::emptiness::Proof;
use super::inputs::Tracked;
use super::plans::{columns, is_plain_key, nothing};
use crate::error::Result;
use crate::exec::{Estimates, Planner, fold, has_subquery, numbered, scans, select};
use crate::ivm::fingerprint;
use crate::sql::unique_scan;

const MOST_GROUPS: usize = 4096;
const MOST_BYTES: usize = 256 << 10;
/// The rest of the query runs after each change, so it may read only inputs of this size.
const MOST_OTHER_BYTES: u64 = 2 << 20;

/// The rows of each aggregate as an Arrow IPC stream in base 64, by the fingerprint of its plan.
pub(super) type Recorded = BTreeMap<String, String>;

/// A prepared query that reads its large inputs only through aggregates that can be added to.
pub(super) struct Totals {
    query: LogicalPlan,
    parts: Vec<Total>,
}

/// Those aggregates at the inputs' current versions.
pub(super) struct Current {
    /// The query, with their rows in their place.
    pub query: LogicalPlan,
    /// It lacks any that is too large.
    pub recorded: Recorded,
}

struct Total {
    id: String,
    groups: Aggregate,
    /// What is kept of a group after its key: `count(*)`, the aggregate's calls, and the number of each sum's terms.
    calls: Vec<Expr>,
}

impl Totals {
    /// `None` unless the rest of `query` reads little.
    pub fn of(query: &LogicalPlan, tracked: &Tracked) -> Result<Option<Self>> {
        let mut parts = Vec::new();
        let rest = with_aggregates(query.clone(), &mut |plan, groups| {
            let is_tracked = scans(plan).iter().all(|scan| tracked.has_input(scan));
            let total = Total::of(groups).filter(|_| is_tracked);
            Ok(total.map(|total| parts.push(total)).map(|()| nothing(plan)))
        })?;
        let parts = parts.into_iter().unique_by(|it| it.id.clone());
        let (query, parts) = (query.clone(), parts.collect_vec());
        Ok(
            (!parts.is_empty() && tracked.bytes_of(&rest) <= MOST_OTHER_BYTES)
                .then_some(Self { query, parts }),
        )
    }

    pub fn are_in(&self, recorded: &Recorded) -> bool {
        self.parts.iter().all(|it| recorded.contains_key(&it.id))
    }

    /// Computes them from all rows. `None` if one is estimated to have too many groups.
    pub fn compute<'a>(&'a self, planner: &'a Planner) -> BoxFuture<'a, Result<Option<Current>>> {
        Box::pin(async move {
            for part in self.parts.iter().filter(|it| it.has_key()) {
                let plan = LogicalPlan::Aggregate(part.groups.clone());
                if Estimates::load(planner, &plan).await?.rows(&plan) > MOST_GROUPS as f64 {
                    return Ok(None);
                }
            }
            let mut states = Vec::new();
            for part in &self.parts {
                let rows = part.over(part.groups.input.as_ref().clone())?;
                states.push(evaluate(planner, fold(planner, rows).await?).await?);
            }
            self.with_states(states).map(Some)
        })
    }

    /// Adds the changes since `recorded`. `None` if those are not known, or would cost more.
    pub fn update<'a>(
        &'a self,
        recorded: &'a Recorded,
        proof: &'a Proof<'a>,
    ) -> BoxFuture<'a, Result<Option<Current>>> {
        Box::pin(async move {
            let (planner, mut states) = (&proof.ivm.planner, Vec::new());
            for part in &self.parts {
                let text = recorded.get(&part.id);
                let Some(before) = text.and_then(|text| decode(text)) else {
                    return Ok(None);
                };
                let (input, was_empty) = (&part.groups.input, before.num_rows() == 0);
                let before = scan(before)?;
                if !proof.changes.reach(input) || was_empty && proof.stays_empty(input).await? {
                    states.push((before, text.cloned()));
                    continue;
                }
                let Some(changes) = proof.changes.of_plan(proof.ivm, input).await? else {
                    return Ok(None);
                };
                states.push(match (changes.added, changes.retired) {
                    (None, None) => (before, text.cloned()),
                    (added, retired) => {
                        evaluate(planner, part.after(before, added, retired)?).await?
                    }
                });
            }
            self.with_states(states).map(Some)
        })
    }

    fn with_states(&self, states: Vec<(LogicalPlan, Option<String>)>) -> Result<Current> {
        let (mut results, mut recorded) = (BTreeMap::new(), Recorded::new());
        for (part, (state, text)) in self.parts.iter().zip(states) {
            results.insert(&part.id, part.result(state)?);
            recorded.extend(text.map(|text| (part.id.clone(), text)));
        }
        let query = with_aggregates(self.query.clone(), &mut |plan, _| {
            Ok(results.get(&fingerprint(plan)).cloned())
        })?;
        // Kept columns may be NULL for all that their type says.
        let query = query
            .transform_up_with_subqueries(|node| node.recompute_schema().map(Transformed::yes))?;
        Ok(Current {
            query: query.data,
            recorded,
        })
    }
}

impl Total {
    /// `None` unless all its calls are counts and exact sums.
    fn of(groups: &Aggregate) -> Option<Self> {
        let key = &groups.group_expr;
        let mut calls = vec![count_all().unalias()];
        for (call, field) in (groups.aggr_expr.iter()).zip(&groups.schema.fields()[key.len()..]) {
            let call = call.clone().unalias_nested().data;
            let Expr::AggregateFunction(function) = &call else {
                return None;
            };
            let is_exact = matches!(
                field.data_type(),
                DataType::Decimal128(38, _) | DataType::Decimal256(76, _)
            );
            let adds_up = function.func == count_udaf() || function.func == sum_udaf() && is_exact;
            if !adds_up || function.params.distinct || has_subquery(&call) {
                return None;
            }
            calls.extend(number_of_terms(&call));
            calls.push(call);
        }
        (key.is_empty() || is_plain_key(key, &groups.input)).then(|| Self {
            id: fingerprint(&LogicalPlan::Aggregate(groups.clone())),
            groups: groups.clone(),
            calls: calls.into_iter().unique().collect(),
        })
    }

    fn has_key(&self) -> bool {
        !self.groups.group_expr.is_empty()
    }

    /// The state for `rows`, which have the columns of the aggregate's input.
    fn over(&self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let key = self.groups.group_expr.iter().cloned().map(Expr::unalias);
        let rows = named_like(columns(&rows), rows, &self.groups.input)?;
        self.aggregate(rows, key.chain(self.calls.clone()).collect())
    }

    /// Groups `rows` by as many of `values` as the key has parts, and computes the others.
    fn aggregate(&self, rows: LogicalPlan, values: Vec<Expr>) -> Result<LogicalPlan> {
        // The names differ from those of a state's columns.
        let values = values.into_iter().enumerate();
        let id = crate::sql::unique_name("total");
        let mut key = (values.map(|(at, it)| it.alias(format!("{id}_{at}")))).collect_vec();
        let calls = key.split_off(self.groups.group_expr.len());
        let groups = LogicalPlanBuilder::new(rows).aggregate(key, calls)?;
        Ok(groups.build()?)
    }

    /// The state `before`, after its input has gained and lost these rows.
    fn after(
        &self,
        before: LogicalPlan,
        added: Option<LogicalPlan>,
        retired: Option<LogicalPlan>,
    ) -> Result<LogicalPlan> {
        let width = self.groups.group_expr.len();
        let with_values = |state: &LogicalPlan, change: fn(Expr) -> Expr| {
            let mut values = columns(state);
            let changed = values.split_off(width).into_iter().map(change);
            values.into_iter().chain(changed).collect_vec()
        };
        let mut terms = select(before.clone(), columns(&before))?;
        let signs: [fn(Expr) -> Expr; 2] = [|it| it, |it| -it];
        for (rows, sign) in [added, retired].into_iter().zip(signs) {
            if let Some(state) = rows.map(|rows| self.over(rows)).transpose()? {
                let values = with_values(&state, sign);
                terms = terms.union(select(state, values)?.build()?)?;
            }
        }
        let values = with_values(terms.plan(), sum);
        let after = self.aggregate(terms.build()?, values)?;
        let rows = columns(&after).swap_remove(width);
        match self.has_key() {
            true => crate::exec::filter(after, rows.not_eq(lit(0_i64))),
            false => Ok(after),
        }
    }

    /// The aggregate's rows, from its `state`.
    fn result(&self, state: LogicalPlan) -> Result<LogicalPlan> {
        let mut values = columns(&state);
        let kept = values.split_off(self.groups.group_expr.len());
        let kept = |call: &Expr| Some(kept[self.calls.iter().position(|it| it == call)?].clone());
        for call in &self.groups.aggr_expr {
            let call = call.clone().unalias_nested().data;
            let terms = number_of_terms(&call).and_then(|terms| kept(&terms));
            values.extend(match (kept(&call), terms) {
                // A sum whose last term has gone is NULL, and not 0.
                (Some(sum), Some(terms)) => Some(when(terms.gt(lit(0_i64)), sum).end()?),
                (count, _) => count,
            });
        }
        named_like(values, state, &LogicalPlan::Aggregate(self.groups.clone()))
    }
}

/// If `call` is a sum, the call that counts what it adds up.
fn number_of_terms(call: &Expr) -> Option<Expr> {
    let Expr::AggregateFunction(mut call) = call.clone() else {
        return None;
    };
    let is_sum = std::mem::replace(&mut call.func, count_udaf()) == sum_udaf();
    is_sum.then_some(Expr::AggregateFunction(call))
}

/// `plan`, with what `replacement` gives for its outermost aggregates. A search for repeated keys has a rule of its own.
fn with_aggregates(
    plan: LogicalPlan,
    replacement: &mut dyn FnMut(&LogicalPlan, &Aggregate) -> Result<Option<LogicalPlan>>,
) -> Result<LogicalPlan> {
    let replaced = plan.transform_down_with_subqueries(|node| {
        let other = match &node {
            LogicalPlan::Aggregate(groups) => replacement(&node, groups)?,
            _ => None,
        };
        Ok(match other {
            Some(other) => Transformed::new(other, true, TreeNodeRecursion::Jump),
            None if repeating_groups(&node).is_some() => {
                Transformed::new(node, false, TreeNodeRecursion::Jump)
            }
            None => Transformed::no(node),
        })
    });
    Ok(replaced?.data)
}

/// `values` of `rows`, under the names of the columns of `like`.
fn named_like(values: Vec<Expr>, rows: LogicalPlan, like: &LogicalPlan) -> Result<LogicalPlan> {
    let named = values.into_iter().zip(like.schema().iter());
    let named = named.map(|(it, (table, field))| it.alias_qualified(table.cloned(), field.name()));
    let named = Projection::try_new(named.collect(), Arc::new(rows))?;
    Ok(LogicalPlan::Projection(named))
}

/// A plan that reads the rows of `state`, and their text unless they are too many to record.
async fn evaluate(planner: &Planner, state: LogicalPlan) -> Result<(LogicalPlan, Option<String>)> {
    let rows = LogicalPlanBuilder::new(state.clone()).project(numbered(columns(&state)))?;
    let rows = planner.evaluate(rows.build()?).await?;
    if rows.rows() > MOST_GROUPS || rows.bytes() > MOST_BYTES {
        return Ok((rows.plan(), None));
    }
    let batch = planner.collect(rows.plan()).await?;
    let mut stream = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
    stream.write(&crate::arrays::compact_batch(&batch)?)?;
    Ok((rows.plan(), Some(STANDARD.encode(stream.into_inner()?))))
}

fn decode(text: &str) -> Option<RecordBatch> {
    let bytes = STANDARD.decode(text).ok()?;
    StreamReader::try_new(&bytes[..], None).ok()?.next()?.ok()
}

fn scan(rows: RecordBatch) -> Result<LogicalPlan> {
    let table = MemTable::try_new(rows.schema(), vec![vec![rows]])?;
    Ok(unique_scan("totals", Arc::new(table))?)
}
