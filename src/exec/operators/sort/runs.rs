//! Merges sorted runs from disk.

use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use futures::StreamExt;
use itertools::Itertools;

use crate::arrays::compact_batch;
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, SpilledRows, stream_of};
use crate::exec::operators::feed::unlimited;

/// Rows on disk, each run of which is in order.
#[derive(Debug, Default)]
pub(crate) struct Runs(Vec<SpilledRows>);

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, run: SpilledRows) {
        self.0.push(run);
    }

    /// All rows in order, and ties in the order of their runs. If a batch of each run does not fit,
    /// some neighbours are merged first.
    pub async fn merge(
        mut self,
        order: &LexOrdering,
        context: &TaskContext,
        budget: &Budget,
    ) -> Result<Rows> {
        let mut next = 0;
        loop {
            let largest = self
                .0
                .iter()
                .map(|run| run.largest_batch)
                .max()
                .unwrap_or(0);
            // A run has one batch in the merge, its keys, and one that is being read.
            let each = 3 * largest;
            let fan_in = (budget.share() / each.max(1)).max(4);
            let count = match self.0.len() {
                all if all <= fan_in => all,
                all => fan_in.min(all - fan_in + 1),
            };
            let account = budget.account("runs");
            account.grow(count * each);
            let first = if next + count <= self.0.len() {
                next
            } else {
                0
            };
            let runs = self.0.drain(first..first + count).collect_vec();
            let merged = while_holding(merge(&runs, largest, order, context)?, account);
            if self.is_empty() {
                return Ok(merged);
            }
            self.0.insert(first, budget.spill(merged).await?);
            next = first + 1;
        }
    }
}

/// The rows of `runs` in `order`, in batches of a few times `bytes` at most.
fn merge(
    runs: &[SpilledRows],
    bytes: usize,
    order: &LexOrdering,
    context: &TaskContext,
) -> Result<Rows> {
    let widest = runs.iter().map(|run| run.bytes / run.rows.max(1)).max();
    let rows = 4 * bytes / widest.unwrap_or(0).max(1);
    let inputs = runs.iter().map(SpilledRows::read).collect_vec();
    let schema = inputs[0].schema();
    let merged = StreamingMergeBuilder::new()
        .with_schema(schema.clone())
        .with_streams(inputs)
        .with_expressions(order)
        .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
        .with_batch_size(rows.clamp(1, context.session_config().batch_size()))
        .with_reservation(MemoryConsumer::new("merge").register(unlimited(context).memory_pool()))
        .with_round_robin_tie_breaker(false)
        .build()?;
    // Otherwise each batch would keep a batch of every run alive.
    let compacted = merged.map(|batch| Ok(compact_batch(&batch?)?));
    Ok(stream_of(schema, compacted))
}
