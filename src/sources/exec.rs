//! The physical scan of text files.
//!
//! A file is always in one partition, so that its rows keep their order. It is the parsing that is
//! spread over the cores.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{Result as DfResult, ScalarValue, Statistics};
use datafusion::datasource::source::DataSource;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::projection::ProjectionExprs;
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::{DisplayFormatType, Partitioning};
use itertools::Itertools;
use tokio::sync::mpsc::Sender;

use super::chunk::LONGEST_RECORD;
use super::parallel::{Batch, ParallelReader, Settings};
use super::scan::{Origin, Source};
use crate::error::Result;
use crate::exec::memory::Budget;
use crate::metrics::OperatorMetrics;

/// Less than this is not worth a partition, and one partition keeps the files' order.
const PARTITION_BYTES: u64 = 8 << 20;
/// A chunk fits the processor's cache, unless its batch would then be too short for its many columns.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNK_BYTES_PER_COLUMN: usize = 32 << 10;
/// The most that a value takes in Arrow beside its text, even if the record leaves it out.
const VALUE_BYTES: usize = 16;

#[derive(Debug, Clone)]
pub(super) struct TextScan {
    source: Arc<Source>,
    schema: SchemaRef,
    origins: Vec<Origin>,
    /// The positions of each partition's files.
    partitions: Arc<[Vec<usize>]>,
    metrics: OperatorMetrics,
}

impl TextScan {
    pub fn new(
        source: &Arc<Source>,
        files: &[usize],
        schema: SchemaRef,
        origins: Vec<Origin>,
        cores: usize,
    ) -> Self {
        let sizes = files.iter().map(|&at| source.files[at].source.size);
        let worthwhile = (sizes.sum::<u64>() / PARTITION_BYTES).min(files.len() as u64) as usize;
        let count = worthwhile.min(cores).max(1);
        let share =
            |at: usize| files[at * files.len() / count..(at + 1) * files.len() / count].to_vec();
        Self {
            source: Arc::clone(source),
            schema,
            origins,
            partitions: (0..count).map(share).collect(),
            metrics: OperatorMetrics::default(),
        }
    }

    fn settings(&self, partition: usize, context: &TaskContext, limit: usize) -> Settings {
        let (config, record_bytes) = (context.session_config(), self.source.record_bytes);
        let own = self.source.text_bytes(&self.partitions[partition]);
        let all: usize = (self.partitions.iter().map(|it| self.source.text_bytes(it))).sum();
        let columns = self.schema.flattened_fields().len();
        // Sparse records take many times their length once they are rows.
        let rows = (limit / 64).min(16 << 20) / (record_bytes + VALUE_BYTES * columns);
        let wanted = CHUNK_BYTES.max(CHUNK_BYTES_PER_COLUMN * columns);
        Settings {
            chunk_bytes: wanted.min(rows * record_bytes).max(16 << 10),
            threads: (config.target_partitions() * own).div_ceil(all.max(1)),
            batch_rows: config.batch_size(),
            record_bytes,
            longest_record: (limit / 4).clamp(16 << 20, LONGEST_RECORD),
            time: MetricBuilder::new(&self.metrics.set).elapsed_compute(partition),
            bytes_scanned: self.metrics.counter("bytes_scanned"),
        }
    }

    /// Sends the rows of a partition for as long as they are wanted. Blocks.
    fn send(
        &self,
        partition: usize,
        context: &TaskContext,
        sender: &Sender<DfResult<RecordBatch>>,
    ) -> Result<()> {
        let content = |origin: &Origin| match origin {
            Origin::Content(column) => Some(*column),
            Origin::Constant(_) => None,
        };
        let columns = self.origins.iter().filter_map(content).collect_vec();
        let (source, positions) = (&self.source, &self.partitions[partition]);
        let files = positions.iter().map(|&at| &source.files[at]).collect_vec();
        let budget = Budget::new(&context.runtime_env());
        let settings = self.settings(partition, context, budget.limit());
        let account = budget.account("text scan");
        let mut reader = ParallelReader::new(&*source.format, &columns, &files, settings, account);
        let mut maxima = BTreeMap::new();
        while !sender.is_closed() {
            let Some((file, batches)) = reader.next()? else {
                maxima
                    .into_values()
                    .for_each(super::column_max::RunningMax::finish);
                break;
            };
            let running_max =
                (maxima.entry(file)).or_insert_with(|| files[file].watched.running_max());
            for batch in batches {
                let batch = self.with_constants(batch, positions[file])?;
                running_max.update(&batch);
                _ = sender.blocking_send(Ok(batch));
            }
        }
        Ok(())
    }

    fn with_constants(&self, (mut columns, rows): Batch, file: usize) -> Result<RecordBatch> {
        for (at, origin) in self.origins.iter().enumerate() {
            if let Origin::Constant(constant) = origin {
                let values = self.source.constants.column(*constant);
                let value = ScalarValue::try_from_array(values, file)?;
                columns.insert(at, value.to_array_of_size(rows)?);
            }
        }
        let (schema, rows) = (Arc::clone(&self.schema), Some(rows));
        let options = RecordBatchOptions::new().with_row_count(rows);
        Ok(RecordBatch::try_new_with_options(
            schema, columns, &options,
        )?)
    }
}

impl DataSource for TextScan {
    fn open(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> DfResult<SendableRecordBatchStream> {
        let mut stream = RecordBatchReceiverStreamBuilder::new(Arc::clone(&self.schema), 2);
        let (scan, sender) = (self.clone(), stream.tx());
        stream.spawn_blocking(move || {
            let sent = scan.send(partition, &context, &sender);
            Ok(sent.inspect_err(|_| {
                scan.source
                    .retry
                    .iter()
                    .for_each(|it| it.sample_everything())
            })?)
        });
        Ok(self.metrics.counted(stream.build()))
    }

    fn metrics(&self) -> ExecutionPlanMetricsSet {
        self.metrics.set.clone()
    }

    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let (files, all) = (self.partitions.iter().flatten(), self.source.files.len());
        let columns = self.schema.fields().iter().map(|it| it.name()).join(", ");
        write!(
            f,
            "text_files={} of {all}, columns=[{columns}]",
            files.count()
        )
    }

    fn output_partitioning(&self) -> Partitioning {
        Partitioning::UnknownPartitioning(self.partitions.len())
    }

    fn eq_properties(&self) -> EquivalenceProperties {
        EquivalenceProperties::new(Arc::clone(&self.schema))
    }

    fn partition_statistics(&self, partition: Option<usize>) -> DfResult<Arc<Statistics>> {
        let files = partition.map_or_else(
            || self.partitions.concat(),
            |at| self.partitions[at].clone(),
        );
        Ok(Arc::new(self.source.statistics(&files, &self.schema)))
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
    ) -> DfResult<Option<Arc<dyn DataSource>>> {
        Ok(None)
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> DfResult<TreeNodeRecursion>,
    ) -> DfResult<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }
}
