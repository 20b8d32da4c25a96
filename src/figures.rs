//! What a run changed and cost, and where its time went.

use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

/// What a run changed and cost. Files and bytes are counted where the I/O happens.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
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
    /// The figures of a change in which at most `updates` of the `retired` rows are among those that `arrived`.
    pub(crate) fn of_change(retired: u64, arrived: u64, updates: u64) -> Self {
        let rows_updated = retired.min(arrived).min(updates);
        Self {
            rows_inserted: arrived - rows_updated,
            rows_updated,
            rows_deleted: retired - rows_updated,
            ..Self::default()
        }
    }

    pub(crate) fn add_rows(&mut self, other: Self) {
        self.rows_inserted += other.rows_inserted;
        self.rows_updated += other.rows_updated;
        self.rows_deleted += other.rows_deleted;
    }
}

/// A run's wall time by phase. The phases add up to the whole, and are serialized in seconds.
///
/// Where phases run in parallel, as the batches of a backfill do, the one that started last gets the time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// Rendering Jinja.
    #[serde(serialize_with = "seconds")]
    pub compile: Duration,
    /// Opening tables, listing files, planning SQL, optimizing, pruning, and all that is in no other phase.
    #[serde(serialize_with = "seconds")]
    pub plan: Duration,
    /// Running the plans whose rows do not go straight into files.
    #[serde(serialize_with = "seconds")]
    pub evaluate: Duration,
    /// Writing files, and running the plans whose rows stream into them.
    #[serde(serialize_with = "seconds")]
    pub write: Duration,
    /// Adding the commit to the log, and any checkpoint.
    #[serde(serialize_with = "seconds")]
    pub commit: Duration,
}

impl Timings {
    /// The wall time of the run.
    pub fn total(&self) -> Duration {
        self.compile + self.plan + self.evaluate + self.write + self.commit
    }
}

pub(crate) fn seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}
