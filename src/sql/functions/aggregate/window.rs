//! Window functions that are no aggregates, and the order of any window.

use std::mem;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion::functions::core;
use datafusion::functions_window::ntile::ntile_udwf;
use datafusion::logical_expr::expr::WindowFunctionParams;
use datafusion::logical_expr::{Expr, WindowFrameBound, WindowFrameUnits, WindowUDF, cast, lit};

use super::Call;
use crate::sql::functions::compare::{sort_key, with_one_zero};
use crate::sql::functions::conditional::case;
use crate::sql::functions::{Typed, constant};
use crate::sql::types::{TIMESTAMP, is_instant};

/// Gives the window's keys types in which DataFusion orders them and finds frames as DuckDB does.
pub(super) fn settle_order(window: &mut WindowFunctionParams, schema: &DFSchema) -> Result<()> {
    for key in &mut window.partition_by {
        *key = sort_key(with_one_zero(Typed::new(mem::take(key), schema)?)?);
    }
    let frame = &mut window.window_frame;
    let offsets = [&frame.start_bound, &frame.end_bound].map(|bound| match bound {
        WindowFrameBound::Preceding(offset) | WindowFrameBound::Following(offset) => offset
            .try_as_str()
            .flatten()
            .map(|text| text.parse::<f64>().is_ok()),
        WindowFrameBound::CurrentRow => None,
    });
    let (by_number, by_interval) = (
        offsets.contains(&Some(true)),
        offsets.contains(&Some(false)),
    );
    for sort in &mut window.order_by {
        let key = with_one_zero(Typed::new(mem::take(&mut sort.expr), schema)?)?;
        let found = key.value_type().clone();
        let has_offsets = is_instant(&found) || found.is_numeric();
        sort.expr = match found {
            _ if frame.units != WindowFrameUnits::Range => sort_key(key),
            DataType::Date32 if by_number && !by_interval => cast(key.expr, DataType::Int32),
            DataType::Date32 if by_interval && !by_number => key.cast(&TIMESTAMP).expr,
            _ if (by_number && !found.is_numeric()) || (by_interval && !is_instant(&found)) => {
                return plan_err!(
                    "a RANGE needs numbers for an order by numbers, and intervals for one by timestamps"
                );
            }
            _ => sort_key(key),
        };
        // Without offsets the two mean the same, but DataFusion has ranges of few types only.
        if frame.units == WindowFrameUnits::Range && !(has_offsets || found.is_string()) {
            frame.units = WindowFrameUnits::Groups;
        }
    }
    Ok(())
}

/// DataFusion's ranks are unsigned, so `rank - 2` would overflow.
pub(super) fn rank(call: Call, function: Arc<WindowUDF>) -> Result<Expr> {
    let [] = call.take()?;
    let rank = call.window(function.into(), Vec::new())?;
    Ok(match call.name {
        "percent_rank" | "cume_dist" => rank,
        _ => cast(rank, DataType::Int64),
    })
}

fn integer(call: &Call, arg: Typed) -> Result<Option<i64>> {
    match constant::value(&call.expect(arg, &DataType::Int64)?) {
        Some(ScalarValue::Int64(value)) => Ok(value),
        _ => plan_err!(
            "{} with a number that varies by row is not supported",
            call.name
        ),
    }
}

pub(super) fn tile(call: Call) -> Result<Expr> {
    let [count] = call.take()?;
    match integer(&call, count)? {
        Some(count @ 1..) => {
            let tile = call.window(ntile_udwf().into(), vec![lit(count)])?;
            Ok(cast(tile, DataType::Int64))
        }
        Some(_) => plan_err!("ntile needs a number greater than zero"),
        None => constant::null(&DataType::Int64),
    }
}

pub(super) fn nth(call: Call, function: Arc<WindowUDF>) -> Result<Expr> {
    let [value, place] = call.take()?;
    match integer(&call, place)? {
        Some(place @ 1..) => call.window(function.into(), vec![value.expr, lit(place)]),
        _ => constant::null(&value.data_type),
    }
}

/// `lag` or `lead`. The default takes the value's type.
pub(super) fn shift(call: Call, function: Arc<WindowUDF>) -> Result<Expr> {
    let mut args = call.args.iter().cloned();
    let (Some(value), offset, default, None) = (args.next(), args.next(), args.next(), args.next())
    else {
        return plan_err!(
            "{} takes a value, and perhaps an offset and a default",
            call.name
        );
    };
    let to = value.data_type.clone();
    let Some(offset) = offset.map_or(Ok(Some(1)), |offset| integer(&call, offset))? else {
        return constant::null(&to);
    };
    let shifted = |args: Vec<Expr>| call.window(Arc::clone(&function).into(), args);
    // The row itself is always there, whether or not it is NULL.
    if offset == 0 {
        return Ok(value.expr);
    }
    let Some(default) = default.map(|default| default.cast(&to)) else {
        return shifted(vec![value.expr, lit(offset)]);
    };
    if let Some(default) = constant::value(&default) {
        return shifted(vec![value.expr, lit(offset), lit(default)]);
    }
    // DataFusion takes only a constant default.
    let found = shifted(vec![value.expr, lit(offset)])?;
    if call.ignore_nulls {
        return Ok(core::coalesce().call(vec![found, default.expr]));
    }
    let beyond = shifted(vec![lit(true), lit(offset)])?.is_null();
    case(beyond, default, Typed::of(found, to))
}
