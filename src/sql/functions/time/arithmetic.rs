//! `+ - * /` where a side is a date, a timestamp, a time or an interval.

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::logical_expr::Operator;

use super::civil::{self, MICROS_PER_DAY};
use super::interval::{WideInterval, cell, whole};
use super::operand::{Kind, in_range, instant, is_date, is_open, precise_instant};
use crate::sql::functions::prelude::*;

/// `None` if neither side is temporal.
pub fn operator(op: Operator, left: &Typed, right: &Typed) -> Option<Result<Expr>> {
    Kind::of(left).or(Kind::of(right))?;
    Some(apply(op, left.clone(), right.clone()))
}

pub fn negate(value: Typed) -> Expr {
    let kernel = Kernel::rows("negate", INTERVAL, |row| {
        cell(WideInterval::from(row.interval(0)).times(-1))
    });
    kernel.call([convert(value, &INTERVAL)])
}

pub(super) fn date_add(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "date_add(date, interval)")?;
    apply(Operator::Plus, left, right)
}

pub(super) fn date_subtract(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "timestamp_sub(timestamp, interval)")?;
    apply(Operator::Minus, left, right)
}

pub(super) fn apply(op: Operator, left: Typed, right: Typed) -> Result<Expr> {
    let [first, second] = [&left, &right].map(|side| types::name(side.value_type()));
    let hint = if right.value_type().is_numeric() && Kind::of(&left) == Some(Kind::Instant) {
        "; use an interval"
    } else {
        ""
    };
    let found = match op {
        Operator::Plus | Operator::Multiply => {
            ordered(op, &left, &right).or_else(|| ordered(op, &right, &left))
        }
        _ => ordered(op, &left, &right),
    };
    found.ok_or_else(|| plan_datafusion_err!("cannot compute {first} {op} {second}{hint}"))?
}

/// The operation with its operands in this order, if there is one.
fn ordered(op: Operator, left: &Typed, right: &Typed) -> Option<Result<Expr>> {
    use Kind::{Instant, Interval, Time};
    let kinds = (Kind::of(left), Kind::of(right));
    let (left, right) = (left.clone(), right.clone());
    let null = right.data_type.is_null();
    let sign = match op {
        Operator::Plus => 1,
        Operator::Minus => -1,
        _ if kinds.0 == Some(Interval) && (right.value_type().is_numeric() || null) => {
            return Some(Ok(scale(op, left, right)));
        }
        _ => return None,
    };
    // Text beside a date is another date if it is subtracted and reads as no interval.
    let is_interval = |side: &Typed| match side.text_literal() {
        Some(text) => sign > 0 || super::interval::parse(text).is_some(),
        None => side.data_type.is_null(),
    };
    Some(match kinds {
        (Some(Instant), None) if is_date(&left) && (right.value_type().is_integer() || null) => {
            Ok(add_days(sign, left, right))
        }
        (Some(Instant), Some(Interval)) => shift(sign, left, right),
        (Some(Instant), None) if is_interval(&right) => shift(sign, left, right),
        (Some(Instant), Some(Instant)) if sign < 0 => difference(left, right),
        (Some(Instant), None) if sign < 0 && is_open(&right) => difference(left, right),
        (None, Some(Instant)) if sign < 0 && is_open(&left) => difference(left, right),
        (Some(Instant), Some(Time)) if sign > 0 && is_date(&left) => Ok(at_time(left, right)),
        (Some(Time), Some(Interval)) => Ok(shift_time(sign, left, right)),
        (Some(Time), None) if is_interval(&right) => Ok(shift_time(sign, left, right)),
        (Some(Interval), Some(Interval)) => Ok(sum(sign, left, right)),
        (Some(Interval), None) if null => Ok(sum(sign, left, right)),
        (None, Some(Interval)) if sign < 0 && left.data_type.is_null() => {
            Ok(sum(sign, left, right))
        }
        (None, Some(Interval)) if left.value_type().is_string() => shift(sign, left, right),
        _ => return None,
    })
}

fn verb(sign: i64) -> &'static str {
    if sign > 0 { "add" } else { "subtract" }
}

fn add_days(sign: i64, date: Typed, days: Typed) -> Expr {
    let kernel = Kernel::rows(verb(sign), DataType::Date32, move |row| {
        let date = row.int(0);
        if !civil::is_finite_date(date) {
            return Ok(date.into());
        }
        let moved = row
            .int(1)
            .checked_mul(sign)
            .and_then(|days| date.checked_add(days));
        Ok(in_range(moved.filter(|days| civil::is_finite_date(*days)), "date")?.into())
    });
    let op = if sign > 0 {
        Operator::Plus
    } else {
        Operator::Minus
    };
    kernel
        .with_id(crate::sql::FunctionId::Arithmetic(op))
        .call([
            convert(date, &DataType::Date32),
            convert(days, &DataType::Int64),
        ])
}

fn shift(sign: i64, time: Typed, span: Typed) -> Result<Expr> {
    let (time, ticks) = precise_instant(time)?;
    let zoned = is_zoned(&time.data_type);
    let kernel = Kernel::rows(verb(sign), time.data_type, move |row| {
        let time = row.int(0);
        if !civil::is_finite(time) {
            return Ok(time.into());
        }
        let shifted = || {
            let span = WideInterval::from(row.interval(1)).times(sign)?;
            if ticks == 1 {
                return moved(time, span, zoned);
            }
            let micros = moved(time.div_euclid(ticks), span, zoned)?;
            micros
                .checked_mul(ticks)?
                .checked_add(time.rem_euclid(ticks))
        };
        Ok(in_range(shifted(), "timestamp")?.into())
    });
    Ok(kernel.call([time.expr, convert(span, &INTERVAL)]))
}

/// Adds months, then days, then time. With a zone, and any field negative, DuckDB adds time first.
#[inline]
pub fn moved(time: i64, span: WideInterval, zoned: bool) -> Option<i64> {
    let time_first = zoned && span.months.min(span.days).min(span.micros) < 0;
    let before = if time_first { span.micros } else { 0 };
    let (days, micros) = civil::split(time.checked_add(before)?);
    let days = civil::add_months(days, span.months) + span.days;
    civil::join(days, micros + (span.micros - before))
}

/// Days between dates, and an interval of days and time between timestamps.
fn difference(end: Typed, start: Typed) -> Result<Expr> {
    let is_day = |side: &Typed| is_date(side) || is_open(side);
    if is_day(&end) && is_day(&start) {
        let kernel = Kernel::rows("subtract", DataType::Int64, |row| {
            Ok((row.int(0) - row.int(1)).into())
        })
        .infallible();
        return Ok(kernel.call([end, start].map(|side| convert(side, &DataType::Date32))));
    }
    let kernel = Kernel::rows("elapsed", INTERVAL, |row| {
        let (end, start) = (row.int(0), row.int(1));
        if !civil::is_finite(end) || !civil::is_finite(start) {
            return exec_err!("cannot subtract infinite timestamps");
        }
        let in_days =
            |micros: i64| WideInterval::new(0, micros / MICROS_PER_DAY, micros % MICROS_PER_DAY);
        cell(end.checked_sub(start).map(in_days))
    });
    let zoned = is_zoned(end.value_type()) || is_zoned(start.value_type());
    let to = types::timestamp(TimeUnit::Microsecond, zoned);
    let side = |side: Typed| match is_open(&side) {
        true => Ok(convert(side, &to)),
        false => instant(side).map(|side| side.expr),
    };
    Ok(kernel.call([side(end)?, side(start)?]))
}

fn at_time(date: Typed, time: Typed) -> Expr {
    let kernel = Kernel::rows("at_time", TIMESTAMP, |row| {
        let date = row.int(0);
        if !civil::is_finite_date(date) {
            return Ok((date.signum() * i64::MAX).into());
        }
        Ok(in_range(civil::join(date, row.int(1)), "timestamp")?.into())
    });
    kernel.call([convert(date, &DataType::Date32), convert(time, &TIME)])
}

/// A time wraps around midnight.
fn shift_time(sign: i64, time: Typed, span: Typed) -> Expr {
    let kernel = Kernel::rows(verb(sign), TIME, move |row| {
        let micros = row.int(0) + sign * WideInterval::from(row.interval(1)).micros;
        Ok(micros.rem_euclid(MICROS_PER_DAY).into())
    });
    kernel.call([convert(time, &TIME), convert(span, &INTERVAL)])
}

fn sum(sign: i64, left: Typed, right: Typed) -> Expr {
    let kernel = Kernel::rows(verb(sign), INTERVAL, move |row| {
        let right = WideInterval::from(row.interval(1)).times(sign);
        cell(right.and_then(|right| right.plus(row.interval(0).into())))
    });
    kernel.call([left, right].map(|side| convert(side, &INTERVAL)))
}

fn scale(op: Operator, span: Typed, number: Typed) -> Expr {
    let (kernel, to) = match op {
        Operator::Multiply if number.value_type().is_integer() => {
            let kernel = Kernel::rows("multiply", INTERVAL, |row| {
                cell(WideInterval::from(row.interval(0)).times(row.int(1)))
            });
            (kernel, DataType::Int64)
        }
        Operator::Multiply => {
            let kernel = Kernel::rows("multiply", INTERVAL, |row| {
                cell(scaled(row.interval(0).into(), &|field| {
                    field * row.double(1)
                }))
            });
            (kernel, DataType::Float64)
        }
        _ => {
            let kernel = Kernel::rows("divide", INTERVAL, |row| {
                if row.double(1) == 0.0 {
                    return exec_err!("cannot divide an interval by zero");
                }
                cell(scaled(row.interval(0).into(), &|field| {
                    field / row.double(1)
                }))
            });
            (kernel, DataType::Float64)
        }
    };
    kernel.call([convert(span, &INTERVAL), convert(number, &to)])
}

/// Scales each field. What is left of a month goes to the days, and of a day to the time.
fn scaled(span: WideInterval, scale: &dyn Fn(f64) -> f64) -> Option<WideInterval> {
    const DAY: f64 = 86_400.0;
    let to_six_places = |number: f64| (number * 1e6).round_ties_even() / 1e6;
    let (months, days) = (scale(span.months as f64), scale(span.days as f64));
    let month_rest = to_six_places(months.fract() * 30.0);
    let seconds = to_six_places((days.fract() + month_rest.fract()) * DAY);
    let micros = scale(span.micros as f64) + seconds % DAY * 1e6;
    Some(WideInterval::new(
        whole(months)?,
        whole(days.trunc() + month_rest.trunc() + (seconds / DAY).trunc())?,
        whole(micros.round_ties_even())?,
    ))
}
