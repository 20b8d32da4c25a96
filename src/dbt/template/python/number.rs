//! Integers, floats and decimals: their arithmetic, rounding and text.

use std::cmp::Ordering;
use std::num::NonZeroU64;

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};

use super::{Args, EvalError, Operator, Result, Value, fail};

pub(super) const METHODS: &str = "is_integer normalize quantize to_integral_value";

/// The digits that Python's decimals keep.
const PRECISION: NonZeroU64 = NonZeroU64::MIN.saturating_add(27);
/// Beyond this power of ten, aligning two decimals would take too much memory.
const MAX_EXPONENT: i64 = 10_000;

/// Two numbers in the type that they are combined in.
enum Pair {
    Ints(i128, i128),
    Floats(f64, f64),
    Decimals(BigDecimal, BigDecimal),
}

pub(super) fn as_decimal(value: &Value) -> Option<BigDecimal> {
    match value {
        Value::Decimal(value) => Some(BigDecimal::clone(value)),
        other => other.as_wide_int().map(BigDecimal::from),
    }
}

fn pair(left: &Value, right: &Value) -> Option<Pair> {
    if let (Some(left), Some(right)) = (left.as_wide_int(), right.as_wide_int()) {
        return Some(Pair::Ints(left, right));
    }
    if let (Some(left), Some(right)) = (as_decimal(left), as_decimal(right)) {
        return Some(Pair::Decimals(left, right));
    }
    Some(Pair::Floats(left.as_float()?, right.as_float()?))
}

pub(super) fn compare(left: &Value, right: &Value) -> Option<Ordering> {
    match pair(left, right)? {
        Pair::Ints(left, right) => Some(left.cmp(&right)),
        Pair::Floats(left, right) => left.partial_cmp(&right),
        Pair::Decimals(left, right) => Some(left.cmp(&right)),
    }
}

fn too_large() -> Box<EvalError> {
    EvalError::error("this number is too large")
}

/// `None` unless both are numbers.
pub(super) fn operate(operator: Operator, left: &Value, right: &Value) -> Option<Result<Value>> {
    use Operator::{Divide, FloorDivide, Remainder};
    let pair = pair(left, right)?;
    if matches!(operator, Divide | FloorDivide | Remainder) && !right.is_true() {
        return Some(fail("division by zero"));
    }
    Some(match pair {
        Pair::Ints(left, right) => of_ints(operator, left, right).ok_or_else(too_large),
        Pair::Floats(left, right) => Ok(of_floats(operator, left, right)),
        Pair::Decimals(left, right) => of_decimals(operator, left, right).ok_or_else(too_large),
    })
}

fn of_ints(operator: Operator, left: i128, right: i128) -> Option<Value> {
    // Python rounds a quotient down, so a remainder has the divisor's sign.
    let remainder = || match left.checked_rem(right)? {
        rest if rest != 0 && (rest < 0) != (right < 0) => Some(rest + right),
        rest => Some(rest),
    };
    Some(Value::Int(match operator {
        Operator::Add => left.checked_add(right)?,
        Operator::Subtract => left.checked_sub(right)?,
        Operator::Multiply => left.checked_mul(right)?,
        Operator::FloorDivide => left.checked_sub(remainder()?)?.checked_div(right)?,
        Operator::Remainder => remainder()?,
        Operator::Power if right >= 0 => left.checked_pow(right.try_into().ok()?)?,
        Operator::Divide | Operator::Power => {
            return Some(of_floats(operator, left as f64, right as f64));
        }
    }))
}

fn of_floats(operator: Operator, left: f64, right: f64) -> Value {
    let remainder = || match left % right {
        0.0 => 0.0_f64.copysign(right),
        rest if (rest < 0.0) != (right < 0.0) => rest + right,
        rest => rest,
    };
    Value::Float(match operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Divide => left / right,
        Operator::FloorDivide => ((left - remainder()) / right).round(),
        Operator::Remainder => remainder(),
        Operator::Power => left.powf(right),
    })
}

fn of_decimals(operator: Operator, left: BigDecimal, right: BigDecimal) -> Option<Value> {
    let (ours, theirs) = (
        left.fractional_digit_count(),
        right.fractional_digit_count(),
    );
    // A result keeps the places that its operands suggest, as in 1.50 * 2 = 3.00.
    let (exact, places) = match operator {
        Operator::Add => (left + right, ours.max(theirs)),
        Operator::Subtract => (left - right, ours.max(theirs)),
        Operator::Multiply => (left * right, ours + theirs),
        Operator::Divide => (left / right, ours - theirs),
        Operator::FloorDivide => ((left / right).with_scale(0), 0),
        Operator::Remainder => (left % right, ours.max(theirs)),
        Operator::Power => match right.to_i64().filter(|_| right.is_integer()) {
            Some(power @ 0..=1000) => (left.powi(power), ours * power),
            _ => return Some(of_floats(operator, left.to_f64()?, right.to_f64()?)),
        },
    };
    let exact = exact.normalized();
    let places = match exact.is_zero() {
        true => places,
        false => places.max(exact.fractional_digit_count()),
    };
    if places.abs() > MAX_EXPONENT {
        return None;
    }
    let result = exact.with_scale(places);
    Some(Value::from(match result.digits() > PRECISION.get() {
        true => result.with_precision_round(PRECISION, RoundingMode::HalfEven),
        false => result,
    }))
}

/// Python's `round(value, places)`.
pub fn round(value: &Value, places: i64) -> Result<Value> {
    let places = places.clamp(-400, 400);
    let rounded = |exact: &BigDecimal| exact.with_scale_round(places, RoundingMode::HalfEven);
    Ok(match value.defined()? {
        Value::Decimal(exact) => rounded(exact).into(),
        Value::Float(float) => match BigDecimal::try_from(*float) {
            Ok(exact) => {
                let nearest = Value::from(rounded(&exact)).as_float().unwrap_or(*float);
                Value::Float(nearest.copysign(*float))
            }
            Err(_) => value.clone(),
        },
        other => match as_decimal(other) {
            Some(exact) => Value::Int(rounded(&exact).to_i128().ok_or_else(too_large)?),
            None => return fail(format!("{} cannot be rounded", other.type_name())),
        },
    })
}

/// Python's `float(value)`.
pub fn to_float(value: &Value) -> Option<f64> {
    match value {
        Value::Str(text) => text.trim().replace('_', "").parse().ok(),
        other => other.as_float(),
    }
}

/// Python's `int(value, base)`, or else `int(float(value))`.
pub fn to_int(value: &Value, base: u32) -> Option<i128> {
    let whole = match value {
        Value::Str(text) if (2..=36).contains(&base) => {
            let digits = text.trim().replace('_', "").to_lowercase();
            let prefix = match base {
                2 => "0b",
                8 => "0o",
                16 => "0x",
                _ => "",
            };
            i128::from_str_radix(digits.strip_prefix(prefix).unwrap_or(&digits), base).ok()
        }
        Value::Decimal(exact) => exact.with_scale(0).to_i128(),
        other => other.as_wide_int(),
    };
    whole.or_else(|| to_float(value)?.trunc().to_i128())
}

pub(super) fn call(value: &Value, method: &str, args: Args) -> Result<Value> {
    match (method, value) {
        ("is_integer", _) => Ok(value.as_float().is_some_and(|it| it.fract() == 0.0).into()),
        ("normalize", Value::Decimal(exact)) => Ok(exact.normalized().into()),
        ("to_integral_value", Value::Decimal(_)) => round(value, 0),
        ("quantize", Value::Decimal(_)) => {
            let like = as_decimal(&args.one("exp")?);
            round(value, like.map_or(0, |it| it.fractional_digit_count()))
        }
        _ => fail(format!("{} has no method `{method}`", value.type_name())),
    }
}

/// The shortest text that reads back as the same float: `0.1`, `100.0`, `1e-05`, `1e+16`.
pub fn float_text(value: f64) -> String {
    if value.is_nan() {
        return "nan".to_owned();
    }
    if value == 0.0 || value.is_infinite() || (1e-4..1e16).contains(&value.abs()) {
        return format!("{value:?}");
    }
    with_long_exponent(&format!("{value:e}"))
}

/// `1.5e7` as `1.5e+07`.
pub(super) fn with_long_exponent(text: &str) -> String {
    match text.split_once('e') {
        Some((digits, power)) => format!("{digits}e{:+03}", power.parse::<i32>().unwrap_or(0)),
        None => text.to_owned(),
    }
}

/// `1.50`, but `1E+16` and `1E-7` where zeros would have to be made up or be many.
pub(super) fn decimal_text(value: &BigDecimal) -> String {
    let (int, places) = value.as_bigint_and_exponent();
    let text = int.to_string();
    let (sign, digits) = text.split_at(usize::from(text.starts_with('-')));
    let power = digits.len() as i64 - 1 - places;
    match usize::try_from(places) {
        Ok(0) => text,
        Ok(places) if power >= -6 => {
            let digits = format!("{digits:0>width$}", width = places + 1);
            let (whole, fraction) = digits.split_at(digits.len() - places);
            format!("{sign}{whole}.{fraction}")
        }
        _ => {
            let (first, rest) = digits.split_at(1);
            let point = if rest.is_empty() { "" } else { "." };
            format!("{sign}{first}{point}{rest}E{power:+}")
        }
    }
}
