//! Where the lake lies when nothing says so: beside DuckDB's database file, which lasts as long as
//! dbt's tables would. The project's folder may be a copy that goes with one task.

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

/// With the links followed in as much of it as exists.
fn real(folder: &Path) -> PathBuf {
    let found = folder.ancestors().find_map(|above| {
        let below = folder.strip_prefix(above).ok()?;
        Some(above.canonicalize().ok()?.iter().chain(below).collect())
    });
    found.unwrap_or_else(|| folder.to_owned())
}

/// The folder at which a relative `path` starts. dbt-duckdb takes the current one. A profile that
/// lies in the project, and a command that is given within it, mean the project's.
pub(super) fn base_of_paths(root: &Path, profiles_file: &Path) -> PathBuf {
    let is_within = |path: &Path| path.canonicalize().is_ok_and(|it| it.starts_with(root));
    match std::env::current_dir() {
        Ok(here) if !is_within(&here) && !profiles_file.parent().is_some_and(is_within) => here,
        _ => root.to_owned(),
    }
}

impl Target {
    /// Moves a lake that nothing names from the project in `root` to the database file, unless it
    /// holds this target's tables already or the file lies in one of the `disposable` folders.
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
