//! Pieces of a text file that can be parsed apart from each other.
//!
//! Only a parse from the start can tell for sure where a record ends, since a line break may be inside
//! quotes. So a file is cut where a record *probably* ends, and each chunk's parse shows whether that
//! was so. If not, [`Progress`] joins the unfinished record to the next chunk.

use datafusion::arrow::error::ArrowError;

use super::input::TextFile;
use crate::error::{Error, Result};

/// The longest record that is read, so that its offsets fit Arrow's.
pub(super) const LONGEST_RECORD: usize = 1 << 30;

pub(super) struct Chunk {
    pub bytes: Vec<u8>,
    pub end: ChunkEnd,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ChunkEnd {
    File,
    /// Probably where a record ends.
    SplitPoint,
    /// Anywhere in a long record, even within a token, so that it must not be parsed yet.
    Anywhere,
}

/// What is wrong with some text, and at which of its bytes.
#[derive(Debug)]
pub(super) struct Fault {
    pub offset: usize,
    pub cause: String,
    /// Whether the message names the column as well as the line.
    pub has_column: bool,
}

impl Fault {
    #[cold]
    pub fn new(offset: usize, cause: impl Into<String>) -> Self {
        Self {
            offset,
            cause: cause.into(),
            has_column: false,
        }
    }

    pub fn not_utf8(offset: usize) -> Self {
        Self::new(offset, "the text is not UTF-8; save the file as UTF-8")
    }

    /// Its words, for a fault in `bytes`, which stand at `start` in their file.
    pub fn message(&self, bytes: &[u8], start: Position) -> String {
        let (at, cause) = (
            start.then(Position::after(&bytes[..self.offset])),
            &self.cause,
        );
        match self.has_column {
            true => format!("{cause} at line {} column {}", at.line(), at.column),
            false => format!("line {}: {cause}", at.line()),
        }
    }
}

impl From<ArrowError> for Fault {
    fn from(error: ArrowError) -> Self {
        Self::new(0, error.to_string())
    }
}

/// A place in text: the line breaks before it, and the bytes since the last of them.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Position {
    breaks: u64,
    column: u64,
}

impl Position {
    /// A line ends with `\n`, `\r\n` or `\r`.
    pub fn after(bytes: &[u8]) -> Self {
        let is_alone = |at: &usize| bytes.get(at + 1) != Some(&b'\n');
        let returns = memchr::memchr_iter(b'\r', bytes).filter(is_alone).count();
        let line_start = memchr::memrchr2(b'\n', b'\r', bytes).map_or(0, |at| at + 1);
        Self {
            breaks: (memchr::memchr_iter(b'\n', bytes).count() + returns) as u64,
            column: (bytes.len() - line_start) as u64,
        }
    }

    /// Where text that starts here and that reaches to `length` ends.
    pub fn then(self, length: Self) -> Self {
        Self {
            breaks: self.breaks + length.breaks,
            column: length.column + if length.breaks == 0 { self.column } else { 0 },
        }
    }

    pub fn line(self) -> u64 {
        self.breaks + 1
    }
}

/// Tells the lines of offsets in some text, which must be asked for in rising order.
pub(super) struct LineCounter<'a> {
    bytes: &'a [u8],
    offset: usize,
    position: Position,
}

impl<'a> LineCounter<'a> {
    pub fn new(bytes: &'a [u8], start: Position) -> Self {
        Self {
            bytes,
            offset: 0,
            position: start,
        }
    }

    pub fn line_at(&mut self, offset: usize) -> u64 {
        let passed = Position::after(&self.bytes[self.offset..offset]);
        (self.offset, self.position) = (offset, self.position.then(passed));
        self.position.line()
    }
}

/// The longest start of `bytes` that is UTF-8.
pub(super) fn valid_start(bytes: &[u8]) -> &str {
    simdutf8::basic::from_utf8(bytes)
        .unwrap_or_else(|_| bytes.utf8_chunks().next().map_or("", |it| it.valid()))
}

/// What a parser made of a chunk's whole records.
pub(super) struct Parsed<T> {
    pub value: T,
    /// How many bytes those records take, and how far that is.
    length: usize,
    extent: Position,
}

impl Chunk {
    /// `parse` gets the text and whether the file ends with it. It gives a value and the length of the
    /// records that it read, or no length if it wants no more of the file.
    pub fn parse<T>(
        &self,
        parse: impl FnOnce(&str, bool) -> Result<(T, Option<usize>), Fault>,
    ) -> Result<Parsed<T>, Fault> {
        let text = valid_start(&self.bytes);
        let is_valid = text.len() == self.bytes.len();
        let (value, length) = parse(text, is_valid && self.end == ChunkEnd::File)?;
        if !is_valid && length.is_some() {
            return Err(Fault::not_utf8(text.len()));
        }
        let length = length.unwrap_or(self.bytes.len());
        Ok(Parsed {
            value,
            length,
            extent: Position::after(&self.bytes[..length]),
        })
    }
}

/// How far a file has been parsed.
pub(super) struct Progress<'a> {
    file: &'a TextFile,
    /// Where the next record starts.
    pub position: Position,
    /// What has been read of that record.
    pub unfinished: Vec<u8>,
    /// It is parsed again only once it has doubled, which keeps the time linear.
    next_attempt: usize,
    longest_record: usize,
}

impl<'a> Progress<'a> {
    pub fn new(file: &'a TextFile, position: Position, longest_record: usize) -> Self {
        Self {
            file,
            position,
            unfinished: Vec::new(),
            next_attempt: 0,
            longest_record,
        }
    }

    /// The next chunk after any unfinished record, if that is worth parsing yet.
    pub fn join(&mut self, mut chunk: Chunk) -> Result<Option<Chunk>> {
        if !self.unfinished.is_empty() {
            self.unfinished.extend_from_slice(&chunk.bytes);
            chunk.bytes = std::mem::take(&mut self.unfinished);
        }
        let is_ready = match chunk.end {
            ChunkEnd::File => true,
            ChunkEnd::SplitPoint => chunk.bytes.len() >= self.next_attempt,
            ChunkEnd::Anywhere => false,
        };
        if is_ready {
            return Ok(Some(chunk));
        }
        self.keep(chunk.bytes).map(|()| None)
    }

    /// Moves past a chunk that starts at [`Self::position`].
    pub fn advance<T>(&mut self, chunk: &Chunk, parsed: Result<Parsed<T>, Fault>) -> Result<T> {
        let parsed =
            parsed.map_err(|it| self.file.error(it.message(&chunk.bytes, self.position)))?;
        self.position = self.position.then(parsed.extent);
        self.keep(chunk.bytes[parsed.length..].to_vec())?;
        self.next_attempt = (2 * self.unfinished.len()).min(self.longest_record / 2);
        Ok(parsed.value)
    }

    fn keep(&mut self, unfinished: Vec<u8>) -> Result<(), Error> {
        if unfinished.len() > self.longest_record {
            let cause = format!(
                "this record is longer than {} MB, and a record may take a quarter of the memory limit, up to 1 GB. \
                 Look for a quote or bracket that is never closed",
                self.longest_record >> 20
            );
            return Err(self.file.error_at(self.position.line(), cause));
        }
        self.unfinished = unfinished;
        Ok(())
    }
}
