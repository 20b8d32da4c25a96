//! The configs of the merge strategy, with dbt-duckdb's `merge_clauses`.

use serde_json::Value as Json;

use super::expressions;
use crate::dbt::project::config::Config;
use crate::dbt::project::yaml;
use crate::dbt::template::Map;
use crate::strategy::{Key, Merge, MergeClause, Strategy, UpdateColumns};

/// The settings that give a merge clauses.
pub(super) const CLAUSES: [&str; 3] = [
    "merge_clauses",
    "merge_insert_condition",
    "merge_update_set_expressions",
];

/// The settings that `merge_clauses` takes the place of.
const SHORTHANDS: [&str; 5] = [
    "merge_update_condition",
    "merge_insert_condition",
    "merge_update_columns",
    "merge_exclude_columns",
    "merge_update_set_expressions",
];

/// Without a key, no row matches.
pub(super) fn read(config: &Config, key: Option<Key>) -> Result<Merge, String> {
    let mut merge = Merge::new(key.unwrap_or_else(|| Key::new(Vec::<String>::new())));
    if let Some(column) = config.text("keep_latest_by")? {
        if let Some(clause) = config.first_set(&CLAUSES) {
            return Err(format!(
                "`keep_latest_by` cannot go with `{clause}`; have the model select the latest row of each key"
            ));
        }
        merge = merge.keep_latest_by(column);
    }
    let settings = config.entries();
    let mapping = |key: &str| match config.is_set(key) {
        true => yaml::field(settings, key, yaml::mapping),
        false => Ok(Map::new()),
    };
    let lists = mapping("merge_clauses")?;
    if let Some(key) = config.first_set(&SHORTHANDS).filter(|_| !lists.is_empty()) {
        return Err(format!(
            "`merge_clauses` would override `{key}`; say it in a clause"
        ));
    }
    for (list, clauses) in &lists {
        merge = with_clauses(merge, list, clauses)
            .map_err(|cause| format!("in `merge_clauses`: `{list}` {cause}"))?;
    }

    if let Some(condition) = condition(settings, "merge_insert_condition")? {
        merge = merge.when_not_matched(MergeClause::insert_all().condition(condition));
    }
    let columns = update_columns(["merge_update_columns", "merge_exclude_columns"], |key| {
        expressions(config, &[key])
    })?;
    let condition = condition(settings, "merge_update_condition")?;
    let assignments = mapping("merge_update_set_expressions")?;
    Ok(match assignments.is_empty() {
        true => (condition.into_iter()).fold(merge.update(columns), Merge::update_condition),
        false => {
            let update = set(MergeClause::update_columns(columns), &assignments);
            merge.when_matched(condition.into_iter().fold(update, MergeClause::condition))
        }
    })
}

/// Checks the clauses in `config` for a strategy macro, which may pass them on to `get_merge_sql`.
/// Returns the columns that they set to expressions.
pub(in crate::dbt::project) fn computed_columns(config: &Config) -> Result<Vec<String>, String> {
    match config.first_set(&CLAUSES) {
        Some(_) => Ok(read(config, None)?.computed_columns()),
        None => Ok(Vec::new()),
    }
}

/// `merge` with the `clauses` that `merge_clauses` has under the key `list`.
fn with_clauses(mut merge: Merge, list: &str, clauses: &Json) -> Result<Merge, String> {
    let is_matched = match list {
        "when_matched" => true,
        "when_not_matched" => false,
        _ => return Err("is not `when_matched` or `when_not_matched`".to_owned()),
    };
    let clauses = clauses.as_array().filter(|clauses| !clauses.is_empty());
    let mut is_all_by_source = !is_matched;
    for settings in clauses.ok_or("must be a list of clauses")? {
        let settings = settings.as_object().ok_or("must list mappings")?;
        let (clause, by_source) = clause(settings, is_matched)
            .map_err(|cause| format!("has a clause in which {cause}"))?;
        is_all_by_source &= by_source;
        merge = match (is_matched, by_source) {
            (true, _) => merge.when_matched(clause),
            (false, false) => merge.when_not_matched(clause),
            (false, true) => merge.when_not_matched_by_source(clause),
        };
    }
    // The list replaces the default insert, even if all its clauses are by source.
    Ok(match is_all_by_source {
        true => merge.when_not_matched(MergeClause::do_nothing()),
        false => merge,
    })
}

/// One clause, and whether it says `by: source`.
fn clause(settings: &Map, is_matched: bool) -> Result<(MergeClause, bool), String> {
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
    if let Some(key) = settings.keys().find(|key| !keys.contains(&key.as_str())) {
        return Err(format!("`{key}` is not one of {}", keys.join(", ")));
    }
    let choice = |key: &str, choices: &[&str]| match yaml::field(settings, key, yaml::text)? {
        Some(value) if !choices.contains(&value.as_str()) => Err(format!(
            "`{key}` cannot be `{value}`; the choices are {}",
            choices.join(", ")
        )),
        value => Ok(value),
    };
    let by_source = choice("by", &["source", "target", "SOURCE", "TARGET"])?
        .is_some_and(|side| side.eq_ignore_ascii_case("source"));
    let action = match is_matched || by_source {
        true => choice("action", &["update", "delete", "do_nothing", "error"])?,
        false => choice("action", &["insert", "do_nothing", "error"])?,
    };
    let mode = choice("mode", &["by_name", "by_position", "star", "explicit"])?;
    let (has, mapping) = (
        |key: &str| settings.contains_key(key),
        |key: &str| yaml::field(settings, key, yaml::mapping),
    );
    let refuse = |cause: &str| Err(cause.to_owned());
    let action = action.as_deref().ok_or("`action` is missing")?;
    let clause = match (action, mode.as_deref().unwrap_or("by_name")) {
        ("delete", _) => MergeClause::delete(),
        ("do_nothing", _) => MergeClause::do_nothing(),
        ("error", _) => MergeClause::error(
            yaml::field(settings, "error_message", yaml::text)?.unwrap_or_default(),
        ),
        ("update", _) if !is_matched && !has("set_expressions") => {
            return refuse("an update by source needs `set_expressions`");
        }
        ("update", _) if is_matched && has("set_expressions") => {
            return refuse("`set_expressions` belongs under `update`");
        }
        (_, mode) if mode != "explicit" && (has("update") || has("insert")) => {
            return refuse("`update` and `insert` are read only with mode 'explicit'");
        }
        ("update", _) if !is_matched => set(MergeClause::update(), &mapping("set_expressions")?),
        ("update", "by_name") => MergeClause::update_all(),
        ("update", "explicit") => {
            let update = mapping("update")?;
            let columns = update_columns(["include", "exclude"], |key| {
                yaml::field(&update, key, yaml::texts)
            })?;
            let assignments = yaml::field(&update, "set_expressions", yaml::mapping)?;
            set(MergeClause::update_columns(columns), &assignments)
        }
        ("update", _) => MergeClause::update().by_position(),
        (_, "by_name") => MergeClause::insert_all(),
        (_, "explicit") => {
            let insert = mapping("insert")?;
            let list = |key: &str| insert.get(key).and_then(Json::as_array);
            let lists = list("columns").zip(list("values"));
            let Some((columns, values)) = lists.filter(|(a, b)| a.len() == b.len()) else {
                return refuse(
                    "an explicit insert needs lists of `columns` and `values` under `insert`, of the same length",
                );
            };
            let pairs = columns.iter().zip(values);
            pairs.fold(MergeClause::insert(), |it, (column, value)| {
                it.set(sql(column), sql(value))
            })
        }
        _ => MergeClause::insert().by_position(),
    };
    let condition = condition(settings, "condition")?;
    Ok((
        condition.into_iter().fold(clause, MergeClause::condition),
        by_source,
    ))
}

/// The columns to update, from the settings that list those to include and those to exclude.
fn update_columns(
    [include, exclude]: [&str; 2],
    read: impl Fn(&str) -> Result<Vec<String>, String>,
) -> Result<UpdateColumns, String> {
    let (only, except) = (read(include)?, read(exclude)?);
    match (only.is_empty(), except.is_empty()) {
        (true, true) => Ok(UpdateColumns::All),
        (false, true) => Ok(UpdateColumns::Only(only)),
        (true, false) => Ok(UpdateColumns::Except(except)),
        (false, false) => Err(format!(
            "`{include}` and `{exclude}` are both set; keep one"
        )),
    }
}

/// The condition under `key`, or all of a list of them.
fn condition(settings: &Map, key: &str) -> Result<Option<String>, String> {
    Ok(match yaml::field(settings, key, yaml::texts)?.as_slice() {
        [] => None,
        [one] => Some(one.clone()),
        // A condition may end in a comment.
        many => Some(format!("({}\n)", many.join("\n) and ("))),
    })
}

fn set(clause: MergeClause, assignments: &Map) -> MergeClause {
    (assignments.iter()).fold(clause, |clause, (column, value)| {
        clause.set(column, sql(value))
    })
}

/// A setting as SQL. A number, a boolean or null is written as in JSON.
fn sql(value: &Json) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}
