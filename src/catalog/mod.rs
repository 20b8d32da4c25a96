//! From names in SQL to the lake's tables, views, registered data and source files.

mod definitions;
pub(crate) mod files;
mod name;
mod scope;
mod serve;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use parking_lot::RwLock;

pub use definitions::{Definition, Definitions};
pub use name::TableName;
pub(crate) use scope::Scope;

use crate::error::{Error, Result};
use crate::storage::Location;

/// Everything that a name can mean.
#[derive(Clone)]
pub(crate) struct Catalog {
    pub lake: Location,
    /// The database and schema of a name that gives none.
    pub defaults: (String, String),
    /// Where relative file paths start.
    pub base_dir: PathBuf,
    pub definitions: Option<Arc<dyn Definitions>>,
    /// The caller's own data, by lower-case name.
    pub registered: Arc<RwLock<HashMap<String, LogicalPlan>>>,
}

impl Catalog {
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

    /// The table's folder.
    pub fn location(&self, table: &TableName) -> Result<Location> {
        self.lake.join(&table.folder())
    }
}
