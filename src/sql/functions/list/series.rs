//! `range` and `generate_series` as lists.

use std::cmp::Ordering;
use std::iter;

use datafusion::arrow::array::Int64Array;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{IntervalMonthDayNano, IntervalMonthDayNanoType, TimeUnit};

use super::arrays::{Batch, ListOffsets, kernel, row_index};
use super::list_type;
use crate::sql::functions::prelude::*;
use crate::sql::functions::time::interval::WideInterval;
use crate::sql::functions::time::{MICROS_PER_DAY, civil, moved};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Included,
    Excluded,
}

impl End {
    fn function(self) -> &'static str {
        match self {
            Self::Included => "generate_series",
            Self::Excluded => "range",
        }
    }
}

pub(super) fn series(args: Vec<Typed>, end: End) -> Result<Expr> {
    let name = end.function();
    let is_temporal = |found: &DataType| is_instant(found) || is_interval(found);
    if args.iter().map(Typed::value_type).any(is_temporal) {
        if args.len() != 3 {
            return plan_err!(
                "{name} over dates or timestamps takes a start, a stop and an interval"
            );
        }
        let zoned = args.iter().any(|arg| is_zoned(arg.value_type()));
        let time = types::timestamp(TimeUnit::Microsecond, zoned);
        let args = bind(args, name, &[time.clone(), time.clone(), INTERVAL], 0)?;
        let times = kernel(name, list_type(&time), move |batch| {
            timestamps(batch, end, &time)
        });
        return Ok(times.call(args));
    }
    let mut args = bind(args, name, &[const { DataType::Int64 }; 3], 2)?;
    if args.len() == 1 {
        args.insert(0, lit(0_i64));
    }
    args.resize(3, lit(1_i64));
    let run = move |batch: &Batch| integers(batch, end);
    Ok(kernel(name, list_type(&DataType::Int64), run).call(args))
}

/// BigQuery's `generate_date_array(start, stop[, interval])`.
pub(super) fn dates(args: Vec<Typed>) -> Result<Expr> {
    let usage = "generate_date_array(start, stop[, interval])";
    let mut args = bind(args, usage, &[TIMESTAMP, TIMESTAMP, INTERVAL], 1)?;
    let day = IntervalMonthDayNano::new(0, 1, 0);
    args.resize(3, lit(ScalarValue::IntervalMonthDayNano(Some(day))));
    let data_type = list_type(&TIMESTAMP);
    let times = kernel(End::Included.function(), data_type.clone(), |batch| {
        timestamps(batch, End::Included, &TIMESTAMP)
    });
    let times = Typed::of(times.call(args), data_type);
    Ok(convert(times, &list_type(&DataType::Date32)))
}

/// How many steps from `start` stay on its side of `stop`, with `start` itself.
fn count(start: i64, stop: i64, step: i128, end: End) -> usize {
    let distance = (i128::from(stop) - i128::from(start)) * step.signum();
    let distance = distance - i128::from(end == End::Excluded);
    if step == 0 || distance < 0 {
        return 0;
    }
    usize::try_from(distance / step.abs() + 1).unwrap_or(usize::MAX)
}

fn integers(batch: &Batch, end: End) -> Result<ArrayRef> {
    let (starts, stops, steps) = (batch.integers(0)?, batch.integers(1)?, batch.integers(2)?);
    let (mut shape, mut values) = (ListOffsets::new(), Vec::new());
    for row in 0..batch.rows {
        let (Some(start), Some(stop), Some(step)) =
            (starts.get(row), stops.get(row), steps.get(row))
        else {
            shape.push(None)?;
            continue;
        };
        let count = count(start, stop, step.into(), end);
        shape.push(Some(count))?;
        values.extend(iter::successors(Some(start), |at| at.checked_add(step)).take(count));
    }
    shape.finish(Arc::new(Int64Array::from(values)))
}

/// Each step starts from the last, so a series of months that was cut to the 29th stays there.
fn timestamps(batch: &Batch, end: End, to: &DataType) -> Result<ArrayRef> {
    let (starts, stops) = (batch.integers(0)?, batch.integers(1)?);
    let steps = batch.array(2)?.as_primitive::<IntervalMonthDayNanoType>();
    let (mut shape, mut values) = (ListOffsets::new(), Vec::new());
    for row in 0..batch.rows {
        let at = row_index(steps, row);
        let (Some(start), Some(stop), true) = (starts.get(row), stops.get(row), steps.is_valid(at))
        else {
            shape.push(None)?;
            continue;
        };
        let (step, name) = (WideInterval::from(steps.value(at)), end.function());
        let fields = [step.months, step.days, step.micros];
        let forward = fields.iter().any(|field| *field > 0);
        if forward && fields.iter().any(|field| *field < 0) {
            return exec_err!("{name} takes no interval with both positive and negative parts");
        }
        if !civil::is_finite(start) || !civil::is_finite(stop) {
            return exec_err!("{name} takes no infinite bound");
        }
        // No month is shorter than 28 days, so there are at most this many.
        let days = i128::from(step.months * 28 + step.days);
        let shortest = days * i128::from(MICROS_PER_DAY) + i128::from(step.micros);
        let most = count(start, stop, shortest, end);
        shape.check(most)?;
        let inside = |time: &i64| match time.cmp(&stop) {
            Ordering::Equal => end == End::Included,
            order => order.is_lt() == forward,
        };
        let times = iter::successors(Some(start), |time| moved(*time, step, is_zoned(to)));
        let before = values.len();
        values.extend(times.take(most).take_while(inside));
        shape.push(Some(values.len() - before))?;
    }
    shape.finish(cast(&Int64Array::from(values), to)?)
}
