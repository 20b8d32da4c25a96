//! An external sort on all cores. Rows that fit are sorted by [`ranges`]; otherwise as many as fit
//! are sorted at a time, and the runs are merged from disk.

mod exec;
mod few_values;
mod normalized;
mod plan;
mod ranges;
mod reread;
mod runs;
#[cfg(test)]
pub(super) mod tests;
mod top;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::compute::{SortColumn, SortOptions};
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{LexOrdering, PhysicalExprRef, PhysicalSortExpr};
use futures::future::try_join_all;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::streams::{Later, chained, spawn};
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, SpilledRows, logical_size, stream_of};
use crate::metrics::OperatorMetrics;
use crate::sql;
pub(crate) use normalized::{bits, eight_bytes, key_prefixes, sort_indices};
pub(super) use plan::with_own_sorts;
use ranges::Batches;
pub(crate) use runs::Runs;

/// The rows of all `inputs`, of which there is at least one, in `order`. Each is read on its own task.
pub(crate) fn sort_together(
    inputs: Vec<Rows>,
    order: &[PhysicalSortExpr],
    context: &Arc<TaskContext>,
    metrics: &OperatorMetrics,
) -> Result<Rows> {
    let schema = inputs[0].schema();
    let parts = Sorter::new(&schema, order, context, metrics)?.sort(inputs, 0);
    Ok(chained(schema, parts))
}

struct Sorter {
    /// The input's columns, and then the keys that are computed. So each key is computed only once.
    schema: SchemaRef,
    input: SchemaRef,
    computed: Vec<PhysicalExprRef>,
    keys: Vec<(usize, SortOptions)>,
    /// About how many bytes one core works on at a time.
    range_bytes: usize,
    budget: Budget,
    context: Arc<TaskContext>,
    metrics: OperatorMetrics,
}

/// As many rows of an input as there is room for.
struct Held {
    rows: Batches,
    account: MemoryReservation,
    rest: Option<Rows>,
}

impl Sorter {
    fn new(
        input: &SchemaRef,
        order: &[PhysicalSortExpr],
        context: &Arc<TaskContext>,
        metrics: &OperatorMetrics,
    ) -> Result<Arc<Self>> {
        let (mut fields, mut computed, mut keys) =
            (input.fields().to_vec(), Vec::new(), Vec::new());
        for PhysicalSortExpr { expr, options } in order {
            let column = expr.downcast_ref().map(Column::index);
            keys.push((column.unwrap_or(fields.len()), *options));
            if column.is_none() {
                fields.push(Field::new("key", expr.data_type(input)?, true).into());
                computed.push(sql::compile(expr)?);
            }
        }
        let budget = Budget::of(context, metrics);
        let threads = context.session_config().target_partitions();
        Ok(Arc::new(Self {
            schema: Schema::new_with_metadata(fields, input.metadata().clone()).into(),
            input: input.clone(),
            computed,
            keys,
            range_bytes: (budget.limit() / 32 / threads).clamp(64 << 10, 16 << 20),
            budget,
            context: context.clone(),
            metrics: metrics.clone(),
        }))
    }

    /// The rows of `inputs` in order, as streams that follow each other and do their work when they
    /// are read. Rows that agree on the first `grouped` keys are in the same stream.
    fn sort(self: Arc<Self>, inputs: Vec<Rows>, grouped: usize) -> Later<Vec<Rows>> {
        Box::pin(async move {
            let inputs = inputs.into_iter().map(|it| self.with_keys(it)).collect();
            let parts = self.sort_with_keys(inputs, grouped).await?;
            Ok(parts.into_iter().map(|it| self.without_keys(it)).collect())
        })
    }

    async fn sort_with_keys(
        self: &Arc<Self>,
        inputs: Vec<Rows>,
        grouped: usize,
    ) -> Result<Vec<Rows>> {
        let reading = inputs
            .into_iter()
            .map(|it| self.spawn(self.clone().read(it)));
        let (mut rows, mut accounts, mut runs) = (Batches::default(), Vec::new(), Runs::default());
        for (held, spilled) in try_join_all(reading.collect_vec()).await? {
            rows.append(held.rows);
            accounts.push(held.account);
            spilled.into_iter().for_each(|run| runs.push(run));
        }
        if runs.is_empty() {
            let accounts = Arc::new(accounts);
            let parts = self.sorted_parts(rows, grouped).await?.into_iter();
            return Ok(parts
                .map(|it| while_holding(it, accounts.clone()))
                .collect());
        }
        runs.push(self.budget.spill(self.sorted(rows, 2)).await?);
        drop(accounts);
        let order = self.keys.iter().map(|(at, options)| {
            let column = Column::new(self.schema.field(*at).name(), *at);
            PhysicalSortExpr::new(Arc::new(column), *options)
        });
        let order = LexOrdering::new(order).ok_or_else(|| internal_datafusion_err!("no keys"))?;
        Ok(vec![runs.merge(&order, &self.context, &self.budget).await?])
    }

    async fn sorted_parts(self: &Arc<Self>, rows: Batches, grouped: usize) -> Result<Vec<Rows>> {
        let parts = self.split(rows, grouped).await?;
        // While other cores have parts of their own, only a part far beyond the cache is split again.
        let ranges = if parts.len() > 1 { 16 } else { 2 };
        Ok((parts.into_iter().map(|it| self.sorted(it, ranges))).collect())
    }

    /// The last rows of `input`, and the others as sorted runs.
    async fn read(self: Arc<Self>, mut input: Rows) -> Result<(Held, Vec<SpilledRows>)> {
        let mut runs = Vec::new();
        loop {
            let mut held = self.hold(input).await?;
            let Some(rest) = held.rest.take() else {
                return Ok((held, runs));
            };
            runs.push(self.budget.spill(self.sorted(held.rows, 2)).await?);
            input = rest;
        }
    }

    async fn hold(&self, mut input: Rows) -> Result<Held> {
        let (mut rows, account) = (Batches::default(), self.budget.account("sort"));
        let (mut buffers, mut rest) = (RecordBatchMemoryCounter::new(), None);
        while let Some(batch) = input.try_next().await? {
            // Rows are freed as they are split, but a large range is copied before its chunks are.
            let bytes = logical_size(&batch);
            let needed = buffers.count_batch(&batch).max(bytes) + bytes / 2 + 8 * batch.num_rows();
            let fits = self.budget.charge(&account, needed);
            rows.push(batch, bytes);
            // A small slice of a large buffer is charged for all of it.
            if !fits && rows.bytes >= self.range_bytes || rows.rows >= 1 << 31 {
                rest = Some(input);
                break;
            }
        }
        Ok(Held {
            rows,
            account,
            rest,
        })
    }

    fn with_keys(self: &Arc<Self>, rows: Rows) -> Rows {
        if self.computed.is_empty() {
            return rows;
        }
        let this = self.clone();
        let batches = rows.map(move |batch| {
            let batch = batch?;
            let mut columns = batch.columns().to_vec();
            for key in &this.computed {
                columns.push(key.evaluate(&batch)?.into_array(batch.num_rows())?);
            }
            Ok(RecordBatch::try_new(this.schema.clone(), columns)?)
        });
        stream_of(self.schema.clone(), batches)
    }

    fn without_keys(&self, rows: Rows) -> Rows {
        if self.computed.is_empty() {
            return rows;
        }
        let columns = (0..self.input.fields().len()).collect_vec();
        let batches = rows.map(move |batch| Ok(batch?.project(&columns)?));
        stream_of(self.input.clone(), batches)
    }

    /// The values of the first keys, with their directions.
    fn sort_columns(&self, values: Vec<ArrayRef>) -> Vec<SortColumn> {
        let column = |(values, key): (_, &(_, SortOptions))| SortColumn {
            values,
            options: Some(key.1),
        };
        values.into_iter().zip(&self.keys).map(column).collect()
    }

    fn batch_rows(&self) -> usize {
        self.context.session_config().batch_size()
    }

    /// Starts `work` as a task whose time is the sort's.
    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Later<T> {
        spawn(&self.metrics, Box::pin(work))
    }

    /// What `work` makes of each item, in order. It runs a little ahead of the reader, on all cores.
    fn in_parallel<I: Send + 'static, T: Send + 'static, F>(
        self: &Arc<Self>,
        items: Vec<I>,
        work: impl Fn(Arc<Self>, I) -> F + Send + 'static,
    ) -> BoxStream<'static, Result<T>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (this, threads) = (
            self.clone(),
            self.context.session_config().target_partitions(),
        );
        let tasks = stream::iter(items).map(move |item| this.spawn(work(this.clone(), item)));
        Box::pin(tasks.buffered(2 * threads))
    }
}
