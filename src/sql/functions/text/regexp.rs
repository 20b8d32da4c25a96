//! The functions and operators that take a regular expression or a glob.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;

use datafusion::arrow::datatypes::DataType::{Boolean, Int64};
use parking_lot::Mutex;
use regex::{Captures, Match, NoExpand, Regex};

use super::pattern::{Options, Syntax};
use super::pieces::{list, list_type};
use super::slice::Letters;
use crate::sql::functions::named_results;
use crate::sql::functions::prelude::*;
use crate::sql::functions::rows::{self, Nulls};

/// How many compiled patterns one call keeps.
const CACHED_PATTERNS: usize = 256;

type Run = for<'a> fn(&Regex, Options, &Row<'a>) -> Result<Cell<'a>>;

/// A kernel whose second argument is a pattern. Each pattern is compiled when a row first needs it.
fn kernel(name: &str, returns: DataType, options: Options, nulls: Nulls, run: Run) -> Kernel {
    let compiled = Mutex::new(HashMap::<String, Arc<Regex>>::new());
    let compile = move |pattern: &str| -> Result<Arc<Regex>> {
        let mut compiled = compiled.lock();
        if let Some(regex) = compiled.get(pattern) {
            return Ok(Arc::clone(regex));
        }
        if compiled.len() == CACHED_PATTERNS {
            compiled.clear();
        }
        let regex = Arc::new(options.compile(pattern)?);
        compiled.insert(pattern.to_owned(), Arc::clone(&regex));
        Ok(regex)
    };
    let to = returns.clone();
    Kernel::new(format!("{name}_{}", options.key()), returns, move |args| {
        let last = RefCell::new(None::<(String, Arc<Regex>)>);
        rows::each(args, &to, nulls, &|row| {
            let (mut last, pattern) = (last.borrow_mut(), row.text(1));
            match &*last {
                Some((known, regex)) if known == pattern => run(regex, options, row),
                _ => {
                    let (_, regex) = last.insert((pattern.to_owned(), compile(pattern)?));
                    run(regex, options, row)
                }
            }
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
    let run: Run = |regex, _, row| Ok(regex.is_match(row.text(0)).into());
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
        let groups = options.compile(&pattern)?.captures_len() - 1;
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
    let run: Run = |regex, options, row| {
        if row.is_null(0) || row.is_null(1) {
            return Ok(Cell::Null);
        }
        let text = row.text(0);
        let found = match row.int(2) {
            _ if row.len() == 3 && row.is_null(2) => Some(None),
            0 => regex.find(text).map(Some),
            group @ 1.. => regex
                .captures(text)
                .map(|groups| groups.get(group as usize)),
            group => return exec_err!("{USAGE} has no group {group}"),
        };
        Ok(match found {
            None if options.keep => text.into(),
            found => found.flatten().map_or("", |found| found.as_str()).into(),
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
    let run: Run = |regex, _, row| {
        let (text, mut found) = (row.text(0), Vec::new());
        let Ok(group) = usize::try_from(row.int(2)) else {
            return Ok(Cell::Texts(found));
        };
        for whole in each_match(regex, text) {
            if group >= regex.captures_len() {
                return exec_err!("'{}' has no group {group}", row.text(1));
            }
            found.push(group_of(regex, text, whole, group).map(Cow::Borrowed));
        }
        Ok(Cell::Texts(found))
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

/// Unlike `Regex::find_iter`, this also finds an empty match right after another match.
fn each_match<'a>(regex: &Regex, text: &'a str) -> impl Iterator<Item = Match<'a>> {
    std::iter::successors(regex.find(text), move |last| {
        let skipped = match last.is_empty() {
            true => text[last.end()..].chars().next()?.len_utf8(),
            false => 0,
        };
        regex.find_at(text, last.end() + skipped)
    })
}

fn group_of<'a>(regex: &Regex, text: &'a str, whole: Match<'a>, group: usize) -> Option<&'a str> {
    match group {
        0 => Some(whole.as_str()),
        _ => Some(regex.captures_at(text, whole.start())?.get(group)?.as_str()),
    }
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
    let run: Run = |regex, _, row| {
        let text = Letters::CodePoints.cut(row.text(0), row.int(2).max(1) - 1, i64::MAX);
        let found = regex.find_iter(text).nth(row.int(3).max(1) as usize - 1);
        let group = if regex.captures_len() > 1 {
            row.int(4) as usize
        } else {
            0
        };
        Ok(found
            .and_then(|whole| group_of(regex, text, whole, group))
            .into())
    };
    let kernel = kernel("regexp_substr", TEXT, options, Nulls::Propagate, run);
    kernel.bind(args, USAGE, &[TEXT, TEXT, Int64, Int64, Int64], 3)
}

pub(super) fn count(args: Vec<Typed>) -> Result<Expr> {
    let options = Options::default();
    let run: Run = |regex, _, row| Ok((regex.find_iter(row.text(0)).count() as i64).into());
    let kernel = kernel("regexp_count", Int64, options, Nulls::Propagate, run);
    kernel.bind(args, "regexp_count(text, pattern)", &[TEXT, TEXT], 0)
}

/// Replaces the first match, or all with the option `g`. `\1` stands for a group.
pub(super) fn replace(mut args: Vec<Typed>) -> Result<Expr> {
    let options = options(&mut args, 3, "g")?;
    let run: Run = |regex, options, row| {
        let (text, new, limit) = (row.text(0), row.text(2), usize::from(!options.global));
        if !new.contains('\\') {
            return Ok(regex.replacen(text, limit, NoExpand(new)).into());
        }
        let template = template(new, regex.captures_len())?;
        let expand = |groups: &Captures| {
            let parts = template.iter().flat_map(|(literal, group)| {
                let found = group.and_then(|group| groups.get(group));
                [*literal, found.map_or("", |found| found.as_str())]
            });
            parts.collect::<String>()
        };
        Ok(regex.replacen(text, limit, expand).into())
    };
    let kernel = kernel("regexp_replace", TEXT, options, Nulls::Propagate, run);
    let usage = "regexp_replace(text, pattern, replacement[, options])";
    kernel.bind(args, usage, &[TEXT, TEXT, TEXT], 0)
}

/// A replacement as runs of literal text, each with the group that follows it.
fn template(replacement: &str, groups: usize) -> Result<Vec<(&str, Option<usize>)>> {
    let (mut rest, mut parts) = (replacement, Vec::new());
    while let Some(at) = rest.find('\\') {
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
    let run: Run = |regex, _, row| {
        if row.is_null(0) {
            return Ok(Cell::Null);
        }
        let (text, mut start, mut pieces) = (row.text(0), 0, Vec::new());
        if row.is_null(1) {
            return Ok(list([text]));
        }
        if text.is_empty() && row.text(1).is_empty() {
            return Ok(list(pieces));
        }
        while let Some(first) = text[start..].chars().next()
            && let Some(found) = regex.find_at(text, start)
        {
            let mut gap = found.range();
            if gap.end == start {
                gap = start + first.len_utf8()..start + first.len_utf8();
                if gap.end == text.len() {
                    break;
                }
            }
            pieces.push(&text[start..gap.start]);
            start = gap.end;
        }
        pieces.push(&text[start..]);
        Ok(list(pieces))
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
