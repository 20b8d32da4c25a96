//! The streams, tasks and shared work that the operators have in common.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream as Rows;
use datafusion::physical_plan::limit::LimitStream;
use datafusion::physical_plan::metrics::{BaselineMetrics, ExecutionPlanMetricsSet};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt, stream};
use parking_lot::Mutex;

use crate::exec::memory::stream_of;
use crate::metrics::OperatorMetrics;
use crate::task;

pub(super) type Later<T> = BoxFuture<'static, Result<T>>;

/// The stream that `rows` will give.
pub(super) fn flattened(schema: SchemaRef, rows: Later<Rows>) -> Rows {
    stream_of(schema, rows.try_flatten_stream())
}

/// The streams that `parts` will give, one after the other.
pub(super) fn chained(schema: SchemaRef, parts: Later<Vec<Rows>>) -> Rows {
    let rows = parts.map_ok(|parts| stream::iter(parts).flatten());
    stream_of(schema, rows.try_flatten_stream())
}

pub(super) fn limited(rows: Rows, fetch: Option<usize>) -> Rows {
    if fetch.is_none() {
        return rows;
    }
    let unread = BaselineMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
    Box::pin(LimitStream::new(rows, 0, fetch, unread))
}

/// Starts `work` as a task whose time counts in `metrics`. Dropping the result cancels it.
pub(super) fn spawn<T: Send + 'static>(metrics: &OperatorMetrics, work: Later<T>) -> Later<T> {
    let task = task::spawn(metrics.timed(work));
    Box::pin(async { task.join().await.map_err(crate::Error::internal)? })
}

type SharedResult<T> = Shared<BoxFuture<'static, Result<Arc<T>, Arc<DataFusionError>>>>;

/// Work that is done once for all partitions of a node, with the number of those that have asked for it.
///
/// The node lets go of it when the last has asked, so its result is freed with their streams.
pub(super) struct OnceAsync<T>(Mutex<Option<(SharedResult<T>, usize)>>);

impl<T> Default for OnceAsync<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Send + Sync + 'static> OnceAsync<T> {
    /// Each of `partitions` calls it once, and only the first `start` runs.
    pub fn get(
        &self,
        partitions: usize,
        start: impl FnOnce() -> Result<Later<T>>,
    ) -> Result<Later<Arc<T>>> {
        let mut running = self.0.lock();
        let (shared, asked) = match running.take() {
            Some(running) => running,
            None => {
                let work: BoxFuture<'_, _> = Box::pin(start()?.map_ok(Arc::new).map_err(Arc::new));
                (work.shared(), 0)
            }
        };
        *running = (asked + 1 < partitions).then(|| (shared.clone(), asked + 1));
        Ok(Box::pin(shared.map(|result| {
            // The partition that ended the work has woken the others, and goes on to compute its own rows.
            task::release_woken();
            result.map_err(DataFusionError::Shared)
        })))
    }
}
