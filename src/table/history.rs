//! A table's earlier versions: listing them, finding one, and what happened since.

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
pub enum AsOf {
    /// The one with this number.
    Version(u64),
    /// The one that was the latest at this time.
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
    /// What made it, such as `MERGE`, `OPTIMIZE` or `RESTORE`.
    pub operation: String,
    /// The program that committed it, with its version.
    pub writer: String,
    /// What the run had changed and cost by then. Other tools give none.
    pub figures: Option<Figures>,
    /// How long the run had worked on it.
    pub elapsed: Option<Duration>,
    /// The version that it restored.
    pub restored: Option<u64>,
    /// False once a vacuum has given up its files, or another tool has cleaned up the log before it.
    pub is_kept: bool,
    /// The positions of the files that the run read, among those of the version before.
    pub(crate) read: Vec<Range<usize>>,
}

impl Version {
    /// Whether a run replaced all rows.
    pub(crate) fn is_build(&self) -> bool {
        self.operation == BUILD
    }

    /// Whether it is a run of the model, rather than upkeep or recovery.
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

    /// The version up to this one that `wanted` names, unless its files are gone.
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
            // A checkpoint outlasts its own entry in some clean-ups.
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

    /// The columns that the table has gained since its last full build, as far as its log still tells.
    pub fn later_columns(&self) -> BoxFuture<'_, Result<Vec<String>>> {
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

    /// The stretches of event time in which the commits after `seen`, up to this one, may have changed rows.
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

/// Whether the table at `location` has been vacuumed since the version `seen`, or since it had none.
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
