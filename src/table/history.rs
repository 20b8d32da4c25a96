//! Time travel: lists a table's versions, opens an earlier one, and tells what happened since.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::{BUILD, OPTIMIZE, REPAIR, TableVersion};
use crate::delta::log::{Log, LogEntry};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::storage::{Location, Meter};

/// Names an earlier version of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AsOf {
    /// The version with this number.
    Version(u64),
    /// The version that was the latest at this time.
    Time(DateTime<Utc>),
}

impl fmt::Display for AsOf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(version) => write!(f, "version {version}"),
            Self::Time(time) => write!(f, "{time}"),
        }
    }
}

/// One commit in a table's history.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Version {
    /// Versions count from 0.
    pub number: u64,
    /// When it was committed.
    pub time: DateTime<Utc>,
    /// The operation that made it, such as `MERGE`, `OPTIMIZE` or `RESTORE`.
    pub operation: String,
    /// The program that committed it, with its version.
    pub writer: String,
    /// The rows changed and the I/O done up to the commit. `None` for commits by other tools.
    pub figures: Option<Figures>,
    /// How long the run took up to the commit.
    pub elapsed: Option<Duration>,
    /// For a `RESTORE`, the version that was restored.
    pub restored: Option<u64>,
    /// Whether it can still be read. False once it is vacuumed, or another tool has cleaned up the log it needs.
    pub is_kept: bool,
    /// The files that the run read, as positions in the previous version's file list.
    pub(crate) read: Vec<Range<usize>>,
}

impl Version {
    /// Whether a run replaced all rows.
    pub(crate) fn is_build(&self) -> bool {
        self.operation == BUILD
    }

    /// Whether it is a run of the model, as opposed to compaction, vacuum, restore or repair.
    pub(crate) fn is_run(&self) -> bool {
        self.figures.is_some()
            && ![OPTIMIZE, "VACUUM", "RESTORE", REPAIR].contains(&self.operation.as_str())
    }
}

impl TableVersion {
    /// At most `limit` of the commits up to this one, newest first.
    pub fn history(&self, limit: usize) -> BoxFuture<'_, Result<Vec<Version>>> {
        Box::pin(async move {
            let log = Log(&self.location);
            let listing = log.list(0).await?;
            let mut entries = log.entries((listing.first()..=self.version).rev().take(limit));
            let (mut versions, mut oldest) = (Vec::new(), listing.oldest());
            while let Some(entry) = entries.try_next().await? {
                oldest = oldest.max(entry.oldest_kept());
                let note = entry.note.as_ref();
                versions.push(Version {
                    number: entry.version,
                    time: entry.time,
                    operation: entry.operation().to_owned(),
                    writer: entry.writer().to_owned(),
                    figures: note.map(|note| note.figures),
                    elapsed: note.map(|note| Duration::from_millis(note.milliseconds)),
                    restored: note.and_then(|note| note.restored),
                    is_kept: entry.version >= oldest,
                    read: note.map(|note| note.read.clone()).unwrap_or_default(),
                });
            }
            Ok(versions)
        })
    }

    /// Opens the version that `wanted` names, which is this one or an earlier one. Fails if it has been vacuumed.
    pub fn as_of<'a>(&'a self, wanted: AsOf, meter: &'a Arc<Meter>) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let (log, latest) = (Log(&self.location), self.version);
            let refuse = |cause: String| {
                let table = &self.location;
                Error::NotFound(format!(
                    "{table}: {cause}; Engine::history lists the table's versions"
                ))
            };
            if matches!(wanted, AsOf::Version(version) if version > latest) {
                return Err(refuse(format!(
                    "there is no {wanted}, and the latest is {latest}"
                )));
            }
            let listing = log.list(0).await?;
            let first = listing.oldest();
            let versions = (first.max(listing.first())..=latest).rev();
            let (mut entries, mut oldest) = (log.entries(versions), 0);
            while let Some(entry) = entries.try_next().await? {
                oldest = oldest.max(entry.oldest_kept());
                if entry.version < oldest {
                    return Err(refuse(format!(
                        "a vacuum has deleted the table as of {wanted}, and the oldest version left is {oldest}"
                    )));
                }
                let is_wanted = match wanted {
                    AsOf::Version(version) => entry.version == version,
                    AsOf::Time(time) => entry.time <= time,
                };
                if is_wanted {
                    let replay = log.replay(&listing, entry.version).await?;
                    return Self::new(self.location.clone(), replay, meter);
                }
            }
            // Some tools' log clean-up keeps a checkpoint but deletes the entry of the same version.
            if wanted == AsOf::Version(first) && first >= oldest {
                let replay = log.replay(&listing, first).await?;
                return Self::new(self.location.clone(), replay, meter);
            }
            Err(refuse(match first {
                0 => format!("the log does not reach back to {wanted}"),
                _ => format!(
                    "the log has been cleaned up and does not reach back to {wanted}, and the oldest version left is {}",
                    first.max(oldest)
                ),
            }))
        })
    }

    /// The columns added since the last full build, as far back as the log reaches.
    pub fn columns_added_since_build(&self) -> BoxFuture<'_, Result<Vec<String>>> {
        Box::pin(async move {
            let (log, mut first) = (Log(&self.location), self.metadata.clone());
            let mut entries = log.entries((log.list(0).await?.first()..=self.version).rev());
            let mut is_past_build = false;
            while let Some(entry) = entries.try_next().await? {
                is_past_build |= entry.operation() == BUILD;
                if let Some(metadata) = entry.actions()?.metadata {
                    first = metadata;
                    if is_past_build {
                        break;
                    }
                }
            }
            let (first, names) = (
                first.schema()?,
                self.schema().fields().iter().map(|it| it.name()),
            );
            Ok(names
                .filter(|name| first.field_with_name(name).is_err())
                .cloned()
                .collect())
        })
    }

    /// The event-time ranges in which commits after version `seen` may have changed rows.
    pub fn windows_since(&self, seen: Option<u64>) -> BoxFuture<'_, Result<Vec<Range<i64>>>> {
        Box::pin(async move {
            let versions = seen.map_or(0, |seen| seen + 1)..=self.version;
            let (mut entries, mut windows) = (Log(&self.location).entries(versions), Vec::new());
            while let Some(entry) = entries.try_next().await? {
                match &entry.note {
                    Some(note) if !note.windows.is_empty() => {
                        windows.extend(note.windows.iter().cloned());
                    }
                    _ if changes_rows(&entry)? => windows.push(i64::MIN..i64::MAX),
                    _ => {}
                }
            }
            Ok(windows)
        })
    }
}

fn changes_rows(entry: &LogEntry) -> Result<bool> {
    let files = entry.actions()?;
    Ok(files.added.iter().any(|add| add.data_change)
        || files.removed.iter().any(|remove| remove.data_change))
}

/// Whether the table at `location` has been vacuumed after version `seen`, or ever if that is `None`.
pub(crate) async fn vacuumed_since(location: &Location, seen: Option<u64>) -> Result<bool> {
    let mut version = seen.map_or(0, |seen| seen + 1);
    while let Some(entry) = Log(location).entry(version).await? {
        if entry.vacuum().is_some() {
            return Ok(true);
        }
        version += 1;
    }
    Ok(false)
}
