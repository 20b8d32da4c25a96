//! Keeps a table's key indexes in step with its files.
//!
//! A write [gathers](gather) the entries of its rows as one segment. At the end of a change, each key is
//! judged if that is due, files that no sound segment covers are indexed, and some segments are [merged](merge).

mod gather;
mod merge;
mod upload;

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::execution::SessionState;
use futures::future::{BoxFuture, join_all};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use uuid::Uuid;

pub(super) use gather::FileEntries;
pub(crate) use gather::Indexer;

use super::Writer;
use crate::error::Result;
use crate::phase::Phase;
use crate::scan::key_index::{Index, KeyIndexes, SegmentReader, is_repetitive};
use crate::scan::{FileSet, IndexedKey};
use crate::table::{FileSizes, Sandbox, Staged, WriteHints};
use crate::task::{joined, spawn};

/// Updates can scatter a sorted key without adding a row, so it is judged again after so many commits.
const JUDGED_EVERY: u64 = 64;

/// What has become of the table.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Build,
    Increment,
    /// Every byte of each index is checked, and its segments become one.
    Optimize,
}

impl Writer {
    /// The same writer with only those keys whose entries a write should gather, and the hints for that.
    pub(super) async fn gathering(&self, mut hints: WriteHints) -> Result<(Self, WriteHints)> {
        let mut writer = self.clone();
        if hints.guesses_indexes || self.layout.indexed_keys.is_empty() {
            return Ok((writer, hints));
        }
        let files = self
            .staged
            .base()
            .into_iter()
            .flat_map(|it| &it.files().files);
        let rows = files.map(|file| file.stats.num_records.unwrap_or(u64::MAX));
        let rows = rows.fold(0, u64::saturating_add);
        let keys = &mut Arc::make_mut(&mut writer.layout).indexed_keys;
        let is_large = |key: &IndexedKey| rows >= key.least_rows(self.layout.sizes.page_rows);
        if keys.iter().any(is_large) {
            let indexes = self.staged.key_indexes();
            let manifest = indexes.manifest(&self.staged.location).await?;
            keys.retain(|key| manifest.index_of(key).is_some_and(|index| index.needed));
        } else {
            // This may be the write that makes it large.
            hints.guesses_indexes = true;
        }
        Ok((writer, hints))
    }

    /// Ends each change of the table's files.
    pub fn update_indexes(&self, occasion: Occasion) -> BoxFuture<'_, Result<()>> {
        let (keys, sizes) = (&self.layout.indexed_keys, self.layout.sizes);
        update_indexes(&self.state, &self.staged, keys, sizes, occasion)
    }
}

/// Gives `staged` the indexes that `keys` need. Those of other keys stay as they are.
pub(crate) fn update_indexes<'a>(
    state: &'a Arc<SessionState>,
    staged: &'a Arc<Staged>,
    keys: &'a [IndexedKey],
    sizes: FileSizes,
    occasion: Occasion,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(Phase::Write.time(async move {
        // A run with nothing new writes nothing.
        if keys.is_empty() || staged.is_empty() && occasion != Occasion::Optimize {
            return Ok(());
        }
        let (files, before) = (staged.preview()?.files().clone(), staged.key_indexes());
        let rows = files.live_rows().await?;
        let (mut manifest, mut replaced) = (None, Vec::new());
        for key in keys {
            let written = staged.take_segments(key);
            if written.is_empty() && rows < key.least_rows(sizes.page_rows) {
                continue;
            }
            let stored = before.manifest(&staged.location).await?;
            let mut upkeep = Upkeep {
                state,
                staged,
                files: &files,
                indexes: &before,
                key,
                sizes,
                seen: Vec::new(),
            };
            let old = stored.index_of(key);
            let mut index = upkeep.judged(old, rows, occasion).await?;
            index.segments.extend(written);
            (upkeep.seen).extend(index.segments.iter().map(|segment| segment.id));
            match index.needed {
                true => upkeep.complete(&mut index, occasion).await?,
                false => index.segments.clear(),
            }
            let is_replaced = |id: &Uuid| index.segments.iter().all(|it| it.id != *id);
            replaced.extend(upkeep.seen.into_iter().filter(is_replaced));
            if old != Some(&index) || !replaced.is_empty() {
                let indexes = &mut manifest.get_or_insert_with(|| stored.clone()).indexes;
                indexes.retain(|other| other.key != index.key);
                indexes.push(index);
            }
        }
        if let Some(manifest) = manifest {
            staged.set_key_indexes(before.followed_by(manifest, replaced));
        }
        // No commit follows that would store them.
        if staged.is_empty() && Sandbox::of(state).is_none() {
            staged.store_key_indexes().await?;
        }
        Ok(())
    }))
}

/// The work on one key's index.
struct Upkeep<'a> {
    state: &'a Arc<SessionState>,
    staged: &'a Arc<Staged>,
    /// The table after the change.
    files: &'a Arc<FileSet>,
    indexes: &'a Arc<KeyIndexes>,
    key: &'a IndexedKey,
    sizes: FileSizes,
    /// Every segment that the index has had along the way.
    seen: Vec<Uuid>,
}

impl Upkeep<'_> {
    /// `old`, with a verdict on whether a table of `rows` needs it. Judging reads many footers, so a verdict
    /// stands until the rows have doubled or halved.
    async fn judged(&self, old: Option<&Index>, rows: u64, occasion: Occasion) -> Result<Index> {
        let version = self.staged.base_version().map_or(0, |base| base + 1);
        let stands = |old: &&Index| {
            // A microbatch model builds in many steps.
            (occasion == Occasion::Increment || !self.indexes.is_stored())
                && old.rows.max(rows) < old.rows.min(rows).saturating_mul(2)
                && (old.needed || version.abs_diff(old.version) < JUDGED_EVERY)
        };
        if let Some(old) = old.filter(stands) {
            return Ok(old.clone());
        }
        let needed = rows >= self.key.least_rows(self.sizes.page_rows)
            && self.files.scatters(self.key, self.sizes.page_rows).await?
            && !self.is_repetitive().await?;
        Ok(Index {
            key: self.key.signature(),
            needed,
            rows,
            version,
            segments: old.map(|old| old.segments.clone()).unwrap_or_default(),
        })
    }

    /// By the first rows of the largest file.
    async fn is_repetitive(&self) -> Result<bool> {
        let largest = self.files.files.iter().position_max_by_key(|it| it.size);
        let Some(largest) = largest else {
            return Ok(false);
        };
        let first = self.files.keys_in(largest, self.key).try_next().await?;
        first.map_or(Ok(false), |rows| is_repetitive(rows.columns()))
    }

    /// Makes `index` cover all the files, with few segments.
    async fn complete(&mut self, index: &mut Index, occasion: Occasion) -> Result<()> {
        self.drop_useless(index);
        self.check(index, occasion).await?;
        // A merge may be the first to find a segment damaged.
        for _ in 0..2 {
            self.drop_useless(index);
            self.cover(index).await?;
            if self.merge(index, occasion).await? {
                break;
            }
        }
        Ok(())
    }

    /// Drops the segments that are damaged, or whose files have all gone.
    fn drop_useless(&self, index: &mut Index) {
        (index.segments).retain(|it| self.indexes.is_sound(it.id) != Some(false));
        let mut positions = index.positions(&self.files.files).into_iter();
        let is_live = |own: Vec<Option<usize>>| own.iter().any(Option::is_some);
        (index.segments).retain(|_| positions.next().is_some_and(is_live));
    }

    /// Notes which segments are lost. The look-ups of a test, or of another model, could not tell this run.
    async fn check(&self, index: &Index, occasion: Occasion) -> Result<()> {
        let is_thorough = occasion == Occasion::Optimize;
        let mut checks = Vec::new();
        for segment in &index.segments {
            let is_known = self.indexes.is_sound(segment.id).is_some() && !is_thorough;
            if is_known || self.staged.has_written(segment) {
                continue;
            }
            let reader = SegmentReader::new(&self.staged.location, self.key, segment)?;
            let reads_all = is_thorough && self.can_hold(&[(segment, &[])]);
            checks.push(async move {
                let mut is_sound = reader.has_its_end().await;
                for part in (0..reader.shape.parts).take_while(|_| reads_all) {
                    let hashes = reader.shape.hashes_of(part);
                    is_sound = is_sound && reader.entries(hashes).await.is_some();
                }
                self.indexes.note(reader.shape.id, is_sound);
            });
        }
        if is_thorough {
            for check in checks {
                check.await;
            }
        } else {
            join_all(checks).await;
        }
        Ok(())
    }

    /// Indexes the files that no segment covers.
    async fn cover(&mut self, index: &mut Index) -> Result<()> {
        let positions = index.positions(&self.files.files).into_iter().flatten();
        let covered: HashSet<_> = positions.flatten().collect();
        let indexer = Arc::new(Indexer::new(self.state, self.staged, self.key, None));
        let (mut work, mut most_rows) = (Vec::new(), 1);
        for position in (0..self.files.files.len()).filter(|it| !covered.contains(it)) {
            let file = &self.files.files[position];
            let rows = file.rows().await?;
            if let Some(id) = file.id().filter(|_| indexer.takes(rows, self.sizes)) {
                most_rows = rows.max(most_rows);
                let keys = self.files.keys_in(position, self.key);
                let read = indexer.clone().read(id, keys);
                work.push(async move { joined(spawn(read)).await });
            }
        }
        let tasks = self.state.config().target_partitions();
        let tasks = (indexer.most_rows() / most_rows as usize).clamp(1, tasks);
        let work = futures::stream::iter(work).buffer_unordered(tasks);
        work.try_collect::<()>().await?;
        indexer.finish().await?;
        let written = self.staged.take_segments(self.key);
        self.seen.extend(written.iter().map(|segment| segment.id));
        index.segments.extend(written);
        Ok(())
    }
}
