//! Values with attributes and methods that dbt's templates expect.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Object, ObjectRepr};
use minijinja::{Error, ErrorKind, State, Value};

use super::datetime::Moment;
use crate::strategy::Batch;

/// What `ref`, `source` and `this` give.
#[derive(Debug, Clone, Default)]
pub(crate) struct Relation {
    pub(crate) database: String,
    pub(crate) schema: String,
    pub(crate) identifier: String,
    /// What stands after `from`.
    pub(crate) sql: String,
    /// What stands there instead for the rows of the current batch, unless `.render()` is called.
    pub(crate) batch_sql: Option<String>,
}

impl Relation {
    /// The query for all of its rows.
    pub(crate) fn select_all(&self) -> String {
        format!("select * from {}", self.sql)
    }
}

impl Object for Relation {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(Value::from(match key.as_str()? {
            "database" => &self.database,
            "schema" => &self.schema,
            "identifier" | "name" | "table" => &self.identifier,
            _ => return None,
        }))
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        _: &[Value],
    ) -> Result<Value, Error> {
        match method {
            "render" => Ok(Value::from(&self.sql)),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.batch_sql.as_ref().unwrap_or(&self.sql))
    }
}

/// `model.batch`.
pub(super) fn batch(batch: &Batch) -> Value {
    let time = |time| Value::from_object(Moment::Zoned(time));
    Value::from_pairs([
        ("id", Value::from(batch.id())),
        ("event_time_start", time(batch.start())),
        ("event_time_end", time(batch.end())),
    ])
}

/// `model.batch` before there is one. It is false, and as in dbt anything may be asked of it, so
/// that a model which only ever runs in batches need not test for it.
#[derive(Debug)]
pub(super) struct NoBatchYet;

impl Object for NoBatchYet {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn is_true(self: &Arc<Self>) -> bool {
        false
    }

    fn get_value(self: &Arc<Self>, _: &Value) -> Option<Value> {
        Some(Value::from_object(Self))
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        _: &str,
        _: &[Value],
    ) -> Result<Value, Error> {
        Ok(Value::from_object(Self))
    }

    fn render(self: &Arc<Self>, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}
