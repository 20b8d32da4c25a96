//! Has DataFusion's filters, projections and ungrouped aggregates evaluate [compiled](sql::compile) expressions.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
};

use super::feed::Plan;
use super::projection::{project, unbounded_columns};
use crate::metrics::{OperatorMetrics, input};
use crate::sql;

pub(super) fn with_compiled_expressions(plan: Plan) -> Result<Plan> {
    let compiled = plan.transform_up(|node| {
        Ok(match compiled(&node)? {
            Some(compiled) => Transformed::yes(compiled),
            None => Transformed::no(node),
        })
    });
    Ok(compiled?.data)
}

/// `None` if the node has nothing to gain.
fn compiled(node: &Plan) -> Result<Option<Plan>> {
    let mut is_changed = false;
    let mut compile = |expr: &Arc<dyn PhysicalExpr>| {
        sql::compile(expr).inspect(|compiled| is_changed |= !Arc::ptr_eq(compiled, expr))
    };
    let running: Plan = if let Some(filter) = node.downcast_ref::<FilterExec>() {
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
        if !is_changed && unbounded_columns(projection).is_empty() {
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
    let planned = node.clone();
    let is_sliced = (running.downcast_ref()).is_some_and(|it| !unbounded_columns(it).is_empty());
    let sliced = is_sliced.then(OperatorMetrics::default);
    Ok(Some(Arc::new(CompiledExec {
        planned,
        running,
        sliced,
    })))
}

/// Keeps what DataFusion knew of the order and the constants of the rows, which it cannot tell from
/// compiled expressions.
#[derive(Debug)]
struct CompiledExec {
    planned: Plan,
    running: Plan,
    /// The metrics of a projection that we run in slices.
    sliced: Option<OperatorMetrics>,
}

impl DisplayAs for CompiledExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.planned.fmt_as(format, f)
    }
}

impl ExecutionPlan for CompiledExec {
    fn name(&self) -> &str {
        self.planned.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.planned.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.planned.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.planned.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let anew = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        let planned = self.planned.clone().replace_children(children, anew)?;
        Ok(compiled(&planned)?.unwrap_or(planned))
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.planned.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.planned.statistics_from_inputs(inputs, args)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let own = self.sliced.as_ref().map(|it| it.set.clone_inner());
        own.or_else(|| self.running.metrics())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let projection = self.running.downcast_ref::<ProjectionExec>();
        let Some((projection, metrics)) = projection.zip(self.sliced.as_ref()) else {
            return self.running.execute(partition, context);
        };
        let rows = input(projection.input().execute(partition, context)?);
        Ok(metrics.counted(metrics.timed_stream(project(projection, rows)?)))
    }
}
