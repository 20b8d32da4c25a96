//! Merges an index's segments, and leaves out the entries of files that have gone.
//!
//! A key costs one page in each segment. Large segments are therefore leveled, each at least eight times
//! all the smaller ones, which keeps them to two or three. Small ones have few pages in all, and so are
//! merged in tiers, which rewrites an entry less often.

use std::cmp::Reverse;
use std::sync::Arc;

use futures::future::{BoxFuture, join_all};
use itertools::Itertools;

use super::upload::{WORKING_BYTES, upload};
use super::{Occasion, Upkeep};
use crate::error::Result;
use crate::exec::memory::Budget;
use crate::scan::key_index::{Index, KeyIndexes, Segment, SegmentReader, Shape};

/// The ratio between large segments, and how many small ones are merged at least.
const FAN_IN: usize = 8;

/// From which one on to merge segments with these `rows`, which descend.
fn first_to_merge(rows: &[u64], large: u64) -> Option<usize> {
    (0..rows.len()).find(|&first| {
        let (own, smaller) = (rows[first], rows[first + 1..].iter().sum::<u64>());
        own + smaller <= u32::MAX.into()
            && (smaller >= large && smaller * FAN_IN as u64 >= own
                || rows.len() - first >= FAN_IN && smaller >= own)
    })
}

/// A segment that is merged.
struct Input {
    reader: SegmentReader,
    /// For each of its files, the row after its last, and what is added to its rows if it stays.
    moves: Vec<(u64, Option<u32>)>,
}

impl Input {
    /// Its entries that belong in one part of `shape`, with their new rows.
    async fn entries(&self, shape: Shape, part: usize, indexes: &KeyIndexes) -> Option<Vec<u128>> {
        let entries = self.reader.entries(shape.hashes_of(part)).await;
        indexes.note(self.reader.shape.id, entries.is_some());
        let mut entries = entries?;
        entries.retain_mut(|entry| {
            let row = *entry as u32;
            let file = self.moves.partition_point(|(end, _)| *end <= row.into());
            let shift = self.moves.get(file).and_then(|(_, shift)| *shift);
            *entry ^= u128::from(row ^ row.wrapping_add(shift.unwrap_or(0)));
            shift.is_some()
        });
        Some(entries)
    }
}

impl Upkeep<'_> {
    /// Does the merges that are due. False if a segment proved damaged.
    pub(super) async fn merge(&mut self, index: &mut Index, occasion: Occasion) -> Result<bool> {
        let positions = index.positions(&self.files.files);
        let live_rows = |at: usize| index.segments[at].live_rows(&positions[at]);
        let mut order = (0..positions.len()).collect_vec();
        order.sort_by_cached_key(|at| Reverse(live_rows(*at)));
        let rows = order.iter().copied().map(live_rows).collect_vec();
        let is_whole = occasion != Occasion::Increment && self.indexes.is_stored();
        let first = match is_whole && rows.iter().sum::<u64>() <= u32::MAX.into() {
            true => Some(0).filter(|_| rows.len() > 1),
            false => first_to_merge(&rows, self.sizes.file_rows.div_ceil(2) as u64),
        };
        let (others, together) = order.split_at(first.unwrap_or(order.len()));
        let is_wasteful = |at: &&usize| 2 * live_rows(**at) < index.segments[**at].rows();
        let alone = others.iter().filter(is_wasteful).map(std::slice::from_ref);
        let groups = alone.chain([together]).filter(|group| !group.is_empty());
        let (mut segments, mut is_sound) = (index.segments.clone(), true);
        for group in groups.collect_vec() {
            let inputs = group
                .iter()
                .map(|&at| (&index.segments[at], &positions[at][..]));
            let inputs = inputs.collect_vec();
            if !self.can_hold(&inputs) {
                continue;
            }
            let Some(merged) = self.merged(&inputs).await? else {
                is_sound = false;
                continue;
            };
            segments.retain(|segment| inputs.iter().all(|(input, _)| input.id != segment.id));
            self.seen.push(merged.id);
            segments.push(merged);
        }
        index.segments = segments;
        Ok(is_sound)
    }

    /// All the rows of one key go into one part, so a key with very many might not fit in memory.
    pub(super) fn can_hold(&self, inputs: &[(&Segment, &[Option<usize>])]) -> bool {
        let excess = |(segment, _): &(&Segment, _)| {
            let largest = segment.parts.iter().max().copied().unwrap_or(0);
            u64::from(largest) - segment.entries() / segment.parts.len() as u64
        };
        let limit = Budget::new(self.state.runtime_env()).limit();
        inputs.iter().map(excess).sum::<u64>() <= (limit / 4 / WORKING_BYTES) as u64
    }

    /// One segment for those files of `segments` that have a position.
    async fn merged(&self, segments: &[(&Segment, &[Option<usize>])]) -> Result<Option<Segment>> {
        let (mut inputs, mut files, mut kept) = (Vec::new(), Vec::new(), 0u32);
        for (segment, positions) in segments {
            let (mut moves, mut start) = (Vec::new(), 0);
            for (&(id, rows), position) in segment.files.iter().zip(*positions) {
                let shift = position.map(|_| kept.wrapping_sub(start as u32));
                start += u64::from(rows);
                moves.push((start, shift));
                if shift.is_some() {
                    files.push((id, rows));
                    kept += rows;
                }
            }
            let reader = SegmentReader::new(&self.staged.location, self.key, segment)?;
            inputs.push(Input { reader, moves });
        }
        let shape = Shape::new(self.key, kept.into(), usize::MAX);
        let (inputs, indexes) = (Arc::new(inputs), self.indexes.clone());
        let part = move |part| -> BoxFuture<'static, _> {
            let (inputs, indexes) = (inputs.clone(), indexes.clone());
            Box::pin(async move {
                let reads = inputs.iter().map(|it| it.entries(shape, part, &indexes));
                let found = join_all(reads.collect_vec()).await;
                Some(found.into_iter().collect::<Option<Vec<_>>>()?.concat())
            })
        };
        upload(self.state, self.staged, shape, files, &part).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: u64 = 1 << 20;

    /// The most segments, the most large ones, and the rows rewritten for each that was added.
    fn after_runs(stored: u64, added: u64, runs: u64) -> (usize, usize, u64) {
        let (mut rows, mut most, mut most_large, mut rewritten) = (vec![stored], 0, 0, 0);
        for _ in 0..runs {
            rows.push(added);
            rows.sort_by_key(|rows| Reverse(*rows));
            if let Some(first) = first_to_merge(&rows, LARGE) {
                let merged = rows.drain(first..).sum();
                rewritten += merged;
                rows.push(merged);
            }
            most = most.max(rows.len());
            most_large = most_large.max(rows.iter().filter(|rows| **rows >= LARGE).count());
        }
        (most, most_large, rewritten / (added * runs))
    }

    #[test]
    fn segments_stay_few_and_entries_are_rewritten_a_few_times() {
        for (added, runs) in [(1000, 5000), (100_000, 1000), (10_000_000, 20)] {
            for stored in [10_000_000, 100_000_000] {
                let (most, large, rewritten) = after_runs(stored, added, runs);
                assert!(most <= 18 && large <= 4, "{most} {large} of {added}");
                assert!(rewritten <= 18, "{rewritten} of {added} in {stored}");
            }
        }
    }
}
