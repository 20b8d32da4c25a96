//! Sources: files named by `external_location`, or tables in the lake.

use serde_json::Value as Json;

use super::config::{Config, ConfigTree};
use super::naming::Naming;
use super::node::{Node, NodeKind, SourceNode};
use super::properties::{self, SourceEntry};
use super::suggest::nearest;
use super::yaml;
use crate::TableName;
use crate::error::{Error, Result};
use crate::template::{Map, Relation};

const LOCATION: &str = "external_location";

/// The enabled tables of one entry of `sources:`.
pub(super) fn read(
    source: &SourceEntry,
    project: &str,
    tree: &ConfigTree,
    naming: &Naming,
) -> Result<Vec<Node>> {
    let text = |entry: &Map, key: &str| {
        let raw = entry.get(key).unwrap_or(&Json::Null);
        let value = naming.templates.render_value(raw, naming.scope);
        let value = value.map_err(|cause| format!("in `{key}`: {cause}"))?;
        yaml::text(Some(&value)).map_err(|cause| format!("`{key}` {cause}"))
    };
    let source_name =
        text(&source.entry, "name").map_err(|cause| Error::file(&source.file, cause))?;
    let source_name = source_name.unwrap_or_default();
    let table = |entry: &Map| -> Result<Option<Node>, String> {
        let name = text(entry, "name")?.unwrap_or_default();
        let fqn = [
            &[project.to_owned()],
            &source.folders[..],
            &[source_name.clone(), name.clone()],
        ]
        .concat();
        let mut config = tree.config(&fqn);
        for level in [&source.entry, entry] {
            config.apply(properties::settings(level, naming.templates, naming.scope)?.entries());
        }
        if config.flag("enabled")? == Some(false) {
            return Ok(None);
        }
        let relation = Relation {
            database: text(&source.entry, "database")?
                .unwrap_or_else(|| naming.target.database.clone()),
            schema: text(&source.entry, "schema")?.unwrap_or_else(|| source_name.clone()),
            identifier: text(entry, "identifier")?.unwrap_or_else(|| name.clone()),
            ..Relation::default()
        };
        let located = if source.entry.contains_key(LOCATION) || entry.contains_key(LOCATION) {
            Err(format!("`{LOCATION}` belongs under `config:` or `meta:`"))
        } else {
            locate(&name, relation, &config)
        };
        Ok(Some(Node {
            unique_id: format!("source.{project}.{source_name}.{name}"),
            path: source.file.clone(),
            tags: config.texts("tags")?,
            parents: Vec::new(),
            kind: NodeKind::Source(SourceNode {
                source_name: source_name.clone(),
                relation: located.map_err(|cause| {
                    format!("{}: source `{source_name}.{name}`: {cause}", source.file)
                }),
            }),
            name,
            fqn,
            config,
        }))
    };
    properties::named_entries(&source.entry, "tables")
        .and_then(|tables| {
            tables
                .iter()
                .filter_map(|(_, entry)| table(entry).transpose())
                .collect()
        })
        .map_err(|cause| Error::file(&source.file, format!("source `{source_name}`: {cause}")))
}

/// Fills in the SQL that reads the source.
fn locate(name: &str, mut relation: Relation, config: &Config) -> Result<Relation, String> {
    let mut values = Map::new();
    for (key, value) in [
        ("name", name),
        ("identifier", &relation.identifier),
        ("schema", &relation.schema),
        ("database", &relation.database),
    ] {
        values.insert(key.to_owned(), value.into());
    }
    values.extend(yaml::field(config.entries(), "meta", yaml::mapping)?);
    values.extend(config.entries().clone());
    let values = Config::from(&values);
    if values.is_set("plugin") {
        return Err(format!(
            "`plugin` is not supported; name the files with `{LOCATION}`"
        ));
    }
    let Some(location) = values.text(LOCATION)? else {
        let mut keys = values.entries().keys().filter(|key| *key != LOCATION);
        if let Some(key) = keys.find(|key| nearest(key, [LOCATION]).is_some()) {
            return Err(format!(
                "`{key}` is not a setting; did you mean `{LOCATION}`?"
            ));
        }
        let table = TableName::new(&relation.database, &relation.schema, &relation.identifier);
        relation.sql = table.map_err(|error| error.to_string())?.quoted();
        return Ok(relation);
    };
    let formatters = [
        ("newstyle", Formatter::Braces),
        ("oldstyle", Formatter::Percent),
        ("template", Formatter::Dollar),
    ];
    let formatter = values
        .choice("formatter", &formatters)?
        .unwrap_or(Formatter::Braces);
    // dbt-duckdb takes any `(` for a call; a folder may well be named `exports (old)`.
    let is_call = location.split_once('(').is_some_and(|(function, _)| {
        location.ends_with(')')
            && function
                .trim()
                .chars()
                .all(|c| c.is_alphanumeric() || c == '_')
    });
    let is_sql = is_call || location.starts_with(['\'', '(']);
    let location = formatter.substitute(&location, &values)?;
    relation.sql = if is_sql {
        location
    } else {
        format!("'{}'", location.replace('\'', "''"))
    };
    Ok(relation)
}

/// Python's three ways to fill in a string.
#[derive(Clone, Copy)]
enum Formatter {
    /// `{name}`
    Braces,
    /// `%(name)s`
    Percent,
    /// `$name` or `${name}`
    Dollar,
}

impl Formatter {
    fn substitute(self, location: &str, values: &Config) -> Result<String, String> {
        let marks: &[char] = match self {
            Self::Braces => &['{', '}'],
            Self::Percent => &['%'],
            Self::Dollar => &['$'],
        };
        let (mut text, mut rest) = (String::new(), location);
        while let Some(at) = rest.find(marks) {
            let (mark, after) = rest[at..].split_at(1);
            text.push_str(&rest[..at]);
            if let Some(after) = after.strip_prefix(mark) {
                text.push_str(mark);
                rest = after;
                continue;
            }
            let placeholder = match self {
                Self::Braces => after.split_once('}'),
                Self::Percent => after
                    .strip_prefix('(')
                    .and_then(|after| after.split_once(")s")),
                Self::Dollar => match after.strip_prefix('{') {
                    Some(after) => after.split_once('}'),
                    None => {
                        let end = after.find(|c: char| !c.is_alphanumeric() && c != '_');
                        Some(after.split_at(end.unwrap_or(after.len())))
                    }
                },
            };
            let (key, after) = placeholder.unwrap_or((after, ""));
            text.push_str(&values.text(key)?.ok_or_else(|| {
                format!(
                    "`{LOCATION}` uses `{key}`, which is not name, identifier, schema, database or a key of `meta`; \
                     to keep `{mark}` as it is, set another `formatter` (newstyle, oldstyle, template)"
                )
            })?);
            rest = after;
        }
        Ok(text + rest)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sql(meta: Json) -> Result<String, String> {
        let relation = Relation {
            database: "db".into(),
            schema: "raw".into(),
            identifier: "o'rders".into(),
            ..Relation::default()
        };
        let config = Config::from(json!({ "meta": meta }).as_object().unwrap());
        locate("orders", relation, &config).map(|relation| relation.sql)
    }

    #[test]
    fn locations_are_filled_in_and_quoted() {
        for (formatter, location, expected) in [
            (
                "newstyle",
                "{schema}/{identifier}/{year}.csv",
                "'raw/o''rders/2024.csv'",
            ),
            ("newstyle", "old (2)/{name}.csv", "'old (2)/orders.csv'"),
            (
                "newstyle",
                "read_csv('{name}', types={{'a': 'int'}})",
                "read_csv('orders', types={'a': 'int'})",
            ),
            ("oldstyle", "{a,b}/%(name)s 100%%", "'{a,b}/orders 100%'"),
            ("template", "'$schema/${name}_$$.csv'", "'raw/orders_$.csv'"),
        ] {
            let meta = json!({"formatter": formatter, LOCATION: location, "year": 2024});
            assert_eq!(sql(meta).unwrap(), expected);
        }
    }

    #[test]
    fn mistakes_are_named() {
        assert!(
            sql(json!({LOCATION: "{nam}.csv"}))
                .unwrap_err()
                .contains("`nam`")
        );
        assert!(
            sql(json!({"external-location": "a"}))
                .unwrap_err()
                .contains("did you mean")
        );
        assert!(
            sql(json!({"plugin": "excel"}))
                .unwrap_err()
                .contains("plugin")
        );
    }
}
