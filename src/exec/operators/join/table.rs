//! Finds the build rows that have a probe row's key.
//!
//! A key first becomes an id: its offset in a narrow range of integers, its rank in a bitmap of a
//! wider range, or else through a hash table the first row that had it. The id then gives one row
//! if keys are unique, or a run of rows. Each step is a loop of its own over a whole batch, so that
//! its cache misses overlap.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;

use super::hash_table::HashTable;
use super::threads::Threads;
use crate::exec::operators::columns::NO_ROW;
use crate::exec::operators::keys::{KeyColumn, Keys, Values};

/// No row, or no id.
pub(super) const NONE: u32 = NO_ROW;
/// An array of this many ids is quick to fill however few rows there are.
pub(super) const SMALL: usize = if cfg!(test) { 16 } else { 1 << 14 };

/// The build rows that each row of a probe batch may match.
pub(super) enum Candidates {
    /// One row or [`NONE`].
    One(Vec<u32>),
    /// Consecutive rows, once the build side is in the order of [`Runs::rows`].
    Many(Vec<Range<u32>>),
}

pub(super) struct KeyTable {
    ids: Ids,
    /// For unique keys, the row of each id, unless that is the id itself. The last is [`NONE`].
    rows: Option<Vec<u32>>,
    /// `None` if keys are unique.
    pub runs: Option<Runs>,
    nulls_match: bool,
}

/// The rows of each id, when keys repeat.
pub(super) struct Runs {
    /// Where each id's rows start. The last run is empty.
    pub starts: Vec<u32>,
    /// The order into which the build side must be put. Rows with no id come last.
    pub rows: Vec<u32>,
}

enum Ids {
    Offset(Vec<Digit>),
    Rank(Vec<Digit>, Bitmap),
    Hashed(HashTable),
}

impl KeyTable {
    /// With `only_exists`, a lookup tells only whether there is such a row, and not which.
    pub fn new(keys: Keys, nulls_match: bool, only_exists: bool, threads: Threads) -> Self {
        let table = |ids, rows, runs| Self {
            ids,
            rows,
            runs,
            nulls_match,
        };
        let mut ids = vec![NONE; keys.rows];
        let most = (128 * keys.rows).clamp(16 * SMALL, i32::MAX as usize);
        let dense = Digit::of(&keys, most).filter(|_| !nulls_match || keys.nulls().is_none());
        let Some((digits, mut count)) = dense else {
            let (hashed, is_unique) = HashTable::new(keys, nulls_match, &mut ids, threads);
            let runs = (!is_unique && !only_exists).then(|| Runs::new(&ids, ids.len()));
            return table(Ids::Hashed(hashed), None, runs);
        };
        threads.for_chunks(&mut ids, &|rows, ids| {
            offsets(&digits, &keys.slice(rows), ids)
        });
        let kind = if only_exists || count > 4 * keys.rows + SMALL {
            let bitmap = Bitmap::new(&ids, count);
            if only_exists {
                return table(Ids::Rank(digits, bitmap), None, None);
            }
            threads.for_chunks(&mut ids, &|_, ids| bitmap.rank(ids));
            count = bitmap.count;
            Ids::Rank(digits, bitmap)
        } else {
            Ids::Offset(digits)
        };
        match unique_rows(&mut ids, count, threads) {
            Some(rows) => table(kind, Some(rows), None),
            None => table(kind, None, Some(Runs::new(&ids, count))),
        }
    }

    pub fn lookup(&self, keys: &Keys) -> Candidates {
        let mut ids = vec![NONE; keys.rows];
        match &self.ids {
            Ids::Offset(digits) => offsets(digits, keys, &mut ids),
            Ids::Rank(digits, bitmap) => {
                offsets(digits, keys, &mut ids);
                bitmap.rank(&mut ids);
            }
            Ids::Hashed(table) => table.find(keys, self.nulls_match, &mut ids),
        }
        if let Some(Runs { starts, .. }) = &self.runs {
            let last = starts.len() - 2;
            let ids = ids.into_iter().map(|id| last.min(id as usize));
            return Candidates::Many(ids.map(|id| starts[id]..starts[id + 1]).collect());
        }
        if let Some(rows) = &self.rows {
            let last = rows.len() - 1;
            ids.iter_mut()
                .for_each(|id| *id = rows[last.min(*id as usize)]);
        }
        Candidates::One(ids)
    }

    /// The most rows that one key has, or 0 if keys are unique.
    pub fn longest_run(&self) -> usize {
        let starts = self.runs.iter().flat_map(|runs| runs.starts.windows(2));
        starts.map(|run| run[1] - run[0]).max().unwrap_or(0) as usize
    }

    pub fn size(&self) -> usize {
        let ids = match &self.ids {
            Ids::Offset(_) => 0,
            Ids::Rank(_, bitmap) => 8 * bitmap.words.len(),
            Ids::Hashed(table) => table.size(),
        };
        let runs = self.runs.as_ref().map_or(0, |it| it.starts.len());
        ids + 4 * (runs + self.rows.as_ref().map_or(0, Vec::len))
    }
}

/// The row of each of `count` ids, unless some id has two.
fn unique_rows(ids: &mut [u32], count: usize, threads: Threads) -> Option<Vec<u32>> {
    let present = |ids: &[u32]| ids.iter().filter(|id| **id != NONE).count();
    let keys = present(ids);
    if keys > count {
        return None;
    }
    let rows = (0..=count).map(|_| AtomicU32::new(NONE)).collect_vec();
    threads.for_chunks(ids, &|chunk, ids| {
        for (row, id) in chunk.zip(ids).filter(|(_, id)| **id != NONE) {
            rows[*id as usize].store(row as u32, Relaxed);
        }
    });
    let rows = rows.into_iter().map(AtomicU32::into_inner).collect_vec();
    (present(&rows) == keys).then_some(rows)
}

impl Runs {
    /// A counting sort, which keeps the rows of one id in their order.
    fn new(ids: &[u32], count: usize) -> Self {
        let present = || (0..).zip(ids).filter(|(_, id)| **id != NONE);
        let mut starts = vec![0_u32; count + 2];
        present().for_each(|(_, id)| starts[*id as usize + 1] += 1);
        let mut total = 0;
        for start in &mut starts {
            total += std::mem::replace(start, total);
        }
        let mut rows = vec![0; total as usize];
        for (row, id) in present() {
            let next = &mut starts[*id as usize + 1];
            rows[*next as usize] = row;
            *next += 1;
        }
        rows.extend(ids.iter().positions(|id| *id == NONE).map(|row| row as u32));
        Self { starts, rows }
    }
}

/// The range of one integer key column. Together they number every possible key, as digits do.
struct Digit {
    min: i64,
    span: u64,
    weight: u32,
}

impl Digit {
    /// The digits and the number of keys that they span, if that is at most `most`.
    fn of(keys: &Keys, most: usize) -> Option<(Vec<Self>, usize)> {
        let (mut digits, mut count) = (Vec::new(), 1_u64);
        for column in &keys.columns {
            let (min, max) = match &column.values {
                Values::I32(values) => bounds(values, column),
                Values::I64(values) => bounds(values, column),
                _ => return None,
            };
            let span = if min > max {
                0
            } else {
                max.abs_diff(min).checked_add(1)?
            };
            digits.push(Self {
                min,
                span,
                weight: count as u32,
            });
            count = count.checked_mul(span).filter(|it| *it <= most as u64)?;
        }
        Some((digits, count as usize))
    }

    fn add<T: Copy + Into<i64>>(&self, values: &[T], ids: &mut [u32]) {
        for (id, value) in ids.iter_mut().zip(values) {
            let offset = (*value).into().wrapping_sub(self.min) as u64;
            let part = (offset as u32).wrapping_mul(self.weight);
            *id = id.saturating_add(select_unpredictable(offset < self.span, part, NONE));
        }
    }
}

fn bounds<T: Copy + Into<i64>>(values: &[T], column: &KeyColumn) -> (i64, i64) {
    let widen = |(min, max): (i64, i64), value: T| (min.min(value.into()), max.max(value.into()));
    let empty = (i64::MAX, i64::MIN);
    match &column.nulls {
        None => values.iter().copied().fold(empty, widen),
        Some(nulls) => nulls
            .valid_indices()
            .map(|row| values[row])
            .fold(empty, widen),
    }
}

/// Sets `ids` to each key's number, or to [`NONE`] if it is NULL or out of range.
fn offsets(digits: &[Digit], keys: &Keys, ids: &mut [u32]) {
    ids.fill(0);
    for (digit, column) in digits.iter().zip(&keys.columns) {
        match &column.values {
            Values::I32(values) => digit.add(values, ids),
            Values::I64(values) => digit.add(values, ids),
            _ => ids.fill(NONE),
        }
    }
    clear_nulls(keys, ids);
}

pub(super) fn clear_nulls(keys: &Keys, ids: &mut [u32]) {
    if let Some(nulls) = keys.nulls() {
        (!nulls.inner())
            .set_indices()
            .for_each(|row| ids[row] = NONE);
    }
}

/// A set of offsets, at two bits for each possible one.
struct Bitmap {
    /// 32 bits, and how many are set in the words before. The last word is empty.
    words: Vec<[u32; 2]>,
    count: usize,
}

impl Bitmap {
    fn new(offsets: &[u32], span: usize) -> Self {
        let mut words = vec![[0_u32; 2]; span / 32 + 2];
        for offset in offsets.iter().filter(|it| **it != NONE) {
            words[*offset as usize / 32][0] |= 1 << (offset % 32);
        }
        let mut count = 0;
        for [bits, before] in &mut words {
            *before = count;
            count += bits.count_ones();
        }
        Self {
            words,
            count: count as usize,
        }
    }

    /// Replaces each offset with its position in the set, or with [`NONE`].
    fn rank(&self, offsets: &mut [u32]) {
        let last = self.words.len() - 1;
        for offset in offsets {
            let [bits, before] = self.words[last.min(*offset as usize / 32)];
            let bit = 1 << (*offset % 32);
            let rank = before + (bits & (bit - 1)).count_ones();
            *offset = select_unpredictable(bits & bit != 0, rank, NONE);
        }
    }
}
