//! Partition transforms: map a value to its partition, such as a timestamp to its day.

use std::cell::Cell;
use std::sync::Arc;

use chrono::NaiveDate;
use datafusion::arrow::array::{ArrayRef, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, Date32Type, Int64Type, TimeUnit, TimestampMicrosecondType,
};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::Calendar;
use crate::error::Result;

/// How a column's values map to partitions.
///
/// Every transform is monotonic (`a <= b` implies `bucket(a) <= bucket(b)`), so applying it to a zone's min and max
/// gives the range of partitions that the zone's rows can be in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Bucket {
    /// Each value is its own partition.
    Value,
    /// Dates or timestamps, truncated to the start of their hour, day, month or year.
    Time(Calendar),
    /// Integers, rounded down to `start` plus a multiple of `interval`.
    Range {
        /// Where one partition begins.
        start: i64,
        /// The width of each partition.
        interval: i64,
    },
}

impl Bucket {
    /// Whether the transform applies to this type.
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
            // A date outside chrono's range is its own partition.
            (Self::Time(calendar), DataType::Date32) => {
                let first = |day| {
                    Some(
                        calendar
                            .first_date(NaiveDate::from_epoch_days(day)?)?
                            .to_epoch_days(),
                    )
                };
                let days = values.as_primitive::<Date32Type>();
                Arc::new(days.unary::<_, Date32Type>(|day| first(day).unwrap_or(day)))
            }
            (Self::Time(calendar), DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
                // Adjacent rows usually share a period, so cache the last one.
                let latest = Cell::new((0, 0));
                let times = values.as_primitive::<TimestampMicrosecondType>();
                let starts = times.unary::<_, TimestampMicrosecondType>(|time| {
                    if !(latest.get().0..latest.get().1).contains(&time) {
                        let span = calendar
                            .period(time)
                            .and_then(|period| calendar.span(period));
                        latest.set(span.map_or((time, time), |span| (span.start, span.end)));
                    }
                    latest.get().0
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

    /// The least and the greatest value in the partition of each value.
    pub(crate) fn ends(self, values: &ArrayRef) -> Result<[ArrayRef; 2]> {
        const DAY: i64 = 86_400_000_000;
        let first = self.apply(values)?;
        let last_of =
            |calendar: Calendar, time| Some(calendar.span(calendar.period(time)?)?.end - 1);
        let last: ArrayRef = match (self, first.data_type()) {
            (Self::Time(calendar), DataType::Date32) => {
                let last = |day: i32| {
                    let time = last_of(
                        Calendar::utc(calendar.unit),
                        i64::from(day).checked_mul(DAY)?,
                    )?;
                    i32::try_from(time.div_euclid(DAY)).ok()
                };
                let days = first.as_primitive::<Date32Type>();
                Arc::new(days.unary::<_, Date32Type>(|day| last(day).unwrap_or(day)))
            }
            (Self::Time(calendar), DataType::Timestamp(TimeUnit::Microsecond, zone)) => {
                let times = first.as_primitive::<TimestampMicrosecondType>();
                let ends = times.unary::<_, TimestampMicrosecondType>(|time| {
                    last_of(calendar, time).unwrap_or(time)
                });
                Arc::new(ends.with_timezone_opt(zone.clone()))
            }
            (Self::Range { interval, .. }, _) => {
                let starts = first.as_primitive::<Int64Type>();
                Arc::new(starts.unary::<_, Int64Type>(|start| start.saturating_add(interval - 1)))
            }
            _ => first.clone(),
        };
        Ok([first, last])
    }

    /// The partition of `value`, as an expression.
    pub(crate) fn expr(self, value: Expr) -> Expr {
        if self == Self::Value {
            return value;
        }
        self.function().call(vec![value])
    }

    /// The transform that `function` applies, if it is one of these.
    pub(crate) fn of(function: &ScalarUDF) -> Option<Self> {
        Some(function.inner().downcast_ref::<BucketFunction>()?.bucket)
    }

    pub(crate) fn function(self) -> ScalarUDF {
        let signature = Signature::any(1, Volatility::Immutable);
        let name = match self {
            Self::Time(calendar) => format!("{:?}_partition", calendar.unit).to_lowercase(),
            _ => "range_partition".into(),
        };
        ScalarUDF::new_from_impl(BucketFunction {
            bucket: self,
            name,
            signature,
        })
    }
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
