//! Turns "these rows retire, those arrive" into a staged change: clustered Parquet files,
//! deletion vectors, and a little compaction.

mod cluster;
mod curve;
mod encoding;
mod file;
mod layout;
mod order;
#[cfg(feature = "cluster")]
mod portable;
mod retire;
mod rewrite;
mod row_group;
mod spark;
mod stage;
mod upkeep;
mod workers;

pub(crate) use layout::Layout;
pub use layout::{ClusterMethod, FileSizes};
pub(crate) use retire::count_retired;
pub(crate) use rewrite::Rewrite;
pub(crate) use stage::{Fill, Writer};
pub(crate) use workers::{JOBS_AT_ONCE, Kept, Offload, Workers};
#[cfg(feature = "cluster")]
pub(crate) use {
    curve::PortableCurve,
    portable::{PortableOrder, PortableWrite},
    workers::{Job, Terms},
};
