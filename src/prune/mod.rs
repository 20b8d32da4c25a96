//! Data skipping: decides from min/max statistics which files, row groups and pages a scan can skip.
//!
//! Nothing here does I/O. As in a zone map, a *zone* is any run of rows with statistics: a file, a row group or a page.
//! A zone with unknown statistics is kept, so pruning never loses rows.

mod bucket;
mod calendar;
mod coarse;
pub(crate) mod key_filter;
pub(crate) mod key_set;
mod pruner;
mod zones;

pub(crate) use bucket::Bucket;
pub(crate) use calendar::Calendar;
pub use calendar::Granularity;
pub(crate) use coarse::CoarseKeys;
pub(crate) use key_filter::{KeyFilter, hash_rows, test_each};
pub use key_set::KeySet;
pub(crate) use key_set::partition_point;
pub(crate) use pruner::Pruner;
pub(crate) use zones::{MinMaxStats, Nulls, Zones, supports_min_max};

#[cfg(test)]
mod tests;
