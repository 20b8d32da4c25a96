//! Looks a batch's keys up in the segments of an index.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::execution::memory_pool::MemoryReservation;
use futures::StreamExt;
use itertools::Itertools;

use super::{IndexedKey, ROW_MASK, SegmentReader};
use crate::error::{Error, Result};
use crate::task::{spawn, try_join_spawned};

/// Keys hashed by one task.
const TASK_KEYS: usize = 1 << 14;
/// Pages read by one task.
const TASK_PAGES: usize = 512;

/// A stored row, and which of the batch's keys it has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Hit {
    pub row: u32,
    key: u32,
}

/// A batch's keys, ready to be looked up.
#[derive(Debug)]
pub(crate) struct Probe {
    pub keys: RecordBatch,
    /// Each distinct hash, ascending, with a row of `keys` that has it.
    entries: Arc<Vec<u128>>,
}

impl Probe {
    /// `keys` has the columns of `key`.
    pub async fn new(key: &IndexedKey, keys: RecordBatch) -> Result<Self> {
        let shares = (0..keys.num_rows()).step_by(TASK_KEYS).map(|start| {
            let share = keys.slice(start, TASK_KEYS.min(keys.num_rows() - start));
            let key = key.clone();
            async move {
                let mut entries = key.entries(&key.parts_of(&share)?, start as u32)?;
                entries.sort_unstable();
                Ok(entries)
            }
        });
        let mut entries = try_join_spawned(shares.collect_vec()).await?.concat();
        // A stable sort merges the sorted runs.
        entries.sort();
        entries.dedup_by_key(|entry| *entry | ROW_MASK);
        let entries = Arc::new(entries);
        Ok(Self { keys, entries })
    }

    /// The key columns of the rows that were hit. They equal the batch's, so nothing is read.
    pub fn keys_of(&self, hits: &[Hit]) -> Result<RecordBatch> {
        let rows = UInt32Array::from_iter_values(hits.iter().map(|hit| hit.key));
        Ok(take_record_batch(&self.keys, &rows)?)
    }

    /// The hits in each of `segments`, by row, or `None` for one that is missing or damaged. Up to
    /// `tasks` work at once. It gives up if `account` cannot hold the hits.
    pub async fn find(
        &self,
        segments: &[Arc<SegmentReader>],
        tasks: usize,
        account: &MemoryReservation,
    ) -> Result<Option<Vec<Option<Vec<Hit>>>>> {
        let (keys, mut shares) = (self.entries.len(), Vec::new());
        for (at, segment) in segments.iter().enumerate() {
            let count = keys.min(segment.shape.all_pages()).div_ceil(TASK_PAGES);
            for share in 0..count {
                let wanted = share * keys / count..(share + 1) * keys / count;
                let (segment, entries) = (segment.clone(), self.entries.clone());
                let find = async move { (at, segment.find(&entries[wanted]).await) };
                shares.push(async move { spawn(find).join().await });
            }
        }
        let mut shares = futures::stream::iter(shares).buffer_unordered(tasks);
        let mut all = vec![Some(Vec::new()); segments.len()];
        while let Some(share) = shares.next().await {
            let (at, found) = share.map_err(Error::internal)?;
            let (Some(hits), Some(found)) = (&mut all[at], found) else {
                all[at] = None;
                continue;
            };
            // They are copied once more, as they are divided among files.
            if account
                .try_grow(2 * size_of::<Hit>() * found.len())
                .is_err()
            {
                return Ok(None);
            }
            hits.extend(found.into_iter().map(|(row, key)| Hit { row, key }));
        }
        for hits in all.iter_mut().flatten() {
            hits.sort_unstable_by_key(|hit| hit.row);
        }
        Ok(Some(all))
    }
}
