//! Faster ways for the row-wise kernels of this folder to take a batch of finite timestamps.

use datafusion::arrow::array::{Int64Array, Scalar, TimestampMicrosecondArray};
use datafusion::arrow::compute::kernels::numeric::sub_wrapping;
use datafusion::arrow::compute::{max, min, take};
use datafusion::arrow::datatypes::{TimestampMicrosecondType, UInt32Type};
use datafusion::logical_expr::ColumnarValue;

use super::civil::{self, MICROS_PER_DAY, MICROS_PER_HOUR, MICROS_PER_MINUTE, MICROS_PER_SECOND};
use super::unit::Step;
use crate::sql::functions::kernel::Run;
use crate::sql::functions::prelude::*;

/// For a kernel that needs only the days of its timestamps. If one argument varies, over far fewer days
/// than it has rows, the kernel runs once for each day.
pub(super) fn once_per_day(kernel: Kernel) -> Kernel {
    kernel.with_fast_path(by_day)
}

fn by_day(args: &[ColumnarValue], run: &Run) -> Option<ArrayRef> {
    let mut args = args.to_vec();
    let varying = args
        .iter_mut()
        .filter(|it| matches!(it, ColumnarValue::Array(_)));
    let varying = varying.exactly_one().ok()?;
    let times = timestamps(varying)?;
    let (first, last) = (min(&times)?, max(&times)?);
    let days = civil::split(first).0..civil::split(last).0 + 1;
    let start = civil::join(days.start, 0)?;
    if !civil::is_finite(last) || (days.end - days.start) as usize > times.len() / 2 {
        return None;
    }
    let midnights = TimestampMicrosecondArray::from_iter_values(days.map(|it| it * MICROS_PER_DAY));
    *varying = ColumnarValue::Array(Arc::new(midnights.with_timezone_opt(times.timezone())));
    // An error may be that of a day which no row has.
    let results = run(&args).ok()?.into_array(1).ok()?;
    let day = |time: i64| (time.wrapping_sub(start) as u64 / MICROS_PER_DAY as u64) as u32;
    take(&results, &times.unary::<_, UInt32Type>(day), None).ok()
}

/// For the hour, the minute or the second, whose length is `micros`.
pub(super) fn part_of_day(kernel: Kernel, micros: i64) -> Kernel {
    kernel.with_fast_path(move |args, _| {
        let counts = whole_steps(&only_array(args)?, micros)?;
        let parts: Int64Array = match micros {
            MICROS_PER_HOUR => counts.unary(|hours| hours.rem_euclid(24)),
            _ => counts.unary(|count| count.rem_euclid(60)),
        };
        Some(Arc::new(parts))
    })
}

/// For `date_trunc`.
pub(super) fn truncation(kernel: Kernel, step: Step) -> Kernel {
    let Some(micros) = fixed_length(step) else {
        return once_per_day(kernel);
    };
    kernel.with_fast_path(move |args, _| {
        let times = only_array(args)?;
        let starts: TimestampMicrosecondArray =
            whole_steps(&times, micros)?.unary(|it| it * micros);
        Some(Arc::new(starts.with_timezone_opt(times.timezone())))
    })
}

/// For `date_diff`.
pub(super) fn difference(kernel: Kernel, step: Step) -> Kernel {
    let Some(micros) = fixed_length(step) else {
        return once_per_day(kernel);
    };
    kernel.with_fast_path(move |args, _| {
        let count = |arg| whole_steps(&timestamps(arg)?, micros);
        let difference = match args {
            [
                start @ ColumnarValue::Array(_),
                end @ ColumnarValue::Array(_),
            ] => sub_wrapping(&count(end)?, &count(start)?),
            [start, end @ ColumnarValue::Array(_)] => {
                sub_wrapping(&count(end)?, &Scalar::new(count(start)?))
            }
            [start @ ColumnarValue::Array(_), end] => {
                sub_wrapping(&Scalar::new(count(end)?), &count(start)?)
            }
            _ => return None,
        };
        difference.ok()
    })
}

/// The microseconds of a step of up to a day.
fn fixed_length(step: Step) -> Option<i64> {
    match step {
        Step::Micros(micros) => Some(micros),
        Step::Days(1) => Some(MICROS_PER_DAY),
        _ => None,
    }
}

fn timestamps(arg: &ColumnarValue) -> Option<TimestampMicrosecondArray> {
    let values = arg.to_array(1).ok()?;
    values
        .as_primitive_opt::<TimestampMicrosecondType>()
        .cloned()
}

fn only_array(args: &[ColumnarValue]) -> Option<TimestampMicrosecondArray> {
    match args {
        [times @ ColumnarValue::Array(_)] => timestamps(times),
        _ => None,
    }
}

/// The whole steps of `micros` since 1970, unless a time is so far off that arithmetic on it may overflow.
fn whole_steps(times: &TimestampMicrosecondArray, micros: i64) -> Option<Int64Array> {
    /// The compiler divides by a constant with a multiplication.
    fn divide<const MICROS: i64>(times: &TimestampMicrosecondArray) -> Int64Array {
        times.unary(|time| time.div_euclid(MICROS))
    }
    let high_bits = |all: i64, time: &i64| all | time.wrapping_add(1 << 61) >> 62;
    (times.values().iter().fold(0, high_bits) == 0).then(|| match micros {
        MICROS_PER_SECOND => divide::<MICROS_PER_SECOND>(times),
        MICROS_PER_MINUTE => divide::<MICROS_PER_MINUTE>(times),
        MICROS_PER_HOUR => divide::<MICROS_PER_HOUR>(times),
        MICROS_PER_DAY => divide::<MICROS_PER_DAY>(times),
        _ => times.unary(|time| time.div_euclid(micros)),
    })
}
