//! Text files as a DataFusion table: sampled for types, pruned by Hive folder, and streamed.

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{DFSchema, Result as DfResult, ScalarValue, Statistics};
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::expr_rewriter::unnormalize_cols;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;
use itertools::Itertools;

use super::contents::{FilePart, FileSource};
use super::exec::TextScan;
use super::hive::{ConstantColumns, FileConstants, Presence};
use super::input::{Input, TextFile};
use super::options::{Options, SampleSize};
use super::parallel::ChunkParser;
use super::same_name;
use super::sample::Sample;
use super::typing::{Retry, SourceTyping};
use crate::error::Result;
use crate::storage::{Location, Meter};

/// A guess at the memory of a value whose type has no fixed width.
const VARIABLE_WIDTH: usize = 32;

/// A format whose columns are found by reading it. Its methods block.
pub(super) trait TextFormat: Debug + Send + Sync + 'static {
    /// Infers the columns from the start of each of these files.
    fn infer(
        files: &[&TextFile],
        sample: &mut Sample,
        options: Options,
        typing: &mut SourceTyping,
        meter: &Meter,
    ) -> Result<Self>
    where
        Self: Sized;

    fn fields(&self) -> Vec<Field>;

    /// Whether a file that lacks this column is refused.
    fn is_in_every_file(&self, column: usize) -> bool;

    /// Moves `input` to its first record, and gives a parser of the columns at these positions of
    /// [`Self::fields`]. An empty file may have none.
    fn open(
        &self,
        input: &mut Input<'_>,
        columns: &[usize],
    ) -> Result<Option<Arc<dyn ChunkParser>>>;
}

/// Where a column of the table comes from.
#[derive(Debug, Clone, Copy)]
pub(super) enum Origin {
    Content(usize),
    Constant(usize),
}

#[derive(Debug)]
pub(super) struct Source {
    pub format: Arc<dyn TextFormat>,
    pub files: Vec<TextFile>,
    pub constants: RecordBatch,
    constant_columns: ConstantColumns,
    compression: Option<FileCompressionType>,
    meter: Arc<Meter>,
    /// The mean length of the sampled records.
    pub record_bytes: usize,
    /// Told of a failed scan, if some column allows no value because the sample had none.
    pub retry: Option<Arc<Retry>>,
}

impl Source {
    /// About how much text the files at these positions hold.
    pub fn text_bytes(&self, files: &[usize]) -> usize {
        (files.iter().map(|&at| self.files[at].text_bytes() as usize)).sum()
    }

    /// Estimates for these columns of these files.
    pub fn statistics(&self, files: &[usize], schema: &Schema) -> Statistics {
        let rows = self.text_bytes(files).div_ceil(self.record_bytes);
        let widths = schema
            .fields()
            .iter()
            .map(|it| it.data_type().primitive_width());
        let width: usize = widths.map(|it| it.unwrap_or(VARIABLE_WIDTH)).sum();
        Statistics::new_unknown(schema)
            .with_num_rows(Precision::Inexact(rows))
            .with_total_byte_size(Precision::Inexact(rows * width))
    }
}

#[derive(Debug)]
pub(super) struct TextTable {
    source: Arc<Source>,
    schema: SchemaRef,
    origins: Vec<Origin>,
    /// The positions of the files that are read.
    files: Vec<usize>,
}

impl TextTable {
    /// Samples the files. Blocks.
    pub(super) fn new<F: TextFormat>(
        files: Vec<TextFile>,
        mut constants: FileConstants,
        mut options: Options,
        typing: &mut SourceTyping,
        meter: &Arc<Meter>,
    ) -> Result<Self> {
        if typing.samples_everything() {
            options.sample_size = SampleSize::Everything;
        }
        let (chosen, mut sample) = Sample::plan(&files, &options, typing);
        let (filename, typed) = (options.filename.clone(), options.types.clone());
        let (unsettled, compression) = (constants.columns(&options), options.compression);
        let format = F::infer(&chosen, &mut sample, options, typing, meter)?;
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
            format: Arc::new(format),
            files,
            record_bytes: sample.record_bytes(),
            constant_columns: unsettled.with(constants.values.schema()),
            compression,
            meter: meter.clone(),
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

    fn reading(&self, source: Arc<Source>, files: Vec<usize>) -> Arc<dyn TableProvider> {
        Arc::new(Self {
            source,
            schema: Arc::clone(&self.schema),
            origins: self.origins.clone(),
            files,
        })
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

impl FileSource for TextTable {
    fn of_files(&self, files: &[usize]) -> Arc<dyn TableProvider> {
        self.reading(self.source.clone(), files.to_vec())
    }

    fn of_parts(&self, parts: Vec<FilePart>) -> Result<Arc<dyn TableProvider>> {
        let (own, positions) = (&self.source, (0..parts.len()).collect());
        let open = |part| TextFile::of_part(part, own.compression, &own.meter);
        let source = Source {
            format: own.format.clone(),
            constants: own.constant_columns.values(&parts)?,
            files: parts.into_iter().map(open).collect(),
            constant_columns: own.constant_columns.clone(),
            compression: own.compression,
            meter: own.meter.clone(),
            record_bytes: own.record_bytes,
            retry: own.retry.clone(),
        };
        Ok(self.reading(Arc::new(source), positions))
    }

    fn is_appendable(&self, file: usize) -> bool {
        !self.source.files[file].is_compressed()
    }
}

#[async_trait]
impl super::ScannedFiles for TextTable {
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
impl TableProvider for TextTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(self.source.statistics(&self.files, &self.schema))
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
        _limit: Option<usize>,
    ) -> DfResult<Arc<dyn ExecutionPlan>> {
        let projection = projection
            .cloned()
            .unwrap_or_else(|| (0..self.origins.len()).collect());
        let schema = Arc::new(self.schema.project(&projection)?);
        let origins = projection.iter().map(|&at| self.origins[at]).collect_vec();
        let files = self.prune(state, filters)?;
        let cores = state.config().target_partitions();
        let scan = TextScan::new(&self.source, &files, schema, origins, cores);
        Ok(DataSourceExec::from_data_source(scan))
    }
}
