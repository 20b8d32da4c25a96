//! Computes batches concurrently, and hands them on in groups that are worth a write.

use std::pin::Pin;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::{BoxStream, Peekable};

use super::source::BatchSource;
use crate::error::{Error, Result};
use crate::exec::{JOBS_AT_ONCE, Offload, Spool};
use crate::strategy::Batch;
use crate::task::{joined, spawn};

/// Rows that wait for their write count against the memory limit, and would spill beyond it.
const GROUP_BYTES: usize = 256 << 20;
/// The files of a group that workers write, enough for all of them to have some.
const SPREAD_FILES: usize = 128;
/// The most work that a killed backfill loses.
const GROUP_TIME: Duration = Duration::from_secs(30);

/// Consecutive batches whose rows have the same columns.
#[derive(Default)]
pub(super) struct Group {
    pub built: Vec<Batch>,
    pub rows: Vec<Spool>,
    pub failed: Vec<(Batch, Error)>,
}

impl Group {
    pub fn push(&mut self, batch: Batch, rows: Result<Spool>) {
        match rows {
            Ok(rows) => {
                self.built.push(batch);
                self.rows.push(rows);
            }
            Err(error) => self.failed.push((batch, error)),
        }
    }

    /// The rows of its batches, unless one has failed.
    pub fn all_rows(self) -> Result<Vec<Spool>> {
        match self.failed.into_iter().next() {
            Some((batch, error)) => Err(in_batch(&batch)(error)),
            None => Ok(self.rows),
        }
    }
}

pub(super) fn in_batch(batch: &Batch) -> impl FnOnce(Error) -> Error {
    move |error| error.within(format!("the batch {batch}"))
}

pub(super) struct Groups {
    results: Peekable<BoxStream<'static, (Batch, Result<Spool>)>>,
    most_rows: usize,
    most_bytes: usize,
}

impl Groups {
    pub fn new(source: BatchSource, batches: Vec<Batch>) -> Self {
        let (state, file_rows) = (
            source.attempt.scope.state(),
            source.attempt.model.file_sizes.file_rows,
        );
        let (most_rows, at_once) = match Offload::is_spreading(state) {
            true => (file_rows * SPREAD_FILES, JOBS_AT_ONCE),
            false => (file_rows / 4 * 3, state.config().target_partitions() + 1),
        };
        let most_bytes = GROUP_BYTES.min(source.attempt.planner().budget().limit() / 4);
        let results = futures::stream::iter(batches).map(move |batch| {
            let (source, own) = (source.clone(), batch.clone());
            let task = spawn(async move { source.evaluate(&own).await });
            async move { (batch, joined(task).await) }
        });
        Self {
            results: results.buffered(at_once).boxed().peekable(),
            most_rows,
            most_bytes,
        }
    }

    pub async fn next(&mut self) -> Option<Group> {
        let (mut group, started) = (Group::default(), Instant::now());
        let (mut rows, mut bytes) = (0, 0);
        while rows <= self.most_rows && bytes < self.most_bytes && started.elapsed() < GROUP_TIME {
            let fits = |(_, next): &(Batch, Result<Spool>)| match (group.rows.first(), next) {
                (Some(first), Ok(next)) => first.plan().schema() == next.plan().schema(),
                _ => true,
            };
            let Some((batch, next)) = Pin::new(&mut self.results).next_if(fits).await else {
                break;
            };
            rows += next.as_ref().map_or(0, Spool::rows);
            bytes += next.as_ref().map_or(0, Spool::bytes);
            group.push(batch, next);
        }
        (!group.built.is_empty() || !group.failed.is_empty()).then_some(group)
    }
}
