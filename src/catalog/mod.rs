//! Name resolution: from names in SQL to the lake's tables, views, registered data and source files.

mod columns;
mod definitions;
mod dependencies;
mod file_types;
mod file_version;
mod information;
mod input;
mod macros;
mod name;
mod recorder;
mod relations;
mod replaced_files;
mod retyping;
mod scope;
mod serve;
mod source_files;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use parking_lot::RwLock;

pub(crate) use crate::sql::sql_type;
pub use columns::ColumnInfo;
pub use definitions::{Definition, Definitions};
pub(crate) use dependencies::{Dependencies, hash_of, spelled};
pub(crate) use file_types::{TypeMemory, UNTYPED};
pub(crate) use file_version::FileVersion;
pub(crate) use information::{description, table_names};
pub(crate) use input::{Difference, Input, InputVersion};
pub use name::TableName;
pub(crate) use recorder::{Copies, InputRecorder, InputVersions, ReadBudget};
pub use relations::RelationKind;
pub(crate) use scope::Scope;
pub(crate) use source_files::{Editions, GoneFiles, Paths, SourceFiles};

use crate::error::{Error, Result};
use crate::sources::Base;
use crate::storage::{Location, Stores};

/// Everything that a name can refer to. A [`Scope`] adds the table versions that one run sees.
#[derive(Clone)]
pub(crate) struct Catalog {
    pub lake: Location,
    /// The database and schema of an unqualified name.
    pub defaults: (String, String),
    /// Where relative file paths start.
    pub base_dir: PathBuf,
    /// The object stores for URLs.
    pub stores: Stores,
    pub definitions: Option<Arc<dyn Definitions>>,
    /// The caller's own data, by lower-case name.
    pub registered: Arc<RwLock<HashMap<String, LogicalPlan>>>,
    /// One connection's temporary tables, by lower-case name.
    pub temporary: Arc<RwLock<HashMap<String, LogicalPlan>>>,
    /// The lower-case names of the caller's own functions.
    pub functions: Arc<RwLock<HashSet<String>>>,
    macros: macros::KnownMacros,
    views_being_planned: information::ViewsBeingPlanned,
}

impl Catalog {
    /// A catalog whose default schema is `lake.main`.
    pub fn new(lake: Location, stores: Stores) -> Self {
        Self {
            lake,
            defaults: ("lake".into(), "main".into()),
            base_dir: ".".into(),
            stores,
            definitions: None,
            registered: Arc::default(),
            temporary: Arc::default(),
            functions: Arc::default(),
            macros: Arc::default(),
            views_being_planned: Arc::default(),
        }
    }

    /// The key in [`Self::temporary`] that `parts` would stand for.
    pub fn temporary_name(&self, parts: &[String]) -> Option<String> {
        let (name, qualifier) = parts.split_last()?;
        let qualifier = qualifier.join(".").to_lowercase();
        (["", "temp", "temp.main"].contains(&qualifier.as_str())).then(|| name.to_lowercase())
    }

    /// The key and the rows of the temporary table that `parts` stands for, if there is one.
    pub fn temporary_table(&self, parts: &[String]) -> Option<(String, LogicalPlan)> {
        let name = self.temporary_name(parts)?;
        let rows = self.temporary.read().get(&name)?.clone();
        Some((name, rows))
    }

    /// The table that one to three name parts stand for.
    pub fn complete(&self, parts: &[String]) -> Result<TableName> {
        let (database, schema) = &self.defaults;
        match parts {
            [name] => TableName::new(database, schema, name),
            [schema, name] => TableName::new(database, schema, name),
            [database, schema, name] => TableName::new(database, schema, name),
            _ => Err(Error::Config(format!(
                "\"{}\" is not a name of the form database.schema.table",
                parts.join(".")
            ))),
        }
    }

    /// The file or folder that a path or URL in SQL names.
    pub fn locate(&self, path: &str) -> Result<Location> {
        self.stores.locate(path, &self.base_dir)
    }

    pub fn base(&self) -> Base<'_> {
        Base {
            dir: &self.base_dir,
            stores: &self.stores,
        }
    }

    /// The table's folder.
    pub fn location(&self, table: &TableName) -> Result<Location> {
        self.lake.join(&table.folder())
    }
}
