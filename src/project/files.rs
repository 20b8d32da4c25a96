//! Finds and reads the files of a project.

use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};

/// A file under one of the project's `*-paths`.
#[derive(Debug)]
pub(super) struct ProjectFile {
    full_path: PathBuf,
    /// Relative to the project, with `/` on every system.
    pub(super) path: String,
    /// The folders between the search path and the file.
    pub(super) folders: Vec<String>,
    pub(super) stem: String,
    /// In lower case.
    pub(super) extension: String,
}

impl ProjectFile {
    pub(super) fn read(&self) -> Result<String> {
        read_text(&self.full_path, &self.path)
    }

    pub(super) fn is_yaml(&self) -> bool {
        matches!(self.extension.as_str(), "yml" | "yaml")
    }
}

/// The text of the file that the user knows as `name`.
pub(super) fn read_text(path: &Path, name: &str) -> Result<String> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            Err(Error::file(name, "the file is not UTF-8; save it as UTF-8"))
        }
        Err(error) => Err(Error::file(name, error)),
    }
}

/// The files under `search_paths`, in order of name. A search path need not exist.
pub(super) fn list(root: &Path, search_paths: &[String]) -> Result<Vec<ProjectFile>> {
    let mut files: Vec<ProjectFile> = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for search_path in search_paths {
        let top = normalize(&root.join(search_path));
        if !top.is_dir() {
            continue;
        }
        let walk = WalkDir::new(&top).follow_links(true).sort_by_file_name();
        for entry in walk
            .min_depth(1)
            .into_iter()
            .filter_entry(|entry| !is_litter(entry.path()))
        {
            let entry = match entry {
                Ok(entry) => entry,
                // Emacs locks a file with a dangling link named `.#file`.
                Err(error) if error.path().is_some_and(is_litter) => continue,
                Err(error) => return Err(Error::file(search_path, error)),
            };
            let path = entry.path();
            if entry.file_type().is_file() && seen.insert(path.to_owned()) {
                let text = |part: Option<&std::ffi::OsStr>| {
                    part.unwrap_or_default().to_string_lossy().into_owned()
                };
                let below = path.parent().and_then(|dir| dir.strip_prefix(&top).ok());
                files.push(ProjectFile {
                    path: display(path, root),
                    folders: below
                        .into_iter()
                        .flatten()
                        .map(|part| text(Some(part)))
                        .collect(),
                    stem: text(path.file_stem()),
                    extension: text(path.extension()).to_lowercase(),
                    full_path: entry.into_path(),
                });
            }
        }
    }
    Ok(files)
}

/// Hidden files and what editors leave behind.
fn is_litter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#', '~']) || name.ends_with('~')
}

/// `path` as the user knows it: relative to the project where it lies inside.
pub(crate) fn display(path: &Path, root: &Path) -> String {
    let path = path.strip_prefix(root).unwrap_or(path).to_string_lossy();
    path.replace(std::path::MAIN_SEPARATOR, "/")
}

/// Resolves `.` and `..` in an absolute path that need not exist.
pub(super) fn normalize(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.components() {
        if part == Component::ParentDir {
            clean.pop();
        } else {
            clean.push(part);
        }
    }
    clean
}
