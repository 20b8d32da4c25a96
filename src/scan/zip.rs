//! Decodes one row group on several cores, for a scan that has fewer row groups than there are cores.
//!
//! An increment is mostly one new file with one row group. Its columns are divided among tasks,
//! whose batches are put side by side again.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::common::spawn_buffered;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{StreamExt, TryStreamExt};

use super::columns::{Batches, batch};
use super::row_group::RowGroup;
use super::selection::Selection;
use crate::error::Result;
use crate::task::release_woken;

/// Fewer encoded bytes are not worth a task.
const LEAST_TASK_BYTES: usize = 256 << 10;
/// Each task holds batches of its own.
const MOST_TASKS: usize = 8;

/// The columns of `schema` in exactly `rows`.
pub(super) async fn decode(
    mut group: RowGroup<'_>,
    schema: &SchemaRef,
    rows: Selection,
) -> Result<Batches> {
    let shares = shares(&group, schema, rows.len());
    if shares.len() < 2 {
        let columns = group.columns(schema, rows, &|_| false).await?;
        return Ok(columns.into_stream(group.batch_bytes));
    }
    group.fetch(&[schema], &rows).await?;
    group.batch_bytes /= shares.len();
    let mut parts = Vec::new();
    for share in shares {
        let columns = group.columns(&share, rows.clone(), &|_| false).await?;
        let batches = columns.into_stream(group.batch_bytes).err_into();
        let batches = RecordBatchStreamAdapter::new(share, batches);
        let batches = group.reader.metrics.timed_stream(Box::pin(batches));
        parts.push((spawn_buffered(batches, 1), None));
    }
    Ok(zip(schema.clone(), parts))
}

/// Runs of neighbouring columns. There are about two for each core, since they differ in size.
fn shares(group: &RowGroup, schema: &Schema, rows: usize) -> Vec<SchemaRef> {
    if group.reader.cores < 2 || rows == 0 {
        return Vec::new();
    }
    let wanted = rows as f64 / group.scan.len() as f64;
    let bytes = |field| (group.encoded_bytes(field) as f64 * wanted) as usize;
    let total = (schema.fields().iter()).fold(0, |sum, it| bytes(it).saturating_add(sum));
    let enough = (total / (2 * group.reader.cores).min(MOST_TASKS)).max(LEAST_TASK_BYTES);
    let (mut shares, mut share, mut filled) = (Vec::new(), Vec::new(), 0);
    for (position, field) in schema.fields().iter().enumerate() {
        share.push(field.clone());
        filled = bytes(field).saturating_add(filled);
        if filled >= enough || position + 1 == schema.fields().len() {
            shares.push(Arc::new(Schema::new(std::mem::take(&mut share))));
            filled = 0;
        }
    }
    shares
}

/// Some columns' stream, and what is left of its last batch.
type Part = (SendableRecordBatchStream, Option<RecordBatch>);

/// The columns of all `parts`, which have the same rows in batches of any size.
fn zip(schema: SchemaRef, parts: Vec<Part>) -> Batches {
    let next = |(schema, mut parts): (SchemaRef, Vec<Part>)| async move {
        let mut rows = usize::MAX;
        for (batches, left) in &mut parts {
            if left.is_none() {
                *left = batches.try_next().await?;
            }
            let Some(left) = left else { return Ok(None) };
            rows = rows.min(left.num_rows());
        }
        // The tasks go on decoding while this one works on their batch.
        release_woken();
        let mut columns = Vec::new();
        for (_, left) in &mut parts {
            let Some(own) = left.take() else { continue };
            columns.extend(own.columns().iter().map(|it| it.slice(0, rows)));
            *left = (rows < own.num_rows()).then(|| own.slice(rows, own.num_rows() - rows));
        }
        Ok(Some((batch(&schema, columns, rows)?, (schema, parts))))
    };
    futures::stream::try_unfold((schema, parts), next).boxed()
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Int32Array;
    use datafusion::arrow::compute::concat_batches;

    use super::*;

    #[tokio::test]
    async fn batches_of_different_sizes_keep_their_rows_together() {
        let column = |first| Arc::new(Int32Array::from_iter_values(first..first + 100)) as _;
        let all = [("a", column(0)), ("b", column(500)), ("c", column(900))];
        let all = RecordBatch::try_from_iter(all).unwrap();
        let part = |(column, size): (usize, usize)| {
            let own = all.project(&[column]).unwrap();
            let slice = |start| Ok(own.slice(start, size.min(100 - start)));
            let slices = Vec::from_iter((0..100).step_by(size).map(slice));
            let rows = RecordBatchStreamAdapter::new(own.schema(), futures::stream::iter(slices));
            (Box::pin(rows) as SendableRecordBatchStream, None)
        };
        let parts = [7, 100, 30].into_iter().enumerate().map(part).collect();
        let found: Vec<_> = zip(all.schema(), parts).try_collect().await.unwrap();
        assert_eq!(concat_batches(&all.schema(), &found).unwrap(), all);
    }
}
