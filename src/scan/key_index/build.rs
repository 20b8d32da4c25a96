//! Writes the index of one data file.

use itertools::Itertools;
use object_store::ObjectStoreExt;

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
        self.repetitive |= sample.iter().unique().count() * 32 < sample.len();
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
                .unwrap_or_else(|| MAGIC.to_vec());
            file.store().put(file.path(), index.into()).await?;
        }
        Ok(())
    }

    /// A counting sort by bucket. `None` if one key repeats so often that its bucket overflows.
    fn encode(self, shape: &Shape) -> Option<Vec<u8>> {
        if self.repetitive {
            return None;
        }
        let mut index = vec![0u8; shape.entries_start() + ENTRY * shape.entries];
        let (head, rest) = index.split_at_mut(shape.fingerprints_start());
        let (fingerprints, entries) = rest.split_at_mut(2 * shape.entries);
        let (fingerprints, entries) = (
            fingerprints.as_chunks_mut::<2>().0,
            entries.as_chunks_mut::<ENTRY>().0,
        );
        let (buckets, mut placed) = (1 << (shape.bucket_bits - PARTITION_BITS), 0);
        for (partition, counts) in self
            .partitions
            .into_iter()
            .zip(head[HEADER..].chunks_mut(buckets))
        {
            let bucket = |hash: &[u8; 16]| shape.bucket(u128::from_le_bytes(*hash)) & (buckets - 1);
            for (hash, _) in &partition {
                counts[bucket(hash)] = counts[bucket(hash)].checked_add(1)?;
            }
            let starts = counts.iter().map(|&count| {
                placed += usize::from(count);
                placed - usize::from(count)
            });
            let mut next = starts.collect_vec();
            for (hash, row) in &partition {
                let position = next[bucket(hash)];
                next[bucket(hash)] += 1;
                fingerprints[position] = shape.fingerprint(u128::from_le_bytes(*hash));
                entries[position][..TAIL].copy_from_slice(&hash[..TAIL]);
                entries[position][TAIL..TAIL + 4].copy_from_slice(&row.to_le_bytes());
            }
            for (position, entry) in entries
                .iter_mut()
                .enumerate()
                .take(placed)
                .skip(placed - partition.len())
            {
                let checksum = shape.entry_checksum(position, entry);
                entry[TAIL + 4..].copy_from_slice(&checksum);
            }
        }
        let checksum = shape.checksum(&index);
        index[..MAGIC.len()].copy_from_slice(MAGIC);
        index[MAGIC.len()..HEADER].copy_from_slice(&checksum);
        Some(index)
    }
}
