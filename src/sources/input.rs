//! The bytes of a text file, fetched a range at a time for a parser on a blocking thread.

use std::fmt;
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use datafusion::datasource::file_format::file_compression_type::FileCompressionType;
use object_store::{GetOptions, GetResultPayload, ObjectMeta};
use tokio::runtime::Handle;

use super::FilePart;
use super::chunk::{Chunk, ChunkEnd, Position};
use super::column_max::ColumnMaxima;
use super::format::extension;
use super::inference::FileLine;
use super::listing::SourceFile;
use crate::error::{Error, Result, Warning};
use crate::storage::{Location, Meter};

/// Ranges grow to this size, so that a short sample fetches little.
const LAST_RANGE: u64 = 4 << 20;
/// A guess at how many times larger a compressed file's text is.
const COMPRESSION_RATIO: u64 = 5;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct TextFile {
    pub source: SourceFile,
    pub watched: ColumnMaxima,
    metered: Location,
    /// The bytes before this offset hold no wanted record.
    wanted_from: u64,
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
            metered: source.location.metered(meter),
            source,
            watched: ColumnMaxima::default(),
            wanted_from: 0,
            compression,
            meter: Arc::clone(meter),
        }
    }

    /// The location of `part` is metered already.
    pub(super) fn of_part(
        part: FilePart,
        compression: Option<FileCompressionType>,
        meter: &Arc<Meter>,
    ) -> Self {
        let source = SourceFile {
            name: part.name,
            location: part.location,
            size: part.bytes,
            modified: 0,
            edition: String::new(),
            has_etag: false,
        };
        Self {
            wanted_from: part.start,
            metered: source.location.clone(),
            ..Self::new(source, compression, meter)
        }
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.compression.is_compressed()
    }

    /// Counts the file as read. A sample does not, just as a Parquet footer does not.
    pub(super) fn count_as_read(&self) {
        self.meter.read_file(&self.source.location);
    }

    /// About how long its text is.
    pub(super) fn text_bytes(&self) -> u64 {
        match self.compression.is_compressed() {
            true => self.source.size * COMPRESSION_RATIO,
            false => self.source.size - self.wanted_from,
        }
    }

    /// Starts to read it, with a request for `first_range` bytes. Blocks, so keep it off async threads.
    pub(super) fn open(&self, first_range: usize) -> Result<Input<'_>> {
        let ranges = RangeReader {
            location: self.metered.clone(),
            runtime: Handle::try_current().map_err(Error::internal)?,
            first_range: first_range as u64,
            left: 0..self.source.size,
            current: (Box::new(io::empty()) as Box<dyn Read + Send>).take(0),
            version: None,
        };
        let reader = match self.source.size > 0 && self.compression.is_compressed() {
            true => Reader::Decompressed(self.compression.convert_read(ranges)?),
            false => Reader::Plain(Box::new(ranges)),
        };
        let mut input = Input {
            file: self,
            reader,
            bytes: Vec::new(),
            is_complete: false,
            start: Position::default(),
        };
        input.fill(BYTE_ORDER_MARK.len())?;
        if input.bytes == BYTE_ORDER_MARK {
            input.bytes.clear();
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

    fn unreadable(&self, cause: impl fmt::Display) -> Error {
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

/// A file's text, decompressed and without a byte order mark.
pub(super) struct Input<'a> {
    pub file: &'a TextFile,
    reader: Reader,
    /// What has been read, and is in no chunk yet.
    pub bytes: Vec<u8>,
    /// Whether the file ends with those bytes.
    pub is_complete: bool,
    /// Where the first chunk starts.
    pub start: Position,
}

enum Reader {
    Plain(Box<RangeReader>),
    Decompressed(Box<dyn Read + Send>),
}

impl Input<'_> {
    /// Reads until there are `length` bytes, or the file ends.
    pub fn fill(&mut self, length: usize) -> Result<()> {
        let wanted = length.saturating_sub(self.bytes.len());
        if self.is_complete || wanted == 0 {
            return Ok(());
        }
        (self.bytes).reserve_exact(wanted.min(self.file.text_bytes() as usize + 1));
        let read = match &mut self.reader {
            Reader::Plain(ranges) => ranges.append(wanted, &mut self.bytes),
            Reader::Decompressed(text) => text.take(wanted as u64).read_to_end(&mut self.bytes),
        };
        self.is_complete = read.map_err(|cause| self.file.unreadable(cause))? < wanted;
        Ok(())
    }

    /// Drops what comes before the first record, such as a header.
    pub fn skip(&mut self, length: usize) {
        self.start = self.start.then(Position::after(&self.bytes[..length]));
        self.bytes.drain(..length);
    }

    /// Moves on from the first record to the first that is wanted. Lines are then not counted from the file's start.
    pub fn skip_unwanted(&mut self) -> Result<()> {
        let (Reader::Plain(ranges), offset @ 1..) = (&mut self.reader, self.file.wanted_from)
        else {
            return Ok(());
        };
        if ranges.left.start - ranges.current.limit() > offset {
            return Err(self
                .file
                .error("its new lines bear on how the old ones are read"));
        }
        ranges.left.start = offset;
        ranges.current.set_limit(0);
        self.bytes.clear();
        Ok(())
    }

    /// Up to `length` bytes, which end at their `split_point` if they have one.
    pub fn next_chunk(
        &mut self,
        length: usize,
        split_point: impl Fn(&[u8]) -> Option<usize>,
    ) -> Result<Chunk> {
        self.fill(length)?;
        let (cut, end) = match self.bytes.get(..length).map(split_point) {
            None => (self.bytes.len(), ChunkEnd::File),
            Some(Some(cut)) => (cut, ChunkEnd::SplitPoint),
            Some(None) => (length, ChunkEnd::Anywhere),
        };
        let rest = self.bytes.split_off(cut);
        let bytes = std::mem::replace(&mut self.bytes, rest);
        Ok(Chunk { bytes, end })
    }
}

struct RangeReader {
    location: Location,
    runtime: Handle,
    first_range: u64,
    left: Range<u64>,
    current: io::Take<Box<dyn Read + Send>>,
    /// The file as the first range found it.
    version: Option<ObjectMeta>,
}

fn changed() -> io::Error {
    io::Error::other("it changed while it was being read; run again once it is complete")
}

impl RangeReader {
    /// Fetches the next range if the current one is used up, and tells whether there is more to read.
    fn has_more(&mut self) -> io::Result<bool> {
        if self.current.limit() > 0 || self.left.is_empty() {
            return Ok(self.current.limit() > 0);
        }
        let length = self.left.start.min(LAST_RANGE).max(self.first_range);
        let range = self.left.start..self.left.end.min(self.left.start + length);
        self.left.start = range.end;
        let options = GetOptions {
            range: Some(range.clone().into()),
            ..GetOptions::default()
        };
        let (store, path) = (self.location.store(), self.location.path());
        let answer = self.runtime.block_on(store.get_opts(path, options))?;
        // Otherwise a row could be cut short, or put together from two versions.
        if answer.meta.size != self.left.end
            || *self.version.get_or_insert_with(|| answer.meta.clone()) != answer.meta
        {
            return Err(changed());
        }
        let bytes: Box<dyn Read + Send> = match answer.payload {
            GetResultPayload::File(mut file, _) => {
                file.seek(SeekFrom::Start(range.start))?;
                Box::new(file)
            }
            GetResultPayload::Stream(_) => {
                Box::new(Cursor::new(self.runtime.block_on(answer.bytes())?))
            }
        };
        self.current = bytes.take(range.end - range.start);
        Ok(true)
    }

    /// Unlike `read`, this fills `bytes` from a local file with no copy between, and without clearing them first.
    fn append(&mut self, wanted: usize, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let mut done = 0;
        while done < wanted && self.has_more()? {
            let mut part = self.current.by_ref().take((wanted - done) as u64);
            done += Some(part.read_to_end(bytes)?)
                .filter(|&it| it > 0)
                .ok_or_else(changed)?;
        }
        Ok(done)
    }
}

impl Read for RangeReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() || !self.has_more()? {
            return Ok(0);
        }
        Some(self.current.read(buffer)?)
            .filter(|&it| it > 0)
            .ok_or_else(changed)
    }
}
