//! Holds rows in memory while there is room, and puts them on disk when there is none.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::interleave_record_batch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::utils::memory::RecordBatchMemoryCounter;
use datafusion::error::Result;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryLimit, MemoryReservation};
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::execution::{SendableRecordBatchStream as Rows, SpillFile, TaskContext};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::SpillManager;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, StreamExt, TryStreamExt};
use itertools::Itertools;

use super::pool::has_room;
use super::views::compact;
use crate::metrics::OperatorMetrics;

/// What a hash table or a sort needs for each row, beside a copy of it.
const ROW_OVERHEAD: usize = 40;
/// The parts into which rows are split at a time.
const FAN_OUT: usize = 32;

/// The bytes that a batch's own rows take, however large the buffers that it shares.
pub(crate) fn logical_size(batch: &RecordBatch) -> usize {
    let size = |column: &ArrayRef| match column.as_string_view_opt() {
        Some(text) => 16 * text.len() + text.total_buffer_bytes_used(),
        None => match column.data_type().primitive_width() {
            Some(width) => width * column.len(),
            None => (column.to_data().get_slice_memory_size())
                .unwrap_or_else(|_| column.get_array_memory_size()),
        },
    };
    batch.columns().iter().map(size).sum()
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
        (self
            .limit()
            .saturating_sub(self.runtime.memory_pool.reserved())
            / 2)
        .max(self.least())
    }

    /// What each operator may hold however short memory is, so that it always makes progress.
    fn least(&self) -> usize {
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
            let batch = compact(batch)?;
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
        let mut spilled = SpilledRows::new(self, input.schema());
        let mut file = spilled.files.create_in_progress_file("spilling")?;
        while let Some(batch) = input.try_next().await? {
            for part in spilled.admit(self, &batch) {
                file.append_batch(&part)?;
            }
        }
        spilled.file = file.finish()?;
        Ok(spilled)
    }

    /// A file that takes batches as they come.
    pub(in crate::exec) fn spill_writer(&self, schema: SchemaRef) -> Result<SpillWriter> {
        let (budget, mut spilled) = (self.clone(), SpilledRows::new(self, schema));
        let mut file = spilled.files.create_in_progress_file("spilling")?;
        Ok(SpillWriter(Box::new(move |batch| {
            match batch {
                Some(batch) => {
                    for part in spilled.admit(&budget, batch) {
                        file.append_batch(&part)?;
                    }
                }
                None => spilled.file = file.finish()?,
            }
            Ok(spilled.clone())
        })))
    }

    /// Puts `input` on disk in parts, by the hash of `keys`. Each `seed` splits it in another way.
    pub(in crate::exec) async fn scatter(
        &self,
        mut input: Rows,
        keys: &[PhysicalExprRef],
        seed: u64,
    ) -> Result<Vec<SpilledRows>> {
        let mut parts = vec![SpilledRows::new(self, input.schema()); FAN_OUT];
        let files = parts
            .iter()
            .map(|part| part.files.create_in_progress_file("spilling"));
        let mut files = files.collect::<Result<Vec<_>>>()?;
        let (account, mut ended) = (self.account("scatter"), false);
        while !ended {
            // Enough rows at a time that each part gets a batch of some size.
            let (mut batches, mut picks) = (Vec::new(), vec![Vec::new(); FAN_OUT]);
            while !ended && account.size() < self.least().clamp(1 << 20, 8 << 20) {
                let Some(batch) = input.try_next().await? else {
                    ended = true;
                    continue;
                };
                account.grow(logical_size(&batch) + 16 * batch.num_rows());
                for (row, hash) in hash_keys(&batch, keys, seed)?.into_iter().enumerate() {
                    picks[(hash >> 32) as usize % FAN_OUT].push((batches.len(), row));
                }
                batches.push(batch);
            }
            let batches = batches.iter().collect_vec();
            for ((part, file), picks) in parts.iter_mut().zip(&mut files).zip(picks) {
                if picks.is_empty() {
                    continue;
                }
                let rows = match batches[0].num_columns() {
                    // A key can be a constant.
                    0 => no_columns(batches[0].schema(), picks.len())?,
                    _ => interleave_record_batch(&batches, &picks)?,
                };
                for batch in part.admit(self, &rows) {
                    file.append_batch(&batch)?;
                }
            }
            account.free();
        }
        for (part, file) in parts.iter_mut().zip(&mut files) {
            part.file = file.finish()?;
        }
        Ok(parts)
    }
}

fn no_columns(schema: SchemaRef, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        schema,
        Vec::new(),
        &options,
    )?)
}

/// Hashes whose high bits say nothing of the partition that a row is in.
pub(in crate::exec) fn hash_keys(
    batch: &RecordBatch,
    keys: &[PhysicalExprRef],
    seed: u64,
) -> Result<Vec<u64>> {
    let values = keys
        .iter()
        .map(|key| key.evaluate(batch)?.into_array(batch.num_rows()));
    let (values, mut hashes) = (
        values.collect::<Result<Vec<_>>>()?,
        vec![0; batch.num_rows()],
    );
    create_hashes(&values, &RandomState::with_seed(seed), &mut hashes)?;
    let mixed = |hash: u64| hash.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    Ok(hashes.into_iter().map(mixed).collect())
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

/// Appends a batch, or ends the file. DataFusion does not export the type of the file that it holds.
type Append = dyn FnMut(Option<&RecordBatch>) -> Result<SpilledRows> + Send;

pub(in crate::exec) struct SpillWriter(Box<Append>);

impl SpillWriter {
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.0(Some(batch)).map(drop)
    }

    pub fn finish(mut self) -> Result<SpilledRows> {
        self.0(None)
    }
}

/// Rows on disk, which are removed when the last clone and the last reader are dropped.
#[derive(Clone)]
pub(crate) struct SpilledRows {
    files: SpillManager,
    file: Option<Arc<dyn SpillFile>>,
    pub rows: usize,
    pub bytes: usize,
    pub(in crate::exec) largest_batch: usize,
}

impl SpilledRows {
    fn new(budget: &Budget, schema: SchemaRef) -> Self {
        let unread = || SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        let metrics = budget.spills.clone().unwrap_or_else(unread);
        Self {
            files: SpillManager::new(budget.runtime.clone(), metrics, schema),
            file: None,
            rows: 0,
            bytes: 0,
            largest_batch: 0,
        }
    }

    /// Counts `batch`, and slices it small enough that a merge can hold one slice from each of many files.
    fn admit(&mut self, budget: &Budget, batch: &RecordBatch) -> Vec<RecordBatch> {
        let (rows, bytes) = (batch.num_rows(), logical_size(batch));
        let most = (budget.limit() / 1024).clamp(64 << 10, 4 << 20);
        let step = rows.div_ceil(bytes.div_ceil(most).max(1)).clamp(64, 8192);
        self.rows += rows;
        self.bytes += bytes;
        self.largest_batch = (self.largest_batch).max(bytes / rows.max(1) * step.min(rows));
        let part = |start| batch.slice(start, step.min(rows - start));
        (0..rows).step_by(step).map(part).collect()
    }

    pub fn read(&self) -> Rows {
        let (files, file) = (self.files.clone(), self.file.clone());
        let batches = futures::stream::iter(file)
            .map(move |file| files.read_spill_as_stream_unbuffered(file, None))
            .try_flatten();
        stream_of(self.files.schema().clone(), batches)
    }
}

impl fmt::Debug for SpilledRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows on disk", self.rows)
    }
}
