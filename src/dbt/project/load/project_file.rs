//! `dbt_project.yml`, of the root project or of a package.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::dbt::project::config::ConfigTree;
use crate::dbt::project::node::Resource;
use crate::dbt::project::{error_location, files, yaml};
use crate::dbt::template::{Map, Scope, Templates, did_you_mean};
use crate::error::{Error, Result};

pub(super) const FILE: &str = "dbt_project.yml";

const KEYS: &str = "name version config-version profile require-dbt-version model-paths seed-paths \
    snapshot-paths macro-paths test-paths analysis-paths docs-paths asset-paths function-paths \
    source-paths data-paths target-path log-path packages-install-path clean-targets vars flags \
    quoting dispatch query-comment on-run-start on-run-end restrict-access dbt-cloud models seeds \
    snapshots sources tests data_tests unit_tests analyses exposures metrics semantic-models \
    saved-queries functions anchors";

/// The keys that hold config trees.
const TREES: [(&str, Resource); 12] = [
    ("models", Resource::Model),
    ("seeds", Resource::Seed),
    ("snapshots", Resource::Snapshot),
    ("sources", Resource::Source),
    ("tests", Resource::Test),
    ("data_tests", Resource::Test),
    ("unit_tests", Resource::UnitTest),
    ("analyses", Resource::Analysis),
    ("exposures", Resource::Exposure),
    ("semantic-models", Resource::SemanticModel),
    ("metrics", Resource::Metric),
    ("saved-queries", Resource::SavedQuery),
];

/// The nearest folder, from `start` upwards, that holds a project.
pub(crate) fn find_root(start: &Path) -> Option<PathBuf> {
    let root = start.ancestors().find(|dir| dir.join(FILE).is_file());
    root.map(Path::to_owned)
}

/// An unrendered `dbt_project.yml`. Values are rendered on demand, because most may use `target`, which is not known
/// until `profile` has been read.
pub(super) struct RawProject {
    root: PathBuf,
    pub(super) dir: PathBuf,
    /// The file, for messages.
    pub(super) path: String,
    document: Map,
}

/// The Jinja context for `dbt_project.yml`: no macros, and only the vars from `--vars` and `vars.yml`.
#[derive(Clone, Copy)]
pub(super) struct BaseContext<'a> {
    pub(super) templates: &'a Templates,
    pub(super) scope: &'a Scope,
}

/// The folders in which each kind of file is looked for.
pub(super) struct SearchPaths {
    pub(super) models: Vec<String>,
    pub(super) seeds: Vec<String>,
    pub(super) snapshots: Vec<String>,
    pub(super) analyses: Vec<String>,
    pub(super) tests: Vec<String>,
    pub(super) macros: Vec<String>,
    /// `None` means all of the above.
    pub(super) docs: Option<Vec<String>>,
}

/// The settings under a key such as `models:`.
pub(super) struct ResourceTree {
    pub(super) key: &'static str,
    pub(super) resource: Resource,
    pub(super) settings: ConfigTree,
}

impl RawProject {
    /// Reads the file in `dir`, which is `root` or a package's folder.
    pub(super) fn read(root: &Path, dir: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let file = dir.join(FILE);
        let path = files::display(&file, root);
        Ok(Self {
            document: yaml::parse_public(&files::read_text(&file, &path)?, &path, warnings)?,
            root: root.to_owned(),
            dir: dir.to_owned(),
            path,
        })
    }

    fn fail(&self, trail: &[&str], cause: String) -> Error {
        error_location::at_names(&self.root, &self.path, trail, cause)
    }

    /// The value of `key`, rendered and read with one of the readers in [`yaml`].
    pub(super) fn get<T>(
        &self,
        key: &str,
        plain: BaseContext,
        reader: fn(Option<&Json>) -> Result<T, String>,
    ) -> Result<T> {
        let value = self.document.get(key).unwrap_or(&Json::Null);
        let value = plain.templates.render_value(value, plain.scope);
        let value = value.map_err(|cause| self.fail(&[], format!("in `{key}`: {cause}")))?;
        reader(Some(&value)).map_err(|cause| self.fail(&[], format!("`{key}` {cause}")))
    }

    /// The value of `key` with its Jinja left as it is.
    pub(super) fn unrendered<T>(
        &self,
        key: &str,
        reader: fn(Option<&Json>) -> Result<T, String>,
    ) -> Result<T> {
        yaml::field(&self.document, key, reader).map_err(|cause| self.fail(&[], cause))
    }

    pub(super) fn name(&self, plain: BaseContext) -> Result<String> {
        match self.get("name", plain, yaml::text)? {
            None => Err(Error::file(
                &self.path,
                "the project needs a name: add `name: my_project`",
            )),
            Some(name) if name.is_empty() || name.contains(['/', '\\', '.']) => Err(self.fail(
                &["name"],
                format!("`{name}` cannot name a project: use letters, digits and underscores"),
            )),
            Some(name) => Ok(name),
        }
    }

    /// The absolute folder that `key` names.
    pub(super) fn folder(&self, key: &str, default: &str, plain: BaseContext) -> Result<PathBuf> {
        let path = self.get(key, plain, yaml::text)?;
        let path = self.dir.join(path.as_deref().unwrap_or(default));
        Ok(files::normalize(&path))
    }

    /// The list under the first of `keys` that the file has.
    pub(super) fn list(&self, keys: &[&str], plain: BaseContext) -> Result<Option<Vec<String>>> {
        let is_there = |key: &&&str| self.document.get(**key).is_some_and(|it| !it.is_null());
        let key = keys.iter().find(is_there);
        key.map(|key| self.get(key, plain, yaml::texts)).transpose()
    }

    pub(super) fn search_paths(&self, plain: BaseContext) -> Result<SearchPaths> {
        let paths = |keys: &[&str], default: &str| {
            let paths = self.list(keys, plain)?;
            Ok::<_, Error>(paths.unwrap_or_else(|| vec![default.to_owned()]))
        };
        Ok(SearchPaths {
            models: paths(&["model-paths", "source-paths"], "models")?,
            seeds: paths(&["seed-paths", "data-paths"], "seeds")?,
            snapshots: paths(&["snapshot-paths"], "snapshots")?,
            analyses: paths(&["analysis-paths"], "analyses")?,
            tests: paths(&["test-paths"], "tests")?,
            macros: paths(&["macro-paths"], "macros")?,
            docs: self.list(&["docs-paths"], plain)?,
        })
    }

    pub(super) fn trees(&self, plain: BaseContext) -> Result<Vec<ResourceTree>> {
        let mut trees = Vec::new();
        for (key, resource) in TREES {
            let tree = self.unrendered(key, yaml::mapping)?;
            if !tree.is_empty() {
                let settings = ConfigTree::new(&tree, plain.templates, plain.scope);
                trees.push(ResourceTree {
                    key,
                    resource,
                    settings: settings.map_err(|cause| self.fail(&[key], cause))?,
                });
            }
        }
        Ok(trees)
    }

    /// The vars of `vars.yml`, which the project file's own Jinja may read.
    pub(super) fn separate_vars(&self, warnings: &mut Vec<String>) -> Result<Map> {
        let file = self.dir.join("vars.yml");
        if !file.is_file() {
            return Ok(Map::new());
        }
        let path = files::display(&file, &self.root);
        let document = yaml::parse_public(&files::read_text(&file, &path)?, &path, warnings)?;
        let vars = yaml::field(&document, "vars", yaml::mapping);
        let vars = vars.map_err(|cause| Error::file(&path, cause))?;
        if !vars.is_empty() && !self.unrendered("vars", yaml::mapping)?.is_empty() {
            let cause = format!("{FILE} has `vars` too; keep them in one file");
            return Err(Error::file(path, cause));
        }
        Ok(vars)
    }

    /// Each `macro_namespace` under `dispatch`, with its `search_order`.
    pub(super) fn dispatch(&self, plain: BaseContext) -> Result<Vec<(String, Vec<String>)>> {
        self.get("dispatch", plain, |value| {
            let entry = |entry: &Json| {
                let namespace = yaml::text(entry.get("macro_namespace")).ok()??;
                Some((
                    namespace,
                    yaml::texts(Some(entry.get("search_order")?)).ok()?,
                ))
            };
            let entries = match value {
                None | Some(Json::Null) => Some(Vec::new()),
                Some(Json::Array(entries)) => entries.iter().map(entry).collect(),
                Some(_) => None,
            };
            let shape = "must be a list of entries with `macro_namespace` and `search_order`";
            entries.ok_or_else(|| shape.to_owned())
        })
    }

    pub(super) fn warn_of_unknown_keys(&self, warnings: &mut Vec<String>) {
        for key in self.document.keys() {
            if !KEYS.split(' ').any(|known| known == key) {
                let hint = did_you_mean(key, KEYS.split(' '));
                let cause = format!("`{key}` is not a known key and has no effect{hint}");
                warnings.push(self.fail(&[], cause).to_string());
            }
        }
    }
}
