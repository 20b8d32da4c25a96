//! A table's schema and properties, as the log holds them.

use std::collections::HashMap;

use datafusion::arrow::datatypes::{Schema, SchemaRef};
use deltalake_core::kernel::StructType;
use deltalake_core::kernel::engine::arrow_conversion::{TryIntoArrow, TryIntoKernel};
use serde::{Deserialize, Serialize};

use super::json_columns;
use crate::error::{Error, Result};

/// The version of all that we store beyond Delta, which `docs/internals/format.md` specifies.
pub(crate) const FORMAT: u32 = 1;
const FORMAT_PROPERTY: &str = "accrete.format";

pub(crate) const NEWER: &str =
    "a newer version of accrete wrote this table, in a format that this one cannot read; upgrade";

/// The log's `metaData` action.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub id: String,
    pub name: Option<String>,
    pub description: Option<String>,
    pub format: serde_json::Value,
    pub schema_string: String,
    pub partition_columns: Vec<String>,
    pub created_time: Option<i64>,
    #[serde(default)]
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
            configuration: HashMap::from([(FORMAT_PROPERTY.into(), FORMAT.to_string())]),
        }
    }

    /// Whether we created the table.
    pub fn is_ours(&self) -> bool {
        self.configuration.contains_key(FORMAT_PROPERTY)
    }

    /// Whether the table is in a format that this release does not know.
    pub fn is_newer(&self) -> bool {
        let format = self.configuration.get(FORMAT_PROPERTY);
        format.is_some_and(|format| !format.parse().is_ok_and(|format: u32| format <= FORMAT))
    }

    pub fn schema(&self) -> Result<Schema> {
        let schema: StructType =
            serde_json::from_str(&self.schema_string).map_err(Error::internal)?;
        let schema: Schema = (&schema).try_into_arrow()?;
        Ok(Schema::new(json_columns::restored(schema.fields())))
    }

    pub fn set_schema(&mut self, schema: &SchemaRef) -> Result<()> {
        let logged: StructType = schema.as_ref().try_into_kernel()?;
        let mut logged = serde_json::to_value(&logged).map_err(Error::internal)?;
        json_columns::mark(&mut logged, schema.fields());
        self.schema_string = logged.to_string();
        Ok(())
    }
}
