//! Where a model's table lies: dbt's rules for database, schema and alias.

use serde_json::{Value as Json, json};

use super::config::Config;
use super::node::Resource;
use super::profile::Target;
use crate::TableName;
use crate::error::{Error, Result};
use crate::template::{Relation, Scope, Templates};

/// Names tables for one target.
pub(super) struct Naming<'a> {
    pub(super) templates: &'a Templates,
    /// Its `target` is the one below.
    pub(super) scope: &'a Scope,
    pub(super) target: &'a Target,
}

impl Naming<'_> {
    /// The table of the model or snapshot at `path`, whose name ends `fqn`.
    pub(super) fn table(
        &self,
        resource: Resource,
        fqn: &[String],
        path: &str,
        config: &Config,
    ) -> Result<TableName> {
        let name = fqn.last().map_or("", String::as_str);
        let custom = |keys: &[&str]| match config.first_set(keys) {
            Some(key) => config.text(key).map_err(|cause| Error::file(path, cause)),
            None => Ok(None),
        };
        let part = |naming_macro: &str,
                    custom: Option<String>,
                    default: String|
         -> Result<String> {
            let macros = self.templates.macros();
            let Some(own) = macros.overriding(naming_macro, self.target.adapter_type()) else {
                return Ok(default);
            };
            let node = json!({
                "name": name,
                "resource_type": resource.name(),
                "package_name": fqn.first(),
                "unique_id": format!("{}.{}.{name}", resource.name(), fqn.first().map_or("", String::as_str)),
                "fqn": fqn,
                "path": format!("{}.sql", fqn.get(1..).unwrap_or_default().join("/")),
                "original_file_path": path,
                "tags": config.texts("tags").unwrap_or_default(),
                "meta": config.get("meta").unwrap_or(&json!({})),
                "config": config.entries(),
                "version": null,
            });
            Ok(self
                .templates
                .call(&own, &[Json::from(custom), node], self.scope)?)
        };

        // A snapshot's `target_database` and `target_schema` are taken as they are.
        let literal = |key: &str| match resource {
            Resource::Snapshot => custom(&[key]),
            Resource::Model => Ok(None),
        };

        let database = custom(&["database", "project", "catalog"])?;
        let default = database
            .clone()
            .unwrap_or_else(|| self.target.database.clone());
        let database = literal("target_database")?
            .map_or_else(|| part("generate_database_name", database, default), Ok)?;

        let schema = custom(&["schema", "dataset"])?;
        let default = match &schema {
            Some(custom) => format!("{}_{custom}", self.target.schema),
            None => self.target.schema.clone(),
        };
        let schema = literal("target_schema")?
            .map_or_else(|| part("generate_schema_name", schema, default), Ok)?;

        let alias = custom(&["alias"])?;
        let default = alias.clone().unwrap_or_else(|| name.to_owned());
        let alias = part("generate_alias_name", alias, default)?;

        TableName::new(&database, &schema, &alias).map_err(|error| Error::file(path, error))
    }
}

/// One part of a name, as it can be put into SQL.
pub(super) fn quote(part: &str) -> String {
    format!("\"{}\"", part.replace('"', "\"\""))
}

/// A table as templates see it.
pub(super) fn relation(table: &TableName) -> Relation {
    Relation {
        database: table.database().to_owned(),
        schema: table.schema().to_owned(),
        identifier: table.name().to_owned(),
        sql: table.quoted(),
        batch_sql: None,
    }
}
