//! A column chunk's dictionary, which gives each distinct value a code.

use std::hash::{BuildHasher, Hash};

use datafusion::arrow::array::{MAX_INLINE_VIEW_LEN, StringViewArray};
use foldhash::fast::RandomState;
use hashbrown::{HashMap, HashTable};
use itertools::Itertools;

use super::statistics::Bounds;
use super::values::{Values, long_text, plain_text};

#[derive(Default)]
pub(super) struct Dictionary {
    /// Numbers of up to 64 bits, by their bits.
    narrow: HashMap<u64, u32, RandomState>,
    /// Wide decimals, and short text by its view.
    wide: HashMap<u128, u32, RandomState>,
    long: HashTable<LongText>,
    hasher: RandomState,
    entries: Entries,
}

#[derive(Clone, Copy)]
struct LongText {
    hash: u32,
    code: u32,
    /// Where it lies in the dictionary page.
    start: u32,
    end: u32,
}

/// A table takes its tags from a hash's high bits, and its positions from the low.
#[inline]
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

/// The dictionary page.
#[derive(Default)]
struct Entries {
    plain: Vec<u8>,
    /// Where each ends in `plain`.
    ends: Vec<usize>,
}

impl Entries {
    fn push(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> u32 {
        write(&mut self.plain);
        self.ends.push(self.plain.len());
        self.ends.len() as u32 - 1
    }

    #[inline]
    fn text(&self, code: u32) -> &[u8] {
        let start = (code.checked_sub(1)).map_or(0, |before| self.ends[before as usize]);
        &self.plain[start + 4..self.ends[code as usize]]
    }
}

impl Dictionary {
    pub fn len(&self) -> usize {
        self.entries.ends.len()
    }

    /// The entries, encoded as `PLAIN`.
    pub fn into_page(self) -> Vec<u8> {
        self.entries.plain
    }

    /// The codes of `values`, or `None` if the entries would pass `limit` bytes. The dictionary then
    /// keeps the entries that it had, and must not be asked again.
    pub fn encode(&mut self, values: &Values, limit: usize) -> Option<Vec<u32>> {
        let before = (self.entries.plain.len(), self.len());
        let mut narrow = |keys: Vec<u64>, width: usize| {
            let write = |key: u64, out: &mut Vec<u8>| out.extend(&key.to_le_bytes()[..width]);
            Some(numbers(&mut self.narrow, &mut self.entries, &keys, write))
        };
        let codes = match values {
            Values::Boolean(_) => None,
            Values::Int32(it) => narrow(it.iter().map(|&it| it as u64).collect(), 4),
            Values::Int64(it) => narrow(it.iter().map(|&it| it as u64).collect(), 8),
            Values::Float(it) => narrow(it.iter().map(|it| it.to_bits().into()).collect(), 4),
            Values::Double(it) => narrow(it.iter().map(|it| it.to_bits()).collect(), 8),
            Values::Decimal(values, width) => {
                let keys = Vec::from_iter(values.iter().map(|&it| it as u128));
                let write =
                    |key: u128, out: &mut Vec<u8>| out.extend(&key.to_be_bytes()[16 - width..]);
                Some(numbers(&mut self.wide, &mut self.entries, &keys, write))
            }
            Values::Text(text) => self.text(text, limit),
        };
        if codes.is_none() || self.entries.plain.len() > limit {
            self.entries.plain.truncate(before.0);
            self.entries.ends.truncate(before.1);
            return None;
        }
        codes
    }

    fn text(&mut self, text: &StringViewArray, limit: usize) -> Option<Vec<u32>> {
        let (views, buffers) = (text.views(), text.data_buffers());
        let (mut codes, mut long) = (vec![0; views.len()], Vec::new());
        for (row, (code, &view)) in codes.iter_mut().zip(views).enumerate() {
            if view as u32 > MAX_INLINE_VIEW_LEN {
                long.push((row, long_text(view, buffers)));
                continue;
            }
            let write = |out: &mut Vec<u8>| plain_text(view, buffers, out);
            *code = match self.wide.get(&view) {
                Some(&code) => code,
                None => *self.wide.entry(view).or_insert(self.entries.push(write)),
            };
        }
        // Each step is a loop of its own, so that the cache misses of many rows overlap.
        let hashes = Vec::from_iter(long.iter().map(|it| self.hasher.hash_one(it.1) as u32));
        let likely = |&hash| self.long.find(widen(hash), |it| it.hash == hash).copied();
        let likely = Vec::from_iter(hashes.iter().map(likely));
        for (((row, value), hash), likely) in long.into_iter().zip(hashes).zip(likely) {
            let plain = &self.entries.plain;
            let is_same = |it: &LongText| plain[it.start as usize..it.end as usize] == *value;
            let any = || {
                self.long
                    .find(widen(hash), |it| it.hash == hash && is_same(it))
            };
            if let Some(found) = likely.as_ref().filter(|it| is_same(it)).or_else(any) {
                codes[row] = found.code;
                continue;
            }
            let (start, end) = (plain.len() + 4, plain.len() + 4 + value.len());
            if end > limit {
                return None;
            }
            codes[row] = self
                .entries
                .push(|out| plain_text(views[row], buffers, out));
            let entry = LongText {
                hash,
                code: codes[row],
                start: start as u32,
                end: end as u32,
            };
            (self.long).insert_unique(widen(hash), entry, |it| widen(it.hash));
        }
        Some(codes)
    }

    /// The range of the text that `codes` stand for, which compares each distinct value once.
    pub fn text_bounds(&self, codes: &[u32]) -> Option<Bounds> {
        let mut is_used = vec![false; self.len()];
        codes.iter().for_each(|&code| is_used[code as usize] = true);
        let used = (0..).zip(is_used).filter(|&(_, is_used)| is_used);
        let used = used.map(|(code, _)| self.entries.text(code));
        let (min, max) = used.minmax().into_option()?;
        Some(Bounds::of_text(
            str::from_utf8(min).ok()?,
            str::from_utf8(max).ok()?,
        ))
    }
}

fn numbers<K: Copy + Eq + Hash>(
    known: &mut HashMap<K, u32, RandomState>,
    entries: &mut Entries,
    keys: &[K],
    write: impl Fn(K, &mut Vec<u8>),
) -> Vec<u32> {
    let code = |&key: &K| match known.get(&key) {
        Some(&code) => code,
        None => *known
            .entry(key)
            .or_insert(entries.push(|out| write(key, out))),
    };
    keys.iter().map(code).collect()
}
