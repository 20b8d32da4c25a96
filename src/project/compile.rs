//! Renders models to SQL, and tells the engine what the project's names stand for.

use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;
use serde_json::Value as Json;

use super::Manifest;
use super::graph::Unresolved;
use super::materialization::Materialization;
use super::naming::{self, quote};
use super::node::{Node, NodeId, NodeKind};
use crate::error::{Error, Result};
use crate::strategy::Batch;
use crate::template::{Dependency, Host, ModelScope, Relation};
use crate::{Definition, Definitions, TableName};

/// Receives what a template logs.
pub(crate) type Log = Arc<dyn Fn(String) + Send + Sync>;

/// The state that a model is rendered for.
#[derive(Clone, Default)]
pub(crate) struct Rendering {
    pub(crate) is_incremental: bool,
    pub(crate) full_refresh: bool,
    pub(crate) batch: Option<Batch>,
    pub(crate) log: Option<Log>,
}

/// A node's query.
pub(crate) struct Compiled {
    pub(crate) sql: String,
    /// The names in it that must be bound to the batch's rows.
    pub(crate) inputs: Vec<BatchInput>,
}

/// A `ref` or `source` that has an `event_time`, as one batch reads it.
pub(crate) struct BatchInput {
    pub(crate) name: String,
    /// Selects all of its rows.
    pub(crate) query: String,
    pub(crate) event_time: String,
}

impl Manifest {
    /// The query that a node stands for.
    pub(crate) fn compile(self: &Arc<Self>, id: NodeId, rendering: Rendering) -> Result<Compiled> {
        let node = &self.graph.nodes[id];
        let model = match &node.kind {
            NodeKind::Model(model) => model,
            NodeKind::Source(source) => {
                let relation = source.relation.clone().map_err(Error::Config)?;
                return Ok(Compiled {
                    sql: relation.select_all(),
                    inputs: Vec::new(),
                });
            }
        };
        let has_batches = match &model.materialization {
            Err(message) => return Err(Error::Config(message.clone())),
            Ok(Materialization::Stored(stored)) => stored.is_microbatch(),
            Ok(_) => false,
        };
        let resolver = Arc::new(Resolver {
            manifest: Arc::clone(self),
            id,
            rendering: rendering.clone(),
            inputs: Mutex::default(),
        });
        let scope = self.scope.clone().with_model(ModelScope {
            name: node.name.clone(),
            this: naming::relation(&model.table),
            has_batches,
            batch: rendering.batch,
            execute: true,
            is_incremental: rendering.is_incremental,
            full_refresh: rendering.full_refresh,
            host: resolver.clone(),
        });
        let sql = self.templates.render(&node.path, &model.template, &scope)?;
        let mut inputs = std::mem::take(&mut *resolver.inputs.lock());
        // One that is only read through `.render()` is not cut to the batch.
        inputs.retain(|input| sql.contains(&quote(&input.name)));
        Ok(Compiled { sql, inputs })
    }
}

/// Answers a template's questions from the linked graph.
struct Resolver {
    manifest: Arc<Manifest>,
    id: NodeId,
    rendering: Rendering,
    inputs: Mutex<Vec<BatchInput>>,
}

impl Resolver {
    /// What stands for `input` within a batch, if there is one and the input has an event time.
    fn batch_sql(&self, input: &Node, relation: &Relation) -> Result<Option<String>, String> {
        if self.rendering.batch.is_none() {
            return Ok(None);
        }
        let event_time = input.config.text("event_time");
        let Some(event_time) = event_time.map_err(|cause| format!("{}: {cause}", input.path))?
        else {
            return Ok(None);
        };
        // The suffix keeps it apart from the model's own CTEs.
        let name = match input.source() {
            Some(source) => format!("{}.{} (batch)", source.source_name, input.name),
            None => format!("{} (batch)", input.name),
        };
        let (sql, mut inputs) = (quote(&name), self.inputs.lock());
        if inputs.iter().all(|known| known.name != name) {
            inputs.push(BatchInput {
                name,
                query: relation.select_all(),
                event_time,
            });
        }
        Ok(Some(sql))
    }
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
        let relation = match &graph.nodes[id].kind {
            NodeKind::Source(source) => source.relation.clone(),
            NodeKind::Model(_) if id == self.id => {
                Err("a model reads its own table as {{ this }}, not through ref()".to_owned())
            }
            NodeKind::Model(_) if !graph.nodes[self.id].parents.contains(&id) => Err(format!(
                "ref('{name}') is inside a condition, so the run cannot know to build it first; \
                 add this line at the top: -- depends_on: {{{{ ref('{name}') }}}}"
            )),
            NodeKind::Model(model) => Ok(naming::relation(&model.table)),
        }?;
        Ok(Relation {
            batch_sql: self.batch_sql(&graph.nodes[id], &relation)?,
            ..relation
        })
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
                sql: self.0.compile(id, Rendering::default())?.sql,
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
