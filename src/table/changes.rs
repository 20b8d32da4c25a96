//! A table's change feed: the rows added and removed between two versions, derived from the log.

mod commits;
mod parts;
pub(super) mod staged;

use std::collections::HashMap;

use futures::future::BoxFuture;
use object_store::ObjectStoreExt;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use self::commits::Commit;
use self::parts::{Part, Parts};
use super::TableVersion;
use crate::delta::log::{Add, FilePath, RowChangeFiles};
use crate::delta::stats::FileStats;
use crate::error::{Error, Result};
use crate::scan::FileTable;

/// A non-empty selection of rows from a table's files.
pub(crate) struct FileRows {
    pub table: FileTable,
    pub rows: u64,
    /// Their estimated stored size.
    pub bytes: u64,
}

/// A row that was rewritten with the same values may appear in both.
pub(crate) struct RowChanges {
    pub added: Option<FileRows>,
    pub retired: Option<FileRows>,
}

fn digest<'a>(files: impl Iterator<Item = &'a Add>) -> String {
    let files = files.map(|add| {
        let vector = add.deletion_vector.as_ref();
        let (name, offset) = vector.map_or(("", None), |it| (&it.path_or_inline_dv, it.offset));
        xxh3_128(format!("{} {} {name} {}", add.path, add.size, offset.unwrap_or(0)).as_bytes())
    });
    format!("{:032x}", files.fold(0, u128::wrapping_add))
}

impl TableVersion {
    /// A hash of the files and their deletion vectors. Two versions with the same digest have the same rows.
    pub fn digest(&self) -> String {
        digest(self.adds.iter())
    }

    /// The rows changed since version `number`, which must have this [digest](Self::digest). Compaction changes none.
    /// A column that was added since is NULL in the rows from before.
    pub fn changes_since<'a>(
        &'a self,
        number: u64,
        digest: &'a str,
    ) -> BoxFuture<'a, Result<RowChanges>> {
        Box::pin(async move {
            let (mut files, commits) = match &self.staged {
                Some(staged) => staged.since(number, digest).await?,
                None => self.commits_since(number, digest).await?,
            };
            let (mut parts, mut oldest) = (Parts::default(), 0);
            for commit in commits {
                oldest = oldest.max(commit.oldest_kept);
                let recorded = self.recorded_changes(&commit).await;
                let derived = Parts::of(commit.actions, &mut files);
                parts.extend(recorded.unwrap_or(derived));
            }
            // A staged version has a number that another writer's commit may have taken.
            if self::digest(files.values()) != self.digest() {
                return Err(Error::NotFound("its log leads to other files".into()));
            }
            parts.resolve(self).await?;
            // No vacuum deletes a file that the table still has, so only the dropped files need checking.
            let is_dropped = |file: &Add| !files.contains_key(&file.path);
            let vacuumed = || {
                Error::NotFound(format!(
                    "its history since version {number} has been vacuumed"
                ))
            };
            if oldest > number && parts.data_files().any(is_dropped) {
                return Err(vacuumed());
            }
            let (added, retired) = futures::try_join!(
                self.rows_of(parts.added, &is_dropped),
                self.rows_of(parts.retired, &is_dropped)
            )?;
            let (added, retired) = added.zip(retired).ok_or_else(vacuumed)?;
            Ok(RowChanges {
                added: Some(added).filter(|it| it.rows > 0),
                retired: Some(retired).filter(|it| it.rows > 0),
            })
        })
    }

    /// The changes that `commit` has recorded itself, if its file of retired rows is intact.
    async fn recorded_changes(&self, commit: &Commit) -> Option<Parts> {
        let RowChangeFiles {
            added,
            retired,
            rows,
            xxh3,
        } = commit.row_changes.as_ref()?;
        let file = self.location.join(retired).ok()?;
        let found = file.store().get_opts(file.path(), crate::storage::small());
        let bytes = found.await.ok()?.bytes().await.ok()?;
        if format!("{:016x}", xxh3_64(&bytes)) != *xxh3 {
            return None;
        }
        let mut file = Add {
            path: FilePath::plain(retired.clone()),
            size: bytes.len() as i64,
            ..Add::default()
        };
        FileStats::exact(*rows).write_to(&mut file).ok()?;
        let adds: HashMap<_, _> = (commit.actions.added.iter())
            .map(|add| (&*add.path, add))
            .collect();
        let added = (added.iter()).map(|path| Some(Part::live((*adds.get(&**path)?).clone())));
        Some(Parts::new(
            added.collect::<Option<_>>()?,
            vec![Part::kept(file)],
        ))
    }

    async fn has_file(&self, add: &Add) -> Result<bool> {
        let file = self.location.join(&add.path)?;
        match file.store().head(file.path()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    /// When each file was written, in milliseconds since 1970.
    pub fn file_times(&self) -> Vec<i64> {
        self.adds.iter().map(|add| add.modification_time).collect()
    }
}
