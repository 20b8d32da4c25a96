//! The seam to a cluster: traits by which large plans are offered to other machines.
//!
//! `distributed` implements them. A session without [`Workers`] runs every plan in process.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;

use crate::error::Result;
use crate::table::{Layout, NewFile, Staged, WriteHints};

/// How many jobs run concurrently when each is too small to keep the workers busy.
pub(crate) const JOBS_AT_ONCE: usize = 32;

/// The workers of one run of a model.
pub(crate) trait Workers: Debug + Send + Sync {
    /// `None` if `plan` is to run in process. The job does not start until it is awaited.
    ///
    /// `is_write` says that its rows become data files, and `is_one_of_many` that it belongs to
    /// a set of plans that is large as a whole.
    fn offer<'a>(
        self: Arc<Self>,
        state: &'a Arc<SessionState>,
        plan: &'a LogicalPlan,
        is_write: bool,
        is_one_of_many: bool,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Job>>>>;

    /// For `explain`: where the largest plan offered so far runs, and why.
    fn verdict(&self) -> String;

    /// Deletes the scratch files of the run's jobs.
    fn finish(&self) -> BoxFuture<'_, ()>;
}

/// A plan that the workers will take.
pub(crate) trait Job: Send {
    /// Fetches the rows into this process.
    fn rows(self: Box<Self>) -> BoxFuture<'static, Result<Vec<SendableRecordBatchStream>>>;

    /// Stores the rows, cast to `schema`, where workers can read them again. Those that fail
    /// `condition` are left out and counted on the meter.
    fn keep(
        self: Box<Self>,
        schema: SchemaRef,
        condition: Option<PhysicalExprRef>,
    ) -> BoxFuture<'static, Result<Kept>>;

    /// Writes the rows as data files for `staged`.
    fn write(
        self: Box<Self>,
        staged: Arc<Staged>,
        layout: Arc<Layout>,
        hints: WriteHints,
    ) -> BoxFuture<'static, Result<Vec<NewFile>>>;
}

/// Rows that workers have stored in scratch files.
#[derive(Debug, Clone)]
pub(crate) struct Kept {
    pub table: Arc<dyn TableProvider>,
    pub rows: usize,
}

/// A session's workers, which its config holds as an extension.
#[derive(Debug, Clone)]
pub(crate) struct Offload {
    workers: Arc<dyn Workers>,
    is_one_of_many: bool,
}

impl Offload {
    pub fn to(workers: Arc<dyn Workers>, state: &mut SessionState) {
        state.config_mut().set_extension(Arc::new(Self {
            workers,
            is_one_of_many: false,
        }));
    }

    pub fn of(state: &SessionState) -> Option<Arc<Self>> {
        state.config().get_extension()
    }

    /// The job for `plan`, if the session has workers and they take it.
    pub async fn job(
        state: &Arc<SessionState>,
        plan: &LogicalPlan,
    ) -> Result<Option<Box<dyn Job>>> {
        Self::offer(state, plan, false).await
    }

    pub async fn offer(
        state: &Arc<SessionState>,
        plan: &LogicalPlan,
        is_write: bool,
    ) -> Result<Option<Box<dyn Job>>> {
        let Some(own) = Self::of(state) else {
            return Ok(None);
        };
        let workers = own.workers.clone();
        (workers.offer(state, plan, is_write, own.is_one_of_many)).await
    }

    /// If `whole` is large enough for the workers, a session in which they take every plan, however
    /// small. The batches of a backfill run so.
    pub async fn spreading(
        state: &Arc<SessionState>,
        whole: &LogicalPlan,
    ) -> Result<Arc<SessionState>> {
        let mut state = state.clone();
        if let Some(own) = Self::of(&state)
            && Self::job(&state, whole).await?.is_some()
        {
            let config = Arc::make_mut(&mut state).config_mut();
            config.set_extension(Arc::new(Self {
                workers: own.workers.clone(),
                is_one_of_many: true,
            }));
        }
        Ok(state)
    }

    pub fn is_spreading(state: &SessionState) -> bool {
        Self::of(state).is_some_and(|own| own.is_one_of_many)
    }
}
