//! Window functions over sorted rows, a block of many partitions or a part of one at a time.
//!
//! DataFusion's operators pay for each partition, and make a `ScalarValue` for each row. Here a
//! function is one pass over a block's columns, with the bounds of its partitions, peers and frames.

mod aggregate;
mod block;
mod function;
mod offset;
mod rank;
mod spill;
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
pub(super) use block::changes;
use block::{Block, cut};
use function::{Carry, Function};
pub(super) use rank::{Rank, Ranker};
use spill::spill_partition;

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
    pub fn evaluate(self: &Arc<Self>, input: Rows, context: &Arc<TaskContext>) -> Rows {
        let mut input = stream_of(input.schema(), input.fuse());
        let (window, context) = (self.clone(), context.clone());
        let batches = async_try_stream(move |mut output| async move {
            let budget = Budget::new(&context.runtime_env());
            let mut pending = Pending::new(&window);
            let spills = window
                .functions
                .iter()
                .all(Function::is_incremental_with_total);
            // DataFusion's operator is slow, but needs only a frame at a time where ours needs a partition.
            let gives_way = window.node.is::<BoundedWindowAggExec>();
            let (pinned, spillable) = (budget.pinned(PARTITION), budget.account("window"));
            let account = match (spills || gives_way) && !pending.is_incremental {
                true => &spillable,
                false => &pinned,
            };
            loop {
                let Some(refusal) = pending.read(&mut input, account, &mut output).await? else {
                    return Ok(());
                };
                let batches = std::mem::replace(&mut pending, Pending::new(&window)).batches;
                if pending.is_incremental || !(spills || gives_way) {
                    return Err(refusal);
                } else if spills {
                    let (mut rows, mut again, next) =
                        spill_partition(&window, batches, &mut input, &budget, account).await?;
                    let refusal = again.read(&mut rows, &pinned, &mut output).await?;
                    refusal.map_or(Ok(()), Err)?;
                    next.into_iter().for_each(|batch| pending.push(batch));
                } else {
                    let rows =
                        stream_of(input.schema(), stream::iter(batches).map(Ok).chain(input));
                    let mut rows = window.by_datafusion(rows, &context)?;
                    while let Some(batch) = rows.try_next().await? {
                        output.emit(batch).await;
                    }
                    return Ok(());
                }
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

    /// Emits the results for all of `input`, or stops with the reason why a partition does not fit.
    async fn read(
        &mut self,
        input: &mut Rows,
        account: &MemoryReservation,
        output: &mut TryEmitter<RecordBatch, DataFusionError>,
    ) -> Result<Option<DataFusionError>> {
        let mut has_ended = false;
        while !has_ended {
            match input.try_next().await? {
                Some(batch) => self.push(batch),
                None => has_ended = true,
            }
            let fits = account.try_resize(self.memory()).is_ok();
            if has_ended || !fits || self.is_due() {
                for batch in self.advance(has_ended)? {
                    output.emit(batch).await;
                }
            }
            if let Err(refusal) = account.try_resize(self.memory()) {
                return Ok(Some(refusal));
            }
        }
        Ok(None)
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
