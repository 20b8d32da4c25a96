//! Text files as a DataFusion table: sampled for types, pruned by Hive folder, and streamed.

use std::fmt::Debug;
use std::ops::ControlFlow;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{DFSchema, Result as DfResult, ScalarValue, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;
use itertools::Itertools;

use super::hive::{FileConstants, Presence};
use super::input::TextFile;
use super::listing::oldest;
use super::options::{Options, SampleSize};
use super::same_name;
use super::typing::{Retry, SourceTyping};
use crate::error::Result;
use crate::storage::{Location, Meter};

/// The default sample: this many bytes, shared among this many of the first and the last files.
const SAMPLE_BYTES: usize = 8 << 20;
const SAMPLE_FILES: usize = 32;
const MIN_SAMPLE_BYTES: usize = 32 << 10;
/// Less than this is not worth a thread, and one thread keeps the files' order.
const PARTITION_BYTES: u64 = 8 << 20;
/// A guess at the text of one value, by which the files' rows are estimated.
const FIELD_BYTES: usize = 10;

/// Takes a batch, as the wanted columns and a row count, and says whether more is wanted.
pub(super) type Emit<'a> = dyn FnMut(Vec<ArrayRef>, usize) -> Result<ControlFlow<()>> + 'a;

/// A format whose columns are found by reading it. Its methods block.
pub(super) trait TextFormat: Debug + Sized + Send + Sync + 'static {
    /// Infers the columns from the start of each of these files.
    fn infer(
        files: &[&TextFile],
        sample: Sample,
        options: Options,
        typing: &mut SourceTyping,
        meter: &Meter,
    ) -> Result<Self>;

    fn fields(&self) -> Vec<Field>;

    /// Whether a file that lacks this column is refused.
    fn is_in_every_file(&self, column: usize) -> bool;

    /// Reads the columns at these positions of [`Self::fields`], in batches of up to `batch_size` rows.
    fn read(
        &self,
        file: &TextFile,
        columns: &[usize],
        batch_size: usize,
        emit: &mut Emit<'_>,
    ) -> Result<()>;
}

/// What is left of one file's share of the sample.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    rows: u64,
    bytes: usize,
    /// The columns shared by this many of the first sampled files are required in every file.
    pub defining_files: usize,
    /// Whether some files are not sampled at all.
    pub skips_files: bool,
}

impl Sample {
    /// Counts a row of this length, and says whether to go on.
    pub(super) fn spend(&mut self, bytes: usize) -> ControlFlow<()> {
        self.rows = self.rows.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(bytes + 1);
        if self.rows == 0 || self.bytes == 0 {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}

fn plan_sample<'a>(
    files: &'a [TextFile],
    options: &Options,
    typing: &SourceTyping,
) -> (Vec<&'a TextFile>, Sample) {
    let (mut chosen, mut defining_files) = ((0..files.len()).collect_vec(), vec![0]);
    if !options.union_by_name
        && !matches!(options.sample_size, SampleSize::Everything)
        && files.len() > SAMPLE_FILES
    {
        chosen.drain(SAMPLE_FILES / 2..files.len() - SAMPLE_FILES / 2);
    }
    // Names need not sort by time, and it is the latest deliveries that bring new columns and values.
    if typing.is_remembered() {
        let time = |file: &usize| files[*file].source.modified;
        chosen.extend((0..files.len()).k_largest_by_key(SAMPLE_FILES / 2, time));
        defining_files.push(oldest(files.iter().map(|file| &file.source)));
        defining_files.dedup();
    }
    let chosen = defining_files.iter().copied().chain(chosen).unique();
    let chosen = chosen.filter_map(|file| files.get(file)).collect_vec();
    let (rows, bytes) = match options.sample_size {
        SampleSize::Default => (
            u64::MAX,
            (SAMPLE_BYTES / chosen.len().max(1)).max(MIN_SAMPLE_BYTES),
        ),
        SampleSize::Rows(rows) => (rows, usize::MAX),
        SampleSize::Everything => (u64::MAX, usize::MAX),
    };
    let sample = Sample {
        rows,
        bytes,
        defining_files: defining_files.len(),
        skips_files: chosen.len() < files.len(),
    };
    (chosen, sample)
}

/// Where a column of the table comes from.
#[derive(Debug, Clone, Copy)]
enum Origin {
    Content(usize),
    Constant(usize),
}

#[derive(Debug)]
struct Source<F> {
    format: F,
    files: Vec<TextFile>,
    constants: RecordBatch,
    /// Told of a failed scan, if some column allows no value because the sample had none.
    retry: Option<Arc<Retry>>,
}

#[derive(Debug)]
pub(super) struct TextTable<F> {
    source: Arc<Source<F>>,
    schema: SchemaRef,
    origins: Vec<Origin>,
    /// The positions of the files that are read.
    files: Vec<usize>,
}

impl<F: TextFormat> TextTable<F> {
    /// Samples the files. Blocks.
    pub(super) fn new(
        files: Vec<TextFile>,
        mut constants: FileConstants,
        mut options: Options,
        typing: &mut SourceTyping,
        meter: &Meter,
    ) -> Result<Self> {
        if typing.samples_everything() {
            options.sample_size = SampleSize::Everything;
        }
        let (chosen, sample) = plan_sample(&files, &options, typing);
        let (filename, typed) = (options.filename.clone(), options.types.clone());
        let format = F::infer(&chosen, sample, options, typing, meter)?;
        let mut fields = format.fields();
        if fields.is_empty() {
            return Err(files[0].error("holds no data, so its columns are unknown; state them with columns={'id': 'bigint'}"));
        }
        let position =
            |fields: &[Field], name: &str| fields.iter().position(|it| same_name(it.name(), name));
        if let Some((name, _)) = typed.iter().find(|it| position(&fields, &it.0).is_none()) {
            let names: Vec<_> = fields.iter().map(|field| field.name().as_str()).collect();
            return Err(files[0].error(format!(
                "has no column `{name}`, which `types` names; it has {}",
                names.join(", ")
            )));
        }
        if let Some(name) = filename.filter(|name| position(&fields, name).is_some()) {
            return Err(files[0].error(format!(
                "has a column `{name}` of its own; name the added one with filename='source_file'"
            )));
        }
        let missing = constants.missing.iter();
        let held = missing.map(|gap| match position(&fields, &gap.key) {
            Some(column) if format.is_in_every_file(column) => Presence::InAll,
            Some(_) => Presence::InSome,
            None => Presence::Nowhere,
        });
        let held = held.collect_vec();
        constants.resolve_missing(&held, meter)?;
        let mut origins: Vec<_> = (0..fields.len()).map(Origin::Content).collect();
        for (index, constant) in constants.fields().into_iter().enumerate() {
            // As in DuckDB, a Hive folder overrides a column of its name.
            if let Some(at) = position(&fields, constant.name()) {
                (fields[at], origins[at]) = (constant, Origin::Constant(index));
            } else {
                fields.push(constant);
                origins.push(Origin::Constant(index));
            }
        }
        let source = Arc::new(Source {
            format,
            files,
            constants: constants.values,
            retry: typing.retry.clone().filter(|_| !typing.untyped.is_empty()),
        });
        Ok(Self {
            files: (0..source.files.len()).collect(),
            source,
            schema: Arc::new(Schema::new(fields)),
            origins,
        })
    }

    /// The table of only the files at these positions.
    pub(super) fn of_files(&self, files: &[usize]) -> Self {
        Self {
            source: Arc::clone(&self.source),
            schema: Arc::clone(&self.schema),
            origins: self.origins.clone(),
            files: files.to_vec(),
        }
    }

    /// The files whose constants do not fail a filter.
    fn prune(&self, state: &dyn Session, filters: &[Expr]) -> DfResult<Vec<usize>> {
        let constants = &self.source.constants;
        let schema = DFSchema::try_from(constants.schema())?;
        let mut kept = self.files.clone();
        for filter in filters {
            let verdicts = state
                .create_physical_expr(filter.clone(), &schema)
                .and_then(|filter| filter.evaluate(constants)?.into_array(constants.num_rows()));
            // A filter that fails here may still pass on the rows that the other filters leave.
            if let Some(verdicts) = verdicts.as_ref().ok().and_then(|it| it.as_boolean_opt()) {
                let passes: Vec<_> = verdicts.iter().collect();
                kept.retain(|&file| passes[file] == Some(true));
            }
        }
        Ok(kept)
    }
}

#[async_trait]
impl<F: TextFormat> super::ScannedFiles for TextTable<F> {
    fn locations(&self) -> Vec<&Location> {
        (self.source.files.iter().map(|it| &it.source.location)).collect()
    }

    fn watch(&self, column: &str) {
        (self.source.files.iter()).for_each(|file| file.watched.add(column));
    }

    fn greatest(&self, file: usize, column: &str) -> Option<ScalarValue> {
        match self.source.constants.column_by_name(column) {
            Some(constants) => ScalarValue::try_from_array(constants, file).ok(),
            None => self.source.files[file].watched.greatest(column),
        }
    }

    async fn passing(&self, state: &dyn Session, filters: &[Expr]) -> Result<Vec<usize>> {
        Ok(self.prune(state, &unnormalize_cols(filters.iter().cloned()))?)
    }
}

#[async_trait]
impl<F: TextFormat> TableProvider for TextTable<F> {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        let bytes = self
            .files
            .iter()
            .map(|&file| self.source.files[file].source.size);
        let rows = bytes.sum::<u64>() as usize / (FIELD_BYTES * self.schema.fields().len());
        Some(Statistics::new_unknown(&self.schema).with_num_rows(Precision::Inexact(rows)))
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> DfResult<Vec<TableProviderFilterPushDown>> {
        let constants = self.source.constants.schema_ref();
        let support = |filter: &&Expr| {
            let mut columns = filter.column_refs().into_iter();
            let is_constant = columns.all(|column| constants.index_of(&column.name).is_ok());
            if is_constant && !filter.is_volatile() {
                TableProviderFilterPushDown::Inexact
            } else {
                TableProviderFilterPushDown::Unsupported
            }
        };
        Ok(filters.iter().map(support).collect())
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        let projection = projection
            .cloned()
            .unwrap_or_else(|| (0..self.origins.len()).collect());
        let schema = Arc::new(self.schema.project(&projection)?);
        let origins = projection.iter().map(|&at| self.origins[at]).collect_vec();
        let files = self.prune(state, filters)?;
        let sizes = files.iter().map(|&at| self.source.files[at].source.size);
        let worthwhile = (sizes.sum::<u64>() / PARTITION_BYTES).min(files.len() as u64) as usize;
        let count = worthwhile.min(state.config().target_partitions()).max(1);
        let partition = |index: usize| -> Arc<dyn PartitionStream> {
            Arc::new(Partition {
                source: Arc::clone(&self.source),
                files: files[index * files.len() / count..(index + 1) * files.len() / count]
                    .to_vec(),
                schema: Arc::clone(&schema),
                origins: origins.clone(),
            })
        };
        let table =
            StreamingTable::try_new(Arc::clone(&schema), (0..count).map(partition).collect())?;
        table.scan(state, None, &[], limit).await
    }
}

/// Files that one thread reads in turn.
#[derive(Debug)]
struct Partition<F> {
    source: Arc<Source<F>>,
    files: Vec<usize>,
    schema: SchemaRef,
    origins: Vec<Origin>,
}

impl<F: TextFormat> PartitionStream for Partition<F> {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (source, files) = (Arc::clone(&self.source), self.files.clone());
        let (schema, origins) = (Arc::clone(&self.schema), self.origins.clone());
        let batch_size = context.session_config().batch_size();
        let mut stream = RecordBatchReceiverStreamBuilder::new(Arc::clone(&schema), 2);
        let sender = stream.tx();
        stream.spawn_blocking(move || {
            let content = |origin: &Origin| match origin {
                Origin::Content(column) => Some(*column),
                Origin::Constant(_) => None,
            };
            let wanted: Vec<_> = origins.iter().filter_map(content).collect();
            let mut maxima = Vec::new();
            for index in files.into_iter().take_while(|_| !sender.is_closed()) {
                let file = &source.files[index];
                file.count_as_read();
                let running_max = maxima.push_mut(file.watched.running_max());
                let mut emit = |mut columns: Vec<ArrayRef>, rows| -> Result<ControlFlow<()>> {
                    for (at, origin) in origins.iter().enumerate() {
                        if let Origin::Constant(constant) = origin {
                            let values = source.constants.column(*constant);
                            let value = ScalarValue::try_from_array(values, index)?;
                            columns.insert(at, value.to_array_of_size(rows)?);
                        }
                    }
                    let rows = RecordBatchOptions::new().with_row_count(Some(rows));
                    let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &rows)?;
                    running_max.update(&batch);
                    let sent = sender.blocking_send(Ok(batch));
                    Ok(sent.map_or(ControlFlow::Break(()), ControlFlow::Continue))
                };
                let read = source.format.read(file, &wanted, batch_size, &mut emit);
                read.inspect_err(|_| source.retry.iter().for_each(|it| it.sample_everything()))?;
            }
            if !sender.is_closed() {
                maxima
                    .into_iter()
                    .for_each(|running_max| running_max.finish());
            }
            Ok(())
        });
        stream.build()
    }
}
