//! A seed's file as columns of text under their names.
//!
//! Unlike a source, a seed always has a header, and `delimiter` is its only option.

use datafusion::arrow::array::{StringViewArray, StringViewBuilder};

use super::layout::{Preview, used};
use super::records::{Dialect, Records};
use crate::sources::chunk::{Fault, LineCounter, Position};
use crate::sources::inference::looks_typed;
use crate::sources::options::Options;
use crate::sources::parser::quoted;
use crate::sources::same_name;

/// Stands in for a delimiter of several bytes, since records are split at one.
const SUBSTITUTE: &str = "\u{1f}";

pub(in crate::sources) struct SeedFile {
    pub columns: Vec<(String, StringViewArray)>,
    /// The line on which each row starts.
    pub lines: Vec<u64>,
    pub delimiter: u8,
}

impl SeedFile {
    /// An error is its cause, in words.
    pub fn read(
        bytes: &[u8],
        delimiter: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let text = utf8(bytes)?;
        // Excel names the separator on a line of its own.
        let hint = (text.lines().next()).and_then(|line| line.strip_prefix("sep="));
        let hint = hint.filter(|hint| hint.len() == 1);
        let skip = u64::from(hint.is_some());
        let delimiter = delimiter.map(|given| if given == r"\t" { "\t" } else { given });
        match delimiter.or(hint) {
            None => {
                let dialect = find_dialect(text, None, skip, warnings)?;
                Self::split(text, dialect, None, warnings)
            }
            Some(given) if given.chars().count() != 1 || given.contains(['"', '\n', '\r']) => {
                Err(format!(
                    "`delimiter` must be one character, and not {}",
                    quoted(given)
                ))
            }
            Some(given) => {
                let wide = Some(given).filter(|given| given.len() > 1);
                let replaced = wide.map(|wide| text.replace(wide, SUBSTITUTE));
                let text = replaced.as_deref().unwrap_or(text);
                let byte = wide.map_or(given, |_| SUBSTITUTE).bytes().next();
                let dialect = find_dialect(text, byte, skip, warnings)?;
                Self::split(text, dialect, wide, warnings)
            }
        }
    }

    fn split(
        text: &str,
        dialect: Dialect,
        wide: Option<&str>,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let mut records = Records::new(text.as_bytes(), true, dialect);
        let mut counter = LineCounter::new(text.as_bytes(), Position::default());
        let message = |fault: Fault| fault.message(text.as_bytes(), Position::default());
        let header = loop {
            if !records.next().map_err(message)? {
                return Err(
                    "the file is empty; a seed needs at least a line of column names".into(),
                );
            }
            if !records.is_blank(text) {
                break records.to_record().map_err(message)?;
            }
        };
        let first = counter.line_at(records.start);
        if header.get(0).is_some_and(|cell| looks_typed(cell.trim())) {
            warnings.push(format!(
                "line {first} looks like a row, but a seed's first line names its columns; add a header if it is one"
            ));
        }
        // As in `id, name`.
        let spaced = header.len() > 1 && header.iter().skip(1).all(|cell| cell.starts_with(' '));
        let mut texts: Vec<_> = header.iter().map(|_| StringViewBuilder::new()).collect();
        let (mut lines, mut blank_rows) = (Vec::new(), Vec::new());
        let (named, mut last_end) = (used(&header), records.end);
        let (mut width, mut scratch) = (named.max(1), String::new());
        while records.next().map_err(message)? {
            // With one column, an empty line between two rows is a NULL.
            if let [only] = texts.as_mut_slice() {
                let empty = counter.line_at(last_end)..counter.line_at(records.start);
                empty.clone().for_each(|_| only.append_null());
                lines.extend(empty);
            }
            last_end = records.end;
            let (line, found) = (counter.line_at(records.start), records.fields.len());
            let (is_blank, filled) = (records.is_blank(text), records.used(text));
            if is_blank && found != header.len() {
                continue;
            }
            if found < named || filled > header.len() {
                let way_out = match found < header.len() {
                    true => "Complete or remove the line",
                    false => "Put quotes around values that hold the delimiter",
                };
                return Err(format!(
                    "line {line}: expected {} fields, found {found}. {way_out}",
                    header.len(),
                ));
            }
            if header.len() > 1 && is_blank {
                blank_rows.push(line);
            }
            width = width.max(filled);
            lines.push(line);
            for (field, column) in texts.iter_mut().enumerate() {
                let cell = records.fields.get(field);
                let cell = cell.map_or("", |it| records.value(it, text, &mut scratch));
                let cell = (cell.strip_prefix(' ').filter(|_| spaced && field > 0)).unwrap_or(cell);
                match wide {
                    _ if is_null(cell) => column.append_null(),
                    Some(wide) => column.append_value(cell.replace(SUBSTITUTE, wide)),
                    None => column.append_value(cell),
                }
            }
        }
        if let Some(line) = blank_rows.first() {
            warnings.push(format!(
                "rows of nothing but delimiters are loaded as rows of NULL, as in dbt ({} of them, the first on line {line}); \
                 remove them if they are padding",
                blank_rows.len()
            ));
        }
        // Spreadsheets leave empty columns at the end.
        let names = names(header.iter().take(width), warnings);
        let texts = texts.iter_mut().map(StringViewBuilder::finish);
        Ok(Self {
            columns: names.into_iter().zip(texts).collect(),
            lines,
            delimiter: dialect.delim,
        })
    }
}

pub(in crate::sources) fn is_null(cell: &str) -> bool {
    cell.is_empty() || cell.eq_ignore_ascii_case("null")
}

fn utf8(bytes: &[u8]) -> Result<&str, String> {
    let refuse = |at: usize| {
        let line = 1 + bytes.iter().take(at).filter(|byte| **byte == b'\n').count();
        format!(
            "line {line}: the text is not UTF-8, or holds a NUL; save the file as UTF-8 (in Excel, as \"CSV UTF-8\")"
        )
    };
    let text = std::str::from_utf8(bytes).map_err(|error| refuse(error.valid_up_to()))?;
    // UTF-16 without a byte order mark can pass for UTF-8.
    match text.find('\0') {
        Some(at) => Err(refuse(at)),
        None => Ok(text
            .trim_start_matches('\u{feff}')
            .trim_end_matches('\u{1a}')),
    }
}

/// The delimiter that is `given`, or else a comma unless the file plainly has another.
fn find_dialect(
    text: &str,
    given: Option<u8>,
    skip: u64,
    warnings: &mut Vec<String>,
) -> Result<Dialect, String> {
    let options = Options {
        quote: Some(b'"'),
        skip: Some(skip),
        ..Options::default()
    };
    let names = |preview: &Preview| preview.rows.first().map_or(0, |(_, row)| row.len());
    let mut preview = Preview::split(text.as_bytes(), true, given.unwrap_or(b','), &options);
    let is_even = names(&preview) > 1
        && preview
            .rows
            .iter()
            .all(|(_, row)| row.len() == names(&preview));
    if !is_even {
        let setting = |delim: u8| format!("`delimiter: \"{}\"`", delim.escape_ascii());
        match (
            Preview::detect(text.as_bytes(), true, false, &options),
            given,
        ) {
            (Ok(best), _) if best.width == 1 || best.dialect.delim == preview.dialect.delim => {}
            (Ok(best), None) => {
                warnings.push(format!(
                    "the file is read as if it had the config {}, which dbt needs",
                    setting(best.dialect.delim)
                ));
                preview = best;
            }
            (Ok(best), Some(_)) if names(&preview) == 1 && names(&best) > 1 => {
                return Err(format!(
                    "the header does not hold the seed's delimiter; set {}, or put quotes around the header if it is one name",
                    setting(best.dialect.delim)
                ));
            }
            (Err([one, other]), None) => {
                return Err(format!(
                    "its delimiter is in doubt; set the config {} or {}",
                    setting(one),
                    setting(other)
                ));
            }
            (_, Some(_)) => {}
        }
    }
    if let Some(((title, _), (header, _))) = preview
        .rows
        .first()
        .zip(preview.header_below_title(&options))
    {
        return Err(format!(
            "line {title}: this looks like a title, with the header on line {header}. Remove the lines above the header; \
             if line {title} is the header, name every column in it, or set the seed's `delimiter`"
        ));
    }
    Ok(Dialect {
        is_adjustable: false,
        ..preview.dialect
    })
}

/// The columns' names, as dbt makes them: a letter for none, and `a_2` for a second `a`.
fn names<'a>(header: impl Iterator<Item = &'a str>, warnings: &mut Vec<String>) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for (field, written) in header.map(str::trim).enumerate() {
        let stem = match written {
            "" => char::from(b'a' + (field % 26) as u8)
                .to_string()
                .repeat(field / 26 + 1),
            _ => written.to_owned(),
        };
        let mut name = stem.clone();
        for repeat in 2.. {
            if !names.iter().any(|taken| same_name(taken, &name)) {
                break;
            }
            name = format!("{stem}_{repeat}");
        }
        if name != written {
            warnings.push(format!(
                "column {} has no name of its own in the header, and is called `{name}`",
                field + 1
            ));
        }
        names.push(name);
    }
    names
}
