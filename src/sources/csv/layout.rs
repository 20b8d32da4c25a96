//! Finds one file's separator and header from its first rows.

use std::ops::Range;

use csv::StringRecord;
use itertools::Itertools;

use super::records::{Dialect, Records};
use crate::error::Result;
use crate::sources::chunk::{Fault, LineCounter, Position};
use crate::sources::format::extension;
use crate::sources::inference::looks_typed;
use crate::sources::input::{Input, TextFile};
use crate::sources::options::Options;
use crate::sources::same_name;

const SEPARATORS: [u8; 4] = *b",\t;|";
const PREVIEW_ROWS: usize = 100;
const PREVIEW_BYTES: usize = 32 << 10;
/// How far down a header is looked for, below what seems to be a title.
const TITLE_ROWS: usize = 20;

/// How a file's rows below its header are written.
pub(super) struct Layout {
    pub names: Vec<String>,
    pub dialect: Dialect,
    /// The usual number of fields, which counts empty ones after the last column.
    pub width: usize,
    /// Whether a space follows each separator, as in `id, name`.
    pub spaced: bool,
}

impl Layout {
    /// Moves `input` to its first row. `None` for a file with nothing in it.
    pub(super) fn read(input: &mut Input<'_>, options: &Options) -> Result<Option<Self>> {
        let file = input.file;
        let preview = loop {
            input.fill(PREVIEW_BYTES.max(2 * input.bytes.len()))?;
            let preview = Preview::best(&input.bytes, input.is_complete, file, options)?;
            if input.is_complete || preview.rows.len() > TITLE_ROWS || preview.fault.is_some() {
                break preview;
            }
        };
        let Some((_, first)) = preview.rows.first() else {
            let message = |fault: Fault| fault.message(&input.bytes, Position::default());
            return preview
                .fault
                .map_or(Ok(None), |it| Err(file.error(message(it))));
        };
        if options.skip.is_none() {
            preview.refuse_title(file, options)?;
        }
        let has_header = options
            .header
            .map_or_else(|| preview.has_header(file, options), Ok)?;
        input.skip(match has_header {
            true => preview.first_row.end,
            false => preview.first_row.start,
        });
        Ok(Some(Self {
            names: preview.names(has_header, file, options)?,
            dialect: Dialect {
                skip: 0,
                ..preview.dialect
            },
            width: preview.width,
            spaced: !options.exact_nulls
                && first.len() > 1
                && first.iter().skip(1).all(|cell| cell.starts_with(' ')),
        }))
    }
}

/// The first rows of a file under one separator, with their lines.
pub(super) struct Preview {
    pub dialect: Dialect,
    pub rows: Vec<(u64, StringRecord)>,
    /// The most common number of fields above one, or else one.
    pub width: usize,
    first_row: Range<usize>,
    /// What ends the rows, if not their number or the end of the bytes.
    fault: Option<Fault>,
}

impl Preview {
    pub(super) fn split(bytes: &[u8], is_whole: bool, delim: u8, options: &Options) -> Self {
        let dialect = Dialect {
            delim,
            quote: options.quote,
            escape: options.escape.filter(|&it| Some(it) != options.quote),
            skip: options.skip.unwrap_or(0),
            is_adjustable: true,
            keeps_empty_lines: false,
        };
        let preview = Self::in_dialect(bytes, is_whole, dialect, options);
        // Where quotes tell text from NULL, an empty line is a NULL in a file of one column.
        if options.exact_nulls && dialect.quote.is_some() && preview.widths().all(|it| it == 1) {
            let dialect = Dialect {
                keeps_empty_lines: true,
                ..dialect
            };
            return Self::in_dialect(bytes, is_whole, dialect, options);
        }
        preview
    }

    fn in_dialect(bytes: &[u8], is_whole: bool, dialect: Dialect, options: &Options) -> Self {
        let mut records = Records::new(bytes, is_whole, dialect);
        let mut lines = LineCounter::new(bytes, Position::default());
        let (mut rows, mut first_row) = (Vec::new(), 0..0);
        let mut read = || {
            while rows.len() < PREVIEW_ROWS && records.next()? {
                let row = records.to_record()?;
                if rows.is_empty() {
                    first_row = records.start..records.end;
                }
                if options.exact_nulls || used(&row) > 0 || row == [""][..] {
                    rows.push((lines.line_at(records.start), row));
                }
            }
            Ok(())
        };
        let fault = read().err();
        let first = rows.first().map_or(1, |(_, row)| row.len());
        let widths = rows.iter().map(|(_, row)| row.len());
        let counts = widths.filter(|&width| width > 1).counts();
        let width = counts
            .into_iter()
            .max_by_key(|&(width, count)| (count, width == first, width))
            // A separator that only a few values hold is part of their text.
            .filter(|&(_, count)| first > 1 || count * 2 >= rows.len())
            .map_or(1, |(width, _)| width);
        Self {
            dialect,
            rows,
            width,
            first_row,
            fault,
        }
    }

    fn widths(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().map(|(_, row)| row.len())
    }

    /// Under the separator that is given, or else the one that splits the most rows alike.
    fn best(bytes: &[u8], is_whole: bool, file: &TextFile, options: &Options) -> Result<Self> {
        if let Some(delim) = options.delim {
            return Ok(Self::split(bytes, is_whole, delim, options));
        }
        let is_tsv = extension(&file.source.name).0 == "tsv";
        Self::detect(bytes, is_whole, is_tsv, options).map_err(|tie| {
            let [one, other] = tie.map(u8::escape_ascii);
            file.error(format!(
                "its separator may be '{one}' or '{other}'; set delim='{one}' or delim='{other}'"
            ))
        })
    }

    /// Under the separator that splits the most rows alike. An error holds two that do equally well.
    pub(super) fn detect(
        bytes: &[u8],
        is_whole: bool,
        is_tsv: bool,
        options: &Options,
    ) -> Result<Self, [u8; 2]> {
        let score = |preview: &Self| {
            let alike = preview
                .widths()
                .filter(|&width| width == preview.width)
                .count();
            let splits_header = preview.rows.first().is_some_and(|(_, row)| row.len() > 1);
            // A header with broken quotes must be reported, not read as one wide column.
            (
                preview.width > 1,
                preview.rows.is_empty(),
                alike,
                splits_header,
                is_tsv && preview.dialect.delim == b'\t',
            )
        };
        let split = |delim| Self::split(bytes, is_whole, delim, options);
        // Most files have only one of them, which saves trying the others.
        let present = SEPARATORS
            .into_iter()
            .filter(|&it| memchr::memchr(it, bytes).is_some());
        if let Some(only) = present
            .exactly_one()
            .ok()
            .map(split)
            .filter(|it| it.width > 1)
        {
            return Ok(only);
        }
        let mut previews = SEPARATORS.map(split);
        previews.sort_by_key(|preview| std::cmp::Reverse(score(preview)));
        let [best, second, ..] = previews;
        if best.width > 1
            && score(&best) == score(&second)
            && (is_whole || best.rows.len() > TITLE_ROWS)
        {
            return Err([best.dialect.delim, second.dialect.delim]);
        }
        Ok(best)
    }

    /// The row that seems to be the header, if the first is a title: narrower than the table, or
    /// mostly empty above a row of names.
    pub(super) fn header_below_title(&self, options: &Options) -> Option<&(u64, StringRecord)> {
        let ((_, first), below) = self.rows.split_first()?;
        // pandas leaves the name of its index empty.
        let has_gaps = options.header != Some(false)
            && first.iter().skip(1).any(|cell| cell.trim().is_empty());
        let is_narrow = first.len() < self.width && !options.null_padding;
        below.iter().take(TITLE_ROWS).find(|(_, row)| {
            let is_names =
                has_gaps && filled(row) >= 2 * filled(first) && !row.iter().any(is_typed);
            row.len() == self.width && (is_names || (is_narrow && used(row) > first.len()))
        })
    }

    fn refuse_title(&self, file: &TextFile, options: &Options) -> Result<()> {
        match self.rows.first().zip(self.header_below_title(options)) {
            None => Ok(()),
            Some(((first_line, first), (line, row))) => Err(file.error_at(
                *first_line,
                format!(
                    "this looks like a title, not a header: it fills {} of the {} fields of line {line}. Set skip={} if the \
                     header is line {line}; otherwise set skip=0, and delim if the separator is not '{}'",
                    filled(first),
                    row.len(),
                    line - 1,
                    self.dialect.delim.escape_ascii()
                ),
            )),
        }
    }

    fn has_header(&self, file: &TextFile, options: &Options) -> Result<bool> {
        let [(line, first), below @ ..] = &self.rows[..] else {
            return Ok(false);
        };
        let is_value = |cell: &str| {
            !cell.trim().is_empty() && !options.nullstr.iter().any(|null| null == cell)
        };
        let names_typed_column = first.iter().enumerate().any(|(field, cell)| {
            let mut values = below
                .iter()
                .filter_map(|(_, row)| row.get(field))
                .filter(|cell| is_value(cell))
                .peekable();
            is_value(cell) && !is_typed(cell) && values.peek().is_some() && values.all(is_typed)
        });
        let is_given = |cell: &str| options.names.iter().any(|it| same_name(it, cell.trim()));
        if names_typed_column || first.iter().any(is_given) {
            return Ok(true);
        }
        match (first.iter().any(is_typed), options.names.is_empty()) {
            (false, true) => Ok(true),
            (false, false) => Err(file.error_at(
                *line,
                "this may be a header or a row; set header=true or header=false",
            )),
            (true, unnamed) => {
                if unnamed {
                    file.warn(format!("line {line} holds values, so it is read as a row; header=true or header=false settles it"));
                }
                Ok(false)
            }
        }
    }

    /// The columns' names, as DuckDB makes them: `column2` for none, and `a_1` for a second `a`.
    fn names(&self, has_header: bool, file: &TextFile, options: &Options) -> Result<Vec<String>> {
        let Some((line, first)) = self.rows.first() else {
            return Ok(vec![]);
        };
        let mut written = vec![""; first.len()];
        if has_header {
            // Spreadsheets leave empty columns at the end.
            let counts = self.rows.iter().map(|(_, row)| used(row));
            let count = counts.fold(options.names.len(), usize::max);
            written = first.iter().take(count).map(str::trim).collect();
        } else if options.null_padding {
            written.resize(self.widths().max().unwrap_or(0), "");
        }
        let given = options.names.len();
        if given > written.len() || (!options.columns.is_empty() && given < written.len()) {
            let cause = format!(
                "found {} fields, but the options name {given} columns; name each one, or set delim",
                written.len()
            );
            return Err(file.error_at(*line, cause));
        }
        // Given names go by position, unless the header has them all, in whatever order.
        let is_written = |name: &String| written.iter().any(|cell| same_name(name, cell));
        if !options.names.iter().all(is_written) {
            written.splice(..given, options.names.iter().map(String::as_str));
        }
        let digits = written.len().saturating_sub(1).to_string().len();
        let mut names: Vec<String> = Vec::new();
        for (field, name) in written.into_iter().enumerate() {
            let stem = if name.is_empty() {
                format!("column{field:0digits$}")
            } else {
                name.to_owned()
            };
            let mut spellings =
                std::iter::once(stem.clone()).chain((1..).map(|n| format!("{stem}_{n}")));
            let free = spellings.find(|name| !names.iter().any(|taken| same_name(taken, name)));
            names.extend(free);
        }
        Ok(names)
    }
}

fn is_typed(cell: &str) -> bool {
    looks_typed(cell.trim())
}

fn filled(row: &StringRecord) -> usize {
    row.iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// The number of fields up to the last one that is not blank.
pub(super) fn used(row: &StringRecord) -> usize {
    let blanks = row.iter().rev().take_while(|cell| cell.trim().is_empty());
    row.len() - blanks.count()
}
