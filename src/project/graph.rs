//! Links nodes by name, and checks that they form a graph that can be built.

use std::collections::HashMap;

use itertools::Itertools;

use super::models::ParsedModel;
use super::node::{Node, NodeId, NodeKind, Unbuilt};
use super::suggest::did_you_mean;
use crate::TableName;
use crate::error::{Error, Result};
use crate::template::Dependency;

/// The enabled nodes of a project, with no cycle among them.
pub(crate) struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) children: Vec<Vec<NodeId>>,
    project: String,
    /// By lower-case name.
    models: HashMap<String, NodeId>,
    /// By lower-case source and table.
    sources: HashMap<(String, String), NodeId>,
    tables: HashMap<TableName, NodeId>,
    /// The files of disabled models, by name.
    disabled: HashMap<String, String>,
    pub(super) unbuilt: Vec<Unbuilt>,
}

/// Why a name leads to no node.
pub(super) enum Unresolved {
    /// A mistake in the project.
    Missing(String),
    /// Valid in dbt, and beyond this version.
    Unsupported(String),
}

impl Graph {
    pub(super) fn link(
        project: &str,
        sources: Vec<Node>,
        models: Vec<ParsedModel>,
        disabled: HashMap<String, String>,
        unbuilt: Vec<Unbuilt>,
    ) -> Result<Self> {
        let mut graph = Self {
            nodes: Vec::new(),
            children: vec![Vec::new(); sources.len() + models.len()],
            project: project.to_owned(),
            models: HashMap::new(),
            sources: HashMap::new(),
            tables: HashMap::new(),
            disabled,
            unbuilt,
        };
        for source in sources {
            graph.add(source)?;
        }
        let mut pending = Vec::new();
        for model in models {
            pending.push((graph.add(model.node)?, model.dependencies));
        }
        for (id, dependencies) in pending {
            for dependency in dependencies {
                graph.depend(id, &dependency)?;
            }
        }
        graph.refuse_cycles()?;
        Ok(graph)
    }

    fn add(&mut self, node: Node) -> Result<NodeId> {
        let (id, key) = (self.nodes.len(), node.name.to_lowercase());
        let clash = |first: NodeId, what: String, way_out: &str| {
            Err(Error::file(
                &node.path,
                format!("{what} {}; {way_out}", self.nodes[first].path),
            ))
        };
        match &node.kind {
            NodeKind::Source(source) => {
                let name = &source.source_name;
                if let Some(first) = self.sources.insert((name.to_lowercase(), key), id) {
                    let what = format!("the source `{name}.{}` is also defined in", node.name);
                    return clash(first, what, "keep one of them");
                }
            }
            NodeKind::Model(model) => {
                if let Some(first) = self.models.insert(key, id) {
                    let what = format!(
                        "the {} name `{}` is also used by",
                        model.resource.name(),
                        node.name
                    );
                    return clash(first, what, "rename one of them");
                }
                if let Some(first) = self.tables.insert(model.table.clone(), id) {
                    let what = format!("the table {} is also built by", model.table);
                    return clash(first, what, "give one of them another `alias` or `schema`");
                }
            }
        }
        self.nodes.push(node);
        Ok(id)
    }

    fn depend(&mut self, id: NodeId, dependency: &Dependency) -> Result<()> {
        match self.resolve(dependency) {
            Ok(parent) if self.nodes[id].parents.contains(&parent) => {}
            Ok(parent) => {
                self.nodes[id].parents.push(parent);
                self.children[parent].push(id);
            }
            Err(Unresolved::Missing(cause)) => {
                return Err(Error::file(&self.nodes[id].path, cause));
            }
            // Rendering the model meets the same name, and fails that model alone.
            Err(Unresolved::Unsupported(_)) => {}
        }
        Ok(())
    }

    pub(super) fn resolve(&self, dependency: &Dependency) -> Result<NodeId, Unresolved> {
        match dependency {
            Dependency::Model { package: Some(package), name } if *package != self.project => {
                Err(Unresolved::Unsupported(format!(
                    "ref('{package}', '{name}') names a package, and packages are not supported yet"
                )))
            }
            Dependency::Model { name, .. } => self.model_named(name).ok_or_else(|| self.no_model(name)),
            Dependency::Source { source, table } => self.source_named(source, table).ok_or_else(|| {
                let names: Vec<_> = self.sources.keys().map(|(a, b)| format!("{a}.{b}")).collect();
                let hint = did_you_mean(&format!("{source}.{table}"), names.iter().map(String::as_str));
                Unresolved::Missing(format!(
                    "source('{source}', '{table}') names no enabled table under `sources:` in a YAML file{hint}"
                ))
            }),
        }
    }

    fn no_model(&self, name: &str) -> Unresolved {
        if let Some(Unbuilt { kind, path, .. }) = self.unbuilt.iter().find(|it| it.name == name) {
            let way_out = match *kind {
                "seed" => format!("; read the file as a source with `external_location: {path}`"),
                _ => String::new(),
            };
            return Unresolved::Unsupported(format!(
                "ref('{name}') names a {kind} ({path}), and {kind}s are not built yet{way_out}"
            ));
        }
        Unresolved::Missing(match self.disabled.get(name) {
            Some(path) => format!(
                "ref('{name}') names a disabled model ({path}); enable it, or disable this one too"
            ),
            None => {
                let models = self.models.values().map(|id| self.nodes[*id].name.as_str());
                let unbuilt = self.unbuilt.iter().map(|it| it.name.as_str());
                format!(
                    "ref('{name}') names no model{}",
                    did_you_mean(name, models.chain(unbuilt))
                )
            }
        })
    }

    pub(super) fn model_named(&self, name: &str) -> Option<NodeId> {
        self.models.get(&name.to_lowercase()).copied()
    }

    pub(super) fn source_named(&self, source: &str, table: &str) -> Option<NodeId> {
        self.sources
            .get(&(source.to_lowercase(), table.to_lowercase()))
            .copied()
    }

    pub(super) fn model_of(&self, table: &TableName) -> Option<NodeId> {
        self.tables.get(table).copied()
    }

    fn refuse_cycles(&self) -> Result<()> {
        let mut waiting: Vec<usize> = self.nodes.iter().map(|node| node.parents.len()).collect();
        let mut free: Vec<NodeId> = waiting.iter().positions(|count| *count == 0).collect();
        while let Some(id) = free.pop() {
            for &child in &self.children[id] {
                waiting[child] -= 1;
                if waiting[child] == 0 {
                    free.push(child);
                }
            }
        }
        // Each node that still waits has a parent that waits, so going up must come round.
        let mut trail: Vec<NodeId> = Vec::new();
        let mut next = waiting.iter().position(|count| *count > 0);
        while let Some(id) = next {
            if let Some(start) = trail.iter().position(|seen| *seen == id) {
                let cycle = trail[start..].iter().chain([&id]);
                let cycle = cycle.map(|id| &self.nodes[*id].name).join(" -> ");
                return Err(Error::file(
                    &self.nodes[id].path,
                    format!(
                        "these refs form a cycle: {cycle}; a model reads its own table as {{{{ this }}}}"
                    ),
                ));
            }
            trail.push(id);
            next = self.nodes[id]
                .parents
                .iter()
                .copied()
                .find(|parent| waiting[*parent] > 0);
        }
        Ok(())
    }
}
