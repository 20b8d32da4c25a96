//! Turns the row addresses that a strategy retires into the deleted rows of each file.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch};
use datafusion::arrow::datatypes::{UInt32Type, UInt64Type};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::common::spawn_buffered;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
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
        // An outer join gives a NULL address where nothing stored matches.
        let addresses = files
            .iter()
            .zip(rows)
            .filter_map(|(file, row)| Some((file?, row)));
        let mut numbers = Vec::new();
        for (file, rows) in &addresses.chunk_by(|(file, _)| *file) {
            let dead = self.files.entry(file as usize);
            let dead = dead.or_insert_with(|| Some(RoaringTreemap::new()));
            for (_, row) in rows {
                match row {
                    Some(row) => numbers.push(row),
                    None => *dead = None,
                }
            }
            let runs = numbers.drain(..).map(|row| (row, row));
            let runs = runs.coalesce(|a, b| match a.1.checked_add(1) == Some(b.0) {
                true => Ok((a.0, b.1)),
                false => Err((a, b)),
            });
            if let Some(dead) = dead {
                runs.for_each(|(first, last)| match first == last {
                    true => _ = dead.insert(first),
                    false => _ = dead.insert_range(first..=last),
                });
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
