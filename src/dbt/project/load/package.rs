//! The root project and its installed packages, each with its files and vars.

use std::collections::HashSet;
use std::path::Path;

use itertools::Itertools;
use serde_json::Value as Json;

use super::project_file::{BaseContext, FILE, RawProject, ResourceTree};
use crate::dbt::project::config::Config;
use crate::dbt::project::files::{self, ProjectDir, ProjectFile};
use crate::dbt::project::node::Resource;
use crate::dbt::project::{packages, yaml};
use crate::dbt::template::{Macros, Map};
use crate::error::{Error, Result};

/// The root project or an installed package, with its files listed.
pub(super) struct Package {
    pub(super) name: String,
    pub(super) raw: RawProject,
    pub(super) project_file: ProjectFile,
    pub(super) trees: Vec<ResourceTree>,
    /// `vars:`, unrendered. Those nested under a package's name apply only to that package.
    vars: Map,
    /// Whether other packages may `ref` only its public models.
    pub(super) restricts_access: bool,
    pub(super) models: Vec<ProjectFile>,
    pub(super) seeds: Vec<ProjectFile>,
    pub(super) snapshots: Vec<ProjectFile>,
    pub(super) analyses: Vec<ProjectFile>,
    pub(super) tests: Vec<ProjectFile>,
    macros: Vec<ProjectFile>,
    docs: Option<Vec<ProjectFile>>,
}

impl Package {
    /// `separate_vars` are those of its `vars.yml`.
    pub(super) fn read(
        root: &Path,
        raw: RawProject,
        separate_vars: Map,
        plain: BaseContext,
    ) -> Result<Self> {
        let (paths, dir) = (raw.search_paths(plain)?, raw.dir.clone());
        let folder = ProjectDir::open(root, &dir)?;
        let mut vars = raw.unrendered("vars", yaml::mapping)?;
        vars.extend(separate_vars);
        Ok(Self {
            name: raw.name(plain)?,
            project_file: folder.file(dir.join(FILE), &dir),
            trees: raw.trees(plain)?,
            vars,
            restricts_access: raw.get("restrict-access", plain, yaml::flag)? == Some(true),
            models: folder.list(&paths.models)?,
            seeds: folder.list(&paths.seeds)?,
            snapshots: folder.list(&paths.snapshots)?,
            analyses: folder.list(&paths.analyses)?,
            tests: folder.list(&paths.tests)?,
            macros: folder.list(&paths.macros)?,
            docs: paths.docs.map(|paths| folder.list(&paths)).transpose()?,
            raw,
        })
    }

    /// The packages in `dir`, by the name of their folder.
    pub(super) fn installed(root: &Path, dir: &Path, plain: BaseContext) -> Result<Vec<Self>> {
        let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
        let folders: Vec<_> = (entries.map(|entry| entry.path()))
            .filter(|path| !files::is_hidden(path) && path.join(FILE).is_file())
            .sorted()
            .collect();
        let declared = packages::declared(root)?;
        if declared.len() > folders.len() {
            return Err(Error::Config(format!(
                "the project needs the packages {}, and {} holds {} of them; run `accrete deps` to install them",
                declared.join(", "),
                files::display(dir, root),
                match folders.len() {
                    0 => "none".to_owned(),
                    count => format!("at most {count}"),
                },
            )));
        }
        // Drop a package's warnings, since the user cannot fix them.
        let ignored = &mut Vec::new();
        let mut installed = Vec::new();
        for folder in folders {
            let raw = RawProject::read(root, &folder, ignored)?;
            let vars = raw.separate_vars(ignored)?;
            installed.push(Self::read(root, raw, vars, plain)?);
        }
        Ok(installed)
    }

    /// Applies this package's `dbt_project.yml` settings for a node to `config`.
    pub(super) fn configure(&self, resource: Resource, fqn: &[String], config: &mut Config) {
        // dbt applies `models:` to these too, so disabling a package's models also disables them.
        let follows_models = matches!(resource, Resource::Analysis | Resource::Operation);
        let applies = |tree: &&ResourceTree| {
            tree.resource == resource || (follows_models && tree.resource == Resource::Model)
        };
        for tree in self.trees.iter().filter(applies) {
            tree.settings.apply_to(config, fqn);
        }
    }

    /// The vars that this project sets for `package`. As in dbt, they are rendered where they are used.
    pub(super) fn vars_for(&self, package: &str) -> Map {
        let mut vars = self.vars.clone();
        if let Some(Json::Object(scoped)) = self.vars.get(package) {
            vars.extend(scoped.clone());
        }
        vars
    }

    fn all_files(&self) -> impl Iterator<Item = &ProjectFile> {
        let kinds = [
            &self.models,
            &self.seeds,
            &self.snapshots,
            &self.analyses,
            &self.tests,
            &self.macros,
        ];
        kinds.into_iter().flatten()
    }

    /// The stems of all files that may define a node.
    pub(super) fn node_stems(&self) -> HashSet<&str> {
        let files = self.all_files().filter(|file| !file.is_yaml());
        files.map(|file| file.stem.as_str()).collect()
    }

    pub(super) fn properties_files(&self) -> impl Iterator<Item = &ProjectFile> {
        let files = self.all_files().filter(|file| file.is_yaml());
        files.unique_by(|file| &file.path)
    }

    /// Adds its macros, generic tests and docs blocks.
    pub(super) fn add_macros(&self, macros: &mut Macros) -> Result<()> {
        macros.add_package(&self.name);
        let generic_tests = self.tests.iter().filter(|file| file.is_in("generic"));
        let files = self.macros.iter().chain(generic_tests);
        for file in (files.filter(|file| file.is_sql())).unique_by(|file| &file.path) {
            macros.add_file(&self.name, &file.path, &file.read()?)?;
        }
        let files: Vec<&ProjectFile> = match &self.docs {
            Some(files) => files.iter().collect(),
            None => self.all_files().collect(),
        };
        let files = files.into_iter().filter(|file| file.extension == "md");
        for file in files.unique_by(|file| &file.path) {
            macros.add_docs(&self.name, &file.path, &file.read()?)?;
        }
        Ok(())
    }
}
