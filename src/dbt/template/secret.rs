//! Recognizes secrets in vars and environment variables, and hides their values from templates.

use serde_json::Value as Json;

use crate::redact::{SECRET_PREFIX, SECRETS, is_secret_variable};

/// A var is taken for a secret if its name, without punctuation, holds one of these.
const WORDS: &str =
    "secret password passwd passphrase pwd token credential apikey accesskey privatekey salt";

/// The values of the secret variables that `source` names. Other secrets are left out, since a short one may match a
/// name by chance. If `source` computes a variable's name, all are returned.
pub(crate) fn named_in(source: &str) -> Vec<String> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let is_computed = source.split("env_var").skip(1).any(|call| {
        let first = call.split([',', ')']).next().unwrap_or_default();
        !first.contains(['\'', '"']) || !first.chars().all(|c| is_word(c) || "('\"\\ ".contains(c))
    });
    if is_computed {
        return SECRETS.clone();
    }
    let names = source
        .split(|c| !is_word(c))
        .filter(|word| is_secret_variable(word));
    let values = names.filter_map(|name| std::env::var(name).ok());
    values.filter(|value| !value.is_empty()).collect()
}

/// Whether a var is named like a secret, or holds a secret variable's value or a URL with a login or query.
pub(crate) fn is_var(name: &str, value: &Json) -> bool {
    let letters = name.to_lowercase().replace(['_', '-', '.'], "");
    let holds_secret = |text: &str| {
        SECRETS.iter().any(|secret| text.contains(secret))
            || (text.split_once("://")).is_some_and(|(_, rest)| rest.contains(['@', '?']))
    };
    WORDS.split(' ').any(|word| letters.contains(word))
        || match value {
            Json::Object(entries) => entries.iter().any(|(key, item)| is_var(key, item)),
            Json::Array(items) => items.iter().any(|item| is_var("", item)),
            Json::String(text) => holds_secret(text),
            other => holds_secret(&other.to_string()),
        }
}

const OPEN: &str = "$$$DBT_SECRET_START$$$";
const CLOSE: &str = "$$$DBT_SECRET_END$$$";

/// The placeholder that a template gets for the secret variable `name`. As in dbt, it never sees the value, since a
/// filter could transform that so that redaction misses it.
pub(crate) fn placeholder(name: &str) -> String {
    format!("{OPEN}{name}{CLOSE}")
}

/// Replaces the placeholders in a template's result with the secrets' values.
pub(crate) fn fill(value: &mut Json) -> Result<(), String> {
    match value {
        Json::Array(items) => items.iter_mut().try_for_each(fill),
        Json::Object(entries) => entries.values_mut().try_for_each(fill),
        Json::String(text) => {
            let filled = filled(text).ok_or_else(|| {
                format!("a {SECRET_PREFIX} variable cannot be changed by a filter; use it as it is")
            });
            filled.map(|filled| *text = filled)
        }
        _ => Ok(()),
    }
}

/// `None` if a placeholder is damaged.
fn filled(text: &str) -> Option<String> {
    let plain =
        |part: &str| (!part.to_uppercase().contains("DBT_SECRET_")).then(|| part.to_owned());
    let mut pieces = text.split(OPEN);
    pieces.next().and_then(plain).and_then(|start| {
        pieces.try_fold(start, |done, piece| {
            let (name, rest) = piece.split_once(CLOSE)?;
            Some(done + &std::env::var(name).ok()? + &plain(rest)?)
        })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn vars_are_known_by_name_or_value() {
        assert!(is_var("API_KEY", &json!("x")));
        assert!(is_var("db", &json!([{"password": "x"}])));
        assert!(is_var("url", &json!("postgres://me:x@db/shop")));
        assert!(!is_var("unique_key", &json!(["id"])));
        assert!(!is_var("month", &json!(3)));
    }
}
