//! A page's values that are not NULL, as their Parquet type: their plain encoding and their range.

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, ByteView, MAX_INLINE_VIEW_LEN, StringViewArray,
};
use datafusion::arrow::buffer::{BooleanBuffer, Buffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Decimal128Type, TimeUnit};
use datafusion::parquet::basic::Type;
use datafusion::parquet::schema::types::ColumnDescriptor;

use super::statistics::{Bound, Bounds};
use crate::arrays::native;
use crate::error::Result;

pub(super) enum Values {
    Boolean(BooleanBuffer),
    Int32(ScalarBuffer<i32>),
    Int64(ScalarBuffer<i64>),
    Float(ScalarBuffer<f32>),
    Double(ScalarBuffer<f64>),
    /// With the bytes that each takes.
    Decimal(ScalarBuffer<i128>, usize),
    Text(StringViewArray),
}

impl Values {
    pub fn supports(data_type: &DataType) -> bool {
        use DataType::*;
        matches!(
            data_type,
            Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 | Utf8View
        ) || matches!(
            data_type,
            Date32 | Timestamp(TimeUnit::Microsecond, _) | Decimal128(..)
        )
    }

    /// `array` has no NULLs, and a type that is [supported](Self::supports).
    pub fn new(array: &ArrayRef, column: &ColumnDescriptor) -> Result<Self> {
        let decimals = || array.as_primitive::<Decimal128Type>().values();
        Ok(match (array.data_type(), column.physical_type()) {
            (DataType::Boolean, _) => Self::Boolean(array.as_boolean().values().clone()),
            (DataType::Utf8View, _) => Self::Text(array.as_string_view().clone()),
            (DataType::Decimal128(..), Type::INT32) => {
                Self::Int32(decimals().iter().map(|&it| it as i32).collect())
            }
            (DataType::Decimal128(..), Type::INT64) => {
                Self::Int64(decimals().iter().map(|&it| it as i64).collect())
            }
            (DataType::Decimal128(..), _) => {
                Self::Decimal(decimals().clone(), column.type_length() as usize)
            }
            (DataType::Int8 | DataType::Int16, _) => {
                Self::Int32(native(&cast(array, &DataType::Int32)?))
            }
            (_, Type::INT32) => Self::Int32(native(array)),
            (_, Type::FLOAT) => Self::Float(native(array)),
            (_, Type::DOUBLE) => Self::Double(native(array)),
            _ => Self::Int64(native(array)),
        })
    }

    /// Appends the values as `PLAIN`.
    pub fn plain(&self, out: &mut Vec<u8>) {
        match self {
            Self::Boolean(values) => {
                out.extend_from_slice(&values.sliced()[..values.len().div_ceil(8)]);
            }
            Self::Int32(values) => out.extend_from_slice(values.inner()),
            Self::Int64(values) => out.extend_from_slice(values.inner()),
            Self::Float(values) => out.extend_from_slice(values.inner()),
            Self::Double(values) => out.extend_from_slice(values.inner()),
            Self::Decimal(values, 16) => out.extend(values.iter().flat_map(|it| it.to_be_bytes())),
            Self::Decimal(values, width) => {
                (values.iter()).for_each(|it| out.extend(&it.to_be_bytes()[16 - width..]));
            }
            Self::Text(text) => {
                out.reserve(text_bytes(text) + 4 * text.len() + 16);
                let buffers = text.data_buffers();
                (text.views().iter()).for_each(|&view| plain_text(view, buffers, out));
            }
        }
    }

    /// `None` if there are no values, or if one is NaN: readers disagree on where that sorts.
    pub fn bounds(&self) -> Option<Bounds> {
        fn range<T: Copy + PartialOrd>(values: &[T]) -> Option<(T, T)> {
            let widen = |(min, max), &it| {
                let min = if it < min { it } else { min };
                (min, if it > max { it } else { max })
            };
            let first = *values.first()?;
            Some(values.iter().fold((first, first), widen))
        }
        fn exact<T>((min, max): (T, T), bound: impl Fn(T) -> Bound) -> Bounds {
            Bounds::exact(bound(min), bound(max))
        }
        Some(match self {
            Self::Boolean(values) if values.is_empty() => return None,
            Self::Boolean(values) => {
                let set = values.count_set_bits();
                exact((set == values.len(), set > 0), Bound::Boolean)
            }
            Self::Int32(values) => exact(range(values)?, Bound::Int32),
            Self::Int64(values) => exact(range(values)?, Bound::Int64),
            Self::Decimal(values, width) => exact(range(values)?, |it| Bound::Decimal(it, *width)),
            Self::Float(values) if values.iter().any(|it| it.is_nan()) => return None,
            Self::Double(values) if values.iter().any(|it| it.is_nan()) => return None,
            // The format asks that a least value of zero be -0.0, and a greatest +0.0.
            Self::Float(values) => {
                let (min, max) = range(values)?;
                exact((-(0.0 - min), max + 0.0), Bound::Float)
            }
            Self::Double(values) => {
                let (min, max) = range(values)?;
                exact((-(0.0 - min), max + 0.0), Bound::Double)
            }
            Self::Text(text) => text_bounds(text)?,
        })
    }
}

pub(super) fn text_bytes(text: &StringViewArray) -> usize {
    text.views().iter().map(|&view| view as u32 as usize).sum()
}

/// The text of a view that is longer than [`MAX_INLINE_VIEW_LEN`].
#[inline]
pub(super) fn long_text(view: u128, buffers: &[Buffer]) -> &[u8] {
    let view = ByteView::from(view);
    &buffers[view.buffer_index as usize][view.offset as usize..][..view.length as usize]
}

#[inline]
pub(super) fn plain_text(view: u128, buffers: &[Buffer], out: &mut Vec<u8>) {
    let length = view as u32;
    if length <= MAX_INLINE_VIEW_LEN {
        // Such a view is already a length and then the text.
        let end = out.len() + 4 + length as usize;
        out.extend_from_slice(&view.to_le_bytes());
        out.truncate(end);
    } else {
        out.extend_from_slice(&length.to_le_bytes());
        out.extend_from_slice(long_text(view, buffers));
    }
}

/// Compares the first 16 bytes as one number, and the rest only where those tie.
fn text_bounds(text: &StringViewArray) -> Option<Bounds> {
    let buffers = text.data_buffers();
    let prefix = |view: u128| {
        if view as u32 <= MAX_INLINE_VIEW_LEN {
            return (view >> 32).swap_bytes();
        }
        let text = long_text(view, buffers);
        u128::from_be_bytes(text.first_chunk().copied().unwrap_or_else(|| {
            let mut padded = [0; 16];
            padded[..text.len()].copy_from_slice(text);
            padded
        }))
    };
    let first = (prefix(*text.views().first()?), text.value(0));
    let (mut min, mut max) = (first, first);
    for (row, &view) in text.views().iter().enumerate() {
        let prefix = prefix(view);
        if prefix <= min.0 || prefix >= max.0 {
            let value = (prefix, text.value(row));
            if value > max {
                max = value;
            } else if value < min {
                min = value;
            }
        }
    }
    Some(Bounds::of_text(min.1, max.1))
}
