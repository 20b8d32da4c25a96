//! A table's state: what a model must remember between runs, committed atomically with the rows.
//!
//! The state is an immutable JSON file under `_accrete/`, named in the `commitInfo` of each commit that keeps it. It
//! becomes invalid ("ends") when:
//! - a commit of ours names no state;
//! - another tool's commit removes rows;
//! - it says `"fragile": true`, and any commit changes rows without writing a new state.
//!
//! Its `sources` are retained even then, since the remaining rows still come from those files.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::TableVersion;
use crate::delta::checksum::{Checksum, Integrity};
use crate::delta::log::{CommitMetadata, FORMAT, Log, NEWER, read};
use crate::error::{Error, Result};

/// Starts the path of a copy of a source file. A state needs each one that its text names.
pub(crate) const COPIES: &str = "_accrete/copy-";

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: u32,
    #[serde(flatten)]
    state: T,
}

/// A state file: its path in the table's folder, and its text.
#[derive(Debug, Clone)]
pub(super) struct StateFile {
    pub name: String,
    pub text: String,
    /// Whether another tool's commit has invalidated it.
    pub has_ended: bool,
    /// How long the run that wrote it took to stage its change.
    pub duration: Option<Duration>,
}

/// The part of a state that is kept after the rest has become invalid.
#[derive(Serialize, Deserialize)]
pub(super) struct RetainedState {
    sources: Value,
}

impl StateFile {
    /// A damaged file gets empty text, so that only callers who parse the state fail.
    pub fn of_bytes(name: String, bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let text = match Checksum::OBJECT.verify(bytes) {
            Integrity::Valid => text.into_owned(),
            // Add the missing checksum, so that an unchanged state compares equal when we write it.
            Integrity::Unknown => Checksum::OBJECT.add(&text),
            Integrity::Damaged => String::new(),
        };
        Self {
            name,
            text,
            has_ended: false,
            duration: None,
        }
    }

    pub fn is_fragile(&self) -> bool {
        #[derive(Deserialize)]
        struct Flag {
            fragile: bool,
        }
        serde_json::from_str(&self.text).is_ok_and(|flag: Flag| flag.fragile)
    }

    pub fn retained_part(&self) -> Option<RetainedState> {
        serde_json::from_str(&self.text).ok()
    }

    pub fn new(state: impl Serialize) -> Result<Self> {
        let text = serde_json::to_string(&Envelope {
            format: FORMAT,
            state,
        })
        .map_err(Error::internal)?;
        Ok(Self {
            name: format!("_accrete/state-{}.json", uuid::Uuid::new_v4()),
            text: Checksum::OBJECT.add(&text),
            has_ended: false,
            duration: None,
        })
    }
}

impl TableVersion {
    /// This version's state, if it has a valid one.
    pub async fn state<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.parsed(self.state_file().await?)
    }

    /// The state of our latest commit, even if another tool has invalidated it since.
    pub async fn last_state<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.parsed(self.last_state_file().await?)
    }

    /// Whether the state of our latest commit is there, but damaged.
    pub async fn has_damaged_state(&self) -> Result<bool> {
        #[derive(Deserialize)]
        struct Header {
            #[serde(rename = "format")]
            _format: u32,
        }
        let is_state = |text| serde_json::from_str::<Header>(text).is_ok();
        Ok((self.last_state_file().await?).is_some_and(|file| !is_state(&file.text)))
    }

    /// How long the run that wrote the state took to stage its change.
    pub async fn staging_time(&self) -> Result<Option<Duration>> {
        Ok(self.state_file().await?.and_then(|file| file.duration))
    }

    fn parsed<T: DeserializeOwned>(&self, file: Option<&StateFile>) -> Result<Option<T>> {
        let Some(file) = file else {
            return Ok(None);
        };
        let refuse = |cause: &str| Error::file(format!("{}/{}", self.location, file.name), cause);
        let damaged = |_| {
            refuse(
                "the table's state is damaged; delete this file, and batches that hold rows will be left as they are",
            )
        };
        if serde_json::from_str::<Envelope<Value>>(&file.text)
            .map_err(damaged)?
            .format
            > FORMAT
        {
            return Err(refuse(NEWER));
        }
        Ok(Some(
            serde_json::from_str::<Envelope<T>>(&file.text)
                .map_err(damaged)?
                .state,
        ))
    }

    pub(super) async fn state_file(&self) -> Result<Option<&StateFile>> {
        Ok(self.last_state_file().await?.filter(|file| !file.has_ended))
    }

    pub(super) async fn last_state_file(&self) -> Result<Option<&StateFile>> {
        let load = || async {
            let Some((note, has_grown, has_ended)) = self.last_note().await? else {
                return Ok::<_, Error>(None);
            };
            let Some(name) = note.state else {
                return Ok(None);
            };
            let found = read(&self.location.join(&name)?).await?;
            Ok(found.map(|(_, bytes)| {
                let mut file = StateFile::of_bytes(name, &bytes);
                file.has_ended = has_ended || has_grown && file.is_fragile();
                file.duration = note.staged_microseconds.map(Duration::from_micros);
                file
            }))
        };
        Ok(self.state.get_or_try_init(load).await?.as_ref())
    }

    /// What our latest commit notes, and whether other tools have since added rows and removed rows.
    async fn last_note(&self) -> Result<Option<(CommitMetadata, bool, bool)>> {
        let (log, mut has_grown, mut has_shrunk) = (Log(&self.location), false, false);
        for version in (0..=self.version).rev() {
            let entry = match log.entry(version).await? {
                Some(entry) => entry,
                None if version == self.version => return Err(log.missing(version).await),
                // Other tools delete old entries.
                None => break,
            };
            if let Some(ours) = entry.note {
                return Ok(Some((ours, has_grown, has_shrunk)));
            }
            let actions = entry.actions()?;
            has_shrunk |= actions.removed.iter().any(|file| file.data_change);
            // No model built this table, so searching on could mean reading another tool's whole log.
            if has_shrunk && self.logic().is_none() {
                break;
            }
            has_grown |= actions.added.iter().any(|file| file.data_change);
        }
        Ok(None)
    }
}
