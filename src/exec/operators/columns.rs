//! Measures and copies columns that an operator keeps, at any depth of nesting.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ListArray, RecordBatch, RecordBatchOptions, UInt32Array, make_array,
};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::{DataType, SchemaRef};
use datafusion::error::Result;
use itertools::Itertools;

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

/// The bytes that the rows of `columns` would take on their own.
pub(super) fn bytes_of(columns: &[ArrayRef]) -> usize {
    let bytes = |array: &ArrayRef| match array.data_type() {
        DataType::Utf8View if array.as_string_view().data_buffers().is_empty() => 16 * array.len(),
        DataType::Utf8View => 16 * array.len() + array.as_string_view().total_buffer_bytes_used(),
        DataType::BinaryView => 16 * array.len() + array.as_binary_view().total_buffer_bytes_used(),
        DataType::List(_) => 4 * array.len() + bytes_of(&[elements(array.as_list())]),
        DataType::Struct(_) => bytes_of(array.as_struct().columns()),
        other => match other.primitive_width() {
            Some(width) => width * array.len(),
            None => (array.to_data().get_slice_memory_size())
                .unwrap_or_else(|_| array.get_array_memory_size()),
        },
    };
    columns.iter().map(bytes).sum()
}

pub(super) fn concatenated<'a>(arrays: impl IntoIterator<Item = &'a ArrayRef>) -> Result<ArrayRef> {
    Ok(concat(
        &arrays.into_iter().map(AsRef::as_ref).collect_vec(),
    )?)
}

/// A copy of some rows that keeps nothing of `array` alive.
pub(super) fn copy_rows(array: &ArrayRef, rows: &UInt32Array) -> Result<ArrayRef> {
    with_own_text(take(array, rows, None)?)
}

/// `array`, with its own copy of any text or elements that it shares with other rows.
pub(super) fn detached(array: &ArrayRef) -> Result<ArrayRef> {
    match array.data_type().is_nested() {
        true => copy_rows(array, &UInt32Array::from_iter_values(0..array.len() as u32)),
        false => with_own_text(array.clone()),
    }
}

fn with_own_text(array: ArrayRef) -> Result<ArrayRef> {
    Ok(match array.data_type() {
        DataType::Utf8View if !array.as_string_view().data_buffers().is_empty() => {
            Arc::new(array.as_string_view().gc())
        }
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        nested if nested.is_nested() => {
            let data = array.to_data();
            let children = data.child_data().iter().cloned().map(make_array);
            let children = children.map(|child| Ok(with_own_text(child)?.to_data()));
            let children = children.collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => array,
    })
}
