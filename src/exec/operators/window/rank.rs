//! Functions of a row's position in its partition.

use datafusion::arrow::array::{Float64Array, UInt64Array};
use datafusion::arrow::buffer::BooleanBuffer;
use datafusion::error::Result;

use super::block::{Block, runs};

/// `row_number`, `rank` or `dense_rank`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::exec::operators) enum Rank {
    Row,
    Gapped,
    Dense,
}

/// Ranks sorted rows, a batch at a time.
#[derive(Debug, Clone, Default)]
pub(in crate::exec::operators) struct Ranker {
    row: u64,
    rank: u64,
}

impl Ranker {
    /// The ranks of the next rows, from where partitions and runs of peers start among them.
    pub fn ranks(
        &mut self,
        kind: Rank,
        partitions: &BooleanBuffer,
        peers: &BooleanBuffer,
    ) -> Vec<u64> {
        let Self { mut row, mut rank } = *self;
        let next = |(partition, peer): (bool, bool)| {
            let kept = u64::from(partition).wrapping_sub(1);
            (row, rank) = ((row & kept) + 1, rank & kept);
            rank = match kind {
                Rank::Dense => rank + u64::from(partition | peer),
                Rank::Gapped if !(partition | peer) => rank,
                _ => row,
            };
            rank
        };
        let ranks = partitions.iter().zip(peers).map(next).collect();
        *self = Self { row, rank };
        ranks
    }
}

/// `cume_dist`, or else `percent_rank`.
pub(super) fn share(block: &Block, is_cumulative: bool) -> Result<Float64Array> {
    let (mut shares, mut partition) = (Vec::with_capacity(block.rows), 0);
    for (first, after) in runs(block.peer_starts()?) {
        partition += usize::from(first == block.partitions[partition].1);
        let (start, end) = block.partitions[partition];
        let (part, all) = match is_cumulative {
            true => (after - start, end - start),
            false => (first - start, (end - start - 1).max(1)),
        };
        shares.resize(after as usize, f64::from(part) / f64::from(all));
    }
    Ok(shares.into())
}

/// The `ntile` of `row` among `rows`, counted from 0. The first tiles take the rows that are left over.
#[inline]
pub(super) fn tile(row: u64, rows: u64, count: u64) -> u64 {
    let (each, extra) = (rows / count, rows % count);
    match row < extra * (each + 1) {
        true => row / (each + 1) + 1,
        false => (row - extra) / each + 1,
    }
}

pub(super) fn tiles(block: &Block, count: u64) -> UInt64Array {
    let mut tiles = Vec::with_capacity(block.rows);
    for (start, end) in &block.partitions {
        let rows = u64::from(end - start);
        tiles.extend((0..rows).map(|row| tile(row, rows, count)));
    }
    tiles.into()
}
