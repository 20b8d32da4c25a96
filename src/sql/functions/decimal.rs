//! Decimal arithmetic and casts for values that fit 64 bits, as nearly all do.
//!
//! Each function makes one pass with no check that branches. It gives `None` if any value, even one
//! under a NULL, is too large or would overflow, and the caller then takes the general way.

use datafusion::arrow::array::{Datum, Decimal128Array, Float64Array};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::{Decimal128Type, Float64Type};
use datafusion::logical_expr::Operator;

use super::convert::integers;
use super::prelude::*;

pub(super) const POWERS_OF_TEN: [i128; 39] = {
    let (mut powers, mut at) = ([1; 39], 1);
    while at < powers.len() {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

fn power_of_ten(digits: i8) -> Option<i64> {
    10_i64.checked_pow(digits.try_into().ok()?)
}

/// Not zero if the value needs more than 64 bits.
#[inline]
fn excess(value: i128) -> i64 {
    (value >> 64) as i64 ^ (value as i64 >> 63)
}

#[inline]
fn product(a: i64, b: i64) -> i128 {
    i128::from(a) * i128::from(b)
}

/// What `function` gives for each of the `pairs`, as the decimal type `to`.
#[inline]
fn collect(
    pairs: impl ExactSizeIterator<Item = (i128, i128)>,
    nulls: Option<NullBuffer>,
    to: &DataType,
    function: impl Fn(i64, i64) -> i128,
) -> Option<ArrayRef> {
    let DataType::Decimal128(precision, _) = *to else {
        return None;
    };
    let (most, mut failed) = (10_u128.pow(precision.into()) - 1, 0);
    let mut results = vec![0; pairs.len()];
    for (result, (a, b)) in results.iter_mut().zip(pairs) {
        *result = function(a as i64, b as i64);
        let too_large = (*result as u128).wrapping_add(most) > 2 * most;
        failed |= excess(a) | excess(b) | i64::from(too_large);
    }
    let results = Decimal128Array::new(results.into(), nulls);
    (failed == 0).then(|| Arc::new(results.with_data_type(to.clone())) as _)
}

/// `+`, `-` or `*`.
pub(super) fn arithmetic(
    op: Operator,
    left: &dyn Datum,
    right: &dyn Datum,
    to: &DataType,
) -> Option<ArrayRef> {
    let [(left, left_is_scalar), (right, right_is_scalar)] = [left.get(), right.get()];
    let mut a = left.as_primitive_opt::<Decimal128Type>()?;
    let mut b = right.as_primitive_opt::<Decimal128Type>()?;
    let factor = |side: &Decimal128Array| power_of_ten(types::digits(to).1 - side.scale());
    let mut factors = match op {
        Operator::Plus => Some((factor(a)?, factor(b)?)),
        Operator::Minus => Some((factor(a)?, -factor(b)?)),
        Operator::Multiply => None,
        _ => return None,
    };
    if left_is_scalar {
        (a, b, factors) = (b, a, factors.map(|(x, y)| (y, x)));
    }
    let values = a.values().iter().copied();
    if left_is_scalar || right_is_scalar {
        let (constant, nulls) = (b.iter().next()??, a.nulls().cloned());
        let pairs = values.map(|value| (value, constant));
        return match factors {
            Some((x, y)) => collect(pairs, nulls, to, |a, b| product(a, x) + product(b, y)),
            None => collect(pairs, nulls, to, product),
        };
    }
    let pairs = values.zip(b.values().iter().copied());
    let nulls = NullBuffer::union(a.nulls(), b.nulls());
    match factors {
        Some((x, y)) => collect(pairs, nulls, to, |a, b| product(a, x) + product(b, y)),
        None => collect(pairs, nulls, to, product),
    }
}

/// Casts between decimals and integers, doubles or other decimals. Rounds half away from zero.
pub(super) fn cast(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    let nulls = values.nulls().cloned();
    if values.data_type().is_signed_integer() {
        let DataType::Decimal128(_, scale) = *to else {
            return None;
        };
        let (factor, whole) = (power_of_ten(scale)?, integers::widen(values).ok()?);
        let pairs = whole.iter().map(|&value| (value.into(), factor.into()));
        return collect(pairs, nulls, to, product);
    }
    if let (Some(doubles), DataType::Decimal128(_, scale)) =
        (values.as_primitive_opt::<Float64Type>(), to)
    {
        let unit = power_of_ten(*scale)? as f64;
        let pairs = doubles.values().iter().map(|value| {
            let scaled = value * unit;
            let whole = scaled as i64;
            let rounded = whole.wrapping_add(((scaled - whole as f64) * 2.0) as i64);
            // The second is too large where the double is, or is no number.
            (
                rounded.into(),
                if scaled.abs() < 1e18 { 0 } else { i128::MAX },
            )
        });
        return collect(pairs, nulls, to, |rounded, _| rounded.into());
    }
    let decimals = values.as_primitive_opt::<Decimal128Type>()?;
    let (digits, scale) = (decimals.values().iter(), decimals.scale());
    let rounded = |value: i64, unit: i64| value / unit + (value % unit) / (unit - unit / 2);
    let mut failed = 0;
    match *to {
        DataType::Decimal128(_, wanted) => {
            let unit = power_of_ten(wanted.checked_sub(scale)?.checked_abs()?)?;
            let pairs = digits.map(|&value| (value, unit.into()));
            match wanted >= scale {
                true => collect(pairs, nulls, to, product),
                false => collect(pairs, nulls, to, |value, unit| rounded(value, unit).into()),
            }
        }
        // Both sides of the division are exact, so its result is the nearest double.
        DataType::Float64 => {
            let unit = power_of_ten(scale)? as f64;
            let doubles = digits.map(|&value| {
                failed |= excess(value) | ((value as i64).wrapping_add(1 << 53) >> 54);
                value as i64 as f64 / unit
            });
            let doubles = Float64Array::new(doubles.collect(), nulls);
            (failed == 0).then(|| Arc::new(doubles) as _)
        }
        _ if to.is_signed_integer() => {
            let unit = power_of_ten(scale)?;
            let whole = digits.map(|&value| {
                failed |= excess(value);
                rounded(value as i64, unit)
            });
            let whole = integers::narrow(whole.collect(), nulls, to, OnFailure::Error);
            whole.ok().filter(|_| failed == 0)
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::Scalar;
    use datafusion::arrow::compute::{self, kernels::numeric};

    use super::*;

    fn decimals(random: &mut fastrand::Rng, rows: usize) -> ArrayRef {
        let cut = random.u32(58..127);
        let values = (0..rows).map(|_| (random.u8(..8) > 0).then(|| random.i128(..) >> cut));
        let values: Decimal128Array = values.collect();
        Arc::new(values.with_data_type(DataType::Decimal128(38, random.i8(0..7))))
    }

    #[test]
    fn arithmetic_agrees_with_arrows() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let mut side = || -> Box<dyn Datum> {
                match random.u8(..3) {
                    0 => Box::new(Scalar::new(decimals(&mut random, 1))),
                    _ => Box::new(decimals(&mut random, 5)),
                }
            };
            let (a, b) = (side(), side());
            for (op, general) in [
                (Operator::Plus, numeric::add(&*a, &*b)),
                (Operator::Minus, numeric::sub(&*a, &*b)),
                (Operator::Multiply, numeric::mul(&*a, &*b)),
            ] {
                let Ok(general) = general else { continue };
                let general = general.as_primitive::<Decimal128Type>();
                let precision = random.u8(13..=38);
                let to = DataType::Decimal128(precision, general.scale());
                if let Some(found) = arithmetic(op, &*a, &*b, &to) {
                    general.validate_decimal_precision(precision).unwrap();
                    assert_eq!(found.as_primitive(), &general.clone().with_data_type(to));
                    taken += 1;
                }
            }
        }
        assert!(taken > 2000, "{taken}");
    }

    #[test]
    fn casts_agree_with_the_general_ones() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(2), 0);
        for _ in 0..2000 {
            let values = decimals(&mut random, 5);
            let to = DataType::Decimal128(random.u8(8..=38), random.i8(0..8));
            let whole = compute::cast(&values, &HUGEINT).unwrap();
            let ints = compute::cast(&whole, &DataType::Int32).unwrap();
            let digits = values.as_primitive::<Decimal128Type>();
            let unit = 10_i128.pow(digits.scale() as u32);
            let doubles: Float64Array = digits.unary(|digits| convert::ratio(digits, unit));
            let doubles: ArrayRef = Arc::new(doubles);
            for (from, general) in [
                (&doubles, compute::cast(&doubles, &to).unwrap()),
                (&values, compute::cast(&values, &to).unwrap()),
                (&ints, compute::cast(&ints, &to).unwrap()),
                (&values, ints.clone()),
                (&values, doubles.clone()),
            ] {
                if let Some(found) = cast(from, general.data_type()) {
                    assert_eq!(&found, &general);
                    taken += 1;
                }
            }
        }
        assert!(taken > 4000, "{taken}");
    }
}
