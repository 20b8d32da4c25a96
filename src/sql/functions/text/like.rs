//! `LIKE` and its simple cases. They become DataFusion's `LIKE`, with which a prefix prunes.

use datafusion::logical_expr::ColumnarValue;
use memchr::memmem::Finder;

use super::edit;
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows;

const USAGE: &str = "text LIKE pattern";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Case {
    Exact,
    Any,
}

pub(super) fn like(case: Case, mut args: Vec<Typed>) -> Result<Expr> {
    let escape = if args.len() == 3 { args.pop() } else { None };
    let escape = escape.unwrap_or_else(|| constant::of_text(""));
    let [text, pattern] = take(args, USAGE)?;
    let known = match (pattern.text_literal(), escape.text_literal()) {
        (Some(pattern), Some(escape)) => Some(with_backslashes(pattern, escape)?),
        _ => None,
    };
    let pattern = match known {
        Some(pattern) if case == Case::Exact => return like_constant(text, pattern, USAGE),
        Some(pattern) => constant::of_text(&pattern).expr,
        None => {
            let kernel = Kernel::rows("like_pattern", TEXT, |row| {
                Ok(with_backslashes(row.text(0), row.text(1))?.into())
            });
            kernel.call(bind(vec![pattern, escape], USAGE, &[TEXT, TEXT], 0)?)
        }
    };
    // DataFusion's ILIKE folds case, where DuckDB's compares in lower case.
    let in_case = |side: Expr| match case {
        Case::Exact => side,
        Case::Any => edit::lower().call([side]),
    };
    Ok(in_case(implicit(text, &TEXT, USAGE)?).like(in_case(pattern)))
}

pub(super) fn unlike(case: Case, args: Vec<Typed>) -> Result<Expr> {
    Ok(!like(case, args)?)
}

/// A column keeps its type, for a cast would hide it from pruning.
fn like_constant(text: Typed, pattern: String, usage: &str) -> Result<Expr> {
    if text.data_type == DataType::Utf8 {
        return Ok(text.expr.like(lit(pattern)));
    }
    Ok(implicit(text, &TEXT, usage)?.like(lit(ScalarValue::Utf8View(Some(pattern)))))
}

/// The same pattern with `\` as its escape. In DuckDB, a pattern has none unless one is named.
fn with_backslashes(pattern: &str, escape: &str) -> Result<String> {
    let mut given = escape.chars();
    let (escape, None) = (given.next(), given.next()) else {
        return exec_err!("the ESCAPE of LIKE must be one character, or empty");
    };
    let mut result = String::with_capacity(pattern.len());
    let mut chars = pattern.chars();
    while let Some(next) = chars.next() {
        match next {
            _ if Some(next) == escape => match chars.next() {
                Some(escaped) => push_literal(&mut result, escaped),
                None => return exec_err!("the pattern '{pattern}' ends with its escape character"),
            },
            '%' | '_' => result.push(next),
            _ => push_literal(&mut result, next),
        }
    }
    Ok(result)
}

fn push_literal(pattern: &mut String, literal: char) {
    if matches!(literal, '%' | '_' | '\\') {
        pattern.push('\\');
    }
    pattern.push(literal);
}

/// `LIKE` with a constant pattern whose escape is `\`. Arrow compiles a regular expression for each
/// batch, unless the pattern has only one literal.
pub(in crate::sql::functions) fn like_constant_pattern(
    pattern: &str,
    negated: bool,
) -> impl Fn(&[ColumnarValue]) -> Result<ColumnarValue> + use<> {
    let (mut segments, mut segment, mut letters) =
        (Vec::new(), Segment::default(), pattern.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '%' => segments.push(std::mem::take(&mut segment)),
            '_' => segment.after_any.push(String::new()),
            _ => {
                let escaped = (letter == '\\').then(|| letters.next()).flatten();
                let literal = segment.after_any.last_mut().unwrap_or(&mut segment.start);
                literal.push(escaped.unwrap_or(letter));
            }
        }
    }
    let last = segment;
    let finders = segments
        .iter()
        .skip(1)
        .map(|segment| Finder::new(&segment.start).into_owned());
    let finders = finders.collect_vec();
    let matches = move |text: &str| {
        let Some((first, middle)) = segments.split_first() else {
            return last
                .strip_prefix(text)
                .filter(|rest| rest.is_empty())
                .map(drop);
        };
        let rest = last.strip_suffix(first.strip_prefix(text)?)?;
        (middle.iter().zip(&finders))
            .try_fold(rest, |rest, (segment, start)| {
                segment.after_first(start, rest)
            })
            .map(drop)
    };
    move |args| {
        rows::each(args, &DataType::Boolean, Nulls::Propagate, |row| {
            Ok((matches(row.text(0)).is_some() != negated).into())
        })
    }
}

/// What stands between two `%`: a literal, and one more after each `_`.
#[derive(Default)]
struct Segment {
    start: String,
    after_any: Vec<String>,
}

impl Segment {
    #[inline]
    fn strip_prefix<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.strip_after_start(without_prefix(text, &self.start)?)
    }

    #[inline]
    fn strip_after_start<'a>(&self, text: &'a str) -> Option<&'a str> {
        self.after_any.iter().try_fold(text, |rest, literal| {
            without_prefix(rest.strip_prefix(|_| true)?, literal)
        })
    }

    #[inline]
    fn strip_suffix<'a>(&self, text: &'a str) -> Option<&'a str> {
        let rest = self.after_any.iter().try_rfold(text, |rest, literal| {
            without_suffix(rest, literal)?.strip_suffix(|_| true)
        });
        without_suffix(rest?, &self.start)
    }

    /// What follows the first match in `text`. `start` finds its first literal.
    #[inline]
    fn after_first<'a>(&self, start: &Finder, mut text: &'a str) -> Option<&'a str> {
        loop {
            text = &text[start.find(text.as_bytes())?..];
            match self.strip_after_start(&text[self.start.len()..]) {
                None => text = text.strip_prefix(|_| true)?,
                rest => return rest,
            }
        }
    }
}

/// Most literals are empty or differ at once, which needs no call to compare.
#[inline]
fn without_prefix<'a>(text: &'a str, literal: &str) -> Option<&'a str> {
    match literal.as_bytes().first() {
        None => Some(text),
        first if first != text.as_bytes().first() => None,
        _ => text.strip_prefix(literal),
    }
}

#[inline]
fn without_suffix<'a>(text: &'a str, literal: &str) -> Option<&'a str> {
    match literal.as_bytes().last() {
        None => Some(text),
        last if last != text.as_bytes().last() => None,
        _ => text.strip_suffix(literal),
    }
}

pub(super) fn starts_with(args: Vec<Typed>) -> Result<Expr> {
    let test = |text: &str, part: &str| text.starts_with(part);
    has_part("starts_with", ["", "%"], test, args)
}

pub(super) fn ends_with(args: Vec<Typed>) -> Result<Expr> {
    let test = |text: &str, part: &str| text.ends_with(part);
    has_part("ends_with", ["%", ""], test, args)
}

/// Whether a text has a part. `contains` comes here unless it is given a list or a map.
pub fn contains(args: Vec<Typed>) -> Result<Expr> {
    let test = |text: &str, part: &str| text.contains(part);
    has_part("contains", ["%", "%"], test, args)
}

fn has_part(
    name: &str,
    [before, after]: [&str; 2],
    test: fn(&str, &str) -> bool,
    args: Vec<Typed>,
) -> Result<Expr> {
    let usage = format!("{name}(text, part)");
    if let [text, part] = &args[..]
        && let Some(part) = part.text_literal()
    {
        let mut pattern = before.to_owned();
        part.chars()
            .for_each(|literal| push_literal(&mut pattern, literal));
        return like_constant(text.clone(), pattern + after, &usage);
    }
    let kernel = Kernel::rows(name, DataType::Boolean, move |row| {
        Ok(test(row.text(0), row.text(1)).into())
    });
    kernel.infallible().bind(args, &usage, &[TEXT, TEXT], 0)
}
