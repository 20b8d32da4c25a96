//! Other machines, to which a plan goes if it is large. Without any, every plan runs in process.

use std::fmt::Debug;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;

use crate::error::Result;
use crate::table::NewFile;
use crate::write::{Fill, Writer};

/// The jobs that are given at a time, where each is too small to keep the workers busy.
pub(crate) const JOBS_AT_ONCE: usize = 32;

/// The workers of one run of a model.
pub(crate) trait Workers: Debug + Send + Sync {
    /// `None` if `plan` is to run in process. Nothing runs before the job is told to.
    fn offer<'a>(
        self: Arc<Self>,
        state: &'a Arc<SessionState>,
        plan: &'a LogicalPlan,
        terms: Terms,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Job>>>>;

    /// Where the plans that were offered so far belong, and why.
    fn verdict(&self) -> String;

    /// Deletes what its jobs have kept.
    fn finish(&self) -> BoxFuture<'_, ()>;
}

#[derive(Debug, Clone, Copy, Default)]
#[cfg_attr(not(feature = "cluster"), expect(dead_code))]
pub(crate) struct Terms {
    /// Whether the plan's rows become data files.
    pub is_write: bool,
    /// Whether the plan is one of many that are large together.
    pub is_one_of_many: bool,
}

/// A plan that the workers will take.
pub(crate) trait Job: Send {
    /// Brings the rows here.
    fn rows(self: Box<Self>) -> BoxFuture<'static, Result<Vec<SendableRecordBatchStream>>>;

    /// Leaves the rows where workers can read them again, as `schema`. Those that fail `condition`
    /// are left out and counted on the meter.
    fn keep(
        self: Box<Self>,
        schema: SchemaRef,
        condition: Option<PhysicalExprRef>,
    ) -> BoxFuture<'static, Result<Kept>>;

    /// Writes the rows as data files of `writer`'s table.
    fn write(self: Box<Self>, writer: &Writer, fill: Fill) -> BoxFuture<'_, Result<Vec<NewFile>>>;
}

/// Rows that workers have computed, and that no process holds.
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
        let terms = Terms {
            is_write,
            is_one_of_many: own.is_one_of_many,
        };
        own.workers.clone().offer(state, plan, terms).await
    }

    /// A session whose workers take each part of `whole`, however small, if they would take it all.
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
