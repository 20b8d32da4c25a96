//! A row group that is being read. Each column is fetched once, however often it is decoded.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::{
    ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection, RowSelectionPolicy,
};
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result as ParquetResult};
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::page_index::offset_index::PageLocation;
use itertools::Itertools;

use super::columns::{Columns, Origin, guarded};
use super::decode::Chunk;
use super::fetch::{ChunkBytes, byte_ranges};
use super::provider::{FILE, ROW};
use super::read::{Reader, RowGroupScan};
use super::selection::Selection;
use super::{DataFile, Footer};
use crate::arrays::BATCH_BYTES;
use crate::error::Result;

/// More than this is not read from a disk at once, but page by page.
const MOST_FETCHED_BYTES: u64 = 32 << 20;
/// To parse a byte of the page index takes as long as to decode so many of a page.
const INDEX_BYTE_COST: u64 = 8;
/// The most decompressed bytes that are kept from one decoding to the next.
const MOST_KEPT_BYTES: usize = 32 << 20;

pub(super) struct RowGroup<'a> {
    pub reader: &'a Reader,
    pub scan: &'a RowGroupScan,
    pub footer: &'a Footer,
    /// About the most that a batch of its columns may take.
    pub batch_bytes: usize,
    /// By leaf column. `None` is one that is read page by page.
    fetched: HashMap<usize, Option<Vec<(u64, Bytes)>>>,
    /// The decoders that hold pages which will be read again, by column.
    kept: HashMap<String, Chunk>,
    kept_bytes: usize,
}

impl<'a> RowGroup<'a> {
    /// With the page index in `footer`, only the pages of wanted rows are fetched.
    pub fn new(reader: &'a Reader, scan: &'a RowGroupScan, footer: &'a Footer) -> Result<Self> {
        if scan.len() >= i32::MAX as u64 {
            let cause = ParquetError::General("a row group has over 2 billion rows".into());
            return Err(reader.files.files[scan.file].unreadable(cause));
        }
        Ok(Self {
            reader,
            scan,
            footer,
            batch_bytes: BATCH_BYTES,
            fetched: HashMap::new(),
            kept: HashMap::new(),
            kept_bytes: 0,
        })
    }

    pub fn file(&self) -> &'a Arc<DataFile> {
        &self.reader.files.files[self.scan.file]
    }

    pub fn all_rows(&self) -> Selection {
        Selection::of_runs(std::iter::once(0..self.scan.len() as u32))
    }

    /// The position in the file of a column whose values are stored there.
    fn position(&self, name: &str) -> Option<usize> {
        let is_stored = ![FILE, ROW].contains(&name) && self.reader.files.constant(name).is_none();
        self.footer.position(name).filter(|_| is_stored)
    }

    fn leaves(&self, field: &Field) -> Range<usize> {
        (self.position(field.name())).map_or(0..0, |position| self.footer.schema.leaves(position))
    }

    fn chunk(&self, leaf: usize) -> &'a ColumnChunkMetaData {
        (self.footer.parquet().row_group(self.scan.group)).column(leaf)
    }

    fn pages(&self, leaf: usize) -> Option<&'a [PageLocation]> {
        let index = self.footer.parquet().offset_index()?.get(self.scan.group)?;
        Some(&index.get(leaf)?.page_locations()[..]).filter(|pages| !pages.is_empty())
    }

    /// The size of a column's pages once they are decompressed.
    pub fn encoded_bytes(&self, field: &Field) -> usize {
        let size = |leaf| self.chunk(leaf).uncompressed_size().max(0) as usize;
        self.leaves(field).map(size).fold(0, usize::saturating_add)
    }

    /// Whether the page index is likely to save more than it costs. That of a wide file is parsed for
    /// all its columns, however few are read.
    pub fn is_worth_page_index(&self) -> bool {
        let index = self.footer.page_index_bytes / self.footer.row_groups() as u64;
        let read = self
            .reader
            .output
            .fields()
            .iter()
            .map(|it| self.encoded_bytes(it) as u64);
        !self.footer.schema.is_wide() || read.fold(0, u64::saturating_add) > INDEX_BYTE_COST * index
    }

    /// As many rows as fill a batch, by the average that the footer gives.
    fn batch_rows(&self, schema: &Schema) -> usize {
        let width = |field: &Arc<Field>| {
            let text = |leaf| self.chunk(leaf).unencoded_byte_array_data_bytes();
            let text = self.leaves(field).filter_map(text).max().unwrap_or(0);
            let bytes = self.encoded_bytes(field).max(text.max(0) as usize);
            let own = field.data_type().primitive_width();
            own.unwrap_or_else(|| 16 + bytes / (self.scan.len() as usize).max(1))
        };
        let width = (schema.fields().iter().map(width)).fold(1, usize::saturating_add);
        (self.batch_bytes / width).clamp(1, self.reader.batch_rows)
    }

    /// Fetches in one request what `rows` need of those columns that have not been fetched.
    /// No later call may ask for other rows of them.
    pub async fn fetch(&mut self, schemas: &[&Schema], rows: &Selection) -> Result<()> {
        let fields = schemas.iter().flat_map(|schema| schema.fields().iter());
        let leaves = fields.flat_map(|field| self.leaves(field));
        let leaves = leaves.filter(|leaf| !self.fetched.contains_key(leaf));
        let (leaves, file) = (leaves.sorted().dedup().collect_vec(), self.file());
        if leaves.is_empty() || rows.is_empty() {
            return Ok(());
        }
        self.reader.files.meter.read_file(&file.location);
        let ranges = (leaves.iter()).map(|&it| byte_ranges(self.chunk(it), self.pages(it), rows));
        let ranges: Vec<_> = ranges.try_collect().map_err(|it| file.unreadable(it))?;
        let all = ranges.iter().flatten().cloned().collect_vec();
        let bytes = (all.iter().map(|it| it.end - it.start)).fold(0, u64::saturating_add);
        if file.location.is_on_disk() && bytes > MOST_FETCHED_BYTES {
            (self.fetched).extend(leaves.into_iter().map(|leaf| (leaf, None)));
            return Ok(());
        }
        let mut reader = file.reader().counting(self.reader.bytes_scanned.clone());
        let parts = reader.get_byte_ranges(all).await;
        let mut parts = parts.map_err(|it| file.unreadable(it))?.into_iter();
        for (leaf, ranges) in leaves.into_iter().zip(ranges) {
            let own = ranges.iter().map(|range| range.start).zip(&mut parts);
            self.fetched.insert(leaf, Some(own.collect()));
        }
        Ok(())
    }

    fn bytes(&self, leaves: impl Iterator<Item = usize>) -> ChunkBytes {
        let parts = leaves.map(|leaf| self.fetched.get(&leaf)?.as_ref());
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else {
            let reader = self.file().reader();
            let reader = reader.counting(self.reader.bytes_scanned.clone());
            return ChunkBytes::OnDisk(reader, self.file().size);
        };
        let parts = parts.into_iter().flatten().cloned();
        ChunkBytes::Fetched(parts.sorted_by_key(|(offset, _)| *offset).collect())
    }

    /// The columns of `schema` in exactly `rows`. Those for which `again` holds may be
    /// [kept](Self::keep) for some of the same rows.
    pub async fn columns(
        &mut self,
        schema: &SchemaRef,
        rows: Selection,
        again: &(dyn Fn(&str) -> bool + Sync),
    ) -> Result<Columns> {
        self.fetch(&[schema], &rows).await?;
        let (file, batch_rows) = (self.file(), self.batch_rows(schema));
        let (mut origins, mut others) = (Vec::new(), Vec::new());
        let others = guarded(file, || {
            for field in schema.fields().iter().filter(|_| !rows.is_empty()) {
                origins.push(self.origin(field, again(field.name()), &mut others)?);
            }
            others.sort_unstable();
            others.dedup();
            let decoder = (!others.is_empty()).then(|| self.decoder(&others, &rows, batch_rows));
            Ok(decoder.transpose()?.map(|decoder| (decoder, others)))
        })?;
        let (file, schema) = (file.clone(), schema.clone());
        Ok(Columns::new(
            file, schema, origins, others, rows, batch_rows,
        ))
    }

    /// Takes back the decoders that have kept their pages.
    pub fn keep(&mut self, columns: Columns) {
        let chunks = columns.into_chunks();
        (self.kept).extend(chunks.filter(|(_, chunk)| chunk.keeps_pages));
    }

    /// Adds to `others` the position of a column that is left to the crate's decoder.
    fn origin(
        &mut self,
        field: &Field,
        again: bool,
        others: &mut Vec<usize>,
    ) -> ParquetResult<Origin> {
        let name = field.name().as_str();
        let position = match (name, self.reader.files.constant(name), self.position(name)) {
            (FILE, ..) => return Ok(Origin::File(self.scan.file as u32)),
            (ROW, ..) => return Ok(Origin::Row(self.scan.rows.start)),
            (_, Some(position), _) => return Ok(Origin::Constant(position)),
            (_, _, None) => return Ok(Origin::Missing),
            (_, _, Some(position)) => position,
        };
        let converter = (self.footer.schema).converter(position, self.file().logged_as.is_some());
        let data_type = self.footer.schema.decoded.field(position).data_type();
        let leaves = self.footer.schema.leaves(position);
        let leaf = leaves.start;
        if leaves.len() != 1 || !Chunk::is_supported(self.chunk(leaf), data_type) {
            others.push(position);
            return Ok(Origin::Other(position, converter));
        }
        let chunk = match self.kept.remove(name) {
            Some(mut chunk) => {
                chunk.keeps_pages = again;
                chunk
            }
            None => {
                let (bytes, pages) = (self.bytes(leaves), self.pages(leaf).map(<[_]>::to_vec));
                let rows = self.scan.len() as u32;
                let mut chunk = Chunk::new(bytes, self.chunk(leaf), pages, data_type, rows)?;
                // Deltas take up to eight bytes a row once their page is opened.
                let size = self.encoded_bytes(field).max(8 * rows as usize);
                chunk.keeps_pages = again && size <= MOST_KEPT_BYTES - self.kept_bytes;
                self.kept_bytes += if chunk.keeps_pages { size } else { 0 };
                chunk
            }
        };
        Ok(Origin::Flat(Box::new(chunk), converter))
    }

    /// The crate's decoder for the columns at `positions`.
    fn decoder(
        &self,
        positions: &[usize],
        rows: &Selection,
        batch_rows: usize,
    ) -> ParquetResult<ParquetRecordBatchReader> {
        let leaves = || {
            positions
                .iter()
                .flat_map(|&it| self.footer.schema.leaves(it))
        };
        let metadata = self.footer.for_decoder()?;
        let columns = ProjectionMask::roots(metadata.parquet_schema(), positions.iter().copied());
        let mut builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.bytes(leaves()), metadata)
                .with_row_groups(vec![self.scan.group])
                .with_projection(columns)
                .with_batch_size(batch_rows);
        let (wanted, all) = (rows.len(), self.scan.len() as usize);
        if wanted < all {
            // A mask decodes the rows that it drops too, so their pages must have been fetched.
            let has_gaps = |leaf| {
                let starts = self.pages(leaf).into_iter().flatten();
                let starts = starts.map(|page| page.first_row_index as u32);
                let mut pages = starts.chain([u32::MAX]).tuple_windows();
                pages.any(|(start, end)| !rows.overlaps(start..end))
            };
            let policy = match matches!(rows, Selection::Rows(_)) && wanted * 16 > all {
                true if !leaves().any(has_gaps) => RowSelectionPolicy::Mask,
                _ => RowSelectionPolicy::Selectors,
            };
            let runs = rows.runs().map(|run| run.start as usize..run.end as usize);
            builder = builder
                .with_row_selection(RowSelection::from_consecutive_ranges(runs, all))
                .with_row_selection_policy(policy);
        }
        builder.build()
    }
}
