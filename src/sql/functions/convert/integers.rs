//! Integers, dates, times and timestamps as 64-bit integers, and back.

use datafusion::arrow::array::{ArrayData, Int32Array, Int64Array, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, Int64Type};

use super::plain;
use crate::sql::functions::prelude::*;

/// The values of an array whose type is as wide as `T`.
pub(in crate::sql::functions) fn bits<T: ArrowNativeType>(values: &dyn Array) -> ScalarBuffer<T> {
    let data = values.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

/// The reverse of [`bits`].
pub(in crate::sql::functions) fn from_bits<T: ArrowNativeType>(
    values: ScalarBuffer<T>,
    nulls: Option<NullBuffer>,
    to: &DataType,
) -> Result<ArrayRef> {
    let data = ArrayData::builder(to.clone()).len(values.len());
    let data = data.add_buffer(Buffer::from(values)).nulls(nulls);
    Ok(make_array(data.build()?))
}

fn signed_width(data_type: &DataType) -> Option<usize> {
    let is_signed = data_type.is_signed_integer() || data_type.is_temporal();
    data_type.primitive_width().filter(|_| is_signed)
}

/// Integers, the days of dates, or the ticks of times and timestamps.
pub(in crate::sql::functions) fn widen(values: &ArrayRef) -> Result<ScalarBuffer<i64>> {
    Ok(match signed_width(values.data_type()) {
        Some(8) => bits(values),
        Some(4) => bits::<i32>(values).iter().map(|&x| i64::from(x)).collect(),
        _ => {
            let wide = plain(values, &DataType::Int64, OnFailure::Error)?;
            wide.as_primitive::<Int64Type>().values().clone()
        }
    })
}

/// The reverse of [`widen`].
pub(in crate::sql::functions) fn narrow(
    values: ScalarBuffer<i64>,
    nulls: Option<NullBuffer>,
    to: &DataType,
    on_failure: OnFailure,
) -> Result<ArrayRef> {
    let width = signed_width(to);
    if width == Some(8) {
        return from_bits(values, nulls, to);
    }
    let high_bits = |all: i64, x: &i64| all | (x.wrapping_sub(i32::MIN.into()) >> 32);
    if width == Some(4) && values.iter().fold(0, high_bits) == 0 {
        return from_bits(values.iter().map(|&x| x as i32).collect(), nulls, to);
    }
    let wide: ArrayRef = Arc::new(Int64Array::new(values, nulls));
    if width != Some(4) {
        return plain(&wide, to, on_failure);
    }
    let checked = Int32Array::from(plain(&wide, &DataType::Int32, on_failure)?.to_data());
    let (_, values, nulls) = checked.into_parts();
    from_bits(values, nulls, to)
}
