//! The default location of the lake: next to the profile's DuckDB file, where dbt would keep the tables. The project's
//! folder is a poor default, since an orchestrator may run a temporary copy of it.

use std::path::{Path, PathBuf};

use super::{Target, locate};
use crate::dbt::project::target_guard;

const FOLDER: &str = "lake";

/// The file that DuckDB would open for a profile's `path`, which starts at `base`. `None` if it
/// names no file on this machine, as `:memory:`, `md:shop` and `s3://b/shop.duckdb` do.
pub(super) fn database_file(path: &str, base: &Path) -> Option<PathBuf> {
    let prefixes = ["ducklake:", "sqlite:", "duckdb:"].into_iter();
    let path = prefixes.fold(path, |path, it| path.strip_prefix(it).unwrap_or(path));
    // One letter before a colon is a drive.
    let is_scheme = |start: &str| start.len() != 1 && !start.contains(['/', '\\']);
    if path
        .split_once(':')
        .is_some_and(|(start, _)| is_scheme(start))
    {
        return None;
    }
    // An orchestrator may link the project's files and folders into a temporary one.
    let file = PathBuf::from(locate(path, base));
    let file = match std::fs::read_link(&file) {
        Ok(to) => file.parent()?.join(to),
        Err(_) => file,
    };
    Some(real(file.parent()?).join(file.file_name()?))
}

/// Resolves symlinks in the part of `folder` that exists.
fn real(folder: &Path) -> PathBuf {
    let found = folder.ancestors().find_map(|above| {
        let below = folder.strip_prefix(above).ok()?;
        Some(above.canonicalize().ok()?.iter().chain(below).collect())
    });
    found.unwrap_or_else(|| folder.to_owned())
}

/// The base for a relative `path` in a profile. It is the current folder, as in dbt-duckdb, unless the profile or the
/// current folder is inside the project. Then it is the project's folder.
pub(super) fn base_of_paths(root: &Path, profiles_file: &Path) -> PathBuf {
    let is_within = |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(root));
    match std::env::current_dir() {
        Ok(here) if !is_within(&here) && !profiles_file.parent().is_some_and(is_within) => here,
        _ => root.to_owned(),
    }
}

impl Target {
    /// Points a default lake next to the database file. It stays in the project if it already holds this target's
    /// tables there, or if the file is in one of the `disposable` folders.
    pub(in crate::dbt::project) fn settle_lake(&mut self, root: &Path, disposable: &[PathBuf]) {
        let folder = self.database_file.as_deref().and_then(Path::parent);
        if let Some(folder) = folder.filter(|it| !self.names_lake && *it != root)
            && !disposable.iter().any(|it| folder.starts_with(real(it)))
            && !target_guard::holds_tables_of(self, &root.join(FOLDER))
        {
            self.lake = locate(FOLDER, folder);
        }
    }

    /// The database file's folder and name, if the lake lies beside it.
    pub(in crate::dbt::project) fn file_beside_lake(&self) -> Option<(&Path, String)> {
        let file = self.database_file.as_deref()?;
        let lake = Some(Path::new(&self.lake)).filter(|it| it.is_absolute())?;
        let name = file.file_name()?.to_string_lossy().into_owned();
        let folder = file.parent()?;
        (real(lake.parent()?) == folder).then_some((folder, name))
    }
}
