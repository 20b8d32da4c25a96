//! Writes the index of one data file.

use bytes::Bytes;
use hashbrown::HashSet;
use itertools::Itertools;
use object_store::{ObjectStoreExt, PutPayload};

use super::{ENTRY, HEADER, IndexedKey, MAGIC, Shape, TAIL};
use crate::error::Result;
use crate::storage::Location;

/// Hashes are partitioned by this many leading bits, so that each partition is sorted within the
/// CPU cache. Even the smallest index has more buckets than partitions.
const PARTITION_BITS: u32 = 8;

/// Gathers the key hashes of a file's rows, in the file's order.
#[derive(Debug, Default)]
pub(crate) struct IndexBuilder {
    /// Each hash as bytes, which need no padding, with its row.
    partitions: Vec<Vec<([u8; 16], u32)>>,
    rows: usize,
    /// Whether the keys stand for groups, such as regions, which bounds prune well enough.
    repetitive: bool,
}

impl IndexBuilder {
    /// Whether more hashes are of any use.
    pub fn wants_more(&self) -> bool {
        !self.repetitive
    }

    pub fn push(&mut self, hashes: Vec<u128>) {
        let sample = &hashes[..hashes.len().min(1024)];
        self.repetitive |= HashSet::<&u128>::from_iter(sample).len() * 32 < sample.len();
        self.partitions.resize_with(1 << PARTITION_BITS, Vec::new);
        for hash in hashes {
            self.partitions[(hash >> (128 - PARTITION_BITS)) as usize]
                .push((hash.to_le_bytes(), self.rows as u32));
            self.rows += 1;
        }
    }

    /// Stores the index at `file`, whose path in its table is `name`, unless there are too few rows.
    pub async fn store(self, file: &Location, name: &str) -> Result<()> {
        let rows = self.rows;
        if self.repetitive || IndexedKey::suits(rows as u64) {
            let index = self
                .encode(&Shape::new(name, rows))
                .unwrap_or_else(|| PutPayload::from_static(MAGIC));
            file.store().put(file.path(), index).await?;
        }
        Ok(())
    }

    /// A counting sort by bucket. `None` if one key repeats so often that its bucket overflows.
    fn encode(self, shape: &Shape) -> Option<PutPayload> {
        if self.repetitive {
            return None;
        }
        let mut head = vec![0u8; shape.entries_start()];
        let (counts, fingerprints) = head.split_at_mut(shape.fingerprints_start());
        let (fingerprints, mut parts) = (fingerprints.as_chunks_mut::<2>().0, Vec::new());
        let (buckets, mut placed) = (1 << (shape.bucket_bits - PARTITION_BITS), 0);
        let counts = counts[HEADER..].chunks_mut(buckets);
        for (partition, counts) in self.partitions.into_iter().zip(counts) {
            let bucket = |hash: &[u8; 16]| shape.bucket(u128::from_le_bytes(*hash)) & (buckets - 1);
            for (hash, _) in &partition {
                counts[bucket(hash)] = counts[bucket(hash)].checked_add(1)?;
            }
            let mut before = 0;
            let starts = counts.iter().map(|&count| {
                before += usize::from(count);
                before - usize::from(count)
            });
            let mut next = starts.collect_vec();
            // A buffer for each partition takes the memory that those before it have freed.
            let mut entries = vec![[0; ENTRY]; partition.len()];
            for (hash, row) in &partition {
                let at = next[bucket(hash)];
                next[bucket(hash)] += 1;
                fingerprints[placed + at] = shape.fingerprint(u128::from_le_bytes(*hash));
                entries[at][..TAIL].copy_from_slice(&hash[..TAIL]);
                entries[at][TAIL..TAIL + 4].copy_from_slice(&row.to_le_bytes());
            }
            for (entry, position) in entries.iter_mut().zip(placed..) {
                let checksum = shape.entry_checksum(position, entry);
                entry[TAIL + 4..].copy_from_slice(&checksum);
            }
            placed += entries.len();
            parts.push(Bytes::from(entries.into_flattened()));
        }
        let checksum = shape.checksum(&head);
        head[..MAGIC.len()].copy_from_slice(MAGIC);
        head[MAGIC.len()..HEADER].copy_from_slice(&checksum);
        Some([head.into()].into_iter().chain(parts).collect())
    }
}
