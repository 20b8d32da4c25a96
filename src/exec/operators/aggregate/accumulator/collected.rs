//! Rows of many groups, appended as they come.

use datafusion::arrow::array::{
    Array, ArrayRef, BooleanArray, ListArray, UInt32Array, make_array, new_empty_array,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::scalar::copy_array_data;
use datafusion::error::Result;
use itertools::Itertools;

use crate::arrays::{bytes_of, compact};
use crate::exec::operators::columns::{concatenated, copy_rows};

/// What an array takes beside its values.
const ARRAY_BYTES: usize = 200;

pub(super) struct Collected {
    types: Vec<DataType>,
    groups: Vec<u32>,
    batches: Vec<Vec<ArrayRef>>,
    bytes: usize,
}

impl Collected {
    pub fn new(types: Vec<DataType>) -> Self {
        Self {
            types,
            groups: Vec::new(),
            batches: Vec::new(),
            bytes: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.groups.len()
    }

    pub fn size(&self) -> usize {
        self.bytes + 4 * self.groups.capacity()
    }

    /// Copies `rows` of `columns`, or all. Columns beyond the known types are left out.
    pub fn push(
        &mut self,
        columns: &[ArrayRef],
        groups: &[usize],
        rows: Option<Vec<u32>>,
    ) -> Result<()> {
        let columns = columns.iter().take(self.types.len());
        let columns: Vec<_> = match rows.filter(|rows| rows.len() < groups.len()) {
            Some(rows) if rows.is_empty() => return Ok(()),
            Some(rows) => {
                (self.groups).extend(rows.iter().map(|row| groups[*row as usize] as u32));
                let rows = UInt32Array::from(rows);
                columns.map(|it| copy_rows(it, &rows)).try_collect()?
            }
            None => {
                self.groups.extend(groups.iter().map(|it| *it as u32));
                columns.map(unshared).collect()
            }
        };
        self.bytes += bytes_of(&columns) + ARRAY_BYTES * columns.len();
        self.batches.push(columns);
        Ok(())
    }

    /// Removes all rows, and gives their groups and their columns.
    pub fn take(&mut self) -> Result<(Vec<u32>, Vec<ArrayRef>)> {
        let batches = std::mem::take(&mut self.batches);
        let column = |(at, data_type)| match batches.is_empty() {
            true => Ok(new_empty_array(data_type)),
            false => concatenated(batches.iter().map(|batch: &Vec<_>| &batch[at])),
        };
        let columns = self.types.iter().enumerate().map(column).try_collect()?;
        self.bytes = 0;
        Ok((std::mem::take(&mut self.groups), columns))
    }
}

/// `column`, in buffers of its own. One from a spill file shares a single buffer with all other columns.
fn unshared(column: &ArrayRef) -> ArrayRef {
    match column.get_buffer_memory_size() > 2 * bytes_of(std::slice::from_ref(column)) {
        true => compact(&make_array(copy_array_data(&column.to_data()))),
        false => compact(column),
    }
}

pub(super) fn positions(mask: &BooleanBuffer) -> Vec<u32> {
    mask.set_indices_u32().collect()
}

/// The group of each element of `lists`, and a filter if some belong to NULL lists.
pub(super) fn element_groups(
    lists: &ListArray,
    groups: &[usize],
) -> (Vec<usize>, Option<BooleanArray>) {
    let lengths = || lists.offsets().lengths().enumerate();
    let mut each = Vec::new();
    for (row, length) in lengths() {
        each.extend(std::iter::repeat_n(groups[row], length));
    }
    let has_hidden =
        lists.null_count() > 0 && lengths().any(|(row, length)| length > 0 && lists.is_null(row));
    let shown =
        lengths().flat_map(|(row, length)| std::iter::repeat_n(lists.is_valid(row), length));
    (each, has_hidden.then(|| shown.collect_vec().into()))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_slice_does_not_keep_its_buffer_alive() {
        let all: ArrayRef = Arc::new(UInt32Array::from_iter_values(0..10_000));
        let mut rows = Collected::new(vec![DataType::UInt32]);
        rows.push(&[all.slice(7, 3)], &[0; 3], None).unwrap();
        let (_, columns) = rows.take().unwrap();
        assert_eq!(columns, [all.slice(7, 3)]);
        assert!(columns[0].get_buffer_memory_size() < 1000);
    }
}
