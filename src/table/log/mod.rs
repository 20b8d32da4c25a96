//! The `_delta_log` folder: reading and adding its entries, and replaying them.

mod checkpoint;
mod entry;
mod json_columns;
mod listing;
mod metadata;
mod replay;

use std::sync::Arc;

use bytes::Bytes;
use deltalake_core::logstore::{LogStoreRef, StorageConfig, default_logstore};
use deltalake_core::{DeltaTable, checkpoints};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};
use url::Url;
use uuid::Uuid;

pub(crate) use entry::Note;
pub(super) use entry::{Entry, Sweep};
pub(super) use listing::Listing;
pub(super) use metadata::{FORMAT, Metadata, NEWER};
pub(super) use replay::Replay;

use crate::error::{Error, Result};
use crate::storage::{Location, dispensable};

const FOLDER: &str = "_delta_log";
const LAST_CHECKPOINT: &str = "_delta_log/_last_checkpoint";
/// Names a version that was committed. In plain Delta, a log that has lost its last entry passes
/// for the version before.
const HEAD: &str = "_accrete/head.json";

const CONCURRENT_READS: usize = 16;

/// The contents of [`HEAD`], and what we use of [`LAST_CHECKPOINT`].
#[derive(Serialize, Deserialize)]
struct Pointer {
    version: u64,
}

/// The log of the table at a location.
#[derive(Clone, Copy)]
pub(super) struct Log<'a>(pub &'a Location);

impl<'a> Log<'a> {
    /// Adds `text` as the entry for `version`, or returns the entry of the writer that was first.
    /// After an error it may have been added all the same.
    pub async fn add(self, version: u64, id: Uuid, text: String) -> Result<Option<Entry>> {
        let file = self.entry_file(version)?;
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
            "the commit failed: {cause}; before running it again, see in `accrete history` that it has not gone through after all"
        );
        Err(Error::file(&file, cause))
    }

    /// Records that `version` exists. Racing writers may leave an earlier one there, which is still true.
    pub async fn mark_head(self, version: u64) -> Result<()> {
        let text = serde_json::to_vec(&Pointer { version }).map_err(Error::external)?;
        let file = self.0.join(HEAD)?;
        (file.store())
            .put_opts(file.path(), text.into(), dispensable())
            .await?;
        Ok(())
    }

    /// `None` if there is no entry for `version`.
    pub async fn entry(self, version: u64) -> Result<Option<Entry>> {
        let file = self.entry_file(version)?;
        let found = read(&file).await?;
        found
            .map(|(meta, bytes)| Entry::new(file, version, meta.last_modified, bytes))
            .transpose()
    }

    /// The entries for `versions`, in their order. One that is missing is an error.
    pub fn entries(
        self,
        versions: impl Iterator<Item = u64> + Send + 'a,
    ) -> BoxStream<'a, Result<Entry>> {
        let entry = move |version| {
            let read = async move {
                let entry = self.entry(version).await?;
                entry.ok_or_else(|| self.missing(version))
            };
            read.boxed()
        };
        let entries = futures::stream::iter(versions).map(entry);
        entries.buffered(CONCURRENT_READS).boxed()
    }

    pub async fn checkpoint(self, version: u64) -> Result<()> {
        let mut table = DeltaTable::new(log_store(self.rooted())?);
        table.load_version(version).await.map_err(Error::external)?;
        checkpoints::create_checkpoint(&table, None)
            .await
            .map_err(Error::external)
    }

    /// The version of the checkpoint at which other readers start.
    pub async fn last_checkpoint(self) -> Result<Option<u64>> {
        self.pointer(LAST_CHECKPOINT).await
    }

    /// A pointer is only a hint, so one that is damaged counts as none.
    async fn pointer(self, name: &str) -> Result<Option<u64>> {
        let found = read(&self.0.join(name)?).await?;
        let pointer = found.and_then(|(_, bytes)| serde_json::from_slice::<Pointer>(&bytes).ok());
        Ok(pointer.map(|pointer| pointer.version))
    }

    pub fn missing(self, version: u64) -> Error {
        Error::file(
            format!("{}/{}", self.0, entry_name(version)),
            format!(
                "this entry of the table's log is missing; restore it from a backup. To give up this \
                 version and all later ones instead, delete their files in {FOLDER}, and also \
                 {LAST_CHECKPOINT} and {HEAD}"
            ),
        )
    }

    fn entry_file(self, version: u64) -> Result<Location> {
        self.0.join(&entry_name(version))
    }

    /// delta-rs sees the table as the root of a store of its own, so that no folder name passes through a URL.
    fn rooted(self) -> Arc<dyn ObjectStore> {
        let (store, path) = (self.0.store().clone(), self.0.path().clone());
        Arc::new(PrefixStore::new(store, path))
    }
}

fn entry_name(version: u64) -> String {
    format!("{FOLDER}/{version:020}.json")
}

pub(super) fn checkpoint_name(version: u64) -> String {
    format!("{FOLDER}/{version:020}.checkpoint.parquet")
}

/// A whole file, or `None` if it does not exist.
pub(super) async fn read(file: &Location) -> Result<Option<(ObjectMeta, Bytes)>> {
    let unreadable = |cause| Error::file(file, format!("cannot read the file: {cause}"));
    match file.store().get(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        found => {
            let found = found.map_err(unreadable)?;
            let meta = found.meta.clone();
            Ok(Some((meta, found.bytes().await.map_err(unreadable)?)))
        }
    }
}

/// The `file` scheme tells delta-rs not to count on sorted listings.
fn log_store(table: Arc<dyn ObjectStore>) -> Result<LogStoreRef> {
    let root = Url::parse("file:///").map_err(Error::external)?;
    let config = StorageConfig::default();
    Ok(default_logstore(table.clone(), table, &root, &config))
}
