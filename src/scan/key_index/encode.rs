//! Encodes one part of a segment.

use bytes::Bytes;

use super::segment::{
    CHECKSUMS, OWN_CHECKSUM, PAGE_BUCKETS, PAGE_BYTES, Page, STARTS, Shape, filter_bits, pack,
};

impl Shape {
    /// The pages and the buckets of a part with these `entries`, and whether their hashes all differ.
    pub fn encode(&self, part: usize, entries: &[u128]) -> ([Bytes; 2], bool) {
        match self.entry_bytes {
            12 => self.encode_as::<12>(part, entries),
            _ => self.encode_as::<16>(part, entries),
        }
    }

    /// A counting sort by bucket.
    fn encode_as<const N: usize>(&self, part: usize, entries: &[u128]) -> ([Bytes; 2], bool) {
        let buckets = self.pages as usize * PAGE_BUCKETS;
        let (first, mut starts) = (part * buckets, vec![0u32; buckets + 1]);
        for entry in entries {
            starts[self.bucket(*entry) - first + 1] += 1;
        }
        for bucket in 0..buckets {
            starts[bucket + 1] += starts[bucket];
        }
        let (mut next, mut is_distinct) = (starts.clone(), true);
        let mut pages: Vec<Page> = vec![[0; PAGE_BYTES]; self.pages as usize];
        let mut sorted = vec![[0; N]; entries.len()];
        for &entry in entries {
            let bucket = self.bucket(entry) - first;
            let (words, mut new_bits) = (pages[bucket / PAGE_BUCKETS].as_chunks_mut().0, 0);
            for (word, bits) in filter_bits(entry) {
                let before = u64::from_le_bytes(words[word]);
                new_bits |= bits & !before;
                words[word] = (before | bits).to_le_bytes();
            }
            let (at, packed) = (next[bucket] as usize, pack::<N>(entry));
            // Only a hash that the filter had already may have come before.
            if new_bits == 0 && is_distinct {
                let earlier = &sorted[starts[bucket] as usize..at];
                is_distinct = earlier.iter().all(|other| other[4..] != packed[4..]);
            }
            sorted[at] = packed;
            next[bucket] += 1;
        }
        for (index, page) in pages.iter_mut().enumerate() {
            let bucket = index * PAGE_BUCKETS;
            let starts = &starts[bucket..=bucket + PAGE_BUCKETS];
            for (own, start) in starts.iter().enumerate() {
                put(page, STARTS + own, *start);
            }
            for own in 0..PAGE_BUCKETS {
                let entries = sorted[starts[own] as usize..starts[own + 1] as usize].as_flattened();
                let checksum = self.bucket_checksum(first + bucket + own, entries);
                put(page, CHECKSUMS + own, checksum);
            }
            let checksum = self.page_checksum(first / PAGE_BUCKETS + index, page);
            put(page, OWN_CHECKSUM, checksum);
        }
        let bytes = [pages.into_flattened(), sorted.into_flattened()];
        (bytes.map(Bytes::from), is_distinct)
    }
}

fn put(page: &mut Page, position: usize, number: u32) {
    page.as_chunks_mut().0[position] = number.to_le_bytes();
}
