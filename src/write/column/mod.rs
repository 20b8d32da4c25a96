//! Encodes one of a table's columns as Parquet pages.
//!
//! The `parquet` crate's writer works value by value, and took 40% of a staging model's time. Flat
//! columns are encoded here a page at a time. The crate still writes nested and binary columns,
//! page headers and the footer.

mod choice;
mod chunk;
mod dictionary;
mod packing;
mod statistics;
#[cfg(test)]
mod tests;
mod values;

use std::io::Write;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::concat;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowColumnWriter, compute_leaves,
};
use datafusion::parquet::column::writer::ColumnCloseResult;
use datafusion::parquet::file::writer::SerializedRowGroupWriter;
use datafusion::parquet::schema::types::ColumnDescPtr;
use itertools::Itertools;

use crate::error::Result;
use choice::Choice;
use chunk::ChunkEncoder;
use values::Values;

/// One of the table's columns, through all row groups of a file.
pub(super) struct ColumnWriter {
    field: FieldRef,
    /// The Parquet column, if we encode it.
    flat: Option<ColumnDescPtr>,
    choice: Option<Choice>,
    chunk: Option<ChunkEncoder>,
    /// The crate's writer for each leaf otherwise, which each row group must supply.
    pub leaves: Vec<ArrowColumnWriter>,
}

impl ColumnWriter {
    pub fn new(field: FieldRef, first_leaf: Option<ColumnDescPtr>) -> Self {
        Self {
            flat: first_leaf.filter(|_| Values::supports(field.data_type())),
            field,
            choice: None,
            chunk: None,
            leaves: Vec::new(),
        }
    }

    pub fn needs_leaves(&self) -> bool {
        self.flat.is_none()
    }

    /// Each of `pages` is the parts of one page, which is never empty, in a row group that will have about `group_rows`.
    pub fn write(&mut self, pages: &[Vec<ArrayRef>], group_rows: usize) -> Result<()> {
        for parts in pages {
            let Some(column) = &self.flat else {
                for part in parts {
                    let leaves = compute_leaves(&self.field, part)?;
                    for (writer, leaf) in self.leaves.iter_mut().zip(leaves) {
                        writer.write(&leaf)?;
                    }
                }
                continue;
            };
            let page = concat(&parts.iter().map(AsRef::as_ref).collect_vec())?;
            let chunk = match &mut self.chunk {
                Some(chunk) => chunk,
                none => {
                    let choice = match self.choice {
                        Some(choice) => choice,
                        None => Choice::new(&page, column, group_rows)?,
                    };
                    // NULLs tell nothing, so the next row group then chooses again.
                    if page.null_count() < page.len() {
                        self.choice = Some(choice);
                    }
                    none.insert(ChunkEncoder::new(column.clone(), choice, group_rows))
                }
            };
            chunk.write(&page)?;
        }
        Ok(())
    }

    /// Ends the row group, with a chunk for each leaf.
    pub fn close(&mut self) -> Result<Vec<Chunk>> {
        if let Some(chunk) = self.chunk.take() {
            let (bytes, closed) = chunk.close()?;
            return Ok(vec![Chunk::Flat(bytes, closed)]);
        }
        let leaves = self.leaves.drain(..);
        leaves.map(|it| Ok(Chunk::Leaf(it.close()?))).collect()
    }
}

/// An encoded column chunk.
pub(super) enum Chunk {
    Flat(Bytes, ColumnCloseResult),
    Leaf(ArrowColumnChunk),
}

impl Chunk {
    pub fn close_result(&mut self) -> &mut ColumnCloseResult {
        match self {
            Self::Flat(_, closed) => closed,
            Self::Leaf(chunk) => chunk.close_mut(),
        }
    }

    pub fn append_to(
        self,
        group: &mut SerializedRowGroupWriter<'_, impl Write + Send>,
    ) -> Result<()> {
        Ok(match self {
            Self::Flat(bytes, closed) => group.append_column(&bytes, closed),
            Self::Leaf(chunk) => chunk.append_to_row_group(group),
        }?)
    }
}
