//! Numbers distinct keys in the order in which they first appear.
//!
//! Each value of a key becomes one word: a number or a short text as it is, and anything longer as
//! its number in a dictionary. A key of one word is looked up in an array while its range is small,
//! and any other in a hash table.

use datafusion::arrow::array::{Array, ArrayRef, BinaryViewArray};
use datafusion::error::Result;
use xxhash_rust::xxh3::xxh3_64;

use super::keys::{KeyColumn, Values, mix};

/// The word for NULL. Those that follow it stand for the dictionary's entries.
const NULL: u64 = 1 << 63;
/// An array may have this many places for each key and each row of the current batch.
const SPARSENESS: usize = 32;

#[derive(Default)]
pub(super) struct GroupIndex {
    len: usize,
    /// Each group's words.
    keys: Vec<u64>,
    /// For each word from `base`, its group plus one. It is in use until `slots` are.
    dense: Vec<u32>,
    base: u64,
    slots: Option<Slots>,
    dictionary: Dictionary,
    words: Vec<u64>,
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
        let slots = self.slots.as_ref().map_or(0, |slots| slots.slots.len());
        8 * (self.keys.capacity() + slots) + 4 * self.dense.len() + self.dictionary.size()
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
        if width == 1 && self.slots.is_none() && self.insert_dense() {
            return Ok(());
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
        let (base, places) = (self.base, self.dense.len() as u64);
        let fits = |all, word: &u64| all & (word.wrapping_sub(base) < places);
        if !self.words.iter().fold(true, fits) && !self.extend_range() {
            return false;
        }
        let (dense, base) = (&mut self.dense[..], self.base);
        for (row, (group, word)) in self.groups.iter_mut().zip(&self.words).enumerate() {
            let place = &mut dense[word.wrapping_sub(base) as usize];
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
        let all = self.keys.iter().chain(&self.words).map(|word| *word as i64);
        let (least, most) = all.fold((i64::MAX, i64::MIN), |(a, b), x| (a.min(x), b.max(x)));
        let range = most.abs_diff(least);
        self.dense = Vec::new();
        if range > (SPARSENESS * (self.len + self.words.len())) as u64 {
            return false;
        }
        // Room on both sides, so that keys that rise or fall are moved only now and then.
        self.base = (least as u64).wrapping_sub(range / 2);
        self.dense = vec![0; 2 * range as usize + 1];
        for (group, word) in self.keys.iter().enumerate() {
            self.dense[word.wrapping_sub(self.base) as usize] = group as u32 + 1;
        }
        true
    }

    /// `WIDTH` is `width` as a constant, or 0.
    fn insert_hashed<const WIDTH: usize>(&mut self, width: usize) {
        let width = if WIDTH == 0 { width } else { WIDTH };
        let hash = |key: &[u64]| key.iter().fold(0, |hash, word| mix(hash, *word));
        let keys = &mut self.keys;
        let slots = self.slots.get_or_insert_with(|| {
            let mut slots = Slots::default();
            for key in keys.chunks_exact(width) {
                slots.find_or_add(hash(key), |_| false);
            }
            slots
        });
        // Hashing first leaves less work behind each mispredicted branch below.
        let rows = || self.words.chunks_exact(width);
        for (group, key) in self.groups.iter_mut().zip(rows()) {
            *group = (hash(key) >> 32) as usize;
        }
        for (row, (group, key)) in self.groups.iter_mut().zip(rows()).enumerate() {
            let is_same = |group: usize| {
                let pairs = keys[group * width..][..width].iter().zip(key);
                pairs.fold(0, |differs, (a, b)| differs | (a ^ b)) == 0
            };
            let (found, is_new) = slots.find_or_add((*group as u64) << 32, is_same);
            if is_new {
                keys.extend_from_slice(key);
                self.new_rows.push(row as u32);
            }
            *group = found;
        }
        self.len = slots.len;
    }
}

/// Open addressing. A slot holds the high half of a hash, and below it an entry's number plus one.
struct Slots {
    slots: Vec<u64>,
    len: usize,
    /// The number of entries at which the table grows.
    room: usize,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            slots: vec![0; 256],
            len: 0,
            room: 32,
        }
    }
}

impl Slots {
    /// The number of the entry for which `is_same` holds, and whether it had to be added.
    #[inline(always)]
    fn find_or_add(&mut self, hash: u64, is_same: impl Fn(usize) -> bool) -> (usize, bool) {
        let (tag, mask) = (hash >> 32, self.slots.len() - 1);
        let mut at = tag as usize & mask;
        loop {
            let slot = self.slots[at];
            if slot == 0 {
                break;
            }
            let entry = (slot as u32 - 1) as usize;
            if slot >> 32 == tag && is_same(entry) {
                return (entry, false);
            }
            at = (at + 1) & mask;
        }
        self.len += 1;
        self.slots[at] = tag << 32 | self.len as u64;
        if self.len == self.room {
            self.grow();
        }
        (self.len - 1, true)
    }

    /// A table that fits the cache is kept sparse, since collisions are then its main cost.
    #[cold]
    fn grow(&mut self) {
        let (factor, sparseness) = match self.slots.len() {
            ..4096 => (4, 8),
            4096..65536 => (4, 4),
            _ => (2, 2),
        };
        let mut slots = vec![0; self.slots.len() * factor];
        let mask = slots.len() - 1;
        for slot in self.slots.iter().filter(|slot| **slot != 0) {
            let mut at = (slot >> 32) as usize & mask;
            while slots[at] != 0 {
                at = (at + 1) & mask;
            }
            slots[at] = *slot;
        }
        self.room = slots.len() / sparseness;
        self.slots = slots;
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
        let slots = self.slots.as_ref().map_or(0, |slots| slots.slots.len());
        8 * (slots + self.offsets.capacity()) + self.bytes.capacity()
    }

    fn word(&mut self, value: &[u8]) -> u64 {
        let (bytes, offsets) = (&mut self.bytes, &mut self.offsets);
        let slots = self.slots.get_or_insert_with(|| {
            offsets.push(0);
            Slots::default()
        });
        let is_same = |entry: usize| bytes[offsets[entry]..offsets[entry + 1]] == *value;
        let (entry, is_new) = slots.find_or_add(xxh3_64(value), is_same);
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

    fn encode_bytes(&mut self, values: &BinaryViewArray, words: &mut [u64], width: usize) {
        // Text that was read from a Parquet dictionary repeats its views, which saves hashing it.
        let mut recent: Vec<(u128, u64)> = Vec::new();
        let places = (values.len() / 8).clamp(1, 1024).next_power_of_two();
        fill(words, width, values.views(), |row, view| {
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
                *known = (view, self.word(values.value(row)));
            }
            known.1
        });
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
