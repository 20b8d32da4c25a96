//! Estimates of a table's rows and columns, from the log and from a few footers.
//!
//! They are for our own planning, and never reach DataFusion. A minimum or maximum that is marked exact
//! is sure to bound every row, but no row need have it. No footer is read that the scan would not read.

use std::collections::HashMap;

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortOptions, concat, sort_limit};
use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::catalog::Session;
use datafusion::common::stats::Precision::{self, Absent, Exact, Inexact};
use datafusion::common::{ColumnStatistics, ScalarValue, Statistics};
use datafusion::logical_expr::Expr;
use datafusion::parquet::basic::{Encoding, Type as PhysicalType};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::file_set::constant_bounds;
use super::{DataFile, FileSet, FileTable, Footer, load_footers};
use crate::delta::stats;
use crate::error::Result;
use crate::prune::{MinMaxStats, Nulls};

const SAMPLED_FOOTERS: usize = 4;
const SAMPLED_ROW_GROUPS: usize = 8;
const SAMPLED_LOG_ENTRIES: usize = 1024;
/// Bounds are taken from up to this many footers that have been read already.
const KNOWN_FOOTERS: usize = 64;
/// For a file of which nothing has been read.
const GUESSED_ROW_BYTES: u64 = 8;
/// Writers stop adding to a dictionary at about a megabyte.
const FULL_DICTIONARY_BYTES: f64 = 900_000.0;

impl FileTable {
    /// What a scan of `columns` gives before its `filters` run, once they have pruned files.
    /// Only columns that are `wanted` get more than their size.
    pub fn estimate<'a>(
        &'a self,
        state: &'a dyn Session,
        filters: &'a [Expr],
        columns: &'a Schema,
        wanted: &'a (dyn Fn(&str) -> bool + Sync),
    ) -> BoxFuture<'a, Result<Statistics>> {
        Box::pin(async move {
            let set = self.files();
            let (mut kept, mut rows) = ((0..set.files.len()).collect_vec(), None);
            if self.whole().is_none() {
                let scans = self.prune(&self.pruner(state, filters)?).await?;
                kept = scans.iter().map(|scan| scan.file).dedup().collect();
                rows = Some(scans.iter().map(|scan| self.rows_in(scan)).sum());
            } else if !filters.is_empty()
                && (set.logged_schema.is_some() || !set.constants.is_empty())
            {
                let pruner = self.pruner(state, filters)?;
                let keep = pruner.keep(&set.zones(&pruner))?;
                kept.retain(|&file| keep[file]);
            }
            let opened = spread(&kept, SAMPLED_FOOTERS).map(|&file| set.files[file].clone());
            let opened = opened.collect_vec();
            let sample = Sample {
                set,
                files: kept.iter().map(|&file| set.files[file].as_ref()).collect(),
                footers: load_footers(&opened).await?,
            };
            let sampled_bytes: u64 = opened.iter().map(|file| file.size).sum();
            let rows = rows.unwrap_or_else(|| sample.live_rows(sampled_bytes));
            let widths = sample.widths();
            let column = |field: &Field| {
                let mut column = match wanted(field.name()) {
                    true => sample.column(field, rows),
                    false => ColumnStatistics::new_unknown(),
                };
                let width = widths.get(field.name().as_str());
                column.byte_size = count(width.map(|width| width * rows));
                column
            };
            Ok(Statistics {
                num_rows: count(Some(rows)),
                total_byte_size: Absent,
                column_statistics: columns.fields().iter().map(|it| column(it)).collect(),
            })
        })
    }
}

impl FileSet {
    /// Its live rows by the log, or by the footers that have been read. The other files are taken to be like those.
    pub fn known_rows(&self) -> f64 {
        let sample = Sample {
            set: self,
            files: self.files.iter().map(AsRef::as_ref).collect(),
            footers: (self.files.iter().filter_map(|file| file.known_footer())).collect(),
        };
        let opened = self.files.iter().filter(|it| it.known_footer().is_some());
        sample.live_rows(
            opened
                .map(|file| file.size)
                .sum::<u64>()
                .max(GUESSED_ROW_BYTES),
        )
    }

    /// The share of its rows that statistics leave to read for one value of a column: near 0 if
    /// the table is sorted by it. It goes by the footers that have been read, or else the log.
    pub fn overlap(&self, column: &str) -> f64 {
        let Ok(field) = self.schema.field_with_name(column) else {
            return 1.0;
        };
        if self.constant(column).is_some() {
            return 0.0;
        }
        let (mut bounds, mut rows) = (Vec::new(), Vec::new());
        for footer in spread(&self.files, KNOWN_FOOTERS).filter_map(|it| it.known_footer()) {
            if let Some(found) = footer.row_group_bounds(field) {
                bounds.push(found);
                rows.extend(
                    footer
                        .parquet()
                        .row_groups()
                        .iter()
                        .map(|it| it.num_rows() as f64),
                );
            }
        }
        if bounds.is_empty() {
            bounds.extend(self.bounds(field));
            rows.extend(
                self.files
                    .iter()
                    .map(|it| it.stats.num_records.unwrap_or(1) as f64),
            );
        }
        overlap(&bounds, &rows).unwrap_or(1.0)
    }
}

/// The mean share of all zones' ends that lie within a zone, weighted by its `rows`.
fn overlap(bounds: &[MinMaxStats], rows: &[f64]) -> Option<f64> {
    let ends =
        (bounds.iter().map(|it| it.min.as_ref())).chain(bounds.iter().map(|it| it.max.as_ref()));
    let ends = concat(&ends.collect_vec()).ok()?;
    let converter = RowConverter::new(vec![SortField::new(ends.data_type().clone())]).ok()?;
    let keys = converter
        .convert_columns(std::slice::from_ref(&ends))
        .ok()?;
    let sorted = keys.iter().sorted_unstable().collect_vec();
    let share = |zone: usize| match ends.is_null(zone) || ends.is_null(rows.len() + zone) {
        true => 1.0,
        false => {
            let first = sorted.partition_point(|it| *it < keys.row(zone));
            let last = sorted.partition_point(|it| *it <= keys.row(rows.len() + zone));
            // Ends that interleave at random put half of all within each zone, though every zone is read.
            (2.0 * last.saturating_sub(first + 2) as f64 / sorted.len() as f64).min(1.0)
        }
    };
    let read: f64 = rows
        .iter()
        .enumerate()
        .map(|(zone, rows)| rows * share(zone))
        .sum();
    Some(read / rows.iter().sum::<f64>().max(1.0))
}

/// The files that a scan reads, and the footers of some.
struct Sample<'a> {
    set: &'a FileSet,
    files: Vec<&'a DataFile>,
    footers: Vec<&'a Footer>,
}

impl Sample<'_> {
    fn sampled_rows(&self) -> f64 {
        (self.footers.iter().map(|it| it.rows()).sum::<u64>() as f64).max(1.0)
    }

    fn live_rows(&self, sampled_bytes: u64) -> f64 {
        let rows_per_byte = self.sampled_rows() / sampled_bytes.max(1) as f64;
        let rows = |file: &&DataFile| {
            let known = (file.stats.num_records).or_else(|| file.known_footer().map(Footer::rows));
            let all = known.map_or(file.size as f64 * rows_per_byte, |rows| rows as f64);
            (all - file.dead_rows() as f64).max(0.0)
        };
        self.files.iter().map(rows).sum()
    }

    /// The encoded bytes of each column in one row, before compression.
    fn widths(&self) -> HashMap<&str, f64> {
        let mut widths = HashMap::new();
        let mut groups = self.footers.iter().flat_map(|it| it.parquet().row_groups());
        if let Some(group) = groups.find(|group| group.num_rows() > 0) {
            for chunk in group.columns() {
                let Some(name) = chunk.column_path().parts().first() else {
                    continue;
                };
                *widths.entry(name.as_str()).or_default() +=
                    chunk.uncompressed_size() as f64 / group.num_rows() as f64;
            }
        }
        widths
    }

    fn column(&self, field: &Field, rows: f64) -> ColumnStatistics {
        let mut column = ColumnStatistics::new_unknown();
        if let Some(position) = self.set.constant(field.name()) {
            let values = self.files.iter().map(|file| &file.constants[position]);
            let values = values.unique().collect_vec();
            column.distinct_count = Inexact(values.len());
            let bounds = constant_bounds(values.into_iter());
            (column.min_value, column.max_value) = extremes(bounds.as_slice(), true);
            return column;
        }
        if field.data_type().is_numeric() || field.data_type().is_temporal() {
            let (bounds, is_whole) = self.bounds(field);
            (column.min_value, column.max_value) = extremes(&bounds, is_whole);
        }
        let mut chunks = Vec::new();
        for footer in &self.footers {
            let leaf = (footer.statistics(field)).and_then(|it| it.parquet_column_index());
            let groups = spread(footer.parquet().row_groups(), SAMPLED_ROW_GROUPS);
            chunks.extend(groups.filter_map(|group| group.columns().get(leaf?)));
        }
        let values: i64 = chunks.iter().map(|chunk| chunk.num_values()).sum();
        if values > 0 {
            let scale = rows / values as f64;
            let nulls = chunks.iter().map(|it| it.statistics()?.null_count_opt());
            column.null_count = count(nulls.sum::<Option<u64>>().map(|it| it as f64 * scale));
            column.distinct_count = count(distinct_in_table(&chunks, scale));
        }
        column
    }

    /// The bounds of some files or row groups, and whether those are all.
    fn bounds(&self, field: &Field) -> (Vec<MinMaxStats>, bool) {
        let logged = self.set.logged_schema.as_ref();
        let logged = logged.and_then(|it| it.field_with_name(field.name()).ok());
        if logged.is_some_and(|it| it.data_type() == field.data_type())
            && self.files.len() > self.footers.len()
        {
            let entries = spread(&self.files, SAMPLED_LOG_ENTRIES).map(|file| &file.stats);
            let logged = stats::bounds(&entries.collect_vec(), field).ok();
            if let Some(logged) = logged.filter(|it| it.min.null_count() < it.min.len()) {
                return (vec![logged], self.files.len() <= SAMPLED_LOG_ENTRIES);
            }
        }
        let footers = spread(&self.files, KNOWN_FOOTERS).filter_map(|file| file.known_footer());
        let bounds = footers
            .filter_map(|footer| footer.row_group_bounds(field))
            .collect_vec();
        let is_whole = bounds.len() == self.files.len();
        (bounds, is_whole)
    }
}

/// Up to `most` of `items`, evenly spaced from the first to the last.
fn spread<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> {
    let taken = items.len().min(most);
    (0..taken).map(move |at| &items[at * (items.len() - 1) / (taken - 1).max(1)])
}

fn count(estimate: Option<f64>) -> Precision<usize> {
    estimate.map_or(Absent, |it| Inexact(it.round() as usize))
}

fn extremes(
    bounds: &[MinMaxStats],
    is_whole: bool,
) -> (Precision<ScalarValue>, Precision<ScalarValue>) {
    let outermost = |side: fn(&MinMaxStats) -> &ArrayRef, descending| {
        let all = concat(&bounds.iter().map(|it| side(it).as_ref()).collect_vec()).ok()?;
        let options = SortOptions::new(descending, false);
        let first = sort_limit(&all, Some(options), Some(1)).ok()?;
        let value = (!first.is_empty()).then(|| ScalarValue::try_from_array(&first, 0).ok());
        value.flatten().filter(|value| !value.is_null())
    };
    let is_bounded = |it: &MinMaxStats| {
        let mut zones = it.nulls.iter().enumerate();
        zones.all(|(at, nulls)| *nulls == Nulls::All || it.min.is_valid(at) && it.max.is_valid(at))
    };
    let precision = match is_whole && bounds.iter().all(is_bounded) {
        true => Exact,
        false => Inexact,
    };
    (
        outermost(|it| &it.min, false).map_or(Absent, precision),
        outermost(|it| &it.max, true).map_or(Absent, precision),
    )
}

/// The distinct values of a table that has `scale` times the rows of `chunks`.
///
/// Chunks with the same least value likely hold the same values, and chunks that all differ in it other ones.
fn distinct_in_table(chunks: &[&ColumnChunkMetaData], scale: f64) -> Option<f64> {
    let counted = chunks.iter().filter_map(|it| distinct_in_chunk(it));
    let counted = counted.collect_vec();
    // A short last row group may be the only one whose values fit a dictionary.
    if counted.len() * 2 <= chunks.len() {
        return None;
    }
    let most = counted.iter().copied().fold(1.0, f64::max);
    let sum = counted.iter().sum::<f64>() * scale * chunks.len() as f64 / counted.len() as f64;
    let least = chunks.iter().map(|it| it.statistics()?.min_bytes_opt());
    let differing = (least.unique().count() - 1) as f64 / (chunks.len() - 1).max(1) as f64;
    Some(most * (sum / most).max(1.0).powf(differing))
}

/// The writer's count, or else the size of the dictionary over that of a value.
fn distinct_in_chunk(chunk: &ColumnChunkMetaData) -> Option<f64> {
    let statistics = chunk.statistics()?;
    if let Some(count) = statistics.distinct_count_opt() {
        return Some(count as f64);
    }
    let stored = chunk.data_page_offset() - chunk.dictionary_page_offset().filter(|at| *at > 0)?;
    let has_plain_pages =
        (chunk.page_encoding_stats_mask()).is_some_and(|pages| pages.is_set(Encoding::PLAIN));
    let ends = statistics.min_bytes_opt()?.len() + statistics.max_bytes_opt()?.len();
    let (values, known_bytes) = (
        chunk.num_values() as f64,
        chunk.unencoded_byte_array_data_bytes(),
    );
    let width = match (chunk.column_type(), known_bytes) {
        (PhysicalType::BYTE_ARRAY, Some(bytes)) => 4.0 + bytes as f64 / values,
        (PhysicalType::BYTE_ARRAY, None) => 4.0 + ends as f64 / 2.0,
        _ => ends as f64 / 2.0,
    };
    // The codes hardly compress, so what compression saved is mostly the dictionary's.
    // A dictionary shrinks less than fourfold, unless runs of codes make it seem so.
    let saved = (chunk.uncompressed_size() - chunk.compressed_size()).max(0) as f64;
    let stored = (stored as f64 - 14.0).max(width);
    let bytes = (stored + saved).min(4.0 * stored);
    (!has_plain_pages && bytes < FULL_DICTIONARY_BYTES).then(|| (bytes / width).min(values))
}
