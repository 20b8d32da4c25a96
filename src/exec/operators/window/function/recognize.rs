//! Tells which function one of DataFusion's window expressions is.
//!
//! Those have no accessors for `FILTER`, for `IGNORE NULLS`, or for whether the optimizer has reversed
//! them to save a sort. So we ask their evaluators.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray};
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::functions_aggregate::{average, count, min_max, stddev, sum, variance};
use datafusion::functions_window::{cume_dist, lead_lag, nth_value, ntile, rank, row_number};
use datafusion::logical_expr::{AggregateUDF, PartitionEvaluator, WindowUDF};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Literal;
use datafusion::physical_expr::window::{
    PlainAggregateWindowExpr as Plain, SlidingAggregateWindowExpr as Sliding, StandardWindowExpr,
    StandardWindowFunctionExpr,
};
use datafusion::physical_plan::windows::{WindowExpr, WindowUDFExpr};

use super::super::aggregate::{Spread, has_sum};
use super::{Aggregate, Kind, Nth, Rank, is_whole};
use crate::sql::functions::aggregate::reduce::Frames;

pub(super) fn kind(call: &dyn WindowExpr, input: &Schema) -> Option<Kind> {
    let (args, returns) = (call.expressions(), call.field().ok()?);
    // The type of the first argument, if the result has the same.
    let kept = args.first().and_then(|it| it.data_type(input).ok());
    let kept = kept.filter(|it| it == returns.data_type() && !it.is_null());
    if let Some(call) = call.as_any().downcast_ref::<StandardWindowExpr>() {
        return window_function(call.get_standard_func_expr(), kept);
    }
    let function = unfiltered(call)?;
    let is = |known: Arc<AggregateUDF>| *known == *function.fun();
    let is_cumulative = call.get_window_frame().start_bound.is_unbounded();
    let is_count = is(count::count_udaf()) && args.len() == 1;
    let of_doubles = [
        average::avg_udaf(),
        stddev::stddev_udaf(),
        stddev::stddev_pop_udaf(),
        variance::var_samp_udaf(),
        variance::var_pop_udaf(),
    ];
    let aggregate = match (kept, function.is_distinct()) {
        (_, false) if is_count => Aggregate::Count,
        (_, true) if is_count && is_cumulative => Aggregate::CountDistinct,
        (Some(found), false) if is(sum::sum_udaf()) && has_sum(&found) => Aggregate::Sum,
        (Some(found), _) if !found.is_nested() && is(min_max::min_udaf()) => {
            Aggregate::Extreme { is_max: false }
        }
        (Some(found), _) if !found.is_nested() && is(min_max::max_udaf()) => {
            Aggregate::Extreme { is_max: true }
        }
        (Some(DataType::Float64), false) if of_doubles.into_iter().any(is) => {
            of_doubles_named(function.fun().name())?
        }
        _ if is_whole(call) && !args.is_empty() => Aggregate::Accumulate(function.clone().into()),
        _ => return None,
    };
    Some(Kind::Framed(aggregate))
}

/// The aggregate of `call`, if the call prints as it does when it is built without a `FILTER`.
fn unfiltered(call: &dyn WindowExpr) -> Option<&AggregateFunctionExpr> {
    let (keys, order) = (call.partition_by(), call.order_by());
    let (frame, any) = (call.get_window_frame().clone(), call.as_any());
    let (function, plain) = match any.downcast_ref().map(Plain::get_aggregate_expr) {
        Some(function) => {
            let plain = Plain::new(function.clone().into(), keys, order, frame, None);
            (function, format!("{plain:?}"))
        }
        None => {
            let function = any.downcast_ref().map(Sliding::get_aggregate_expr)?;
            let plain = Sliding::new(function.clone().into(), keys, order, frame, None);
            (function, format!("{plain:?}"))
        }
    };
    (plain == format!("{call:?}")).then_some(function)
}

fn of_doubles_named(name: &str) -> Option<Aggregate> {
    Some(match name {
        "sum" => Aggregate::Sum,
        "avg" => Aggregate::Mean,
        "stddev" | "stddev_pop" | "var" | "var_pop" => Aggregate::Spread(Spread {
            of_sample: !name.ends_with("_pop"),
            is_root: name.starts_with("stddev"),
        }),
        _ => return None,
    })
}

fn window_function(
    call: &Arc<dyn StandardWindowFunctionExpr>,
    kept: Option<DataType>,
) -> Option<Kind> {
    let function = call.as_any().downcast_ref::<WindowUDFExpr>()?;
    let (args, function) = (function.args(), function.fun());
    let is = |known: Arc<WindowUDF>| known == *function;
    let number = |at: usize| match literal(args.get(at)?)? {
        ScalarValue::Int64(Some(number)) => Some(*number),
        _ => None,
    };
    let count = |at| u32::try_from(number(at)?).ok().filter(|it| *it > 0);
    let evaluator = || call.create_evaluator().ok();
    Some(match () {
        () if is(row_number::row_number_udwf()) => Kind::Rank(Rank::Row),
        () if is(rank::rank_udwf()) => Kind::Rank(Rank::Gapped),
        () if is(rank::dense_rank_udwf()) => Kind::Rank(Rank::Dense),
        () if is(rank::percent_rank_udwf()) => Kind::PercentRank,
        () if is(cume_dist::cume_dist_udwf()) => Kind::CumeDist,
        () if is(ntile::ntile_udwf()) => Kind::Ntile(count(0)?.into()),
        () if is(lead_lag::lag_udwf()) || is(lead_lag::lead_udwf()) => {
            let default = args.get(2).map_or(Some(&ScalarValue::Null), literal)?;
            let distance = if args.len() > 1 { number(1)? } else { 1 };
            let distance = u32::try_from(distance.unsigned_abs()).ok();
            let shift = shift(evaluator()?.as_ref(), distance.filter(|it| *it > 0)?)?;
            Kind::Shift(shift, default.cast_to(&kept?).ok()?)
        }
        () if is(nth_value::first_value_udwf()) || is(nth_value::last_value_udwf()) => {
            Kind::Framed(Aggregate::Nth(kept.and(nth(evaluator()?.as_mut(), 1))?))
        }
        () if is(nth_value::nth_value_udwf()) => {
            let n = count(1).filter(|it| *it <= 1 << 16)?;
            Kind::Framed(Aggregate::Nth(kept.and(nth(evaluator()?.as_mut(), n))?))
        }
        () if function.inner().is::<Frames>() => {
            let is_plain = kept == Some(DataType::Float64) && args.len() == 1;
            let known = of_doubles_named(function.name()).filter(|_| is_plain);
            Kind::Framed(known.unwrap_or_else(|| Aggregate::Reduce(call.clone())))
        }
        () => return None,
    })
}

fn literal(arg: &PhysicalExprRef) -> Option<&ScalarValue> {
    arg.downcast_ref().map(Literal::value)
}

/// A `lag` or `lead` that skips NULLs asks for all rows on its side.
fn shift(evaluator: &dyn PartitionEvaluator, n: u32) -> Option<Nth> {
    let rows = evaluator.get_range(usize::MAX / 2, usize::MAX).ok()?;
    Some(Nth {
        n,
        from_end: evaluator.is_causal(),
        ignores_nulls: rows.start == 0 || rows.end == usize::MAX,
    })
}

/// Sees which of three runs of `n` values `evaluator` picks from.
fn nth(evaluator: &mut dyn PartitionEvaluator, n: u32) -> Option<Nth> {
    let mut picks_true = |runs: [Option<bool>; 3]| {
        let values = runs.map(|it| vec![it; n as usize]).concat();
        let (rows, values) = (0..values.len(), Arc::new(BooleanArray::from(values)));
        let picked = evaluator.evaluate(&[values as ArrayRef], &rows).ok()?;
        Some(picked == ScalarValue::from(true))
    };
    Some(Nth {
        n,
        from_end: picks_true([Some(false), Some(false), Some(true)])?,
        ignores_nulls: picks_true([None, Some(true), None])?,
    })
}
