//! Carries `FILTER` and `IGNORE NULLS`, which DataFusion 55 drops when it encodes a window function.
//!
//! A physical window function has no accessor for either. So each call gets a unique name in the
//! logical plan, where its clauses are fields, and is looked up by that name when it is encoded.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchemaRef, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::{NullTreatment, WindowFunction};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, Window};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr, SlidingAggregateWindowExpr, StandardWindowExpr,
};
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, WindowAggExec, WindowExpr, WindowUDFExpr, create_udwf_window_expr,
};
use serde::{Deserialize, Serialize};

use super::Plan;
use crate::distributed::Site;
use crate::distributed::wire::Blob;

type Function = Arc<dyn WindowExpr>;

/// The clause that DataFusion's encoding of one call lacks.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Clause {
    IgnoreNulls,
    Filter(Blob),
}

/// The window calls of a plan by their unique names, each with the schema of its input.
#[derive(Debug, Clone, Default)]
pub(in crate::distributed) struct WindowCalls(HashMap<String, (Box<WindowFunction>, DFSchemaRef)>);

impl WindowCalls {
    /// Gives each window call in `plan` a unique name, below a projection that restores its own.
    pub(super) fn name_all(&mut self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let renamed = plan.transform_up_with_subqueries(|node| {
            let LogicalPlan::Window(old) = node else {
                return Ok(Transformed::no(node));
            };
            let mut calls = Vec::new();
            for call in old.window_expr {
                let name = format!("__accrete_window_{}", self.0.len());
                calls.push(match call.unalias_nested().data {
                    Expr::WindowFunction(call) => {
                        let input = old.input.schema().clone();
                        self.0.insert(name.clone(), (call.clone(), input));
                        Expr::WindowFunction(call).alias(name)
                    }
                    other => other,
                });
            }
            let new = Window::try_new(calls, old.input)?;
            let columns = std::iter::zip(new.schema.columns(), old.schema.columns());
            let columns = columns.map(|(new, old)| match new == old {
                true => Expr::Column(new),
                false => Expr::Column(new).alias_qualified(old.relation, old.name),
            });
            let restored = Projection::try_new(columns.collect(), LogicalPlan::Window(new).into());
            Ok(Transformed::yes(LogicalPlan::Projection(restored?)))
        });
        Ok(renamed?.data)
    }
}

pub(super) fn functions(node: &Plan) -> Option<&[Function]> {
    let bounded = node.downcast_ref().map(BoundedWindowAggExec::window_expr);
    bounded.or_else(|| node.downcast_ref().map(WindowAggExec::window_expr))
}

/// The clause of each window function of `node`.
pub(super) fn clauses(node: &Plan, site: &Site) -> Result<Vec<Option<Clause>>> {
    let clause = |function: &Function| {
        // A table provider can plan a window that the logical plan does not show.
        let Some((call, columns)) = site.window_calls.0.get(function.name()) else {
            return plan_err!("the window {} cannot be sent", function.name());
        };
        if udf(function).is_some() {
            let ignores = call.params.null_treatment == Some(NullTreatment::IgnoreNulls);
            return Ok(ignores.then_some(Clause::IgnoreNulls));
        }
        let Some(filter) = &call.params.filter else {
            return Ok(None);
        };
        let props = site.state.execution_props();
        let filter = create_physical_expr(filter, columns, props, &Default::default())?;
        Ok(Some(Clause::Filter(site.encode(&filter)?)))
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
