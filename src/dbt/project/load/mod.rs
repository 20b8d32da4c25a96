//! Reads a project from disk, in the order in which its parts depend on one another: the project
//! file, the profile, packages, macros, properties, nodes, and last the edges between them.

mod columns;
mod data_tests;
mod freshness;
mod link;
mod models;
mod others;
mod package;
mod parser;
mod project_file;
mod properties;
mod semantic;
mod sources;
mod test_names;
mod unit_tests;
mod versions;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use itertools::Itertools;

pub(super) use others::Group;
pub(super) use project_file::find_root;
pub(super) use semantic::{input_measures, metrics_of_exposure};

use super::naming::Naming;
use super::profile::{Profile, ProfileReader, Target};
use super::{Installed, Manifest, ProjectOptions, Warning, files, yaml};
use crate::TableName;
use crate::dbt::template::{Macros, Map, Scope, Templates};
use crate::error::{Error, Result};
use package::Package;
use project_file::{BaseContext, FILE, RawProject};

/// The folders of a project that are known without loading it.
pub(crate) struct ProjectPaths {
    pub(crate) root: PathBuf,
    pub(crate) packages_dir: PathBuf,
    pub(crate) target_dir: PathBuf,
    /// As written in `dbt_project.yml`.
    pub(crate) clean_targets: Vec<String>,
    /// The folders that hold the project's own files.
    pub(crate) source_dirs: Vec<PathBuf>,
    /// `flags:` in `dbt_project.yml`.
    pub(crate) flags: Map,
}

/// The root project's `dbt_project.yml`, and the context to render it with.
struct RootProject {
    root: PathBuf,
    name: String,
    raw: RawProject,
    separate_vars: Map,
    templates: Templates,
    scope: Scope,
    invocation_id: String,
    started_at: DateTime<Utc>,
}

impl RootProject {
    fn new(options: &ProjectOptions, warnings: &mut Vec<String>) -> Result<Self> {
        let root = root(options)?;
        let (invocation_id, started_at) = (uuid::Uuid::new_v4().to_string(), Utc::now());
        let raw = RawProject::read(&root, &root, warnings)?;
        let separate_vars = raw.separate_vars(warnings)?;
        let mut vars = separate_vars.clone();
        vars.extend(options.vars.clone());
        let templates = Templates::new(Macros::default());
        let scope = Scope::new()
            .with_invocation(&invocation_id, started_at)
            .with_vars(vars);
        Ok(Self {
            name: raw.name(BaseContext {
                templates: &templates,
                scope: &scope,
            })?,
            root,
            raw,
            separate_vars,
            templates,
            scope,
            invocation_id,
            started_at,
        })
    }

    fn plain(&self) -> BaseContext<'_> {
        BaseContext {
            templates: &self.templates,
            scope: &self.scope,
        }
    }

    /// Reads the profile, after which the project file's Jinja may use `target`.
    fn choose_target(&mut self, options: &ProjectOptions) -> Result<Profile> {
        let reader = ProfileReader {
            options,
            root: &self.root,
            project: &self.name,
            templates: &self.templates,
            scope: &self.scope,
        };
        let named_by_project = self.raw.get("profile", self.plain(), yaml::text)?;
        let mut profile = match (
            options.profile.clone().or(named_by_project),
            &options.target,
        ) {
            (Some(name), _) => reader.read(&name)?,
            // Ignoring the target would make all targets write the same tables.
            (None, Some(target)) => {
                let cause = format!(
                    "the target `{target}` was asked for, but the project names no `profile:`"
                );
                return Err(Error::file(FILE, cause));
            }
            (None, None) => Profile {
                file: String::new(),
                chosen: Target::without_profile(&self.name, &self.root),
                others: Vec::new(),
                flags: Map::new(),
            },
        };
        // Check the names even if there are no nodes: macros and other files are stored in these folders too.
        TableName::new(&profile.chosen.database, &profile.chosen.schema, "table").map_err(
            |cause| {
                let file = Some(profile.file.as_str()).filter(|file| !file.is_empty());
                Error::file(file.unwrap_or(FILE), cause)
            },
        )?;
        if let Some(lake) = options.absolute_lake()? {
            (profile.chosen.lake, profile.chosen.names_lake) = (lake, true);
        }
        let target = &mut profile.chosen;
        let cluster = options.cluster.clone().or(target.cluster.take());
        target.cluster = cluster.filter(|url| !url.eq_ignore_ascii_case("none"));
        target.cluster_threshold = options.cluster_threshold.or(target.cluster_threshold);
        self.scope = (self.scope.clone())
            .with_global("target", &profile.chosen.context())
            .with_global("project_name", &self.name.as_str().into());
        Ok(profile)
    }

    fn target_dir(&self, options: &ProjectOptions) -> Result<PathBuf> {
        match &options.target_path {
            Some(path) => Ok(files::normalize(&self.root.join(path))),
            None => self.raw.folder("target-path", "target", self.plain()),
        }
    }

    fn packages_dir(&self) -> Result<PathBuf> {
        (self.raw).folder("packages-install-path", "dbt_packages", self.plain())
    }

    /// The folders within the project that `clean` and `deps` may empty.
    fn disposable_dirs(&self) -> Result<Vec<PathBuf>> {
        let listed = self.raw.list(&["clean-targets"], self.plain());
        let listed = listed.ok().flatten().unwrap_or_default();
        let mut dirs: Vec<_> = (listed
            .iter()
            .map(|it| files::normalize(&self.root.join(it))))
        .collect();
        dirs.extend([
            self.target_dir(&ProjectOptions::default())?,
            self.packages_dir()?,
        ]);
        dirs.retain(|dir| dir.starts_with(&self.root) && *dir != self.root);
        Ok(dirs)
    }

    fn paths(&self, options: &ProjectOptions) -> Result<ProjectPaths> {
        let search = self.raw.search_paths(self.plain())?;
        let target_dir = self.target_dir(options)?;
        let clean_targets = self.raw.list(&["clean-targets"], self.plain())?;
        let source_dirs = [
            search.models,
            search.seeds,
            search.snapshots,
            search.analyses,
            search.tests,
            search.macros,
            search.docs.unwrap_or_default(),
        ];
        Ok(ProjectPaths {
            root: self.root.clone(),
            flags: self.raw.unrendered("flags", yaml::mapping)?,
            packages_dir: self.packages_dir()?,
            clean_targets: clean_targets
                .unwrap_or_else(|| vec![files::display(&target_dir, &self.root)]),
            target_dir,
            source_dirs: (source_dirs.iter().flatten())
                .map(|path| files::normalize(&self.root.join(path)))
                .collect(),
        })
    }
}

impl ProjectOptions {
    /// The project's folders. The profile is read only if one of them depends on the target.
    pub(crate) fn paths(&self) -> Result<ProjectPaths> {
        let mut opened = RootProject::new(self, &mut Vec::new())?;
        opened.paths(self).or_else(|_| {
            opened.choose_target(self)?;
            opened.paths(self)
        })
    }
}

impl Manifest {
    pub(crate) fn load(options: &ProjectOptions) -> Result<Self> {
        let mut warnings = Vec::new();
        let mut opened = RootProject::new(options, &mut warnings)?;
        let mut profile = opened.choose_target(options)?;
        let disposable = opened.disposable_dirs()?;
        for target in [&mut profile.chosen].into_iter().chain(&mut profile.others) {
            target.settle_lake(&opened.root, &disposable);
        }
        let (target_dir, packages_dir) = (opened.target_dir(options)?, opened.packages_dir()?);
        let RootProject { root, name, .. } = &opened;
        let (root, name) = (root.clone(), name.clone());
        let plain = BaseContext {
            templates: &opened.templates,
            scope: &opened.scope,
        };
        opened.raw.warn_of_unknown_keys(&mut warnings);
        let mut flags = std::mem::take(&mut profile.flags);
        flags.extend(opened.raw.unrendered("flags", yaml::mapping)?);
        let quoting = opened.raw.get("quoting", plain, yaml::mapping)?;
        let project = Package::read(&root, opened.raw, opened.separate_vars, plain)?;
        let installed = Package::installed(&root, &packages_dir, plain)?;
        check_package_names(&project, &installed)?;

        let mut macros = Macros::new(&name, profile.chosen.adapter_type());
        for package in installed.iter().chain([&project]) {
            package.add_macros(&mut macros)?;
        }
        for (namespace, order) in project.raw.dispatch(plain)? {
            macros.set_search_order(&namespace, order);
        }
        let templates = Templates::new(macros);

        let scope_of = |package: &Package| {
            let mut vars = package.vars_for(&package.name);
            vars.extend(project.vars_for(&package.name));
            vars.extend(options.vars.clone());
            let scope = (plain.scope.clone().with_package(&package.name)).with_vars(vars);
            scope.with_global("_project_flags", &flags.clone().into())
        };
        let scope = scope_of(&project);
        let scopes: Vec<Scope> = installed.iter().map(scope_of).collect();
        let naming = Naming {
            templates: &templates,
            scope: &scope,
            target: &profile.chosen,
        };
        let parsers = [(&project, &scope)].into_iter();
        let parsers = parsers.chain(installed.iter().zip(&scopes));
        let parsers: Vec<_> = parsers
            .map(|(package, scope)| parser::NodeParser {
                root: &root,
                project: &project,
                package,
                scope,
                naming: &naming,
            })
            .collect();
        let warnings = warnings.iter().map(|it| Warning::new(Warning::PROJECT, it));
        let mut warnings: Vec<Warning> = warnings.collect();
        let (graph, groups) = link::read_graph(&parsers, &flags, &mut warnings)?;

        let packages: HashMap<_, _> = (installed.into_iter().zip(scopes))
            .map(|(Package { name, raw, .. }, scope)| {
                (
                    name,
                    Installed {
                        dir: raw.dir,
                        scope,
                    },
                )
            })
            .collect();
        Ok(Self {
            name,
            root,
            options: options.clone(),
            target_dir,
            target: profile.chosen,
            graph,
            invocation_id: opened.invocation_id,
            started_at: opened.started_at,
            warnings,
            flags,
            quoting,
            other_targets: profile.others,
            profiles_file: profile.file,
            templates,
            scope,
            packages,
            groups,
            view_vars: Default::default(),
        })
    }
}

fn check_package_names(project: &Package, installed: &[Package]) -> Result<()> {
    let all = [project].into_iter().chain(installed);
    match all.duplicates_by(|package| &package.name).next() {
        Some(package) => Err(Error::file(
            &package.raw.path,
            format!(
                "the project or another package is named `{}` too; remove one, and run `accrete deps`",
                package.name
            ),
        )),
        None => Ok(()),
    }
}

fn root(options: &ProjectOptions) -> Result<PathBuf> {
    let dir = options.find_project_dir().ok_or_else(|| {
        Error::Config(format!(
            "there is no {FILE} in this folder or above it; go to the project, or pass --project-dir"
        ))
    })?;
    if !dir.join(FILE).is_file() {
        let dir = dir.display();
        return Err(Error::Config(format!("there is no {FILE} in {dir}")));
    }
    Path::canonicalize(&dir).map_err(|error| Error::file(dir.display(), error))
}
