//! Reads `columns:` and `constraints:`, and collects the tests declared on an entry or its columns.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::properties;
use crate::dbt::project::config::Config;
use crate::dbt::project::node::{Column, Constraint, ConstraintKind};
use crate::dbt::project::yaml;
use crate::dbt::template::Map;
use crate::sql::quote;

/// The keys of a column that are parsed into fields, or into tests.
const READ: &str = "name data_type description quote tags meta config constraints tests data_tests";

/// One unparsed item of `data_tests:` or `tests:`.
pub(super) struct DeclaredTest {
    /// The column as SQL: quoted, if the entry asks for that.
    pub(super) column: Option<String>,
    /// The column's tags.
    pub(super) tags: Vec<String>,
    pub(super) test: Json,
}

impl ConstraintKind {
    const NAMES: [(&str, Self); 6] = [
        ("not_null", Self::NotNull),
        ("unique", Self::Unique),
        ("primary_key", Self::PrimaryKey),
        ("foreign_key", Self::ForeignKey),
        ("check", Self::Check),
        ("custom", Self::Custom),
    ];

    pub(crate) fn name(self) -> &'static str {
        let found = Self::NAMES.into_iter().find(|(_, kind)| *kind == self);
        found.map_or("", |(name, _)| name)
    }
}

/// Takes the columns and all tests out of an entry.
pub(super) fn take(fields: &mut Map) -> Result<(Vec<Column>, Vec<DeclaredTest>), String> {
    let quote_all = fields
        .get("quoting")
        .and_then(|quoting| quoting.get("column"));
    let quote_all = yaml::flag(fields.get("quote_columns").or(quote_all));
    let quote_all = quote_all.map_err(|cause| format!("`quote_columns` {cause}"))?;
    let (mut columns, mut tests) = (IndexMap::new(), Vec::new());
    for (name, mut own) in properties::take_named(fields, "columns")? {
        let within = |cause: String| format!("column `{name}`: {cause}");
        let column = column(&name, &own).map_err(within)?;
        let sql = match column.quote.or(quote_all) {
            Some(true) => quote(&name),
            _ => name.clone(),
        };
        for test in take_tests(&mut own).map_err(within)? {
            tests.push(DeclaredTest {
                column: Some(sql.clone()),
                tags: column.tags.clone(),
                test,
            });
        }
        columns.insert(name, column);
    }
    tests.extend(take_tests(fields)?.into_iter().map(|test| DeclaredTest {
        column: None,
        tags: Vec::new(),
        test,
    }));
    Ok((columns.into_values().collect(), tests))
}

fn column(name: &str, fields: &Map) -> Result<Column, String> {
    let config = Config::from(&properties::settings(fields)?);
    Ok(Column {
        name: name.to_owned(),
        data_type: yaml::field(fields, "data_type", yaml::text)?,
        description: properties::description(fields),
        quote: yaml::field(fields, "quote", yaml::flag)?,
        tags: config.texts("tags")?,
        meta: yaml::field(config.entries(), "meta", yaml::mapping)?,
        constraints: constraints(fields, Some(name))?,
        others: (fields
            .iter()
            .filter(|(key, _)| !READ.split(' ').any(|it| it == key.as_str())))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect(),
    })
}

fn take_tests(fields: &mut Map) -> Result<Vec<Json>, String> {
    let mut tests = Vec::new();
    for key in ["data_tests", "tests"] {
        match fields.remove(key) {
            None | Some(Json::Null) => {}
            Some(Json::Array(listed)) => tests.extend(listed),
            Some(_) => {
                return Err(format!(
                    "`{key}` must be a list, with `- ` before each test"
                ));
            }
        }
    }
    Ok(tests)
}

/// The constraints in a model's entry, or with `column` in that column's entry.
pub(super) fn constraints(fields: &Map, column: Option<&str>) -> Result<Vec<Constraint>, String> {
    let shape = "`constraints` must be a list of entries that each start with `- type: ...`";
    let listed = match fields.get("constraints") {
        None | Some(Json::Null) => return Ok(Vec::new()),
        Some(listed) => listed.as_array().ok_or(shape)?,
    };
    let read = |entry: &Json| -> Result<Constraint, String> {
        let entry = Config::from(entry.as_object().ok_or(shape)?);
        Ok(Constraint {
            kind: entry.choice("type", &ConstraintKind::NAMES)?.ok_or(shape)?,
            name: entry.text("name")?,
            expression: entry.text("expression")?,
            columns: match column {
                Some(column) => vec![column.to_owned()],
                None => entry.texts("columns")?,
            },
            to: entry.text("to")?,
            to_columns: entry.texts("to_columns")?,
            warns: ["warn_unenforced", "warn_unsupported"]
                .map(|key| entry.flag(key) != Ok(Some(false))),
        })
    };
    listed.iter().map(read).collect()
}
