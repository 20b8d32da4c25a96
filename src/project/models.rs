//! Parses a model or snapshot: renders it once, with `execute` false, to learn its config and what it reads.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::config::{Config, ConfigTree};
use super::drafts::Draft;
use super::materialization::Materialization;
use super::naming::{self, Naming, quote};
use super::node::{ModelNode, Node, NodeKind, Resource};
use super::project_file::FILE;
use super::properties::Properties;
use super::suggest::did_you_mean;
use crate::TableName;
use crate::error::{Error, Result};
use crate::template::{Dependency, Host, Map, ModelScope, Relation, TemplateError};

/// A model whose dependencies are still names.
pub(super) struct ParsedModel {
    pub(super) node: Node,
    pub(super) dependencies: Vec<Dependency>,
}

#[derive(Default)]
struct Findings {
    config: Config,
    dependencies: Vec<Dependency>,
    missing_var: Option<String>,
}

/// Notes what a template asks for. Tables have no names yet, so `ref` and `source` give the short
/// names that the project's definitions resolve too; they are used if they end up in a config.
struct Recorder {
    this: Relation,
    findings: Mutex<Findings>,
}

impl Host for Recorder {
    fn relation(&self, dependency: Dependency) -> Result<Relation, String> {
        let (identifier, sql) = match &dependency {
            Dependency::Model { name, .. } => (name.clone(), quote(name)),
            Dependency::Source { source, table } => {
                (table.clone(), format!("{}.{}", quote(source), quote(table)))
            }
        };
        self.findings.lock().dependencies.push(dependency);
        Ok(Relation {
            identifier,
            sql,
            ..self.this.clone()
        })
    }

    fn configure(&self, settings: Map) {
        self.findings.lock().config.apply(&settings);
    }

    fn setting(&self, key: &str) -> Option<Json> {
        self.findings.lock().config.get(key).cloned()
    }

    fn missing_var(&self, message: String) {
        self.findings.lock().missing_var.get_or_insert(message);
    }
}

/// Parses the models of one project, or its snapshots.
pub(super) struct ModelParser<'a> {
    pub(super) project: &'a str,
    pub(super) resource: Resource,
    pub(super) tree: &'a ConfigTree,
    pub(super) properties: &'a Properties,
    pub(super) naming: &'a Naming<'a>,
}

impl ModelParser<'_> {
    /// `None` if it is disabled.
    pub(super) fn parse(&self, draft: &Draft) -> Result<Option<ParsedModel>> {
        let Draft {
            name, path, fqn, ..
        } = draft;
        let is_snapshot = self.resource == Resource::Snapshot;
        let fail = |cause: String| match self.resource {
            Resource::Model => Error::file(path, cause),
            Resource::Snapshot => Error::file(path, format!("snapshot `{name}`: {cause}")),
        };
        let mut inherited = self.tree.config(fqn);
        if is_snapshot {
            inherited.apply(&Map::from_iter([(
                "materialized".to_owned(),
                Json::from("snapshot"),
            )]));
        }
        if let Some(properties) = self.properties.of(self.resource).get(name) {
            inherited.apply(&properties.config);
        }
        let template = draft.template.clone().unwrap_or_default();

        let guess = self.naming.table(self.resource, fqn, path, &inherited)?;
        let (mut findings, mut error) = self.record(draft, &inherited, &guess);
        let mut table = self
            .naming
            .table(self.resource, fqn, path, &findings.config)?;
        if table != guess {
            // The model renamed itself, and its config may mention `this`.
            (findings, error) = self.record(draft, &inherited, &table);
        }
        let config = findings.config;
        if config.flag("enabled").map_err(fail)? == Some(false) {
            return Ok(None);
        }

        let mut warnings = Vec::new();
        let materialization = match (error, findings.missing_var) {
            (Some(error), _) if error.is_fatal => return Err(error.into()),
            // The none that stood in for the var is the likely cause.
            (Some(_), Some(missing)) => Err(fail(missing)),
            (Some(error), None) => Err(Error::from(error)),
            _ if draft.template.is_none() => Err(fail(
                "Python models are not supported; write it in SQL".to_owned(),
            )),
            _ if self.properties.versioned.contains_key(name) => {
                Err(fail("model `versions` are not supported yet".to_owned()))
            }
            _ => Materialization::new(
                self.resource,
                &config,
                &template,
                self.naming,
                &mut warnings,
            )
            .map_err(fail),
        };
        if matches!(materialization, Ok(Materialization::Ephemeral)) {
            // It has no table, so it must neither clash with one nor hide one.
            table = TableName::new(
                table.database(),
                table.schema(),
                &format!("__dbt__cte__{name}"),
            )?;
        }
        let is_stored = match &materialization {
            Ok(materialization) => matches!(materialization, Materialization::Stored(_)),
            Err(_) => {
                is_snapshot
                    || matches!(config.text("materialized"), Ok(Some(kind)) if kind == "table" || kind == "incremental")
            }
        };
        let node = Node {
            unique_id: format!("{}.{}.{name}", self.resource.name(), self.project),
            name: name.clone(),
            fqn: fqn.clone(),
            path: path.clone(),
            tags: config.texts("tags").map_err(fail)?,
            config,
            parents: Vec::new(),
            kind: NodeKind::Model(ModelNode {
                resource: self.resource,
                table,
                template,
                is_stored,
                materialization: materialization.map_err(|error| error.to_string()),
                warnings,
            }),
        };
        Ok(Some(ParsedModel {
            node,
            dependencies: findings.dependencies,
        }))
    }

    /// Warns of settings that reach none of `drafts`, since a slip in a name would otherwise drop them unseen.
    pub(super) fn warn_of_strays(&self, drafts: &[Draft], warnings: &mut Vec<String>) {
        let kind = self.resource.name();
        let fqns: Vec<&[String]> = drafts.iter().map(|draft| &draft.fqn[..]).collect();
        for path in self.tree.unused(&fqns) {
            warnings.push(format!(
                "{FILE}: `{kind}s.{path}` applies to no {kind}; the path is the project's name and then folders, and a setting starts with `+`"
            ));
        }
        let names: HashSet<&str> = drafts.iter().map(|draft| draft.name.as_str()).collect();
        for (name, entry) in self.properties.of(self.resource) {
            if !names.contains(name.as_str()) && !self.properties.versioned.contains_key(name) {
                let hint = did_you_mean(name, names.iter().copied());
                warnings.push(format!("{}: there is no {kind} `{name}`{hint}", entry.file));
            }
        }
    }

    fn record(
        &self,
        draft: &Draft,
        inherited: &Config,
        table: &TableName,
    ) -> (Findings, Option<TemplateError>) {
        let recorder = Arc::new(Recorder {
            this: naming::relation(table),
            findings: Mutex::new(Findings {
                config: inherited.clone(),
                ..Findings::default()
            }),
        });
        let scope = self.naming.scope.clone().with_model(ModelScope {
            host: recorder.clone(),
            this: recorder.this.clone(),
            name: draft.name.clone(),
            has_batches: true,
            batch: None,
            execute: false,
            is_incremental: false,
            full_refresh: false,
        });
        let template = draft.template.as_deref().unwrap_or_default();
        let error = self
            .naming
            .templates
            .render(&draft.path, template, &scope)
            .err();
        let findings = std::mem::take(&mut *recorder.findings.lock());
        (findings, error)
    }
}
