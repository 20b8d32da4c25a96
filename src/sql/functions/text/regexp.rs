//! The functions and operators that take a regular expression or a glob.

use std::borrow::Cow;
use std::collections::HashMap;
use std::ops::Range;

use datafusion::arrow::datatypes::DataType::{Boolean, Int64};
use datafusion::logical_expr::ColumnarValue;
use parking_lot::Mutex;
use smallvec::SmallVec;

use super::matcher::{Matcher, Pattern};
use super::pattern::{Options, Syntax};
use super::pieces::{list, list_type};
use super::slice::Letters;
use crate::sql::functions::named_results;
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows;

/// How many compiled patterns one call keeps.
const CACHED_PATTERNS: usize = 256;

type Run = for<'a> fn(&mut Matcher, Options, &Row<'a>, &mut TextBuffer) -> Result<Cell<'a>>;

/// A kernel whose second argument is a pattern. Each pattern is compiled when a row first needs it.
fn kernel(name: &str, returns: DataType, options: Options, nulls: Nulls, run: Run) -> Kernel {
    let compiled = Mutex::new(HashMap::<String, Arc<Pattern>>::new());
    let compile = move |source: &str| -> Result<Matcher> {
        let mut compiled = compiled.lock();
        if let Some(pattern) = compiled.get(source) {
            return Ok(pattern.matcher());
        }
        if compiled.len() == CACHED_PATTERNS {
            compiled.clear();
        }
        let pattern = Arc::new(options.compile(source)?);
        compiled.insert(source.to_owned(), Arc::clone(&pattern));
        Ok(pattern.matcher())
    };
    let to = returns.clone();
    Kernel::new(format!("{name}_{}", options.key()), returns, move |args| {
        let is_constant = matches!(args[1], ColumnarValue::Scalar(_));
        let mut last = None::<(String, Matcher)>;
        rows::write_each(args, &to, nulls, |row, out| {
            let matcher = match &mut last {
                Some((known, matcher)) if is_constant || known == row.text(1) => matcher,
                other => &mut other.insert((row.text(1).into(), compile(row.text(1))?)).1,
            };
            run(matcher, options, row, out)
        })
    })
}

/// Takes the options off `args`, if they are there at `position`.
fn options(args: &mut Vec<Typed>, position: usize, own: &str) -> Result<Options> {
    if args.len() <= position {
        return Ok(Options::default());
    }
    let letters = args.remove(position);
    let letters = constant::text(&letters, "the options of a regular expression")?;
    Options::parse(&letters.unwrap_or_default(), own)
}

fn test(usage: &str, options: Options, args: Vec<Typed>) -> Result<Expr> {
    let run: Run = |regex, _, row, _| Ok(regex.is_match(row.text(0)).into());
    let kernel = kernel("regexp_matches", Boolean, options, Nulls::Propagate, run);
    kernel.bind(args, usage, &[TEXT, TEXT], 0)
}

pub(super) fn matches(mut args: Vec<Typed>) -> Result<Expr> {
    let options = options(&mut args, 2, "")?;
    test("regexp_matches(text, pattern[, options])", options, args)
}

pub(super) fn matches_any_case(args: Vec<Typed>) -> Result<Expr> {
    test("text ~* pattern", Options::parse("i", "")?, args)
}

pub(super) fn full_match(mut args: Vec<Typed>) -> Result<Expr> {
    let mut options = options(&mut args, 2, "")?;
    options.whole = true;
    test("regexp_full_match(text, pattern[, options])", options, args)
}

pub(super) fn glob(args: Vec<Typed>) -> Result<Expr> {
    let options = Options {
        syntax: Syntax::Glob,
        whole: true,
        ..Options::default()
    };
    test("text GLOB pattern", options, args)
}

/// Takes a list of names for the groups off `args`. The inner `None` stands for a NULL.
fn group_names(args: &mut Vec<Typed>, options: Options) -> Result<Option<Option<Vec<String>>>> {
    if !args.get(2).is_some_and(|arg| arg.data_type.is_nested()) {
        return Ok(None);
    }
    let names = constant::texts(&args.remove(2), "the names of the groups")?;
    let pattern = constant::text(&args[1], "a pattern whose groups are named in a list")?;
    if let (Some(names), Some(pattern)) = (&names, pattern) {
        let groups = options.compile(&pattern)?.groups() - 1;
        if groups < names.len() {
            return plan_err!("'{pattern}' has {groups} groups for {} names", names.len());
        }
    }
    Ok(Some(names))
}

/// One call of `kernel` for each of the first `count` groups.
fn per_group(args: &[Expr], count: usize, kernel: &dyn Fn() -> Kernel) -> Vec<Expr> {
    let call = |group: i64| kernel().call([args, &[lit(group)]].concat());
    (1..=count as i64).map(call).collect()
}

/// Gives '' where there is no match, or the group has no part in it.
pub(super) fn extract(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "regexp_extract(text, pattern[, group][, options])";
    let no_group = args.len() == 3 && args[2].value_type().is_string();
    let options = options(&mut args, if no_group { 2 } else { 3 }, "k")?;
    let run: Run = |regex, options, row, _| {
        if row.is_null(0) || row.is_null(1) {
            return Ok(Cell::Null);
        }
        let text = row.text(0);
        let found = match row.int(2) {
            _ if row.len() == 3 && row.is_null(2) => Some(None),
            group @ 0.. => regex
                .find(text, 0)
                .map(|whole| regex.group_of(text, &whole, group as usize)),
            group => return exec_err!("{USAGE} has no group {group}"),
        };
        Ok(match found {
            None if options.keep => text.into(),
            found => found.flatten().unwrap_or("").into(),
        })
    };
    let first = || kernel("regexp_extract", TEXT, options, Nulls::Pass, run);
    match group_names(&mut args, options)? {
        None => first().bind(args, USAGE, &[TEXT, TEXT, Int64], 1),
        Some(None) => Ok(Expr::default()),
        Some(Some(names)) => {
            let args = bind(args, USAGE, &[TEXT, TEXT], 0)?;
            let groups = per_group(&args, names.len(), &first).into_iter();
            let groups = groups.map(|expr| Typed::of(expr, TEXT));
            named_results::record(&names, groups.collect(), args[0].clone())
        }
    }
}

pub(super) fn extract_all(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "regexp_extract_all(text, pattern[, group[, options]])";
    let options = options(&mut args, 3, "")?;
    let run: Run = |regex, _, row, out| {
        let (text, mut from) = (row.text(0), Some(0));
        let Ok(group) = usize::try_from(row.int(2)) else {
            return Ok(Cell::Written);
        };
        // Unlike other functions, this also finds an empty match right after another match.
        while let Some(whole) = from.and_then(|from| regex.find(text, from)) {
            if group >= regex.groups() {
                return exec_err!("'{}' has no group {group}", row.text(1));
            }
            out.push_item(regex.group_of(text, &whole, group));
            from = after(text, &whole);
        }
        Ok(Cell::Written)
    };
    let all = || {
        kernel(
            "regexp_extract_all",
            list_type(),
            options,
            Nulls::Propagate,
            run,
        )
    };
    match group_names(&mut args, options)? {
        None => all().bind(args, USAGE, &[TEXT, TEXT, Int64], 1),
        Some(None) => constant::null(&DataType::new_list(DataType::Null, true)),
        Some(Some(names)) => {
            let args = bind(args, USAGE, &[TEXT, TEXT], 0)?;
            named_results::records(&names, per_group(&args, names.len(), &all))
        }
    }
}

/// Where to look for the match that follows `found`.
#[inline]
fn after(text: &str, found: &Range<usize>) -> Option<usize> {
    match found.is_empty() {
        true => Some(found.end + text[found.end..].chars().next()?.len_utf8()),
        false => Some(found.end),
    }
}

/// The match that follows `last`, or the first. An empty match right after another does not count.
#[inline]
fn next_match(
    regex: &mut Matcher,
    text: &str,
    last: Option<&Range<usize>>,
) -> Option<Range<usize>> {
    let Some(last) = last else {
        return regex.find(text, 0);
    };
    match regex.find(text, after(text, last)?)? {
        found if found.end == last.end => regex.find(text, after(text, &found)?),
        found => Some(found),
    }
}

fn each_match(regex: &mut Matcher, text: &str) -> impl Iterator<Item = Range<usize>> {
    let first = next_match(regex, text, None);
    std::iter::successors(first, |last| next_match(regex, text, Some(last)))
}

/// Snowflake's, which gives NULL where there is no match.
pub(super) fn substr(mut args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "regexp_substr(text, pattern[, start[, occurrence[, options[, group]]]])";
    let mut options = Options::default();
    if args.len() > 4 {
        let letters = constant::text(&args.remove(4), "the options of regexp_substr")?;
        let letters = letters.unwrap_or_default();
        if letters.contains('m') {
            return unsupported_err!(
                "the option 'm' is not supported; start the pattern with (?m)"
            );
        }
        options = Options::parse(&letters.replace('e', ""), "")?;
        if letters.contains('e') && args.len() == 4 {
            args.push(Typed::of(lit(1_i64), Int64));
        }
    }
    let run: Run = |regex, _, row, _| {
        let text = Letters::CodePoints.cut(row.text(0), row.int(2).max(1) - 1, i64::MAX);
        let found = each_match(regex, text).nth(row.int(3).max(1) as usize - 1);
        let group = if regex.groups() > 1 {
            row.int(4) as usize
        } else {
            0
        };
        Ok(found
            .and_then(|whole| regex.group_of(text, &whole, group))
            .into())
    };
    let kernel = kernel("regexp_substr", TEXT, options, Nulls::Propagate, run);
    kernel.bind(args, USAGE, &[TEXT, TEXT, Int64, Int64, Int64], 3)
}

pub(super) fn count(args: Vec<Typed>) -> Result<Expr> {
    let options = Options::default();
    let run: Run = |regex, _, row, _| Ok((each_match(regex, row.text(0)).count() as i64).into());
    let kernel = kernel("regexp_count", Int64, options, Nulls::Propagate, run);
    kernel.bind(args, "regexp_count(text, pattern)", &[TEXT, TEXT], 0)
}

/// Replaces the first match, or all with the option `g`. `\1` stands for a group.
pub(super) fn replace(mut args: Vec<Typed>) -> Result<Expr> {
    let options = options(&mut args, 3, "g")?;
    let run: Run = |regex, options, row, out| {
        let (text, new) = (row.text(0), row.text(2));
        let template = template(new, regex.groups())?;
        let mut last = None::<Range<usize>>;
        while let Some(found) = next_match(regex, text, last.as_ref()) {
            out.push(&text[last.map_or(0, |last| last.end)..found.start]);
            for &(literal, group) in &template {
                out.push(literal);
                if let Some(part) = group.and_then(|group| regex.group_of(text, &found, group)) {
                    out.push(part);
                }
            }
            last = Some(found);
            if !options.global {
                break;
            }
        }
        out.push(&text[last.map_or(0, |last| last.end)..]);
        Ok(Cell::Written)
    };
    let kernel = kernel("regexp_replace", TEXT, options, Nulls::Propagate, run);
    let usage = "regexp_replace(text, pattern, replacement[, options])";
    kernel.bind(args, usage, &[TEXT, TEXT, TEXT], 0)
}

/// A replacement as runs of literal text, each with the group that follows it.
type Template<'a> = SmallVec<[(&'a str, Option<usize>); 4]>;

#[inline]
fn template(replacement: &str, groups: usize) -> Result<Template<'_>> {
    let (mut rest, mut parts) = (replacement, SmallVec::new());
    while let Some(at) = rest.bytes().position(|byte| byte == b'\\') {
        parts.push(match rest.as_bytes().get(at + 1) {
            Some(b'\\') => (&rest[..=at], None),
            Some(digit @ b'0'..=b'9') if usize::from(digit - b'0') < groups => {
                (&rest[..at], Some(usize::from(digit - b'0')))
            }
            _ => {
                return exec_err!(
                    "in the replacement '{replacement}', each \\ must be followed by another or by \
                     the number of a group of the pattern"
                );
            }
        });
        rest = &rest[at + 2..];
    }
    parts.push((rest, None));
    Ok(parts)
}

/// An empty match at the start of a piece splits one character off. A NULL pattern splits nowhere.
pub(super) fn split(mut args: Vec<Typed>) -> Result<Expr> {
    let options = options(&mut args, 2, "")?;
    let run: Run = |regex, _, row, out| {
        if row.is_null(0) {
            return Ok(Cell::Null);
        }
        let (text, mut start) = (row.text(0), 0);
        if row.is_null(1) {
            return Ok(list(out, [text]));
        }
        if text.is_empty() && row.text(1).is_empty() {
            return Ok(Cell::Written);
        }
        while let Some(first) = text[start..].chars().next()
            && let Some(mut gap) = regex.find(text, start)
        {
            if gap.end == start {
                gap = start + first.len_utf8()..start + first.len_utf8();
                if gap.end == text.len() {
                    break;
                }
            }
            out.push_item(Some(&text[start..gap.start]));
            start = gap.end;
        }
        Ok(list(out, [&text[start..]]))
    };
    let kernel = kernel("regexp_split", list_type(), options, Nulls::Pass, run);
    let usage = "regexp_split_to_array(text, pattern[, options])";
    kernel.bind(args, usage, &[TEXT, TEXT], 0)
}

pub(super) fn escape(text: &str) -> Cow<'_, str> {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\0' => escaped.push_str(r"\x00"),
            _ if c.is_ascii() && !c.is_ascii_alphanumeric() && c != '_' => {
                escaped.extend(['\\', c])
            }
            _ => escaped.push(c),
        }
    }
    escaped.into()
}
