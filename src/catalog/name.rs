//! A table's full name, which is also its folder in the lake.

use std::fmt;
use std::hash::{Hash, Hasher};

use datafusion::common::TableReference;
use itertools::Itertools;

use crate::error::{Error, Result};

/// The longest folder name that file systems allow.
const MAX_BYTES: usize = 255;
/// A table named `_delta_log` would make its schema's folder a table to other readers.
const RESERVED: [&str; 2] = ["_delta_log", "_macros"];

/// `database.schema.name`. Names that differ only in case are equal, and share a lower-case folder.
#[derive(Debug, Clone, Eq)]
pub struct TableName {
    parts: [String; 3],
}

impl TableName {
    /// Fails if a part is not a valid folder name.
    pub fn new(database: &str, schema: &str, name: &str) -> Result<Self> {
        for part in [database, schema, name] {
            if let Some(wanted) = unmet_rule(part) {
                let shown: String = part.chars().take(MAX_BYTES).collect();
                return Err(Error::Config(format!(
                    "{shown:?} cannot name a database, schema or table, since each is a folder in the lake; \
                     use a name {wanted}"
                )));
            }
        }
        Ok(Self {
            parts: [database, schema, name].map(str::to_owned),
        })
    }

    /// The database.
    pub fn database(&self) -> &str {
        &self.parts[0]
    }

    /// The schema.
    pub fn schema(&self) -> &str {
        &self.parts[1]
    }

    /// The table's own name.
    pub fn name(&self) -> &str {
        &self.parts[2]
    }

    /// The full name, quoted for SQL.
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

    pub(crate) fn reference(&self) -> TableReference {
        let [database, schema, name] = self.parts.each_ref().map(|part| part.to_lowercase());
        TableReference::full(database, schema, name)
    }
}

/// The rule for folder names that `part` breaks, worded to follow "use a name".
fn unmet_rule(part: &str) -> Option<String> {
    let folder = part.to_lowercase();
    let separates = |c: char| c.is_control() || matches!(c, '/' | '\\');
    if folder.contains(separates) || folder.trim_matches(['.', ' ']).is_empty() {
        Some("with no slashes that is more than dots".to_owned())
    } else if folder.len() > MAX_BYTES {
        Some(format!("of at most {MAX_BYTES} bytes"))
    } else if RESERVED.contains(&&*folder) || folder.starts_with(".accrete") {
        Some("that the lake's own files do not have".to_owned())
    } else {
        None
    }
}

impl TableName {
    pub(crate) fn is_scanned_by(&self, scan: &datafusion::logical_expr::TableScan) -> bool {
        scan.table_name.to_string().to_lowercase() == self.reference().to_string().to_lowercase()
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
