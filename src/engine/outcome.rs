//! What a run of a model did.

use std::collections::BTreeMap;
use std::ops::Range;

use chrono::{DateTime, Utc};

use crate::error::Warning;
use crate::figures::{Figures, Timings};
use crate::storage::Meter;
use crate::strategy::RebuildReason;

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
    /// Where its time went.
    pub timings: Timings,
    /// What the user should know, though the run succeeded.
    pub warnings: Vec<Warning>,
    /// The windows that a microbatch model built.
    pub batches: Vec<Range<DateTime<Utc>>>,
    /// How many tasks each executor of a cluster did. Empty if the model ran in process.
    pub cluster_tasks: BTreeMap<String, u64>,
}

/// What a run did to its table.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// The model's rows became the table.
    Built,
    /// The rows of a model that can follow changes became the table again.
    Rebuilt {
        /// Why it could not compute less.
        reason: RebuildReason,
    },
    /// What an audit had found was mended.
    Repaired,
    /// A batch was applied.
    Incremented {
        /// The strategy's name, or `refresh` for a plain table.
        strategy: String,
    },
    /// The batch changed nothing, and nothing was written.
    Unchanged,
    /// Rows were moved between files, and none changed.
    Optimized {
        /// Data files in the table before.
        files_before: usize,
        /// Data files in it now.
        files_after: usize,
    },
    /// The model is a view.
    View,
    /// The model's rows were written as files outside the lake.
    Exported {
        /// The file or folder.
        location: String,
    },
}

impl Action {
    /// Whether the table was written anew, so that all its earlier rows count as deleted.
    pub fn replaces_all_rows(&self) -> bool {
        matches!(self, Self::Built | Self::Rebuilt { .. })
    }
}

impl Outcome {
    /// With the row counts of `rows`, and the I/O and warnings that `meter` has seen.
    pub(super) fn new(action: Action, version: Option<u64>, rows: Figures, meter: &Meter) -> Self {
        Self {
            action,
            version,
            figures: meter.figures(rows),
            timings: Timings::default(),
            warnings: meter.warnings(),
            batches: Vec::new(),
            cluster_tasks: meter.cluster_tasks(),
        }
    }
}
