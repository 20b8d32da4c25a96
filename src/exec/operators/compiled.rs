//! Has DataFusion's filters, projections and ungrouped aggregates evaluate [compiled](sql::compile) expressions.

use std::sync::Arc;

use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::projection::ProjectionExec;

use super::feed::Plan;
use crate::sql;

/// A copy of `node`, or `None` if it has nothing to gain.
pub(super) fn with_compiled_expressions(node: &Plan) -> Result<Option<Plan>> {
    let mut is_changed = false;
    let mut compile = |expr: &Arc<dyn PhysicalExpr>| {
        sql::compile(expr).inspect(|compiled| is_changed |= !Arc::ptr_eq(compiled, expr))
    };
    let copy: Plan = if let Some(filter) = node.downcast_ref::<FilterExec>() {
        let filter = FilterExecBuilder::from(filter).with_predicate(compile(filter.predicate())?);
        if !is_changed {
            return Ok(None);
        }
        Arc::new(filter.build()?)
    } else if let Some(projection) = node.downcast_ref::<ProjectionExec>() {
        let exprs = projection.expr().iter();
        let exprs = exprs.map(|it| Ok((compile(&it.expr)?, it.alias.clone())));
        let (exprs, input) = (
            exprs.collect::<Result<Vec<_>>>()?,
            projection.input().clone(),
        );
        if !is_changed {
            return Ok(None);
        }
        Arc::new(ProjectionExec::try_new_with_schema_metadata(
            exprs,
            input,
            &node.schema(),
        )?)
    } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>()
        && aggregate.group_expr().is_true_no_grouping()
        && aggregate.mode().input_mode() == AggregateInputMode::Raw
        && (aggregate.aggr_expr().iter()).all(|it| it.order_bys().is_empty() && !it.is_reversed())
    {
        let mut calls = aggregate.aggr_expr().to_vec();
        for call in &mut calls {
            let args = call
                .expressions()
                .iter()
                .map(&mut compile)
                .collect::<Result<_>>()?;
            if let Some(compiled) = call.with_new_expressions(args, Vec::new()) {
                *call = Arc::new(compiled);
            }
        }
        let filters = aggregate.filter_expr().iter();
        let filters = filters.map(|filter| filter.as_ref().map(&mut compile).transpose());
        let filters = filters.collect::<Result<_>>()?;
        if !is_changed {
            return Ok(None);
        }
        let (mode, keys) = (*aggregate.mode(), aggregate.group_expr().clone());
        let (input, schema) = (aggregate.input().clone(), aggregate.input_schema());
        Arc::new(AggregateExec::try_new(
            mode, keys, calls, filters, input, schema,
        )?)
    } else {
        return Ok(None);
    };
    Ok(Some(copy))
}
