//! How far apart two times are: `date_diff`, `date_sub` and `age`.

use super::civil::{self, MICROS_PER_DAY};
use super::interval::{WideInterval, cell};
use super::operand::{Kind, in_range, instant};
use super::unit::{Step, Unit, UnitArg};
use super::{arithmetic, fast_path, make};
use crate::sql::functions::prelude::*;

pub(super) fn date_diff(args: Vec<Typed>) -> Result<Expr> {
    let improve = |kernel, unit: Unit| match unit.step() {
        Ok(step) => fast_path::difference(kernel, step),
        Err(_) => kernel,
    };
    counting("date_diff", args, improve, boundaries)
}

/// With two arguments, this is BigQuery's `date_sub(date, interval)`.
pub(super) fn date_sub(args: Vec<Typed>) -> Result<Expr> {
    match args.len() {
        2 => arithmetic::date_subtract(args),
        _ => counting("date_sub", args, |kernel, _| kernel, whole_units),
    }
}

fn counting(
    name: &str,
    args: Vec<Typed>,
    improve: fn(Kernel, Unit) -> Kernel,
    count: impl Fn(Unit, Step, i64, i64) -> Option<i64> + Send + Sync + 'static,
) -> Result<Expr> {
    let [unit, start, end] = take(args, &format!("{name}(unit, start, end)"))?;
    let of_day = [&start, &end]
        .iter()
        .all(|side| Kind::of(side) == Some(Kind::Time));
    let args = if of_day {
        vec![convert(start, &TIME), convert(end, &TIME)]
    } else {
        vec![instant(start)?.expr, instant(end)?.expr]
    };
    let unit = UnitArg::new(unit)?;
    Ok(
        unit.call_with(name, DataType::Int64, args, improve, move |unit, row| {
            let (step, start, end) = (unit.step()?, row.int(0), row.int(1));
            if of_day && !matches!(step, Step::Micros(_)) {
                return exec_err!("a time has no part '{}'", unit.name());
            }
            if !civil::is_finite(start) || !civil::is_finite(end) {
                return Ok(Cell::Null);
            }
            Ok(in_range(count(unit, step, start, end), "difference")?.into())
        }),
    )
}

/// The boundaries crossed from `start` to `end`; for weeks, the whole runs of seven days.
#[inline]
fn boundaries(unit: Unit, step: Step, start: i64, end: i64) -> Option<i64> {
    let (first, last) = (civil::split(start).0, civil::split(end).0);
    let across = |number: &dyn Fn(i64) -> i64| Some(number(last) - number(first));
    match step {
        Step::Micros(micros) => end.div_euclid(micros).checked_sub(start.div_euclid(micros)),
        Step::Days(1) => Some(last - first),
        Step::Days(days) => Some((last - first) / days),
        _ if unit == Unit::IsoYear => across(&|day| civil::iso_week(day).0),
        Step::Months(months @ ..12) => across(&|day| civil::month_number(day) / months),
        Step::Months(months) => across(&|day| civil::from_days(day).0 * 12 / months),
    }
}

/// The complete units from `start` to `end`. From 31 January to the end of February is a month.
fn whole_units(_: Unit, step: Step, start: i64, end: i64) -> Option<i64> {
    match step {
        Step::Micros(micros) => Some(end.checked_sub(start)? / micros),
        Step::Days(days) => Some(end.checked_sub(start)? / (days * MICROS_PER_DAY)),
        Step::Months(step) => {
            let (first, last) = (civil::split(start.min(end)), civil::split(start.max(end)));
            let months = civil::month_number(last.0) - civil::month_number(first.0);
            let short = (civil::add_months(first.0, months), first.1) > last;
            let count = (months - i64::from(short)) / step;
            Some(if start <= end { count } else { -count })
        }
    }
}

/// `age(end, start)`. Without the first argument, it counts to the start of today.
pub(super) fn age(mut args: Vec<Typed>) -> Result<Expr> {
    if args.len() == 1 {
        args.insert(0, make::now_as(DataType::Date32));
    }
    let [end, start] = take(args, "age(end, start)")?;
    let kernel = Kernel::rows("age", INTERVAL, |row| {
        let (end, start) = (row.int(0), row.int(1));
        if !civil::is_finite(start) || !civil::is_finite(end) {
            return Ok(Cell::Null);
        }
        let sign = if start <= end { 1 } else { -1 };
        cell(field_by_field(start.min(end), start.max(end)).times(sign))
    });
    Ok(kernel.call([instant(end)?.expr, instant(start)?.expr]))
}

/// A borrowed month is as long as the month of `start`.
fn field_by_field(start: i64, end: i64) -> WideInterval {
    let ((first, from), (last, to)) = (civil::split(start), civil::split(end));
    let day_of_month = |day: i64| i64::from(civil::from_days(day).2);
    let mut span = WideInterval::new(
        civil::month_number(last) - civil::month_number(first),
        day_of_month(last) - day_of_month(first) - i64::from(to < from),
        (to - from).rem_euclid(MICROS_PER_DAY),
    );
    if span.days < 0 {
        span.days += day_of_month(civil::month_end(first));
        span.months -= 1;
    }
    span
}
