//! DuckDB's casts, over arrays.

pub(crate) mod fast_parse;
pub(super) mod format;
pub(super) mod instant;
pub(super) mod integers;
mod nested;
mod parse;
mod parse_time;

use datafusion::arrow::array::new_null_array;
use datafusion::arrow::compute::{CastOptions, cast, cast_with_options};
use datafusion::arrow::datatypes::{Decimal128Type, Float32Type, Float64Type, i256};
use datafusion::common::DataFusionError;

use super::prelude::*;
use super::{decimal, json};
use crate::sql::errors::{Mistake, excerpt};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum OnFailure {
    Error,
    Null,
}

/// `values` as the type `to`. Between types that have no cast, only NULL succeeds.
pub(in crate::sql) fn array(
    values: &ArrayRef,
    to: &DataType,
    on_failure: OnFailure,
) -> Result<ArrayRef> {
    if values.data_type() == to {
        return Ok(Arc::clone(values));
    }
    if values.logical_null_count() == values.len() {
        return Ok(new_null_array(to, values.len()));
    }
    if let DataType::Dictionary(_, inner) = values.data_type() {
        return array(&cast(values, inner)?, to, on_failure);
    }
    if let Some(done) = json::convert(values, to, on_failure) {
        return done;
    }
    let result = attempt(values, to, on_failure)?;
    if on_failure == OnFailure::Error
        && let Some(lost) = result.logical_nulls()
        && lost.null_count() > values.logical_null_count()
        && let Some(row) = (0..lost.len()).find(|&row| lost.is_null(row) && values.is_valid(row))
    {
        return Err(refusal(&values.slice(row, 1), to)?);
    }
    Ok(result)
}

fn refusal(value: &ArrayRef, to: &DataType) -> Result<DataFusionError> {
    let text = excerpt(format::text(value)?.as_string_view().value(0));
    let (from, name) = (value.data_type(), types::name(to));
    if !from.is_string() {
        let message = format!("cannot cast the {} {text} to {name}", types::name(from));
        return Ok(DataFusionError::Execution(message));
    }
    let mistake = match text.is_empty() {
        true => Mistake::UsedAsText(to.clone()),
        false => Mistake::BadText(to.clone()),
    };
    Ok(mistake.attach(DataFusionError::Execution(format!(
        "cannot cast '{text}' to {name}"
    ))))
}

/// Gives NULL for what cannot be cast. `on_failure` is for the parts of nested values.
fn attempt(values: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let from = values.data_type();
    let both = |test: fn(&DataType) -> bool| test(from) && test(to);
    match from {
        _ if to.is_string() => Ok(cast(&format::text(values)?, to)?),
        _ if from.is_string() && to.is_nested() => nested::parse(values, to, on_failure),
        _ if from.is_string() => parse::text(values, to),
        _ if both(DataType::is_nested) => nested::convert(values, to, on_failure),
        _ if both(|found| found.is_numeric() || *found == DataType::Boolean) => number(values, to),
        _ if both(is_instant) => instant::convert(values, to),
        DataType::Timestamp(..) if is_time(to) => instant::time_of_day(values, to),
        DataType::Interval(_) if matches!(to, DataType::Duration(_)) => instant::length(values, to),
        _ if both(is_time) || both(is_interval) || both(DataType::is_binary) => {
            Ok(cast(values, to)?)
        }
        _ => Ok(new_null_array(to, values.len())),
    }
}

/// Arrow's cast.
pub(super) fn plain(array: &ArrayRef, to: &DataType, on_failure: OnFailure) -> Result<ArrayRef> {
    let options = CastOptions {
        safe: on_failure == OnFailure::Null,
        ..CastOptions::default()
    };
    Ok(cast_with_options(array, to, &options)?)
}

/// To an integer, a float rounds half to even and a decimal half away from zero.
fn number(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::{Boolean, Decimal128, Float32, Float64, Int8};
    if let Some(done) = decimal::cast(values, to) {
        return Ok(done);
    }
    let from = values.data_type();
    let step: ArrayRef = match (from, to) {
        (Boolean, _) => cast(values, &Int8)?,
        (Float64, Float32) => {
            let narrow = |x: f64| Some(x as f32).filter(|y| y.is_finite() == x.is_finite());
            let doubles = values.as_primitive::<Float64Type>();
            Arc::new(doubles.unary_opt::<_, Float32Type>(narrow))
        }
        (Decimal128(_, scale @ 0..), Float32 | Float64 | Boolean) => {
            let unit = 10_i128.pow(scale.unsigned_abs().into());
            let digits = values.as_primitive::<Decimal128Type>();
            Arc::new(digits.unary::<_, Float64Type>(|digits| ratio(digits, unit)))
        }
        _ if from.is_floating() && to.is_integer() => {
            let doubles = cast(values, &Float64)?;
            let doubles = doubles.as_primitive::<Float64Type>();
            Arc::new(doubles.unary::<_, Float64Type>(f64::round_ties_even))
        }
        _ if from.is_decimal() && to.is_integer() => cast(values, &HUGEINT)?,
        _ => Arc::clone(values),
    };
    Ok(cast(&step, to)?)
}

/// The double that is nearest to `dividend / divisor`, for a positive divisor.
pub(super) fn ratio(dividend: i128, divisor: i128) -> f64 {
    let bits = |value: i128| 128 - value.unsigned_abs().leading_zeros();
    let is_exact = |value: i128| bits(value) <= f64::MANTISSA_DIGITS + value.trailing_zeros();
    if is_exact(dividend) && is_exact(divisor) {
        return dividend as f64 / divisor as f64;
    }
    // A quotient of 55 bits or more, the last of which is set if anything remains, rounds as the
    // true one does.
    let shift = (56 + bits(divisor)).saturating_sub(bits(dividend));
    let scaled = i256::from_parts(dividend.unsigned_abs(), 0) << shift as u8;
    let divisor = i256::from_i128(divisor);
    let quotient = scaled / divisor;
    let digits = quotient.to_parts().0 | u128::from(quotient * divisor != scaled);
    let power = f64::from_bits(u64::from(1023 + shift) << 52);
    (digits as f64 / power).copysign(dividend as f64)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::ratio;

    proptest! {
        #[test]
        fn a_decimal_becomes_the_double_that_its_text_does(digits: i128, cut in 1..127_u32, scale in 0..=38_u32) {
            let digits = digits >> cut;
            let parsed: f64 = format!("{digits}e-{scale}").parse().unwrap();
            prop_assert_eq!(ratio(digits, 10_i128.pow(scale)), parsed);
        }
    }
}
