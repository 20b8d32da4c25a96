//! The names that dbt gives its templates.

mod adapter;
mod column;
mod config;
mod context;
mod functions;
mod namespace;
mod relation;
mod rows;
mod table;

use serde_json::Value as Json;

pub(crate) use adapter::wait;
pub(super) use context::Context;
pub(crate) use relation::{Relation, RelationType};

use super::python::Value;
use crate::ColumnInfo;

/// The `arg_dict` of a `get_incremental_<strategy>_sql` macro.
pub(crate) struct StrategyArguments {
    pub(crate) target: Relation,
    /// The batch.
    pub(crate) temp: Relation,
    pub(crate) unique_key: Json,
    pub(crate) columns: Vec<ColumnInfo>,
    pub(crate) predicates: Json,
}

impl StrategyArguments {
    pub(super) fn to_value(&self) -> Value {
        let table = |relation: &Relation| Relation {
            kind: Some(RelationType::Table),
            ..relation.clone()
        };
        Value::dict([
            ("target_relation", table(&self.target).into()),
            ("temp_relation", table(&self.temp).into()),
            ("unique_key", Value::from(&self.unique_key)),
            ("dest_columns", column::list(&self.columns)),
            ("incremental_predicates", Value::from(&self.predicates)),
        ])
    }
}
