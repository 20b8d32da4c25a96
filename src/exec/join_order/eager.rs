//! Eager aggregation: sums, counts and extremes are first taken below a join, by the columns that
//! are needed above it, where that leaves the join and the final aggregate far fewer rows.
//!
//! `sum(o.amount) ... from orders o join customers c using (customer_id) group by c.name, c.email`
//! then joins and hashes each customer's text once, and not once for each order.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, Result};
use datafusion::functions_aggregate::{count::count_udaf, sum::sum_udaf};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{
    Aggregate, AggregateUDF, Expr, LogicalPlan, Projection, cast, lit, when,
};
use itertools::Itertools;

use super::Region;
use super::build::{self, Builder, Step};
use super::cost::{grouping_cost, passing_cost};
use super::fallible::may_fail;
use super::graph::{JoinGraph, Set, covers};
use super::search::Tree;
use crate::exec::estimate::{ColumnEstimate, Estimate, groups};
use crate::sql::FunctionId;
use crate::sql::functions::lookup::is_built_in;

/// Estimates of groups are rough, so the rows must seem to shrink at least this much.
const LEAST_SHRINKING: f64 = 3.0;
/// What it costs to plan and start one more aggregate.
const SETUP: f64 = 300_000.0;
/// Expressions are copied out of the projections above the joins only up to this many nodes.
const MOST_NODES: usize = 100;

/// Aggregates that are computed over the join of `set`.
pub(super) struct Partial {
    pub set: Set,
    pub calls: Vec<Expr>,
}

/// A plan for `aggregate` that aggregates below its joins too, if that is cheaper.
pub(super) fn aggregate(
    aggregate: &Aggregate,
    region: &Region,
    input: &Estimate,
    output: &Estimate,
) -> Result<Option<LogicalPlan>> {
    let Some(split) = Split::of(aggregate, region) else {
        return Ok(None);
    };
    let graph = &region.graph;
    let mut needed = HashSet::new();
    (split.keys.iter()).for_each(|(_, value)| value.add_column_refs(&mut needed));
    let schema = aggregate.input.schema();
    let keys = split.keys.iter().map(|(name, _)| name.clone().into());
    let keys = keys.map(|key| input.value(&key, schema)).collect_vec();
    let sets = match &aggregate.group_expr[..] {
        [Expr::GroupingSet(_)] => keys.len().max(2) as f64,
        _ => 1.0,
    };
    let above = input.rows * sets * grouping_cost(&keys, output.rows, split.finals.len());
    let Some((set, _)) = split.best_place(graph, &region.tree, &needed, above) else {
        return Ok(None);
    };

    let partials = (0..split.partials.len()).map(partial_column).collect_vec();
    let calls = split.partials.iter().zip(&partials);
    let calls = calls.map(|(call, column)| call.clone().alias(&column.name));
    let partial = Some(Partial {
        set,
        calls: calls.collect(),
    });
    needed.extend(&partials);
    let rows = Builder { graph, partial }.rows(&region.tree, &needed)?;
    let keys = (split.keys.iter().cloned()).map(|(name, value)| build::named(value, name));
    let columns = keys.chain(partials.iter().cloned().map(Expr::Column));
    let rows = LogicalPlan::Projection(Projection::try_new(columns.collect(), rows)?);
    let merged = split.partials.iter().zip(partials).map(|(call, column)| {
        let function = match call {
            Expr::AggregateFunction(call) if call.func.name() != "count" => call.func.clone(),
            _ => sum_udaf(),
        };
        (function.call(vec![column.clone().into()])).alias(column.name)
    });
    let rows = Aggregate::try_new(rows.into(), aggregate.group_expr.clone(), merged.collect())?;
    let keys = rows.schema.fields().len() - split.partials.len();
    let rows = Arc::new(LogicalPlan::Aggregate(rows));
    let keys = rows
        .schema()
        .iter()
        .take(keys)
        .map(Expr::from)
        .collect_vec();
    let values = keys.into_iter().chain(split.finals);
    let all = build::project(rows, values, aggregate.schema.clone())?;
    // A sum of sums has the type of one sum in our dialect, but need not in a caller's own plan.
    let retyped = all.clone().recompute_schema()?;
    let has_same_types = retyped
        .schema()
        .has_equivalent_names_and_types(&aggregate.schema);
    Ok(has_same_types.ok().map(|()| all))
}

fn partial_column(position: usize) -> Column {
    Column::new_unqualified(format!("__accrete_partial_{position}"))
}

/// An aggregate in two steps, over the columns of a graph's relations.
struct Split {
    /// The input columns that the groups are made of, and their values.
    keys: Vec<(Column, Expr)>,
    partials: Vec<Expr>,
    /// Each aggregate's value, in terms of the merged partials.
    finals: Vec<Expr>,
    /// The relations that the partials read.
    reads: Set,
}

impl Split {
    fn of(aggregate: &Aggregate, region: &Region) -> Option<Self> {
        let graph = &region.graph;
        let inline = |expr: Expr| inline(expr, &aggregate.input, region);
        let schemas = graph.relations.iter().map(|it| it.plan.schema().as_ref());
        let schemas: Vec<&DFSchema> = schemas.collect();
        let (mut partials, mut finals) = (Vec::new(), Vec::new());
        for call in &aggregate.aggr_expr {
            let Expr::AggregateFunction(call) = inline(call.clone().unalias_nested().data)? else {
                return None;
            };
            let params = &call.params;
            let mut operands = params.args.iter().chain(params.filter.as_deref());
            // The partials also see the rows that a later join drops.
            if params.distinct
                || !params.order_by.is_empty()
                || !is_built_in(call.func.name(), call.func.inner().as_ref())
                || operands.any(|it| may_fail(it, &schemas))
            {
                return None;
            }
            let mut merged = |func: Arc<AggregateUDF>| {
                let params = params.clone();
                partials.push(Expr::AggregateFunction(AggregateFunction { func, params }));
                Expr::Column(partial_column(partials.len() - 1))
            };
            finals.push(match call.func.name() {
                "sum" | "min" | "max" | "bool_and" | "bool_or" => merged(call.func.clone()),
                "count" => {
                    let count = merged(count_udaf());
                    when(count.clone().is_not_null(), count)
                        .otherwise(lit(0_i64))
                        .ok()?
                }
                "avg" => merged(sum_udaf()) / cast(merged(count_udaf()), DataType::Float64),
                _ => return None,
            });
        }
        let keys = aggregate.group_expr.iter().flat_map(Expr::column_refs);
        let keys = keys.unique().sorted();
        let keys = keys.map(|key| Some((key.clone(), inline(key.clone().into())?)));
        let read = partials.iter().flat_map(Expr::column_refs);
        let reads = read
            .filter_map(|it| graph.relation_of(it))
            .fold(0, |all, it| all | 1 << it);
        let is_volatile = aggregate.group_expr.iter().any(Expr::is_volatile);
        Some(Self {
            keys: keys.collect::<Option<_>>().filter(|_| !is_volatile)?,
            partials,
            finals,
            reads,
        })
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
        let sides = [build, probe].into_iter();
        let places = sides
            .filter(|side| covers(side.joined.set, self.reads))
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
        match graph.dependence(set) {
            None => {}
            // The padded rows get no partials, which is right only if they would add nothing.
            Some(join)
                if join.kind == JoinType::Left && self.partials.iter().all(skips_padding) => {}
            Some(_) => return None,
        }
        let estimate = |column: &Column| -> Option<ColumnEstimate> {
            // Grouping would merge values that can be told apart, such as 0.0 and -0.0.
            use DataType::{Boolean, Date32, Timestamp};
            let kind = graph.type_of(column)?;
            let is_exact = kind.is_integer() || kind.is_decimal() || kind.is_string();
            graph
                .estimate_of(column)
                .filter(|_| is_exact || matches!(kind, Boolean | Date32 | Timestamp(..)))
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

/// Whether an aggregate ignores a row whose columns are all NULL.
fn skips_padding(call: &Expr) -> bool {
    let Expr::AggregateFunction(call) = call else {
        return false;
    };
    let loses_null = |part: &Expr| match part {
        Expr::Column(_) | Expr::Cast(_) => false,
        Expr::ScalarFunction(call) => {
            call.name() != "widen" && !matches!(FunctionId::of(part), FunctionId::Cast(_))
        }
        _ => true,
    };
    let is_null = |arg: &Expr| arg.exists(|part| Ok(loses_null(part))).is_ok_and(|it| !it);
    call.params.args.iter().all(is_null)
}

/// `expr`, which is over the columns of `rows`, in terms of those of the region's relations.
fn inline(mut expr: Expr, mut rows: &LogicalPlan, region: &Region) -> Option<Expr> {
    for depth in (0..=region.depth).rev() {
        let below = rows.inputs().pop()?;
        let value = |position: usize| match rows {
            _ if depth == 0 => region.graph.output[position].clone().into(),
            LogicalPlan::Projection(node) => node.expr[position].clone().unalias_nested().data,
            _ => Expr::from(below.schema().qualified_field(position)),
        };
        let (mut is_whole, mut nodes) = (true, 0);
        let replaced = expr.transform_up(|part| {
            let position = part
                .try_as_col()
                .map(|it| rows.schema().maybe_index_of_column(it));
            match position.map(|it| it.filter(|_| nodes <= MOST_NODES).map(value)) {
                Some(Some(value)) => {
                    value.apply(|_| {
                        nodes += 1;
                        Ok(TreeNodeRecursion::Continue)
                    })?;
                    return Ok(Transformed::yes(value));
                }
                Some(None) => is_whole = false,
                None => {}
            }
            Ok(Transformed::no(part))
        });
        expr = replaced.ok().filter(|_| is_whole)?.data;
        rows = below;
    }
    (!expr.is_volatile()).then_some(expr)
}
