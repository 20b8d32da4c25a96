//! JSON text, read in place.
//!
//! A document is checked once, and then walked without building a tree.

use std::borrow::Cow;
use std::fmt::{self, Write};
use std::iter;

use datafusion::common::{DataFusionError, Result, exec_datafusion_err};

use super::scanner::{JsonScanner, MalformedJson, after_plain, unescape};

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

impl<'a> Json<'a> {
    pub const NULL: Json<'static> = Json("null");
    pub const EMPTY_ARRAY: Json<'static> = Json("[]");
    pub const EMPTY_OBJECT: Json<'static> = Json("{}");

    pub fn parse(text: &'a str) -> Result<Self> {
        check(text).map(Self).map_err(|at| malformed(text, at))
    }

    /// A value that a scanner has read.
    #[inline]
    pub fn checked(text: &'a str) -> Self {
        Self(text)
    }

    pub fn is_valid(text: &str) -> bool {
        check(text).is_ok()
    }

    /// The value as it was written.
    pub fn raw(self) -> &'a str {
        self.0
    }

    #[inline]
    pub fn kind(self) -> Kind {
        match self.0.as_bytes() {
            [b'n', b'u', ..] => Kind::Null,
            [b't' | b'f', ..] => Kind::Boolean,
            [b'"', ..] => Kind::Text,
            [b'[', ..] => Kind::Array,
            [b'{', ..] => Kind::Object,
            _ => Kind::Number,
        }
    }

    pub fn is_container(self) -> bool {
        matches!(self.kind(), Kind::Array | Kind::Object)
    }

    #[inline]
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

    /// What `read` makes of each item or member, if this value starts with `opener`.
    #[inline]
    fn parts<T>(
        self,
        [opener, closer]: [u8; 2],
        read: impl Fn(&mut JsonScanner<'a>) -> Result<T, MalformedJson>,
    ) -> impl Iterator<Item = T> {
        let mut json = JsonScanner::new(self.0);
        let mut more = json.peek() == Some(opener) && json.open(closer);
        iter::from_fn(move || {
            let part = more.then(|| read(&mut json))?.ok()?;
            more = json.more(closer).ok()?;
            Some(part)
        })
    }

    /// The items of an array. Other values have none.
    #[inline]
    pub fn items(self) -> impl Iterator<Item = Self> {
        self.parts(*b"[]", |json| json.value().map(Self))
    }

    /// The members of an object. Other values have none.
    #[inline]
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        self.parts(*b"{}", |json| {
            let key = Self(json.value()?).text();
            json.expect(b':')?;
            Ok((key, Self(json.value()?)))
        })
    }

    /// The items of an array, or the values of an object.
    pub fn children(self) -> impl Iterator<Item = Self> {
        self.items().chain(self.members().map(|(_, value)| value))
    }

    /// The number of values and keys that start within its first `length` bytes.
    pub fn count_within(self, length: usize) -> u64 {
        let (mut json, mut count) = (JsonScanner::new(self.0), 0);
        while json.position() < length
            && let Some(first) = json.peek()
        {
            count += u64::from(!matches!(first, b']' | b'}' | b',' | b':'));
            match first {
                b'[' | b']' | b'{' | b'}' | b',' | b':' => _ = json.eat(first),
                _ if json.value().is_err() => break,
                _ => {}
            }
        }
        count
    }

    /// The first member with this key.
    pub fn member(self, key: &str) -> Option<Self> {
        let found = self.members().find(|(name, _)| name == key);
        found.map(|(_, value)| value)
    }

    /// The characters of a string, or any other value as JSON.
    #[inline]
    pub fn text(self) -> Cow<'a, str> {
        let owned = || self.text_in(&mut String::new()).to_owned().into();
        self.plain_text().map_or_else(owned, Cow::Borrowed)
    }

    /// The same, put in `scratch` unless it is a part of the document.
    #[inline(always)]
    pub fn text_in<'s>(self, scratch: &'s mut String) -> &'s str
    where
        'a: 's,
    {
        match self.plain_text() {
            Some(text) => text,
            None if self.kind() == Kind::Text => unescape(&self.0[1..self.0.len() - 1], scratch),
            None => {
                scratch.clear();
                self.write(scratch);
                scratch
            }
        }
    }

    #[inline(always)]
    fn plain_text(self) -> Option<&'a str> {
        match self.0.as_bytes() {
            bytes @ [b'"', ..] => {
                let end = after_plain(bytes, 1);
                (end + 1 == bytes.len()).then(|| &self.0[1..end])
            }
            number => is_usual_number(number).then_some(self.0),
        }
    }

    /// The value without spaces or trailing commas, its numbers and strings in their usual form.
    pub fn write(self, out: &mut String) {
        // The text from `copied` to `at` needs no change.
        let (bytes, mut copied, mut at) = (self.0.as_bytes(), 0, 0);
        while let Some(&first) = bytes.get(at) {
            let start = at;
            at += 1;
            let is_usual = match first {
                b'"' => {
                    at = after_plain(bytes, at) + 1;
                    bytes[at - 1] == b'"'
                }
                b'-' | b'0'..=b'9' => {
                    let is_part =
                        |it: &&u8| matches!(it, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-');
                    at += bytes[at..].iter().take_while(is_part).count();
                    is_usual_number(&bytes[start..at])
                }
                b',' => !matches!(bytes[at..].trim_ascii_start(), [b']' | b'}', ..]),
                _ => first > b' ',
            };
            if !is_usual {
                out.push_str(&self.0[copied..start]);
                match first {
                    b'"' => at = start + respell_string(&self.0[start..], out),
                    b'-' | b'0'..=b'9' => respell_number(&self.0[start..at], out),
                    _ => {}
                }
                copied = at;
            }
        }
        out.push_str(&self.0[copied..]);
    }
}

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut text = String::with_capacity(self.0.len());
        self.write(&mut text);
        f.write_str(&text)
    }
}

/// Whether it is plain that writing this number would give it back.
#[inline]
fn is_usual_number(number: &[u8]) -> bool {
    let unsigned = number.strip_prefix(b"-").unwrap_or(number);
    let digits = unsigned.iter().take_while(|it| it.is_ascii_digit()).count();
    match &unsigned[digits..] {
        [] => number != b"-0",
        // A double keeps 15 digits, and is written with an exponent if it is tiny.
        [b'.', fraction @ ..] if unsigned.len() <= 16 && !unsigned.starts_with(b"0.00000") => {
            fraction.iter().all(u8::is_ascii_digit) && !matches!(fraction, [_, .., b'0'])
        }
        _ => false,
    }
}

fn respell_number(number: &str, out: &mut String) {
    match number.parse() {
        _ if number == "-0" => out.push('0'),
        Ok(number) if f64::is_finite(number) => write_double(number, out),
        _ => out.push_str(number),
    }
}

/// Writes the string that `text` starts with, and gives its length there.
fn respell_string(text: &str, out: &mut String) -> usize {
    let mut json = JsonScanner::new(text);
    quote(json.string(&mut String::new()).unwrap_or_default(), out);
    json.since(0).len().max(1)
}

/// The start of a value, for a message.
pub(super) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

#[cold]
pub(super) fn malformed(text: &str, MalformedJson(at): MalformedJson) -> DataFusionError {
    exec_datafusion_err!("malformed JSON at byte {at} of '{}'", excerpt(text))
}

/// The one value that `text` holds.
fn check(text: &str) -> Result<&str, MalformedJson> {
    let mut json = JsonScanner::new(text);
    let value = json.value()?;
    json.end().map(|()| value)
}

/// Writes `text` as a JSON string.
pub(super) fn quote(mut text: &str, out: &mut String) {
    out.push('"');
    loop {
        let (plain, rest) = text.split_at(after_plain(text.as_bytes(), 0));
        out.push_str(plain);
        match rest.as_bytes().first() {
            None => return out.push('"'),
            Some(b'"') => out.push_str("\\\""),
            Some(b'\\') => out.push_str("\\\\"),
            Some(0x08) => out.push_str("\\b"),
            Some(0x0c) => out.push_str("\\f"),
            Some(b'\n') => out.push_str("\\n"),
            Some(b'\r') => out.push_str("\\r"),
            Some(b'\t') => out.push_str("\\t"),
            Some(control) => _ = write!(out, "\\u{control:04X}"),
        }
        text = &rest[1..];
    }
}

/// Writes the shortest digits that give `number` back, with a point or an exponent.
pub(super) fn write_double(number: f64, out: &mut String) {
    _ = match number.abs() {
        f64::INFINITY => out.write_str(if number < 0.0 {
            "-Infinity"
        } else {
            "Infinity"
        }),
        1e-4..1e15 => out.write_str(zmij::Buffer::new().format_finite(number)),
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

    #[test]
    fn numbers_are_written_as_their_doubles_are() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..20_000 {
            let scale = 10_f64.powi(random.i32(-8..17));
            let text = format!("{:.*}", random.usize(1..18), (random.f64() - 0.5) * scale);
            let number: f64 = text.parse().unwrap();
            let written = Json::parse(&text).unwrap().to_string();
            assert_eq!(written.parse(), Ok(number));
            let plain = match number.abs() {
                0.0 | 1e-6.. if number.fract() == 0.0 => format!("{number}.0"),
                1e-6.. => format!("{number}"),
                _ => format!("{number:e}"),
            };
            // Two spellings of 16 or 17 digits may be equally near.
            assert!(
                written == plain || plain.len() > 16 && written.len() == plain.len(),
                "{text}"
            );
        }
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
