//! Makes text safe to show or store: without secrets, and without characters that drive a terminal.

use std::borrow::Cow;
use std::fmt::Write;

use serde_json::Value as Json;

pub(crate) use crate::sql::secrets::*;

/// Takes the logins and tokens of URLs out of every string in `value`.
pub(crate) fn remove_credentials(value: &mut Json) {
    match value {
        Json::Array(items) => items.iter_mut().for_each(remove_credentials),
        Json::Object(entries) => entries.values_mut().for_each(remove_credentials),
        Json::String(text) => {
            if let Cow::Owned(clean) = without_credentials(text) {
                *text = clean;
            }
        }
        _ => {}
    }
}

/// An error, warning or log line as it may be shown anywhere.
pub(crate) fn message(text: &str) -> String {
    escape_keeping_layout(&without_secrets(text))
}

/// Text of any number of lines as a terminal may show it: without the logins and tokens of URLs, and
/// with each control character but line breaks and tabs spelt out, as in `\u001b`. JSON stays JSON.
///
/// An [`Error`](crate::Error) and a warning are already so.
pub fn printable(text: &str) -> String {
    escape_keeping_layout(&without_credentials(text))
}

/// A value with all its control characters spelt out, so that it can neither break a line nor drive a terminal.
pub fn escape_controls(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' => escaped.extend(c.escape_default()),
            c if is_control(c) => {
                let _ = write!(escaped, "\\u{:04x}", u32::from(c));
            }
            c => escaped.push(c),
        }
    }
    escaped.into()
}

fn escape_keeping_layout(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for piece in text.split_inclusive(['\n', '\t']) {
        let content = (piece.strip_suffix("\r\n"))
            .or(piece.strip_suffix(['\n', '\t']))
            .unwrap_or(piece);
        escaped.push_str(&escape_controls(content));
        escaped.push_str(&piece[content.len()..]);
    }
    escaped
}

/// With those that reorder the rest of a line.
fn is_control(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
