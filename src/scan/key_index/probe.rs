//! Looks a batch's keys up in the index of one data file.

use std::ops::Range;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::arrow::datatypes::{Field, Schema};
use itertools::Itertools;
use object_store::ObjectStoreExt;

use super::{ENTRY, HEADER, IndexedKey, MAGIC, Shape, TAIL};
use crate::error::Result;
use crate::prune::KeySet;
use crate::storage::Location;
use crate::task::try_join_spawned;

/// Entries this many bytes apart are fetched together.
const GAP: u64 = 2048;
/// Keys hashed by one task.
const SHARE: usize = 1 << 14;
/// Fingerprints that are compared at once. Hardly any bucket has more.
const WINDOW: usize = 16;

/// A stored row, and which of the batch's keys it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hit {
    pub row: u64,
    key: u32,
}

/// What an index had to say.
#[derive(Debug)]
pub(crate) enum Lookup {
    /// Exactly these rows, in order, have a key of the batch. Some may be dead.
    Rows(Vec<Hit>),
    /// The file is meant to have no index.
    Unindexed,
    /// The index is missing or damaged.
    Broken,
}

/// A batch's keys, ready to be looked up.
#[derive(Debug)]
pub(crate) struct Probe {
    pub key: IndexedKey,
    keys: RecordBatch,
    /// Each distinct hash, ascending, with a row of `keys` that has it.
    hashes: Vec<(u128, u32)>,
}

impl Probe {
    /// The index that would serve `keys`, if there could be one.
    pub fn key_for(keys: &KeySet) -> Option<IndexedKey> {
        IndexedKey::new(
            keys.plain_parts()?
                .map(|(name, values)| Field::new(name, values.data_type().clone(), true)),
        )
    }

    pub async fn new(key: IndexedKey, keys: &KeySet) -> Result<Self> {
        let part = |field: &Field| {
            keys.plain_parts()?
                .find(|(name, _)| name == field.name())
                .map(|(_, values)| values.clone())
        };
        let keys = RecordBatch::try_new(
            Schema::new(key.columns().to_vec()).into(),
            key.columns().iter().filter_map(part).collect(),
        )?;
        let shares = (0..keys.num_rows()).step_by(SHARE).map(|start| {
            let share = keys.slice(start, SHARE.min(keys.num_rows() - start));
            async move {
                let hashes = IndexedKey::hashes(share.columns())?.into_iter();
                let mut hashes = hashes.zip(start as u32..).collect_vec();
                hashes.sort_unstable_by_key(|(hash, _)| *hash);
                Ok(hashes)
            }
        });
        let mut hashes = Vec::with_capacity(keys.num_rows());
        let shares = try_join_spawned(shares.collect_vec()).await?;
        shares.into_iter().for_each(|share| hashes.extend(share));
        // A stable sort merges the sorted runs.
        hashes.sort_by_key(|(hash, _)| *hash);
        hashes.dedup_by_key(|(hash, _)| *hash);
        Ok(Self { key, keys, hashes })
    }

    /// The key columns of the rows that were hit. They equal the batch's, so nothing is read.
    pub fn keys_of(&self, hits: &[Hit]) -> Result<RecordBatch> {
        Ok(take_record_batch(
            &self.keys,
            &UInt32Array::from_iter_values(hits.iter().map(|hit| hit.key)),
        )?)
    }

    /// Looks in the index of the file `data` of `table`, which has `rows` rows.
    pub async fn find(&self, table: &Location, data: &str, rows: u64) -> Lookup {
        self.try_find(table, &self.key.index_of(data), rows)
            .await
            .unwrap_or(Lookup::Broken)
    }

    async fn try_find(&self, table: &Location, name: &str, rows: u64) -> Option<Lookup> {
        let (file, shape) = (table.join(name).ok()?, Shape::new(name, rows as usize));
        let read =
            async |ranges: &[Range<u64>]| file.store().get_ranges(file.path(), ranges).await.ok();
        let head = read(std::slice::from_ref(&(0..shape.entries_start() as u64)))
            .await?
            .pop()?;
        if head == MAGIC[..] {
            return Some(Lookup::Unindexed);
        }
        if head.len() != shape.entries_start() || !shape.has_sound_head(&head) {
            return None;
        }
        let candidates = self.candidates(&shape, &head)?;
        let start_of = |position: usize| (shape.entries_start() + ENTRY * position) as u64;
        let entries = candidates
            .iter()
            .map(|&(position, _)| start_of(position)..start_of(position + 1));
        let ranges = entries
            .coalesce(|a, b| {
                if b.start <= a.end + GAP {
                    Ok(a.start..b.end)
                } else {
                    Err((a, b))
                }
            })
            .collect_vec();
        let parts = if ranges.is_empty() {
            Vec::new()
        } else {
            read(&ranges).await?
        };

        let mut hits = Vec::new();
        for (position, wanted) in candidates {
            let (start, (hash, key)) = (start_of(position), self.hashes[wanted]);
            let part = ranges.partition_point(|range| range.end <= start);
            let entry = parts
                .get(part)?
                .get((start - ranges[part].start) as usize..)?
                .get(..ENTRY)?;
            if entry[TAIL + 4..] != shape.entry_checksum(position, entry) {
                return None;
            }
            if entry[..TAIL] == hash.to_le_bytes()[..TAIL] {
                hits.push(Hit {
                    row: u32::from_le_bytes(*entry[TAIL..].first_chunk()?).into(),
                    key,
                });
            }
        }
        hits.sort_unstable();
        Some(Lookup::Rows(hits))
    }

    /// The entries whose bucket and fingerprint are those of one of `hashes`, in order, each with that one.
    fn candidates(&self, shape: &Shape, head: &[u8]) -> Option<Vec<(usize, usize)>> {
        let counts = &head[HEADER..shape.fingerprints_start()];
        let (fingerprints, _) = head[shape.fingerprints_start()..].as_chunks::<2>();
        // The counts of eight buckets as one word, with the number of entries before them.
        let mut entries = 0;
        let words = counts.as_chunks().0.iter().map(|counts| {
            let (word, before) = (u64::from_le_bytes(*counts), entries);
            entries += sum_of_bytes(word);
            (word, before)
        });
        let (words, mut candidates) = (words.collect_vec(), Vec::new());
        for (wanted, &(hash, _)) in self.hashes.iter().enumerate() {
            let (bucket, fingerprint) = (shape.bucket(hash), shape.fingerprint(hash));
            let ((word, before), shift) = (words[bucket / 8], bucket % 8 * 8);
            let start = before + sum_of_bytes(word & !(u64::MAX << shift));
            let count = usize::from((word >> shift) as u8);
            let rest = fingerprints.get(start..)?;
            // Nearly all keys end here, with no branch that depends on the bucket.
            let bits = u16::from_le_bytes(fingerprint);
            let lacks = |near: &[_; WINDOW]| {
                (near.iter()).fold(true, |none, it| none & (u16::from_le_bytes(*it) != bits))
            };
            if count <= WINDOW && rest.first_chunk().is_some_and(lacks) {
                continue;
            }
            let same = rest.get(..count)?.iter().positions(|it| *it == fingerprint);
            candidates.extend(same.map(|offset| (start + offset, wanted)));
        }
        candidates.sort_unstable();
        Some(candidates)
    }
}

#[inline]
fn sum_of_bytes(word: u64) -> usize {
    const EVEN: u64 = 0x00FF_00FF_00FF_00FF;
    let pairs = (word & EVEN) + (word >> 8 & EVEN);
    (pairs.wrapping_mul(0x0001_0001_0001_0001) >> 48) as usize
}

impl IndexedKey {
    /// Whether every byte of the index of the file `data` of `table` is as it was written.
    pub(crate) async fn is_whole(&self, table: &Location, data: &str, rows: u64) -> bool {
        let name = self.index_of(data);
        let read = async {
            let file = table.join(&name).ok()?;
            file.store().get(file.path()).await.ok()?.bytes().await.ok()
        };
        let (Some(index), shape) = (read.await, Shape::new(&name, rows as usize)) else {
            return false;
        };
        let entries = || index[shape.entries_start()..].chunks(ENTRY).enumerate();
        index == MAGIC[..]
            || index.len() == shape.entries_start() + ENTRY * shape.entries
                && shape.has_sound_head(&index)
                && entries().all(|(position, entry)| {
                    entry[TAIL + 4..] == shape.entry_checksum(position, entry)
                })
    }
}
