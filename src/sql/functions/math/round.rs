//! `round`, `round_even`, `trunc`, `floor` and `ceil`.

use crate::sql::functions::arithmetic::{number_type, over_integers};
use crate::sql::functions::decimal::POWERS_OF_TEN;
use crate::sql::functions::prelude::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    HalfAway,
    HalfEven,
    TowardsZero,
    Down,
    Up,
}

impl Rounding {
    fn name(self) -> &'static str {
        match self {
            Self::HalfAway => "round",
            Self::HalfEven => "round_even",
            Self::TowardsZero => "trunc",
            Self::Down => "floor",
            Self::Up => "ceil",
        }
    }

    /// `value` without its last `digits` digits.
    #[inline]
    fn cut(self, value: i128, digits: u32) -> i128 {
        let Some(&unit) = POWERS_OF_TEN.get(digits as usize) else {
            return 0;
        };
        let (kept, rest) = match (i64::try_from(value), i64::try_from(unit)) {
            (Ok(value), Ok(unit)) => ((value / unit).into(), (value % unit).abs().into()),
            _ => (value / unit, (value % unit).abs()),
        };
        let away = match self {
            Self::HalfAway => rest >= unit - rest,
            Self::HalfEven => rest > unit - rest || (rest == unit - rest && kept % 2 != 0),
            Self::TowardsZero => false,
            Self::Down => rest > 0 && value < 0,
            Self::Up => rest > 0 && value > 0,
        };
        kept + if away { value.signum() } else { 0 }
    }

    /// `value`, which has `scale` digits after the point, with `digits` of them. Below zero, the
    /// result ends in that many zeros.
    #[inline]
    fn exact(self, value: i128, scale: i64, digits: i64) -> Option<i128> {
        let digits = digits.clamp(-100, scale);
        match self.cut(value, (scale - digits) as u32) {
            kept if kept == 0 || digits >= 0 => Some(kept),
            kept => kept.checked_mul(10_i128.checked_pow(digits.unsigned_abs() as u32)?),
        }
    }

    /// What [`Self::float`] gives, without its library calls, unless the value is large or a tie.
    #[inline]
    fn usual_float(self, value: f64, digits: i64) -> Option<f64> {
        /// A sum with this has no fraction.
        const WHOLE: f64 = (3_u64 << 51) as f64;
        let unit = *POWERS_OF_TEN[..16].get(usize::try_from(digits).ok()?)? as i64 as f64;
        let scaled = Some(value * unit).filter(|scaled| scaled.abs() < 1e15)?;
        let nearest = scaled + WHOLE - WHOLE;
        let whole = match self {
            Self::TowardsZero => nearest.abs() - f64::from(nearest.abs() > scaled.abs()),
            Self::Down => nearest - f64::from(nearest > scaled),
            Self::Up => nearest + f64::from(nearest < scaled),
            _ if (nearest - scaled).abs() == 0.5 => return None,
            _ => nearest,
        };
        Some(whole.copysign(scaled) / unit)
    }

    fn float(self, value: f64, digits: i64) -> f64 {
        let unit = 10_f64.powf(digits.unsigned_abs() as f64);
        if !value.is_finite() || !unit.is_finite() {
            return if digits < 0 && value.is_finite() {
                0.0
            } else {
                value
            };
        }
        let scaled = if digits < 0 {
            value / unit
        } else {
            value * unit
        };
        // Scaling can round a value to a tie. The rounding error tells on which side it was.
        let lost = match scaled.fract().abs() == 0.5 {
            true if digits < 0 => -scaled.mul_add(unit, -value),
            true => value.mul_add(unit, -scaled),
            false => 0.0,
        };
        let whole = match self {
            Self::TowardsZero => scaled.trunc(),
            Self::Down => scaled.floor(),
            Self::Up => scaled.ceil(),
            _ if lost < 0.0 => scaled.floor(),
            _ if lost > 0.0 => scaled.ceil(),
            Self::HalfAway => scaled.round(),
            Self::HalfEven => scaled.round_ties_even(),
        };
        let result = if digits < 0 {
            whole * unit
        } else {
            whole / unit
        };
        if result.is_finite() { result } else { value }
    }
}

/// `floor` or `ceil`, which give a DOUBLE for an integer.
pub(super) fn to_whole(rounding: Rounding, args: Vec<Typed>) -> Result<Expr> {
    let [value] = take(args, rounding.name())?;
    if is_whole(value.value_type()) || value.data_type.is_null() {
        return Ok(convert(value, &DataType::Float64));
    }
    to_digits(rounding, vec![value])
}

pub(super) fn to_digits(rounding: Rounding, mut args: Vec<Typed>) -> Result<Expr> {
    let name = rounding.name();
    if args.len() == 1 {
        args.push(Typed::of(lit(0), DataType::Int32));
    }
    let [value, digits] = take(args, &format!("{name}(number, digits)"))?;
    let from = match number_type(name, std::slice::from_ref(&value))? {
        found if rounding == Rounding::TowardsZero => found,
        DataType::UInt64 => HUGEINT,
        found if found.is_unsigned_integer() => DataType::Int64,
        found => found,
    };
    let value = value.cast(&from);
    let digits = Typed::of(implicit(digits, &DataType::Int64, name)?, DataType::Int64);
    if is_whole(&from) {
        return over_integers(name, vec![value, digits], &from, move |value, digits| {
            rounding.exact(value, 0, digits as i64)
        });
    }
    let DataType::Decimal128(precision, scale) = from else {
        let kernel = Kernel::rows(name, from, move |row| {
            let (value, digits) = (row.double(0), row.int(1));
            let usual = rounding.usual_float(value, digits);
            Ok(usual
                .unwrap_or_else(|| rounding.float(value, digits))
                .into())
        });
        return Ok(kernel.call([value.expr, digits.expr]));
    };
    let Some(ScalarValue::Int64(wanted)) = constant::value(&digits) else {
        return plan_err!("{name} of a decimal needs a constant number of digits");
    };
    let wanted = wanted.unwrap_or(scale.into());
    // 999 may become 1000.
    let precision = (precision + u8::from(scale == 0 && wanted < 0)).min(38);
    let returns = DataType::Decimal128(precision, wanted.clamp(0, scale.into()) as i8);
    let kernel = Kernel::rows(name, returns, move |row| {
        let result = rounding.exact(row.decimal(0), scale.into(), row.int(1));
        Ok(result.into())
    });
    Ok(kernel.call([value.expr, digits.expr]))
}

#[cfg(test)]
mod tests {
    use super::Rounding::*;

    #[test]
    fn usual_floats_round_as_any_other() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let whole = random.i64(..) >> random.u32(8..64);
            let value = whole as f64 / [1.0, 8.0, 1e3, 7e5][random.usize(..4)];
            let digits = random.i64(-1..6);
            for rounding in [HalfAway, HalfEven, TowardsZero, Down, Up] {
                if let Some(found) = rounding.usual_float(value, digits) {
                    assert_eq!(found.to_bits(), rounding.float(value, digits).to_bits());
                }
            }
        }
    }
}
