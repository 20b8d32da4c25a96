//! From a checkpoint and the entries after it to a version's files.
//!
//! delta-rs could do it, but takes an entry that is cut at the end of a line for a whole one with
//! fewer files. Since we must parse each entry to check it, we apply it too.

use std::collections::HashMap;
use std::fmt::Display;

use deltalake_core::kernel::{Add, DeletionVectorDescriptor};
use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};

use super::entry::Actions;
use super::{Entry, FOLDER, HEAD, Listing, Log, Metadata, NEWER};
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
            let checkpoint = async {
                match start {
                    Some(start) => self.checkpointed(listing, start).await,
                    None => Ok(Actions::default()),
                }
            };
            let (checkpoint, entries) =
                futures::try_join!(checkpoint.boxed(), entries.try_collect::<Vec<Entry>>())?;
            let mut sum = Sum::default();
            sum.apply(checkpoint);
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

    pub(super) fn unreadable(self, cause: impl Display) -> Error {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Engine;
    use crate::storage::Location;

    #[tokio::test]
    async fn each_version_has_the_files_that_delta_rs_finds() {
        let store = std::sync::Arc::new(object_store::memory::InMemory::new());
        let (engine, mut random) = (
            Engine::on_store(store.clone(), "".into()),
            fastrand::Rng::with_seed(4),
        );
        engine
            .execute("create table t as from range(100) r(id)")
            .await
            .unwrap();
        for step in 0..20 {
            let statement = match random.u32(..3) {
                0 => format!("insert into t from range({step}, 100)"),
                1 => format!("update t set id = id + 1 where id % 9 = {}", step % 9),
                _ => format!("delete from t where id = {}", 50 + step),
            };
            engine.execute(&statement).await.unwrap();
        }
        let table = Location::new(store, "lake/main/t".into());
        let (log, listing) = (Log(&table), Log(&table).list(0).await.unwrap());
        assert_eq!(listing.checkpoints, [16].into());
        let facts = |files: Vec<Add>| {
            let facts = files.into_iter().map(|it| {
                (
                    key(&it.path, it.deletion_vector.as_ref()),
                    (it.size, it.tags),
                )
            });
            facts.collect::<HashMap<_, _>>()
        };
        for &version in &listing.entries {
            let (ours, theirs) = (
                log.replay(&listing, version).await.unwrap(),
                log.through_delta_rs(version).await.unwrap(),
            );
            assert_eq!(
                (Some(ours.protocol), Some(ours.metadata)),
                (theirs.protocol, theirs.metadata)
            );
            assert_eq!(facts(ours.files), facts(theirs.added), "version {version}");
        }
    }
}
