//! Which way an aggregate moves as source rows are added. That tells lost rows from late ones.

use std::collections::{HashMap, HashSet};

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result, ScalarValue, TableReference};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};

use crate::sql::FunctionId;
use crate::sql::lineage::Origin;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) enum Trend {
    /// Away from zero, as a count.
    Grows,
    /// The same, unless its terms have both signs.
    Sums,
    Rises,
    Falls,
    #[default]
    Unknown,
}

/// The trend of each total in `query` that has one, by the signature of its [`Origin`].
pub(super) fn trends(query: &LogicalPlan) -> HashMap<u64, Trend> {
    let mut trends = HashMap::new();
    // Inputs come first.
    for node in nodes(query).into_iter().rev() {
        let found: Vec<_> = match node {
            LogicalPlan::Aggregate(it) => it.aggr_expr.iter().map(of_call).collect(),
            LogicalPlan::Window(it) => it.window_expr.iter().map(of_call).collect(),
            _ if trends.is_empty() => continue,
            LogicalPlan::Projection(it) => {
                let (below, columns) = (Origin::of_columns(&it.input), it.input.schema());
                let of = |value: &Expr| {
                    let used = Vec::from_iter(value.column_refs());
                    let [total] = used[..] else { return None };
                    let origin = below.get(columns.maybe_index_of_column(total)?)?;
                    let trend = *trends.get(&origin.signature)?;
                    // Rounding and scaling keep a trend in magnitude, but only a cast is sure to keep one in order.
                    (matches!(trend, Trend::Grows | Trend::Sums) || has_one_operand(value))
                        .then_some(trend)
                };
                it.expr.iter().map(of).collect()
            }
            LogicalPlan::Union(it) => {
                let sides: Vec<_> = it.inputs.iter().map(|it| Origin::of_columns(it)).collect();
                let of = |at: usize| {
                    let totals = sides.iter().filter_map(|side| side.get(at));
                    let mut totals = totals.filter(|origin| origin.is_total);
                    let first = *trends.get(&totals.next()?.signature)?;
                    (totals.all(|it| trends.get(&it.signature) == Some(&first))).then_some(first)
                };
                (0..it.schema.fields().len()).map(of).collect()
            }
            _ => continue,
        };
        // They are the node's last columns.
        let origins = Origin::of_columns(node).into_iter().rev();
        let found = origins.zip(found.into_iter().rev());
        trends.extend(found.filter_map(|(origin, trend)| Some((origin.signature, trend?))));
    }
    trends
}

/// The columns of `plan` by whose order it keeps one of several rows, such as the latest of a key.
pub(super) fn choices(plan: &LogicalPlan) -> Vec<(String, Trend)> {
    let (mut tested, mut trends) = (HashSet::new(), HashMap::new());
    // A filter comes before the window under it.
    for node in nodes(plan) {
        match node {
            LogicalPlan::Filter(it) => {
                let (below, columns) = (Origin::of_columns(&it.input), it.input.schema());
                let used = it.predicate.column_refs().into_iter();
                let used = used.filter_map(|it| below.get(columns.maybe_index_of_column(it)?));
                tested.extend(used.map(|origin| origin.signature));
            }
            LogicalPlan::Window(it) => {
                let (below, columns) = (Origin::of_columns(&it.input), it.input.schema());
                let signature = |value: &Expr| Origin::of(value, columns, &below).signature;
                let calls = it.window_expr.iter();
                let calls = calls.filter(|call| tested.contains(&signature(call)));
                let orders = calls.filter_map(order_of);
                trends.extend(orders.map(|(value, trend)| (signature(value), trend)));
            }
            _ => {}
        }
    }
    let columns = plan.schema().fields().iter().zip(Origin::of_columns(plan));
    columns
        .filter_map(|(field, it)| Some((field.name().clone(), *trends.get(&it.signature)?)))
        .collect()
}

/// The scans that an outer join replaces by NULLs where they lack a row.
pub(super) fn optional_scans(query: &LogicalPlan) -> HashSet<TableReference> {
    let sides = nodes(query).into_iter().flat_map(|node| match node {
        LogicalPlan::Join(join) => match join.join_type {
            JoinType::Left => vec![&join.right],
            JoinType::Right => vec![&join.left],
            JoinType::Full => vec![&join.left, &join.right],
            _ => Vec::new(),
        },
        _ => Vec::new(),
    });
    let name = |node: &LogicalPlan| match node {
        LogicalPlan::TableScan(scan) => Some(scan.table_name.clone()),
        _ => None,
    };
    let below = sides.flat_map(|side| nodes(side));
    below.filter_map(name).collect()
}

/// For each sum in `query`, a plan for one row that adds a negative term, if any does.
pub(super) fn negative_terms(query: &LogicalPlan) -> Result<Vec<LogicalPlan>> {
    let mut plans = Vec::new();
    for node in nodes(query) {
        let (input, calls) = match node {
            LogicalPlan::Aggregate(it) => (&it.input, &it.aggr_expr),
            LogicalPlan::Window(it) => (&it.input, &it.window_expr),
            _ => continue,
        };
        for call in calls.iter().filter(|it| of_call(it) == Some(Trend::Sums)) {
            let terms = match call.clone().unalias() {
                Expr::AggregateFunction(call) => call.params.args,
                Expr::WindowFunction(call) => call.params.args,
                _ => continue,
            };
            for term in terms {
                let zero = ScalarValue::new_zero(&term.get_type(input.schema())?)?;
                let rows =
                    LogicalPlanBuilder::new_from_arc(input.clone()).filter(term.lt(lit(zero)))?;
                plans.push(rows.project([lit(true)])?.limit(0, Some(1))?.build()?);
            }
        }
    }
    Ok(plans)
}

/// The plan's nodes, each before its inputs.
fn nodes(plan: &LogicalPlan) -> Vec<&LogicalPlan> {
    let mut nodes = Vec::new();
    _ = plan.apply(|node| {
        nodes.push(node);
        Ok(TreeNodeRecursion::Continue)
    });
    nodes
}

/// What a window function first orders by, and how its first row's value of that moves.
fn order_of(call: &Expr) -> Option<(&Expr, Trend)> {
    let window = match call {
        Expr::Alias(alias) => return order_of(&alias.expr),
        Expr::WindowFunction(call) => &call.params,
        _ => return None,
    };
    let mut order = window.order_by.iter();
    let first = order.find(|it| !window.partition_by.contains(&it.expr))?;
    let trend = match first.asc {
        true => Trend::Falls,
        false => Trend::Rises,
    };
    Some((&first.expr, trend))
}

fn of_call(call: &Expr) -> Option<Trend> {
    match FunctionId::of(call) {
        _ if let Expr::Alias(alias) = call => of_call(&alias.expr),
        FunctionId::Sum => Some(Trend::Sums),
        FunctionId::Count | FunctionId::RowNumber | FunctionId::Rank => Some(Trend::Grows),
        FunctionId::Max => Some(Trend::Rises),
        FunctionId::Min => Some(Trend::Falls),
        _ => None,
    }
}

fn has_one_operand(value: &Expr) -> bool {
    let is_mixed = |part: &Expr| Ok(matches!(part, Expr::Literal(..) | Expr::Negative(_)));
    value.exists(is_mixed).is_ok_and(|is_mixed| !is_mixed)
}
