//! Decodes chosen rows of a flat column, from the pages that the `parquet` crate reads.
//!
//! That crate's decoder builds every value between the rows that it is asked for, or pays for each
//! gap, and hides a dictionary's codes from a filter. This one covers numbers, times and text in the
//! plain, dictionary and delta encodings. All other columns are left to the crate.

mod bits;
mod deltas;
mod page;
mod snappy;
#[cfg(test)]
mod tests;
mod values;

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, NullBufferBuilder, UInt32Array, new_null_array};
use datafusion::arrow::compute::{concat, take};
use datafusion::arrow::datatypes::DataType;
use datafusion::parquet::basic::{Compression, Encoding};
use datafusion::parquet::column::page::{Page, PageReader};
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::page_index::offset_index::PageLocation;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;

use super::fetch::ChunkBytes;
use super::selection::Selection;
use page::{DataPage, PageFormat};
use values::{Builder, Layout, Positions, Values};

#[cold]
pub(super) fn damaged() -> ParquetError {
    ParquetError::General("a page is damaged".into())
}

#[cold]
pub(super) fn rows_are_missing() -> ParquetError {
    ParquetError::General("rows are missing".into())
}

/// Some rows of a column.
pub(super) enum Decoded {
    /// Positions in the chunk's dictionary. That of a NULL is arbitrary, and may be zero for no entry.
    Codes(UInt32Array),
    Values(ArrayRef),
}

/// One column of one row group. Rows are read in ascending order, unless it keeps its pages.
pub(super) struct Chunk {
    /// Dropped, with the stored bytes that it holds, once the last page is open.
    pages: Option<SerializedPageReader<ChunkBytes>>,
    data_type: DataType,
    format: PageFormat,
    rows: u32,
    /// The first row of the next page.
    next_row: u32,
    dictionary: Option<ArrayRef>,
    opened: VecDeque<DataPage>,
    /// Whether the rows that have been read may be read again.
    pub keeps_pages: bool,
}

impl Chunk {
    /// Whether this decoder can give the column as `data_type`.
    pub fn is_supported(chunk: &ColumnChunkMetaData, data_type: &DataType) -> bool {
        use Encoding::*;
        let column = chunk.column_descr();
        let has = |encoding| chunk.encodings_mask().is_set(encoding);
        // Writers list the old encoding of levels for columns that have none.
        #[expect(deprecated)]
        let is_known = |encoding| match encoding {
            BIT_PACKED => has(RLE) || column.max_def_level() == 0,
            PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE | DELTA_BINARY_PACKED => true,
            _ => false,
        };
        column.path().parts().len() == 1
            && column.max_rep_level() == 0
            && Layout::of(column, data_type).is_some()
            && chunk.encodings().next().is_some()
            && chunk.encodings().all(is_known)
    }

    /// `bytes` must hold the dictionary, and the pages of the rows that will be read.
    pub fn new(
        bytes: ChunkBytes,
        chunk: &ColumnChunkMetaData,
        locations: Option<Vec<PageLocation>>,
        data_type: &DataType,
        rows: u32,
    ) -> Result<Self> {
        let format = PageFormat {
            layout: Layout::of(chunk.column_descr(), data_type).ok_or_else(damaged)?,
            is_optional: chunk.column_descr().max_def_level() > 0,
            is_snappy: chunk.compression() == Compression::SNAPPY,
        };
        let mut chunk = Cow::Borrowed(chunk);
        if format.is_snappy {
            // The crate then hands its pages over as they are stored.
            let as_stored = chunk.into_owned().into_builder();
            chunk = Cow::Owned(
                as_stored
                    .set_compression(Compression::UNCOMPRESSED)
                    .build()?,
            );
        }
        let mut pages =
            SerializedPageReader::new(Arc::new(bytes), &chunk, rows as usize, locations)?;
        let mut own = Self {
            pages: None,
            data_type: data_type.clone(),
            format,
            rows,
            next_row: 0,
            dictionary: None,
            opened: VecDeque::new(),
            keeps_pages: false,
        };
        if pages.peek_next_page()?.is_some_and(|page| page.is_dict) {
            let Some(Page::DictionaryPage {
                buf,
                num_values,
                encoding: Encoding::PLAIN | Encoding::PLAIN_DICTIONARY,
                ..
            }) = pages.get_next_page()?
            else {
                return Err(damaged());
            };
            let values = Values::plain(format.decompress(&buf)?, format.layout, num_values)?;
            let mut builder = Builder::new(&values, format.layout, num_values as usize);
            builder.extend(&values, Positions::Range(0..num_values));
            own.dictionary = Some(own.values(builder.finish(None, data_type, 0)?)?);
        }
        own.pages = Some(pages);
        Ok(own)
    }

    pub fn dictionary(&self) -> Option<&ArrayRef> {
        self.dictionary.as_ref()
    }

    pub fn values(&self, decoded: Decoded) -> Result<ArrayRef> {
        match (decoded, &self.dictionary) {
            (Decoded::Values(values), _) => Ok(values),
            (Decoded::Codes(codes), Some(dictionary)) => Ok(take(dictionary, &codes, None)?),
            (Decoded::Codes(codes), None) => {
                // Checking the codes against no dictionary has left only NULLs.
                let rows = codes.len();
                Ok(new_null_array(&self.data_type, rows))
            }
        }
    }

    /// `rows` must not be empty.
    pub fn read(&mut self, rows: &Selection) -> Result<Decoded> {
        let mut parts = Parts {
            rows: rows.len(),
            layout: self.format.layout,
            done: Vec::new(),
        };
        match rows {
            Selection::Runs(runs) => {
                for mut run in runs.iter().cloned() {
                    while !run.is_empty() {
                        let page = self.page_of(run.start)?;
                        let (first, end) = (page.rows.start, page.rows.end.min(run.end));
                        parts.read(page, Positions::Range(run.start - first..end - first))?;
                        run.start = end;
                    }
                }
            }
            Selection::Rows(rows) => {
                let mut rest = &rows[..];
                while let Some(&row) = rest.first() {
                    let page = self.page_of(row)?;
                    let (own, later) =
                        rest.split_at(rest.partition_point(|it| *it < page.rows.end));
                    let own = Positions::List(own, page.rows.start);
                    parts.read(page, own)?;
                    rest = later;
                }
            }
        }
        let size = self.dictionary.as_ref().map_or(0, |values| values.len());
        let mut parts = (parts.done.into_iter())
            .map(|(mut nulls, builder)| builder.finish(nulls.finish(), &self.data_type, size));
        if parts.len() == 1 {
            return parts.next().ok_or_else(damaged)?;
        }
        let parts = parts.map(|part| self.values(part?));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        Ok(Decoded::Values(concat(&parts)?))
    }

    /// Pages before that of `row` are stepped over without being decompressed.
    fn page_of(&mut self, row: u32) -> Result<&mut DataPage> {
        while !self.keeps_pages && self.opened.front().is_some_and(|it| it.rows.end <= row) {
            self.opened.pop_front();
        }
        while self.next_row <= row {
            let pages = self.pages.as_mut().ok_or_else(rows_are_missing)?;
            let next = pages.peek_next_page()?.ok_or_else(rows_are_missing)?;
            let count = next.num_rows.or(next.num_levels).ok_or_else(damaged)?;
            if count > (self.rows - self.next_row) as usize {
                return Err(ParquetError::General("too many rows".into()));
            }
            let rows = self.next_row..self.next_row + count as u32;
            self.next_row = rows.end;
            if rows.end <= row {
                pages.skip_next_page()?;
                continue;
            }
            let page = pages.get_next_page()?;
            let page = page.filter(|page| page.num_values() as usize == count);
            let page = page.ok_or_else(damaged)?;
            let page = DataPage::new(page, rows, self.format)?;
            self.opened.push_back(page);
        }
        if self.next_row == self.rows {
            self.pages = None;
        }
        let position = self.opened.partition_point(|page| page.rows.end <= row);
        let page = self.opened.get_mut(position);
        (page.filter(|page| page.rows.contains(&row))).ok_or_else(rows_are_missing)
    }
}

/// The rows of one read. There are two parts where a writer gave up on its dictionary.
struct Parts {
    rows: usize,
    layout: Layout,
    done: Vec<(NullBufferBuilder, Builder)>,
}

impl Parts {
    fn read(&mut self, page: &mut DataPage, rows: Positions) -> Result<()> {
        match self.done.last_mut() {
            Some((nulls, builder)) if builder.takes(&page.values) => {
                page.read(rows, nulls, builder)
            }
            _ => {
                let builder = Builder::new(&page.values, self.layout, self.rows);
                self.done.push((NullBufferBuilder::new(self.rows), builder));
                self.read(page, rows)
            }
        }
    }
}
