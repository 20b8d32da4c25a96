//! Row-level key pushdown: drops, inside a scan, nearly all rows whose key is not in a [`KeySet`].

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanBufferBuilder, Int64Array, RecordBatch,
};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Date32Type, Int32Type};
use datafusion::common::hash_utils::{RandomState, create_hashes};
use itertools::Itertools;

use super::key_set::Detail;
use super::{Bucket, KeySet};
use crate::error::{Error, Result};

/// A bitmap up to this size is used however few its keys.
const SMALL_BITMAP_BITS: u64 = 1 << 23;
/// More keys are not sorted just to search for them.
const FEW_TO_SORT: usize = 1 << 16;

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

    #[inline]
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

/// A bit for each integer from `least` on, which is set for the keys.
struct Bitmap {
    least: i64,
    /// The last has no bit set, and stands for all integers outside the others.
    words: Vec<u64>,
}

impl Bitmap {
    /// `None` if the keys are so far apart that a Bloom filter is much smaller.
    fn new(keys: &[i64]) -> Option<Self> {
        let ends = |(least, most): (i64, i64), key: &i64| (least.min(*key), most.max(*key));
        let first = keys.first().copied().unwrap_or(0);
        let (least, most) = keys.iter().fold((first, first), ends);
        if most.abs_diff(least) >= SMALL_BITMAP_BITS.max(64 * keys.len() as u64) {
            return None;
        }
        let mut words = vec![0; most.abs_diff(least) as usize / 64 + 2];
        for bit in keys.iter().map(|key| key.abs_diff(least)) {
            words[bit as usize / 64] |= 1 << (bit % 64);
        }
        Some(Self { least, words })
    }

    fn test(&self, rows: &[i64]) -> BooleanBuffer {
        let (words, least) = (&self.words[..], self.least);
        let last = words.len() as u64 - 1;
        test_each(rows, |row| {
            let bit = row.wrapping_sub(least) as u64;
            words[(bit / 64).min(last) as usize] >> (bit % 64) & 1 == 1
        })
    }
}

impl std::fmt::Debug for Bitmap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Bitmap({} words)", self.words.len())
    }
}

/// A bit for each of `values`. Unlike `BooleanBuffer::collect_bool`, it needs no bounds checks.
#[inline]
pub(crate) fn test_each<T: Copy>(values: &[T], test: impl Fn(T) -> bool) -> BooleanBuffer {
    let word = |values: &[T]| {
        let bits = values.iter().rev().map(|value| u64::from(test(*value)));
        bits.fold(0u64, |word, bit| word * 2 + bit).to_le()
    };
    let words: Vec<u64> = values.chunks(64).map(word).collect();
    BooleanBuffer::new(words.into(), 0, values.len())
}

#[derive(Debug, Clone)]
enum Members {
    Bitmap(Arc<Bitmap>),
    Bloom(Arc<Bloom>),
}

/// A filter over whole keys: a bitmap for dense integers, and else a Bloom filter. That has about 0.1% false positives, or
/// more if the set is coarse. The join above the scan removes them.
#[derive(Debug, Clone)]
pub(crate) struct KeyFilter {
    parts: Vec<(String, Bucket)>,
    members: Members,
    /// The sorted keys, if the key is a single integer column without NULLs.
    integers: Option<Int64Array>,
    /// For a key of several columns, a filter on one that drops most rows before the others are decoded.
    first: Option<Box<Self>>,
}

impl KeyFilter {
    /// `None` if the set has no column to test.
    pub fn new(keys: &KeySet) -> Result<Option<Self>> {
        let (mut bitmap, mut integers) = (None, None);
        match keys.columns() {
            [] => return Ok(None),
            [only] if !keys.is_coarse() && only.values.null_count() == 0 => {
                if let Some(values) = as_integers(&only.values) {
                    bitmap = Bitmap::new(values.values());
                    if only.is_sorted() || bitmap.is_none() && values.len() <= FEW_TO_SORT {
                        integers = as_integers(only.sorted()?);
                    }
                }
            }
            _ => {}
        }
        let members = match (bitmap, keys.detail()) {
            (Some(bitmap), _) => Members::Bitmap(Arc::new(bitmap)),
            (_, Detail::Coarse(None)) => return Ok(None),
            (_, Detail::Coarse(Some(bloom))) => Members::Bloom(bloom.clone()),
            (_, Detail::Exact) => {
                let values = keys.columns().iter().map(|column| column.values.clone());
                let hashes = hash_rows(&values.collect_vec())?;
                let mut bloom = Bloom::new((hashes.len() / 2).next_power_of_two());
                bloom.extend(hashes);
                Members::Bloom(Arc::new(bloom))
            }
        };
        let parts = keys
            .columns()
            .iter()
            .map(|column| (column.name.clone(), column.bucket))
            .collect();
        Ok(Some(Self {
            parts,
            members,
            integers,
            first: Self::on_best_column(keys).map(Box::new),
        }))
    }

    /// A bitmap of the column that has the most values, if those are few within their range.
    fn on_best_column(keys: &KeySet) -> Option<Self> {
        let columns = keys.columns();
        let columns = (columns.iter()).filter(|_| columns.len() > 1 && !keys.is_coarse());
        let bitmaps = columns.filter_map(|column| {
            let values = as_integers(&column.values).filter(|it| it.null_count() == 0)?;
            let bitmap = Bitmap::new(values.values())?;
            let count: usize = bitmap.words.iter().map(|it| it.count_ones() as usize).sum();
            let range = 64 * (bitmap.words.len() - 2);
            (8 * count <= range).then_some((count, column, bitmap))
        });
        let (_, column, bitmap) = bitmaps.max_by_key(|(count, ..)| *count)?;
        Some(Self {
            parts: vec![(column.name.clone(), column.bucket)],
            members: Members::Bitmap(Arc::new(bitmap)),
            integers: None,
            first: None,
        })
    }

    /// The filters to apply in turn, of which this one is the last.
    pub fn stages(&self) -> impl Iterator<Item = &Self> {
        self.first.as_deref().into_iter().chain([self])
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(name, _)| name.as_str())
    }

    /// Whether it has no false positives.
    pub fn is_exact(&self) -> bool {
        matches!(self.members, Members::Bitmap(_))
    }

    /// The same filter, with the same false positives in sorted rows as in others.
    pub fn without_search(self) -> Self {
        Self {
            integers: None,
            ..self
        }
    }

    /// The rows that may have a key in the set.
    pub fn test(&self, rows: &RecordBatch) -> Result<BooleanBuffer> {
        let part = |(name, bucket): &(String, Bucket)| {
            let missing = || Error::internal(format!("the key column \"{name}\" was not read"));
            bucket.apply(rows.column_by_name(name).ok_or_else(missing)?)
        };
        let parts = self.parts.iter().map(part).collect::<Result<Vec<_>>>()?;
        let wants_integers = self.is_exact() || self.integers.is_some();
        let integers = wants_integers.then(|| as_integers(&parts[0])).flatten();
        if let (Some(keys), Some(rows)) = (&self.integers, &integers)
            && rows.null_count() == 0
            && let Some(found) = search(keys.values(), rows.values())
        {
            return Ok(found);
        }
        Ok(match (&self.members, integers) {
            (Members::Bloom(bloom), _) => test_each(&hash_rows(&parts)?, |it| bloom.may_hold(it)),
            (Members::Bitmap(bitmap), Some(rows)) => match rows.nulls() {
                Some(nulls) => &bitmap.test(rows.values()) & nulls.inner(),
                None => bitmap.test(rows.values()),
            },
            (Members::Bitmap(_), None) => BooleanBuffer::new_set(rows.num_rows()),
        })
    }
}

/// `None` for a type whose values are not all such integers.
fn as_integers(values: &ArrayRef) -> Option<Int64Array> {
    Some(match values.data_type() {
        DataType::Int32 => values.as_primitive::<Int32Type>().unary(i64::from),
        DataType::Date32 => values.as_primitive::<Date32Type>().unary(i64::from),
        other if other.is_signed_integer() => {
            cast(values, &DataType::Int64).ok()?.as_primitive().clone()
        }
        _ => return None,
    })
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

#[inline]
fn word_and_bits(hash: u64, words: usize) -> (usize, u64) {
    let mixed = hash.wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let bits = 1 << (mixed >> 58) | 1 << (mixed >> 52 & 63) | 1 << (mixed >> 46 & 63);
    ((mixed >> 16) as usize & (words - 1), bits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_of_several_columns_is_first_tested_on_its_sparse_one() {
        let column = |value: fn(i64) -> i64, rows| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values((0..rows).map(value)))
        };
        let keys = KeySet::default().with_column("line", column(|key| key % 3, 100));
        let keys = (keys.unwrap()).with_column("order", column(|key| key * 50, 100));
        let filter = KeyFilter::new(&keys.unwrap()).unwrap().unwrap();
        let rows = [
            ("order", column(|row| row / 3, 15_000)),
            ("line", column(|row| row % 3, 15_000)),
        ];
        let rows = RecordBatch::try_from_iter(rows).unwrap();
        let [first, whole] = filter.stages().collect_array().unwrap();
        assert_eq!(first.columns().collect_vec(), ["order"]);
        let passed = first.test(&rows).unwrap();
        assert_eq!(passed.count_set_bits(), 300);
        let passed = &passed & &whole.test(&rows).unwrap();
        assert!((0..100).all(|key| passed.value(key * 150 + key % 3)));
    }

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
