//! Functions that choose among their arguments.

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::compute::is_not_null;
use datafusion::arrow::compute::kernels::zip::zip;
use datafusion::functions::core;
use datafusion::logical_expr::{Case, Operator};

use super::common_type::{for_equality, required};
use super::prelude::*;
use super::{Expand, arithmetic, compare};

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "__eager_coalesce" => eager_coalesce,
    "__not" => |args| take::<1>(args, "NOT").map(|[test]| !convert(test, &DataType::Boolean)),
    "coalesce" => coalesce,
    "div0" => div0,
    "equal_null" => |args| compare::operator(Operator::IsNotDistinctFrom, args),
    "error" => error,
    "greatest" => |args| compare::extreme(args, true),
    "if" | "iff" => choice,
    "ifnull" | "nvl" => if_null,
    "least" => |args| compare::extreme(args, false),
    "nullif" => null_if,
    "nullifzero" => |args| {
        let [value] = take(args, "nullifzero(number)")?;
        null_if(vec![value, zero()])
    },
    "nvl2" => |args| {
        let [test, then, otherwise] = take(args, "nvl2(value, if_not_null, if_null)")?;
        case(test.expr.is_not_null(), then, otherwise)
    },
    "safe_divide" => safe_divide,
    // `typing` wraps the result in `attempt::or_null`, which needs the schema.
    "try" => |args| take::<1>(args, "try(expression)").map(|[value]| value.expr),
    "zeroifnull" => |args| {
        let [value] = take(args, "zeroifnull(number)")?;
        coalesce(vec![value, zero()])
    },
};

fn zero() -> Typed {
    Typed::of(lit(0), DataType::Int32)
}

fn null() -> Typed {
    Typed::of(Expr::default(), DataType::Null)
}

pub(super) fn case(test: Expr, then: Typed, otherwise: Typed) -> Result<Expr> {
    let results = [then, otherwise];
    let to = required(&results, "if")?;
    let [then, otherwise] = results.map(|result| Box::new(convert(result, &to)));
    let branches = vec![(Box::new(test), then)];
    Ok(Expr::Case(Case::new(None, branches, Some(otherwise))))
}

fn choice(args: Vec<Typed>) -> Result<Expr> {
    let [test, then, otherwise] = take(args, "if(condition, then, else)")?;
    case(convert(test, &DataType::Boolean), then, otherwise)
}

fn coalesce(args: Vec<Typed>) -> Result<Expr> {
    let to = required(&args, "coalesce")?;
    // The optimizer repeats each argument, which would double with each `FULL JOIN ... USING`.
    let flat = |arg: Typed| match convert(arg, &to) {
        Expr::ScalarFunction(inner) if inner.func == core::coalesce() => inner.args,
        other => vec![other],
    };
    let mut args: Vec<Expr> = args.into_iter().flat_map(flat).collect();
    match args.len() {
        0 => plan_err!("coalesce needs an argument"),
        count if count == 1 || to.is_null() => Ok(args.remove(count - 1)),
        _ => Ok(core::coalesce().call(args)),
    }
}

/// One that computes all its arguments, and that the optimizer leaves as it is.
fn eager_coalesce(args: Vec<Typed>) -> Result<Expr> {
    let to = required(&args, "coalesce")?;
    if to.is_null() || to.is_nested() {
        return coalesce(args);
    }
    let args: Vec<_> = args.into_iter().map(|arg| convert(arg, &to)).collect();
    let kernel = Kernel::over_arrays("first_not_null", to, |args| {
        let mut found = args[0].clone();
        for next in &args[1..] {
            if found.logical_null_count() > 0 {
                found = zip(&is_not_null(&found)?, &found, next)?;
            }
        }
        Ok(found)
    });
    Ok(kernel.with_id(crate::sql::FunctionId::Coalesce).call(args))
}

fn if_null(args: Vec<Typed>) -> Result<Expr> {
    coalesce(take::<2>(args, "ifnull(value, other)")?.into())
}

/// The result has the first argument's type, whichever type the two are compared in.
fn null_if(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, "nullif(value, other)")?;
    let to = for_equality(&args)?;
    let is_plain = !(to.is_null() || to.is_nested() || to.is_floating() || is_interval(&to));
    if is_plain && to == args[0].data_type {
        return Ok(core::nullif().call(args.map(|arg| convert(arg, &to)).into()));
    }
    let value = args[0].clone();
    case(compare::operator(Operator::Eq, args.into())?, null(), value)
}

fn error(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::over_arrays("error", DataType::Null, |args| {
        match args[0].as_string_view().iter().flatten().next() {
            Some(message) => exec_err!("{message}"),
            None => Ok(new_null_array(&DataType::Null, args[0].len())),
        }
    });
    kernel.bind(args, "error(message)", &[TEXT], 0)
}

/// BigQuery's: NULL for a divisor of zero.
fn safe_divide(args: Vec<Typed>) -> Result<Expr> {
    let [dividend, divisor] = take(args, "safe_divide(dividend, divisor)")?;
    let divisor = divisor.cast(&DataType::Float64);
    let divisor = Typed::of(null_if(vec![divisor, zero()])?, DataType::Float64);
    arithmetic::divide(vec![dividend, divisor])
}

/// Snowflake's: zero for a divisor of zero.
fn div0(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("div0", DataType::Float64, |row| {
        let (dividend, divisor) = (row.double(0), row.double(1));
        Ok(if divisor == 0.0 {
            0.0
        } else {
            dividend / divisor
        }
        .into())
    });
    let parameters = [DataType::Float64, DataType::Float64];
    kernel.bind(args, "div0(dividend, divisor)", &parameters, 0)
}
