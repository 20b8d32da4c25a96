//! Functions of numbers. Outside its domain a function gives NaN or infinity, as in DuckDB.

mod bits;
mod hash;
mod round;

use std::f64::consts::PI;

use datafusion::arrow::datatypes::DataType::{Boolean, Float32, Float64};
use datafusion::arrow::datatypes::Float64Type;
use datafusion::functions::math;
use datafusion::logical_expr::Operator;

use super::arithmetic::{self, float_type, number_type, over_integers, whole_type};
use super::prelude::*;
use super::{Expand, time};
use round::Rounding;

pub(super) const VERIFIED: &[&str] = &["pi", "random"];

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "&" => |args| bits::combine(Operator::BitwiseAnd, args),
    "|" => |args| bits::combine(Operator::BitwiseOr, args),
    "<<" => bits::shift_left,
    ">>" => bits::shift_right,
    "__bit_not" => bits::not,
    "abs" => abs,
    "acos" => |args| unary("acos", args, f64::acos),
    "acosh" => |args| unary("acosh", args, f64::acosh),
    "asin" => |args| unary("asin", args, f64::asin),
    "asinh" => |args| unary("asinh", args, f64::asinh),
    "atan" => |args| unary("atan", args, f64::atan),
    "atan2" => |args| binary("atan2", args, f64::atan2),
    "atanh" => |args| unary("atanh", args, f64::atanh),
    "binom" => binomial,
    "bit_count" => bits::count,
    "cbrt" => |args| unary("cbrt", args, f64::cbrt),
    "ceil" | "ceiling" => |args| round::to_whole(Rounding::Up, args),
    "cos" => |args| unary("cos", args, f64::cos),
    "cosh" => |args| unary("cosh", args, f64::cosh),
    "cot" => |args| unary("cot", args, |x| 1.0 / x.tan()),
    "degrees" => |args| unary("degrees", args, |x| x * (180.0 / PI)),
    "even" => |args| unary("even", args, even),
    "exp" => |args| unary("exp", args, f64::exp),
    "factorial" => factorial,
    "fdiv" => floor_divide,
    "floor" => |args| round::to_whole(Rounding::Down, args),
    "fmod" => floor_remainder,
    "gamma" => |args| unary("gamma", args, gamma),
    "gcd" | "greatest_common_divisor" => gcd,
    "hash" => hash::hash,
    "isfinite" => |args| test("isfinite", args, f64::is_finite),
    "isinf" => |args| test("isinf", args, f64::is_infinite),
    "isnan" => |args| test("isnan", args, f64::is_nan),
    "lcm" | "least_common_multiple" => lcm,
    "lgamma" => |args| unary("lgamma", args, log_gamma),
    "ln" => |args| unary("ln", args, f64::ln),
    "log" => |args| match args.len() {
        2 => binary("log", args, |base, x| x.log10() / base.log10()),
        _ => unary("log", args, f64::log10),
    },
    "log10" => |args| unary("log10", args, f64::log10),
    "log2" => |args| unary("log2", args, f64::log2),
    "nextafter" => next_after,
    "pow" | "power" => power,
    "radians" => |args| unary("radians", args, |x| x * (PI / 180.0)),
    "round" => |args| round::to_digits(Rounding::HalfAway, args),
    "round_even" | "roundbankers" => |args| round::to_digits(Rounding::HalfEven, args),
    "sign" => sign,
    "signbit" => |args| test("signbit", args, f64::is_sign_negative),
    "sin" => |args| unary("sin", args, f64::sin),
    "sinh" => |args| unary("sinh", args, f64::sinh),
    "sqrt" => |args| unary("sqrt", args, f64::sqrt),
    "tan" => |args| unary("tan", args, f64::tan),
    "tanh" => |args| unary("tanh", args, f64::tanh),
    "trunc" => |args| round::to_digits(Rounding::TowardsZero, args),
    "xor" => |args| bits::combine(Operator::BitwiseXor, args),
};

/// Arrow sorts a negative NaN below every number, and tells it from a positive one.
#[inline]
pub(super) fn positive_nan(value: f64) -> f64 {
    if value.is_nan() { f64::NAN } else { value }
}

pub(super) fn unary(name: &str, args: Vec<Typed>, function: fn(f64) -> f64) -> Result<Expr> {
    let kernel = Kernel::over_arrays(name, Float64, move |args| {
        let values = args[0].as_primitive::<Float64Type>();
        Ok(Arc::new(
            values.unary::<_, Float64Type>(|x| positive_nan(function(x))),
        ))
    });
    kernel.infallible().strict().bind(args, name, &[Float64], 0)
}

fn binary(name: &str, args: Vec<Typed>, function: fn(f64, f64) -> f64) -> Result<Expr> {
    let kernel = Kernel::rows(name, Float64, move |row| {
        Ok(positive_nan(function(row.double(0), row.double(1))).into())
    });
    kernel.bind(args, name, &[Float64, Float64], 0)
}

pub(super) fn power(args: Vec<Typed>) -> Result<Expr> {
    binary("power", args, f64::powf)
}

fn test(name: &str, args: Vec<Typed>, holds: fn(f64) -> bool) -> Result<Expr> {
    let [value] = take(args, name)?;
    if is_instant(value.value_type()) && matches!(name, "isfinite" | "isinf") {
        let finite = time::is_finite(value)?;
        return Ok(if name == "isinf" { !finite } else { finite });
    }
    let kernel = Kernel::rows(name, Boolean, move |row| Ok(holds(row.double(0)).into()));
    kernel.bind(vec![value], name, &[Float64], 0)
}

fn abs(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 1] = take(args, "abs(number)")?;
    let to = number_type("abs", &args)?;
    Ok(math::abs().call(args.map(|arg| convert(arg, &to)).into()))
}

fn sign(args: Vec<Typed>) -> Result<Expr> {
    let kernel = Kernel::rows("sign", DataType::Int8, |row| {
        Ok((i32::from(row.double(0) > 0.0) - i32::from(row.double(0) < 0.0)).into())
    });
    kernel.bind(args, "sign(number)", &[Float64], 0)
}

/// The next even number away from zero.
fn even(value: f64) -> f64 {
    ((value.abs() / 2.0).ceil() * 2.0).copysign(value)
}

fn floor_divide(args: Vec<Typed>) -> Result<Expr> {
    let to = float_type(&number_type("fdiv", &args)?);
    let quotient = Typed::of(arithmetic::divide(args)?, to);
    round::to_whole(Rounding::Down, vec![quotient])
}

/// The remainder with the divisor's sign.
fn floor_remainder(args: Vec<Typed>) -> Result<Expr> {
    let to = float_type(&number_type("fmod", &args)?);
    let remainder = binary("fmod", args, |x, y| match x % y {
        rest if rest != 0.0 && (rest < 0.0) != (y < 0.0) => rest + y,
        rest => rest,
    })?;
    Ok(convert(Typed::of(remainder, Float64), &to))
}

fn next_after(args: Vec<Typed>) -> Result<Expr> {
    let to = float_type(&number_type("nextafter", &args)?);
    let narrow = to == Float32;
    let kernel = Kernel::rows("nextafter", to.clone(), move |row| {
        let (from, towards) = (row.double(0), row.double(1));
        let next = match from.partial_cmp(&towards) {
            None => f64::NAN,
            Some(order) if order.is_eq() => towards,
            Some(order) if narrow && order.is_lt() => (from as f32).next_up().into(),
            Some(_) if narrow => (from as f32).next_down().into(),
            Some(order) if order.is_lt() => from.next_up(),
            Some(_) => from.next_down(),
        };
        Ok(next.into())
    });
    kernel.bind(args, "nextafter(from, towards)", &[to.clone(), to], 0)
}

fn common_divisor(mut a: i128, mut b: i128) -> i128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a.abs()
}

/// A function of two integers that gives a BIGINT, or a HUGEINT if one of them is that.
fn of_bigints(
    name: &'static str,
    args: Vec<Typed>,
    function: fn(i128, i128) -> Option<i128>,
) -> Result<Expr> {
    let args: [Typed; 2] = take(args, name)?;
    let to = match whole_type(name, &args)? {
        DataType::UInt64 | DataType::Decimal128(..) => HUGEINT,
        _ => DataType::Int64,
    };
    over_integers(name, args.into(), &to, function)
}

fn gcd(args: Vec<Typed>) -> Result<Expr> {
    of_bigints("gcd", args, |a, b| Some(common_divisor(a, b)))
}

fn lcm(args: Vec<Typed>) -> Result<Expr> {
    of_bigints("lcm", args, |a, b| match common_divisor(a, b) {
        0 => Some(0),
        divisor => (a / divisor).checked_mul(b)?.checked_abs(),
    })
}

fn factorial(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 1] = take(args, "factorial(integer)")?;
    over_integers("factorial", args.into(), &HUGEINT, |n, _| {
        (1..=n).try_fold(1, i128::checked_mul).filter(|_| n >= 0)
    })
}

fn binomial(args: Vec<Typed>) -> Result<Expr> {
    let args: [Typed; 2] = take(args, "binom(n, k)")?;
    over_integers("binom", args.into(), &HUGEINT, |n, k| match n - k {
        _ if n < 0 || k < 0 => None,
        ..0 => Some(0),
        rest => (1..=k.min(rest)).try_fold(1_i128, |ways, step| {
            let shared = common_divisor(ways, step);
            (ways / shared).checked_mul((n - step + 1) / (step / shared))
        }),
    })
}

/// What Stirling's series adds to the logarithm of the gamma function. Exact enough from 15 on.
fn stirling(x: f64) -> f64 {
    let terms = [
        1.0 / 1188.0,
        -1.0 / 1680.0,
        1.0 / 1260.0,
        -1.0 / 360.0,
        1.0 / 12.0,
    ];
    terms.iter().fold(0.0, |sum, term| sum / (x * x) + term) / x
}

fn gamma(x: f64) -> f64 {
    match x {
        0.0 => f64::INFINITY.copysign(x),
        172.0.. => f64::INFINITY,
        ..0.0 if x.fract() == 0.0 => f64::NAN,
        ..0.0 => PI / ((PI * (x % 2.0)).sin() * gamma(1.0 - x)),
        _ if x.fract() == 0.0 => (1..x as u32).map(f64::from).product(),
        ..15.0 => gamma(x + 1.0) / x,
        _ => {
            let root = x.powf(x / 2.0 - 0.25);
            root * (-x).exp() * root * (2.0 * PI).sqrt() * stirling(x).exp()
        }
    }
}

fn log_gamma(x: f64) -> f64 {
    match x {
        _ if x.is_infinite() || (x <= 0.0 && x.fract() == 0.0) => f64::INFINITY,
        ..0.0 => (PI / (PI * (x % 2.0)).sin().abs()).ln() - log_gamma(1.0 - x),
        ..15.0 => gamma(x).ln(),
        _ => (x - 0.5) * x.ln() - x + (2.0 * PI).ln() / 2.0 + stirling(x),
    }
}
