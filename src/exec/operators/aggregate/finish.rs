//! The last step: aggregates each part of the partitioned rows in a table of its own.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::UInt32Type;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::accumulator::Distinct;
use super::table::{Aggregation, Table};
use crate::exec::memory::{Budget, stream_of};
use crate::exec::operators::columns::slices;
use crate::exec::operators::radix::{Part, RadixPartitions};

/// A smaller table is never given up.
const LEAST_BYTES: usize = 1 << 20;
/// A part with more rows has large groups, whose distinct values are partitioned in their turn.
const MANY_ROWS: usize = 1 << 20;
/// Keys that are still together after so many splits have the same hash.
const MOST_SPLITS: u64 = 8;

#[derive(Clone)]
pub(super) struct FinalAggregate {
    pub aggregation: Arc<Aggregation>,
    pub budget: Budget,
    pub batch_rows: usize,
    pub cores: usize,
}

impl FinalAggregate {
    pub fn partitions(&self, outputs: usize, seed: u64) -> Arc<RadixPartitions> {
        let Aggregation { schemas, keys, .. } = self.aggregation.as_ref();
        RadixPartitions::new(&self.budget, schemas.clone(), *keys, outputs, seed)
    }

    pub fn results(self, parts: Vec<Part>) -> Rows {
        let schema = self.aggregation.output.clone();
        let batches = async_try_stream(move |mut output| async move {
            let mut parts = parts.into_iter().rev().map(|it| (it, 0)).collect_vec();
            while let Some((part, splits)) = parts.pop() {
                if part.rows == 0 {
                    continue;
                }
                let has_distinct = self.aggregation.has_distinct();
                let (defers, may_split) =
                    (has_distinct && part.rows > MANY_ROWS, splits < MOST_SPLITS);
                let mut results = self.attempt(&part, defers, may_split).await?;
                if results.is_none() && has_distinct && !defers {
                    results = self.attempt(&part, true, may_split).await?;
                }
                let Some(results) = results else {
                    let smaller = self.split(part, splits + 1).await?;
                    parts.extend(smaller.into_iter().map(|it| (it, splits + 1)));
                    continue;
                };
                drop(part);
                for batch in slices(results, self.batch_rows) {
                    output.emit(batch).await;
                }
                tokio::task::consume_budget().await;
            }
            Ok(())
        });
        stream_of(schema, batches)
    }

    async fn split(&self, part: Part, seed: u64) -> Result<Vec<Part>> {
        let partitions = self.partitions(1, seed);
        let (mut writer, mut batches) = (partitions.writer(0), part.read());
        while let Some((layout, batch)) = batches.try_next().await? {
            writer.push(layout, batch)?;
        }
        writer.finish()?;
        Ok(partitions.finish()?.concat())
    }

    /// The results for `part`, or `None` if they do not fit in memory and there is another way.
    async fn attempt(
        &self,
        part: &Part,
        defers: bool,
        may_split: bool,
    ) -> Result<Option<RecordBatch>> {
        let mut table = Table::last(&self.aggregation)?;
        let mut deferred = Vec::new();
        for distinct in distincts(&mut table).filter(|_| defers) {
            let pairs = self.over_pairs(distinct);
            let partitions = pairs.partitions(self.cores, 0);
            distinct.deferred = Some(partitions.writer(0));
            deferred.push((pairs, partitions));
        }
        let (account, pinned) = (
            self.budget.account("an aggregate"),
            self.budget.pinned("an aggregate"),
        );
        let mut batches = part.read();
        while let Some((layout, batch)) = batches.try_next().await? {
            table.add(layout, &batch)?;
            let bytes = table.size();
            account.free();
            pinned.free();
            // Giving the results takes about as much again.
            if self.budget.charge(&account, 2 * bytes) || bytes < LEAST_BYTES {
                continue;
            }
            if may_split && table.len() > 1 || !defers && self.aggregation.has_distinct() {
                return Ok(None);
            }
            if self.aggregation.keys > 0 {
                account.resize(bytes);
                pinned.try_grow(bytes)?;
            }
        }
        for (distinct, (pairs, partitions)) in distincts(&mut table).zip(deferred) {
            pairs.settle(distinct, &partitions).await?;
        }
        table.evaluate().map(Some)
    }

    /// An aggregate that gives each of the pairs of `distinct` once.
    fn over_pairs(&self, distinct: &Distinct) -> Self {
        let aggregation = Aggregation {
            keys: 2,
            calls: Vec::new(),
            schemas: vec![distinct.pairs.clone()],
            output: distinct.needed.clone(),
        };
        Self {
            aggregation: Arc::new(aggregation),
            ..self.clone()
        }
    }

    /// Gives `distinct` the pairs that it has put into `partitions`, made distinct on all cores.
    fn settle<'a>(
        self,
        distinct: &'a mut Distinct,
        partitions: &'a RadixPartitions,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if let Some(writer) = distinct.deferred.take() {
                writer.finish()?;
            }
            let mut all = RecordBatchReceiverStream::builder(distinct.needed.clone(), 16);
            for parts in partitions.finish()? {
                let (mut pairs, sender) = (self.clone().results(parts), all.tx());
                all.spawn(async move {
                    while let Some(batch) = pairs.try_next().await?
                        && sender.send(Ok(batch)).await.is_ok()
                    {}
                    Ok(())
                });
            }
            let mut all = all.build();
            while let Some(pairs) = all.try_next().await? {
                let groups = pairs.column(0).as_primitive::<UInt32Type>().values();
                let groups = groups.iter().map(|it| *it as usize).collect_vec();
                let values = pairs.column(pairs.num_columns() - 1);
                distinct.add_new(values.clone(), &groups)?;
            }
            Ok(())
        })
    }
}

fn distincts(table: &mut Table) -> impl Iterator<Item = &mut Distinct> {
    (table.accumulators.iter_mut()).filter_map(|it| it.as_distinct())
}
