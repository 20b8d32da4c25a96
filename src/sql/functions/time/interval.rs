//! Intervals: their text, and the functions that make one of a number.

use std::fmt::Write;

use datafusion::arrow::datatypes::IntervalMonthDayNano;

use super::civil::{MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::operand::{self, in_range, is_open};
use super::unit::{Step, Unit, UnitArg};
use crate::sql::functions::prelude::*;

/// An interval with room to compute in. Its fields never carry into each other implicitly.
#[derive(Debug, Clone, Copy, Default)]
pub struct WideInterval {
    pub months: i64,
    pub days: i64,
    pub micros: i64,
}

impl From<IntervalMonthDayNano> for WideInterval {
    #[inline]
    fn from(interval: IntervalMonthDayNano) -> Self {
        Self::new(
            interval.months.into(),
            interval.days.into(),
            interval.nanoseconds / 1000,
        )
    }
}

impl WideInterval {
    #[inline]
    pub fn new(months: i64, days: i64, micros: i64) -> Self {
        Self {
            months,
            days,
            micros,
        }
    }

    #[inline]
    pub(super) fn of(step: Step) -> Self {
        match step {
            Step::Micros(micros) => Self::new(0, 0, micros),
            Step::Days(days) => Self::new(0, days, 0),
            Step::Months(months) => Self::new(months, 0, 0),
        }
    }

    pub fn plus(self, other: Self) -> Option<Self> {
        Some(Self::new(
            self.months.checked_add(other.months)?,
            self.days.checked_add(other.days)?,
            self.micros.checked_add(other.micros)?,
        ))
    }

    #[inline]
    pub fn times(self, count: i64) -> Option<Self> {
        Some(Self::new(
            self.months.checked_mul(count)?,
            self.days.checked_mul(count)?,
            self.micros.checked_mul(count)?,
        ))
    }

    /// With months of 30 days.
    pub fn total_micros(self) -> i128 {
        let days = i128::from(self.months) * 30 + i128::from(self.days);
        days * i128::from(MICROS_PER_DAY) + i128::from(self.micros)
    }

    #[inline]
    fn narrow(self) -> Option<IntervalMonthDayNano> {
        Some(IntervalMonthDayNano::new(
            self.months.try_into().ok()?,
            self.days.try_into().ok()?,
            self.micros.checked_mul(1000)?,
        ))
    }
}

/// A kernel's result, where `None` means overflow.
#[inline]
pub(super) fn cell(span: Option<WideInterval>) -> Result<Cell<'static>> {
    in_range(span.and_then(WideInterval::narrow), "interval").map(Cell::Interval)
}

/// A float without its fraction, if an `i64` holds that.
pub(super) fn whole(number: f64) -> Option<i64> {
    (number.abs() < i64::MAX as f64).then_some(number as i64)
}

/// Reads `1 year -2.5 days`, `3h ago`, `1 day 10:20:30` or a bare number of seconds.
pub fn parse(text: &str) -> Option<IntervalMonthDayNano> {
    let text = text.trim();
    let mut rest = text.strip_prefix('@').unwrap_or(text).trim_start();
    let mut total = None;
    while !rest.is_empty() {
        if rest.eq_ignore_ascii_case("ago") {
            return WideInterval::times(total?, -1)?.narrow();
        }
        let sign = if rest.starts_with('-') { -1 } else { 1 };
        rest = rest.strip_prefix('-').unwrap_or(rest);
        let count: i64 = run_of(&mut rest, char::is_ascii_digit).parse().ok()?;
        let term = if let Some(clock) = rest.strip_prefix(':') {
            rest = "";
            WideInterval::new(0, 0, clock_micros(count, clock)?)
        } else {
            let fraction = match rest.strip_prefix('.') {
                Some(after) => {
                    rest = after;
                    format!("0.{}", run_of(&mut rest, char::is_ascii_digit))
                        .parse()
                        .ok()?
                }
                None => 0.0,
            };
            rest = rest.trim_start();
            let unit = match run_of(&mut rest, char::is_ascii_alphabetic) {
                "" if total.is_none() && rest.is_empty() => Unit::Second,
                name => Unit::find(name)?,
            };
            let step = unit.length()?;
            WideInterval::of(step)
                .times(count)?
                .plus(fraction_of(step, fraction))?
        };
        total = Some(term.times(sign)?.plus(total.unwrap_or_default())?);
        rest = rest.trim_start();
    }
    total?.narrow()
}

/// Takes the leading characters that pass `test` off `text`.
pub(super) fn run_of<'a>(text: &mut &'a str, test: fn(&char) -> bool) -> &'a str {
    let (run, rest) = text.split_at(text.find(|c| !test(&c)).unwrap_or(text.len()));
    *text = rest;
    run
}

/// The length of `hours`, and of the `20:30.5` after their colon.
fn clock_micros(hours: i64, text: &str) -> Option<i64> {
    let (minutes, seconds) = text.split_once(':').unwrap_or((text, ""));
    let (seconds, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    let digits = [minutes, seconds, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let sixtieths = |digits: &str| match digits.len() {
        0 => Some(0),
        1 | 2 => digits.parse::<i64>().ok().filter(|count| *count < 60),
        _ => None,
    };
    let micros: i64 = format!("{fraction:0<6.6}").parse().ok()?;
    let rest = sixtieths(minutes)? * MICROS_PER_MINUTE + sixtieths(seconds)? * MICROS_PER_SECOND;
    hours
        .checked_mul(MICROS_PER_HOUR)?
        .checked_add(rest + micros)
}

/// A fraction of a unit, in the next smaller fields.
fn fraction_of(step: Step, fraction: f64) -> WideInterval {
    let in_days = |days: f64| {
        let micros = (days.fract() * MICROS_PER_DAY as f64).round();
        WideInterval::new(0, days as i64, micros as i64)
    };
    match step {
        Step::Micros(1) => WideInterval::default(),
        Step::Micros(micros) => WideInterval::new(0, 0, (fraction * micros as f64).round() as i64),
        Step::Days(days) => in_days(fraction * days as f64),
        Step::Months(1) => in_days(fraction * 30.0),
        Step::Months(3) => {
            let months = fraction * 3.0;
            WideInterval::new(months as i64, (months.fract() * 30.0).round() as i64, 0)
        }
        Step::Months(months) => WideInterval::new((fraction * months as f64).round() as i64, 0, 0),
    }
}

/// `1 year 2 months -3 days 04:05:06.7`, without the fields that are zero.
pub fn format(interval: IntervalMonthDayNano) -> String {
    let wide = WideInterval::from(interval);
    let (months, days, micros) = (wide.months, wide.days, wide.micros);
    let mut text = String::new();
    for (count, unit) in [(months / 12, "year"), (months % 12, "month"), (days, "day")] {
        if count != 0 {
            let plural = if count.abs() == 1 { "" } else { "s" };
            let _ = write!(text, "{count} {unit}{plural} ");
        }
    }
    if micros == 0 && !text.is_empty() {
        text.pop();
        return text;
    }
    let (sign, micros) = (if micros < 0 { "-" } else { "" }, micros.abs());
    let (seconds, fraction) = (micros / MICROS_PER_SECOND, micros % MICROS_PER_SECOND);
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    let _ = write!(text, "{sign}{hours:02}:{minutes:02}:{:02}", seconds % 60);
    if fraction != 0 {
        text.push_str(format!(".{fraction:06}").trim_end_matches('0'));
    }
    text
}

/// `INTERVAL count UNIT`.
pub(super) fn literal(args: Vec<Typed>) -> Result<Expr> {
    let [count, unit] = take(args, "interval")?;
    counted(UnitArg::new(unit)?, count)
}

/// A function such as `to_days(count)`.
pub(super) fn to(unit: Unit, args: Vec<Typed>) -> Result<Expr> {
    let usage = format!("to_{}s(count)", unit.name());
    let data_type = match unit {
        Unit::Second | Unit::Millisecond => DataType::Float64,
        _ => DataType::Int64,
    };
    let expr = bind(args, &usage, std::slice::from_ref(&data_type), 0)?.remove(0);
    counted(UnitArg::Constant(unit), Typed { expr, data_type })
}

/// `count` units. Only seconds and milliseconds keep the fraction of a count.
pub(super) fn counted(unit: UnitArg, count: Typed) -> Result<Expr> {
    let exact = count.value_type().is_integer();
    if !count.value_type().is_numeric() && !is_open(&count) {
        let found = types::name(count.value_type());
        return plan_err!("an interval needs a number of units, not {found}");
    }
    let args = match exact {
        true => vec![convert(count, &DataType::Int64)],
        false => vec![convert(count, &DataType::Float64)],
    };
    Ok(unit.call("interval", INTERVAL, args, move |unit, row| {
        let step = unit
            .length()
            .ok_or_else(|| exec_datafusion_err!("{} is not a unit for an interval", unit.name()))?;
        cell(match step {
            _ if exact => WideInterval::of(step).times(row.int(0)),
            Step::Micros(micros @ (1000 | MICROS_PER_SECOND)) => {
                whole((row.double(0) * micros as f64).round())
                    .map(|micros| WideInterval::new(0, 0, micros))
            }
            _ => whole(row.double(0)).and_then(|count| WideInterval::of(step).times(count)),
        })
    }))
}

/// The same length, with less than a day of time and fewer than 30 days.
pub(super) fn normalized(args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, "normalized_interval(interval)")?;
    let kernel = Kernel::rows("normalized_interval", INTERVAL, |row| {
        let span = WideInterval::from(row.interval(0));
        let days = span.days + span.micros.div_euclid(MICROS_PER_DAY);
        cell(Some(WideInterval::new(
            span.months + days.div_euclid(30),
            days.rem_euclid(30),
            span.micros.rem_euclid(MICROS_PER_DAY),
        )))
    });
    Ok(kernel.call([operand::interval(value)?.expr]))
}
