//! A model's config, checked and typed for the engine.

use serde_json::Value as Json;

use super::config::Config;
use super::naming::Naming;
use super::node::Resource;
use super::profile::Target;
use super::{config_keys, microbatch, snapshot, yaml};
use crate::strategy::{
    Append, DeleteInsert, Granularity, InsertOverwrite, Key, Merge, Microbatch, NullKeys,
    OnSchemaChange, OutsidePredicates, PartitionBy, Snapshot, UpdateColumns,
};
use crate::{ClusterMethod, Model};

const MERGE_OPTIONS: [&str; 4] = [
    "merge_update_columns",
    "merge_exclude_columns",
    "merge_update_condition",
    "keep_latest_by",
];
const PREDICATES: [&str; 2] = ["predicates", "incremental_predicates"];
pub(super) const GRANULARITIES: [(&str, Granularity); 4] = [
    ("hour", Granularity::Hour),
    ("day", Granularity::Day),
    ("month", Granularity::Month),
    ("year", Granularity::Year),
];

/// What becomes of a model's query.
#[derive(Clone)]
pub(crate) enum Materialization {
    View,
    Ephemeral,
    Stored(Box<Stored>),
}

/// The settings of a `table` or `incremental` model, or of a snapshot.
#[derive(Clone)]
pub(crate) struct Stored {
    strategy: Option<Incremental>,
    cluster_by: Vec<String>,
    cluster_method: Option<ClusterMethod>,
    key_index: Option<bool>,
    deletion_vectors: Option<bool>,
    on_schema_change: Option<OnSchemaChange>,
    full_refresh: Option<bool>,
}

#[derive(Clone)]
enum Incremental {
    Append,
    Merge(Merge),
    DeleteInsert(DeleteInsert),
    InsertOverwrite(InsertOverwrite),
    Microbatch(Microbatch),
    Snapshot(Snapshot),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    View,
    Table,
    Incremental,
    Ephemeral,
    Snapshot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StrategyName {
    Append,
    Merge,
    DeleteInsert,
    InsertOverwrite,
    Microbatch,
}

const STRATEGIES: [(&str, StrategyName); 5] = [
    ("append", StrategyName::Append),
    ("merge", StrategyName::Merge),
    ("delete+insert", StrategyName::DeleteInsert),
    ("insert_overwrite", StrategyName::InsertOverwrite),
    ("microbatch", StrategyName::Microbatch),
];

impl Stored {
    /// Gives `model` these settings.
    pub(crate) fn configure(&self, mut model: Model) -> Model {
        model = match self.strategy.clone() {
            None => model,
            Some(Incremental::Append) => model.incremental(Append),
            Some(Incremental::Merge(strategy)) => model.incremental(strategy),
            Some(Incremental::DeleteInsert(strategy)) => model.incremental(strategy),
            Some(Incremental::InsertOverwrite(strategy)) => model.incremental(strategy),
            Some(Incremental::Microbatch(settings)) => model.microbatch(settings),
            Some(Incremental::Snapshot(settings)) => model.snapshot(settings),
        };
        if let Some(method) = self.cluster_method {
            model = model.cluster_method(method);
        }
        if let Some(on) = self.key_index {
            model = model.key_index(on);
        }
        if let Some(on) = self.deletion_vectors {
            model = model.deletion_vectors(on);
        }
        if let Some(mode) = self.on_schema_change {
            model = model.on_schema_change(mode);
        }
        model.cluster_by(self.cluster_by.clone())
    }

    /// Whether `is_incremental()` can be true. As in dbt, it never is in a snapshot.
    pub(crate) fn is_incremental(&self) -> bool {
        !matches!(self.strategy, None | Some(Incremental::Snapshot(_)))
    }

    pub(crate) fn is_microbatch(&self) -> bool {
        matches!(self.strategy, Some(Incremental::Microbatch(_)))
    }

    /// The model's own `full_refresh` beats the flag, in both directions.
    pub(crate) fn full_refresh(&self, flag: bool) -> bool {
        self.full_refresh.unwrap_or(flag)
    }
}

impl Materialization {
    pub(super) fn new(
        resource: Resource,
        config: &Config,
        template: &str,
        naming: &Naming,
        warnings: &mut Vec<String>,
    ) -> Result<Self, String> {
        let macros = naming.templates.macros();
        let name = config
            .text("materialized")?
            .unwrap_or_else(|| "view".to_owned());
        if let Some(file) = macros.materialization(&name) {
            return Err(format!(
                "{file} defines the materialization `{name}`, and custom materializations are not supported yet"
            ));
        }
        let kinds: &[_] = match resource {
            Resource::Snapshot => &[("snapshot", Kind::Snapshot)],
            Resource::Model => &[
                ("view", Kind::View),
                ("table", Kind::Table),
                ("incremental", Kind::Incremental),
                ("ephemeral", Kind::Ephemeral),
            ],
        };
        let kind = config.choice("materialized", kinds)?.unwrap_or(kinds[0].1);
        config_keys::check(config, resource, kind == Kind::Incremental, warnings)?;
        let strategy = match kind {
            Kind::Incremental => Some(incremental(config, template, naming, warnings)?),
            Kind::Snapshot => Some(Incremental::Snapshot(snapshot::read(
                config,
                naming.target,
                macros,
            )?)),
            _ if config.is_set("keep_latest_by") => {
                return Err(format!(
                    "`keep_latest_by` works only in an incremental merge, and this model is a {name}"
                ));
            }
            Kind::View => return Ok(Self::View),
            Kind::Ephemeral => return Ok(Self::Ephemeral),
            Kind::Table => None,
        };
        let modes = [
            ("ignore", OnSchemaChange::Ignore),
            ("fail", OnSchemaChange::Fail),
            ("append_new_columns", OnSchemaChange::AppendNewColumns),
            ("sync_all_columns", OnSchemaChange::SyncAllColumns),
        ];
        let order = expressions(config, &["cluster_by", "sorted_by", "sort_by"])?;
        Ok(Self::Stored(Box::new(Stored {
            strategy,
            cluster_by: order.iter().map(|term| without_direction(term)).collect(),
            cluster_method: config.choice(
                "cluster_method",
                &[
                    ("sort", ClusterMethod::Sort),
                    ("zorder", ClusterMethod::ZOrder),
                ],
            )?,
            key_index: config.flag("key_index")?,
            deletion_vectors: config.flag("deletion_vectors")?,
            on_schema_change: config.choice("on_schema_change", &modes)?,
            full_refresh: config.flag("full_refresh")?,
        })))
    }
}

fn strategy_name(config: &Config, target: &Target) -> Result<StrategyName, String> {
    match config.text("incremental_strategy")?.as_deref() {
        None | Some("default") => {}
        Some(_) => {
            if let Some(chosen) = config.choice("incremental_strategy", &STRATEGIES)? {
                return Ok(chosen);
            }
        }
    }
    match target.adapter.as_deref() {
        Some("duckdb" | "postgres" | "redshift") => Ok(StrategyName::DeleteInsert),
        Some("spark") => Ok(StrategyName::Append),
        None | Some("snowflake" | "bigquery" | "databricks") => Ok(StrategyName::Merge),
        Some(other) => Err(format!(
            "the default strategy of the `{other}` adapter is not known; set `incremental_strategy`"
        )),
    }
}

fn incremental(
    config: &Config,
    template: &str,
    naming: &Naming,
    warnings: &mut Vec<String>,
) -> Result<Incremental, String> {
    let (target, macros) = (naming.target, naming.templates.macros());
    let chosen = strategy_name(config, target)?;
    let name = STRATEGIES.iter().find(|(_, strategy)| *strategy == chosen);
    let name = name.map_or("", |(name, _)| name);
    let stem = name.replace('+', "_");
    for builtin in [
        format!("get_incremental_{stem}_sql"),
        format!("get_{stem}_sql"),
    ] {
        if let Some(own) = macros.overriding(&builtin, target.adapter_type()) {
            return Err(format!(
                "the macro `{own}` replaces the {name} strategy, and strategies in macros are not supported yet"
            ));
        }
    }
    let refuse = |keys: &[&str], way_out: &str| match config.first_set(keys) {
        Some(key) => Err(format!(
            "the {name} strategy would ignore `{key}`; remove it, or {way_out}"
        )),
        None => Ok(()),
    };
    if chosen != StrategyName::Merge {
        refuse(&MERGE_OPTIONS, "set incremental_strategy='merge'")?;
    }
    if chosen != StrategyName::InsertOverwrite {
        refuse(
            &["partitions"],
            "set incremental_strategy='insert_overwrite'",
        )?;
    }
    let key = key(config)?;
    if key.is_some() && matches!(chosen, StrategyName::Append | StrategyName::InsertOverwrite) {
        warnings.push(format!("the {name} strategy does not use `unique_key`"));
    }
    Ok(match (chosen, key) {
        (StrategyName::Microbatch, _) => {
            refuse(&PREDICATES, "choose a strategy that has a key")?;
            let uses_this = || naming.templates.uses_this(template, naming.scope);
            Incremental::Microbatch(microbatch::read(config, target, uses_this, warnings)?)
        }
        (StrategyName::InsertOverwrite, _) => {
            refuse(&PREDICATES, "list the `partitions` to replace")?;
            let strategy = InsertOverwrite::new(partition_by(config)?);
            let partitions = config.texts("partitions")?;
            Incremental::InsertOverwrite(if partitions.is_empty() {
                strategy
            } else {
                strategy.partitions(partitions)
            })
        }
        (StrategyName::Merge, Some(key)) => Incremental::Merge(merge(config, key)?),
        (StrategyName::DeleteInsert, Some(key)) => {
            Incremental::DeleteInsert(DeleteInsert::new(key))
        }
        (StrategyName::Append, _) | (_, None) => {
            refuse(&MERGE_OPTIONS, "add a `unique_key`")?;
            Incremental::Append
        }
    })
}

pub(super) fn key(config: &Config) -> Result<Option<Key>, String> {
    let mut key = Key::new(expressions(config, &["unique_key"])?);
    let null_keys = [
        ("error", NullKeys::Error),
        ("match", NullKeys::Match),
        ("append", NullKeys::Append),
    ];
    if let Some(mode) = config.choice("null_keys", &null_keys)? {
        key = key.null_keys(mode);
    }
    let outside = [
        ("error", OutsidePredicates::Error),
        ("insert", OutsidePredicates::Insert),
    ];
    if let Some(mode) = config.choice("outside_predicates", &outside)? {
        key = key.outside_predicates(mode);
    }
    if let Some(spelling) = config.first_set(&PREDICATES) {
        key = key.predicates(config.texts(spelling)?);
    }
    Ok(config.is_set("unique_key").then_some(key))
}

fn merge(config: &Config, key: Key) -> Result<Merge, String> {
    let only = expressions(config, &["merge_update_columns"])?;
    let except = expressions(config, &["merge_exclude_columns"])?;
    let mut merge = Merge::new(key).update(match (only.is_empty(), except.is_empty()) {
        (true, true) => UpdateColumns::All,
        (false, true) => UpdateColumns::Only(only),
        (true, false) => UpdateColumns::Except(except),
        (false, false) => {
            return Err(
                "`merge_update_columns` and `merge_exclude_columns` are both set; keep one"
                    .to_owned(),
            );
        }
    });
    let conditions = config.texts("merge_update_condition")?;
    if !conditions.is_empty() {
        merge = merge.update_condition(match conditions.as_slice() {
            [one] => one.clone(),
            many => format!("({})", many.join(") and (")),
        });
    }
    if let Some(column) = config.text("keep_latest_by")? {
        merge = merge.keep_latest_by(column);
    }
    Ok(merge)
}

fn partition_by(config: &Config) -> Result<Vec<PartitionBy>, String> {
    let spelling = config.first_set(&["partitioned_by", "partition_by"]).ok_or(
        "insert_overwrite needs `partition_by`; to replace the whole table, use materialized='table'",
    )?;
    match config.get(spelling) {
        Some(Json::Object(spec)) => bigquery_partition(&Config::from(spec))
            .map(|partition| vec![partition])
            .map_err(|cause| format!("in `{spelling}`: {cause}")),
        _ => Ok(expressions(config, &[spelling])?
            .into_iter()
            .map(PartitionBy::column)
            .collect()),
    }
}

fn bigquery_partition(spec: &Config) -> Result<PartitionBy, String> {
    let known = [
        "field",
        "data_type",
        "granularity",
        "range",
        "copy_partitions",
    ];
    let mut keys = spec.entries().keys();
    if let Some(key) = keys.find(|key| !known.contains(&key.as_str()) && spec.is_set(key)) {
        return Err(format!(
            "`{key}` is not supported; the keys are {}",
            known.join(", ")
        ));
    }
    let field = spec.text("field")?.ok_or("`field` must name a column")?;
    let types = [
        ("date", false),
        ("timestamp", false),
        ("datetime", false),
        ("int64", true),
    ];
    let is_integer = spec.choice("data_type", &types)?.unwrap_or(false);
    let granularity = spec.choice("granularity", &GRANULARITIES)?;
    match (is_integer, spec.is_set("range")) {
        (false, false) => Ok(PartitionBy::time(
            field,
            granularity.unwrap_or(Granularity::Day),
        )),
        (false, true) => Err("`range` needs data_type int64".to_owned()),
        (true, false) => Ok(PartitionBy::column(field)),
        (true, true) => {
            let range = yaml::field(spec.entries(), "range", yaml::mapping)?;
            let bound = |key| {
                let number =
                    yaml::field(&range, key, yaml::text)?.and_then(|text| text.parse().ok());
                number.ok_or_else(|| format!("`range` needs a whole number as its `{key}`"))
            };
            let (start, end, interval): (i64, i64, i64) =
                (bound("start")?, bound("end")?, bound("interval")?);
            if interval <= 0 || end <= start {
                return Err(
                    "`range` needs `start` below `end` and an `interval` above 0".to_owned(),
                );
            }
            Ok(PartitionBy::range(field, start, interval))
        }
    }
}

/// Columns or expressions under the first of `spellings` that is set. dbt pastes these into SQL,
/// so `'a, b'` is as good as a list.
pub(super) fn expressions(config: &Config, spellings: &[&str]) -> Result<Vec<String>, String> {
    let Some(key) = config.first_set(spellings) else {
        return Ok(Vec::new());
    };
    Ok(config
        .texts(key)?
        .iter()
        .flat_map(|list| split_list(list))
        .collect())
}

/// Splits at the commas that are outside brackets and quotes.
fn split_list(list: &str) -> Vec<String> {
    let (mut depth, mut quote) = (0, None);
    let parts = list.split(|c| {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '\'' | '"') => quote = Some(c),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0 && quote.is_none()
    });
    parts
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .map(str::to_owned)
        .collect()
}

/// `ts desc` as `ts`: files prune equally well in either direction.
fn without_direction(term: &str) -> String {
    match term.rsplit_once(' ') {
        Some((rest, last)) if ["asc", "desc"].contains(&last.to_lowercase().as_str()) => rest,
        _ => term,
    }
    .trim()
    .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_split_only_at_top_level_commas() {
        assert_eq!(
            split_list(r#"a, coalesce(b, ')'), "c,d", e || ',' ,"#),
            ["a", "coalesce(b, ')')", r#""c,d""#, "e || ','"]
        );
    }
}
