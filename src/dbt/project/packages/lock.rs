//! `package-lock.yml`, in dbt's own form, so that either tool honours what the other locked.

use std::fmt::Write;
use std::path::Path;

use itertools::Itertools;
use serde_json::{Value as Json, json};
use sha1::{Digest, Sha1};

use super::spec::{PackageSource, PackageSpec, PackageUrl};
use crate::dbt::project::{files, yaml};
use crate::dbt::template::{Map, python_json};
use crate::error::{Error, Result};
use crate::redact::without_secrets;

pub(super) const FILE: &str = "package-lock.yml";

#[derive(Default)]
pub(super) struct Lock {
    pub entries: Vec<Map>,
    /// The hash of the `packages.yml` entries that were locked.
    pub hash: String,
}

impl Lock {
    pub fn read(root: &Path) -> Result<Option<Self>> {
        if !root.join(FILE).is_file() {
            return Ok(None);
        }
        let document = yaml::parse(&files::read_text(&root.join(FILE), FILE)?, FILE)?;
        let entries = document.get("packages").and_then(Json::as_array);
        let entries = entries.into_iter().flatten().filter_map(Json::as_object);
        Ok(Some(Self {
            entries: entries.cloned().collect(),
            hash: text(&document, "sha1_hash").unwrap_or_default(),
        }))
    }

    /// The value of `key` in the entry that has all of `fields`.
    pub fn pinned(&self, fields: &[(&str, Option<&str>)], key: &str) -> Option<String> {
        let mut entries = self.entries.iter();
        let is_it = |entry: &&Map| {
            fields
                .iter()
                .all(|(key, it)| text(entry, key).as_deref() == *it)
        };
        text(entries.find(is_it)?, key)
    }

    /// The commit to which the repository at `url` is locked.
    pub fn commit(&self, url: &PackageUrl, subdirectory: Option<&str>) -> Option<String> {
        // Older versions of dbt lock the rendered address.
        let spellings = [repository(&url.label), repository(&url.value)];
        let is_it = |entry: &&Map| {
            text(entry, "git").is_some_and(|it| spellings.contains(&repository(&it)))
                && text(entry, "subdirectory").as_deref()
                    == subdirectory.filter(|it| !it.is_empty())
        };
        text(self.entries.iter().find(is_it)?, "revision")
    }

    /// `entry` with its URL as this lock file spells it. dbt keeps the `user@` that we strip, and needs it to fetch.
    pub fn respell(&self, mut entry: Map) -> Map {
        for key in ["git", "tarball"] {
            let ours = text(&entry, key);
            let mut known = self.entries.iter().filter_map(|it| text(it, key));
            if let Some(theirs) = known.find(|it| Some(without_secrets(it)) == ours) {
                entry.insert(key.to_owned(), theirs.into());
            }
        }
        entry
    }

    /// Whether both have the same hash and entries, in any order.
    pub fn locks_the_same_as(&self, other: &Self) -> bool {
        self.hash == other.hash
            && self.entries.len() == other.entries.len()
            && self.entries.iter().all(|it| other.entries.contains(it))
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.pinned(&[("name", Some(name))], "name").is_some()
    }

    pub fn write(&self, root: &Path) -> Result<()> {
        let mut lines = String::from("packages:");
        if self.entries.is_empty() {
            lines.push_str(" []");
        }
        for entry in &self.entries {
            for (position, (key, value)) in entry.iter().sorted_by_key(|it| it.0).enumerate() {
                let dash = if position == 0 { '-' } else { ' ' };
                let _ = write!(
                    lines,
                    "\n  {dash} {key}: {}",
                    scalar(value.as_str().unwrap_or_default())
                );
            }
        }
        let text = format!("{lines}\nsha1_hash: {}\n", scalar(&self.hash));
        std::fs::write(root.join(FILE), text).map_err(|cause| Error::file(FILE, cause))
    }
}

/// Normalizes a repository URL: no credentials, and no `.git` at the end.
fn repository(url: &str) -> String {
    let url = without_secrets(url);
    url.trim_end_matches('/')
        .trim_end_matches(".git")
        .to_owned()
}

fn text(entry: &Map, key: &str) -> Option<String> {
    yaml::text(entry.get(key)).ok().flatten()
}

/// Text as YAML, in quotes unless it can mean nothing else.
fn scalar(text: &str) -> String {
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "._-/:".contains(c))
        && text.ends_with(|c: char| c != ':')
        && yaml::parse(&format!("a: {text}"), FILE).is_ok_and(|it| it["a"] == text);
    if is_plain {
        text.to_owned()
    } else {
        json!(text).to_string()
    }
}

/// dbt's `sha1_hash`: each entry as Python's JSON with its defaults filled in, sorted.
pub(super) fn hash(specs: &[PackageSpec]) -> String {
    let lines = specs.iter().map(|spec| {
        let mut entry = spec.rendered.clone();
        let defaults = match spec.source {
            PackageSource::Hub { .. } => vec![("install_prerelease", json!(false))],
            PackageSource::Git { .. } => ["revision", "subdirectory", "warn-unpinned"]
                .map(|key| (key, Json::Null))
                .to_vec(),
            _ => Vec::new(),
        };
        for (key, value) in defaults {
            entry.entry(key).or_insert(value);
        }
        entry.insert("unrendered".to_owned(), spec.written.clone().into());
        python_json(&entry.into())
    });
    hex::encode(Sha1::digest(lines.sorted().join("\n").as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::super::spec::SpecReader;
    use super::*;

    #[test]
    fn the_hash_is_the_one_that_dbt_computes() {
        let entries = json!([
            {"package": "a/b", "version": [">=1.0.0", "<2.0.0"]},
            {"package": "a/c", "version": "1.2.3", "install_prerelease": true},
            {"git": "https://h/é.git"},
            {"git": "x", "revision": 1.5, "subdirectory": "s", "warn-unpinned": false},
            {"local": "../l"},
            {"tarball": "http://t", "name": "t"},
        ]);
        let reader = SpecReader::new(Map::new());
        let specs = entries.as_array().unwrap().iter();
        let specs: Vec<_> = specs.map(|entry| reader.spec(entry).unwrap()).collect();
        assert_eq!(hash(&specs), "f94f66f4df45314c165c6891d315cdcdb855dfb4");
    }
}
