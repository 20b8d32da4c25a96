//! Window functions that are not aggregates.

use datafusion::functions::core;
use datafusion::functions_window::ntile::ntile_udwf;
use datafusion::logical_expr::{WindowUDF, cast};

use super::Call;
use crate::sql::functions::conditional::case;
use crate::sql::functions::prelude::*;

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
        _ => unsupported_err!(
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
        Some(place @ 1..) if !call.has_empty_frame => {
            call.window(function.into(), vec![value.expr, lit(place)])
        }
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
