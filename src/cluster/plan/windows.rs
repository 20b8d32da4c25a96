//! Carries the clauses that DataFusion 55 leaves out when it encodes a window function.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFunctionDefinition, when};
use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, WindowAggExec, WindowExpr, WindowUDFExpr, create_udwf_window_expr,
};

use super::Plan;
use crate::sql::portable::Own;

/// DataFusion's aggregates for which a NULL is as good as no row.
const SKIP_NULLS: [&str; 5] = ["avg", "count", "max", "min", "sum"];

/// `plan` with `sum(x) filter (c) over w` as `sum(case when c then x end) over w`, and so on.
pub(super) fn without_filters(plan: LogicalPlan) -> Result<LogicalPlan> {
    let each = |node: LogicalPlan| {
        if !matches!(node, LogicalPlan::Window(_)) {
            return Ok(Transformed::no(node));
        }
        let names = NamePreserver::new(&node);
        node.map_expressions(|call| {
            let name = names.save(&call);
            Ok(Transformed::yes(name.restore(without_filter(call.unalias())?)))
        })
    };
    Ok(plan.transform_up_with_subqueries(each)?.data)
}

fn without_filter(mut expr: Expr) -> Result<Expr> {
    if let Expr::WindowFunction(call) = &mut expr
        && let WindowFunctionDefinition::AggregateUDF(function) = &call.fun
        && SKIP_NULLS.contains(&function.name())
        && Own::of(function.name(), &**function.inner()).is_some()
        && let [value] = &mut call.params.args[..]
        && let Some(condition) = call.params.filter.take()
    {
        *value = when(*condition, value.clone()).end()?;
    }
    Ok(expr)
}

pub(super) fn functions(node: &Plan) -> Option<&[Arc<dyn WindowExpr>]> {
    let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}

/// For each window function of `node`, whether it has `FILTER`, has `IGNORE NULLS` and is reversed.
/// Only its debug text shows these.
pub(super) fn clauses(node: &Plan) -> Vec<[bool; 3]> {
    let of = |function: &Arc<dyn WindowExpr>| {
        let text = format!("{function:?}");
        ["filter: Some(", "ignore_nulls: true", "is_reversed: true"].map(|it| text.contains(it))
    };
    functions(node).into_iter().flatten().map(of).collect()
}

/// The positions of the functions that have `IGNORE NULLS`.
pub(super) fn ignoring_nulls(node: &Plan) -> Vec<usize> {
    let ignores = |function: &Arc<dyn WindowExpr>| {
        // The flag is the last field, after arguments whose text could hold anything.
        udf(function).is_some_and(|(_, udf)| format!("{udf:?}").ends_with("ignore_nulls: true }"))
    };
    let all = functions(node).into_iter().flatten().enumerate();
    all.filter_map(|(at, it)| ignores(it).then_some(at)).collect()
}

/// `node` with `IGNORE NULLS` in the functions at `positions`.
pub(super) fn ignore_nulls(node: Plan, positions: &[usize]) -> Result<Plan> {
    let Some(all) = functions(&node).filter(|_| !positions.is_empty()) else {
        return Ok(node);
    };
    let (input, mut all) = (node.children()[0].clone(), all.to_vec());
    for (at, function) in all.iter_mut().enumerate() {
        if let Some((call, udf)) = udf(function).filter(|_| positions.contains(&at)) {
            let name = call.name().to_owned();
            let own = create_udwf_window_expr(udf.fun(), udf.args(), &input.schema(), name, true)?;
            let frame = call.get_window_frame().clone();
            *function = Arc::new(StandardWindowExpr::new(own, call.partition_by(), call.order_by(), frame));
        }
    }
    Ok(match node.downcast_ref::<BoundedWindowAggExec>() {
        Some(it) => Arc::new(BoundedWindowAggExec::try_new(all, input, it.input_order_mode.clone(), true)?),
        None => Arc::new(WindowAggExec::try_new(all, input, true)?),
    })
}

fn udf(function: &Arc<dyn WindowExpr>) -> Option<(&StandardWindowExpr, &WindowUDFExpr)> {
    let call = function.as_any().downcast_ref::<StandardWindowExpr>()?;
    Some((call, call.get_standard_func_expr().as_any().downcast_ref()?))
}
