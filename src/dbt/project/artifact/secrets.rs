//! Removes the credentials of URLs from the manifest. Jinja's `graph` keeps them, since SQL is built from it.

use serde_json::Value as Json;

use crate::redact::{MASK, remove_credentials, without_credentials};

/// Removes credentials from a manifest entry, before it is written or printed.
pub(crate) fn redact(entry: &mut Json) {
    let location = entry["relation_name"].as_str().unwrap_or_default();
    let clean = without_credentials(location);
    // A source's `external_location` may take its password from another key of `meta`.
    if clean != location {
        let (location, clean) = (location.to_owned(), clean.into_owned());
        let is_hidden = |text: &str| {
            location.contains(text) && !clean.contains(text) && without_credentials(text) == text
        };
        for key in ["meta", "source_meta", "config", "unrendered_config"] {
            entry
                .get_mut(key)
                .into_iter()
                .for_each(|it| mask(it, &is_hidden));
        }
    }
    remove_credentials(entry);
}

fn mask(value: &mut Json, is_hidden: &dyn Fn(&str) -> bool) {
    match value {
        Json::Object(entries) => entries.values_mut().for_each(|it| mask(it, is_hidden)),
        Json::String(text) if is_hidden(text) => MASK.clone_into(text),
        _ => {}
    }
}
