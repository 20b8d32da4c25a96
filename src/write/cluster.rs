//! Writes rows in cluster order, sorting only those that do not come in order.
//!
//! Each input partition is written as it comes for as long as it stays in order. What is left of
//! all of them, which is everything if they are small or shuffled, is sorted once, together.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::error::DataFusionError;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::LexOrdering;
use futures::future::try_join_all;
use futures::stream::{BoxStream, SelectAll};
use futures::{StreamExt, TryStreamExt};

use super::file::{FileWriter, SLAB_ROWS, Sink, Uploads};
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
    let (mut uploads, leftovers): (Vec<_>, Vec<_>) = try_join_spawned(runs.collect::<Vec<_>>())
        .await?
        .into_iter()
        .unzip();
    let count = Arc::default();
    let mut rows = sort_leftovers(sink, leftovers, &count)?;
    let mut writer = FileWriter::new(sink, last_run);
    while let Some(batch) = rows.try_next().await? {
        writer.expect_rows(count.load(Relaxed));
        writer.write(batch).await?;
    }
    uploads.push(writer.finish().await?);
    drop(rows);
    let indexing = async {
        for indexer in sink.indexers.iter() {
            sink.metrics.timed(indexer.finish()).await?;
        }
        Ok(())
    };
    let (files, ()) = futures::try_join!(try_join_all(uploads), indexing)?;
    Ok(files.into_iter().flatten().collect())
}

async fn write_while_ordered(
    sink: Sink,
    run: usize,
    mut input: Rows,
    is_alone: bool,
) -> Result<(Uploads, Unwritten)> {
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
            return Ok((writer.finish().await?, left));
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
    // The rest may fail, and a rollback must then find these files complete.
    let files = writer.finish().await?.await?;
    Ok((Box::pin(futures::future::ok(files)), left))
}

/// Ties keep the order they came in, which often clusters other columns for free. A sort reads
/// all rows before it gives one, so their `count` is known by then.
fn sort_leftovers(
    sink: &Sink,
    leftovers: Vec<Unwritten>,
    count: &Arc<AtomicUsize>,
) -> Result<Rows> {
    let inputs: Vec<Rows> = if leftovers.iter().all(|left| left.rest.is_none()) {
        let batches = leftovers.into_iter().flat_map(|left| left.head);
        vec![futures::stream::iter(batches).map(Ok).boxed()]
    } else {
        // A union can have any number of partitions, and each that is read takes memory of its own.
        let tasks = (sink.state.config().target_partitions()).min(leftovers.len());
        let mut inputs: Vec<_> = (0..tasks).map(|_| SelectAll::new()).collect();
        for (position, Unwritten { head, rest, .. }) in leftovers.into_iter().enumerate() {
            let rest = futures::stream::iter(rest).flatten();
            inputs[position % tasks].push(futures::stream::iter(head).map(Ok).chain(rest).boxed());
        }
        inputs.into_iter().map(StreamExt::boxed).collect()
    };
    let Some(order) = LexOrdering::new(sink.layout.order.clone()) else {
        return Ok(futures::stream::select_all(inputs).boxed());
    };
    let inputs = inputs.into_iter().map(|rows| {
        let count = count.clone();
        let rows = rows.inspect_ok(move |batch| _ = count.fetch_add(batch.num_rows(), Relaxed));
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
