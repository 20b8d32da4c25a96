//! `dbt_project.yml`.

use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::config::ConfigTree;
use super::files;
use super::suggest::did_you_mean;
use super::yaml;
use crate::error::{Error, Result};
use crate::template::{Map, Scope, Templates};

pub(crate) const FILE: &str = "dbt_project.yml";

const KEYS: &str = "name version config-version profile require-dbt-version model-paths seed-paths \
    snapshot-paths macro-paths test-paths analysis-paths docs-paths asset-paths function-paths \
    target-path log-path packages-install-path clean-targets vars flags quoting dispatch \
    query-comment on-run-start on-run-end restrict-access dbt-cloud models seeds snapshots sources \
    tests data_tests unit_tests analyses exposures metrics semantic-models saved-queries functions \
    anchors";

/// The nearest folder, from `start` upwards, that holds a project.
pub(crate) fn find_root(start: &Path) -> Option<PathBuf> {
    let root = start.ancestors().find(|dir| dir.join(FILE).is_file());
    root.map(Path::to_owned)
}

/// The file as written. Its values are rendered as they are asked for, because most may use
/// `target`, which is not known until `profile` has been read.
pub(super) struct RawProject<'a> {
    document: Map,
    templates: &'a Templates,
}

/// What we use of the file.
pub(super) struct Settings {
    pub(super) model_paths: Vec<String>,
    pub(super) macro_paths: Vec<String>,
    pub(super) seed_paths: Vec<String>,
    pub(super) snapshot_paths: Vec<String>,
    pub(super) test_paths: Vec<String>,
    pub(super) target_path: String,
    pub(super) models: ConfigTree,
    pub(super) snapshots: ConfigTree,
    pub(super) sources: ConfigTree,
    /// `on-run-start` or `on-run-end`, if the project has either.
    pub(super) run_hook: Option<&'static str>,
}

impl<'a> RawProject<'a> {
    pub(super) fn read(root: &Path, templates: &'a Templates) -> Result<Self> {
        let document = yaml::parse(&files::read_text(&root.join(FILE), FILE)?, FILE)?;
        Ok(Self {
            document,
            templates,
        })
    }

    fn get<T>(
        &self,
        key: &str,
        scope: &Scope,
        reader: fn(Option<&Json>) -> Result<T, String>,
    ) -> Result<T> {
        let value = self.document.get(key).unwrap_or(&Json::Null);
        let value = self.templates.render_value(value, scope);
        let value = value.map_err(|cause| Error::file(FILE, format!("in `{key}`: {cause}")))?;
        reader(Some(&value)).map_err(|cause| Error::file(FILE, format!("`{key}` {cause}")))
    }

    pub(super) fn name(&self, scope: &Scope) -> Result<String> {
        match self.get("name", scope, yaml::text)? {
            None => Err(Error::file(
                FILE,
                "the project needs a name: add `name: my_project`",
            )),
            Some(name) if name.is_empty() || name.contains(['/', '\\', '.']) => Err(Error::file(
                FILE,
                format!("`{name}` cannot name a project: use letters, digits and underscores"),
            )),
            Some(name) => Ok(name),
        }
    }

    pub(super) fn profile(&self, scope: &Scope) -> Result<Option<String>> {
        self.get("profile", scope, yaml::text)
    }

    pub(super) fn target_path(&self, scope: &Scope) -> Result<String> {
        let path = self.get("target-path", scope, yaml::text)?;
        Ok(path.unwrap_or_else(|| "target".to_owned()))
    }

    /// The vars that the project's models see; those scoped to the project beat the global ones.
    /// They are not rendered here but where they are used, as in dbt.
    pub(super) fn vars(&self, root: &Path, name: &str) -> Result<Map> {
        let read = |document, file| {
            yaml::field(document, "vars", yaml::mapping).map_err(|cause| Error::file(file, cause))
        };
        let mut vars = read(&self.document, FILE)?;
        let (own_file, path) = ("vars.yml", root.join("vars.yml"));
        if path.is_file() {
            let document = yaml::parse(&files::read_text(&path, own_file)?, own_file)?;
            let own = read(&document, own_file)?;
            if !own.is_empty() && !vars.is_empty() {
                return Err(Error::file(
                    own_file,
                    format!("{FILE} has `vars` too; keep them in one file"),
                ));
            }
            vars.extend(own);
        }
        if let Some(Json::Object(scoped)) = vars.get(name).cloned() {
            vars.extend(scoped);
        }
        Ok(vars)
    }

    pub(super) fn settings(&self, scope: &Scope, warnings: &mut Vec<String>) -> Result<Settings> {
        for key in self.document.keys() {
            if !KEYS.split(' ').any(|known| known == key) {
                let hint = did_you_mean(key, KEYS.split(' '));
                warnings.push(format!(
                    "{FILE}: `{key}` is not a known key and has no effect{hint}"
                ));
            }
        }
        let paths = |key: &str, default: &str| match self.document.get(key) {
            None | Some(Json::Null) => Ok(vec![default.to_owned()]),
            Some(_) => self.get(key, scope, yaml::texts),
        };
        let tree = |key: &str| {
            yaml::field(&self.document, key, yaml::mapping)
                .and_then(|tree| ConfigTree::new(&tree, self.templates, scope))
                .map_err(|cause| Error::file(FILE, cause))
        };
        Ok(Settings {
            model_paths: paths("model-paths", "models")?,
            macro_paths: paths("macro-paths", "macros")?,
            seed_paths: paths("seed-paths", "seeds")?,
            snapshot_paths: paths("snapshot-paths", "snapshots")?,
            test_paths: paths("test-paths", "tests")?,
            target_path: self.target_path(scope)?,
            models: tree("models")?,
            snapshots: tree("snapshots")?,
            sources: tree("sources")?,
            run_hook: ["on-run-start", "on-run-end"]
                .into_iter()
                .find(|key| self.document.get(*key).is_some_and(yaml::is_set)),
        })
    }
}
