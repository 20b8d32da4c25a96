//! Encodes the pages of one flat column in one row group, and describes them for the footer.

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, BooleanArray};
use datafusion::arrow::compute::filter;
use datafusion::parquet::basic::{BoundaryOrder, Compression, Encoding, PageType};
use datafusion::parquet::column::page::{CompressedPage, Page, PageWriteSpec, PageWriter};
use datafusion::parquet::column::writer::ColumnCloseResult;
use datafusion::parquet::file::metadata::{
    ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats,
};
use datafusion::parquet::file::page_index::column_index::ColumnIndexMetaData;
use datafusion::parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use datafusion::parquet::schema::types::ColumnDescPtr;
use itertools::Itertools;

use super::choice::{Choice, Method};
use super::dictionary::Dictionary;
use super::packing;
use super::statistics::{self, Bounds};
use super::values::{Values, text_bytes};
use crate::error::{Error, Result};

/// The most that is set aside for pages yet to come.
const RESERVED_BYTES: usize = 8 << 20;

pub(super) struct ChunkEncoder {
    column: ColumnDescPtr,
    choice: Choice,
    expected_rows: usize,
    dictionary: Dictionary,
    is_dictionary_open: bool,
    bytes: Vec<u8>,
    pages: Vec<DataPage>,
}

/// What the footer says of a page.
struct DataPage {
    size: PageWriteSpec,
    encoding: Encoding,
    nulls: usize,
    bounds: Option<Bounds>,
    text_bytes: Option<i64>,
}

impl DataPage {
    fn is_null(&self) -> bool {
        self.nulls == self.size.num_values as usize
    }
}

impl ChunkEncoder {
    pub fn new(column: ColumnDescPtr, choice: Choice, expected_rows: usize) -> Self {
        Self {
            column,
            choice,
            expected_rows,
            dictionary: Dictionary::default(),
            is_dictionary_open: choice.method == Method::Dictionary,
            bytes: Vec::new(),
            pages: Vec::new(),
        }
    }

    /// Adds `rows` as one page, or as several if they hold much text.
    pub fn write(&mut self, rows: &ArrayRef) -> Result<()> {
        let nulls = rows.nulls().filter(|nulls| nulls.null_count() > 0);
        let valid = match nulls {
            Some(nulls) => filter(rows, &BooleanArray::new(nulls.inner().clone(), None))?,
            None => rows.clone(),
        };
        let values = Values::new(&valid, &self.column)?;
        let text_bytes = valid.as_string_view_opt().map(text_bytes);
        let limit = self.choice.page_bytes;
        let codes = (self.is_dictionary_open).then(|| self.dictionary.encode(&values, limit));
        let codes = codes.flatten();
        self.is_dictionary_open = codes.is_some();
        if codes.is_none() && rows.len() > 1 && text_bytes.is_some_and(|bytes| bytes > limit) {
            let half = rows.len() / 2;
            self.write(&rows.slice(0, half))?;
            return self.write(&rows.slice(half, rows.len() - half));
        }

        let mut page = Vec::with_capacity(valid.len() * 8 + rows.len() / 8 + 64);
        if self.column.max_def_level() > 0 {
            packing::levels(nulls, rows.len(), &mut page);
        }
        let encoding = match (&codes, &values, self.choice.method) {
            (Some(codes), ..) => {
                packing::codes(codes, self.dictionary.len(), &mut page);
                Encoding::RLE_DICTIONARY
            }
            (_, Values::Int32(values), Method::Deltas) => {
                packing::deltas(values, i32::wrapping_sub, &mut page);
                Encoding::DELTA_BINARY_PACKED
            }
            (_, Values::Int64(values), Method::Deltas) => {
                packing::deltas(values, i64::wrapping_sub, &mut page);
                Encoding::DELTA_BINARY_PACKED
            }
            _ => {
                values.plain(&mut page);
                Encoding::PLAIN
            }
        };
        let bounds = match (&codes, &values) {
            (Some(codes), Values::Text(_)) if self.dictionary.len() < codes.len() / 8 => {
                self.dictionary.text_bounds(codes)
            }
            _ => values.bounds(),
        };
        let header = |buf| Page::DataPage {
            buf,
            num_values: rows.len() as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        };
        let size = append_page(page, self.compression(), header, &mut self.bytes)?;
        if self.pages.is_empty() {
            // Growing by doubling would copy the pages, into memory that is touched for the first time.
            let later =
                self.expected_rows.saturating_sub(rows.len()) * size.compressed_size / rows.len();
            self.bytes
                .reserve_exact((later + later / 16).min(RESERVED_BYTES));
        }
        self.pages.push(DataPage {
            size,
            encoding,
            nulls: rows.null_count(),
            bounds,
            text_bytes: text_bytes.map(|bytes| bytes as i64),
        });
        Ok(())
    }

    fn compression(&self) -> Compression {
        match self.choice.method {
            Method::Dictionary | Method::Snappy => Compression::SNAPPY,
            Method::Deltas | Method::Uncompressed => Compression::UNCOMPRESSED,
        }
    }

    /// The chunk's bytes, and its description with offsets into them.
    pub fn close(self) -> Result<(Bytes, ColumnCloseResult)> {
        let (compression, pages) = (self.compression(), &self.pages);
        let entries = self.dictionary.len();
        let runs = pages.iter().map(|page| page.encoding).dedup_with_count();
        let mut kinds = Vec::from_iter(runs.map(|(count, encoding)| PageEncodingStats {
            page_type: PageType::DATA_PAGE,
            encoding,
            count: count as i32,
        }));
        let mut uncompressed: usize = pages.iter().map(|it| it.size.uncompressed_size).sum();
        let (mut bytes, mut start) = (self.bytes, 0);
        if pages
            .iter()
            .any(|it| it.encoding == Encoding::RLE_DICTIONARY)
        {
            let header = |buf| Page::DictionaryPage {
                buf,
                num_values: entries as u32,
                encoding: Encoding::PLAIN,
                is_sorted: false,
            };
            let data = std::mem::take(&mut bytes);
            let size = append_page(self.dictionary.into_page(), compression, header, &mut bytes)?;
            (start, uncompressed) = (bytes.len(), uncompressed + size.uncompressed_size);
            bytes.extend(data);
            let dictionary = PageEncodingStats {
                page_type: PageType::DICTIONARY_PAGE,
                encoding: Encoding::PLAIN,
                count: 1,
            };
            kinds.insert(0, dictionary);
        }

        let (mut offsets, mut offset) = (OffsetIndexBuilder::new(), start);
        for page in pages {
            offsets.append_row_count(page.size.num_values.into());
            offsets.append_offset_and_size(offset as i64, page.size.compressed_size as i32);
            offsets.append_unencoded_byte_array_data_bytes(page.text_bytes);
            offset += page.size.compressed_size;
        }
        let rows: u64 = pages.iter().map(|it| u64::from(it.size.num_values)).sum();
        let is_bounded = pages.iter().all(|it| it.bounds.is_some() || it.is_null());
        let bounds = pages.iter().filter_map(|page| page.bounds.clone());
        let statistics = statistics::of_chunk(
            &self.column,
            bounds.reduce(Bounds::union).filter(|_| is_bounded),
            self.is_dictionary_open.then_some(entries as u64),
            pages.iter().map(|page| page.nulls as u64).sum(),
        );
        let encodings = kinds.iter().map(|it| it.encoding).chain([Encoding::RLE]);
        let metadata = ColumnChunkMetaData::builder(self.column.clone())
            .set_compression(compression)
            .set_encodings(encodings.collect())
            .set_page_encoding_stats(kinds)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(uncompressed as i64)
            .set_num_values(rows as i64)
            .set_dictionary_page_offset((start > 0).then_some(0))
            .set_data_page_offset(start as i64)
            .set_statistics(statistics)
            .set_unencoded_byte_array_data_bytes(pages.iter().map(|it| it.text_bytes).sum());
        let closed = ColumnCloseResult {
            bytes_written: bytes.len() as u64,
            rows_written: rows,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: (is_bounded.then(|| column_index(&self.column, pages))).transpose()?,
            offset_index: Some(offsets.build()),
        };
        Ok((bytes.into(), closed))
    }
}

/// Compresses `page`, and appends it to `out` after its header.
fn append_page(
    page: Vec<u8>,
    compression: Compression,
    header: impl FnOnce(Bytes) -> Page,
    out: &mut Vec<u8>,
) -> Result<PageWriteSpec> {
    let size = page.len();
    let page = match compression {
        Compression::SNAPPY => snap::raw::Encoder::new()
            .compress_vec(&page)
            .map_err(Error::internal)?,
        _ => page,
    };
    let mut sink = TrackedWrite::new(out);
    let mut writer = SerializedPageWriter::new(&mut sink);
    let written = writer.write_page(CompressedPage::new(header(page.into()), size))?;
    writer.close()?;
    Ok(written)
}

fn column_index(column: &ColumnDescPtr, pages: &[DataPage]) -> Result<ColumnIndexMetaData> {
    let mut index = ColumnIndexBuilder::new(column.physical_type());
    for page in pages {
        let bounds = page.bounds.as_ref();
        let (min, max) =
            (bounds.map(|it| (it.min.to_bytes(), it.max.to_bytes()))).unwrap_or_default();
        index.append(page.is_null(), min, max, page.nulls as i64);
    }
    let bounds = pages.iter().filter_map(|page| page.bounds.as_ref());
    if bounds.is_sorted_by(|a, b| a.min <= b.min && a.max <= b.max) {
        index.set_boundary_order(BoundaryOrder::ASCENDING);
    }
    Ok(index.build()?)
}
