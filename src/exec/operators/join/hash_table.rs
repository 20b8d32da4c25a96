//! The table for keys that are not integers in a narrow range. Threads fill it together.

use std::hint::black_box;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::table::{NONE, SMALL, clear_nulls};
use super::threads::Threads;
use crate::exec::operators::keys::Keys;

/// The rows that are looked up together, whose slots stay in the cache.
const FIND_ROWS: usize = 512;

/// Open addressing with linear probing. A slot is 0, or holds the low half of a key's hash above
/// the key's first row plus one.
pub(super) struct HashTable {
    slots: Vec<AtomicU64>,
    keys: Keys,
}

impl HashTable {
    /// Also sets each row's id, and tells whether keys are unique.
    pub fn new(keys: Keys, nulls_match: bool, ids: &mut [u32], threads: Threads) -> (Self, bool) {
        // A table that fits in the cache anyway is kept emptier, so that probing is predictable.
        let size = (2 * keys.rows).max((8 * keys.rows).min(4 * SMALL)) + 1;
        let slots = (0..size).map(|_| AtomicU64::new(0)).collect();
        let (table, is_unique) = (Self { slots, keys }, AtomicBool::new(true));
        threads.for_chunks(ids, &|rows, ids| {
            let keys = table.keys.slice(rows.clone());
            let (hashes, nulls) = (keys.hashes(), keys.nulls().filter(|_| !nulls_match));
            table.prefetch(&hashes);
            for (at, row) in rows.enumerate() {
                if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(at)) {
                    ids[at] = table.insert(row, hashes[at]);
                    if ids[at] != row as u32 && is_unique.load(Relaxed) {
                        is_unique.store(false, Relaxed);
                    }
                }
            }
        });
        (table, is_unique.into_inner())
    }

    /// Its bytes, with about those of its keys.
    pub fn size(&self) -> usize {
        8 * self.slots.len() + 16 * self.keys.rows * self.keys.columns.len()
    }

    #[inline]
    fn home(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    /// Loads that nothing waits for fetch many slots at once, where a search would fetch one at a time.
    fn prefetch(&self, hashes: &[u64]) {
        if self.slots.len() > 8 * SMALL {
            let slots = hashes
                .iter()
                .map(|it| self.slots[self.home(*it)].load(Relaxed));
            black_box(slots.fold(0, |all, slot| all ^ slot));
        }
    }

    #[inline]
    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() {
            0
        } else {
            at + 1
        }
    }

    /// The first row that was inserted with the key of `row`.
    #[inline]
    fn insert(&self, row: usize, hash: u64) -> u32 {
        let (entry, mut at) = (hash << 32 | (row as u64 + 1), self.home(hash));
        loop {
            let mut slot = self.slots[at].load(Relaxed);
            if slot == 0 {
                match self.slots[at].compare_exchange(0, entry, Relaxed, Relaxed) {
                    Ok(_) => return row as u32,
                    Err(taken) => slot = taken,
                }
            }
            let first = slot as u32 - 1;
            if slot >> 32 == entry >> 32 && self.keys.row_equals(row, &self.keys, first as usize) {
                return first;
            }
            at = self.after(at);
        }
    }

    /// The first row under `hash` that `accept` takes, or [`NONE`].
    #[inline]
    fn search(&self, hash: u64, accept: impl Fn(usize) -> bool) -> u32 {
        let mut at = self.home(hash);
        loop {
            let slot = self.slots[at].load(Relaxed);
            let row = (slot as u32).wrapping_sub(1);
            if slot == 0 || (slot >> 32) as u32 == hash as u32 && accept(row as usize) {
                return row;
            }
            at = self.after(at);
        }
    }

    pub fn find(&self, keys: &Keys, nulls_match: bool, ids: &mut [u32]) {
        if self.keys.rows == 0 {
            return;
        }
        let hashes = keys.hashes();
        let mut unsettled = [0; FIND_ROWS];
        for (ids, hashes) in ids.chunks_mut(FIND_ROWS).zip(hashes.chunks(FIND_ROWS)) {
            self.prefetch(hashes);
            // The first slot settles most rows, and is read without a branch on what it holds.
            let mut count = 0;
            for (at, (id, hash)) in ids.iter_mut().zip(hashes).enumerate() {
                let slot = self.slots[self.home(*hash)].load(Relaxed);
                *id = (slot as u32).wrapping_sub(1);
                unsettled[count] = at;
                count += usize::from((slot != 0) & ((slot >> 32) as u32 != *hash as u32));
            }
            for at in &unsettled[..count] {
                ids[*at] = self.search(hashes[*at], |_| true);
            }
        }
        if !nulls_match {
            clear_nulls(keys, ids);
        }
        // So far only half of the hash agrees. A row that found nothing is compared with the last row.
        let last = self.keys.rows - 1;
        let equal = keys.equal(&self.keys, ids.len(), |row| {
            (row, last.min(ids[row] as usize))
        });
        for row in (!&equal).set_indices() {
            if ids[row] != NONE {
                ids[row] = self.search(hashes[row], |it| keys.row_equals(row, &self.keys, it));
            }
        }
    }
}
