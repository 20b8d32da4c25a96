//! The physical scan: the row groups that pruning left, divided among partitions.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::datasource::source::DataSource;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::LambdaExpr;
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, ExecutionPlan, Partitioning};
use futures::future::BoxFuture;
use futures::{TryFutureExt, TryStreamExt};
use itertools::{Either, Itertools};

use super::columns::Batches;
use super::dynamic::{DynamicFilter, FilterSource};
use super::filter::RowFilter;
use super::footer::with_codes;
use super::provider::{FILE, ROW};
use super::queue::Queue;
use super::read::{Reader, RowGroupScan};
use crate::error::Error;
use crate::metrics::OperatorMetrics;
use crate::prune::supports_min_max;

/// The footers that a partition has on their way from a remote store.
const FOOTERS_AHEAD: usize = 16;

#[derive(Debug, Clone)]
pub(crate) struct Scan {
    pub reader: Arc<Reader>,
    pub partitions: Vec<Vec<RowGroupScan>>,
    pub metrics: OperatorMetrics,
    /// Without one, each partition reads the row groups that were planned for it.
    pub queue: Option<Arc<Queue>>,
    /// What the filter that it took over says of its columns.
    pub equivalences: Option<EquivalenceProperties>,
}

/// Each partition gets one run of neighbouring row groups, so that ordered files give ordered
/// partitions that do not overlap, and a clustered write needs no sort.
pub(crate) fn assign_partitions(
    scans: Vec<RowGroupScan>,
    partitions: usize,
) -> Vec<Vec<RowGroupScan>> {
    let total: u64 = scans.iter().map(RowGroupScan::len).sum();
    let mut before = 0;
    let shares = scans.into_iter().chunk_by(|scan| {
        let middle = before + scan.len() / 2;
        before += scan.len();
        u128::from(middle) * partitions as u128 / u128::from(total)
    });
    let shares = shares.into_iter().map(|(_, share)| share.collect());
    shares.pad_using(1, |_| Vec::new()).collect()
}

impl Scan {
    /// The rows of one partition, with no metrics taken.
    pub fn rows(&self, partition: usize) -> SendableRecordBatchStream {
        let (scan, reader) = (self.clone(), self.reader.clone());
        let is_remote = |it: &RowGroupScan| !reader.files.files[it.file].location.is_on_disk();
        let ahead = match self.row_groups().next() {
            Some(first) if first.is_whole_file() && is_remote(first) => FOOTERS_AHEAD,
            _ => 1,
        };
        let row_groups = futures::future::lazy(move |_| {
            let row_groups = match scan.queue {
                Some(queue) => {
                    queue.start(partition, &scan.reader, &scan.partitions)?;
                    Either::Left(std::iter::from_fn(move || queue.next(partition)))
                }
                None => Either::Right(scan.partitions[partition].clone().into_iter()),
            };
            Ok::<_, Error>(futures::stream::iter(row_groups.map(Ok)))
        });
        let read = move |scan| -> BoxFuture<'static, Result<Batches, Error>> {
            let reader = reader.clone();
            Box::pin(async move {
                // Many row groups in a row may give no batch.
                tokio::task::coop::consume_budget().await;
                crate::task::release_woken();
                reader.read(scan).await
            })
        };
        let reads = row_groups.try_flatten_stream().map_ok(read);
        let batches = reads.try_buffered(ahead).try_flatten();
        let (schema, batches) = (self.reader.output.clone(), batches.err_into());
        Box::pin(RecordBatchStreamAdapter::new(schema, batches))
    }

    pub fn is_empty(&self) -> bool {
        self.row_groups().next().is_none()
    }

    fn row_groups(&self) -> impl Iterator<Item = &RowGroupScan> {
        self.partitions.iter().flatten()
    }

    fn with_reader(&self, reader: Reader) -> Self {
        Self {
            reader: Arc::new(reader),
            ..self.clone()
        }
    }

    /// The scan that gives the rows of `filter`, which stands on this one, if it can evaluate that.
    pub fn with_filter(&self, filter: &FilterExec) -> Result<Option<Self>> {
        let predicate = filter.predicate();
        // A lambda's variables are numbered after all the columns of its input.
        let stays = predicate
            .exists(|part| Ok(part.is_volatile_node() || part.is::<LambdaExpr>()))?
            || filter.fetch().is_some()
            || self.reader.filter.is_some();
        let Some(reader) = self.reader.filterable().filter(|_| !stays) else {
            return Ok(None);
        };
        let reader = Reader {
            filter: Some(Arc::new(RowFilter::new(predicate, &reader.output)?)),
            output: filter.schema(),
            ..reader
        };
        Ok(Some(Self {
            equivalences: Some(filter.properties().eq_properties.clone()),
            ..self.with_reader(reader)
        }))
    }

    /// The same scan with a dynamic filter on a column, if it can use one there. With `whole_keys`,
    /// it drops all rows that have some value or none.
    pub fn with_dynamic_filter(
        self,
        column: usize,
        source: FilterSource,
        whole_keys: bool,
    ) -> Self {
        let field = self.reader.output.fields()[column].clone();
        let is_usable = ![FILE, ROW].contains(&field.name().as_str())
            && (supports_min_max(field.data_type()) || matches!(source, FilterSource::TopK(..)));
        let Some(mut reader) = self.reader.filterable().filter(|_| is_usable) else {
            return self;
        };
        let rows = self.row_groups().map(RowGroupScan::len);
        let filter = DynamicFilter::new(field, source, whole_keys, rows.sum());
        reader.dynamic.push(Arc::new(filter));
        self.with_reader(reader)
    }

    /// The same scan, for a plan that runs once. With `any_order`, partitions take over each other's work.
    pub fn sharing_work(self, any_order: bool) -> Self {
        let is_useful = any_order || !self.reader.dynamic.is_empty();
        Self {
            queue: is_useful.then(|| Queue::new(any_order)),
            ..self
        }
    }

    /// The same scan with a text column as dictionary codes, if the known row groups all hold it so.
    pub fn coded(&self, column: usize) -> Option<Self> {
        let reader = self.reader.filterable()?;
        let (files, field) = (&reader.files, reader.output.field(column));
        let is_coded = |scan: &RowGroupScan| {
            let footer = files.files[scan.file].known_footer();
            let group = if scan.is_whole_file() { 0 } else { scan.group };
            // The decoder makes codes of any text, if slowly.
            let footer = footer.filter(|footer| group < footer.row_groups());
            footer.is_none_or(|footer| footer.has_few_texts(field.name(), group))
        };
        if *field.data_type() != DataType::Utf8View
            || files.constant(field.name()).is_some()
            || !self.row_groups().all(is_coded)
        {
            return None;
        }
        let output = with_codes(&reader.output, column);
        Some(Self {
            equivalences: None,
            ..self.with_reader(Reader { output, ..reader })
        })
    }
}

impl DataSource for Scan {
    fn open(&self, partition: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let rows = self.metrics.timed_stream(self.rows(partition));
        Ok(self.metrics.counted(rows))
    }

    fn metrics(&self) -> ExecutionPlanMetricsSet {
        self.metrics.set.clone()
    }

    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let files = self.row_groups().map(|scan| scan.file).dedup().count();
        let columns = self
            .reader
            .output
            .fields()
            .iter()
            .map(|field| field.name())
            .join(", ");
        let stored = self.reader.files.files.len();
        write!(f, "files={files} of {stored}")?;
        if !self.row_groups().any(RowGroupScan::is_whole_file) {
            write!(f, ", row_groups={}", self.row_groups().count())?;
        }
        write!(f, ", columns=[{columns}]")?;
        if let Some(filter) = &self.reader.filter {
            write!(f, ", filter={filter}")?;
        }
        if !self.reader.dynamic.is_empty() {
            let columns = self.reader.dynamic.iter().map(|it| it.column.name());
            write!(f, ", dynamic_filters=[{}]", columns.format(", "))?;
        }
        Ok(())
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        let none = || EquivalenceProperties::new(self.reader.output.clone());
        self.equivalences.clone().unwrap_or_else(none)
    }

    /// Estimates only: the counts include dead rows, and DataFusion answers from exact ones.
    fn partition_statistics(&self, partition: Option<usize>) -> Result<Arc<Statistics>> {
        let partitions = partition.map_or(&self.partitions[..], |partition| {
            &self.partitions[partition..=partition]
        });
        let rows = partitions
            .iter()
            .flatten()
            .map(RowGroupScan::len)
            .sum::<u64>() as usize;
        let statistics = Statistics::new_unknown(&self.reader.output)
            .with_num_rows(Precision::Inexact(rows))
            .with_total_byte_size(Precision::Inexact(rows * self.reader.row_width()));
        Ok(Arc::new(statistics))
    }

    fn with_fetch(&self, _: Option<usize>) -> Option<Arc<dyn DataSource>> {
        None
    }

    fn fetch(&self) -> Option<usize> {
        None
    }

    fn try_swapping_with_projection(
        &self,
        _: &ProjectionExprs,
    ) -> Result<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
