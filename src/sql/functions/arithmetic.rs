//! `+ - * / // % ^`. Integers never wrap, and `/` always gives a float.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, Datum};
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::compute::try_binary;
use datafusion::arrow::datatypes::{
    DataType, Decimal128Type, Float32Type, Float64Type, Int64Type, IntervalMonthDayNano,
    IntervalMonthDayNanoType, TimeUnit,
};
use datafusion::arrow::error::ArrowError;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::functions::math;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, binary_expr, cast};
use datafusion::physical_expr_common::datum::apply;

use super::cast::convert;
use super::common_type::{self, common_type};
use super::kernel::Kernel;
use super::{Typed, take};
use crate::sql::types::{INTERVAL, TIMESTAMP, is_instant};

type Operation = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;

pub(super) fn add(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "date_add(date, interval)")?;
    if is_instant(right.value_type()) && !is_instant(left.value_type()) {
        return shift(right, Operator::Plus, left);
    }
    shift(left, Operator::Plus, right)
}

pub(super) fn subtract(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "-")?;
    match (left.value_type(), right.value_type()) {
        (DataType::Date32, DataType::Date32) => {
            let days = |date| cast(convert(date, &DataType::Int32), DataType::Int64);
            Ok(days(left) - days(right))
        }
        (a, b) if is_instant(a) && is_instant(b) => {
            let to = common_type::timestamp([a, b]);
            Ok(convert(left, &to) - convert(right, &to))
        }
        _ => shift(left, Operator::Minus, right),
    }
}

/// Adds or subtracts days or an interval where `left` is a date or timestamp, and else numbers.
pub(super) fn shift(left: Typed, op: Operator, right: Typed) -> Result<Expr> {
    let (name, operation): (_, Operation) = match op {
        Operator::Plus => ("add", numeric::add),
        _ => ("subtract", numeric::sub),
    };
    match (left.value_type(), right.value_type()) {
        (DataType::Date32, days) if days.is_integer() || days.is_null() => {
            let args = [left, right].map(|arg| convert(arg, &DataType::Int32));
            Ok(cast(
                kernel(name, DataType::Int32, operation).call(args),
                DataType::Date32,
            ))
        }
        (start, DataType::Interval(_) | DataType::Duration(_) | DataType::Null)
            if is_instant(start) =>
        {
            let to = common_type::timestamp([start]);
            Ok(binary_expr(
                convert(left, &to),
                op,
                convert(right, &INTERVAL),
            ))
        }
        (DataType::Date32, DataType::Time64(_)) if op == Operator::Plus => {
            let since_midnight = cast(
                convert(right, &DataType::Time64(TimeUnit::Microsecond)),
                DataType::Int64,
            );
            Ok(convert(left, &TIMESTAMP)
                + cast(since_midnight, DataType::Duration(TimeUnit::Microsecond)))
        }
        _ => numbers(left, op, right, name, operation),
    }
}

pub(super) fn multiply(args: Vec<Typed>) -> Result<Expr> {
    match take(args, "*")? {
        [count, step] | [step, count] if step.data_type == INTERVAL => repeat(step.expr, count),
        [left, right] => numbers(left, Operator::Multiply, right, "multiply", numeric::mul),
    }
}

pub(super) fn remainder(args: Vec<Typed>) -> Result<Expr> {
    let [left, right] = take(args, "%")?;
    numbers(left, Operator::Modulo, right, "remainder", numeric::rem)
}

pub(super) fn divide(args: Vec<Typed>) -> Result<Expr> {
    let args = take(args, "/")?;
    let to = float_type("/", &args)?;
    // 0 / 0 gives a negative NaN, which Arrow would sort below every number and not above.
    let divide: Operation = |left, right| {
        let result = numeric::div(left, right)?;
        Ok(match result.as_primitive_opt::<Float64Type>() {
            Some(doubles) => {
                Arc::new(doubles.unary::<_, Float64Type>(|x| if x.is_nan() { f64::NAN } else { x }))
            }
            None => {
                let floats = result.as_primitive::<Float32Type>();
                Arc::new(floats.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x }))
            }
        })
    };
    Ok(kernel("divide", to.clone(), divide).call(args.map(|arg| convert(arg, &to))))
}

/// `//` cuts towards zero for integers and is `/` for the rest. A zero divisor is an error.
pub(super) fn divide_whole(args: Vec<Typed>) -> Result<Expr> {
    let args = take(args, "//")?;
    let to = float_type("//", &args)?;
    if args
        .iter()
        .all(|arg| arg.value_type().is_integer() || arg.data_type.is_null())
    {
        let to = common_type(&args)
            .filter(DataType::is_integer)
            .unwrap_or(DataType::Int64);
        let quotient = kernel("quotient", to.clone(), numeric::div);
        return Ok(quotient.call(args.map(|arg| convert(arg, &to))));
    }
    let quotient = Kernel::over_arrays("quotient", DataType::Float64, |args| {
        let [left, right] = [0, 1].map(|index| args[index].as_primitive::<Float64Type>());
        let divide = |a, b| {
            if b == 0.0 {
                Err(ArrowError::DivideByZero)
            } else {
                Ok(a / b)
            }
        };
        Ok(Arc::new(try_binary::<_, _, _, Float64Type>(
            left, right, divide,
        )?))
    });
    Ok(cast(
        quotient.call(args.map(|arg| convert(arg, &DataType::Float64))),
        to,
    ))
}

pub(super) fn power(args: Vec<Typed>) -> Result<Expr> {
    let args = take(args, "power(base, exponent)")?;
    float_type("^", &args)?;
    Ok(math::power().call(args.map(|arg| convert(arg, &DataType::Float64)).into()))
}

/// An interval times a whole number.
pub(super) fn repeat(interval: Expr, count: Typed) -> Result<Expr> {
    if !count.value_type().is_integer() && !count.data_type.is_null() {
        return plan_err!(
            "an interval can only be multiplied by an integer, not {}",
            count.data_type
        );
    }
    let kernel = Kernel::over_arrays("multiply", INTERVAL, |args| {
        let steps = args[0].as_primitive::<IntervalMonthDayNanoType>();
        let times = |step: IntervalMonthDayNano, count: i64| {
            let part = |part: i32| i32::try_from(count.checked_mul(part.into())?).ok();
            let nanos = step.nanoseconds.checked_mul(count)?;
            Some(IntervalMonthDayNano::new(
                part(step.months)?,
                part(step.days)?,
                nanos,
            ))
        };
        let product = try_binary::<_, _, _, IntervalMonthDayNanoType>(
            steps,
            args[1].as_primitive::<Int64Type>(),
            |step, count| {
                times(step, count)
                    .ok_or_else(|| ArrowError::ArithmeticOverflow(format!("{count} intervals")))
            },
        )?;
        Ok(Arc::new(product))
    });
    Ok(kernel.call([interval, convert(count, &DataType::Int64)]))
}

fn numbers(left: Typed, op: Operator, right: Typed, name: &str, run: Operation) -> Result<Expr> {
    let args = [left, right];
    match common_type(&args) {
        Some(to) if to.is_integer() => {
            Ok(kernel(name, to.clone(), run).call(args.map(|arg| convert(arg, &to))))
        }
        Some(to) if to.is_floating() => {
            let [left, right] = args.map(|arg| convert(arg, &to));
            Ok(binary_expr(left, op, right))
        }
        // Each side keeps its own scale. A kernel, as the optimizer takes `x % 1` to be zero.
        Some(to) if to.is_decimal() => {
            let types = args
                .each_ref()
                .map(|arg| common_type::decimal(arg.value_type(), &to));
            let [a, b] = types.each_ref().map(|to| cast(Expr::default(), to.clone()));
            let returns = binary_expr(a, op, b).get_type(&DFSchema::empty())?;
            let [left, right] = args;
            Ok(kernel(name, returns, run)
                .call([convert(left, &types[0]), convert(right, &types[1])]))
        }
        _ => {
            let [left, right] = args;
            if is_instant(left.value_type()) && right.value_type().is_numeric() {
                return plan_err!(
                    "cannot compute {} {op} {}; use an interval",
                    left.data_type,
                    right.data_type
                );
            }
            Ok(binary_expr(left.expr, op, right.expr))
        }
    }
}

fn float_type(symbol: &str, args: &[Typed; 2]) -> Result<DataType> {
    let [left, right] = args.each_ref().map(Typed::value_type);
    if [left, right]
        .iter()
        .any(|side| !side.is_numeric() && !side.is_null())
    {
        return plan_err!("cannot compute {left} {symbol} {right}");
    }
    Ok(common_type(args)
        .filter(|to| *to == DataType::Float32)
        .unwrap_or(DataType::Float64))
}

fn kernel(name: &str, returns: DataType, operation: Operation) -> Kernel {
    let checked = move |left: &dyn Datum, right: &dyn Datum| {
        let result = operation(left, right)?;
        // Arrow checks decimals against 128 bits, which hold a little more than 38 digits.
        if let Some(decimals) = result.as_primitive_opt::<Decimal128Type>()
            && decimals.precision() == 38
        {
            decimals.validate_decimal_precision(38)?;
        }
        Ok(result)
    };
    Kernel::new(name, returns, move |args| {
        apply(&args[0], &args[1], checked)
    })
}
