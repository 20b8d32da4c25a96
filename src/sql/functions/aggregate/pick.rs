//! Aggregates that pick values: the least, the first, or that of the row with the least key.

use datafusion::arrow::datatypes::{Float64Type, Int64Type};
use datafusion::functions_aggregate::bool_and_or::{bool_and_udaf, bool_or_udaf};
use datafusion::functions_aggregate::first_last::{first_value_udaf, last_value_udaf};
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::functions_window::nth_value::{first_value_udwf, last_value_udwf};

use super::Call;
use super::gather::{as_list, limit};
use super::reduce::reduce;
use crate::sql::functions::compare::{comparator, sort_key};
use crate::sql::functions::list::arrays::pick;
use crate::sql::functions::math::positive_nan;
use crate::sql::functions::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum End {
    Low,
    High,
}

/// Which NULLs `arg_min` and `arg_max` look at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Nulls {
    Skipped,
    /// A value may be NULL, but not a key.
    Values,
    /// Both may be, and a NULL key is the last choice.
    Last,
}

/// `min` or `max`, or with a second argument a list of that many.
pub(super) fn extreme(call: Call, end: End) -> Result<Expr> {
    if let [value, count] = &call.args[..] {
        let args = vec![value.clone(), value.clone(), count.clone()];
        return by(Call { args, ..call }, end, Nulls::Skipped);
    }
    let [value] = call.take()?;
    let call = call.with_repeats();
    let function = if end == End::Low {
        min_udaf()
    } else {
        max_udaf()
    };
    match &value.data_type {
        // DataFusion orders these in another way.
        found if is_interval(found) || found.is_nested() || found.is_null() => {
            let args = vec![value.clone(), value];
            by(Call { args, ..call }, end, Nulls::Skipped)
        }
        // In groups, DataFusion's result would depend on the position of a NaN among the rows.
        found if found.is_floating() && call.over.is_none() => {
            let to = found.clone();
            let rank = call.exact(function, vec![float_rank(value, end)]);
            Ok(convert(ranked_float(rank), &to))
        }
        _ => Ok(call.exact(function, vec![value.expr])),
    }
}

/// Turns the bits of a double into an integer that sorts as it does, and back.
fn flip(bits: i64) -> i64 {
    bits ^ ((bits >> 63) & i64::MAX)
}

/// Named by `end`, so that no projection that shares it comes between a scan and its aggregate.
fn float_rank(value: Typed, end: End) -> Expr {
    let kernel = Kernel::over_arrays(format!("float_rank_{end:?}"), DataType::Int64, |args| {
        let rank = |value: f64| flip(positive_nan(value).to_bits() as i64);
        let values = args[0].as_primitive::<Float64Type>();
        Ok(Arc::new(values.unary::<_, Int64Type>(rank)))
    });
    kernel.call([convert(value, &DataType::Float64)])
}

fn ranked_float(rank: Expr) -> Typed {
    let kernel = Kernel::over_arrays("ranked_float", DataType::Float64, |args| {
        let value = |rank: i64| f64::from_bits(flip(rank) as u64);
        let ranks = args[0].as_primitive::<Int64Type>();
        Ok(Arc::new(ranks.unary::<_, Float64Type>(value)))
    });
    Typed::of(kernel.call([rank]), DataType::Float64)
}

/// `bool_and` or `bool_or`.
pub(super) fn logical(call: Call, end: End) -> Result<Expr> {
    let [value] = call.take()?;
    let value = call.expect(value, &DataType::Boolean)?;
    let function = match (end, call.over.is_some()) {
        (End::Low, false) => bool_and_udaf(),
        (End::High, false) => bool_or_udaf(),
        (End::Low, true) => min_udaf(),
        (End::High, true) => max_udaf(),
    };
    Ok(call.with_repeats().exact(function, vec![value.expr]))
}

/// `first` or `last`, which may be NULL.
pub(super) fn edge(call: Call, end: End) -> Result<Expr> {
    let [value] = call.take()?;
    let mut call = call.with_repeats();
    let (aggregate, window) = match end {
        End::Low => (first_value_udaf(), first_value_udwf()),
        End::High => (last_value_udaf(), last_value_udwf()),
    };
    if call.over.is_some() && call.filter.is_none() {
        return call.window(window.into(), vec![value.expr]);
    }
    if call.ignore_nulls {
        call = call.without_nulls(&value);
    }
    match call.over {
        Some(_) => call.apply(aggregate, vec![value]),
        None => Ok(call.ordered(aggregate, vec![value.expr], call.order_by.clone())),
    }
}

/// The first value that is not NULL.
pub(super) fn any_value(mut call: Call) -> Result<Expr> {
    call.ignore_nulls = true;
    edge(call, End::Low)
}

/// `arg_min` or `arg_max`: the value beside the least or greatest key, or a list of so many.
pub(super) fn by(call: Call, end: End, nulls: Nulls) -> Result<Expr> {
    let (value, key, count) = match &call.args[..] {
        [value, key] => (value.clone(), key.clone(), None),
        [value, key, count] => (value.clone(), key.clone(), Some(limit(&call, count)?)),
        _ => return plan_err!("{} takes a value, a key and perhaps a count", call.name),
    };
    let mut call = if count.is_some() {
        call
    } else {
        call.with_repeats()
    };
    if nulls != Nulls::Last {
        call = call.without_nulls(&key);
    }
    if nulls == Nulls::Skipped && value.expr != key.expr {
        call = call.without_nulls(&value);
    }
    if count.is_none() && call.over.is_none() && !key.data_type.is_nested() {
        let mut order = vec![sort_key(key).sort(end == End::Low, false)];
        order.extend(call.order_by.iter().cloned());
        return Ok(call.ordered(first_value_udaf(), vec![value.expr], order));
    }
    let returns = match count {
        Some(_) => DataType::new_list(value.data_type.clone(), true),
        None => value.data_type.clone(),
    };
    let function = Box::new(move |columns: &[ArrayRef]| {
        let (values, keys) = (&columns[0], &columns[columns.len() - 1]);
        let compare = comparator(keys, keys)?;
        let order = |a: &usize, b: &usize| match end {
            End::High if keys.is_valid(*a) && keys.is_valid(*b) => compare(*b, *a),
            _ => compare(*a, *b),
        };
        let rows = 0..values.len();
        match count {
            Some(count) => Ok(as_list(pick(values, rows.sorted_by(order).take(count))?)),
            None => ScalarValue::try_from_array(values, rows.min_by(order).unwrap_or(0)),
        }
    });
    let args = [value.expr, key.expr].into_iter().dedup().collect();
    let name = format!("pick_{end:?}_{count:?}");
    reduce(&call, name, returns, args, function)
}
