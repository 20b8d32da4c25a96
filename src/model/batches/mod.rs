//! Runs a microbatch model: decides which batches are due, builds them, and commits them in groups.
//!
//! Each batch is computed on its own, so that one can fail while the others stand. They are
//! written and committed many at a time, since a commit and a file for each would cost more than
//! their rows.

mod agenda;
mod expired;
mod groups;
mod ledger;
mod rivals;
mod runner;
mod schedule;
mod source;
mod watch;

pub(crate) use agenda::BatchState;
pub(super) use agenda::{due, states, whole};
pub(super) use expired::expiring;
pub(super) use runner::Runner;
pub use schedule::Batches;
pub(super) use source::BatchSource;
