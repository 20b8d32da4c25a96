//! The DAG of nodes: resolves `ref` and `source`, and finds clashing names and cycles.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::node::{Node, NodeId, NodeKind, Resource, RunPhase};
use super::warning::Warning;
use crate::TableName;
use crate::dbt::template::{Dependency, did_you_mean};

/// The enabled nodes of a project and its packages, with no cycle among them.
#[derive(Default)]
pub(crate) struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub(crate) children: Vec<Vec<NodeId>>,
    pub(super) disabled: Vec<Disabled>,
    project: String,
    /// Whether a package's `ref` prefers its own model to the root project's of the same name.
    own_package_first: bool,
    ids: HashMap<String, NodeId>,
    /// Models, snapshots and seeds by lower-case name.
    refable: HashMap<String, Vec<NodeId>>,
    /// By lower-case source and table.
    sources: HashMap<(String, String), Vec<NodeId>>,
    tables: HashMap<TableName, NodeId>,
}

/// A node with `enabled: false`.
pub(super) struct Disabled {
    pub(super) resource: Resource,
    /// For a source, `source.table`.
    pub(super) name: String,
    pub(super) fqn: Vec<String>,
    pub(super) path: String,
}

impl Graph {
    pub(super) fn new(project: &str, own_package_first: bool) -> Self {
        Self {
            project: project.to_owned(),
            own_package_first,
            ..Self::default()
        }
    }

    /// Adds a node without edges. Fails if its name or table clashes with another node's.
    pub(super) fn add(&mut self, node: Node) -> Result<NodeId, String> {
        let id = self.nodes.len();
        if let Some(first) = self.by_id(&node.unique_id) {
            let (name, first) = (&node.name, &self.nodes[first].path);
            return Err(match (node.source(), node.generic_test()) {
                (Some(source), _) => format!(
                    "the source `{}.{name}` is also defined in {first}; keep one of them",
                    source.source_name
                ),
                (_, Some(_)) => format!(
                    "the test `{name}` is also defined in {first}; keep one of them, or give one a `name:` of its own"
                ),
                _ => format!(
                    "the {} name `{name}` is also used by {first}; rename one of them",
                    node.resource.name()
                ),
            });
        }
        if let Some(table) = node.table() {
            let first = *self.tables.entry(table.clone()).or_insert(id);
            // Tests rarely store rows, so two of the same name may share a table.
            if first != id && node.resource.is_refable() {
                return Err(format!(
                    "the table {table} is also built by {}; give one of them another `alias` or `schema`",
                    self.nodes[first].path
                ));
            }
        }
        if let Some(source) = node.source() {
            let key = (source.source_name.to_lowercase(), node.name.to_lowercase());
            self.sources.entry(key).or_default().push(id);
        } else if node.resource.is_refable() {
            let key = node.name.to_lowercase();
            self.refable.entry(key).or_default().push(id);
        }
        self.ids.insert(node.unique_id.clone(), id);
        self.nodes.push(node);
        self.children.push(Vec::new());
        Ok(id)
    }

    pub(super) fn add_edge(&mut self, parent: NodeId, child: NodeId) {
        if !self.nodes[child].parents.contains(&parent) {
            self.nodes[child].parents.push(parent);
            self.children[parent].push(child);
        }
    }

    pub(crate) fn by_id(&self, unique_id: &str) -> Option<NodeId> {
        self.ids.get(unique_id).copied()
    }

    /// The entries of `on-run-start` or `on-run-end`: those of packages by name, then the project's.
    pub(crate) fn operations(&self, phase: RunPhase) -> Vec<NodeId> {
        let in_phase = |node: &Node| matches!(node.kind, NodeKind::Operation(own) if own == phase);
        (self.nodes.iter().positions(in_phase))
            .sorted_by_key(|id| {
                let package = &self.nodes[*id].package;
                (*package == self.project, package)
            })
            .collect()
    }

    /// The node that a `ref` or `source` in `package` names.
    pub(crate) fn resolve(&self, dependency: &Dependency, package: &str) -> Result<NodeId, String> {
        match self.matches(dependency, package).as_slice() {
            [] => Err(self.explain(dependency)),
            [id] => Ok(*id),
            several => Err(format!(
                "{} could be in any of the packages {}; name one, as in ref('package', 'model')",
                call_text(dependency),
                several.iter().map(|id| &self.nodes[*id].package).join(", ")
            )),
        }
    }

    /// The nodes that `dependency` may name. There are several if equally preferred packages each have one.
    pub(super) fn matches(&self, dependency: &Dependency, from: &str) -> Vec<NodeId> {
        let (name, mut found): (&str, Vec<NodeId>) = match dependency {
            Dependency::Model {
                package,
                name,
                version,
            } => {
                let fits = |node: &Node| {
                    package.as_ref().is_none_or(|it| *it == node.package)
                        && match (node.version(), version) {
                            (Some(own), Some(wanted)) => own.this == *wanted,
                            (Some(own), None) => own.this == own.latest,
                            (None, wanted) => wanted.is_none(),
                        }
                };
                let named = self.versions_of(name).iter().copied();
                (name, named.filter(|id| fits(&self.nodes[*id])).collect())
            }
            Dependency::Source { source, table } => {
                let found = (self.sources).get(&(source.to_lowercase(), table.to_lowercase()));
                (table, found.cloned().unwrap_or_default())
            }
        };
        if found.len() < 2 {
            return found;
        }
        if found.iter().any(|id| self.nodes[*id].name == name) {
            found.retain(|id| self.nodes[*id].name == name);
        }
        let distance = |id: &NodeId| match self.nodes[*id].package.as_str() {
            package if package == from && self.own_package_first => 0,
            package if package == self.project => 1,
            package if package == from => 2,
            _ => 3,
        };
        // Within a package, dbt prefers a seed to a snapshot, and a snapshot to a model.
        let nearest = found.into_iter().rev().min_set_by_key(distance).into_iter();
        nearest.unique_by(|id| &self.nodes[*id].package).collect()
    }

    /// Every model, snapshot and seed called `name`, of any package and version.
    pub(super) fn versions_of(&self, name: &str) -> &[NodeId] {
        let found = self.refable.get(&name.to_lowercase());
        found.map_or(&[], Vec::as_slice)
    }

    /// The resource type, name and fqn of every node, enabled or not.
    pub(super) fn declared(&self) -> impl Iterator<Item = (Resource, &str, &[String])> {
        let enabled = (self.nodes.iter()).map(|it| (it.resource, &*it.name, &*it.fqn));
        enabled.chain((self.disabled.iter()).map(|it| (it.resource, &*it.name, &*it.fqn)))
    }

    /// The disabled node that `dependency` may name.
    pub(super) fn disabled_as(&self, dependency: &Dependency) -> Option<&Disabled> {
        let (name, is_source) = match dependency {
            Dependency::Model { name, .. } => (name.clone(), false),
            Dependency::Source { source, table } => (format!("{source}.{table}"), true),
        };
        self.disabled.iter().find(|node| {
            let is_kind = match is_source {
                true => node.resource == Resource::Source,
                false => node.resource.is_refable(),
            };
            is_kind && node.name.eq_ignore_ascii_case(&name)
        })
    }

    fn explain(&self, dependency: &Dependency) -> String {
        let call = call_text(dependency);
        if let Some(Disabled { resource, path, .. }) = self.disabled_as(dependency) {
            let kind = resource.name();
            return format!(
                "{call} names a disabled {kind} ({path}); enable it, or disable this one too"
            );
        }
        match dependency {
            Dependency::Source { source, table } => {
                let names: Vec<_> = (self.sources.keys())
                    .map(|(source, table)| format!("{source}.{table}"))
                    .collect();
                let name = format!("{source}.{table}");
                let hint = did_you_mean(&name, names.iter().map(String::as_str));
                format!("{call} names no table under `sources:` in a YAML file{hint}")
            }
            Dependency::Model { name, .. } if !self.versions_of(name).is_empty() => {
                let mut choices = self.versions_of(name).iter().map(|id| {
                    let node = &self.nodes[*id];
                    call_text(&Dependency::Model {
                        package: Some(node.package.clone()).filter(|it| *it != self.project),
                        name: node.name.clone(),
                        version: node.version().map(|version| version.this.clone()),
                    })
                });
                format!("{call} names no model; there is {}", choices.join(" and "))
            }
            Dependency::Model { name, .. } => {
                let nodes = self.nodes.iter().filter(|node| node.resource.is_refable());
                let hint = did_you_mean(name, nodes.map(|node| node.name.as_str()));
                format!("{call} names no model, seed or snapshot{hint}")
            }
        }
    }

    /// The model, snapshot or seed that the root project knows as `name`.
    pub(super) fn model_named(&self, name: &str) -> Option<NodeId> {
        let found = self.matches(&Dependency::model(name, None), &self.project);
        found.into_iter().exactly_one().ok()
    }

    pub(super) fn source_named(&self, source: &str, table: &str) -> Option<NodeId> {
        let dependency = Dependency::Source {
            source: source.to_owned(),
            table: table.to_owned(),
        };
        let found = self.matches(&dependency, &self.project);
        found.into_iter().exactly_one().ok()
    }

    /// The node that writes `table`.
    pub(crate) fn model_of(&self, table: &TableName) -> Option<NodeId> {
        self.tables.get(table).copied()
    }

    /// dbt's `attached_node`: the model, snapshot or seed on which a generic test is declared.
    pub(super) fn attached_node(&self, test: &Node) -> Option<&Node> {
        let subject = &test.generic_test()?.subject;
        let found = *self.matches(subject, &test.package).first()?;
        Some(&self.nodes[found]).filter(|node| node.resource.is_refable())
    }

    /// A node's group. A generic test is in that of the node that it tests.
    pub(super) fn group_of<'a>(&'a self, node: &'a Node) -> Option<&'a str> {
        node.group().or_else(|| self.attached_node(node)?.group())
    }

    /// The known warnings of a node, and of the ephemeral models that it reads, which never run themselves.
    pub(crate) fn warnings_of_run(&self, id: NodeId) -> Vec<Warning> {
        let mut warnings: Vec<Warning> = self.nodes[id].known_warnings().collect();
        let (mut pending, mut seen) = (vec![id], HashSet::new());
        while let Some(reader) = pending.pop() {
            for &parent in &self.nodes[reader].parents {
                let node = &self.nodes[parent];
                if node.is_ephemeral() && seen.insert(parent) {
                    warnings.extend(node.known_warnings().map(|it| it.within(&node.path)));
                    pending.push(parent);
                }
            }
        }
        warnings
    }

    pub(crate) fn sorted(&self) -> Vec<NodeId> {
        topological_order(&self.children)
    }

    /// A cycle, if there is one: each node reads the next, and the last reads the first.
    pub(super) fn cycle(&self) -> Option<Vec<NodeId>> {
        let mut is_stuck = vec![true; self.nodes.len()];
        for id in self.sorted() {
            is_stuck[id] = false;
        }
        // Every unsorted node has an unsorted parent, so following parents must reach a cycle.
        let mut trail = vec![is_stuck.iter().position(|stuck| *stuck)?];
        loop {
            let parents = &self.nodes[*trail.last()?].parents;
            let next = parents.iter().copied().find(|parent| is_stuck[*parent])?;
            if let Some(start) = trail.iter().position(|seen| *seen == next) {
                return Some(trail.split_off(start));
            }
            trail.push(next);
        }
    }
}

/// The nodes of the graph with these edges, each after its parents. Those in or below a cycle are left out.
pub(crate) fn topological_order(children: &[Vec<NodeId>]) -> Vec<NodeId> {
    let mut waiting = vec![0_usize; children.len()];
    children
        .iter()
        .flatten()
        .for_each(|child| waiting[*child] += 1);
    let mut ready: Vec<NodeId> = waiting.iter().positions(|count| *count == 0).collect();
    let mut sorted = Vec::with_capacity(children.len());
    while let Some(id) = ready.pop() {
        sorted.push(id);
        for &child in &children[id] {
            waiting[child] -= 1;
            ready.extend((waiting[child] == 0).then_some(child));
        }
    }
    sorted
}

/// A dependency as it is written in a template.
pub(super) fn call_text(dependency: &Dependency) -> String {
    match dependency {
        Dependency::Source { source, table } => format!("source('{source}', '{table}')"),
        Dependency::Model {
            package,
            name,
            version,
        } => {
            let package = package.iter().map(|it| format!("'{it}', ")).join("");
            let version = (version.iter().map(|it| format!(", version='{it}'"))).join("");
            format!("ref({package}'{name}'{version})")
        }
    }
}
