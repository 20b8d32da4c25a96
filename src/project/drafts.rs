//! Finds the models and snapshots in a project's files.

use super::files::ProjectFile;
use super::properties::Properties;
use crate::error::{Error, Result};
use crate::template::snapshot_blocks;

/// A model or snapshot whose template has not been rendered yet.
pub(super) struct Draft {
    pub(super) name: String,
    /// The file that defines it.
    pub(super) path: String,
    pub(super) fqn: Vec<String>,
    /// `None` for a Python model.
    pub(super) template: Option<String>,
}

impl Draft {
    fn new(
        project: &str,
        folders: &[String],
        name: &str,
        path: &str,
        template: Option<String>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            path: path.to_owned(),
            fqn: [&[project.to_owned()], folders, &[name.to_owned()]].concat(),
            template,
        }
    }
}

/// One model for each SQL or Python file.
pub(super) fn models(project: &str, files: &[ProjectFile]) -> Result<Vec<Draft>> {
    let mut drafts = Vec::new();
    for file in files {
        let template = match file.extension.as_str() {
            "sql" => Some(file.read()?),
            "py" => None,
            _ => continue,
        };
        drafts.push(Draft::new(
            project,
            &file.folders,
            &file.stem,
            &file.path,
            template,
        ));
    }
    Ok(drafts)
}

/// The `{% snapshot %}` blocks of `files`, and the YAML entries that have a `relation`.
pub(super) fn snapshots(
    project: &str,
    files: &[ProjectFile],
    properties: &Properties,
    warnings: &mut Vec<String>,
) -> Result<Vec<Draft>> {
    let mut drafts = Vec::new();
    for file in files.iter().filter(|file| file.extension == "sql") {
        let blocks = snapshot_blocks(&file.path, &file.read()?)?;
        if blocks.is_empty() {
            warnings.push(format!(
                "{}: there is no {{% snapshot name %}} block, so the file has no effect",
                file.path
            ));
        }
        // A file may hold several, so dbt counts its name as one more folder.
        let folders = [&file.folders[..], std::slice::from_ref(&file.stem)].concat();
        for (name, template) in blocks {
            drafts.push(Draft::new(
                project,
                &folders,
                &name,
                &file.path,
                Some(template),
            ));
        }
    }
    for (name, entry) in &properties.snapshots {
        let Some(relation) = &entry.relation else {
            continue;
        };
        let function = relation
            .split_once('(')
            .map(|(function, _)| function.trim());
        if !matches!(function, Some("ref" | "source")) {
            return Err(Error::file(
                &entry.file,
                format!(
                    "snapshot `{name}`: `relation` must be ref('model') or source('source', 'table'), with no braces"
                ),
            ));
        }
        let template = format!("select * from {{{{ {relation} }}}}");
        drafts.push(Draft::new(
            project,
            &entry.folders,
            name,
            &entry.file,
            Some(template),
        ));
    }
    Ok(drafts)
}
