//! Measures Arrow arrays, and makes copies that let go of the buffers which they share with others.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, GenericByteViewArray, RecordBatch, RecordBatchOptions, make_array,
};
use datafusion::arrow::buffer::ScalarBuffer;
use datafusion::arrow::datatypes::{ArrowNativeType, ByteViewType, DataType};
use datafusion::arrow::error::ArrowError;
use datafusion::common::scalar::copy_array_data;

/// A batch has fewer rows if they would take more than this.
pub(crate) const BATCH_BYTES: usize = 8 << 20;
/// A text column from a scan has no more buffers than this.
pub(crate) const FEW_BUFFERS: usize = 8;

/// The bytes that the rows of `columns` would take on their own, however large the buffers that they share.
pub(crate) fn bytes_of(columns: &[ArrayRef]) -> usize {
    let bytes = |array: &ArrayRef| match array.data_type() {
        DataType::Utf8View => view_bytes(array.as_string_view()),
        DataType::BinaryView => view_bytes(array.as_binary_view()),
        DataType::Struct(_) => bytes_of(array.as_struct().columns()),
        other if let Some(width) = other.primitive_width() => width * array.len(),
        _ if let Some((used, _)) = entries(array) => 4 * array.len() + bytes_of(&[used]),
        _ => (array.to_data().get_slice_memory_size())
            .unwrap_or_else(|_| array.get_array_memory_size()),
    };
    columns.iter().map(bytes).sum()
}

fn view_bytes<T: ByteViewType>(views: &GenericByteViewArray<T>) -> usize {
    match views.data_buffers() {
        [] => 16 * views.len(),
        _ => 16 * views.len() + views.total_buffer_bytes_used(),
    }
}

/// For lists or maps, the entries of their rows, and whether the array holds those of other rows too.
fn entries(array: &ArrayRef) -> Option<(ArrayRef, bool)> {
    let (all, offsets): (&dyn Array, _) = match array.data_type() {
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            (lists.values(), lists.value_offsets())
        }
        DataType::Map(..) => (array.as_map().entries(), array.as_map().value_offsets()),
        _ => return None,
    };
    let (start, end) = (offsets[0] as usize, offsets[array.len()] as usize);
    Some((all.slice(start, end - start), end - start < all.len()))
}

/// `values` with its own copy of any text and list elements, at any depth. A view or a slice would
/// otherwise keep alive, and serialize, every buffer of the batch that it came from.
pub(crate) fn compact(values: &ArrayRef) -> ArrayRef {
    copy_shared(values, false)
}

pub(crate) fn compact_batch(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    copy_columns(batch, false)
}

/// Like [`compact_batch`], but copies only text that lies in many buffers and uses little of them.
///
/// A join concatenates its build side, which lists each batch's buffers in turn, and every batch that
/// it gives has the whole list. The next join's list would so be as many times longer as it has batches.
pub(crate) fn compact_if_sparse(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    copy_columns(batch, true)
}

fn copy_columns(batch: &RecordBatch, only_sparse: bool) -> Result<RecordBatch, ArrowError> {
    let columns = (batch.columns().iter()).map(|column| copy_shared(column, only_sparse));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns.collect(), &options)
}

fn copy_shared(values: &ArrayRef, only_sparse: bool) -> ArrayRef {
    let copy = match values.data_type() {
        DataType::Utf8View => copy_views(values.as_string_view(), only_sparse),
        DataType::BinaryView => copy_views(values.as_binary_view(), only_sparse),
        nested if nested.is_nested() => {
            let data = match entries(values) {
                Some((_, true)) => copy_array_data(&values.to_data()),
                _ => values.to_data(),
            };
            let children = data.child_data().iter().cloned().map(make_array);
            let children = children.map(|child| copy_shared(&child, only_sparse).to_data());
            let children = children.collect();
            let copy = data.into_builder().child_data(children).build();
            copy.ok().map(make_array)
        }
        _ => None,
    };
    copy.unwrap_or_else(|| values.clone())
}

fn copy_views<T: ByteViewType>(
    views: &GenericByteViewArray<T>,
    only_sparse: bool,
) -> Option<ArrayRef> {
    let buffers = views.data_buffers();
    let listed = || buffers.iter().map(|it| it.len().max(1)).sum::<usize>();
    let is_due = match only_sparse {
        true => buffers.len() > FEW_BUFFERS && listed() > 2 * views.total_buffer_bytes_used(),
        false => !buffers.is_empty(),
    };
    is_due.then(|| Arc::new(views.gc()) as _)
}

/// The values of a fixed-width array, as any native type of that width.
pub(crate) fn native<T: ArrowNativeType>(array: &dyn Array) -> ScalarBuffer<T> {
    let data = array.to_data();
    let buffer = data.buffers()[0].clone();
    match buffer.as_ptr().align_offset(align_of::<T>()) {
        0 => ScalarBuffer::new(buffer, data.offset(), data.len()),
        // An interval is less strictly aligned than an integer of its width.
        _ => ScalarBuffer::new(buffer.as_slice().into(), data.offset(), data.len()),
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{
        ListBuilder, MapBuilder, StringViewArray, StringViewBuilder, StructArray,
    };
    use datafusion::arrow::compute::concat;

    use super::*;

    const TEXT: &str = "more than twelve bytes";

    #[test]
    fn a_slice_of_many_buffers_gets_one_at_any_depth() {
        let text = StringViewArray::from(vec![Some(TEXT), None]);
        let text = concat(&[&text as &dyn Array; 20]).unwrap().slice(3, 4);
        let record = StructArray::try_from(vec![("text", text.clone())]).unwrap();
        let batch =
            RecordBatch::try_from_iter([("a", text), ("b", Arc::new(record) as _)]).unwrap();
        let compacted = compact_if_sparse(&batch).unwrap();
        assert_eq!(compacted, batch);
        for text in [
            compacted.column(0),
            compacted.column(1).as_struct().column(0),
        ] {
            assert_eq!(text.as_string_view().data_buffers().len(), 1);
        }
    }

    #[test]
    fn a_slice_of_lists_or_maps_counts_and_keeps_only_its_own_text() {
        let mut lists = ListBuilder::new(StringViewBuilder::new());
        let mut maps = MapBuilder::new(None, StringViewBuilder::new(), StringViewBuilder::new());
        for row in 0..1000 {
            lists.append_value([Some(format!("{TEXT}{row}"))]);
            maps.keys().append_value("key");
            maps.values().append_value(format!("{TEXT}{row}"));
            maps.append(true).unwrap();
        }
        let columns: [ArrayRef; 2] = [Arc::new(lists.finish()), Arc::new(maps.finish())];
        for (all, views) in columns.into_iter().zip([1, 2]) {
            let slice = all.slice(500, 10);
            let copy = compact(&slice);
            assert_eq!(&copy, &slice);
            assert!(copy.get_buffer_memory_size() < 1000);
            assert_eq!(bytes_of(&[slice]), 10 * (4 + 16 * views + TEXT.len() + 3));
        }
    }
}
