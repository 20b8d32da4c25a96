//! Plans as they travel.
//!
//! The driver's plan is final. It leaves as [`Step`]s, which the scheduler cannot look into, joined
//! by DataFusion's own repartitions, coalesces and unions. Ballista cuts it into stages at those and
//! gives each task one partition, and the executor turns the steps back into operators:
//!
//! ```text
//! Step: write
//!   Step: final aggregate
//!     RepartitionExec: Hash([day], 120)        <- Ballista's shuffle
//!       Step: partial aggregate
//!         Step: scan
//!           DataSourceExec: 120 partitions     <- one row in each, which lists its row groups
//! ```
//!
//! Ballista would otherwise choose joins and sorts again without our rules, and DataFusion's encoding
//! of them loses parts of some. Here each operator is decoded once before it leaves, as a check.

mod codec;
mod distribute;
mod draft;
mod functions;
mod items;
mod operator;
mod pinned;
mod ranges;
mod scratch;
mod step;
#[cfg(test)]
mod tests;
mod windows;

use std::sync::Arc;

use datafusion::execution::{SessionState, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;

pub(super) use codec::{Codec, to_bytes};
pub(super) use draft::{Draft, Size};
pub(super) use items::items;
pub(super) use ranges::Sample;
pub(super) use scratch::{Part, Scratch, ScratchTable};
pub(super) use step::{Step, Work};

use crate::storage::{Meter, Stores};

pub(super) type Plan = Arc<dyn ExecutionPlan>;

/// A process that makes or runs plans, and what it has to do so.
#[derive(Debug, Clone)]
pub(super) struct Site {
    /// For messages, such as `the executor 10.0.0.7:50051`.
    pub name: String,
    pub state: Arc<SessionState>,
    context: Arc<TaskContext>,
    pub stores: Stores,
    pub meter: Arc<Meter>,
    /// Which of its stage's partitions the task has.
    pub task: usize,
    /// Those of the plan that is being sent.
    window_filters: Vec<PhysicalExprRef>,
}

impl Site {
    pub fn new(name: &str, state: Arc<SessionState>, stores: Stores, meter: Arc<Meter>) -> Self {
        Self {
            name: name.into(),
            context: state.task_ctx(),
            state,
            stores,
            meter,
            task: 0,
            window_filters: Vec::new(),
        }
    }

    /// The same, with a meter for one task.
    pub fn for_task(&self, task: usize) -> Self {
        Self {
            meter: Arc::default(),
            task,
            ..self.clone()
        }
    }
}
