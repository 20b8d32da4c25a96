//! The hook through which a project tells the engine of its views, sources and aliases.

use super::TableName;
use crate::error::Result;

/// What a name stands for.
#[derive(Debug, Clone)]
#[non_exhaustive]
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

/// Resolves the names of views and aliases. The engine looks in registered data first, then here, then in the lake.
pub trait Definitions: Send + Sync {
    /// What a name of one to three parts stands for, if it is defined here.
    fn lookup(&self, parts: &[String]) -> Result<Option<Definition>>;

    /// The views, so that they can be listed.
    fn names(&self) -> Vec<TableName>;
}
