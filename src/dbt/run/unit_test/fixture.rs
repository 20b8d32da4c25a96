//! A unit test's rows as SQL.

use itertools::Itertools;
use serde_json::Value as Json;

use crate::dbt::project::literal;
use crate::dbt::template::{Map, did_you_mean};
use crate::sql::quote;

/// Names, with their types as SQL spells them.
pub(super) type Columns = Vec<(String, String)>;

/// A subquery with `columns`, in which a value that a row leaves out is NULL.
pub(super) fn query(columns: &Columns, rows: &[Map]) -> Result<String, String> {
    among(columns, rows.iter().flat_map(Map::keys))?;
    let values = |row: &Map| {
        let mut cells = columns.iter().map(|(name, data_type)| {
            let value = row.iter().find(|(key, _)| is_same(key, name));
            let value = value.map_or(&Json::Null, |(_, value)| value);
            format!("cast({} as {data_type})", literal(value))
        });
        format!("({})", cells.join(", "))
    };
    let (values, filter) = match rows {
        [] => (values(&Map::new()), " where false"),
        _ => (rows.iter().map(values).join(", "), ""),
    };
    let names = columns.iter().map(|(name, _)| quote(name)).join(", ");
    Ok(format!(
        "(select * from (values {values}) fixture({names}){filter})"
    ))
}

/// The `columns` that are in `names`. An unknown name is an error.
pub(super) fn among<'a>(
    columns: &Columns,
    names: impl Iterator<Item = &'a String>,
) -> Result<Columns, String> {
    let names: Vec<_> = names.unique().collect();
    let known = || columns.iter().map(|(name, _)| name.as_str());
    if let Some(name) = names
        .iter()
        .find(|name| !known().any(|it| is_same(it, name)))
    {
        return Err(format!(
            "`{name}` is not one of the columns {}{}",
            known().join(", "),
            did_you_mean(name, known())
        ));
    }
    let is_named = |(column, _): &&(String, String)| names.iter().any(|name| is_same(name, column));
    Ok(columns.iter().filter(is_named).cloned().collect())
}

fn is_same(a: &str, b: &str) -> bool {
    a.trim().to_lowercase() == b.trim().to_lowercase()
}
