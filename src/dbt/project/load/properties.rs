//! Properties files: the YAML files that describe models, sources, tests and more.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::columns::{self, DeclaredTest};
use super::parser::NodeParser;
use super::versions;
use crate::dbt::project::config::{Config, canonical};
use crate::dbt::project::files::ProjectFile;
use crate::dbt::project::node::{Column, ModelVersion, Node, Resource};
use crate::dbt::project::{config_keys, yaml};
use crate::dbt::template::{Map, nearest};
use crate::error::Result;

/// The lists whose entries describe a node that is defined in another file.
const DESCRIBED: [(&str, Resource); 6] = [
    ("models", Resource::Model),
    ("seeds", Resource::Seed),
    ("snapshots", Resource::Snapshot),
    ("analyses", Resource::Analysis),
    ("data_tests", Resource::Test),
    ("tests", Resource::Test),
];

/// The lists whose entries define something themselves.
const DEFINED: [&str; 4] = ["sources", "unit_tests", "exposures", "groups"];

/// Settings that older projects write next to `config:` instead of under it.
const BESIDE_CONFIG: [&str; 6] = ["meta", "tags", "docs", "group", "access", "contract"];

/// Keys whose Jinja is rendered later, or is the semantic layer's own.
const UNRENDERED: [&str; 9] = [
    "tests",
    "data_tests",
    "pre_hook",
    "post_hook",
    "sql_header",
    "loaded_at_query",
    "metrics",
    "semantic_model",
    "derived_semantics",
];

/// An entry of a list such as `models:`, rendered.
#[derive(Clone)]
pub(super) struct YamlEntry<'a> {
    pub(super) file: &'a ProjectFile,
    pub(super) name: String,
    pub(super) fields: Map,
}

/// What a properties file says about one node, or one version of a model. dbt calls this a patch.
pub(super) struct NodePatch<'a> {
    /// The entry, without its columns and tests.
    pub(super) entry: YamlEntry<'a>,
    pub(super) version: Option<ModelVersion>,
    pub(super) config: Map,
    pub(super) columns: Vec<Column>,
    pub(super) tests: Vec<DeclaredTest>,
}

/// A node's resource type, and the stem of its file or a snapshot's name.
pub(super) type PatchKey = (Resource, String);

/// All properties files of one package.
#[derive(Default)]
pub(super) struct Properties<'a> {
    pub(super) described: IndexMap<PatchKey, NodePatch<'a>>,
    pub(super) sources: Vec<YamlEntry<'a>>,
    pub(super) unit_tests: Vec<YamlEntry<'a>>,
    pub(super) exposures: Vec<YamlEntry<'a>>,
    pub(super) groups: Vec<YamlEntry<'a>>,
    pub(super) semantic: Vec<(Resource, YamlEntry<'a>)>,
}

impl NodePatch<'_> {
    pub(super) fn apply_to(&self, node: &mut Node) {
        let YamlEntry { file, fields, .. } = &self.entry;
        node.config.apply(&self.config);
        node.description = description(fields);
        node.columns = self.columns.clone();
        node.written.patch_path = Some(file.package_path.clone());
        node.written.entry = fields.clone();
    }
}

impl<'a> NodeParser<'a> {
    pub(super) fn properties(&self, warnings: &mut Vec<String>) -> Result<Properties<'a>> {
        let mut properties = Properties::default();
        let stems = self.package.node_stems();
        for file in self.package.properties_files() {
            let mut document = yaml::parse_public(&file.read()?, &file.path, warnings)?;
            self.warn_of_typos(file, &document, warnings);
            for (key, resource) in DESCRIBED {
                for entry in self.entries(file, &mut document, key, warnings)? {
                    self.warn_of_misplaced(&entry, resource, warnings);
                    let name = entry.name.clone();
                    let fail = |cause: String| self.fail_entry(file, resource.name(), &name, cause);
                    for (stem, version, entry) in versions::expand(entry, &stems).map_err(fail)? {
                        let described = describe(entry, version).map_err(fail)?;
                        if let Some(first) =
                            properties.described.insert((resource, stem), described)
                        {
                            let first = &first.entry.file.path;
                            return Err(fail(format!(
                                "it is also described in {first}; keep one entry"
                            )));
                        }
                    }
                }
            }
            let lists = [
                &mut properties.sources,
                &mut properties.unit_tests,
                &mut properties.exposures,
                &mut properties.groups,
            ];
            for (key, list) in DEFINED.into_iter().zip(lists) {
                list.extend(self.entries(file, &mut document, key, warnings)?);
            }
            (properties.semantic).extend(self.semantic_entries(file, &mut document, warnings));
        }
        Ok(properties)
    }

    /// An error in the entry `name`, at the key that `cause` quotes first.
    pub(super) fn fail_entry(
        &self,
        file: &ProjectFile,
        kind: &str,
        name: &str,
        cause: String,
    ) -> crate::Error {
        let trail = [name, cause.split('`').nth(1).unwrap_or_default()];
        self.fail(&file.path, &trail, format!("{kind} `{name}`: {cause}"))
    }

    /// Takes the list `key` out of `document`.
    fn entries(
        &self,
        file: &'a ProjectFile,
        document: &mut Map,
        key: &str,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<YamlEntry<'a>>> {
        let listed =
            take_named(document, key).map_err(|cause| self.fail(&file.path, &[], cause))?;
        let mut entries = Vec::with_capacity(listed.len());
        for (name, mut fields) in listed {
            let mut problems = Vec::new();
            let rendered = self.render_fields(&mut fields, &mut problems);
            let fail = |cause| self.fail_entry(file, "the entry", &name, cause);
            rendered.map_err(fail)?;
            warnings.extend(
                problems
                    .into_iter()
                    .map(|problem| fail(problem).to_string()),
            );
            let name = yaml::field(&fields, "name", yaml::text).map_err(fail)?;
            entries.push(YamlEntry {
                file,
                name: name.unwrap_or_default(),
                fields,
            });
        }
        Ok(entries)
    }

    /// A description changes no rows, so failing to render one is only a warning.
    fn render_fields(&self, fields: &mut Map, problems: &mut Vec<String>) -> Result<(), String> {
        let blocks = self.doc_blocks(fields.get("description"));
        if !blocks.is_empty() {
            fields.insert("doc_blocks".to_owned(), blocks.into());
        }
        for (key, value) in fields {
            let may_hold_jinja = yaml::any_string(value, |text| text.contains('{'));
            if !may_hold_jinja || UNRENDERED.contains(&canonical(key).as_str()) {
                continue;
            }
            match (key.as_str(), value) {
                ("config", Json::Object(fields)) => self.render_fields(fields, problems)?,
                ("columns" | "tables" | "versions", Json::Array(entries)) => {
                    for fields in entries.iter_mut().filter_map(Json::as_object_mut) {
                        self.render_fields(fields, problems)?;
                    }
                }
                (key, value) => match self.naming.templates.render_value(value, self.scope) {
                    Ok(rendered) => *value = rendered,
                    Err(cause) if key == "description" => {
                        problems.push(format!("in `{key}`: {cause}"))
                    }
                    Err(cause) => return Err(format!("in `{key}`: {cause}")),
                },
            }
        }
        Ok(())
    }

    /// The ids of the docs blocks that a description names.
    fn doc_blocks(&self, description: Option<&Json>) -> Vec<String> {
        let text = description.and_then(Json::as_str).unwrap_or_default();
        let id = |call: &str| {
            let names: Vec<_> = call
                .split(')')
                .next()?
                .split(['\'', '"'])
                .skip(1)
                .step_by(2)
                .collect();
            let (name, package) = names.split_last()?;
            let nearest = [self.package.name.as_str(), &self.project.name];
            let packages = if package.is_empty() {
                &nearest[..]
            } else {
                package
            };
            let block = self.naming.templates.macros().doc(packages, name)?;
            Some(format!("doc.{}.{name}", block.package))
        };
        text.split("doc(").skip(1).filter_map(id).collect()
    }

    fn warn_of_typos(&self, file: &ProjectFile, document: &Map, warnings: &mut Vec<String>) {
        let lists = || DESCRIBED.iter().map(|(key, _)| *key).chain(DEFINED);
        for key in document.keys() {
            if let Some(meant) = nearest(key, lists()).filter(|meant| meant != key) {
                let cause = format!(
                    "`{key}` is not a known key and has no effect; did you mean `{meant}`?"
                );
                warnings.push(self.fail(&file.path, &[], cause).to_string());
            }
        }
    }

    fn warn_of_misplaced(&self, entry: &YamlEntry, resource: Resource, warnings: &mut Vec<String>) {
        let YamlEntry { file, name, fields } = entry;
        let mut warn = |cause: String| {
            warnings.push(self.fail(&file.path, &[name], cause).to_string());
        };
        for key in fields.keys() {
            if !BESIDE_CONFIG.contains(&key.as_str()) && config_keys::is_significant(key, resource)
            {
                warn(format!(
                    "`{key}` has no effect on `{name}`; settings belong under `config:`"
                ));
            }
        }
        let columns = fields.get("columns").and_then(Json::as_array);
        let columns = columns.into_iter().flatten().filter_map(Json::as_object);
        for key in [fields].into_iter().chain(columns).flat_map(Map::keys) {
            let known = ["config", "columns", "tests", "data_tests", "constraints"];
            if !matches!(key.as_str(), "name" | "description" | "data_type")
                && !known.contains(&key.as_str())
                && let Some(meant) = nearest(key, known)
            {
                warn(format!(
                    "`{key}` has no effect on `{name}`; did you mean `{meant}`?"
                ));
            }
        }
    }
}

fn describe(
    mut entry: YamlEntry<'_>,
    version: Option<ModelVersion>,
) -> Result<NodePatch<'_>, String> {
    let config = settings(&entry.fields)?;
    let (columns, tests) = columns::take(&mut entry.fields)?;
    Ok(NodePatch {
        entry,
        version,
        config,
        columns,
        tests,
    })
}

/// Takes a list such as `models:` or `tables:` out of `parent`, each entry with its name.
pub(super) fn take_named(parent: &mut Map, key: &str) -> Result<Vec<(String, Map)>, String> {
    let shape = || format!("`{key}` must be a list of entries that each start with `- name: ...`");
    let entries = match parent.remove(key) {
        None | Some(Json::Null) => return Ok(Vec::new()),
        Some(Json::Array(entries)) => entries,
        Some(_) => return Err(shape()),
    };
    let named = |entry: Json| match (yaml::text(entry.get("name")), entry) {
        (Ok(Some(name)), Json::Object(fields)) => Ok((name, fields)),
        (Err(_), entry) if entry["name"].is_boolean() => Err(format!(
            "`{key}` has a name such as on, off, yes or no, which YAML reads as a boolean; put it in quotes"
        )),
        _ => Err(shape()),
    };
    entries.into_iter().map(named).collect()
}

/// An entry's `config`, merged over the settings written next to it.
pub(super) fn settings(fields: &Map) -> Result<Map, String> {
    let beside: Map = (fields.iter())
        .filter(|(key, value)| BESIDE_CONFIG.contains(&key.as_str()) && !value.is_null())
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let inside = yaml::field(fields, "config", yaml::mapping)?;
    if beside.is_empty() {
        return Ok(inside);
    }
    let mut config = Config::from(&beside);
    config.apply(&inside);
    Ok(config.entries().clone())
}

pub(super) fn description(fields: &Map) -> String {
    let text = yaml::text(fields.get("description"));
    text.ok().flatten().unwrap_or_default()
}
