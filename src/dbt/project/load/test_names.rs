//! The names and unique ids of generic tests. Orchestrators keep history by them, so they must match dbt's exactly,
//! which depends on how Python prints the test's arguments.

use itertools::Itertools;
use md5::{Digest, Md5};
use serde_json::{Value as Json, json};

use crate::dbt::template::{Map, python_repr};

/// dbt shortens a name of this length or more before using it for a file or table.
const LONG: usize = 64;

/// The full name of the test `stem`, such as `unique_orders`, and its short form.
pub(super) fn names(stem: &str, arguments: &Map) -> (String, String) {
    let sorted = arguments.iter().sorted_by_key(|(key, _)| *key);
    let parts = sorted
        .filter(|(key, _)| *key != "model")
        .flat_map(|(_, value)| match value {
            Json::Object(entries) => entries.values().collect(),
            Json::Array(items) => items.iter().collect(),
            one => vec![one],
        });
    let full = format!("{stem}_{}", parts.map(|part| word(&text(part))).join("__"));
    let short = match full.chars().count() < LONG {
        true => full.clone(),
        false => format!(
            "{}_{}",
            stem.chars().take(30).collect::<String>(),
            md5(&full)
        ),
    };
    (full, short)
}

/// The last part of a generic test's unique id.
pub(super) fn hash(
    full_name: &str,
    namespace: Option<&str>,
    test: &str,
    arguments: &Map,
) -> String {
    let metadata = json!({"kwargs": arguments, "name": test, "namespace": namespace});
    let mut hash = md5(&format!(
        "{full_name}{}",
        python_repr(&sorted_texts(&metadata))
    ));
    hash.split_off(hash.len() - 10)
}

fn md5(text: &str) -> String {
    hex::encode(Md5::digest(text.as_bytes()))
}

/// Replaces each run of characters other than letters, digits and `_` with one `_`.
fn word(text: &str) -> String {
    let is_kept = |c: &char| c.is_ascii_alphanumeric() || *c == '_';
    let runs = text.chars().dedup_by(|a, b| !is_kept(a) && !is_kept(b));
    runs.map(|c| if is_kept(&c) { c } else { '_' }).collect()
}

/// `value` with its keys in order and each scalar as text.
fn sorted_texts(value: &Json) -> Json {
    match value {
        Json::Object(entries) => (entries.iter().sorted_by_key(|(key, _)| *key))
            .map(|(key, value)| (key.clone(), sorted_texts(value)))
            .collect(),
        Json::Array(items) => items.iter().map(sorted_texts).collect(),
        scalar => text(scalar).into(),
    }
}

/// Python's `str`.
fn text(value: &Json) -> String {
    value
        .as_str()
        .map_or_else(|| python_repr(value), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those that dbt gives.
    #[test]
    fn names_and_ids_are_dbts() {
        let arguments = json!({
            "values": ["placed", "shipped", "completed", "it's", "return_pending", true, 3],
            "quote": true,
            "column_name": "status",
            "model": "{{ get_where_subquery(ref('orders')) }}",
        });
        let arguments = arguments.as_object().unwrap();
        let (full, short) = names("accepted_values_orders", arguments);
        assert_eq!(
            full,
            "accepted_values_orders_status__True__placed__shipped__completed__it_s__return_pending__True__3"
        );
        assert_eq!(
            short,
            "accepted_values_orders_57abeec1c75530ee33ef2311696aae17"
        );
        assert_eq!(
            hash(&full, None, "accepted_values", arguments),
            "961b85a5b3"
        );
    }
}
