//! JSON values as rows, for what a task is to read and what it has written.
//!
//! Ballista splits only leaves that it knows among tasks, so a scan lists its splits in a memory table.

use std::sync::{Arc, LazyLock};

use datafusion::arrow::array::{AsArray, BinaryArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::SendableRecordBatchStream;
use futures::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Plan;
use crate::error::{Error, Result};

pub(super) static SCHEMA: LazyLock<SchemaRef> = LazyLock::new(|| {
    let item = Field::new("item", DataType::Binary, false);
    Arc::new(Schema::new(vec![item]))
});

pub(super) fn row(item: &impl Serialize) -> Result<RecordBatch> {
    let json = serde_json::to_vec(item).map_err(Error::internal)?;
    let column = Arc::new(BinaryArray::from_iter_values([json]));
    Ok(RecordBatch::try_new(SCHEMA.clone(), vec![column])?)
}

/// A leaf with a partition for each of `items`.
pub(super) fn leaf(items: &[impl Serialize]) -> Result<Plan> {
    let partitions = items.iter().map(|item| Ok(vec![row(item)?]));
    let partitions = partitions.collect::<Result<Vec<_>>>()?;
    Ok(MemorySourceConfig::try_new_exec(
        &partitions,
        SCHEMA.clone(),
        None,
    )?)
}

/// The values in `rows`.
pub(in crate::distributed) async fn items<T: DeserializeOwned>(
    mut rows: SendableRecordBatchStream,
) -> Result<Vec<T>> {
    let mut items = Vec::new();
    while let Some(batch) = rows.try_next().await? {
        for json in batch.column(0).as_binary::<i32>().iter().flatten() {
            items.push(serde_json::from_slice(json).map_err(Error::internal)?);
        }
    }
    Ok(items)
}
