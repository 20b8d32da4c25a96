//! Turns "these rows retire, those arrive" into a staged change: clustered Parquet files,
//! deletion vectors, and a little compaction.

pub(crate) mod cluster;
pub(crate) mod compaction;
mod encoding;
pub(crate) mod file;
mod order;
mod retire;
mod rewrite;
mod row_group;
mod spark;
pub(crate) mod stage;
pub(crate) mod z_order;

pub(crate) use retire::count_retired;
pub(crate) use rewrite::Rewrite;
pub(crate) use stage::Writer;
