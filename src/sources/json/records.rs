//! Finds the records of a JSON file: objects one after another, or the items of an array.

use serde::de::IgnoredAny;

use crate::error::Result;
use crate::sources::chunk::{Fault, valid_start};
use crate::sources::input::Input;
use crate::sql::{JsonScanner, MalformedJson};

/// Why a record was not read to its end.
pub(super) enum Refusal {
    Malformed(MalformedJson),
    Unfit(Box<Fault>),
}

impl From<MalformedJson> for Refusal {
    fn from(at: MalformedJson) -> Self {
        Self::Malformed(at)
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Unfit(Box::new(fault))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    is_array: bool,
}

/// How much of some text was read.
pub(super) struct Visited {
    pub length: usize,
    /// Whether the record after that was begun, but goes on past the text.
    pub is_cut: bool,
    /// Whether the visitor wanted no more.
    pub is_stopped: bool,
}

impl Layout {
    /// Moves `input` to its first record.
    pub fn read(input: &mut Input<'_>) -> Result<Self> {
        while !input.is_complete && input.bytes.trim_ascii_start().is_empty() {
            input.fill(2 * input.bytes.len() + 1)?;
        }
        let start = input.bytes.trim_ascii_start();
        let is_array = start.starts_with(b"[");
        if is_array {
            input.skip(input.bytes.len() - start.len() + 1);
        }
        Ok(Self { is_array })
    }

    /// Hands each record and its offset to `visit`, which reads it and says whether to go on.
    pub fn for_each<'a>(
        self,
        text: &'a str,
        is_last: bool,
        mut visit: impl FnMut(&mut JsonScanner<'a>, usize) -> Result<bool, Refusal>,
    ) -> Result<Visited, Fault> {
        let mut json = JsonScanner::new(text);
        loop {
            let start = json.position();
            let until = |length, is_cut, is_stopped| Visited {
                length,
                is_cut,
                is_stopped,
            };
            let outcome = match json.peek() {
                Some(b'{') => visit(&mut json, start).and_then(|goes_on| {
                    if self.is_array && json.peek() != Some(b']') {
                        json.expect(b',')?;
                    }
                    Ok(goes_on)
                }),
                None if !is_last || !self.is_array => return Ok(until(start, false, false)),
                Some(b']') if self.is_array => match (json.eat(b']'), json.end()) {
                    // It is read again with what follows, which must be no more than whitespace.
                    (_, Ok(())) if !is_last => return Ok(until(start, false, false)),
                    (_, Ok(())) => return Ok(until(text.len(), false, false)),
                    (_, Err(at)) => return Err(malformed(at.0 + 1, "trailing characters")),
                },
                _ => json.value().map_err(Refusal::from).and_then(|_| {
                    let cause = "a record must be a JSON object, such as {\"id\": 1}";
                    Err(Fault::new(start, cause).into())
                }),
            };
            match outcome {
                Ok(true) => {}
                Ok(false) => return Ok(until(json.position(), false, true)),
                Err(Refusal::Unfit(fault)) => return Err(*fault),
                Err(Refusal::Malformed(MalformedJson(at))) if at == text.len() && !is_last => {
                    return Ok(until(start, true, false));
                }
                Err(Refusal::Malformed(at)) => return Err(explain(text, start, at)),
            }
        }
    }

    /// The start of an object that follows another, and is inside nothing that closes before the end of `bytes`.
    pub fn split_point(self, bytes: &[u8]) -> Option<usize> {
        let mut window = (bytes.len() / 128).max(256);
        loop {
            let from = bytes.len().saturating_sub(window);
            let found = self.split_point_after(bytes, from);
            if found.is_some() || from == 0 {
                return found;
            }
            window *= 8;
        }
    }

    fn split_point_after(self, bytes: &[u8], from: usize) -> Option<usize> {
        let from = from + memchr::memchr(b'{', &bytes[from..])?;
        let (text, mut at) = (valid_start(&bytes[from..]), 0);
        let follows_object = |at: usize| {
            let before = bytes[..from + at].trim_ascii_end();
            let before = before.strip_suffix(if self.is_array { &b","[..] } else { b"" });
            before.is_some_and(|it| it.trim_ascii_end().ends_with(b"}"))
        };
        loop {
            at += memchr::memchr_iter(b'{', &text.as_bytes()[at..])
                .find(|it| follows_object(at + it))?;
            let (mut json, mut last) = (JsonScanner::new(&text[at..]), 0);
            let mut stop = MalformedJson(0);
            while json.peek() == Some(b'{') {
                last = json.position();
                if let Err(malformed) = json.value() {
                    stop = malformed;
                    break;
                }
                json.eat(b',');
            }
            let stop = at + stop.0.max(json.position());
            // The bytes may end within a word or an escape.
            if stop + "\\ud83d\\ude00".len() >= text.len() {
                return Some(from + at + last);
            }
            at = text.ceil_char_boundary(stop.max(at + 1));
        }
    }
}

fn malformed(end: usize, cause: &str) -> Fault {
    Fault {
        has_column: true,
        ..Fault::new(end, format!("is not valid JSON in UTF-8: {cause}"))
    }
}

/// What is wrong with the record at `start`, in serde_json's words.
fn explain(text: &str, start: usize, MalformedJson(at): MalformedJson) -> Fault {
    let Some(found) = text[at..].chars().next() else {
        return malformed(at, "the file ends too soon");
    };
    let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<IgnoredAny>();
    let Some(Err(error)) = values.next() else {
        return malformed(at + 1, &format!("unexpected {found:?}"));
    };
    let cause = error.to_string();
    malformed(at + 1, cause.split(" at line ").next().unwrap_or(&cause))
}
