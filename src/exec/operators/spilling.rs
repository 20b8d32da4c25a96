//! Puts the operators that hold their input under the memory limit, once a plan is final.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{
    ChildStats, ChildrenPropertiesMode, DisplayAs, DisplayFormatType, ExecutionPlan,
    PlanProperties, ReplaceChildrenOptions, StatisticsArgs,
};
use parking_lot::Mutex;

use super::distinct::with_shared_tables;
use super::feed::Plan;
use super::join::{Join, SharedBuild};
use super::sort::sort;
use super::window::window;

/// It must be the last rule, since others do not recognise the nodes that it has wrapped.
#[derive(Debug)]
pub(crate) struct EnableSpilling;

impl PhysicalOptimizerRule for EnableSpilling {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let wrapped = plan.transform_up(|node| {
            if let Some(aggregate) = node.downcast_ref()
                && let Some(aggregate) = with_shared_tables(aggregate)?
            {
                return Ok(Transformed::yes(Arc::new(aggregate) as _));
            }
            // A sort with a limit holds only that many rows.
            let holds_input = node.is::<HashJoinExec>()
                || node.is::<WindowAggExec>()
                || node.is::<SortExec>() && node.fetch().is_none();
            Ok(match holds_input {
                true => Transformed::yes(Spilling::wrap(node)),
                false => Transformed::no(node),
            })
        });
        Ok(wrapped?.data)
    }

    fn name(&self) -> &str {
        "WithinLimit"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// An operator that is run on pieces of its input. In all else it is `inner`.
struct Spilling {
    inner: Plan,
    build: Mutex<Sharing>,
}

/// A join's shared build side, which is freed once every partition has run.
#[derive(Default)]
struct Sharing {
    build: Option<Arc<SharedBuild>>,
    started: usize,
}

impl Spilling {
    fn wrap(inner: Plan) -> Plan {
        let build = Mutex::default();
        Arc::new(Self { inner, build })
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

impl fmt::Debug for Spilling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

impl DisplayAs for Spilling {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for Spilling {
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

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        if let Some(plan) = self.inner.downcast_ref::<HashJoinExec>() {
            Join::new(plan, context)?.execute(partition, self.shared_build())
        } else if let Some(plan) = self.inner.downcast_ref::<SortExec>() {
            let input = plan.input().execute(partition, context.clone())?;
            Ok(sort(input, plan.expr().clone(), &context))
        } else if let Some(plan) = self.inner.downcast_ref::<WindowAggExec>() {
            window(plan.clone(), partition, context)
        } else {
            self.inner.execute(partition, context)
        }
    }
}
