//! Decoded row groups, kept while neighbouring batches of a backfill ask for them again.
//!
//! A row group that holds six days would otherwise be fetched and decoded for each of them.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::execution::memory_pool::MemoryReservation;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::Result;

/// The most bytes kept, beside the row groups that scans are using.
const MOST_BYTES: usize = 128 << 20;

type Key = (String, usize, SchemaRef);
type Rows = Arc<OnceCell<Vec<RecordBatch>>>;

/// Scans use the one that their session's config holds as an extension.
#[derive(Debug)]
pub(crate) struct RowGroupCache {
    /// Least recently used first, each with its size.
    entries: Mutex<VecDeque<(Key, Rows, usize)>>,
    capacity: usize,
    account: MemoryReservation,
}

impl RowGroupCache {
    pub fn new(memory_limit: usize, account: MemoryReservation) -> Self {
        Self {
            entries: Mutex::default(),
            capacity: MOST_BYTES.min(memory_limit / 8),
            account,
        }
    }

    /// Whether a row group of this size is cached. A larger one would evict the others, and is better read by page.
    pub(super) fn takes(&self, bytes: usize) -> bool {
        bytes <= self.capacity / 4
    }

    /// The rows for `key`, from `read` unless they are kept or another scan is reading them.
    pub(super) async fn get(
        &self,
        key: Key,
        bytes: usize,
        read: impl Future<Output = Result<Vec<RecordBatch>>>,
    ) -> Result<Vec<RecordBatch>> {
        let rows = {
            let mut entries = self.entries.lock();
            let kept = entries
                .iter()
                .position(|(other, ..)| *other == key)
                .and_then(|position| entries.remove(position));
            let entry = kept.unwrap_or_else(|| (key, Rows::default(), bytes));
            let rows = entry.1.clone();
            entries.push_back(entry);
            let mut kept: usize = entries.iter().map(|(.., bytes)| bytes).sum();
            while kept > self.capacity
                && let Some((.., bytes)) = entries.pop_front()
            {
                kept -= bytes;
            }
            self.account.resize(kept);
            rows
        };
        Ok(rows.get_or_try_init(|| read).await?.clone())
    }
}
