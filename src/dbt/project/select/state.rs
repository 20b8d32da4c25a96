//! The `state:`, `result:` and `source_status:` methods, which read an earlier run's artifacts from `--state`.
//!
//! Nodes are compared as manifest entries, so the earlier manifest may come from dbt or from us.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use chrono::{DateTime, FixedOffset};
use itertools::Itertools;
use serde_json::Value as Json;

use super::method::NodeMatcher;
use crate::dbt::project::artifact::{self, MacroIndex};
use crate::dbt::project::config::canonical;
use crate::dbt::project::node::{Node, Resource};
use crate::dbt::project::{Manifest, files};
use crate::redact::without_credentials;

/// The sub-selectors of `state:modified`.
#[derive(Clone, Copy)]
enum Aspect {
    Body,
    Configs,
    PersistedDescriptions,
    Relation,
    Macros,
    Contract,
    /// What `state:modified` compares, and no sub-selector does.
    Rest,
}

const ASPECTS: [(&str, Aspect); 6] = [
    ("modified.body", Aspect::Body),
    ("modified.configs", Aspect::Configs),
    (
        "modified.persisted_descriptions",
        Aspect::PersistedDescriptions,
    ),
    ("modified.relation", Aspect::Relation),
    ("modified.macros", Aspect::Macros),
    ("modified.contract", Aspect::Contract),
];

const RELATION: [&str; 3] = ["database", "schema", "alias"];

/// The only settings that change what a data test finds.
const TEST_SETTINGS: [&str; 8] = [
    "severity",
    "where",
    "limit",
    "fail_calc",
    "warn_if",
    "error_if",
    "store_failures",
    "store_failures_as",
];

pub(super) struct PreviousState<'a> {
    manifest: &'a Manifest,
    dir: Option<PathBuf>,
    earlier: OnceCell<Result<Json, String>>,
}

impl<'a> PreviousState<'a> {
    /// As in dbt, a relative `dir` starts at the project.
    pub(super) fn new(manifest: &'a Manifest, dir: Option<&Path>) -> Self {
        Self {
            manifest,
            dir: dir.map(|dir| manifest.root.join(dir)),
            earlier: OnceCell::new(),
        }
    }

    fn read(&self, file: &str, section: &str) -> Result<Json, String> {
        let dir = self.dir.as_ref();
        let dir = dir.ok_or_else(|| {
            format!("pass --state with the folder that holds an earlier run's {file}")
        })?;
        self.read_in(dir, file, section)
    }

    /// Reads an artifact, which must have the key `section`.
    fn read_in(&self, dir: &Path, file: &str, section: &str) -> Result<Json, String> {
        let path = dir.join(file);
        let name = files::display(&path, &self.manifest.root);
        let text = files::read_text(&path, &name).map_err(|error| error.to_string())?;
        let document: Json = serde_json::from_str(&text).map_err(|error| {
            format!("{name} is damaged ({error}); copy it from the earlier run again")
        })?;
        match document.get(section) {
            Some(_) => Ok(document),
            None => Err(format!(
                "{name} has no `{section}`, so neither dbt nor accrete wrote it"
            )),
        }
    }

    /// `state:<value>`.
    pub(super) fn changes(&self, value: &str) -> Result<NodeMatcher<'_>, String> {
        let all = || {
            ASPECTS
                .iter()
                .map(|(_, it)| *it)
                .chain([Aspect::Rest])
                .collect()
        };
        let (aspects, is_negated): (Vec<Aspect>, bool) = match value {
            "new" | "old" => (Vec::new(), value == "old"),
            "modified" | "unmodified" => (all(), value == "unmodified"),
            _ => match ASPECTS.iter().find(|(name, _)| *name == value) {
                Some((_, aspect)) => (vec![*aspect], false),
                None => {
                    let names = ASPECTS.map(|(name, _)| name).join(", ");
                    return Err(format!(
                        "the choices are new, old, modified, unmodified, {names}"
                    ));
                }
            },
        };
        let earlier = self
            .earlier
            .get_or_init(|| self.read("manifest.json", "nodes").map(redacted));
        let earlier = earlier.as_ref().map_err(String::clone)?;
        let macros = MacroIndex::new(self.manifest);
        let changed_macros = changed_macros(&macros, earlier);
        Ok(Box::new(move |node| {
            let uses_changed_macro = || {
                macros
                    .of_node(node)
                    .iter()
                    .any(|id| changed_macros.contains(id))
            };
            let is_changed = match earlier[artifact::section(node.resource)].get(&node.unique_id) {
                None => match aspects.as_slice() {
                    [Aspect::Macros] => uses_changed_macro(),
                    // dbt counts a new source as new, but not as modified.
                    [_, _, ..] => node.resource != Resource::Source,
                    _ => true,
                },
                Some(_) if aspects.is_empty() => false,
                Some(old) => {
                    let mut new = artifact::node(self.manifest, node, None);
                    artifact::redact(&mut new);
                    aspects.iter().any(|aspect| match aspect {
                        Aspect::Macros => uses_changed_macro(),
                        _ => view(*aspect, node, old) != view(*aspect, node, &new),
                    })
                }
            };
            is_changed != is_negated
        }))
    }

    /// `result:<status>`.
    pub(super) fn results(&self, status: &str) -> Result<NodeMatcher<'static>, String> {
        let document = self.read("run_results.json", "results")?;
        let results = document["results"].as_array().into_iter().flatten();
        let ids: HashSet<String> = (results.filter(|result| result["status"] == status))
            .filter_map(|result| Some(result["unique_id"].as_str()?.to_owned()))
            .collect();
        Ok(Box::new(move |node| ids.contains(&node.unique_id)))
    }

    /// `source_status:fresher`: the sources with newer rows at the last check than at the earlier one.
    pub(super) fn fresher_sources(&self, value: &str) -> Result<NodeMatcher<'static>, String> {
        if value != "fresher" {
            return Err("the only source status is `fresher`".to_owned());
        }
        let earlier = load_times(&self.read("sources.json", "results")?);
        let current = (self.read_in(&self.manifest.target_dir, "sources.json", "results"))
            .map_err(|cause| format!("{cause}; run `accrete source freshness` first"))?;
        let current = load_times(&current);
        Ok(Box::new(move |node| {
            current.get(&node.unique_id) > earlier.get(&node.unique_id)
        }))
    }
}

/// Removes credentials from an earlier manifest, as we do from ours. dbt's may have them.
fn redacted(mut manifest: Json) -> Json {
    let sections = manifest.as_object_mut().into_iter().flatten();
    let sections = sections.filter_map(|(_, section)| section.as_object_mut());
    (sections.flatten()).for_each(|(_, entry)| artifact::redact(entry));
    manifest
}

fn load_times(document: &Json) -> HashMap<String, DateTime<FixedOffset>> {
    let time = |result: &Json| {
        let time = DateTime::parse_from_rfc3339(result["max_loaded_at"].as_str()?).ok()?;
        Some((result["unique_id"].as_str()?.to_owned(), time))
    };
    let results = document["results"].as_array().into_iter().flatten();
    results.filter_map(time).collect()
}

/// The ids of the macros that differ from the earlier ones, or that call such a macro.
fn changed_macros(macros: &MacroIndex, earlier: &Json) -> HashSet<String> {
    let (mut pending, mut callers) = (Vec::new(), HashMap::<String, Vec<String>>::new());
    for own in macros.all() {
        let (id, called) = (artifact::macro_id(own), macros.of_macro(own));
        let old = &earlier["macros"][&id];
        // A macro also changes if one that it called was deleted, since the call now resolves differently.
        let old_calls = old["depends_on"]["macros"].as_array().into_iter().flatten();
        let mut old_calls = old_calls.filter_map(Json::as_str);
        if code(&old["macro_sql"]) != without_credentials(own.text()).trim()
            || old_calls.any(|id| macros.is_gone(id))
        {
            pending.push(id.clone());
        }
        for callee in called {
            callers.entry(callee).or_default().push(id.clone());
        }
    }
    let mut changed = HashSet::new();
    while let Some(id) = pending.pop() {
        pending.extend(callers.remove(&id).unwrap_or_default());
        changed.insert(id);
    }
    changed
}

/// Normalizes code from a manifest, in which dbt keeps byte order marks and CRLFs.
fn code(value: &Json) -> String {
    let text = value.as_str().unwrap_or_default();
    text.trim_start_matches('\u{feff}')
        .trim()
        .replace("\r\n", "\n")
}

/// What `aspect` compares of the manifest's entry for `node`.
fn view(aspect: Aspect, node: &Node, entry: &Json) -> Vec<Json> {
    let fields = |keys: &[&str]| keys.iter().map(|key| entry[*key].clone()).collect();
    let of_columns = |keys: &[&str]| {
        let columns = entry["columns"].as_object().into_iter().flatten();
        let columns = columns.sorted_by_key(|(name, _)| *name);
        Json::from_iter(columns.flat_map(|(_, column)| keys.iter().map(|key| column[*key].clone())))
    };
    match (aspect, node.resource) {
        (Aspect::Body, Resource::Seed) => fields(&["checksum"]),
        (Aspect::Body, _) if node.generic_test().is_some() => Vec::new(),
        (Aspect::Body, _) => vec![code(&entry["raw_code"]).into()],
        (Aspect::Configs, _) => settings(node, entry),
        (Aspect::PersistedDescriptions, _) => {
            let persists = |key: &str| {
                node.config
                    .get("persist_docs")
                    .is_some_and(|it| it[key] == true)
            };
            let relation = persists("relation").then(|| entry["description"].clone());
            let columns = persists("columns").then(|| of_columns(&["name", "description"]));
            relation.into_iter().chain(columns).collect()
        }
        (Aspect::Relation, Resource::Source) => fields(&["database", "schema", "identifier"]),
        (Aspect::Relation, _) if node.generic_test().is_some() => Vec::new(),
        (Aspect::Relation, _) => (RELATION.iter())
            .map(|key| entry["unrendered_config"][*key].clone())
            .collect(),
        (Aspect::Contract, Resource::Model) if entry["contract"]["enforced"] == true => {
            vec![
                of_columns(&["name", "data_type", "constraints"]),
                entry["constraints"].clone(),
            ]
        }
        (Aspect::Rest, Resource::Model) => fields(&["fqn", "latest_version", "access"]),
        (Aspect::Rest, Resource::Source) => {
            let ages = ["warn_after", "error_after"].map(|key| &entry["freshness"][key]);
            let limits = ages
                .into_iter()
                .flat_map(|age| [&age["count"], &age["period"]]);
            let rest = [
                &entry["fqn"],
                &entry["loaded_at_field"],
                &entry["freshness"]["filter"],
            ];
            limits.chain(rest).cloned().collect()
        }
        (Aspect::Rest, Resource::Exposure) => {
            let mut seen: Vec<Json> = fields(&[
                "fqn",
                "type",
                "owner",
                "maturity",
                "url",
                "description",
                "label",
            ]);
            seen.push(unordered(&entry["depends_on"]["nodes"]));
            seen
        }
        (Aspect::Rest, Resource::UnitTest) => {
            let given = entry["given"].as_array().into_iter().flatten();
            (given.chain([&entry["expect"]]))
                .flat_map(|fixture| [fixture["input"].clone(), unordered(&fixture["rows"])])
                .chain([entry["overrides"].clone()])
                .collect()
        }
        (Aspect::Rest, resource) if resource.is_semantic() => fields(&[
            "fqn",
            "description",
            "label",
            "type",
            "type_params",
            "filter",
            "model",
            "entities",
            "measures",
            "dimensions",
            "query_params",
        ]),
        (Aspect::Rest, _) => fields(&["fqn"]),
        _ => Vec::new(),
    }
}

/// A node's unrendered settings, so that those which depend on the target compare equal.
fn settings(node: &Node, entry: &Json) -> Vec<Json> {
    let counts = |key: &str| match node.resource {
        Resource::Test => TEST_SETTINGS.contains(&key),
        Resource::Exposure => false,
        Resource::Source => !matches!(
            key,
            "tags" | "meta" | "freshness" | "loaded_at_field" | "loaded_at_query"
        ),
        _ => {
            !RELATION.contains(&key) && !matches!(key, "tags" | "group" | "pre_hook" | "post_hook")
        }
    };
    let written = entry["unrendered_config"].as_object().into_iter().flatten();
    let written = written.map(|(key, value)| (canonical(key), value.clone()));
    let written = written.filter(|(key, value)| counts(key) && !value.is_null());
    let mut settings = vec![Json::Object(written.collect())];
    // These accumulate over all config levels, so the unrendered value of the last level could hide a change.
    match node.resource {
        Resource::Source => settings.push(entry["meta"].clone()),
        _ => settings.extend(["pre-hook", "post-hook"].map(|key| entry["config"][key].clone())),
    }
    settings
}

fn unordered(value: &Json) -> Json {
    match value {
        Json::Array(items) => items.iter().map(Json::to_string).sorted().collect(),
        other => code(other).into(),
    }
}
