//! Arguments as the few types that the kernels of this folder work in.

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::DataFusionError;

use crate::sql::functions::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// A date or a timestamp.
    Instant,
    Time,
    Interval,
}

impl Kind {
    pub fn of(arg: &Typed) -> Option<Self> {
        match arg.value_type() {
            DataType::Time32(_) | DataType::Time64(_) => Some(Self::Time),
            DataType::Interval(_) | DataType::Duration(_) => Some(Self::Interval),
            found => is_instant(found).then_some(Self::Instant),
        }
    }
}

pub(super) fn micros(zoned: bool) -> DataType {
    types::timestamp(TimeUnit::Microsecond, zoned)
}

pub(super) fn is_date(arg: &Typed) -> bool {
    matches!(arg.value_type(), DataType::Date32 | DataType::Date64)
}

pub(super) fn has_nanos(arg: &Typed) -> bool {
    matches!(
        arg.value_type(),
        DataType::Timestamp(TimeUnit::Nanosecond, _)
    )
}

/// Whether the argument takes whichever type is asked of it.
pub(super) fn is_open(arg: &Typed) -> bool {
    arg.value_type().is_string() || arg.value_type().is_null()
}

/// A microsecond timestamp, with a zone if the argument had one.
pub(super) fn instant(arg: Typed) -> Result<Typed> {
    if !is_instant(arg.value_type()) && !is_open(&arg) {
        let found = types::name(arg.value_type());
        return plan_err!("expected a date or a timestamp, found {found}");
    }
    let to = micros(is_zoned(arg.value_type()));
    Ok(arg.cast(&to))
}

/// Like [`instant`], but nanoseconds stay. Also gives the ticks that make a microsecond.
pub(super) fn precise_instant(arg: Typed) -> Result<(Typed, i64)> {
    if has_nanos(&arg) {
        let to = types::timestamp(TimeUnit::Nanosecond, is_zoned(arg.value_type()));
        return Ok((arg.cast(&to), 1000));
    }
    Ok((instant(arg)?, 1))
}

/// The whole microseconds of a time from [`precise_instant`].
#[inline]
pub(super) fn in_micros(time: i64, ticks: i64) -> i64 {
    if ticks == 1 {
        time
    } else {
        time.div_euclid(1000)
    }
}

pub(super) fn interval(arg: Typed) -> Result<Typed> {
    if Kind::of(&arg) != Some(Kind::Interval) && !is_open(&arg) {
        let found = types::name(arg.value_type());
        return plan_err!("expected an interval such as `interval 1 day`, found {found}");
    }
    Ok(arg.cast(&INTERVAL))
}

/// An instant, a time or an interval, whichever the argument is.
pub(super) fn temporal(arg: Typed) -> Result<(Kind, Typed)> {
    Ok(match Kind::of(&arg) {
        Some(Kind::Time) => (Kind::Time, arg.cast(&TIME)),
        Some(Kind::Interval) => (Kind::Interval, arg.cast(&INTERVAL)),
        _ => (Kind::Instant, instant(arg)?),
    })
}

/// The result of a computation that gives `None` on overflow.
#[inline]
pub(super) fn in_range<T>(result: Option<T>, what: &str) -> Result<T> {
    result.ok_or_else(|| out_of_range(what))
}

#[cold]
fn out_of_range(what: &str) -> DataFusionError {
    exec_datafusion_err!("the {what} is out of range")
}
