//! Holds rows in memory while there is room, and puts them on disk when there is none.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext};
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, StreamExt, TryStreamExt};

use super::pool::has_room;
use super::spill::{SpillWriter, SpilledRows};
use crate::arrays::{bytes_of, compact_if_sparse};
use crate::metrics::OperatorMetrics;

/// What a hash table or a sort needs for each row, beside a copy of it.
const ROW_OVERHEAD: usize = 40;

/// The bytes that a batch's own rows take, however large the buffers that it shares.
pub(crate) fn logical_size(batch: &RecordBatch) -> usize {
    bytes_of(batch.columns())
}

pub(crate) fn stream_of(
    schema: SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> Rows {
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}

/// The memory limit and spill folder of a session.
#[derive(Debug, Clone)]
pub(crate) struct Budget {
    runtime: Arc<RuntimeEnv>,
    /// Where spills are counted, if anywhere.
    spills: Option<SpillMetrics>,
}

impl Budget {
    pub fn new(runtime: &Arc<RuntimeEnv>) -> Self {
        Self {
            runtime: runtime.clone(),
            spills: None,
        }
    }

    /// The budget of an operator that runs in `context`.
    pub fn of(context: &TaskContext, metrics: &OperatorMetrics) -> Self {
        Self::new(&context.runtime_env()).with_metrics(metrics)
    }

    /// The same budget, with its spills counted in `metrics`.
    pub fn with_metrics(self, metrics: &OperatorMetrics) -> Self {
        let spills = Some(metrics.spills.clone());
        Self { spills, ..self }
    }

    pub fn limit(&self) -> usize {
        match self.runtime.memory_pool.memory_limit() {
            MemoryLimit::Finite(bytes) => bytes,
            _ => usize::MAX,
        }
    }

    /// A reservation for work that can spill. Growing it never fails a run.
    pub fn account(&self, name: &str) -> MemoryReservation {
        let consumer = MemoryConsumer::new(name).with_can_spill(true);
        consumer.register(&self.runtime.memory_pool)
    }

    /// A reservation for work that cannot spill. Its `try_grow` fails with an error that starts with `what`.
    pub(in crate::exec) fn pinned(&self, what: &str) -> MemoryReservation {
        MemoryConsumer::new(what).register(&self.runtime.memory_pool)
    }

    /// The most that one operator could reserve now.
    pub(in crate::exec) fn share(&self) -> usize {
        let free = (self.limit()).saturating_sub(self.runtime.memory_pool.reserved());
        (free / 2).max(self.least())
    }

    /// What each operator may hold however short memory is, so that it always makes progress.
    pub(in crate::exec) fn least(&self) -> usize {
        (self.limit() / 64).max(64 << 10)
    }

    /// Adds `bytes` to `account`, and tells whether it is still within its share.
    pub fn charge(&self, account: &MemoryReservation, bytes: usize) -> bool {
        let (held, own) = (self.runtime.memory_pool.reserved(), account.size());
        account.grow(bytes);
        has_room(self.limit(), held, own, bytes) || own + bytes <= self.least()
    }

    /// Adds `bytes` to `account` if they can stay in memory while other work needs its own.
    pub fn try_keep(&self, account: &MemoryReservation, bytes: usize) -> bool {
        let fits = self.runtime.memory_pool.reserved() + bytes <= self.limit() / 3
            || account.size() + bytes <= self.least();
        fits.then(|| account.grow(bytes)).is_some()
    }

    /// Reads as much of `input` as there is room to work on, and tells whether that is all of it.
    pub(in crate::exec) async fn hold(&self, input: &mut Rows) -> Result<(BufferedRows, bool)> {
        let (mut held, mut bytes) = (BufferedRows::new(self, input.schema()), 0);
        let mut buffers = RecordBatchMemoryCounter::new();
        while let Some(batch) = input.try_next().await? {
            let batch = compact_if_sparse(&batch)?;
            let work = logical_size(&batch) + ROW_OVERHEAD * batch.num_rows();
            let fits = self.charge(&held.account, buffers.count_batch(&batch) + work);
            bytes += work;
            held.batches.push(batch);
            // A small slice of a large buffer is charged for all of it.
            if !fits && bytes >= self.least() {
                return Ok((held, false));
            }
        }
        Ok((held, true))
    }

    /// All of `input`: its first rows in memory, and any that there is no room to keep on disk.
    pub async fn keep(&self, mut input: Rows) -> Result<(BufferedRows, Option<SpilledRows>)> {
        let mut held = BufferedRows::new(self, input.schema());
        let mut buffers = RecordBatchMemoryCounter::new();
        while let Some(batch) = input.try_next().await? {
            if !self.try_keep(&held.account, buffers.count_batch(&batch)) {
                let rest = futures::stream::iter([Ok(batch)]).chain(input);
                let rest = self.spill(stream_of(held.schema.clone(), rest)).await?;
                return Ok((held, Some(rest)));
            }
            held.batches.push(batch);
        }
        Ok((held, None))
    }

    /// Puts all of `input` on disk.
    pub async fn spill(&self, mut input: Rows) -> Result<SpilledRows> {
        let mut file = SpillWriter::new(self, input.schema())?;
        while let Some(batch) = input.try_next().await? {
            file.write(&batch)?;
        }
        file.finish()
    }

    /// What makes the spill files for rows of `schema`.
    pub(super) fn spill_manager(&self, schema: SchemaRef) -> SpillManager {
        let unread = || SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        let metrics = self.spills.clone().unwrap_or_else(unread);
        SpillManager::new(self.runtime.clone(), metrics, schema)
    }
}

/// Rows in memory. They count against the limit for as long as `account` lives.
#[derive(Debug)]
pub(crate) struct BufferedRows {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    pub account: MemoryReservation,
}

impl BufferedRows {
    fn new(budget: &Budget, schema: SchemaRef) -> Self {
        Self {
            schema,
            batches: Vec::new(),
            account: budget.account("rows"),
        }
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// The rows, each batch of which is freed once it has been read. The account stays.
    pub(in crate::exec) fn take(&mut self) -> Rows {
        let batches = std::mem::take(&mut self.batches);
        stream_of(self.schema.clone(), futures::stream::iter(batches).map(Ok))
    }

    /// The rows, then `rest`. They stop counting as soon as they have been read.
    pub fn followed_by(mut self, rest: Rows) -> Rows {
        let first = self.take();
        stream_of(rest.schema(), while_holding(first, self).chain(rest))
    }
}

/// `rows`, with `guard` kept until they end.
pub(crate) fn while_holding(rows: Rows, guard: impl Send + 'static) -> Rows {
    let schema = rows.schema();
    let batches = futures::stream::unfold((rows, guard), |(mut rows, guard)| async {
        Some((rows.next().await?, (rows, guard)))
    });
    stream_of(schema, batches.fuse())
}
