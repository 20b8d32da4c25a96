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
use parking_lot::Mutex;

use super::aggregate::with_radix_aggregates;
use super::feed::Plan;
use super::join::{Join, SharedBuild};
use super::sort::with_own_sorts;
use crate::metrics::OperatorMetrics;

/// It must be the last rule, since others do not recognise the nodes that it has wrapped.
#[derive(Debug)]
pub(crate) struct UseOwnOperators;

impl PhysicalOptimizerRule for UseOwnOperators {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        // First, since it reads what DataFusion's other nodes require of their inputs.
        let plan = with_own_sorts(plan)?;
        let wrapped = with_radix_aggregates(plan)?.transform_up(|node| {
            Ok(match Join::runs(&node) {
                true => Transformed::yes(WrapperExec::wrap(node)),
                false => Transformed::no(node),
            })
        });
        super::compiled::with_compiled_expressions(wrapped?.data)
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
            true => Transformed::yes(WrapperExec::wrap(node)),
            false => Transformed::no(node),
        })
    });
    Ok(wrapped?.data)
}

/// A join that our operator runs, or a leaf whose rows we count. In all else it is `inner`.
struct WrapperExec {
    inner: Plan,
    build: Mutex<Sharing>,
    metrics: OperatorMetrics,
}

/// A join's shared build side, which is freed once every partition has run.
#[derive(Default)]
struct Sharing {
    build: Option<Arc<SharedBuild>>,
    started: usize,
}

impl WrapperExec {
    fn wrap(inner: Plan) -> Plan {
        Arc::new(Self {
            inner,
            build: Mutex::default(),
            metrics: OperatorMetrics::default(),
        })
    }

    fn shared_build(&self) -> Arc<SharedBuild> {
        let mut sharing = self.build.lock();
        let build = sharing.build.get_or_insert_default().clone();
        sharing.started += 1;
        if sharing.started == self.properties().partitioning.partition_count() {
            *sharing = Sharing::default();
        }
        build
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
        (self.inner.clone().replace_children(children, options)).map(Self::wrap)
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
        Some(self.metrics.set.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let metrics = &self.metrics;
        let rows = if let Some(join) = Join::new(&self.inner, &context, metrics) {
            join.execute(partition, self.shared_build())
        } else {
            // Such a leaf does its work, if any, on other threads, so its time here would mislead.
            return Ok(metrics.counted(self.inner.execute(partition, context)?));
        };
        Ok(metrics.counted(metrics.timed_stream(rows)))
    }
}
