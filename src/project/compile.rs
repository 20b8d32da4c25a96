//! Renders models to SQL, and tells the engine what the project's names stand for.

use std::sync::Arc;

use itertools::Itertools;
use serde_json::Value as Json;

use super::Manifest;
use super::graph::Unresolved;
use super::materialization::Materialization;
use super::naming;
use super::node::{NodeId, NodeKind};
use crate::error::{Error, Result};
use crate::template::{Dependency, Host, ModelScope, Relation};
use crate::{Definition, Definitions, TableName};

/// Receives what a template logs.
pub(crate) type Log = Arc<dyn Fn(String) + Send + Sync>;

/// The state that a model is rendered for.
#[derive(Clone, Default)]
pub(crate) struct Rendering {
    pub(crate) is_incremental: bool,
    pub(crate) full_refresh: bool,
    pub(crate) log: Option<Log>,
}

impl Manifest {
    /// The query that a node stands for.
    pub(crate) fn compile(self: &Arc<Self>, id: NodeId, rendering: Rendering) -> Result<String> {
        let node = &self.graph.nodes[id];
        let model = match &node.kind {
            NodeKind::Model(model) => model,
            NodeKind::Source(source) => {
                let relation = source.relation.clone().map_err(Error::Config)?;
                return Ok(format!("select * from {}", relation.sql));
            }
        };
        if let Err(message) = &model.materialization {
            return Err(Error::Config(message.clone()));
        }
        let scope = self.scope.clone().with_model(ModelScope {
            this: naming::relation(&model.table),
            execute: true,
            is_incremental: rendering.is_incremental,
            full_refresh: rendering.full_refresh,
            host: Arc::new(Resolver {
                manifest: Arc::clone(self),
                id,
                rendering,
            }),
        });
        Ok(self.templates.render(&node.path, &model.template, &scope)?)
    }
}

/// Answers a template's questions from the linked graph.
struct Resolver {
    manifest: Arc<Manifest>,
    id: NodeId,
    rendering: Rendering,
}

impl Host for Resolver {
    fn relation(&self, dependency: Dependency) -> Result<Relation, String> {
        let graph = &self.manifest.graph;
        let id = graph
            .resolve(&dependency)
            .map_err(|unresolved| match unresolved {
                Unresolved::Missing(cause) | Unresolved::Unsupported(cause) => cause,
            })?;
        let name = &graph.nodes[id].name;
        match &graph.nodes[id].kind {
            NodeKind::Source(source) => source.relation.clone(),
            NodeKind::Model(_) if id == self.id => {
                Err("a model reads its own table as {{ this }}, not through ref()".to_owned())
            }
            NodeKind::Model(_) if !graph.nodes[self.id].parents.contains(&id) => Err(format!(
                "ref('{name}') is inside a condition, so the run cannot know to build it first; \
                 add this line at the top: -- depends_on: {{{{ ref('{name}') }}}}"
            )),
            NodeKind::Model(model) => Ok(naming::relation(&model.table)),
        }
    }

    fn setting(&self, key: &str) -> Option<Json> {
        self.manifest.graph.nodes[self.id].config.get(key).cloned()
    }

    fn log(&self, message: String) {
        if let Some(log) = &self.rendering.log {
            log(message);
        }
    }
}

/// The project's views, ephemeral models, aliases and sources, by the names that SQL may use.
pub(crate) struct ProjectDefinitions(pub(crate) Arc<Manifest>);

impl ProjectDefinitions {
    /// A model's table comes first, then a model's name or alias in any schema, or `source.table`.
    fn find(&self, parts: &[String]) -> Result<Option<NodeId>> {
        let Manifest { graph, target, .. } = self.0.as_ref();
        let (database, schema, name) = match parts {
            [name] => (&target.database, &target.schema, name),
            [schema, name] => (&target.database, schema, name),
            [database, schema, name] => (database, schema, name),
            _ => return Ok(None),
        };
        let table = TableName::new(database, schema, name).ok();
        let by_table = table.and_then(|table| graph.model_of(&table));
        Ok(match parts {
            [name] => match (by_table, graph.model_named(name)) {
                (None, None) => self.aliased(name)?,
                (by_table, by_name) => by_table.or(by_name),
            },
            [source, table] => by_table.or_else(|| graph.source_named(source, table)),
            _ => by_table,
        })
    }

    fn aliased(&self, alias: &str) -> Result<Option<NodeId>> {
        let nodes = self.0.graph.nodes.iter().enumerate();
        let tables = nodes.filter_map(|(id, node)| Some((id, &node.model()?.table)));
        let found = tables.filter(|(_, table)| table.name().to_lowercase() == alias.to_lowercase());
        match found.at_most_one() {
            Ok(found) => Ok(found.map(|(id, _)| id)),
            Err(several) => Err(Error::Config(format!(
                "`{alias}` could be {}; add the schema",
                several.map(|(_, table)| table).join(" or ")
            ))),
        }
    }
}

impl Definitions for ProjectDefinitions {
    fn lookup(&self, parts: &[String]) -> Result<Option<Definition>> {
        let Some(id) = self.find(parts)? else {
            return Ok(None);
        };
        let node = &self.0.graph.nodes[id];
        Ok(Some(match node.model() {
            Some(model) if model.is_stored => Definition::Table(model.table.clone()),
            _ => Definition::Query {
                sql: self.0.compile(id, Rendering::default())?,
                origin: node.path.clone(),
            },
        }))
    }

    fn names(&self) -> Vec<TableName> {
        let models = self.0.graph.nodes.iter().filter_map(|node| node.model());
        models
            .filter(|model| matches!(model.materialization, Ok(Materialization::View)))
            .map(|model| model.table.clone())
            .collect()
    }
}
