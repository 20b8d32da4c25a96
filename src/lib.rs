//! dbt's incremental models without a warehouse.

mod error;
mod prune;
mod storage;
mod table;
mod task;
mod write;

pub use error::{Error, Result};
pub use storage::Meter;
mod sql;
