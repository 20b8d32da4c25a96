//! The `_delta_log` folder: reading and adding its entries, and replaying them.

mod action;
mod annotations;
mod checkpoint;
mod entry;
mod json_columns;
mod listing;
mod metadata;
mod replay;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use object_store::{ObjectMeta, PutMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub(crate) use action::{Add, FilePath, Remove};
pub(crate) use checkpoint::{checkpoint_name, checksum_name};
pub(crate) use entry::CommitMetadata;
pub(crate) use entry::{Actions, LogEntry, RowChangeFiles, VacuumMarker};
pub(crate) use listing::LogListing;
pub(crate) use metadata::{FORMAT, Metadata, NEWER};
pub(crate) use replay::ReplayedLog;

use super::checksum::{Checksum, Integrity};
use crate::error::{Error, Result};
use crate::storage::{Location, dispensable, small};

const FOLDER: &str = "_delta_log";
const LAST_CHECKPOINT: &str = "_delta_log/_last_checkpoint";
/// Names a recently committed version. Without it, a log that lost its last entry would look like the previous version.
const HEAD: &str = "_accrete/head.json";

const CONCURRENT_READS: usize = 16;

/// The contents of [`HEAD`], and what we use of [`LAST_CHECKPOINT`].
#[derive(Serialize, Deserialize)]
struct VersionPointer {
    version: u64,
}

/// The log of the table at a location.
#[derive(Clone, Copy)]
pub(crate) struct Log<'a>(pub &'a Location);

impl<'a> Log<'a> {
    /// Adds `text` as the entry for `version`, with a conditional put. If another writer was first, returns its entry.
    /// An error does not prove that the entry was not added.
    pub async fn add(self, version: u64, id: Uuid, text: String) -> Result<Option<LogEntry>> {
        let file = self.entry_file(version)?;
        let text = Checksum::ENTRY.add(&text);
        let put = (file.store()).put_opts(file.path(), text.into(), PutMode::Create.into());
        let Err(cause) = put.await else {
            return Ok(None);
        };
        // A store can report a failure after it succeeded, so the entry itself decides.
        if let Ok(Some(entry)) = self.entry(version).await {
            return Ok((!entry.has_id(id)).then_some(entry));
        }
        // A put that timed out can still land.
        let cause = format!(
            "the commit failed: {cause}; before running it again, see in Engine::history that it has not gone through after all"
        );
        Err(Error::file(&file, cause))
    }

    /// Records that `version` exists. Racing writers may leave an older version there, which is harmless.
    pub async fn mark_head(self, version: u64) -> Result<()> {
        self.put_hint(HEAD, &VersionPointer { version }).await
    }

    /// `None` if there is no entry for `version`.
    pub async fn entry(self, version: u64) -> Result<Option<LogEntry>> {
        let file = self.entry_file(version)?;
        let found = read(&file).await?;
        found
            .map(|(meta, bytes)| LogEntry::new(file, version, meta.last_modified, bytes))
            .transpose()
    }

    /// The entries for `versions`, in their order. One that is missing is an error.
    pub fn entries(
        self,
        versions: impl Iterator<Item = u64> + Send + 'a,
    ) -> BoxStream<'a, Result<LogEntry>> {
        let entry = move |version| {
            let read = async move {
                match self.entry(version).await? {
                    Some(entry) => Ok(entry),
                    None => Err(self.missing(version).await),
                }
            };
            read.boxed()
        };
        let entries = futures::stream::iter(versions).map(entry);
        entries.buffered(CONCURRENT_READS).boxed()
    }

    /// The version of the checkpoint at which other readers start.
    pub async fn last_checkpoint(self) -> Result<Option<u64>> {
        self.pointer(LAST_CHECKPOINT).await
    }

    async fn pointer(self, name: &str) -> Result<Option<u64>> {
        let pointer = self.hint::<VersionPointer>(name).await?;
        Ok(pointer.map(|pointer| pointer.version))
    }

    /// Reads an optional JSON file. A damaged one is treated as absent.
    async fn hint<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        let found = read(&self.0.join(name)?).await?.map(|(_, bytes)| bytes);
        let found = found.filter(|bytes| Checksum::OBJECT.verify(bytes) != Integrity::Damaged);
        Ok(found.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    async fn put_hint(self, name: &str, hint: &(impl Serialize + Sync)) -> Result<()> {
        let text = serde_json::to_string(hint).map_err(Error::internal)?;
        let (file, text) = (self.0.join(name)?, Checksum::OBJECT.add(&text));
        (file.store())
            .put_opts(file.path(), text.into(), dispensable())
            .await?;
        Ok(())
    }

    /// The error for a missing entry. It tells log clean-up, which leaves a checkpoint, from damage.
    pub async fn missing(self, version: u64) -> Error {
        let cause = match self.list(0).await {
            Ok(listing) if version < listing.first() => format!(
                "this entry of the table's log has been cleaned up, and the oldest version left is {}",
                listing.oldest()
            ),
            Ok(listing) if version == 0 && !listing.entries.is_empty() => format!(
                "this entry of the table's log is missing, and no checkpoint takes its place; restore from a backup the \
                 entries before version {}, or the checkpoint that summed them up",
                listing.entries.first().unwrap_or(&0)
            ),
            Ok(_) => format!(
                "this entry of the table's log is missing; restore it from a backup. To give up this \
                 version and all later ones instead, delete their files in {FOLDER}, and also \
                 {LAST_CHECKPOINT} and {HEAD}"
            ),
            Err(error) => return error,
        };
        Error::file(format!("{}/{}", self.0, entry_name(version)), cause)
    }

    fn entry_file(self, version: u64) -> Result<Location> {
        self.0.join(&entry_name(version))
    }
}

fn entry_name(version: u64) -> String {
    format!("{FOLDER}/{version:020}.json")
}

/// A whole file, or `None` if it does not exist.
pub(crate) async fn read(file: &Location) -> Result<Option<(ObjectMeta, Bytes)>> {
    let unreadable = |cause| Error::file(file, format!("cannot read the file: {cause}"));
    match file.store().get_opts(file.path(), small()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => {
            let found = found.map_err(unreadable)?;
            let meta = found.meta.clone();
            Ok(Some((meta, found.bytes().await.map_err(unreadable)?)))
        }
    }
}
