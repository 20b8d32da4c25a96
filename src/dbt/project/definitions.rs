//! Tells the engine what the project's names stand for.

use std::collections::HashMap;
use std::sync::Arc;

use itertools::Itertools;
use parking_lot::Mutex;

use super::Manifest;
use super::compile::{Purpose, RenderOptions};
use super::materialization::Materialization;
use super::node::{NodeId, NodeKind, StoreFailures};
use super::warning::{Warn, Warning};
use crate::error::{Error, Result};
use crate::{Definition, Definitions, Engine, TableName};

/// The project's views, ephemeral models, aliases and sources, by the names that SQL may use.
#[derive(Clone)]
pub(crate) struct ProjectDefinitions {
    manifest: Arc<Manifest>,
    /// The engine without these definitions, to avoid a reference cycle.
    engine: Engine,
    rendering: RenderOptions,
    /// The views whose templates are running the query that is being planned. It detects recursion.
    open: Vec<NodeId>,
    /// Caches the views rendered for those templates. Otherwise the work would double with each view in a chain where
    /// each asks for the columns of the previous one.
    rendered: Option<Arc<Mutex<HashMap<NodeId, String>>>>,
}

impl ProjectDefinitions {
    /// Adds the project's names to `engine`. Views are rendered with `rendering` when they are read.
    pub(crate) fn install(
        manifest: &Arc<Manifest>,
        engine: Engine,
        rendering: RenderOptions,
    ) -> Engine {
        let definitions = Self {
            manifest: Arc::clone(manifest),
            engine,
            rendering,
            open: Vec::new(),
            rendered: None,
        };
        definitions.engine()
    }

    fn engine(&self) -> Engine {
        self.engine.clone().with_definitions(Arc::new(self.clone()))
    }

    /// Tries the name as a node's table, then as a model's name or alias in any schema, or as `source.table`.
    fn find(&self, parts: &[String]) -> Result<Option<NodeId>> {
        let Manifest { graph, target, .. } = self.manifest.as_ref();
        let (database, schema, name) = match parts {
            [name] => (&target.database, &target.schema, name),
            [schema, name] => (&target.database, schema, name),
            [database, schema, name] => (database, schema, name),
            _ => return Ok(None),
        };
        let table = TableName::new(database, schema, name).ok();
        let by_table = table.and_then(|table| graph.model_of(&table));
        Ok(match parts {
            [name] => match by_table.or_else(|| graph.model_named(name)) {
                None => self.aliased(name)?,
                found => found,
            },
            [source, table] => by_table.or_else(|| graph.source_named(source, table)),
            _ => by_table,
        })
    }

    fn aliased(&self, alias: &str) -> Result<Option<NodeId>> {
        let nodes = self.manifest.graph.nodes.iter().enumerate();
        let found = nodes
            .filter(|(_, node)| node.resource.is_refable())
            .filter_map(|(id, node)| Some((id, node.table()?)))
            .filter(|(_, table)| table.name().to_lowercase() == alias.to_lowercase());
        match found.at_most_one() {
            Ok(found) => Ok(found.map(|(id, _)| id)),
            Err(several) => Err(Error::Config(format!(
                "`{alias}` could be {}; add the schema",
                several.map(|(_, table)| table).join(" or ")
            ))),
        }
    }

    fn view(&self, id: NodeId) -> Result<String> {
        if self.open.contains(&id) {
            return Err(Error::NotFound(format!(
                "the template of {} queries the view itself, which has no stored rows; make the model a table",
                self.manifest.graph.nodes[id].path,
            )));
        }
        let rendered = self.rendered.clone().unwrap_or_default();
        if let Some(sql) = rendered.lock().get(&id) {
            return Ok(sql.clone());
        }
        let within = Self {
            open: [&self.open[..], &[id]].concat(),
            rendered: Some(Arc::clone(&rendered)),
            ..self.clone()
        };
        // A view gave its warnings when it was built. An ephemeral model is never built, so its readers give them.
        let node = &self.manifest.graph.nodes[id];
        let warn = self.rendering.warn.clone().filter(|_| node.is_ephemeral());
        let warn = warn.map(|warn| -> Warn {
            let file = node.path.clone();
            Arc::new(move |warning: Warning| warn(warning.within(&file)))
        });
        let rendering = RenderOptions {
            connection: Some(within.engine().connection()),
            log: None,
            warn,
            ..self.rendering.clone()
        };
        let sql = self.manifest.compile_to(Purpose::Read, id, rendering)?.sql;
        rendered.lock().insert(id, sql.clone());
        Ok(sql)
    }
}

impl Definitions for ProjectDefinitions {
    fn lookup(&self, parts: &[String]) -> Result<Option<Definition>> {
        let Some(id) = self.find(parts)? else {
            return Ok(None);
        };
        let node = &self.manifest.graph.nodes[id];
        let is_query = match &node.kind {
            NodeKind::Model(model) => !model.is_stored,
            NodeKind::Test(test) => test.store_failures == Some(StoreFailures::View),
            other => matches!(other, NodeKind::Source(_)),
        };
        if !is_query {
            return Ok(node.table().cloned().map(Definition::Table));
        }
        Ok(Some(Definition::Query {
            sql: self.view(id)?,
            origin: node.path.clone(),
        }))
    }

    fn names(&self) -> Vec<TableName> {
        let nodes = self.manifest.graph.nodes.iter();
        nodes
            .filter_map(|node| node.model())
            .filter(|model| matches!(model.materialization, Ok(Materialization::View)))
            .map(|model| model.table.clone())
            .collect()
    }
}
