//! Keeps the counts and exact sums of a check's small aggregates in its record, and adds the changes to them.
//!
//! Each of a few groups has a large share of the rows, so computing the affected ones again would read all of history.
//! With those aggregates known, the rest of the query is simply run.

use std::collections::BTreeMap;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::catalog::MemTable;
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::logical_expr::{Aggregate, LogicalPlan};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::duplicates::repeating_groups;
use super::emptiness::Proof;
use super::inputs::Tracked;
use super::plans::{is_plain_key, nothing};
use crate::error::Result;
use crate::exec::{Estimates, Planner, fold, has_subquery, scans};
use crate::ivm::{Additive, fingerprint};
use crate::sql::unique_scan;

const MOST_GROUPS: usize = 4096;
const MOST_BYTES: usize = 256 << 10;

/// The rows of each aggregate as an Arrow IPC stream in base 64, by its [`id`].
pub(super) type Recorded = BTreeMap<String, String>;

/// A prepared query that reads its large inputs only through aggregates that can be added to.
pub(super) struct Totals {
    query: LogicalPlan,
    parts: BTreeMap<String, Additive>,
}

/// Those aggregates at the inputs' current versions.
pub(super) struct Current {
    /// The query, with their rows in their place.
    pub query: LogicalPlan,
    /// It lacks any that is too large.
    pub recorded: Recorded,
}

impl Totals {
    /// `None` if the rest of `query`, which runs after each change, reads more than `small_bytes`.
    pub fn of(query: &LogicalPlan, tracked: &Tracked, small_bytes: u64) -> Result<Option<Self>> {
        let mut parts = BTreeMap::new();
        let rest = with_aggregates(query.clone(), &mut |plan, groups| {
            let key = &groups.group_expr;
            let is_fit = (key.is_empty() || is_plain_key(key, &groups.input))
                && !groups.aggr_expr.iter().any(has_subquery)
                && scans(plan).iter().all(|scan| tracked.has_input(scan));
            let Some(part) = Additive::of(groups)?.filter(|_| is_fit) else {
                return Ok(None);
            };
            parts.insert(id(plan), part);
            Ok(Some(nothing(plan)))
        })?;
        let query = query.clone();
        Ok(
            (!parts.is_empty() && tracked.bytes_of(&rest) <= small_bytes)
                .then_some(Self { query, parts }),
        )
    }

    pub fn are_in(&self, recorded: &Recorded) -> bool {
        self.parts.keys().all(|id| recorded.contains_key(id))
    }

    /// Computes them from all rows. `None` if one is estimated to have too many groups.
    pub fn compute<'a>(&'a self, planner: &'a Planner) -> BoxFuture<'a, Result<Option<Current>>> {
        Box::pin(async move {
            let aggregates = self.parts.values().map(Additive::aggregate);
            let grouped = aggregates.filter(|it| !it.group_expr.is_empty()).cloned();
            for plan in grouped.map(LogicalPlan::Aggregate).collect_vec() {
                if Estimates::load(planner, &plan).await?.rows(&plan) > MOST_GROUPS as f64 {
                    return Ok(None);
                }
            }
            let mut states = Vec::new();
            for part in self.parts.values() {
                let rows = fold(planner, part.definition()).await?;
                states.push(evaluate(planner, rows).await?);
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
            for (id, part) in &self.parts {
                let text = recorded.get(id);
                let Some(before) = text.and_then(|text| decode(text)) else {
                    return Ok(None);
                };
                let (input, was_empty) = (&part.aggregate().input, before.num_rows() == 0);
                let before = scan(before)?;
                if !proof.changes.reach(input) || was_empty && proof.stays_empty(input).await? {
                    states.push((before, text.cloned()));
                    continue;
                }
                let Some(changes) = proof.changes.of_plan(proof.ivm, input).await? else {
                    return Ok(None);
                };
                states.push(match changes.added.is_some() || changes.retired.is_some() {
                    true => evaluate(planner, part.after(before, changes)?).await?,
                    false => (before, text.cloned()),
                });
            }
            self.with_states(states).map(Some)
        })
    }

    fn with_states(&self, states: Vec<(LogicalPlan, Option<String>)>) -> Result<Current> {
        let (mut results, mut recorded) = (BTreeMap::new(), Recorded::new());
        for ((id, part), (state, text)) in self.parts.iter().zip(states) {
            results.insert(id, part.rows(state)?);
            recorded.extend(text.map(|text| (id.clone(), text)));
        }
        let query = with_aggregates(self.query.clone(), &mut |plan, _| {
            Ok(results.get(&id(plan)).cloned())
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

/// Tells a query's aggregates apart. Another release may lay their state out in another way.
fn id(aggregate: &LogicalPlan) -> String {
    format!("{} {}", env!("CARGO_PKG_VERSION"), fingerprint(aggregate))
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

/// A plan that reads the rows of `state`, and their text unless they are too many to record.
async fn evaluate(planner: &Planner, state: LogicalPlan) -> Result<(LogicalPlan, Option<String>)> {
    let rows = planner.evaluate(state).await?;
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
