//! Data files as a DataFusion table, which prunes files and row groups as a scan is planned.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::DFSchema;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result as DfResult;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::exec::{Scan, assign_partitions};
use super::indexed::Lookups;
use super::read::{Reader, RowGroupScan};
use super::{FileSet, PruningMetrics, load_footers};
use crate::error::Result;
use crate::metrics::OperatorMetrics;
use crate::prune::{KeyFilter, KeySet, Pruner};

/// The column that holds the position of a row's file in its table's version.
pub(crate) const FILE: &str = "__accrete_file";
/// The column that holds a row's number in its file.
pub(crate) const ROW: &str = "__accrete_row";

/// With more files than this, and so many for each partition that whole files divide evenly, a
/// footer is read only when the scan gets to its file. A dynamic filter may have ruled that out by then.
const FEW_FILES: usize = 64;
const FILES_PER_PARTITION: usize = 8;

/// A table over data files.
#[derive(Debug, Clone)]
pub(crate) struct FileTable {
    files: Arc<FileSet>,
    schema: SchemaRef,
    keys: Option<Arc<KeySet>>,
    /// If set, the only files to read, each with rows to leave out beside its dead ones.
    only: Option<Arc<BTreeMap<usize, RoaringTreemap>>>,
}

impl FileTable {
    pub fn new(files: Arc<FileSet>) -> Self {
        Self {
            schema: files.schema.clone(),
            files,
            keys: None,
            only: None,
        }
    }

    /// Adds the columns [`FILE`] and [`ROW`].
    pub fn with_addresses(self) -> Self {
        let address = [
            Field::new(FILE, DataType::UInt32, false),
            Field::new(ROW, DataType::UInt64, false),
        ];
        let fields: Fields = self
            .files
            .schema
            .fields()
            .iter()
            .cloned()
            .chain(address.map(Arc::new))
            .collect();
        Self {
            schema: Arc::new(Schema::new(fields)),
            ..self
        }
    }

    /// Prunes by `keys`: every row with one of them is returned, and few others.
    pub fn near(self, keys: Arc<KeySet>) -> Self {
        Self {
            keys: Some(keys),
            ..self
        }
    }

    /// Reads only the files at these positions, without the rows given for each.
    pub fn only(self, files: BTreeMap<usize, RoaringTreemap>) -> Self {
        Self {
            only: Some(Arc::new(files)),
            ..self
        }
    }

    /// Reads only the files at these positions.
    pub fn of_files(self, files: &[usize]) -> Self {
        self.only(
            files
                .iter()
                .map(|&file| (file, RoaringTreemap::new()))
                .collect(),
        )
    }

    /// About how many rows of `scan` are neither dead nor left out.
    pub(super) fn rows_in(&self, scan: &RowGroupScan) -> f64 {
        let file = &self.files.files[scan.file];
        let left_out = self.only.as_ref().and_then(|only| only.get(&scan.file));
        let below = |row: u64| Some(left_out?.rank(row.checked_sub(1)?));
        let left_out = below(scan.rows.end).unwrap_or(0) - below(scan.rows.start).unwrap_or(0);
        let all = file.stats.num_records.unwrap_or(u64::MAX).max(1);
        (scan.len() - left_out) as f64 * (1.0 - file.dead_rows() as f64 / all as f64)
    }

    /// The size of all the files that it could read.
    pub fn bytes(&self) -> u64 {
        self.files.bytes()
    }

    /// The size of the files that it is [restricted](Self::only) to.
    pub fn selected_bytes(&self) -> u64 {
        match &self.only {
            Some(only) => only.keys().map(|&file| self.files.files[file].size).sum(),
            None => self.bytes(),
        }
    }

    /// The files, if a scan returns all their live rows.
    pub fn whole(&self) -> Option<&Arc<FileSet>> {
        (self.keys.is_none() && self.only.is_none()).then_some(&self.files)
    }

    pub fn files(&self) -> &FileSet {
        &self.files
    }

    /// The positions of the files that may have rows which pass all `filters`.
    pub async fn files_passing(&self, state: &dyn Session, filters: &[Expr]) -> Result<Vec<usize>> {
        let scans = self.prune(&self.pruner(state, filters)?).await?;
        Ok(scans.iter().map(|scan| scan.file).dedup().collect())
    }

    pub(super) fn pruner(&self, state: &dyn Session, filters: &[Expr]) -> DfResult<Pruner> {
        let columns = DFSchema::try_from(self.schema.clone())?;
        // A filter that cannot be planned here, such as one with a subquery, still runs above.
        let usable = |filter: &Expr| state.create_physical_expr(filter.clone(), &columns).is_ok();
        let predicate = conjunction(filters.iter().cloned().map(unnormalize_col).filter(usable));
        let predicate = predicate
            .map(|predicate| state.create_physical_expr(predicate, &columns))
            .transpose()?;
        Ok(Pruner::new(predicate, &self.schema, self.keys.clone()))
    }

    /// The positions of the files whose statistics `pruner` keeps.
    fn kept_files(&self, pruner: &Pruner) -> Result<Vec<usize>> {
        let keep = pruner.keep(&self.files.zones(pruner))?;
        let is_read = |file: &usize| self.only.as_ref().is_none_or(|it| it.contains_key(file));
        Ok(keep.iter().positions(|it| *it).filter(is_read).collect())
    }

    /// The row groups that may hold wanted rows, in the table's order.
    pub(super) async fn prune(&self, pruner: &Pruner) -> Result<Vec<RowGroupScan>> {
        let positions = self.kept_files(pruner)?;
        Ok(self.prune_among(pruner, positions, None, None).await?.1)
    }

    /// The files among `positions` and their row groups that may hold wanted rows. If more files
    /// are left than `most_opened`, and the log has their sizes, they are given whole.
    fn prune_among<'a>(
        &'a self,
        pruner: &'a Pruner,
        mut positions: Vec<usize>,
        limit: Option<usize>,
        most_opened: Option<usize>,
    ) -> BoxFuture<'a, Result<(Vec<usize>, Vec<RowGroupScan>)>> {
        Box::pin(async move {
            let set = &self.files;
            if let Some(limit) = limit {
                let (mut rows, mut enough) = (0, 0);
                while enough < positions.len() && rows < limit as u64 {
                    rows += set.files[positions[enough]].live_rows().await?;
                    enough += 1;
                }
                positions.truncate(enough);
            }
            let files: Vec<_> = positions
                .iter()
                .map(|&file| set.files[file].clone())
                .collect();
            let whole = |&file: &usize| {
                let rows = set.files[file].stats.num_records.filter(|rows| *rows > 0);
                rows.map(|rows| RowGroupScan::of_file(file, rows))
            };
            if most_opened.is_some_and(|most| files.len() > most)
                && let Some(scans) = positions.iter().map(whole).collect()
            {
                // It stands for the others in choosing how to decode them.
                files[0].footer().await?;
                return Ok((positions, scans));
            }
            let mut scans = Vec::new();
            for (&file, footer) in positions.iter().zip(load_footers(&files).await?) {
                scans.extend(set.row_groups(file, footer, pruner)?);
            }
            if self.only.is_some() {
                scans.retain(|scan| self.rows_in(scan) > 0.0);
            }
            Ok((positions, scans))
        })
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DfResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        self.files.count_as_stored();
        let pruner = self.pruner(state, filters)?;
        let limit = limit.filter(|_| filters.is_empty() && self.whole().is_some());
        let pruning_metrics = state.config().get_extension::<PruningMetrics>();
        let most_opened = FEW_FILES.max(FILES_PER_PARTITION * state.config().target_partitions());
        let most_opened = (self.keys.is_none() && pruning_metrics.is_none()).then_some(most_opened);
        let output = match projection {
            Some(projection) => Arc::new(self.schema.project(projection)?),
            None => self.schema.clone(),
        };
        let mut positions = self.kept_files(&pruner)?;
        let lookups = match &self.keys {
            Some(keys) => Lookups::new(&self.files, keys, &positions, state).await?,
            None => None,
        };
        // `explain` wants to see the row groups that the index rules out.
        let narrowing = lookups.as_ref().filter(|_| pruning_metrics.is_none());
        let unopened = narrowing.map(|it| it.settle(&self.files, &mut positions, &output));
        let pruned = self.prune_among(&pruner, positions, limit, most_opened);
        let (files, mut scans) = pruned.await?;
        if let Some((lookups, unopened)) = narrowing.zip(unopened) {
            scans.retain(|scan| lookups.hits(scan).is_none_or(|hits| !hits.is_empty()));
            scans.extend(unopened);
            scans.sort_by_key(|scan| scan.file);
        }
        let metrics = OperatorMetrics::default();
        let read = scans.iter().map(|scan| scan.file).dedup().count();
        let files_pruned = metrics.counter("files_pruned");
        files_pruned.add(self.files.files.len() - read);
        // The row groups of a file that the log's statistics rule out are not known.
        let footers = (files.iter()).filter_map(|&file| self.files.files[file].known_footer());
        let known: usize = footers.map(|footer| footer.row_groups()).sum();
        let row_groups_pruned = metrics.counter("row_groups_pruned");
        if !scans.iter().any(RowGroupScan::is_whole_file) {
            row_groups_pruned.add(known.saturating_sub(scans.len()));
        }
        let reader = Reader {
            lookups,
            filter: None,
            dynamic: Vec::new(),
            files_pruned,
            row_groups_pruned,
            bytes_scanned: metrics.counter("bytes_scanned"),
            files: self.files.clone(),
            output,
            key_filter: self
                .keys
                .as_deref()
                .filter(|_| !scans.is_empty())
                .map(KeyFilter::new)
                .transpose()?
                .flatten(),
            pruner,
            left_out: self.only.clone().unwrap_or_default(),
            batch_rows: state.config().batch_size(),
            cores: state.config().target_partitions() / scans.len().max(1),
            metrics: metrics.clone(),
            cache: state
                .config()
                .get_extension()
                .filter(|_| self.whole().is_some()),
        };
        if let Some(pruning_metrics) = pruning_metrics {
            pruning_metrics
                .record(&reader, &files, &scans)
                .boxed()
                .await?;
        }
        Ok(DataSourceExec::from_data_source(Scan {
            reader: Arc::new(reader),
            partitions: assign_partitions(scans, state.config().target_partitions()),
            metrics,
            queue: None,
            equivalences: None,
        }))
    }
}
