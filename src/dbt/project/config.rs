//! A node's config, merged from `dbt_project.yml`, its properties file and its own `config()`.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::yaml;
use crate::dbt::template::{Map, Scope, Templates};

/// Settings whose Jinja is rendered at run time, not while parsing.
const LATE: [&str; 4] = ["pre_hook", "post_hook", "sql_header", "loaded_at_query"];

/// Untyped settings. Errors are messages that name the key.
#[derive(Debug, Clone, Default)]
pub(crate) struct Config {
    settings: Map,
    /// dbt's `unrendered_config`: the last value of each key, unrendered if it is from `dbt_project.yml`.
    unrendered: Map,
}

impl Config {
    /// Renders the Jinja in settings that were written in YAML.
    pub(super) fn render(
        settings: &Map,
        templates: &Templates,
        scope: &Scope,
    ) -> Result<Map, String> {
        let mut rendered = Map::new();
        for (key, value) in settings {
            let key = canonical(key);
            let value = if LATE.contains(&key.as_str()) {
                value.clone()
            } else {
                let value = templates.render_value(value, scope);
                value.map_err(|cause| format!("in `{key}`: {cause}"))?
            };
            rendered.insert(key, value);
        }
        Ok(rendered)
    }

    /// Applies settings of higher precedence. Tags and hooks are appended, a few mappings are merged, and the rest
    /// replaced.
    pub(super) fn apply(&mut self, settings: &Map) {
        self.apply_rendered(settings, settings);
    }

    fn apply_rendered(&mut self, settings: &Map, unrendered: &Map) {
        for (key, value) in unrendered {
            self.unrendered.insert(canonical(key), value.clone());
        }
        for (key, value) in settings {
            let key = canonical(key);
            let merged = match (key.as_str(), self.settings.remove(&key), value.clone()) {
                ("tags" | "pre_hook" | "post_hook", Some(old), new) => {
                    let items = |value| match value {
                        Json::Array(items) => items,
                        one => vec![one],
                    };
                    Json::Array([items(old), items(new)].concat())
                }
                (
                    "meta"
                    | "column_types"
                    | "quoting"
                    | "docs"
                    | "contract"
                    | "snapshot_meta_column_names",
                    Some(Json::Object(mut old)),
                    Json::Object(new),
                ) => {
                    old.extend(new);
                    Json::Object(old)
                }
                (_, _, new) => new,
            };
            self.settings.insert(key, merged);
        }
    }

    /// Gives `key` a value if it has none.
    pub(super) fn set_default(&mut self, key: &str, value: impl Into<Json>) {
        if !self.settings.contains_key(key) {
            self.settings.insert(key.to_owned(), value.into());
        }
    }

    pub(super) fn unrendered(&self) -> &Map {
        &self.unrendered
    }

    pub(crate) fn entries(&self) -> &Map {
        &self.settings
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Json> {
        self.settings.get(key).filter(|value| !value.is_null())
    }

    pub(crate) fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(yaml::is_set)
    }

    /// The first of `keys` that is set. They are alternative spellings of one setting.
    pub(super) fn first_set<'a>(&self, keys: &[&'a str]) -> Option<&'a str> {
        keys.iter().copied().find(|key| self.is_set(key))
    }

    /// Trimmed text; `None` if blank.
    pub(crate) fn text(&self, key: &str) -> Result<Option<String>, String> {
        let text = yaml::field(&self.settings, key, yaml::text)?;
        Ok(text
            .map(|text| text.trim().to_owned())
            .filter(|text| !text.is_empty()))
    }

    pub(crate) fn texts(&self, key: &str) -> Result<Vec<String>, String> {
        yaml::field(&self.settings, key, yaml::texts)
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>, String> {
        yaml::field(&self.settings, key, yaml::flag)
    }

    /// One of `choices`, in any letter case.
    pub(super) fn choice<T: Copy>(
        &self,
        key: &str,
        choices: &[(&str, T)],
    ) -> Result<Option<T>, String> {
        let Some(value) = self.get(key) else {
            return Ok(None);
        };
        let text = value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned);
        match choices
            .iter()
            .find(|(name, _)| text.trim().eq_ignore_ascii_case(name))
        {
            Some((_, choice)) => Ok(Some(*choice)),
            None => {
                let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
                Err(format!(
                    "`{key}` cannot be `{text}`; the choices are {}",
                    names.join(", ")
                ))
            }
        }
    }
}

impl From<&Map> for Config {
    fn from(settings: &Map) -> Self {
        let mut config = Self::default();
        config.apply(settings);
        config
    }
}

/// Normalizes a key: `+pre-hook` becomes `pre_hook`.
pub(super) fn canonical(key: &str) -> String {
    match key.trim().trim_start_matches('+').trim() {
        "pre-hook" => "pre_hook",
        "post-hook" => "post_hook",
        key => key,
    }
    .to_owned()
}

/// `models:`, `seeds:` and the like in `dbt_project.yml`: settings by package, folder and name.
#[derive(Debug, Default)]
pub(super) struct ConfigTree {
    settings: Map,
    unrendered: Map,
    children: IndexMap<String, ConfigTree>,
}

impl ConfigTree {
    pub(super) fn new(tree: &Map, templates: &Templates, scope: &Scope) -> Result<Self, String> {
        let (mut settings, mut children) = (Map::new(), IndexMap::new());
        for (key, value) in tree {
            match value {
                Json::Object(child) if !key.trim_start().starts_with('+') => {
                    children.insert(key.clone(), Self::new(child, templates, scope)?);
                }
                _ => drop(settings.insert(key.clone(), value.clone())),
            }
        }
        Ok(Self {
            settings: Config::render(&settings, templates, scope)?,
            unrendered: settings,
            children,
        })
    }

    /// Applies the settings along the path `fqn` to `config`. Deeper levels win.
    pub(super) fn apply_to(&self, config: &mut Config, fqn: &[String]) {
        config.apply_rendered(&self.settings, &self.unrendered);
        if let Some((first, rest)) = fqn.split_first()
            && let Some(child) = self.children.get(first)
        {
            child.apply_to(config, rest);
        }
    }

    /// The dotted paths in the tree that match none of `fqns`.
    pub(super) fn unused(&self, fqns: &[&[String]]) -> Vec<String> {
        let mut unused = Vec::new();
        for (name, child) in &self.children {
            let below: Vec<&[String]> = (fqns.iter().filter_map(|fqn| fqn.split_first()))
                .filter_map(|(first, rest)| (first == name).then_some(rest))
                .collect();
            if below.is_empty() {
                unused.push(name.clone());
            } else {
                unused.extend(
                    child
                        .unused(&below)
                        .iter()
                        .map(|path| format!("{name}.{path}")),
                );
            }
        }
        unused
    }
}
