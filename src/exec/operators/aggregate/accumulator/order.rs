//! The order within an aggregate call.

use datafusion::arrow::array::{Array, ArrayRef};
use datafusion::arrow::compute::{SortColumn, SortOptions};
use datafusion::error::Result;

use crate::exec::operators::keys::{KeyColumn, Values, as_integers};
use crate::exec::operators::sort::eight_bytes;

/// The sort keys among a call's columns.
pub(super) struct Order {
    /// The first key's position. The others follow it.
    pub first: usize,
    pub options: Vec<SortOptions>,
}

impl Order {
    pub fn keys(&self, columns: &[ArrayRef]) -> Vec<SortColumn> {
        let keys = columns.iter().skip(self.first).zip(&self.options);
        let keys = keys.map(|(values, options)| SortColumn {
            values: values.clone(),
            options: Some(*options),
        });
        keys.collect()
    }

    /// A number for each row, such that a row with a lesser one comes first, in any batch. Only rows
    /// with equal numbers must be compared by their keys. `None` if there are no keys.
    pub fn prefixes(&self, columns: &[ArrayRef]) -> Result<Option<Vec<i64>>> {
        let Some(options) = self.options.first() else {
            return Ok(None);
        };
        let keys = &columns[self.first];
        let mut prefixes = ascending(keys)?;
        if options.descending {
            prefixes.iter_mut().for_each(|prefix| *prefix = !*prefix);
        }
        if let Some(nulls) = keys.logical_nulls() {
            let null = if options.nulls_first {
                i64::MIN
            } else {
                i64::MAX
            };
            ((!nulls.inner()).set_indices()).for_each(|row| prefixes[row] = null);
        }
        Ok(Some(prefixes))
    }
}

fn ascending(keys: &ArrayRef) -> Result<Vec<i64>> {
    if (keys.data_type().is_string() || keys.data_type().is_binary())
        && let Values::Bytes(text) = KeyColumn::new(keys)?.values
    {
        let prefix = |row| eight_bytes(&text, row, 0) as i64 ^ i64::MIN;
        return Ok((0..text.len()).map(prefix).collect());
    }
    Ok(as_integers(keys)?.unwrap_or_else(|| vec![0; keys.len()]))
}
