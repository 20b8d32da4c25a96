//! Keeps DataFusion's rules from choosing operators that need all partitions in one process.

use std::fmt;
use std::sync::Arc;

use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Distribution, OrderingRequirements, PhysicalExpr};
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, InputDistributionRequirements,
    PlanProperties, StatisticsArgs, replace_children_if_necessary,
};

use super::{Plan, windows};
use crate::exec::operators::join::follows_each_row;

/// Wraps an operator so that no optimizer rule recognises and rewrites it.
#[derive(Debug)]
pub(super) struct PinnedExec {
    pub inner: Plan,
    /// Whether one task must see all rows of its inputs.
    is_one_task: bool,
}

impl PinnedExec {
    /// `node` in a form that is right when each partition runs in another process.
    pub fn if_needed(node: Plan) -> Result<Plan> {
        let is_one_task = if let Some(join) = node.downcast_ref::<HashJoinExec>() {
            match join.mode {
                // One NULL anywhere decides a `not in` for every row.
                _ if join.null_aware => true,
                // With the left side broadcast, a task would emit a left row as unmatched
                // although another task has matched it.
                PartitionMode::CollectLeft if !follows_each_row(join.join_type.swap()) => {
                    let builder = join
                        .builder()
                        .with_partition_mode(PartitionMode::Partitioned);
                    return builder.build_exec();
                }
                _ => return Ok(node),
            }
        } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
            !follows_each_row(join.join_type().swap())
        } else if node.is::<UnionExec>() || windows::functions(&node).is_some() {
            // A union could be interleaved, and a window reversed.
            false
        } else {
            return Ok(node);
        };
        let inner = node;
        Ok(Arc::new(Self { inner, is_one_task }))
    }
}

impl DisplayAs for PinnedExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        self.inner.fmt_as(format, f)
    }
}

impl ExecutionPlan for PinnedExec {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.inner.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.inner.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        match self.is_one_task {
            true => InputDistributionRequirements::new(vec![Distribution::SinglePartition; 2]),
            false => self.inner.input_distribution_requirements(),
        }
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        self.inner.required_input_ordering()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.inner.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            inner: replace_children_if_necessary(self.inner.clone(), children)?,
            is_one_task: self.is_one_task,
        }))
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

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.inner.execute(partition, context)
    }
}
