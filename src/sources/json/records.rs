//! Streams the records of a JSON file: one after another, or the items of an array.
//!
//! Values stay unparsed text until their type is known, so no number passes through a double.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;

use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::error::Result;
use crate::sources::input::TextFile;

/// Hands each record, with the line on which it starts, to `take` until that breaks off.
pub(super) fn for_each(
    file: &TextFile,
    mut take: impl FnMut(Box<RawValue>, u64) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let mut input = file.open()?;
    let start = input.fill_buf().map_err(|e| file.unreadable(e))?;
    let is_array = start.trim_ascii_start().starts_with(b"[");
    let line = Cell::new(1);
    let mut parser = serde_json::Deserializer::from_reader(LineCounter { input, line: &line });
    let mut stopped = None;
    let mut goes_on = |record: Box<RawValue>| {
        let start = line.get() - record.get().matches('\n').count() as u64;
        let flow = if record.get().starts_with('{') {
            take(record, start)
        } else {
            Err(file.error_at(start, "a record must be a JSON object, such as {\"id\": 1}"))
        };
        match flow {
            Ok(ControlFlow::Continue(())) => return true,
            other => stopped = Some(other.map(|_| ())),
        }
        false
    };
    let parsed = if is_array {
        parser
            .deserialize_seq(Items(&mut goes_on))
            .and_then(|()| parser.end())
    } else {
        let last = parser
            .into_iter()
            .map(|record| record.map(&mut goes_on))
            .find(|more| !matches!(more, Ok(true)));
        last.transpose().map(|_| ())
    };
    stopped.unwrap_or_else(|| {
        parsed.map_err(|e| {
            if e.is_io() {
                file.unreadable(e)
            } else {
                file.error(format!("is not valid JSON in UTF-8: {e}"))
            }
        })
    })
}

struct LineCounter<'a, R> {
    input: R,
    line: &'a Cell<u64>,
}

impl<R: Read> Read for LineCounter<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        let breaks = buffer[..length].iter().filter(|&&it| it == b'\n').count();
        self.line.set(self.line.get() + breaks as u64);
        Ok(length)
    }
}

/// Visits an array without holding it.
struct Items<F>(F);

impl<'de, F: FnMut(Box<RawValue>) -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element()? {
            if !(self.0)(item) {
                return Err(A::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}

/// One level of a JSON value.
pub(super) enum Value<'a> {
    Null,
    Boolean(&'a str),
    Number(&'a str),
    String(Cow<'a, str>),
    Array(Vec<&'a RawValue>),
    Object(Vec<(Cow<'a, str>, &'a RawValue)>),
}

impl<'a> Value<'a> {
    pub(super) fn parse(raw: &'a RawValue) -> Result<Self, String> {
        let text = raw.get();
        match text.as_bytes().first() {
            Some(b'n') => Ok(Self::Null),
            Some(b't' | b'f') => Ok(Self::Boolean(text)),
            Some(b'"') => serde_json::from_str(text).map(|Text(text)| Self::String(text)),
            Some(b'[') => serde_json::from_str(text).map(Self::Array),
            Some(b'{') => serde_json::Deserializer::from_str(text)
                .deserialize_map(Members)
                .map(Self::Object),
            _ => Ok(Self::Number(text)),
        }
        .map_err(|e| format!("a value is not valid JSON: {e} of the value"))
    }
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Unlike a map, keeps a key that comes twice.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(Cow<'de, str>, &'de RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((Text(key), value)) = entries.next_entry()? {
            members.push((key, value));
        }
        Ok(members)
    }
}
