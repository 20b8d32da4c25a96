//! Row-level key pushdown: drops, inside a scan, nearly all rows whose key is not in a [`KeySet`].

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, Int64Array, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use itertools::Itertools;

use super::key_set::Detail;
use super::{Bucket, KeySet};
use crate::error::{Error, Result};

/// One hash per row of `columns`. Equal rows of equal types hash alike, NULLs included.
pub(crate) fn hash_rows(columns: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; columns.first().map_or(0, |column| column.len())];
    create_hashes(columns, &RandomState::with_seed(0), &mut hashes)?;
    Ok(hashes)
}

/// A Bloom filter with each key's three bits in one word, so that a probe touches one cache line.
pub(crate) struct Bloom(pub Vec<u64>);

impl Bloom {
    /// `words` is a power of two.
    pub fn new(words: usize) -> Self {
        Self(vec![0; words])
    }

    pub fn extend(&mut self, hashes: Vec<u64>) {
        for hash in hashes {
            let (word, bits) = word_and_bits(hash, self.0.len());
            self.0[word] |= bits;
        }
    }

    fn may_hold(&self, hash: u64) -> bool {
        let (word, bits) = word_and_bits(hash, self.0.len());
        self.0[word] & bits == bits
    }
}

impl std::fmt::Debug for Bloom {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Bloom({} words)", self.0.len())
    }
}

/// A Bloom filter over whole keys. It has about 0.1% false positives, or more if the set is coarse. The join above the
/// scan removes them.
#[derive(Debug)]
pub(crate) struct KeyFilter {
    parts: Vec<(String, Bucket)>,
    bloom: Arc<Bloom>,
    /// The sorted keys, if the key is a single integer column without NULLs.
    integers: Option<Int64Array>,
}

impl KeyFilter {
    /// `None` if the set has no column to test.
    pub fn new(keys: &KeySet) -> Result<Option<Self>> {
        if keys.columns().is_empty() {
            return Ok(None);
        }
        let bloom = match keys.detail() {
            Detail::Coarse(None) => return Ok(None),
            Detail::Coarse(Some(bloom)) => bloom.clone(),
            Detail::Exact => {
                let values = keys.columns().iter().map(|column| column.values.clone());
                let hashes = hash_rows(&values.collect_vec())?;
                let mut bloom = Bloom::new((hashes.len() / 2).next_power_of_two());
                bloom.extend(hashes);
                Arc::new(bloom)
            }
        };
        let parts = keys
            .columns()
            .iter()
            .map(|column| (column.name.clone(), column.bucket))
            .collect();
        let integers = match keys.columns() {
            _ if keys.is_coarse() => None,
            [only]
                if only.values.data_type().is_signed_integer() && only.values.null_count() == 0 =>
            {
                as_integers(only.sorted()?)
            }
            _ => None,
        };
        Ok(Some(Self {
            parts,
            bloom,
            integers,
        }))
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(name, _)| name.as_str())
    }

    /// The rows that may have a key in the set.
    pub fn test(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        let part = |(name, bucket): &(String, Bucket)| {
            let missing = || Error::internal(format!("the key column \"{name}\" was not read"));
            bucket.apply(rows.column_by_name(name).ok_or_else(missing)?)
        };
        let parts = self.parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        if let Some(keys) = &self.integers
            && let Some(rows) = as_integers(&parts[0])
            && let Some(found) = search(keys.values(), rows.values())
        {
            return Ok(found);
        }
        let hashes = hash_rows(&parts)?;
        Ok(BooleanBuffer::collect_bool(hashes.len(), |row| {
            self.bloom.may_hold(hashes[row])
        }))
    }
}

fn as_integers(values: &ArrayRef) -> Option<Int64Array> {
    let wide = cast(values, &DataType::Int64)
        .ok()
        .filter(|wide| wide.null_count() == 0)?;
    Some(wide.as_primitive().clone())
}

/// With sorted rows and few keys, a binary search for each key beats hashing every row. `None` otherwise.
fn search(keys: &[i64], rows: &[i64]) -> Option<BooleanBuffer> {
    let (first, last) = (rows.first()?, rows.last()?);
    let keys =
        keys.get(keys.partition_point(|key| key < first)..keys.partition_point(|key| key <= last))?;
    if keys.len() * 16 > rows.len() || !rows.is_sorted() {
        return None;
    }
    let mut found = BooleanBufferBuilder::new(rows.len());
    for key in keys.iter().dedup() {
        let (start, end) = (
            rows.partition_point(|row| row < key),
            rows.partition_point(|row| row <= key),
        );
        found.append_n(start - found.len(), false);
        found.append_n(end - start, true);
    }
    found.append_n(rows.len() - found.len(), false);
    Some(found.finish())
}

fn word_and_bits(hash: u64, words: usize) -> (usize, u64) {
    let mixed = hash.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = 1 << (mixed >> 58) | 1 << (mixed >> 52 & 63) | 1 << (mixed >> 46 & 63);
    ((mixed >> 16) as usize & (words - 1), bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn searching_finds_exactly_the_rows_of_the_keys() {
        let rows = (0..300).map(|row| row / 2 * 3).collect_vec();
        let keys = [-3, 0, 0, 4, 6, 447, 450];
        assert_eq!(
            search(&keys, &rows).unwrap().set_indices().collect_vec(),
            [0, 1, 4, 5, 298, 299]
        );
        assert_eq!(search(&keys, &[&rows[..], &[5]].concat()), None);
    }
}
