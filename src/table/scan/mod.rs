//! Scans over Parquet files that skip what a predicate or key set rules out, and dead rows.
//!
//! Pruning goes from coarse to fine: files by the log's bounds, row groups by their footers, then
//! pages by the page index. A scan for keys decodes the key columns first, and the others only in
//! the rows that may match.

mod cache;
mod calendar;
mod coded;
mod exec;
mod extreme;
mod file;
mod file_set;
mod footer;
mod funnel;
mod indexed;
mod logical_types;
#[cfg(feature = "cluster")]
mod portable;
mod provider;
mod read;
mod values;

pub(crate) use cache::RowGroupCache;
pub(crate) use coded::GroupByCodes;
pub(crate) use extreme::Extreme;
pub(crate) use file::DataFile;
pub(super) use file::load_footers;
pub(crate) use file_set::FileSet;
pub(super) use footer::Footer;
pub(crate) use funnel::Funnels;
pub use funnel::PruningStep;
pub(crate) use logical_types::annotated;
#[cfg(feature = "cluster")]
pub(crate) use portable::{PlannedScan, PortableScan};
pub(crate) use provider::{FILE, FileTable, ROW};
