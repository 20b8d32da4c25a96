//! Names that a project defines.

use super::TableName;
use crate::error::Result;

/// What a name stands for.
#[derive(Debug, Clone)]
pub enum Definition {
    /// A table in the lake, perhaps under another name.
    Table(TableName),
    /// A view, which is planned each time that it is read.
    Query {
        /// Its query.
        sql: String,
        /// The file that defines it, for errors.
        origin: String,
    },
}

/// Tells the engine of views and aliases. It is asked after registered data and before the lake.
pub trait Definitions: Send + Sync {
    /// What a name of one to three parts stands for, if it is defined here.
    fn lookup(&self, parts: &[String]) -> Result<Option<Definition>>;

    /// The views, so that they can be listed.
    fn names(&self) -> Vec<TableName>;
}
