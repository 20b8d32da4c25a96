//! A window's keys and offsets, in types in which DataFusion orders rows and finds frames as DuckDB does.

use std::mem;

use datafusion::arrow::datatypes::TimeUnit;
use datafusion::common::DFSchema;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{
    AggregateUDF, Case, WindowFrame, WindowFrameBound, WindowFrameUnits, cast,
};

use crate::sql::functions::common_type;
use crate::sql::functions::compare::{LENGTH, sort_key};
use crate::sql::functions::prelude::*;

pub(super) fn settle(window: &mut WindowFunctionParams, schema: &DFSchema) -> Result<()> {
    for key in &mut window.partition_by {
        *key = sort_key(Typed::new(mem::take(key), schema)?);
    }
    let frame = &mut window.window_frame;
    for sort in &mut window.order_by {
        let mut key = Typed::new(mem::take(&mut sort.expr), schema)?;
        let found = key.value_type();
        if frame.units == WindowFrameUnits::Range {
            if !offsets(frame).is_empty() {
                key = measure(key, offsets(frame))?;
            } else if !(is_instant(found) || found.is_numeric() || found.is_string()) {
                // Without offsets the two mean the same, but DataFusion has ranges of few types only.
                frame.units = WindowFrameUnits::Groups;
            }
        }
        sort.expr = sort_key(key);
    }
    Ok(())
}

/// Whether a frame of rows or groups ends before it starts, as `1 PRECEDING AND 2 PRECEDING` does.
pub(super) fn is_empty(frame: &WindowFrame) -> bool {
    use WindowFrameBound::{Following, Preceding};
    match (&frame.start_bound, &frame.end_bound) {
        (Preceding(near), Preceding(far)) | (Following(far), Following(near)) => {
            frame.units != WindowFrameUnits::Range && !near.is_null() && near < far
        }
        _ => false,
    }
}

/// The arguments and `FILTER` of a window's aggregate. One that skips NULLs gets NULL for the rows that
/// its filter drops, since our window operator leaves a call with a filter to DataFusion's evaluator.
pub(super) fn without_filter(
    function: &AggregateUDF,
    args: Vec<Expr>,
    filter: Option<Box<Expr>>,
) -> (Vec<Expr>, Option<Box<Expr>>) {
    match (function.name(), &args[..], filter) {
        ("avg" | "count" | "max" | "min" | "sum", [value], Some(filter)) => {
            let kept = Case::new(None, vec![(filter, value.clone().into())], None);
            (vec![Expr::Case(kept)], None)
        }
        (_, _, filter) => (args, filter),
    }
}

/// The `n` of each `n PRECEDING` or `n FOLLOWING`, which the planner gives as text.
fn offsets(frame: &mut WindowFrame) -> Vec<&mut ScalarValue> {
    let bounds = [&mut frame.start_bound, &mut frame.end_bound].into_iter();
    let offsets = bounds.filter_map(|bound| match bound {
        WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) => Some(offset),
        WindowFrameBound::CurrentRow => None,
    });
    offsets.filter(|offset| !offset.is_null()).collect()
}

/// Gives the key of a `RANGE` and its offsets types in which one is added to the other without loss.
fn measure(key: Typed, mut offsets: Vec<&mut ScalarValue>) -> Result<Typed> {
    use DataType::{Date32, Int32, Int64, Timestamp};
    let texts = offsets.iter().map(ToString::to_string).collect_vec();
    let is_number = |text: &String| text.parse::<f64>().is_ok();
    let is_count = |text: &String| text.parse::<i32>().is_ok();
    let by_intervals = !texts.iter().any(is_number);
    // Each offset is cast through these types.
    let (key, path) = match key.value_type().clone() {
        found if found.is_numeric() && texts.iter().all(is_number) => {
            let to = number_type(found, &texts);
            (key.cast(&to), vec![to])
        }
        Date32 if texts.iter().all(is_count) => {
            (Typed::of(cast(key.expr, Int32), Int32), vec![Int32])
        }
        Date32 if texts.iter().all(|text| is_count(text) || !is_number(text)) => {
            for (offset, days) in offsets.iter_mut().zip(&texts).filter(|it| is_count(it.1)) {
                **offset = format!("{days} days").into();
            }
            (key.cast(&types::TIMESTAMP), vec![INTERVAL])
        }
        found if is_instant(&found) && by_intervals => {
            let to = match found {
                Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, _) => found,
                _ => common_type::timestamp([&found]),
            };
            (key.cast(&to), vec![INTERVAL])
        }
        found if (is_time(&found) || is_interval(&found)) && by_intervals => {
            let micros = key.cast(if is_time(&found) { &TIME } else { &LENGTH });
            (
                Typed::of(cast(micros.expr, Int64), Int64),
                vec![INTERVAL, LENGTH],
            )
        }
        _ => {
            return plan_err!(
                "a RANGE needs numbers for an order by numbers, and intervals for one by timestamps"
            );
        }
    };
    for offset in offsets {
        let mut value = offset.to_array()?;
        for to in &path {
            value = convert::array(&value, to, OnFailure::Error)?;
        }
        *offset = match ScalarValue::try_from_array(&value, 0)? {
            ScalarValue::DurationMicrosecond(micros) => ScalarValue::Int64(micros),
            other => other,
        };
    }
    Ok(key)
}

/// The type for a key of type `found` and these offsets. One with an exponent is a double.
fn number_type(found: DataType, offsets: &[String]) -> DataType {
    let fits = |text: &String| ScalarValue::try_from_string(text.clone(), &found).is_ok();
    let places = offsets
        .iter()
        .filter_map(|text| Some(text.split_once('.')?.1.len()));
    match places.max() {
        _ if offsets
            .iter()
            .any(|text| text.contains(char::is_alphabetic)) =>
        {
            DataType::Float64
        }
        _ if found.is_floating() => found,
        None if found.is_signed_integer() && offsets.iter().all(fits) => found,
        places => {
            let places = places.unwrap_or(0).min(38) as i8;
            DataType::Decimal128(38, types::digits(&found).1.max(places))
        }
    }
}
