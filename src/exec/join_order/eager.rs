//! Eager aggregation: sums, counts and extremes are first taken below a join, by the columns that
//! are needed above it, where that leaves the join and the final aggregate far fewer rows.
//!
//! `sum(o.amount) ... from orders o join customers c using (customer_id) group by c.name, c.email`
//! then joins and hashes each customer's text once, and not once for each order.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, ExprSchema, JoinType, Result};
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection};
use itertools::Itertools;

use super::Region;
use super::build::{self, Builder, Step};
use super::cost::{grouping_cost, passing_cost};
use super::graph::{JoinGraph, Set, covers};
use super::padding::is_null_with;
use super::search::Tree;
use super::split::{Conditions, Split, merged_column, partial_column};
use crate::exec::estimate::{Estimate, groups};

/// Estimates of groups are rough, so the rows must seem to shrink at least this much.
const LEAST_SHRINKING: f64 = 3.0;
/// What it costs to plan and start one more aggregate.
const SETUP: f64 = 300_000.0;

/// Aggregates that are computed over the join of `set`.
pub(super) struct Partial {
    pub set: Set,
    pub calls: Vec<Expr>,
}

/// Whether grouping keeps apart all values of this type that can be told apart, as 0.0 and -0.0 can.
pub(super) fn groups_exactly(kind: &DataType) -> bool {
    use DataType::{Boolean, Date32, Timestamp};
    kind.is_integer()
        || kind.is_decimal()
        || kind.is_string()
        || matches!(kind, Boolean | Date32 | Timestamp(..))
}

/// A plan for `aggregate` that aggregates below its joins too, if that is cheaper.
pub(super) fn aggregate(
    aggregate: &Aggregate,
    region: &Region,
    input: &Estimate,
    output: &Estimate,
) -> Result<Option<LogicalPlan>> {
    let schema = aggregate.input.schema();
    let keys = aggregate
        .group_expr
        .iter()
        .flat_map(Expr::column_refs)
        .unique();
    let keys = keys
        .map(|key| input.value(&key.clone().into(), schema))
        .collect_vec();
    let sets = match &aggregate.group_expr[..] {
        [Expr::GroupingSet(_)] => keys.len().max(2) as f64,
        _ => 1.0,
    };
    let above = input.rows * sets * grouping_cost(&keys, output.rows, aggregate.aggr_expr.len());
    let options = [Conditions::InMerge, Conditions::InPartials]
        .into_iter()
        .filter_map(|conditions| {
            let split = Split::of(aggregate, region, conditions)?;
            let (set, saving) =
                split.best_place(&region.graph, &region.tree, &split.needed(), above)?;
            Some((split, set, saving))
        });
    let Some((split, set, _)) = options.max_by(|a, b| a.2.total_cmp(&b.2)) else {
        return Ok(None);
    };
    let plan = split.plan(aggregate, region, set)?;
    // A sum of sums has the type of one sum in our dialect, but need not in a caller's own plan.
    let retyped = plan.clone().recompute_schema()?;
    let has_same_types = retyped
        .schema()
        .has_equivalent_names_and_types(&aggregate.schema);
    Ok(has_same_types.ok().map(|()| plan))
}

impl Split {
    /// The columns that the final aggregate reads.
    fn needed(&self) -> HashSet<&Column> {
        let keys = self.keys.iter().map(|(_, value)| value);
        let values = keys.chain(self.merges.iter().map(|(_, value)| value));
        values.flat_map(Expr::column_refs).collect()
    }

    fn plan(&self, aggregate: &Aggregate, region: &Region, set: Set) -> Result<LogicalPlan> {
        let calls = self.partials.iter().enumerate();
        let calls = calls.map(|(at, call)| call.clone().alias(partial_column(at).name));
        let builder = Builder {
            graph: &region.graph,
            computed: Vec::new(),
            partial: Some(Partial {
                set,
                calls: calls.collect(),
            }),
        };
        let rows = builder.rows(&region.tree, &self.needed())?;
        let (mut columns, mut calls) = (self.keys.clone(), Vec::new());
        for (at, (function, value)) in self.merges.iter().enumerate() {
            let column = merged_column(at);
            calls.push(
                function
                    .call(vec![column.clone().into()])
                    .alias(&column.name),
            );
            columns.push((column, value.clone()));
        }
        let columns = columns
            .into_iter()
            .map(|(name, value)| build::named(value, name));
        let rows = LogicalPlan::Projection(Projection::try_new(columns.collect(), rows)?);
        let groups = Aggregate::try_new(rows.into(), aggregate.group_expr.clone(), calls)?;
        let mut values = groups.schema.iter().map(Expr::from).collect_vec();
        values.splice(values.len() - self.merges.len().., self.finals.clone());
        let groups = Arc::new(LogicalPlan::Aggregate(groups));
        build::project(groups, values.into_iter(), aggregate.schema.clone())
    }

    /// The subtree of `tree` whose aggregation saves most, and how much. `above` is what its rows cost from here on.
    fn best_place(
        &self,
        graph: &JoinGraph,
        tree: &Tree,
        needed: &HashSet<&Column>,
        above: f64,
    ) -> Option<(Set, f64)> {
        let [build, probe] = tree.inputs.as_ref()?;
        let step = Step::new(graph, build.joined.set, probe.joined.set);
        let needed = step.reads(needed);
        let read = self.partials.iter().flat_map(Expr::column_refs);
        let read = read
            .filter_map(|it| graph.relation_of(it))
            .fold(0, |all, it| all | 1 << it);
        let sides = [build, probe].into_iter();
        let places = sides
            .filter(|side| covers(side.joined.set, read))
            .flat_map(|side| {
                let above = above + passing_cost(&side.joined, &tree.joined);
                let here = self.saving(graph, side, &needed, above);
                let here = here.map(|saving| (side.joined.set, saving));
                here.into_iter()
                    .chain(self.best_place(graph, side, &needed, above))
            });
        places.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    fn saving(
        &self,
        graph: &JoinGraph,
        tree: &Tree,
        needed: &HashSet<&Column>,
        above: f64,
    ) -> Option<f64> {
        let (set, rows) = (tree.joined.set, tree.joined.rows);
        let skips_padding = |call: &Expr| {
            matches!(call, Expr::AggregateFunction(call)
                if call.params.args.iter().all(|it| is_null_with(it, &|_| true)))
        };
        match graph.dependence(set).map(|join| join.kind) {
            None => {}
            // The padded rows get no partials, which is right only if they would add nothing.
            Some(JoinType::Left) if self.partials.iter().all(skips_padding) => {}
            Some(_) => return None,
        }
        let estimate = |column: &Column| {
            groups_exactly(graph.data_type(column).ok()?).then(|| graph.estimate_of(column))?
        };
        let keys = graph.columns_in(set, needed).into_iter().map(estimate);
        let keys = keys
            .collect::<Option<Vec<_>>>()
            .filter(|it| !it.is_empty())?;
        let groups = groups(&keys, rows);
        let cost =
            SETUP + (rows + 2.0 * groups) * grouping_cost(&keys, groups, self.partials.len());
        let saving = above * (1.0 - groups / rows) - cost;
        (groups * LEAST_SHRINKING <= rows && saving > 0.0).then_some(saving)
    }
}
