//! Reads the wanted rows of one row group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{BooleanArray, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::columns::{Batches, batch};
use super::dynamic::{DynamicFilter, Snapshot};
use super::filter::{RowFilter, Term, passing};
use super::indexed::Lookups;
use super::provider::{FILE, ROW};
use super::row_group::RowGroup;
use super::selection::Selection;
use super::zip::decode;
use super::{FileSet, RowGroupCache};
use crate::error::Result;
use crate::metrics::OperatorMetrics;
use crate::prune::{KeyFilter, MinMaxStats, Pruner};

/// One row group of one file, or [all of them](Self::of_file).
#[derive(Debug, Clone)]
pub(crate) struct RowGroupScan {
    pub file: usize,
    pub group: usize,
    /// Its rows' numbers in the file.
    pub rows: Range<u64>,
}

impl RowGroupScan {
    pub const EVERY_GROUP: usize = usize::MAX;

    /// All the row groups of a file whose footer is yet to be read.
    pub(super) fn of_file(file: usize, rows: u64) -> Self {
        Self {
            file,
            group: Self::EVERY_GROUP,
            rows: 0..rows,
        }
    }

    pub fn is_whole_file(&self) -> bool {
        self.group == Self::EVERY_GROUP
    }

    pub fn len(&self) -> u64 {
        self.rows.end - self.rows.start
    }
}

/// What a scan reads of each row group.
#[derive(Debug)]
pub(crate) struct Reader {
    pub files: Arc<FileSet>,
    pub output: SchemaRef,
    pub pruner: Pruner,
    pub key_filter: Option<KeyFilter>,
    pub lookups: Option<Lookups>,
    /// Rows to skip in addition to those in the deletion vector, by file.
    pub left_out: Arc<BTreeMap<usize, RoaringTreemap>>,
    pub batch_rows: usize,
    /// The cores that there are for each row group.
    pub cores: usize,
    /// For work on other tasks than the scan's own.
    pub metrics: OperatorMetrics,
    pub cache: Option<Arc<RowGroupCache>>,
    pub filter: Option<Arc<RowFilter>>,
    pub dynamic: Vec<Arc<DynamicFilter>>,
    /// The bytes of the pages that have been fetched.
    pub bytes_scanned: Count,
    pub files_pruned: Count,
    pub row_groups_pruned: Count,
}

impl Reader {
    /// Reads `output` in every live row.
    pub fn plain(files: Arc<FileSet>, output: SchemaRef) -> Self {
        Self {
            files,
            output,
            pruner: Pruner::default(),
            key_filter: None,
            lookups: None,
            left_out: Arc::default(),
            batch_rows: 8192,
            cores: 1,
            metrics: OperatorMetrics::default(),
            cache: None,
            filter: None,
            dynamic: Vec::new(),
            bytes_scanned: Count::new(),
            files_pruned: Count::new(),
            row_groups_pruned: Count::new(),
        }
    }

    /// A copy to which filters can be added. One that reads through an index or a cache takes none.
    pub(super) fn filterable(&self) -> Option<Self> {
        (self.lookups.is_none() && self.cache.is_none()).then(|| Self {
            pruner: self.pruner.clone(),
            key_filter: self.key_filter.clone(),
            left_out: self.left_out.clone(),
            batch_rows: self.batch_rows,
            cores: self.cores,
            metrics: self.metrics.clone(),
            filter: self.filter.clone(),
            dynamic: self.dynamic.clone(),
            bytes_scanned: self.bytes_scanned.clone(),
            files_pruned: self.files_pruned.clone(),
            row_groups_pruned: self.row_groups_pruned.clone(),
            ..Self::plain(self.files.clone(), self.output.clone())
        })
    }

    /// A guess at the bytes of one decoded row.
    pub fn row_width(&self) -> usize {
        self.output
            .fields()
            .iter()
            .map(|field| field.data_type().primitive_width().unwrap_or(32))
            .sum()
    }

    /// The dynamic filters that know something by now.
    pub(super) fn snapshots(&self) -> Result<Vec<Arc<Snapshot>>> {
        let snapshots = self.dynamic.iter().map(|filter| filter.snapshot());
        snapshots.flatten_ok().collect()
    }

    /// The bounds of a column in one row group or file.
    pub(super) fn bounds(&self, scan: &RowGroupScan, column: &str) -> Option<MinMaxStats> {
        if scan.is_whole_file() {
            let field = self.files.schema.field_with_name(column).ok()?;
            return (self.files).bounds_in(&self.files.files[scan.file..=scan.file], field);
        }
        let footer = self.files.files[scan.file].known_footer()?;
        (self.files).row_group_bounds(scan.file, footer, scan.group..scan.group + 1, column)
    }

    /// Whether the row group may hold a row that all of `snapshots` pass. If not, it is counted as pruned.
    pub(super) fn may_hold(
        &self,
        scan: &RowGroupScan,
        snapshots: &[Arc<Snapshot>],
    ) -> Result<bool> {
        for Snapshot { pruner, .. } in snapshots.iter().map(Arc::as_ref) {
            if pruner.keep(&pruner.zones(1, |name| self.bounds(scan, name)))? == [false] {
                match scan.is_whole_file() {
                    true => self.files_pruned.add(1),
                    false => self.row_groups_pruned.add(1),
                }
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn read(self: Arc<Self>, scan: RowGroupScan) -> Result<Batches> {
        if !scan.is_whole_file() {
            return self.read_row_group(scan).await;
        }
        if !self.may_hold(&scan, &self.snapshots()?)? {
            return Ok(futures::stream::empty().boxed());
        }
        let footer = self.files.files[scan.file].footer().await?;
        let scans = self.files.row_groups(scan.file, footer, &self.pruner)?;
        (self.row_groups_pruned).add(footer.row_groups() - scans.len());
        let read = move |scan| self.clone().read_row_group(scan);
        Ok(futures::stream::iter(scans)
            .then(read)
            .try_flatten()
            .boxed())
    }

    async fn read_row_group(self: Arc<Self>, scan: RowGroupScan) -> Result<Batches> {
        let file = &self.files.files[scan.file];
        let footer = file.footer().await?;
        let encoded = footer.parquet().row_group(scan.group).total_byte_size() as usize;
        let bytes = encoded.max(scan.len() as usize * self.row_width());
        if let Some(cache) = self.cache.as_ref().filter(|cache| cache.takes(bytes)) {
            let read = async {
                let group = RowGroup::new(&self, &scan, footer)?;
                let rows = self.live(&scan, group.all_rows()).await?;
                decode(group, &self.output, rows).await?.try_collect().await
            };
            let key = (file.location.to_string(), scan.group, self.output.clone());
            let batches = cache.get(key, bytes, read).await?;
            return Ok(futures::stream::iter(batches).map(Ok).boxed());
        }
        if let Some(lookups) = &self.lookups
            && let Some(hits) = lookups.hits(&self.files, &scan).await?
        {
            let (rows, keys) = (hits.iter().map(|hit| hit.row), lookups.probe.keys_of(hits)?);
            return self.complete(&scan, rows.collect(), keys).await;
        }
        let mut snapshots = self.snapshots()?;
        if !self.may_hold(&scan, &snapshots)? {
            return Ok(futures::stream::empty().boxed());
        }
        snapshots.retain(|snapshot| !snapshot.term.rests());
        let pruners = snapshots.iter().map(|it| &it.pruner).chain([&self.pruner]);
        let pruners = pruners
            .filter(|it| it.columns().next().is_some())
            .collect_vec();
        let mut group = RowGroup::new(&self, &scan, footer)?;
        if !pruners.is_empty() && group.is_worth_page_index() {
            group.footer = file.paged_footer().await?;
        }
        let mut rows = group.all_rows();
        for pruner in pruners {
            let local = |row: u64| (row - scan.rows.start) as u32;
            let kept = (group.footer).kept_rows(scan.group, &self.files, pruner)?;
            rows = rows.within(kept.iter().map(|it| local(it.start)..local(it.end)));
        }
        if let Some(filter) = &self.key_filter {
            let keys = Term::keys(filter.clone(), &self.files.schema)?;
            rows = keys.narrow(&mut group, &rows, &|_| true).await??;
        }
        let rows = self.live(&scan, rows).await?;
        let dynamic = snapshots.iter().map(|it| &it.term).collect();
        let rows = passing(&mut group, rows, dynamic).await?;
        decode(group, &self.output, rows).await
    }

    /// `rows` without those that are deleted or left out.
    async fn live(&self, scan: &RowGroupScan, mut rows: Selection) -> Result<Selection> {
        if let Some(left_out) = self.left_out.get(&scan.file) {
            rows = rows.without(left_out, scan.rows.start);
        }
        Ok(match rows.is_empty() {
            true => rows,
            false => rows.without(self.files.files[scan.file].dead().await?, scan.rows.start),
        })
    }

    /// The live ones among the rows `hits`, whose `keys` are known. Only their other columns are read.
    async fn complete(
        &self,
        scan: &RowGroupScan,
        hits: Vec<u64>,
        keys: RecordBatch,
    ) -> Result<Batches> {
        if hits.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let (dead, left_out) = (
            self.files.files[scan.file].dead().await?,
            self.left_out.get(&scan.file),
        );
        let alive =
            |row: &u64| !dead.contains(*row) && left_out.is_none_or(|rows| !rows.contains(*row));
        let live: BooleanArray = hits.iter().map(|row| Some(alive(row))).collect();
        let keys = filter_record_batch(&keys, &live)?;
        let rows = hits.into_iter().filter(alive);
        let rows = Selection::Rows(rows.map(|row| (row - scan.rows.start) as u32).collect());

        let is_key = |field: &Field| keys.column_by_name(field.name()).is_some();
        let rest: Fields = self
            .output
            .fields()
            .iter()
            .filter(|field| !is_key(field))
            .cloned()
            .collect();
        // The page index lets the decoder fetch only the pages of those rows.
        let file = &self.files.files[scan.file];
        let only_addresses = rest
            .iter()
            .all(|field| [FILE, ROW].contains(&field.name().as_str()));
        let mut group = RowGroup::new(self, scan, file.footer().await?)?;
        if !only_addresses && group.is_worth_page_index() {
            group.footer = file.paged_footer().await?;
        }
        let (output, mut done) = (self.output.clone(), 0);
        let rest = decode(group, &Arc::new(Schema::new(rest)), rows).await?;
        let joined = rest.map(move |rest| {
            let rest = rest?;
            let keys = keys.slice(done, rest.num_rows());
            done += rest.num_rows();
            let column = |field: &Arc<Field>| {
                keys.column_by_name(field.name())
                    .or(rest.column_by_name(field.name()))
                    .cloned()
            };
            batch(
                &output,
                output.fields().iter().filter_map(column).collect(),
                rest.num_rows(),
            )
        });
        Ok(joined.boxed())
    }
}
