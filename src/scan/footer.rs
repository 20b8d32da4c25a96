//! What a Parquet footer says of a table's columns: where they are, and their bounds.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use datafusion::arrow::compute::{SortOptions, cast, sort_limit};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use datafusion::parquet::arrow::arrow_reader::statistics::StatisticsConverter;
use datafusion::parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use datafusion::parquet::arrow::parquet_to_arrow_schema;
use datafusion::parquet::basic::{Encoding, Type as PhysicalType};
use datafusion::parquet::errors::Result as ParquetResult;
use datafusion::parquet::file::metadata::ParquetMetaData;
use itertools::Itertools;

use super::FileSet;
use super::logical_types::{Conversion, Converter, for_decoder};
use crate::delta::Family;
use crate::delta::find_field;
use crate::delta::stats::FileStats;
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls, Pruner, partition_point, supports_min_max};
use crate::sql::map_leaf_types;

/// A dictionary up to this size leaves far fewer groups than a row group has rows.
const SMALL_DICTIONARY_BYTES: i64 = 32 << 10;

/// From this many columns, looking each one up by a search would cost more than a map.
const WIDE_COLUMNS: usize = 64;

/// `schema`, with the text column at `position` as dictionary codes.
pub(super) fn with_codes(schema: &Schema, position: usize) -> SchemaRef {
    let mut fields = schema.fields().to_vec();
    let codes = DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into());
    Arc::make_mut(&mut fields[position]).set_data_type(codes);
    Arc::new(Schema::new(fields))
}

/// Views make scans and filters cheaper, but few nested functions take them.
fn with_views(column: DataType) -> DataType {
    match column {
        DataType::Utf8 => DataType::Utf8View,
        other => other,
    }
}

/// A file's metadata, with the Arrow types in which we decode its columns.
#[derive(Debug)]
pub(crate) struct Footer {
    pub(super) reader: ArrowReaderMetadata,
    /// As the file has it, while that of `reader` may have other logical types.
    parquet: Arc<ParquetMetaData>,
    pub(super) has_page_index: bool,
    /// By column, that of each of its leaves. Empty if none needs any.
    conversions: Vec<Vec<Conversion>>,
    /// The number of each row group's first row, then the number of rows in the file.
    starts: Vec<u64>,
    /// Each column's position by its name, once it is needed for a wide file.
    positions: OnceLock<HashMap<String, usize>>,
}

impl Footer {
    pub fn new(metadata: ParquetMetaData) -> ParquetResult<Self> {
        let metadata = Arc::new(metadata);
        let decodable = for_decoder(&metadata)?;
        let schema = decodable.file_metadata().schema_descr();
        let mut leaves =
            (schema.columns().iter()).zip(Conversion::of_leaves(metadata.file_metadata()));
        let (mut fields, mut conversions) = (Vec::new(), Vec::new());
        // An embedded Arrow schema would only make equal columns differ between files.
        for field in parquet_to_arrow_schema(schema, None)?.fields() {
            let mut own = Vec::new();
            let decoded = map_leaf_types(field.data_type(), &mut |plain| {
                let leaf = leaves.next();
                own.extend(leaf.map(|(_, conversion)| conversion));
                match leaf.map(|(leaf, _)| leaf.physical_type()) {
                    // Nanoseconds end in 2262.
                    Some(PhysicalType::INT96) if !plain.is_null() => {
                        DataType::Timestamp(TimeUnit::Microsecond, None)
                    }
                    _ => plain.clone(),
                }
            });
            if own.iter().all(|conversion| *conversion == Conversion::None) {
                own = Vec::new();
            }
            conversions.push(own);
            fields.push(field.as_ref().clone().with_data_type(with_views(decoded)));
        }
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        let mut starts = vec![0];
        for group in metadata.row_groups() {
            starts.push(starts[starts.len() - 1] + group.num_rows().max(0) as u64);
        }
        let mut chunks = metadata.row_groups().iter().flat_map(|it| it.columns());
        Ok(Self {
            has_page_index: chunks.any(|chunk| chunk.offset_index_offset().is_some()),
            reader: ArrowReaderMetadata::try_new(decodable.clone(), options)?,
            parquet: metadata,
            conversions,
            starts,
            positions: OnceLock::new(),
        })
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
        let columns = self.reader.schema().fields().iter().zip(&self.conversions);
        let columns = columns.map(|(field, conversions)| {
            let mut conversions = conversions.iter();
            let data_type = map_leaf_types(field.data_type(), &mut |leaf| {
                conversions
                    .next()
                    .unwrap_or(&Conversion::None)
                    .data_type(leaf)
            });
            Field::new(field.name(), with_views(data_type), true)
        });
        columns.collect()
    }

    /// The position of the file's column of that name.
    pub fn position(&self, name: &str) -> Option<usize> {
        let fields = self.reader.schema().fields();
        if fields.len() < WIDE_COLUMNS {
            return find_field(fields, name).map(|(index, _)| index);
        }
        let positions = self.positions.get_or_init(|| {
            // As in `find_field`, the first column of a name wins, and its exact spelling most of all.
            let names = || {
                fields
                    .iter()
                    .map(|field| field.name())
                    .zip(0..fields.len())
                    .rev()
            };
            let folded = names().map(|(name, index)| (name.to_lowercase(), index));
            let exact = names().map(|(name, index)| (name.clone(), index));
            folded.chain(exact).collect()
        });
        let found = positions.get(name);
        found
            .or_else(|| positions.get(&name.to_lowercase()))
            .copied()
    }

    /// What gives the decoded values of the column at `position` their meaning.
    /// A Delta table has a type for `VARIANT`, so there it is left as it is stored.
    pub(super) fn converter(&self, position: usize, is_logged: bool) -> Converter {
        let own = self.conversions[position].iter();
        let own = own.map(|conversion| match conversion {
            Conversion::Variant if is_logged => Conversion::None,
            other => *other,
        });
        Converter(own.collect())
    }

    /// Whether a row group holds that text column wholly as codes into a small dictionary.
    pub(super) fn has_few_texts(&self, name: &str, group: usize) -> bool {
        let chunk = || {
            let own = self.reader.schema().field(self.position(name)?);
            let leaf = self.statistics(own)?.parquet_column_index()?;
            (*own.data_type() == DataType::Utf8View)
                .then(|| self.parquet().row_group(group).column(leaf))
        };
        chunk().is_some_and(|chunk| {
            let is_small = |start| chunk.data_page_offset() - start <= SMALL_DICTIONARY_BYTES;
            chunk.dictionary_page_offset().is_some_and(is_small)
                && chunk.page_encoding_stats_mask().is_some_and(|pages| {
                    pages.is_only(Encoding::RLE_DICTIONARY)
                        || pages.is_only(Encoding::PLAIN_DICTIONARY)
                })
        })
    }

    /// The leaves of the column at `position`.
    pub(super) fn leaves(&self, position: usize) -> Range<usize> {
        let schema = self.reader.parquet_schema();
        let first = |root| {
            partition_point(schema.num_columns(), |it| {
                schema.get_column_root_idx(it) < root
            })
        };
        first(position)..first(position + 1)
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
    fn page_bounds(&self, field: &Field, group: usize) -> Option<(Vec<u64>, MinMaxStats)> {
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
        let own = self.reader.schema().field(self.position(field.name())?);
        let statistics = StatisticsConverter::try_new(
            own.name(),
            self.reader.schema(),
            self.reader.parquet_schema(),
        )
        .ok()?;
        statistics.parquet_column_index()?;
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
        let conversion = self.conversions[self.position(field.name())?].first();
        let conversion = conversion.unwrap_or(&Conversion::None);
        // Early writers compared all bytes as signed, and INT96 never had an order.
        let legacy = || {
            self.parquet()
                .row_groups()
                .iter()
                .filter_map(|group| group.column(leaf).statistics())
                .any(|stats| stats.is_min_max_deprecated() && stats.min_bytes_opt().is_some())
        };
        let ordered = match self.reader.parquet_schema().column(leaf).physical_type() {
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
