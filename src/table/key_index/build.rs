//! Writes the index of one data file.

use itertools::Itertools;
use object_store::ObjectStoreExt;

use super::{ENTRY, HEADER, IndexedKey, MAGIC, Shape, TAIL};
use crate::error::Result;
use crate::storage::Location;

/// Entries filled at a time.
const RUN: usize = 512;

/// Gathers the key hashes of a file's rows, in the file's order.
#[derive(Debug, Default)]
pub(crate) struct IndexBuilder {
    hashes: Vec<u128>,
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
        self.hashes.extend(hashes);
    }

    /// Stores the index at `file`, whose path in its table is `name`, unless there are too few rows.
    pub async fn store(self, file: &Location, name: &str) -> Result<()> {
        let rows = self.hashes.len();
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
        for &hash in &self.hashes {
            let count = &mut index[HEADER + shape.bucket(hash)];
            *count = count.checked_add(1)?;
        }
        let counts = index[HEADER..shape.fingerprints_start()].iter();
        let mut next = counts
            .scan(0, |total, &count| {
                Some(std::mem::replace(total, *total + u32::from(count)))
            })
            .collect_vec();
        let mut rows = vec![0u32; shape.entries];
        for (row, &hash) in self.hashes.iter().enumerate() {
            let position = &mut next[shape.bucket(hash)];
            rows[*position as usize] = row as u32;
            *position += 1;
        }
        // Separate short loops let the processor wait for many cache misses at once.
        let (fingerprints, entries) =
            index[shape.fingerprints_start()..].split_at_mut(2 * shape.entries);
        let (fingerprints, entries) = (
            fingerprints.as_chunks_mut::<2>().0,
            entries.as_chunks_mut::<ENTRY>().0,
        );
        let mut hashes = Vec::with_capacity(RUN);
        for (run, rows) in rows.chunks(RUN).enumerate() {
            hashes.clear();
            hashes.extend(rows.iter().map(|&row| self.hashes[row as usize]));
            for ((position, hash), row) in (run * RUN..).zip(&hashes).zip(rows) {
                fingerprints[position] = shape.fingerprint(*hash);
                entries[position][..TAIL].copy_from_slice(&hash.to_le_bytes()[..TAIL]);
                entries[position][TAIL..TAIL + 4].copy_from_slice(&row.to_le_bytes());
            }
            for (position, entry) in entries.iter_mut().enumerate().skip(run * RUN).take(RUN) {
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
