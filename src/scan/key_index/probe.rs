//! Looks a batch's keys up in the segments of an index.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, UInt32Array};
use datafusion::arrow::compute::take_record_batch;
use datafusion::execution::memory_pool::MemoryReservation;
use itertools::Itertools;
use parking_lot::Mutex;

use super::{IndexedKey, ROW_MASK, SegmentReader};
use crate::error::Result;
use crate::task::try_join_spawned;

/// Keys hashed by one task.
const TASK_KEYS: usize = 1 << 14;
/// Pages that a task reads at once.
const SHARE_PAGES: usize = 512;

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
        account: &Arc<MemoryReservation>,
    ) -> Result<Option<Vec<Option<Vec<Hit>>>>> {
        let (keys, mut shares) = (self.entries.len(), Vec::new());
        for (at, segment) in segments.iter().enumerate() {
            let count = keys.min(segment.shape.all_pages()).div_ceil(SHARE_PAGES);
            let wanted = |share: usize| share * keys / count..(share + 1) * keys / count;
            shares.extend((0..count).map(|share| (at, segment.clone(), wanted(share))));
        }
        let (tasks, shares) = (tasks.min(shares.len()), Arc::new(Mutex::new(shares)));
        let task = |_| {
            let (shares, entries, account) =
                (shares.clone(), self.entries.clone(), account.clone());
            async move {
                let (next, mut done) = (|| shares.lock().pop(), Vec::new());
                while let Some((at, segment, wanted)) = next() {
                    let found = segment.find(&entries[wanted], &account).await.transpose();
                    // They are copied once more, as they are divided among files.
                    let fits = |found: &Option<Vec<_>>| {
                        let hits = found.as_ref().map_or(0, Vec::len);
                        account.try_grow(2 * size_of::<Hit>() * hits).is_ok()
                    };
                    let Some(found) = found.ok().filter(fits) else {
                        shares.lock().clear();
                        return Ok(None);
                    };
                    done.push((at, found));
                }
                Ok(Some(done))
            }
        };
        let done = try_join_spawned((0..tasks).map(task).collect_vec()).await?;
        let Some(done) = done.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let mut all = vec![Some(Vec::new()); segments.len()];
        for (at, found) in done.into_iter().flatten() {
            match (&mut all[at], found) {
                (Some(hits), Some(found)) => {
                    hits.extend(found.into_iter().map(|(row, key)| Hit { row, key }));
                }
                (hits, _) => *hits = None,
            }
        }
        for hits in all.iter_mut().flatten() {
            hits.sort_unstable_by_key(|hit| hit.row);
        }
        Ok(Some(all))
    }
}
