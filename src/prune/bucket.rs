//! Maps values to the partition that holds them.

use std::sync::Arc;

use chrono::{Datelike, NaiveDate};
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use crate::error::Result;

const HOUR: i64 = 3_600_000_000;
const DAY: i64 = 24 * HOUR;

/// A calendar unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Granularity {
    Hour,
    Day,
    Month,
    Year,
}

/// How a column's values fall into partitions.
///
/// Every bucket keeps order (`a <= b` gives `bucket(a) <= bucket(b)`), so the buckets of a zone's
/// bounds enclose the buckets of its rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Bucket {
    /// Each value is its own partition.
    Value,
    /// Dates or timestamps, cut to the start of their unit in UTC.
    Time(Granularity),
    /// Integers, rounded down to `start` plus a multiple of `interval`.
    Range {
        /// Where one partition begins.
        start: i64,
        /// The width of each partition.
        interval: i64,
    },
}

impl Bucket {
    /// Whether a column of this type can be partitioned so.
    pub(crate) fn accepts(self, data_type: &DataType) -> bool {
        match self {
            Self::Value => !data_type.is_nested(),
            Self::Time(_) => matches!(
                data_type,
                DataType::Date32 | DataType::Timestamp(TimeUnit::Microsecond, _)
            ),
            Self::Range { interval, .. } => interval > 0 && data_type.is_integer(),
        }
    }

    /// The partition of each value.
    pub(crate) fn apply(self, values: &ArrayRef) -> Result<ArrayRef> {
        Ok(match (self, values.data_type()) {
            (Self::Time(unit), DataType::Date32) => {
                let days = values.as_primitive::<Date32Type>();
                Arc::new(days.unary::<_, Date32Type>(|day| first_day(unit, day)))
            }
            (Self::Time(unit), DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
                let times = values.as_primitive::<TimestampMicrosecondType>();
                let starts = times.unary::<_, TimestampMicrosecondType>(|time| match unit {
                    Granularity::Hour => time.div_euclid(HOUR).saturating_mul(HOUR),
                    _ => {
                        i64::from(first_day(unit, time.div_euclid(DAY) as i32)).saturating_mul(DAY)
                    }
                });
                Arc::new(starts.with_timezone_opt(zone.clone()))
            }
            (Self::Range { start, interval }, _) => {
                let wide = cast(values, &DataType::Int64)?;
                Arc::new(
                    wide.as_primitive::<Int64Type>()
                        .unary::<_, Int64Type>(|value| {
                            let past =
                                (i128::from(value) - i128::from(start)).rem_euclid(interval.into());
                            value.saturating_sub(past as i64)
                        }),
                )
            }
            _ => values.clone(),
        })
    }

    /// The partition of `value`, as an expression.
    pub(crate) fn expr(self, value: Expr) -> Expr {
        if self == Self::Value {
            return value;
        }
        let signature = Signature::any(1, Volatility::Immutable);
        let name = match self {
            Self::Time(unit) => format!("{unit:?}_partition").to_lowercase(),
            _ => "range_partition".into(),
        };
        ScalarUDF::new_from_impl(BucketFunction {
            bucket: self,
            name,
            signature,
        })
        .call(vec![value])
    }
}

/// The first day of the unit that holds `day`. Days beyond the calendar stand alone.
fn first_day(unit: Granularity, day: i32) -> i32 {
    let past = match unit {
        Granularity::Hour | Granularity::Day => None,
        Granularity::Month => NaiveDate::from_epoch_days(day).map(|date| date.day0()),
        Granularity::Year => NaiveDate::from_epoch_days(day).map(|date| date.ordinal0()),
    };
    day - past.unwrap_or(0) as i32
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct BucketFunction {
    bucket: Bucket,
    name: String,
    signature: Signature,
}

impl ScalarUDFImpl for BucketFunction {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> datafusion::error::Result<DataType> {
        Ok(match self.bucket {
            Bucket::Range { .. } => DataType::Int64,
            _ => arguments[0].clone(),
        })
    }

    fn invoke_with_args(
        &self,
        call: ScalarFunctionArgs,
    ) -> datafusion::error::Result<ColumnarValue> {
        let values = call.args[0].to_array(call.number_rows)?;
        Ok(self.bucket.apply(&values)?.into())
    }
}
