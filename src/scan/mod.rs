//! Parquet scans that skip deleted rows, and whatever a predicate or key set rules out.
//!
//! Pruning goes from coarse to fine: files by the log's min/max statistics, row groups by their footers, then
//! pages by the page index. Then filters and keys are tested on their own columns, and the
//! others are decoded only in the rows that pass.

mod cache;
mod calendar;
mod columns;
mod decode;
mod dictionary;
mod dynamic;
pub(crate) mod exec;
mod fetch;
mod file;
mod file_schema;
mod file_set;
mod filter;
mod footer;
mod indexed;
pub(crate) mod key_index;
mod logical_types;
mod min_max;
mod provider;
mod pruning_metrics;
mod queue;
pub(crate) mod read;
mod reread;
mod row_group;
mod selection;
mod statistics;
mod values;
mod zip;

pub(crate) use cache::RowGroupCache;
pub(crate) use dictionary::GroupByCodes;
pub(crate) use dynamic::{FilterSource, JoinKeys};
pub(crate) use file::DataFile;
pub(crate) use file::load_footers;
pub(crate) use file_set::FileSet;
pub(crate) use footer::Footer;
pub(crate) use key_index::IndexedKey;
pub(crate) use logical_types::annotated;
pub(crate) use min_max::MinMax;
pub(crate) use provider::{FILE, FileTable, ROW};
pub(crate) use pruning_metrics::PruningMetrics;
pub use pruning_metrics::PruningStep;
