//! Splits delimited text into records, each with the line on which it starts.

use std::collections::VecDeque;
use std::io::{self, BufRead, Cursor, Read};

use csv::{ErrorKind, ReaderBuilder, StringRecord};

#[derive(Debug, Clone, Copy)]
pub(super) struct Dialect {
    pub delim: u8,
    pub quote: Option<u8>,
    /// What goes before a quote inside quotes, if not a second quote.
    pub escape: Option<u8>,
    /// Lines to pass over at the start.
    pub skip: u64,
    /// Whether the user can set `quote` and `escape`, so that a message may suggest them.
    pub is_adjustable: bool,
    /// Whether quotes tell text from NULL. Blank records then count, and in a file of one column empty lines too.
    pub exact_nulls: bool,
}

pub(super) struct Records<R> {
    reader: csv::Reader<StrictQuotes<R>>,
    /// Under `exact_nulls`, whether each field of the last record was quoted.
    quoted: Vec<bool>,
}

impl<R: BufRead> Records<R> {
    pub(super) fn new(input: R, dialect: Dialect) -> Self {
        let checked = StrictQuotes {
            input,
            checked: Cursor::default(),
            checker: QuoteChecker {
                dialect,
                state: State::FieldStart,
                line: 1,
                quote_line: 1,
                spaces: 0,
                after_cr: false,
                quoted: VecDeque::new(),
                has_delims: false,
                in_record: false,
            },
            end: None,
        };
        let mut builder = ReaderBuilder::new();
        builder
            .has_headers(false)
            .flexible(true)
            .delimiter(dialect.delim)
            .escape(dialect.escape);
        builder
            .quoting(dialect.quote.is_some())
            .quote(dialect.quote.unwrap_or(b'"'));
        Self {
            reader: builder.from_reader(checked),
            quoted: Vec::new(),
        }
    }

    /// Whether that field of the last record was quoted, if the dialect has `exact_nulls`.
    pub(super) fn is_quoted(&self, field: usize) -> bool {
        self.quoted.get(field) == Some(&true)
    }

    /// Reads the next record that is not blank, and gives its line. An error is its cause, in words.
    pub(super) fn next(&mut self, record: &mut StringRecord) -> Result<Option<u64>, String> {
        loop {
            let line = self.next_or_blank(record)?;
            let keeps_blank = self.reader.get_ref().checker.dialect.exact_nulls;
            if line.is_none() || keeps_blank || !is_blank(record) {
                return Ok(line);
            }
        }
    }

    /// Like [`next`](Self::next), but passes over empty lines only.
    pub(super) fn next_or_blank(
        &mut self,
        record: &mut StringRecord,
    ) -> Result<Option<u64>, String> {
        let more = self.reader.read_record(record);
        let waiting = &mut self.reader.get_mut().checker.quoted;
        self.quoted.clear();
        self.quoted
            .extend(waiting.drain(..record.len().min(waiting.len())));
        let last_line = self.reader.position().line() - 1;
        match more {
            Ok(false) => Ok(None),
            Ok(true) => Ok(Some(last_line - line_breaks(record))),
            Err(e) if matches!(e.kind(), ErrorKind::Utf8 { .. }) => Err(format!(
                "line {last_line}: the text is not UTF-8; save the file as UTF-8"
            )),
            Err(e) => Err(e.to_string()),
        }
    }
}

/// A lone `""` is not blank: it is how writers spell NULL in a file of one column.
pub(super) fn is_blank(record: &StringRecord) -> bool {
    record.as_slice().trim().is_empty() && *record != [""][..]
}

pub(super) fn line_breaks(record: &StringRecord) -> u64 {
    record.as_slice().matches('\n').count() as u64
}

/// Refuses broken quoting, and ends every line with `\n` so that lines are counted right.
///
/// The csv crate never fails on quotes: one that is left open swallows the rows after it.
struct StrictQuotes<R> {
    input: R,
    checked: Cursor<Vec<u8>>,
    checker: QuoteChecker,
    /// Set at the end of the input or at a fault, which is reported after the records before it.
    end: Option<Result<(), String>>,
}

impl<R: BufRead> Read for StrictQuotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.checked.fill_buf()?.is_empty() {
            if let Some(end) = self.end.clone() {
                return end.map(|()| 0).map_err(io::Error::other);
            }
            self.checked.set_position(0);
            let out = self.checked.get_mut();
            out.clear();
            let bytes = self
                .input
                .fill_buf()
                .map_err(|e| io::Error::other(format!("cannot be read: {e}")))?;
            let length = bytes.len().min(buffer.len().max(1));
            self.end = match length {
                0 => Some(self.checker.finish(out)),
                _ => bytes[..length]
                    .iter()
                    .try_for_each(|&byte| self.checker.push(byte, out))
                    .err()
                    .map(Err),
            };
            self.input.consume(length);
        }
        self.checked.read(buffer)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    FieldStart,
    Bare,
    Quoted,
    Escaped,
    Closed,
}

struct QuoteChecker {
    dialect: Dialect,
    state: State,
    line: u64,
    quote_line: u64,
    /// Spaces held back, since those around a quoted value are not part of it.
    spaces: usize,
    after_cr: bool,
    /// Under `exact_nulls`, whether each field was quoted that has been checked but not yet read.
    quoted: VecDeque<bool>,
    has_delims: bool,
    in_record: bool,
}

impl QuoteChecker {
    #[inline]
    fn push(&mut self, byte: u8, out: &mut Vec<u8>) -> Result<(), String> {
        let Dialect {
            delim,
            quote,
            escape,
            skip,
            ..
        } = self.dialect;
        let (is_quote, is_break) = (Some(byte) == quote, matches!(byte, b'\n' | b'\r'));
        let is_second_half = std::mem::replace(&mut self.after_cr, byte == b'\r') && byte == b'\n';
        let is_skipped = self.line <= skip;
        self.line += u64::from(is_break && !is_second_half);
        let mut byte = byte;
        self.state = match self.state {
            State::Escaped => State::Quoted,
            State::Quoted if is_quote => State::Closed,
            State::Quoted if Some(byte) == escape => State::Escaped,
            State::Quoted => State::Quoted,
            _ if is_second_half || (is_skipped && !is_break) => return Ok(()),
            state if is_break || byte == delim => {
                byte = if is_break { b'\n' } else { delim };
                if self.dialect.exact_nulls && !is_skipped {
                    self.end_field(is_break, out);
                }
                self.release_spaces(state == State::FieldStart, out);
                State::FieldStart
            }
            State::Bare => State::Bare,
            _ if byte == b' ' => {
                self.spaces += 1;
                return Ok(());
            }
            State::FieldStart => {
                self.release_spaces(!is_quote, out);
                self.quote_line = self.line;
                if is_quote { State::Quoted } else { State::Bare }
            }
            State::Closed if is_quote && self.spaces == 0 => State::Quoted,
            State::Closed => return Err(self.fault("text follows the closing quote of a value")),
        };
        out.push(byte);
        Ok(())
    }

    /// Notes whether the field was quoted. The csv crate skips empty lines, so the NULL that one
    /// stands for in a file of one column is spelled as quotes.
    fn end_field(&mut self, ends_record: bool, out: &mut Vec<u8>) {
        let is_empty_line = ends_record && self.is_at_line_start();
        self.in_record = !ends_record;
        self.has_delims |= !ends_record;
        match self.dialect.quote {
            Some(quote) if is_empty_line && !self.has_delims => out.extend([quote; 2]),
            _ if is_empty_line => return,
            _ => {}
        }
        self.quoted.push_back(self.state == State::Closed);
    }

    fn is_at_line_start(&self) -> bool {
        !self.in_record && self.state == State::FieldStart && self.spaces == 0
    }

    fn release_spaces(&mut self, keep: bool, out: &mut Vec<u8>) {
        let spaces = std::mem::take(&mut self.spaces);
        if keep {
            out.resize(out.len() + spaces, b' ');
        }
    }

    fn finish(&mut self, out: &mut Vec<u8>) -> Result<(), String> {
        match self.state {
            State::Quoted | State::Escaped => Err(self.fault("a quote is never closed")),
            _ if self.dialect.exact_nulls && self.is_at_line_start() => Ok(()),
            _ => self.push(b'\n', out),
        }
    }

    fn fault(&self, cause: &str) -> String {
        let options = match self.dialect.is_adjustable {
            true => {
                "; or set escape='\\' if a backslash goes before them, or quote='' if quotes are plain text"
            }
            false => "",
        };
        format!(
            "line {}: {cause}. Double the quotes inside a quoted value{options}",
            self.quote_line
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(text: &str) -> Result<Vec<(u64, String)>, String> {
        let dialect = Dialect {
            delim: b',',
            quote: Some(b'"'),
            escape: None,
            skip: 0,
            is_adjustable: true,
            exact_nulls: false,
        };
        // A buffer of one byte puts a boundary everywhere.
        let mut records = Records::new(io::BufReader::with_capacity(1, text.as_bytes()), dialect);
        let (mut record, mut rows) = (StringRecord::new(), Vec::new());
        while let Some(line) = records.next(&mut record)? {
            rows.push((line, record.iter().collect::<Vec<_>>().join("|")));
        }
        Ok(rows)
    }

    #[test]
    fn records_know_their_line_under_any_line_ending() {
        let rows = split("a,b\r\n\r\n\"x\r\ny\", \"p,\"\"q\" \r , \n 5\" nail,z").unwrap();
        assert_eq!(
            rows,
            [
                (1, "a|b".into()),
                (3, "x\r\ny|p,\"q".into()),
                (6, " 5\" nail|z".into())
            ]
        );
    }

    #[test]
    fn a_stray_quote_never_swallows_rows() {
        assert!(
            split("a,b\n1,\"x\n2,y\n")
                .unwrap_err()
                .starts_with("line 2: a quote is never closed")
        );
        assert!(
            split("a,b\n1,\"x\n2,\"y\n")
                .unwrap_err()
                .starts_with("line 2: text follows")
        );
    }
}
