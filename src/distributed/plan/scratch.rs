//! Rows that one job leaves for the next, such as a merge's batch, as Arrow files in the table's folder.
//!
//! Parquet could not hold all of a query's types. The Delta log never names these files.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::arrow::ipc::CompressionType;
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use datafusion::catalog::{Session, TableProvider};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{Expr, TableType};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use object_store::ObjectStoreExt;
use object_store::buffered::BufWriter;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use super::{Plan, PlanSize, Site, StepExec, StepKind, items};
use crate::arrays::compact_batch;
use crate::distributed::wire::Blob;
use crate::error::{Error, Result};
use crate::exec::memory::logical_size;

/// Less than this is not worth a file.
const INLINE_BYTES: usize = 8 << 10;
const READ_BYTES: u64 = 8 << 20;

/// The rows of one partition.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(in crate::distributed) struct ScratchPart {
    /// The URL and size of its file, unless it is `inline`.
    file: Option<(String, u64)>,
    inline: Blob,
    size: PlanSize,
}

impl ScratchPart {
    /// Stores `rows` in a new file, whose URL begins with `prefix`.
    pub async fn write(
        mut rows: SendableRecordBatchStream,
        prefix: &str,
        site: &Site,
    ) -> Result<Self> {
        let url = format!("{prefix}{}.arrows", uuid::Uuid::new_v4());
        let file = site.metered(&url)?;
        let options =
            IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD))?;
        let mut encoder = StreamWriter::try_new_with_options(Vec::new(), &rows.schema(), options)?;
        let mut upload =
            BufWriter::new(file.store().clone(), file.path().clone()).with_max_concurrency(2);
        let (mut part, mut sent) = (Self::default(), 0);
        while let Some(batch) = rows.try_next().await? {
            if batch.num_rows() == 0 {
                continue;
            }
            part.size.rows += batch.num_rows() as u64;
            part.size.bytes += logical_size(&batch) as u64;
            encoder.write(&compact_batch(&batch)?)?;
            if encoder.get_ref().len() > INLINE_BYTES {
                sent += encoder.get_ref().len();
                upload.put(std::mem::take(encoder.get_mut()).into()).await?;
            }
        }
        let rest = encoder.into_inner()?;
        if sent == 0 {
            part.inline = Blob(rest);
            return Ok(part);
        }
        part.file = Some((url, (sent + rest.len()) as u64));
        upload.put(rest.into()).await?;
        upload.shutdown().await.map_err(Error::upload)?;
        Ok(part)
    }

    pub(super) fn read(self, site: &Site) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let url = self.file.as_ref().map_or("", |(url, _)| url).to_owned();
        let chunks = match self.file {
            None => futures::stream::iter([Ok(Buffer::from(self.inline.0))]).boxed(),
            Some((url, size)) => {
                let file = site.metered(&url)?;
                let chunk = move |start: u64| {
                    let (file, range) = (file.clone(), start..size.min(start + READ_BYTES));
                    async move {
                        let bytes = file.store().get_range(file.path(), range).await;
                        bytes
                            .map(Buffer::from)
                            .map_err(|cause| Error::file(&file, cause))
                    }
                };
                let starts = (0..size).step_by(READ_BYTES as usize);
                futures::stream::iter(starts).then(chunk).boxed()
            }
        };
        let start = (
            chunks,
            StreamDecoder::new(),
            Buffer::default(),
            self.size.rows,
            url,
        );
        let batches = futures::stream::try_unfold(start, |state| async move {
            let (mut chunks, mut decoder, mut chunk, left, url) = state;
            if left == 0 {
                return Ok(None);
            }
            loop {
                if let Some(batch) = decoder.decode(&mut chunk)? {
                    let left = left.saturating_sub(batch.num_rows() as u64);
                    return Ok(Some((batch, (chunks, decoder, chunk, left, url))));
                }
                let next = chunks.try_next().await?;
                chunk = next.ok_or_else(|| Error::file(&url, "the file is cut short"))?;
            }
        });
        Ok(batches.boxed())
    }
}

/// Owns scratch files on the driver. They are deleted once no plan needs them, so that a backfill
/// does not keep all its batches to the end.
#[derive(Debug)]
pub(in crate::distributed) struct Scratch {
    pub parts: Vec<ScratchPart>,
    pub schema: SchemaRef,
    pub site: Arc<Site>,
}

impl Scratch {
    pub fn size(&self) -> PlanSize {
        self.parts.iter().map(|part| part.size).sum()
    }

    /// A plan that reads the `columns`, with a partition for each part that has rows.
    pub(super) fn scan(self: &Arc<Self>, columns: Vec<usize>) -> Result<StepExec> {
        let nothing = ScratchPart::default();
        let parts = self.parts.iter().filter(|part| part.size.rows > 0);
        let parts = items::leaf(&parts.pad_using(1, |_| &nothing).collect_vec())?;
        let schema = Arc::new(self.schema.project(&columns)?);
        // The estimate counts only the projected columns.
        let mut size = self.size();
        size.bytes =
            size.bytes * columns.len().max(1) as u64 / self.schema.fields().len().max(1) as u64;
        let step = StepExec::new(StepKind::Read(columns), schema, vec![parts], &self.site);
        Ok(step.sized(size).holding(self))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let files = self.parts.iter().filter_map(|part| part.file.as_ref());
        let files = (files.filter_map(|(url, _)| self.site.metered(url).ok())).collect_vec();
        // Any file that this misses is deleted at the end of the run.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                for file in files {
                    _ = file.store().delete(file.path()).await;
                }
            });
        }
    }
}

/// Parts as a table, which the driver can read as well as executors.
#[derive(Debug)]
pub(in crate::distributed) struct ScratchTable(pub Arc<Scratch>);

#[async_trait]
impl TableProvider for ScratchTable {
    fn schema(&self) -> SchemaRef {
        self.0.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> datafusion::error::Result<Plan> {
        let all = || (0..self.0.schema.fields().len()).collect();
        Ok(Arc::new(
            self.0.scan(projection.cloned().unwrap_or_else(all))?,
        ))
    }
}
