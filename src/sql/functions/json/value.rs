//! JSON text, read in place.
//!
//! A document is checked once, and then walked without building a tree. serde_json would not do:
//! DuckDB accepts NaN, infinities and trailing commas, and keeps repeated keys and long numbers.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::iter;

use datafusion::common::{Result, exec_err};

/// One valid value, with no space around it.
#[derive(Clone, Copy)]
pub(super) struct Json<'a>(&'a str);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Null,
    Boolean,
    Number,
    Text,
    Array,
    Object,
}

/// What has been read up to, or else where the text stops being JSON.
type Scanned = Result<usize, usize>;

impl<'a> Json<'a> {
    pub const NULL: Json<'static> = Json("null");
    pub const EMPTY_ARRAY: Json<'static> = Json("[]");
    pub const EMPTY_OBJECT: Json<'static> = Json("{}");

    pub fn parse(text: &'a str) -> Result<Self> {
        match check(text.as_bytes()) {
            Ok(_) => Ok(Self(text.trim_ascii())),
            Err(at) => exec_err!("malformed JSON at byte {at} of '{}'", excerpt(text)),
        }
    }

    pub fn is_valid(text: &str) -> bool {
        check(text.as_bytes()).is_ok()
    }

    /// The value as it was written.
    pub fn raw(self) -> &'a str {
        self.0
    }

    pub fn kind(self) -> Kind {
        match self.0.as_bytes() {
            b"null" => Kind::Null,
            b"true" | b"false" => Kind::Boolean,
            [b'"', ..] => Kind::Text,
            [b'[', ..] => Kind::Array,
            [b'{', ..] => Kind::Object,
            _ => Kind::Number,
        }
    }

    pub fn is_container(self) -> bool {
        matches!(self.kind(), Kind::Array | Kind::Object)
    }

    pub fn unless_null(self) -> Option<Self> {
        (self.kind() != Kind::Null).then_some(self)
    }

    /// What `json_type` says.
    pub fn type_name(self) -> &'static str {
        match self.kind() {
            Kind::Null => "NULL",
            Kind::Boolean => "BOOLEAN",
            Kind::Number if self.0.parse::<u64>().is_ok() => "UBIGINT",
            Kind::Number if self.0.parse::<i64>().is_ok() => "BIGINT",
            Kind::Number => "DOUBLE",
            Kind::Text => "VARCHAR",
            Kind::Array => "ARRAY",
            Kind::Object => "OBJECT",
        }
    }

    /// The items of an array, or an object's keys and values in turn, if this is of that `kind`.
    fn parts(self, kind: Kind) -> impl Iterator<Item = Self> {
        let mut rest = if self.kind() == kind {
            &self.0[1..]
        } else {
            ""
        };
        iter::from_fn(move || {
            let start = rest.bytes().position(|byte| !is_separator(byte))?;
            let (part, after) = rest[start..].split_at(length(&rest.as_bytes()[start..]));
            rest = after;
            (!part.is_empty()).then_some(Self(part))
        })
    }

    /// The items of an array. Other values have none.
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.parts(Kind::Array)
    }

    /// The members of an object. Other values have none.
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        let mut parts = self.parts(Kind::Object);
        iter::from_fn(move || Some((parts.next()?.text(), parts.next()?)))
    }

    /// The items of an array, or the values of an object.
    pub fn children(self) -> impl Iterator<Item = Self> {
        self.items()
            .chain(self.parts(Kind::Object).skip(1).step_by(2))
    }

    /// The first member with this key.
    pub fn member(self, key: &str) -> Option<Self> {
        let found = self.members().find(|(name, _)| name == key);
        found.map(|(_, value)| value)
    }

    /// The characters of a string, or any other value as JSON.
    pub fn text(self) -> Cow<'a, str> {
        match self.kind() {
            Kind::Text => unescape(&self.0[1..self.0.len() - 1]),
            _ => self.to_string().into(),
        }
    }

    /// The value without spaces or trailing commas, its numbers and strings in their usual form.
    pub fn write(self, out: &mut String) {
        let mut rest = self.0;
        while let Some(&first) = rest.as_bytes().first() {
            let size = if is_word(first) || first == b'"' {
                length(rest.as_bytes())
            } else {
                1
            };
            let (token, after) = rest.split_at(size);
            match first {
                b'"' if token.contains('\\') => quote(&Json(token).text(), out),
                b',' if after.trim_ascii_start().starts_with([']', '}']) => {}
                b'-' if token == "-0" => out.push('0'),
                b'-' | b'0'..=b'9' if token.contains(['.', 'e', 'E']) => match token.parse() {
                    Ok(number) if f64::is_finite(number) => write_double(number, out),
                    _ => out.push_str(token),
                },
                _ if first.is_ascii_whitespace() => {}
                _ => out.push_str(token),
            }
            rest = after;
        }
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::with_capacity(self.0.len());
        self.write(&mut text);
        f.write_str(&text)
    }
}

/// The start of a value, for a message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\n' | b'\r')
}

fn is_separator(byte: u8) -> bool {
    is_space(byte) || matches!(byte, b',' | b':')
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.')
}

/// The end of the bytes from `at` on that pass `test`.
fn run(bytes: &[u8], at: usize, test: impl Fn(u8) -> bool) -> usize {
    at + bytes[at..].iter().take_while(|byte| test(**byte)).count()
}

/// The length of the valid value that `bytes` starts with: 0 at a closing bracket.
fn length(bytes: &[u8]) -> usize {
    if !matches!(bytes.first(), Some(b'"' | b'[' | b'{')) {
        return run(bytes, 0, is_word);
    }
    let (mut at, mut depth) = (0, 0);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => {
                at += 1;
                while bytes[at] != b'"' {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
            }
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
        if depth == 0 {
            break;
        }
    }
    at
}

fn check(bytes: &[u8]) -> Scanned {
    let space = |at: usize| run(bytes, at, is_space);
    let mut closers = Vec::new();
    let mut at = space(0);
    loop {
        // A container may end where a value could start: when it is empty, or after a comma.
        if closers.is_empty() || closers.last() != bytes.get(at) {
            if closers.last() == Some(&b'}') {
                at = space(check_string(bytes, at)?);
                if bytes.get(at) != Some(&b':') {
                    return Err(at);
                }
                at = space(at + 1);
            }
            at = space(match bytes.get(at) {
                Some(&open @ (b'[' | b'{')) => {
                    closers.push(if open == b'[' { b']' } else { b'}' });
                    at = space(at + 1);
                    continue;
                }
                Some(b'"') => check_string(bytes, at)?,
                _ => check_word(bytes, at)?,
            });
        }
        while closers
            .pop_if(|closer| bytes.get(at) == Some(&*closer))
            .is_some()
        {
            at = space(at + 1);
        }
        match (closers.is_empty(), bytes.get(at)) {
            (true, None) => return Ok(at),
            (false, Some(b',')) => at = space(at + 1),
            _ => return Err(at),
        }
    }
}

fn check_string(bytes: &[u8], mut at: usize) -> Scanned {
    if bytes.get(at) != Some(&b'"') {
        return Err(at);
    }
    at += 1;
    loop {
        match bytes.get(at) {
            Some(b'"') => return Ok(at + 1),
            Some(b'\\') => at += escape(&bytes[at..]).ok_or(at)?.1,
            Some(b' '..) => at += 1,
            _ => return Err(at),
        }
    }
}

fn check_word(bytes: &[u8], start: usize) -> Scanned {
    let end = run(bytes, start, is_word);
    let word = &bytes[start..end];
    let number = word.strip_prefix(b"-").unwrap_or(word);
    let is_named = |name: &&str| number.eq_ignore_ascii_case(name.as_bytes());
    let valid = matches!(word, b"null" | b"true" | b"false")
        || is_number(number)
        || ["nan", "inf", "infinity"].iter().any(is_named);
    if valid { Ok(end) } else { Err(start) }
}

fn is_number(unsigned: &[u8]) -> bool {
    fn after_digits(bytes: &[u8]) -> Option<&[u8]> {
        let count = run(bytes, 0, |byte| byte.is_ascii_digit());
        (count > 0).then(|| &bytes[count..])
    }
    let rest = match unsigned {
        [b'0', rest @ ..] => Some(rest),
        _ => after_digits(unsigned),
    };
    let rest = match rest {
        Some([b'.', fraction @ ..]) => after_digits(fraction),
        other => other,
    };
    let rest = match rest {
        Some([b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..]) => {
            after_digits(exponent)
        }
        other => other,
    };
    rest.is_some_and(<[u8]>::is_empty)
}

/// The character that the escape at the start of `bytes` stands for, and the escape's length.
fn escape(bytes: &[u8]) -> Option<(char, usize)> {
    let unit = |at: usize| {
        let digits = bytes.get(at..at + 6)?.strip_prefix(b"\\u")?;
        let mut digits = digits.iter().map(|digit| char::from(*digit).to_digit(16));
        digits.try_fold(0, |unit, digit| Some(unit * 16 + digit? as u16))
    };
    let simple = match bytes.get(1)? {
        b'u' => {
            let units = iter::once(unit(0)?).chain(unit(6));
            let found = char::decode_utf16(units).next()?.ok()?;
            return Some((found, 6 * found.len_utf16()));
        }
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        b'n' => '\n',
        b'r' => '\r',
        b't' => '\t',
        &same @ (b'"' | b'\\' | b'/') => char::from(same),
        _ => return None,
    };
    Some((simple, 2))
}

fn unescape(mut rest: &str) -> Cow<'_, str> {
    let mut text = String::new();
    while let Some(at) = rest.find('\\')
        && let Some((found, size)) = escape(&rest.as_bytes()[at..])
    {
        text.push_str(&rest[..at]);
        text.push(found);
        rest = &rest[at + size..];
    }
    if text.is_empty() {
        rest.into()
    } else {
        (text + rest).into()
    }
}

/// Writes `text` as a JSON string.
pub(super) fn quote(text: &str, out: &mut String) {
    out.push('"');
    for character in text.chars() {
        match character {
            '"' => out.push_str("\\\""),
            '\\' => out.push_str("\\\\"),
            '\u{8}' => out.push_str("\\b"),
            '\u{c}' => out.push_str("\\f"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            ..' ' => _ = write!(out, "\\u{:04X}", u32::from(character)),
            _ => out.push(character),
        }
    }
    out.push('"');
}

/// Writes the shortest digits that give `number` back, with a point or an exponent.
pub(super) fn write_double(number: f64, out: &mut String) {
    _ = match number.abs() {
        f64::INFINITY => out.write_str(if number < 0.0 {
            "-Infinity"
        } else {
            "Infinity"
        }),
        0.0 | 1e-6..1e21 if number.fract() == 0.0 => write!(out, "{number}.0"),
        1e-6..1e21 => write!(out, "{number}"),
        _ => write!(out, "{number:e}"),
    };
}

/// An array of items that are JSON already.
pub(super) fn array(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut out = String::from("[");
    for item in items {
        if out.len() > 1 {
            out.push(',');
        }
        out.push_str(item.as_ref());
    }
    out + "]"
}

/// An object of plain keys, and of values that are JSON already.
pub(super) fn object(
    members: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> String {
    let mut out = String::from("{");
    for (key, value) in members {
        if out.len() > 1 {
            out.push(',');
        }
        quote(key.as_ref(), &mut out);
        out.push(':');
        out.push_str(value.as_ref());
    }
    out + "}"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn walk(value: Json) -> usize {
        1 + value.children().map(walk).sum::<usize>() + value.members().count()
    }

    proptest! {
        /// Walking relies on the check, so whatever passes it must be safe to walk.
        #[test]
        fn reads_all_that_serde_reads_and_walks_all_that_it_reads(
            tokens in prop::collection::vec(
                prop::sample::select(vec![
                    "[", "]", "[", "]", "{", "}", "{\"é\":", ",", ":", " ", "\"", "\\", "\"\\\"]\"",
                    "\"\\ud83d\\ude00\"", "\\ud83d", "0", "1", "-", ".5", "e3", "null", "é",
                ]),
                0..6,
            )
        ) {
            let text = tokens.concat();
            let strict = serde_json::from_str::<serde_json::Value>(&text);
            prop_assert!(strict.is_err() || Json::is_valid(&text));
            if let Ok(value) = Json::parse(&text) {
                let written = value.to_string();
                let again = Json::parse(&written).unwrap();
                prop_assert_eq!(walk(again), walk(value));
                prop_assert_eq!(again.to_string(), written);
            }
        }
    }
}
