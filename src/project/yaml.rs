//! YAML as dbt reads it, and lenient readers for its values.

use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::template::Map;

/// Parses a document whose top level is a mapping. An empty one is an empty mapping.
pub(super) fn parse(text: &str, file: &str) -> Result<Map> {
    let read = |strict_booleans: bool| {
        // No snippet in errors: the lines around a mistake in a profile may hold a password.
        let options = serde_saphyr::options! {
            strict_booleans: strict_booleans,
            leading_zero_numbers_as_strings: true,
            with_snippet: false,
            budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
        };
        serde_saphyr::from_str_with_options::<Json>(text, options).map_err(|error| {
            let cause = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
            Error::file(file, format!("invalid YAML: {cause}"))
        })
    };
    // dbt takes a bare `yes` or `off` as a boolean, but not `y` or `n`, which are fine names for
    // columns. The parser takes all of them or none, so only the longer words get its second opinion.
    let mut document = read(true)?;
    if has_boolean_word(&document) {
        adopt_booleans(&mut document, &read(false)?);
    }
    mapping(Some(&document))
        .map_err(|_| Error::file(file, "expected lines of the form `key: value`"))
}

fn has_boolean_word(value: &Json) -> bool {
    match value {
        Json::String(text) => ["yes", "no", "on", "off"]
            .iter()
            .any(|word| text.eq_ignore_ascii_case(word)),
        Json::Array(items) => items.iter().any(has_boolean_word),
        Json::Object(entries) => entries.values().any(has_boolean_word),
        _ => false,
    }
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

// The readers below take an absent value and a null alike. Their errors complete a sentence that
// starts with the key.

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

/// Whether a value asks for anything: it is not null, false, blank or empty.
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
