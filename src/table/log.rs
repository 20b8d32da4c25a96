//! The `_delta_log` folder, through delta-rs: replaying it, adding an entry, writing a checkpoint.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use deltalake_core::kernel::engine::arrow_conversion::{TryIntoArrow, TryIntoKernel};
use deltalake_core::kernel::{self, Add, StructType};
use deltalake_core::logstore::{LogStoreRef, StorageConfig, default_logstore};
use deltalake_core::{DeltaTable, DeltaTableError, checkpoints};
use futures::TryStreamExt;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStoreExt, PutMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use url::Url;

use super::protocol::Protocol;
use crate::error::{Error, Result};
use crate::storage::Location;

/// The log's `metaData` action.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metadata {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub format: serde_json::Value,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub created_time: Option<i64>,
    pub configuration: HashMap<String, String>,
}

impl Metadata {
    pub fn new(created_time: i64) -> Self {
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            name: None,
            description: None,
            format: serde_json::json!({"provider": "parquet", "options": {}}),
            schema_string: String::new(),
            partition_columns: Vec::new(),
            created_time: Some(created_time),
            configuration: HashMap::new(),
        }
    }

    pub fn schema(&self) -> Result<Schema> {
        let schema: StructType =
            serde_json::from_str(&self.schema_string).map_err(Error::external)?;
        Ok((&schema).try_into_arrow()?)
    }

    pub fn set_schema(&mut self, schema: &SchemaRef) -> Result<()> {
        let schema: StructType = schema.as_ref().try_into_kernel()?;
        self.schema_string = serde_json::to_string(&schema).map_err(Error::external)?;
        Ok(())
    }
}

/// What the log says of its latest version.
pub(super) struct Replay {
    pub version: u64,
    pub protocol: Protocol,
    pub metadata: Metadata,
    pub files: Vec<Add>,
}

/// One table's log.
pub(super) struct Log<'a>(pub &'a Location);

impl Log<'_> {
    /// `None` if the folder has no log.
    pub async fn replay(&self) -> Result<Option<Replay>> {
        let store = self.log_store()?;
        let snapshot = match kernel::Snapshot::try_new(store.as_ref(), None).await {
            Err(DeltaTableError::NotATable(_)) => return Ok(None),
            other => other.map_err(|cause| self.unreadable(cause))?,
        };
        let protocol: Protocol = transcode(snapshot.protocol())?;
        let metadata: Metadata = transcode(snapshot.metadata())?;
        if let Some(feature) = protocol.unreadable(&metadata.configuration) {
            return Err(Error::file(
                self.0,
                format!("this table uses the Delta feature {feature}, which accrete cannot read"),
            ));
        }
        #[expect(deprecated, reason = "nothing else gives a file's tags")]
        let files = snapshot
            .file_views(store.as_ref(), None)
            .map_ok(|file| file.add_action());
        let files = files
            .try_collect()
            .await
            .map_err(|cause| self.unreadable(cause))?;
        Ok(Some(Replay {
            version: snapshot.version(),
            protocol,
            metadata,
            files,
        }))
    }

    /// Adds the entry for `version`, unless there is one.
    pub async fn put_entry(&self, version: u64, entry: String) -> Result<()> {
        let file = self.entry(version)?;
        file.store()
            .put_opts(file.path(), entry.into(), PutMode::Create.into())
            .await?;
        Ok(())
    }

    /// `None` if there is no entry for `version`.
    pub async fn read_entry(&self, version: u64) -> Result<Option<String>> {
        let file = self.entry(version)?;
        match file.store().get(file.path()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(
                String::from_utf8_lossy(&found?.bytes().await?).into_owned(),
            )),
        }
    }

    pub async fn checkpoint(&self, version: u64) -> Result<()> {
        let mut table = DeltaTable::new(self.log_store()?);
        table.load_version(version).await.map_err(Error::external)?;
        checkpoints::create_checkpoint(&table, None)
            .await
            .map_err(Error::external)
    }

    fn entry(&self, version: u64) -> Result<Location> {
        self.0.join(&format!("_delta_log/{version:020}.json"))
    }

    /// delta-rs sees the table as the root of a store of its own, so that no folder name passes
    /// through a URL. The `file` scheme tells it not to count on sorted listings.
    fn log_store(&self) -> Result<LogStoreRef> {
        let store = Arc::new(PrefixStore::new(
            self.0.store().clone(),
            self.0.path().clone(),
        ));
        let root = Url::parse("file:///").map_err(Error::external)?;
        Ok(default_logstore(
            store.clone(),
            store,
            &root,
            &StorageConfig::default(),
        ))
    }

    fn unreadable(&self, cause: DeltaTableError) -> Error {
        Error::file(
            format!("{}/_delta_log", self.0),
            format!("cannot read this Delta log: {cause}"),
        )
    }
}

/// delta-rs keeps these actions' fields private, but they have one JSON form.
fn transcode<T: DeserializeOwned>(action: &impl Serialize) -> Result<T> {
    serde_json::to_value(action)
        .and_then(serde_json::from_value)
        .map_err(Error::external)
}
