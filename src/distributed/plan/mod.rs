//! Turns a physical plan into one that Ballista can schedule but cannot change.
//!
//! The driver's plan is final. Each operator is wrapped in an opaque [`StepExec`], and steps are joined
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
//! Ballista would otherwise optimize joins and sorts again, without our rules. DataFusion's encoding
//! also drops some fields, so the driver decodes each operator once as a check before it is sent.

mod codec;
mod distribute;
mod draft;
mod items;
mod operator;
mod pinned;
mod ranges;
mod scratch;
mod step;
mod windows;

use std::sync::Arc;

use datafusion::physical_plan::ExecutionPlan;

pub(super) use codec::{Codec, to_bytes};
pub(super) use draft::{DraftPlan, PlanSize};
pub(super) use items::items;
pub(super) use ranges::Sample;
pub(super) use scratch::{Scratch, ScratchPart, ScratchTable};
pub(super) use step::{StepExec, StepKind};
pub(super) use windows::WindowCalls;

use super::Site;

pub(super) type Plan = Arc<dyn ExecutionPlan>;
