//! DataFusion metrics for our own operators: rows, bytes, spills and time.
//!
//! As in DataFusion, an operator's time is what it spends computing, summed over its partitions.
//! It leaves out waiting for I/O, and the time of the streams that are marked as its [`input`].

use std::cell::Cell;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use datafusion::arrow::array::RecordBatch;
use datafusion::error::Result;
use datafusion::execution::SendableRecordBatchStream as Rows;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, Count, ExecutionPlanMetricsSet, MetricBuilder, SpillMetrics, Time,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::StreamExt;

thread_local! {
    /// The time of the timed calls within the innermost one that is running on this thread.
    static NESTED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The metrics of one operator, shared by its partitions and by all clones.
#[derive(Debug, Clone)]
pub(crate) struct OperatorMetrics {
    pub set: ExecutionPlanMetricsSet,
    pub spills: SpillMetrics,
    baseline: BaselineMetrics,
}

impl Default for OperatorMetrics {
    fn default() -> Self {
        let set = ExecutionPlanMetricsSet::new();
        Self {
            spills: SpillMetrics::new(&set, 0),
            baseline: BaselineMetrics::new(&set, 0),
            set,
        }
    }
}

impl OperatorMetrics {
    pub fn counter(&self, name: &'static str) -> Count {
        MetricBuilder::new(&self.set).global_counter(name)
    }

    /// For a sink, whose output is no stream.
    pub fn record_output(&self, rows: usize, bytes: usize) {
        self.baseline.record_output(rows);
        MetricBuilder::new(&self.set).output_bytes(0).add(bytes);
    }

    /// `rows`, counted as the operator's output.
    pub fn counted(&self, rows: Rows) -> Rows {
        let baseline = self.baseline.clone();
        around_polls(rows, move |rows, cx| {
            baseline.record_poll(rows.poll_next_unpin(cx))
        })
    }

    /// `rows`, whose computing counts as the operator's time.
    pub fn timed_stream(&self, rows: Rows) -> Rows {
        timed_stream(self.baseline.elapsed_compute().clone(), rows)
    }

    /// `work`, whose computing counts as the operator's time.
    pub fn timed<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let (time, mut work) = (self.baseline.elapsed_compute().clone(), Box::pin(work));
        std::future::poll_fn(move |cx| add_own_time(&time, || work.as_mut().poll(cx)))
    }
}

/// `rows`, whose computing does not count as the time of the operator that reads them.
pub(crate) fn input(rows: Rows) -> Rows {
    timed_stream(Time::new(), rows)
}

fn timed_stream(time: Time, rows: Rows) -> Rows {
    around_polls(rows, move |rows, cx| {
        add_own_time(&time, || rows.poll_next_unpin(cx))
    })
}

/// Calls `work`, and adds to `time` what it took beyond the timed calls within it.
fn add_own_time<T>(time: &Time, work: impl FnOnce() -> T) -> T {
    let (earlier, started) = (NESTED.take(), Instant::now());
    let done = work();
    let elapsed = started.elapsed();
    time.add_duration(elapsed.saturating_sub(NESTED.replace(earlier + elapsed)));
    done
}

/// A stream that calls `poll` whenever it is polled.
pub(crate) fn around_polls(
    mut rows: Rows,
    mut poll: impl FnMut(&mut Rows, &mut Context<'_>) -> Poll<Option<Result<RecordBatch>>>
    + Send
    + 'static,
) -> Rows {
    let schema = rows.schema();
    let batches = futures::stream::poll_fn(move |cx| poll(&mut rows, cx));
    Box::pin(RecordBatchStreamAdapter::new(schema, batches))
}
