//! What a source consists of, by which a later run can tell what has changed.

use std::sync::Arc;

use datafusion::catalog::TableProvider;
use object_store::ObjectMeta;
use xxhash_rust::xxh3::xxh3_64;

use crate::storage::Location;
use crate::table::TableVersion;

/// Gives a table of only the files at some positions.
pub(crate) type Subset = Arc<dyn Fn(&[usize]) -> Arc<dyn TableProvider> + Send + Sync>;

#[derive(Clone)]
pub(crate) enum Contents {
    Table(Arc<TableVersion>),
    Files(Arc<Vec<FileStamp>>, Subset),
}

/// Which file a source has, and which edition of it.
#[derive(Debug, Clone)]
pub(crate) struct FileStamp {
    /// The hash of its path as the query spells it.
    pub path: String,
    pub edition: String,
    /// Where it lies, in full and with no credentials.
    pub location: String,
    pub bytes: u64,
    /// Known if it has a footer.
    pub rows: Option<u64>,
    pub milliseconds: i64,
}

impl FileStamp {
    pub fn new(path: &str, file: &ObjectMeta) -> Self {
        let tag = file.e_tag.as_deref().unwrap_or_default();
        Self {
            path: short_hash(path),
            // A listing and a single request may give the time in other units, and the tag in quotes.
            edition: short_hash(&format!(
                "{} {} {}",
                file.size,
                file.last_modified.timestamp(),
                tag.trim_matches('"')
            )),
            location: String::new(),
            bytes: file.size,
            rows: None,
            milliseconds: file.last_modified.timestamp_millis(),
        }
    }

    pub fn at(&self, location: &Location) -> Self {
        Self {
            location: location.to_string(),
            ..self.clone()
        }
    }
}

pub(crate) fn short_hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}
