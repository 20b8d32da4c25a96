//! `date_part`, and the functions that are named after a part.

use super::civil::{self, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::fast_path::{once_per_day, part_of_day};
use super::interval::WideInterval;
use super::operand::{Kind, has_nanos, in_micros, in_range, instant, precise_instant, temporal};
use super::unit::{Step, Unit, UnitArg};
use crate::sql::functions::named_results;
use crate::sql::functions::prelude::*;

const JULIAN_DAY_OF_1970: i64 = 2_440_588;

pub(super) fn date_part(args: Vec<Typed>) -> Result<Expr> {
    let [unit, value] = take(args, "date_part(part, timestamp)")?;
    if unit.data_type.is_nested() {
        let Some(names) = constant::texts(&unit, "the list of parts")? else {
            return Ok(Expr::default());
        };
        let parts = names
            .iter()
            .map(|name| extract(Unit::parse(name)?, value.clone()));
        let parts = parts.collect::<Result<_>>()?;
        return named_results::record(&names, parts, value.expr);
    }
    match UnitArg::new(unit)? {
        UnitArg::Constant(unit) => Ok(extract(unit, value)?.expr),
        varying => {
            let (kind, value) = temporal(value)?;
            let name = format!("date_part_of_{kind:?}");
            let run = move |unit: Unit, row: &Row| {
                Ok(match part(unit, kind, 1, row)? {
                    Cell::Int(whole) => Cell::Double(whole as f64),
                    other => other,
                })
            };
            Ok(varying.call(&name, DataType::Float64, vec![value.expr], run))
        }
    }
}

/// A function such as `year(x)`.
pub(super) fn named(unit: Unit, args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, &format!("{}(timestamp)", unit.name()))?;
    Ok(extract(unit, value)?.expr)
}

fn extract(unit: Unit, value: Typed) -> Result<Typed> {
    // A part of the day cuts nanoseconds off, where the others round them.
    let (kind, (value, ticks)) = if has_nanos(&value) && of_time(unit, 0).is_some() {
        (Kind::Instant, precise_instant(value)?)
    } else {
        let (kind, value) = temporal(value)?;
        (kind, (value, 1))
    };
    let data_type = match unit {
        Unit::Epoch | Unit::Julian => DataType::Float64,
        _ => DataType::Int64,
    };
    let kernel = Kernel::rows(unit.name(), data_type.clone(), move |row| {
        part(unit, kind, ticks, row)
    });
    let kernel = match (unit, unit.length()) {
        (Unit::Hour | Unit::Minute | Unit::Second, Some(Step::Micros(micros))) => {
            part_of_day(kernel, micros)
        }
        _ if unit == Unit::Julian || of_time(unit, 0).is_some() => kernel,
        _ => once_per_day(kernel),
    };
    let kernel = kernel.with_id(FunctionId::Extract(unit));
    Ok(Typed::of(kernel.call([value.expr]), data_type))
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn part(unit: Unit, kind: Kind, ticks: i64, row: &Row) -> Result<Cell<'static>> {
    let found = match kind {
        Kind::Instant if !civil::is_finite(row.int(0)) => Some(Cell::Null),
        Kind::Instant => of_instant(unit, in_micros(row.int(0), ticks)),
        Kind::Time => of_time(unit, row.int(0)),
        Kind::Interval => of_interval(unit, row.interval(0).into()),
    };
    found.ok_or_else(|| match kind {
        Kind::Time => exec_datafusion_err!("a time has no part '{}'", unit.name()),
        _ => exec_datafusion_err!("an interval has no part '{}'", unit.name()),
    })
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn of_instant(unit: Unit, time: i64) -> Option<Cell<'static>> {
    let (days, since_midnight) = civil::split(time);
    let year = || civil::from_days(days).0;
    // The first century runs from 1 to 100, and the one before it is -1.
    let ordinal = |years: i64| match year() {
        year @ 1.. => (year - 1) / years + 1,
        year => year / years - 1,
    };
    Some(Cell::Int(match unit {
        Unit::Day => civil::from_days(days).2.into(),
        Unit::Week => civil::iso_week(days).1,
        Unit::Month => civil::from_days(days).1.into(),
        Unit::Quarter => civil::from_days(days).1.div_ceil(3).into(),
        Unit::Year => year(),
        Unit::Decade => year() / 10,
        Unit::Century => ordinal(100),
        Unit::Millennium => ordinal(1000),
        Unit::DayOfWeek => (civil::weekday(days) + 1) % 7,
        Unit::IsoDayOfWeek => civil::weekday(days) + 1,
        Unit::DayOfYear => civil::day_of_year(days),
        Unit::IsoYear => civil::iso_week(days).0,
        Unit::YearWeek => match civil::iso_week(days) {
            (year @ 1.., week) => year * 100 + week,
            (year, week) => year * 100 - week,
        },
        Unit::Era => (year() > 0).into(),
        Unit::Epoch => return of_time(unit, time),
        Unit::Julian => {
            let fraction = since_midnight as f64 / MICROS_PER_DAY as f64;
            return Some(Cell::Double((days + JULIAN_DAY_OF_1970) as f64 + fraction));
        }
        _ => return of_time(unit, since_midnight),
    }))
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn of_time(unit: Unit, micros: i64) -> Option<Cell<'static>> {
    Some(Cell::Int(match unit {
        Unit::Microsecond => micros % MICROS_PER_MINUTE,
        Unit::Millisecond => micros % MICROS_PER_MINUTE / 1000,
        Unit::Second => micros % MICROS_PER_MINUTE / MICROS_PER_SECOND,
        Unit::Minute => micros % MICROS_PER_HOUR / MICROS_PER_MINUTE,
        Unit::Hour => micros / MICROS_PER_HOUR,
        Unit::Offset => 0,
        Unit::Epoch => return Some(Cell::Double(micros as f64 / 1e6)),
        _ => return None,
    }))
}

fn of_interval(unit: Unit, span: WideInterval) -> Option<Cell<'static>> {
    let (years, months) = (span.months / 12, span.months % 12);
    Some(Cell::Int(match unit {
        Unit::Day => span.days,
        Unit::Month => months,
        Unit::Quarter => months / 3 + 1,
        Unit::Year => years,
        Unit::Decade => years / 10,
        Unit::Century => years / 100,
        Unit::Millennium => years / 1000,
        // Here a year has 365.25 days.
        Unit::Epoch => {
            let seconds = (years * 365 + months * 30 + span.days) * 86_400 + years * 21_600;
            return Some(Cell::Double(seconds as f64 + span.micros as f64 / 1e6));
        }
        Unit::Offset => return None,
        _ => return of_time(unit, span.micros),
    }))
}

/// `epoch_ms` also turns a number back into a timestamp.
pub(super) fn epoch_ms(args: Vec<Typed>) -> Result<Expr> {
    match &args[..] {
        [count] if count.value_type().is_numeric() => from_epoch(args, 1000, TIMESTAMP),
        _ => to_epoch("epoch_ms", 1_000_000, args),
    }
}

/// The ticks since 1970, or since midnight, or in an interval whose months have 30 days.
pub(super) fn to_epoch(name: &str, nanos_per_tick: i128, args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, name)?;
    let (kind, value, nanos) = nanos_of(value)?;
    let kernel = Kernel::rows(name, DataType::Int64, move |row| {
        let Some(nanos) = nanos(row) else {
            return Ok(Cell::Null);
        };
        let ticks = match (kind, nanos_per_tick) {
            (Kind::Instant, 1_000_000) => (nanos + nanos.signum() * 500_000) / nanos_per_tick,
            (Kind::Instant, _) => nanos.div_euclid(nanos_per_tick),
            _ => nanos / nanos_per_tick,
        };
        Ok(in_range(i64::try_from(ticks).ok(), "count since 1970")?.into())
    });
    Ok(kernel.call([value]))
}

pub(super) fn nanosecond(args: Vec<Typed>) -> Result<Expr> {
    const MINUTE: i128 = 60_000_000_000;
    let [value] = take(args, "nanosecond(timestamp)")?;
    let (kind, value, nanos) = nanos_of(value)?;
    let kernel = Kernel::rows("nanosecond", DataType::Int64, move |row| {
        Ok(match kind {
            Kind::Interval => (row.interval(0).nanoseconds % MINUTE as i64).into(),
            _ => nanos(row)
                .map(|nanos| nanos.rem_euclid(MINUTE) as i64)
                .into(),
        })
    });
    Ok(kernel.call([value]))
}

type Nanos = fn(&Row) -> Option<i128>;

/// The argument, and how to read it as nanoseconds.
fn nanos_of(value: Typed) -> Result<(Kind, Expr, Nanos)> {
    fn ticks(row: &Row) -> Option<i128> {
        civil::is_finite(row.int(0)).then(|| row.int(0).into())
    }
    if has_nanos(&value) {
        return Ok((Kind::Instant, value.expr, ticks as Nanos));
    }
    let (kind, value) = temporal(value)?;
    let nanos: Nanos = match kind {
        Kind::Interval => |row| Some(WideInterval::from(row.interval(0)).total_micros() * 1000),
        _ => |row| Some(ticks(row)? * 1000),
    };
    Ok((kind, value.expr, nanos))
}

/// The timestamp of type `to` at a count since 1970, each of which is `ticks` of the type's own.
pub(super) fn from_epoch(args: Vec<Typed>, ticks: i64, to: DataType) -> Result<Expr> {
    let usage = "a timestamp from a count since 1970";
    let args = bind(args, usage, &[DataType::Int64], 0)?;
    let kernel = Kernel::rows(format!("from_epoch_{ticks}"), to, move |row| {
        Ok(in_range(row.int(0).checked_mul(ticks), "timestamp")?.into())
    });
    Ok(kernel.call(args))
}

pub(super) fn dayname(args: Vec<Typed>) -> Result<Expr> {
    of_day("dayname", TEXT, args, |days| civil::day_name(days).into())
}

pub(super) fn monthname(args: Vec<Typed>) -> Result<Expr> {
    of_day("monthname", TEXT, args, |days| {
        civil::month_name(days).into()
    })
}

/// Snowflake and BigQuery also take a unit.
pub(super) fn last_day(mut args: Vec<Typed>) -> Result<Expr> {
    let unit = if args.len() == 2 { args.pop() } else { None };
    let [value] = take(args, "last_day(date)")?;
    let unit = unit.map_or(Ok(UnitArg::Constant(Unit::Month)), UnitArg::new)?;
    let args = vec![instant(value)?.expr];
    let improve = |kernel, _| once_per_day(kernel);
    Ok(
        unit.call_with("last_day", DataType::Date32, args, improve, |unit, row| {
            let Some(Step::Months(months @ ..=12)) = unit.length() else {
                return exec_err!("last_day takes the unit month, quarter or year");
            };
            let month = civil::month_number(civil::split(row.int(0)).0);
            let next = civil::month_start((month.div_euclid(months) + 1) * months);
            Ok(civil::is_finite(row.int(0)).then_some(next - 1).into())
        }),
    )
}

pub(super) fn days_in_month(args: Vec<Typed>) -> Result<Expr> {
    of_day("days_in_month", DataType::Int64, args, |days| {
        civil::from_days(civil::month_end(days)).2.into()
    })
}

fn of_day(
    name: &str,
    returns: DataType,
    args: Vec<Typed>,
    run: fn(i64) -> Cell<'static>,
) -> Result<Expr> {
    let [value] = take(args, name)?;
    let kernel = Kernel::rows(name, returns, move |row| {
        let time = row.int(0);
        Ok(if civil::is_finite(time) {
            run(civil::split(time).0)
        } else {
            Cell::Null
        })
    });
    Ok(once_per_day(kernel).call([instant(value)?.expr]))
}

/// `isfinite` of a date or timestamp.
pub fn is_finite(value: Typed) -> Result<Expr> {
    let kernel = Kernel::rows("isfinite", DataType::Boolean, |row| {
        Ok(civil::is_finite(row.int(0)).into())
    });
    Ok(kernel.call([precise_instant(value)?.0.expr]))
}
