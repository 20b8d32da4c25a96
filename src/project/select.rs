//! dbt's `--select` and `--exclude`: spaces unite, commas intersect, `+` and `@` walk the graph.

use std::collections::BTreeSet;

use globset::{Glob, GlobMatcher};

use super::graph::Graph;
use super::node::{Node, NodeId};
use crate::error::{Error, Result};

type Nodes = BTreeSet<NodeId>;

impl Graph {
    /// The chosen nodes; all of them if `select` is empty.
    pub(crate) fn select(
        &self,
        select: &[String],
        exclude: &[String],
        warnings: &mut Vec<String>,
    ) -> Result<Nodes> {
        let chosen = match select {
            [] => (0..self.nodes.len()).collect(),
            _ => self.union(select, warnings)?,
        };
        Ok(&chosen - &self.union(exclude, warnings)?)
    }

    fn union(&self, arguments: &[String], warnings: &mut Vec<String>) -> Result<Nodes> {
        let mut union = Nodes::new();
        for term in arguments
            .iter()
            .flat_map(|argument| argument.split_whitespace())
        {
            let mut common: Option<Nodes> = None;
            for criterion in term.split(',').filter(|criterion| !criterion.is_empty()) {
                let nodes = self.criterion(criterion).map_err(|cause| {
                    Error::Config(format!("cannot select `{criterion}`: {cause}"))
                })?;
                if nodes.is_empty() {
                    warnings.push(format!(
                        "The selection criterion '{criterion}' does not match any enabled nodes"
                    ));
                }
                common = Some(common.map_or_else(|| nodes.clone(), |common| &common & &nodes));
            }
            union.extend(common.unwrap_or_default());
        }
        Ok(union)
    }

    fn criterion(&self, text: &str) -> Result<Nodes, String> {
        let (whole_family, text) = text
            .strip_prefix('@')
            .map_or((false, text), |rest| (true, rest));
        let depth = |digits: &str| match digits {
            "" => Some(usize::MAX),
            _ => digits.parse().ok(),
        };
        let (up, text) = (text.split_once('+'))
            .filter(|(_, rest)| !rest.is_empty())
            .and_then(|(digits, rest)| Some((depth(digits)?, rest)))
            .unwrap_or((0, text));
        let (down, text) = (text.rsplit_once('+'))
            .and_then(|(rest, digits)| Some((depth(digits)?, rest)))
            .unwrap_or((0, text));
        if whole_family && (up, down) != (0, 0) {
            return Err("`@` and `+` cannot be combined".to_owned());
        }
        let matcher = Matcher::new(text)?;
        let matched: Nodes = (0..self.nodes.len())
            .filter(|id| matcher.matches(&self.nodes[*id]))
            .collect();
        let parents = |id: NodeId| &self.nodes[id].parents[..];
        let children = |id: NodeId| &self.children[id][..];
        Ok(if whole_family {
            reach(&reach(&matched, usize::MAX, children), usize::MAX, parents)
        } else {
            &reach(&matched, up, parents) | &reach(&matched, down, children)
        })
    }
}

/// `start` and the nodes within `depth` steps of it.
fn reach<'a>(start: &Nodes, depth: usize, step: impl Fn(NodeId) -> &'a [NodeId]) -> Nodes {
    let mut reached = start.clone();
    let mut edge: Vec<NodeId> = start.iter().copied().collect();
    for _ in 0..depth {
        edge = edge
            .into_iter()
            .flat_map(&step)
            .copied()
            .filter(|id| reached.insert(*id))
            .collect();
        if edge.is_empty() {
            break;
        }
    }
    reached
}

enum Method {
    Fqn,
    Tag,
    Path,
    File,
    Source,
    Package,
    ResourceType,
    Config(String),
}

/// `method:value`, where the value may be a glob.
struct Matcher {
    method: Method,
    value: String,
    /// Compiled only where needed, as most selections are plain names.
    glob: Option<GlobMatcher>,
}

impl Matcher {
    fn new(text: &str) -> Result<Self, String> {
        let (method, value) = match text.split_once(':') {
            Some(("fqn", value)) => (Method::Fqn, value),
            Some(("tag", value)) => (Method::Tag, value),
            Some(("path", value)) => (Method::Path, value),
            Some(("file", value)) => (Method::File, value),
            Some(("source", value)) => (Method::Source, value),
            Some(("package", value)) => (Method::Package, value),
            Some(("resource_type", value)) => (Method::ResourceType, value),
            Some((method, value)) => match method.strip_prefix("config.") {
                Some(key) => (Method::Config(key.to_owned()), value),
                None => {
                    return Err(format!(
                        "the method `{method}` is not supported; the choices are tag, path, file, source, fqn, package, resource_type, config.<key>"
                    ));
                }
            },
            None if text.contains(['/', '\\']) => (Method::Path, text),
            None if text.ends_with(".sql") || text.ends_with(".py") => (Method::File, text),
            None => (Method::Fqn, text),
        };
        let value = match method {
            Method::Path => value
                .replace('\\', "/")
                .trim_start_matches("./")
                .trim_end_matches('/')
                .to_owned(),
            _ => value.to_owned(),
        };
        let glob = value.contains(['*', '?', '[']).then(|| Glob::new(&value));
        let glob = glob.transpose().map_err(|error| error.kind().to_string())?;
        Ok(Self {
            method,
            value,
            glob: glob.map(|glob| glob.compile_matcher()),
        })
    }

    fn is(&self, text: &str) -> bool {
        text == self.value || self.glob.as_ref().is_some_and(|glob| glob.is_match(text))
    }

    /// Whether the value names `parts`, or a leading run of them.
    fn leads(&self, parts: &[impl AsRef<str>], separator: &str) -> bool {
        let parts: Vec<&str> = parts.iter().map(AsRef::as_ref).collect();
        (1..=parts.len()).any(|length| self.is(&parts[..length].join(separator)))
    }

    fn matches(&self, node: &Node) -> bool {
        let (project, below) = node.fqn.split_at(1);
        match &self.method {
            Method::Fqn => {
                node.model().is_some()
                    && (self.is(&node.name) || self.leads(&node.fqn, ".") || self.leads(below, "."))
            }
            Method::Tag => node.tags.iter().any(|tag| self.is(tag)),
            Method::Path => self.leads(&node.path.split('/').collect::<Vec<_>>(), "/"),
            Method::File => {
                let file = node.path.rsplit('/').next().unwrap_or_default();
                self.is(file) || file.rsplit_once('.').is_some_and(|(stem, _)| self.is(stem))
            }
            Method::Source => node.source().is_some_and(|source| {
                let parts = [&project[0], &source.source_name, &node.name];
                self.leads(&parts[1..], ".")
                    || (self.value.matches('.').count() == 2 && self.leads(&parts, "."))
            }),
            Method::Package => self.value == "this" || self.is(&project[0]),
            Method::ResourceType => node
                .unique_id
                .split('.')
                .next()
                .is_some_and(|kind| self.is(kind)),
            Method::Config(key) => {
                let mut path = key.split('.');
                let top = path.next().and_then(|key| node.config.get(key));
                match path.fold(top, |value, key| value?.get(key)) {
                    Some(serde_json::Value::Bool(flag)) => {
                        self.value.eq_ignore_ascii_case(&flag.to_string())
                    }
                    None => key == "materialized" && node.model().is_some() && self.is("view"),
                    value => super::yaml::texts(value)
                        .is_ok_and(|texts| texts.iter().any(|text| self.is(text))),
                }
            }
        }
    }
}
