//! Numbers the values of keys that have few, and gives up early on those that have many.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BinaryViewArray, UInt32Array};
use datafusion::arrow::compute::take;
use itertools::Itertools;

use crate::exec::operators::keys::Keys;

/// So many rows show whether a column has up to about 16,000 values.
const PROBE_ROWS: usize = 1024;

/// The group of each row and the first row of each group, if there are at `most` that many.
pub(super) fn few_groups(keys: &Keys, most: usize) -> Option<(Vec<u32>, Vec<usize>)> {
    if keys.columns.is_empty() {
        return Some((vec![0; keys.rows], vec![0]));
    }
    let mut slots = vec![u32::MAX; (2 * most + 2).next_power_of_two()];
    let (mut firsts, mut groups) = (Vec::<(u64, usize)>::new(), Vec::with_capacity(keys.rows));
    for (row, hash) in keys.hashes().into_iter().enumerate() {
        let mut at = hash as usize & (slots.len() - 1);
        while (firsts.get(slots[at] as usize)).is_some_and(|first| first.0 != hash) {
            at = (at + 1) & (slots.len() - 1);
        }
        if slots[at] == u32::MAX {
            if firsts.len() == most {
                return None;
            }
            slots[at] = firsts.len() as u32;
            firsts.push((hash, row));
        }
        groups.push(slots[at]);
    }
    // Two keys may share a hash.
    let same = keys.equal(keys, keys.rows, |row| (row, firsts[groups[row] as usize].1));
    let firsts = firsts.into_iter().map(|(_, row)| row).collect();
    (same.count_set_bits() == keys.rows).then_some((groups, firsts))
}

/// For each row of `text`, the rank of its value among those of `rows`, if they repeat enough to pay for hashing.
pub(super) fn text_ranks(text: &BinaryViewArray, rows: Option<&[u32]>) -> Option<Vec<u32>> {
    let count = rows.map_or(text.len(), <[u32]>::len);
    let groups = |length: usize, most: usize| {
        let values: ArrayRef = match rows {
            Some(rows) => take(text, &UInt32Array::from(rows[..length].to_vec()), None).ok()?,
            None => Arc::new(text.slice(0, length)),
        };
        few_groups(&Keys::new(&[values], length).ok()?, most)
    };
    let probe = PROBE_ROWS.min(count / 4);
    groups(probe, probe - probe / 32).filter(|_| probe >= 32)?;
    let (groups, firsts) = groups(count, count / 4)?;
    let row = |at: usize| rows.map_or(at, |rows| rows[at] as usize);
    let sorted = (0..firsts.len()).sorted_unstable_by_key(|group| text.value(row(firsts[*group])));
    let (mut of_group, mut ranks) = (vec![0; firsts.len()], vec![0; text.len()]);
    for (rank, group) in sorted.enumerate() {
        of_group[group] = rank as u32;
    }
    for (at, group) in groups.into_iter().enumerate() {
        ranks[row(at)] = of_group[group as usize];
    }
    Some(ranks)
}
