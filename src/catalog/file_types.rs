//! The types with which one run reads CSV and JSON files.
//!
//! A sample alone would give a column another type whenever the files change. So a table that
//! grows from run to run keeps the types in a property, and its model reads the files with them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::TableReference;
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::{Scope, TableName};
use crate::error::{Error, Result};
use crate::sources::short_hash;
use crate::sources::{Blank, Retry, SourceTypes, Typing};
use crate::table::{Staged, TableVersion};

/// The pinned setting that holds the types.
const FILE_TYPES: &str = "file_types";
/// The pinned setting that lists a table's untyped columns.
pub(crate) const UNTYPED: &str = "untyped";

/// Columns, each with the name of its type.
type AdoptedTypes = Vec<(String, String)>;

/// What all attempts of a run share, if its table remembers types.
#[derive(Clone, Default)]
pub(crate) struct TypeMemory {
    /// The table whose types hold. `None` in a full refresh, which guesses anew.
    table: Option<TableName>,
    /// `None` unless the run starts again when that is requested.
    pub retry: Option<Arc<Retry>>,
    /// By source.
    adopted: Arc<Mutex<HashMap<String, AdoptedTypes>>>,
}

impl TypeMemory {
    pub fn of(table: Option<TableName>) -> Self {
        Self {
            table,
            ..Self::default()
        }
    }

    /// Has `column` of `source` be read as the type called `name` from now on. Tells whether that is new.
    pub fn adopt(&self, source: &Typing, column: &str, name: String) -> bool {
        let mut adopted = self.adopted.lock();
        let columns = adopted.entry(source.source.clone()).or_default();
        let is_new = columns.iter().all(|(own, _)| own != column);
        columns.extend(is_new.then(|| (column.to_owned(), name)));
        is_new
    }
}

/// A scope's part in this.
#[derive(Clone, Default)]
pub(crate) struct FileTypes {
    pub memory: Option<TypeMemory>,
    /// Without a memory, the types that other tables remember.
    pub(super) borrowed: Option<Arc<Vec<SourceTypes>>>,
    pub(super) blank: Blank,
    /// The patterns of the sources that one query reads side by side.
    pub(super) beside: BTreeSet<String>,
    /// As in [`Typing::wanted`].
    pub(super) wanted: BTreeSet<String>,
    /// The sources whose types were guessed, or could not be.
    pub(super) doubtful: Arc<Mutex<HashSet<String>>>,
    /// By the name of the scan, in the order in which they were opened.
    opened: Arc<Mutex<IndexMap<TableReference, Arc<Typing>>>>,
}

impl FileTypes {
    pub fn of_scan(&self, scan: &TableReference) -> Option<Arc<Typing>> {
        self.opened.lock().get(scan).cloned()
    }

    pub fn any(&self, test: impl Fn(&Typing) -> bool) -> bool {
        self.opened.lock().values().any(|typing| test(typing))
    }

    pub fn all(&self) -> Vec<Arc<Typing>> {
        self.opened.lock().values().cloned().collect()
    }

    pub(super) fn add(&self, scan: TableReference, typing: Typing) {
        self.opened.lock().insert(scan, Arc::new(typing));
    }

    /// The start of the typing of a source, which the query reads as `identity` says.
    pub(super) fn begin(&self, identity: &str, paths: &[String], blank: Blank) -> Typing {
        let source = short_hash(identity);
        let memory = self.memory.as_ref();
        let adopted = memory.and_then(|it| it.adopted.lock().get(&source).cloned());
        Typing {
            pattern: short_hash(&paths.join("\n").replace(|c: char| c.is_ascii_digit(), "")),
            adopted: adopted.unwrap_or_default(),
            retry: memory.and_then(|it| it.retry.clone()),
            beside: self.beside.clone(),
            wanted: self.wanted.clone(),
            source,
            blank,
            ..Typing::default()
        }
    }
}

impl Scope {
    /// The table whose remembered types hold, if there is one.
    pub async fn remembering_table(&self) -> Result<Option<Arc<TableVersion>>> {
        let memory = self.types.memory.as_ref();
        let Some(table) = memory.and_then(|it| it.table.as_ref()) else {
            return Ok(None);
        };
        let table = self.version(table).await?;
        Ok(table.filter(|it| !it.is_view() && !it.is_trial()))
    }

    /// What is remembered for `source`. `None` if it is read for nothing that remembers types.
    pub(super) async fn known_types(&self, source: &str) -> Result<Option<Vec<SourceTypes>>> {
        if self.types.memory.is_some() {
            return self.remembered().await.map(Some);
        }
        let borrowed = self.types.borrowed.as_ref();
        Ok(borrowed.map(|all| {
            all.iter()
                .filter(|it| it.source == source)
                .cloned()
                .collect()
        }))
    }

    async fn remembered(&self) -> Result<Vec<SourceTypes>> {
        let table = self.remembering_table().await?;
        table.map_or(Ok(Vec::new()), |table| table.file_types())
    }

    /// A scope in which to check a view. It has the columns of later files, as for an incremental reader.
    pub fn checking_view(mut self) -> Self {
        self.types.borrowed = Some(Arc::default());
        self
    }

    /// Has the table's next version remember the types of the files that this scope has opened.
    pub async fn remember_types(&self, staged: &mut Staged) -> Result<()> {
        if self.types.memory.is_none() || !self.types.any(|_| true) {
            return Ok(());
        }
        let mut known = self.remembered().await?;
        for typing in self.types.opened.lock().values() {
            typing.update(&mut known);
        }
        let text = serde_json::to_string(&known).map_err(Error::internal)?;
        staged.repin(FILE_TYPES, (!known.is_empty()).then_some(text))
    }
}

impl TableVersion {
    /// The columns that come from one with no value yet, in lower case.
    pub fn untyped_columns(&self) -> BTreeSet<String> {
        let names = self.pinned(UNTYPED).map(serde_json::from_str);
        names.and_then(Result::ok).unwrap_or_default()
    }

    pub(super) fn file_types(&self) -> Result<Vec<SourceTypes>> {
        serde_json::from_str(self.pinned(FILE_TYPES).unwrap_or("[]")).map_err(|cause| {
            Error::Config(format!(
                "the table's property accrete.pinned.{FILE_TYPES} is damaged ({cause}); remove it, or run with RunOptions::full_refresh"
            ))
        })
    }
}
