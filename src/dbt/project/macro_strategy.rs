//! Strategies whose statements come from a macro: a project's own, or a built-in one that it overrides.

use itertools::Itertools;
use serde_json::Value as Json;

use super::config::Config;
use super::materialization::{PREDICATES, computed_columns};
use super::naming::Naming;
use crate::dbt::template::{Macros, did_you_mean};

#[derive(Clone)]
pub(crate) struct MacroStrategy {
    /// As the config spells it.
    pub(crate) name: String,
    pub(crate) macro_name: String,
    pub(crate) unique_key: Json,
    pub(crate) predicates: Json,
    /// The columns to which an update gives the value of an expression.
    pub(crate) set_columns: Vec<String>,
}

fn macro_name(strategy: &str) -> String {
    format!("get_incremental_{}_sql", strategy.replace('+', "_"))
}

impl MacroStrategy {
    fn new(config: &Config, name: &str, macro_name: String) -> Result<Self, String> {
        let setting = |key: Option<&str>| key.and_then(|key| config.get(key)).cloned();
        Ok(Self {
            name: name.to_owned(),
            macro_name,
            unique_key: setting(Some("unique_key")).unwrap_or_default(),
            predicates: setting(config.first_set(&PREDICATES)).unwrap_or_default(),
            set_columns: computed_columns(config)?,
        })
    }

    /// The strategy `name`, which is none of `built_in`.
    pub(super) fn custom(
        config: &Config,
        name: &str,
        macros: &Macros,
        built_in: &[&str],
    ) -> Result<Self, String> {
        let wanted = macro_name(name);
        match macros.iter().filter(|it| it.name == wanted).at_most_one() {
            Ok(Some(only)) => Self::new(config, name, format!("{}.{wanted}", only.package)),
            Err(_) => Self::new(config, name, wanted.clone()),
            Ok(None) => {
                let own = macros.iter().filter_map(|it| {
                    it.name
                        .strip_prefix("get_incremental_")?
                        .strip_suffix("_sql")
                });
                let names = built_in.iter().copied().chain(own).unique().collect_vec();
                Err(format!(
                    "`incremental_strategy` cannot be `{name}`, since there is no macro `{wanted}`; the choices are {}{}",
                    names.join(", "),
                    did_you_mean(name, names.iter().copied()),
                ))
            }
        }
    }

    /// The built-in strategy `name` as dbt runs it, if the project replaces one of its macros.
    /// `is_default` says that the config names no strategy.
    pub(super) fn replaced(
        config: &Config,
        name: &str,
        is_default: bool,
        naming: &Naming,
    ) -> Result<Option<Self>, String> {
        let helpers: &[&str] = match name {
            "append" => &["get_insert_into_sql"],
            "merge" => &["get_merge_sql", "get_merge_update_columns"],
            "delete+insert" => &["get_delete_insert_merge_sql"],
            "insert_overwrite" => &["get_insert_overwrite_merge_sql"],
            _ => &[],
        };
        let (macros, package) = (naming.templates.macros(), naming.scope.package());
        let own = |name: &str| Some(&macros.replacing(package, name)?.name);
        let default = macro_name("default");
        let entry = match is_default && own(&default).is_some() {
            true => default,
            false => macro_name(name),
        };
        let Some(own) = own(&entry).or_else(|| helpers.iter().find_map(|name| own(name))) else {
            return Ok(None);
        };
        if name == "microbatch" {
            return Err(format!(
                "the macro `{own}` replaces the microbatch strategy, which cannot be replaced here; remove it"
            ));
        }
        if let Some(key) = config.first_set(&["keep_latest_by", "null_keys", "outside_predicates"])
        {
            return Err(format!(
                "the macro `{own}` replaces the {name} strategy, and would ignore `{key}`; remove one of them"
            ));
        }
        Self::new(config, name, entry).map(Some)
    }
}
