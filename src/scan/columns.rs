//! Some columns in some rows of a row group, a batch at a time and in the table's types.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, DictionaryArray, Int32Array, RecordBatch, RecordBatchOptions,
    UInt32Array, UInt64Array, new_null_array,
};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::{DataType, Field, SchemaRef};
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use futures::StreamExt;
use futures::stream::BoxStream;
use itertools::Itertools;

use super::DataFile;
use super::decode::{Chunk, Decoded, damaged, rows_are_missing};
use super::logical_types::Converter;
use super::selection::{Cursor, Selection};
use crate::delta::cast_exact;
use crate::error::{Error, Result};

pub(super) type Batches = BoxStream<'static, Result<RecordBatch>>;

/// Where the values of a scan's column come from.
pub(super) enum Origin {
    Flat(Box<Chunk>, Converter),
    /// The crate's decoder, for the column at this position in the file.
    Other(usize, Converter),
    /// The file's constant at this position.
    Constant(usize),
    Missing,
    /// The position of the file.
    File(u32),
    /// Row numbers, which start at this one.
    Row(u64),
}

/// The crate panics on some damaged pages.
pub(super) fn guarded<T>(file: &DataFile, work: impl FnOnce() -> ParquetResult<T>) -> Result<T> {
    let done = crate::task::catch_panic(work).unwrap_or_else(|| Err(damaged()));
    done.map_err(|cause| file.unreadable(cause))
}

pub(super) fn batch(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    let batch = RecordBatch::try_new_with_options(schema.clone(), columns, &options);
    Ok(batch?)
}

pub(super) struct Columns {
    file: Arc<DataFile>,
    schema: SchemaRef,
    origins: Vec<Origin>,
    /// The crate's decoder, and the ascending positions of its columns.
    others: Option<(ParquetRecordBatchReader, Vec<usize>)>,
    rows: Cursor,
    batch_rows: usize,
    /// By column, the values of one that is given as codes. All its batches share them.
    dictionaries: Vec<Option<ArrayRef>>,
}

/// The rows of one batch, and the columns as they were decoded.
pub(super) struct RawBatch {
    pub rows: Selection,
    pub columns: Vec<Decoded>,
}

impl Columns {
    pub fn new(
        file: Arc<DataFile>,
        schema: SchemaRef,
        origins: Vec<Origin>,
        others: Option<(ParquetRecordBatchReader, Vec<usize>)>,
        rows: Selection,
        batch_rows: usize,
    ) -> Self {
        Self {
            dictionaries: vec![None; origins.len()],
            file,
            schema,
            origins,
            others,
            rows: Cursor::new(rows),
            batch_rows,
        }
    }

    pub fn next_raw(&mut self) -> Result<Option<RawBatch>> {
        let left = self.rows.left();
        if left == 0 {
            return Ok(None);
        }
        let file = &self.file;
        guarded(file, || {
            let others = match &mut self.others {
                Some((decoder, positions)) => {
                    let decoded = decoder.next().ok_or_else(rows_are_missing)??;
                    Some((decoded, &positions[..]))
                }
                None => None,
            };
            let count = (others.as_ref()).map_or(left.min(self.batch_rows), |it| it.0.num_rows());
            if count == 0 || count > left {
                return Err(ParquetError::General("too many rows".into()));
            }
            let rows = self.rows.take(count);
            let columns = self.schema.fields().iter().zip(&mut self.origins);
            let columns = columns.map(|(field, origin)| {
                Ok(Decoded::Values(match origin {
                    Origin::Flat(chunk, _) => return chunk.read(&rows),
                    Origin::Other(position, _) => {
                        let (decoded, positions) = others.as_ref().ok_or_else(damaged)?;
                        (decoded.column(positions.partition_point(|it| it < position))).clone()
                    }
                    Origin::Constant(position) => (file.constants[*position])
                        .to_array_of_size(count)
                        .map_err(|cause| ParquetError::External(cause.into()))?,
                    Origin::Missing => new_null_array(field.data_type(), count),
                    Origin::File(position) => Arc::new(UInt32Array::from_value(*position, count)),
                    Origin::Row(first) => {
                        let numbers = rows.runs().flatten().map(|row| *first + u64::from(row));
                        Arc::new(UInt64Array::from(numbers.collect_vec()))
                    }
                }))
            });
            let columns = columns.try_collect()?;
            Ok(Some(RawBatch { rows, columns }))
        })
    }

    /// The `columns` of a raw batch of `rows`, in the table's types.
    pub fn finish(&mut self, columns: Vec<Decoded>, rows: usize) -> Result<RecordBatch> {
        let columns = columns.into_iter().enumerate();
        let columns = columns.map(|(column, decoded)| self.finish_column(column, decoded));
        let columns = columns.try_collect()?;
        batch(&self.schema, columns, rows)
    }

    fn finish_column(&mut self, column: usize, decoded: Decoded) -> Result<ArrayRef> {
        let field = self.schema.field(column);
        let coded = match field.data_type() {
            DataType::Dictionary(_, values) => Some(values.as_ref()),
            _ => None,
        };
        let (values, converter) = match (&self.origins[column], decoded) {
            (Origin::Flat(chunk, converter), decoded) => {
                if let (Some(to), Some(values), Decoded::Codes(codes)) =
                    (coded, chunk.dictionary(), &decoded)
                {
                    let values = match &mut self.dictionaries[column] {
                        Some(values) => values,
                        empty => empty.insert(convert(&self.file, field, converter, values, to)?),
                    };
                    let keys = ScalarBuffer::from(codes.values().inner().clone());
                    let keys = Int32Array::try_new(keys, codes.nulls().cloned())?;
                    return Ok(Arc::new(DictionaryArray::try_new(keys, values.clone())?));
                }
                let values = chunk.values(decoded);
                (values.map_err(|it| self.file.unreadable(it))?, converter)
            }
            (Origin::Other(_, converter), Decoded::Values(values)) => (values, converter),
            (_, Decoded::Values(values)) => return Ok(values),
            (_, Decoded::Codes(_)) => return Err(Error::internal("codes without a dictionary")),
        };
        let to = coded.unwrap_or(field.data_type());
        let values = convert(&self.file, field, converter, &values, to)?;
        Ok(match coded {
            Some(_) => cast(&values, field.data_type())?,
            None => values,
        })
    }

    /// The value of each code of the only column and then NULL, if there are fewer than rows and all can be converted.
    pub fn dictionary(&self) -> Option<RecordBatch> {
        let [Origin::Flat(chunk, converter)] = &self.origins[..] else {
            return None;
        };
        let values = chunk
            .dictionary()
            .filter(|it| it.len() < self.rows.left())?;
        let field = self.schema.field(0);
        let values = convert(&self.file, field, converter, values, field.data_type()).ok()?;
        let values = concat(&[&values, &new_null_array(field.data_type(), 1)]).ok()?;
        RecordBatch::try_new(self.schema.clone(), vec![values]).ok()
    }

    /// Our decoders, by their columns' names.
    pub fn into_chunks(self) -> impl Iterator<Item = (String, Chunk)> {
        let origins = self.origins.into_iter().enumerate();
        origins.filter_map(move |(column, origin)| match origin {
            Origin::Flat(chunk, _) => Some((self.schema.field(column).name().clone(), *chunk)),
            _ => None,
        })
    }

    pub fn into_stream(self, batch_bytes: usize) -> Batches {
        // The footer's sizes do not tell how much text a dictionary's codes stand for.
        let longest = |origin: &Origin| match origin {
            Origin::Flat(chunk, _) => chunk.dictionary()?.as_string_view_opt()?.lengths().max(),
            _ => None,
        };
        let longest = self.origins.iter().filter_map(longest);
        let may_be_large =
            longest.map(|it| it as usize).sum::<usize>() * self.batch_rows > batch_bytes;
        let mut columns = Some(self);
        let batches = std::iter::from_fn(move || {
            let mut own = columns.take()?;
            let raw = own.next_raw().transpose()?;
            let batch = raw.and_then(|raw| own.finish(raw.columns, raw.rows.len()));
            columns = batch.is_ok().then_some(own);
            Some(batch)
        });
        let batches = batches.map_ok(move |batch| match may_be_large {
            true => split_by_text(&batch, batch_bytes),
            false => vec![batch],
        });
        futures::stream::iter(batches.flatten_ok()).boxed()
    }
}

fn convert(
    file: &DataFile,
    field: &Field,
    converter: &Converter,
    values: &ArrayRef,
    to: &DataType,
) -> Result<ArrayRef> {
    let values = converter.apply(field.name(), values);
    let values = values.and_then(|values| cast_exact(field.name(), &values, to));
    values.map_err(|cause| Error::file(&file.location, cause))
}

/// Slices of `batch`, each of which ends once it has `batch_bytes` of text.
fn split_by_text(batch: &RecordBatch, batch_bytes: usize) -> Vec<RecordBatch> {
    let texts = (batch.columns().iter()).filter_map(|column| column.as_string_view_opt());
    let views = texts.map(|text| text.views()).collect_vec();
    let (mut slices, mut start, mut bytes) = (Vec::new(), 0, 0);
    for row in 0..batch.num_rows() {
        let lengths = views.iter().map(|views| views[row] as u32 as usize);
        bytes += lengths.sum::<usize>();
        if bytes >= batch_bytes || row + 1 == batch.num_rows() {
            slices.push(batch.slice(start, row + 1 - start));
            (start, bytes) = (row + 1, 0);
        }
    }
    slices
}
