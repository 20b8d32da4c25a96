//! What a run of a model did.

use serde::Serialize;

use crate::storage::Meter;

/// The result of a model that ran.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Outcome {
    /// What was done to the table.
    pub action: Action,
    /// The table's version afterwards. A view has none.
    pub version: Option<u64>,
    /// What it changed and cost.
    pub figures: Figures,
    /// What the user should know, though the run succeeded.
    pub warnings: Vec<String>,
}

/// What a run did to its table.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Action {
    /// The model's rows became the table.
    Built,
    /// A batch was applied.
    Incremented {
        /// The strategy's name.
        strategy: String,
    },
    /// The batch changed nothing, and nothing was written.
    Unchanged,
    /// The model is a view.
    View,
}

/// What a run changed and cost. Files and bytes are counted where the I/O happens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Figures {
    /// Rows added, not counting new versions of updated rows.
    pub rows_inserted: u64,
    /// Stored rows replaced by a new version.
    pub rows_updated: u64,
    /// Stored rows removed by a strategy. A rebuild counts none.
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
    /// These row counts, with the I/O that `meter` has seen.
    pub(super) fn metered(self, meter: &Meter) -> Self {
        Self {
            files_total: meter.files_total(),
            files_read: meter.files_read(),
            bytes_read: meter.bytes_read(),
            bytes_written: meter.bytes_written(),
            ..self
        }
    }
}
