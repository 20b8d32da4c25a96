//! Names a node's table, by dbt's rules for database, schema and alias.

use serde_json::{Value as Json, json};

use super::config::Config;
use super::profile::Target;
use crate::TableName;
use crate::dbt::template::{Scope, Templates};
use crate::error::{Error, Result};

/// Names tables for one target.
pub(super) struct Naming<'a> {
    pub(super) templates: &'a Templates,
    /// A scope in which Jinja's `target` is [`Self::target`].
    pub(super) scope: &'a Scope,
    pub(super) target: &'a Target,
}

/// What is known of a node before it has a table.
pub(super) struct Named<'a> {
    pub(super) resource_type: &'a str,
    pub(super) name: &'a str,
    /// Starts with the package.
    pub(super) fqn: &'a [String],
    pub(super) path: &'a str,
    pub(super) config: &'a Config,
    pub(super) version: Option<&'a str>,
}

impl Named<'_> {
    fn package(&self) -> &str {
        self.fqn.first().map_or("", String::as_str)
    }

    fn setting(&self, spellings: &[&str]) -> Result<Option<String>> {
        let Some(key) = self.config.first_set(spellings) else {
            return Ok(None);
        };
        (self.config.text(key)).map_err(|cause| Error::file(self.path, cause))
    }

    /// A snapshot's `target_database` and `target_schema` bypass the naming macros.
    fn literal(&self, key: &str) -> Result<Option<String>> {
        match self.resource_type {
            "snapshot" => self.setting(&[key]),
            _ => Ok(None),
        }
    }

    /// The `node` argument of a naming macro.
    fn to_json(&self) -> Json {
        let Self { name, config, .. } = self;
        let own_parts = 1 + usize::from(self.version.is_some());
        let folders = self.fqn.get(1..self.fqn.len().saturating_sub(own_parts));
        let file = self.path.rsplit('/').next().unwrap_or_default().to_owned();
        let mut settings = config.entries().clone();
        let materialized = match self.resource_type {
            "model" => "view",
            other => other,
        };
        for (key, default) in [
            ("materialized", json!(materialized)),
            ("meta", json!({})),
            ("tags", json!([])),
            ("database", Json::Null),
            ("schema", Json::Null),
            ("alias", Json::Null),
        ] {
            settings.entry(key).or_insert(default);
        }
        let version = |text: &str| text.parse::<i64>().map_or_else(|_| json!(text), Json::from);
        json!({
            "name": name,
            "alias": name,
            "resource_type": self.resource_type,
            "package_name": self.package(),
            "unique_id": format!("{}.{}.{name}", self.resource_type, self.package()),
            "fqn": self.fqn,
            "path": ([folders.unwrap_or_default(), &[file]].concat().join("/")),
            "original_file_path": self.path,
            "tags": config.texts("tags").unwrap_or_default(),
            "meta": settings.get("meta"),
            "config": settings,
            "unrendered_config": config.entries(),
            "version": self.version.map(version),
        })
    }
}

impl Naming<'_> {
    pub(super) fn table(&self, node: &Named<'_>) -> Result<TableName> {
        let database = match node.literal("target_database")? {
            Some(database) => database,
            None => {
                let custom = node.setting(&["database", "project", "catalog"])?;
                let default = custom.as_ref().unwrap_or(&self.target.database).clone();
                self.part("generate_database_name", node, custom, default)?
            }
        };
        let schema = match node.literal("target_schema")? {
            Some(schema) => schema,
            None => {
                let custom = node.setting(&["schema", "dataset"])?;
                let default = match &custom {
                    Some(custom) => format!("{}_{custom}", self.target.schema),
                    None => self.target.schema.clone(),
                };
                self.part("generate_schema_name", node, custom, default)?
            }
        };
        let custom = node.setting(&["alias"])?;
        let default = custom.clone().unwrap_or_else(|| match node.version {
            Some(version) => format!("{}_v{}", node.name, version.replace('.', "_")),
            None => node.name.to_owned(),
        });
        let alias = self.part("generate_alias_name", node, custom, default)?;
        TableName::new(&database, &schema, &alias).map_err(|error| Error::file(node.path, error))
    }

    /// Calls the user's `naming_macro`, or returns `default` without running Jinja if there is none.
    fn part(
        &self,
        naming_macro: &str,
        node: &Named<'_>,
        custom: Option<String>,
        default: String,
    ) -> Result<String> {
        let macros = self.templates.macros();
        let Some(own) = macros.replacing(node.package(), naming_macro) else {
            return Ok(default);
        };
        let arguments = [Json::from(custom), node.to_json()];
        Ok(self.templates.call(own, &arguments, self.scope)?)
    }
}
