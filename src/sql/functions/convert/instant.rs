//! Casts among dates and timestamps, in the session's zone whatever zone a file labelled them with.

use datafusion::arrow::array::Int64Array;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DurationMicrosecondType, Int64Type, IntervalMonthDayNanoType, TimeUnit,
};
use datafusion::logical_expr::interval_arithmetic::Interval;

use super::integers;
use crate::sql::functions::prelude::*;
use crate::sql::functions::time::MICROS_PER_DAY;

pub(super) const NANOS_PER_SECOND: i64 = 1_000_000_000;
pub(super) const NANOS_PER_DAY: i64 = MICROS_PER_DAY * 1000;

pub(super) fn nanos_per_tick(data_type: &DataType) -> Option<i64> {
    Some(match data_type {
        DataType::Date32 => NANOS_PER_DAY,
        DataType::Timestamp(TimeUnit::Second, _) => NANOS_PER_SECOND,
        DataType::Timestamp(TimeUnit::Millisecond, _) | DataType::Date64 => 1_000_000,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1000,
        DataType::Timestamp(TimeUnit::Nanosecond, _) => 1,
        _ => return None,
    })
}

/// The ticks of `'infinity'`, whose negation is `'-infinity'`.
pub(super) fn infinity(data_type: &DataType) -> i64 {
    match data_type {
        DataType::Date32 => i32::MAX.into(),
        _ => i64::MAX,
    }
}

fn ticks(values: &ArrayRef) -> Result<Int64Array> {
    let nulls = values.nulls().cloned();
    Ok(Int64Array::new(integers::widen(values)?, nulls))
}

/// Ticks as the date, time or timestamp type `to`.
fn label(ticks: Int64Array, to: &DataType) -> Result<ArrayRef> {
    let (_, ticks, nulls) = ticks.into_parts();
    integers::narrow(ticks, nulls, to, OnFailure::Null)
}

/// A date is the one that holds the timestamp. A coarser timestamp is the nearest one.
pub(super) fn convert(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let from = values.data_type();
    let [step, new_step] = [from, to].map(|found| nanos_per_tick(found).unwrap_or(1));
    if step == new_step {
        return label(ticks(values)?, to);
    }
    let (end, new_end, to_date) = (infinity(from), infinity(to), *to == DataType::Date32);
    let factor = step.max(new_step) / step.min(new_step);
    let ticks = ticks(values)?;
    // The usual case: dates to microseconds or back, all within some thousand years of today.
    let within = |bits: u32| {
        let high = |all: i64, ticks: &i64| all | (ticks.wrapping_add(1 << bits) >> (bits + 1));
        factor == MICROS_PER_DAY && ticks.values().iter().fold(0, high) == 0
    };
    if to_date && within(60) {
        return label(ticks.unary(|micros| micros.div_euclid(MICROS_PER_DAY)), to);
    }
    if step > new_step && within(24) {
        return label(ticks.unary(|days| days * MICROS_PER_DAY), to);
    }
    let converted = ticks.unary_opt::<_, Int64Type>(|ticks| match ticks {
        _ if ticks == end || ticks == -end => Some(new_end * ticks.signum()),
        _ if step > new_step => ticks.checked_mul(factor),
        _ if to_date => Some(ticks.div_euclid(factor)),
        _ => Some(nearest(ticks, factor)),
    });
    label(converted, to)
}

/// `ticks / factor`, with a half rounded away from 1970.
fn nearest(ticks: i64, factor: i64) -> i64 {
    ticks / factor + (ticks % factor) * 2 / factor
}

pub(super) fn time_of_day(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let micros = ticks(&convert(values, &TIMESTAMP)?)?;
    let times = micros.unary_opt::<_, Int64Type>(|micros| {
        (micros.saturating_abs() < i64::MAX).then(|| micros.rem_euclid(MICROS_PER_DAY))
    });
    Ok(cast(&label(times, &TIME)?, to)?)
}

/// The length by which intervals compare: a month counts as 30 days.
pub(super) fn length(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let intervals = cast(values, &INTERVAL)?;
    let intervals = intervals.as_primitive::<IntervalMonthDayNanoType>();
    let lengths = intervals.unary_opt::<_, DurationMicrosecondType>(|interval| {
        let days = i64::from(interval.months) * 30 + i64::from(interval.days);
        days.checked_mul(MICROS_PER_DAY)?
            .checked_add(interval.nanoseconds / 1000)
    });
    Ok(cast(&(Arc::new(lengths) as ArrayRef), to)?)
}

/// The dates or timestamps of type `from` that [`convert`] turns into `result`. The range is empty
/// where none does: no date is noon, so `day > noon` and `day >= noon` both start at the next day.
pub(in crate::sql::functions) fn preimage(
    from: &DataType,
    result: &ScalarValue,
) -> Option<Interval> {
    let to = result.data_type();
    let (step, result_step) = (
        i128::from(nanos_per_tick(from)?),
        i128::from(nanos_per_tick(&to)?),
    );
    let ScalarValue::Int64(Some(ticks)) = result.cast_to(&DataType::Int64).ok()? else {
        return None;
    };
    let rounds = step < result_step && to != DataType::Date32;
    if (rounds && ticks <= 0) || ticks.saturating_abs() == infinity(&to) {
        return None;
    }
    let lead = if rounds { result_step / 2 } else { 0 };
    let first_at = |ticks: i128| {
        let first = (ticks * result_step - lead + step - 1).div_euclid(step);
        let first = Int64Array::from(vec![i64::try_from(first).ok()?]);
        let first = ScalarValue::try_from_array(&label(first, from).ok()?, 0).ok()?;
        (!first.is_null()).then_some(first)
    };
    Interval::try_new(first_at(ticks.into())?, first_at(i128::from(ticks) + 1)?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_days_convert_alike_beside_an_infinite_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for (from, to) in [(DataType::Date32, TIMESTAMP), (TIMESTAMP, DataType::Date32)] {
            for _ in 0..500 {
                let end = infinity(&from);
                let values = Int64Array::from(vec![random.i64(-end..end) >> random.u32(..24), end]);
                let values = label(values, &from).unwrap();
                let alone = convert(&values.slice(0, 1), &to).unwrap();
                assert_eq!(&alone, &convert(&values, &to).unwrap().slice(0, 1));
            }
        }
    }
}
