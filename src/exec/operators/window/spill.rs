//! A partition that does not fit in memory, for functions that need only its totals: `sum(x) over ()`,
//! `last_value` of all rows, `ntile`. It goes to disk while they are computed, and is then read again.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream as Rows;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::block::{Block, changes};
use super::function::Total;
use super::{PARTITION, Pending, Window};
use crate::exec::memory::{Budget, logical_size, stream_of};
use crate::exec::operators::keys::Keys;

/// Reads the partition that starts with `batches` to its end. Gives its rows, what evaluates
/// them as they come, and the first rows of the next partition.
pub(super) async fn spill_partition<'a>(
    window: &'a Window,
    mut batches: Vec<RecordBatch>,
    input: &mut Rows,
    budget: &Budget,
    account: &MemoryReservation,
) -> Result<(Rows, Pending<'a>, Option<RecordBatch>)> {
    let (by, schema) = (window.keys().partition_by(), input.schema());
    let key = Keys::evaluate(by, &batches[0])?;
    let mut totals: Vec<_> = window.functions.iter().map(Total::new).try_collect()?;
    let (mut files, mut next, mut has_ended) = (Vec::new(), None, false);
    let (mut rows, states) = (0, budget.pinned(PARTITION));
    while !batches.is_empty() {
        for batch in &batches {
            let block = Block::new(std::slice::from_ref(batch), window.keys())?;
            totals.iter_mut().try_for_each(|it| it.update(&block))?;
            rows += block.rows as u64;
        }
        states.try_resize(totals.iter().map(Total::size).sum())?;
        let held = stream::iter(std::mem::take(&mut batches)).map(Ok);
        files.push(budget.spill(stream_of(schema.clone(), held)).await?);
        account.free();
        while !has_ended {
            let Some(batch) = input.try_next().await? else {
                has_ended = true;
                break;
            };
            let (starts, all) = (
                changes(&Keys::evaluate(by, &batch)?, Some(&key)),
                batch.num_rows(),
            );
            let end = starts.set_indices().next().unwrap_or(all);
            batches.extend((end > 0).then(|| batch.slice(0, end)));
            if end < all {
                (next, has_ended) = (Some(batch.slice(end, all - end)), true);
            } else if end > 0 && !budget.charge(account, logical_size(&batch)) {
                break;
            }
        }
    }
    let mut pending = Pending::new(window);
    pending.carries = totals.into_iter().map(|it| it.finish(rows)).try_collect()?;
    pending.is_incremental = true;
    let spilled = stream::iter(files).flat_map(|file| file.read());
    Ok((stream_of(schema, spilled), pending, next))
}
