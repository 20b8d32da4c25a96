//! Decoded row groups, kept while neighbouring batches of a backfill ask for them again.
//!
//! A row group that holds six days would otherwise be fetched and decoded for each of them.

use std::collections::VecDeque;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::Result;

/// Bytes kept, beside the row groups that scans are using.
const MEMORY: usize = 128 << 20;

type Key = (Path, usize, SchemaRef);
type Rows = Arc<OnceCell<Vec<RecordBatch>>>;

/// Scans use the one that their session's config holds as an extension.
#[derive(Debug, Default)]
pub(crate) struct RowGroupCache {
    /// Least recently used first, each with its size.
    entries: Mutex<VecDeque<(Key, Rows, usize)>>,
}

impl RowGroupCache {
    /// A larger row group would push its neighbours out, and is better read page by page.
    pub(super) const LARGEST: usize = MEMORY / 4;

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
            while entries.iter().map(|(.., bytes)| bytes).sum::<usize>() > MEMORY {
                entries.pop_front();
            }
            rows
        };
        Ok(rows.get_or_try_init(|| read).await?.clone())
    }
}
