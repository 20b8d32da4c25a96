//! The log's `add` and `remove` actions. We cannot use those of delta-rs, which re-encode paths.

use std::collections::HashMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::str::Utf8Error;

use deltalake_core::kernel::DeletionVectorDescriptor;
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize, Serializer};

/// A data file's path in the table's folder, which the log holds as a URI.
///
/// Writers differ in what they escape, and other readers match a `remove` to its `add` by the text.
/// So a path goes back into the log exactly as it came.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct FilePath {
    decoded: String,
    /// The URI, if it has escapes.
    escaped: Option<String>,
}

impl FilePath {
    /// The path of a file whose name needs no escapes.
    pub fn plain(name: String) -> Self {
        Self {
            decoded: name,
            escaped: None,
        }
    }
}

impl TryFrom<String> for FilePath {
    type Error = Utf8Error;

    fn try_from(uri: String) -> Result<Self, Utf8Error> {
        if !uri.contains('%') {
            return Ok(Self::plain(uri));
        }
        Ok(Self {
            decoded: percent_decode_str(&uri).decode_utf8()?.into_owned(),
            escaped: Some(uri),
        })
    }
}

impl Serialize for FilePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.escaped.as_ref().unwrap_or(&self.decoded))
    }
}

impl Deref for FilePath {
    type Target = str;

    fn deref(&self) -> &str {
        &self.decoded
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}

/// Two spellings of one path name one file.
impl PartialEq for FilePath {
    fn eq(&self, other: &Self) -> bool {
        self.decoded == other.decoded
    }
}

impl Eq for FilePath {}

impl Hash for FilePath {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.decoded.hash(state);
    }
}

type StringMap = HashMap<String, Option<String>>;

/// An `add` action, without the fields for row tracking and clustering. We never write to tables that use those.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Add {
    pub path: FilePath,
    pub partition_values: StringMap,
    pub size: i64,
    pub modification_time: i64,
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<StringMap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVectorDescriptor>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Remove {
    pub path: FilePath,
    pub data_change: bool,
    deletion_timestamp: Option<i64>,
    extended_file_metadata: Option<bool>,
    partition_values: Option<StringMap>,
    size: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<DeletionVectorDescriptor>,
}

impl Remove {
    /// The `add` that it undoes, without statistics. `None` if its writer left out too much.
    pub fn file(&self, is_partitioned: bool) -> Option<Add> {
        let none = (!is_partitioned).then(StringMap::new);
        let values = self.partition_values.clone().filter(|it| !it.is_empty());
        Some(Add {
            path: self.path.clone(),
            partition_values: values.or(none)?,
            size: self.size?,
            deletion_vector: self.deletion_vector.clone(),
            ..Add::default()
        })
    }

    /// The action that undoes `add`. Delta identifies a file by its path together with its deletion vector.
    pub fn of(add: &Add, data_change: bool, now: i64) -> Self {
        Self {
            path: add.path.clone(),
            data_change,
            deletion_timestamp: Some(now),
            extended_file_metadata: Some(true),
            partition_values: Some(add.partition_values.clone()),
            size: Some(add.size),
            deletion_vector: add.deletion_vector.clone(),
        }
    }
}
