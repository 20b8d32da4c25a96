//! The bytes of a text file, fetched a range at a time for a parser on a blocking thread.

use std::fmt;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use object_store::{GetOptions, ObjectMeta};
use tokio::runtime::Handle;

use super::column_max::ColumnMaxima;
use super::format::extension;
use super::inference::FileLine;
use super::listing::SourceFile;
use crate::error::{Error, Result, Warning};
use crate::storage::{Location, Meter};

/// Ranges grow from the first size to the last, so that a short sample fetches little.
const FIRST_RANGE: u64 = 64 << 10;
const LAST_RANGE: u64 = 4 << 20;
const BUFFER: usize = 32 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct TextFile {
    pub source: SourceFile,
    pub watched: ColumnMaxima,
    compression: FileCompressionType,
    meter: Arc<Meter>,
}

impl TextFile {
    pub(super) fn new(
        source: SourceFile,
        compression: Option<FileCompressionType>,
        meter: &Arc<Meter>,
    ) -> Self {
        meter.saw_file(&source.location);
        let compression = compression.unwrap_or_else(|| extension(&source.name).1);
        Self {
            source,
            watched: ColumnMaxima::default(),
            compression,
            meter: Arc::clone(meter),
        }
    }

    /// Counts the file as read. A sample does not, just as a Parquet footer does not.
    pub(super) fn count_as_read(&self) {
        self.meter.read_file(&self.source.location);
    }

    /// The decompressed bytes, without a byte order mark. Blocks, so keep it off async threads.
    pub(super) fn open(&self) -> Result<impl BufRead + use<>> {
        let ranges = RangeReader {
            location: self.source.location.metered(&self.meter),
            runtime: Handle::try_current().map_err(Error::internal)?,
            left: 0..self.source.size,
            current: Cursor::default(),
            version: None,
        };
        let compression = match self.source.size {
            0 => FileCompressionType::UNCOMPRESSED,
            _ => self.compression,
        };
        let mut input = BufReader::with_capacity(BUFFER, compression.convert_read(ranges)?);
        let start = input.fill_buf().map_err(|e| self.unreadable(e))?;
        if start.starts_with(BYTE_ORDER_MARK) {
            input.consume(BYTE_ORDER_MARK.len());
        }
        Ok(input)
    }

    pub(super) fn place(&self, line: u64) -> FileLine<'_> {
        FileLine {
            file: &self.source.name,
            line,
        }
    }

    pub(super) fn error(&self, cause: impl fmt::Display) -> Error {
        Error::file(&self.source.name, cause)
    }

    pub(super) fn error_at(&self, line: u64, cause: impl fmt::Display) -> Error {
        self.error(format!("line {line}: {cause}"))
    }

    pub(super) fn unreadable(&self, cause: impl fmt::Display) -> Error {
        let how = match self.compression {
            FileCompressionType::GZIP => " as gzip",
            FileCompressionType::ZSTD => " as zstd",
            _ => "",
        };
        self.error(format!("cannot be read{how}: {cause}"))
    }

    pub(super) fn warn(&self, warning: impl fmt::Display) {
        self.meter.warn(Warning::file(&self.source.name, warning));
    }
}

impl fmt::Debug for TextFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.source.name)
    }
}

struct RangeReader {
    location: Location,
    runtime: Handle,
    left: Range<u64>,
    current: Cursor<Bytes>,
    /// The file as the first range found it.
    version: Option<ObjectMeta>,
}

impl RangeReader {
    fn fetch(&mut self) -> io::Result<Bytes> {
        let length = self.left.start.clamp(FIRST_RANGE, LAST_RANGE);
        let range = self.left.start..self.left.end.min(self.left.start + length);
        self.left.start = range.end;
        let options = GetOptions {
            range: Some(range.into()),
            ..GetOptions::default()
        };
        self.runtime.block_on(async {
            let (store, path) = (self.location.store(), self.location.path());
            let answer = store.get_opts(path, options).await?;
            // Otherwise a row could be cut short, or put together from two versions.
            if answer.meta.size != self.left.end
                || *self.version.get_or_insert_with(|| answer.meta.clone()) != answer.meta
            {
                return Err(io::Error::other(
                    "it changed while it was being read; run again once it is complete",
                ));
            }
            Ok(answer.bytes().await?)
        })
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.fill_buf()?.is_empty() && !self.left.is_empty() {
            self.current = Cursor::new(self.fetch()?);
        }
        self.current.read(buffer)
    }
}
