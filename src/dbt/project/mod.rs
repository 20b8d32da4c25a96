//! Parses a dbt project's files into a graph of typed nodes.
//!
//! An error that affects the graph (bad YAML, a cycle, a `ref` to nothing) fails the load. An error in a single node is
//! stored in that node, and fails only that node when it runs.

mod artifact;
mod compile;
mod config;
mod config_keys;
mod definitions;
mod error_location;
mod files;
mod graph;
mod load;
mod logic;
mod looked_up;
mod macro_strategy;
mod materialization;
mod naming;
mod node;
mod order;
mod overrides;
pub(crate) mod packages;
mod profile;
mod select;
mod target_guard;
mod view_vars;
mod warning;
mod yaml;

use std::collections::HashMap;
use std::path::PathBuf;

use chrono::{DateTime, Utc};

pub(crate) use artifact::redact as redact_entry;
pub(crate) use compile::{Compiled, Log, RenderOptions, Substitute};
pub(crate) use definitions::ProjectDefinitions;
pub(crate) use error_location::{at_line, excerpt};
pub(crate) use files::display;
pub(crate) use graph::{Graph, topological_order};
pub(crate) use load::ProjectPaths;
pub(crate) use macro_strategy::MacroStrategy;
pub(crate) use materialization::{Materialization, StoredConfig, literal, merge_setting};
pub(crate) use node::*;
pub(crate) use order::Order;
pub use select::IndirectSelection;
pub(crate) use select::Selection;
pub use warning::WarnError;
pub(crate) use warning::{Warn, Warning};
pub(crate) use yaml::parse as parse_yaml;

pub(crate) use crate::dbt::template::DBT_VERSION;
use crate::dbt::template::{Map, Scope, Templates};
use crate::error::{Error, Result};

/// Where a dbt project is and how to load it. The default searches from the current folder.
#[derive(Debug, Clone, Default)]
pub struct ProjectOptions {
    /// The folder of `dbt_project.yml`. By default, the current folder or the nearest above it
    /// that has one.
    pub project_dir: Option<PathBuf>,
    /// The folder of `profiles.yml`. By default the current folder, the project, then `~/.dbt`.
    pub profiles_dir: Option<PathBuf>,
    /// The profile to use in place of the one that `dbt_project.yml` names.
    pub profile: Option<String>,
    /// The target to use in place of the profile's default.
    pub target: Option<String>,
    /// The lake to use in place of the target's. A relative path starts at the current folder.
    pub lake: Option<String>,
    /// The cluster's scheduler URL, or `none`, overriding the target's. It needs the `cluster` feature.
    pub cluster: Option<String>,
    /// Overrides the target's `cluster_threshold`: plans that decode fewer bytes run in process.
    pub cluster_threshold: Option<u64>,
    /// The folder for artifacts, in place of the project's `target-path`.
    pub target_path: Option<PathBuf>,
    /// Values for `var()`, which override the project's.
    pub vars: serde_json::Map<String, serde_json::Value>,
}

impl ProjectOptions {
    /// The options for the project in `dir`.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            project_dir: Some(dir.into()),
            ..Self::default()
        }
    }

    /// Adds vars written as for `--vars`: a YAML or JSON mapping such as `{month: 3}`.
    pub fn with_vars(mut self, yaml: &str) -> Result<Self> {
        let vars = yaml::parse(yaml, "--vars")?;
        // YAML reads `{month:3}` as one key with no value, which would leave `month` unset.
        if let Some(key) = vars.keys().find(|key| key.contains([':', '='])) {
            return Err(Error::file(
                "--vars",
                format!("`{key}` is not a name; write `name: value`, with a space after the colon"),
            ));
        }
        self.vars.extend(vars);
        Ok(self)
    }

    /// The project's folder: the one given, or else the one found from the current folder.
    pub fn find_project_dir(&self) -> Option<PathBuf> {
        let found = || load::find_root(&std::env::current_dir().ok()?);
        self.project_dir.clone().or_else(found)
    }

    /// `lake`, made absolute against the current folder.
    pub(crate) fn absolute_lake(&self) -> Result<Option<String>> {
        let Some(lake) = &self.lake else {
            return Ok(None);
        };
        let here = std::env::current_dir().map_err(|cause| Error::file(".", cause))?;
        Ok(Some(profile::locate(lake, &here)))
    }
}

/// A parsed project, for one target and one set of vars.
pub(crate) struct Manifest {
    pub(crate) name: String,
    pub(crate) root: PathBuf,
    pub(crate) options: ProjectOptions,
    /// Where artifacts go.
    pub(crate) target_dir: PathBuf,
    pub(crate) target: profile::Target,
    pub(crate) graph: Graph,
    pub(crate) invocation_id: String,
    pub(crate) started_at: DateTime<Utc>,
    /// Warnings about the project as a whole.
    pub(crate) warnings: Vec<Warning>,
    /// `flags:` in `dbt_project.yml`.
    pub(crate) flags: Map,
    /// `quoting:` in `dbt_project.yml`.
    quoting: Map,
    other_targets: Vec<profile::Target>,
    profiles_file: String,
    pub(crate) templates: Templates,
    /// What the root project's templates see.
    scope: Scope,
    /// By name.
    packages: HashMap<String, Installed>,
    groups: Vec<load::Group>,
    pub(crate) view_vars: view_vars::ViewVars,
}

/// A package under `packages-install-path`.
struct Installed {
    dir: PathBuf,
    scope: Scope,
}

impl Manifest {
    /// What the templates of the project or of one of its packages see.
    fn scope_of(&self, package: &str) -> &Scope {
        let package = self.packages.get(package);
        package.map_or(&self.scope, |package| &package.scope)
    }
}
