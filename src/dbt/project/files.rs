//! Finds and reads the files of a project.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobMatcher};
use walkdir::WalkDir;

use super::error_location;
use crate::error::{Error, Result};

const MAX_BYTES: u64 = 16 << 20;

/// A file under one of the project's `*-paths`.
#[derive(Debug)]
pub(super) struct ProjectFile {
    pub(super) full_path: PathBuf,
    /// From the root project's folder, with `/` on every system.
    pub(super) path: String,
    /// From its package's folder.
    pub(super) package_path: String,
    /// The folders between the search path, such as `models/`, and the file.
    pub(super) folders: Vec<String>,
    pub(super) stem: String,
    /// In lower case.
    pub(super) extension: String,
}

impl ProjectFile {
    pub(super) fn read(&self) -> Result<String> {
        // Do not even read it: it is probably a data dump.
        if (self.full_path.metadata()).is_ok_and(|file| file.len() > MAX_BYTES) {
            let limit = MAX_BYTES >> 20;
            let cause =
                format!("the file is larger than {limit} MB; split it, or name it in .dbtignore");
            return Err(Error::file(&self.path, cause));
        }
        read_text(&self.full_path, &self.path)
    }

    /// The path below its search path.
    pub(super) fn relative_path(&self) -> String {
        let name = self.path.rsplit('/').next().unwrap_or_default();
        let parts = self.folders.iter().map(String::as_str).chain([name]);
        parts.collect::<Vec<_>>().join("/")
    }

    pub(super) fn is_sql(&self) -> bool {
        self.extension == "sql"
    }

    pub(super) fn is_in(&self, folder: &str) -> bool {
        self.folders.first().is_some_and(|top| top == folder)
    }

    pub(super) fn is_yaml(&self) -> bool {
        matches!(self.extension.as_str(), "yml" | "yaml")
    }
}

/// Reads a UTF-8 file, without its byte order mark and CRLFs. Errors call it `name`.
pub(super) fn read_text(path: &Path, name: &str) -> Result<String> {
    let not_utf8 = || Error::file(name, "the file is not UTF-8; save it as UTF-8");
    match std::fs::read_to_string(path) {
        // UTF-16 with no byte order mark is valid UTF-8 with every other byte zero.
        Ok(text) if text.contains('\0') => Err(not_utf8()),
        Ok(text) if text.starts_with('\u{feff}') || text.contains('\r') => {
            Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
        }
        Ok(text) => Ok(text),
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => Err(not_utf8()),
        Err(error) => Err(Error::file(name, error)),
    }
}

/// The folder of the project or of a package, without the files that its `.dbtignore` excludes.
pub(super) struct ProjectDir<'a> {
    root: &'a Path,
    dir: &'a Path,
    /// Each pattern, and false if it is negated with `!`. The last match decides.
    patterns: Vec<(GlobMatcher, bool)>,
}

impl<'a> ProjectDir<'a> {
    pub(super) fn open(root: &'a Path, dir: &'a Path) -> Result<Self> {
        let (file, mut patterns) = (dir.join(".dbtignore"), Vec::new());
        if file.is_file() {
            let name = display(&file, root);
            let text = read_text(&file, &name)?;
            for (index, line) in text.lines().enumerate() {
                let pattern = ignore_pattern(line).map_err(|error| {
                    error_location::at_line(&name, &text, Some(index + 1), error.kind())
                })?;
                patterns.extend(pattern);
            }
        }
        Ok(Self {
            root,
            dir,
            patterns,
        })
    }

    fn ignores(&self, package_path: &str) -> bool {
        let mut patterns = self.patterns.iter().rev();
        let last = patterns.find(|(pattern, _)| pattern.is_match(package_path));
        last.is_some_and(|(_, ignores)| *ignores)
    }

    /// The files under `search_paths`, in order of name. A search path need not exist.
    pub(super) fn list(&self, search_paths: &[String]) -> Result<Vec<ProjectFile>> {
        let mut files: Vec<ProjectFile> = Vec::new();
        let mut seen = std::collections::HashSet::new();
        for search_path in search_paths {
            let top = normalize(&self.dir.join(search_path));
            if !top.is_dir() {
                continue;
            }
            let walk = WalkDir::new(&top).follow_links(true).sort_by_file_name();
            let walk = walk.min_depth(1).into_iter();
            for entry in walk.filter_entry(|entry| !is_hidden(entry.path())) {
                let entry = match entry {
                    Ok(entry) => entry,
                    // Emacs locks a file with a dangling link named `.#file`.
                    Err(error) if error.path().is_some_and(is_hidden) => continue,
                    Err(error) => return Err(Error::file(display(&top, self.root), error)),
                };
                if entry.file_type().is_file() {
                    let file = self.file(entry.into_path(), &top);
                    if !self.ignores(&file.package_path) && seen.insert(file.path.clone()) {
                        files.push(file);
                    }
                }
            }
        }
        Ok(files)
    }

    /// The file at `full_path`, which lies under the search path `top`.
    pub(super) fn file(&self, full_path: PathBuf, top: &Path) -> ProjectFile {
        let text = |part: &std::ffi::OsStr| part.to_string_lossy().into_owned();
        let below = full_path
            .parent()
            .and_then(|dir| dir.strip_prefix(top).ok());
        ProjectFile {
            path: display(&full_path, self.root),
            package_path: display(&full_path, self.dir),
            folders: below.into_iter().flatten().map(text).collect(),
            stem: text(full_path.file_stem().unwrap_or_default()),
            extension: text(full_path.extension().unwrap_or_default()).to_lowercase(),
            full_path,
        }
    }
}

/// One line of `.dbtignore`, which follows the rules of `.gitignore`, as globs on files.
fn ignore_pattern(line: &str) -> Result<Vec<(GlobMatcher, bool)>, globset::Error> {
    let line = line.trim();
    if line.is_empty() || line.starts_with('#') {
        return Ok(Vec::new());
    }
    let (line, ignores) = (line.strip_prefix('!')).map_or((line, true), |rest| (rest, false));
    let name = line.trim_end_matches('/');
    let anchored = match name.contains('/') {
        true => name.trim_start_matches('/').to_owned(),
        false => format!("**/{name}"),
    };
    let as_folder = format!("{anchored}/**");
    let as_file = (!line.ends_with('/')).then_some(anchored);
    (as_file.into_iter().chain([as_folder]))
        .map(|glob| GlobBuilder::new(&glob).literal_separator(true).build())
        .map(|glob| Ok((glob?.compile_matcher(), ignores)))
        .collect()
}

/// Whether it is a hidden file, or an editor's backup or lock file.
pub(super) fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(['.', '#', '~']) || name.ends_with('~')
}

/// `path` for messages: relative to the project, if it is inside.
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
