//! A large partition, for functions that need only its totals: `sum(x) over ()`, `last_value` of all
//! rows, `ntile`. Its rows wait while those are computed, on disk if need be, and are never concatenated.

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream as Rows;
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;

use super::block::partition_changes;
use super::function::Total;
use super::{PARTITION, Pending, Window};
use crate::exec::memory::budget::while_holding;
use crate::exec::memory::{Budget, logical_size, stream_of};
use crate::exec::operators::keys::Keys;

/// Reads the partition that starts with `first` to its end. Gives its rows, what evaluates
/// them as they come, and the first rows of the next partition.
pub(super) async fn first_pass<'a>(
    window: &'a Window,
    first: Vec<RecordBatch>,
    input: &mut Rows,
    budget: &Budget,
) -> Result<(Rows, Pending<'a>, Option<RecordBatch>)> {
    let (by, schema) = (window.keys().partition_by(), input.schema());
    let rows_of = |batches: Vec<_>| stream_of(schema.clone(), stream::iter(batches).map(Ok));
    let key = Keys::evaluate(by, &first[0])?;
    let mut totals: Vec<_> = window.functions.iter().map(Total::new).try_collect()?;
    let (account, states) = (budget.account("window"), budget.pinned(PARTITION));
    let (mut files, mut held, mut next, mut rows) = (Vec::new(), Vec::new(), None, 0);
    let mut input = stream::iter(first).map(Ok).chain(input);
    while next.is_none()
        && let Some(batch) = input.try_next().await?
    {
        let starts = partition_changes(&Keys::evaluate(by, &batch)?, Some(&key));
        let end = starts.set_indices().next().unwrap_or(starts.len());
        next = (end < starts.len()).then(|| batch.slice(end, starts.len() - end));
        if end == 0 {
            continue;
        }
        let batch = batch.slice(0, end);
        totals.iter_mut().try_for_each(|it| it.update(&batch))?;
        states.try_resize(totals.iter().map(Total::size).sum())?;
        let fits = budget.charge(&account, logical_size(&batch));
        held.push(batch);
        rows += end as u64;
        if !fits {
            files.push(budget.spill(rows_of(std::mem::take(&mut held))).await?);
            account.free();
        }
    }
    let mut pending = Pending::new(window);
    pending.carries = totals.into_iter().map(|it| it.finish(rows)).try_collect()?;
    pending.is_incremental = true;
    let all = (stream::iter(files).flat_map(|file| file.read())).chain(rows_of(held));
    Ok((
        while_holding(stream_of(schema, all), account),
        pending,
        next,
    ))
}
