//! Splits delimited text into records, whose fields stay where they are in the text.
//!
//! The csv crate would copy every field, and never fails on quotes: one that is left open swallows
//! the rows after it.

use csv::StringRecord;

use crate::sources::chunk::Fault;
use crate::sources::parser::trim;

const BLOCK: usize = 64;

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
    /// Whether an empty line is a record of one empty field.
    pub keeps_empty_lines: bool,
}

/// Where a value is, without its quotes or the spaces around those.
#[derive(Clone, Copy)]
pub(super) struct Field {
    start: usize,
    end: usize,
    pub is_quoted: bool,
    has_escapes: bool,
}

impl Field {
    /// Without the one space that it may start with.
    pub fn without_space(mut self, text: &str) -> Self {
        self.start += usize::from(text[self.start..self.end].starts_with(' '));
        self
    }
}

/// Finds the delimiters, line breaks, quotes and escapes in turn, a block of bytes at a time.
#[derive(Clone, Copy)]
struct Marks {
    block: usize,
    /// A bit for each one that is left in that block.
    bits: u64,
}

impl Marks {
    /// The offset of the next one, or else the end.
    #[inline(always)]
    fn next(&mut self, bytes: &[u8], dialect: &Dialect) -> usize {
        while self.bits == 0 {
            if self.block + BLOCK >= bytes.len() {
                return bytes.len();
            }
            self.block += BLOCK;
            self.bits = dialect.marks(&bytes[self.block..]);
        }
        let at = self.block + self.bits.trailing_zeros() as usize;
        self.bits &= self.bits - 1;
        at
    }
}

impl Dialect {
    #[inline(always)]
    fn is_mark(&self, byte: u8) -> bool {
        let (quote, escape) = (self.quote.unwrap_or(b'\n'), self.escape.unwrap_or(b'\n'));
        (byte == self.delim)
            | (byte == b'\n')
            | (byte == b'\r')
            | (byte == quote)
            | (byte == escape)
    }

    /// A bit for each mark in the first block of `bytes`. It has no branches, so it compiles to SIMD.
    #[inline(never)]
    fn marks(&self, bytes: &[u8]) -> u64 {
        let mut flags = [0_u8; BLOCK];
        match bytes.first_chunk::<BLOCK>() {
            Some(block) => (0..BLOCK).for_each(|at| flags[at] = self.is_mark(block[at]).into()),
            None => {
                (flags.iter_mut().zip(bytes)).for_each(|(to, &it)| *to = self.is_mark(it).into())
            }
        }
        // The product has the low bits of eight bytes side by side in its top byte.
        let gather =
            |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        (flags.as_chunks().0.iter().rev()).fold(0, |bits, eight| bits << 8 | gather(eight))
    }

    fn fault(&self, offset: usize, cause: &str) -> Fault {
        let options = match self.is_adjustable {
            true => {
                "; or set escape='\\' if a backslash goes before them, or quote='' if quotes are plain text"
            }
            false => "",
        };
        let cause = format!("{cause}. Double the quotes inside a quoted value{options}");
        Fault::new(offset, cause)
    }

    /// The end of the last whole record, if the last part of `bytes` is split as if a record began on
    /// its first line. Should that line be inside quotes, the split soon falls into step all the same.
    pub fn split_point(self, bytes: &[u8]) -> Option<usize> {
        // A `\r` at the end may be half of a line break.
        let bytes = bytes.strip_suffix(b"\r").unwrap_or(bytes);
        let last_line = memchr::memrchr2(b'\n', b'\r', bytes)? + 1;
        let mut from = last_line - (bytes.len() / 128).max(256).min(last_line);
        loop {
            let skip = u64::from(from > 0);
            let mut records = Records::new(&bytes[from..last_line], false, Self { skip, ..self });
            match std::iter::repeat_with(|| records.next()).find(|more| !matches!(more, Ok(true))) {
                Some(Err(fault)) => from += fault.offset + 1,
                _ if from + records.end == 0 => return Some(last_line),
                _ => return Some(from + records.end),
            }
        }
    }
}

/// The start of the line after the one at `at`, or else the end.
fn next_line(bytes: &[u8], at: usize) -> usize {
    match memchr::memchr2(b'\n', b'\r', &bytes[at..]) {
        Some(end) if bytes[at + end..].starts_with(b"\r\n") => at + end + 2,
        Some(end) => at + end + 1,
        None => bytes.len(),
    }
}

pub(super) struct Records<'a> {
    bytes: &'a [u8],
    /// Whether the file ends with these bytes.
    is_last: bool,
    dialect: Dialect,
    marks: Marks,
    /// Where the current record starts, and where its line break ends.
    pub start: usize,
    pub end: usize,
    pub fields: Vec<Field>,
}

impl<'a> Records<'a> {
    pub fn new(bytes: &'a [u8], is_last: bool, dialect: Dialect) -> Self {
        let lines = 0..dialect.skip.min(bytes.len() as u64);
        let start = lines.fold(0, |at, _| next_line(bytes, at));
        Self {
            bytes,
            is_last,
            dialect,
            marks: Marks {
                block: start,
                bits: dialect.marks(&bytes[start..]),
            },
            start,
            end: start,
            fields: Vec::new(),
        }
    }

    /// Moves to the next record, if the bytes hold all of it.
    #[inline]
    pub fn next(&mut self) -> Result<bool, Fault> {
        let (bytes, dialect, mut marks) = (self.bytes, &self.dialect, self.marks);
        let mut start = self.end;
        self.start = start;
        self.fields.clear();
        loop {
            let mut end = marks.next(bytes, dialect);
            let mut field = Field {
                start,
                end,
                is_quoted: false,
                has_escapes: false,
            };
            let mut mark = bytes.get(end).copied();
            if mark != Some(dialect.delim) && !matches!(mark, None | Some(b'\n' | b'\r')) {
                // Within a value that has begun, as in `5" nail`, a quote is text.
                if mark != dialect.quote || !is_spaces(&bytes[start..end]) {
                    continue;
                }
                let Some(quoted) = self.quoted(end, &mut marks)? else {
                    return Ok(false);
                };
                (field, end) = quoted;
                mark = bytes.get(end).copied();
            }
            if mark == Some(dialect.delim) {
                self.fields.push(field);
                start = end + 1;
                continue;
            }
            let is_empty = end == self.start;
            start = match mark {
                None if is_empty || !self.is_last => return Ok(false),
                None => end,
                Some(b'\r') if bytes.get(end + 1) == Some(&b'\n') => marks.next(bytes, dialect) + 1,
                Some(_) => end + 1,
            };
            (self.end, self.marks) = (start, marks);
            if !is_empty || dialect.keeps_empty_lines {
                self.fields.push(field);
                return Ok(true);
            }
            self.start = start;
        }
    }

    /// The value whose quote is at `open`, and the mark after it.
    #[inline(always)]
    fn quoted(&self, open: usize, marks: &mut Marks) -> Result<Option<(Field, usize)>, Fault> {
        let (bytes, dialect, mut has_escapes) = (self.bytes, &self.dialect, false);
        let close = loop {
            let at = marks.next(bytes, dialect);
            let (mark, next) = (bytes.get(at).copied(), || bytes.get(at + 1).copied());
            match mark {
                None if self.is_last => return Err(dialect.fault(open, "a quote is never closed")),
                None => return Ok(None),
                _ if mark == dialect.quote && next() != mark => break at,
                _ if mark == dialect.quote || mark == dialect.escape => {
                    has_escapes = true;
                    if next().is_some_and(|it| dialect.is_mark(it)) {
                        marks.next(bytes, dialect);
                    }
                }
                _ => {}
            }
        };
        let end = marks.next(bytes, dialect);
        let ends_field = |&mark: &u8| mark == dialect.delim || matches!(mark, b'\n' | b'\r');
        if !bytes.get(end).is_none_or(ends_field) || !is_spaces(&bytes[close + 1..end]) {
            return Err(dialect.fault(open, "text follows the closing quote of a value"));
        }
        let field = Field {
            start: open + 1,
            end: close,
            is_quoted: true,
            has_escapes,
        };
        Ok(Some((field, end)))
    }

    /// The value of a field. `text` is the bytes that are being split.
    ///
    /// It takes `scratch` for a value with escapes, since passing a `Cow` on took half the time of a scan.
    #[inline(always)]
    pub fn value<'t>(&self, field: &Field, text: &'t str, scratch: &'t mut String) -> &'t str {
        let written = &text[field.start..field.end];
        match field.has_escapes {
            true => self.unescape(written, scratch),
            false => written,
        }
    }

    fn unescape<'t>(&self, written: &str, value: &'t mut String) -> &'t str {
        let quote = self.dialect.quote.unwrap_or(b'"');
        let escape = self.dialect.escape.unwrap_or(quote);
        let mut kept = 0;
        value.clear();
        for at in memchr::memchr2_iter(quote, escape, written.as_bytes()) {
            // What follows an escape is text, even if it is another.
            if at > kept || kept == 0 {
                value.push_str(&written[kept..at]);
                kept = at + 1;
            }
        }
        value.push_str(&written[kept..]);
        value
    }

    /// The number of fields up to the last one that is not blank.
    pub fn used(&self, text: &str) -> usize {
        let is_filled = |field: &Field| !trim(&text[field.start..field.end]).is_empty();
        self.fields
            .iter()
            .rposition(is_filled)
            .map_or(0, |at| at + 1)
    }

    /// A lone `""` is not blank: it is how writers spell NULL in a file of one column.
    #[inline]
    pub fn is_blank(&self, text: &str) -> bool {
        let mut values = self.fields.iter().map(|it| &text[it.start..it.end]);
        values.all(|it| trim(it).is_empty())
            && !matches!(self.fields[..], [it] if it.start == it.end)
    }

    /// A copy of the current record, for bytes that are not known to be UTF-8.
    pub fn to_record(&self) -> Result<StringRecord, Fault> {
        let mut record = StringRecord::with_capacity(self.end - self.start, self.fields.len());
        for field in &self.fields {
            let written = str::from_utf8(&self.bytes[field.start..field.end]);
            let written = written.map_err(|it| Fault::not_utf8(field.start + it.valid_up_to()))?;
            match field.has_escapes {
                true => record.push_field(self.unescape(written, &mut String::new())),
                false => record.push_field(written),
            }
        }
        Ok(record)
    }
}

#[inline(always)]
fn is_spaces(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == b' ')
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;
    use crate::sources::chunk::Position;

    const COMMAS: Dialect = Dialect {
        delim: b',',
        quote: Some(b'"'),
        escape: None,
        skip: 0,
        is_adjustable: true,
        keeps_empty_lines: false,
    };

    fn split(text: &str, dialect: Dialect) -> Result<Vec<(u64, String)>, String> {
        let (bytes, mut rows) = (text.as_bytes(), Vec::new());
        let mut records = Records::new(bytes, true, dialect);
        while (records.next()).map_err(|fault| fault.message(bytes, Position::default()))? {
            let line = Position::after(&bytes[..records.start]).line();
            rows.push((line, records.to_record().unwrap().iter().join("|")));
        }
        Ok(rows)
    }

    #[test]
    fn records_know_their_line_under_any_line_ending() {
        let rows = split(
            "a,b\r\n\r\n\"x\r\ny\", \"p,\"\"q\" \r , \n 5\" nail,z",
            COMMAS,
        );
        let expected = [
            (1, "a|b"),
            (3, "x\r\ny|p,\"q"),
            (5, " | "),
            (6, " 5\" nail|z"),
        ];
        assert_eq!(
            rows.unwrap(),
            expected.map(|(line, row)| (line, row.into()))
        );
    }

    #[test]
    fn a_stray_quote_never_swallows_rows() {
        for (text, start) in [
            ("a,b\n1,\"x\n2,y\n", "line 2: a quote is never closed"),
            ("a,b\n1,\"x\n2,\"y\n", "line 2: text follows"),
            ("a,b\n1,\"x\" \"\n", "line 2: text follows"),
        ] {
            assert!(
                split(text, COMMAS).unwrap_err().starts_with(start),
                "{text}"
            );
        }
    }

    #[test]
    fn accepted_text_splits_as_the_csv_crate_splits_it() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(2), 0);
        let tokens = [
            "a",
            "é",
            "more than a few",
            ",",
            ",",
            "\n",
            "\r\n",
            "\r",
            "\"",
            "\"\"",
            ",\"",
            "\",",
            "\\",
        ];
        for _ in 0..5000 {
            let text = (0..random.usize(..30))
                .map(|_| random.choice(tokens).unwrap())
                .join("");
            let escape = random.bool().then_some(b'\\');
            let Ok(rows) = split(&text, Dialect { escape, ..COMMAS }) else {
                continue;
            };
            let mut builder = csv::ReaderBuilder::new();
            let reader = builder.has_headers(false).flexible(true).escape(escape);
            let expected = reader.from_reader(text.as_bytes()).into_records();
            let expected = expected.map(|record| record.unwrap().iter().join("|"));
            assert!(rows.into_iter().map(|it| it.1).eq(expected), "{text:?}");
            accepted += 1;
        }
        assert!(accepted > 1000, "{accepted}");
    }
}
