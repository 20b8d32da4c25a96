//! Carries `FILTER` and `IGNORE NULLS`, which DataFusion 55 leaves out when it encodes a window function.
//!
//! A planned function shows them only in its debug text. Its filter is so planned once more from the
//! logical plan, and known by that text.

use std::sync::Arc;

use datafusion::common::plan_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr,
};
use datafusion::physical_expr::{PhysicalExprRef, create_physical_expr};
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, WindowAggExec, WindowExpr, WindowUDFExpr, create_udwf_window_expr,
};
use serde::{Deserialize, Serialize};

use super::{Plan, Site};
use crate::wire::{Blob, Exprs};

type Function = Arc<dyn WindowExpr>;

/// What one function loses.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Clause {
    IgnoreNulls,
    Filter(Blob),
}

/// The filters of the window functions in an optimized plan.
pub(super) fn filters(plan: &LogicalPlan, state: &SessionState) -> Result<Vec<PhysicalExprRef>> {
    let mut filters = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Window(window) = node {
            for call in &window.window_expr {
                if let Expr::WindowFunction(call) = call.clone().unalias_nested().data
                    && let Some(filter) = call.params.filter
                {
                    let (columns, props) = (window.input.schema(), state.execution_props());
                    filters.extend(create_physical_expr(
                        &filter,
                        columns,
                        props,
                        &Default::default(),
                    ));
                }
            }
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(filters)
}

pub(super) fn functions(node: &Plan) -> Option<&[Function]> {
    let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}

/// The clause of each window function of `node`.
pub(super) fn clauses(node: &Plan, site: &Site) -> Result<Vec<Option<Clause>>> {
    let clause = |function: &Function| {
        let unknown = || plan_datafusion_err!("the window {} cannot be sent", function.name());
        // Both are last among their fields, after arguments whose text could hold anything.
        if let Some(udf) = udf(function) {
            let text = format!("{udf:?}");
            let ends = |ignores| {
                text.ends_with(&format!("is_reversed: false, ignore_nulls: {ignores} }}"))
            };
            return match (ends(true), ends(false)) {
                (false, false) => Err(unknown()),
                (ignores, _) => Ok(ignores.then_some(Clause::IgnoreNulls)),
            };
        }
        let text = format!("{function:?}");
        if text.ends_with("filter: None }") {
            return Ok(None);
        }
        let is_own =
            |filter: &&PhysicalExprRef| text.ends_with(&format!("filter: Some({filter:?}) }}"));
        let filter = site
            .window_filters
            .iter()
            .find(is_own)
            .ok_or_else(unknown)?;
        Ok(Some(Clause::Filter(site.encode(filter)?)))
    };
    functions(node).into_iter().flatten().map(clause).collect()
}

/// `node`, as it was decoded, with its `clauses`.
pub(super) fn restore(node: Plan, clauses: &[Option<Clause>], site: &Site) -> Result<Plan> {
    let Some(all) = functions(&node).filter(|_| clauses.iter().any(Option::is_some)) else {
        return Ok(node);
    };
    let (input, mut all) = (node.children()[0].clone(), all.to_vec());
    for (function, clause) in all.iter_mut().zip(clauses) {
        let filter = match clause {
            None => continue,
            Some(Clause::IgnoreNulls) => None,
            Some(Clause::Filter(filter)) => Some(site.decode(filter, &input.schema())?),
        };
        let (keys, order) = (function.partition_by(), function.order_by());
        let (frame, any) = (function.get_window_frame().clone(), function.as_any());
        if let Some(udf) = udf(function) {
            let name = function.name().to_owned();
            let own = create_udwf_window_expr(udf.fun(), udf.args(), &input.schema(), name, true)?;
            *function = Arc::new(StandardWindowExpr::new(own, keys, order, frame));
        } else if let Some(plain) = any.downcast_ref::<PlainAggregateWindowExpr>() {
            let own = Arc::new(plain.get_aggregate_expr().clone());
            *function = Arc::new(PlainAggregateWindowExpr::new(
                own, keys, order, frame, filter,
            ));
        } else if let Some(sliding) = any.downcast_ref::<SlidingAggregateWindowExpr>() {
            let own = Arc::new(sliding.get_aggregate_expr().clone());
            *function = Arc::new(SlidingAggregateWindowExpr::new(
                own, keys, order, frame, filter,
            ));
        }
    }
    Ok(match node.downcast_ref::<BoundedWindowAggExec>() {
        Some(it) => Arc::new(BoundedWindowAggExec::try_new(
            all,
            input,
            it.input_order_mode.clone(),
            true,
        )?),
        None => Arc::new(WindowAggExec::try_new(all, input, true)?),
    })
}

fn udf(function: &Function) -> Option<&WindowUDFExpr> {
    let call = function.as_any().downcast_ref::<StandardWindowExpr>()?;
    call.get_standard_func_expr().as_any().downcast_ref()
}
