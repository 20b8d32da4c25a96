//! Dates and times from numbers, and from the clock.

use datafusion::arrow::datatypes::DataType::{Date32, Float64, Int64};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::functions::datetime::expr_fn as datetime;
use datafusion::logical_expr::{Operator, cast};

use super::civil::{self, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE};
use super::interval::whole;
use super::operand::{self, in_range, micros};
use super::zone::Zone;
use super::{arithmetic, part};
use crate::sql::functions::prelude::*;
use crate::sql::functions::record;

/// The start of the query.
pub(super) fn now_as(data_type: DataType) -> Typed {
    let now = cast(datetime::now(), TIMESTAMP);
    Typed::of(cast(now, data_type.clone()), data_type)
}

pub(super) fn current(data_type: DataType, args: Vec<Typed>) -> Result<Expr> {
    let [] = take(args, "a function for the current date or time")?;
    Ok(now_as(data_type).expr)
}

pub(super) fn now(args: Vec<Typed>) -> Result<Expr> {
    current(micros(true), args)
}

pub(super) fn local_now(args: Vec<Typed>) -> Result<Expr> {
    current(TIMESTAMP, args)
}

pub(super) fn current_time(_: Vec<Typed>) -> Result<Expr> {
    unsupported_err!(
        "current_time has the type TIME WITH TIME ZONE, which is not supported; use localtime"
    )
}

pub(super) fn ago(args: Vec<Typed>) -> Result<Expr> {
    let [span] = take(args, "ago(interval)")?;
    let span = operand::interval(span)?;
    arithmetic::apply(Operator::Minus, now_as(micros(true)), span)
}

pub(super) fn date(args: Vec<Typed>) -> Result<Expr> {
    const USAGE: &str = "make_date(year, month, day)";
    if let [one] = &args[..] {
        let DataType::Struct(fields) = &one.data_type else {
            let days = bind(args, "make_date(days)", &[DataType::Int32], 0)?.remove(0);
            return Ok(cast(days, Date32));
        };
        let parts = ["year", "month", "day"].into_iter().filter_map(|name| {
            let field = &fields[record::field_index(fields, name)?];
            let value = get_field(one.expr.clone(), field.name().as_str());
            Some(Typed::of(value, field.data_type().clone()))
        });
        return date(take::<3>(parts.collect(), USAGE)?.into());
    }
    let kernel = Kernel::rows("make_date", Date32, |row| Ok(days_of(row)?.into()));
    kernel.bind(args, USAGE, &[Int64, Int64, Int64], 0)
}

pub(super) fn time(args: Vec<Typed>) -> Result<Expr> {
    let usage = "make_time(hour, minute, seconds)";
    let kernel = Kernel::rows("make_time", TIME, |row| Ok(micros_of(row, 0)?.into()));
    kernel.bind(args, usage, &[Int64, Int64, Float64], 0)
}

pub(super) fn timestamp(args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 {
        return part::from_epoch(args, 1, TIMESTAMP);
    }
    let usage = "make_timestamp(year, month, day, hour, minute, seconds)";
    let parameters = [Int64, Int64, Int64, Int64, Int64, Float64];
    let args = bind(args, usage, &parameters, 0)?;
    let kernel = Kernel::rows("make_timestamp", TIMESTAMP, |row| {
        Ok(in_range(civil::join(days_of(row)?, micros_of(row, 3)?), "timestamp")?.into())
    });
    Ok(kernel.call(args))
}

/// Unlike in `make_timestamp`, a field that is too large carries into the next.
pub(super) fn timestamptz(args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 {
        return part::from_epoch(args, 1, micros(true));
    }
    let usage = "make_timestamptz(year, month, day, hour, minute, seconds[, zone])";
    let parameters = [Int64, Int64, Int64, Int64, Int64, Float64, TEXT];
    let args = bind(args, usage, &parameters, 1)?;
    let kernel = Kernel::rows("make_timestamptz", micros(true), |row| {
        let zone = match row.len() {
            7 => Zone::named(row.text(6))?,
            _ => Zone::Fixed(0),
        };
        let field = |arg: usize| i32::try_from(row.int(arg)).ok().map(i64::from);
        let time = || {
            let days = civil::month_start(field(0)? * 12 + field(1)? - 1) + field(2)? - 1;
            let clock = field(3)? * MICROS_PER_HOUR + field(4)? * MICROS_PER_MINUTE;
            let clock = clock.checked_add(whole((row.double(5) * 1e6).round())?)?;
            zone.to_utc(civil::join(days, clock)?)
        };
        Ok(in_range(time(), "timestamp")?.into())
    });
    Ok(kernel.call(args))
}

/// From seconds since 1970.
pub(super) fn to_timestamp(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("to_timestamp", micros(true), |row| {
        Ok(in_range(whole((row.double(0) * 1e6).round_ties_even()), "timestamp")?.into())
    });
    kernel.bind(args, "to_timestamp(seconds)", &[Float64], 0)
}

/// The date in the first three arguments.
#[inline]
fn days_of(row: &Row) -> Result<i64> {
    let (year, month, day) = (row.int(0), row.int(1), row.int(2));
    civil::checked_days(year, month, day)
        .ok_or_else(|| exec_datafusion_err!("there is no date {year}-{month:02}-{day:02}"))
}

/// The time in the three arguments from `first` on. It may be 24:00, or in a leap second.
fn micros_of(row: &Row, first: usize) -> Result<i64> {
    let (hour, minute, seconds) = (row.int(first), row.int(first + 1), row.double(first + 2));
    if (0..=24).contains(&hour) && (0..60).contains(&minute) && (0.0..61.0).contains(&seconds) {
        let fraction = (seconds.fract() * 1e6).round() as i64;
        let micros = ((hour * 60 + minute) * 60 + seconds as i64) * 1_000_000 + fraction;
        if hour < 24 || micros == MICROS_PER_DAY {
            return Ok(micros);
        }
    }
    exec_err!("there is no time {hour:02}:{minute:02}:{seconds:02}")
}
