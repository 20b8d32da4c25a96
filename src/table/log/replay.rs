//! From a checkpoint and the entries after it to a version's files.
//!
//! delta-rs reads the checkpoint. The entries are applied here, since we must parse them anyway:
//! it takes one that is cut at the end of a line for a whole one with fewer files.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use datafusion::parquet::file::metadata::ParquetMetaDataReader;
use deltalake_core::kernel::{Add, DeletionVectorDescriptor, Snapshot};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::Actions;
use super::{Entry, FOLDER, HEAD, Listing, Log, Metadata, NEWER, checkpoint_name, log_store, read};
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
            let (mut sum, entries) = futures::try_join!(
                self.checkpointed(listing, start).boxed(),
                entries.try_collect::<Vec<Entry>>()
            )?;
            for entry in entries {
                sum.apply(entry.actions()?);
            }
            let Some((protocol, metadata)) = sum.protocol.zip(sum.metadata) else {
                return Err(self.unreadable("it declares no protocol or no schema"));
            };
            if metadata.is_newer() {
                return Err(Error::file(self.0, NEWER));
            }
            if let Some(feature) = protocol.unreadable(&metadata.configuration) {
                return Err(Error::file(
                    self.0,
                    format!(
                        "this table uses the Delta feature {feature}, which accrete cannot read"
                    ),
                ));
            }
            Ok(Replay {
                version,
                protocol,
                metadata,
                files: sum.files.into_values().collect(),
            })
        })
    }

    /// What the checkpoint of `version` holds.
    async fn checkpointed(self, listing: &Listing, version: Option<u64>) -> Result<Sum> {
        let Some(version) = version else {
            return Ok(Sum::default());
        };
        // Only delta-rs knows which files make up a checkpoint of several.
        let store = match listing.has_sidecars || !listing.checkpoints.contains(&version) {
            true => self.rooted(),
            false => self.copy_of_checkpoint(version).await?,
        };
        let store = log_store(store)?;
        let snapshot = Snapshot::try_new(store.as_ref(), Some(version)).await;
        let snapshot = snapshot.map_err(|cause| self.unreadable(cause))?;
        #[expect(deprecated, reason = "nothing else gives a file's tags")]
        let files = snapshot
            .file_views(store.as_ref(), None)
            .map_ok(|file| file.add_action());
        let files = files.try_collect().await;
        let mut sum = Sum::default();
        sum.apply(Actions {
            protocol: Some(transcode(snapshot.protocol())?),
            metadata: Some(transcode(snapshot.metadata())?),
            added: files.map_err(|cause| self.unreadable(cause))?,
            removed: Vec::new(),
        });
        Ok(sum)
    }

    /// A log in memory, of that checkpoint alone. delta-rs would fetch it twice.
    async fn copy_of_checkpoint(self, version: u64) -> Result<Arc<dyn ObjectStore>> {
        let name = checkpoint_name(version);
        let file = self.0.join(&name)?;
        let gone = || Error::file(&file, "the checkpoint was deleted just now; try again");
        let (_, bytes) = read(&file).await?.ok_or_else(gone)?;
        if let Err(cause) = ParquetMetaDataReader::new().parse_and_finish(&bytes) {
            let cause = format!(
                "this checkpoint is cut short or damaged ({cause}); move it away, and the log's entries are read instead"
            );
            return Err(Error::file(&file, cause));
        }
        let copy = InMemory::new();
        copy.put(&name.into(), bytes.into()).await?;
        Ok(Arc::new(copy))
    }

    fn unreadable(self, cause: impl Display) -> Error {
        let cause = format!("cannot read this Delta log: {cause}");
        Error::file(format!("{}/{FOLDER}", self.0), cause)
    }
}

/// What some actions add up to.
#[derive(Default)]
struct Sum {
    protocol: Option<Protocol>,
    metadata: Option<Metadata>,
    files: HashMap<FileKey, Add>,
}

/// The protocol knows a file by its path together with its deletion vector, so that one entry can
/// add `(a, new vector)` and remove `(a, old vector)`, in either order.
type FileKey = (String, Option<(String, Option<i32>)>);

fn key(path: &str, vector: Option<&DeletionVectorDescriptor>) -> FileKey {
    let vector = vector.map(|it| (it.path_or_inline_dv.clone(), it.offset));
    (path.to_owned(), vector)
}

impl Sum {
    fn apply(&mut self, actions: Actions) {
        self.protocol = actions.protocol.or(self.protocol.take());
        self.metadata = actions.metadata.or(self.metadata.take());
        for file in actions.removed {
            (self.files).remove(&key(&file.path, file.deletion_vector.as_ref()));
        }
        for file in actions.added {
            (self.files).insert(key(&file.path, file.deletion_vector.as_ref()), file);
        }
    }
}

/// delta-rs keeps these actions' fields private, but they have one JSON form.
fn transcode<T: DeserializeOwned>(action: &impl Serialize) -> Result<T> {
    serde_json::to_value(action)
        .and_then(serde_json::from_value)
        .map_err(Error::external)
}
