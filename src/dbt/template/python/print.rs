//! Python's `str` and `repr`.

use std::fmt::{self, Write};
use std::sync::Arc;

use super::error::MAX_TEXT;
use super::{Value, number};

/// Containers that are nested deeper than this print as `...`.
const MAX_DEPTH: usize = 64;

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Undefined(_) => Ok(()),
            Self::Str(text) => f.write_str(text),
            Self::Decimal(value) => f.write_str(&number::decimal_text(value)),
            Self::Object(object) => f.write_str(&object.text()),
            other => f.write_str(&other.repr()),
        }
    }
}

impl Value {
    pub fn repr(&self) -> String {
        let mut out = String::new();
        self.write_repr(&mut out, &mut Vec::new());
        out
    }

    /// `open` holds the addresses of the containers around it.
    fn write_repr(&self, out: &mut String, open: &mut Vec<usize>) {
        let single = |items: Vec<Value>| items.into_iter().map(|item| (item, None)).collect();
        let (address, [left, right], members): (_, _, Vec<(Value, Option<Value>)>) = match self {
            Self::Undefined(_) => return out.push_str("Undefined"),
            Self::None => return out.push_str("None"),
            Self::Bool(value) => return out.push_str(if *value { "True" } else { "False" }),
            Self::Int(value) => return out.push_str(&value.to_string()),
            Self::Float(value) => return out.push_str(&number::float_text(*value)),
            Self::Decimal(_) => return out.push_str(&format!("Decimal('{self}')")),
            Self::Str(text) => return write_quoted(text, out),
            Self::Object(object) => return out.push_str(&object.repr()),
            Self::Set(_) if !self.is_true() => return out.push_str("set()"),
            Self::List(it) => (Arc::as_ptr(it).addr(), ["[", "]"], single(it.to_vec())),
            Self::Tuple(it) => {
                let right = if self.len() == Some(1) { ",)" } else { ")" };
                (Arc::as_ptr(it).addr(), ["(", right], single(it.to_vec()))
            }
            Self::Set(it) => (Arc::as_ptr(it).addr(), ["{", "}"], single(it.keys())),
            Self::Dict(it) => {
                let pairs = it.pairs().into_iter().map(|(key, it)| (key, Some(it)));
                (Arc::as_ptr(it).addr(), ["{", "}"], pairs.collect())
            }
        };
        out.push_str(left);
        if open.contains(&address) || open.len() == MAX_DEPTH {
            out.push_str("...");
        } else {
            open.push(address);
            for (index, (first, second)) in members.iter().enumerate() {
                // Stop early, since the caller rejects a string of this length anyway.
                if out.len() > MAX_TEXT {
                    break;
                }
                out.push_str(if index == 0 { "" } else { ", " });
                first.write_repr(out, open);
                if let Some(second) = second {
                    out.push_str(": ");
                    second.write_repr(out, open);
                }
            }
            open.pop();
        }
        out.push_str(right);
    }
}

fn write_quoted(text: &str, out: &mut String) {
    let quote = match text.contains('\'') && !text.contains('"') {
        true => '"',
        false => '\'',
    };
    out.push(quote);
    for c in text.chars() {
        match c {
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            _ if c == quote || c == '\\' => out.extend(['\\', c]),
            _ if c.is_control() || c == '\u{a0}' => {
                let _ = write!(out, "\\x{:02x}", u32::from(c));
            }
            _ => out.push(c),
        }
    }
    out.push(quote);
}
