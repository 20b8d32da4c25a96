//! A model's `versions:`, each of which is a node of its own.

use std::cmp::Ordering;
use std::collections::HashSet;

use serde_json::Value as Json;

use super::properties::YamlEntry;
use crate::dbt::project::config::Config;
use crate::dbt::project::node::ModelVersion;
use crate::dbt::project::yaml;
use crate::dbt::template::Map;

impl ModelVersion {
    /// Numbers compare as numbers, and other versions as text.
    pub(in crate::dbt::project) fn compare(a: &str, b: &str) -> Ordering {
        match (a.parse::<f64>(), b.parse::<f64>()) {
            (Ok(a), Ok(b)) => a.total_cmp(&b),
            _ => a.cmp(b),
        }
    }
}

/// Expands a model's entry to one per version, each with the stem of its file. `stems` are those of the existing files.
pub(super) fn expand<'a>(
    mut entry: YamlEntry<'a>,
    stems: &HashSet<&str>,
) -> Result<Vec<(String, Option<ModelVersion>, YamlEntry<'a>)>, String> {
    let shape = "`versions` must be a list of entries that each start with `- v: ...`";
    let listed = match entry.fields.remove("versions") {
        None | Some(Json::Null) => Vec::new(),
        Some(Json::Array(listed)) => listed,
        Some(_) => return Err(shape.to_owned()),
    };
    let mut versions = Vec::new();
    for own in listed {
        match (yaml::text(own.get("v")), own) {
            (Ok(Some(number)), Json::Object(own)) => versions.push((number, own)),
            _ => return Err(shape.to_owned()),
        }
    }
    let numbers = || versions.iter().map(|(number, _)| number);
    let Some(greatest) = numbers().max_by(|a, b| ModelVersion::compare(a, b)) else {
        return Ok(vec![(entry.name.clone(), None, entry)]);
    };
    let latest = yaml::field(&entry.fields, "latest_version", yaml::text)?;
    let latest = latest.unwrap_or_else(|| greatest.clone());
    if numbers().all(|number| *number != latest) {
        return Err(format!(
            "`latest_version` is {latest}, which `versions` does not list"
        ));
    }
    let mut expanded = Vec::new();
    for (this, own) in versions {
        let stem = yaml::field(&own, "defined_in", yaml::text)?;
        let mut stem = stem.unwrap_or_else(|| format!("{}_v{this}", entry.name));
        if this == latest && !stems.contains(stem.as_str()) && stems.contains(entry.name.as_str()) {
            stem.clone_from(&entry.name);
        }
        let entry = YamlEntry {
            file: entry.file,
            name: entry.name.clone(),
            fields: overlay(entry.fields.clone(), own)?,
        };
        let latest = latest.clone();
        expanded.push((stem, Some(ModelVersion { this, latest }), entry));
    }
    Ok(expanded)
}

/// Merges a version's own properties over its model's.
fn overlay(mut fields: Map, own: Map) -> Result<Map, String> {
    for (key, value) in own {
        let value = match (key.as_str(), value) {
            (_, Json::Null) => continue,
            ("config", value) => {
                let mut config = Config::from(&yaml::field(&fields, "config", yaml::mapping)?);
                config.apply(
                    &yaml::mapping(Some(&value)).map_err(|cause| format!("`config` {cause}"))?,
                );
                Json::Object(config.entries().clone())
            }
            ("columns", Json::Array(own)) => columns(fields.get("columns"), own)?,
            ("tests" | "data_tests", value) => {
                fields.remove("tests");
                fields.remove("data_tests");
                value
            }
            (_, value) => value,
        };
        fields.insert(key, value);
    }
    Ok(fields)
}

/// The model's columns that a version's `include` and `exclude` keep, and then its own.
fn columns(inherited: Option<&Json>, own: Vec<Json>) -> Result<Json, String> {
    let (own, filters): (Vec<Json>, Vec<Json>) = (own.into_iter())
        .partition(|entry| entry.get("include").is_none() && entry.get("exclude").is_none());
    let names = |key| yaml::texts(filters.first().and_then(|filter| filter.get(key)));
    let (include, exclude) = (names("include")?, names("exclude")?);
    let takes_all = filters
        .first()
        .is_none_or(|filter| match filter.get("include") {
            Some(Json::String(word)) => word == "all" || word == "*",
            other => other.is_none(),
        });
    let is_kept = |column: &&Json| {
        let name = yaml::text(column.get("name")).ok().flatten();
        let name = name.unwrap_or_default();
        (takes_all || include.contains(&name)) && !exclude.contains(&name)
    };
    let inherited = inherited.and_then(Json::as_array).into_iter().flatten();
    Ok(inherited.filter(is_kept).cloned().chain(own).collect())
}
