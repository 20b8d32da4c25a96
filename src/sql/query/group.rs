//! `GROUP BY` and aggregates.

use std::collections::HashSet;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_datafusion_err, plan_err};
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::first_last::first_value_udaf;
use datafusion::functions_aggregate::grouping::grouping_udaf;
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::utils::{COUNT_STAR_EXPANSION, find_out_reference_exprs};
use datafusion::logical_expr::{Expr, GroupingSet, LogicalPlan, cast, lit};
use datafusion::sql::sqlparser::ast::{Expr as Sql, GroupByExpr};
use indexmap::{IndexMap, IndexSet};
use itertools::Itertools;

use super::call::{is_aggregate, is_window};
use super::subquery::is_subquery;
use super::typed::{column_of, try_substitute};
use super::{NameGenerator, Planner, nodes};
use crate::sql::errors::unsupported_err;
use crate::sql::functions::Typed;
use crate::sql::workarounds::equal_values;
use crate::sql::{errors, syntax};

const MAX_SETS: usize = 4096;

/// Sets of indices among the keys.
type Sets = Vec<Vec<usize>>;

#[derive(Default)]
pub(super) struct Grouping {
    /// The bound keys, without duplicates.
    pub keys: Vec<Sql>,
    /// The grouping sets. Empty for a plain `GROUP BY`.
    sets: Sets,
}

impl Grouping {
    pub fn by(keys: Vec<Sql>) -> Self {
        Self {
            keys: keys.into_iter().unique().collect(),
            sets: Vec::new(),
        }
    }
}

/// The aggregate calls of one node, each with the name of its column.
#[derive(Default)]
struct AggregateCalls {
    columns: IndexMap<Expr, String>,
    names: HashSet<String>,
}

impl AggregateCalls {
    fn column(&mut self, call: &Expr, names: &NameGenerator) -> Expr {
        let name = self.columns.entry(call.clone()).or_insert_with(|| {
            let own = call.schema_name().to_string();
            match self.names.insert(own.clone()) {
                true => own,
                false => names.fresh("aggregate"),
            }
        });
        nodes::column(name)
    }

    /// One of the equal values that a group has for `key`, or NULL in a set that lacks the key.
    fn representative(&mut self, key: &Expr, value: Expr, names: &NameGenerator) -> Expr {
        let first = self.column(&first_value_udaf().call(vec![value]), names);
        let known = key.clone().is_not_null();
        Expr::Case(Case::new(None, vec![(known.into(), first.into())], None))
    }
}

pub(super) fn count_rows() -> Expr {
    count_udaf().call(vec![lit(COUNT_STAR_EXPANSION)])
}

impl Planner<'_> {
    pub(super) fn grouping(&mut self, clause: &GroupByExpr) -> Result<Option<Grouping>> {
        let items = match clause {
            GroupByExpr::All(_) => return Ok(self.by_all()),
            GroupByExpr::Expressions(items, _) if items.is_empty() => return Ok(None),
            GroupByExpr::Expressions(items, _) => items,
        };
        let mut keys = IndexSet::new();
        let mut sets = vec![Vec::new()];
        for item in items {
            let more = self.sets(item, &mut keys)?;
            let pairs = sets.into_iter().cartesian_product(&more);
            sets = limited(pairs.map(|(set, more)| [set, more.clone()].concat()))?;
        }
        if sets.len() == 1 {
            sets.clear();
        }
        let unique = |set: Vec<usize>| set.into_iter().unique().collect();
        let sets = sets.into_iter().map(unique).collect();
        let keys = keys.into_iter().collect();
        Ok(Some(Grouping { keys, sets }))
    }

    /// The outputs that use columns and no aggregate.
    fn by_all(&self) -> Option<Grouping> {
        let is_late = |sql: &Sql| is_window(sql) || is_aggregate(self.state, sql);
        let is_input = |sql: &Sql| matches!(sql, Sql::CompoundIdentifier(_)) || is_subquery(sql);
        let mut keys = Vec::new();
        for output in &self.scope.outputs {
            let mut key = output.value.clone();
            if syntax::contains(&mut key, &is_input) && !syntax::contains(&mut key, &is_late) {
                keys.push(key);
            }
        }
        (!keys.is_empty()).then(|| Grouping::by(keys))
    }

    fn sets(&mut self, item: &Sql, keys: &mut IndexSet<Sql>) -> Result<Sets> {
        let mut units = |planner: &mut Self, units: &[Vec<Sql>]| -> Result<Sets> {
            let sets = units.iter().map(|unit| planner.bind_keys(unit, keys));
            sets.collect()
        };
        match item {
            Sql::Rollup(parts) => {
                let parts = units(self, parts)?;
                limited((0..=parts.len()).rev().map(|count| parts[..count].concat()))
            }
            Sql::Cube(parts) => {
                let subsets = units(self, parts)?.into_iter().powerset();
                limited(subsets.map(|subset| subset.concat()))
            }
            Sql::GroupingSets(choices) => {
                let mut sets = Vec::new();
                for choice in choices {
                    match &choice[..] {
                        [nested] => sets.extend(self.sets(nested, keys)?),
                        several => sets.push(self.bind_keys(several, keys)?),
                    }
                    if sets.len() > MAX_SETS {
                        break;
                    }
                }
                Ok(sets)
            }
            Sql::Tuple(several) => Ok(vec![self.bind_keys(several, keys)?]),
            one => Ok(vec![self.bind_keys(std::slice::from_ref(one), keys)?]),
        }
    }

    fn bind_keys(&mut self, written: &[Sql], keys: &mut IndexSet<Sql>) -> Result<Vec<usize>> {
        let mut indices = Vec::new();
        for mut key in written {
            while let Sql::Nested(inner) = key {
                key = inner;
            }
            let output = match key {
                Sql::Identifier(name) => match self.scope.column(std::slice::from_ref(name)) {
                    Ok(Some(_)) => None,
                    _ => self.scope.output(name),
                },
                _ => self.output_by_number(key)?,
            };
            let bound = match output {
                Some(index) => vec![self.scope.outputs[index].value.clone()],
                None => self.bind_each(key)?,
            };
            for mut key in bound {
                self.forbid(&mut key, "GROUP BY")?;
                indices.push(keys.insert_full(key).0);
            }
        }
        Ok(indices)
    }

    /// Groups `plan`, and puts placeholders for the keys and aggregates into what is computed `later`.
    pub(super) fn aggregate(
        &mut self,
        plan: LogicalPlan,
        Grouping { keys, sets }: Grouping,
        mut later: Vec<&mut Sql>,
    ) -> Result<LogicalPlan> {
        if !sets.is_empty() {
            self.refuse_constant_keys(&keys, &mut later)?;
        }
        let (mut calls, mut shown) = (AggregateCalls::default(), None);
        let mut sources = keys.clone();
        let mut plan = self.unnest(plan, sources.iter_mut().collect(), false)?;
        let (mut exprs, mut columns, mut known) = (Vec::new(), Vec::new(), IndexMap::new());
        for (key, source) in keys.into_iter().zip(sources) {
            let Typed { expr, data_type } = self.evaluate(&mut plan, source)?;
            let (expr, column) = match expr {
                value if let Some(key) = equal_values::key_for(&value, &data_type) => {
                    let name = self.names.fresh("key");
                    let column = nodes::column(&name);
                    shown = Some(calls.representative(&column, value, &self.names));
                    (key.alias(name), column)
                }
                Expr::Column(_) if !exprs.contains(&expr) => (expr.clone(), expr),
                computed => {
                    let name = self.names.fresh("key");
                    (computed.alias(&name), nodes::column(&name))
                }
            };
            exprs.push(expr);
            columns.push(column.clone());
            let expr = shown.take().unwrap_or(column);
            known.insert(key, self.placeholder(Typed { expr, data_type }));
        }
        if !sets.is_empty() {
            // Each set must name a key in the same way, so those that are computed come first.
            exprs.retain(|expr| matches!(expr, Expr::Alias(_)));
            plan = nodes::extend(plan, exprs)?;
            let keys = |set: &Vec<usize>| set.iter().map(|&key| columns[key].clone()).collect();
            let sets = GroupingSet::GroupingSets(sets.iter().map(keys).collect());
            exprs = vec![Expr::GroupingSet(sets)];
        }

        let (state, key_count) = (self.state, known.len());
        for sql in later {
            // A constant within an expression needs no key.
            if let Some(key) = known.get(sql) {
                *sql = key.clone();
                continue;
            }
            let parts = syntax::find(sql, &|part| match part {
                Sql::Value(_) => false,
                Sql::CompoundIdentifier(_) => true,
                _ => is_aggregate(state, part) || known.keys().take(key_count).contains(part),
            });
            for part in parts {
                if let Some(done) = known.get(part) {
                    *part = done.clone();
                    continue;
                }
                let mut value = match syntax::called(part) {
                    Some("grouping") => {
                        let key = |arg| known.get_index_of(arg).and_then(|key| columns.get(key));
                        let args = syntax::arguments(part).into_iter().map(key);
                        grouping_call(args.map(|key| key.cloned()).collect(), !sets.is_empty())?
                    }
                    Some(_) => self.aggregate_call(&mut plan, part.clone())?,
                    None => {
                        refuse_ungrouped(part, plan.schema())?;
                        continue;
                    }
                };
                value.expr = try_substitute(value.expr, &mut |call| {
                    self.column_for(call, &mut calls, &plan)
                })?;
                let done = self.placeholder(value);
                known.insert(std::mem::replace(part, done.clone()), done);
            }
        }
        let calls = calls.columns.into_iter().map(|(call, name)| {
            // The optimizer's rewrite of `count(DISTINCT x)` takes no aliases.
            let is_named = call.schema_name().to_string() == name;
            if is_named { call } else { call.alias(name) }
        });
        let mut calls = calls.collect_vec();
        if calls.is_empty() && exprs.is_empty() {
            calls.push(count_rows());
        }
        nodes::aggregate(plan, exprs, calls)
    }

    /// A key is NULL in the sets that lack it, but within an expression or a window's order a
    /// constant key cannot be told from any other constant.
    fn refuse_constant_keys(&self, keys: &[Sql], later: &mut [&mut Sql]) -> Result<()> {
        let is_constant_key = |sql: &Sql| matches!(sql, Sql::Value(_)) && keys.contains(sql);
        if !keys.iter().any(is_constant_key) {
            return Ok(());
        }
        let is_settled = |sql: &Sql| is_aggregate(self.state, sql) || keys.contains(sql);
        for sql in later.iter_mut().filter(|sql| !keys.contains(sql)) {
            let found = syntax::find(sql, &|part| is_window(part) || is_settled(part));
            if (found.iter()).any(|part| is_window(part) || is_constant_key(part)) {
                return unsupported_err!(
                    "a constant key of ROLLUP, CUBE or GROUPING SETS is not supported in an expression or beside a window; \
                     select the constant in a subquery"
                );
            }
        }
        Ok(())
    }

    fn aggregate_call(&mut self, plan: &mut LogicalPlan, mut call: Sql) -> Result<Typed> {
        for part in syntax::children(&mut call) {
            self.forbid(part, "an aggregate")?;
        }
        self.evaluate(plan, call)
    }

    /// The column that will hold `call`, if it is an aggregate.
    fn column_for(
        &self,
        call: &Expr,
        calls: &mut AggregateCalls,
        input: &LogicalPlan,
    ) -> Result<Option<Expr>> {
        if !matches!(call, Expr::AggregateFunction(_)) {
            return Ok(None);
        }
        // In `ts > (select max(ts) from this)`, where the table calls that column something else,
        // SQL takes `ts` from the outer query and aggregates there.
        if self.correlated
            && !call.any_column_refs()
            && let Some(Expr::OuterReferenceColumn(_, column)) =
                find_out_reference_exprs(call).first()
        {
            let error = plan_datafusion_err!(
                "\"{}\" is not a column of the table that the subquery aggregates, which has {}",
                column.name,
                nodes::names(input).join(", ")
            );
            return Err(errors::Mistake::UnknownName(vec![column.name.clone()]).attach(error));
        }
        Ok(Some(calls.column(call, &self.names)))
    }
}

fn limited(sets: impl Iterator<Item = Vec<usize>>) -> Result<Sets> {
    let sets = sets.take(MAX_SETS + 1).collect_vec();
    if sets.len() > MAX_SETS {
        return plan_err!("GROUP BY has more than {MAX_SETS} grouping sets");
    }
    Ok(sets)
}

/// `grouping(a, b)`, with the columns of its arguments if they are all keys.
fn grouping_call(keys: Option<Vec<Expr>>, has_sets: bool) -> Result<Typed> {
    let expr = match keys.filter(|keys| !keys.is_empty()) {
        Some(keys) if has_sets => cast(grouping_udaf().call(keys), DataType::Int64),
        Some(_) => lit(0_i64),
        None => return plan_err!("GROUPING takes keys of GROUP BY"),
    };
    Ok(Typed::of(expr, DataType::Int64))
}

/// A column of an enclosing query is a constant here, and may stay.
fn refuse_ungrouped(name: &mut Sql, input: &DFSchema) -> Result<()> {
    match column_of(name).filter(|column| input.has_column(column)) {
        Some(column) => Err(errors::at(
            syntax::span_of(name),
            format!(
                "column \"{}\" must be in GROUP BY or in an aggregate, such as any_value()",
                column.name
            ),
        )),
        None => Ok(()),
    }
}
