//! The first step: aggregates one input in a small table for as long as that makes it smaller.
//!
//! Each grouping set has such a table. Where the calls allow, it is fed what a finer set gives.

use std::cmp::Reverse;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;

use super::accumulator::Kind;
use super::table::{Aggregation, Call, STATES, Table};
use crate::arrays::bytes_of;
use crate::exec::memory::Budget;
use crate::exec::operators::columns::{batch_of, slices};

/// A table of so many groups still fits a core's own cache.
const FEW_GROUPS: usize = 32 << 10;
/// It grows beyond that only if it is expected to end with no more groups than this.
const MOST_GROUPS: usize = 400 << 10;
const MOST_BYTES: usize = 48 << 20;
/// A table that keeps values grows with every row, so it is emptied while it is still in the cache.
const MOST_VALUE_BYTES: usize = 6 << 20;
/// A table pays if its states take so many times fewer bytes than its rows did.
const LEAST_REDUCTION: usize = 3;
/// After a table that did not pay, so many times its rows pass by before the next is tried.
const SKIP_FACTOR: usize = 24;
const BATCH_ROWS: usize = 8192;

/// A batch with its layout.
type Piece = (usize, RecordBatch);
pub(super) type Sink<'a> = dyn FnMut(usize, RecordBatch) -> Result<()> + 'a;

#[derive(Debug, Clone)]
pub(super) struct GroupingSet {
    /// The positions of its keys.
    pub keys: Vec<usize>,
    /// The value of the last key, which tells the sets apart. A plain `GROUP BY` has none.
    pub id: Option<ScalarValue>,
    /// The earlier set whose output it reads, if it does not read the input.
    pub source: Option<usize>,
}

/// Orders `sets` from the finest, and lets each read the coarsest one that has all its keys.
pub(super) fn roll_up(sets: &mut [GroupingSet], aggregation: &Aggregation) {
    if aggregation.sees_order() || sets.len() == 1 {
        return;
    }
    sets.sort_by_key(|set| Reverse(set.keys.len()));
    let mask = |set: &GroupingSet| set.keys.iter().fold(0_u64, |all, key| all | 1 << key);
    let masks = sets.iter().map(mask).collect_vec();
    for (at, set) in sets.iter_mut().enumerate() {
        set.source = masks[..at].iter().rposition(|it| masks[at] & !it == 0);
    }
}

pub(super) struct PartialAggregate {
    aggregation: Arc<Aggregation>,
    sets: Vec<SetState>,
    budget: Budget,
    account: MemoryReservation,
    /// What each table may take.
    most_bytes: usize,
    has_emitted: bool,
    /// For each key, NULLs to slice from.
    nulls: Vec<Option<ArrayRef>>,
}

struct SetState {
    set: GroupingSet,
    table: Table,
    bytes: usize,
    /// The rows that went into the table.
    rows: usize,
    /// The rows that are yet to pass it by.
    skip: usize,
}

impl PartialAggregate {
    pub fn new(
        aggregation: &Arc<Aggregation>,
        sets: &[GroupingSet],
        budget: &Budget,
    ) -> Result<Self> {
        let state = |set: &GroupingSet| {
            Ok(SetState {
                table: Table::partial(aggregation, set.keys.clone())?,
                set: set.clone(),
                bytes: 0,
                rows: 0,
                skip: 0,
            })
        };
        let keeps_values = |call: &Call| matches!(call.kind, Kind::List | Kind::Distinct(_));
        let most_bytes = match aggregation.calls.iter().any(keeps_values) {
            true => MOST_VALUE_BYTES,
            false => MOST_BYTES,
        };
        Ok(Self {
            sets: sets.iter().map(state).collect::<Result<_>>()?,
            most_bytes: (budget.limit() / 16).min(most_bytes),
            account: budget.account("an aggregate"),
            nulls: vec![None; aggregation.keys],
            aggregation: aggregation.clone(),
            budget: budget.clone(),
            has_emitted: false,
        })
    }

    pub fn push(&mut self, layout: usize, batch: RecordBatch, sink: &mut Sink) -> Result<()> {
        self.feed(None, &(layout, batch), sink)
    }

    /// Gives `piece` to the sets that read `source`.
    fn feed(&mut self, source: Option<usize>, piece: &Piece, sink: &mut Sink) -> Result<()> {
        for at in source.map_or(0, |it| it + 1)..self.sets.len() {
            if self.sets[at].set.source == source {
                for batch in slices(piece.1.clone(), BATCH_ROWS) {
                    if let Some(output) = self.add(at, (piece.0, batch))? {
                        self.emit(at, output, sink)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn emit(&mut self, at: usize, piece: Piece, sink: &mut Sink) -> Result<()> {
        self.has_emitted = true;
        self.feed(Some(at), &piece, sink)?;
        sink(piece.0, piece.1)
    }

    fn add(&mut self, at: usize, (layout, batch): Piece) -> Result<Option<Piece>> {
        let (state, rows) = (&mut self.sets[at], batch.num_rows());
        if state.skip > 0 {
            state.skip = state.skip.saturating_sub(rows);
            let keys = state.set.keys.iter().map(|key| batch.column(*key));
            let columns = keys.chain(&batch.columns()[self.aggregation.keys..]);
            let columns = columns.cloned().collect();
            return self.with_all_keys(at, layout, columns, rows).map(Some);
        }
        let known = state.table.len();
        state.table.add(layout, &batch)?;
        state.rows += rows;
        self.account.shrink(state.bytes);
        let size = state.table.size();
        state.bytes = size + state.table.index.work_size();
        let fits = self.budget.charge(&self.account, state.bytes) && size <= self.most_bytes;
        if fits && (known < FEW_GROUPS || expected_groups(&state.table, known) <= MOST_GROUPS) {
            return Ok(None);
        }
        let taken = state.rows;
        let states = self.drain(at)?;
        // Both are measured with all keys, as they would be partitioned.
        if LEAST_REDUCTION * bytes_of(states.1.columns()) > bytes_of(batch.columns()) / rows * taken
        {
            // States are merged before the rows that passed by, so none may come after those.
            self.sets[at].skip = match self.aggregation.sees_order() {
                true => usize::MAX,
                false => SKIP_FACTOR * taken,
            };
        }
        Ok(Some(states))
    }

    fn drain(&mut self, at: usize) -> Result<Piece> {
        let state = &mut self.sets[at];
        let empty = Table::partial(&self.aggregation, state.set.keys.clone())?;
        let table = std::mem::replace(&mut state.table, empty);
        self.account.shrink(std::mem::take(&mut state.bytes));
        state.rows = 0;
        let rows = table.len();
        self.with_all_keys(at, STATES, table.states()?, rows)
    }

    /// `columns`, which start with the keys of one set, with NULL for the other keys and with its id.
    fn with_all_keys(
        &mut self,
        at: usize,
        layout: usize,
        mut columns: Vec<ArrayRef>,
        rows: usize,
    ) -> Result<Piece> {
        let (set, schema) = (&self.sets[at].set, &self.aggregation.schemas[layout]);
        if let Some(id) = &set.id {
            let last = self.aggregation.keys - 1;
            for key in (0..last).filter(|key| !set.keys.contains(key)) {
                self.nulls[key].take_if(|nulls| nulls.len() < rows);
                let nulls = self.nulls[key]
                    .get_or_insert_with(|| new_null_array(schema.field(key).data_type(), rows));
                columns.insert(key, nulls.slice(0, rows));
            }
            columns.insert(last, id.to_array_of_size(rows)?);
        }
        Ok((layout, batch_of(schema, columns, rows)?))
    }

    /// Whether one table has all rows, and can give their results.
    pub fn is_complete(&self) -> bool {
        !self.has_emitted && self.sets[0].set.id.is_none() && !self.aggregation.has_distinct()
    }

    pub fn evaluate(mut self) -> Result<RecordBatch> {
        self.sets.remove(0).table.evaluate()
    }

    pub fn finish(mut self, sink: &mut Sink) -> Result<()> {
        for at in 0..self.sets.len() {
            if self.sets[at].table.len() > 0 {
                let states = self.drain(at)?;
                self.emit(at, states, sink)?;
            }
        }
        Ok(())
    }
}

/// How many groups there are in all, if the last batch is a fair sample and met the `known` ones by chance.
fn expected_groups(table: &Table, known: usize) -> usize {
    let met = table.index.groups.iter().filter(|it| **it < known).count();
    (known.saturating_mul(met + table.len() - known) / met.max(1)).max(table.len())
}
