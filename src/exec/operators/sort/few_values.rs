//! Numbers the values of keys that have few, and gives up early on those that have many.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, BinaryViewArray, UInt32Array};
use datafusion::arrow::compute::take;
use itertools::Itertools;

use crate::exec::operators::groups::GroupIndex;

/// So many rows show whether a column has up to about 16,000 values.
const PROBE_ROWS: usize = 1024;
const BATCH_ROWS: usize = 8192;

/// The group of each row and the first row of each group, if there are at `most` that many.
pub(super) fn few_groups(
    keys: &[ArrayRef],
    rows: usize,
    most: usize,
) -> Option<(Vec<u32>, Vec<usize>)> {
    if keys.is_empty() {
        return Some((vec![0; rows], vec![0]));
    }
    let (mut index, mut groups, mut firsts) =
        (GroupIndex::default(), Vec::with_capacity(rows), Vec::new());
    for start in (0..rows).step_by(BATCH_ROWS) {
        let count = BATCH_ROWS.min(rows - start);
        let keys = keys.iter().map(|key| key.slice(start, count)).collect_vec();
        (index.insert(&keys, count).ok()).filter(|()| index.len() <= most)?;
        groups.extend(index.groups.iter().map(|group| *group as u32));
        firsts.extend(index.new_rows.iter().map(|row| start + *row as usize));
    }
    Some((groups, firsts))
}

/// For each row of `text`, the rank of its value among those of `rows`, if they repeat enough to pay for hashing.
pub(super) fn text_ranks(text: &BinaryViewArray, rows: Option<&[u32]>) -> Option<Vec<u32>> {
    let count = rows.map_or(text.len(), <[u32]>::len);
    let groups = |length: usize, most: usize| {
        let values: ArrayRef = match rows {
            Some(rows) => take(text, &UInt32Array::from(rows[..length].to_vec()), None).ok()?,
            None => Arc::new(text.slice(0, length)),
        };
        few_groups(&[values], length, most)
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
