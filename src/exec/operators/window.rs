//! Window functions that need whole partitions, on as many partitions at a time as fit.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::common::utils::evaluate_partition_ranges;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, TaskContext, async_try_stream};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_plan::windows::WindowAggExec;
use datafusion::physical_plan::{ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions};
use futures::TryStreamExt;

use super::feed::{StreamSourceExec, unlimited};
use crate::exec::memory::{Budget, logical_size, stream_of};
use crate::metrics;

pub(super) fn window(
    plan: WindowAggExec,
    partition: usize,
    context: Arc<TaskContext>,
) -> Result<Rows> {
    let (schema, keys) = (plan.schema(), plan.partition_by_sort_keys()?);
    let mut input = metrics::input(plan.input().execute(partition, context.clone())?);
    let batches = async_try_stream(move |mut output| async move {
        let (budget, mut first) = (Budget::new(&context.runtime_env()), None);
        loop {
            let (mut held, mut is_all) = budget.hold(&mut input).await?;
            held.batches.splice(..0, first.take());
            // The last partition must be read to its end, whether there is room or not.
            let pinned = budget.pinned("one partition of a window function");
            while !is_all && first.is_none() {
                if let Some(last) = held.batches.pop() {
                    let start = last_start(&last, &keys)?;
                    if start > 0 || begins_anew(held.batches.last(), &last, &keys)? {
                        held.batches.push(last.slice(0, start));
                        first = Some(last.slice(start, last.num_rows() - start));
                        continue;
                    }
                    held.batches.push(last);
                }
                match input.try_next().await? {
                    Some(batch) => {
                        pinned.try_grow(2 * logical_size(&batch) + held.account.free())?;
                        held.batches.push(batch);
                    }
                    None => is_all = true,
                }
            }
            let feed = StreamSourceExec::like(plan.input()).give(partition, held.take());
            let same = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
            let window = Arc::new(plan.clone()).replace_children(vec![feed], same)?;
            let mut rows = window.execute(partition, unlimited(&context))?;
            while let Some(batch) = rows.try_next().await? {
                output.emit(batch).await;
            }
            if is_all {
                return Ok(());
            }
        }
    });
    Ok(stream_of(schema, batches))
}

/// The row of `batch` at which its last partition starts.
fn last_start(batch: &RecordBatch, keys: &[PhysicalSortExpr]) -> Result<usize> {
    let values = keys.iter().map(|key| key.evaluate_to_sort_column(batch));
    let ranges = evaluate_partition_ranges(batch.num_rows(), &values.collect::<Result<Vec<_>>>()?)?;
    Ok(ranges.last().map_or(0, |range| range.start))
}

/// Whether `batch` starts with another partition than `before` ends with.
fn begins_anew(
    before: Option<&RecordBatch>,
    batch: &RecordBatch,
    keys: &[PhysicalSortExpr],
) -> Result<bool> {
    let Some(before) = before.filter(|it| it.num_rows() > 0 && batch.num_rows() > 0) else {
        return Ok(false);
    };
    let seam = [before.slice(before.num_rows() - 1, 1), batch.slice(0, 1)];
    Ok(last_start(&concat_batches(batch.schema_ref(), &seam)?, keys)? > 0)
}
