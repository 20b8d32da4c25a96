//! Encodes one row group as its rows come, each column on a task of its own.

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::runtime::SpawnedTask;
use datafusion::parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, compute_leaves,
};
use datafusion::parquet::schema::types::SchemaDescriptor;
use itertools::Itertools;

use super::file::Sink;
use crate::error::Result;
use crate::metrics::OperatorMetrics;
use crate::task::{joined, spawn, try_join_spawned};

/// One of the table's columns, with a writer for each of its leaves.
type Column = (FieldRef, Vec<ArrowColumnWriter>);

pub(super) struct RowGroup {
    /// Each column, once it has taken the rows given so far.
    columns: Vec<SpawnedTask<Result<Column>>>,
    metrics: OperatorMetrics,
}

impl RowGroup {
    pub fn new(
        sink: &Sink,
        leaves: &SchemaDescriptor,
        writers: Vec<ArrowColumnWriter>,
        batches: &[RecordBatch],
    ) -> Self {
        let fields = sink.staged.schema().fields().iter();
        let mut columns = fields.map(|it| (it.clone(), Vec::new())).collect_vec();
        for (leaf, writer) in writers.into_iter().enumerate() {
            columns[leaves.get_column_root_idx(leaf)].1.push(writer);
        }
        Self::encoding(columns, batches, sink.metrics.clone())
    }

    /// Waits only for the rows before `batches`, so that the next are computed while these are encoded.
    pub async fn extend(self, batches: &[RecordBatch]) -> Result<Self> {
        let columns = futures::future::try_join_all(self.columns.into_iter().map(joined)).await?;
        Ok(Self::encoding(columns, batches, self.metrics))
    }

    fn encoding(columns: Vec<Column>, batches: &[RecordBatch], metrics: OperatorMetrics) -> Self {
        let columns = columns.into_iter().enumerate();
        let tasks = columns.map(|(position, (field, mut writers))| {
            let arrays = batches.iter().map(|batch| batch.column(position).clone());
            let arrays: Vec<ArrayRef> = arrays.collect();
            spawn(metrics.timed(async move {
                for array in arrays {
                    for (writer, leaf) in writers.iter_mut().zip(compute_leaves(&field, &array)?) {
                        writer.write(&leaf)?;
                    }
                }
                Ok((field, writers))
            }))
        });
        let columns = tasks.collect();
        Self { columns, metrics }
    }

    pub async fn close(self) -> Result<Vec<ArrowColumnChunk>> {
        let close = |column: SpawnedTask<Result<Column>>| async {
            let writers = joined(column).await?.1.into_iter();
            writers.map(|writer| Ok(writer.close()?)).collect()
        };
        let closing = (self.columns.into_iter()).map(|column| self.metrics.timed(close(column)));
        let chunks: Vec<Vec<_>> = try_join_spawned(closing.collect_vec()).await?;
        Ok(chunks.into_iter().flatten().collect())
    }
}

/// `batches`, which start at `first_row` of their row group, cut where its pages end.
/// Parquet ends a page only between batches, of a size that depends on the column's NULLs.
pub(super) fn in_pages(
    batches: Vec<RecordBatch>,
    first_row: usize,
    page_rows: usize,
) -> Vec<RecordBatch> {
    let (mut parts, mut row) = (Vec::new(), first_row);
    for batch in batches {
        let mut start = 0;
        while start < batch.num_rows() {
            let length = (page_rows - row % page_rows).min(batch.num_rows() - start);
            parts.push(batch.slice(start, length));
            (start, row) = (start + length, row + length);
        }
    }
    parts
}
