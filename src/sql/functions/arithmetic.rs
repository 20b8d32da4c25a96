//! `+ - * / // % ^` on numbers. Nothing wraps, and `/` always gives a float.

use datafusion::arrow::array::Datum;
use datafusion::arrow::compute::kernels::numeric;
use datafusion::arrow::datatypes::{Decimal128Type, Float32Type, Float64Type};
use datafusion::arrow::error::ArrowError;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr_common::datum::apply;

use super::common_type::common_type;
use super::prelude::*;
use super::{Expand, decimal, math, time};

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "+" => |args| binary(Operator::Plus, args),
    "-" => |args| binary(Operator::Minus, args),
    "*" | "multiply" => |args| binary(Operator::Multiply, args),
    "/" => divide,
    "//" | "divide" => divide_whole,
    "%" | "mod" => |args| binary(Operator::Modulo, args),
    "^" => math::power,
    "add" => |mut args| match args.len() {
        1 => Ok(args.remove(0).expr),
        _ => binary(Operator::Plus, args),
    },
    "negate" => negate,
    "subtract" => |args| match args.len() {
        1 => negate(args),
        _ => binary(Operator::Minus, args),
    },
};

type Operation = fn(&dyn Datum, &dyn Datum) -> Result<ArrayRef, ArrowError>;

/// The type in which numbers are computed. A NULL or a text literal goes along with the others.
pub(super) fn number_type(usage: &str, args: &[Typed]) -> Result<DataType> {
    let has_text = args.iter().any(|arg| arg.text_literal().is_some());
    let fits = args.iter().all(|arg| {
        arg.value_type().is_numeric() || arg.data_type.is_null() || arg.text_literal().is_some()
    });
    match common_type(args).filter(|_| fits) {
        Some(DataType::Null) => Ok(DataType::Int64),
        Some(to) if to.is_decimal() && has_text => Ok(DataType::Float64),
        Some(to) if to.is_decimal() => Ok(decimal(&to)),
        Some(DataType::Float16) => Ok(DataType::Float32),
        Some(to) if to.is_numeric() => Ok(to),
        _ => {
            let names: Vec<_> = args.iter().map(|arg| types::name(&arg.data_type)).collect();
            plan_err!(
                "{usage} needs numbers, not {}; add a cast",
                names.join(" and ")
            )
        }
    }
}

fn decimal(number: &DataType) -> DataType {
    let (precision, scale) = types::digits(number);
    DataType::Decimal128(precision, scale)
}

pub(super) fn binary(op: Operator, args: Vec<Typed>) -> Result<Expr> {
    let symbol = op.to_string();
    let args: [Typed; 2] = take(args, &symbol)?;
    if op != Operator::Modulo
        && let Some(temporal) = time::operator(op, &args[0], &args[1])
    {
        return temporal;
    }
    let (name, operation): (_, Operation) = match op {
        Operator::Plus => ("add", numeric::add),
        Operator::Minus => ("subtract", numeric::sub),
        Operator::Multiply => ("multiply", numeric::mul),
        _ => ("remainder", numeric::rem),
    };
    let fallible = op == Operator::Modulo && args[1].expr.any_column_refs();
    let mut to = number_type(&symbol, &args)?;
    if to.is_decimal() {
        // Each side keeps its own scale.
        let own = |arg: &Typed| types::digits(if to == HUGEINT { &to } else { arg.value_type() });
        let digits = args.each_ref().map(own);
        if let Some(returns) = decimal_result(op, digits)? {
            let args = args.map(|arg| {
                let own = decimal(arg.value_type());
                convert(arg, &own)
            });
            let to = returns.clone();
            let kernel = Kernel::new(name, returns, move |args| {
                apply(&args[0], &args[1], |left, right| match decimal::arithmetic(
                    op, left, right, &to,
                ) {
                    Some(result) => Ok(result),
                    None => normalize(operation(left, right)?, &to),
                })
            });
            return Ok(identified(kernel, op).with_may_fail(fallible).call(args));
        }
        to = DataType::Float64;
    }
    let kernel = identified(kernel(name, to.clone(), operation), op).with_may_fail(fallible);
    Ok(kernel.call(args.map(|arg| convert(arg, &to))))
}

/// `None` where DuckDB computes in doubles.
fn decimal_result(op: Operator, [(p1, s1), (p2, s2)]: [(u8, i8); 2]) -> Result<Option<DataType>> {
    let whole = (p1 as i8 - s1).max(p2 as i8 - s2) as u8;
    let (precision, scale) = match op {
        Operator::Multiply if s1 + s2 > 38 => {
            return plan_err!(
                "the product would have {} digits after the point, and 38 is the most; \
                 cast a side to DOUBLE or to a smaller scale",
                s1 + s2
            );
        }
        // A product of two 64-bit decimals stays one.
        Operator::Multiply if p1.max(p2) <= 18 && s1 + s2 < 18 => ((p1 + p2).min(18), s1 + s2),
        Operator::Multiply => (p1 + p2, s1 + s2),
        Operator::Modulo if whole + s1.max(s2) as u8 > 38 => return Ok(None),
        Operator::Modulo => (whole + s1.max(s2) as u8, s1.max(s2)),
        _ => (whole + s1.max(s2) as u8 + 1, s1.max(s2)),
    };
    Ok(Some(DataType::Decimal128(precision.min(38), scale)))
}

pub(super) fn divide(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, "/")?;
    if let Some(temporal) = time::operator(Operator::Divide, &args[0], &args[1]) {
        return temporal;
    }
    let to = float_type(&number_type("/", &args)?);
    let kernel = identified(kernel("divide", to.clone(), numeric::div), Operator::Divide);
    Ok(kernel.infallible().call(args.map(|arg| convert(arg, &to))))
}

/// FLOAT for FLOAT, and DOUBLE for any other number.
pub(super) fn float_type(number: &DataType) -> DataType {
    match number {
        DataType::Float32 => DataType::Float32,
        _ => DataType::Float64,
    }
}

/// `//` cuts towards zero for integers and is `/` for the rest. A zero divisor is an error.
fn divide_whole(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, "//")?;
    let found = number_type("//", &args)?;
    let (kernel, to) = if found.is_integer() {
        (kernel("quotient", found.clone(), numeric::div), found)
    } else if found == HUGEINT {
        let kernel = Kernel::rows("quotient", HUGEINT, |row| {
            let quotient = row.decimal(0).checked_div(row.decimal(1));
            Ok(quotient.ok_or(ArrowError::DivideByZero)?.into())
        });
        (kernel, found)
    } else {
        let to = float_type(&found);
        let kernel = Kernel::rows("quotient", to.clone(), |row| {
            if row.double(1) == 0.0 {
                return Err(ArrowError::DivideByZero.into());
            }
            Ok(math::positive_nan(row.double(0) / row.double(1)).into())
        });
        (kernel, to)
    };
    let kernel = kernel.with_may_fail(args[1].expr.any_column_refs());
    Ok(kernel.call(args.map(|arg| convert(arg, &to))))
}

fn negate(args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, "-")?;
    if is_interval(value.value_type()) {
        return Ok(time::negate(value));
    }
    let to = number_type("-", std::slice::from_ref(&value))?;
    if let Some(constant) = value.expr.as_literal().filter(|_| value.data_type == to) {
        return Ok(lit(constant.arithmetic_negate()?));
    }
    let returns = to.clone();
    let kernel = Kernel::over_arrays("negate", to.clone(), move |args| {
        Ok(normalize(numeric::neg(&args[0])?, &returns)?)
    });
    Ok(kernel.call([convert(value, &to)]))
}

/// A function of whole numbers that gives a `returns`, or `None` if the result is out of range.
pub(super) fn over_integers(
    name: &'static str,
    args: Vec<Typed>,
    returns: &DataType,
    function: impl Fn(i128, i128) -> Option<i128> + Send + Sync + 'static,
) -> Result<Expr> {
    let wide = |to: &DataType| match to {
        DataType::UInt64 => HUGEINT,
        other => other.clone(),
    };
    let operands = wide(&whole_type(name, &args)?);
    let (count, result) = (args.len(), wide(returns));
    let function: Box<dyn Fn(i128, i128) -> Option<i128> + Send + Sync> = Box::new(function);
    let kernel = Kernel::rows(format!("{name}_{returns}"), result.clone(), move |row| {
        let (a, b) = (row.decimal(0), row.decimal(1));
        match function(a, b).filter(|result| result.unsigned_abs() < 10_u128.pow(38)) {
            Some(result) => Ok(result.into()),
            None if count == 1 => exec_err!("{name} is out of range for {a}"),
            None => exec_err!("{name} is out of range for {a} and {b}"),
        }
    });
    let args: Vec<Expr> = args.into_iter().map(|x| convert(x, &operands)).collect();
    Ok(convert(Typed::of(kernel.call(args), result), returns))
}

pub(super) fn whole_type(usage: &str, args: &[Typed]) -> Result<DataType> {
    match number_type(usage, args)? {
        to if is_whole(&to) => Ok(to),
        to => plan_err!(
            "{usage} needs integers, not {}; add a cast",
            types::name(&to)
        ),
    }
}

/// Also for floats and decimals: the optimizer would take `x % 1` to be zero.
fn identified(kernel: Kernel, op: Operator) -> Kernel {
    kernel
        .with_id(crate::sql::FunctionId::Arithmetic(op))
        .strict()
}

fn kernel(name: &str, returns: DataType, operation: Operation) -> Kernel {
    Kernel::new(name, returns.clone(), move |args| {
        apply(&args[0], &args[1], |left, right| {
            normalize(operation(left, right)?, &returns)
        })
    })
}

/// Gives decimals their type if they fit it, and NaN the sign with which Arrow sorts it last.
fn normalize(result: ArrayRef, to: &DataType) -> Result<ArrayRef, ArrowError> {
    Ok(match *to {
        DataType::Decimal128(precision, _) => {
            let values = result.as_primitive::<Decimal128Type>();
            let bound = 10_u128.pow(precision.into());
            let large = |value: &i128| value.unsigned_abs() >= bound;
            if values.values().iter().any(large) && values.iter().flatten().any(|x| large(&x)) {
                return Err(ArrowError::ArithmeticOverflow(format!(
                    "the result does not fit {}; cast a side to a wider decimal or to DOUBLE",
                    types::name(to)
                )));
            }
            Arc::new(values.clone().with_data_type(to.clone()))
        }
        DataType::Float64 => {
            let values = result.as_primitive::<Float64Type>();
            match values
                .values()
                .iter()
                .fold(false, |nan, x| nan | x.is_nan())
            {
                true => Arc::new(values.unary::<_, Float64Type>(math::positive_nan)),
                false => result,
            }
        }
        DataType::Float32 => {
            let values = result.as_primitive::<Float32Type>();
            Arc::new(values.unary::<_, Float32Type>(|x| if x.is_nan() { f32::NAN } else { x }))
        }
        _ => result,
    })
}
