//! Turns a model's config into typed settings for the engine, and checks it.

mod external;
mod merge;
mod microbatch;
mod partition;
mod snapshot;

pub(crate) use external::literal;
pub(super) use merge::computed_columns;

use self::external::External;
use self::merge::CLAUSES;
use self::partition::partition_by;
use super::config::Config;
use super::config_keys;
use super::macro_strategy::MacroStrategy;
use super::naming::Naming;
use super::node::Resource;
use super::profile::Target;
use crate::strategy::{
    Append, Auto, Batch, DeleteInsert, Granularity, InsertOverwrite, Key, Merge, Microbatch,
    NullKeys, OnSchemaChange, OutsidePredicates, RefreshMode, Snapshot,
};
use crate::{ClusterMethod, Model};

const MERGE_OPTIONS: [&str; 4] = [
    "merge_update_columns",
    "merge_exclude_columns",
    "merge_update_condition",
    "keep_latest_by",
];
/// The keys that give the unique key. The first wins, and is valid only for a merge.
const KEYS: [&str; 2] = ["merge_on_using_columns", "unique_key"];
pub(super) const PREDICATES: [&str; 2] = ["predicates", "incremental_predicates"];
pub(super) const GRANULARITIES: [(&str, Granularity); 4] = [
    ("hour", Granularity::Hour),
    ("day", Granularity::Day),
    ("month", Granularity::Month),
    ("year", Granularity::Year),
];

pub(super) const REFRESH_MODES: [(&str, RefreshMode); 3] = [
    ("auto", RefreshMode::Auto),
    ("incremental", RefreshMode::Incremental),
    ("full", RefreshMode::Full),
];

/// dbt's `materialized`.
#[derive(Clone)]
pub(crate) enum Materialization {
    View,
    Ephemeral,
    Stored(Box<StoredConfig>),
}

/// The settings of a `table`, `incremental` or `external` model, or of a snapshot.
#[derive(Clone, Default)]
pub(crate) struct StoredConfig {
    strategy: Option<Incremental>,
    /// What applies a batch in place of `strategy`, which then only makes first builds.
    pub(crate) in_macro: Option<MacroStrategy>,
    pub(crate) external: Option<External>,
    cluster_by: Vec<String>,
    cluster_method: Option<ClusterMethod>,
    key_index: Option<bool>,
    deletion_vectors: Option<bool>,
    on_schema_change: Option<OnSchemaChange>,
    full_refresh: Option<bool>,
    pub(crate) refresh_mode: RefreshMode,
    /// The configured key, even if the strategy ignores it.
    pub(crate) unique_key: Vec<String>,
    /// False for a model that is expected to differ from its rebuild.
    pub(crate) audit: Option<bool>,
    /// The columns that an audit ignores, each with the reason.
    pub(crate) unaudited: Vec<(String, &'static str)>,
    /// `merge_update_columns`.
    pub(crate) updated_columns: Vec<String>,
}

#[derive(Clone)]
enum Incremental {
    Auto,
    MaterializedView,
    Append,
    Merge(Merge),
    DeleteInsert(DeleteInsert),
    InsertOverwrite(InsertOverwrite),
    Microbatch(Microbatch),
    Snapshot(Snapshot),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MaterializationKind {
    View,
    Table,
    Incremental,
    Ephemeral,
    External,
    MaterializedView,
    Snapshot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StrategyName {
    Append,
    Merge,
    DeleteInsert,
    InsertOverwrite,
    Microbatch,
    Auto,
}

const STRATEGIES: [(&str, StrategyName); 6] = [
    ("append", StrategyName::Append),
    ("merge", StrategyName::Merge),
    ("delete+insert", StrategyName::DeleteInsert),
    ("insert_overwrite", StrategyName::InsertOverwrite),
    ("microbatch", StrategyName::Microbatch),
    ("auto", StrategyName::Auto),
];

impl StoredConfig {
    /// The settings of a plain table.
    pub(crate) fn table() -> Self {
        Self::default()
    }

    /// Applies these settings to `model`.
    pub(crate) fn configure(&self, mut model: Model) -> Model {
        model = match self.strategy.clone() {
            None => model,
            Some(Incremental::Auto) => model.incremental(Auto).former_key(self.unique_key.clone()),
            Some(Incremental::MaterializedView) => model
                .materialized_view()
                .former_key(self.unique_key.clone()),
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
        (model.refresh_mode(self.refresh_mode)).cluster_by(self.cluster_by.clone())
    }

    /// Whether `is_incremental()` can be true. It never is in a snapshot, as in dbt, nor under `auto`.
    pub(crate) fn is_incremental(&self) -> bool {
        !matches!(
            self.strategy,
            None | Some(
                Incremental::Snapshot(_) | Incremental::Auto | Incremental::MaterializedView
            )
        )
    }

    /// Whether runs keep the stored rows. False for a snapshot.
    pub(crate) fn keeps_rows(&self) -> bool {
        self.is_incremental()
            || matches!(
                self.strategy,
                Some(Incremental::Auto | Incremental::MaterializedView)
            )
    }

    pub(crate) fn is_maintained_table(&self) -> bool {
        self.strategy.is_none() && self.external.is_none() && self.refresh_mode != RefreshMode::Full
    }

    /// For a microbatch model, a dummy batch that is the same whatever the config.
    pub(super) fn fixed_batch(&self) -> Option<Batch> {
        let calendar = crate::prune::Calendar::utc(Granularity::Day);
        self.is_microbatch()
            .then(|| Batch::spanning(calendar, 0..1))
    }

    pub(crate) fn is_microbatch(&self) -> bool {
        matches!(self.strategy, Some(Incremental::Microbatch(_)))
    }

    /// The model's own `full_refresh`, whether true or false, overrides the flag. A plain table has no rows to protect from it.
    pub(crate) fn full_refresh(&self, flag: bool) -> bool {
        self.full_refresh.unwrap_or(flag) || flag && self.strategy.is_none()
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
        let name = config
            .text("materialized")?
            .unwrap_or_else(|| "view".to_owned());
        let kinds: &[_] = match resource {
            Resource::Snapshot => &[("snapshot", MaterializationKind::Snapshot)],
            _ => &[
                ("view", MaterializationKind::View),
                ("table", MaterializationKind::Table),
                ("incremental", MaterializationKind::Incremental),
                ("ephemeral", MaterializationKind::Ephemeral),
                ("external", MaterializationKind::External),
                ("materialized_view", MaterializationKind::MaterializedView),
            ],
        };
        let kind = config.choice("materialized", kinds)?.unwrap_or(kinds[0].1);
        let in_macro = match kind {
            MaterializationKind::Incremental => own_strategy(config, naming)?,
            _ => None,
        };
        // A custom strategy macro may read any config key.
        let is_own = in_macro.is_some();
        config_keys::check(
            config,
            resource,
            kind == MaterializationKind::Incremental,
            is_own,
            warnings,
        )?;
        if publishes_after_tests(config)? {
            match kind {
                MaterializationKind::External => return Err("`publish` cannot hold back the files of an external model; remove it, and test a table that the model reads".to_owned()),
                MaterializationKind::View | MaterializationKind::Ephemeral => warnings.push(format!("a {name} model stores no rows, so `publish` has none to hold back")),
                _ => {}
            }
        }
        let mut external = None;
        let strategy = match kind {
            MaterializationKind::Incremental if is_own => Some(first_build(config)),
            MaterializationKind::Incremental => {
                Some(incremental(config, template, naming, warnings)?)
            }
            MaterializationKind::Snapshot => Some(Incremental::Snapshot(snapshot::read(config)?)),
            _ if config.is_set("keep_latest_by") => {
                return Err(format!(
                    "`keep_latest_by` works only in an incremental merge, and this model is a {name}"
                ));
            }
            MaterializationKind::MaterializedView => {
                Some(auto(config).map(|_| Incremental::MaterializedView)?)
            }
            MaterializationKind::View => return Ok(Self::View),
            MaterializationKind::Ephemeral => return Ok(Self::Ephemeral),
            MaterializationKind::Table => None,
            MaterializationKind::External => {
                external = Some(External::read(config, naming.target)?);
                None
            }
        };
        let modes = [
            ("ignore", OnSchemaChange::Ignore),
            ("fail", OnSchemaChange::Fail),
            ("append_new_columns", OnSchemaChange::AppendNewColumns),
            ("sync_all_columns", OnSchemaChange::SyncAllColumns),
        ];
        let order = expressions(config, &["cluster_by", "sorted_by", "sort_by"])?;
        let named = |key, reason| {
            Ok::<_, String>(
                expressions(config, &[key])?
                    .into_iter()
                    .map(move |name| (name, reason)),
            )
        };
        let unaudited = named("audit_ignore", "audit_ignore names it")?.chain(named(
            "merge_exclude_columns",
            "the merge never updates it",
        )?);
        Ok(Self::Stored(Box::new(StoredConfig {
            unique_key: expressions(config, &KEYS)?,
            audit: config.flag("audit")?,
            unaudited: unaudited.collect(),
            updated_columns: expressions(config, &["merge_update_columns"])?,
            strategy,
            in_macro,
            external,
            cluster_by: order,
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
            refresh_mode: (config.choice("refresh_mode", &REFRESH_MODES)?).unwrap_or_default(),
        })))
    }
}

/// Whether a node commits only once its data tests have passed.
pub(super) fn publishes_after_tests(config: &Config) -> Result<bool, String> {
    let choices = [("immediately", false), ("after_tests", true)];
    Ok(config.choice("publish", &choices)?.unwrap_or(false))
}

fn auto(config: &Config) -> Result<Incremental, String> {
    match config.flag("full_refresh")? {
        Some(false) => Err("an auto model follows its inputs and is rebuilt when it must be, so `full_refresh=false` cannot protect its rows; remove it, or choose another strategy".to_owned()),
        _ => Ok(Incremental::Auto),
    }
}

/// A setting in `config` that only a merge can obey, if there is one.
pub(crate) fn merge_setting(config: &Config) -> Option<&'static str> {
    config.first_set(&[&MERGE_OPTIONS[..], &CLAUSES, &["merge_on_using_columns"]].concat())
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

fn name_of(strategy: StrategyName) -> &'static str {
    let found = STRATEGIES.iter().find(|(_, other)| *other == strategy);
    found.map_or("", |(name, _)| name)
}

/// The strategy, if the project's macros define or replace it.
fn own_strategy(config: &Config, naming: &Naming) -> Result<Option<MacroStrategy>, String> {
    let (target, macros) = (naming.target, naming.templates.macros());
    let names = STRATEGIES.map(|(name, _)| name);
    match config
        .text("incremental_strategy")?
        .filter(|name| name != "default")
    {
        Some(name) if !names.iter().any(|it| it.eq_ignore_ascii_case(&name)) => {
            MacroStrategy::custom(config, &name, macros, &names).map(Some)
        }
        given => {
            let name = name_of(strategy_name(config, target)?);
            MacroStrategy::replaced(config, name, given.is_none(), naming)
        }
    }
}

/// The strategy for the first build under a custom strategy macro. A key of plain columns gets statistics and an index.
fn first_build(config: &Config) -> Incremental {
    let parts = expressions(config, &["unique_key"]).unwrap_or_default();
    let is_column = |part: &String| part.chars().all(|c| c.is_alphanumeric() || c == '_');
    match !parts.is_empty() && parts.iter().all(is_column) {
        true => Incremental::DeleteInsert(DeleteInsert::new(Key::new(parts))),
        false => Incremental::Append,
    }
}

fn incremental(
    config: &Config,
    template: &str,
    naming: &Naming,
    warnings: &mut Vec<String>,
) -> Result<Incremental, String> {
    let target = naming.target;
    let chosen = strategy_name(config, target)?;
    let name = name_of(chosen);
    let refuse = |keys: &[&str], way_out: &str| match config.first_set(keys) {
        Some(key) => Err(format!(
            "the {name} strategy would ignore `{key}`; remove it, or {way_out}"
        )),
        None => Ok(()),
    };
    if chosen != StrategyName::Merge {
        refuse(
            merge_setting(config).as_slice(),
            "set incremental_strategy='merge'",
        )?;
    }
    if chosen != StrategyName::InsertOverwrite {
        refuse(
            &["partitions"],
            "set incremental_strategy='insert_overwrite'",
        )?;
    }
    let key = key(config)?;
    if key.is_some()
        && matches!(
            chosen,
            StrategyName::Append | StrategyName::InsertOverwrite | StrategyName::Auto
        )
    {
        warnings.push(format!("the {name} strategy does not use `unique_key`"));
    }
    if chosen != StrategyName::Microbatch
        && config
            .text("lookback")
            .ok()
            .flatten()
            .is_some_and(|it| it.eq_ignore_ascii_case("auto"))
    {
        warnings.push(format!(
            "the {name} strategy does not use `lookback`; only microbatch does"
        ));
    }
    Ok(match (chosen, key) {
        (StrategyName::Auto, _) => {
            refuse(&PREDICATES, "choose a strategy that has a key")?;
            auto(config)?
        }
        (StrategyName::Microbatch, _) => {
            refuse(&PREDICATES, "choose a strategy that has a key")?;
            let uses_this = || naming.templates.uses("this", template, naming.scope);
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
        (StrategyName::Merge, key @ Some(_)) => Incremental::Merge(merge::read(config, key)?),
        (StrategyName::DeleteInsert, Some(key)) => {
            Incremental::DeleteInsert(DeleteInsert::new(key))
        }
        (StrategyName::Append, _) | (_, None) => {
            refuse(&MERGE_OPTIONS, "add a `unique_key`")?;
            match config.first_set(&CLAUSES) {
                Some(_) => Incremental::Merge(merge::read(config, None)?),
                None => Incremental::Append,
            }
        }
    })
}

pub(super) fn key(config: &Config) -> Result<Option<Key>, String> {
    let mut key = Key::new(expressions(config, &KEYS)?);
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
    Ok(config.first_set(&KEYS).map(|_| key))
}

/// The columns or expressions under the first of `spellings` that is set. dbt pastes these into SQL, so `'a, b'` works
/// like a list.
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
