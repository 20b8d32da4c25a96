//! When two floats count as the same. A sum's last digits depend on the order of its terms.

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::{Expr, cast};

use crate::sql::function;

#[derive(Debug, Clone, Copy)]
pub(super) struct Tolerance {
    /// How many of the mantissa's leading bits must agree.
    bits: u32,
    /// Whether the tolerance is absolute near zero, where terms that cancel leave only rounding error.
    has_floor: bool,
}

impl Tolerance {
    /// About nine digits of a double, and six of a real. `None` for other types.
    pub fn of(data_type: &DataType, is_total: bool) -> Option<Self> {
        let bits = match data_type {
            DataType::Float64 => 30,
            DataType::Float32 => 20,
            _ => return None,
        };
        Some(Self {
            bits,
            has_floor: is_total,
        })
    }

    pub fn allows(self, a: f64, b: f64) -> bool {
        let size = a.abs().max(b.abs()).max(f64::from(self.has_floor));
        self.rounded(a).to_bits() == self.rounded(b).to_bits()
            || size.is_finite() && (a - b).abs() <= size / f64::from(1 << self.bits)
    }

    /// Values that round alike are within the tolerance. Some that round differently are too.
    pub fn rounded(self, value: f64) -> f64 {
        let dropped = f64::MANTISSA_DIGITS - 1 - self.bits;
        match value {
            _ if value.is_nan() => f64::NAN,
            _ if value == 0.0
                || self.has_floor && value.abs() < 0.5 / f64::from(1 << self.bits) =>
            {
                0.0
            }
            // To the nearest, since sums gather around round numbers from both sides.
            _ => f64::from_bits((value.to_bits() + (1 << (dropped - 1))) >> dropped << dropped),
        }
    }

    pub fn round(self, value: Expr) -> Expr {
        let name = format!("round_{}_{}", self.bits, self.has_floor);
        function(
            name,
            DataType::Float64,
            vec![cast(value, DataType::Float64)],
            move |args| {
                let values = args[0].as_primitive::<Float64Type>();
                Ok(Arc::new(
                    values.unary::<_, Float64Type>(|value| self.rounded(value)),
                ))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rounding_is_tolerated() {
        let [value, total] = [false, true].map(|it| Tolerance::of(&DataType::Float64, it).unwrap());
        assert!(
            value.allows(0.1 + 0.2, 0.3)
                && value.allows(0.0, -0.0)
                && value.allows(f64::NAN, -f64::NAN)
        );
        assert!(!value.allows(1_000_000.01, 1_000_000.02) && !value.allows(f64::INFINITY, 1e300));
        assert!(
            total.allows(1e-17, 0.0) && !value.allows(1e-17, 0.0) && !total.allows(f64::NAN, 0.0)
        );
    }
}
