//! Reads a project from disk, in the order in which its parts depend on one another.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use chrono::Utc;

use super::files::{self, ProjectFile};
use super::graph::Graph;
use super::models::{ModelParser, ParsedModel};
use super::naming::Naming;
use super::node::{Resource, Unbuilt};
use super::profile::{Profile, ProfileReader, Target};
use super::project_file::{FILE, RawProject, Settings};
use super::properties::Properties;
use super::{Manifest, ProjectOptions, drafts, sources, yaml};
use crate::error::{Error, Result};
use crate::template::{Macros, Scope, Templates};

impl Manifest {
    pub(crate) fn load(options: &ProjectOptions) -> Result<Self> {
        let root = root(options)?;
        let (invocation_id, started_at) = (uuid::Uuid::new_v4().to_string(), Utc::now());
        let mut warnings = Vec::new();

        // As in dbt, the project file and the profile see no macros, and only the vars passed in.
        let plain = Templates::new(Macros::default());
        let scope = Scope::new()
            .with_invocation(&invocation_id, started_at)
            .with_vars(options.vars.clone());
        let raw = RawProject::read(&root, &plain)?;
        let name = raw.name(&scope)?;
        let profile = read_profile(
            &ProfileReader {
                options,
                root: &root,
                project: &name,
                templates: &plain,
                scope: &scope,
            },
            raw.profile(&scope)?,
        )?;
        let scope = scope
            .with_global("target", &profile.chosen.context())
            .with_global("project_name", &name.as_str().into());
        let settings = raw.settings(&scope, &mut warnings)?;

        let mut vars = raw.vars(&root, &name)?;
        vars.extend(options.vars.clone());
        let scope = scope.with_vars(vars);
        let templates = Templates::new(read_macros(&root, &settings)?);
        let naming = Naming {
            templates: &templates,
            scope: &scope,
            target: &profile.chosen,
        };
        let (graph, tests) = read_nodes(&root, &name, &settings, &naming, &mut warnings)?;
        warn_of_packages(&root, &mut warnings)?;

        let target_path = options
            .target_path
            .as_deref()
            .unwrap_or(Path::new(&settings.target_path));
        Ok(Self {
            name,
            target_dir: files::normalize(&root.join(target_path)),
            root,
            options: options.clone(),
            target: profile.chosen,
            graph,
            invocation_id,
            started_at,
            warnings,
            run_hook: settings.run_hook,
            tests,
            other_targets: profile.others,
            profiles_file: profile.file,
            templates,
            scope,
        })
    }
}

impl ProjectOptions {
    /// Where artifacts go. The project may not load without the last run's vars, so it is loaded
    /// only if `target-path` depends on the target.
    pub(crate) fn find_target_dir(&self) -> Result<PathBuf> {
        let root = root(self)?;
        if let Some(path) = &self.target_path {
            return Ok(files::normalize(&root.join(path)));
        }
        let plain = Templates::new(Macros::default());
        let scope = Scope::new().with_vars(self.vars.clone());
        match RawProject::read(&root, &plain)?.target_path(&scope) {
            Ok(path) => Ok(files::normalize(&root.join(path))),
            Err(_) => Ok(Manifest::load(self)?.target_dir),
        }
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
    dir.canonicalize()
        .map_err(|error| Error::file(dir.display(), error))
}

fn read_profile(reader: &ProfileReader, named_by_project: Option<String>) -> Result<Profile> {
    let options = reader.options;
    let mut profile = match (
        options.profile.clone().or(named_by_project),
        &options.target,
    ) {
        (Some(name), _) => reader.read(&name)?,
        // Going on would write every target to the same tables.
        (None, Some(target)) => {
            let cause =
                format!("the target `{target}` was asked for, but the project names no `profile:`");
            return Err(Error::file(FILE, cause));
        }
        (None, None) => Profile {
            file: String::new(),
            chosen: Target::without_profile(reader.project, reader.root),
            others: Vec::new(),
        },
    };
    if let Some(lake) = options.absolute_lake()? {
        profile.chosen.lake = lake;
    }
    Ok(profile)
}

fn read_macros(root: &Path, settings: &Settings) -> Result<Macros> {
    let mut macros = Macros::default();
    for file in files::list(root, &settings.macro_paths)? {
        if file.extension == "sql" {
            macros.add_file(&file.path, &file.read()?)?;
        }
    }
    Ok(macros)
}

/// The graph, and how many tests the project has.
fn read_nodes(
    root: &Path,
    project: &str,
    settings: &Settings,
    naming: &Naming,
    warnings: &mut Vec<String>,
) -> Result<(Graph, usize)> {
    let model_files = files::list(root, &settings.model_paths)?;
    let seed_files = files::list(root, &settings.seed_paths)?;
    let snapshot_files = files::list(root, &settings.snapshot_paths)?;

    let mut properties = Properties::default();
    let all_files = model_files.iter().chain(&seed_files).chain(&snapshot_files);
    for file in
        itertools::Itertools::unique_by(all_files, |file| &file.path).filter(|file| file.is_yaml())
    {
        properties.add_file(file, naming.templates, naming.scope, warnings)?;
    }
    let mut source_nodes = Vec::new();
    for source in &properties.sources {
        source_nodes.extend(sources::read(source, project, &settings.sources, naming)?);
    }

    let (mut models, mut disabled) = (Vec::<ParsedModel>::new(), HashMap::new());
    for (resource, tree, drafts) in [
        (
            Resource::Model,
            &settings.models,
            drafts::models(project, &model_files)?,
        ),
        (
            Resource::Snapshot,
            &settings.snapshots,
            drafts::snapshots(project, &snapshot_files, &properties, warnings)?,
        ),
    ] {
        let parser = ModelParser {
            project,
            resource,
            tree,
            properties: &properties,
            naming,
        };
        for draft in &drafts {
            match parser.parse(draft)? {
                Some(model) => models.push(model),
                None => drop(disabled.insert(draft.name.clone(), draft.path.clone())),
            }
        }
        parser.warn_of_strays(&drafts, warnings);
    }

    let unbuilt = unbuilt(&seed_files, &properties);
    let singular_tests = (files::list(root, &settings.test_paths)?.iter())
        .filter(|file| file.extension == "sql")
        .filter(|file| {
            !file
                .folders
                .first()
                .is_some_and(|top| top == "generic" || top == "fixtures")
        })
        .count();
    let graph = Graph::link(project, source_nodes, models, disabled, unbuilt)?;
    Ok((graph, properties.tests + singular_tests))
}

fn unbuilt(seeds: &[ProjectFile], properties: &Properties) -> Vec<Unbuilt> {
    let mut unbuilt = Vec::new();
    let mut add = |kind, name: &str, path: &str| {
        unbuilt.push(Unbuilt {
            kind,
            name: name.to_owned(),
            path: path.to_owned(),
        });
    };
    for file in seeds.iter().filter(|file| file.extension == "csv") {
        add("seed", &file.stem, &file.path);
    }
    for (name, path) in &properties.versioned {
        add("versioned model", name, path);
    }
    unbuilt
}

fn warn_of_packages(root: &Path, warnings: &mut Vec<String>) -> Result<()> {
    for file in ["packages.yml", "dependencies.yml"] {
        let path = root.join(file);
        if path.is_file()
            && yaml::parse(&files::read_text(&path, file)?, file)?
                .values()
                .any(yaml::is_set)
        {
            warnings.push(format!(
                "{file}: packages are not supported yet, so their models are not built and their macros are unknown"
            ));
        }
    }
    Ok(())
}
