//! Parts of a text by position. Positions count characters from 1, or from the end if negative.

use datafusion::arrow::datatypes::DataType::Int64;
use unicode_segmentation::UnicodeSegmentation;

use crate::sql::functions::prelude::*;

/// The bytes up to which a plain pass over a text is quicker than preparing anything.
const SHORT: usize = 128;

/// Where `part` first occurs in `text`. In short text, `memmem` takes two to four times as long, since it
/// prepares anew for each call.
#[inline]
pub(super) fn find(text: &[u8], part: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let (Some(&first), Some(&last)) = (part.first(), part.last()) else {
        return Some(0);
    };
    if text.len() > SHORT {
        return memchr::memmem::find(text, part);
    }
    let starts = text.len().checked_sub(part.len())? + 1;
    let is_at = |at: usize| part.len() <= 2 || text[at..].starts_with(part);
    let ends = &text[part.len() - 1..];
    let Some(last_word) = starts.checked_sub(8) else {
        return (0..starts).find(|&at| text[at] == first && ends[at] == last && is_at(at));
    };
    // Compares the first and last bytes at eight places at once. The last eight may overlap.
    let differing = |bytes: &[u8], byte: u8| {
        bytes
            .first_chunk()
            .map_or(0, |word| u64::from_le_bytes(*word))
            ^ (ONES * u64::from(byte))
    };
    let mut from = 0;
    loop {
        let word = differing(&text[from..], first) | differing(&ends[from..], last);
        let mut zeros = !(((word & (ONES * 0x7f)) + ONES * 0x7f) | word) & (ONES * 0x80);
        while zeros != 0 {
            let at = from + zeros.trailing_zeros() as usize / 8;
            if is_at(at) {
                return Some(at);
            }
            zeros &= zeros - 1;
        }
        if from == last_word {
            return None;
        }
        from = last_word.min(from + 8);
    }
}

/// What a position counts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Letters {
    CodePoints,
    Graphemes,
}

impl Letters {
    #[inline]
    pub fn count(self, text: &str) -> i64 {
        match self {
            Self::CodePoints if text.is_ascii() => text.len() as i64,
            Self::CodePoints => text.chars().count() as i64,
            Self::Graphemes => text.graphemes(true).count() as i64,
        }
    }

    /// The letters from index `start` up to `end`, as far as the text has them.
    #[inline]
    pub fn cut(self, text: &str, start: i64, end: i64) -> &str {
        let (start, end) = (start.max(0) as usize, end.max(0) as usize);
        if self == Self::CodePoints && text.len() <= SHORT && text.is_ascii() {
            return text.get(start..end.min(text.len())).unwrap_or("");
        }
        let rest = &text[self.offset(text, start)..];
        &rest[..self.offset(rest, end.saturating_sub(start))]
    }

    fn offset(self, text: &str, index: usize) -> usize {
        let found = match (self, text.as_bytes().get(..index)) {
            (_, None) => None,
            (Self::CodePoints, Some(before)) if before.is_ascii() => Some(index),
            (Self::CodePoints, _) => text.char_indices().nth(index).map(|(at, _)| at),
            (Self::Graphemes, _) => text.grapheme_indices(true).nth(index).map(|(at, _)| at),
        };
        found.unwrap_or(text.len())
    }

    /// The index of a position. Position 0 lies before the first letter.
    #[inline]
    fn index(self, text: &str, position: i64) -> i64 {
        match position {
            0.. => position - 1,
            _ => self.count(text) + position,
        }
    }

    fn name(self, function: &str) -> String {
        match self {
            Self::CodePoints => function.to_owned(),
            Self::Graphemes => format!("{function}_grapheme"),
        }
    }
}

/// The characters of a text. `len` and `length` come here unless they are given a list.
pub fn length(args: Vec<Typed>) -> Result<Expr> {
    length_in(Letters::CodePoints, args)
}

pub(super) fn length_in(letters: Letters, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(letters.name("length"), Int64, move |row| {
        Ok(letters.count(row.text(0)).into())
    });
    kernel.bind(args, "length(text)", &[TEXT], 0)
}

/// A negative length takes the letters before the start.
pub(super) fn substring(letters: Letters, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(letters.name("substring"), TEXT, move |row| {
        let text = row.text(0);
        let start = letters.index(text, row.int(1));
        let end = match row.len() {
            3 => start.saturating_add(row.int(2)),
            _ => i64::MAX,
        };
        Ok(letters.cut(text, start.min(end), start.max(end)).into())
    });
    let usage = "substring(text, start[, length])";
    kernel
        .infallible()
        .bind(args, usage, &[TEXT, Int64, Int64], 1)
}

/// A negative count leaves that many out at the other end.
pub(super) fn left(letters: Letters, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(letters.name("left"), TEXT, move |row| {
        let (text, count) = (row.text(0), row.int(1));
        let end = if count < 0 {
            letters.count(text) + count
        } else {
            count
        };
        Ok(letters.cut(text, 0, end).into())
    });
    kernel.bind(args, "left(text, count)", &[TEXT, Int64], 0)
}

pub(super) fn right(letters: Letters, args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows(letters.name("right"), TEXT, move |row| {
        let (text, count) = (row.text(0), row.int(1));
        let start = if count < 0 {
            count.saturating_neg()
        } else {
            letters.count(text) - count
        };
        Ok(letters.cut(text, start, i64::MAX).into())
    });
    kernel.bind(args, "right(text, count)", &[TEXT, Int64], 0)
}

/// `text[from:to]`, with both ends.
pub fn slice(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("slice", TEXT, |row| {
        let text = row.text(0);
        let [first, last] = [1, 2].map(|arg| Letters::CodePoints.index(text, row.int(arg)));
        Ok(Letters::CodePoints.cut(text, first, last + 1).into())
    });
    kernel.bind(args, "text[from:to]", &[TEXT, Int64, Int64], 0)
}

/// `text[position]`, which is empty outside the text.
pub fn extract(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("character_at", TEXT, |row| {
        let index = Letters::CodePoints.index(row.text(0), row.int(1));
        Ok(Letters::CodePoints
            .cut(row.text(0), index, index + 1)
            .into())
    });
    kernel.bind(args, "text[position]", &[TEXT, Int64], 0)
}

pub(super) fn overlay(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("overlay", TEXT, |row| {
        let (letters, text, new) = (Letters::CodePoints, row.text(0), row.text(1));
        let start = row.int(2).saturating_sub(1);
        let count = match row.int(3) {
            count @ 0.. if row.len() == 4 => count,
            _ => letters.count(new),
        };
        let after = letters.cut(text, start.saturating_add(count), i64::MAX);
        Ok([letters.cut(text, 0, start), new, after].concat().into())
    });
    let usage = "overlay(text placing new from start [for count])";
    kernel.bind(args, usage, &[TEXT, TEXT, Int64, Int64], 1)
}

/// The position of the first occurrence, or 0.
pub(super) fn strpos(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("strpos", Int64, |row| {
        Ok(position(row.text(0), row.text(1), 0).into())
    });
    kernel.bind(args, "strpos(text, part)", &[TEXT, TEXT], 0)
}

/// Snowflake's `strpos`, with the part first.
pub(super) fn charindex(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("charindex", Int64, |row| {
        Ok(position(row.text(1), row.text(0), row.int(2).max(1) - 1).into())
    });
    let usage = "charindex(part, text[, start])";
    kernel.bind(args, usage, &[TEXT, TEXT, Int64], 1)
}

fn position(text: &str, part: &str, skip: i64) -> i64 {
    let rest = Letters::CodePoints.cut(text, skip, i64::MAX);
    let before = text.len() - rest.len();
    find(rest.as_bytes(), part.as_bytes())
        .map_or(0, |at| Letters::CodePoints.count(&text[..before + at]) + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn finds_what_rust_finds(text in "[abé\0]{0,40}|[ab]{120,140}", part in "[abé\0]{0,4}") {
            prop_assert_eq!(super::find(text.as_bytes(), part.as_bytes()), text.find(&part));
        }
    }
}
