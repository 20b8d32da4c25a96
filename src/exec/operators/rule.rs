//! The rule that swaps in our own operators, once a plan is otherwise final.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::streaming::StreamingTableExec;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
};

use super::aggregate::with_radix_aggregates;
use super::compiled::with_compiled_expressions;
use super::feed::Plan;
use super::join::{Build, Join};
use super::projection::SlicedProjection;
use super::sort::with_own_sorts;
use super::streams::OnceAsync;
use crate::metrics::{OperatorMetrics, input};

/// It must be the last rule, since others do not recognise the nodes that it has wrapped.
#[derive(Debug)]
pub(crate) struct UseOwnOperators;

impl PhysicalOptimizerRule for UseOwnOperators {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        // First, since it reads what DataFusion's other nodes require of their inputs.
        let plan = with_own_sorts(plan)?;
        let wrapped = with_radix_aggregates(plan)?.transform_up(|node| {
            Ok(match Runner::of(&node)? {
                Some(runner) => Transformed::yes(WrapperExec::wrap(node, runner)),
                None => Transformed::no(node),
            })
        });
        Ok(wrapped?.data)
    }

    fn name(&self) -> &str {
        "UseOwnOperators"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// `plan`, with metrics on the leaves that count no rows themselves, such as spools.
pub(in crate::exec) fn with_counted_leaves(plan: Plan) -> Result<Plan> {
    let wrapped = plan.transform_up(|node| {
        let source = node.downcast_ref().map(DataSourceExec::data_source);
        let in_memory = source.is_some_and(|it| it.downcast_ref::<MemorySourceConfig>().is_some());
        Ok(match in_memory || node.is::<StreamingTableExec>() {
            true => Transformed::yes(WrapperExec::wrap(node, Runner::Counted)),
            false => Transformed::no(node),
        })
    });
    Ok(wrapped?.data)
}

/// What gives the rows of a wrapped node.
enum Runner {
    /// Our join, with the build side that its partitions may share.
    Join(OnceAsync<Build>),
    Projection(SlicedProjection),
    /// A copy of the node with compiled expressions.
    Compiled(Plan),
    /// The node itself, whose rows we count.
    Counted,
}

impl Runner {
    /// `None` if `node` runs best as it is.
    fn of(node: &Plan) -> Result<Option<Self>> {
        if Join::runs(node) {
            return Ok(Some(Self::Join(OnceAsync::default())));
        }
        let compiled = with_compiled_expressions(node)?;
        let sliced = SlicedProjection::of(compiled.as_ref().unwrap_or(node))?;
        Ok((sliced.map(Self::Projection)).or(compiled.map(Self::Compiled)))
    }
}

/// One of DataFusion's nodes in all but how it runs. So it keeps what DataFusion knew of the order
/// and the constants of its rows, which compiled expressions would hide.
struct WrapperExec {
    inner: Plan,
    runner: Runner,
    metrics: OperatorMetrics,
}

impl WrapperExec {
    fn wrap(inner: Plan, runner: Runner) -> Plan {
        Arc::new(Self {
            inner,
            runner,
            metrics: OperatorMetrics::default(),
        })
    }
}

impl fmt::Debug for WrapperExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl DisplayAs for WrapperExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for WrapperExec {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.inner.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(visit)
    }

    fn replace_children(
        self: Arc<Self>,
        children: Vec<Plan>,
        options: ReplaceChildrenOptions,
    ) -> Result<Plan> {
        let replaced = |node: &Plan| node.clone().replace_children(children.clone(), options);
        let inner = replaced(&self.inner)?;
        // A recursion does this in each of its steps, so the expressions are not compiled again.
        let runner = match &self.runner {
            Runner::Join(_) => Runner::Join(OnceAsync::default()),
            Runner::Projection(projection) => Runner::Projection(projection.clone()),
            Runner::Compiled(node) => Runner::Compiled(replaced(node)?),
            Runner::Counted => Runner::Counted,
        };
        Ok(Self::wrap(inner, runner))
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let anew = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute);
        self.replace_children(children, anew)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        self.inner.child_stats_requests(partition)
    }

    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        self.inner.statistics_from_inputs(inputs, args)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        match &self.runner {
            Runner::Compiled(node) => node.metrics(),
            _ => Some(self.metrics.set.clone_inner()),
        }
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let metrics = &self.metrics;
        let rows = match &self.runner {
            Runner::Join(build) => {
                Join::new(&self.inner, &context, metrics)?.execute(partition, build)?
            }
            Runner::Projection(projection) => {
                projection.project(input(self.children()[0].execute(partition, context)?))
            }
            Runner::Compiled(node) => return node.execute(partition, context),
            // Such a leaf does its work, if any, on other threads, so its time here would mislead.
            Runner::Counted => return Ok(metrics.counted(self.inner.execute(partition, context)?)),
        };
        Ok(metrics.counted(metrics.timed_stream(rows)))
    }
}
