//! One log entry, checked for damage, and the metadata that we add to our own.

use std::ops::Range;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{Add, FilePath, Metadata, Remove};
use crate::delta::checksum::{Checksum, Integrity};
use crate::delta::protocol::Protocol;
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::storage::Location;

/// What our commits record in `commitInfo`, under the key `accrete`.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct CommitMetadata {
    #[serde(flatten)]
    pub(crate) figures: Figures,
    pub(crate) milliseconds: u64,
    /// How many lines follow the `commitInfo`. It detects an entry truncated at a line end, which is still valid JSON.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) actions: Option<usize>,
    /// The path of the table's state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) state: Option<String>,
    /// How long the run that wrote the state took to stage its change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) staged_microseconds: Option<u64>,
    /// The event-time ranges that a microbatch model replaced, in microseconds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) windows: Vec<Range<i64>>,
    /// The files that the run read, as positions in the previous version's file list.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) read: Vec<Range<usize>>,
    /// For a restore, the version that was restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) restored: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) vacuum: Option<VacuumMarker>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) row_changes: Option<RowChangeFiles>,
}

/// The files that hold just the rows that a commit changes.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct RowChangeFiles {
    /// The paths of the data files with new rows. The commit's others hold rows that it has only moved.
    pub added: Vec<String>,
    /// The path of a Parquet file of the retired rows, with their number and its hash.
    pub retired: String,
    pub rows: u64,
    pub xxh3: String,
}

impl CommitMetadata {
    pub fn new(figures: Figures, elapsed: std::time::Duration) -> Self {
        Self {
            figures,
            milliseconds: elapsed.as_millis() as u64,
            ..Self::default()
        }
    }
}

/// What a vacuum will delete once its commit has succeeded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct VacuumMarker {
    /// The versions before this one lose their files.
    pub oldest: u64,
    /// No file that was written after this time is deleted.
    pub until: DateTime<Utc>,
}

#[derive(Debug)]
pub(crate) struct LogEntry {
    pub version: u64,
    /// The commit time by the writer's clock.
    pub time: DateTime<Utc>,
    /// The entry's modification time by the store's clock.
    pub written: DateTime<Utc>,
    /// `None` in the entries of other tools.
    pub note: Option<CommitMetadata>,
    bytes: Bytes,
    file: Location,
    /// The `commitInfo`, in which Delta allows any JSON.
    info: Value,
}

/// The actions of a log entry or checkpoint.
#[derive(Default)]
pub(crate) struct Actions {
    pub protocol: Option<Protocol>,
    pub metadata: Option<Metadata>,
    pub added: Vec<Add>,
    pub removed: Vec<Remove>,
    /// The files in which a checkpoint keeps more actions.
    pub(super) sidecars: Vec<FilePath>,
    /// How many data files a checkpoint says that it has.
    pub(super) expected_files: Option<usize>,
}

impl LogEntry {
    pub(super) fn new(
        file: Location,
        version: u64,
        written: DateTime<Utc>,
        bytes: Bytes,
    ) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Line {
            commit_info: Option<Value>,
        }
        let lines: Vec<Line> = lines(&bytes).map_err(|cause| damaged(&file, &cause.to_string()))?;
        let Some(actions) = lines.len().checked_sub(1) else {
            return Err(damaged(&file, "it is empty"));
        };
        let info = lines.into_iter().find_map(|line| line.commit_info);
        let info = info.unwrap_or_default();
        // Metadata that does not parse is from a newer format. Replay reports that, from the table's properties.
        let note =
            (info.get("accrete")).map(|note| CommitMetadata::deserialize(note).unwrap_or_default());
        if let Some(expected) = note.as_ref().and_then(|note| note.actions)
            && expected != actions
        {
            let cause = format!("it has {actions} of its {expected} actions");
            return Err(damaged(&file, &cause));
        }
        if Checksum::ENTRY.verify(&bytes) == Integrity::Damaged {
            return Err(damaged(&file, "its checksum does not match"));
        }
        let time = ["inCommitTimestamp", "timestamp"]
            .into_iter()
            .find_map(|name| DateTime::from_timestamp_millis(info[name].as_i64()?));
        Ok(Self {
            version,
            time: time.unwrap_or(written),
            written,
            note,
            bytes,
            file,
            info,
        })
    }

    pub fn has_id(&self, id: Uuid) -> bool {
        self.info["txnId"] == id.to_string()
    }

    pub fn operation(&self) -> &str {
        self.info["operation"].as_str().unwrap_or_default()
    }

    /// The name and version of the program that wrote it.
    pub fn writer(&self) -> &str {
        let name = self.info["engineInfo"].as_str();
        name.or(self.info["clientVersion"].as_str())
            .unwrap_or_default()
    }

    pub fn vacuum(&self) -> Option<VacuumMarker> {
        self.note.as_ref()?.vacuum
    }

    /// The oldest version that this commit left readable: 0, unless it is a vacuum.
    pub fn oldest_kept(&self) -> u64 {
        self.vacuum().map_or(0, |vacuum| vacuum.oldest)
    }

    pub fn actions(&self) -> Result<Actions> {
        Actions::parse(&self.bytes).map_err(|cause| damaged(&self.file, &cause.to_string()))
    }
}

impl Actions {
    pub(super) fn parse(text: &[u8]) -> serde_json::Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Line {
            protocol: Option<Protocol>,
            meta_data: Option<Metadata>,
            add: Option<Add>,
            remove: Option<Remove>,
            sidecar: Option<Sidecar>,
            checkpoint_metadata: Option<Value>,
        }
        #[derive(Deserialize)]
        struct Sidecar {
            path: FilePath,
        }
        let mut actions = Self::default();
        for line in lines::<Line>(text)? {
            actions.protocol = line.protocol.or(actions.protocol);
            actions.metadata = line.meta_data.or(actions.metadata);
            actions.added.extend(line.add);
            actions.removed.extend(line.remove);
            actions.sidecars.extend(line.sidecar.map(|it| it.path));
            if let Some(checkpoint) = line.checkpoint_metadata {
                let count = checkpoint["tags"]["numOfAddFiles"].as_str();
                actions.expected_files = count.and_then(|count| count.parse().ok());
            }
        }
        Ok(actions)
    }

    /// Adds the actions from another file of the same checkpoint.
    pub(super) fn extend(&mut self, part: Self) {
        self.protocol = self.protocol.take().or(part.protocol);
        self.metadata = self.metadata.take().or(part.metadata);
        self.added.extend(part.added);
        self.sidecars.extend(part.sidecars);
        self.expected_files = self.expected_files.or(part.expected_files);
    }
}

pub(super) fn lines<T: DeserializeOwned>(text: &[u8]) -> serde_json::Result<Vec<T>> {
    serde_json::Deserializer::from_slice(text)
        .into_iter()
        .collect()
}

fn damaged(file: &Location, cause: &str) -> Error {
    Error::file(
        file,
        format!(
            "this entry of the table's log is cut short or damaged ({cause}); restore it from a backup"
        ),
    )
}
