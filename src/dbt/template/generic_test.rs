//! Turns a generic test's YAML into a template that calls its macro.

use itertools::Itertools;
use serde_json::Value as Json;

use super::jinja::{self, Statement};
use super::python::strings::is_identifier;
use super::python::{Source, Value};
use super::{Map, has_jinja};

/// The call of the test `name` or `package.name`, with its arguments as they stand in YAML.
pub(crate) fn generic_test(name: &str, kwargs: &Map) -> String {
    let callee = match name.rsplit_once('.') {
        Some((package, name)) => format!("{package}.test_{name}"),
        None => format!("test_{name}"),
    };
    let mut arguments = kwargs.iter().map(|(key, value)| {
        let value = match key.as_str() {
            // dbt renders every argument but this one.
            "column_name" => Value::from(value).repr(),
            _ => expression(value),
        };
        match is_identifier(key) {
            true => format!("{key}={value}"),
            false => format!("**{{{}: {value}}}", quoted(key)),
        }
    });
    format!("{{{{ {callee}({}) }}}}", arguments.join(", "))
}

fn quoted(text: &str) -> String {
    Value::from(text).repr()
}

fn expression(value: &Json) -> String {
    match value {
        Json::Array(items) => format!("[{}]", items.iter().map(expression).join(", ")),
        Json::Object(entries) => {
            let entry =
                |(key, value): (&String, _)| format!("{}: {}", quoted(key), expression(value));
            format!("{{{}}}", entries.iter().map(entry).join(", "))
        }
        Json::String(text) if is_call(text) => text.trim().to_owned(),
        Json::String(text) if has_jinja(text) => {
            lone_expression(text).unwrap_or_else(|| format!("render({})", quoted(text)))
        }
        other => Value::from(other).repr(),
    }
}

/// dbt evaluates text such as `ref('orders')` though it has no braces.
fn is_call(text: &str) -> bool {
    let Some((function, rest)) = text.trim().split_once('(') else {
        return false;
    };
    ["ref", "source", "var", "env_var", "doc"].contains(&function.trim_end())
        && rest.len() > 1
        && rest.ends_with(')')
}

/// The expression inside the braces, if `text` is a single `{{ }}`. Passing it directly keeps its type.
fn lone_expression(text: &str) -> Option<String> {
    let inside = text
        .trim_end_matches('\n')
        .strip_prefix("{{")?
        .strip_suffix("}}")?;
    let inside = inside.strip_prefix('-').unwrap_or(inside);
    let inside = inside.strip_suffix('-').unwrap_or(inside).trim();
    let parsed = jinja::parse(&Source::unnamed(text)).ok()?;
    // These filters convert only in YAML files, and the generated call is not in one.
    let converts = ["as_bool", "as_number", "as_native"]
        .iter()
        .any(|it| inside.contains(it));
    matches!(parsed.as_slice(), [Statement::Print(_)]).then(|| match converts {
        true => format!("fromyaml(({inside}) | string)"),
        false => format!("({inside})"),
    })
}
