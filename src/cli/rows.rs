//! Prints rows as they arrive. Nothing is printed before the first batch, so a query that fails
//! at once leaves stdout empty.

use std::io::Write;

use console::{Alignment, measure_text_width, pad_str};
use datafusion::arrow::array::{Array, AsArray, RecordBatch, StringViewArray};
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema};
use itertools::Itertools;

/// How many rows are buffered to size the columns. Wider values in later rows break the alignment.
const SIZING_ROWS: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub(super) enum PrintError {
    #[error(transparent)]
    Query(#[from] accrete::Error),
    #[error("the result could not be written: {0}")]
    Output(#[from] std::io::Error),
}

pub(super) trait Printer: Send {
    fn batch(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> Result<(), PrintError>;
    fn finish(&mut self, out: &mut dyn Write) -> Result<(), PrintError>;

    /// A printer for a later batch, once what is printed for one no longer depends on the others.
    fn fork(&self) -> Option<Box<dyn Printer>> {
        None
    }
}

fn names(schema: &Schema) -> Vec<String> {
    schema
        .fields()
        .iter()
        .map(|field| field.name().clone())
        .collect()
}

/// The columns of `batch` as text.
fn texts(batch: &RecordBatch) -> Result<Vec<StringViewArray>, accrete::Error> {
    let text = |column| {
        Ok(accrete::to_text(column, &DataType::Utf8View)?
            .as_string_view()
            .clone())
    };
    batch.columns().iter().map(text).collect()
}

fn cells<'a>(
    columns: &'a [StringViewArray],
    row: usize,
    null: &'a str,
) -> impl Iterator<Item = &'a str> {
    columns
        .iter()
        .map(move |column| match column.is_valid(row) {
            true => column.value(row),
            false => null,
        })
}

pub(super) struct CsvPrinter {
    /// `None` once it has been printed.
    header: Option<Vec<String>>,
}

impl CsvPrinter {
    pub(super) fn new(schema: &Schema) -> Self {
        Self {
            header: Some(names(schema)),
        }
    }

    fn print(
        &mut self,
        columns: &[StringViewArray],
        out: &mut dyn Write,
    ) -> Result<(), PrintError> {
        // Write to a buffer first, because the csv crate would hide a closed pipe inside its own error.
        let mut text = Vec::new();
        let mut writer = csv::Writer::from_writer(&mut text);
        if let Some(header) = self.header.take() {
            writer.write_record(header).map_err(std::io::Error::from)?;
        }
        let mut record = csv::ByteRecord::new();
        for row in 0..columns.first().map_or(0, Array::len) {
            record.clear();
            record.extend(cells(columns, row, ""));
            (writer.write_byte_record(&record)).map_err(std::io::Error::from)?;
        }
        drop(writer);
        Ok(out.write_all(&text)?)
    }
}

impl Printer for CsvPrinter {
    fn batch(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> Result<(), PrintError> {
        self.print(&texts(batch)?, out)
    }

    fn finish(&mut self, out: &mut dyn Write) -> Result<(), PrintError> {
        self.print(&[], out)
    }

    fn fork(&self) -> Option<Box<dyn Printer>> {
        (self.header.is_none()).then(|| Box::new(Self { header: None }) as _)
    }
}

pub(super) struct TablePrinter {
    alignments: Vec<Alignment>,
    /// The header and the first rows, until the widths are known.
    held: Vec<Vec<String>>,
    widths: Option<Vec<usize>>,
    rows: usize,
}

impl TablePrinter {
    pub(super) fn new(schema: &Schema) -> Self {
        let align = |field: &FieldRef| match field.data_type().is_numeric() {
            true => Alignment::Right,
            false => Alignment::Left,
        };
        Self {
            alignments: schema.fields().iter().map(align).collect(),
            held: vec![names(schema).iter().map(|it| visible(it)).collect()],
            widths: None,
            rows: 0,
        }
    }

    fn print_held(&mut self, out: &mut dyn Write) -> std::io::Result<()> {
        let has_header = self.widths.is_none();
        let widths = self.widths.get_or_insert_with(|| {
            let width = |column: usize| {
                self.held
                    .iter()
                    .map(|row| measure_text_width(&row[column]))
                    .max()
            };
            (0..self.alignments.len()).filter_map(width).collect()
        });
        for (index, row) in self.held.drain(..).enumerate() {
            let mut cells = itertools::izip!(&row, widths.iter(), &self.alignments)
                .map(|(cell, width, alignment)| pad_str(cell, *width, *alignment, None));
            writeln!(out, "{}", cells.join(" | ").trim_end())?;
            if has_header && index == 0 {
                writeln!(
                    out,
                    "{}",
                    widths.iter().map(|width| "-".repeat(*width)).join("-+-")
                )?;
            }
        }
        Ok(())
    }
}

impl Printer for TablePrinter {
    fn batch(&mut self, batch: &RecordBatch, out: &mut dyn Write) -> Result<(), PrintError> {
        let columns = texts(batch)?;
        let row = |row| cells(&columns, row, "NULL").map(visible).collect();
        self.held.extend((0..batch.num_rows()).map(row));
        self.rows += batch.num_rows();
        if self.rows >= SIZING_ROWS {
            self.print_held(out)?;
        }
        Ok(())
    }

    fn finish(&mut self, out: &mut dyn Write) -> Result<(), PrintError> {
        self.print_held(out)?;
        Ok(writeln!(
            out,
            "({})",
            super::report::plural(self.rows, "row")
        )?)
    }
}

/// Escapes control characters, so that data can neither break a line nor control the terminal.
fn visible(text: &str) -> String {
    accrete::escape_controls(text).into_owned()
}
