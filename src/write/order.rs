//! Checks whether a stream of batches is sorted, and finds where its keys change.

use std::cmp::Ordering;

use datafusion::arrow::array::{ArrayRef, DynComparator, RecordBatch, make_comparator};
use datafusion::physical_expr::PhysicalSortExpr;

use crate::error::Result;

/// Follows a stream of batches by some sort keys.
pub(super) struct OrderTracker {
    keys: Vec<PhysicalSortExpr>,
    /// The keys of the latest batch.
    previous: Option<Vec<ArrayRef>>,
}

impl OrderTracker {
    pub fn new(keys: &[PhysicalSortExpr]) -> Self {
        Self {
            keys: keys.to_vec(),
            previous: None,
        }
    }

    /// Whether `batch` is in order, and follows in order on the batches before it.
    pub fn in_order(&mut self, batch: &RecordBatch) -> Result<bool> {
        let (rows, step) = self.steps(batch)?;
        Ok((0..rows).all(|row| step(row).is_le()))
    }

    /// A search for the first row of `batch`, from a given one on, whose keys differ from the row before.
    pub fn changes(
        &mut self,
        batch: &RecordBatch,
    ) -> Result<impl Fn(usize) -> Option<usize> + use<>> {
        let (rows, step) = self.steps(batch)?;
        Ok(move |from| (from..rows).find(|&row| step(row).is_ne()))
    }

    /// How many rows there are to compare, and for each, how the row before compares with it.
    fn steps(
        &mut self,
        batch: &RecordBatch,
    ) -> Result<(usize, impl Fn(usize) -> Ordering + use<>)> {
        let rows = if self.keys.is_empty() {
            0
        } else {
            batch.num_rows()
        };
        let values = self
            .keys
            .iter()
            .map(|key| key.expr.evaluate(batch)?.into_array(rows));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        let within = self.comparators(&values, &values)?;
        let mut first = Ordering::Equal;
        if rows > 0
            && let Some(previous) = self.previous.replace(values.clone())
        {
            first = compare(
                &self.comparators(&previous, &values)?,
                previous[0].len() - 1,
                0,
            );
        }
        Ok((rows, move |row| {
            if row == 0 {
                first
            } else {
                compare(&within, row - 1, row)
            }
        }))
    }

    fn comparators(&self, left: &[ArrayRef], right: &[ArrayRef]) -> Result<Vec<DynComparator>> {
        let columns = self.keys.iter().zip(left).zip(right);
        columns
            .map(|((key, left), right)| Ok(make_comparator(left, right, key.options)?))
            .collect()
    }
}

fn compare(keys: &[DynComparator], left: usize, right: usize) -> Ordering {
    keys.iter()
        .map(|key| key(left, right))
        .find(|order| order.is_ne())
        .unwrap_or(Ordering::Equal)
}
