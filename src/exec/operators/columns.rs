//! Builds, slices and gathers the columns that an operator keeps.

use datafusion::arrow::array::{
    Array, ArrayRef, ListArray, RecordBatch, RecordBatchOptions, UInt32Array,
};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use itertools::Itertools;

use crate::arrays::compact;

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
