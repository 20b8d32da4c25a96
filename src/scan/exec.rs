//! The physical scan: the row groups that pruning left, divided among partitions.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::DataSource;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayFormatType, Partitioning};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::footer::with_codes;
use super::read::{Reader, RowGroupScan};
use crate::metrics::OperatorMetrics;

#[derive(Debug)]
pub(crate) struct Scan {
    pub reader: Arc<Reader>,
    pub partitions: Vec<Vec<RowGroupScan>>,
    pub metrics: OperatorMetrics,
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
        let reader = self.reader.clone();
        let batches = futures::stream::iter(self.partitions[partition].clone())
            .then(move |scan| reader.clone().read(scan))
            .try_flatten()
            .map_err(DataFusionError::from);
        let schema = self.reader.output.clone();
        Box::pin(RecordBatchStreamAdapter::new(schema, batches))
    }

    /// The same scan with a text column as dictionary codes, if every row group holds it so.
    pub fn coded(&self, column: usize) -> Option<Self> {
        let Reader {
            files,
            output,
            key_filter: None,
            lookups: None,
            cache: None,
            ..
        } = self.reader.as_ref()
        else {
            return None;
        };
        let field = output.field(column);
        let is_coded = |scan: &RowGroupScan| {
            let footer = files.files[scan.file].known_footer();
            footer.is_some_and(|footer| footer.has_few_texts(field.name(), scan.group))
        };
        if *field.data_type() != DataType::Utf8View
            || files.constant(field.name()).is_some()
            || !self.partitions.iter().flatten().all(is_coded)
        {
            return None;
        }
        let reader = Reader {
            pruner: self.reader.pruner.clone(),
            left_out: self.reader.left_out.clone(),
            batch_rows: self.reader.batch_rows,
            bytes_scanned: self.reader.bytes_scanned.clone(),
            coded: Some(field.name().clone()),
            ..Reader::plain(files.clone(), with_codes(output, column))
        };
        Some(Self {
            reader: Arc::new(reader),
            partitions: self.partitions.clone(),
            metrics: self.metrics.clone(),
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
        let scans = || self.partitions.iter().flatten();
        let files = scans().map(|scan| scan.file).dedup().count();
        let columns = self
            .reader
            .output
            .fields()
            .iter()
            .map(|field| field.name())
            .join(", ");
        let stored = self.reader.files.files.len();
        write!(
            f,
            "files={files} of {stored}, row_groups={}, columns=[{columns}]",
            scans().count()
        )
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(self.reader.output.clone())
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
