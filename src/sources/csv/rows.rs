//! A source's rows below its header: checked for their number of fields, and read as values.

use std::sync::Arc;

use super::layout::Layout;
use super::records::Records;
use crate::sources::builder::ColumnBuilder;
use crate::sources::chunk::Fault;
use crate::sources::inference::TypeGuess;
use crate::sources::options::Options;
use crate::sources::parallel::{Batch, ChunkParser};
use crate::sources::parser::ValueParser;
use crate::sources::sample::{Observer, SampledChunk};

struct Rows<'a> {
    records: Records<'a>,
    text: &'a str,
    layout: &'a Layout,
    options: &'a Options,
}

impl<'a> Rows<'a> {
    fn new(text: &'a str, is_last: bool, layout: &'a Layout, options: &'a Options) -> Self {
        Self {
            records: Records::new(text.as_bytes(), is_last, layout.dialect),
            text,
            layout,
            options,
        }
    }

    /// Moves to the next row, if the text holds all of it.
    #[inline]
    fn advance(&mut self) -> Result<bool, Fault> {
        while self.records.next()? {
            if self.options.exact_nulls || !self.records.is_blank(self.text) {
                if self.records.fields.len() != self.layout.names.len() {
                    self.check_width()?;
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Hands each row to `visit`, which says whether to go on, while the sample lasts.
    fn sample(
        mut self,
        chunk: &mut SampledChunk<'_>,
        mut visit: impl FnMut(&Self, &mut SampledChunk<'_>) -> bool,
    ) -> Result<Option<usize>, Fault> {
        while self.advance()? {
            if !visit(&self, chunk) || !chunk.spend(self.records.end - self.records.start - 1) {
                return Ok(None);
            }
        }
        Ok(Some(self.records.end))
    }

    fn check_width(&self) -> Result<(), Fault> {
        let (found, expected) = (self.records.fields.len(), self.layout.names.len());
        let has_extra = || found != self.layout.width || self.records.used(self.text) > expected;
        let way_out = if found < expected && !self.options.null_padding {
            "Complete or remove the line, or set null_padding=true to fill it with NULL"
        } else if found > expected && has_extra() {
            "Put quotes around values that hold the separator, or set delim if it is another one"
        } else {
            return Ok(());
        };
        let cause = format!("expected {expected} fields, found {found}. {way_out}");
        Err(Fault::new(self.records.start, cause))
    }

    /// A field of the current row, or `None` for NULL.
    #[inline(always)]
    fn value<'s>(&'s self, position: usize, scratch: &'s mut String) -> Option<&'s str> {
        let mut field = *self.records.fields.get(position)?;
        if self.layout.spaced && position > 0 {
            field = field.without_space(self.text);
        }
        let value = self.records.value(&field, self.text, scratch);
        let is_null = self.options.nullstr.iter().any(|null| null == value);
        (!is_null || (field.is_quoted && self.options.exact_nulls)).then_some(value)
    }
}

pub(super) struct CsvObserver<'a> {
    pub layout: &'a Layout,
    pub options: &'a Options,
    /// Each with the position of its field.
    pub guesses: Vec<(usize, &'a mut TypeGuess)>,
}

impl Observer for CsvObserver<'_> {
    fn split_point(&self, bytes: &[u8]) -> Option<usize> {
        self.layout.dialect.split_point(bytes)
    }

    fn observe(&mut self, mut chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault> {
        let (rows, mut scratch) = (
            Rows::new(chunk.text, chunk.is_last, self.layout, self.options),
            String::new(),
        );
        rows.sample(&mut chunk, |row, chunk| {
            let place = chunk.place(row.records.start);
            for (field, guess) in &mut self.guesses {
                if let Some(value) = row.value(*field, &mut scratch) {
                    guess.observe(value, place);
                }
            }
            true
        })
    }

    fn check(&self, mut chunk: SampledChunk<'_>) -> Result<Option<usize>, Fault> {
        let (rows, mut scratch) = (
            Rows::new(chunk.text, chunk.is_last, self.layout, self.options),
            String::new(),
        );
        rows.sample(&mut chunk, |row, _| {
            self.guesses.iter().all(|(field, guess)| {
                row.value(*field, &mut scratch)
                    .is_none_or(|it| guess.is_unchanged_by(it))
            })
        })
    }
}

pub(super) struct CsvParser {
    pub layout: Layout,
    pub options: Arc<Options>,
    pub columns: Arc<[(String, ValueParser)]>,
    /// The position of each wanted column, and of its field if this file has one.
    pub wanted: Vec<(usize, Option<usize>)>,
}

impl ChunkParser for CsvParser {
    fn split_point(&self, bytes: &[u8]) -> Option<usize> {
        self.layout.dialect.split_point(bytes)
    }

    fn parse(
        &self,
        text: &str,
        is_last: bool,
        most: usize,
        expected: usize,
    ) -> Result<(Batch, usize), Fault> {
        let start = |&(column, field): &(usize, Option<usize>)| {
            let (name, parser) = &self.columns[column];
            let field = field.unwrap_or(usize::MAX);
            (field, ColumnBuilder::new(name, parser, expected))
        };
        let mut columns: Vec<_> = self.wanted.iter().map(start).collect();
        let (mut rows, mut count) = (Rows::new(text, is_last, &self.layout, &self.options), 0);
        let mut scratch = String::new();
        while count < most && rows.advance()? {
            for (field, column) in &mut columns {
                match rows.value(*field, &mut scratch) {
                    Some(value) => column.append(value, rows.records.start)?,
                    None => column.append_null(),
                }
            }
            count += 1;
        }
        let arrays = columns.into_iter().map(|(_, column)| column.finish());
        Ok(((arrays.collect::<Result<_, _>>()?, count), rows.records.end))
    }
}
