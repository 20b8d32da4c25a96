//! Writes the rows that a change retires into a file of their own, for the table's change feed.
//!
//! Each reader of the feed would otherwise fetch a page of every column for each of those rows, and
//! take all rows of a rewritten file for changes.

use bytes::Bytes;
use datafusion::logical_expr::LogicalPlan;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties};
use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::Writer;
use super::stage::as_stored;
use crate::error::Result;
use crate::exec::execute;
use crate::scan::FileSet;

/// A table with fewer rows is read whole in the time that one more file takes.
const FEW_ROWS: u64 = 4096;
/// The file is encoded in memory, and each reader checks all of it. More rows are cheap enough to read in place.
const MOST_BYTES: usize = 8 << 20;

impl Writer {
    /// Encodes and counts `rows`, which retire from `stored`. `None` if they are not worth a file.
    pub fn encode_retired<'a>(
        &'a self,
        stored: &'a FileSet,
        rows: Option<&'a LogicalPlan>,
    ) -> BoxFuture<'a, Result<Option<(Bytes, u64)>>> {
        Box::pin(async move {
            let Some(rows) = rows else {
                return Ok(None);
            };
            let all = stored.live_rows().await?;
            if all < FEW_ROWS {
                return Ok(None);
            }
            let schema = self.staged.schema();
            let properties = WriterProperties::builder()
                .set_compression(Compression::SNAPPY)
                .set_dictionary_enabled(false)
                .set_statistics_enabled(EnabledStatistics::Chunk)
                .build();
            let options = ArrowWriterOptions::new()
                .with_properties(properties)
                .with_skip_arrow_metadata(true);
            let mut file = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options)?;
            let rows = crate::exec::conform(rows.clone(), schema)?;
            let partitions = execute(&self.state, &rows, "keep the retired rows").await?;
            let partitions = (partitions.into_iter()).map(|rows| as_stored(rows, schema.clone()));
            let (mut batches, mut count) = (futures::stream::select_all(partitions), 0);
            while let Some(batch) = batches.try_next().await? {
                count += batch.num_rows() as u64;
                file.write(&batch)?;
                if 2 * count > all || file.bytes_written() + file.memory_size() > MOST_BYTES {
                    return Ok(None);
                }
            }
            Ok(Some((file.into_inner()?.into(), count)).filter(|_| count > 0))
        })
    }
}
