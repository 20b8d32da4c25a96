//! Columns as DuckDB describes them.

use datafusion::arrow::datatypes::{DataType, Fields};

use crate::sql::sql_type;

/// A column of a table or query.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ColumnInfo {
    /// Its name, in its original case.
    pub name: String,
    /// Its type in Arrow.
    pub data_type: DataType,
    /// Its type as DuckDB names it, such as `VARCHAR` or `DECIMAL(18,3)`.
    pub sql_type: String,
}

impl ColumnInfo {
    pub(crate) fn of(fields: &Fields) -> Vec<Self> {
        let columns = fields.iter().map(|field| Self {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            sql_type: sql_type(field.data_type()),
        });
        columns.collect()
    }
}
