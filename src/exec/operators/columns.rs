//! Builds, slices and gathers the columns that an operator keeps.

use datafusion::arrow::array::{
    Array, ArrayRef, ListArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use itertools::Itertools;

use crate::arrays::compact;

/// In the place of a row's number, that there is no such row.
pub(super) const NO_ROW: u32 = u32::MAX;

pub(super) fn batch_of(
    schema: &SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns,
        &options,
    )?)
}

/// `batch` in slices of at most `rows`.
pub(super) fn slices(batch: RecordBatch, rows: usize) -> impl Iterator<Item = RecordBatch> {
    let all = batch.num_rows();
    (0..all).step_by(rows).map(move |start| match all <= rows {
        true => batch.clone(),
        false => batch.slice(start, rows.min(all - start)),
    })
}

/// The elements of these lists, and no others.
pub(super) fn elements(lists: &ListArray) -> ArrayRef {
    let offsets = lists.value_offsets();
    let (first, last) = (offsets[0] as usize, offsets[lists.len()] as usize);
    lists.values().slice(first, last - first)
}

pub(super) fn concatenated<'a>(arrays: impl IntoIterator<Item = &'a ArrayRef>) -> Result<ArrayRef> {
    Ok(concat(
        &arrays.into_iter().map(AsRef::as_ref).collect_vec(),
    )?)
}

/// A copy of some rows that keeps nothing of `array` alive.
pub(super) fn copy_rows(array: &ArrayRef, rows: &UInt32Array) -> Result<ArrayRef> {
    Ok(compact(&take(array, rows, None)?))
}

/// `rows` as indices to take, with NULL for [`NO_ROW`].
pub(super) fn nullable_indices(mut rows: Vec<u32>) -> UInt32Array {
    let found = BooleanBuffer::collect_bool(rows.len(), |at| rows[at] != NO_ROW);
    let nulls = Some(NullBuffer::new(found)).filter(|it| it.null_count() > 0);
    if nulls.is_some() {
        (rows.iter_mut()).for_each(|row| *row = if *row == NO_ROW { 0 } else { *row });
    }
    UInt32Array::new(rows.into(), nulls)
}

/// Where each of `count` buckets starts once rows are in the order of their `buckets`, and then the end.
pub(super) fn bucket_starts<T: Copy + Into<u32>>(buckets: &[T], count: usize) -> Vec<u32> {
    let mut starts = vec![0; count + 1];
    for bucket in buckets {
        starts[(*bucket).into() as usize + 1] += 1;
    }
    (0..count).for_each(|bucket| starts[bucket + 1] += starts[bucket]);
    starts
}

/// The rows in the order of their `buckets`, by a stable counting sort.
pub(super) fn bucket_order<T: Copy + Into<u32>>(buckets: &[T], starts: &[u32]) -> UInt32Array {
    let (mut next, mut order) = (starts.to_vec(), vec![0; buckets.len()]);
    for (row, bucket) in buckets.iter().enumerate() {
        let next = &mut next[(*bucket).into() as usize];
        order[*next as usize] = row as u32;
        *next += 1;
    }
    order.into()
}
