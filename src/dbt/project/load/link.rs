//! Gathers the nodes of all packages, and joins them into a graph.

use std::collections::HashSet;

use itertools::Itertools;
use serde_json::Value as Json;

use super::others::Group;
use super::parser::{NodeParser, ParsedNodes};
use super::properties::{NodePatch, PatchKey, Properties};
use super::{semantic, sources};
use crate::dbt::project::graph::{Graph, call_text};
use crate::dbt::project::node::{Node, NodeId, NodeKind, Resource, StoreFailures};
use crate::dbt::project::overrides::Replacements;
use crate::dbt::project::{Warning, yaml};
use crate::dbt::template::{Dependency, Map, did_you_mean};
use crate::error::{Error, Result};

/// `parsers` has one for each package, with the root project's first.
pub(super) fn read_graph(
    parsers: &[NodeParser],
    flags: &Map,
    warnings: &mut Vec<Warning>,
) -> Result<(Graph, Vec<Group>)> {
    let (mut properties, mut found) = (Vec::new(), ParsedNodes::default());
    for parser in parsers {
        // Drop a package's warnings, since the user cannot fix them.
        let ignored = &mut Vec::new();
        properties.push(parser.properties(if parser.is_root() {
            &mut found.warnings
        } else {
            ignored
        })?);
    }
    let (Some(root), Some(root_properties)) = (parsers.first(), properties.first()) else {
        return Ok(Default::default());
    };
    let installed = || parsers.iter().zip(&properties).skip(1);
    // A YAML entry may describe another package's node, unless its own package has a node of that name.
    let root_files = root.package.node_stems();
    for (parser, own) in installed() {
        let by_root = |key: &PatchKey| {
            root_properties
                .described
                .get(key)
                .filter(|_| !root_files.contains(key.1.as_str()))
        };
        read_package(parser, own, &by_root, root_properties, &mut found)?;
    }
    let taken: HashSet<String> = found.nodes.iter().map(|node| node.name.clone()).collect();
    let by_package = |key: &PatchKey| {
        let described = installed().find_map(|(_, own)| own.described.get(key));
        described.filter(|it| !taken.contains(&it.entry.name))
    };
    read_package(
        root,
        root_properties,
        &by_package,
        root_properties,
        &mut found,
    )?;

    let own_package_first = yaml::flag(flags.get("require_ref_searches_node_package_before_root"));
    let mut linker = Linker {
        graph: Graph::new(&root.package.name, own_package_first == Ok(Some(true))),
        parsers,
        root,
        replacements: Replacements {
            macros: root.naming.templates.macros(),
            project: &root.package.name,
            target: root.naming.target,
            flags,
        },
    };
    linker.graph.disabled = std::mem::take(&mut found.disabled);
    let (tests, others): (Vec<Node>, Vec<Node>) =
        (found.nodes.drain(..)).partition(|node| node.resource.is_test());
    for node in others {
        if !node.resource.is_semantic() || linker.graph.by_id(&node.unique_id).is_none() {
            linker.add(node)?;
        }
    }
    for id in 0..linker.graph.nodes.len() {
        linker.link(id)?;
    }
    semantic::link(&mut linker.graph);
    for (parser, own) in parsers.iter().zip(&properties) {
        for entry in &own.unit_tests {
            parser.unit_test(entry, &linker.graph, &mut found)?;
        }
    }
    linker.graph.disabled.append(&mut found.disabled);
    warnings.extend(
        found
            .warnings
            .iter()
            .map(|it| Warning::new(Warning::PROJECT, it)),
    );
    for test in tests.into_iter().chain(found.nodes) {
        linker.add_test(test, warnings)?;
    }
    linker.refuse_cycles()?;

    linker.warn_of_stray_entries(root_properties, warnings);
    linker.warn_of_stray_settings(warnings);
    let groups = parsers.iter().zip(&properties);
    let groups =
        groups.flat_map(|(parser, own)| own.groups.iter().map(|entry| parser.group(entry)));
    Ok((linker.graph, groups.collect()))
}

/// Parses one package's nodes. `elsewhere` finds their YAML entries in other packages.
fn read_package<'a>(
    parser: &NodeParser,
    own: &'a Properties,
    elsewhere: &dyn Fn(&PatchKey) -> Option<&'a NodePatch<'a>>,
    root: &Properties,
    found: &mut ParsedNodes,
) -> Result<()> {
    let described = |resource: Resource, stem: &str| {
        let key = (resource, stem.to_owned());
        own.described.get(&key).or_else(|| elsewhere(&key))
    };
    for source in &own.sources {
        if !source.fields.contains_key("overrides") {
            let mut source = source.clone();
            for patch in &root.sources {
                let package = patch.fields.get("overrides").and_then(Json::as_str);
                if package == Some(parser.package.name.as_str()) && patch.name == source.name {
                    sources::apply_override(&mut source, patch);
                }
            }
            parser.source(source, found)?;
        }
    }
    parser.models(&described, found)?;
    parser.snapshots(own, &described, found)?;
    parser.seeds(&described, found)?;
    parser.analyses(&described, found)?;
    parser.operations(found)?;
    for exposure in &own.exposures {
        parser.exposure(exposure, found)?;
    }
    for (resource, entry) in &own.semantic {
        parser.semantic(*resource, entry, found);
    }
    parser.described_tests(own, found)?;
    parser.singular_tests(&described, found)
}

struct Linker<'a> {
    graph: Graph,
    parsers: &'a [NodeParser<'a>],
    root: &'a NodeParser<'a>,
    replacements: Replacements<'a>,
}

impl Linker<'_> {
    fn add(&mut self, mut node: Node) -> Result<NodeId> {
        let path = node.path.clone();
        if let Some(cause) = self.replacements.refusal(&node) {
            // This replaces any other error, which may be about a config that only the user's macro knows.
            let fault = Error::file(&path, cause).to_string();
            if let NodeKind::Model(model) = &mut node.kind {
                model.materialization = Err(fault.clone());
            }
            node.fault = Some(fault);
        }
        (self.graph.add(node)).map_err(|cause| Error::file(path, cause))
    }

    /// An error at the place where `node` names `dependency`.
    fn fail(&self, node: &Node, dependency: &Dependency, cause: String) -> Error {
        let entry = match node.generic_test() {
            Some(test) => test.subject.name(),
            None if node.path.ends_with(".sql") => "",
            None => node.name.as_str(),
        };
        self.root
            .fail(&node.path, &[entry, dependency.name()], cause)
    }

    fn link(&mut self, id: NodeId) -> Result<()> {
        let node = &self.graph.nodes[id];
        let mut parents = Vec::new();
        for dependency in &node.dependencies {
            let parent = self.graph.resolve(dependency, &node.package);
            match parent.and_then(|parent| self.check_access(node, parent)) {
                Ok(parent) => parents.push(parent),
                // A Python model fails anyway, and what it reads is only a guess.
                Err(_) if node.path.ends_with(".py") => {}
                Err(_) if node.resource.is_semantic() => {}
                Err(cause) => return Err(self.fail(node, dependency, cause)),
            }
        }
        if let NodeKind::UnitTest(test) = &node.kind {
            parents.push(test.model);
        }
        for parent in parents {
            self.graph.add_edge(parent, id);
        }
        Ok(())
    }

    fn check_access(&self, node: &Node, id: NodeId) -> Result<NodeId, String> {
        let model = &self.graph.nodes[id];
        if model.resource != Resource::Model || model.access() == "public" {
            return Ok(id);
        }
        let (name, package) = (&model.name, &model.package);
        let restricts = |parser: &NodeParser| {
            parser.package.name == *package && parser.package.restricts_access
        };
        if *package != node.package && self.parsers.iter().any(restricts) {
            return Err(format!(
                "the package {package} has `restrict-access`, and its model `{name}` is not `access: public`"
            ));
        }
        if model.access() == "private" && self.graph.group_of(node) != model.group() {
            return Err(format!(
                "`{name}` is private to the group `{}`; join that group, or change the model's `access`",
                model.group().unwrap_or_default()
            ));
        }
        Ok(id)
    }

    /// As in dbt, a test of something that is disabled or missing is left out.
    fn add_test(&mut self, mut test: Node, warnings: &mut Vec<Warning>) -> Result<()> {
        let is_missing = |it: &&Dependency| self.graph.matches(it, &test.package).is_empty();
        let missing: Vec<&Dependency> = test.dependencies.iter().filter(is_missing).collect();
        if let Some(&first) = missing.first() {
            // A YAML entry without a node gets its own warning later.
            let subject = test.generic_test().map(|generic| &generic.subject);
            let is_said =
                |it: &&Dependency| subject == Some(*it) || self.graph.disabled_as(it).is_some();
            if !missing.iter().any(is_said)
                && let Err(cause) = self.graph.resolve(first, &test.package)
            {
                let cause = format!("the test `{}` is left out, since {cause}", test.name);
                warnings.push(Warning::new(
                    "NodeNotFoundOrDisabled",
                    self.fail(&test, first, cause),
                ));
            }
            return Ok(());
        }
        // Stored failures must never replace a model's rows.
        if let NodeKind::Test(settings) = &mut test.kind
            && let Some(owner) = self.graph.model_of(&settings.table)
            && self.graph.nodes[owner].resource.is_refable()
            && let Some(StoreFailures::Table | StoreFailures::View) =
                settings.store_failures.replace(StoreFailures::No)
        {
            test.fault = Some(format!(
                "{}: the failures of `{}` would be stored in {}, which {} builds; give the test another `alias` or `schema`",
                test.path, test.name, settings.table, self.graph.nodes[owner].path
            ));
        }
        let id = self.add(test)?;
        self.link(id)
    }

    fn refuse_cycles(&self) -> Result<()> {
        let Some(cycle) = self.graph.cycle() else {
            return Ok(());
        };
        let nodes: Vec<&Node> = (cycle.iter().chain(cycle.first()))
            .map(|id| &self.graph.nodes[*id])
            .collect();
        let cause = format!(
            "these refs form a cycle: {}; a model reads its own table as {{{{ this }}}}",
            nodes.iter().map(|node| &node.name).join(" -> ")
        );
        match nodes.as_slice() {
            [first, second, ..] => Err(self.root.fail(&first.path, &[&second.name], cause)),
            _ => Ok(()),
        }
    }

    /// Warns of YAML entries that match no node, since a typo in a name would silently drop their tests.
    fn warn_of_stray_entries(&self, properties: &Properties, warnings: &mut Vec<Warning>) {
        let known = (self.graph.declared()).map(|(resource, name, _)| (resource, name));
        let known: HashSet<(Resource, &str)> = known.collect();
        for ((resource, stem), described) in &properties.described {
            let (name, kind) = (described.entry.name.as_str(), resource.name());
            let cause = match &described.version {
                Some(version) => {
                    let dependency = Dependency::model(name, Some(version.this.as_str()));
                    let is_there = !self
                        .graph
                        .matches(&dependency, &self.root.package.name)
                        .is_empty();
                    if is_there || self.graph.disabled_as(&dependency).is_some() {
                        continue;
                    }
                    format!("there is no {stem}.sql for {}", call_text(&dependency))
                }
                None if known.contains(&(*resource, name)) => continue,
                None => match Resource::ALL
                    .iter()
                    .find(|other| other.is_refable() && known.contains(&(**other, name)))
                {
                    Some(other) => format!(
                        "`{name}` is a {0}, so its entry belongs under `{0}s:`; only its tests take effect here",
                        other.name()
                    ),
                    None => {
                        let names = known.iter().filter(|(own, _)| own == resource);
                        let hint = did_you_mean(name, names.map(|(_, name)| *name));
                        format!("there is no {kind} `{name}`{hint}")
                    }
                },
            };
            let file = &described.entry.file.path;
            warnings.push(Warning::new(
                "NoNodeForYamlKey",
                self.root.fail(file, &[name], cause),
            ));
        }
    }

    /// Warns of config paths in `dbt_project.yml` that match no node.
    fn warn_of_stray_settings(&self, warnings: &mut Vec<Warning>) {
        let project = self.root.package;
        for tree in &project.trees {
            let nodes = self.graph.declared().filter(|it| it.0 == tree.resource);
            let fqns: Vec<&[String]> = nodes.map(|(.., fqn)| fqn).collect();
            for path in tree.settings.unused(&fqns) {
                let (key, kind) = (tree.key, tree.resource.name().replace('_', " "));
                warnings.push(Warning::new("UnusedResourceConfigPath", format!(
                    "{}: `{key}.{path}` applies to no {kind}; the path is the project's name and then folders, and a setting starts with `+`",
                    project.raw.path
                )));
            }
        }
    }
}
