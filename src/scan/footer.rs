//! What a Parquet footer says of a table's columns: where they are, and their bounds.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use datafusion::arrow::compute::{SortOptions, cast, sort_limit};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::basic::{Encoding, Type as PhysicalType};
use datafusion::parquet::errors::Result as ParquetResult;
use datafusion::parquet::file::metadata::ParquetMetaData;
use itertools::Itertools;

use super::FileSet;
use super::file_schema::FileSchema;
use super::logical_types::{Conversion, for_decoder};
use crate::delta::Family;
use crate::delta::stats::FileStats;
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls, Pruner, supports_min_max};

/// A dictionary up to this size leaves far fewer groups than a row group has rows.
const SMALL_DICTIONARY_BYTES: i64 = 32 << 10;

/// `schema`, with the text column at `position` as dictionary codes.
pub(super) fn with_codes(schema: &Schema, position: usize) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    let codes = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    Arc::make_mut(&mut fields[position]).set_data_type(codes);
    Arc::new(Schema::new(fields))
}

/// A file's metadata, with the Arrow types in which we decode its columns.
#[derive(Debug)]
pub(crate) struct Footer {
    parquet: Arc<ParquetMetaData>,
    pub(super) schema: Arc<FileSchema>,
    /// The size of the page index, which is zero if there is none.
    pub(super) page_index_bytes: u64,
    /// The number of each row group's first row, then the number of rows in the file.
    starts: Vec<u64>,
    for_decoder: OnceLock<ArrowReaderMetadata>,
}

impl Footer {
    pub fn new(metadata: ParquetMetaData) -> ParquetResult<Self> {
        let mut starts = vec![0];
        for group in metadata.row_groups() {
            starts.push(starts[starts.len() - 1] + group.num_rows().max(0) as u64);
        }
        let chunks = metadata.row_groups().iter().flat_map(|it| it.columns());
        let lengths = chunks.flat_map(|it| [it.column_index_length(), it.offset_index_length()]);
        Ok(Self {
            page_index_bytes: lengths.flatten().map(|it| it.max(0) as u64).sum(),
            schema: FileSchema::of(metadata.file_metadata())?,
            parquet: Arc::new(metadata),
            starts,
            for_decoder: OnceLock::new(),
        })
    }

    /// The metadata with which the crate's decoder gives the [decoded](FileSchema::decoded) types.
    pub(super) fn for_decoder(&self) -> ParquetResult<ArrowReaderMetadata> {
        if let Some(metadata) = self.for_decoder.get() {
            return Ok(metadata.clone());
        }
        let options = ArrowReaderOptions::new().with_schema(self.schema.decoded.clone());
        let metadata = ArrowReaderMetadata::try_new(for_decoder(&self.parquet)?, options)?;
        Ok(self.for_decoder.get_or_init(|| metadata).clone())
    }

    pub fn parquet(&self) -> &ParquetMetaData {
        &self.parquet
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    pub fn row_groups(&self) -> usize {
        self.starts.len() - 1
    }

    /// The numbers of the rows in one row group.
    pub fn rows_of(&self, group: usize) -> Range<u64> {
        self.starts[group]..self.starts[group + 1]
    }

    /// The file's columns, with the types that SQL sees.
    pub fn columns(&self) -> Fields {
        self.schema.columns.clone()
    }

    /// The position of the file's column of that name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.schema.position(name)
    }

    /// Whether a row group holds that text column wholly as codes into a small dictionary.
    pub(super) fn has_few_texts(&self, name: &str, group: usize) -> bool {
        use Encoding::{PLAIN_DICTIONARY, RLE, RLE_DICTIONARY};
        let chunk = || {
            let own = self.schema.decoded.field(self.position(name)?);
            let leaf = self.statistics(own)?.parquet_column_index()?;
            (*own.data_type() == DataType::Utf8View)
                .then(|| self.parquet().row_group(group).column(leaf))
        };
        chunk().is_some_and(|chunk| {
            let is_small = |start| chunk.data_page_offset() - start <= SMALL_DICTIONARY_BYTES;
            chunk.dictionary_page_offset().is_some_and(is_small)
                && match chunk.page_encoding_stats_mask() {
                    Some(pages) => pages.is_only(RLE_DICTIONARY) || pages.is_only(PLAIN_DICTIONARY),
                    // This list has the encodings of the levels and of the dictionary too.
                    None => (chunk.encodings())
                        .all(|it| matches!(it, RLE | RLE_DICTIONARY | PLAIN_DICTIONARY)),
                }
        })
    }

    /// How many of the column's values are NULL.
    pub fn null_count(&self, field: &Field) -> Option<u64> {
        let counts = self
            .statistics(field)?
            .row_group_null_counts(self.parquet().row_groups())
            .ok()?;
        counts.iter().sum()
    }

    /// The bounds of a table's column in the whole file.
    pub fn file_bounds(&self, field: &Field) -> Result<Option<MinMaxStats>> {
        let Some(groups) = self.row_group_bounds(field) else {
            return Ok(None);
        };
        let filled = |group: &usize| groups.nulls[*group] != Nulls::All;
        let outermost = |values: &ArrayRef, descending| -> Result<ArrayRef> {
            if values.is_empty()
                || (0..values.len())
                    .filter(filled)
                    .any(|group| values.is_null(group))
            {
                return Ok(new_null_array(values.data_type(), 1));
            }
            Ok(sort_limit(
                values,
                Some(SortOptions {
                    descending,
                    nulls_first: false,
                }),
                Some(1),
            )?)
        };
        let nulls = groups
            .nulls
            .iter()
            .copied()
            .all_equal_value()
            .unwrap_or(Nulls::Maybe);
        Ok(Some(MinMaxStats {
            min: outermost(&groups.min, false)?,
            max: outermost(&groups.max, true)?,
            nulls: vec![nulls],
        }))
    }

    /// The bounds of a table's column in each row group.
    pub fn row_group_bounds(&self, field: &Field) -> Option<MinMaxStats> {
        self.bounds_in(field, 0..self.row_groups())
    }

    /// The bounds of a table's column in each of `groups`.
    pub(super) fn bounds_in(&self, field: &Field, groups: Range<usize>) -> Option<MinMaxStats> {
        let groups = &self.parquet().row_groups()[groups];
        if self.position(field.name()).is_none() {
            let unknown = new_null_array(field.data_type(), groups.len());
            return Some(MinMaxStats {
                min: unknown.clone(),
                max: unknown,
                nulls: vec![Nulls::All; groups.len()],
            });
        }
        let statistics = self.statistics(field)?;
        let nulls = statistics.row_group_null_counts(groups).ok()?;
        let nulls = nulls
            .iter()
            .zip(groups)
            .map(|(nulls, group)| Nulls::of(nulls, Some(group.num_rows() as u64)));
        let (min, max) = (
            statistics.row_group_mins(groups).ok()?,
            statistics.row_group_maxes(groups).ok()?,
        );
        self.bounds(field, &statistics, min, max, nulls.collect())
    }

    /// The rows of a row group that lie in pages which `pruner` keeps, counted from the file's start.
    pub fn kept_rows(
        &self,
        group: usize,
        files: &FileSet,
        pruner: &Pruner,
    ) -> Result<Vec<Range<u64>>> {
        let rows = self.rows_of(group);
        let pages = |name: &str| {
            Some((
                name.to_owned(),
                self.page_bounds(files.schema.field_with_name(name).ok()?, group)?,
            ))
        };
        // A folder's value stands in for the file's own column of that name.
        let pages: Vec<_> = pruner
            .columns()
            .filter(|name| files.constant(name).is_none())
            .filter_map(pages)
            .collect();
        // Each column breaks its pages at other rows. A zone runs from any break to the next.
        let breaks: Vec<u64> = pages
            .iter()
            .map(|(_, (starts, _))| starts)
            .kmerge()
            .dedup()
            .copied()
            .collect();
        if breaks.is_empty() {
            return Ok(vec![rows]);
        }
        let zones = pruner.zones(breaks.len(), |wanted| {
            let (_, (starts, bounds)) = pages.iter().find(|(name, _)| name == wanted)?;
            let page_of = |row: &u64| starts.partition_point(|start| start <= row) as u32 - 1;
            bounds
                .take(&breaks.iter().map(page_of).collect::<UInt32Array>())
                .ok()
        });
        let ranges = breaks
            .iter()
            .map(|start| rows.start + start)
            .chain([rows.end])
            .tuple_windows();
        let kept = ranges
            .zip(pruner.keep(&zones)?)
            .filter_map(|((start, end), keep)| keep.then_some(start..end));
        Ok(kept.collect())
    }

    /// Each page's first row within the row group, and the pages' bounds.
    pub(super) fn page_bounds(
        &self,
        field: &Field,
        group: usize,
    ) -> Option<(Vec<u64>, MinMaxStats)> {
        let statistics = self.statistics(field)?;
        let (index, offsets) = (
            self.parquet().column_index()?,
            self.parquet().offset_index()?,
        );
        let leaf = statistics.parquet_column_index()?;
        index.get(group)?.get(leaf)?;
        let pages = offsets.get(group)?.get(leaf)?.page_locations();
        let starts: Vec<_> = pages
            .iter()
            .map(|page| page.first_row_index as u64)
            .collect();
        let rows = self.rows_of(group);
        let ends = starts
            .iter()
            .skip(1)
            .copied()
            .chain([rows.end - rows.start]);
        let sizes: Vec<_> = starts
            .iter()
            .zip(ends)
            .map(|(start, end)| end.checked_sub(*start))
            .collect();
        let groups = [group];
        let nulls = statistics
            .data_page_null_counts(index, offsets, &groups)
            .ok()?;
        let min = statistics.data_page_mins(index, offsets, &groups).ok()?;
        let max = statistics.data_page_maxes(index, offsets, &groups).ok()?;
        if starts.first() != Some(&0)
            || sizes.contains(&None)
            || [nulls.len(), min.len(), max.len()] != [starts.len(); 3]
        {
            return None;
        }
        let nulls = nulls
            .iter()
            .zip(sizes)
            .map(|(nulls, rows)| Nulls::of(nulls, rows))
            .collect();
        Some((starts, self.bounds(field, &statistics, min, max, nulls)?))
    }

    /// `None` for a column that is nested or not in the file.
    pub(super) fn statistics(&self, field: &Field) -> Option<StatisticsConverter<'_>> {
        let position = self.position(field.name())?;
        let (own, leaves) = (
            self.schema.decoded.field(position),
            self.schema.leaves(position),
        );
        let leaf = leaves
            .exactly_one()
            .ok()
            .filter(|_| !own.data_type().is_nested())?;
        let statistics =
            StatisticsConverter::from_column_index(leaf, own, &self.schema.decodable).ok()?;
        Some(statistics.with_missing_null_counts_as_zero(false))
    }

    /// Bounds in the table's type, unknown where the file's order is not the table's.
    fn bounds(
        &self,
        field: &Field,
        statistics: &StatisticsConverter,
        min: ArrayRef,
        max: ArrayRef,
        nulls: Vec<Nulls>,
    ) -> Option<MinMaxStats> {
        let leaf = statistics.parquet_column_index()?;
        let (own, wanted) = (min.data_type(), field.data_type());
        let conversion = self.schema.conversions[self.position(field.name())?].first();
        let conversion = conversion.unwrap_or(&Conversion::None);
        // Early writers compared all bytes as signed, and INT96 never had an order.
        let legacy = || {
            self.parquet()
                .row_groups()
                .iter()
                .filter_map(|group| group.column(leaf).statistics())
                .any(|stats| stats.is_min_max_deprecated() && stats.min_bytes_opt().is_some())
        };
        let ordered = match self.schema.decodable.column(leaf).physical_type() {
            PhysicalType::INT96 => false,
            PhysicalType::INT32 | PhysicalType::INT64 if !own.is_unsigned_integer() => true,
            _ => !legacy(),
        };
        let comparable = supports_min_max(own)
            && supports_min_max(wanted)
            && Family::of(own) == Family::of(wanted);
        if ordered
            && comparable
            && (own == wanted || *wanted != DataType::Boolean)
            && let Some((min, max)) = (conversion.bounds(min.clone())).zip(conversion.bounds(max))
        {
            return Some(MinMaxStats {
                min: cast(&min, wanted).ok()?,
                max: cast(&max, wanted).ok()?,
                nulls,
            });
        }
        let unknown = new_null_array(wanted, nulls.len());
        Some(MinMaxStats {
            min: unknown.clone(),
            max: unknown,
            nulls,
        })
    }

    /// The log's statistics of `columns`, for a file that we wrote.
    pub fn stats<'a>(&self, columns: impl Iterator<Item = &'a Field>) -> Result<FileStats> {
        let mut stats = FileStats::exact(self.rows());
        for field in columns {
            stats.add_column(
                field.name(),
                self.null_count(field),
                self.file_bounds(field)?,
            )?;
        }
        Ok(stats)
    }
}
