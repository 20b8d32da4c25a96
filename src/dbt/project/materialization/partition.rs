//! `partition_by`, in the spellings of each adapter.

use serde_json::Value as Json;

use super::{GRANULARITIES, expressions};
use crate::dbt::project::config::Config;
use crate::dbt::project::yaml;
use crate::strategy::{Granularity, PartitionBy};

pub(super) fn partition_by(config: &Config) -> Result<Vec<PartitionBy>, String> {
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
