//! Values with attributes and methods that dbt's templates expect.

use std::fmt::{self, Write};
use std::sync::Arc;

use chrono::{DateTime, Datelike, Timelike, Utc};
use minijinja::value::{Object, ObjectRepr, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::invalid;

/// What `ref`, `source` and `this` give.
#[derive(Debug, Clone)]
pub(crate) struct Relation {
    pub(crate) database: String,
    pub(crate) schema: String,
    pub(crate) identifier: String,
    /// What stands after `from`.
    pub(crate) sql: String,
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
        f.write_str(&self.sql)
    }
}

/// `run_started_at`: the everyday part of a Python datetime in UTC.
#[derive(Debug)]
pub(super) struct Timestamp(pub(super) DateTime<Utc>);

impl Timestamp {
    fn strftime(&self, format: &str) -> Result<Value, Error> {
        // Python's %f is microseconds and chrono's is nanoseconds.
        let parts: Vec<_> = format
            .split("%%")
            .map(|part| part.replace("%f", "%6f"))
            .collect();
        let mut text = String::new();
        write!(text, "{}", self.0.format(&parts.join("%%")))
            .map_err(|_| invalid(format!("`{format}` is not a valid format for strftime")))?;
        Ok(Value::from(text))
    }
}

impl Object for Timestamp {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        Some(match key.as_str()? {
            "year" => self.0.year().into(),
            "month" => self.0.month().into(),
            "day" => self.0.day().into(),
            "hour" => self.0.hour().into(),
            "minute" => self.0.minute().into(),
            "second" => self.0.second().into(),
            "microsecond" => self.0.timestamp_subsec_micros().into(),
            _ => return None,
        })
    }

    fn call_method(
        self: &Arc<Self>,
        _: &mut State<'_, '_>,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        match (method, args) {
            ("strftime", _) => self.strftime(from_args::<(&str,)>(args)?.0),
            ("isoformat", []) => self.strftime("%Y-%m-%dT%H:%M:%S.%f+00:00"),
            ("date", []) => self.strftime("%Y-%m-%d"),
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.format("%Y-%m-%d %H:%M:%S%.6f+00:00"))
    }
}
