//! The filters and functions that are the same in every template.

use std::error::Error as _;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::invalid;

/// Marks an error that stops the whole project when it is met while parsing, as it does in dbt.
#[derive(Debug, thiserror::Error)]
#[error("raised by the template")]
struct Raised;

pub(super) fn raise(cause: String) -> Error {
    invalid(cause).with_source(Raised)
}

pub(super) fn was_raised(error: &Error) -> bool {
    error.source().is_some_and(|source| source.is::<Raised>())
}

pub(super) fn register(env: &mut Environment<'static>) {
    env.add_filter("as_bool", as_bool);
    env.add_filter("as_number", as_number);
    env.add_filter("as_text", |value: Value| value.to_string());
    env.add_function("return", super::macros::return_value);
    env.add_global(
        "modules",
        Value::from_pairs([("datetime", super::datetime::module())]),
    );
    let raise_error =
        Value::from_function(|cause: Value| Err::<Value, _>(raise(cause.to_string())));
    env.add_global(
        "exceptions",
        Value::from_pairs([("raise_compiler_error", raise_error)]),
    );
}

// Neither filter quotes the value in its error, since in a profile it may be a secret.

fn as_bool(value: Value) -> Result<bool, Error> {
    match value.to_string().trim().to_lowercase().as_str() {
        "true" => Ok(true),
        "false" => Ok(false),
        _ => Err(invalid("as_bool needs True or False")),
    }
}

fn as_number(value: Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::Number {
        return Ok(value);
    }
    let text = value.as_str().unwrap_or_default().trim();
    text.parse::<i64>()
        .map(Value::from)
        .or_else(|_| text.parse::<f64>().map(Value::from))
        .map_err(|_| invalid("as_number needs a number"))
}
