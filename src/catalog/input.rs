//! A query's inputs, their versions, and the rows that they have gained and lost since one.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::logical_expr::LogicalPlan;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::file_version::{FileVersion, Verdict};
use crate::error::{Error, Result};
use crate::scan::FileTable;
use crate::sources::{Contents, FileStamp};

/// A table or a set of files, as one run sees it.
#[derive(Clone)]
pub(crate) struct Input {
    /// The same from run to run. A path may hold a secret, so files get a hash.
    pub id: String,
    /// For messages.
    pub name: String,
    /// Whether it is what an external model wrote. Such files go when their rows are deleted, and do not expire.
    pub is_output: bool,
    pub(super) contents: Contents,
}

/// What a run has read of an input, as a table's state keeps it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum InputVersion {
    Table {
        version: u64,
        digest: String,
    },
    /// By the hash of each file's path.
    Files(BTreeMap<String, FileVersion>),
}

impl InputVersion {
    pub fn files(&self) -> Option<&BTreeMap<String, FileVersion>> {
        match self {
            Self::Files(files) => Some(files),
            Self::Table { .. } => None,
        }
    }
}

/// How an input differs from an earlier version.
pub(crate) struct Difference {
    pub added: Option<LogicalPlan>,
    pub retired: Option<LogicalPlan>,
    /// The stored size of both.
    pub bytes: u64,
    /// How many rows each has, where that is known without reading them.
    pub added_rows: Option<u64>,
    pub retired_rows: Option<u64>,
    /// The position and the path's hash of each source file that `added` reads.
    pub new_files: Vec<(usize, String)>,
    /// The hashes of the source files that may have other rows now. `retired` lacks those that they had.
    pub replaced_files: Vec<String>,
    /// Those of them that have the same size and time, and may only have had their permissions or links changed.
    pub doubtful_files: Vec<String>,
    pub removed_files: Vec<String>,
}

impl Default for Difference {
    fn default() -> Self {
        Self {
            added: None,
            retired: None,
            bytes: 0,
            added_rows: Some(0),
            retired_rows: Some(0),
            new_files: Vec::new(),
            replaced_files: Vec::new(),
            doubtful_files: Vec::new(),
            removed_files: Vec::new(),
        }
    }
}

impl Input {
    pub fn seen(&self) -> InputVersion {
        self.seen_after(None)
    }

    /// Its version, with what `before` knows of the bytes of the files that have not changed since.
    pub(super) fn seen_after(&self, before: Option<&InputVersion>) -> InputVersion {
        let before = |file: &FileStamp| before?.files()?.get(&file.path);
        match &self.contents {
            Contents::Table(table) => InputVersion::Table {
                version: table.logged_number(),
                digest: table.digest(),
            },
            Contents::Files(files, _) => InputVersion::Files(
                files
                    .iter()
                    .map(|it| (it.path.clone(), FileVersion::of(it, before(it))))
                    .collect(),
            ),
        }
    }

    pub(super) fn stamps(&self) -> &[FileStamp] {
        match &self.contents {
            Contents::Table(_) => &[],
            Contents::Files(files, _) => files,
        }
    }

    pub fn is_table(&self) -> bool {
        matches!(self.contents, Contents::Table(_))
    }

    pub fn bytes(&self) -> u64 {
        match &self.contents {
            Contents::Table(table) => table.files().bytes(),
            Contents::Files(files, _) => files.iter().map(|file| file.bytes).sum(),
        }
    }

    /// How many rows it has, if its log or footers tell.
    pub fn rows(&self) -> Option<u64> {
        match &self.contents {
            Contents::Table(table) => {
                let files = table.files().files.iter();
                (files.map(|it| Some(it.stats.num_records?.saturating_sub(it.dead_rows())))).sum()
            }
            Contents::Files(files, _) => files.iter().map(|file| file.rows).sum(),
        }
    }

    /// When each file was written, in milliseconds since 1970.
    pub fn file_times(&self) -> Vec<i64> {
        match &self.contents {
            Contents::Table(table) => table.file_times(),
            Contents::Files(files, _) => files.iter().map(|file| file.milliseconds).collect(),
        }
    }

    /// The rows of the files at these positions.
    pub fn rows_of(&self, files: &[usize]) -> Result<LogicalPlan> {
        scan(match &self.contents {
            Contents::Table(table) => {
                Arc::new(FileTable::new(table.files().clone()).of_files(files))
            }
            Contents::Files(_, source) => source.of_files(files),
        })
    }

    /// Whether it is sure to have the files that it had at `seen`. This reads nothing.
    pub fn is_same_as(&self, seen: &InputVersion) -> bool {
        match (&self.contents, seen) {
            (Contents::Table(table), InputVersion::Table { digest, .. }) => {
                table.digest() == *digest
            }
            (Contents::Files(files, _), InputVersion::Files(seen)) => {
                let is_same = |file: &FileStamp| {
                    (seen.get(&file.path)).is_some_and(|it| it.verdict(file) == Verdict::Same)
                };
                files.len() == seen.len()
                    && files.iter().map(|file| &file.path).all_unique()
                    && files.iter().all(is_same)
            }
            _ => false,
        }
    }

    /// How it has changed since `seen`. An error says why that is not known.
    pub async fn since(&self, seen: &InputVersion) -> Result<Difference> {
        match (&self.contents, seen) {
            _ if self.is_same_as(seen) => Ok(Difference::default()),
            (Contents::Table(table), InputVersion::Table { version, digest }) => {
                let changes = table.changes_since(*version, digest).await?;
                Ok(Difference {
                    added_rows: Some(changes.added.as_ref().map_or(0, |it| it.rows)),
                    retired_rows: Some(changes.retired.as_ref().map_or(0, |it| it.rows)),
                    bytes: changes
                        .added
                        .iter()
                        .chain(&changes.retired)
                        .map(|rows| rows.bytes)
                        .sum(),
                    added: changes
                        .added
                        .map(|rows| scan(Arc::new(rows.table)))
                        .transpose()?,
                    retired: changes
                        .retired
                        .map(|rows| scan(Arc::new(rows.table)))
                        .transpose()?,
                    ..Difference::default()
                })
            }
            (Contents::Files(files, _), InputVersion::Files(seen)) => {
                for file in files.iter() {
                    if seen.get(&file.path).is_some_and(|it| it.wants_hash(file)) {
                        // One that cannot be read counts as changed, and its scan reports why.
                        _ = file.hashed().await;
                    }
                }
                let verdict = |file: &FileStamp| Some(seen.get(&file.path)?.verdict(file));
                let new = (files.iter()).positions(|file| verdict(file) != Some(Verdict::Same));
                let new = new.collect_vec();
                let doubtful = (files.iter()).filter(|it| verdict(it) == Some(Verdict::Doubtful));
                let paths = || new.iter().map(|&file| files[file].path.clone());
                let present: std::collections::HashSet<_> =
                    files.iter().map(|file| &file.path).collect();
                Ok(Difference {
                    added: (!new.is_empty()).then(|| self.rows_of(&new)).transpose()?,
                    retired: None,
                    added_rows: new.iter().map(|&file| files[file].rows).sum(),
                    retired_rows: Some(0),
                    bytes: new.iter().map(|&file| files[file].bytes).sum(),
                    new_files: new.iter().copied().zip(paths()).collect(),
                    replaced_files: paths().filter(|path| seen.contains_key(path)).collect(),
                    doubtful_files: doubtful.map(|it| it.path.clone()).collect(),
                    removed_files: seen
                        .keys()
                        .filter(|path| !present.contains(path))
                        .cloned()
                        .collect(),
                })
            }
            _ => Err(Error::NotFound(
                "it has changed between a table and plain files".into(),
            )),
        }
    }
}

pub(super) fn scan(table: Arc<dyn TableProvider>) -> Result<LogicalPlan> {
    Ok(crate::sql::unique_scan("changes", table)?)
}
