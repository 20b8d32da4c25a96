//! One file of an index: where its parts lie, and how they are read.
//!
//! Hashes are divided evenly among buckets of about 64 entries. Eight buckets share a page, which has a
//! Bloom filter of their hashes. So a key costs one page, and if it is stored one bucket, however
//! many rows there are. Many keys read all the pages in order, at two bytes for each row.
//!
//! The file is a run of parts, each some pages and then their entries, so that it is written a part at a time.

use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use object_store::ObjectStoreExt;
use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{IndexedKey, ROW_MASK};
use crate::error::Result;
use crate::storage::Location;

pub(super) const PAGE_BYTES: usize = 1024;
pub(super) const PAGE_BUCKETS: usize = 8;
const PAGE_ENTRIES: u64 = 512;
/// A page starts with the 64-bit words of its filter. The rest is numbers of 32 bits.
const FILTER_WORDS: usize = 119;
/// Among those numbers: where each bucket's entries start in the part, and where the last one's end.
pub(super) const STARTS: usize = 2 * FILTER_WORDS;
/// The checksum of each bucket.
pub(super) const CHECKSUMS: usize = STARTS + PAGE_BUCKETS + 1;
/// The checksum of the page up to there.
pub(super) const OWN_CHECKSUM: usize = CHECKSUMS + PAGE_BUCKETS;
/// A part of so many entries is sorted within the CPU cache.
const PART_ENTRIES: u64 = 1 << 17;

/// Ranges this many bytes apart are fetched together, from a disk and from a remote store.
const DISK_GAP: u64 = 4 << 10;
const REMOTE_GAP: u64 = 32 << 10;
const CONCURRENT_READS: usize = 32;

pub(super) type Page = [u8; PAGE_BYTES];

/// What the manifest says of a segment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub id: Uuid,
    /// The [id](crate::scan::DataFile::id) and the rows of each data file. Entries number their rows on end.
    pub files: Vec<(u64, u32)>,
    /// The pages of each part.
    pub pages: u32,
    /// The entries of each part.
    pub parts: Vec<u32>,
    /// Whether no two entries have one hash.
    pub distinct: bool,
}

impl Segment {
    /// The path of the segment `id` in its table's folder.
    pub fn path(id: Uuid) -> String {
        format!("_accrete/keys/{id}.idx")
    }

    pub fn rows(&self) -> u64 {
        self.files.iter().map(|(_, rows)| u64::from(*rows)).sum()
    }

    /// The rows of those of its files that have one of these [positions](super::Index::positions).
    pub fn live_rows(&self, positions: &[Option<usize>]) -> u64 {
        let live = self.files.iter().zip(positions).filter(|it| it.1.is_some());
        live.map(|((_, rows), _)| u64::from(*rows)).sum()
    }

    pub fn entries(&self) -> u64 {
        self.parts.iter().copied().map(u64::from).sum()
    }
}

/// How a segment divides hashes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Shape {
    pub id: Uuid,
    pub parts: usize,
    /// In each part.
    pub pages: u32,
    pub(super) entry_bytes: usize,
}

impl Shape {
    /// For a new segment of up to `entries`. Its parts are a power of two, and at most `most_parts`.
    pub fn new(key: &IndexedKey, entries: u64, most_parts: usize) -> Self {
        let parts = entries.div_ceil(PART_ENTRIES).next_power_of_two();
        let parts = parts.min(most_parts as u64);
        Self {
            id: Uuid::new_v4(),
            parts: parts as usize,
            pages: entries.div_ceil(parts * PAGE_ENTRIES).max(1) as u32,
            entry_bytes: entry_bytes(key),
        }
    }

    /// The first 64 bits of the hashes in a part.
    pub fn hashes_of(&self, part: usize) -> RangeInclusive<u64> {
        let start = |part: usize| ((part as u128) << 64) / self.parts as u128;
        start(part) as u64..=(start(part + 1) - 1) as u64
    }

    #[inline]
    pub(super) fn all_pages(&self) -> usize {
        self.parts * self.pages as usize
    }

    /// Buckets and pages are numbered through all the parts.
    #[inline]
    pub(super) fn bucket(&self, entry: u128) -> usize {
        (((entry >> 64) * (self.all_pages() * PAGE_BUCKETS) as u128) >> 64) as usize
    }

    #[inline]
    pub(super) fn page(&self, entry: u128) -> usize {
        self.bucket(entry) / PAGE_BUCKETS
    }

    /// Checksums cover the segment's id and the position, so that bytes are valid nowhere else.
    pub(super) fn bucket_checksum(&self, number: usize, entries: &[u8]) -> u32 {
        xxh3_64_with_seed(entries, self.id.as_u64_pair().0 ^ number as u64) as u32
    }

    pub(super) fn page_checksum(&self, number: usize, page: &Page) -> u32 {
        let seed = self.id.as_u64_pair().1 ^ number as u64;
        xxh3_64_with_seed(&page[..4 * OWN_CHECKSUM], seed) as u32
    }
}

fn entry_bytes(key: &IndexedKey) -> usize {
    if key.is_narrow() { 12 } else { 16 }
}

/// An entry as `N` bytes: its row, then as much of its hash as there is.
#[inline(always)]
pub(super) fn pack<const N: usize>(entry: u128) -> [u8; N] {
    let hash = entry >> (8 * (16 - N)) & !ROW_MASK;
    let bytes = (hash | entry & ROW_MASK).to_le_bytes();
    *bytes.first_chunk().unwrap_or(&[0; N])
}

#[inline(always)]
fn unpack<const N: usize>(packed: &[u8; N]) -> u128 {
    let mut bytes = [0; 16];
    if let Some(start) = bytes.first_chunk_mut() {
        *start = *packed;
    }
    let stored = u128::from_le_bytes(bytes);
    (stored & !ROW_MASK) << (8 * (16 - N)) | stored & ROW_MASK
}

/// Two words of a page's filter, each with the three bits that stand for a hash.
#[inline(always)]
pub(super) fn filter_bits(entry: u128) -> [(usize, u64); 2] {
    #[inline(always)]
    fn of(half: u32) -> (usize, u64) {
        let bits = 1 << (half & 63) | 1 << (half >> 6 & 63) | 1 << (half >> 12 & 63);
        (((half >> 18) as usize * FILTER_WORDS) >> 14, bits)
    }
    let mixed = ((entry >> 64) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    [of(mixed as u32), of((mixed >> 32) as u32)]
}

#[inline]
fn may_hold(page: &Page, entry: u128) -> bool {
    let (words, [a, b]) = (page.as_chunks().0, filter_bits(entry));
    !u64::from_le_bytes(words[a.0]) & a.1 | !u64::from_le_bytes(words[b.0]) & b.1 == 0
}

fn number_at(page: &Page, position: usize) -> u32 {
    u32::from_le_bytes(page.as_chunks().0[position])
}

/// Reads a segment. Each method gives `None` if what it needs is missing or damaged.
#[derive(Debug)]
pub(crate) struct SegmentReader {
    file: Location,
    pub shape: Shape,
    /// Where each part starts, and then where the last one ends.
    offsets: Vec<u64>,
}

/// A bucket's entries, as its page describes them.
struct Bucket {
    number: usize,
    bytes: Range<u64>,
    checksum: u32,
}

impl SegmentReader {
    pub fn new(table: &Location, key: &IndexedKey, segment: &Segment) -> Result<Self> {
        let (entry_bytes, mut offsets) = (entry_bytes(key), vec![0]);
        let pages = u64::from(segment.pages) * PAGE_BYTES as u64;
        for (part, entries) in segment.parts.iter().enumerate() {
            offsets.push(offsets[part] + pages + u64::from(*entries) * entry_bytes as u64);
        }
        Ok(Self {
            file: table.join(&Segment::path(segment.id))?,
            shape: Shape {
                id: segment.id,
                parts: segment.parts.len(),
                pages: segment.pages,
                entry_bytes,
            },
            offsets,
        })
    }

    /// Whether the file is there, and not cut short.
    pub async fn has_its_end(&self) -> bool {
        let end = self.offsets[self.shape.parts];
        let last = end.saturating_sub(1)..end;
        self.fetch(std::slice::from_ref(&last)).await.is_some()
    }

    /// The row of each entry that has a hash of `wanted`, with the row of that one. `wanted` ascends,
    /// and has no hash twice. It fails if `account` cannot hold their buckets, which a key of many rows swells.
    pub(super) async fn find(
        &self,
        wanted: &[u128],
        account: &MemoryReservation,
    ) -> Option<Result<Vec<(u32, u32)>>> {
        let shape = self.shape;
        let by_page = || wanted.chunk_by(|a, b| shape.page(*a) == shape.page(*b));
        let numbers = by_page().map(|keys| shape.page(keys[0])).collect_vec();
        let (mut candidates, mut buckets, mut shares) = (Vec::new(), Vec::new(), Vec::new());
        let pages = self.pages(&numbers).await?;
        for (page, keys) in pages.iter().zip(by_page()) {
            let (page, mut start) = (page.first_chunk()?, candidates.len());
            candidates.extend(keys.iter().copied().filter(|key| may_hold(page, *key)));
            for keys in candidates[start..].chunk_by(|a, b| shape.bucket(*a) == shape.bucket(*b)) {
                buckets.push(self.bucket(page, shape.bucket(keys[0])));
                shares.push(start..start + keys.len());
                start += keys.len();
            }
        }
        drop(pages);
        let sizes = buckets
            .iter()
            .map(|it| it.bytes.end.saturating_sub(it.bytes.start));
        // The hits take no more than the entries do.
        let bytes = 2 * sizes.sum::<u64>() as usize;
        if let Err(cause) = account.try_grow(bytes) {
            return Some(Err(cause.into()));
        }
        let (found, mut hits) = (self.buckets(&buckets).await, Vec::new());
        for (entries, share) in found.iter().flatten().zip(shares) {
            let keys = &candidates[share];
            self.for_each_entry(entries, |entry| {
                let found = keys.binary_search_by_key(&(entry | ROW_MASK), |key| key | ROW_MASK);
                if let Ok(key) = found {
                    hits.push((entry as u32, keys[key] as u32));
                }
            });
        }
        account.shrink(bytes);
        found.map(|_| Ok(hits))
    }

    /// The entries whose first 64 bits are among `hashes`.
    pub async fn entries(&self, hashes: RangeInclusive<u64>) -> Option<Vec<u128>> {
        let bucket = |hash: &u64| self.shape.bucket(u128::from(*hash) << 64);
        let (first, last) = (bucket(hashes.start()), bucket(hashes.end()));
        let numbers = (first / PAGE_BUCKETS..=last / PAGE_BUCKETS).collect_vec();
        let (pages, mut buckets) = (self.pages(&numbers).await?, Vec::new());
        for number in first..=last {
            let page = pages[number / PAGE_BUCKETS - numbers[0]].first_chunk()?;
            buckets.push(self.bucket(page, number));
        }
        let buckets = self.buckets(&buckets).await?;
        let bytes: usize = buckets.iter().map(Bytes::len).sum();
        let mut all = Vec::with_capacity(bytes / self.shape.entry_bytes);
        for entries in buckets {
            self.for_each_entry(&entries, |entry| {
                if hashes.contains(&((entry >> 64) as u64)) {
                    all.push(entry);
                }
            });
        }
        Some(all)
    }

    #[inline]
    fn for_each_entry(&self, entries: &[u8], visit: impl FnMut(u128)) {
        match self.shape.entry_bytes {
            12 => (entries.as_chunks().0.iter().map(unpack::<12>)).for_each(visit),
            _ => (entries.as_chunks().0.iter().map(unpack::<16>)).for_each(visit),
        }
    }

    fn bucket(&self, page: &Page, number: usize) -> Bucket {
        let (pages, own) = (self.shape.pages as usize, number % PAGE_BUCKETS);
        let entries = self.offsets[number / PAGE_BUCKETS / pages] + (pages * PAGE_BYTES) as u64;
        let offset = |at| entries + u64::from(number_at(page, at)) * self.shape.entry_bytes as u64;
        Bucket {
            number,
            bytes: offset(STARTS + own)..offset(STARTS + own + 1),
            checksum: number_at(page, CHECKSUMS + own),
        }
    }

    async fn pages(&self, numbers: &[usize]) -> Option<Vec<Bytes>> {
        let pages = self.shape.pages as usize;
        let range = |number: &usize| {
            let start = self.offsets[number / pages] + (number % pages * PAGE_BYTES) as u64;
            start..start + PAGE_BYTES as u64
        };
        let found = self.fetch(&numbers.iter().map(range).collect_vec()).await?;
        let is_sound = |(page, number): (&Bytes, &usize)| {
            page.first_chunk().is_some_and(|page| {
                self.shape.page_checksum(*number, page) == number_at(page, OWN_CHECKSUM)
            })
        };
        found.iter().zip(numbers).all(is_sound).then_some(found)
    }

    async fn buckets(&self, buckets: &[Bucket]) -> Option<Vec<Bytes>> {
        let ranges = buckets.iter().map(|it| it.bytes.clone()).collect_vec();
        let found = self.fetch(&ranges).await?;
        let is_sound = |(entries, bucket): (&Bytes, &Bucket)| {
            self.shape.bucket_checksum(bucket.number, entries) == bucket.checksum
        };
        found.iter().zip(buckets).all(is_sound).then_some(found)
    }

    /// The bytes of `ranges`, which ascend. A store would itself join ranges a megabyte apart, and so
    /// read a whole segment for a few keys.
    async fn fetch(&self, ranges: &[Range<u64>]) -> Option<Vec<Bytes>> {
        let (store, path) = (self.file.store(), self.file.path());
        let is_on_disk = self.file.is_on_disk();
        let gap = if is_on_disk { DISK_GAP } else { REMOTE_GAP };
        let filled = ranges.iter().filter(|range| !range.is_empty()).cloned();
        let joined = filled.coalesce(|a, b| match b.start <= a.end + gap {
            true => Ok(a.start..b.end),
            false => Err((a, b)),
        });
        let joined = joined.collect_vec();
        let parts = if is_on_disk && !joined.is_empty() {
            store.get_ranges(path, &joined).await
        } else {
            let reads = joined.iter().map(|it| store.get_range(path, it.clone()));
            let reads = futures::stream::iter(reads.collect_vec());
            reads.buffered(CONCURRENT_READS).try_collect().await
        };
        let (parts, mut next): (Vec<Bytes>, _) = (parts.ok()?, 0);
        let slice = |range: &Range<u64>| {
            if range.is_empty() {
                return Some(Bytes::new());
            }
            while joined.get(next)?.end < range.end {
                next += 1;
            }
            let (part, start) = (parts.get(next)?, joined[next].start);
            let own = range.start.checked_sub(start)? as usize..(range.end - start) as usize;
            (own.end <= part.len()).then(|| part.slice(own))
        };
        ranges.iter().map(slice).collect()
    }
}
