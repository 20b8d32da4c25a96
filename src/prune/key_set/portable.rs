//! A key set as plain data, small enough to go with each task of a scan.

use datafusion::arrow::array::RecordBatch;
use serde::{Deserialize, Serialize};

use super::{Detail, KeySet};
use crate::error::Result;
use crate::exec::memory::logical_size;
use crate::prune::key_filter::Bloom;
use crate::prune::{Bucket, CoarseKeys};
use crate::wire::Blob;
use std::sync::Arc;

const MOST_BYTES: usize = 8 << 20;

/// It lets through every key of the set that it was made of, and perhaps more.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PortableKeys {
    parts: Vec<(String, Bucket)>,
    values: Blob,
    is_coarse: bool,
    bloom: Option<Blob>,
}

impl KeySet {
    pub(crate) fn portable(&self) -> Result<PortableKeys> {
        self.portable_within(MOST_BYTES)
    }

    pub(in crate::prune) fn portable_within(&self, bytes: usize) -> Result<PortableKeys> {
        let values = || self.columns.iter().map(|it| it.values.clone());
        let size = match self.plain_parts() {
            Some(parts) if !self.columns.is_empty() => logical_size(&RecordBatch::try_from_iter(
                parts.map(|(name, values)| (name, values.clone())),
            )?),
            _ => 0,
        };
        if size > bytes {
            let mut coarse = CoarseKeys::new(bytes / 2);
            coarse.extend(self)?;
            return coarse.finish()?.portable_within(bytes);
        }
        let parts = self.columns.iter().map(|it| (it.name.clone(), it.bucket));
        Ok(PortableKeys {
            parts: parts.collect(),
            values: Blob::of_arrays(values())?,
            is_coarse: self.is_coarse(),
            bloom: match &self.detail {
                Detail::Coarse(Some(bloom)) => Some(Blob(bloom.to_bytes(bytes))),
                _ => None,
            },
        })
    }
}

impl PortableKeys {
    /// A set to scan by. It is not known to have all parts of the key.
    pub fn keys(&self) -> Result<KeySet> {
        let mut keys = KeySet::default();
        for ((name, bucket), values) in self.parts.iter().zip(self.values.arrays()?) {
            keys = keys.with_buckets(name, *bucket, values)?;
        }
        let bloom = self.bloom.as_ref().map(|it| Bloom::from_bytes(&it.0));
        if self.is_coarse {
            keys.detail = Detail::Coarse(bloom.map(Arc::new));
        }
        keys.partial = true;
        Ok(keys)
    }
}
