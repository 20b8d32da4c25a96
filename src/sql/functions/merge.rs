//! One array from several branches, each of which gives some of its rows.

use datafusion::arrow::array::{BooleanArray, UInt32Array};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{concat, filter, is_not_null, take};
use datafusion::arrow::datatypes::ArrowNativeType;

use super::convert::integers::{bits, from_bits};
use super::prelude::*;

pub(super) struct Branch {
    /// The rows that it gives.
    pub rows: BooleanBuffer,
    /// One value for all rows, one for each row of the batch, or one for each of its own.
    pub values: ArrayRef,
}

impl Branch {
    /// Those of its rows whose bit is set, where `bits` has one for each of its values.
    pub fn rows_with(&self, bits: &BooleanBuffer) -> BooleanBuffer {
        match bits.len() {
            length if length == self.rows.len() => &self.rows & bits,
            1 if bits.value(0) => self.rows.clone(),
            1 => BooleanBuffer::new_unset(self.rows.len()),
            _ => {
                let mut bytes = vec![0_u8; self.rows.len().div_ceil(8)];
                for (row, bit) in self.rows.set_indices().zip(bits) {
                    bytes[row / 8] |= u8::from(bit) << (row % 8);
                }
                BooleanBuffer::new(bytes.into(), 0, self.rows.len())
            }
        }
    }

    pub fn valid_rows(&self) -> BooleanBuffer {
        match self.values.logical_nulls() {
            Some(nulls) => self.rows_with(nulls.inner()),
            None => self.rows.clone(),
        }
    }

    /// The branch without the rows in which it is NULL.
    pub fn without_nulls(self) -> Result<Self> {
        let rows = self.valid_rows();
        let values = match self.values.len() {
            length if length == 1 || length == rows.len() => self.values,
            _ => filter(&self.values, &is_not_null(&self.values)?)?,
        };
        Ok(Self { rows, values })
    }

    #[inline]
    fn write<T: Copy>(&self, out: &mut [T], value: impl Fn(usize) -> T) {
        let rows = self.rows.set_indices();
        match self.values.len() {
            1 => rows.for_each(|row| out[row] = value(0)),
            length if length == out.len() => rows.for_each(|row| out[row] = value(row)),
            _ => rows.enumerate().for_each(|(at, row)| out[row] = value(at)),
        }
    }
}

/// Each of the `rows` must be in exactly one of the `branches`, whose values have the type `to`.
pub(super) fn merge(mut branches: Vec<Branch>, rows: usize, to: &DataType) -> Result<ArrayRef> {
    // The first is written to all rows at once, and the others over it.
    branches.sort_by_cached_key(|branch| std::cmp::Reverse(branch.rows.count_set_bits()));
    let union = |of: &dyn Fn(&Branch) -> BooleanBuffer| {
        let all = branches.iter().map(of).reduce(|all, next| &all | &next);
        all.unwrap_or_else(|| BooleanBuffer::new_unset(rows))
    };
    let nulls = || {
        let has_nulls = branches.iter().any(|it| it.values.null_count() > 0);
        has_nulls.then(|| NullBuffer::new(union(&Branch::valid_rows)))
    };
    match to.primitive_width() {
        Some(4) => from_bits(fixed_width::<i32>(&branches, rows).into(), nulls(), to),
        Some(8) if !is_interval(to) => {
            from_bits(fixed_width::<i64>(&branches, rows).into(), nulls(), to)
        }
        Some(16) if to.is_decimal() => {
            from_bits(fixed_width::<i128>(&branches, rows).into(), nulls(), to)
        }
        _ if *to == DataType::Boolean => {
            let values = union(&|branch| branch.rows_with(branch.values.as_boolean().values()));
            Ok(Arc::new(BooleanArray::new(values, nulls())))
        }
        _ => {
            let (mut indices, mut start) = (vec![0; rows], 0);
            for branch in &branches {
                match branch.values.len() {
                    1 if start == 0 => {}
                    length if start == 0 && length == rows => indices = (0..rows as u32).collect(),
                    _ => branch.write(&mut indices, |at| (start + at) as u32),
                }
                start += branch.values.len();
            }
            let all = concat(&branches.iter().map(|it| &*it.values).collect_vec())?;
            Ok(take(&all, &UInt32Array::from(indices), None)?)
        }
    }
}

fn fixed_width<T: ArrowNativeType>(branches: &[Branch], rows: usize) -> Vec<T> {
    let mut out = Vec::new();
    for branch in branches {
        match &bits::<T>(&branch.values)[..] {
            &[value] if out.is_empty() => out = vec![value; rows],
            values if out.is_empty() && values.len() == rows => out = values.to_vec(),
            values => {
                out.resize(rows, T::default());
                branch.write(&mut out, |at| values[at]);
            }
        }
    }
    out
}
