//! Runs a microbatch model: decides which batches are due, builds them, and commits them in groups.
//!
//! Each batch is computed on its own, so that one can fail while the others stand. They are
//! written and committed many at a time, since a commit and a file for each would cost more than
//! their rows.

mod conflicts;
mod expired;
mod groups;
mod lookback;
mod plan;
mod runner;
mod schedule;
mod source;
mod state;

pub(super) use expired::expiry;
pub(crate) use plan::BatchStatus;
pub(super) use plan::{due, states, whole};
pub(super) use runner::Runner;
pub use schedule::Batches;
pub(super) use source::BatchSource;
