//! A scan's use of key indexes: which one serves a key set, and the rows that it finds.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch, UInt32Array, UInt64Array};
use datafusion::arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::columns::{Batches, batch};
use super::key_index::{Hit, Index, IndexedKey, Manifest, Probe, Segment, SegmentReader};
use super::read::{Reader, RowGroupScan};
use super::row_group::RowGroup;
use super::selection::Selection;
use super::zip::decode;
use super::{FILE, FileSet, ROW};
use crate::error::Result;
use crate::prune::{KeySet, Nulls};
use crate::storage::Location;

/// Looking one key up takes as long as scanning so many rows of numbers. Text is always slower to scan.
const ROWS_PER_LOOKUP: u64 = 512;
/// The tasks that read from a remote store at once, each with many requests.
const REMOTE_TASKS: usize = 4;

/// What an index has found for one scan.
#[derive(Debug)]
pub(crate) struct Lookups {
    probe: Probe,
    /// For each file that the index covers, exactly the rows that have a wanted key. Some may be dead.
    hits: HashMap<usize, Vec<Hit>>,
    _account: Arc<MemoryReservation>,
}

impl Lookups {
    /// Looks `keys` up in the files at the ascending `positions`, if an index does that faster than a scan.
    pub(super) fn new<'a>(
        files: &'a FileSet,
        keys: &'a KeySet,
        positions: &'a [usize],
        state: &'a dyn Session,
    ) -> BoxFuture<'a, Result<Option<Self>>> {
        Box::pin(async move {
            let Some(parts) = keys.plain_parts().map(Vec::from_iter) else {
                return Ok(None);
            };
            let fits = |(name, values): &(&str, &ArrayRef)| {
                (files.schema.field_with_name(name))
                    .is_ok_and(|field| field.data_type() == values.data_type())
            };
            let parts = parts.into_iter().filter(fits).collect_vec();
            let count = parts.first().map_or(0, |(_, values)| values.len()) as u64;
            let pays = |has_text: bool, rows: u64| {
                let cost = count * if has_text { 1 } else { ROWS_PER_LOOKUP };
                (1..=u32::MAX.into()).contains(&count) && rows >= cost
            };
            let rows = |&file: &usize| files.files[file].stats.num_records.unwrap_or(u64::MAX);
            let has_text = parts.iter().any(|it| it.1.data_type().is_string());
            // Many look-ups end here, without a read of the manifest.
            if !pays(
                has_text,
                positions.iter().map(rows).fold(0, u64::saturating_add),
            ) {
                return Ok(None);
            }
            let names = parts.iter().map(|(name, _)| *name).collect_vec();
            for (key, index) in files.indexes_within(&names).await? {
                let part = |field: &Field| parts.iter().find(|it| it.0 == field.name());
                let own = key.columns().iter().filter_map(part);
                let own = own.map(|(name, values)| (name, ArrayRef::clone(values), true));
                let own = RecordBatch::try_from_iter_with_nullable(own)?;
                let covered = files.covered(index, &own, positions);
                let segments = index.segments.iter().zip(&covered);
                let rows = segments.map(|(segment, covered)| segment.live_rows(covered));
                if pays(key.has_text(), rows.sum()) {
                    let probe = Probe::new(&key, own).await?;
                    return Self::find(files, (&key, index), covered, probe, state).await;
                }
            }
            Ok(None)
        })
    }

    async fn find(
        files: &FileSet,
        (key, index): (&IndexedKey, &Index),
        covered: Vec<Vec<Option<usize>>>,
        probe: Probe,
        state: &dyn Session,
    ) -> Result<Option<Self>> {
        let (Some(indexes), Some(table)) = (&files.indexes, files.table()) else {
            return Ok(None);
        };
        let is_useful = |(_, covered): &(_, Vec<Option<_>>)| covered.iter().any(Option::is_some);
        let segments = index.segments.iter().zip(covered).filter(is_useful);
        let segments = segments.collect_vec();
        let reader =
            |(segment, _): &(&Segment, _)| SegmentReader::new(table, key, segment).map(Arc::new);
        let readers: Vec<_> = segments.iter().map(reader).try_collect()?;
        let tasks = match table.is_on_disk() {
            true => state.config().target_partitions(),
            false => REMOTE_TASKS,
        };
        let account = MemoryConsumer::new("index hits").with_can_spill(true);
        let account = Arc::new(account.register(&state.runtime_env().memory_pool));
        let Some(found) = probe.find(&readers, tasks, &account).await? else {
            return Ok(None);
        };
        let mut hits = HashMap::new();
        for ((segment, covered), found) in segments.into_iter().zip(found) {
            indexes.note(segment.id, found.is_some());
            let Some(mut found) = found else { continue };
            let (mut rest, mut first) = (&mut found[..], 0);
            for ((_, rows), position) in segment.files.iter().zip(covered) {
                let count = rest.partition_point(|hit| hit.row - first < *rows);
                let own;
                (own, rest) = rest.split_at_mut(count);
                own.iter_mut().for_each(|hit| hit.row -= first);
                hits.extend(position.map(|position| (position, own.to_vec())));
                first = first.saturating_add(*rows);
            }
        }
        Ok((!hits.is_empty()).then_some(Self {
            probe,
            hits,
            _account: account,
        }))
    }

    /// The rows of `scan` that have a wanted key, or `None` if its keys must be read.
    pub(super) fn hits(&self, scan: &RowGroupScan) -> Option<&[Hit]> {
        let hits = self.hits.get(&scan.file)?;
        let before = |row| hits.partition_point(|hit| u64::from(hit.row) < row);
        Some(&hits[before(scan.rows.start)..before(scan.rows.end)])
    }

    /// Takes the files that need not be opened for `columns` out of `positions`, and returns those that have hits.
    pub(super) fn settle(
        &self,
        files: &FileSet,
        positions: &mut Vec<usize>,
        columns: &Schema,
    ) -> Vec<RowGroupScan> {
        let (gives_all, mut unopened) = (self.give(columns), Vec::new());
        positions.retain(|&file| {
            match (self.hits.get(&file), files.files[file].stats.num_records) {
                (Some(hits), _) if hits.is_empty() => {}
                (Some(_), Some(rows)) if gives_all => {
                    unopened.push(RowGroupScan::of_file(file, rows));
                }
                _ => return true,
            }
            false
        });
        unopened
    }

    /// Whether the hits alone give all of `columns`, so that not even a footer is read.
    fn give(&self, columns: &Schema) -> bool {
        self.others(columns).all(is_address)
    }

    /// Those of `columns` that are no part of the key.
    fn others<'a>(&'a self, columns: &'a Schema) -> impl Iterator<Item = &'a FieldRef> {
        let is_other = |it: &&FieldRef| self.probe.keys.column_by_name(it.name()).is_none();
        columns.fields().iter().filter(is_other)
    }
}

fn is_address(field: &FieldRef) -> bool {
    [FILE, ROW].contains(&field.name().as_str())
}

impl Reader {
    /// The rows of `scan` that have a wanted key, or `None` if its keys must be read.
    pub fn hits(&self, scan: &RowGroupScan) -> Option<&[Hit]> {
        self.lookups.as_ref()?.hits(scan)
    }

    /// The live ones among `hits`, which lie in `scan`. Their keys are known, so only other columns are read.
    pub(super) async fn read_hits(
        &self,
        lookups: &Lookups,
        scan: &RowGroupScan,
        hits: &[Hit],
    ) -> Result<Batches> {
        let (file, mut hits) = (&self.files.files[scan.file], hits.to_vec());
        if let Some(left_out) = self.left_out.get(&scan.file) {
            hits.retain(|hit| !left_out.contains(hit.row.into()));
        }
        if !hits.is_empty() {
            let dead = file.dead().await?;
            hits.retain(|hit| !dead.contains(hit.row.into()));
        }
        if hits.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let keys = lookups.probe.keys_of(&hits)?;
        let rest = match lookups.give(&self.output) {
            true => addresses(scan.file, &hits, self.batch_rows)?,
            false => {
                let mut group = RowGroup::new(self, scan, file.footer().await?)?;
                // The page index lets the decoder fetch only the pages of those rows.
                if group.is_worth_page_index() {
                    group.footer = file.paged_footer().await?;
                }
                let rest: Fields = lookups.others(&self.output).cloned().collect();
                let rows = hits.iter().map(|hit| hit.row - scan.rows.start as u32);
                let rows = Selection::Rows(rows.collect());
                decode(group, &Arc::new(Schema::new(rest)), rows).await?
            }
        };
        let (output, mut done) = (self.output.clone(), 0);
        let joined = rest.map(move |rest| {
            let rest = rest?;
            let keys = keys.slice(done, rest.num_rows());
            done += rest.num_rows();
            let column = |field: &FieldRef| {
                (keys.column_by_name(field.name()))
                    .or(rest.column_by_name(field.name()))
                    .cloned()
            };
            let columns = output.fields().iter().filter_map(column).collect();
            batch(&output, columns, rest.num_rows())
        });
        Ok(joined.boxed())
    }
}

/// The columns [`FILE`] and [`ROW`] of `hits`.
fn addresses(file: usize, hits: &[Hit], batch_rows: usize) -> Result<Batches> {
    let files = UInt32Array::from_value(file as u32, hits.len());
    let rows = UInt64Array::from_iter_values(hits.iter().map(|hit| hit.row.into()));
    let all = [(FILE, Arc::new(files) as ArrayRef), (ROW, Arc::new(rows))];
    let (all, count) = (RecordBatch::try_from_iter(all)?, hits.len());
    let slice = move |start| Ok(all.slice(start, batch_rows.min(count - start)));
    Ok(futures::stream::iter((0..count).step_by(batch_rows).map(slice)).boxed())
}

impl FileSet {
    /// Whether an index on some of `columns` covers most of the files' bytes.
    pub async fn has_index(&self, columns: &[&str]) -> Result<bool> {
        let covers_most = |(_, index): &(_, &Index)| {
            let covered = index.positions(&self.files).into_iter().flatten().flatten();
            covered.map(|at| self.files[at].size).sum::<u64>() > self.bytes() / 2
        };
        Ok(self.indexes_within(columns).await?.iter().any(covers_most))
    }

    /// Whether an index proves that no two rows are equal in `columns`, even if NULL equals NULL.
    pub async fn is_unique(&self, columns: &[&str]) -> Result<bool> {
        let proves = |(_, index): &(_, &Index)| {
            let mut segments = index.segments.iter().zip(index.positions(&self.files));
            segments.any(|(segment, positions)| {
                segment.distinct
                    && segment.entries() == segment.rows()
                    && positions.iter().flatten().count() == self.files.len()
            })
        };
        Ok(self.indexes_within(columns).await?.iter().any(proves))
    }

    /// The paths in the table's folder of the segments that cover any of the files.
    pub async fn index_segments(&self) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for index in self.manifest().await?.iter().flat_map(|it| &it.indexes) {
            let segments = index.segments.iter().zip(index.positions(&self.files));
            let live = segments.filter(|(_, files)| files.iter().any(Option::is_some));
            paths.extend(live.map(|(segment, _)| Segment::path(segment.id)));
        }
        Ok(paths)
    }

    /// The columns of `key` in the file at `position`, dead rows included.
    pub fn keys_in(self: &Arc<Self>, position: usize, key: &IndexedKey) -> Batches {
        let columns: SchemaRef = Arc::new(Schema::new(key.columns().to_vec()));
        let reader = Arc::new(Reader::plain(self.clone(), columns));
        let groups = async move {
            let footer = reader.files.files[position].footer().await?;
            let scans = (reader.files).row_groups(position, footer, &reader.pruner)?;
            let read = move |scan| every_row(reader.clone(), scan);
            Result::<_>::Ok(futures::stream::iter(scans).then(read).try_flatten())
        };
        futures::stream::once(groups).try_flatten().boxed()
    }

    fn table(&self) -> Option<&Location> {
        Some(&self.files.first()?.logged_as.as_ref()?.0)
    }

    async fn manifest(&self) -> Result<Option<&Manifest>> {
        match self.indexes.as_ref().zip(self.table()) {
            Some((indexes, table)) => indexes.manifest(table).await.map(Some),
            None => Ok(None),
        }
    }

    async fn indexes_within(&self, columns: &[&str]) -> Result<Vec<(IndexedKey, &Index)>> {
        let manifest = self.manifest().await?;
        Ok(manifest.map_or_else(Vec::new, |it| it.within(columns, &self.schema)))
    }

    /// The [positions](Index::positions) of those files among `wanted` in which `index` finds all of `keys`.
    fn covered(
        &self,
        index: &Index,
        keys: &RecordBatch,
        wanted: &[usize],
    ) -> Vec<Vec<Option<usize>>> {
        // A key that is wholly NULL has no entry, so a file that may hold one is scanned for it.
        let seeks_null = keys.columns().iter().all(|part| part.null_count() > 0);
        let fields = keys.schema_ref().fields().iter().filter(|_| seeks_null);
        let bounds = fields.filter_map(|field| self.bounds(field)).collect_vec();
        let is_served = |file: &usize| {
            wanted.binary_search(file).is_ok()
                && (!seeks_null || bounds.iter().any(|it| it.nulls[*file] == Nulls::None))
        };
        let mut positions = index.positions(&self.files);
        for position in positions.iter_mut().flatten() {
            *position = position.filter(is_served);
        }
        positions
    }
}

fn every_row(reader: Arc<Reader>, scan: RowGroupScan) -> BoxFuture<'static, Result<Batches>> {
    Box::pin(async move {
        let footer = reader.files.files[scan.file].footer().await?;
        let group = RowGroup::new(&reader, &scan, footer)?;
        let rows = group.all_rows();
        decode(group, &reader.output, rows).await
    })
}
