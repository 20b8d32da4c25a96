//! Values of any type as bytes that are equal, and sort, as DuckDB's values do.

use datafusion::arrow::array::{BinaryArray, StructArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::compute::{SortOptions, cast};
use datafusion::arrow::datatypes::{
    Decimal128Type, Field, Float64Type, IntervalMonthDayNanoType, IntervalUnit,
};
use datafusion::arrow::row::{RowConverter, Rows, SortField};

use super::arrays::Lists;
use crate::sql::functions::prelude::*;

const NANOS_PER_DAY: i128 = 86_400_000_000_000;

/// The keys of two arrays can be compared if the arrays have one type.
pub(in crate::sql::functions) struct Keys {
    rows: Rows,
    nulls: Option<NullBuffer>,
}

impl Keys {
    pub fn new(values: &ArrayRef) -> Result<Self> {
        let values = comparable(values)?;
        let nulls_last = SortOptions::default().nulls_last();
        let field = SortField::new_with_options(values.data_type().clone(), nulls_last);
        Ok(Self {
            nulls: values.logical_nulls(),
            rows: RowConverter::new(vec![field])?.convert_columns(&[values])?,
        })
    }

    /// The key of the value at a place, unless it is NULL. A NULL inside a value counts as a value.
    #[inline]
    pub fn get(&self, at: usize) -> Option<&[u8]> {
        let is_null = self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(at));
        (!is_null).then(|| self.rows.row(at).data())
    }

    /// The keys as blobs, with NULL for NULL.
    pub fn into_array(self) -> Result<ArrayRef> {
        let (offsets, bytes, _) = self.rows.try_into_binary()?.into_parts();
        Ok(Arc::new(BinaryArray::try_new(offsets, bytes, self.nulls)?))
    }
}

/// Gives equal values one form: both zeros, all NaNs, and a day and 24 hours.
pub(in crate::sql) fn comparable(values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        found if found.is_floating() => {
            let doubles = cast(values, &DataType::Float64)?;
            let one_form = |x: f64| if x.is_nan() { f64::NAN } else { x + 0.0 };
            let doubles = doubles.as_primitive::<Float64Type>();
            Arc::new(doubles.unary::<_, Float64Type>(one_form))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            let spans = values.as_primitive::<IntervalMonthDayNanoType>();
            Arc::new(spans.unary::<_, Decimal128Type>(|span| {
                let days = i128::from(span.months) * 30 + i128::from(span.days);
                days * NANOS_PER_DAY + i128::from(span.nanoseconds)
            }))
        }
        DataType::List(_) | DataType::Map(..) => {
            let lists = Lists::new(values)?;
            lists.select(values.len(), &comparable(&lists.values)?, |_, all| all)?
        }
        DataType::Struct(fields) if !fields.is_empty() => {
            let record = values.as_struct();
            let columns = record.columns().iter().map(comparable);
            let columns = columns.collect::<Result<Vec<_>>>()?;
            let fields = columns
                .iter()
                .map(|column| Field::new("", column.data_type().clone(), true));
            let (fields, nulls) = (fields.collect(), record.nulls().cloned());
            Arc::new(StructArray::try_new(fields, columns, nulls)?)
        }
        _ => Arc::clone(values),
    })
}
