//! Our physical operators, which keep joins, sorts and windows within the memory limit.
//!
//! DataFusion's own fail, or ignore the limit, when their input is too large. Here each is given
//! its input in parts that are known to fit, which is one part unless memory is short. DataFusion's
//! aggregates spill by themselves when the pool refuses them.

mod aggregate;
mod columns;
mod compiled;
mod feed;
mod groups;
pub(crate) mod join;
pub(crate) mod keys;
mod radix;
mod sort;
mod spilling;
mod window;

pub(crate) use sort::{Runs, sort_together};
pub(crate) use spilling::EnableSpilling;
pub(super) use spilling::with_counted_leaves;
