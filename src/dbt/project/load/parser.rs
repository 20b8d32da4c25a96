//! Renders a node's template once, with `execute` false, to learn its config and what it reads.

use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::{Value as Json, json};

use super::package::Package;
use crate::TableName;
use crate::dbt::project::config::Config;
use crate::dbt::project::error_location;
use crate::dbt::project::files::ProjectFile;
use crate::dbt::project::graph::Disabled;
use crate::dbt::project::naming::{Named, Naming};
use crate::dbt::project::node::{ManifestFields, Node, NodeKind, Resource};
use crate::dbt::template::{
    Dependency, Host, Map, ModelScope, Relation, Scope, TemplateError, nearest,
};
use crate::error::{Error, Result};
use crate::sql::quote;

/// Reads the nodes of the root project or of one package.
pub(super) struct NodeParser<'a> {
    pub(super) root: &'a Path,
    /// The root project.
    pub(super) project: &'a Package,
    pub(super) package: &'a Package,
    /// What the package's templates see.
    pub(super) scope: &'a Scope,
    pub(super) naming: &'a Naming<'a>,
}

/// The nodes read so far, whose dependencies are still names.
#[derive(Default)]
pub(super) struct ParsedNodes {
    pub(super) nodes: Vec<Node>,
    pub(super) disabled: Vec<Disabled>,
    pub(super) warnings: Vec<String>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ParseOptions<'a> {
    pub(super) version: Option<&'a str>,
    /// Settings that override the template's `config()`.
    pub(super) settings: Option<&'a Map>,
    /// Skip rendering: the template is known to set no config, and the caller adds its dependencies.
    pub(super) skips_render: bool,
}

/// What a template called while it was parsed.
#[derive(Default)]
pub(super) struct RecordedCalls {
    config: Config,
    is_configured: bool,
    pub(super) dependencies: Vec<Dependency>,
    /// The ids of the macros that it called directly.
    pub(super) macros: Vec<String>,
    warnings: Vec<String>,
    missing_var: Option<String>,
    pub(super) error: Option<TemplateError>,
}

/// Records a template's calls. Table names are not known yet, so `ref` and `source` return unqualified names. Those
/// still resolve later, which matters if they end up in a config.
struct Recorder {
    this: Relation,
    model: Json,
    recorded: Mutex<RecordedCalls>,
}

impl Host for Recorder {
    fn relation(&self, dependency: Dependency) -> Result<Relation, String> {
        let identifier = match &dependency {
            Dependency::Model {
                name,
                version: Some(version),
                ..
            } => format!("{name}_v{}", version.replace('.', "_")),
            other => other.name().to_owned(),
        };
        let sql = match &dependency {
            Dependency::Model { .. } => quote(&identifier),
            Dependency::Source { source, table } => format!("{}.{}", quote(source), quote(table)),
        };
        self.recorded.lock().dependencies.push(dependency);
        Ok(Relation {
            identifier,
            sql,
            ..self.this.clone()
        })
    }

    fn configure(&self, settings: Map) {
        let mut recorded = self.recorded.lock();
        recorded.config.apply(&settings);
        recorded.is_configured = true;
    }

    fn setting(&self, key: &str) -> Option<Json> {
        self.recorded.lock().config.get(key).cloned()
    }

    fn missing_var(&self, message: String) {
        self.recorded.lock().missing_var.get_or_insert(message);
    }

    fn called(&self, package: &str, name: &str) {
        let (id, mut recorded) = (format!("macro.{package}.{name}"), self.recorded.lock());
        if !recorded.macros.contains(&id) {
            recorded.macros.push(id);
        }
    }

    fn warn(&self, message: String) {
        let warnings = &mut self.recorded.lock().warnings;
        if !warnings.contains(&message) {
            warnings.push(message);
        }
    }

    fn model(&self) -> Json {
        self.model.clone()
    }
}

impl NodeParser<'_> {
    pub(super) fn is_root(&self) -> bool {
        self.package.name == self.project.name
    }

    /// An error at the line of `file` that the names in `trail` lead to.
    pub(super) fn fail(&self, file: &str, trail: &[&str], cause: impl std::fmt::Display) -> Error {
        error_location::at_names(self.root, file, trail, cause)
    }

    /// An error in `node`. It names the node if the file may define several.
    pub(super) fn fail_node(&self, node: &Node, cause: String) -> Error {
        let is_yaml = node.path.ends_with(".yml") || node.path.ends_with(".yaml");
        let is_whole_file = !is_yaml && node.resource != Resource::Snapshot;
        if is_whole_file {
            return self.fail(&node.path, &[], cause);
        }
        let key = cause.split('`').nth(1).filter(|_| cause.starts_with('`'));
        let trail = [node.name.as_str(), key.unwrap_or_default()];
        let kind = node.resource.name().replace('_', " ");
        self.fail(
            &node.path,
            &trail,
            format!("{kind} `{}`: {cause}", node.name),
        )
    }

    /// A new node with the settings from `dbt_project.yml`. `below` is the end of its fqn, after the file's folders.
    /// The caller sets its `kind`.
    pub(super) fn node(&self, resource: Resource, file: &ProjectFile, below: &[&str]) -> Node {
        let (package, name) = (
            &self.package.name,
            below.last().copied().unwrap_or_default(),
        );
        let folders = [package].into_iter().chain(&file.folders).cloned();
        let mut node = Node {
            unique_id: format!("{}.{package}.{name}", resource.name()),
            name: name.to_owned(),
            resource,
            package: package.clone(),
            fqn: (folders.chain(below.iter().map(|part| (*part).to_owned()))).collect(),
            path: file.path.clone(),
            original_file_path: file.package_path.clone(),
            relative_path: file.relative_path(),
            code: String::new(),
            tags: Vec::new(),
            config: Config::default(),
            description: String::new(),
            columns: Vec::new(),
            parents: Vec::new(),
            fault: None,
            warnings: Vec::new(),
            template_warnings: Vec::new(),
            kind: NodeKind::Analysis,
            dependencies: Vec::new(),
            written: ManifestFields::default(),
        };
        (self.package).configure(resource, &node.fqn, &mut node.config);
        node
    }

    /// Applies the root project's settings to a package's node, since they override all others. Returns whether the
    /// node is enabled.
    pub(super) fn finish_config(&self, node: &mut Node, found: &mut ParsedNodes) -> Result<bool> {
        if !self.is_root() {
            (self.project).configure(node.resource, &node.fqn, &mut node.config);
        }
        let enabled = node.config.flag("enabled");
        if enabled.map_err(|cause| self.fail_node(node, cause))? == Some(false) {
            let own_parts = 1 + usize::from(node.resource == Resource::Source);
            found.disabled.push(Disabled {
                resource: node.resource,
                name: match node.fqn.get(node.fqn.len().saturating_sub(own_parts)..) {
                    Some([source, table]) => format!("{source}.{table}"),
                    _ => node.name.clone(),
                },
                fqn: node.fqn.clone(),
                path: node.path.clone(),
            });
            return Ok(false);
        }
        let tags = node.config.texts("tags");
        let tags = tags.map_err(|cause| self.fail_node(node, cause))?;
        node.tags = (node.tags.drain(..).chain(tags)).unique().collect();
        Ok(true)
    }

    /// Renders the node's code, finishes its config and returns its table. `None` if it is disabled.
    pub(super) fn parse(
        &self,
        node: &mut Node,
        finish: ParseOptions,
        found: &mut ParsedNodes,
    ) -> Result<Option<TableName>> {
        let inherited = node.config.clone();
        let mut this = None;
        loop {
            let mut recorded = match finish.skips_render {
                true => RecordedCalls::default(),
                false => self.record(node, &node.code, this.as_ref()),
            };
            if recorded.is_configured {
                node.config = std::mem::take(&mut recorded.config);
            }
            if let Some(settings) = finish.settings {
                node.config.apply(settings);
            }
            if !self.finish_config(node, found)? {
                return Ok(None);
            }
            let table = self.table(node, finish.version)?;
            // A config may use `this`, which itself depends on the config. If the guess was wrong, render again.
            if this.is_none()
                && recorded.is_configured
                && node.resource.is_refable()
                && self.guess(node).is_none_or(|guess| guess != table)
                && (self.naming.templates).uses("this", &node.code, self.scope)
            {
                (node.config, this) = (inherited.clone(), Some(table));
                continue;
            }
            node.dependencies.append(&mut recorded.dependencies);
            node.written.macros.append(&mut recorded.macros);
            node.template_warnings = recorded.warnings;
            node.fault = match (recorded.error, recorded.missing_var) {
                (Some(error), _) if error.is_fatal => return Err(error.into()),
                // A missing var reads as none, which probably caused the error.
                (Some(_), Some(missing)) => Some(self.fail_node(node, missing).to_string()),
                (Some(error), None) => Some(Error::from(error).to_string()),
                (None, _) => None,
            };
            return Ok(Some(table));
        }
    }

    fn table(&self, node: &Node, version: Option<&str>) -> Result<TableName> {
        self.naming.table(&Named {
            resource_type: node.resource.name(),
            // A test's name is free text, and may hold slashes.
            name: &match node.resource {
                Resource::Test => node.name.replace(['/', '\\'], "_"),
                _ => node.name.clone(),
            },
            fqn: &node.fqn,
            path: &node.path,
            config: &node.config,
            version,
        })
    }

    /// The node's table under the default database, schema and alias.
    fn guess(&self, node: &Node) -> Option<TableName> {
        let target = self.naming.target;
        TableName::new(&target.database, &target.schema, &node.name).ok()
    }

    /// Renders `text` for `node`, and records its calls. `this` is the node's table, if known.
    pub(super) fn record(
        &self,
        node: &Node,
        text: &str,
        this: Option<&TableName>,
    ) -> RecordedCalls {
        if !text.contains('{') {
            return RecordedCalls::default();
        }
        let this = this.cloned().or_else(|| self.guess(node));
        let recorder = Arc::new(Recorder {
            this: this.as_ref().map(Relation::of).unwrap_or_default(),
            model: json!({
                "name": node.name,
                "unique_id": node.unique_id,
                "resource_type": node.resource.name(),
                "package_name": node.package,
                "fqn": node.fqn,
                "path": node.relative_path,
                "original_file_path": node.original_file_path,
                "description": node.description,
                "tags": [],
                "meta": {},
                "columns": {},
                "refs": [],
                "sources": [],
                "depends_on": {"nodes": [], "macros": []},
            }),
            recorded: Mutex::new(RecordedCalls {
                config: node.config.clone(),
                ..RecordedCalls::default()
            }),
        });
        let scope = self.scope.clone().with_model(ModelScope {
            host: recorder.clone(),
            this: Some(recorder.this.clone()),
            has_batches: true,
            batch: None,
            execute: false,
            is_incremental: false,
            full_refresh: false,
        });
        let templates = self.naming.templates;
        // Only the node's own code has the line numbers of its file.
        let error = match text == node.code {
            true => templates.render(&node.path, text, &scope).err(),
            false => templates.render_setting(&node.path, text, &scope).err(),
        };
        let recorded = std::mem::take(&mut *recorder.recorded.lock());
        RecordedCalls { error, ..recorded }
    }

    /// The node that YAML names as `ref('model')` or `source('source', 'table')`.
    pub(super) fn reference(&self, node: &Node, text: &str) -> Result<Dependency, String> {
        let call = text.trim().trim_start_matches("{{").trim_end_matches("}}");
        let recorded = self.record(node, &format!("{{{{ {call} }}}}"), None);
        let named = recorded.dependencies.into_iter().exactly_one().ok();
        named
            .filter(|_| recorded.error.is_none())
            .ok_or_else(|| format!("`{text}` must be ref('model') or source('source', 'table')"))
    }
}

/// Warns of each config key that looks like a typo of one in `known`. Other keys are allowed, since macros may read
/// them.
pub(super) fn warn_of_typos(node: &mut Node, known: &[&str]) {
    for (key, value) in node.config.entries() {
        if !value.is_null()
            && !known.contains(&key.as_str())
            && let Some(meant) = nearest(key, known.iter().copied())
        {
            let warning =
                format!("`{key}` is not a config and has no effect; did you mean `{meant}`?");
            node.warnings.push(warning);
        }
    }
}
