//! Conversions of arrays where Arrow's cast gives another answer than DuckDB's.

use std::sync::Arc;

use chrono::DateTime;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, StringViewArray, make_array};
use datafusion::arrow::compute::{CastOptions, cast, cast_with_options};
use datafusion::arrow::datatypes::{
    DataType, DurationMicrosecondType, Float64Type, Int64Type, IntervalMonthDayNanoType, TimeUnit,
};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::interval_arithmetic::Interval;

use super::calendar::MICROS_PER_DAY;
use crate::sql::types::{INTERVAL, is_zoned};

const NANOS_PER_SECOND: i64 = 1_000_000_000;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::sql) enum OnFailure {
    Error,
    Null,
}

pub(super) fn plain(array: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let options = CastOptions {
        safe: on_failure == OnFailure::Null,
        ..CastOptions::default()
    };
    Ok(cast_with_options(array, to, &options)?)
}

/// Floats round half to even; decimals and text round half away from zero.
pub(super) fn round_to_integer(
    array: &ArrayRef,
    to: &DataType,
    on_failure: OnFailure,
) -> Result<ArrayRef> {
    if array.data_type().is_floating() {
        let doubles = cast(array, &DataType::Float64)?;
        let rounded = doubles
            .as_primitive::<Float64Type>()
            .unary::<_, Float64Type>(f64::round_ties_even);
        return plain(&(Arc::new(rounded) as ArrayRef), to, on_failure);
    }
    let whole = DataType::Decimal128(38, 0);
    if array.data_type().is_decimal() {
        return plain(&plain(array, &whole, on_failure)?, to, on_failure);
    }
    plain(array, to, OnFailure::Error).or_else(|_| {
        let text = cast(array, &DataType::Utf8View)?;
        let text = text.as_string_view();
        // Arrow reads text without a digit, such as '' or '-', as a decimal zero.
        let numbers = text.iter().map(|text| {
            text.map(str::trim)
                .filter(|text| text.contains(|c: char| c.is_ascii_digit()))
        });
        let result = cast(&cast(&numbers.collect::<StringViewArray>(), &whole)?, to)?;
        match (0..text.len()).find(|&row| text.is_valid(row) && result.is_null(row)) {
            Some(row) if on_failure == OnFailure::Error => Err(exec_datafusion_err!(
                "cannot cast '{}' to {to}",
                text.value(row)
            )),
            _ => Ok(result),
        }
    })
}

/// `2024-03-09 13:00:00.25`, and `+00` after it for a timestamp with a zone.
pub(in crate::sql) fn timestamp_to_text(
    array: &ArrayRef,
    to: &DataType,
    _: OnFailure,
) -> Result<ArrayRef> {
    let nanos = nanos_per_tick(array.data_type()).unwrap_or(1);
    let per_second = NANOS_PER_SECOND / nanos;
    let zone = if is_zoned(array.data_type()) {
        "+00"
    } else {
        ""
    };
    let format = |ticks: i64| {
        let fraction = (ticks.rem_euclid(per_second) * nanos) as u32;
        let time = DateTime::from_timestamp(ticks.div_euclid(per_second), fraction)
            .ok_or_else(|| exec_datafusion_err!("the timestamp {ticks} is out of range"))?;
        let text = time.naive_utc().to_string();
        let text = if fraction == 0 {
            &text
        } else {
            text.trim_end_matches('0')
        };
        Ok(format!("{text}{zone}"))
    };
    let ticks = cast(array, &DataType::Int64)?;
    let text = ticks
        .as_primitive::<Int64Type>()
        .iter()
        .map(|ticks| ticks.map(format).transpose());
    Ok(cast(&text.collect::<Result<StringViewArray>>()?, to)?)
}

/// Also takes a time without seconds. A timestamp without a zone ignores the text's offset.
pub(super) fn text_to_timestamp(
    array: &ArrayRef,
    to: &DataType,
    on_failure: OnFailure,
) -> Result<ArrayRef> {
    const TO_MINUTES: usize = "2024-01-01 10:00".len();
    let zoned = is_zoned(to);
    let tidy = |text: &str| {
        let text = text.trim();
        let Some((start, rest)) = text
            .split_at_checked(TO_MINUTES)
            .filter(|(start, _)| start.contains(':'))
        else {
            return text.to_owned();
        };
        let (seconds, offset) = rest.split_at(rest.find(['+', '-', 'Z']).unwrap_or(rest.len()));
        let seconds = if seconds.is_empty() {
            ":00"
        } else {
            seconds.trim_end()
        };
        [start, seconds, if zoned { offset } else { "" }].concat()
    };
    let text = cast(array, &DataType::Utf8View)?;
    let text: StringViewArray = text
        .as_string_view()
        .iter()
        .map(|text| text.map(tidy))
        .collect();
    plain(&(Arc::new(text) as ArrayRef), to, on_failure)
}

/// The length by which intervals compare: a month counts as 30 days.
pub(super) fn interval_to_duration(
    array: &ArrayRef,
    to: &DataType,
    on_failure: OnFailure,
) -> Result<ArrayRef> {
    let intervals = cast(array, &INTERVAL)?;
    let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>();
    let lengths = intervals.try_unary::<_, DurationMicrosecondType, _>(|interval| {
        let days = i64::from(interval.months) * 30 + i64::from(interval.days);
        days.checked_mul(MICROS_PER_DAY)
            .and_then(|micros| micros.checked_add(interval.nanoseconds / 1000))
            .ok_or_else(|| ArrowError::ArithmeticOverflow(format!("an interval of {days} days")))
    })?;
    plain(&(Arc::new(lengths) as ArrayRef), to, on_failure)
}

/// Between dates and timestamps in the session's zone, whatever zone a file labelled them with.
pub(super) fn in_utc(array: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let bare = |data_type: &DataType| match data_type {
        DataType::Timestamp(unit, _) => DataType::Timestamp(*unit, None),
        other => other.clone(),
    };
    let label = |array: &ArrayRef, data_type: DataType| -> Result<ArrayRef> {
        Ok(make_array(
            array
                .to_data()
                .into_builder()
                .data_type(data_type)
                .build()?,
        ))
    };
    let converted = plain(
        &label(array, bare(array.data_type()))?,
        &bare(to),
        on_failure,
    )?;
    label(&converted, to.clone())
}

/// The dates or timestamps of type `from` that [`in_utc`] turns into `result`. The range is empty
/// where none does: no date is noon, so `day > noon` and `day >= noon` both start at the next day.
pub(super) fn instants_giving(from: &DataType, result: &ScalarValue) -> Option<Interval> {
    let to = result.data_type();
    let (step, result_step) = (
        i128::from(nanos_per_tick(from)?),
        i128::from(nanos_per_tick(&to)?),
    );
    let ScalarValue::Int64(Some(ticks)) = result.cast_to(&DataType::Int64).ok()? else {
        return None;
    };
    // Arrow cuts a finer timestamp towards 1970, and only a date towards the past.
    if step < result_step && to != DataType::Date32 && ticks <= 0 {
        return None;
    }
    let first_at = |ticks: i128| {
        let first = i64::try_from((ticks * result_step + step - 1).div_euclid(step)).ok()?;
        Some(match from {
            DataType::Timestamp(TimeUnit::Second, zone) => {
                ScalarValue::TimestampSecond(Some(first), zone.clone())
            }
            DataType::Timestamp(TimeUnit::Millisecond, zone) => {
                ScalarValue::TimestampMillisecond(Some(first), zone.clone())
            }
            DataType::Timestamp(TimeUnit::Microsecond, zone) => {
                ScalarValue::TimestampMicrosecond(Some(first), zone.clone())
            }
            DataType::Timestamp(TimeUnit::Nanosecond, zone) => {
                ScalarValue::TimestampNanosecond(Some(first), zone.clone())
            }
            _ => ScalarValue::Date32(Some(first.try_into().ok()?)),
        })
    };
    Interval::try_new(first_at(ticks.into())?, first_at(i128::from(ticks) + 1)?).ok()
}

fn nanos_per_tick(data_type: &DataType) -> Option<i64> {
    Some(match data_type {
        DataType::Date32 => MICROS_PER_DAY * 1000,
        DataType::Timestamp(TimeUnit::Second, _) => NANOS_PER_SECOND,
        DataType::Timestamp(TimeUnit::Millisecond, _) => 1_000_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1,
        _ => return None,
    })
}
