//! The logical optimizer: the order of DataFusion's rules, and ours. Any of ours can be left out.

mod anti_join;
mod coercion;
mod exists_extreme;
mod guarded_columns;
mod masked_aggregates;
mod null_safe_keys;
mod or_join;
mod schedule;
mod year_range;

pub(super) use coercion::CoerceTypes;
pub(super) use schedule::Schedule;
pub(crate) use schedule::normalize;
