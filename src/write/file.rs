//! Writes a stream of rows, in the order given, as one Parquet file after another.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::SessionState;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::parquet::file::writer::SerializedFileWriter;
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::buffered::BufWriter;
use tokio::io::AsyncWriteExt;

use super::column::Chunk;
use super::index::{FileEntries, Indexer};
use super::order::OrderTracker;
use super::row_group::{RowGroupEncoder, take_pages};
use super::spark;
use super::splice::Splicer;
use crate::error::{Error, Result};
use crate::exec::memory::{Budget, logical_size};
use crate::metrics::OperatorMetrics;
use crate::scan::DataFile;
use crate::table::{Layout, NewFile, Staged, WriteHints};
use crate::task::{joined, spawn};

const FILE_BYTES: usize = 128 << 20;
const PENDING_UPLOADS: usize = 2;
/// Rows are encoded once this many wait, which frees them while they are still in the cache.
pub(super) const SLAB_ROWS: usize = 1 << 14;
/// The most bytes of Arrow data that go into one row group.
const ROW_GROUP_BYTES: usize = 64 << 20;

pub(super) type Uploads = BoxFuture<'static, Result<Vec<NewFile>>>;

/// Where files go, and what they are to be like.
#[derive(Clone)]
pub(crate) struct Sink {
    pub state: Arc<SessionState>,
    pub staged: Arc<Staged>,
    pub layout: Arc<Layout>,
    pub hints: WriteHints,
    /// One for each key whose index entries are gathered.
    pub indexers: Arc<[Indexer]>,
    /// Sorts its files among those that others write for the same commit.
    pub first_run: usize,
    pub metrics: OperatorMetrics,
}

impl Sink {
    pub fn budget(&self) -> Budget {
        Budget::new(self.state.runtime_env())
    }

    /// A row group is held until it is complete, so a low limit makes them smaller.
    pub fn row_group_bytes(&self) -> usize {
        (self.budget().limit() / 16).clamp(4 << 20, ROW_GROUP_BYTES)
    }
}

pub(super) struct FileWriter {
    sink: Sink,
    /// Sorts this writer's files among those of the same commit.
    run: usize,
    partitions: OrderTracker,
    waiting: Vec<RecordBatch>,
    waiting_rows: usize,
    group_rows: usize,
    group_bytes: usize,
    file_rows: usize,
    total_rows: usize,
    open: Option<OpenFile>,
    /// Files on their way to storage, while the next is encoded.
    closing: VecDeque<SpawnedTask<Result<NewFile>>>,
    closed: Vec<NewFile>,
    account: MemoryReservation,
}

struct OpenFile {
    name: String,
    parquet: SerializedFileWriter<Splicer>,
    encoder: RowGroupEncoder,
    upload: BufWriter,
    /// For each of the sink's indexers.
    entries: Vec<FileEntries>,
}

impl OpenFile {
    /// Uploads what has been written.
    async fn send(&mut self) -> Result<()> {
        for part in self.parquet.inner_mut().take() {
            self.upload.put(part).await?;
        }
        Ok(())
    }
}

impl FileWriter {
    pub fn new(sink: &Sink, run: usize) -> Self {
        Self {
            partitions: OrderTracker::new(&sink.layout.order[..sink.layout.partition_keys]),
            sink: sink.clone(),
            run: sink.first_run + run,
            waiting: Vec::new(),
            waiting_rows: 0,
            group_rows: 0,
            group_bytes: 0,
            file_rows: 0,
            total_rows: 0,
            open: None,
            closing: VecDeque::new(),
            closed: Vec::new(),
            account: sink.budget().account("writer"),
        }
    }

    pub async fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let (next_partition, mut start) = (self.partitions.changes(&batch)?, 0);
        while let Some(end) =
            next_partition(start + self.partition_file_rows().saturating_sub(self.file_rows))
        {
            self.push(batch.slice(start, end - start)).await?;
            self.end_file().await?;
            start = end;
        }
        self.push(batch.slice(start, batch.num_rows() - start))
            .await
    }

    /// Says that at least this many rows come.
    pub fn expect_rows(&mut self, rows: usize) {
        self.sink.hints.expected_rows = self.sink.hints.expected_rows.max(rows);
    }

    /// Ends the last file. The uploads go on meanwhile, and the future that this returns waits for them.
    pub async fn finish(mut self) -> Result<Uploads> {
        self.end_file().await?;
        self.account.free();
        Ok(Box::pin(async move {
            self.await_uploads(0).await?;
            Ok(self.closed)
        }))
    }

    /// A file of this many rows ends with its partition, so that an overwrite can drop it whole. The
    /// partitions of an increment are the likeliest to be overwritten again, so each gets a file,
    /// unless they are many: then compaction would only merge the files again.
    fn partition_file_rows(&self) -> usize {
        let sizes = self.sink.layout.sizes;
        let share = if self.sink.layout.few_partitions {
            0
        } else {
            self.sink.hints.expected_rows.max(self.total_rows) / 6
        };
        (share.max(sizes.page_rows)).min(sizes.file_rows.div_ceil(4))
    }

    /// Waits until at most `pending` files are still on their way.
    async fn await_uploads(&mut self, pending: usize) -> Result<()> {
        while self.closing.len() > pending
            && let Some(file) = self.closing.pop_front()
        {
            self.closed.push(joined(file).await?);
        }
        Ok(())
    }

    async fn push(&mut self, mut batch: RecordBatch) -> Result<()> {
        let sizes = self.sink.layout.sizes;
        // A batch of wide rows may fill several row groups.
        let row_bytes = logical_size(&batch)
            .div_ceil(batch.num_rows().max(1))
            .max(1);
        let most_rows = (self.sink.row_group_bytes() / 4 / row_bytes).max(1);
        while batch.num_rows() > 0 {
            let room =
                (sizes.row_group_rows - self.group_rows).min(sizes.file_rows - self.file_rows);
            let part = batch.slice(0, room.min(batch.num_rows()).min(most_rows));
            batch = batch.slice(part.num_rows(), batch.num_rows() - part.num_rows());
            self.waiting_rows += part.num_rows();
            self.file_rows += part.num_rows();
            self.total_rows += part.num_rows();
            self.group_rows += part.num_rows();
            self.group_bytes += part.num_rows() * row_bytes;
            self.waiting.push(part);
            let entries = self.open.iter().flat_map(|file| &file.entries);
            let index: usize = entries.map(FileEntries::bytes).sum();
            self.account.resize(self.group_bytes + index);
            if self.group_rows == sizes.row_group_rows
                || self.group_bytes >= self.sink.row_group_bytes()
            {
                self.end_row_group().await?;
            } else if self.waiting_rows >= SLAB_ROWS.max(sizes.page_rows) {
                self.encode_waiting(false).await?;
            }
            if self.file_rows == sizes.file_rows
                || self
                    .open
                    .as_ref()
                    .is_some_and(|file| file.parquet.bytes_written() >= FILE_BYTES)
            {
                self.end_file().await?;
            }
        }
        Ok(())
    }

    /// Adds the waiting rows' whole pages to the open row group, and with `all` the rest too.
    async fn encode_waiting(&mut self, all: bool) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let mut file = match self.open.take() {
            Some(file) => file,
            None => self.begin_file()?,
        };
        let sizes = self.sink.layout.sizes;
        let pages = take_pages(&mut self.waiting, sizes.page_rows, all);
        self.waiting_rows = self.waiting.iter().map(RecordBatch::num_rows).sum();
        let (indexers, rows) = (self.sink.indexers.clone(), pages.concat());
        let hashing = (!indexers.is_empty() && !rows.is_empty()).then(|| {
            let mut entries = std::mem::take(&mut file.entries);
            spawn(self.sink.metrics.timed(async move {
                for (indexer, entries) in indexers.iter().zip(&mut entries) {
                    if indexer.wants(&rows)? {
                        entries.extend(&indexer.key, &rows)?;
                    }
                }
                Ok(entries)
            }))
        });
        // Whole pages may be followed by any number of rows.
        let group_rows = if all {
            self.group_rows
        } else {
            sizes.row_group_rows
        };
        file.encoder.write(&pages, group_rows).await?;
        if let Some(hashing) = hashing {
            file.entries = joined(hashing).await?;
        }
        self.open = Some(file);
        Ok(())
    }

    async fn end_row_group(&mut self) -> Result<()> {
        self.encode_waiting(true).await?;
        let Some(file) = self.open.as_mut().filter(|_| self.group_rows > 0) else {
            return Ok(());
        };
        let mut chunks = file.encoder.close().await?;
        let mut described = chunks.iter_mut().map(Chunk::close_result).collect_vec();
        spark::drop_unaligned_statistics(&mut described);
        let mut offset = file.parquet.bytes_written();
        for chunk in &mut chunks {
            if let Chunk::Flat(bytes, _) = chunk {
                file.parquet.inner_mut().announce(offset, bytes);
            }
            offset += chunk.close_result().metadata.compressed_size() as usize;
        }
        let mut group = file.parquet.next_row_group()?;
        chunks
            .into_iter()
            .try_for_each(|chunk| chunk.append_to(&mut group))?;
        group.close()?;
        if file.parquet.bytes_written() != offset {
            return Err(Error::internal("a row group is more than its chunks"));
        }
        file.parquet.flush().map_err(Error::upload)?;
        file.send().await?;
        self.sink.staged.meter().wrote_rows(self.group_rows as u64);
        (self.group_rows, self.group_bytes) = (0, 0);
        Ok(())
    }

    fn begin_file(&self) -> Result<OpenFile> {
        let schema = self.sink.staged.schema();
        let sizes = self.sink.layout.sizes;
        let properties = WriterProperties::builder()
            .set_created_by(concat!("accrete version ", env!("CARGO_PKG_VERSION")).into())
            .set_compression(Compression::SNAPPY)
            .set_data_page_row_count_limit(sizes.page_rows)
            .set_write_batch_size(sizes.page_rows.min(1024))
            .build();
        let options = ArrowWriterOptions::new()
            .with_properties(properties)
            .with_skip_arrow_metadata(true);
        let (parquet, columns) =
            ArrowWriter::try_new_with_options(Splicer::default(), schema.clone(), options)?
                .into_serialized_writer()?;
        let metrics = self.sink.metrics.clone();
        let encoder = RowGroupEncoder::new(schema, parquet.schema_descr(), columns, metrics);
        let name = format!(
            "part-{:05}-{:05}-{}.parquet",
            self.run,
            self.closed.len() + self.closing.len(),
            uuid::Uuid::new_v4()
        );
        let location = self.sink.staged.reserve(&name)?;
        let upload = BufWriter::new(location.store().clone(), location.path().clone())
            .with_max_concurrency(2);
        Ok(OpenFile {
            name,
            parquet,
            encoder,
            upload,
            entries: (self.sink.indexers.iter().map(|_| FileEntries::default())).collect(),
        })
    }

    async fn end_file(&mut self) -> Result<()> {
        self.end_row_group().await?;
        self.file_rows = 0;
        let Some(mut file) = self.open.take() else {
            return Ok(());
        };
        let sink = self.sink.clone();
        let footer = file.parquet.finish()?;
        let size = file.parquet.bytes_written() as u64;
        let (id, entries) = (
            DataFile::id_of(&file.name, size),
            std::mem::take(&mut file.entries),
        );
        let closing = async move {
            file.send().await?;
            file.upload.shutdown().await.map_err(Error::upload)?;
            let rows = footer.file_metadata().num_rows() as usize;
            sink.metrics.record_output(rows, size as usize);
            sink.metrics.counter("files_written").add(1);
            NewFile::new(
                file.name,
                size,
                footer,
                sink.layout
                    .bounded_columns(sink.staged.schema())
                    .into_iter(),
            )
        };
        (self.closing).push_back(spawn(self.sink.metrics.timed(closing)));
        self.account.free();
        for (indexer, entries) in self.sink.indexers.iter().zip(entries) {
            indexer.add(id, entries).await?;
        }
        self.await_uploads(PENDING_UPLOADS).await
    }
}
