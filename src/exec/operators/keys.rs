//! Hashes and compares the keys of joins, groups and window partitions, a column at a time.
//!
//! Every Arrow type is reduced to one of four layouts in which equal values have equal bits, so a
//! kernel is written once for each width.

use std::ops::Range;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BinaryViewArray, MAX_INLINE_VIEW_LEN, RecordBatch,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use itertools::Itertools;
use xxhash_rust::xxh3::xxh3_64;

use crate::arrays::native;

const NULL_HASH: u64 = 0x5851_F42D_4C95_7F2D;

/// The values of one key column. What a NULL's slot holds is arbitrary.
#[derive(Debug, Clone)]
pub(crate) enum Values {
    /// Booleans, and values of up to 4 bytes.
    I32(ScalarBuffer<i32>),
    I64(ScalarBuffer<i64>),
    I128(ScalarBuffer<i128>),
    /// Text and blobs. Any other type is in Arrow's row format.
    Bytes(BinaryViewArray),
}

#[derive(Debug, Clone)]
pub(crate) struct KeyColumn {
    pub values: Values,
    /// `None` if no value is NULL.
    pub nulls: Option<NullBuffer>,
}

impl KeyColumn {
    /// Shares the buffers of integers, dates, timestamps, decimals and string views.
    pub fn new(array: &ArrayRef) -> Result<Self> {
        use DataType as T;
        let nulls = array.logical_nulls().filter(|it| it.null_count() > 0);
        let values = match array.data_type() {
            T::Dictionary(_, values) => return Self::new(&cast(array, values)?),
            T::Null | T::Boolean | T::Int8 | T::Int16 | T::UInt8 | T::UInt16 => {
                Values::I32(native(&cast(array, &T::Int32)?))
            }
            // Adding zero turns -0.0 into 0.0.
            T::Float32 => {
                let bits = |x: &f32| if x.is_nan() { f32::NAN } else { x + 0.0 }.to_bits() as i32;
                Values::I32(native(array).iter().map(bits).collect())
            }
            T::Float64 => {
                let bits = |x: &f64| if x.is_nan() { f64::NAN } else { x + 0.0 }.to_bits() as i64;
                Values::I64(native(array).iter().map(bits).collect())
            }
            T::Utf8View => Values::Bytes(array.as_string_view().clone().to_binary_view()),
            T::Utf8 | T::LargeUtf8 => return Self::new(&cast(array, &T::Utf8View)?),
            T::Binary | T::LargeBinary | T::BinaryView => {
                Values::Bytes(cast(array, &T::BinaryView)?.as_binary_view().clone())
            }
            other => match other.primitive_width() {
                Some(4) => Values::I32(native(array)),
                Some(8) => Values::I64(native(array)),
                Some(16) => Values::I128(native(array)),
                _ => {
                    let converter = RowConverter::new(vec![SortField::new(other.clone())])?;
                    let rows = converter.convert_columns(std::slice::from_ref(array))?;
                    Values::Bytes(BinaryViewArray::from_iter_values(rows.iter()))
                }
            },
        };
        Ok(Self { values, nulls })
    }

    #[inline]
    pub fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    fn mix_into(&self, hashes: &mut [u64]) {
        let wide = |value: u128| mix(0, value as u64) ^ (value >> 64) as u64;
        match &self.values {
            Values::I32(values) => self.mix_each(hashes, values, |_, value| value as u64),
            Values::I64(values) => self.mix_each(hashes, values, |_, value| value as u64),
            Values::I128(values) => self.mix_each(hashes, values, |_, value| wide(value as u128)),
            Values::Bytes(values) => {
                self.mix_each(hashes, values.views(), |row, view| match is_inline(view) {
                    true => wide(view),
                    false => xxh3_64(values.value(row)),
                });
            }
        }
    }

    #[inline]
    fn mix_each<T: Copy>(&self, hashes: &mut [u64], values: &[T], word: impl Fn(usize, T) -> u64) {
        let rows = hashes.iter_mut().zip(values).enumerate();
        match &self.nulls {
            None => rows.for_each(|(row, (hash, value))| *hash = mix(*hash, word(row, *value))),
            Some(nulls) => rows.zip(nulls).for_each(|((row, (hash, value)), valid)| {
                *hash = mix(*hash, if valid { word(row, *value) } else { NULL_HASH });
            }),
        }
    }

    /// For each of `count` pairs of a row here and a row of `other`, whether they are not distinct.
    #[inline]
    fn equal(
        &self,
        other: &Self,
        count: usize,
        pair: impl Fn(usize) -> (usize, usize),
    ) -> BooleanBuffer {
        macro_rules! each {
            (|$row:ident, $other_row:ident| $test:expr) => {
                BooleanBuffer::collect_bool(count, |at| {
                    let ($row, $other_row) = pair(at);
                    $test
                })
            };
        }
        let equal = match (&self.values, &other.values) {
            (Values::I32(a), Values::I32(b)) => each!(|i, j| a[i] == b[j]),
            (Values::I64(a), Values::I64(b)) => each!(|i, j| a[i] == b[j]),
            (Values::I128(a), Values::I128(b)) => each!(|i, j| a[i] == b[j]),
            (Values::Bytes(a), Values::Bytes(b)) => each!(|i, j| same_bytes(a, i, b, j)),
            _ => BooleanBuffer::new_unset(count),
        };
        if self.nulls.is_none() && other.nulls.is_none() {
            return equal;
        }
        let (null, other_null) = (
            each!(|i, _j| self.is_null(i)),
            each!(|_i, j| other.is_null(j)),
        );
        &(&equal & &!&(&null | &other_null)) | &(&null & &other_null)
    }
}

/// The key of each row of a batch. Two `Keys` that meet must come from columns of the same types.
///
/// NULL equals NULL here, NaN equals NaN, and -0.0 equals 0.0.
#[derive(Debug, Clone)]
pub(crate) struct Keys {
    pub columns: Vec<KeyColumn>,
    pub rows: usize,
}

impl Keys {
    pub fn new(columns: &[ArrayRef], rows: usize) -> Result<Self> {
        let columns = columns.iter().map(KeyColumn::new).try_collect()?;
        Ok(Self { columns, rows })
    }

    pub fn evaluate(exprs: &[PhysicalExprRef], batch: &RecordBatch) -> Result<Self> {
        let rows = batch.num_rows();
        let values = exprs.iter().map(|it| it.evaluate(batch)?.into_array(rows));
        Self::new(&values.collect::<Result<Vec<_>>>()?, rows)
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        let (start, rows) = (rows.start, rows.len());
        let columns = self.columns.iter().map(|column| KeyColumn {
            values: match &column.values {
                Values::I32(values) => Values::I32(values.slice(start, rows)),
                Values::I64(values) => Values::I64(values.slice(start, rows)),
                Values::I128(values) => Values::I128(values.slice(start, rows)),
                Values::Bytes(values) => Values::Bytes(values.slice(start, rows)),
            },
            nulls: (column.nulls.as_ref().map(|it| it.slice(start, rows)))
                .filter(|it| it.null_count() > 0),
        });
        let columns = columns.collect();
        Self { columns, rows }
    }

    /// Marks the rows in which some column is NULL.
    pub fn nulls(&self) -> Option<NullBuffer> {
        let nulls = self.columns.iter().map(|column| column.nulls.as_ref());
        nulls.fold(None, |all, nulls| NullBuffer::union(all.as_ref(), nulls))
    }

    /// A hash of each row. All its bits are usable, and unrelated to those that DataFusion partitions by.
    pub fn hashes(&self) -> Vec<u64> {
        let mut hashes = vec![0; self.rows];
        for column in &self.columns {
            column.mix_into(&mut hashes);
        }
        hashes
    }

    /// Whether one row here equals one of `other`. For many pairs, [`Self::equal`] is faster.
    #[inline]
    pub fn row_equals(&self, row: usize, other: &Self, other_row: usize) -> bool {
        self.columns.iter().zip(&other.columns).all(|(a, b)| {
            match (a.is_null(row), b.is_null(other_row), &a.values, &b.values) {
                (false, false, Values::I32(a), Values::I32(b)) => a[row] == b[other_row],
                (false, false, Values::I64(a), Values::I64(b)) => a[row] == b[other_row],
                (false, false, Values::I128(a), Values::I128(b)) => a[row] == b[other_row],
                (false, false, Values::Bytes(a), Values::Bytes(b)) => {
                    same_bytes(a, row, b, other_row)
                }
                (null, other_null, ..) => null && other_null,
            }
        })
    }

    /// For each `at` below `count`, whether `pair(at)` names equal rows, one here and one of `other`.
    pub fn equal(
        &self,
        other: &Self,
        count: usize,
        pair: impl Fn(usize) -> (usize, usize) + Copy,
    ) -> BooleanBuffer {
        let columns = self.columns.iter().zip(&other.columns);
        let equal = columns.map(|(a, b)| a.equal(b, count, pair));
        (equal.reduce(|all, column| &all & &column))
            .unwrap_or_else(|| BooleanBuffer::new_set(count))
    }
}

/// `hash` with `word` mixed in. Start from 0.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    let fold = |a: u64, b: u64| {
        let product = u128::from(a) * u128::from(b);
        product as u64 ^ (product >> 64) as u64
    };
    fold(
        hash.rotate_left(32) ^ word ^ 0x243F_6A88_85A3_08D3,
        0x9E37_79B9_7F4A_7C15,
    )
}

/// Whether a view holds its whole value, and so is equal to another just if the values are.
#[inline]
pub(crate) fn is_inline(view: u128) -> bool {
    view as u32 <= MAX_INLINE_VIEW_LEN
}

#[inline]
pub(crate) fn same_bytes(a: &BinaryViewArray, i: usize, b: &BinaryViewArray, j: usize) -> bool {
    let (view, other) = (a.views()[i], b.views()[j]);
    match is_inline(view) {
        true => view == other,
        // The low half holds the length and the first four bytes.
        false => view as u64 == other as u64 && a.value(i) == b.value(j),
    }
}

/// Numbers, times and booleans as integers in the same order. Those that are too large become the extremes.
pub(super) fn as_integers(array: &ArrayRef) -> Result<Option<Vec<i64>>> {
    use DataType::{Boolean, Float32, Float64, Interval, UInt32, UInt64};
    fn each<T: Copy>(values: &[T], integer: impl Fn(T) -> i64) -> Option<Vec<i64>> {
        Some(values.iter().map(|value| integer(*value)).collect())
    }
    let data_type = array.data_type();
    let is_time = data_type.is_temporal() && !matches!(data_type, Interval(_));
    if !(data_type.is_numeric() || is_time || *data_type == Boolean) {
        return Ok(None);
    }
    // A negative float's bits grow as it falls.
    let float = |bits: i64| bits ^ ((bits >> 63) & i64::MAX);
    let saturate = |value: i128| value.clamp(i64::MIN.into(), i64::MAX.into()) as i64;
    Ok(match (KeyColumn::new(array)?.values, data_type) {
        (Values::I32(values), Float32) => each(&values, |it| float(i64::from(it) << 32)),
        (Values::I32(values), UInt32) => each(&values, |it| (it as u32).into()),
        (Values::I32(values), _) => each(&values, i64::from),
        (Values::I64(values), Float64) => each(&values, float),
        (Values::I64(values), UInt64) => each(&values, |it| saturate((it as u64).into())),
        (Values::I64(values), _) => Some(values.to_vec()),
        (Values::I128(values), _) => each(&values, saturate),
        (Values::Bytes(_), _) => None,
    })
}
