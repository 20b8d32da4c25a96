//! A table's change feed: the rows added and removed between two versions, derived from the log.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use roaring::RoaringTreemap;
use xxhash_rust::xxh3::xxh3_128;

use super::TableVersion;
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::log::{Add, Log, ReplayedLog};
use crate::error::{Error, Result};
use crate::scan::{FileSet, FileTable};

/// A non-empty selection of rows from a table's files.
pub(crate) struct FileRows {
    pub table: FileTable,
    /// Their estimated stored size.
    pub bytes: u64,
}

/// A row that was rewritten with the same values appears in both.
pub(crate) struct RowChanges {
    pub added: Option<FileRows>,
    pub retired: Option<FileRows>,
}

/// A file, and the row numbers to read from it. `None` reads all its live rows.
type FileSelection = (Add, Option<RoaringTreemap>);

impl TableVersion {
    /// A hash of the files and their deletion vectors. Two versions with the same digest have the same rows.
    pub fn digest(&self) -> String {
        let files = self.adds.iter().map(|add| {
            let vector = add.deletion_vector.as_ref();
            let (name, offset) = vector.map_or(("", None), |it| (&it.path_or_inline_dv, it.offset));
            xxh3_128(format!("{} {} {name} {}", add.path, add.size, offset.unwrap_or(0)).as_bytes())
        });
        format!("{:032x}", files.fold(0, u128::wrapping_add))
    }

    /// The rows changed since version `number`, which must have this [digest](Self::digest). Compaction changes none.
    pub fn changes_since<'a>(
        &'a self,
        number: u64,
        digest: &'a str,
    ) -> BoxFuture<'a, Result<RowChanges>> {
        Box::pin(async move {
            let log = Log(&self.location);
            let unrelated = || {
                Error::NotFound(format!(
                    "it is not the table whose version {number} was read last"
                ))
            };
            if number >= self.version {
                return Err(unrelated());
            }
            // A listing from 64 versions back finds a checkpoint of ours. Another tool may write them less often.
            let mut listing = log.list(number.saturating_sub(64)).await?;
            if number > 64 && listing.checkpoint_for(number).is_none() {
                listing = log.list(0).await?;
            }
            let earlier = log.replay(&listing, number).await?;
            let earlier = Self::new(self.location.clone(), earlier, &self.files().meter)?;
            if earlier.digest() != digest {
                return Err(unrelated());
            }
            let mut files: HashMap<_, _> = earlier
                .adds
                .into_iter()
                .map(|add| (add.path.clone(), add))
                .collect();
            let (mut added, mut retired, mut oldest) = (Vec::new(), Vec::new(), 0);
            let mut entries = log.entries(number + 1..=self.version);
            while let Some(entry) = entries.try_next().await? {
                oldest = oldest.max(entry.oldest_kept());
                let actions = entry.actions()?;
                let columns = |it: &crate::delta::log::Metadata| {
                    (it.schema_string.clone(), it.partition_columns.clone())
                };
                if (actions.metadata.iter().chain([&earlier.metadata]))
                    .any(|it| columns(it) != columns(&self.metadata))
                {
                    return Err(Error::NotFound("its columns have changed".into()));
                }
                let mut gone = HashMap::new();
                for remove in actions.removed {
                    gone.extend(
                        files
                            .remove_entry(&remove.path)
                            .filter(|_| remove.data_change),
                    );
                }
                for add in actions.added {
                    match (
                        gone.remove(&add.path),
                        files.insert(add.path.clone(), add.clone()),
                    ) {
                        (Some(before), _) | (_, Some(before)) => {
                            let (then, now) = futures::try_join!(
                                self.deleted_rows(&before),
                                self.deleted_rows(&add)
                            )?;
                            // Statistics may cover only live rows, so read each row through the `add` in which it is
                            // live.
                            let whole = |file: Add| Add {
                                deletion_vector: None,
                                ..file
                            };
                            added.push((whole(add), Some(&then - &now)));
                            retired.push((whole(before), Some(now - then)));
                        }
                        _ if add.data_change => added.push((add, None)),
                        _ => {}
                    }
                }
                retired.extend(gone.into_values().map(|add| (add, None)));
            }
            // No vacuum deletes a file that the table still has, so only the dropped files need checking.
            let needed = added.iter().chain(&retired).map(|(add, _)| add);
            let dropped = needed.filter(|add| !files.contains_key(&add.path));
            let dropped = dropped.map(|add| (add.clone(), None)).collect_vec();
            if !dropped.is_empty() && (oldest > number || !self.all_exist(dropped).await?) {
                return Err(Error::NotFound(format!(
                    "its history since version {number} has been vacuumed"
                )));
            }
            Ok(RowChanges {
                added: self.rows_of(added).await?,
                retired: self.rows_of(retired).await?,
            })
        })
    }

    async fn deleted_rows(&self, file: &Add) -> Result<RoaringTreemap> {
        let Some(descriptor) = file.deletion_vector.clone() else {
            return Ok(RoaringTreemap::new());
        };
        let table = self.location.clone();
        DeletionVector { table, descriptor }.read().await
    }

    fn file_set(&self, parts: &[FileSelection]) -> Result<Arc<FileSet>> {
        // A version sorts its files by modification time, so number them to keep this order. A file may repeat.
        let files = parts
            .iter()
            .zip(0..)
            .map(|((add, _), modification_time)| Add {
                modification_time,
                ..add.clone()
            });
        let replay = ReplayedLog {
            version: self.version,
            protocol: self.protocol.clone(),
            metadata: self.metadata.clone(),
            files: files.collect_vec(),
        };
        let version = Self::new(self.location.clone(), replay, &self.files().meter)?;
        Ok(Arc::clone(version.files()))
    }

    async fn all_exist(&self, parts: Vec<FileSelection>) -> Result<bool> {
        let files = self.file_set(&parts)?;
        let heads =
            (files.files.iter()).map(|file| file.location.store().head(file.location.path()));
        match futures::future::try_join_all(heads).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    async fn rows_of(&self, mut parts: Vec<FileSelection>) -> Result<Option<FileRows>> {
        parts.retain(|(_, rows)| rows.as_ref().is_none_or(|rows| !rows.is_empty()));
        if parts.is_empty() {
            return Ok(None);
        }
        let files = self.file_set(&parts)?;
        let (mut left_out, mut bytes) = (BTreeMap::new(), 0.0);
        for (position, (file, (_, wanted))) in files.files.iter().zip(parts).enumerate() {
            let (rows, mut others) = (file.rows().await?, RoaringTreemap::new());
            if let Some(wanted) = wanted {
                others.insert_range(0..rows);
                others -= wanted;
            }
            bytes += file.size as f64 * (file.live_rows().await? - others.len()) as f64
                / rows.max(1) as f64;
            left_out.insert(position, others);
        }
        Ok(Some(FileRows {
            table: FileTable::new(files).only(left_out),
            bytes: bytes as u64,
        }))
    }

    /// When each file was written, in milliseconds since 1970.
    pub fn file_times(&self) -> Vec<i64> {
        self.adds.iter().map(|add| add.modification_time).collect()
    }
}
