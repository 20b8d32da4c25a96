//! Log replay: computes a version's files from a checkpoint and the entries after it.
//!
//! delta-rs could do this, but would accept an entry truncated at a line end as one with fewer files. We must parse
//! each entry to check it anyway, so we apply it too.

use std::collections::HashMap;
use std::fmt::Display;

use deltalake_core::kernel::DeletionVectorDescriptor;
use futures::future::{BoxFuture, OptionFuture};
use futures::{FutureExt, TryStreamExt};

use super::entry::Actions;
use super::{Add, FOLDER, HEAD, Log, LogEntry, LogListing, Metadata, NEWER};
use crate::delta::protocol::Protocol;
use crate::error::{Error, Result};

/// The result of replaying the log up to one version.
pub(crate) struct ReplayedLog {
    pub version: u64,
    pub protocol: Protocol,
    pub metadata: Metadata,
    pub files: Vec<Add>,
}

impl<'a> Log<'a> {
    /// The latest version, or `None` if the folder has no log.
    pub fn latest(self) -> BoxFuture<'a, Result<Option<ReplayedLog>>> {
        Box::pin(async move {
            let (hinted, head) = futures::try_join!(self.last_checkpoint(), self.pointer(HEAD))?;
            let mut listing = self.list(hinted.unwrap_or(0)).await?;
            if hinted.is_some() && listing.checkpoint_for(u64::MAX).is_none() {
                listing = self.list(0).await?;
            }
            // The listing and the head file may both lag, so also probe for later entries.
            let known = listing.latest().max(head);
            let replay = OptionFuture::from(known.map(|version| self.replay(&listing, version)));
            let (replay, later) = futures::join!(replay, self.last_after(known));
            match later? {
                Some(version) => self.replay(&listing, version).await.map(Some),
                None => replay.transpose(),
            }
        })
    }

    /// The last of the entries that follow `known` without a gap, if any do.
    async fn last_after(self, known: Option<u64>) -> Result<Option<u64>> {
        let (mut next, mut last) = (known.map_or(0, |known| known.saturating_add(1)), None);
        while self.entry(next).await?.is_some() {
            (next, last) = (next + 1, Some(next));
        }
        Ok(last)
    }

    /// Replays the log up to `version`, from the latest suitable checkpoint in `listing`.
    pub fn replay<'b>(
        self,
        listing: &'b LogListing,
        version: u64,
    ) -> BoxFuture<'b, Result<ReplayedLog>>
    where
        'a: 'b,
    {
        Box::pin(async move {
            let start = listing.checkpoint_for(version);
            let entries = self.entries(start.map_or(0, |start| start + 1)..=version);
            let checkpoint = async {
                match start {
                    Some(start) => self.read_checkpoint(listing, start).await,
                    None => Ok(Actions::default()),
                }
            };
            let (checkpoint, entries) =
                futures::try_join!(checkpoint.boxed(), entries.try_collect::<Vec<LogEntry>>())?;
            let mut sum = ReplayState::default();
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
                return Err(Error::unsupported(format!(
                    "{}: this table uses {feature}, which accrete cannot read",
                    self.0
                )));
            }
            Ok(ReplayedLog {
                version,
                protocol,
                metadata,
                files: sum.files.into_values().collect(),
            })
        })
    }

    fn unreadable(self, cause: impl Display) -> Error {
        let cause = format!("cannot read this Delta log: {cause}");
        Error::file(format!("{}/{FOLDER}", self.0), cause)
    }
}

/// The table after the actions applied so far.
#[derive(Default)]
struct ReplayState {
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

impl ReplayState {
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
    use deltalake_core::kernel::Snapshot;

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
        let store = log.log_store().unwrap();
        for &version in &listing.entries {
            let ours = log.replay(&listing, version).await.unwrap();
            let theirs = Snapshot::try_new(store.as_ref(), Some(version))
                .await
                .unwrap();
            let declared = serde_json::json!([theirs.protocol(), theirs.metadata()]);
            assert_eq!(
                (ours.protocol, ours.metadata),
                serde_json::from_value::<(Protocol, Metadata)>(declared).unwrap()
            );
            #[expect(deprecated, reason = "nothing else gives a file's tags")]
            let files = (theirs.file_views(store.as_ref(), None)).map_ok(|file| file.add_action());
            let theirs = files.map_ok(|it| {
                (
                    key(&it.path, it.deletion_vector.as_ref()),
                    (it.size, it.tags),
                )
            });
            let ours = (ours.files.into_iter()).map(|it| {
                (
                    key(&it.path, it.deletion_vector.as_ref()),
                    (it.size, it.tags),
                )
            });
            assert_eq!(
                ours.collect::<HashMap<_, _>>(),
                theirs.try_collect::<HashMap<_, _>>().await.unwrap(),
                "version {version}"
            );
        }
    }
}
