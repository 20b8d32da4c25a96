//! The config of an `external` model, whose rows are files outside the lake.

use itertools::Itertools;
use serde_json::Value as Json;

use crate::TableName;
use crate::dbt::project::config::Config;
use crate::dbt::project::profile::Target;
use crate::dbt::project::yaml;
use crate::engine::{Export, Format};
use crate::error::{Error, Result};
use crate::sql::quote_text;

/// The settings of an `external` model. Its strings are templates, rendered when the model runs.
#[derive(Clone)]
pub(crate) struct External {
    location: Option<String>,
    root: String,
    /// By lower-case name.
    options: Vec<(String, String)>,
    read_options: Vec<(Format, Vec<(String, String)>)>,
}

impl External {
    pub(super) fn read(config: &Config, target: &Target) -> Result<Self, String> {
        let mut options = Vec::new();
        for (name, value) in yaml::field(config.entries(), "options", yaml::mapping)? {
            let value = match value {
                Json::String(text) => text,
                Json::Array(_) => (yaml::texts(Some(&value)))
                    .map_err(|cause| format!("in `options`: `{name}` {cause}"))?
                    .join(","),
                other => other.to_string(),
            };
            options.push((name.to_lowercase(), value));
        }
        for name in ["format", "delimiter"] {
            // Not trimmed, since a delimiter may be a tab.
            let value = yaml::field(config.entries(), name, yaml::text)?;
            options.extend(value.map(|value| (name.to_owned(), value)));
        }
        let mut read_options = Vec::new();
        for format in [Format::Parquet, Format::Csv, Format::Json] {
            let key = format!("{}_read_options", format.name());
            let given = yaml::field(config.entries(), &key, yaml::mapping)?;
            let is_word = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
            if let Some(name) = given.keys().find(|name| !is_word(name)) {
                return Err(format!("in `{key}`: `{name}` is not the name of an option"));
            }
            let given = given
                .iter()
                .map(|(name, value)| (name.clone(), literal(value)));
            read_options.push((format, given.collect()));
        }
        Ok(Self {
            location: config.text("location")?,
            root: target.external_root.clone(),
            options,
            read_options,
        })
    }

    /// Where and how the model `table` is written.
    pub(crate) fn export(
        &self,
        table: &TableName,
        render: impl Fn(&str) -> Result<String>,
    ) -> Result<Export> {
        let mut options = Vec::new();
        for (name, value) in &self.options {
            let value = render(value)?;
            // dbt pastes the value into SQL, so users may have quoted it.
            let inside = value
                .strip_prefix('\'')
                .and_then(|it| it.strip_suffix('\''));
            let value = inside.map_or_else(|| value.clone(), |text| text.replace("''", "'"));
            options.push((name.clone(), value));
        }
        let option = |wanted: &str| options.iter().rfind(|it| it.0 == wanted).map(|it| &it.1);
        let (root, name) = (self.root.trim_end_matches('/'), table.name());
        let location = match (&self.location, option("partition_by")) {
            (Some(location), _) => render(location)?.trim().to_owned(),
            (None, Some(_)) => format!("{root}/{name}"),
            (None, None) => format!(
                "{root}/{name}.{}",
                option("format").map_or("parquet", |it| it)
            ),
        };
        if location.contains(['*', '?']) {
            return Err(Error::Config(
                "`location` is a file or folder to write, and cannot hold * or ?".to_owned(),
            ));
        }
        let mut export = Export::new(&location, &options, Format::Parquet)?;
        let own = self.read_options.iter().filter(|it| it.0 == export.format);
        export.read_options = own.flat_map(|it| it.1.clone()).collect();
        Ok(export)
    }
}

/// A value as SQL.
pub(crate) fn literal(value: &Json) -> String {
    match value {
        Json::String(value) => quote_text(value),
        Json::Array(items) => format!("[{}]", items.iter().map(literal).join(", ")),
        Json::Object(entries) => {
            let mut entries = entries
                .iter()
                .map(|(key, it)| format!("{}: {}", quote_text(key), literal(it)));
            format!("{{{}}}", entries.join(", "))
        }
        other => other.to_string(),
    }
}
