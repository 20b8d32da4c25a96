//! Gathers a join's output columns, and joins small batches.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::{BatchCoalescer, take};
use datafusion::common::JoinSide;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TryEmitter;

use super::spec::JoinSpec;
use crate::arrays::{BATCH_BYTES, bytes_of};
use crate::exec::operators::columns::{batch_of, nullable_indices};

const BATCH_ROWS: usize = if cfg!(test) { 64 } else { 8192 };

/// How many rows of `width` bytes make a batch.
pub(super) fn batch_rows(width: usize) -> usize {
    (BATCH_BYTES / width.max(1)).clamp(1, BATCH_ROWS)
}

/// Some rows of one side.
pub(super) enum Selection<'a> {
    Slice(&'a RecordBatch, usize, usize),
    Indices(&'a RecordBatch, UInt32Array),
    /// All NULL.
    Absent,
}

impl<'a> Selection<'a> {
    /// Of the probe side, whose columns pass through untouched where each row is taken once.
    pub fn in_order(side: &'a RecordBatch, rows: Vec<u32>) -> Self {
        let start = rows.first().copied().unwrap_or(0);
        let is_slice = rows
            .last()
            .is_some_and(|last| last.wrapping_sub(start) as usize + 1 == rows.len())
            && (start..)
                .zip(&rows)
                .fold(true, |all, (at, row)| all & (at == *row));
        match is_slice {
            true => Self::Slice(side, start as usize, rows.len()),
            false => Self::of(side, rows),
        }
    }

    pub fn of(side: &'a RecordBatch, rows: Vec<u32>) -> Self {
        Self::Indices(side, rows.into())
    }

    /// With NULLs for the rows that are [`NONE`](super::table::NONE).
    pub fn padded(side: &'a RecordBatch, rows: Vec<u32>) -> Self {
        match nullable_indices(rows) {
            rows if rows.null_count() == rows.len() => Self::Absent,
            rows => Self::Indices(side, rows),
        }
    }

    pub fn column(&self, index: usize) -> Result<Option<ArrayRef>> {
        Ok(match self {
            Self::Slice(side, start, rows) => Some(side.column(index).slice(*start, *rows)),
            Self::Indices(side, rows) => Some(take(side.column(index), rows, None)?),
            Self::Absent => None,
        })
    }
}

pub(super) struct Output {
    spec: Arc<JoinSpec>,
    emitter: TryEmitter<RecordBatch, DataFusionError>,
    /// Small batches that wait for more, and their bytes.
    small: BatchCoalescer,
    bytes: usize,
    /// A batch of this many rows goes out as it is.
    enough: usize,
}

impl Output {
    pub fn new(spec: &Arc<JoinSpec>, emitter: TryEmitter<RecordBatch, DataFusionError>) -> Self {
        let rows = spec.fetch.map_or(BATCH_ROWS, |it| it.clamp(1, BATCH_ROWS));
        Self {
            small: BatchCoalescer::new(spec.schema.clone(), rows),
            spec: spec.clone(),
            emitter,
            bytes: 0,
            enough: rows / 4,
        }
    }

    pub async fn push(
        &mut self,
        rows: usize,
        [build, probe]: [Selection<'_>; 2],
        marks: Option<BooleanBuffer>,
    ) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let mut columns = Vec::with_capacity(self.spec.columns.len());
        for (column, field) in self.spec.columns.iter().zip(self.spec.schema.fields()) {
            let values = match column.side {
                JoinSide::Left => build.column(column.index)?,
                JoinSide::Right => probe.column(column.index)?,
                JoinSide::None => (marks.clone()).map(|it| Arc::new(BooleanArray::from(it)) as _),
            };
            columns.push(values.unwrap_or_else(|| new_null_array(field.data_type(), rows)));
        }
        let batch = batch_of(&self.spec.schema, columns, rows)?;
        let bytes = if rows < self.enough {
            bytes_of(batch.columns())
        } else {
            BATCH_BYTES
        };
        let is_large = bytes >= BATCH_BYTES / 4;
        if is_large || self.bytes + bytes > BATCH_BYTES {
            self.flush().await?;
        }
        if is_large {
            self.emitter.emit(batch).await;
            return Ok(());
        }
        self.bytes += bytes;
        self.small.push_batch(batch)?;
        self.emit_completed().await;
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.small.finish_buffered_batch()?;
        self.emit_completed().await;
        Ok(())
    }

    async fn emit_completed(&mut self) {
        while let Some(batch) = self.small.next_completed_batch() {
            self.bytes = 0;
            self.emitter.emit(batch).await;
        }
    }
}
