//! Commits a staged version by adding its entry to the log.

use std::collections::HashSet;

use chrono::{DateTime, Utc};
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use serde_json::json;

use super::{Edit, Staged};
use crate::delta::deletion_vector::vector_file;
use crate::delta::log::{Add, CommitMetadata, Log, Remove};
use crate::error::{Result, Warning};

/// Commits between checkpoints, and so the most log entries that a run replays.
const CHECKPOINT_INTERVAL: usize = 16;
/// Large entries get their checkpoints sooner, so that a run replays about this much at most. A merge
/// that touches every file of a large table lists them all.
const REPLAYED_BYTES: usize = 256 << 10;
/// Or this much, since a checkpoint takes the longer to write the more files there are.
const REPLAYED_BYTES_PER_FILE: usize = 2 << 10;

/// The operation name of a compaction. A checkpoint always follows it.
pub(crate) const OPTIMIZE: &str = "OPTIMIZE";

/// The operation name of a build that replaces all rows.
pub(crate) const BUILD: &str = "CREATE OR REPLACE TABLE AS SELECT";
/// The operation name of `audit --repair`.
pub(crate) const REPAIR: &str = "REPAIR";

/// How a commit ended. Losing a race to another writer is not an error: the caller retries.
#[derive(Debug, PartialEq)]
pub(crate) enum Commit {
    Done { version: u64 },
    Lost,
}

impl Staged {
    /// Commits atomically, unless another writer committed first. An error does not prove that the commit failed, so
    /// the caller must not delete the files.
    pub fn commit<'a>(
        &'a self,
        operation: &'a str,
        note: CommitMetadata,
    ) -> BoxFuture<'a, Result<Commit>> {
        Box::pin(async move {
            let (log, mut version) = (Log(&self.location), self.version());
            // On a full disk a vacuum cannot commit before it deletes, and holds this lock instead.
            let lock = self.location.lock_shared().await;
            if lock.is_some() && !self.has_files(DateTime::<Utc>::MIN_UTC).await {
                return Ok(Commit::Lost);
            }
            let entry = self.entry(operation, note.clone());
            let files = self.base.as_ref().map_or(0, |base| base.adds.len());
            let entries = REPLAYED_BYTES.max(REPLAYED_BYTES_PER_FILE * files) / entry.len();
            let interval = 1 << entries.clamp(1, CHECKPOINT_INTERVAL).ilog2();
            while let Some(winner) = log.add(version, self.id, entry.clone()).await? {
                // A vacuum changes no rows, so take the next version if it cannot have deleted our files.
                match winner.vacuum() {
                    Some(vacuum) if note.vacuum.is_none() && self.has_files(vacuum.until).await => {
                        version += 1;
                    }
                    _ => return Ok(Commit::Lost),
                }
            }
            drop(lock);
            let checkpoint = async {
                match version > 0 && version % interval == 0 || operation == OPTIMIZE {
                    true => log.checkpoint(version).await,
                    false => Ok(()),
                }
            };
            let (marked, checkpointed, indexed) =
                futures::join!(log.mark_head(version), checkpoint, self.store_key_indexes());
            if let Err(cause) = marked.and(checkpointed).and(indexed) {
                self.meter.warn(Warning::LogMaintenance(format!(
                    "the rows are committed, but the log's upkeep failed: {cause}"
                )));
            }
            Ok(Commit::Done { version })
        })
    }

    /// Whether all the files that this change adds still exist, and were written after `since`.
    async fn has_files(&self, since: DateTime<Utc>) -> bool {
        for name in self.files_beyond_base() {
            let Ok(file) = self.location.join(&name) else {
                return false;
            };
            let found = file.store().head(file.path()).await;
            if !found.is_ok_and(|found| found.last_modified > since) {
                return false;
            }
        }
        true
    }

    /// The paths of the files that the next version needs, and the base version does not.
    pub(super) fn files_beyond_base(&self) -> HashSet<String> {
        let paths = |adds: &[Add]| {
            let mut paths: HashSet<_> = adds.iter().map(|add| add.path.to_string()).collect();
            for vector in adds.iter().filter_map(|add| add.deletion_vector.as_ref()) {
                // No vacuum of ours deletes a vector outside the table's folder.
                paths.extend(vector_file(&self.location, vector).unwrap_or_default());
            }
            paths
        };
        let stored = paths(self.base.as_ref().map_or(&[], |base| &base.adds));
        let edits = self.edits.lock();
        let mut files = &paths(&edits.added) - &stored;
        if let Some((state, true)) = &edits.state {
            files.insert(state.clone());
        }
        files.extend(edits.state_files.iter().cloned());
        files
    }

    fn entry(&self, operation: &str, note: CommitMetadata) -> String {
        let now = Utc::now().timestamp_millis();
        let (base, (protocol, metadata)) = (self.base.as_ref(), self.declarations());
        let mut actions = Vec::new();
        if base.is_none_or(|base| base.protocol != protocol) {
            actions.push(json!({"protocol": protocol}));
        }
        if base.is_none_or(|base| base.metadata != metadata) {
            actions.push(json!({"metaData": metadata}));
        }
        let edits = self.edits.lock();
        let removes = base.iter().flat_map(|base| {
            (edits.removed.iter())
                .map(|(&file, &edit)| Remove::of(&base.adds[file], edit == Edit::Rows, now))
        });
        actions.extend(removes.map(|remove| json!({"remove": remove})));
        actions.extend(edits.added.iter().map(|add| json!({"add": add})));
        let stored = base.iter().flat_map(|base| &base.files().files);
        let read = stored.positions(|file| self.meter.has_read(&file.location));
        let note = CommitMetadata {
            read: super::merge_adjacent(read.map(|file| file..file + 1)),
            actions: Some(actions.len()),
            state: edits.state.as_ref().map(|(name, _)| name.clone()),
            staged_microseconds: edits.duration.map(|it| it.as_micros() as u64),
            windows: edits.windows.clone(),
            row_changes: edits.row_changes.clone(),
            ..note
        };
        let info = json!({"commitInfo": {
            // This key comes first, because the entry's checksum is inserted into it.
            "accrete": note,
            "timestamp": now,
            "operation": operation,
            "operationParameters": {},
            "readVersion": self.base_version(),
            "engineInfo": concat!("accrete/", env!("CARGO_PKG_VERSION")),
            "txnId": self.id,
        }});
        let lines = [&info].into_iter().chain(&actions);
        lines.map(|line| format!("{line}\n")).collect()
    }
}
