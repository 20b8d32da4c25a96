//! The start of the unit or bucket that holds a time.

use datafusion::logical_expr::interval_arithmetic::Interval;

use super::arithmetic::moved;
use super::civil::{self, MICROS_PER_DAY};
use super::fast_path;
use super::interval::{WideInterval, cell};
use super::operand::{self, Kind, in_range, instant, is_date};
use super::unit::{Step, Unit, UnitArg};
use super::zone::Zone;
use crate::sql::functions::prelude::*;

/// Buckets count from Monday, 3 January 2000, or from that month.
const ORIGIN: i64 = 10_959 * MICROS_PER_DAY;

pub(super) fn date_trunc(args: Vec<Typed>) -> Result<Expr> {
    let [unit, value] = take(args, "date_trunc(unit, timestamp)")?;
    let unit = UnitArg::new(unit)?;
    if Kind::of(&value) == Some(Kind::Interval) {
        let args = vec![convert(value, &INTERVAL)];
        return Ok(unit.call("date_trunc", INTERVAL, args, |unit, row| {
            let wide = WideInterval::from(row.interval(0));
            let (months, days, micros) = (wide.months, wide.days, wide.micros);
            cell(Some(match unit.step()? {
                Step::Micros(step) => WideInterval::new(months, days, micros - micros % step),
                Step::Days(step) => WideInterval::new(months, days - days % step, 0),
                Step::Months(step) => WideInterval::new(months - months % step, 0, 0),
            }))
        }));
    }
    let time = instant(value)?;
    if let UnitArg::Constant(unit) = unit
        && unit != Unit::IsoYear
    {
        return Ok(to_step(unit, unit.step()?, time));
    }
    let args = vec![time.expr];
    Ok(unit.call("date_trunc", time.data_type, args, |unit, row| {
        let time = row.int(0);
        let start = if unit == Unit::IsoYear && civil::is_finite(time) {
            let (year, _) = civil::iso_week(civil::split(time).0);
            civil::join(civil::iso_year_start(year), 0)
        } else {
            floor(unit.step()?, time)
        };
        Ok(in_range(start, "timestamp")?.into())
    }))
}

/// The usual case, in which a comparison with the result prunes.
fn to_step(unit: Unit, step: Step, time: Typed) -> Expr {
    let name = format!("date_trunc_{}", unit.name());
    let kernel = Kernel::rows(name, time.data_type, move |row| {
        Ok(in_range(floor(step, row.int(0)), "timestamp")?.into())
    });
    // The range is empty for a time at which no unit starts.
    let times_giving = move |_: &DataType, start: &ScalarValue| {
        let ScalarValue::TimestampMicrosecond(Some(start), zone) = start else {
            return None;
        };
        let scalar = |time: i64| ScalarValue::TimestampMicrosecond(Some(time), zone.clone());
        let first_from = |time: i64| ceil(step, time).map(scalar);
        Interval::try_new(first_from(*start)?, first_from(start.checked_add(1)?)?).ok()
    };
    let kernel = fast_path::truncation(kernel, step).with_id(FunctionId::Truncate(unit));
    kernel.with_preimage(times_giving).call([time.expr])
}

#[inline]
fn floor(step: Step, time: i64) -> Option<i64> {
    if !civil::is_finite(time) {
        return Some(time);
    }
    let (day, _) = civil::split(time);
    let start = match step {
        Step::Micros(micros) => return time.checked_sub(time.rem_euclid(micros)),
        Step::Days(1) => day,
        Step::Months(1) => day + 1 - i64::from(civil::from_days(day).2),
        Step::Days(days) => day - civil::weekday(day) % days,
        Step::Months(months @ ..=12) => {
            civil::month_start(civil::month_number(day).div_euclid(months) * months)
        }
        // Decades and centuries are cut towards the year 0.
        Step::Months(months) => civil::month_start(civil::from_days(day).0 * 12 / months * months),
    };
    civil::join(start, 0)
}

/// The first start of a unit at or after `time`, where each unit has one range of times.
fn ceil(step: Step, time: i64) -> Option<i64> {
    let longest = match step {
        Step::Micros(micros) => micros,
        Step::Days(days) => days * MICROS_PER_DAY,
        Step::Months(months @ ..=12) => months * 31 * MICROS_PER_DAY,
        Step::Months(_) => return None,
    };
    let before = time.checked_sub(1).filter(|_| civil::is_finite(time))?;
    floor(step, floor(step, before)?.checked_add(longest)?)
}

/// What the third argument of `time_bucket` is.
#[derive(Debug, Clone, Copy)]
enum Anchor {
    Default,
    Origin,
    Offset,
    Zone,
}

pub(super) fn time_bucket(mut args: Vec<Typed>) -> Result<Expr> {
    let third = if args.len() == 3 { args.pop() } else { None };
    let [width, value] = take(args, "time_bucket(width, timestamp)")?;
    let of_day = Kind::of(&value) == Some(Kind::Time);
    let mut as_date = is_date(&value);
    let value = if of_day {
        value.cast(&TIME)
    } else {
        instant(value)?
    };
    let mut returns = value.data_type;
    let mut args = vec![operand::interval(width)?.expr, value.expr];
    let mut anchor = Anchor::Default;
    if let Some(third) = third {
        let (found, to) = match Kind::of(&third) {
            Some(Kind::Interval) => (Anchor::Offset, INTERVAL),
            None if third.value_type().is_string() && is_zoned(&returns) => (Anchor::Zone, TEXT),
            Some(Kind::Instant) if !of_day => {
                as_date &= is_date(&third);
                returns = operand::micros(is_zoned(&returns) || is_zoned(third.value_type()));
                (Anchor::Origin, returns.clone())
            }
            Some(Kind::Time) if of_day => (Anchor::Origin, TIME),
            None if operand::is_open(&third) => (Anchor::Origin, returns.clone()),
            _ => {
                return plan_err!(
                    "the third argument of time_bucket is an origin, an offset or a time zone"
                );
            }
        };
        anchor = found;
        args.push(convert(third, &to));
    }
    let zoned = is_zoned(&returns);
    let name = format!("time_bucket_{anchor:?}");
    let kernel = Kernel::rows(name, returns.clone(), move |row| {
        let start = in_range(bucket(row, width_of(row)?, anchor, zoned)?, "timestamp")?;
        Ok(if of_day {
            start.rem_euclid(MICROS_PER_DAY)
        } else {
            start
        }
        .into())
    });
    let start = Typed::of(kernel.call(args), returns);
    Ok(if as_date {
        convert(start, &DataType::Date32)
    } else {
        start.expr
    })
}

fn width_of(row: &Row) -> Result<Step> {
    let span = WideInterval::from(row.interval(0));
    match (span.months, span.days, span.micros) {
        (1.., 0, 0) => Ok(Step::Months(span.months)),
        (0, 1.., 0) => Ok(Step::Days(span.days)),
        (0, ..) if span.total_micros() > 0 => {
            in_range(span.total_micros().try_into().ok(), "width").map(Step::Micros)
        }
        _ => exec_err!(
            "the width of a bucket must be positive, and have no days or time if it has months"
        ),
    }
}

fn bucket(row: &Row, width: Step, anchor: Anchor, zoned: bool) -> Result<Option<i64>> {
    let time = row.int(1);
    if !civil::is_finite(time) {
        return Ok(Some(time));
    }
    Ok(match anchor {
        Anchor::Default => bucket_start(width, time, ORIGIN),
        Anchor::Origin => bucket_start(width, time, row.int(2)),
        Anchor::Offset => {
            let offset = WideInterval::from(row.interval(2));
            let earlier = offset.times(-1).and_then(|back| moved(time, back, zoned));
            let start = earlier.and_then(|time| bucket_start(width, time, ORIGIN));
            start.and_then(|start| moved(start, offset, zoned))
        }
        // Days and months follow the zone's clocks, and hours do not.
        Anchor::Zone => {
            let zone = Zone::named(row.text(2))?;
            if let Step::Micros(_) = width {
                zone.to_utc(ORIGIN)
                    .and_then(|origin| bucket_start(width, time, origin))
            } else {
                let start = zone
                    .to_local(time)
                    .and_then(|time| bucket_start(width, time, ORIGIN));
                start.and_then(|start| zone.to_utc(start))
            }
        }
    })
}

fn bucket_start(width: Step, time: i64, origin: i64) -> Option<i64> {
    let micros = match width {
        Step::Micros(micros) => micros,
        Step::Days(days) => days.checked_mul(MICROS_PER_DAY)?,
        Step::Months(months) => {
            let [month, first] =
                [time, origin].map(|time| civil::month_number(civil::split(time).0));
            let start = civil::month_start(month - (month - first).rem_euclid(months));
            return civil::join(start, 0);
        }
    };
    time.checked_sub(time.checked_sub(origin)?.rem_euclid(micros))
}
