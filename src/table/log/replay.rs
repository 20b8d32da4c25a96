//! From a checkpoint and the entries after it to a version's files.
//!
//! delta-rs does the replay, but takes a log as it finds it: an entry that is cut at the end of a
//! line just has fewer files. So we fetch and check the files first, and it reads our copies.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use deltalake_core::DeltaTableError;
use deltalake_core::kernel::{Add, Snapshot};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{
    Entry, FOLDER, HEAD, Listing, Log, Metadata, NEWER, checkpoint_name, entry_name, log_store,
    read,
};
use crate::error::{Error, Result};
use crate::table::protocol::Protocol;

/// What the log says of one version.
pub(in crate::table) struct Replay {
    pub version: u64,
    pub protocol: Protocol,
    pub metadata: Metadata,
    pub files: Vec<Add>,
}

impl<'a> Log<'a> {
    /// The latest version, or `None` if the folder has no log.
    pub fn latest(self) -> BoxFuture<'a, Result<Option<Replay>>> {
        Box::pin(async move {
            let (hinted, head) = futures::try_join!(self.last_checkpoint(), self.pointer(HEAD))?;
            let mut listing = self.list(hinted.unwrap_or(0)).await?;
            if hinted.is_some() && listing.checkpoint_for(u64::MAX).is_none() {
                listing = self.list(0).await?;
            }
            match listing.latest().max(head) {
                Some(version) => self.replay(&listing, version).await.map(Some),
                None => Ok(None),
            }
        })
    }

    /// The version `version`, from the files of `listing`.
    pub fn replay<'b>(self, listing: &'b Listing, version: u64) -> BoxFuture<'b, Result<Replay>>
    where
        'a: 'b,
    {
        Box::pin(async move {
            let start = listing.checkpoint_for(version);
            let entries = self.entries(start.map_or(0, |start| start + 1)..=version);
            let entries = entries.try_collect::<Vec<Entry>>();
            if listing.has_sidecars || start.is_some_and(|it| !listing.checkpoints.contains(&it)) {
                // Only delta-rs knows which files make up such a checkpoint.
                entries.await?;
                return self.replay_in(self.rooted(), version).await;
            }
            let (checkpoint, entries) =
                futures::try_join!(self.checkpoint_file(start).boxed(), entries)?;
            let entries = (entries.into_iter()).map(|it| (entry_name(it.version), it.bytes));
            let copies = InMemory::new();
            for (name, bytes) in checkpoint.into_iter().chain(entries).collect::<Vec<_>>() {
                copies.put(&name.into(), bytes.into()).await?;
            }
            self.replay_in(Arc::new(copies), version).await
        })
    }

    async fn checkpoint_file(self, version: Option<u64>) -> Result<Option<(String, Bytes)>> {
        let Some(name) = version.map(checkpoint_name) else {
            return Ok(None);
        };
        let file = self.0.join(&name)?;
        let gone = || Error::file(&file, "the checkpoint was deleted just now; try again");
        let (_, bytes) = read(&file).await?.ok_or_else(gone)?;
        if let Err(cause) = ParquetMetaDataReader::new().parse_and_finish(&bytes) {
            let cause = format!(
                "this checkpoint is cut short or damaged ({cause}); move it away, and the log's entries are read instead"
            );
            return Err(Error::file(&file, cause));
        }
        Ok(Some((name, bytes)))
    }

    async fn replay_in(self, store: Arc<dyn ObjectStore>, version: u64) -> Result<Replay> {
        let unreadable = |cause: DeltaTableError| {
            let cause = format!("cannot read this Delta log: {cause}");
            Error::file(format!("{}/{FOLDER}", self.0), cause)
        };
        let store = log_store(store)?;
        let snapshot = Snapshot::try_new(store.as_ref(), Some(version)).await;
        let snapshot = snapshot.map_err(unreadable)?;
        let protocol: Protocol = transcode(snapshot.protocol())?;
        let metadata: Metadata = transcode(snapshot.metadata())?;
        if metadata.is_newer() {
            return Err(Error::file(self.0, NEWER));
        }
        if let Some(feature) = protocol.unreadable(&metadata.configuration) {
            return Err(Error::file(
                self.0,
                format!("this table uses the Delta feature {feature}, which accrete cannot read"),
            ));
        }
        #[expect(deprecated, reason = "nothing else gives a file's tags")]
        let files = snapshot
            .file_views(store.as_ref(), None)
            .map_ok(|file| file.add_action());
        let files = files.try_collect().await.map_err(unreadable)?;
        Ok(Replay {
            version,
            protocol,
            metadata,
            files,
        })
    }
}

/// delta-rs keeps these actions' fields private, but they have one JSON form.
fn transcode<T: DeserializeOwned>(action: &impl Serialize) -> Result<T> {
    serde_json::to_value(action)
        .and_then(serde_json::from_value)
        .map_err(Error::external)
}
