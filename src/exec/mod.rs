//! Runs logical plans.
//!
//! `session` sets DataFusion up and lists our physical rules. `execution` is where every plan becomes
//! physical and runs. [`Planner`] offers that to strategies, `operators` holds our own operators, and
//! `memory` the limit that they keep to.

pub(crate) mod conform;
mod estimate;
mod execution;
mod fold;
pub(crate) mod join_order;
mod key_pushdown;
pub(crate) mod memory;
pub(crate) mod operators;
mod planner;
mod plans;
mod profile;
mod round_robin;
pub(crate) mod row_hash;
mod session;
mod shared;
mod spool;
pub(crate) mod workers;

pub(crate) use conform::conform;
pub(crate) use estimate::Estimates;
pub(crate) use execution::{Runnable, collect, execute, physical_plan, stream};
pub(crate) use fold::fold;
pub(crate) use key_pushdown::{JoinKey, lossless_cast};
pub use planner::Planner;
pub(crate) use plans::{
    bind_columns, column_position, filter, has_subquery, join_null_safe, numbered, scans, select,
    unquoted,
};
pub(crate) use profile::Profiler;
pub use profile::{OperatorProfile, PlanProfile};
pub(crate) use row_hash::{row_hash, row_hashes};
pub(crate) use session::session;
pub(crate) use shared::share;
pub(crate) use spool::Purpose;
pub use spool::Spool;
pub(crate) use workers::{JOBS_AT_ONCE, Kept, Offload, Workers};
