//! `LIKE` and its simple cases. They become DataFusion's `LIKE`, with which a prefix prunes.

use super::edit;
use crate::sql::functions::prelude::*;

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
        Case::Any => edit::kernel("lower", edit::lower).call([side]),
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
    kernel.bind(args, &usage, &[TEXT, TEXT], 0)
}
