//! Keeps the first rows of each key, as in `qualify row_number() over (...) = 1` and `distinct on`.
//!
//! Where keys are few, a hash table drops the losers of each chunk as it arrives. The keys of the rest
//! are then ranked without their rows, so other columns move only for winners, which keep their order.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use datafusion::arrow::array::{
    ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, UInt64Array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::filter_record_batch;
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt32Type};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use futures::future::{BoxFuture, try_join_all};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::few_values::few_groups;
use super::ranges::{Batches, RANGE_ROWS};
use super::{Held, Sorter, key_prefixes};
use crate::arrays::compact_batch;
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{logical_size, stream_of};
use crate::exec::operators::columns::batch_of;
use crate::exec::operators::keys::Keys;
use crate::exec::operators::window::{Rank, Ranker, changes};

/// The rows whose `rank` is at most `limit`, among those that agree on the first `grouped` sort keys.
#[derive(Debug, Clone, Copy)]
pub(super) struct Top {
    pub grouped: usize,
    pub rank: Rank,
    pub limit: usize,
}

impl Top {
    /// The winners, in the schema `ranked`, whose last column is the rank. Without that, each stream
    /// has the rows of one input in their order, and also their losers if they do not fit in memory.
    pub fn select(
        self,
        sorter: Arc<Sorter>,
        inputs: Vec<Rows>,
        ranked: Option<SchemaRef>,
    ) -> BoxFuture<'static, Result<Vec<Rows>>> {
        Box::pin(async move {
            let holding = inputs.into_iter().map(|input| {
                let (rows, own) = (self.thin(&sorter, sorter.with_keys(input)), sorter.clone());
                sorter.spawn(async move { own.hold(rows).await })
            });
            let held = try_join_all(holding.collect_vec()).await?;
            let rows: usize = held.iter().map(|it| it.rows.rows).sum();
            if held.iter().all(|it| it.rest.is_none()) && u32::try_from(rows).is_ok() {
                return self.winners(&sorter, held, ranked).await;
            }
            let inputs = held.into_iter().map(|held| {
                let first = stream::iter(held.rows.all).map(|(batch, _)| Ok(batch));
                let first = while_holding(stream_of(sorter.schema.clone(), first), held.account);
                stream_of(
                    first.schema(),
                    first.chain(stream::iter(held.rest).flatten()),
                )
            });
            let Some(ranked) = ranked else {
                return Ok(inputs.map(|it| sorter.without_keys(it)).collect());
            };
            let parts = sorter
                .sort_with_keys(inputs.collect(), self.grouped)
                .await?;
            let winners = |part| {
                let (schema, width) = (ranked.clone(), sorter.input.fields().len());
                let batches = (self.ranked(&sorter, part)).map(move |it| {
                    it.and_then(|(batch, ranks)| self.won(&batch, ranks, width, &schema))
                });
                stream_of(ranked.clone(), batches)
            };
            Ok(parts.into_iter().map(winners).collect())
        })
    }

    /// `rows`, less those that are seen to lose within a chunk.
    pub fn thinned(self, sorter: &Arc<Sorter>, rows: Rows) -> Rows {
        sorter.without_keys(self.thin(sorter, sorter.with_keys(rows)))
    }

    fn thin(self, sorter: &Arc<Sorter>, mut rows: Rows) -> Rows {
        if self.rank == Rank::Dense {
            return rows;
        }
        let (schema, sorter) = (rows.schema(), sorter.clone());
        // A small limit's bound should reach the scan early, so its rows wait for no others.
        let wanted = match self.grouped {
            0 if self.limit <= RANGE_ROWS / 32 => 1,
            0 => self.limit.saturating_mul(8),
            _ => 2 * RANGE_ROWS,
        };
        let batches = async_try_stream(move |mut output| async move {
            let (mut has_ended, mut pause) = (false, 0);
            while !has_ended {
                let mut chunk = Batches::default();
                while !has_ended && chunk.rows < wanted && chunk.bytes < sorter.range_bytes {
                    match rows.try_next().await? {
                        Some(batch) => chunk.push(batch.clone(), logical_size(&batch)),
                        None => has_ended = true,
                    }
                }
                let (mut kept, mut start) = (None, 0);
                if pause > 0 {
                    pause -= 1;
                } else if chunk.rows / 4 >= self.limit {
                    kept = self.candidates(&sorter, &chunk)?;
                    pause = if kept.is_none() { 32 } else { 0 };
                }
                for (mut batch, _) in chunk.all {
                    if let Some(kept) = &kept {
                        let kept = BooleanArray::from(kept.slice(start, batch.num_rows()));
                        start += batch.num_rows();
                        batch = compact_batch(&filter_record_batch(&batch, &kept)?)?;
                    }
                    if batch.num_rows() > 0 {
                        output.emit(batch).await;
                    }
                }
            }
            Ok(())
        });
        stream_of(schema, batches)
    }

    /// The rows of `chunk` that may win, or `None` if they are too many to be worth copying.
    fn candidates(self, sorter: &Sorter, chunk: &Batches) -> Result<Option<BooleanBuffer>> {
        let columns = sorter.keys.iter().map(|(at, _)| chunk.column(*at));
        let (columns, rows): (Vec<_>, _) = (columns.try_collect()?, chunk.rows);
        let (keys, most) = (&columns[..self.grouped], rows / 2 / self.limit);
        let Some((groups, firsts)) = few_groups(keys, rows, most) else {
            return Ok(None);
        };
        let (order, count) = (&sorter.sort_columns(columns)[self.grouped..], firsts.len());
        let (words, is_whole) = key_prefixes(order, rows, u64::BITS)?;
        let bounds = nth_least(&words, &groups, count, self.limit);
        let cuts_ties = is_whole && self.rank == Rank::Row;
        let mut ties = vec![if cuts_ties { self.limit } else { rows }; count];
        let kept = BooleanBuffer::collect_bool(rows, |row| {
            let (word, group) = (words[row], groups[row] as usize);
            let takes_tie = word == bounds[group] && ties[group] > 0;
            ties[group] -= usize::from(takes_tie);
            takes_tie || word < bounds[group]
        });
        Ok((kept.count_set_bits() <= rows / 2).then_some(kept))
    }

    async fn winners(
        self,
        sorter: &Arc<Sorter>,
        held: Vec<Held>,
        ranked: Option<SchemaRef>,
    ) -> Result<Vec<Rows>> {
        let ranks = self
            .ranks(sorter, held.iter().map(|it| &it.rows).collect())
            .await?;
        let schema = ranked.as_ref().unwrap_or(&sorter.input);
        let (width, mut next) = (sorter.input.fields().len(), 0);
        let winners = |held: Held| {
            let (ranks, output, mut start) = (ranks.clone(), schema.clone(), next);
            next += held.rows.rows;
            let batches = stream::iter(held.rows.all).map(move |(batch, _)| {
                let ranks = ranks[start..][..batch.num_rows()].iter();
                start += batch.num_rows();
                self.won(
                    &batch,
                    ranks.map(|it| it.load(Relaxed).into()).collect(),
                    width,
                    &output,
                )
            });
            while_holding(stream_of(schema.clone(), batches), held.account)
        };
        Ok(held.into_iter().map(winners).collect())
    }

    /// The first `width` columns of the winners, and their `ranks` if `schema` has room for those.
    fn won(
        self,
        batch: &RecordBatch,
        ranks: Vec<u64>,
        width: usize,
        schema: &SchemaRef,
    ) -> Result<RecordBatch> {
        let ranks = UInt64Array::from(ranks);
        let won = BooleanArray::from_unary(&ranks, |rank| (1..=self.limit as u64).contains(&rank));
        let mut columns = batch.columns()[..width].to_vec();
        columns.extend((schema.fields().len() > width).then(|| Arc::new(ranks) as _));
        let batch = batch_of(schema, columns, batch.num_rows())?;
        Ok(filter_record_batch(&batch, &won)?)
    }

    /// The rank of each row, or 0 for a loser.
    async fn ranks(
        self,
        sorter: &Arc<Sorter>,
        inputs: Vec<&Batches>,
    ) -> Result<Arc<Vec<AtomicU32>>> {
        let (mut fields, mut order) = (Vec::new(), Vec::new());
        for (at, options) in &sorter.keys {
            let column = Column::new("key", fields.len());
            order.push(PhysicalSortExpr::new(Arc::new(column), *options));
            fields.push(sorter.schema.field(*at).clone());
        }
        fields.push(Field::new("row", DataType::UInt32, false));
        let (schema, mut keys) = (Arc::new(Schema::new(fields)), Batches::default());
        for (batch, _) in inputs.iter().flat_map(|it| &it.all) {
            let rows = keys.rows as u32..(keys.rows + batch.num_rows()) as u32;
            let rows: ArrayRef = Arc::new(UInt32Array::from_iter_values(rows));
            let columns = sorter.keys.iter().map(|key| batch.column(key.0).clone());
            let batch = RecordBatch::try_new(schema.clone(), columns.chain([rows]).collect())?;
            keys.push(batch.clone(), logical_size(&batch));
        }
        let account = sorter.budget.account("keys");
        account.grow(keys.bytes);
        let ranks = Arc::new((0..keys.rows).map(|_| AtomicU32::new(0)).collect_vec());
        let sorter = Sorter::new(&schema, &order, &sorter.context, &sorter.metrics)?;
        let (parts, shared) = (
            sorter.sorted_parts(keys, self.grouped).await?,
            ranks.clone(),
        );
        let ranking = sorter.in_parallel(parts, move |sorter, part| {
            let all = shared.clone();
            self.ranked(&sorter, part)
                .try_for_each(move |(batch, ranks)| {
                    let rows = batch.column(sorter.keys.len()).as_primitive::<UInt32Type>();
                    for (row, rank) in rows.values().iter().zip(ranks) {
                        if rank <= self.limit as u64 {
                            all[*row as usize].store(rank as u32, Relaxed);
                        }
                    }
                    std::future::ready(Ok(()))
                })
        });
        ranking.try_collect::<()>().await?;
        Ok(ranks)
    }

    /// Each batch of `sorted`, with the ranks of its rows.
    fn ranked(
        self,
        sorter: &Sorter,
        sorted: Rows,
    ) -> BoxStream<'static, Result<(RecordBatch, Vec<u64>)>> {
        let (mut ranker, mut last) = (Ranker::default(), None::<(Keys, Keys)>);
        let count = if self.rank == Rank::Row {
            self.grouped
        } else {
            sorter.keys.len()
        };
        let keys = sorter.keys[..count].to_vec();
        Box::pin(sorted.map(move |batch| {
            let batch = batch?;
            let keys = keys
                .iter()
                .map(|key| batch.column(key.0).clone())
                .collect_vec();
            let ((group, order), rows) = (keys.split_at(self.grouped), batch.num_rows());
            let (group, order) = (Keys::new(group, rows)?, Keys::new(order, rows)?);
            let partitions = changes(&group, last.as_ref().map(|it| &it.0));
            let peers = changes(&order, last.as_ref().map(|it| &it.1));
            if rows > 0 {
                last = Some((group, order));
            }
            Ok((batch, ranker.ranks(self.rank, &partitions, &peers)))
        }))
    }
}

/// The `n`th least word of each of `count` groups, or the greatest of all words if it has fewer.
fn nth_least(words: &[u64], groups: &[u32], count: usize, n: usize) -> Vec<u64> {
    let mut bounds = vec![u64::MAX; count];
    // Each group collects words below its bound, and lowers that whenever it has twice too many.
    let mut least = vec![Vec::new(); if n == 1 { 0 } else { count }];
    let lower = |least: &mut Vec<u64>, bound: &mut u64| {
        *bound = *least.select_nth_unstable(n - 1).1;
        least.truncate(n);
    };
    // Input that is in order, as by time, has its least words at one end.
    let is_falling = words.first() > words.last();
    for at in 0..words.len() {
        let at = if is_falling { words.len() - 1 - at } else { at };
        let (word, group) = (words[at], groups[at] as usize);
        if n == 1 {
            bounds[group] = bounds[group].min(word);
        } else if word < bounds[group] {
            least[group].push(word);
            if least[group].len() == 2 * n {
                lower(&mut least[group], &mut bounds[group]);
            }
        }
    }
    for (least, bound) in least.iter_mut().zip(&mut bounds) {
        if least.len() >= n {
            lower(least, bound);
        }
    }
    bounds
}
