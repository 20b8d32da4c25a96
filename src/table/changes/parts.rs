//! The parts of files that commits have added and retired.

use std::collections::{BTreeMap, HashMap};

use futures::{FutureExt, StreamExt, TryStreamExt};
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::FileRows;
use super::commits::Files;
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::log::{Actions, Add, ReplayedLog};
use crate::delta::stats::FileStats;
use crate::error::Result;
use crate::scan::{FileTable, load_footers};
use crate::table::TableVersion;

const CONCURRENT_READS: usize = 32;

/// Some rows of a file.
pub(super) struct Part {
    file: Add,
    /// Their numbers. `None` stands for all live rows.
    rows: Option<RoaringTreemap>,
    /// False for a commit's file of retired rows, which is known to exist.
    is_data_file: bool,
}

impl Part {
    pub fn live(file: Add) -> Self {
        Self {
            file,
            rows: None,
            is_data_file: true,
        }
    }

    pub fn kept(file: Add) -> Self {
        Self {
            is_data_file: false,
            ..Self::live(file)
        }
    }

    /// Statistics may cover only live rows, so `rows` must be live in `file`.
    fn of(file: Add, rows: RoaringTreemap) -> Self {
        let file = Add {
            deletion_vector: None,
            ..file
        };
        Self {
            rows: Some(rows),
            ..Self::live(file)
        }
    }

    /// Spells its rows out, if the log says how many the file has.
    async fn numbered(&mut self, table: &TableVersion) -> Result<Option<&mut RoaringTreemap>> {
        if self.rows.is_none()
            && let Some(count) = FileStats::of_action(&self.file).num_records
        {
            let rows = all_but(count, &table.deleted_rows(&self.file).await?);
            *self = Self::of(self.file.clone(), rows);
        }
        Ok(self.rows.as_mut())
    }
}

fn all_but(count: u64, rows: &RoaringTreemap) -> RoaringTreemap {
    let mut all = RoaringTreemap::new();
    all.insert_range(0..count);
    all - rows
}

#[derive(Default)]
pub(super) struct Parts {
    pub added: Vec<Part>,
    pub retired: Vec<Part>,
    /// Files before and after a change to their deletion vector, until those are [read](Self::resolve).
    marked: Vec<(Add, Add)>,
}

impl Parts {
    pub fn new(added: Vec<Part>, retired: Vec<Part>) -> Self {
        Self {
            added,
            retired,
            marked: Vec::new(),
        }
    }

    /// What one commit's `actions` do to `files`, which they are applied to.
    pub fn of(actions: Actions, files: &mut Files) -> Self {
        let (mut parts, mut gone) = (Self::default(), HashMap::new());
        for remove in actions.removed {
            let removed = files.remove_entry(&remove.path);
            gone.extend(removed.filter(|_| remove.data_change));
        }
        for add in actions.added {
            let replaced = files.insert(add.path.clone(), add.clone());
            match gone.remove(&add.path).or(replaced) {
                Some(before) => parts.marked.push((before, add)),
                None if add.data_change => parts.added.push(Part::live(add)),
                None => {}
            }
        }
        let gone = gone.into_values().sorted_by(|a, b| a.path.cmp(&b.path));
        parts.retired.extend(gone.map(Part::live));
        parts
    }

    pub fn extend(&mut self, later: Self) {
        self.added.extend(later.added);
        self.retired.extend(later.retired);
        self.marked.extend(later.marked);
    }

    pub fn data_files(&self) -> impl Iterator<Item = &Add> {
        let parts = self.added.iter().chain(&self.retired);
        parts.filter(|it| it.is_data_file).map(|it| &it.file)
    }

    /// Reads the deletion vectors, and leaves out each row of a file that has both come and gone.
    pub async fn resolve(&mut self, table: &TableVersion) -> Result<()> {
        let reads = self.marked.drain(..).map(|(before, after)| {
            let read = async move {
                let (then, now) =
                    futures::try_join!(table.deleted_rows(&before), table.deleted_rows(&after))?;
                Ok((Part::of(after, &then - &now), Part::of(before, now - then)))
            };
            read.boxed()
        });
        let reads = futures::stream::iter(reads.collect_vec()).buffered(CONCURRENT_READS);
        let parts: Result<Vec<_>> = reads.try_collect().await;
        for (added, retired) in parts? {
            self.added.push(added);
            self.retired.push(retired);
        }
        self.drop_empty();
        let by_path = self.added.iter().enumerate();
        let by_path = by_path.map(|(at, it)| (it.file.path.clone(), at));
        let by_path = by_path.into_group_map();
        for retired in &mut self.retired {
            for &at in by_path.get(&retired.file.path).into_iter().flatten() {
                if let Some(went) = retired.numbered(table).await?
                    && let Some(came) = self.added[at].numbered(table).await?
                {
                    let both = &*came & &*went;
                    *came -= &both;
                    *went -= both;
                }
            }
        }
        self.drop_empty();
        Ok(())
    }

    fn drop_empty(&mut self) {
        for parts in [&mut self.added, &mut self.retired] {
            parts.retain(|it| it.rows.as_ref().is_none_or(|rows| !rows.is_empty()));
        }
    }
}

impl TableVersion {
    async fn deleted_rows(&self, file: &Add) -> Result<RoaringTreemap> {
        let Some(descriptor) = file.deletion_vector.clone() else {
            return Ok(RoaringTreemap::new());
        };
        let table = self.location.clone();
        DeletionVector { table, descriptor }.read().await
    }

    /// `parts` as one table. `None` if a file that `is_dropped` from the table has been deleted.
    pub(super) async fn rows_of(
        &self,
        parts: Vec<Part>,
        is_dropped: &(dyn Fn(&Add) -> bool + Sync),
    ) -> Result<Option<FileRows>> {
        // A version sorts its files by modification time, so number them to keep this order. A file may repeat.
        let adds = parts.iter().zip(0..).map(|(part, modification_time)| Add {
            modification_time,
            ..part.file.clone()
        });
        let replay = ReplayedLog {
            version: self.version,
            protocol: self.protocol.clone(),
            metadata: self.metadata.clone(),
            files: adds.collect(),
        };
        let version = Self::new(self.location.clone(), replay, &self.files().meter)?;
        let files = version.files();
        // A scan needs their footers anyway.
        let dropped = parts.iter().zip(&files.files);
        let dropped = dropped.filter(|(part, _)| part.is_data_file && is_dropped(&part.file));
        let (dropped, opened): (Vec<_>, Vec<_>) = dropped.map(|(a, b)| (a, b.clone())).unzip();
        if let Err(cause) = load_footers(&opened).await {
            for part in dropped {
                if !self.has_file(&part.file).await? {
                    return Ok(None);
                }
            }
            return Err(cause);
        }
        let (mut left_out, mut rows, mut bytes) = (BTreeMap::new(), 0, 0.0);
        for (position, (file, part)) in files.files.iter().zip(parts).enumerate() {
            let all = file.rows().await?;
            let others = part.rows.map(|rows| all_but(all, &rows));
            let others = others.unwrap_or_default();
            let own = file.live_rows().await? - others.len();
            rows += own;
            bytes += file.size as f64 * own as f64 / all.max(1) as f64;
            left_out.insert(position, others);
        }
        Ok(Some(FileRows {
            table: FileTable::new(files.clone()).only(left_out),
            rows,
            bytes: bytes as u64,
        }))
    }
}
