//! Keeps the buffer lists of text columns from multiplying.
//!
//! A join concatenates its build side, which lists each batch's buffers in turn, and every batch that
//! it gives has the whole list. The next join's list would so be as many times longer as it has batches.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, RecordBatch, make_array,
};
use datafusion::arrow::datatypes::{ByteViewType, DataType};
use datafusion::error::Result;
use itertools::Itertools;

/// A batch from a scan has no more, and is not worth copying.
const FEW_BUFFERS: usize = 8;

/// `batch`, with its own copy of any text that lies in many buffers and uses little of them.
pub(super) fn compact(batch: RecordBatch) -> Result<RecordBatch> {
    match compact_all(batch.columns())? {
        Some(columns) => Ok(RecordBatch::try_new(batch.schema(), columns)?),
        None => Ok(batch),
    }
}

/// `None` if all of `arrays` stay as they are.
fn compact_all(arrays: &[ArrayRef]) -> Result<Option<Vec<ArrayRef>>> {
    let mut all: Option<Vec<_>> = None;
    for (at, array) in arrays.iter().enumerate() {
        if let Some(copy) = compact_one(array)? {
            all.get_or_insert_with(|| arrays.to_vec())[at] = copy;
        }
    }
    Ok(all)
}

fn compact_one(array: &ArrayRef) -> Result<Option<ArrayRef>> {
    match array.data_type() {
        DataType::Utf8View => Ok(compact_views(array.as_string_view())),
        DataType::BinaryView => Ok(compact_views(array.as_binary_view())),
        nested if nested.is_nested() => {
            let data = array.to_data();
            let children = data.child_data().iter().cloned().map(make_array);
            let Some(children) = compact_all(&children.collect_vec())? else {
                return Ok(None);
            };
            let children = children.iter().map(|child| child.to_data()).collect();
            let data = data.into_builder().child_data(children).build()?;
            Ok(Some(make_array(data)))
        }
        _ => Ok(None),
    }
}

fn compact_views<T: ByteViewType>(views: &GenericByteViewArray<T>) -> Option<ArrayRef> {
    let buffers = views.data_buffers();
    let listed = || buffers.iter().map(|it| it.len().max(1)).sum::<usize>();
    let is_sparse = buffers.len() > FEW_BUFFERS && listed() > 2 * views.total_buffer_bytes_used();
    is_sparse.then(|| Arc::new(views.gc()) as _)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{StringViewArray, StructArray};
    use datafusion::arrow::compute::concat;

    use super::*;

    #[test]
    fn a_slice_of_many_buffers_gets_one_at_any_depth() {
        let text = StringViewArray::from(vec![Some("more than twelve bytes"), None]);
        let text = concat(&[&text as &dyn Array; 20]).unwrap().slice(3, 4);
        let record = StructArray::try_from(vec![("text", text.clone())]).unwrap();
        let batch =
            RecordBatch::try_from_iter([("a", text), ("b", Arc::new(record) as _)]).unwrap();
        let compacted = compact(batch.clone()).unwrap();
        assert_eq!(compacted, batch);
        for text in [
            compacted.column(0),
            compacted.column(1).as_struct().column(0),
        ] {
            assert_eq!(text.as_string_view().data_buffers().len(), 1);
        }
    }
}
