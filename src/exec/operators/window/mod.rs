//! Window functions over sorted rows, a block of many partitions or a part of one at a time.
//!
//! DataFusion's operators pay for each partition, and make a `ScalarValue` for each row. Here a
//! function is one pass over a block's columns, with the bounds of its partitions, peers and frames.

mod aggregate;
mod block;
mod function;
mod large;
mod offset;
mod rank;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{
    SendableRecordBatchStream as Rows, TaskContext, TryEmitter, async_try_stream,
};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec, WindowExpr};
use datafusion::physical_plan::{ChildrenPropertiesMode, InputOrderMode, ReplaceChildrenOptions};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::feed::{Plan, StreamSourceExec, unlimited};
use crate::exec::memory::{Budget, logical_size, stream_of};
use crate::metrics::OperatorMetrics;
pub(super) use block::changes;
use block::{Block, cut};
use function::{Carry, Function};
use large::first_pass;
pub(super) use rank::{Rank, Ranker};

/// A block's columns fit the CPU's cache. Tests make many blocks of few rows.
const BLOCK_ROWS: usize = if cfg!(test) { 50 } else { 30_000 };
const BLOCK_BYTES: usize = 4 << 20;
const PARTITION: &str = "one partition of a window function";

/// The functions of one of DataFusion's window nodes.
pub(super) struct Window {
    schema: SchemaRef,
    pub node: Plan,
    functions: Vec<Function>,
}

impl Window {
    /// `None` unless `node` computes windows over sorted input.
    pub fn of(node: &Plan) -> Option<Arc<Self>> {
        let calls = match node.downcast_ref::<BoundedWindowAggExec>() {
            Some(it) if it.input_order_mode == InputOrderMode::Sorted => it.window_expr(),
            _ => node.downcast_ref::<WindowAggExec>()?.window_expr(),
        };
        let (first, input) = (calls.first()?, node.children().first()?.schema());
        let function = |call| Function::new(call, first.order_by(), &input);
        Some(Arc::new(Self {
            schema: node.schema(),
            node: node.clone(),
            functions: calls.iter().map(function).collect(),
        }))
    }

    /// A call that has the keys of all.
    pub fn keys(&self) -> &dyn WindowExpr {
        self.functions[0].call.as_ref()
    }

    /// The rank that it computes, if it computes nothing else.
    pub fn rank(&self) -> Option<Rank> {
        self.functions.iter().exactly_one().ok()?.rank()
    }

    /// `input`, which is sorted, with a column for each function.
    pub fn evaluate(
        self: &Arc<Self>,
        input: Rows,
        context: &Arc<TaskContext>,
        metrics: &OperatorMetrics,
    ) -> Rows {
        let mut input = stream_of(input.schema(), input.fuse());
        let (window, budget, context) =
            (self.clone(), Budget::of(context, metrics), context.clone());
        let batches = async_try_stream(move |mut output| async move {
            let (mut pending, pinned) = (Pending::new(&window), budget.pinned(PARTITION));
            let functions = &window.functions;
            let has_totals = functions.iter().all(Function::is_incremental_with_total);
            if pending.is_incremental || !has_totals && !window.node.is::<BoundedWindowAggExec>() {
                return pending
                    .read(&mut input, &pinned, usize::MAX, &mut output)
                    .await;
            }
            let account = budget.account("window");
            let most = if has_totals {
                2 * BLOCK_ROWS
            } else {
                usize::MAX
            };
            loop {
                pending
                    .read(&mut input, &account, most, &mut output)
                    .await?;
                let first = std::mem::replace(&mut pending, Pending::new(&window)).batches;
                if first.is_empty() {
                    return Ok(());
                }
                if !has_totals {
                    // DataFusion's operator is slow, but needs only a frame where ours needs the partition.
                    let rows = stream_of(input.schema(), stream::iter(first).map(Ok).chain(input));
                    let mut rows = window.by_datafusion(rows, &context)?;
                    while let Some(batch) = rows.try_next().await? {
                        output.emit(batch).await;
                    }
                    return Ok(());
                }
                account.free();
                let (mut rows, mut second, next) =
                    first_pass(&window, first, &mut input, &budget).await?;
                second
                    .read(&mut rows, &pinned, usize::MAX, &mut output)
                    .await?;
                next.into_iter().for_each(|batch| pending.push(batch));
            }
        });
        stream_of(self.schema.clone(), batches)
    }

    fn by_datafusion(&self, rows: Rows, context: &TaskContext) -> Result<Rows> {
        let feed = StreamSourceExec::like(self.node.children()[0]).give(0, rows);
        let same = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
        let node = self.node.clone().replace_children(vec![feed], same)?;
        node.execute(0, unlimited(context))
    }
}

/// The rows that are still needed.
struct Pending<'a> {
    window: &'a Window,
    /// Whether a partition can be evaluated a part at a time.
    is_incremental: bool,
    batches: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
    /// The first rows have been emitted, and are kept for the frames of later ones.
    emitted: usize,
    /// What each function knows of the first partition's rows that are gone.
    carries: Vec<Carry>,
    /// The rows and bytes that the last block left. Waiting for as many again keeps the time linear.
    left: (usize, usize),
}

impl<'a> Pending<'a> {
    fn new(window: &'a Window) -> Self {
        Self {
            window,
            is_incremental: window.functions.iter().all(Function::is_incremental),
            batches: Vec::new(),
            rows: 0,
            bytes: 0,
            emitted: 0,
            carries: vec![Carry::default(); window.functions.len()],
            left: (0, 0),
        }
    }

    /// Emits the results for `input`, but stops at a partition of more than `most` rows. One that
    /// does not fit stops it too, or is an error if `account` cannot spill.
    async fn read(
        &mut self,
        input: &mut Rows,
        account: &MemoryReservation,
        most: usize,
        output: &mut TryEmitter<RecordBatch, DataFusionError>,
    ) -> Result<()> {
        loop {
            let batch = input.try_next().await?;
            let has_ended = batch.is_none();
            batch.into_iter().for_each(|batch| self.push(batch));
            if account.try_resize(self.memory()).is_ok() && !has_ended && !self.is_due() {
                continue;
            }
            for batch in self.advance(has_ended)? {
                output.emit(batch).await;
            }
            match account.try_resize(self.memory()) {
                Ok(()) if !has_ended && self.rows <= most => {}
                Err(refusal) if !account.consumer().can_spill() => return Err(refusal),
                _ => return Ok(()),
            }
        }
    }

    fn push(&mut self, batch: RecordBatch) {
        if batch.num_rows() > 0 {
            self.rows += batch.num_rows();
            self.bytes += logical_size(&batch);
            self.batches.push(batch);
        }
    }

    /// The bytes of the rows, and of their frames, arguments and results.
    fn memory(&self) -> usize {
        match u32::try_from(self.rows) {
            Ok(_) => self.bytes + self.rows * (16 + 24 * self.carries.len()),
            Err(_) => isize::MAX as usize,
        }
    }

    fn is_due(&self) -> bool {
        self.rows >= BLOCK_ROWS.max(2 * self.left.0)
            || self.bytes >= BLOCK_BYTES.max(2 * self.left.1)
    }

    /// The rows whose results later rows cannot change.
    fn advance(&mut self, has_ended: bool) -> Result<Vec<RecordBatch>> {
        if self.rows == 0 {
            return Ok(Vec::new());
        }
        let (window, functions) = (self.window, &self.window.functions);
        let mut block = Block::new(&self.batches, window.keys())?;
        let is_whole = has_ended || block.drop_last_partition();
        self.left = (self.rows, self.bytes);
        if !is_whole && !self.is_incremental {
            return Ok(Vec::new());
        }
        let (mut ready, mut needed) = (block.rows, block.rows);
        if !is_whole {
            for function in functions {
                ready = ready.min(function.ready(&block)?);
            }
            if ready <= self.emitted {
                return Ok(Vec::new());
            }
            for function in functions {
                needed = needed.min(function.first_needed(&block, ready)?);
            }
        }
        let (rows, mut results) = (self.emitted..ready, Vec::new());
        for (function, carry) in functions.iter().zip(&mut self.carries) {
            let dropped = (!is_whole).then_some(needed);
            results.push(function.evaluate(&block, rows.clone(), carry, dropped)?);
            if is_whole {
                *carry = Carry::default();
            }
        }
        let (mut output, mut start) = (Vec::new(), 0);
        for batch in cut(&self.batches, rows) {
            let results = results.iter().map(|it| it.slice(start, batch.num_rows()));
            let columns = batch.columns().iter().cloned().chain(results).collect();
            output.push(RecordBatch::try_new(window.schema.clone(), columns)?);
            start += batch.num_rows();
        }
        self.batches = cut(&self.batches, needed..self.rows);
        (self.rows, self.emitted) = (self.rows - needed, ready - needed);
        self.bytes = self.batches.iter().map(logical_size).sum();
        self.left = (self.rows, self.bytes);
        Ok(output)
    }
}
