//! Date functions that count in calendar units. They work in microseconds, so year 9999 fits.

use std::sync::Arc;

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime};
use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::{DataType, Int64Type, TimeUnit, TimestampMicrosecondType};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::functions::datetime::expr_fn::{now, to_local_time};
use datafusion::logical_expr::interval_arithmetic::Interval;
use datafusion::logical_expr::{Expr, Operator, cast, lit};

use super::cast::convert;
use super::kernel::Kernel;
use super::{Typed, arithmetic, take};
use crate::sql::types::{self, INTERVAL, TIMESTAMP, is_instant, is_zoned};

pub(super) const MICROS_PER_DAY: i64 = 86_400_000_000;

#[derive(Debug, Clone, Copy)]
pub(in crate::sql) enum Unit {
    Micros(i64),
    Days(i32),
    Months(i32),
}

impl Unit {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name.to_lowercase().as_str() {
            "microsecond" | "microseconds" | "us" => Self::Micros(1),
            "millisecond" | "milliseconds" | "ms" => Self::Micros(1000),
            "second" | "seconds" | "sec" | "s" => Self::Micros(1_000_000),
            "minute" | "minutes" | "min" | "m" => Self::Micros(60_000_000),
            "hour" | "hours" | "hr" | "h" => Self::Micros(3_600_000_000),
            "day" | "days" | "d" => Self::Days(1),
            "week" | "weeks" | "w" => Self::Days(7),
            "month" | "months" | "mon" => Self::Months(1),
            "quarter" | "quarters" => Self::Months(3),
            "year" | "years" | "yr" | "y" => Self::Months(12),
            "decade" | "decades" => Self::Months(120),
            _ => {
                return plan_err!(
                    "'{name}' is not a unit of time; use year, quarter, month, week, day, hour, \
                     minute, second, millisecond or microsecond"
                );
            }
        })
    }

    fn of(arg: &Typed) -> Result<Self> {
        match arg.text_literal() {
            Some(name) => Self::parse(name),
            None => plan_err!("the unit of time must be a constant such as 'day'"),
        }
    }

    fn interval(self) -> ScalarValue {
        match self {
            Self::Micros(micros) => ScalarValue::new_interval_mdn(0, 0, micros * 1000),
            Self::Days(days) => ScalarValue::new_interval_mdn(0, days, 0),
            Self::Months(months) => ScalarValue::new_interval_mdn(months, 0, 0),
        }
    }

    /// The start of the unit that holds `time`.
    fn floor(self, time: i64) -> Option<i64> {
        match self {
            Self::Micros(micros) => time.checked_sub(time.rem_euclid(micros)),
            Self::Days(days) => {
                // Weeks start on Monday, three days before 1970 did.
                let day = time.div_euclid(MICROS_PER_DAY);
                (day - (day + 3).rem_euclid(days.into())).checked_mul(MICROS_PER_DAY)
            }
            Self::Months(months) => {
                let month = month_number(time)?.div_euclid(months) * months;
                let first = NaiveDate::from_ymd_opt(
                    month.div_euclid(12),
                    month.rem_euclid(12) as u32 + 1,
                    1,
                )?;
                Some(first.and_time(NaiveTime::MIN).and_utc().timestamp_micros())
            }
        }
    }

    /// The first start of a unit at or after `time`.
    fn ceil(self, time: i64) -> Option<i64> {
        let longest = match self {
            Self::Micros(micros) => micros,
            Self::Days(days) => i64::from(days) * MICROS_PER_DAY,
            Self::Months(months) => i64::from(months) * 31 * MICROS_PER_DAY,
        };
        self.floor(self.floor(time.checked_sub(1)?)?.checked_add(longest)?)
    }

    /// The boundaries crossed from `start` to `end`; for weeks, the whole runs of seven days.
    fn between(self, start: i64, end: i64) -> Option<i64> {
        match self {
            Self::Micros(micros) => end.div_euclid(micros).checked_sub(start.div_euclid(micros)),
            Self::Days(days) => {
                Some(Self::Micros(MICROS_PER_DAY).between(start, end)? / i64::from(days))
            }
            Self::Months(months) => Some(
                (month_number(end)?.div_euclid(months) - month_number(start)?.div_euclid(months))
                    .into(),
            ),
        }
    }
}

fn month_number(time: i64) -> Option<i32> {
    DateTime::from_timestamp_micros(time).map(|time| time.year() * 12 + time.month0() as i32)
}

fn out_of_range(time: i64) -> ArrowError {
    ArrowError::ComputeError(format!("the timestamp {time} is out of range"))
}

/// An argument as a microsecond timestamp, with a zone if it had one.
fn instant(arg: Typed) -> Result<Typed> {
    let from = arg.value_type();
    if !is_instant(from) && !from.is_string() && !from.is_null() {
        return plan_err!("expected a date or a timestamp, found {from}");
    }
    let data_type = types::timestamp(TimeUnit::Microsecond, is_zoned(from));
    Ok(Typed {
        expr: convert(arg, &data_type),
        data_type,
    })
}

pub(super) fn date_trunc(args: Vec<Typed>) -> Result<Expr> {
    let [unit, time] = take(args, "date_trunc(unit, timestamp)")?;
    let (unit, time) = (Unit::of(&unit)?, instant(time)?);
    let kernel = Kernel::over_arrays(
        format!("date_trunc_{unit:?}"),
        time.data_type,
        move |args| {
            let times = args[0].as_primitive::<TimestampMicrosecondType>();
            let starts = times.try_unary::<_, TimestampMicrosecondType, _>(|time| {
                unit.floor(time).ok_or_else(|| out_of_range(time))
            })?;
            Ok(Arc::new(starts.with_data_type(times.data_type().clone())))
        },
    );
    // The range is empty for a time at which no unit starts.
    let times_giving = move |_: &DataType, start: &ScalarValue| {
        let ScalarValue::TimestampMicrosecond(Some(start), zone) = start else {
            return None;
        };
        let first_from = |time| {
            Some(ScalarValue::TimestampMicrosecond(
                Some(unit.ceil(time)?),
                zone.clone(),
            ))
        };
        Interval::try_new(first_from(*start)?, first_from(start.checked_add(1)?)?).ok()
    };
    Ok(kernel.with_preimage(times_giving).call([time.expr]))
}

pub(super) fn date_diff(args: Vec<Typed>) -> Result<Expr> {
    let [unit, start, end] = take(args, "date_diff(unit, start, end)")?;
    let unit = Unit::of(&unit)?;
    let kernel = Kernel::over_arrays(
        format!("date_diff_{unit:?}"),
        DataType::Int64,
        move |args| {
            let [start, end] =
                [0, 1].map(|index| args[index].as_primitive::<TimestampMicrosecondType>());
            let between = |start, end| unit.between(start, end).ok_or_else(|| out_of_range(end));
            Ok(Arc::new(try_binary::<_, _, _, Int64Type>(
                start, end, between,
            )?))
        },
    );
    Ok(kernel.call([instant(start)?.expr, instant(end)?.expr]))
}

/// DuckDB lacks this, but dbt's documentation and other warehouses have it.
pub(super) fn dateadd(args: Vec<Typed>) -> Result<Expr> {
    let [unit, count, time] = take(args, "dateadd(unit, count, timestamp)")?;
    let step = arithmetic::repeat(lit(Unit::of(&unit)?.interval()), count)?;
    let time = if is_instant(time.value_type()) {
        time
    } else {
        instant(time)?
    };
    arithmetic::shift(
        time,
        Operator::Plus,
        Typed {
            expr: step,
            data_type: INTERVAL,
        },
    )
}

pub(super) fn local_timestamp(args: Vec<Typed>) -> Result<Expr> {
    let [] = take(args, "localtimestamp")?;
    Ok(cast(now(), TIMESTAMP))
}

/// `AT TIME ZONE`: an instant as the zone's clocks show it, or the instant at which they show a time.
pub(super) fn timezone(args: Vec<Typed>) -> Result<Expr> {
    let [zone, time] = take(args, "timezone(zone, timestamp)")?;
    let Some(zone) = zone
        .text_literal()
        .filter(|zone| zone.parse::<chrono_tz::Tz>().is_ok())
    else {
        return plan_err!(
            "{} is not the name of a time zone, such as 'Europe/Paris'",
            zone.expr.human_display()
        );
    };
    let time = instant(time)?;
    let local = cast(
        time.expr,
        DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())),
    );
    if is_zoned(&time.data_type) {
        return Ok(to_local_time(vec![local]));
    }
    Ok(cast(local, types::timestamp(TimeUnit::Microsecond, true)))
}
