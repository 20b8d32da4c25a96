//! The YAML files beside the models.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::config::Config;
use super::files::ProjectFile;
use super::node::Resource;
use super::suggest::nearest;
use super::{config_keys, yaml};
use crate::error::{Error, Result};
use crate::template::{Map, Scope, Templates};

/// What a properties file says of one model or snapshot.
pub(super) struct ModelProperties {
    pub(super) file: String,
    pub(super) folders: Vec<String>,
    pub(super) config: Map,
    /// What a snapshot that is defined here selects.
    pub(super) relation: Option<String>,
}

/// An entry of `sources:`, not yet rendered.
pub(super) struct SourceEntry {
    pub(super) file: String,
    pub(super) folders: Vec<String>,
    pub(super) entry: Map,
}

/// All properties files of a project.
#[derive(Default)]
pub(super) struct Properties {
    pub(super) models: IndexMap<String, ModelProperties>,
    pub(super) sources: Vec<SourceEntry>,
    pub(super) snapshots: IndexMap<String, ModelProperties>,
    /// Versioned models and the models that hold their versions, with the files that say so.
    pub(super) versioned: IndexMap<String, String>,
    pub(super) tests: usize,
}

impl Properties {
    pub(super) fn add_file(
        &mut self,
        file: &ProjectFile,
        templates: &Templates,
        scope: &Scope,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let path = &file.path;
        let fail = |cause: String| Error::file(path, cause);
        let document = yaml::parse(&file.read()?, path)?;
        for key in document.keys() {
            if let Some(meant) =
                nearest(key, ["models", "snapshots", "sources"]).filter(|meant| meant != key)
            {
                return Err(fail(format!(
                    "`{key}` is not a known key; did you mean `{meant}`?"
                )));
            }
        }
        self.tests += document
            .iter()
            .map(|(key, value)| count_tests(key, value))
            .sum::<usize>();
        for resource in [Resource::Model, Resource::Snapshot] {
            let kind = resource.name();
            for (name, entry) in named_entries(&document, &format!("{kind}s")).map_err(fail)? {
                for key in entry.keys() {
                    let is_misplaced = key != "tags" && config_keys::is_significant(key, resource);
                    if is_misplaced || (key != "config" && nearest(key, ["config"]).is_some()) {
                        warnings.push(format!(
                            "{path}: `{key}` has no effect on `{name}`; settings belong under `config:`"
                        ));
                    }
                }
                self.note_versions(&name, &entry, path);
                let within = |cause| fail(format!("{kind} `{name}`: {cause}"));
                let properties = ModelProperties {
                    file: path.clone(),
                    folders: file.folders.clone(),
                    config: settings(&entry, templates, scope)
                        .map_err(within)?
                        .entries()
                        .clone(),
                    relation: yaml::field(&entry, "relation", yaml::text).map_err(within)?,
                };
                let described = match resource {
                    Resource::Model => &mut self.models,
                    Resource::Snapshot => &mut self.snapshots,
                };
                if let Some(first) = described.insert(name.clone(), properties) {
                    return Err(fail(format!(
                        "the {kind} `{name}` is also described in {}; keep one entry",
                        first.file
                    )));
                }
            }
        }
        for (_, entry) in named_entries(&document, "sources").map_err(fail)? {
            self.sources.push(SourceEntry {
                file: path.clone(),
                folders: file.folders.clone(),
                entry,
            });
        }
        Ok(())
    }

    pub(super) fn of(&self, resource: Resource) -> &IndexMap<String, ModelProperties> {
        match resource {
            Resource::Model => &self.models,
            Resource::Snapshot => &self.snapshots,
        }
    }

    fn note_versions(&mut self, name: &str, entry: &Map, path: &str) {
        for version in entry
            .get("versions")
            .and_then(Json::as_array)
            .into_iter()
            .flatten()
        {
            let text = |key| yaml::text(version.get(key)).ok().flatten();
            let holder = text("defined_in")
                .unwrap_or_else(|| format!("{name}_v{}", text("v").unwrap_or_default()));
            self.versioned.insert(name.to_owned(), path.to_owned());
            self.versioned.insert(holder, path.to_owned());
        }
    }
}

/// The entries of a list such as `models:` or `tables:`, each with its name.
pub(super) fn named_entries(parent: &Map, key: &str) -> Result<Vec<(String, Map)>, String> {
    let shape = || format!("`{key}` must be a list of entries that each start with `- name: ...`");
    let entries = match parent.get(key) {
        None | Some(Json::Null) => return Ok(Vec::new()),
        Some(Json::Array(entries)) => entries,
        Some(_) => return Err(shape()),
    };
    let named = |entry: &Json| {
        let name = yaml::text(entry.get("name")).ok()??;
        Some((name, entry.as_object()?.clone()))
    };
    entries
        .iter()
        .map(|entry| named(entry).ok_or_else(shape))
        .collect()
}

/// An entry's `config`, rendered, over the `meta` and `tags` that may also stand beside it.
pub(super) fn settings(
    entry: &Map,
    templates: &Templates,
    scope: &Scope,
) -> Result<Config, String> {
    let beside: Map = (entry.iter())
        .filter(|(key, _)| matches!(key.as_str(), "meta" | "tags"))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let mut config = Config::from(&Config::render(&beside, templates, scope)?);
    let inside = yaml::field(entry, "config", yaml::mapping)?;
    config.apply(&Config::render(&inside, templates, scope)?);
    Ok(config)
}

fn count_tests(key: &str, value: &Json) -> usize {
    match (key, value) {
        ("tests" | "data_tests" | "unit_tests", Json::Array(tests)) => tests.len(),
        (
            "models" | "seeds" | "snapshots" | "sources" | "tables" | "columns",
            Json::Array(entries),
        ) => {
            let fields = entries.iter().filter_map(Json::as_object).flatten();
            fields.map(|(key, value)| count_tests(key, value)).sum()
        }
        _ => 0,
    }
}
