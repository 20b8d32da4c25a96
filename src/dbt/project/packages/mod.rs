//! `deps`: installs the packages that a project lists.
//!
//! Everything is fetched into a scratch folder first, and only then are the installed folders
//! exchanged, so that a failure leaves what was installed before.

mod archive;
mod git;
mod hub;
mod lock;
mod resolve;
mod spec;
mod version;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use futures::FutureExt;
use itertools::Itertools;

use super::{ProjectOptions, ProjectPaths, WarnError, files};
use crate::error::{Error, Result};
use hub::Hub;
use lock::Lock;
use resolve::{PackageFiles, PackageResolver, ResolvedPackage};
use spec::SpecReader;

/// Settings for [`install_packages`](crate::install_packages).
#[derive(Debug, Clone, Default)]
pub struct DepsOptions {
    /// Take the newest allowed versions, instead of those in `package-lock.yml`.
    pub upgrade: bool,
    /// Write `package-lock.yml` and install nothing.
    pub lock_only: bool,
    /// The package hub. By default `DBT_PACKAGE_HUB_URL`, or else dbt's own.
    pub hub_url: Option<String>,
    /// Which warnings are errors. `None` leaves it to the `flags:` of `dbt_project.yml`.
    pub warn_error: Option<WarnError>,
}

/// A name for each package that the project in `root` lists.
pub(crate) fn declared(root: &Path) -> Result<Vec<String>> {
    let (_, entries) = spec::entries(root, "")?;
    let entries = entries
        .iter()
        .unique_by(|it| (spec::label(it), it["subdirectory"].as_str()));
    Ok(entries.map(spec::label).collect())
}

/// Installs a project's packages and their dependencies, as `dbt deps` does. `report` receives progress messages. On
/// failure, the installed packages and the lock file are unchanged.
pub async fn install(
    options: &ProjectOptions,
    deps: &DepsOptions,
    report: &mut (dyn FnMut(String) + Send),
) -> Result<()> {
    let paths = options.paths()?;
    let (root, dir) = (paths.root.as_path(), paths.packages_dir.as_path());
    let reader = SpecReader::new(options.vars.clone());
    let specs = reader.specs(root, "")?;
    // `--upgrade` ignores a damaged lock file, since it writes a new one.
    let old = match Lock::read(root) {
        Err(_) if deps.upgrade => None,
        old => old?,
    };
    if specs.is_empty() && old.is_none() {
        report("The project lists no packages".to_owned());
        return Ok(());
    }
    let real_dir = dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
    let mut own = paths.source_dirs.iter().map(PathBuf::as_path).chain([root]);
    if own.any(|it| it.starts_with(dir) || it.starts_with(&real_dir)) {
        let cause = "`packages-install-path` holds the project's own files; give packages a folder of their own";
        return Err(Error::file("dbt_project.yml", cause));
    }
    let fail = |cause: io::Error| Error::file(files::display(dir, root), cause);
    let mut scratch = tempfile::Builder::new();
    let scratch = scratch.prefix(".accrete-");
    let scratch = match deps.lock_only {
        true => scratch.tempdir(),
        // On the same disk, so that a rename installs it.
        false => fs::create_dir_all(dir).and_then(|()| scratch.tempdir_in(dir)),
    };
    let scratch = scratch.map_err(fail)?;

    let (hash, old, unpinned) = (lock::hash(&specs), old.unwrap_or_default(), Lock::default());
    let mut resolver = PackageResolver {
        root,
        reader: &reader,
        hub: Hub::new(deps.hub_url.clone()),
        pins: if old.hash == hash && !deps.upgrade {
            &old
        } else {
            &unpinned
        },
        scratch: scratch.path(),
        warnings: Vec::new(),
    };
    let packages = resolver.resolve(&specs).boxed().await?;
    let warn_error = WarnError::over(deps.warn_error.as_ref(), &paths.flags)?.unwrap_or_default();
    let warnings = warn_error.check(std::mem::take(&mut resolver.warnings))?;
    warnings.into_iter().unique().for_each(&mut *report);
    check_names(&packages, &reader.project_name(root, ".")?)?;
    if !deps.lock_only {
        let mut ready = Vec::new();
        for package in &packages {
            let folder = resolver.fetch(&package.files).boxed().await?;
            reader.project_name(&folder, &package.label)?;
            ready.push((package, folder));
        }
        exchange(&paths, scratch.path(), &ready, &old).map_err(fail)?;
        for package in &packages {
            report(format!("Installed {} from {}", package.name, package.label));
        }
    }
    let entries = packages.into_iter().map(|it| old.respell(it.locked));
    let new = Lock {
        entries: entries.collect(),
        hash,
    };
    if !new.locks_the_same_as(&old) {
        new.write(root)?;
        report(format!("Wrote {}", lock::FILE));
    }
    Ok(())
}

fn check_names(packages: &[ResolvedPackage], project: &str) -> Result<()> {
    for (position, package) in packages.iter().enumerate() {
        let ResolvedPackage { name, label, .. } = package;
        let other = match packages[..position].iter().find(|it| it.name == *name) {
            Some(other) => other.label.as_str(),
            None if name == project => "the project",
            None => continue,
        };
        return Err(Error::Config(format!(
            "{label} and {other} are both named `{name}`; list only one of them"
        )));
    }
    Ok(())
}

/// Moves the old packages into `scratch` and the new ones into place. A failure undoes the moves.
fn exchange(
    paths: &ProjectPaths,
    scratch: &Path,
    ready: &[(&ResolvedPackage, PathBuf)],
    old: &Lock,
) -> io::Result<()> {
    let dir = paths.packages_dir.canonicalize()?;
    let is_linked = |package: &ResolvedPackage| matches!(package.files, PackageFiles::Linked(_));
    let holds_a_source = |place: &Path| {
        (ready.iter()).any(|(package, folder)| is_linked(package) && folder.starts_with(place))
    };
    let mut moves = Vec::new();
    for entry in fs::read_dir(&dir)? {
        let place = entry?.path();
        let name = place.file_name().unwrap_or_default().to_string_lossy();
        let is_package = place.is_symlink() || place.join("dbt_project.yml").is_file();
        // A folder outside the project may hold what other projects installed.
        let is_ours = dir.starts_with(&paths.root) || old.has_name(&name);
        let is_replaced = ready.iter().any(|(package, _)| package.name == name);
        if (is_replaced || is_package && is_ours) && !holds_a_source(&place) {
            moves.push((place.clone(), scratch.join(format!("old-{name}"))));
        }
    }
    for (package, folder) in ready {
        let place = dir.join(&package.name);
        if !is_linked(package) {
            moves.push((folder.clone(), place));
        } else if folder.parent() != Some(dir.as_path()) {
            let link = scratch.join(format!("link-{}", package.name));
            #[cfg(unix)]
            std::os::unix::fs::symlink(folder, &link)?;
            #[cfg(windows)]
            std::os::windows::fs::symlink_dir(folder, &link)?;
            moves.push((link, place));
        }
    }
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = fs::rename(from, to) {
            for (from, to) in moves[..done].iter().rev() {
                fs::rename(to, from)?;
            }
            return Err(error);
        }
    }
    Ok(())
}
