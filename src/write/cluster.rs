//! Writes rows in cluster order, sorting only those that do not come in order.
//!
//! Each input partition is written as it comes for as long as it stays in order. What is left of
//! all of them, which is everything if they are small or shuffled, is sorted once, together.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::{
    SortColumn, concat_batches, lexsort_to_indices, take_record_batch,
};
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::LexOrdering;
use futures::stream::{BoxStream, SelectAll};
use futures::{StreamExt, TryStreamExt};

use super::file::{FileWriter, SLAB_ROWS, Sink};
use super::order::OrderTracker;
use crate::error::{Error, Result};
use crate::exec::memory::{logical_size, stream_of};
use crate::exec::operators::sort_together;
use crate::table::NewFile;
use crate::task::try_join_spawned;

/// Rows in the table's schema.
pub(crate) type Rows = BoxStream<'static, Result<RecordBatch>>;

/// The rows of one input that are not written yet.
struct Unwritten {
    head: Vec<RecordBatch>,
    account: MemoryReservation,
    rest: Option<Rows>,
}

pub(crate) async fn write_clustered(sink: &Sink, inputs: Vec<Rows>) -> Result<Vec<NewFile>> {
    let last_run = inputs.len();
    let runs = inputs
        .into_iter()
        .enumerate()
        .map(|(run, input)| write_while_ordered(sink.clone(), run, input, last_run == 1))
        .map(|run| sink.metrics.timed(run));
    let (files, leftovers): (Vec<_>, Vec<_>) = try_join_spawned(runs.collect::<Vec<_>>())
        .await?
        .into_iter()
        .unzip();
    // Sorting in one go takes two more copies.
    let (budget, copies) = (sink.budget(), sink.budget().account("sort"));
    let held: usize = leftovers.iter().map(|left| left.account.size()).sum();
    let is_all = leftovers.iter().all(|left| left.rest.is_none());
    let mut rows = if is_all && budget.charge(&copies, 2 * held) {
        let batches = sort_in_memory(
            sink,
            leftovers
                .into_iter()
                .flat_map(|leftover| leftover.head)
                .collect(),
        )?;
        futures::stream::iter(batches).map(Ok).boxed()
    } else {
        copies.free();
        sort_spilling(sink, leftovers)?
    };
    let mut writer = FileWriter::new(sink, last_run);
    while let Some(batch) = rows.try_next().await? {
        writer.write(batch).await?;
    }
    let sorted = writer.finish().await?;
    Ok(files.into_iter().flatten().chain(sorted).collect())
}

async fn write_while_ordered(
    sink: Sink,
    run: usize,
    mut input: Rows,
    is_alone: bool,
) -> Result<(Vec<NewFile>, Unwritten)> {
    let mut order = OrderTracker::new(&sink.layout.order);
    let mut writer = FileWriter::new(&sink, run);
    let budget = sink.budget();
    let mut left = Unwritten {
        head: Vec::new(),
        account: budget.account("first rows"),
        rest: None,
    };
    let (mut rows, mut fits) = (0, true);
    let mut ordered = !sink.hints.sorts_all || sink.layout.order.is_empty();
    // Nothing is written until there is enough for a row group, so that small inputs share a file.
    // Ordered input need not wait as long if there is no other, or if files end with partitions anyway.
    let group_rows = sink.layout.sizes.row_group_rows;
    let enough = |ordered| {
        if ordered && (is_alone || sink.layout.partition_keys > 0) {
            group_rows.min(SLAB_ROWS)
        } else {
            group_rows
        }
    };
    while rows < enough(ordered) && fits && left.account.size() < sink.row_group_bytes() {
        let Some(batch) = input.try_next().await? else {
            return Ok((Vec::new(), left));
        };
        ordered = ordered && order.in_order(&batch)?;
        rows += batch.num_rows();
        fits = budget.charge(&left.account, logical_size(&batch));
        left.head.push(batch);
    }
    while ordered {
        left.account.free();
        for batch in std::mem::take(&mut left.head) {
            writer.write(batch).await?;
        }
        let Some(batch) = input.try_next().await? else {
            return Ok((writer.finish().await?, left));
        };
        ordered = order.in_order(&batch)?;
        left.head.push(batch);
    }
    left.rest = Some(input);
    Ok((writer.finish().await?, left))
}

fn sort_in_memory(sink: &Sink, batches: Vec<RecordBatch>) -> Result<Vec<RecordBatch>> {
    let mut order = OrderTracker::new(&sink.layout.order);
    if batches.iter().try_fold(true, |ordered, batch| {
        Ok::<_, Error>(ordered && order.in_order(batch)?)
    })? {
        return Ok(batches);
    }
    let all = concat_batches(sink.staged.schema(), &batches)?;
    let keys = sink
        .layout
        .order
        .iter()
        .map(|key| key.evaluate_to_sort_column(&all));
    let mut keys = keys.collect::<Result<Vec<_>, _>>()?;
    // Ties keep the order they came in, which often clusters other columns for free.
    let position = UInt32Array::from_iter_values(0..all.num_rows() as u32);
    keys.push(SortColumn {
        values: Arc::new(position),
        options: None,
    });
    Ok(vec![take_record_batch(
        &all,
        &lexsort_to_indices(&keys, None)?,
    )?])
}

fn sort_spilling(sink: &Sink, leftovers: Vec<Unwritten>) -> Result<Rows> {
    // A union can have any number of partitions, and each sort takes memory of its own.
    let sorts = (sink.state.config().target_partitions()).min(leftovers.len());
    let mut inputs: Vec<_> = (0..sorts).map(|_| SelectAll::new()).collect();
    for (position, Unwritten { head, rest, .. }) in leftovers.into_iter().enumerate() {
        let rest = futures::stream::iter(rest).flatten();
        inputs[position % sorts].push(futures::stream::iter(head).map(Ok).chain(rest).boxed());
    }
    let Some(order) = LexOrdering::new(sink.layout.order.clone()) else {
        return Ok(futures::stream::select_all(inputs).boxed());
    };
    let inputs = inputs.into_iter().map(|rows| {
        stream_of(
            sink.staged.schema().clone(),
            rows.map_err(DataFusionError::from),
        )
    });
    let sorted = sort_together(
        inputs.collect(),
        &order,
        &sink.state.task_ctx(),
        &sink.metrics,
    )?;
    Ok(sorted.map_err(Error::from).boxed())
}
