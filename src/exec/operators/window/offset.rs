//! Functions that give the value of another row: `lag`, `lead`, `first_value` and their kin.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::take;
use datafusion::common::{Result, ScalarValue};

use super::block::{Block, Frame};
use crate::exec::operators::columns::{NO_ROW, concatenated, nullable_indices};

/// The `n`th value of a frame, counted from 1.
#[derive(Debug, Clone, Copy)]
pub(super) struct Nth {
    pub n: u32,
    pub from_end: bool,
    pub ignores_nulls: bool,
}

impl Nth {
    pub fn of_frames(self, values: &ArrayRef, frames: &[Frame]) -> Result<ArrayRef> {
        pick(values, self.rows(values, frames))
    }

    /// `lag` counts from the end of the rows before a row, and `lead` from the start of those after it.
    pub fn of_neighbours(
        self,
        block: &Block,
        values: &ArrayRef,
        default: &ScalarValue,
    ) -> Result<ArrayRef> {
        let mut frames = Vec::with_capacity(block.rows);
        for &(start, end) in &block.partitions {
            match self.from_end {
                true => frames.extend((start..end).map(|row| (start, row))),
                false => frames.extend((start..end).map(|row| (row + 1, end))),
            }
        }
        let mut rows = self.rows(values, &frames);
        if default.is_null() {
            return pick(values, rows);
        }
        (rows.iter_mut()).for_each(|row| *row = (*row).min(values.len() as u32));
        pick(&concatenated(&[values.clone(), default.to_array()?])?, rows)
    }

    fn rows(self, values: &ArrayRef, frames: &[Frame]) -> Vec<u32> {
        let place = |(start, end): Frame| match (end - start >= self.n, self.from_end) {
            (false, _) => NO_ROW,
            (true, true) => end - self.n,
            (true, false) => start + self.n - 1,
        };
        let Some(nulls) = values.logical_nulls().filter(|_| self.ignores_nulls) else {
            return frames.iter().copied().map(place).collect();
        };
        let valid: Vec<_> = nulls.inner().set_indices_u32().collect();
        let before = set_before(nulls.inner());
        let row = |&(start, end): &Frame| {
            let at = place((before[start as usize], before[end as usize]));
            valid.get(at as usize).copied().unwrap_or(NO_ROW)
        };
        frames.iter().map(row).collect()
    }
}

/// For each position and for the end, how many bits before it are set.
pub(super) fn set_before(bits: &BooleanBuffer) -> Vec<u32> {
    let (mut counts, mut count) = (Vec::with_capacity(bits.len() + 1), 0);
    counts.push(0);
    counts.extend(bits.iter().map(|bit| {
        count += u32::from(bit);
        count
    }));
    counts
}

/// The values at `rows`, and NULL for [`NO_ROW`]. There must be some values.
pub(super) fn pick(values: &ArrayRef, rows: Vec<u32>) -> Result<ArrayRef> {
    Ok(take(values, &nullable_indices(rows), None)?)
}
