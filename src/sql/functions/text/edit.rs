//! Functions that change a text: case, trimming, padding, replacing and normalizing.

use std::borrow::Cow;
use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType::Int64;
use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use regex::Regex;
use unicode_segmentation::UnicodeSegmentation;

use super::slice::{Letters, find};
use crate::sql::functions::prelude::*;

type Edit = fn(&str) -> Cow<'_, str>;

/// A function from one text to another.
pub(super) fn unary(name: &str, edit: Edit, args: Vec<Typed>) -> Result<Expr> {
    let args = bind(args, &format!("{name}(text)"), &[TEXT], 0)?;
    Ok(Kernel::rows(name, TEXT, move |row| Ok(edit(row.text(0)).into())).call(args))
}

pub(super) fn lower() -> Kernel {
    recase("lower", b'A', small)
}

pub(super) fn upper() -> Kernel {
    recase("upper", b'a', capital)
}

/// Each character maps to one character, whatever its neighbours are.
fn recase(name: &str, first: u8, other: fn(char) -> char) -> Kernel {
    Kernel::text(name, move |row, out| {
        match row.text(0) {
            text if text.is_ascii() => out.push_recased(text, first),
            text => text.chars().for_each(|letter| out.push_char(other(letter))),
        }
        Ok(())
    })
    .infallible()
}

fn small(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

fn capital(c: char) -> char {
    let mut full = c.to_uppercase();
    let shifted = |by: u32| char::from_u32(u32::from(c) + by);
    let single = match c {
        _ if full.len() == 1 => full.next(),
        'ß' => Some('ẞ'),
        // Greek letters with an iota below, whose capital Rust spells as two letters.
        '\u{1f80}'..='\u{1faf}' if u32::from(c) % 16 < 8 => shifted(8),
        '\u{1fb3}' | '\u{1fc3}' | '\u{1ff3}' => shifted(9),
        _ => None,
    };
    single.unwrap_or(c)
}

/// As in Snowflake and BigQuery, an apostrophe does not end a word.
pub(super) fn initcap(text: &str) -> Cow<'_, str> {
    let mut in_word = false;
    let letters = text.chars().map(small).map(|c| {
        let letter = if in_word { c } else { capital(c) };
        in_word = !c.is_whitespace() && (!c.is_ascii_punctuation() || "'`=".contains(c));
        letter
    });
    letters.collect()
}

pub(super) fn reverse(text: &str) -> Cow<'_, str> {
    match text.is_ascii() {
        true => text.chars().rev().collect(),
        false => text.graphemes(true).rev().collect::<String>().into(),
    }
}

pub(super) fn nfc_normalize(text: &str) -> Cow<'_, str> {
    ComposingNormalizerBorrowed::new_nfc().normalize(text)
}

pub(super) fn strip_accents(text: &str) -> Cow<'_, str> {
    static MARKS: LazyLock<Option<Regex>> = LazyLock::new(|| Regex::new(r"\p{M}").ok());
    if text.is_ascii() {
        return text.into();
    }
    let apart = DecomposingNormalizerBorrowed::new_nfd().normalize(text);
    let bare = MARKS.as_ref().map(|marks| marks.replace_all(&apart, ""));
    nfc_normalize(bare.as_deref().unwrap_or(text))
        .into_owned()
        .into()
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Side {
    Left,
    Right,
    Both,
}

/// By default only spaces go, of any width: tabs and line breaks stay.
pub(super) fn trim(side: Side, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(format!("trim_{side:?}"), TEXT, move |row| {
        let unwanted = |c: char| match row.len() {
            1 if c.is_ascii() => c == ' ',
            1 => c.is_whitespace() && !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}'),
            _ => row.text(1).contains(c),
        };
        Ok(match side {
            Side::Left => row.text(0).trim_start_matches(unwanted),
            Side::Right => row.text(0).trim_end_matches(unwanted),
            Side::Both => row.text(0).trim_matches(unwanted),
        }
        .into())
    });
    kernel
        .infallible()
        .bind(args, "trim(text[, characters])", &[TEXT, TEXT], 1)
}

/// A text that is too long is cut.
pub(super) fn pad(side: Side, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::text(format!("pad_{side:?}"), move |row, out| {
        let (text, length) = (row.text(0), row.int(1));
        let filler = if row.len() == 3 { row.text(2) } else { " " };
        let missing = length.saturating_sub(Letters::CodePoints.count(text));
        if missing <= 0 {
            out.push(Letters::CodePoints.cut(text, 0, length));
            return Ok(());
        }
        if filler.is_empty() {
            return exec_err!("cannot pad '{text}' with an empty text");
        }
        if side != Side::Left {
            row.write(0, out);
        }
        let padding = filler.chars().cycle().take(bounded(missing, 4)?);
        padding.for_each(|letter| out.push_char(letter));
        if side == Side::Left {
            row.write(0, out);
        }
        Ok(())
    });
    let usage = match side {
        Side::Left => "lpad(text, length, filler)",
        _ => "rpad(text, length, filler)",
    };
    kernel.bind(args, usage, &[TEXT, Int64, TEXT], 1)
}

/// Repeats a text or a blob.
pub fn repeat(args: Vec<Typed>) -> Result<Expr> {
    let blob = args.first().is_some_and(|arg| arg.value_type().is_binary());
    let data_type = if blob { super::BLOB } else { TEXT };
    let kernel = Kernel::rows("repeat", data_type.clone(), move |row| {
        let count = bounded(row.int(1), row.bytes(0).len())?;
        Ok(match blob {
            true => row.bytes(0).repeat(count).into(),
            false => row.text(0).repeat(count).into(),
        })
    });
    kernel.bind(args, "repeat(text, count)", &[data_type, Int64], 0)
}

/// `count`, if one value can hold that many pieces of `size` bytes.
fn bounded(count: i64, size: usize) -> Result<usize> {
    let count = usize::try_from(count).unwrap_or(0);
    match count.saturating_mul(size) {
        bytes if bytes < 1 << 31 => Ok(count),
        _ => exec_err!("a text cannot be longer than 2 GiB"),
    }
}

pub(super) fn replace(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::text("replace", |row, out| {
        let (mut rest, old) = (row.bytes(0), row.bytes(1));
        while let Some(at) = find(rest, old).filter(|_| !old.is_empty()) {
            out.push(&rest[..at]);
            row.write(2, out);
            rest = &rest[at + old.len()..];
        }
        out.push(rest);
        Ok(())
    });
    kernel.bind(args, "replace(text, old, new)", &[TEXT, TEXT, TEXT], 1)
}

/// A character of `from` without a partner in `to` is removed.
pub(super) fn translate(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::text("translate", |row, out| {
        let (from, to) = (row.text(1), row.text(2));
        let partner = |c: char| match from.chars().position(|other| other == c) {
            Some(index) => to.chars().nth(index),
            None => Some(c),
        };
        let letters = row.text(0).chars().filter_map(partner);
        letters.for_each(|letter| out.push_char(letter));
        Ok(())
    });
    kernel.bind(args, "translate(text, from, to)", &[TEXT, TEXT, TEXT], 0)
}
