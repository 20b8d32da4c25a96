//! Sources: files named by `external_location`, or tables in the lake.

use serde_json::Value as Json;

use super::data_tests::TestSubject;
use super::parser::{NodeParser, ParsedNodes};
use super::properties::{self, YamlEntry};
use super::{columns, freshness};
use crate::TableName;
use crate::dbt::project::config::Config;
use crate::dbt::project::node::{Freshness, NodeKind, Resource, SourceNode};
use crate::dbt::project::profile::Target;
use crate::dbt::project::yaml;
use crate::dbt::template::{Dependency, Map, Relation, nearest};
use crate::error::Result;

const LOCATION: &str = "external_location";

impl NodeParser<'_> {
    /// Adds the tables of one entry of `sources:`, and their tests.
    pub(super) fn source(&self, mut source: YamlEntry, found: &mut ParsedNodes) -> Result<()> {
        let tables = properties::take_named(&mut source.fields, "tables");
        let fail = |cause| self.fail_entry(source.file, "source", &source.name, cause);
        for (name, table) in tables.map_err(fail)? {
            self.source_table(&source, &name, table, found)?;
        }
        Ok(())
    }

    fn source_table(
        &self,
        source: &YamlEntry,
        name: &str,
        mut table: Map,
        found: &mut ParsedNodes,
    ) -> Result<()> {
        let (file, source_name) = (source.file, source.name.as_str());
        let fail = |cause: String| {
            let trail = [
                source_name,
                name,
                cause.split('`').nth(1).unwrap_or_default(),
            ];
            self.fail(
                &file.path,
                &trail,
                format!("source `{source_name}.{name}`: {cause}"),
            )
        };
        let mut node = self.node(Resource::Source, file, &[source_name, name]);
        node.unique_id = format!("source.{}.{source_name}.{name}", node.package);
        node.relative_path.clone_from(&file.package_path);
        node.description = properties::description(&table);
        let from_project = node.config.entries().clone();
        let [from_source, from_table] = [&source.fields, &table].map(properties::settings);
        let (from_source, from_table) = (from_source.map_err(fail)?, from_table.map_err(fail)?);
        node.config.apply(&from_source);
        node.config.apply(&from_table);
        let is_enabled = self.finish_config(&mut node, found)?;
        if !is_enabled {
            return Ok(());
        }

        if let Some(quoting) = source.fields.get("quoting") {
            table.entry("quoting").or_insert(quoting.clone());
        }
        let (columns, tests) = columns::take(&mut table).map_err(fail)?;
        let subject = TestSubject {
            file,
            label: format!("{source_name}_{name}"),
            file_key: format!("sources.{source_name}"),
            dependency: Dependency::Source {
                source: source_name.to_owned(),
                table: name.to_owned(),
            },
            tags: ([&source.fields, &table].into_iter())
                .flat_map(|level| yaml::texts(level.get("tags")).unwrap_or_default())
                .collect(),
        };
        self.generic_tests(&subject, &tests, found)?;

        let text = |fields: &Map, key: &str, default: &str| {
            let text = yaml::field(fields, key, yaml::text).map_err(fail)?;
            let text = text.filter(|text| !text.trim().is_empty());
            Ok::<_, crate::Error>(text.unwrap_or_else(|| default.to_owned()))
        };
        let target = self.naming.target;
        let database = text(&source.fields, "database", &target.database)?;
        let schema = text(&source.fields, "schema", source_name)?;
        let identifier = text(&table, "identifier", name)?;
        let relation = Relation {
            database: database.clone(),
            schema: schema.clone(),
            identifier: identifier.clone(),
            ..Relation::default()
        };
        let relation = match source.fields.contains_key(LOCATION) || table.contains_key(LOCATION) {
            true => Err(format!("`{LOCATION}` belongs under `config:` or `meta:`")),
            false => locate(name, relation, &node.config, target),
        };
        let mut from_root = Config::default();
        if !self.is_root() {
            self.project
                .configure(Resource::Source, &node.fqn, &mut from_root);
        }
        let levels = [
            &from_project,
            &source.fields,
            &from_source,
            &table,
            &from_table,
            from_root.entries(),
        ];
        let freshness: Freshness = freshness::read(levels).map_err(fail)?;

        node.columns = columns;
        node.kind = NodeKind::Source(SourceNode {
            source_name: source_name.to_owned(),
            database,
            schema,
            identifier,
            relation: relation.map_err(|cause| fail(cause).to_string()),
            freshness,
        });
        for (key, value) in [
            (
                "source_description",
                properties::description(&source.fields).into(),
            ),
            (
                "source_meta",
                from_source.get("meta").cloned().unwrap_or_default(),
            ),
            (
                "loader",
                source.fields.get("loader").cloned().unwrap_or_default(),
            ),
        ] {
            table.insert(key.to_owned(), value);
        }
        node.written.entry = table;
        found.nodes.push(node);
        Ok(())
    }
}

/// Applies an entry with `overrides: <package>` to that package's source of the same name.
pub(super) fn apply_override(source: &mut YamlEntry, patch: &YamlEntry) {
    let table_of = |table: &Json| {
        let tables = patch.fields.get("tables")?.as_array()?;
        let own = tables
            .iter()
            .find(|own| own.get("name") == table.get("name"));
        own?.as_object().cloned()
    };
    let tables = source.fields.get_mut("tables").and_then(Json::as_array_mut);
    for table in tables.into_iter().flatten() {
        if let (Some(own), Some(fields)) = (table_of(table), table.as_object_mut()) {
            fields.extend(own);
        }
    }
    let others = patch.fields.iter().filter(|(key, _)| *key != "tables");
    (source.fields).extend(others.map(|(key, value)| (key.clone(), value.clone())));
}

/// Fills in the SQL that reads the source.
fn locate(
    name: &str,
    mut relation: Relation,
    config: &Config,
    target: &Target,
) -> Result<Relation, String> {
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
    if let Some(plugin) = values.text("plugin")? {
        return Err(format!(
            "`plugin` is `{plugin}`, and plugins are not supported; name the files with `{LOCATION}`"
        ));
    }
    let Some(location) = values.text(LOCATION)? else {
        let mut keys = values.entries().keys().filter(|key| *key != LOCATION);
        if let Some(key) = keys.find(|key| nearest(key, [LOCATION]).is_some()) {
            return Err(format!(
                "`{key}` is not a setting; did you mean `{LOCATION}`?"
            ));
        }
        target.check_database(&relation.database)?;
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
    // dbt-duckdb takes any `(` for a function call. We are stricter, since a folder may be named `exports (old)`.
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
        crate::sql::quote_text(&location)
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
        let target = Target::without_profile("shop", std::path::Path::new("/"));
        locate("orders", relation, &config, &target).map(|relation| relation.sql)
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
