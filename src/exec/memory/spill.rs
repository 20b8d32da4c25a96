//! Rows in spill files.

use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream as Rows, SpillFile};
use datafusion::physical_plan::SpillManager;
use futures::{StreamExt, TryStreamExt};

use super::budget::{Budget, logical_size, stream_of};

/// Appends a batch, or ends the file and gives it. DataFusion does not export the type of an open file.
type Append = dyn FnMut(Option<&RecordBatch>) -> Result<Option<Arc<dyn SpillFile>>> + Send;

/// A file that takes batches as they come.
pub(in crate::exec) struct SpillWriter {
    append: Box<Append>,
    /// Batches are sliced to this size, so that a merge can hold one from each of many files.
    batch_bytes: usize,
    written: SpilledRows,
}

impl SpillWriter {
    pub fn new(budget: &Budget, schema: SchemaRef) -> Result<Self> {
        let files = budget.spill_manager(schema);
        let mut file = files.create_in_progress_file("spilling")?;
        Ok(Self {
            append: Box::new(move |batch| match batch {
                Some(batch) => file.append_batch(batch).map(|_| None),
                None => file.finish(),
            }),
            batch_bytes: (budget.limit() / 1024).clamp(64 << 10, 4 << 20),
            written: SpilledRows {
                files,
                file: None,
                rows: 0,
                bytes: 0,
                largest_batch: 0,
            },
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let (rows, bytes, written) = (batch.num_rows(), logical_size(batch), &mut self.written);
        let slices = bytes.div_ceil(self.batch_bytes).max(1);
        let step = rows.div_ceil(slices).clamp(64, 8192);
        written.rows += rows;
        written.bytes += bytes;
        written.largest_batch = (written.largest_batch).max(bytes / rows.max(1) * step.min(rows));
        for start in (0..rows).step_by(step) {
            (self.append)(Some(&batch.slice(start, step.min(rows - start))))?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<SpilledRows> {
        self.written.file = (self.append)(None)?;
        Ok(self.written)
    }
}

/// Rows on disk, which are removed when the last clone and the last reader are dropped.
#[derive(Clone)]
pub(crate) struct SpilledRows {
    files: SpillManager,
    file: Option<Arc<dyn SpillFile>>,
    pub rows: usize,
    pub bytes: usize,
    pub(in crate::exec) largest_batch: usize,
}

impl SpilledRows {
    pub fn read(&self) -> Rows {
        let (files, file) = (self.files.clone(), self.file.clone());
        let batches = futures::stream::iter(file)
            .map(move |file| files.read_spill_as_stream_unbuffered(file, None))
            .try_flatten();
        stream_of(self.files.schema().clone(), batches)
    }
}

impl fmt::Debug for SpilledRows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} rows on disk", self.rows)
    }
}
