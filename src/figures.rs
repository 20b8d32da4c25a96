//! What a run changed and cost.

use serde::{Deserialize, Serialize};

/// What a run changed and cost. Files and bytes are counted where the I/O happens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Figures {
    /// Rows added, not counting new versions of updated rows.
    pub rows_inserted: u64,
    /// Stored rows replaced by a new version.
    pub rows_updated: u64,
    /// Stored rows removed. A rebuild counts all that it replaces, even if it inserts some again.
    pub rows_deleted: u64,
    /// Data files in the model's inputs and in its own table.
    pub files_total: u64,
    /// Those of them from which rows were read.
    pub files_read: u64,
    /// Bytes fetched, metadata included.
    pub bytes_read: u64,
    /// Bytes stored, metadata included.
    pub bytes_written: u64,
}

impl Figures {
    pub(crate) fn add_rows(&mut self, other: Self) {
        self.rows_inserted += other.rows_inserted;
        self.rows_updated += other.rows_updated;
        self.rows_deleted += other.rows_deleted;
    }
}
