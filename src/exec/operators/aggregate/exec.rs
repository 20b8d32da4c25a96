//! The plan node, which runs both steps and the exchange of rows between them.

use std::fmt;
use std::sync::Arc;

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext, async_try_stream};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode, AggregateOutputMode};
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use itertools::Itertools;
use parking_lot::Mutex;

use super::finish::FinalAggregate;
use super::input::Input;
use super::partial::PartialAggregate;
use super::table::RAW;
use crate::exec::memory::{Budget, stream_of};
use crate::exec::operators::columns::{batch_of, slices};
use crate::exec::operators::feed::Plan;
use crate::exec::operators::radix::{Part, RadixWriter};
use crate::exec::operators::streams::{Later, OnceAsync, flattened, spawn};
use crate::metrics::{self, OperatorMetrics};

/// The parts of each output, which it takes when it starts.
type Outputs = Mutex<Vec<Vec<Part>>>;

pub(super) struct RadixAggregateExec {
    /// The first of the aggregates that it stands for, and the mode of the last. They may be one.
    first: Arc<AggregateExec>,
    mode: AggregateMode,
    properties: Arc<PlanProperties>,
    child: Plan,
    input: Arc<Input>,
    /// Whether each partition of the output draws on all of the input's, and not only on its own.
    exchanges: bool,
    exchange: OnceAsync<Outputs>,
    metrics: OperatorMetrics,
}

impl RadixAggregateExec {
    pub fn new(
        first: &AggregateExec,
        last: &AggregateExec,
        child: Plan,
        input: Input,
        exchanges: bool,
    ) -> Self {
        let mut unordered = last.properties().eq_properties.clone();
        unordered.clear_orderings();
        Self {
            first: Arc::new(first.clone()),
            mode: *last.mode(),
            properties: Arc::new(last.cache().clone().with_eq_properties(unordered)),
            child,
            input: Arc::new(input),
            exchanges,
            exchange: OnceAsync::default(),
            metrics: OperatorMetrics::default(),
        }
    }
}

/// What the partitions of one execution have in common.
#[derive(Clone)]
struct Work {
    input: Arc<Input>,
    last: FinalAggregate,
    metrics: OperatorMetrics,
}

impl Work {
    fn partial(&self) -> Result<PartialAggregate> {
        PartialAggregate::new(&self.input.aggregation, &self.input.sets, &self.last.budget)
    }

    /// Reads all of `rows`. What the first step does not keep goes to `writer`.
    async fn read(&self, mut rows: Rows, writer: &mut RadixWriter) -> Result<PartialAggregate> {
        let mut partial = self.partial()?;
        while let Some(batch) = rows.try_next().await? {
            let batch = self.input.evaluate(&batch)?;
            partial.push(self.input.layout, batch, &mut |at, it| writer.push(at, it))?;
        }
        Ok(partial)
    }

    fn partition_one(self, rows: Rows, mut writer: RadixWriter) -> Later<()> {
        Box::pin(async move {
            let partial = self.read(rows, &mut writer).await?;
            partial.finish(&mut |at, it| writer.push(at, it))?;
            writer.finish()
        })
    }

    fn partition_all(
        self,
        child: Plan,
        context: Arc<TaskContext>,
        outputs: usize,
    ) -> Later<Outputs> {
        Box::pin(async move {
            let (partitions, mut tasks) = (self.last.partitions(outputs, 0), Vec::new());
            for number in 0..child.properties().partitioning.partition_count() {
                let rows = metrics::input(child.execute(number, context.clone())?);
                let work = self.clone().partition_one(rows, partitions.writer(number));
                tasks.push(spawn(&self.metrics, work));
            }
            futures::future::try_join_all(tasks).await?;
            partitions.finish().map(Mutex::new)
        })
    }

    /// The results for `rows` alone.
    fn results(self, rows: Rows) -> Later<Rows> {
        Box::pin(async move {
            let partitions = self.last.partitions(1, 0);
            let mut writer = partitions.writer(0);
            let partial = self.read(rows, &mut writer).await?;
            if partial.is_complete() {
                let results = partial.evaluate()?;
                let (schema, batches) = (results.schema(), slices(results, self.last.batch_rows));
                return Ok(stream_of(schema, futures::stream::iter(batches).map(Ok)));
            }
            partial.finish(&mut |at, it| writer.push(at, it))?;
            writer.finish()?;
            Ok(self.last.results(partitions.finish()?.concat()))
        })
    }

    /// The first step alone, for a final aggregate elsewhere.
    fn states(self, mut rows: Rows) -> Rows {
        let schema = self.input.aggregation.output.clone();
        let batches = async_try_stream(move |mut output| async move {
            let (aggregation, mut open) = (&self.input.aggregation, Some(self.partial()?));
            while let Some(mut partial) = open.take() {
                let (next, mut ready) = (rows.try_next().await?, Vec::new());
                let mut sink = |layout, batch| {
                    ready.push((layout, batch));
                    Ok(())
                };
                match next {
                    Some(batch) => {
                        partial.push(RAW, self.input.evaluate(&batch)?, &mut sink)?;
                        open = Some(partial);
                    }
                    None => partial.finish(&mut sink)?,
                }
                for (layout, mut batch) in ready {
                    if layout == RAW {
                        batch = aggregation.row_states(&batch)?;
                    }
                    let (_, columns, count) = batch.into_parts();
                    let states = batch_of(&aggregation.output, columns, count)?;
                    for batch in slices(states, self.last.batch_rows) {
                        output.emit(batch).await;
                    }
                }
            }
            Ok(())
        });
        stream_of(schema, batches)
    }
}

impl fmt::Debug for RadixAggregateExec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fmt_as(DisplayFormatType::Default, f)
    }
}

impl DisplayAs for RadixAggregateExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let keys = self.first.group_expr().expr().iter().map(|(key, _)| key);
        let calls = self.first.aggr_expr().iter().map(|call| call.name());
        let (name, mode) = (self.name(), self.mode);
        let (keys, calls) = (keys.format(", "), calls.format(", "));
        write!(f, "{name}: mode={mode:?}, gby=[{keys}], aggr=[{calls}]")
    }
}

impl ExecutionPlan for RadixAggregateExec {
    fn name(&self) -> &str {
        "RadixAggregateExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.child]
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.first.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            first: self.first.clone(),
            mode: self.mode,
            properties: self.properties.clone(),
            child: children.swap_remove(0),
            input: self.input.clone(),
            exchanges: self.exchanges,
            exchange: OnceAsync::default(),
            metrics: OperatorMetrics::default(),
        }))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.set.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<Rows> {
        let work = Work {
            input: self.input.clone(),
            last: FinalAggregate {
                aggregation: self.input.aggregation.clone(),
                budget: Budget::of(&context, &self.metrics),
                batch_rows: context.session_config().batch_size(),
                cores: context.session_config().target_partitions(),
            },
            metrics: self.metrics.clone(),
        };
        let rows = if self.exchanges {
            let outputs = self.properties.partitioning.partition_count();
            let start = || Ok((work.clone()).partition_all(self.child.clone(), context, outputs));
            let own = self.exchange.get(outputs, start)?.map_ok(move |outputs| {
                let parts = std::mem::take(&mut outputs.lock()[partition]);
                work.last.results(parts)
            });
            flattened(self.schema(), Box::pin(own))
        } else {
            let rows = metrics::input(self.child.execute(partition, context)?);
            match self.mode.output_mode() {
                AggregateOutputMode::Partial => work.states(rows),
                AggregateOutputMode::Final => flattened(self.schema(), work.results(rows)),
            }
        };
        Ok(self.metrics.counted(self.metrics.timed_stream(rows)))
    }
}
