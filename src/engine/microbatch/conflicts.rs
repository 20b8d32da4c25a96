//! Which windows other writers have changed since a run pinned its inputs.
//!
//! Rows computed from those inputs may be older than another writer's, and must not replace them.

use std::ops::Range;

use tokio::sync::Mutex;

use crate::error::Result;
use crate::strategy::Batch;
use crate::table::TableVersion;

pub(super) struct ConflictChecker(Mutex<SeenCommits>);

struct SeenCommits {
    /// The version up to which commits are accounted for.
    seen: Option<u64>,
    windows: Vec<Range<i64>>,
}

impl ConflictChecker {
    /// `table` must have been opened before any input.
    pub fn since(table: Option<&TableVersion>) -> Self {
        Self(Mutex::new(SeenCommits {
            seen: table.map(TableVersion::number),
            windows: Vec::new(),
        }))
    }

    /// Whether another writer has changed any of `batches`, by the version `table`.
    pub async fn touched(&self, table: Option<&TableVersion>, batches: &[Batch]) -> Result<bool> {
        let mut known = self.0.lock().await;
        if let Some(table) = table {
            let windows = table.windows_since(known.seen).await?;
            known.windows.extend(windows);
            known.seen = Some(table.number());
        }
        let overlaps = |window: &Range<i64>| {
            (batches.iter()).any(|it| window.start < it.span.end && it.span.start < window.end)
        };
        Ok(known.windows.iter().any(overlaps))
    }

    /// Notes a version that the run committed itself, on the last one that it asked about.
    pub async fn note_own_commit(&self, version: Option<u64>) {
        let mut known = self.0.lock().await;
        known.seen = known.seen.max(version);
    }
}
