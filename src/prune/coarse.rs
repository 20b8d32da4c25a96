//! Summarizes a key set that is too large for memory, as each column's min/max and a Bloom filter of fixed size.

use datafusion::arrow::array::{Array, ArrayRef, new_null_array};
use datafusion::arrow::compute::{SortOptions, concat, sort_limit};

use super::key_filter::Bloom;
use super::{Bucket, KeySet, hash_rows};
use crate::arrays::compact;
use crate::error::Result;

/// Accumulates keys batch by batch, in constant memory.
#[derive(Debug)]
pub(crate) struct CoarseKeys {
    bloom: Bloom,
    /// For each key column, its name and three values: the min, the max, and NULL if there was one.
    ends: Vec<(String, Bucket, ArrayRef)>,
}

impl CoarseKeys {
    /// With a filter of at most `bytes`.
    pub fn new(bytes: usize) -> Self {
        Self {
            bloom: Bloom::new((bytes / 16 + 1).next_power_of_two()),
            ends: Vec::new(),
        }
    }

    pub fn extend(&mut self, keys: &KeySet) -> Result<()> {
        let values: Vec<_> = keys.columns().iter().map(|it| it.values.clone()).collect();
        self.bloom.extend(hash_rows(&values)?);
        for (position, column) in keys.columns().iter().enumerate() {
            let new = min_max_null(&column.values)?;
            match self.ends.get_mut(position) {
                Some((.., ends)) => *ends = min_max_null(&concat(&[ends.as_ref(), &new])?)?,
                None => self.ends.push((column.name.clone(), column.bucket, new)),
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<KeySet> {
        let mut keys = KeySet::default();
        for (name, bucket, ends) in self.ends {
            keys = keys.with_buckets(&name, bucket, ends)?;
        }
        Ok(keys.coarsened(self.bloom))
    }
}

fn min_max_null(values: &ArrayRef) -> Result<ArrayRef> {
    let end = |descending| {
        let options = SortOptions {
            descending,
            nulls_first: false,
        };
        sort_limit(values, Some(options), Some(1))
    };
    // Always three values, since all columns of a key set must have the same length.
    let null_or_least = match values.null_count() {
        0 => end(false)?,
        _ => new_null_array(values.data_type(), 1),
    };
    let ends = concat(&[&end(false)?, &end(true)?, &null_or_least])?;
    Ok(compact(&ends))
}
