//! Deletes a project's `clean-targets`.

use std::path::{Path, PathBuf};

use crate::ProjectOptions;
use crate::dbt::project::display;
use crate::error::{Error, Result};

/// Files and folders that `clean` must never delete.
const PROJECT_FILES: [&str; 7] = [
    "dbt_project.yml",
    "profiles.yml",
    "packages.yml",
    "dependencies.yml",
    "selectors.yml",
    "vars.yml",
    ".git",
];

/// Deletes the `clean-targets` of `dbt_project.yml`, or else the `target-path`, and returns the deleted paths.
///
/// If any of them is outside the project, or overlaps the project's own files or a lake, it fails and deletes nothing.
pub fn clean(options: &ProjectOptions) -> Result<Vec<PathBuf>> {
    let paths = options.paths()?;
    let real = |path: &Path| paths.root.join(path).canonicalize().ok();
    let root = real(&paths.root).unwrap_or_else(|| paths.root.clone());
    let outputs = [real(&paths.target_dir), real(&paths.packages_dir)];
    let own = (paths.source_dirs.iter().map(PathBuf::as_path)).chain(PROJECT_FILES.map(Path::new));
    let own: Vec<_> = own.filter_map(real).collect();
    let lake = options
        .absolute_lake()?
        .and_then(|lake| real(Path::new(&lake)));
    let mut to_delete = Vec::new();
    for entry in &paths.clean_targets {
        let Some(path) = locate(&root.join(entry)) else {
            continue;
        };
        let overlaps = |other: &PathBuf| other.starts_with(&path) || path.starts_with(other);
        // With `model-paths: [.]` every path overlaps the models, so exempt the known output folders.
        let is_output = outputs.iter().flatten().any(|it| *it == path);
        let obstacle = if root.starts_with(&path) {
            "holds the project itself"
        } else if !path.starts_with(&root) {
            "lies outside the project"
        } else if own
            .iter()
            .any(|it| overlaps(it) && !(is_output && *it == root))
        {
            "holds the project's own files"
        } else if lake.iter().any(overlaps) || touches_table(&path, &root) {
            "holds tables of a lake"
        } else {
            to_delete.push(path);
            continue;
        };
        return Err(Error::file(
            "dbt_project.yml",
            format!(
                "`{entry}` {obstacle}, so nothing is deleted; list only build outputs under `clean-targets`"
            ),
        ));
    }
    for path in &to_delete {
        let removed = match path.symlink_metadata() {
            Ok(found) if found.is_dir() => std::fs::remove_dir_all(path),
            Ok(_) => std::fs::remove_file(path),
            // It was inside a folder that has just been deleted.
            Err(_) => Ok(()),
        };
        removed.map_err(|error| {
            Error::file(
                display(path, &root),
                format!("could not be deleted: {error}"),
            )
        })?;
    }
    Ok(to_delete)
}

/// The canonical form of `path`, if it exists. A symlink in the last component is not followed.
fn locate(path: &Path) -> Option<PathBuf> {
    let real = match path.parent().zip(path.file_name()) {
        Some((folder, name)) => folder.canonicalize().ok()?.join(name),
        None => path.canonicalize().ok()?,
    };
    real.symlink_metadata().is_ok().then_some(real)
}

/// Whether `path` contains a Delta table or is inside one. This protects every target's lake without reading a profile.
fn touches_table(path: &Path, root: &Path) -> bool {
    let mut above = path
        .ancestors()
        .take_while(|folder| folder.starts_with(root));
    let mut below = walkdir::WalkDir::new(path).into_iter().flatten();
    above.any(|folder| folder.join("_delta_log").exists())
        || below.any(|entry| {
            ["_delta_log", ".accrete-target"]
                .iter()
                .any(|name| entry.file_name() == *name)
        })
}
