//! dbt's node selection: `--select`, `--exclude`, `--selector` and the tests that come along.

mod method;
mod selectors;
mod spec;
mod state;

use std::collections::BTreeSet;
use std::path::PathBuf;

pub use spec::IndirectSelection;

use super::graph::Graph;
use super::node::{Node, NodeId, Resource};
use super::{Manifest, artifact, yaml};
use crate::dbt::template::did_you_mean;
use crate::error::{Error, Result};
use selectors::Selectors;
use spec::{Criterion, SelectionSpec};
use state::PreviousState;

type Nodes = BTreeSet<NodeId>;

/// Which nodes a command is for. The default is the project's default selector, or else all.
#[derive(Debug, Clone, Default)]
pub(crate) struct Selection {
    pub(crate) select: Vec<String>,
    pub(crate) exclude: Vec<String>,
    /// A name in `selectors.yml`.
    pub(crate) selector: Option<String>,
    /// May also hold `all` and `default`. Empty keeps every kind.
    pub(crate) resource_types: Vec<String>,
    pub(crate) exclude_resource_types: Vec<String>,
    /// `None` follows the project's `flags`.
    pub(crate) indirect: Option<IndirectSelection>,
    /// The folder of an earlier run's artifacts.
    pub(crate) state: Option<PathBuf>,
}

impl Manifest {
    /// The selected nodes. Operations are never selected.
    pub(crate) fn select(
        &self,
        selection: &Selection,
        warnings: &mut Vec<String>,
    ) -> Result<Nodes> {
        let kinds = resource_types(selection).map_err(Error::Config)?;
        let by_flag = || {
            let mode = yaml::field(&self.flags, "indirect_selection", yaml::text)?;
            mode.map_or(Ok(IndirectSelection::default()), |mode| mode.parse())
        };
        let indirect = selection.indirect.map_or_else(by_flag, Ok);
        let (included, excluded) = self.specs(selection, warnings)?;
        let mut evaluator = Evaluator {
            manifest: self,
            state: PreviousState::new(self, selection.state.as_deref()),
            indirect: indirect.map_err(|cause| Error::file("dbt_project.yml", cause))?,
            warnings,
        };
        let mut chosen = match included {
            Some(spec) => evaluator.evaluate(&spec).map_err(Error::Config)?.direct,
            None => (0..self.graph.nodes.len()).collect(),
        };
        let excluded = evaluator.evaluate(&excluded).map_err(Error::Config)?.direct;
        chosen.retain(|id| {
            let node = &self.graph.nodes[*id];
            !excluded.contains(id) && kinds.contains(&node.resource) && !is_blank(node)
        });
        Ok(chosen)
    }

    /// The specs to include (`None` for everything) and to exclude.
    fn specs(
        &self,
        selection: &Selection,
        warnings: &mut Vec<String>,
    ) -> Result<(Option<SelectionSpec>, SelectionSpec)> {
        let excluded = SelectionSpec::arguments(&selection.exclude).map_err(Error::Config)?;
        let included = match (&selection.selector, selection.select.is_empty()) {
            (Some(name), true) => Some(Selectors::read(self, warnings)?.spec(self, name)?),
            (Some(name), false) => {
                return Err(Error::Config(format!(
                    "--select and --selector {name} each say what to run; pass one of them"
                )));
            }
            (None, false) => {
                Some(SelectionSpec::arguments(&selection.select).map_err(Error::Config)?)
            }
            (None, true) if !selection.exclude.is_empty() => None,
            (None, true) => {
                let selectors = Selectors::read(self, warnings)?;
                let default = selectors.default.as_ref();
                default.map(|name| selectors.spec(self, name)).transpose()?
            }
        };
        Ok((included, excluded))
    }

    /// A criterion that selects the node, as `ls` prints it.
    pub(crate) fn selector_of(&self, id: NodeId) -> String {
        let node = &self.graph.nodes[id];
        match artifact::section(node.resource) {
            "nodes" => node.fqn.join("."),
            _ => {
                let name = match node.resource {
                    Resource::UnitTest => node
                        .unique_id
                        .rsplit('.')
                        .next()
                        .unwrap_or_default()
                        .to_owned(),
                    _ => self.search_name(id),
                };
                format!("{}:{}.{name}", node.resource.name(), node.package)
            }
        }
    }

    /// The node's name, with its source or version.
    pub(crate) fn search_name(&self, id: NodeId) -> String {
        let node = &self.graph.nodes[id];
        match (node.source(), node.version()) {
            (Some(source), _) => format!("{}.{}", source.source_name, node.name),
            (_, Some(version)) => format!("{}.v{}", node.name, version.this),
            _ => node.name.clone(),
        }
    }
}

/// dbt ignores an empty SQL file.
fn is_blank(node: &Node) -> bool {
    node.path.ends_with(".sql") && node.code.trim().is_empty()
}

fn resource_types(selection: &Selection) -> Result<Vec<Resource>, String> {
    let named = |arguments: &[String]| {
        let mut kinds = Vec::new();
        for name in arguments.iter().flat_map(|it| it.split_whitespace()) {
            match name {
                "all" => kinds.extend(Resource::ALL),
                "default" => {
                    kinds.extend(Resource::ALL.iter().filter(|it| **it != Resource::Analysis))
                }
                name => kinds.extend(method::resource_type(name)?),
            }
        }
        Ok::<Vec<Resource>, String>(kinds)
    };
    let mut kinds = match selection.resource_types.as_slice() {
        [] => Resource::ALL.to_vec(),
        names => named(names)?,
    };
    let excluded = named(&selection.exclude_resource_types)?;
    kinds.retain(|kind| *kind != Resource::Operation && !excluded.contains(kind));
    Ok(kinds)
}

/// The result of evaluating part of a selection.
#[derive(Default)]
struct Selected {
    direct: Nodes,
    /// `direct`, plus the tests that would be selected if their other parents were.
    possible: Nodes,
}

struct Evaluator<'a> {
    manifest: &'a Manifest,
    state: PreviousState<'a>,
    indirect: IndirectSelection,
    warnings: &'a mut Vec<String>,
}

impl Evaluator<'_> {
    fn evaluate(&mut self, spec: &SelectionSpec) -> Result<Selected, String> {
        Ok(match spec {
            SelectionSpec::Criterion(criterion) => (self.criterion(criterion))
                .map_err(|cause| format!("cannot select `{}`: {cause}", criterion.text))?,
            SelectionSpec::Union(parts) => self.combine(parts, |all, part| all.extend(part))?,
            SelectionSpec::Intersection(parts) => {
                self.combine(parts, |all, part| all.retain(|id| part.contains(id)))?
            }
            SelectionSpec::Difference(kept, dropped) => {
                let (kept, dropped) = (self.evaluate(kept)?, self.evaluate(dropped)?);
                Selected {
                    direct: &kept.direct - &dropped.direct,
                    possible: &kept.possible - &dropped.possible,
                }
            }
            SelectionSpec::Argument { spec, text } => {
                let mut chosen = self.evaluate(spec)?;
                let waiting = &chosen.possible - &chosen.direct;
                if !waiting.is_empty() {
                    let graph = &self.manifest.graph;
                    let complete = graph.complete_tests(&chosen.direct, waiting, self.indirect);
                    chosen.direct.extend(complete);
                }
                if let Some(text) = text.as_ref().filter(|_| chosen.direct.is_empty()) {
                    let names = self.manifest.graph.nodes.iter().map(|it| it.name.as_str());
                    let name = text.trim_matches(['+', '@']);
                    let hint = did_you_mean(name, names.filter(|other| *other != name));
                    self.warnings.push(format!(
                        "The selection criterion '{text}' does not match any enabled nodes{hint}"
                    ));
                }
                chosen
            }
        })
    }

    fn combine(
        &mut self,
        parts: &[SelectionSpec],
        add: fn(&mut Nodes, Nodes),
    ) -> Result<Selected, String> {
        let Some((first, rest)) = parts.split_first() else {
            return Ok(Selected::default());
        };
        let mut all = self.evaluate(first)?;
        for part in rest {
            let Selected { direct, possible } = self.evaluate(part)?;
            add(&mut all.direct, direct);
            add(&mut all.possible, possible);
        }
        Ok(all)
    }

    fn criterion(&self, criterion: &Criterion) -> Result<Selected, String> {
        let graph = &self.manifest.graph;
        let matcher = (criterion.method).matcher(&criterion.value, self.manifest, &self.state)?;
        let matched: Nodes = (0..graph.nodes.len())
            .filter(|id| matcher(&graph.nodes[*id]))
            .collect();
        let mut direct = match criterion.childrens_parents {
            true => graph.with_ancestors(&graph.with_descendants(&matched, usize::MAX), usize::MAX),
            false => {
                &graph.with_ancestors(&matched, criterion.parents)
                    | &graph.with_descendants(&matched, criterion.children)
            }
        };
        let mode = criterion.indirect.unwrap_or(self.indirect);
        let children = direct.iter().flat_map(|id| &graph.children[*id]).copied();
        let tests: Nodes = children
            .filter(|id| mode != IndirectSelection::Empty && graph.nodes[*id].resource.is_test())
            .collect();
        let possible = &direct | &tests;
        let complete = graph.complete_tests(&direct, tests, mode);
        direct.extend(complete);
        Ok(Selected { direct, possible })
    }
}

impl Graph {
    /// Those of `tests` that indirect selection adds to `chosen` in this `mode`.
    fn complete_tests(&self, chosen: &Nodes, mut tests: Nodes, mode: IndirectSelection) -> Nodes {
        let parents = |test: &NodeId| self.nodes[*test].parents.iter();
        match mode {
            IndirectSelection::Eager => {
                tests.retain(|test| parents(test).any(|id| chosen.contains(id)))
            }
            IndirectSelection::Cautious => {
                tests.retain(|test| parents(test).all(|id| chosen.contains(id)))
            }
            IndirectSelection::Buildable => {
                let built = self.with_ancestors(chosen, usize::MAX);
                let is_there =
                    |id: &NodeId| built.contains(id) || self.nodes[*id].source().is_some();
                tests.retain(|test| parents(test).all(is_there));
            }
            IndirectSelection::Empty => tests.clear(),
        }
        tests
    }

    fn with_ancestors(&self, start: &Nodes, depth: usize) -> Nodes {
        reach(start, depth, |id| &self.nodes[id].parents)
    }

    fn with_descendants(&self, start: &Nodes, depth: usize) -> Nodes {
        reach(start, depth, |id| &self.children[id])
    }
}

/// `start` and the nodes within `depth` steps of it.
fn reach<'a>(start: &Nodes, depth: usize, step: impl Fn(NodeId) -> &'a Vec<NodeId>) -> Nodes {
    let mut reached = start.clone();
    let mut edge: Vec<NodeId> = start.iter().copied().collect();
    for _ in 0..depth {
        let next = edge.into_iter().flat_map(&step).copied();
        edge = next.filter(|id| reached.insert(*id)).collect();
        if edge.is_empty() {
            break;
        }
    }
    reached
}
