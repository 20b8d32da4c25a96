//! Strategies whose statements come from a macro: a project's own, and a merge that has clauses.

use itertools::Itertools;
use serde_json::Value as Json;

use super::config::Config;
use super::materialization::PREDICATES;
use super::naming::Naming;
use super::yaml;
use crate::dbt::template::{Macros, Map, did_you_mean};
use crate::strategy::Merge;

/// The settings of a merge that only statements can obey.
pub(super) const CLAUSES: [&str; 3] = [
    "merge_clauses",
    "merge_insert_condition",
    "merge_update_set_expressions",
];

/// What `merge_clauses` takes the place of.
const SIMPLE: [&str; 5] = [
    "merge_update_condition",
    "merge_insert_condition",
    "merge_update_columns",
    "merge_exclude_columns",
    "merge_update_set_expressions",
];

#[derive(Clone)]
pub(crate) struct MacroStrategy {
    /// As the config spells it.
    pub(crate) name: String,
    pub(crate) macro_name: String,
    pub(crate) unique_key: Json,
    pub(crate) predicates: Json,
    /// The built-in merge whose rules still hold.
    pub(crate) guard: Option<Merge>,
    /// The columns to which an update gives the value of an expression.
    pub(crate) set_columns: Vec<String>,
}

fn macro_name(strategy: &str) -> String {
    format!("get_incremental_{}_sql", strategy.replace('+', "_"))
}

impl MacroStrategy {
    fn new(config: &Config, name: &str, macro_name: String) -> Result<Self, String> {
        check_clauses(config)?;
        let setting = |key: Option<&str>| key.and_then(|key| config.get(key)).cloned();
        Ok(Self {
            name: name.to_owned(),
            macro_name,
            unique_key: setting(Some("unique_key")).unwrap_or_default(),
            predicates: setting(config.first_set(&PREDICATES)).unwrap_or_default(),
            guard: None,
            set_columns: set_columns(config),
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

    /// A merge with clauses, on the columns `key`.
    pub(super) fn clauses(
        config: &Config,
        key: Vec<String>,
        guard: Option<Merge>,
    ) -> Result<Self, String> {
        if let (Some(clause), true) = (config.first_set(&CLAUSES), config.is_set("keep_latest_by"))
        {
            return Err(format!(
                "`keep_latest_by` cannot go with `{clause}`; have the model select the latest row of each key"
            ));
        }
        Ok(Self {
            unique_key: key.into(),
            guard,
            ..Self::new(config, "merge", "accrete_merge_by_key".to_owned())?
        })
    }
}

fn set_columns(config: &Config) -> Vec<String> {
    let lists = config.get("merge_clauses").and_then(Json::as_object);
    let lists = lists.into_iter().flat_map(|lists| lists.values());
    let clauses = lists.filter_map(Json::as_array).flatten();
    let settings =
        clauses.flat_map(|it| [&it["set_expressions"], &it["update"]["set_expressions"]]);
    let settings = settings.chain(config.get("merge_update_set_expressions"));
    let names = settings
        .filter_map(Json::as_object)
        .flat_map(|it| it.keys());
    names.unique().cloned().collect()
}

/// Refuses on the first run what would fail, or be ignored, on the second.
fn check_clauses(config: &Config) -> Result<(), String> {
    yaml::field(
        config.entries(),
        "merge_update_set_expressions",
        yaml::mapping,
    )?;
    let lists = yaml::field(config.entries(), "merge_clauses", yaml::mapping)?;
    if let Some(key) = config.first_set(&SIMPLE).filter(|_| !lists.is_empty()) {
        return Err(format!(
            "`merge_clauses` would override `{key}`; say it in a clause"
        ));
    }
    for (when, clauses) in &lists {
        let fail = |cause: String| format!("in `merge_clauses`: `{when}` {cause}");
        if !["when_matched", "when_not_matched"].contains(&when.as_str()) {
            return Err(fail(
                "is not `when_matched` or `when_not_matched`".to_owned(),
            ));
        }
        let clauses = clauses.as_array().filter(|clauses| !clauses.is_empty());
        for clause in clauses.ok_or_else(|| fail("must be a list of clauses".to_owned()))? {
            let clause = clause
                .as_object()
                .ok_or_else(|| fail("must list mappings".to_owned()))?;
            check_clause(clause, when == "when_matched")
                .map_err(|cause| fail(format!("has a clause in which {cause}")))?;
        }
    }
    Ok(())
}

fn check_clause(clause: &Map, is_matched: bool) -> Result<(), String> {
    let keys = [
        "action",
        "condition",
        "mode",
        "by",
        "update",
        "insert",
        "set_expressions",
        "error_message",
    ];
    if let Some(key) = clause.keys().find(|key| !keys.contains(&key.as_str())) {
        return Err(format!("`{key}` is not one of {}", keys.join(", ")));
    }
    let choice = |key: &str, choices: &[&str]| match yaml::field(clause, key, yaml::text)? {
        Some(value) if !choices.contains(&value.as_str()) => Err(format!(
            "`{key}` cannot be `{value}`; the choices are {}",
            choices.join(", ")
        )),
        value => Ok(value),
    };
    let side = choice("by", &["source", "target", "SOURCE", "TARGET"])?;
    let is_stored = is_matched || side.is_some_and(|it| it.eq_ignore_ascii_case("source"));
    let action = match is_stored {
        true => choice("action", &["update", "delete", "do_nothing", "error"])?,
        false => choice("action", &["insert", "do_nothing", "error"])?,
    };
    let mode = choice("mode", &["by_name", "by_position", "star", "explicit"])?;
    let (is_explicit, has) = (mode.as_deref() == Some("explicit"), |key: &str| {
        clause.contains_key(key)
    });
    let lists = |key: &str| clause.get("insert").is_some_and(|it| it[key].is_array());
    Err(match action.as_deref().ok_or("`action` is missing")? {
        "update" if !is_matched && !has("set_expressions") => {
            "an update by source needs `set_expressions`"
        }
        "update" if is_matched && has("set_expressions") => {
            "`set_expressions` belongs under `update`"
        }
        "update" | "insert" if !is_explicit && (has("update") || has("insert")) => {
            "`update` and `insert` are read only with mode 'explicit'"
        }
        "insert" if is_explicit && !(lists("columns") && lists("values")) => {
            "an explicit insert needs lists of `columns` and `values` under `insert`"
        }
        _ => return Ok(()),
    }
    .to_owned())
}
