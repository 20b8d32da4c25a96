//! Turns "these rows retire, those arrive" into a staged change: clustered Parquet files,
//! deletion vectors, and a little compaction.

mod cluster;
mod encoding;
mod file;
mod layout;
mod order;
mod retire;
mod stage;
mod upkeep;

pub(crate) use file::logical_size;
pub use layout::FileSizes;
pub(crate) use layout::Layout;
pub(crate) use stage::{Rewrite, Writer};
