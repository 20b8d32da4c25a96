//! Converts dates, timestamps and integers to `i64`, so that distances between values can be computed.

use std::time::Duration;

use datafusion::arrow::array::{ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Date32Type, Int64Type, TimeUnit};
use datafusion::common::ScalarValue;

use super::words;

pub(crate) const DAY: i64 = 86_400_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Scale {
    /// Microseconds.
    Time,
    Number,
}

impl Scale {
    pub fn of(data_type: &DataType) -> Option<Self> {
        match data_type {
            DataType::Date32 | DataType::Timestamp(..) => Some(Self::Time),
            other => other.is_integer().then_some(Self::Number),
        }
    }

    pub fn distance(self, distance: i64) -> String {
        match self {
            Self::Time if distance == 0 => "0".into(),
            Self::Time => words::duration(Duration::from_micros(distance.unsigned_abs())),
            Self::Number => distance.to_string(),
        }
    }
}

pub(crate) fn points(values: &ArrayRef) -> Option<Int64Array> {
    let values = match values.data_type() {
        DataType::Date32 => {
            return Some(
                values
                    .as_primitive::<Date32Type>()
                    .unary(|day| i64::from(day).saturating_mul(DAY)),
            );
        }
        DataType::Timestamp(_, zone) => cast(
            values,
            &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        )
        .ok()?,
        other => Scale::of(other).map(|_| values.clone())?,
    };
    Some(
        cast(&values, &DataType::Int64)
            .ok()?
            .as_primitive::<Int64Type>()
            .clone(),
    )
}

pub(crate) fn point(value: &ScalarValue) -> Option<i64> {
    points(&value.to_array().ok()?)?.iter().next()?
}
