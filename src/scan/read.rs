//! Reads the wanted rows of one row group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::physical_plan::metrics::Count;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::columns::Batches;
use super::dynamic::{DynamicFilter, Snapshot};
use super::filter::{RowFilter, Term, passing};
use super::indexed::Lookups;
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
        if let Some((lookups, hits)) = self.lookups.as_ref().zip(self.hits(&scan)) {
            return self.read_hits(lookups, &scan, hits).await;
        }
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
        if let Some(left_out) = self.left_out.get(&scan.file) {
            rows = rows.without(left_out, scan.rows.start);
        }
        let stages = self.key_filter.iter().flat_map(KeyFilter::stages);
        let stages = stages.map(|filter| Term::keys(filter.clone(), &self.files.schema));
        let stages: Vec<_> = stages.try_collect()?;
        if let Some(last) = stages.last().filter(|_| !file.location.is_on_disk()) {
            // One request serves them all.
            group.fetch(&[&last.columns], &rows).await?;
        }
        for keys in stages {
            rows = keys.narrow(&mut group, &rows, &|_| true).await??;
        }
        let rows = self.live(&scan, rows).await?;
        let dynamic = snapshots.iter().map(|it| &it.term).collect();
        let rows = passing(&mut group, rows, dynamic).await?;
        decode(group, &self.output, rows).await
    }

    /// `rows` without those that are deleted.
    async fn live(&self, scan: &RowGroupScan, rows: Selection) -> Result<Selection> {
        Ok(match rows.is_empty() {
            true => rows,
            false => rows.without(self.files.files[scan.file].dead().await?, scan.rows.start),
        })
    }
}
