//! Statistics for scans that keep none, but whose values are at hand: rows in memory, and series.

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::interleave;
use datafusion::common::stats::Precision::Inexact;
use datafusion::common::{ColumnStatistics, Result, Statistics};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::functions_table::generate_series::GenericSeriesState;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::memory::LazyMemoryExec;
use itertools::Itertools;

use crate::exec::operators::keys::Keys;

const SAMPLED_ROWS: usize = 1024;

/// The statistics of `scan`, if it is a `range` or a `generate_series` of integers.
pub(super) fn of_series(scan: &dyn ExecutionPlan) -> Option<Statistics> {
    let generator = scan
        .downcast_ref::<LazyMemoryExec>()?
        .generators()
        .first()?
        .read();
    let series: &GenericSeriesState<i64> = generator.as_any().downcast_ref()?;
    let (start, end) = (*series.start(), *series.end());
    let rows = start
        .abs_diff(end)
        .checked_div(series.step().unsigned_abs())? as usize;
    let mut known = Statistics::new_unknown(&scan.schema()).with_num_rows(Inexact(rows));
    for column in &mut known.column_statistics {
        column.min_value = Inexact(start.min(end).into());
        column.max_value = Inexact(start.max(end).into());
        column.distinct_count = Inexact(rows);
    }
    Some(known)
}

/// The statistics of `scan`, if its rows are in memory. Only columns that are `wanted` get more than their size.
pub(super) fn of_memory(
    scan: &dyn ExecutionPlan,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<Option<Statistics>> {
    let source = scan.downcast_ref().map(DataSourceExec::data_source);
    let Some(source) = source.and_then(|it| it.downcast_ref::<MemorySourceConfig>()) else {
        return Ok(None);
    };
    let batches = source.partitions().iter().flatten().collect_vec();
    let rows = batches.iter().map(|batch| batch.num_rows()).sum();
    let schema = scan.schema();
    let mut known = Statistics::new_unknown(&schema).with_num_rows(Inexact(rows));
    let places = places(&batches, rows);
    let Some(&(first, _)) = places.first() else {
        return Ok(Some(known));
    };
    for (at, column) in known.column_statistics.iter_mut().enumerate() {
        let position = source.projection().as_ref().map_or(at, |it| it[at]);
        if wanted(schema.field(at).name()) && !schema.field(at).data_type().is_nested() {
            let arrays = batches.iter().map(|it| it.column(position).as_ref());
            let sample = interleave(&arrays.collect_vec(), &places)?;
            *column = counts(Keys::new(&[sample], places.len())?, rows);
        }
        if let Some(texts) = batches[first].column(position).as_string_view_opt() {
            let some = texts.len().min(SAMPLED_ROWS / 16);
            let bytes: usize = texts.lengths().take(some).map(|it| it as usize).sum();
            column.byte_size = Inexact(bytes * rows / some);
        }
    }
    Ok(Some(known))
}

/// The batch and the row of each value in the sample: one at random from each of equal runs of rows.
fn places(batches: &[&RecordBatch], rows: usize) -> Vec<(usize, usize)> {
    let (count, mut random) = (rows.min(SAMPLED_ROWS), fastrand::Rng::with_seed(0));
    let (mut batch, mut before) = (0, 0);
    let place = |run: usize| {
        let row = random.usize(run * rows / count..(run + 1) * rows / count);
        while row >= before + batches[batch].num_rows() {
            before += batches[batch].num_rows();
            batch += 1;
        }
        (batch, row - before)
    };
    (0..count).map(place).collect()
}

/// Haas and Stokes's estimate: the more values the sample has only once, the more it has missed.
fn counts(sample: Keys, rows: usize) -> ColumnStatistics {
    let hashes = sample.hashes().into_iter().sorted_unstable();
    let repeats = hashes
        .dedup_with_count()
        .map(|(count, _)| count)
        .collect_vec();
    let once = repeats.iter().filter(|count| **count == 1).count() as f64;
    let (taken, nulls) = (
        sample.rows as f64,
        sample.nulls().map_or(0, |it| it.null_count()),
    );
    let distinct = taken * repeats.len() as f64 / (taken - once + once * taken / rows as f64);
    let known =
        ColumnStatistics::new_unknown().with_null_count(Inexact(nulls * rows / sample.rows));
    // With hardly a repeat, the sample cannot tell many values from very many.
    match once < 0.98 * taken || rows == sample.rows {
        true => known.with_distinct_count(Inexact(distinct as usize)),
        false => known,
    }
}
