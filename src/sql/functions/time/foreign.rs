//! Snowflake's and BigQuery's functions that DuckDB lacks, with their own meaning.

use datafusion::logical_expr::Operator;

use super::operand::{self, Kind, in_range, instant, is_date};
use super::unit::UnitArg;
use super::{arithmetic, civil, distance, interval, make, strftime, strptime, truncate, zone};
use crate::sql::functions::prelude::*;

/// Snowflake's elements of a format, each before those that it starts with.
const ELEMENTS: [(&str, &str); 19] = [
    ("YYYY", "%Y"),
    ("YY", "%y"),
    ("MMMM", "%B"),
    ("MM", "%m"),
    ("MON", "%b"),
    ("DD", "%d"),
    ("DY", "%a"),
    ("HH24", "%H"),
    ("HH12", "%I"),
    ("HH", "%H"),
    ("AM", "%p"),
    ("PM", "%p"),
    ("MI", "%M"),
    ("SS", "%S"),
    ("FF3", "%g"),
    ("FF6", "%f"),
    ("FF9", "%n"),
    ("FF", "%n"),
    ("T", "T"),
];

/// `dateadd(unit, count, timestamp)`. Like `date + interval`, it makes a timestamp of a date.
pub(super) fn dateadd(args: Vec<Typed>) -> Result<Expr> {
    let [unit, count, time] = take(args, "dateadd(unit, count, timestamp)")?;
    let time = match Kind::of(&time) {
        Some(Kind::Instant | Kind::Time) => time,
        _ => instant(time)?,
    };
    let step = Typed::of(interval::counted(UnitArg::new(unit)?, count)?, INTERVAL);
    arithmetic::apply(Operator::Plus, time, step)
}

/// The last day of a month stays the last.
pub(super) fn add_months(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "add_months(date, count)";
    let [time, count] = take(args, USAGE)?;
    let (as_date, time) = (is_date(&time), instant(time)?);
    let count = bind(vec![count], USAGE, &[DataType::Int64], 0)?.remove(0);
    let kernel = Kernel::rows("add_months", time.data_type.clone(), |row| {
        if !civil::is_finite(row.int(0)) {
            return Ok(row.int(0).into());
        }
        let (day, micros) = civil::split(row.int(0));
        let months = in_range(i32::try_from(row.int(1)).ok(), "count of months")?;
        let mut moved = civil::add_months(day, months.into());
        if day == civil::month_end(day) {
            moved = civil::month_end(moved);
        }
        Ok(in_range(civil::join(moved, micros), "timestamp")?.into())
    });
    let moved = Typed::of(kernel.call([time.expr, count]), time.data_type);
    Ok(if as_date {
        convert(moved, &DataType::Date32)
    } else {
        moved.expr
    })
}

/// `timestamp_trunc(timestamp, unit[, zone])`.
pub(super) fn timestamp_trunc(mut args: Vec<Typed>) -> Result<Expr> {
    let named_zone = if args.len() == 3 { args.pop() } else { None };
    let [time, unit] = take(args, "timestamp_trunc(timestamp, unit)")?;
    let time = instant(time)?;
    let Some(named_zone) = named_zone else {
        return Ok(truncated(time, unit)?.expr);
    };
    let local = zone::at(named_zone.clone(), time.cast(&operand::micros(true)))?;
    Ok(zone::at(named_zone, truncated(local, unit)?)?.expr)
}

/// BigQuery's `week` starts on Sunday, and its `isoweek` on Monday.
fn truncated(time: Typed, unit: Typed) -> Result<Typed> {
    let data_type = time.data_type.clone();
    let name = unit.text_literal().unwrap_or_default();
    let expr = if name.eq_ignore_ascii_case("week") {
        let sunday = operand::interval(constant::of_text("-1 day"))?;
        truncate::time_bucket(vec![constant::of_text("7 days"), time, sunday])?
    } else {
        truncate::date_trunc(vec![unit, time])?
    };
    Ok(Typed { expr, data_type })
}

/// `timestamp_diff(end, start, unit)` counts complete units.
pub(super) fn timestamp_diff(args: Vec<Typed>) -> Result<Expr> {
    let [end, start, unit] = take(args, "timestamp_diff(end, start, unit)")?;
    distance::date_sub(vec![unit, start, end])
}

/// `datetime_diff(end, start, unit)` counts boundaries, those of weeks too.
pub(super) fn datetime_diff(args: Vec<Typed>) -> Result<Expr> {
    let [end, start, unit] = take(args, "datetime_diff(end, start, unit)")?;
    let side = |time: Typed| truncated(instant(time)?, unit.clone());
    distance::date_diff(vec![unit.clone(), side(start)?, side(end)?])
}

/// `unix_seconds` and the like, which round down.
pub(super) fn unix(name: &str, micros: i64, args: Vec<Typed>) -> Result<Expr> {
    let [time] = take(args, name)?;
    let kernel = Kernel::rows(name, DataType::Int64, move |row| match row.int(0) {
        time if civil::is_finite(time) => Ok(time.div_euclid(micros).into()),
        _ => Ok(Cell::Null),
    });
    Ok(kernel.call([instant(time)?.expr]))
}

/// `convert_timezone([from, ]to, timestamp)`: what the clocks of `to` show.
pub(super) fn convert_timezone(mut args: Vec<Typed>) -> Result<Expr> {
    let from = (args.len() == 3).then(|| args.remove(0));
    let [to, time] = take(args, "convert_timezone([from, ]to, timestamp)")?;
    let time = instant(time)?;
    let time = match from {
        Some(from) => zone::at(from, time.cast(&TIMESTAMP))?,
        None => time.cast(&operand::micros(true)),
    };
    Ok(zone::at(to, time)?.expr)
}

/// `to_date(value[, format])` and the like.
pub(super) fn to(data_type: DataType, on_failure: OnFailure, mut args: Vec<Typed>) -> Result<Expr> {
    let format = if args.len() == 2 { args.pop() } else { None };
    let [value] = take(args, "a conversion to a date or time")?;
    if let Some(format) = format {
        let formats = snowflake_format(&format)?.map(|format| vec![format]);
        let time = strptime::parsed(value, formats, on_failure)?;
        return Ok(convert(time, &data_type));
    }
    if Kind::of(&value).is_none() && !operand::is_open(&value) {
        return plan_err!(
            "expected text, a date or a timestamp; to_timestamp takes seconds since 1970"
        );
    }
    if on_failure == OnFailure::Error || !value.value_type().is_string() {
        return Ok(convert(value, &data_type));
    }
    let kernel = Kernel::over_arrays("try_parse", data_type.clone(), move |args| {
        convert::array(&args[0], &data_type, OnFailure::Null)
    });
    Ok(kernel.call([convert(value, &TEXT)]))
}

/// DuckDB's function of a number, or Snowflake's of text and a format.
pub(super) fn to_timestamp(args: Vec<Typed>) -> Result<Expr> {
    match args.len() {
        2 => to(TIMESTAMP, OnFailure::Error, args),
        _ => make::to_timestamp(args),
    }
}

/// `date(value)`, and BigQuery's `date(timestamp, zone)` and `date(year, month, day)`.
pub(super) fn date(args: Vec<Typed>) -> Result<Expr> {
    match &args[..] {
        [_, _, _] => make::date(args),
        [time, named_zone] if is_zoned(time.value_type()) => Ok(convert(
            zone::at(named_zone.clone(), time.clone())?,
            &DataType::Date32,
        )),
        _ => to(
            DataType::Date32,
            OnFailure::Error,
            take::<1>(args, "date(value)")?.into(),
        ),
    }
}

pub(super) fn to_char(mut args: Vec<Typed>) -> Result<Expr> {
    let format = if args.len() == 2 { args.pop() } else { None };
    let [value] = take(args, "to_char(value[, format])")?;
    match format {
        Some(format) => strftime::formatted(value, snowflake_format(&format)?),
        None => Ok(convert(value, &TEXT)),
    }
}

/// `format_date(format, date)` and the like.
pub(super) fn format(args: Vec<Typed>) -> Result<Expr> {
    let [format, time] = take(args, "format_date(format, date)")?;
    strftime::formatted(time, bigquery_format(&format)?)
}

/// `parse_date(format, text)` and the like.
pub(super) fn parse(data_type: DataType, args: Vec<Typed>) -> Result<Expr> {
    let [format, text] = take(args, "parse_date(format, text)")?;
    let formats = bigquery_format(&format)?.map(|format| vec![format]);
    let time = strptime::parsed(text, formats, OnFailure::Error)?;
    Ok(convert(time, &data_type))
}

/// `YYYY-MM-DD` as a format for `strftime`. One that has a `%` is such a format already.
fn snowflake_format(format: &Typed) -> Result<Option<String>> {
    let given = match constant::text(format, "the format")? {
        Some(given) if !given.contains('%') => given,
        other => return Ok(other),
    };
    let mut translated = String::new();
    for (index, piece) in given.split('"').enumerate() {
        let mut rest = piece;
        while let Some(next) = rest.chars().next() {
            if index % 2 == 1 || !next.is_ascii_alphanumeric() {
                translated.push(next);
                rest = &rest[next.len_utf8()..];
                continue;
            }
            let upper = rest.to_ascii_uppercase();
            let Some((element, specifier)) =
                ELEMENTS.iter().find(|(name, _)| upper.starts_with(name))
            else {
                return unsupported_err!(
                    "the format '{given}' is not supported from '{rest}' on; use strftime or strptime"
                );
            };
            translated.push_str(specifier);
            rest = &rest[element.len()..];
        }
    }
    Ok(Some(translated))
}

/// BigQuery has some specifiers more than DuckDB, and gives some others another meaning.
fn bigquery_format(format: &Typed) -> Result<Option<String>> {
    let Some(given) = constant::text(format, "the format")? else {
        return Ok(None);
    };
    let mut translated = String::new();
    let mut chars = given.chars();
    while let Some(next) = chars.next() {
        if next != '%' {
            translated.push(next);
            continue;
        }
        match chars.next() {
            Some('F') => translated.push_str("%Y-%m-%d"),
            Some('D' | 'x') => translated.push_str("%m/%d/%y"),
            Some('R') => translated.push_str("%H:%M"),
            Some(letter @ ('c' | 'f' | 'g' | 'n' | 'z')) => {
                return unsupported_err!(
                    "BigQuery's %{letter} is not supported; use strftime or strptime"
                );
            }
            other => translated.extend(['%'].into_iter().chain(other)),
        }
    }
    Ok(Some(translated))
}
