//! Turns "these rows retire, those arrive" into a staged change: clustered Parquet files,
//! deletion vectors, and a little compaction.

mod cluster;
mod compaction;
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
mod z_order;

pub(crate) use layout::Layout;
pub use layout::{ClusterMethod, FileSizes};
pub(crate) use retire::count_retired;
pub(crate) use rewrite::Rewrite;
pub(crate) use stage::{Fill, Writer};
#[cfg(feature = "cluster")]
pub(crate) use {
    portable::{PortableOrder, PortableWrite},
    z_order::PortableCurve,
};
