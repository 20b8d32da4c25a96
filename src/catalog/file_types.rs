//! Remembered types for CSV and JSON sources.
//!
//! Inferring from a sample alone would change a column's type whenever the files change. So an incremental table stores
//! the types in a table property, and later runs of its model read the files with them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use datafusion::common::TableReference;
use indexmap::IndexMap;
use parking_lot::Mutex;

use super::{Scope, TableName};
use crate::error::{Error, Result};
use crate::sources::short_hash;
use crate::sources::{Blank, Retry, SourceTypes, SourceTyping};
use crate::table::{Staged, TableVersion};

/// The pinned setting that holds the types.
const FILE_TYPES: &str = "file_types";
/// The pinned setting that lists the columns whose type is unknown, because they have had no value yet.
pub(crate) const UNTYPED: &str = "untyped";

/// Columns, each with the name of its type.
type AdoptedTypes = Vec<(String, String)>;

/// The type memory that all attempts of a run share. Only a run whose table remembers types has one.
#[derive(Clone, Default)]
pub(crate) struct TypeMemory {
    /// The table whose remembered types apply. `None` in a full refresh, which infers them again.
    table: Option<TableName>,
    /// Lets a reader ask for the run to restart with other types. `None` if the run cannot restart.
    pub retry: Option<Arc<Retry>>,
    /// The types set by [`Self::adopt`], by source.
    adopted: Arc<Mutex<HashMap<String, AdoptedTypes>>>,
}

impl TypeMemory {
    pub fn of(table: Option<TableName>) -> Self {
        Self {
            table,
            ..Self::default()
        }
    }

    /// Reads `column` of `source` as the type `name` from now on. Returns false if it already had an adopted type.
    pub fn adopt(&self, source: &SourceTyping, column: &str, name: String) -> bool {
        let mut adopted = self.adopted.lock();
        let columns = adopted.entry(source.source.clone()).or_default();
        let is_new = columns.iter().all(|(own, _)| own != column);
        columns.extend(is_new.then(|| (column.to_owned(), name)));
        is_new
    }
}

/// What a [`Scope`] knows about the types of the files that it opens.
#[derive(Clone, Default)]
pub(crate) struct FileTypes {
    pub memory: Option<TypeMemory>,
    /// For a query with no `memory`, such as a view or test: the types that the lake's tables remember.
    pub(super) borrowed: Option<Arc<Vec<SourceTypes>>>,
    pub(super) blank: Blank,
    /// As in [`SourceTyping::beside`].
    pub(super) beside: BTreeSet<String>,
    /// As in [`SourceTyping::wanted`].
    pub(super) wanted: BTreeSet<String>,
    /// The sources whose types were inferred, or could not be.
    pub(super) doubtful: Arc<Mutex<HashSet<String>>>,
    /// By the name of the scan, in the order in which they were opened.
    opened: Arc<Mutex<IndexMap<TableReference, Arc<SourceTyping>>>>,
}

impl FileTypes {
    pub fn of_scan(&self, scan: &TableReference) -> Option<Arc<SourceTyping>> {
        self.opened.lock().get(scan).cloned()
    }

    pub fn any(&self, test: impl Fn(&SourceTyping) -> bool) -> bool {
        self.opened.lock().values().any(|typing| test(typing))
    }

    pub fn all(&self) -> Vec<Arc<SourceTyping>> {
        self.opened.lock().values().cloned().collect()
    }

    pub(super) fn add(&self, scan: TableReference, typing: SourceTyping) {
        self.opened.lock().insert(scan, Arc::new(typing));
    }

    /// The initial [`SourceTyping`] for a source. `identity` is the call that reads it, with its paths and options.
    pub(super) fn begin(&self, identity: &str, paths: &[String], blank: Blank) -> SourceTyping {
        let source = short_hash(identity);
        let memory = self.memory.as_ref();
        let adopted = memory.and_then(|it| it.adopted.lock().get(&source).cloned());
        SourceTyping {
            pattern: short_hash(&paths.join("\n").replace(|c: char| c.is_ascii_digit(), "")),
            adopted: adopted.unwrap_or_default(),
            retry: memory.and_then(|it| it.retry.clone()),
            beside: self.beside.clone(),
            wanted: self.wanted.clone(),
            source,
            blank,
            ..SourceTyping::default()
        }
    }
}

impl Scope {
    /// The table whose remembered types apply, if there is one.
    pub async fn remembering_table(&self) -> Result<Option<Arc<TableVersion>>> {
        let memory = self.types.memory.as_ref();
        let Some(table) = memory.and_then(|it| it.table.as_ref()) else {
            return Ok(None);
        };
        let table = self.version(table).await?;
        Ok(table.filter(|it| !it.is_view() && !it.is_trial()))
    }

    /// The remembered or borrowed types to read `source` with. `None` if this scope uses neither.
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

    /// A scope for checking a view. Like an incremental model, it sees columns that only later files have.
    pub fn checking_view(mut self) -> Self {
        self.types.borrowed = Some(Arc::default());
        self
    }

    /// Records in `staged` the types of the files that this scope has opened.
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
    /// The lower-case names of the columns that come from a source column with no value yet.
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
