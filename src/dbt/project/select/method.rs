//! Selector methods, such as `tag:` and `path:`.

use std::cmp::Ordering;
use std::str::FromStr;

use globset::{GlobBuilder, GlobMatcher};
use itertools::Itertools;
use serde_json::Value as Json;

use super::state::PreviousState;
use crate::dbt::project::node::{ModelVersion, Node, NodeKind, Resource};
use crate::dbt::project::{Manifest, artifact, files};
use crate::dbt::template::did_you_mean;

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Method {
    Fqn,
    Tag,
    Path,
    File,
    Package,
    ResourceType,
    Source,
    Exposure,
    UnitTest,
    TestType,
    TestName,
    Group,
    Access,
    Version,
    State,
    Result,
    SourceStatus,
    /// `metric:`, `semantic_model:` or `saved_query:`.
    Semantic(Resource),
    /// With its keys, as in `config.meta.owner`.
    Config(Vec<String>),
}

const METHODS: [(&str, Method); 20] = [
    ("fqn", Method::Fqn),
    ("tag", Method::Tag),
    ("path", Method::Path),
    ("file", Method::File),
    ("package", Method::Package),
    ("resource_type", Method::ResourceType),
    ("source", Method::Source),
    ("exposure", Method::Exposure),
    ("unit_test", Method::UnitTest),
    ("test_type", Method::TestType),
    ("test_name", Method::TestName),
    ("group", Method::Group),
    ("access", Method::Access),
    ("version", Method::Version),
    ("state", Method::State),
    ("result", Method::Result),
    ("source_status", Method::SourceStatus),
    ("metric", Method::Semantic(Resource::Metric)),
    ("semantic_model", Method::Semantic(Resource::SemanticModel)),
    ("saved_query", Method::Semantic(Resource::SavedQuery)),
];

/// Resource types that dbt has and we do not parse.
const UNREAD_TYPES: [&str; 1] = ["function"];

impl FromStr for Method {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        if let Some(keys) = name.strip_prefix("config.") {
            return Ok(Self::Config(keys.split('.').map(str::to_owned).collect()));
        }
        let method = METHODS.into_iter().find(|(known, _)| *known == name);
        method.map(|(_, method)| method).ok_or_else(|| {
            let names = METHODS.map(|(name, _)| name);
            match did_you_mean(name, names) {
                hint if hint.is_empty() => format!(
                    "`{name}` is not a method; the choices are {}, config.<key>",
                    names.join(", ")
                ),
                hint => format!("`{name}` is not a method{hint}"),
            }
        })
    }
}

/// Tests whether a node matches a method and its value.
pub(super) type NodeMatcher<'a> = Box<dyn Fn(&Node) -> bool + 'a>;

impl Method {
    /// The method of a selector that names none.
    pub(super) fn implied_by(value: &str) -> Self {
        let extension = value.rsplit_once('.').map(|(_, it)| it.to_lowercase());
        match extension.as_deref() {
            _ if value.contains(['/', '\\']) => Self::Path,
            Some("sql" | "py" | "csv") => Self::File,
            _ => Self::Fqn,
        }
    }

    pub(super) fn matcher<'a>(
        &'a self,
        value: &'a str,
        manifest: &'a Manifest,
        state: &'a PreviousState,
    ) -> Result<NodeMatcher<'a>, String> {
        let pattern = Pattern::new(value, false)?;
        Ok(match self {
            Self::Fqn => Box::new(move |node| matches_fqn(node, &pattern)),
            Self::Tag => Box::new(move |node| node.tags.iter().any(|tag| pattern.is(tag))),
            Self::Path => path(value, manifest)?,
            Self::File => Box::new(move |node| {
                let file = node.path.rsplit('/').next().unwrap_or_default();
                pattern.is(file)
                    || file
                        .rsplit_once('.')
                        .is_some_and(|(stem, _)| pattern.is(stem))
            }),
            Self::Package if value == "this" => Box::new(|node| node.package == manifest.name),
            Self::Package => Box::new(move |node| pattern.is(&node.package)),
            Self::ResourceType => {
                let wanted = resource_type(value)?;
                Box::new(move |node| Some(node.resource) == wanted)
            }
            Self::Source => qualified(value, Resource::Source)?,
            Self::Exposure => qualified(value, Resource::Exposure)?,
            Self::UnitTest => qualified(value, Resource::UnitTest)?,
            Self::TestType => test_type(value)?,
            Self::TestName => Box::new(move |node| match node.generic_test() {
                Some(test) => pattern.is(&test.name),
                None => node.resource == Resource::UnitTest && pattern.is(&node.name),
            }),
            Self::Group => Box::new(move |node| node.group().is_some_and(|it| pattern.is(it))),
            Self::Access => {
                Box::new(move |node| node.resource == Resource::Model && node.access() == value)
            }
            Self::Version => version(value)?,
            Self::State => state.changes(value)?,
            Self::Result => state.results(value)?,
            Self::SourceStatus => state.fresher_sources(value)?,
            Self::Semantic(resource) => qualified(value, *resource)?,
            Self::Config(keys) => Box::new(move |node| matches_config(node, keys, &pattern)),
        })
    }
}

/// Text that may hold the wildcards `*`, `?` and `[...]`.
struct Pattern {
    text: String,
    /// Compiled only where needed, as most selections are plain names.
    glob: Option<GlobMatcher>,
}

impl Pattern {
    /// In a path, only `**` crosses folders.
    fn new(text: &str, is_path: bool) -> Result<Self, String> {
        let glob = (text.contains(['*', '?', '[']))
            .then(|| GlobBuilder::new(text).literal_separator(is_path).build());
        let glob = glob.transpose().map_err(|error| error.kind().to_string())?;
        Ok(Self {
            text: text.to_owned(),
            glob: glob.map(|glob| glob.compile_matcher()),
        })
    }

    fn is(&self, text: &str) -> bool {
        text == self.text || self.glob.as_ref().is_some_and(|glob| glob.is_match(text))
    }
}

/// Matches the node's name, or a prefix of its fqn, with or without the package.
fn matches_fqn(node: &Node, pattern: &Pattern) -> bool {
    if node.resource == Resource::Source {
        return false;
    }
    let wanted = pattern.text.as_str();
    if node.name == wanted || (!wanted.contains('.') && pattern.is(&node.name)) {
        return true;
    }
    if let Some(version) = node.version() {
        let own = format!("{}_v{}", node.name, version.this);
        let mut last_two = wanted.rsplit('.').take(2).collect::<Vec<_>>();
        last_two.reverse();
        if last_two.join("_") == own {
            return true;
        }
    }
    [0, 1].into_iter().any(|skipped| {
        let mut parts = node.fqn.iter().skip(skipped).flat_map(|it| it.split('.'));
        match pattern.glob {
            Some(_) => pattern.is(&parts.join(".")),
            None => wanted.split('.').all(|part| parts.next() == Some(part)),
        }
    })
}

/// Matches the node's file, a folder above it, or the properties file that describes it.
fn path<'a>(value: &str, manifest: &Manifest) -> Result<NodeMatcher<'a>, String> {
    let absolute = files::normalize(&manifest.root.join(value.replace('\\', "/")));
    let pattern = Pattern::new(&files::display(&absolute, &manifest.root), true)?;
    Ok(Box::new(move |node| {
        let lies_in = |path: &str| {
            let folders = path.match_indices('/').map(|(at, _)| &path[..at]);
            folders.chain([path, ""]).any(|part| pattern.is(part))
        };
        let patch = node.written.patch_path.as_ref();
        lies_in(&node.path)
            || lies_in(&node.original_file_path)
            || patch.is_some_and(|it| pattern.is(it))
    }))
}

/// `[package.]source[.table]` for a source, and else `[package.]name`.
fn qualified<'a>(value: &str, resource: Resource) -> Result<NodeMatcher<'a>, String> {
    let parts: Vec<&str> = value.split('.').collect();
    let [package, source, name] = match (resource, parts.as_slice()) {
        (Resource::Source, &[source]) => ["*", source, "*"],
        (Resource::Source, &[source, table]) => ["*", source, table],
        (Resource::Source, &[package, source, table]) => [package, source, table],
        (Resource::Source, _) => {
            return Err("write source, source.table or package.source.table".to_owned());
        }
        (_, &[name]) => ["*", "*", name],
        (_, &[package, name]) => [package, "*", name],
        _ => return Err("write name or package.name".to_owned()),
    };
    let [package, source, name] = [package, source, name].map(|part| Pattern::new(part, false));
    let (package, source, name) = (package?, source?, name?);
    Ok(Box::new(move |node| {
        // The unit test of a versioned model has the version only in its id.
        let with_version = node.unique_id.rsplit('.').next().unwrap_or_default();
        node.resource == resource
            && package.is(&node.package)
            && node.source().is_none_or(|it| source.is(&it.source_name))
            && (name.is(&node.name) || (resource == Resource::UnitTest && name.is(with_version)))
    }))
}

/// `None` for a kind that we do not read.
pub(super) fn resource_type(name: &str) -> Result<Option<Resource>, String> {
    let found = Resource::ALL.into_iter().find(|it| it.name() == name);
    if found.is_none() && !UNREAD_TYPES.contains(&name) {
        let names = Resource::ALL.map(Resource::name).join(", ");
        return Err(format!(
            "`{name}` is not a resource type; the choices are {names}"
        ));
    }
    Ok(found)
}

fn test_type<'a>(value: &str) -> Result<NodeMatcher<'a>, String> {
    Ok(match value {
        "generic" | "schema" => Box::new(|node| node.generic_test().is_some()),
        "singular" => {
            Box::new(|node| matches!(&node.kind, NodeKind::Test(it) if it.generic.is_none()))
        }
        "data" => Box::new(|node| node.resource == Resource::Test),
        "unit" => Box::new(|node| node.resource == Resource::UnitTest),
        _ => return Err("the test types are data, generic, singular, unit".to_owned()),
    })
}

fn version<'a>(value: &str) -> Result<NodeMatcher<'a>, String> {
    let wanted = match value {
        "latest" => Some(Ordering::Equal),
        "prerelease" => Some(Ordering::Greater),
        "old" => Some(Ordering::Less),
        "none" => None,
        _ => return Err("the choices are latest, prerelease, old, none".to_owned()),
    };
    Ok(Box::new(move |node| {
        let standing = node
            .version()
            .map(|it| ModelVersion::compare(&it.this, &it.latest));
        node.resource == Resource::Model && standing == wanted
    }))
}

fn matches_config(node: &Node, keys: &[String], pattern: &Pattern) -> bool {
    let config = artifact::config(node);
    let is_match = |value: &Json| match value {
        Json::Bool(flag) => pattern.text.eq_ignore_ascii_case(&flag.to_string()),
        Json::String(text) if keys == ["severity"] => pattern.text.eq_ignore_ascii_case(text),
        Json::String(text) => pattern.is(text),
        Json::Number(number) => pattern.is(&number.to_string()),
        _ => false,
    };
    let is_configurable = !matches!(node.resource, Resource::UnitTest | Resource::Exposure);
    match keys.iter().try_fold(&config, |value, key| value.get(key)) {
        Some(Json::Array(items)) => is_configurable && items.iter().any(is_match),
        other => is_configurable && other.is_some_and(is_match),
    }
}
