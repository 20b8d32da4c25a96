//! Encodes rows as one Parquet, CSV or JSON file, which appears whole or not at all.

use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_writer::ArrowWriterOptions;
use datafusion::parquet::file::properties::WriterProperties;
use futures::{StreamExt, TryStreamExt};
use object_store::buffered::BufWriter;
use tokio::io::AsyncWriteExt;

use super::{Export, Format, parquet};
use crate::error::{Error, Result};
use crate::sql;
use crate::storage::Location;

/// Text is compressed in pieces of this size, which readers take as one stream.
const PIECE: usize = 4 << 20;

pub(super) struct OpenFile<'a> {
    export: &'a Export,
    location: Location,
    output: BufWriter,
    /// With the schema that it takes.
    parquet: Option<(ArrowWriter<Vec<u8>>, SchemaRef)>,
    pending: Vec<u8>,
    has_rows: bool,
}

impl<'a> OpenFile<'a> {
    /// The columns of a CSV file must be text.
    pub fn new(export: &'a Export, location: Location, schema: &SchemaRef) -> Result<Self> {
        let mut file = Self {
            export,
            output: BufWriter::new(location.store().clone(), location.path().clone()),
            location,
            parquet: None,
            pending: Vec::new(),
            has_rows: false,
        };
        match export.format {
            Format::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(export.page_compression()?)
                    .set_max_row_group_row_count(Some(export.row_group_rows));
                let (schema, in_file) = parquet::schemas(schema)?;
                let options = ArrowWriterOptions::new()
                    .with_parquet_schema(in_file)
                    .with_properties(properties.build())
                    .with_skip_arrow_metadata(true);
                let writer = ArrowWriter::try_new_with_options(Vec::new(), schema.clone(), options);
                file.parquet = Some((writer?, schema));
            }
            Format::Csv if export.header => {
                file.record(
                    schema
                        .fields()
                        .iter()
                        .map(|field| Some(field.name().as_str())),
                );
            }
            Format::Json if export.array => file.pending.push(b'['),
            _ => {}
        }
        Ok(file)
    }

    pub async fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        if let Some((writer, schema)) = &mut self.parquet {
            writer.write(&parquet::encoded(rows, schema)?)?;
            self.pending.append(writer.inner_mut());
        } else if self.export.format == Format::Csv {
            let columns: Vec<_> = rows
                .columns()
                .iter()
                .map(|it| it.as_string_view())
                .collect();
            for row in 0..rows.num_rows() {
                self.record(
                    columns
                        .iter()
                        .map(|it| it.is_valid(row).then(|| it.value(row))),
                );
            }
        } else {
            self.objects(rows)?;
        }
        if self.pending.len() >= PIECE {
            self.flush().await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        if let Some((writer, _)) = self.parquet.take() {
            self.pending.extend(writer.into_inner()?);
        } else if self.export.format == Format::Json && self.export.array {
            self.pending.extend(b"\n]\n");
        }
        self.flush().await?;
        let closed = self.output.shutdown().await;
        closed.map_err(|cause| Error::file(&self.location, cause))
    }

    async fn flush(&mut self) -> Result<()> {
        let piece = futures::stream::iter([Ok(Bytes::from(take(&mut self.pending)))]);
        let mut parts =
            (self.export.file_compression()?).convert_to_compress_stream(piece.boxed())?;
        while let Some(part) = parts.try_next().await? {
            let written = self.output.put(part).await;
            written.map_err(|cause| Error::file(&self.location, cause))?;
        }
        Ok(())
    }

    /// One line of CSV. A value that could be taken for NULL is quoted, as DuckDB does.
    fn record<'v>(&mut self, values: impl Iterator<Item = Option<&'v str>>) {
        let Export {
            delimiter,
            quote,
            null,
            ..
        } = self.export;
        let escape = self.export.escape.unwrap_or(*quote);
        let line = &mut self.pending;
        let is_special = |it| it == *quote || it == '\n' || it == '\r';
        let first = delimiter.chars().next();
        for (position, value) in values.enumerate() {
            if position > 0 {
                line.extend(delimiter.as_bytes());
            }
            match value {
                None => line.extend(null.as_bytes()),
                Some(text)
                    if text == null
                        || text.is_empty()
                        || text.contains(|it| is_special(it) || Some(it) == first)
                            && (text.contains(is_special) || text.contains(delimiter.as_str())) =>
                {
                    let mut quoted = String::from(*quote);
                    for character in text.chars() {
                        quoted.extend([*quote, escape].contains(&character).then_some(escape));
                        quoted.push(character);
                    }
                    quoted.push(*quote);
                    line.extend(quoted.as_bytes());
                }
                Some(text) => line.extend(text.as_bytes()),
            }
        }
        line.push(b'\n');
    }

    fn objects(&mut self, rows: &RecordBatch) -> Result<()> {
        let rows: ArrayRef = Arc::new(StructArray::from(rows.clone()));
        for object in sql::to_json(&rows)?.iter().flatten() {
            let (before, after) = match (self.export.array, self.has_rows) {
                (false, _) => ("", "\n"),
                (true, false) => ("\n\t", ""),
                (true, true) => (",\n\t", ""),
            };
            for part in [before, object, after] {
                self.pending.extend(part.as_bytes());
            }
            self.has_rows = true;
        }
        Ok(())
    }
}
