//! An external sort: as many rows as fit are sorted at a time, and the runs are merged from disk.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::common::spawn_buffered;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::streaming_merge::StreamingMergeBuilder;
use futures::TryStreamExt;
use itertools::Itertools;

use super::feed::{StreamSourceExec, unlimited};
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, SpilledRows, stream_of};
use crate::metrics::OperatorMetrics;

/// `input` in `order`.
pub(super) fn sort(
    mut input: Rows,
    order: LexOrdering,
    context: &Arc<TaskContext>,
    metrics: &OperatorMetrics,
) -> Rows {
    let (schema, context) = (input.schema(), context.clone());
    let budget = Budget::of(&context, metrics);
    let sorted = async move {
        let mut runs = Runs::default();
        loop {
            let (mut held, is_all) = budget.hold(&mut input).await?;
            let sorter = SortExec::new(order.clone(), StreamSourceExec::of(held.take()));
            let sorted = while_holding(sorter.execute(0, unlimited(&context))?, held);
            if is_all && runs.is_empty() {
                return Ok(sorted);
            }
            runs.push(budget.spill(sorted).await?);
            if is_all {
                drop(input);
                return runs.merge(&order, &context, &budget).await;
            }
        }
    };
    stream_of(schema, futures::stream::once(sorted).try_flatten())
}

/// The rows of all `inputs`, of which there is at least one, in `order`. Each is sorted on its own task.
pub(crate) fn sort_together(
    inputs: Vec<Rows>,
    order: &LexOrdering,
    context: &Arc<TaskContext>,
    metrics: &OperatorMetrics,
) -> Result<Rows> {
    let sorted = |input| {
        let sorted = sort(input, order.clone(), context, metrics);
        spawn_buffered(metrics.timed_stream(sorted), 1)
    };
    merge(inputs.into_iter().map(sorted).collect(), order, context)
}

fn merge(inputs: Vec<Rows>, order: &LexOrdering, context: &TaskContext) -> Result<Rows> {
    StreamingMergeBuilder::new()
        .with_schema(inputs[0].schema())
        .with_streams(inputs)
        .with_expressions(order)
        .with_metrics(BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0))
        .with_batch_size(context.session_config().batch_size())
        .with_reservation(MemoryConsumer::new("merge").register(unlimited(context).memory_pool()))
        .with_round_robin_tie_breaker(false)
        .build()
}

/// Rows on disk, each run of which is in order.
#[derive(Debug, Default)]
pub(crate) struct Runs(VecDeque<SpilledRows>);

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, run: SpilledRows) {
        self.0.push_back(run);
    }

    /// All rows in order. If a batch of each run does not fit, some runs are merged first.
    pub async fn merge(
        mut self,
        order: &LexOrdering,
        context: &TaskContext,
        budget: &Budget,
    ) -> Result<Rows> {
        loop {
            // A run has one batch in the merge, its keys, and one that is being read.
            let each = 3 * self
                .0
                .iter()
                .map(|run| run.largest_batch)
                .max()
                .unwrap_or(0);
            let fan_in = (budget.share() / each.max(1)).max(4);
            let count = match self.0.len() {
                all if all <= fan_in => all,
                all => fan_in.min(all - fan_in + 1),
            };
            let account = budget.account("runs");
            account.grow(count * each);
            let inputs = self.0.drain(..count).map(|run| run.read()).collect_vec();
            let merged = while_holding(merge(inputs, order, context)?, account);
            if self.is_empty() {
                return Ok(merged);
            }
            self.push(budget.spill(merged).await?);
        }
    }
}
