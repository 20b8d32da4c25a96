//! Encodes a file's row groups as their rows come, each column on a task of its own.

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::datatypes::Schema;
use datafusion::parquet::arrow::arrow_writer::ArrowRowGroupWriterFactory;
use datafusion::parquet::schema::types::SchemaDescriptor;
use futures::FutureExt;
use futures::future::{BoxFuture, ready, try_join_all};
use itertools::Itertools;

use super::column::{Chunk, ColumnWriter};
use crate::error::Result;
use crate::metrics::OperatorMetrics;
use crate::task::{joined, release_woken, spawn};

/// Fewer rows are not worth waking another thread for each column.
const SPAWNED_ROWS: usize = 2048;

/// The rows of one page.
pub(super) type Page = Vec<RecordBatch>;

pub(super) struct RowGroupEncoder {
    /// Each column, once it has taken the rows given so far.
    columns: Vec<BoxFuture<'static, Result<ColumnWriter>>>,
    /// The column that each Parquet leaf belongs to.
    roots: Vec<usize>,
    factory: ArrowRowGroupWriterFactory,
    rows: usize,
    metrics: OperatorMetrics,
}

impl RowGroupEncoder {
    pub fn new(
        schema: &Schema,
        leaves: &SchemaDescriptor,
        factory: ArrowRowGroupWriterFactory,
        metrics: OperatorMetrics,
    ) -> Self {
        let roots = (0..leaves.num_columns()).map(|leaf| leaves.get_column_root_idx(leaf));
        let roots = roots.collect_vec();
        let columns = schema.fields().iter().enumerate().map(|(root, field)| {
            let first_leaf = leaves.columns().get(roots.partition_point(|&it| it < root));
            ready(Ok(ColumnWriter::new(field.clone(), first_leaf.cloned()))).boxed()
        });
        Self {
            columns: columns.collect(),
            roots,
            factory,
            rows: 0,
            metrics,
        }
    }

    /// Waits only for the rows before `pages`, so that the next are computed while these are encoded.
    /// The row group is expected to reach `group_rows`.
    pub async fn write(&mut self, pages: &[Page], group_rows: usize) -> Result<()> {
        let mut columns = try_join_all(self.columns.drain(..)).await?;
        if self.rows == 0 && columns.iter().any(ColumnWriter::needs_leaves) {
            // The row group's number matters only to encryption.
            let leaves = self.factory.create_column_writers(0)?;
            for (leaf, &root) in leaves.into_iter().zip(&self.roots) {
                if columns[root].needs_leaves() {
                    columns[root].leaves.push(leaf);
                }
            }
        }
        self.rows += pages
            .iter()
            .flatten()
            .map(RecordBatch::num_rows)
            .sum::<usize>();
        for (position, mut column) in columns.into_iter().enumerate() {
            let parts = |page: &Page| page.iter().map(|it| it.column(position).clone()).collect();
            let pages: Vec<Vec<ArrayRef>> = pages.iter().map(parts).collect();
            let work = async move { column.write(&pages, group_rows).map(|()| column) };
            self.columns.push(self.run(work.boxed()));
        }
        if self.rows >= SPAWNED_ROWS {
            release_woken();
        }
        Ok(())
    }

    /// Ends the row group, and gives a chunk for each leaf.
    pub async fn close(&mut self) -> Result<Vec<Chunk>> {
        let close = |column: BoxFuture<'static, Result<ColumnWriter>>| {
            let work = async move {
                let mut column = column.await?;
                Ok((column.close()?, column))
            };
            work.boxed()
        };
        let closing = std::mem::take(&mut self.columns).into_iter().map(close);
        let closed = try_join_all(closing.map(|it| self.run(it)).collect_vec()).await?;
        let mut chunks = Vec::new();
        for (own, column) in closed {
            chunks.extend(own);
            self.columns.push(ready(Ok(column)).boxed());
        }
        self.rows = 0;
        Ok(chunks)
    }

    fn run<T: Send + 'static>(
        &self,
        work: BoxFuture<'static, Result<T>>,
    ) -> BoxFuture<'static, Result<T>> {
        match self.rows < SPAWNED_ROWS {
            true => work,
            false => Box::pin(joined(spawn(self.metrics.timed(work)))),
        }
    }
}

/// Takes the whole pages from the start of `batches`, and with `all` the last rows too.
pub(super) fn take_pages(batches: &mut Vec<RecordBatch>, page_rows: usize, all: bool) -> Vec<Page> {
    let (mut pages, mut rows) = (Vec::new(), 0);
    for batch in std::mem::take(batches) {
        let mut start = 0;
        while start < batch.num_rows() {
            let length = (page_rows - rows).min(batch.num_rows() - start);
            batches.push(batch.slice(start, length));
            (start, rows) = (start + length, (rows + length) % page_rows);
            if rows == 0 {
                pages.push(std::mem::take(batches));
            }
        }
    }
    if all && rows > 0 {
        pages.push(std::mem::take(batches));
    }
    pages
}
