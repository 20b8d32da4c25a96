//! The one place where a logical plan becomes a physical plan and runs.
//!
//! Each execution is timed as a phase of its run, has a `tracing` span, and is recorded for
//! `explain --analyze`. Its title says what the rows are for.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::compute::concat_batches;
use datafusion::execution::{SendableRecordBatchStream as Rows, SessionState, TaskContext};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream, execute_stream_partitioned};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use tracing::{Instrument, Span};

use super::profile::{Profiler, Recording};
use super::workers::Job;
use super::{Offload, share};
use crate::error::Result;
use crate::metrics::{OperatorMetrics, around_polls, input};
use crate::phase::{self, Phase, PhaseGuard};
use crate::task::try_join_spawned;

/// Optimizes `plan` and makes it physical, which prunes its scans.
pub(crate) fn physical_plan<'a>(
    state: &'a SessionState,
    plan: &'a LogicalPlan,
) -> BoxFuture<'a, Result<Arc<dyn ExecutionPlan>>> {
    let planning = async move { Ok(state.create_physical_plan(plan).await?) };
    Box::pin(Phase::Plan.time(Box::pin(planning)))
}

/// Runs `plan`, on the session's workers if they take it, and gives a stream for each partition.
pub(crate) async fn execute(
    state: &Arc<SessionState>,
    plan: &LogicalPlan,
    title: &'static str,
) -> Result<Vec<Rows>> {
    let plan = Runnable::new(state, plan).await;
    match plan.job(false).await? {
        Some(job) => Phase::Evaluate.time(job.rows()).await,
        None => plan.start(Phase::Evaluate, title).await?.partitions(),
    }
}

/// Like [`execute`], but gives all the rows in memory.
pub(super) fn collect_as<'a>(
    state: &'a Arc<SessionState>,
    plan: &'a LogicalPlan,
    title: &'static str,
) -> BoxFuture<'a, Result<RecordBatch>> {
    Box::pin(async move {
        let partitions = execute(state, plan, title).await?;
        let schema = partitions
            .first()
            .map_or_else(|| plan.schema().inner().clone(), |rows| rows.schema());
        let partitions = partitions
            .into_iter()
            .map(|rows| async { Ok(rows.try_collect::<Vec<_>>().await?) });
        let batches = try_join_spawned(Vec::from_iter(partitions)).await?;
        Ok(concat_batches(&schema, batches.iter().flatten())?)
    })
}

/// Runs `plan` in this process, as one stream.
pub(crate) async fn stream(
    state: &Arc<SessionState>,
    plan: &LogicalPlan,
    title: &'static str,
) -> Result<Rows> {
    let plan = Runnable::new(state, plan).await;
    plan.start(Phase::Evaluate, title).await?.stream()
}

/// Runs `plan` in this process, and gives all its rows in memory.
pub(crate) async fn collect(state: &Arc<SessionState>, plan: &LogicalPlan) -> Result<RecordBatch> {
    let rows = stream(state, plan, "query").await?;
    let batches: Vec<_> = rows.try_collect().await?;
    let planned = || plan.schema().inner().clone();
    let schema = batches.first().map_or_else(planned, RecordBatch::schema);
    Ok(concat_batches(&schema, &batches)?)
}

/// A logical plan whose shared subplans have been computed. No other can be started.
pub(crate) struct Runnable<'a> {
    state: &'a Arc<SessionState>,
    /// Its spools count against the memory limit while it lives.
    plan: Arc<LogicalPlan>,
}

impl<'a> Runnable<'a> {
    pub async fn new(state: &'a Arc<SessionState>, plan: &LogicalPlan) -> Self {
        let plan = Arc::new(share(state, plan).await);
        Self { state, plan }
    }

    pub fn plan(&self) -> &LogicalPlan {
        &self.plan
    }

    /// Its job, if the session has workers and they take it. `is_write` says that its rows become data files.
    pub async fn job(&self, is_write: bool) -> Result<Option<Box<dyn Job>>> {
        Offload::offer(self.state, &self.plan, is_write).await
    }

    /// Makes it physical, to run in this process.
    pub fn start(&self, phase: Phase, title: &'static str) -> BoxFuture<'_, Result<Execution>> {
        Box::pin(async move {
            let mut plan = physical_plan(self.state, &self.plan).await?;
            let mut recording = None;
            if let Some(profiler) = self.state.config().get_extension::<Profiler>() {
                let started = profiler.record(phase::qualified(title), plan)?;
                plan = started.plan.clone();
                recording = Some(started);
            }
            let phase = phase.start();
            phase.span.record("title", title);
            let progress = Progress {
                phase,
                rows: AtomicU64::new(0),
                recording,
                _spools: self.plan.clone(),
            };
            Ok(Execution {
                plan,
                context: self.state.task_ctx(),
                progress: Arc::new(progress),
            })
        })
    }
}

/// A physical plan that is about to run in this process.
pub(crate) struct Execution {
    pub plan: Arc<dyn ExecutionPlan>,
    context: Arc<TaskContext>,
    progress: Arc<Progress>,
}

/// Ends the execution's phase, span and recording when its last stream and its sink have ended.
struct Progress {
    phase: PhaseGuard,
    rows: AtomicU64,
    recording: Option<Recording>,
    _spools: Arc<LogicalPlan>,
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.phase.span.record("rows", *self.rows.get_mut());
    }
}

impl Execution {
    /// Gives the plan's partitions to `consume`, whose work is part of the execution. It shows as
    /// the operator `sink` on top of the plan, with `metrics`.
    pub async fn consume<'a, T>(
        self,
        sink: &'static str,
        metrics: &OperatorMetrics,
        consume: impl FnOnce(Vec<Rows>) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let progress = self.progress.clone();
        if let Some(recording) = &progress.recording {
            _ = recording.sink.set((sink, metrics.clone()));
        }
        let consuming = metrics.timed(consume(self.partitions()?));
        consuming.instrument(progress.span().clone()).await
    }

    /// A stream for each partition.
    fn partitions(self) -> Result<Vec<Rows>> {
        let partitions = execute_stream_partitioned(self.plan, self.context)?.into_iter();
        Ok(partitions.map(|it| self.progress.follow(it)).collect())
    }

    /// All partitions as one stream.
    pub fn stream(self) -> Result<Rows> {
        let rows = execute_stream(self.plan, self.context)?;
        Ok(self.progress.follow(rows))
    }
}

impl Progress {
    fn span(&self) -> &Span {
        &self.phase.span
    }

    /// `rows`, counted and polled within the span.
    fn follow(self: &Arc<Self>, rows: Rows) -> Rows {
        let mut running = Some(self.clone());
        around_polls(input(rows), move |rows, cx| {
            let Some(progress) = &running else {
                return Poll::Ready(None);
            };
            let next = progress.span().in_scope(|| rows.poll_next_unpin(cx));
            match &next {
                Poll::Ready(Some(Ok(batch))) => {
                    progress.rows.fetch_add(batch.num_rows() as u64, Relaxed);
                }
                // The reader may keep an ended stream for long.
                Poll::Ready(None) => running = None,
                _ => {}
            }
            next
        })
    }
}
