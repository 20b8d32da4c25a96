//! Counts, sums and means. Those of integers and decimals are exact, and never wrap.

use datafusion::arrow::compute::{binary, cast};
use datafusion::arrow::datatypes::DataType::{Boolean, Decimal128, Decimal256, Float64, Int64};
use datafusion::arrow::datatypes::{
    Decimal128Type, Decimal256Type, Float64Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, TimeUnit, i256,
};
use datafusion::functions_aggregate::average::avg_udaf;
use datafusion::functions_aggregate::count::count_udaf;
use datafusion::functions_aggregate::sum::sum_udaf;
use datafusion::logical_expr::utils::COUNT_STAR_EXPANSION;
use datafusion::logical_expr::{AggregateUDF, Operator};

use super::Call;
use super::reduce::reduce;
use crate::sql::functions::arithmetic::{self, number_type, whole_type};
use crate::sql::functions::convert::ratio;
use crate::sql::functions::prelude::*;
use crate::sql::functions::time::MICROS_PER_DAY;
use crate::sql::functions::{compare, math};

/// Ten billion values of this many digits cannot overflow 128 bits.
const SAFE_DIGITS: u8 = 28;

pub(super) fn count(call: Call) -> Result<Expr> {
    let value = match &call.args[..] {
        // The form in which the optimizer knows `count(*)`.
        [] => lit(COUNT_STAR_EXPANSION),
        [one] if one.expr == lit(1) => lit(COUNT_STAR_EXPANSION),
        [value] if call.distinct => compare::sort_key(value.clone()),
        [value] => value.expr.clone(),
        _ => return plan_err!("count takes one argument; for several, write count((a, b))"),
    };
    Ok(call.exact(count_udaf(), vec![value]))
}

pub(super) fn count_distinct(mut call: Call) -> Result<Expr> {
    let [_] = call.take()?;
    call.distinct = true;
    count(call)
}

pub(super) fn count_if(call: Call) -> Result<Expr> {
    let [test] = call.take()?;
    Ok(total(&call, call.expect(test, &Boolean)?)?.expr)
}

pub(super) fn sum(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    Ok(total(&call, value)?.expr)
}

fn total(call: &Call, value: Typed) -> Result<Typed> {
    if is_interval(&value.data_type) {
        let sum = call.apply(sum_udaf(), vec![value.cast(&INTERVAL)])?;
        return Ok(Typed::of(sum, INTERVAL));
    }
    let from = match value.data_type {
        Boolean => Int64,
        _ => number_type(call.name, std::slice::from_ref(&value))?,
    };
    if from.is_floating() {
        return Ok(Typed::of(of_floats(call, Total::Sum, value)?, Float64));
    }
    let (precision, scale) = types::digits(&from);
    // The terms have the most digits of their width, so that a sum of sums has the type of one sum.
    // The optimizer makes those beside a `count(DISTINCT x)`.
    let terms = match from {
        Decimal128(..) if precision > SAFE_DIGITS => widen(value.cast(&from)),
        Decimal128(..) | DataType::UInt64 => value.cast(&Decimal128(38, scale)),
        _ => widen(value.cast(&Int64)),
    };
    let found = terms.data_type.clone();
    let sum = match call.distinct {
        true => call.apply(sum_udaf(), vec![terms])?,
        false => call.exact(sum_udaf(), vec![terms.expr]),
    };
    Ok(Typed::of(sum, found).cast(&Decimal128(38, scale)))
}

/// A BIGINT as 128 bits, or a decimal as 256. Arrow's cast would check each value, at some cost.
fn widen(value: Typed) -> Typed {
    let to = match value.data_type {
        Decimal128(_, scale) => Decimal256(76, scale),
        _ => HUGEINT,
    };
    let label = to.clone();
    let kernel = Kernel::over_arrays("widen", to.clone(), move |args| {
        let wide: ArrayRef = match args[0].as_primitive_opt::<Int64Type>() {
            Some(integers) => {
                let wide = integers.unary::<_, Decimal128Type>(i128::from);
                Arc::new(wide.with_data_type(label.clone()))
            }
            None => {
                let decimals = args[0].as_primitive::<Decimal128Type>();
                let wide = decimals.unary::<_, Decimal256Type>(i256::from_i128);
                Arc::new(wide.with_data_type(label.clone()))
            }
        };
        Ok(wide)
    });
    let kernel = kernel.with_id(FunctionId::Cast(to.clone()));
    Typed::of(kernel.infallible().strict().call([value.expr]), to)
}

#[derive(Debug, Clone, Copy)]
enum Total {
    Sum,
    Mean,
}

impl Total {
    /// Adds one double after the other, where Arrow keeps several partial sums.
    fn in_order(self, values: &ArrayRef) -> ScalarValue {
        let values = values.as_primitive::<Float64Type>();
        let count = values.len() - values.null_count();
        let sum = values.iter().flatten().fold(0.0, |sum, value| sum + value);
        ScalarValue::Float64((count > 0).then(|| match self {
            Self::Sum => sum,
            Self::Mean => sum / count as f64,
        }))
    }
}

fn of_floats(call: &Call, kind: Total, value: Typed) -> Result<Expr> {
    let value = value.cast(&Float64);
    let function = match kind {
        Total::Sum => sum_udaf(),
        Total::Mean => avg_udaf(),
    };
    let found = if call.has_order() {
        let function = Box::new(move |columns: &[ArrayRef]| Ok(kind.in_order(&columns[0])));
        let name = format!("ordered_{kind:?}");
        reduce(call, name, Float64, vec![value.expr], function)?
    } else if call.is_open_ended() && !call.distinct {
        // Retracting a float from a sum leaves a rounding error, so only long frames retract.
        call.exact(function, vec![value.expr])
    } else {
        call.apply(function, vec![value])?
    };
    // Opposite infinities add up to a negative NaN.
    math::unary("positive_nan", vec![Typed::of(found, Float64)], |total| {
        total
    })
}

pub(super) fn mean(call: Call) -> Result<Expr> {
    let [value] = call.take()?;
    let found = &value.data_type;
    if is_instant(found) || is_time(found) || is_interval(found) {
        return mean_time(call, value);
    }
    if number_type(call.name, std::slice::from_ref(&value))?.is_floating() {
        return of_floats(&call, Total::Mean, value);
    }
    let count = call.exact(count_udaf(), vec![value.expr.clone()]);
    let sum = total(&call, value)?;
    let unit = 10_i128.pow(types::digits(&sum.data_type).1.unsigned_abs().into());
    let kernel = Kernel::over_arrays("avg", Float64, move |args| {
        let sums = args[0].as_primitive::<Decimal128Type>();
        let counts = args[1].as_primitive::<Int64Type>();
        let means = binary::<_, _, _, Float64Type>(sums, counts, |sum, count| {
            exact_mean(sum, unit, count.max(1))
        });
        Ok(Arc::new(means?))
    });
    Ok(kernel.infallible().strict().call([sum.expr, count]))
}

fn exact_mean(sum: i128, unit: i128, count: i64) -> f64 {
    // Such integers are exact as doubles, and quick to convert.
    let small = |value: i128| (value.unsigned_abs() < 1 << 53).then_some(value as i64 as f64);
    match unit.checked_mul(count.into()) {
        Some(divisor) if let Some((a, b)) = small(sum).zip(small(divisor)) => a / b,
        Some(divisor) => ratio(sum, divisor),
        None => ratio(sum, unit) / count as f64,
    }
}

fn mean_time(call: Call, value: Typed) -> Result<Expr> {
    let to = match &value.data_type {
        found if is_interval(found) => INTERVAL,
        found if is_time(found) => TIME,
        found => types::timestamp(TimeUnit::Microsecond, is_zoned(found)),
    };
    let call = call.without_nulls(&value);
    let args = vec![convert(value, &to)];
    let function = Box::new(|columns: &[ArrayRef]| {
        let (values, count) = (&columns[0], columns[0].len() as i128);
        if let Some(spans) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
            return mean_interval(spans.values());
        }
        let ticks = cast(values, &Int64)?;
        let ticks = ticks.as_primitive::<Int64Type>().values().iter();
        let sum: i128 = ticks.map(|&ticks| i128::from(ticks)).sum();
        let mean = sum / count + i128::from(sum % count > count / 2);
        ScalarValue::from(mean as i64).cast_to(values.data_type())
    });
    reduce(&call, "avg".into(), to, args, function)
}

/// What is left of the months goes to the days, and what is left of those to the time.
fn mean_interval(spans: &[IntervalMonthDayNano]) -> Result<ScalarValue> {
    let count = spans.len() as i128;
    let sum = |part: fn(&IntervalMonthDayNano) -> i128| spans.iter().map(part).sum::<i128>();
    let months = sum(|span| span.months.into());
    let days = sum(|span| span.days.into()) + months % count * 30;
    let micros = sum(|span| (span.nanoseconds / 1000).into());
    let micros = micros + days % count * i128::from(MICROS_PER_DAY);
    let nanos = i64::try_from(micros / count * 1000)
        .map_err(|_| exec_datafusion_err!("the mean interval is out of range"))?;
    Ok(ScalarValue::new_interval_mdn(
        (months / count) as i32,
        (days / count) as i32,
        nanos,
    ))
}

pub(super) fn weighted_mean(call: Call) -> Result<Expr> {
    let [value, weight] = call.take()?;
    let call = call.without_nulls(&value);
    let double = |arg: Typed| call.expect(arg, &Float64);
    let factors = vec![double(value)?, double(weight.clone())?];
    let product = Typed::of(arithmetic::binary(Operator::Multiply, factors)?, Float64);
    arithmetic::divide(vec![total(&call, product)?, total(&call, weight)?])
}

pub(super) fn bits(call: Call, function: Arc<AggregateUDF>) -> Result<Expr> {
    let [value] = call.take()?;
    let to = whole_type(call.name, std::slice::from_ref(&value))?;
    let working = if to.is_integer() { to.clone() } else { Int64 };
    let result = call.apply(function, vec![value.cast(&working)])?;
    Ok(convert(Typed::of(result, working), &to))
}
