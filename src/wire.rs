//! What the plain descriptions of scans, writes and functions are made of, for other processes to read.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::Schema;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::physical_expr::PhysicalExprRef;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::Result;

/// Bytes, which JSON holds as Base64.
#[derive(Clone, Default)]
pub(crate) struct Blob(pub Vec<u8>);

impl Blob {
    /// Arrays of one length.
    pub fn of_arrays(arrays: impl IntoIterator<Item = ArrayRef>) -> Result<Self> {
        let named = arrays.into_iter().enumerate();
        let named: Vec<_> = named.map(|(at, array)| (at.to_string(), array)).collect();
        if named.is_empty() {
            return Ok(Self::default());
        }
        let batch = compacted(&RecordBatch::try_from_iter(named)?)?;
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

/// Turns expressions into bytes and back, with the functions that they call.
pub(crate) trait Exprs {
    fn encode(&self, expr: &PhysicalExprRef) -> Result<Blob>;

    fn decode(&self, expr: &Blob, columns: &Schema) -> Result<PhysicalExprRef>;
}

/// `batch` with only its own text. A view would bring every buffer of the batch that it came from.
pub(crate) fn compacted(batch: &RecordBatch) -> Result<RecordBatch> {
    let compact = |values: &ArrayRef| match values.as_string_view_opt() {
        Some(text) => Arc::new(text.gc()),
        None => values.clone(),
    };
    Ok(RecordBatch::try_new_with_options(
        batch.schema(),
        batch.columns().iter().map(compact).collect(),
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )?)
}

/// For a field that travels as the text that it displays as.
pub(crate) mod as_text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
        from: D,
    ) -> Result<T, D::Error> {
        let value = String::deserialize(from)?.parse();
        value.map_err(serde::de::Error::custom)
    }
}
