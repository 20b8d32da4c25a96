//! Our joins, aggregates, sorts and windows, which stand in for DataFusion's once a plan is final.
//!
//! Each keeps within the memory limit, and spills what does not fit. `docs/internals/execution.md`
//! says why each is our own.

mod aggregate;
mod columns;
mod compiled;
mod feed;
mod groups;
pub(crate) mod join;
pub(crate) mod keys;
mod projection;
mod radix;
mod rule;
mod sort;
mod streams;
mod window;

pub(crate) use rule::UseOwnOperators;
pub(super) use rule::with_counted_leaves;
pub(crate) use sort::{Runs, sort_together};
