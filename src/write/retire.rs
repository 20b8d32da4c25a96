//! Turns the row addresses that a strategy retires into the deleted rows of each file.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{UInt32Type, UInt64Type};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::common::spawn_buffered;
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringTreemap;

use crate::error::{Error, Result};
use crate::exec::execute;
use crate::scan::FileSet;

/// Deletion vectors that are fetched at a time.
const CONCURRENT_READS: usize = 32;

/// How many of the rows in `stored` the addresses of `plans` stand for.
pub(crate) async fn count_retired(
    state: &Arc<SessionState>,
    stored: &FileSet,
    plans: &[LogicalPlan],
) -> Result<u64> {
    Ok(deletes(state, stored, plans)
        .await?
        .values()
        .map(|it| it.deleted)
        .sum())
}

/// What becomes of each file of `stored` in which `plans` retire rows.
pub(super) async fn deletes(
    state: &Arc<SessionState>,
    stored: &FileSet,
    plans: &[LogicalPlan],
) -> Result<BTreeMap<usize, FileDeletes>> {
    let mut retired = Retired::default();
    for plan in plans {
        let partitions = execute(state, plan, "find the stored rows to update or delete").await?;
        let partitions = partitions.into_iter().map(|rows| spawn_buffered(rows, 1));
        let mut addresses = futures::stream::select_all(partitions);
        while let Some(batch) = addresses.try_next().await? {
            retired.extend(&batch)?;
        }
    }
    retired.deletes(stored).await
}

/// The rows that a change retires.
#[derive(Debug, Default)]
struct Retired {
    /// By file. `None` stands for all of its rows.
    files: BTreeMap<usize, Option<RoaringTreemap>>,
}

/// A file that loses rows.
#[derive(Debug)]
pub(super) struct FileDeletes {
    /// All its dead rows afterwards, the earlier ones included. Not filled in if none is left alive.
    pub dead: RoaringTreemap,
    pub live: u64,
    pub deleted: u64,
}

impl Retired {
    /// Notes a batch of (file, row), where a NULL row means the whole file.
    pub fn extend(&mut self, addresses: &RecordBatch) -> Result<()> {
        let files = addresses
            .column(0)
            .as_primitive_opt::<UInt32Type>()
            .ok_or_else(stray)?;
        let rows = addresses
            .column(1)
            .as_primitive_opt::<UInt64Type>()
            .ok_or_else(stray)?;
        let has_nulls = files.null_count() + rows.null_count() > 0;
        let (file_of, row_of) = (files.values(), rows.values());
        let is_valid = |at: usize| !has_nulls || files.is_valid(at) && rows.is_valid(at);
        let mut next = 0;
        while next < files.len() {
            let (first, file) = (next, file_of[next]);
            next += 1;
            // An outer join gives a NULL address where nothing stored matches.
            if files.is_null(first) {
                continue;
            }
            let dead = self.files.entry(file as usize);
            let dead = dead.or_insert_with(|| Some(RoaringTreemap::new()));
            let (Some(run), true) = (dead.as_mut(), rows.is_valid(first)) else {
                *dead = None;
                continue;
            };
            while next < files.len()
                && file_of[next] == file
                && row_of[next - 1].checked_add(1) == Some(row_of[next])
                && is_valid(next)
            {
                next += 1;
            }
            match next - first {
                1 => _ = run.insert(row_of[first]),
                _ => _ = run.insert_range(row_of[first]..=row_of[next - 1]),
            }
        }
        Ok(())
    }

    /// What becomes of each file that has retired rows.
    pub async fn deletes(self, stored: &FileSet) -> Result<BTreeMap<usize, FileDeletes>> {
        let deletes = self.files.into_iter().map(|(position, rows)| async move {
            let file = stored.files.get(position).ok_or_else(stray)?;
            let (all, before) = (file.rows().await?, file.live_rows().await?);
            let (dead, live) = match rows {
                None => (RoaringTreemap::new(), 0),
                Some(rows) if rows.max().is_some_and(|last| last >= all) => return Err(stray()),
                Some(rows) => {
                    let dead = rows | file.dead().await?;
                    let live = all - dead.len();
                    (dead, live)
                }
            };
            Ok((
                position,
                FileDeletes {
                    dead,
                    live,
                    deleted: before - live,
                },
            ))
        });
        let deletes = futures::stream::iter(deletes.collect::<Vec<_>>());
        deletes
            .buffer_unordered(CONCURRENT_READS)
            .try_collect()
            .await
    }
}

fn stray() -> Error {
    Error::Config("the strategy retires a row that is not stored; addresses must come unchanged from a scan of the table".into())
}
