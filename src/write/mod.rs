//! Turns "these rows retire, those arrive" into a staged change: clustered Parquet files,
//! deletion vectors, and a little compaction.

mod cluster;
mod curve;
mod encoding;
mod file;
mod layout;
mod order;
mod retire;
mod rewrite;
mod row_group;
mod stage;
mod upkeep;

pub(crate) use layout::Layout;
pub use layout::{ClusterMethod, FileSizes};
pub(crate) use retire::count_retired;
pub(crate) use rewrite::Rewrite;
pub(crate) use stage::Writer;
