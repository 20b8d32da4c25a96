//! YAML as dbt reads it, and lenient readers for its values.

use std::collections::HashSet;

use itertools::Itertools;
use serde_json::Value as Json;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{DuplicateKeyPolicy, NonFiniteFloatPolicy};

use super::error_location;
use crate::dbt::template::Map;
use crate::error::{Error, Result};
use crate::redact::MASK;

const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// The limit on keys, values, lists and mappings, after aliases are expanded.
const MAX_NODES: usize = 1_000_000;
const NO_BREAK: char = '\u{a0}';

struct YamlError {
    line: Option<usize>,
    cause: String,
    /// Whether a size limit was exceeded, so that parsing again is pointless.
    is_too_large: bool,
}

/// Parses a document whose top level is a mapping. An empty one is an empty mapping. Errors quote
/// no line, which may hold a password.
pub(crate) fn parse(text: &str, file: &str) -> Result<Map> {
    let document = read(text, DuplicateKeyPolicy::LastWins);
    let document =
        document.map_err(|invalid| Error::file(file, without_words_of(text, &invalid.cause)))?;
    top_level(document, text, file)
}

/// Like [`parse`], for a file without secrets: errors quote their line. A duplicate key gets a warning, since its first
/// value is lost.
pub(super) fn parse_public(text: &str, file: &str, warnings: &mut Vec<String>) -> Result<Map> {
    let document = read(text, DuplicateKeyPolicy::Error).or_else(|repeated| {
        if repeated.is_too_large {
            return Err(error_location::at_line(
                file,
                text,
                repeated.line,
                repeated.cause,
            ));
        }
        let document = read(text, DuplicateKeyPolicy::LastWins)
            .map_err(|invalid| error_location::at_line(file, text, invalid.line, invalid.cause))?;
        let cause = "this key stands twice in its mapping, and only the last one counts";
        warnings.push(error_location::at_line(file, text, repeated.line, cause).to_string());
        Ok::<_, Error>(document)
    })?;
    top_level(document, text, file)
}

fn read(text: &str, duplicate_keys: DuplicateKeyPolicy) -> Result<Json, YamlError> {
    if text.len() > MAX_BYTES {
        let limit = MAX_BYTES >> 20;
        let cause = format!("the YAML is longer than {limit} MB; split it");
        return Err(YamlError {
            line: None,
            cause,
            is_too_large: true,
        });
    }
    let read = |strict_booleans: bool| {
        let options = serde_saphyr::options! {
            strict_booleans: strict_booleans,
            duplicate_keys: duplicate_keys,
            leading_zero_numbers_as_strings: true,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
            with_snippet: false,
            budget: serde_saphyr::budget! {
                enforce_alias_anchor_ratio: false,
                max_depth: MAX_DEPTH,
                max_nodes: MAX_NODES,
                max_events: 2 * MAX_NODES + 8,
                max_aliases: MAX_NODES,
                max_anchors: MAX_NODES,
                max_merge_keys: MAX_NODES,
            },
        };
        // The parser recurses, and the caller's stack may be small.
        let parse = || serde_saphyr::from_str_with_options::<Json>(text, options);
        stacker::maybe_grow(4 << 20, 8 << 20, parse).map_err(|error| YamlError::new(text, &error))
    };
    // dbt reads a bare `yes` or `off` as a boolean, but not `y` or `n`, which are fine column names. The parser
    // converts all of these or none, so parse both ways and take only the longer words as booleans.
    let mut document = read(true)?;
    if has_boolean_word(&document) {
        adopt_booleans(&mut document, &read(false)?);
    }
    Ok(document)
}

impl YamlError {
    /// The parser's error, with a hint if a common mistake is on that line or next to it.
    fn new(text: &str, error: &serde_saphyr::Error) -> Self {
        let line = (error.location()).and_then(|at| usize::try_from(at.line()).ok());
        if let Some(cause) = past_limit(error) {
            return Self {
                line,
                cause,
                is_too_large: true,
            };
        }
        let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let near = line
            .into_iter()
            .flat_map(|line| [line, line + 1, line.saturating_sub(1)]);
        let mut hints = near.filter_map(|number| {
            let line = text.lines().nth(number.checked_sub(1)?)?;
            Some((number, hint_for(line)?))
        });
        let (line, cause) = match hints.next() {
            Some((line, hint)) => (Some(line), format!("invalid YAML: {cause}; {hint}")),
            None => (line, format!("invalid YAML: {cause}")),
        };
        Self {
            line,
            cause,
            is_too_large: false,
        }
    }
}

fn past_limit(error: &serde_saphyr::Error) -> Option<String> {
    use serde_saphyr::Error::{AliasReplayLimitExceeded, AliasReplayStackDepthExceeded};
    let is_deep = match (error.budget_breach(), error.original_error()) {
        (Some(BudgetBreach::Depth { .. }), _) | (_, AliasReplayStackDepthExceeded { .. }) => true,
        (Some(BudgetBreach::SequenceUnbalanced), _) => return None,
        (Some(_), _) | (_, AliasReplayLimitExceeded { .. }) => false,
        // The scanner looks ahead in brackets, and stops before the parser can count them.
        _ if error.to_string().contains("recursion limit") => true,
        _ => return None,
    };
    Some(match is_deep {
        true => format!("the YAML is nested more than {MAX_DEPTH} levels deep; flatten it"),
        false => format!(
            "the YAML has more than {MAX_NODES} values or 64 MB of text, with a copy of an anchor for each alias; split it"
        ),
    })
}

/// Masks the words of `text` in the parser's error, which may quote a secret, as for `password: *x7f`.
fn without_words_of(text: &str, cause: &str) -> String {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let words: HashSet<_> = text.split(|c| !is_word(c)).collect();
    let runs = cause.chars().chunk_by(|c| is_word(*c));
    let runs = runs.into_iter().map(|(_, run)| String::from_iter(run));
    let shown = |run: String| match run.len() > 3 && words.contains(&*run) {
        true => MASK.to_owned(),
        false => run,
    };
    runs.map(shown).collect()
}

fn hint_for(line: &str) -> Option<&'static str> {
    let start = line.trim_start_matches(' ');
    let hints = [
        (start.starts_with('\t'), "indent with spaces, not tabs"),
        (start.starts_with("```"), "remove the Markdown fence"),
        (
            start.starts_with("{%"),
            "Jinja may stand only inside quoted values",
        ),
        (
            line.contains(": {{") || line.contains("- {{"),
            "put quotes around a value that starts with {{",
        ),
        (
            start.starts_with(NO_BREAK) || line.contains(":\u{a0}"),
            "replace the no-break spaces with ordinary ones",
        ),
    ];
    hints
        .into_iter()
        .find_map(|(is_there, hint)| is_there.then_some(hint))
}

fn top_level(document: Json, text: &str, file: &str) -> Result<Map> {
    match document {
        Json::Null => Ok(Map::new()),
        Json::Object(entries) => match no_break_indent(&entries, text) {
            Some((line, cause)) => Err(Error::file(format!("{file}:{line}"), cause)),
            None => Ok(entries),
        },
        _ => Err(Error::file(file, "expected lines of the form `key: value`")),
    }
}

/// Finds indentation with no-break spaces, as in text pasted from a web page. YAML reads them as part of the key, so
/// the setting would be silently lost.
fn no_break_indent(document: &Map, text: &str) -> Option<(usize, &'static str)> {
    fn has_odd_key(entries: &Map) -> bool {
        fn within(value: &Json) -> bool {
            match value {
                Json::Object(entries) => has_odd_key(entries),
                Json::Array(items) => items.iter().any(within),
                _ => false,
            }
        }
        (entries.iter()).any(|(key, value)| key.starts_with(NO_BREAK) || within(value))
    }
    if !text.contains(NO_BREAK) || !has_odd_key(document) {
        return None;
    }
    let is_odd = |line: &str| line.trim_start_matches([' ', '-']).starts_with(NO_BREAK);
    let cause = "this line is indented with no-break spaces; replace them with ordinary ones";
    Some((text.lines().position(is_odd)? + 1, cause))
}

/// Whether `test` holds for any string in `value`, at any depth.
pub(super) fn any_string(value: &Json, test: fn(&str) -> bool) -> bool {
    match value {
        Json::String(text) => test(text),
        Json::Array(items) => items.iter().any(|it| any_string(it, test)),
        Json::Object(entries) => entries.values().any(|it| any_string(it, test)),
        _ => false,
    }
}

fn has_boolean_word(value: &Json) -> bool {
    const WORDS: [&str; 4] = ["yes", "no", "on", "off"];
    any_string(value, |text| {
        WORDS.iter().any(|word| text.eq_ignore_ascii_case(word))
    })
}

fn adopt_booleans(strict: &mut Json, lenient: &Json) {
    match strict {
        Json::Array(items) => (items.iter_mut().enumerate())
            .for_each(|(index, item)| adopt_booleans(item, &lenient[index])),
        Json::Object(entries) => {
            (entries.iter_mut()).for_each(|(key, item)| adopt_booleans(item, &lenient[key]));
        }
        word if has_boolean_word(word) && lenient.is_boolean() => *word = lenient.clone(),
        _ => {}
    }
}

// A mapping. This and the readers below treat an absent value like null, and their errors are worded to follow the key.

pub(super) fn mapping(value: Option<&Json>) -> Result<Map, String> {
    match value {
        None | Some(Json::Null) => Ok(Map::new()),
        Some(Json::Object(entries)) => Ok(entries.clone()),
        Some(_) => Err("must be a mapping of `key: value`".to_owned()),
    }
}

/// A string or a number, as text.
pub(super) fn text(value: Option<&Json>) -> Result<Option<String>, String> {
    match value {
        None | Some(Json::Null) => Ok(None),
        Some(Json::String(text)) => Ok(Some(text.clone())),
        Some(Json::Number(number)) => Ok(Some(number.to_string())),
        Some(other) => Err(format!("must be text, not {other}")),
    }
}

/// One text or a list of them, without the blank ones.
pub(super) fn texts(value: Option<&Json>) -> Result<Vec<String>, String> {
    let items = match value {
        Some(Json::Array(items)) => items.iter().collect(),
        other => Vec::from_iter(other),
    };
    items
        .into_iter()
        .filter_map(|item| text(Some(item)).transpose())
        .filter(|item| !item.as_ref().is_ok_and(|text| text.trim().is_empty()))
        .collect()
}

/// A boolean, or its text, which is what `env_var` gives.
pub(super) fn flag(value: Option<&Json>) -> Result<Option<bool>, String> {
    match value {
        None | Some(Json::Null) => Ok(None),
        Some(Json::Bool(flag)) => Ok(Some(*flag)),
        Some(Json::String(text)) if text.trim().eq_ignore_ascii_case("true") => Ok(Some(true)),
        Some(Json::String(text)) if text.trim().eq_ignore_ascii_case("false") => Ok(Some(false)),
        Some(other) => Err(format!("must be true or false, not {other}")),
    }
}

/// Whether a value is anything but null, false, blank or empty.
pub(super) fn is_set(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::String(text) => !text.trim().is_empty(),
        Json::Array(items) => items.iter().any(is_set),
        Json::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

/// Reads `key` with one of the readers above, and names the key in the error.
pub(super) fn field<T>(
    map: &Map,
    key: &str,
    reader: fn(Option<&Json>) -> Result<T, String>,
) -> Result<T, String> {
    reader(map.get(key)).map_err(|cause| format!("`{key}` {cause}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parsed(text: &str) -> Json {
        Json::Object(parse(text, "a.yml").unwrap())
    }

    #[test]
    fn booleans_are_those_of_dbt() {
        assert_eq!(
            parsed("a: [yes, No, 'no', y, n, on, True]\nn: 2024-01-02\n2024: 01"),
            json!({"a": [true, false, "no", "y", "n", true, true], "n": "2024-01-02", "2024": "01"})
        );
    }

    #[test]
    fn anchors_merge_and_files_may_be_empty() {
        assert_eq!(
            parsed("a: &a {x: 1, z: 2}\nb:\n  <<: *a\n  z: 3")["b"],
            json!({"x": 1, "z": 3})
        );
        for empty in ["", "\n", "# nothing\n", "---\n"] {
            assert_eq!(parsed(empty), json!({}));
        }
    }

    #[test]
    fn a_repeated_key_keeps_its_last_value_with_a_warning() {
        let mut warnings = Vec::new();
        let document = parse_public("a: 1\nb: 2\na: 3", "a.yml", &mut warnings).unwrap();
        assert_eq!(document["a"], 3);
        assert!(warnings[0].starts_with("a.yml:3: "), "{warnings:?}");
    }

    #[test]
    fn common_slips_are_named() {
        for (text, words) in [
            ("a:\n\tb: 1", "not tabs"),
            ("a:\n\u{a0}\u{a0}b: 1", "no-break spaces"),
            ("a:\u{a0}1\nb: 2", "no-break spaces"),
            ("a: {{ var('x') }}_y", "put quotes"),
        ] {
            let error = parse_public(text, "a.yml", &mut Vec::new()).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }

    #[test]
    fn errors_give_the_line_and_quote_none() {
        let error = parse("password: hunter2\nb: [\nc: }", "a.yml")
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("a.yml") && error.contains("line 2"),
            "{error}"
        );
        assert!(!error.contains("hunter2"), "{error}");
    }
}
