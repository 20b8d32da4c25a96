//! Writes a strategy's change as uncommitted files: clustered Parquet files for new rows, deletion
//! vectors for the stored rows that it retires (updates or deletes), and some compaction.

pub(crate) mod cluster;
mod column;
pub(crate) mod compaction;
pub(crate) mod file;
pub(crate) mod index;
mod order;
mod retire;
mod retired_rows;
mod rewrite;
mod row_group;
mod spark;
mod splice;
pub(crate) mod stage;
pub(crate) mod z_order;

pub(crate) use retire::count_retired;
pub(crate) use rewrite::Rewrite;
pub(crate) use stage::Writer;
