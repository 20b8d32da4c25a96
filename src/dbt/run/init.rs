//! Starts a new project.

use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const IGNORE_FILE: &str = ".gitignore";

const FILES: [(&str, &str); 6] = [
    ("dbt_project.yml", include_str!("starter/dbt_project.yml")),
    (
        "seeds/order_updates.csv",
        include_str!("starter/seeds/order_updates.csv"),
    ),
    (
        "models/orders.sql",
        include_str!("starter/models/orders.sql"),
    ),
    (
        "models/revenue.sql",
        include_str!("starter/models/revenue.sql"),
    ),
    (
        "models/schema.yml",
        include_str!("starter/models/schema.yml"),
    ),
    (IGNORE_FILE, "/lake\n/target\n/dbt_packages\n"),
];

/// Writes a small working project into `folder`, named after the folder, and returns the new files.
///
/// If any of them already exists, it fails and writes nothing. An existing `.gitignore` is just kept.
pub fn init(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let folder = folder.as_ref();
    let mut files = Vec::new();
    for (name, text) in FILES {
        let path = folder.join(name);
        if path.symlink_metadata().is_err() {
            files.push((path, text));
        } else if name != IGNORE_FILE {
            return Err(Error::file(
                path.display(),
                "this file exists, and init replaces nothing; name a new folder, as in `accrete init shop`",
            ));
        }
    }
    let unwritten =
        |path: &Path, error| Error::file(path.display(), format!("could not be written: {error}"));
    let real = std::fs::create_dir_all(folder).and_then(|()| folder.canonicalize());
    let name = project_name(&real.map_err(|error: std::io::Error| unwritten(folder, error))?);
    for (path, text) in &files {
        std::fs::create_dir_all(path.parent().unwrap_or(folder))
            .and_then(|()| std::fs::File::create_new(path))
            .and_then(|mut file| file.write_all(text.replace("PROJECT_NAME", &name).as_bytes()))
            .map_err(|error| unwritten(path, error))?;
    }
    Ok(files.into_iter().map(|(path, _)| path).collect())
}

/// dbt allows letters, digits and underscores, with no leading digit, and reserves the name `dbt`.
fn project_name(folder: &Path) -> String {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    match name.trim_matches('_') {
        name if name != "dbt" && name.starts_with(|c: char| c.is_ascii_alphabetic()) => {
            name.to_owned()
        }
        "" => "project".to_owned(),
        name => format!("project_{name}"),
    }
}
