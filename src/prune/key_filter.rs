//! Drops, inside a scan, nearly all rows whose key is not in a [`KeySet`].

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::common::hash_utils::{RandomState, create_hashes};

use super::{Bucket, KeySet};
use crate::error::{Error, Result};

/// One hash per row of `columns`. Equal rows of equal types hash alike, NULLs included.
pub(crate) fn hash_rows(columns: &[ArrayRef]) -> Result<Vec<u64>> {
    let mut hashes = vec![0; columns.first().map_or(0, |column| column.len())];
    create_hashes(columns, &RandomState::with_seed(0), &mut hashes)?;
    Ok(hashes)
}

/// A Bloom filter over whole keys, with each key's three bits in one word so that a probe touches
/// one cache line. About one stranger in a thousand passes; the join above the scan removes it.
#[derive(Debug)]
pub(crate) struct KeyFilter {
    parts: Vec<(String, Bucket)>,
    words: Vec<u64>,
}

impl KeyFilter {
    /// `None` if the set has no column to test.
    pub fn new(keys: &KeySet) -> Result<Option<Self>> {
        if keys.columns().is_empty() {
            return Ok(None);
        }
        let values: Vec<_> = keys
            .columns()
            .iter()
            .map(|column| column.values.clone())
            .collect();
        let hashes = hash_rows(&values)?;
        let mut words = vec![0; (hashes.len() / 2).next_power_of_two()];
        for hash in hashes {
            let (word, bits) = place(hash, words.len());
            words[word] |= bits;
        }
        let parts = keys
            .columns()
            .iter()
            .map(|column| (column.name.clone(), column.bucket))
            .collect();
        Ok(Some(Self { parts, words }))
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(name, _)| name.as_str())
    }

    /// The rows that may have a key in the set.
    pub fn test(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        let part = |(name, bucket): &(String, Bucket)| {
            let missing = || Error::Config(format!("the key column \"{name}\" was not read"));
            bucket.apply(rows.column_by_name(name).ok_or_else(missing)?)
        };
        let hashes = hash_rows(&self.parts.iter().map(part).collect::<Result<Vec<_>>>()?)?;
        Ok(BooleanBuffer::collect_bool(hashes.len(), |row| {
            let (word, bits) = place(hashes[row], self.words.len());
            self.words[word] & bits == bits
        }))
    }
}

fn place(hash: u64, words: usize) -> (usize, u64) {
    let mixed = hash.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = 1 << (mixed >> 58) | 1 << (mixed >> 52 & 63) | 1 << (mixed >> 46 & 63);
    ((mixed >> 16) as usize & (words - 1), bits)
}
