//! Delta tables: their log, their commits, and scans over their Parquet files.
//!
//! The same scan reads Parquet source files, so that they are pruned by the same rules. This is
//! the only folder that uses delta-rs types.

mod cast;
mod changes;
mod checksum;
mod commit;
mod deletion_vector;
mod history;
mod key_index;
mod log;
mod protocol;
mod scan;
mod source;
mod state;
mod stats;
mod types;
mod vacuum;
mod version;

pub(crate) use cast::{cast_batch, cast_exact, show_value};
pub(crate) use commit::{
    BUILD, Commit, Edit, HISTORY, NewFile, NewSchema, OPTIMIZE, QUERY, REPAIR, Staged, TRIAL,
};
pub(crate) use history::vacuumed_since;
pub use history::{AsOf, Version};
pub(crate) use key_index::{IndexBuilder, IndexedKey};
pub(crate) use log::Note;
pub use scan::PruningStep;
pub(crate) use scan::{
    Extreme, FILE, FileSet, FileTable, Funnels, GroupByCodes, ROW, RowGroupCache, annotated,
};
#[cfg(feature = "cluster")]
pub(crate) use scan::{PlannedScan, PortableScan};
pub(crate) use source::{ParquetColumns, ParquetFile, delta_table, parquet_files};
pub(crate) use types::{check_distinct_names, find_field, stored_schema, stored_type, type_name};
pub(crate) use vacuum::Vacuum;
pub use vacuum::{VacuumOptions, Vacuumed};
pub(crate) use version::TableVersion;
