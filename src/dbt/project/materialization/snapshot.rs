//! The config of a snapshot, checked and typed for the engine.

use itertools::Itertools;
use serde_json::Value as Json;

use super::{expressions, key};
use crate::dbt::project::config::Config;
use crate::dbt::project::yaml;
use crate::strategy::{CheckColumns, HardDeletes, MetaColumns, Snapshot};

#[derive(Clone, Copy, PartialEq, Eq)]
enum SnapshotStrategy {
    Timestamp,
    Check,
    Changes,
}

pub(super) fn read(config: &Config) -> Result<Snapshot, String> {
    if config.is_set("keep_latest_by") {
        return Err("`keep_latest_by` works only in an incremental merge; strategy='changes' takes several rows for a key".to_owned());
    }
    let strategies = [
        ("timestamp", SnapshotStrategy::Timestamp),
        ("check", SnapshotStrategy::Check),
        ("changes", SnapshotStrategy::Changes),
    ];
    let strategy = (config.choice("strategy", &strategies)?)
        .ok_or("`strategy` is missing; set it to timestamp, check or changes")?;
    let key =
        key(config)?.ok_or("`unique_key` is missing; name the columns that identify a row")?;
    let mut snapshot = match (strategy, config.text("updated_at")?) {
        (SnapshotStrategy::Check, None) => Snapshot::check(key, check_columns(config)?),
        (SnapshotStrategy::Check, Some(time)) => {
            Snapshot::check(key, check_columns(config)?).updated_at(time)
        }
        _ if config.is_set("check_cols") => {
            return Err(
                "only strategy='check' uses `check_cols`; remove it, or change the strategy"
                    .to_owned(),
            );
        }
        (_, None) => {
            return Err("`updated_at` is missing; name the column that tells when a row changed, or set strategy='check'".to_owned());
        }
        (SnapshotStrategy::Timestamp, Some(time)) => Snapshot::timestamp(key, time),
        (SnapshotStrategy::Changes, Some(time)) => Snapshot::changes(key, time),
    };
    if let Some(value) = config.text("dbt_valid_to_current")? {
        // Unquoted, `9999-12-31` would be a subtraction.
        if value.parse::<chrono::NaiveDate>().is_ok() {
            return Err(format!(
                "`dbt_valid_to_current` is SQL, so a date needs quotes of its own: \"date '{value}'\""
            ));
        }
        snapshot = snapshot.valid_to_current(value);
    }
    let names = meta_columns(config)
        .map_err(|cause| format!("in `snapshot_meta_column_names`: {cause}"))?;
    Ok(snapshot
        .hard_deletes(hard_deletes(config)?)
        .meta_columns(names))
}

fn check_columns(config: &Config) -> Result<CheckColumns, String> {
    match config.get("check_cols") {
        Some(Json::String(text)) if text.trim().eq_ignore_ascii_case("all") => {
            Ok(CheckColumns::All)
        }
        Some(Json::Array(_)) if config.is_set("check_cols") => {
            expressions(config, &["check_cols"]).map(CheckColumns::Only)
        }
        _ => Err(
            "strategy='check' needs `check_cols`: a list of columns such as ['status'], or 'all'"
                .to_owned(),
        ),
    }
}

fn hard_deletes(config: &Config) -> Result<HardDeletes, String> {
    let modes = [
        ("ignore", HardDeletes::Ignore),
        ("invalidate", HardDeletes::Invalidate),
        ("new_record", HardDeletes::NewRecord),
    ];
    match (
        config.choice("hard_deletes", &modes)?,
        config.flag("invalidate_hard_deletes")?,
    ) {
        (Some(_), Some(_)) => Err(
            "`hard_deletes` and `invalidate_hard_deletes` are both set; keep `hard_deletes`"
                .to_owned(),
        ),
        (None, Some(true)) => Ok(HardDeletes::Invalidate),
        (mode, _) => Ok(mode.unwrap_or_default()),
    }
}

fn meta_columns(config: &Config) -> Result<MetaColumns, String> {
    let renames = Config::from(&yaml::mapping(config.get("snapshot_meta_column_names"))?);
    let mut names = MetaColumns::default();
    let mut columns = [
        &mut names.scd_id,
        &mut names.updated_at,
        &mut names.valid_from,
        &mut names.valid_to,
        &mut names.is_deleted,
    ];
    let is_column = |key: &String| columns.iter().any(|name| **name == *key);
    if let Some(key) = renames.entries().keys().find(|key| !is_column(key)) {
        return Err(format!(
            "`{key}` is not one of {}",
            columns.iter().join(", ")
        ));
    }
    for name in &mut columns {
        if let Some(new) = renames.text(name)? {
            **name = new.trim_matches('"').to_owned();
        }
    }
    let repeated = columns
        .iter()
        .map(|name| name.to_lowercase())
        .duplicates()
        .next();
    match repeated {
        Some(name) => Err(format!("two columns would be named `{name}`; rename one")),
        None => Ok(names),
    }
}
