//! Copies that let go of the buffers which string views share with their source.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::error::ArrowError;

/// A batch has fewer rows if they would take more than this.
pub(crate) const BATCH_BYTES: usize = 8 << 20;

/// `values` with its own copy of any text. A string view would otherwise keep alive, and
/// serialize, every buffer of the batch that it came from.
pub(crate) fn compact(values: &ArrayRef) -> ArrayRef {
    match values.as_string_view_opt() {
        Some(text) => Arc::new(text.gc()),
        None => values.clone(),
    }
}

pub(crate) fn compact_batch(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let columns = batch.columns().iter().map(compact).collect();
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(batch.schema(), columns, &options)
}
