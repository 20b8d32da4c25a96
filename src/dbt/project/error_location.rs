//! Points an error at a line of the user's file.
//!
//! Parsed YAML and rendered templates keep no positions, and only an error needs one. So the file
//! is searched for the names that lead to the mistake, such as a model, a column and a test.

use std::fmt::Display;
use std::path::Path;

use super::files;
use crate::error::Error;
use crate::redact;

/// How many characters of a line are shown.
const WIDTH: usize = 160;

/// The start of a line. Secrets are redacted first, since a truncated one would not be recognized.
pub(crate) fn excerpt(line: &str) -> String {
    redact::message(line.trim()).chars().take(WIDTH).collect()
}

/// An error that shows `line` of `text`, counted from 1.
pub(crate) fn at_line(file: &str, text: &str, line: Option<usize>, cause: impl Display) -> Error {
    let shown = line.and_then(|line| Some((line, text.lines().nth(line.checked_sub(1)?)?)));
    match shown {
        Some((line, code)) if !code.trim().is_empty() => {
            let code = excerpt(code);
            Error::file(
                format!("{file}:{line}"),
                format!("{cause}\n  {line:>4} | {code}"),
            )
        }
        Some((line, _)) => Error::file(format!("{file}:{line}"), cause),
        None => Error::file(file, cause),
    }
}

/// An error at the line found by searching `file` for each name of `trail` in turn. If `cause` starts with a name in
/// backticks, that is searched for last.
pub(super) fn at_names(root: &Path, file: &str, trail: &[&str], cause: impl Display) -> Error {
    let cause = cause.to_string();
    let text = files::read_text(&root.join(file), file).unwrap_or_default();
    let subject = (cause.trim_start_matches("in ").strip_prefix('`'))
        .and_then(|rest| Some(rest.split_once('`')?.0));
    let line = follow(&text, trail.iter().copied().chain(subject));
    at_line(file, &text, line, &cause)
}

fn follow<'a>(text: &str, trail: impl Iterator<Item = &'a str>) -> Option<usize> {
    let mut found: Option<usize> = None;
    for name in trail.filter(|name| !name.is_empty()) {
        let lines = || {
            let lines = text.lines().enumerate().skip(found.unwrap_or(0));
            lines.filter(|(_, line)| !["#", "--"].iter().any(|mark| line.trim().starts_with(mark)))
        };
        let named = lines().find(|(_, line)| words_before(line, name).any(introduces_a_name));
        let mentioned = || lines().find(|(_, line)| words_before(line, name).next().is_some());
        found = named.or_else(mentioned).map(|(index, _)| index).or(found);
    }
    found.map(|index| index + 1)
}

/// What precedes each use of `name` as a whole word.
fn words_before<'a>(line: &'a str, name: &'a str) -> impl Iterator<Item = &'a str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    line.match_indices(name).filter_map(move |(at, _)| {
        let (before, after) = (&line[..at], &line[at + name.len()..]);
        (!before.ends_with(is_word) && !after.starts_with(is_word)).then_some(before)
    })
}

/// Whether a word after `before` is a YAML key, item or `name`, or an argument in quotes.
fn introduces_a_name(before: &str) -> bool {
    let bare = before.trim_end_matches(['\'', '"', ' ', '+']);
    let is_argument = before.ends_with(['\'', '"']) && bare.ends_with(['(', ',']);
    is_argument || bare.ends_with("name:") || matches!(bare.trim(), "" | "-")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_is_found_after_the_one_before() {
        let text =
            "# b\n- name: a\n  description: like b\n  tests: [x]\n- name: b\n  tests: [xs, x]";
        assert_eq!(follow(text, ["b", "x"].into_iter()), Some(6));
        assert_eq!(follow(text, ["b", "absent"].into_iter()), Some(5));
        assert_eq!(follow(text, ["absent"].into_iter()), None);
    }
}
