//! A key set, cut down so that each task of a scan can be sent a copy.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::Blob;
use crate::error::{Error, Result};
use crate::exec::memory::logical_size;
use crate::prune::key_filter::Bloom;
use crate::prune::key_set::Detail;
use crate::prune::{Bucket, Calendar, CoarseKeys, Granularity, KeySet};

/// It matches every key of the original set, and perhaps more.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct KeySetSpec {
    parts: Vec<(String, BucketSpec)>,
    values: Blob,
    is_coarse: bool,
    bloom: Option<Blob>,
}

impl KeySetSpec {
    /// Keys that take more than `bytes`, a power of two, become ranges and a Bloom filter.
    pub fn new(keys: &KeySet, bytes: usize) -> Result<Self> {
        let columns = keys.columns();
        if let Some(parts) = keys.plain_parts().filter(|_| !columns.is_empty()) {
            let parts = parts.map(|(name, values)| (name, values.clone()));
            if logical_size(&RecordBatch::try_from_iter(parts)?) > bytes {
                let mut coarse = CoarseKeys::new(bytes / 2);
                coarse.extend(keys)?;
                return Self::new(&coarse.finish()?, bytes);
            }
        }
        let parts = columns.iter().map(|it| (it.name.clone(), it.bucket.into()));
        Ok(Self {
            parts: parts.collect(),
            values: Blob::of_arrays(columns.iter().map(|it| it.values.clone()))?,
            is_coarse: matches!(keys.detail, Detail::Coarse(_)),
            bloom: match &keys.detail {
                Detail::Coarse(Some(bloom)) => Some(folded(bloom, bytes)),
                _ => None,
            },
        })
    }

    /// The set is marked as partial, so it serves only to prune.
    pub fn keys(&self) -> Result<KeySet> {
        let mut keys = KeySet::default();
        for ((name, bucket), values) in self.parts.iter().zip(self.values.arrays()?) {
            keys = keys.with_buckets(name, bucket.bucket()?, values)?;
        }
        if self.is_coarse {
            keys.detail = Detail::Coarse(self.bloom.as_ref().map(|Blob(bytes)| {
                let words = bytes.as_chunks().0.iter().copied();
                Arc::new(Bloom(words.map(u64::from_le_bytes).collect()))
            }));
        }
        keys.partial = true;
        Ok(keys)
    }
}

/// A filter of more than `bytes` is folded onto itself, which only adds false positives.
fn folded(Bloom(all): &Bloom, bytes: usize) -> Blob {
    let mut words = vec![0u64; all.len().min(bytes / 8)];
    for part in all.chunks(words.len()) {
        std::iter::zip(&mut words, part).for_each(|(word, bits)| *word |= bits);
    }
    Blob(words.into_iter().flat_map(u64::to_le_bytes).collect())
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum BucketSpec {
    Value,
    Time { unit: Granularity, zone: String },
    Range { start: i64, interval: i64 },
}

impl From<Bucket> for BucketSpec {
    fn from(bucket: Bucket) -> Self {
        match bucket {
            Bucket::Value => Self::Value,
            Bucket::Time(Calendar { unit, zone }) => {
                let zone = zone.name().into();
                Self::Time { unit, zone }
            }
            Bucket::Range { start, interval } => Self::Range { start, interval },
        }
    }
}

impl BucketSpec {
    pub fn bucket(&self) -> Result<Bucket> {
        Ok(match *self {
            Self::Value => Bucket::Value,
            Self::Time { unit, ref zone } => {
                let zone = zone.parse::<chrono_tz::Tz>().map_err(Error::internal)?;
                Bucket::Time(Calendar { unit, zone })
            }
            Self::Range { start, interval } => Bucket::Range { start, interval },
        })
    }
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{ArrayRef, Int64Array};
    use datafusion::arrow::datatypes::Schema;

    use super::*;
    use crate::prune::{KeyFilter, MinMaxStats, Nulls, Pruner};

    #[test]
    fn a_set_that_was_cut_down_skips_no_key() {
        let mut random = fastrand::Rng::with_seed(9);
        for bytes in [16, 256, 4096, 1 << 20] {
            let value = |_| (random.u8(..) > 0).then(|| random.i64(..));
            let values: ArrayRef = Arc::new((0..300).map(value).collect::<Int64Array>());
            let exact = KeySet::default().with_column("a", values.clone()).unwrap();
            let mut coarse = CoarseKeys::new(1 << 16);
            coarse.extend(&exact).unwrap();
            for set in [exact, coarse.finish().unwrap()] {
                let arrived = KeySetSpec::new(&set, bytes).unwrap().keys().unwrap();
                let filter = KeyFilter::new(&arrived).unwrap().unwrap();
                let passed = |values: ArrayRef| {
                    let rows = RecordBatch::try_from_iter([("a", values)]).unwrap();
                    filter.test(&rows).unwrap().count_set_bits()
                };
                assert_eq!(passed(values.clone()), 300);
                let others = Arc::new(Int64Array::from_iter_values(0..300));
                assert!(bytes < 4096 || passed(others) < 30);
                // A zone for each key.
                let nulls = |at| Nulls::of(Some(values.is_null(at).into()), Some(1));
                let bounds = MinMaxStats {
                    min: values.clone(),
                    max: values.clone(),
                    nulls: (0..300).map(nulls).collect(),
                };
                let pruner = Pruner::new(None, &Schema::empty().into(), Some(arrived.into()));
                let zones = pruner.zones(300, |_| Some(bounds.clone()));
                assert_eq!(pruner.keep(&zones).unwrap(), [true; 300]);
            }
        }
    }
}
