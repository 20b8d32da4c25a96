//! Reads the wanted rows of one row group.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions, UInt32Array, UInt64Array,
    new_null_array,
};
use datafusion::arrow::compute::{concat_batches, filter_record_batch};
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::parquet::arrow::arrow_reader::{RowSelection, RowSelectionPolicy};
use datafusion::parquet::arrow::{ParquetRecordBatchStreamBuilder, ProjectionMask};
use datafusion::parquet::errors::ParquetError;
use datafusion::physical_plan::metrics::Count;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use roaring::RoaringTreemap;

use super::indexed::Lookups;
use super::logical_types::Converter;
use super::provider::{FILE, ROW};
use super::{DataFile, FileSet, Footer, RowGroupCache};
use crate::delta::cast_exact;
use crate::error::{Error, Result};
use crate::prune::{KeyFilter, Pruner};

type Batches = BoxStream<'static, Result<RecordBatch>>;

/// If runs of selected and skipped rows are shorter than this on average, all are decoded and then filtered.
const SHORT_RUN_ROWS: usize = 256;

/// One row group of one file.
#[derive(Debug, Clone)]
pub(crate) struct RowGroupScan {
    pub file: usize,
    pub group: usize,
    /// Its rows' numbers in the file.
    pub rows: Range<u64>,
}

impl RowGroupScan {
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
    pub cache: Option<Arc<RowGroupCache>>,
    /// The text column that is decoded as dictionary codes.
    pub coded: Option<String>,
    /// The bytes of the pages that have been fetched.
    pub bytes_scanned: Count,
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
            cache: None,
            coded: None,
            bytes_scanned: Count::new(),
        }
    }

    pub async fn read(self: Arc<Self>, scan: RowGroupScan) -> Result<Batches> {
        let file = &self.files.files[scan.file];
        let encoded = file
            .footer()
            .await?
            .parquet()
            .row_group(scan.group)
            .total_byte_size() as usize;
        let bytes = encoded.max(scan.len() as usize * self.row_width());
        if let Some(cache) = self.cache.as_ref().filter(|cache| cache.takes(bytes)) {
            let read = async {
                let rows = without(vec![scan.rows.clone()], file.dead().await?);
                self.decode(&scan, file.footer().await?, rows, self.output.clone())?
                    .try_collect()
                    .await
            };
            let key = (file.location.to_string(), scan.group, self.output.clone());
            let batches = cache.get(key, bytes, read).await?;
            return Ok(futures::stream::iter(batches).map(Ok).boxed());
        }
        if let Some(lookups) = &self.lookups
            && let Some(hits) = lookups.hits(&self.files, &scan).await?
        {
            return self
                .complete(
                    &scan,
                    hits.iter().map(|hit| hit.row).collect(),
                    lookups.probe.keys_of(hits)?,
                )
                .await;
        }
        let pages_matter = self.pruner.columns().next().is_some();
        let footer = if pages_matter {
            file.paged_footer().await?
        } else {
            file.footer().await?
        };
        let rows = footer.kept_rows(scan.group, &self.files, &self.pruner)?;
        if let Some(filter) = &self.key_filter {
            return self.read_keyed(&scan, footer, rows, filter).await;
        }
        let mut rows = without(rows, file.dead().await?);
        if let Some(left_out) = self.left_out.get(&scan.file) {
            rows = without(rows, left_out);
        }
        self.decode(&scan, footer, rows, self.output.clone())
    }

    /// A guess at the bytes of one decoded row.
    pub fn row_width(&self) -> usize {
        self.output
            .fields()
            .iter()
            .map(|field| field.data_type().primitive_width().unwrap_or(32))
            .sum()
    }

    /// Decodes the keys, then the other columns only in the rows whose key may be wanted.
    async fn read_keyed(
        &self,
        scan: &RowGroupScan,
        footer: &Footer,
        rows: Vec<Range<u64>>,
        filter: &KeyFilter,
    ) -> Result<Batches> {
        let key_fields = filter
            .columns()
            .unique()
            .map(|name| self.files.schema.field_with_name(name).cloned());
        let key_schema = Arc::new(Schema::new(key_fields.collect::<Result<Fields, _>>()?));
        let mut keys = self.decode(scan, footer, rows.clone(), key_schema.clone())?;
        let (mut numbers, mut hits, mut hit_keys) = (RowNumbers::new(rows), Vec::new(), Vec::new());
        while let Some(batch) = keys.try_next().await? {
            let passed = filter.test(&batch)?;
            numbers.pick(passed.set_indices(), batch.num_rows(), &mut hits);
            hit_keys.push(filter_record_batch(
                &batch,
                &BooleanArray::new(passed, None),
            )?);
        }
        self.complete(scan, hits, concat_batches(&key_schema, &hit_keys)?)
            .await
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
        let rows = hits.into_iter().filter(alive).map(|row| row..row + 1);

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
        let footer = if only_addresses {
            file.footer().await?
        } else {
            file.paged_footer().await?
        };
        let (output, mut done) = (self.output.clone(), 0);
        let rest = self.decode(scan, footer, rows.collect(), Arc::new(Schema::new(rest)))?;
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

    /// The columns of `schema` in exactly `rows`.
    pub fn decode(
        &self,
        scan: &RowGroupScan,
        footer: &Footer,
        rows: Vec<Range<u64>>,
        schema: SchemaRef,
    ) -> Result<Batches> {
        let file = self.files.files[scan.file].clone();
        let origins: Vec<_> = schema
            .fields()
            .iter()
            .map(|field| self.origin(field.name(), &file, footer))
            .collect();
        let stored = origins.iter().filter_map(|origin| match origin {
            Origin::Stored(position, _) => Some(*position),
            _ => None,
        });
        let stored: Vec<_> = stored.sorted().collect();
        let count = rows
            .iter()
            .map(|range| range.end - range.start)
            .sum::<u64>() as usize;
        let decoded = if stored.is_empty() || count == 0 {
            let (nothing, step) = (Arc::new(Schema::empty()), self.batch_rows);
            let batches = (0..count)
                .step_by(step)
                .map(move |done| batch(&nothing, Vec::new(), step.min(count - done)));
            futures::stream::iter(batches).boxed()
        } else {
            self.files.meter.read_file(&file.location);
            self.decode_stored(&file, scan, footer, &rows, &stored)?
        };
        let (position, mut numbers) = (scan.file as u32, RowNumbers::new(rows));
        let batches =
            decoded.map(move |decoded| {
                let decoded = decoded?;
                let count = decoded.num_rows();
                let column = |position: &usize| {
                    decoded.column(stored.partition_point(|other| other < position))
                };
                let columns = schema.fields().iter().zip(&origins).map(
                    |(field, origin)| -> Result<ArrayRef> {
                        Ok(match origin {
                            Origin::Stored(position, converter) => converter
                                .apply(field.name(), column(position))
                                .and_then(|values| {
                                    cast_exact(field.name(), &values, field.data_type())
                                })
                                .map_err(|cause| Error::file(&file.location, cause))?,
                            Origin::Constant(position) => {
                                file.constants[*position].to_array_of_size(count)?
                            }
                            Origin::Missing => new_null_array(field.data_type(), count),
                            Origin::File => Arc::new(UInt32Array::from_value(position, count)),
                            Origin::Row => {
                                let mut rows = Vec::with_capacity(count);
                                numbers.pick(0..count, count, &mut rows);
                                Arc::new(UInt64Array::from(rows))
                            }
                        })
                    },
                );
                batch(&schema, columns.collect::<Result<_>>()?, count)
            });
        Ok(batches.boxed())
    }

    fn decode_stored(
        &self,
        file: &Arc<DataFile>,
        scan: &RowGroupScan,
        footer: &Footer,
        rows: &[Range<u64>],
        columns: &[usize],
    ) -> Result<Batches> {
        let metadata = match self.coded.as_ref().and_then(|name| footer.position(name)) {
            Some(column) => footer
                .coded(column)
                .map_err(|cause| file.unreadable(cause))?,
            None => footer.reader.clone(),
        };
        let ranges = file.reader().counting(self.bytes_scanned.clone());
        let mut builder = ParquetRecordBatchStreamBuilder::new_with_metadata(ranges, metadata)
            .with_row_groups(vec![scan.group])
            .with_projection(ProjectionMask::roots(
                footer.reader.parquet_schema(),
                columns.iter().copied(),
            ))
            .with_batch_size(self.batch_rows);
        let wanted: u64 = rows.iter().map(|range| range.end - range.start).sum();
        if wanted < scan.len() {
            let local = |row: u64| (row - scan.rows.start) as usize;
            let ranges = rows
                .iter()
                .map(|range| local(range.start)..local(range.end));
            builder = builder.with_row_selection(RowSelection::from_consecutive_ranges(
                ranges,
                scan.len() as usize,
            ));
            // To step over a few dead rows is slower than to decode and drop them.
            if wanted * 16 > scan.len() * 15 {
                let threshold = SHORT_RUN_ROWS;
                builder = builder.with_row_selection_policy(RowSelectionPolicy::Auto { threshold });
            }
        }
        let batches = builder.build().map_err(|cause| file.unreadable(cause))?;
        // The decoder panics on some damaged pages, and ends early on others.
        let batches = AssertUnwindSafe(batches)
            .catch_unwind()
            .map(Some)
            .chain(futures::stream::iter([None]));
        let (file, mut seen) = (file.clone(), 0);
        let damaged = |what: &str| ParquetError::General(what.into());
        let checked = batches.filter_map(move |next| {
            let next = match next {
                Some(Ok(Ok(batch))) => {
                    seen += batch.num_rows() as u64;
                    Some(if seen > wanted {
                        Err(damaged("too many rows"))
                    } else {
                        Ok(batch)
                    })
                }
                Some(Ok(Err(cause))) => Some(Err(cause)),
                Some(Err(_)) => Some(Err(damaged("a page is damaged"))),
                None => (seen < wanted).then(|| Err(damaged("rows are missing"))),
            };
            std::future::ready(next.map(|next| next.map_err(|cause| file.unreadable(cause))))
        });
        Ok(checked.boxed())
    }

    fn origin(&self, name: &str, file: &DataFile, footer: &Footer) -> Origin {
        match (name, self.files.constant(name), footer.position(name)) {
            (FILE, ..) => Origin::File,
            (ROW, ..) => Origin::Row,
            (_, Some(position), _) => Origin::Constant(position),
            (_, _, Some(position)) => Origin::Stored(
                position,
                footer.converter(position, file.logged_as.is_some()),
            ),
            _ => Origin::Missing,
        }
    }
}

/// Where the values of a scan's column come from.
enum Origin {
    Stored(usize, Converter),
    Constant(usize),
    Missing,
    File,
    Row,
}

fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &options,
    )?)
}

/// `ranges` without the rows in `gone`.
fn without(ranges: Vec<Range<u64>>, gone: &RoaringTreemap) -> Vec<Range<u64>> {
    let mut gone = gone.iter();
    gone.advance_to(ranges.first().map_or(0, |range| range.start));
    let (mut gone, mut kept) = (gone.peekable(), Vec::new());
    for Range { mut start, end } in ranges {
        while let Some(row) = gone.next_if(|row| *row < end) {
            if row > start {
                kept.push(start..row);
            }
            start = start.max(row + 1);
        }
        kept.extend((start < end).then_some(start..end));
    }
    kept
}

/// Maps positions among the decoded rows to row numbers in the file, given the selected ranges.
struct RowNumbers {
    ranges: std::vec::IntoIter<Range<u64>>,
    current: Range<u64>,
}

impl RowNumbers {
    fn new(ranges: Vec<Range<u64>>) -> Self {
        Self {
            ranges: ranges.into_iter(),
            current: 0..0,
        }
    }

    /// Advances by `count` rows, and adds to `numbers` the row numbers at the ascending `offsets`.
    fn pick(&mut self, offsets: impl Iterator<Item = usize>, count: usize, numbers: &mut Vec<u64>) {
        let mut passed = 0;
        for offset in offsets {
            numbers.push(self.advance((offset - passed) as u64));
            passed = offset;
        }
        self.advance((count - passed) as u64);
    }

    fn advance(&mut self, rows: u64) -> u64 {
        self.current.start += rows;
        while self.current.is_empty() {
            let Some(next) = self.ranges.next() else {
                break;
            };
            self.current = next.start + (self.current.start - self.current.end)..next.end;
        }
        self.current.start
    }
}
