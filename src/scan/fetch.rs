//! The bytes of a row group's columns: which to fetch, and how the decoders get at them.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::page_index::offset_index::PageLocation;
use datafusion::parquet::file::reader::{ChunkReader, Length};
use futures::FutureExt;
use itertools::Itertools;

use super::file::RangeReader;
use super::selection::Selection;

/// What is read at a time of a page's header.
const HEADER_BYTES: u64 = 256;

fn misplaced() -> ParquetError {
    ParquetError::General("a page is not where the footer says".into())
}

/// The dictionary of `chunk` and the pages of `rows`, or all of it if there is no page index.
pub(super) fn byte_ranges(
    chunk: &ColumnChunkMetaData,
    pages: Option<&[PageLocation]>,
    rows: &Selection,
) -> Result<Vec<Range<u64>>> {
    let range = |start: i64, length: i64| match (u64::try_from(start), u64::try_from(length)) {
        (Ok(start), Ok(length)) => Ok(start..start + length),
        _ => Err(misplaced()),
    };
    let start = (chunk.dictionary_page_offset()).unwrap_or(chunk.data_page_offset());
    let whole = range(start, chunk.compressed_size())?;
    let Some(pages @ [first, ..]) = pages else {
        return Ok(vec![whole]);
    };
    let mut ranges = vec![range(start, first.offset.saturating_sub(start))?];
    let starts = pages.iter().map(|page| page.first_row_index as u32);
    for (page, (start, end)) in pages.iter().zip(starts.chain([u32::MAX]).tuple_windows()) {
        if rows.overlaps(start..end) {
            ranges.push(range(page.offset, page.compressed_page_size.into())?);
        }
    }
    let ranges = ranges.into_iter().filter(|range| !range.is_empty());
    let ranges = ranges.coalesce(|a, b| match a.end == b.start {
        true => Ok(a.start..b.end),
        false => Err((a, b)),
    });
    Ok(ranges.collect())
}

/// Some column chunks of a file.
#[derive(Clone)]
pub(super) enum ChunkBytes {
    /// Ranges in memory, each after its offset, in order.
    Fetched(Arc<[(u64, Bytes)]>),
    /// A file of this size on the local disk, whose pages are read as they are decoded.
    OnDisk(RangeReader, u64),
}

impl ChunkBytes {
    /// Some bytes from `start`, and `length` of them if there are that many.
    fn at(&self, start: u64, length: u64) -> Result<Bytes> {
        match self {
            Self::Fetched(parts) => {
                let before = &parts[..parts.partition_point(|(offset, _)| *offset <= start)];
                let (offset, bytes) = before.last().ok_or_else(misplaced)?;
                Ok(bytes.slice(bytes.len().min((start - offset) as usize)..))
            }
            Self::OnDisk(file, size) => {
                let range = start.min(*size)..start.saturating_add(length).min(*size);
                // The local store reads on the calling thread, and so is ready at once.
                let read = file.clone().get_bytes(range).now_or_never();
                read.ok_or_else(|| ParquetError::General("the disk did not answer".into()))?
            }
        }
    }
}

impl Length for ChunkBytes {
    fn len(&self) -> u64 {
        match self {
            Self::Fetched(parts) => (parts.last()).map_or(0, |(at, last)| at + last.len() as u64),
            Self::OnDisk(_, size) => *size,
        }
    }
}

impl ChunkReader for ChunkBytes {
    type T = HeaderReader;

    fn get_read(&self, start: u64) -> Result<HeaderReader> {
        Ok(HeaderReader {
            source: self.clone(),
            next: start,
            buffer: Bytes::new(),
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let bytes = self.at(start, length as u64)?;
        match length <= bytes.len() {
            true => Ok(bytes.slice(..length)),
            false => Err(misplaced()),
        }
    }
}

/// Reads on from an offset.
pub(super) struct HeaderReader {
    source: ChunkBytes,
    next: u64,
    buffer: Bytes,
}

impl Read for HeaderReader {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        if self.buffer.is_empty() {
            self.buffer = self.source.at(self.next, HEADER_BYTES)?;
            self.next += self.buffer.len() as u64;
        }
        let count = to.len().min(self.buffer.len());
        self.buffer.copy_to_slice(&mut to[..count]);
        Ok(count)
    }
}
