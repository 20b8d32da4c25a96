//! A join's build side in memory: its rows, the means to find them, and which of them have matched.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use datafusion::arrow::compute::take;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{JoinSide, exec_err};
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;

use super::existence::Subquery;
use super::follows_each_row;
use super::output::batch_rows;
use super::range::RangeIndex;
use super::spec::{FilterPart, JoinSpec};
use super::table::{KeyTable, NONE};
use super::threads::Threads;
use crate::arrays::{FEW_BUFFERS, bytes_of, compact};
use crate::exec::memory::BufferedRows;
use crate::exec::operators::columns::{batch_of, concatenated};
use crate::exec::operators::keys::Keys;

/// Up to this many rows of one key, testing each costs less than sorting and searching them.
const MOST_UNSORTED: usize = 3;
/// Up to this many rows of one key, a semi join lists the pairs for less than it would avoid them.
const MOST_REPEATS: usize = 24;

pub(super) struct BuildSide {
    pub spec: Arc<JoinSpec>,
    pub rows: RecordBatch,
    pub table: KeyTable,
    pub range: Option<RangeIndex>,
    pub filter: Option<FilterPart>,
    /// What thins the probe side of a semi join first.
    pub reducer: Option<Arc<Subquery>>,
    /// The bytes of an average row.
    pub width: usize,
    /// For the joins that give build rows at the end.
    pub matches: Option<Matches>,
    /// How many streams probe it.
    pub partitions: usize,
    probing: AtomicUsize,
    _account: MemoryReservation,
}

impl BuildSide {
    pub fn new(
        spec: Arc<JoinSpec>,
        held: BufferedRows,
        partitions: usize,
        threads: Threads,
    ) -> Result<Arc<Self>> {
        if held.rows() >= NONE as usize {
            return exec_err!(
                "a join cannot hold {} rows; lower the MemoryLimit so that it spills",
                held.rows()
            );
        }
        let threads = threads.for_rows(held.rows());
        let rows = concatenate(&held.schema, held.batches, threads)?;
        let (mut rows, mut table, mut range) = index(&spec, rows, threads)?;
        let tests_pairs = range
            .as_ref()
            .map_or(spec.filter.is_some(), |it| it.residual.is_some());
        let mut reducer = None;
        if tests_pairs && spec.subquery_side().is_some() && table.longest_run() > MOST_REPEATS {
            reducer = Subquery::of(&spec).map(Arc::new);
        }
        if let Some(subquery) = reducer.take_if(|it| it.side == JoinSide::Left) {
            drop((table, range));
            (rows, table, range) = index(&spec, subquery.reduce(&rows)?, threads)?;
        }

        let (count, bytes) = (rows.num_rows(), bytes_of(rows.columns()));
        let matches = (!follows_each_row(spec.kind.swap())).then(|| {
            let runs = table
                .runs
                .as_ref()
                .filter(|_| spec.subquery_side().is_some());
            Matches::new(count, runs.map_or(0, |_| count))
        });
        let indexes = table.size() + range.as_ref().map_or(0, RangeIndex::size);
        let marks = matches
            .as_ref()
            .map_or(0, |it| it.rows.len() + 4 * it.ends.len());
        held.account
            .resize(rows.get_array_memory_size() + indexes + marks);
        Ok(Arc::new(Self {
            filter: (spec.filter.as_ref()).map(|it| FilterPart::new(it.expression(), it)),
            width: bytes / count.max(1),
            probing: AtomicUsize::new(partitions),
            _account: held.account,
            spec,
            rows,
            table,
            range,
            reducer,
            matches,
            partitions,
        }))
    }

    /// The rows that an output batch should have, as far as this side's columns go.
    pub fn batch_rows(&self) -> usize {
        batch_rows(self.width)
    }

    /// Ends one probe stream, and tells whether it was the last, so that all matches are known.
    pub fn finish_probe(&self) -> bool {
        let is_last = self.probing.fetch_sub(1, AcqRel) == 1;
        if let Some(matches) = self.matches.as_ref().filter(|_| is_last) {
            let mut end = 0;
            for (row, reach) in (0..).zip(&matches.ends) {
                end = end.max(reach.load(Relaxed));
                if row < end {
                    matches.mark(row);
                }
            }
        }
        is_last
    }
}

/// Indexes `rows`, and puts those of one key side by side, so that its matches share cache lines.
fn index(
    spec: &JoinSpec,
    mut rows: RecordBatch,
    threads: Threads,
) -> Result<(RecordBatch, KeyTable, Option<RangeIndex>)> {
    let only_exists = spec.filter.is_none() && spec.subquery_side() == Some(JoinSide::Left);
    let keys = Keys::evaluate(&spec.build_keys, &rows)?;
    let mut table = KeyTable::new(keys, spec.nulls_match, only_exists, threads);
    let filter = (spec.filter.as_ref()).filter(|_| table.longest_run() > MOST_UNSORTED);
    let Some(runs) = &mut table.runs else {
        return Ok((rows, table, None));
    };
    let range = filter.and_then(|filter| RangeIndex::new(filter, &rows, runs, threads));
    let order = std::mem::take(&mut runs.rows);
    if !order.is_sorted() {
        let (order, (schema, columns, count)) = (UInt32Array::from(order), rows.into_parts());
        let columns = columns.into_iter().map(|it| vec![it]).collect();
        let columns = map_columns(columns, threads, &|it| Ok(take(&it[0], &order, None)?))?;
        rows = batch_of(&schema, columns, count)?;
    }
    Ok((rows, table, range))
}

fn concatenate(
    schema: &SchemaRef,
    batches: Vec<RecordBatch>,
    threads: Threads,
) -> Result<RecordBatch> {
    if batches.is_empty() {
        return Ok(RecordBatch::new_empty(schema.clone()));
    }
    let rows = batches.iter().map(RecordBatch::num_rows).sum();
    let pieces = |at| batches.iter().map(|it| it.column(at).clone()).collect_vec();
    let pieces = (0..schema.fields().len()).map(pieces).collect_vec();
    drop(batches);
    let columns = map_columns(pieces, threads, &|pieces| {
        let whole = concatenated(&pieces)?;
        drop(pieces);
        // Every batch that is gathered from a text column lists all of its buffers.
        Ok(match whole.as_string_view_opt() {
            Some(text) if text.data_buffers().len() > FEW_BUFFERS => compact(&whole),
            _ => whole,
        })
    });
    batch_of(schema, columns?, rows)
}

/// Makes each column from its pieces, which are freed as soon as it is done.
fn map_columns(
    pieces: Vec<Vec<ArrayRef>>,
    threads: Threads,
    make: &(dyn Fn(Vec<ArrayRef>) -> Result<ArrayRef> + Sync),
) -> Result<Vec<ArrayRef>> {
    let mut columns = pieces.iter().map(|_| None).collect_vec();
    let work = columns.iter_mut().zip(pieces);
    threads.for_each(work, |(column, pieces)| *column = Some(make(pieces)));
    columns.into_iter().flatten().collect()
}

/// The build rows that some probe row has matched.
pub(super) struct Matches {
    rows: Vec<AtomicBool>,
    /// For each row, the end of the longest span that matched from there. A semi join so marks
    /// any number of rows at once.
    ends: Vec<AtomicU32>,
    /// Whether the probe side of a `not in` had a row, and whether it had a NULL.
    pub has_probe_row: AtomicBool,
    pub has_probe_null: AtomicBool,
}

impl Matches {
    fn new(rows: usize, spans: usize) -> Self {
        Self {
            rows: (0..rows).map(|_| AtomicBool::new(false)).collect(),
            ends: (0..spans).map(|_| AtomicU32::new(0)).collect(),
            has_probe_row: AtomicBool::new(false),
            has_probe_null: AtomicBool::new(false),
        }
    }

    #[inline]
    pub fn has(&self, row: u32) -> bool {
        self.rows[row as usize].load(Relaxed)
    }

    /// It reads first, since writes would make the cores take turns at each cache line.
    #[inline]
    pub fn mark(&self, row: u32) {
        if !self.has(row) {
            self.rows[row as usize].store(true, Relaxed);
        }
    }

    #[inline]
    pub fn mark_span(&self, span: &Range<u32>) {
        if !span.is_empty() && self.ends[span.start as usize].load(Relaxed) < span.end {
            self.ends[span.start as usize].fetch_max(span.end, Relaxed);
        }
    }
}
