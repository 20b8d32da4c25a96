//! The config of a microbatch model, checked and typed for the engine.

use chrono::{Datelike, NaiveDate, NaiveDateTime, NaiveTime};
use chrono_tz::{TZ_VARIANTS, Tz};

use super::{GRANULARITIES, expressions};
use crate::dbt::project::config::Config;
use crate::dbt::project::profile::Target;
use crate::dbt::template::did_you_mean;
use crate::strategy::Microbatch;

/// `uses_this` tells whether the model may read its own table.
pub(super) fn read(
    config: &Config,
    target: &Target,
    uses_this: impl FnOnce() -> bool,
    warnings: &mut Vec<String>,
) -> Result<Microbatch, String> {
    let needs = |what: &str| format!("a microbatch model needs {what}");
    let event_time = (config.text("event_time")?)
        .ok_or_else(|| needs("`event_time`, the column that puts each row in a batch"))?;
    let begin = (config.text("begin")?)
        .ok_or_else(|| needs("`begin`, the date of its first batch, as in begin='2024-01-31'"))?;
    let begin = local_time(&begin).ok_or_else(|| {
        format!(
            "`begin` cannot be `{begin}`; write '2024-01-31' or '2024-01-31 13:00:00', in quotes"
        )
    })?;
    let batch_size = (config.choice("batch_size", &GRANULARITIES)?)
        .ok_or_else(|| needs("`batch_size`: hour, day, month or year"))?;
    check_key(config, &event_time, target, warnings)?;

    let concurrent = config.flag("concurrent_batches")?;
    let mut microbatch = Microbatch::new(event_time, begin, batch_size)
        .concurrent(concurrent.unwrap_or_else(|| !uses_this()));
    if let Some(text) = config.text("lookback")? {
        microbatch = match text.eq_ignore_ascii_case("auto") {
            true => microbatch.auto_lookback(),
            false => microbatch.lookback(lookback(&text)?),
        };
    }
    if let Some(name) = config.text("batch_timezone")? {
        microbatch = microbatch.timezone(zone(&name)?);
    }
    Ok(microbatch)
}

/// Checks `unique_key` on a microbatch model. We never use it, while dbt does on some adapters.
fn check_key(
    config: &Config,
    event_time: &str,
    target: &Target,
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let key = expressions(config, &["unique_key"])?;
    if key.is_empty() {
        return Ok(());
    }
    let stays_in_its_batch = key.iter().any(|part| part.eq_ignore_ascii_case(event_time));
    let cause =
        "the microbatch strategy replaces whole time windows, and does not use `unique_key`";
    match target.adapter_type() {
        "snowflake" | "bigquery" | "spark" | "databricks" | "redshift" => warnings.push(cause.to_owned()),
        "postgres" if stays_in_its_batch => warnings.push(format!(
            "{cause}: unlike dbt's merge on postgres, it removes the rows that a batch no longer returns"
        )),
        "postgres" => {
            return Err(format!(
                "{cause}, so a row whose `{event_time}` changes could be stored twice where dbt on postgres merges it; \
                 add `{event_time}` to the key if it never changes, or set incremental_strategy='merge'"
            ));
        }
        _ => return Err(format!("{cause}; remove it, or set incremental_strategy='merge'")),
    }
    Ok(())
}

fn lookback(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| {
        format!(
            "`lookback` cannot be `{text}`; give a whole number of batches, 0 or more, or 'auto'"
        )
    })
}

fn zone(name: &str) -> Result<Tz, String> {
    let found = (TZ_VARIANTS.iter()).find(|zone| zone.name().eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| {
        format!(
            "`batch_timezone` cannot be `{name}`, which is not an IANA time zone such as America/New_York{}",
            did_you_mean(name, TZ_VARIANTS.iter().map(|zone| zone.name()))
        )
    })
}

/// An ISO date or time. An offset is discarded, as in dbt.
fn local_time(text: &str) -> Option<NaiveDateTime> {
    let (date, rest) = NaiveDate::parse_and_remainder(text, "%Y-%m-%d").ok()?;
    let clock = rest.trim_start_matches(['T', 't', ' ']);
    let (time, offset) = match clock {
        "" => (NaiveTime::MIN, ""),
        _ => (NaiveTime::parse_and_remainder(clock, "%H:%M:%S%.f"))
            .or_else(|_| NaiveTime::parse_and_remainder(clock, "%H:%M"))
            .ok()?,
    };
    let is_offset = match offset.trim().strip_prefix(['+', '-']) {
        Some(digits) => digits.chars().all(|c| c.is_ascii_digit() || c == ':'),
        None => matches!(offset.trim(), "" | "Z" | "z" | "UTC"),
    };
    // `24-01-31` would otherwise begin two thousand years early.
    let has_full_year = text.starts_with(&format!("{:04}", date.year()));
    (is_offset && has_full_year).then(|| date.and_time(time))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn begin_is_iso_and_loses_its_offset() {
        for (text, expected) in [
            ("2024-01-31", "2024-01-31 00:00:00"),
            ("2024-01-31 13:05", "2024-01-31 13:05:00"),
            ("2024-01-31T13:05:09Z", "2024-01-31 13:05:09"),
            (
                "2024-01-31T23:05:09.250000-08:00",
                "2024-01-31 23:05:09.250",
            ),
        ] {
            assert_eq!(local_time(text).unwrap().to_string(), expected);
        }
        for text in [
            "2022",
            "24-01-31",
            "01/02/2024",
            "2024-02-30",
            "2024-01-31 1:00 pm",
        ] {
            assert_eq!(local_time(text), None, "{text}");
        }
    }
}
