//! A table's full name, which is also its folder in the lake.

use std::fmt;
use std::hash::{Hash, Hasher};

use datafusion::common::TableReference;
use itertools::Itertools;

use crate::error::{Error, Result};

/// `database.schema.name`. Names that differ only in case are equal, and share a lower-case folder.
#[derive(Debug, Clone, Eq)]
pub struct TableName {
    parts: [String; 3],
}

impl TableName {
    /// Refuses a part that cannot be the name of one folder.
    pub fn new(database: &str, schema: &str, name: &str) -> Result<Self> {
        for part in [database, schema, name] {
            let separates = |c: char| c.is_control() || matches!(c, '/' | '\\');
            if part.contains(separates) || part.trim_matches(['.', ' ']).is_empty() {
                return Err(Error::Config(format!(
                    "{part:?} cannot name a database, schema or table, since each is a folder in the lake; \
                     use a name with no slashes that is more than dots"
                )));
            }
        }
        Ok(Self {
            parts: [database, schema, name].map(str::to_owned),
        })
    }

    /// The first part.
    pub fn database(&self) -> &str {
        &self.parts[0]
    }

    /// The second part.
    pub fn schema(&self) -> &str {
        &self.parts[1]
    }

    /// The last part.
    pub fn name(&self) -> &str {
        &self.parts[2]
    }

    /// The name as it can be put into SQL.
    pub fn quoted(&self) -> String {
        self.parts
            .iter()
            .map(|part| crate::sql::quote(part))
            .join(".")
    }

    pub(crate) fn parts(&self) -> &[String] {
        &self.parts
    }

    pub(super) fn folder(&self) -> String {
        self.parts.join("/").to_lowercase()
    }

    pub(super) fn reference(&self) -> TableReference {
        let [database, schema, name] = self.parts.each_ref().map(|part| part.to_lowercase());
        TableReference::full(database, schema, name)
    }
}

impl PartialEq for TableName {
    fn eq(&self, other: &Self) -> bool {
        self.folder() == other.folder()
    }
}

impl Hash for TableName {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.folder().hash(state);
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parts.join("."))
    }
}
