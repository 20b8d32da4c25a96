//! Parses a model: renders it once, with `execute` false, to learn its config and what it reads.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::config::{Config, ConfigTree};
use super::files::ProjectFile;
use super::materialization::Materialization;
use super::naming::{self, Naming};
use super::node::{ModelNode, Node, NodeKind};
use super::properties::Properties;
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
        let quote = |part: &str| format!("\"{}\"", part.replace('"', "\"\""));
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

/// Parses the models of one project.
pub(super) struct ModelParser<'a> {
    pub(super) project: &'a str,
    pub(super) tree: &'a ConfigTree,
    pub(super) properties: &'a Properties,
    pub(super) naming: &'a Naming<'a>,
}

impl ModelParser<'_> {
    pub(super) fn fqn(&self, file: &ProjectFile) -> Vec<String> {
        [
            &[self.project.to_owned()],
            &file.folders[..],
            std::slice::from_ref(&file.stem),
        ]
        .concat()
    }

    /// `None` if the model is disabled.
    pub(super) fn parse(&self, file: &ProjectFile) -> Result<Option<ParsedModel>> {
        let (name, path, fqn) = (&file.stem, &file.path, self.fqn(file));
        let fail = |cause: String| Error::file(path, cause);
        let mut inherited = self.tree.config(&fqn);
        if let Some(properties) = self.properties.models.get(name) {
            inherited.apply(&properties.config);
        }
        let is_python = file.extension == "py";
        let template = if is_python {
            String::new()
        } else {
            file.read()?
        };

        let guess = self.naming.table(&fqn, path, &inherited)?;
        let (mut findings, mut error) = self.record(path, &template, &inherited, &guess);
        let mut table = self.naming.table(&fqn, path, &findings.config)?;
        if table != guess {
            // The model renamed itself, and its config may mention `this`.
            (findings, error) = self.record(path, &template, &inherited, &table);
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
            _ if is_python => Err(fail(
                "Python models are not supported; write it in SQL".to_owned(),
            )),
            _ if self.properties.versioned.contains_key(name) => {
                Err(fail("model `versions` are not supported yet".to_owned()))
            }
            _ => {
                let macros = self.naming.templates.macros();
                Materialization::new(&config, self.naming.target, macros, &mut warnings)
                    .map_err(fail)
            }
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
                matches!(config.text("materialized"), Ok(Some(kind)) if kind == "table" || kind == "incremental")
            }
        };
        let node = Node {
            unique_id: format!("model.{}.{name}", self.project),
            name: name.clone(),
            fqn,
            path: path.clone(),
            tags: config.texts("tags").map_err(fail)?,
            config,
            parents: Vec::new(),
            kind: NodeKind::Model(ModelNode {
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

    fn record(
        &self,
        path: &str,
        template: &str,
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
            execute: false,
            is_incremental: false,
            full_refresh: false,
        });
        let error = self.naming.templates.render(path, template, &scope).err();
        let findings = std::mem::take(&mut *recorder.findings.lock());
        (findings, error)
    }
}
