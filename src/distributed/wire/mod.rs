//! Serializable descriptions of scans, key sets, writes and functions, from which another process
//! rebuilds them. They are JSON, and valid only between equal versions of accrete.

pub(super) mod counters;
mod expr_codec;
mod functions;
mod keys;
mod recipe;
mod scan;
#[cfg(test)]
mod tests;
mod write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use prost::Message;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub(crate) use recipe::record_recipes;
pub(super) use scan::{PlannedScan, ScanSpec};
pub(super) use write::{SortSpec, WriteSpec};

use crate::arrays::compact_batch;
use crate::error::{Error, Result};
use crate::storage::Location;

/// The URL or path by which another process finds `location`. It holds no credentials.
pub(super) fn url(location: &Location) -> Result<String> {
    match &location.bucket {
        Some(bucket) if bucket.url.is_empty() => Err(Error::Cluster(format!(
            "executors cannot reach {location}, since its store has no URL; give it one with Stores::with_store, here and on each executor"
        ))),
        _ => Ok(location.to_string()),
    }
}

/// Bytes, which JSON holds as Base64.
#[derive(Clone, Default)]
pub(super) struct Blob(pub Vec<u8>);

impl Blob {
    /// Arrays of one length, in Arrow's IPC format.
    pub fn of_arrays(arrays: impl IntoIterator<Item = ArrayRef>) -> Result<Self> {
        let named = arrays.into_iter().enumerate();
        let named: Vec<_> = named.map(|(at, array)| (at.to_string(), array)).collect();
        if named.is_empty() {
            return Ok(Self::default());
        }
        let batch = compact_batch(&RecordBatch::try_from_iter(named)?)?;
        let mut writer = StreamWriter::try_new(Vec::new(), &batch.schema())?;
        writer.write(&batch)?;
        Ok(Self(writer.into_inner()?))
    }

    pub fn arrays(&self) -> Result<Vec<ArrayRef>> {
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let batch = StreamReader::try_new(&self.0[..], None)?
            .next()
            .transpose()?;
        Ok(batch.map_or_else(Vec::new, |batch| batch.columns().to_vec()))
    }

    /// The protobuf message that it holds.
    pub fn message<T: Message + Default>(&self) -> Result<T> {
        T::decode(&self.0[..]).map_err(Error::internal)
    }
}

impl std::fmt::Debug for Blob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?);
        bytes.map(Self).map_err(serde::de::Error::custom)
    }
}
