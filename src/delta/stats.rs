//! A data file's statistics in the log: row count, min/max and null counts.
//!
//! Other writers truncate timestamps to milliseconds, strings to a prefix and decimals to a float, so we widen or drop
//! their min/max. Ours are exact, except for strings. A tag with their hash says so, and stops matching if another tool
//! rewrites the statistics but keeps the tag.

use std::borrow::Cow;
use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate};
use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, StringArray, TimestampMicrosecondArray, new_null_array,
};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, TimestampMicrosecondType};
use datafusion::common::ScalarValue;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::log::Add;
use super::show_value;
use crate::error::{Error, Result};
use crate::prune::{MinMaxStats, Nulls, supports_min_max};

const EXACT_TAG: &str = "accrete.exactStats";

type ColumnValues = IndexMap<String, Box<RawValue>>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct FileStats {
    pub num_records: Option<u64>,
    min_values: ColumnValues,
    max_values: ColumnValues,
    null_count: ColumnValues,
    /// False if the min or max may come from a deleted row.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tight_bounds: Option<bool>,
    #[serde(skip)]
    pub exact: bool,
}

impl FileStats {
    /// Statistics that are missing or cannot be read are simply unknown.
    pub fn of_action(add: &Add) -> Self {
        let Some(text) = &add.stats else {
            return Self::default();
        };
        let tag = add
            .tags
            .as_ref()
            .and_then(|tags| tags.get(EXACT_TAG)?.as_ref());
        Self {
            exact: tag == Some(&hash(text)),
            ..serde_json::from_str(text).unwrap_or_default()
        }
    }

    /// Starts the statistics of a file that we wrote.
    pub fn exact(rows: u64) -> Self {
        Self {
            num_records: Some(rows),
            exact: true,
            ..Self::default()
        }
    }

    pub fn add_column(
        &mut self,
        name: &str,
        nulls: Option<u64>,
        bounds: Option<MinMaxStats>,
    ) -> Result<()> {
        if let Some(nulls) = nulls {
            let nulls = to_raw_value(&nulls).map_err(Error::internal)?;
            self.null_count.insert(name.into(), nulls);
        }
        if let Some(bounds) = bounds
            && let (Some(min), Some(max)) = (to_json(&bounds.min), to_json(&bounds.max))
        {
            self.min_values.insert(name.into(), min);
            self.max_values.insert(name.into(), max);
        }
        Ok(())
    }

    pub fn write_to(&self, add: &mut Add) -> Result<()> {
        let text = serde_json::to_string(self).map_err(Error::internal)?;
        if self.exact {
            add.tags
                .get_or_insert_default()
                .insert(EXACT_TAG.into(), Some(hash(&text)));
        }
        add.stats = Some(text);
        Ok(())
    }

    fn text<'a>(&self, values: &'a ColumnValues, field: &Field) -> Option<Cow<'a, str>> {
        let json = values.get(field.name())?.get();
        match field.data_type() {
            DataType::Decimal128(..) if !self.exact => None,
            _ if json.starts_with('"') => serde_json::from_str::<String>(json).ok().map(Cow::Owned),
            DataType::Utf8View => None,
            _ => Some(json.into()),
        }
    }
}

/// One column's min/max statistics for each of `files`.
pub(crate) fn bounds(files: &[&FileStats], field: &Field) -> Result<MinMaxStats> {
    let data_type = field.data_type();
    let nulls = files.iter().map(|stats| {
        let nulls = stats
            .null_count
            .get(field.name())
            .and_then(|count| count.get().parse().ok());
        Nulls::of(nulls, stats.num_records)
    });
    let min: StringArray = files
        .iter()
        .map(|stats| match stats.text(&stats.min_values, field) {
            Some(text) if data_type.is_string() && !stats.exact => {
                Some(reliable_prefix(&text).to_owned().into())
            }
            other => other,
        })
        .collect();
    let max = files
        .iter()
        .map(|stats| match stats.text(&stats.max_values, field) {
            Some(text) if data_type.is_string() && !stats.exact => {
                above_prefix(reliable_prefix(&text)).map(Cow::Owned)
            }
            other => other,
        });
    let parse = |text: StringArray, slack: i64| -> Result<ArrayRef> {
        if !supports_min_max(data_type) {
            return Ok(new_null_array(data_type, files.len()));
        }
        let values = cast(&text, data_type)?;
        let Some(times) = values.as_primitive_opt::<TimestampMicrosecondType>() else {
            return Ok(values);
        };
        let widened = times
            .iter()
            .zip(files)
            .map(|(time, stats)| time?.checked_add(if stats.exact { 0 } else { slack }));
        Ok(Arc::new(
            widened
                .collect::<TimestampMicrosecondArray>()
                .with_data_type(data_type.clone()),
        ))
    };
    Ok(MinMaxStats {
        min: parse(min, -999)?,
        max: parse(max.collect(), 999)?,
        nulls: nulls.collect(),
    })
}

/// The prefix of another writer's string min or max that the real value is sure to start with.
///
/// After truncating, writers append U+007F, U+FFFD or U+10FFFF to a maximum, even if that does not sort last, and half
/// a character becomes U+FFFD or `?`. Writers that compare UTF-16 also order U+E000 and above differently.
fn reliable_prefix(bound: &str) -> &str {
    let end = bound.find(|it| it >= '\u{e000}').unwrap_or(bound.len());
    bound[..end].trim_end_matches(['\u{7f}', '?'])
}

/// A string greater than every string that starts with `prefix`.
fn above_prefix(prefix: &str) -> Option<String> {
    let mut rest = prefix.chars();
    let next = char::from_u32(u32::from(rest.next_back()?) + 1)?;
    Some(format!("{}{next}", rest.as_str()))
}

fn hash(text: &str) -> String {
    format!("{:x}", xxhash_rust::xxh3::xxh3_64(text.as_bytes()))
}

/// The single value in `bound` as JSON. `None` if some reader could not parse it, as with the year 10000.
fn to_json(bound: &ArrayRef) -> Option<Box<RawValue>> {
    let ordinary = |year: i32| (1..=9999).contains(&year);
    let text = match ScalarValue::try_from_array(bound, 0).ok()? {
        _ if bound.is_null(0) => return None,
        ScalarValue::Utf8View(text) => text?,
        ScalarValue::Date32(day) => NaiveDate::from_epoch_days(day?)
            .filter(|date| ordinary(date.year()))?
            .to_string(),
        ScalarValue::TimestampMicrosecond(time, zone) => {
            let time =
                DateTime::from_timestamp_micros(time?).filter(|time| ordinary(time.year()))?;
            format!(
                "{}{}",
                time.format("%Y-%m-%dT%H:%M:%S%.6f"),
                if zone.is_some() { "Z" } else { "" }
            )
        }
        _ => return RawValue::from_string(show_value(bound, 0)).ok(),
    };
    to_raw_value(&text).ok()
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::datatypes::TimeUnit;

    use super::*;

    const STATS: &str = r#"{"numRecords":2,"minValues":{"t":"2024-01-01T10:00:00.080","s":"ab","d":0.1},
        "maxValues":{"t":"2024-01-01T10:00:00.080","s":"ab","d":0.1},"nullCount":{"t":0}}"#;

    fn max(add: &Add, name: &str, data_type: DataType) -> String {
        let field = Field::new(name, data_type, true);
        show_value(
            &bounds(&[&FileStats::of_action(add)], &field).unwrap().max,
            0,
        )
    }

    #[test]
    fn bounds_are_exact_only_as_we_wrote_them() {
        let time = DataType::Timestamp(TimeUnit::Microsecond, None);
        let mut add = Add {
            stats: Some(STATS.into()),
            ..Add::default()
        };
        assert_eq!(max(&add, "t", time.clone()), "2024-01-01 10:00:00.080999");
        assert_eq!(max(&add, "s", DataType::Utf8View), "'ac'");
        assert_eq!(max(&add, "d", DataType::Decimal128(20, 2)), "NULL");

        FileStats {
            exact: true,
            ..FileStats::of_action(&add)
        }
        .write_to(&mut add)
        .unwrap();
        assert_eq!(max(&add, "t", time.clone()), "2024-01-01 10:00:00.080");
        assert_eq!(max(&add, "d", DataType::Decimal128(20, 2)), "0.10");

        add.stats = Some(STATS.into());
        assert_eq!(max(&add, "t", time), "2024-01-01 10:00:00.080999");
    }
}
