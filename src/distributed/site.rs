//! One process of a cluster: the driver, the scheduler or an executor.

use std::path::Path;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::execution::{SessionState, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion_proto::physical_plan::from_proto::parse_physical_expr;
use datafusion_proto::physical_plan::to_proto::serialize_physical_expr;
use prost::Message;

use super::plan::WindowCalls;
use super::wire::Blob;
use crate::error::Result;
use crate::storage::{Location, Meter, Stores};

/// What a process needs to encode, decode and run plans. It is also DataFusion's codec for functions.
#[derive(Debug, Clone)]
pub(super) struct Site {
    /// For messages, such as `the executor 10.0.0.7:50051`.
    pub name: String,
    pub state: Arc<SessionState>,
    pub context: Arc<TaskContext>,
    pub stores: Stores,
    pub meter: Arc<Meter>,
    /// On an executor, the partition of the running task.
    pub partition: usize,
    /// On the driver, those of the plan that is being encoded.
    pub window_calls: WindowCalls,
}

impl Site {
    pub fn new(name: &str, state: Arc<SessionState>, stores: Stores, meter: Arc<Meter>) -> Self {
        Self {
            name: name.into(),
            context: state.task_ctx(),
            state,
            stores,
            meter,
            partition: 0,
            window_calls: WindowCalls::default(),
        }
    }

    /// A copy with a meter of its own, for one task.
    pub fn for_task(&self, partition: usize) -> Self {
        Self {
            meter: Arc::default(),
            partition,
            ..self.clone()
        }
    }

    /// The inverse of [`url`](super::wire::url), with this process's credentials.
    pub fn locate(&self, url: &str) -> Result<Location> {
        self.stores.locate(url, Path::new("/"))
    }

    /// The same, with its traffic counted on the meter.
    pub fn metered(&self, url: &str) -> Result<Location> {
        Ok(self.locate(url)?.metered(&self.meter))
    }

    pub fn encode(&self, expr: &PhysicalExprRef) -> Result<Blob> {
        Ok(Blob(serialize_physical_expr(expr, self)?.encode_to_vec()))
    }

    pub fn decode(&self, expr: &Blob, columns: &Schema) -> Result<PhysicalExprRef> {
        let expr = parse_physical_expr(&expr.message()?, &self.context, columns, self);
        Ok(expr?)
    }
}
