//! Runs one of DataFusion's operators on streams that are already open.

use std::fmt;
use std::sync::{Arc, LazyLock};

use datafusion::common::internal_datafusion_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use parking_lot::Mutex;

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// `context` with no memory limit, for an operator whose input has been charged for already.
pub(super) fn unlimited(context: &TaskContext) -> Arc<TaskContext> {
    static UNLIMITED: LazyLock<Arc<RuntimeEnv>> = LazyLock::new(Arc::default);
    Arc::new(TaskContext::new(
        None,
        context.session_id(),
        context.session_config().clone(),
        Default::default(),
        Default::default(),
        Default::default(),
        Default::default(),
        UNLIMITED.clone(),
    ))
}

/// A leaf whose partitions are streams that are already open, so each can be run only once.
pub(super) struct StreamSourceExec {
    properties: Arc<PlanProperties>,
    partitions: Mutex<Vec<Option<Rows>>>,
}

impl StreamSourceExec {
    /// Stands in for `plan`, with its order and its partitions. They are [given](Self::give) later.
    pub fn like(plan: &Plan) -> Arc<Self> {
        let count = plan.properties().partitioning.partition_count();
        Arc::new(Self {
            properties: plan.properties().clone(),
            partitions: Mutex::new((0..count).map(|_| None).collect()),
        })
    }

    pub fn give(self: &Arc<Self>, partition: usize, rows: Rows) -> Plan {
        self.partitions.lock()[partition] = Some(rows);
        self.clone()
    }
}

impl fmt::Debug for StreamSourceExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("StreamSourceExec")
    }
}

impl DisplayAs for StreamSourceExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("StreamSourceExec")
    }
}

impl ExecutionPlan for StreamSourceExec {
    fn name(&self) -> &str {
        "StreamSourceExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, partition: usize, _: Arc<TaskContext>) -> Result<Rows> {
        let rows = self.partitions.lock()[partition].take();
        rows.ok_or_else(|| internal_datafusion_err!("partition {partition} was run twice"))
    }
}
