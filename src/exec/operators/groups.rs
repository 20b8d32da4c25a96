//! Numbers distinct keys in the order in which they first appear.
//!
//! Each value of a key becomes one word: a number or a short text as it is, and anything longer as
//! its number in a dictionary. A key of one word is looked up in an array while its range is small,
//! and any other in a hash table.

use std::hint::black_box;
use std::ops::Range;

use datafusion::arrow::array::{Array, ArrayRef, BinaryViewArray};
use datafusion::error::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::keys::{KeyColumn, Values, mix};

/// The word for NULL. Those that follow it stand for the dictionary's entries.
const NULL: u64 = 1 << 63;
/// An array may have this many places for each key and each row of the current batch.
const SPARSENESS: usize = 32;
/// The same for an array that is to replace a hash table.
const LATER_SPARSENESS: usize = 8;
/// A dictionary of so many entries stays in the cache.
const CACHED_ENTRIES: usize = 8192;
/// In a larger one, so many rows are looked up together, whose entries stay in the cache.
const PREFETCH_ROWS: usize = 256;

#[derive(Default)]
pub(super) struct GroupIndex {
    len: usize,
    /// Each group's words.
    keys: Vec<u64>,
    /// For each word from `base`, and last for NULL, its group plus one. It is in use unless `slots` are.
    dense: Vec<u32>,
    base: u64,
    /// The number of groups from which the array is tried, since more groups may fill its range.
    dense_from: usize,
    slots: Option<Slots>,
    dictionary: Dictionary,
    /// The words of the current batch, and the row and hash of each key that needs a search.
    words: Vec<u64>,
    misses: Vec<(u32, u32)>,
    /// The group of each row of the last batch.
    pub groups: Vec<usize>,
    /// Those of its rows that began a group.
    pub new_rows: Vec<u32>,
}

impl GroupIndex {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn size(&self) -> usize {
        let slots = self.slots.as_ref().map_or(0, Slots::size);
        8 * self.keys.capacity() + slots + 4 * self.dense.len() + self.dictionary.size()
    }

    /// What it holds beside [`Self::size`] for the work on a batch.
    pub fn work_size(&self) -> usize {
        8 * (self.words.capacity() + self.misses.capacity() + self.groups.capacity())
    }

    /// Finds or adds the key of each row. With no columns, all rows are in one group.
    pub fn insert(&mut self, columns: &[ArrayRef], rows: usize) -> Result<()> {
        let width = columns.len();
        self.new_rows.clear();
        self.groups.resize(rows, 0);
        if width == 0 || rows == 0 {
            self.len = self.len.max(rows.min(1));
            return Ok(());
        }
        self.words.resize(rows * width, 0);
        for (at, column) in columns.iter().enumerate() {
            let words = &mut self.words[at..];
            (self.dictionary).encode(&KeyColumn::new(column)?, words, width);
        }
        if width == 1 && self.len >= self.dense_from {
            if self.insert_dense() {
                return Ok(());
            }
            self.dense_from = 2 * self.len + rows;
        }
        match width {
            1 => self.insert_hashed::<1>(width),
            2 => self.insert_hashed::<2>(width),
            3 => self.insert_hashed::<3>(width),
            4 => self.insert_hashed::<4>(width),
            _ => self.insert_hashed::<0>(width),
        }
        Ok(())
    }

    /// Does nothing, and gives false, if the range of the keys has grown too large.
    fn insert_dense(&mut self) -> bool {
        let (base, places) = (self.base, self.dense.len().saturating_sub(1) as u64);
        let fits = |all, word: &u64| all & ((word.wrapping_sub(base) < places) | (*word == NULL));
        if !self.words.iter().fold(places > 0, fits) && !self.extend_range() {
            return false;
        }
        let (base, last, dense) = (self.base, self.dense.len() - 1, &mut self.dense[..]);
        for (row, (group, word)) in self.groups.iter_mut().zip(&self.words).enumerate() {
            let place = &mut dense[word.wrapping_sub(base).min(last as u64) as usize];
            if *place == 0 {
                self.keys.push(*word);
                self.new_rows.push(row as u32);
                *place = self.keys.len() as u32;
            }
            *group = *place as usize - 1;
        }
        self.len = self.keys.len();
        true
    }

    fn extend_range(&mut self) -> bool {
        let all = self
            .keys
            .iter()
            .chain(&self.words)
            .filter(|word| **word != NULL);
        let widen = |(least, most): (i64, i64), word: &u64| {
            (least.min(*word as i64), most.max(*word as i64))
        };
        let (least, most) = all.fold((i64::MAX, i64::MIN), widen);
        let range = most.max(least).abs_diff(least);
        let sparseness = self.slots.as_ref().map_or(SPARSENESS, |_| LATER_SPARSENESS);
        self.dense = Vec::new();
        if range > (sparseness * (self.len + self.words.len())) as u64 {
            return false;
        }
        // Room on both sides, so that keys that rise or fall are moved only now and then.
        let last = 2 * range + 1;
        (self.base, self.slots) = ((least as u64).wrapping_sub(range / 2), None);
        self.dense = vec![0; last as usize + 1];
        for (group, word) in self.keys.iter().enumerate() {
            self.dense[word.wrapping_sub(self.base).min(last) as usize] = group as u32 + 1;
        }
        true
    }

    /// `WIDTH` is `width` as a constant, or 0.
    fn insert_hashed<const WIDTH: usize>(&mut self, width: usize) {
        let width = if WIDTH == 0 { width } else { WIDTH };
        let hash = |key: &[u64]| (key.iter().fold(0, |hash, word| mix(hash, *word)) >> 32) as u32;
        let (keys, words) = (&mut self.keys, &self.words[..]);
        let slots = self.slots.get_or_insert_with(|| {
            let mut slots = Slots::default();
            for key in keys.chunks_exact(width) {
                slots.find_or_add(hash(key), |_| false);
            }
            slots
        });
        let is_same = |keys: &[u64], group: usize, key: &[u64]| {
            let (known, mut differs) = (&keys[group * width..][..width], 0);
            for at in 0..width {
                differs |= known[at] ^ key[at];
            }
            differs == 0
        };
        // Most rows find their group in the first slot. That is tried with no branch to mispredict,
        // so that the cache misses of many rows overlap.
        self.misses.resize(self.groups.len(), (0, 0));
        let (misses, mut missed, is_empty) = (&mut self.misses[..], 0, keys.is_empty());
        for (row, group) in self.groups.iter_mut().enumerate() {
            let key = &words[row * width..][..width];
            let hash = hash(key);
            *group = slots.first_candidate(hash);
            misses[missed] = (row as u32, hash);
            missed += usize::from(is_empty || !is_same(keys, *group, key));
        }
        for (row, hash) in &misses[..missed] {
            let key = &words[*row as usize * width..][..width];
            let (group, is_new) = slots.find_or_add(*hash, |group| is_same(keys, group, key));
            if is_new {
                keys.extend_from_slice(key);
                self.new_rows.push(*row);
            }
            self.groups[*row as usize] = group;
        }
        self.len = slots.hashes.len();
    }
}

/// Open addressing. The low bits of a hash choose its slot. There they give way to the entry's
/// number plus one, and the high bits stay.
struct Slots {
    slots: Vec<u32>,
    /// Each entry's.
    hashes: Vec<u32>,
    /// The number of entries at which the table grows.
    room: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            slots: vec![0; 1024],
            hashes: Vec::new(),
            room: 64,
        }
    }
}

impl Slots {
    fn size(&self) -> usize {
        4 * (self.slots.len() + self.hashes.capacity())
    }

    /// The entry in the first slot of `hash`, or entry 0 if that is free.
    #[inline(always)]
    fn first_candidate(&self, hash: u32) -> usize {
        let mask = self.slots.len() - 1;
        (self.slots[hash as usize & mask] as usize & mask).saturating_sub(1)
    }

    /// The number of the entry for which `is_same` holds, and whether it had to be added.
    #[inline(always)]
    fn find_or_add(&mut self, hash: u32, is_same: impl Fn(usize) -> bool) -> (usize, bool) {
        let mask = (self.slots.len() - 1) as u32;
        let mut at = hash & mask;
        loop {
            let slot = self.slots[at as usize];
            if slot == 0 {
                break;
            }
            let entry = (slot & mask) as usize - 1;
            if (slot ^ hash) <= mask && is_same(entry) {
                return (entry, false);
            }
            at = (at + 1) & mask;
        }
        self.hashes.push(hash);
        let len = self.hashes.len();
        self.slots[at as usize] = hash & !mask | len as u32;
        if len == self.room {
            self.grow();
        }
        (len - 1, true)
    }

    /// A table that fits the cache is kept sparse, since collisions are then its main cost.
    #[cold]
    fn grow(&mut self) {
        let (factor, sparseness) = match self.slots.len() {
            ..=1024 => (8, 8),
            1025..=32768 => (4, 3),
            _ => (2, 2),
        };
        self.slots = vec![0; self.slots.len() * factor];
        self.room = self.slots.len() / sparseness;
        let (mask, slots) = ((self.slots.len() - 1) as u32, &mut self.slots[..]);
        for (entry, hash) in self.hashes.iter().enumerate() {
            let mut at = hash & mask;
            while slots[at as usize] != 0 {
                at = (at + 1) & mask;
            }
            slots[at as usize] = hash & !mask | (entry as u32 + 1);
        }
    }
}

/// The values that do not fit a word.
#[derive(Default)]
struct Dictionary {
    slots: Option<Slots>,
    bytes: Vec<u8>,
    /// Where each entry starts, and then where the last ends.
    offsets: Vec<usize>,
}

impl Dictionary {
    fn size(&self) -> usize {
        let slots = self.slots.as_ref().map_or(0, Slots::size);
        slots + 8 * self.offsets.capacity() + self.bytes.capacity()
    }

    fn word(&mut self, value: &[u8]) -> u64 {
        self.word_by_hash(value, xxh3_64(value) as u32)
    }

    fn word_by_hash(&mut self, value: &[u8], hash: u32) -> u64 {
        let (bytes, offsets) = (&mut self.bytes, &mut self.offsets);
        let slots = self.slots.get_or_insert_with(|| {
            offsets.push(0);
            Slots::default()
        });
        let is_same = |entry: usize| bytes[offsets[entry]..offsets[entry + 1]] == *value;
        let (entry, is_new) = slots.find_or_add(hash, is_same);
        if is_new {
            bytes.extend_from_slice(value);
            offsets.push(bytes.len());
        }
        NULL + 1 + entry as u64
    }

    /// Writes each row's word to every `width`th place of `words`.
    fn encode(&mut self, column: &KeyColumn, words: &mut [u64], width: usize) {
        let is_reserved = |word: u64| word >> 56 == NULL >> 56;
        match &column.values {
            Values::I32(values) => fill(words, width, values, |_, value| i64::from(value) as u64),
            Values::I64(values) => fill(words, width, values, |_, value| {
                match is_reserved(value as u64) {
                    false => value as u64,
                    true => self.word(&value.to_le_bytes()),
                }
            }),
            Values::I128(values) => fill(words, width, values, |_, value| {
                match i128::from(value as i64) == value && !is_reserved(value as u64) {
                    true => value as u64,
                    false => self.word(&value.to_le_bytes()),
                }
            }),
            Values::Bytes(values) => self.encode_bytes(values, words, width),
        }
        if let Some(nulls) = &column.nulls {
            for row in (!nulls.inner()).set_indices() {
                words[row * width] = NULL;
            }
        }
    }

    /// If the dictionary is large, gives the hash of each long value among `rows`, and reads the entries
    /// that they will look at, in loops whose cache misses overlap.
    fn prefetch(
        &self,
        values: &BinaryViewArray,
        rows: Range<usize>,
    ) -> Option<[u32; PREFETCH_ROWS]> {
        let slots = (self.slots.as_ref()).filter(|it| it.hashes.len() > CACHED_ENTRIES)?;
        let (mut hashes, mut last) = ([0; PREFETCH_ROWS], (0, 0));
        for (hash, row) in hashes.iter_mut().zip(rows.clone()) {
            let view = values.views()[row];
            if view as u32 >= 8 && view != last.0 {
                last = (view, xxh3_64(values.value(row)) as u32);
            }
            *hash = last.1;
        }
        let mut spans = [(0, 0); PREFETCH_ROWS];
        let spans = &mut spans[..rows.len()];
        for (span, hash) in spans.iter_mut().zip(&hashes) {
            span.0 = slots.first_candidate(*hash);
        }
        for span in spans.iter_mut() {
            *span = (self.offsets[span.0], self.offsets[span.0 + 1] - 1);
        }
        let ends = spans
            .iter()
            .map(|(first, last)| self.bytes[*first] ^ self.bytes[*last]);
        black_box(ends.fold(0, |all, byte| all ^ byte));
        Some(hashes)
    }

    fn encode_bytes(&mut self, values: &BinaryViewArray, words: &mut [u64], width: usize) {
        // Text that was read from a Parquet dictionary repeats its views, which saves hashing it.
        let mut recent: Vec<(u128, u64)> = Vec::new();
        let places = (values.len() / 8).clamp(1, 1024).next_power_of_two();
        for (views, start) in values
            .views()
            .chunks(PREFETCH_ROWS)
            .zip((0..).step_by(PREFETCH_ROWS))
        {
            let hashes = self.prefetch(values, start..start + views.len());
            fill(&mut words[start * width..], width, views, |at, view| {
                let len = view as u32;
                if len < 8 {
                    return (view >> 32) as u64 | u64::from(len) << 56;
                }
                if recent.is_empty() {
                    recent.resize(places, (0, 0));
                }
                let hash = mix((view >> 64) as u64, view as u64) >> 32;
                let known = &mut recent[hash as usize & (places - 1)];
                if known.0 != view {
                    let word = match &hashes {
                        Some(hashes) => self.word_by_hash(values.value(start + at), hashes[at]),
                        None => self.word(values.value(start + at)),
                    };
                    *known = (view, word);
                }
                known.1
            });
        }
    }
}

#[inline(always)]
fn fill<T: Copy>(
    words: &mut [u64],
    width: usize,
    values: &[T],
    mut word: impl FnMut(usize, T) -> u64,
) {
    for (row, value) in values.iter().enumerate() {
        words[row * width] = word(row, *value);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::sync::Arc;

    use datafusion::arrow::array::{Int64Array, StringViewArray};
    use itertools::Itertools;

    use super::*;

    /// The keys move from the array to the hash table and back, and outgrow the cached dictionary.
    #[test]
    fn groups_are_numbered_as_they_first_appear() {
        let mut random = fastrand::Rng::with_seed(0);
        let (mut numbers, mut texts) = (GroupIndex::default(), GroupIndex::default());
        let (mut expected, mut is_hashed) = (HashMap::new(), Vec::new());
        for (rows, range) in [
            (3, 0),
            (50, 9),
            (50, 40_000),
            (9000, 40_000),
            (9000, 40_000),
            (900, i64::MAX),
        ] {
            let key =
                |_| (range > 0 && random.u8(..9) > 0).then(|| random.i64(-range / 2..range / 2));
            let keys = (0..rows).map(key).collect_vec();
            let text = keys.iter().map(|key| key.map(|it| format!("number {it}")));
            texts
                .insert(&[Arc::new(StringViewArray::from_iter(text))], rows)
                .unwrap();
            numbers
                .insert(&[Arc::new(Int64Array::from(keys.clone()))], rows)
                .unwrap();
            let group = |key| {
                let next = expected.len();
                *expected.entry(key).or_insert(next)
            };
            let groups = keys.into_iter().map(group).collect_vec();
            assert!(numbers.groups == groups && texts.groups == groups);
            is_hashed.push(numbers.slots.is_some());
        }
        assert_eq!(is_hashed, [false, false, true, true, false, true]);
    }
}
