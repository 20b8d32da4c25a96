//! Aggregates over frames, in time that does not grow with a frame's length.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, ArrowNativeTypeOp, AsArray, Float64Array, PrimitiveArray, UInt32Array,
    make_comparator,
};
use datafusion::arrow::buffer::{BooleanBuffer, NullBuffer};
use datafusion::arrow::compute::{SortColumn, SortOptions};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Decimal128Type, Decimal256Type, Float64Type, Int64Type,
};
use datafusion::error::Result;
use itertools::Itertools;

use super::block::{Block, Frame};
use super::offset::{pick, set_before};
use crate::exec::operators::columns::NO_ROW;
use crate::exec::operators::keys::Keys;
use crate::exec::operators::sort::{bits, key_prefixes, sort_indices};

/// A frame of floats up to this length is added from left to right, so equal frames have equal sums.
const SHORT_FRAME: u32 = 32;

/// How many rows of each frame are valid.
pub(super) fn counts(nulls: Option<&NullBuffer>, frames: &[Frame]) -> Vec<i64> {
    let Some(before) = nulls.map(|nulls| set_before(nulls.inner())) else {
        return frames.iter().map(|it| i64::from(it.1 - it.0)).collect();
    };
    let count = |&(start, end): &Frame| i64::from(before[end as usize] - before[start as usize]);
    frames.iter().map(count).collect()
}

/// Valid just for the first row with each value in a partition, if that value is not NULL.
pub(super) fn first_occurrences(block: &Block, values: &ArrayRef) -> Result<NullBuffer> {
    let partitions = Arc::new(UInt32Array::from(block.partition_numbers()));
    let keys = [partitions as ArrayRef, values.clone()];
    let options = None;
    let columns = keys.clone().map(|values| SortColumn { values, options });
    let order = sort_indices(&columns, block.rows)?;
    let order = order.unwrap_or_else(|| (0..block.rows as u32).collect());
    let (keys, mut is_first) = (Keys::new(&keys, block.rows)?, vec![true; block.rows]);
    let pair = |at: usize| (order[at] as usize, order[at + 1] as usize);
    for at in keys.equal(&keys, block.rows - 1, pair).set_indices() {
        is_first[pair(at).1] = false;
    }
    let firsts = NullBuffer::from(is_first);
    Ok(NullBuffer::union(Some(&firsts), values.logical_nulls().as_ref()).unwrap_or(firsts))
}

pub(super) fn has_sum(data_type: &DataType) -> bool {
    use DataType::{Decimal128, Decimal256, Float64, Int64};
    matches!(data_type, Int64 | Decimal128(..) | Decimal256(..) | Float64)
}

pub(super) fn sums(values: &ArrayRef, frames: &[Frame]) -> ArrayRef {
    match values.data_type() {
        DataType::Int64 => exact_sums::<Int64Type>(values, frames),
        DataType::Decimal128(..) => exact_sums::<Decimal128Type>(values, frames),
        DataType::Decimal256(..) => exact_sums::<Decimal256Type>(values, frames),
        _ => {
            let nulls = without_values(values, frames);
            Arc::new(Float64Array::new(float_sums(values, frames).into(), nulls))
        }
    }
}

pub(super) fn means(values: &ArrayRef, frames: &[Frame]) -> ArrayRef {
    let sums = float_sums(values, frames).into_iter();
    let means = (sums.zip(counts(values.nulls(), frames))).map(|(sum, count)| sum / count as f64);
    let nulls = without_values(values, frames);
    Arc::new(Float64Array::new(means.collect(), nulls))
}

/// NULL for each frame that has no valid row.
fn without_values(values: &ArrayRef, frames: &[Frame]) -> Option<NullBuffer> {
    let valid = match values.nulls() {
        None => BooleanBuffer::collect_bool(frames.len(), |at| frames[at].0 < frames[at].1),
        nulls => {
            let counts = counts(nulls, frames);
            BooleanBuffer::collect_bool(frames.len(), |at| counts[at] > 0)
        }
    };
    Some(NullBuffer::new(valid)).filter(|it| it.null_count() > 0)
}

/// The values, with zero for NULL.
fn terms<T: ArrowPrimitiveType>(values: &ArrayRef) -> Vec<T::Native> {
    let mut terms = values.as_primitive::<T>().values().to_vec();
    if let Some(nulls) = values.nulls() {
        ((!nulls.inner()).set_indices()).for_each(|row| terms[row] = T::Native::ZERO);
    }
    terms
}

/// Differences of prefix sums, which are right even if those wrap.
fn exact_sums<T: ArrowPrimitiveType>(values: &ArrayRef, frames: &[Frame]) -> ArrayRef {
    let (mut before, mut total) = (terms::<T>(values), T::Native::ZERO);
    for term in &mut before {
        total = total.add_wrapping(std::mem::replace(term, total));
    }
    let before = |row: u32| before.get(row as usize).copied().unwrap_or(total);
    let sums = frames
        .iter()
        .map(|it| before(it.1).sub_wrapping(before(it.0)));
    let sums = PrimitiveArray::<T>::new(sums.collect(), without_values(values, frames));
    Arc::new(sums.with_data_type(values.data_type().clone()))
}

/// Subtracting a float would leave a rounding error, or a NaN, in all later frames.
fn float_sums(values: &ArrayRef, frames: &[Frame]) -> Vec<f64> {
    let terms = terms::<Float64Type>(values);
    let (mut queue, mut last) = (TwoStacks::new(0.0), ((0, 0), 0.0));
    let sum = |&(start, end): &Frame| {
        if end - start > SHORT_FRAME {
            return queue.fold((start, end), |row| terms[row], |a, b| a + b);
        }
        let ((last_start, last_end), total) = last;
        let (from, total) = match last_start == start {
            true => (last_end, total),
            false => (start, 0.0),
        };
        let terms = terms[from as usize..end as usize].iter();
        last = ((start, end), terms.fold(total, |total, term| total + term));
        last.1
    };
    frames.iter().map(sum).collect()
}

/// The least value of each frame, or the greatest.
pub(super) fn extremes(values: &ArrayRef, frames: &[Frame], is_max: bool) -> Result<ArrayRef> {
    let (order, low) = (SortOptions::new(is_max, false), bits(values.len() as u64));
    let column = SortColumn {
        values: values.clone(),
        options: Some(order),
    };
    let rows = match key_prefixes(&[column], values.len(), u64::BITS - low)? {
        (words, true) => {
            let (mut queue, word) = (TwoStacks::new(u64::MAX), |row| {
                words[row] << low | row as u64
            });
            let row = |frame: &Frame| match queue.fold(*frame, word, u64::min) {
                u64::MAX => NO_ROW,
                least => (least & ((1 << low) - 1)) as u32,
            };
            frames.iter().map(row).collect()
        }
        (words, false) => {
            let (mut queue, compare) = (
                TwoStacks::new(NO_ROW),
                make_comparator(values, values, order)?,
            );
            let least = |a: u32, b: u32| match (words.get(a as usize), words.get(b as usize)) {
                (Some(x), Some(y)) if x.cmp(y).then_with(|| compare(a as _, b as _)).is_gt() => b,
                (Some(_), _) => a,
                (None, _) => b,
            };
            let row = |frame: &Frame| queue.fold(*frame, |row| row as u32, least);
            frames.iter().map(row).collect()
        }
    };
    pick(values, rows)
}

/// A variance or a standard deviation.
#[derive(Debug, Clone, Copy)]
pub(super) struct Spread {
    pub of_sample: bool,
    pub is_root: bool,
}

impl Spread {
    /// Merges counts, means and sums of squared deviations, as Chan, Golub and LeVeque do.
    pub fn of_frames(self, values: &ArrayRef, frames: &[Frame]) -> ArrayRef {
        let (values, none) = (values.as_primitive::<Float64Type>(), [0.0; 3]);
        let one = |row| match values.is_valid(row) {
            // An infinity has no finite distance from itself.
            true => [1.0, values.value(row), (values.value(row) * 0.0).abs()],
            false => none,
        };
        let merge = |a: [f64; 3], b: [f64; 3]| {
            if a[0] == 0.0 || b[0] == 0.0 {
                return if a[0] == 0.0 { b } else { a };
            }
            let (count, distance) = (a[0] + b[0], b[1] - a[1]);
            let step = distance * b[0] / count;
            [count, a[1] + step, a[2] + b[2] + distance * step * a[0]]
        };
        let mut queue = TwoStacks::new(none);
        let spread = |frame: &Frame| {
            let [count, _, squares] = queue.fold(*frame, one, merge);
            let count = count - f64::from(self.of_sample);
            let variance = (count > 0.0).then_some(squares / count)?;
            Some(if self.is_root {
                variance.sqrt()
            } else {
                variance
            })
        };
        Arc::new(Float64Array::from(frames.iter().map(spread).collect_vec()))
    }
}

/// Folds frames that only move forward, with no inverse, in two steps for each row.
struct TwoStacks<T> {
    zero: T,
    /// The folds of the last 1, 2, ... rows before `middle`.
    front: Vec<T>,
    middle: usize,
    /// The fold of the rows from `middle` to `end`.
    back: T,
    end: usize,
}

impl<T: Copy> TwoStacks<T> {
    fn new(zero: T) -> Self {
        Self {
            zero,
            front: Vec::new(),
            middle: 0,
            back: zero,
            end: 0,
        }
    }

    #[inline]
    fn fold(&mut self, frame: Frame, value: impl Fn(usize) -> T, add: impl Fn(T, T) -> T) -> T {
        let (start, end) = (frame.0 as usize, frame.1 as usize);
        if start > self.middle {
            let mut total = self.zero;
            self.front.clear();
            self.front.extend((start..self.end).rev().map(|row| {
                total = add(value(row), total);
                total
            }));
            self.middle = self.end.max(start);
            (self.back, self.end) = (self.zero, self.middle);
        }
        self.back = (self.end..end).fold(self.back, |total, row| add(total, value(row)));
        self.end = end;
        match self.middle - start {
            0 => self.back,
            rows => add(self.front[rows - 1], self.back),
        }
    }
}
