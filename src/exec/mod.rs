//! Runs logical plans. [`Planner`] is the way in for every layer above.

pub(crate) mod conform;
mod keys_of;
pub(crate) mod memory;
pub(crate) mod operators;
mod planner;
mod plans;
pub(crate) mod row_hash;
mod spool;
mod workers;

pub(crate) use conform::conform;
pub use planner::Planner;
pub(crate) use plans::{
    column_position, filter, join_null_safe, numbered, scans, select, unquoted,
};
pub(crate) use row_hash::row_hash;
pub use spool::Spool;
pub(crate) use workers::{JOBS_AT_ONCE, Kept, Offload, Workers};
#[cfg(feature = "cluster")]
pub(crate) use workers::{Job, Terms};
