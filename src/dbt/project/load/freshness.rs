//! Merges a source's `freshness` and `loaded_at_*` from the project, source and table levels.

use serde_json::Value as Json;

use crate::dbt::project::config::Config;
use crate::dbt::project::node::{Age, Freshness};
use crate::dbt::project::yaml;
use crate::dbt::template::Map;

/// Reads `levels` of settings, from the lowest precedence to the highest. A null switches off what
/// a lower level has set.
pub(super) fn read<'a>(levels: impl IntoIterator<Item = &'a Map>) -> Result<Freshness, String> {
    let mut freshness = Freshness::default();
    for level in levels {
        let field = yaml::field(level, "loaded_at_field", yaml::text)?;
        let query = yaml::field(level, "loaded_at_query", yaml::text)?;
        if field.is_some() && query.is_some() {
            return Err(
                "`loaded_at_field` and `loaded_at_query` are both set; keep one".to_owned(),
            );
        }
        if query.is_some() || level.contains_key("loaded_at_field") {
            (freshness.loaded_at_field, freshness.loaded_at_query) = (field, query);
        }
        if let Some(value) = level.get("freshness") {
            freshness.is_off = value.is_null();
        }
        if level.get("freshness").is_some_and(Json::is_null) {
            (freshness.warn_after, freshness.error_after) = (None, None);
            freshness.filter = None;
        }
        for (key, value) in yaml::field(level, "freshness", yaml::mapping)? {
            let within = |cause: String| format!("in `{key}`: {cause}");
            match key.as_str() {
                "warn_after" => freshness.warn_after = age(&value).map_err(within)?,
                "error_after" => freshness.error_after = age(&value).map_err(within)?,
                "filter" => freshness.filter = yaml::text(Some(&value)).map_err(within)?,
                _ => {}
            }
        }
    }
    Ok(freshness)
}

fn age(value: &Json) -> Result<Option<Age>, String> {
    let fields = Config::from(&yaml::mapping(Some(value))?);
    let periods = [("minute", 60), ("hour", 3_600), ("day", 86_400)];
    let period = fields.choice("period", &periods.map(|period| (period.0, period)))?;
    let (Some(count), Some((period, length))) = (fields.text("count")?, period) else {
        return Ok(None);
    };
    let count: u32 =
        (count.parse()).map_err(|_| format!("`count` must be a whole number, not `{count}`"))?;
    Ok(Some(Age {
        count,
        period,
        seconds: u64::from(count) * length,
    }))
}
