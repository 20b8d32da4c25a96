//! dbt's incremental models without a warehouse.

mod error;
mod storage;

pub use error::{Error, Result};
pub use storage::Meter;
mod sql;
