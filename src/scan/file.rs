//! One Parquet file, with whatever has been read of its metadata.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::ScalarValue;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::{
    PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader,
};
use datafusion::physical_plan::metrics::Count;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use roaring::RoaringTreemap;
use tokio::sync::OnceCell;

use super::Footer;
use crate::delta::deletion_vector::DeletionVector;
use crate::delta::stats::FileStats;
use crate::error::{Error, Result};
use crate::storage::Location;
use crate::task::try_join_spawned;

/// Bytes read from a file's end in the hope that they hold the whole footer.
const FOOTER_GUESS: usize = 2048;
const CONCURRENT_FOOTERS: usize = 32;
const FOOTERS_PER_TASK: usize = 4;

/// A data file. Its footer, page index and deletion vector are each read at most once.
#[derive(Debug)]
pub(crate) struct DataFile {
    pub location: Location,
    pub size: u64,
    pub constants: Vec<ScalarValue>,
    pub stats: FileStats,
    /// The table whose log holds the file, and its path there.
    pub logged_as: Option<(Location, String)>,
    pub vector: Option<DeletionVector>,
    dead: OnceCell<RoaringTreemap>,
    footer: OnceCell<Footer>,
    paged_footer: OnceCell<Footer>,
}

impl DataFile {
    pub(crate) fn new(location: Location, size: u64, constants: Vec<ScalarValue>) -> Self {
        Self {
            location,
            size,
            constants,
            stats: FileStats::default(),
            logged_as: None,
            vector: None,
            dead: OnceCell::new(),
            footer: OnceCell::new(),
            paged_footer: OnceCell::new(),
        }
    }

    /// Adds what a Delta log says of the file.
    pub(crate) fn logged(
        self,
        table: &Location,
        path: &str,
        stats: FileStats,
        vector: Option<DeletionVector>,
    ) -> Self {
        Self {
            logged_as: Some((table.clone(), path.to_owned())),
            stats,
            vector,
            ..self
        }
    }

    /// Rows in the file, dead ones included.
    pub async fn rows(&self) -> Result<u64> {
        match self.stats.num_records {
            Some(rows) => Ok(rows),
            None => Ok(self.footer().await?.rows()),
        }
    }

    pub async fn live_rows(&self) -> Result<u64> {
        Ok(self.rows().await?.saturating_sub(self.dead_rows()))
    }

    pub fn dead_rows(&self) -> u64 {
        self.vector.as_ref().map_or(0, DeletionVector::dead_rows)
    }

    /// What `test` says of its footer with the page index.
    pub async fn footer_passes(&self, test: fn(&ParquetMetaData) -> bool) -> Result<bool> {
        Ok(test(self.paged_footer().await?.parquet()))
    }

    /// By what a key index knows the file, if a log holds it.
    pub fn id(&self) -> Option<u64> {
        Some(Self::id_of(&self.logged_as.as_ref()?.1, self.size))
    }

    /// The [id](Self::id) of a file with this path in its table's folder.
    pub fn id_of(path: &str, size: u64) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(path.as_bytes(), size)
    }

    /// The numbers of the dead rows.
    pub async fn dead(&self) -> Result<&RoaringTreemap> {
        let read = || async {
            match &self.vector {
                Some(vector) => vector.read().await,
                None => Ok(RoaringTreemap::new()),
            }
        };
        self.dead.get_or_try_init(read).await
    }

    pub(crate) async fn footer(&self) -> Result<&Footer> {
        let read = || async {
            let reader = ParquetMetaDataReader::new().with_prefetch_hint(Some(FOOTER_GUESS));
            let metadata = reader.load_and_finish(&mut self.reader(), self.size).await;
            let footer = Footer::new(metadata.map_err(|cause| self.unreadable(cause))?);
            footer.map_err(|cause| self.unreadable(cause))
        };
        self.footer.get_or_try_init(read).await
    }

    pub(super) fn known_footer(&self) -> Option<&Footer> {
        self.footer.get()
    }

    /// The footer with the page index, if the file has one.
    pub(super) async fn paged_footer(&self) -> Result<&Footer> {
        let footer = self.footer().await?;
        if footer.page_index_bytes == 0 {
            return Ok(footer);
        }
        let read = || async {
            let metadata = footer.parquet().clone();
            let mut reader = ParquetMetaDataReader::new_with_metadata(metadata)
                .with_page_index_policy(PageIndexPolicy::Optional);
            reader
                .load_page_index(&mut self.reader())
                .await
                .map_err(|cause| self.unreadable(cause))?;
            reader
                .finish()
                .and_then(Footer::new)
                .map_err(|cause| self.unreadable(cause))
        };
        self.paged_footer.get_or_try_init(read).await
    }

    pub(super) fn reader(&self) -> RangeReader {
        RangeReader {
            file: self.location.clone(),
            bytes_read: Count::new(),
        }
    }

    pub(super) fn unreadable(&self, cause: ParquetError) -> Error {
        let store_error = match &cause {
            ParquetError::External(inner) => inner.downcast_ref::<object_store::Error>(),
            _ => None,
        };
        let cause = match store_error {
            Some(object_store::Error::NotFound { .. }) => "the file is missing".into(),
            Some(other) => format!("cannot read the file: {other}"),
            None => {
                format!("not a whole, valid Parquet file ({cause}); replace it or move it away")
            }
        };
        Error::file(&self.location, cause)
    }
}

/// Errors are left for the caller to meet, in the order of the files.
async fn preload(files: Vec<Arc<DataFile>>) -> Result<()> {
    for file in files {
        _ = file.footer().await;
    }
    Ok(())
}

/// The footer of each file, in order.
pub(crate) async fn load_footers(files: &[Arc<DataFile>]) -> Result<Vec<&Footer>> {
    // A disk's reads block, so only tasks of their own put more than one core to work.
    let unread = files
        .iter()
        .filter(|it| it.location.is_on_disk() && it.known_footer().is_none());
    let unread: Vec<_> = unread.cloned().collect();
    if unread.len() > FOOTERS_PER_TASK {
        try_join_spawned(
            unread
                .chunks(FOOTERS_PER_TASK)
                .map(<[_]>::to_vec)
                .map(preload)
                .collect::<Vec<_>>(),
        )
        .await?;
    }
    let reads: Vec<_> = files.iter().map(|file| file.footer()).collect();
    futures::stream::iter(reads)
        .buffered(CONCURRENT_FOOTERS)
        .try_collect()
        .await
}

/// Fetches byte ranges for the Parquet decoder.
#[derive(Clone)]
pub(super) struct RangeReader {
    file: Location,
    bytes_read: Count,
}

impl RangeReader {
    pub fn counting(self, bytes_read: Count) -> Self {
        Self { bytes_read, ..self }
    }
}

fn external(cause: object_store::Error) -> ParquetError {
    ParquetError::External(cause.into())
}

impl AsyncFileReader for RangeReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, ParquetResult<Bytes>> {
        async move {
            Ok(self
                .get_byte_ranges(vec![range])
                .await?
                .pop()
                .unwrap_or_default())
        }
        .boxed()
    }

    fn get_byte_ranges(
        &mut self,
        ranges: Vec<Range<u64>>,
    ) -> BoxFuture<'_, ParquetResult<Vec<Bytes>>> {
        async move {
            let parts = self
                .file
                .store()
                .get_ranges(self.file.path(), &ranges)
                .await
                .map_err(external)?;
            // A store answers a range that runs past the end with the bytes that it has.
            if parts
                .iter()
                .zip(&ranges)
                .any(|(part, range)| range.start + part.len() as u64 != range.end)
            {
                return Err(ParquetError::EOF("the file is cut short".into()));
            }
            self.bytes_read.add(parts.iter().map(Bytes::len).sum());
            Ok(parts)
        }
        .boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, ParquetResult<Arc<ParquetMetaData>>> {
        async move {
            let size = self
                .file
                .store()
                .head(self.file.path())
                .await
                .map_err(external)?
                .size;
            ParquetMetaDataReader::new()
                .load_and_finish(self, size)
                .await
                .map(Arc::new)
        }
        .boxed()
    }
}
