//! What an executor does around each task: it decodes the steps, checks that the task may run, and reports metrics.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_core::utils::collect_plan_metrics;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use datafusion::error::{DataFusionError, Result as DfResult};
use datafusion::execution::TaskContext;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::prelude::SessionConfig;
use futures::future::BoxFuture;
use object_store::ObjectStoreExt;
use tokio::runtime::Handle;

use super::runtime::OwnedRuntime;
use crate::distributed::Site;
use crate::distributed::failure::Failure;
use crate::distributed::peers::ClientPool;
use crate::distributed::plan::{Plan, StepExec};
use crate::distributed::settings::MARKER;
use crate::distributed::wire::counters;
use crate::error::{Error, Result, query_message};
use crate::exec::operators::UseOwnOperators;

pub(super) struct TaskEngine {
    executor: String,
    site: Arc<Site>,
    ballista: DefaultExecutionEngine,
    /// Separate from the runtime that sends heartbeats, which busy tasks would delay.
    threads: OwnedRuntime,
}

impl TaskEngine {
    pub fn new(executor: String, site: Arc<Site>) -> Result<Self> {
        Ok(Self {
            executor,
            site,
            ballista: DefaultExecutionEngine::with_client_pool(Arc::new(ClientPool::default())),
            threads: OwnedRuntime::new()?,
        })
    }
}

impl ExecutionEngine for TaskEngine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Plan,
        work_dir: &str,
        config: &SessionConfig,
    ) -> DfResult<Arc<dyn QueryStageExecutor>> {
        let site = Arc::new(self.site.for_task(partitions.first().copied().unwrap_or(0)));
        let metric_sets = collect_plan_metrics(plan.as_ref()).len();
        let plan = StepExec::open(plan, &site)
            .and_then(|it| UseOwnOperators.optimize(it, config.options()));
        let plan = plan.map_err(|error| logged(failure(&site, &error)))?;
        let ballista = &self.ballista;
        Ok(Arc::new(Task {
            inner: ballista
                .create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)?,
            executor: self.executor.clone(),
            site,
            threads: Handle::clone(&self.threads),
            metric_sets,
        }))
    }
}

#[derive(Debug, Clone)]
struct Task {
    inner: Arc<dyn QueryStageExecutor>,
    executor: String,
    site: Arc<Site>,
    threads: Handle,
    /// How many the scheduler expects, whose copy of the plan still has its steps encoded.
    metric_sets: usize,
}

impl Task {
    fn run(
        self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> BoxFuture<'static, Result<Vec<ShuffleWritePartition>, Failure>> {
        Box::pin(async move {
            refuse_second_attempt(&context)?;
            self.find_marker(&context).await?;
            let written = self.inner.execute_query_stage(task, context).await;
            written.map_err(|error| failure(&self.site, &error))
        })
    }

    async fn find_marker(&self, context: &TaskContext) -> Result<(), Failure> {
        let settings = context.session_config().ballista_config();
        let marker = settings.settings().get(MARKER).map_or("", String::as_str);
        let cause = match self.site.locate(marker) {
            Ok(file) => match file.store().head(file.path()).await {
                Ok(_) => return Ok(()),
                Err(object_store::Error::NotFound { .. }) => {
                    "it does not find a file that the driver has just written there".to_owned()
                }
                Err(cause) => cause.to_string(),
            },
            Err(cause) => cause.to_string(),
        };
        let table = marker.split("/_accrete/").next().unwrap_or_default();
        Err(Failure::Refused(format!(
            "{} cannot reach the lake at {table}: {cause}; keep the lake on an object store or on a disk that every machine \
             mounts at the same path, and give each executor its own credentials",
            self.site.name
        )))
    }
}

/// Ballista replaces a lost part of a finished stage by running its task again. With `random()`, a
/// `limit` or a tie in a window, that task gives other rows, and a later stage that has read some of
/// each run would double or lose some. So the whole job starts again.
fn refuse_second_attempt(context: &TaskContext) -> Result<(), Failure> {
    // Ballista gives a task its stage's attempt nowhere but in its id, `TID job/stage.attempt/task.attempt`.
    // If that form changes, every task is refused.
    let id = context.task_id().unwrap_or_default();
    match id
        .split('/')
        .nth(1)
        .is_some_and(|stage| stage.ends_with(".0"))
    {
        true => Ok(()),
        false => Err(Failure::Interrupted(
            "an executor was lost with rows that a later stage needs".into(),
        )),
    }
}

fn logged(failure: Failure) -> Failure {
    log::warn!("a task has failed: {}", Error::from(failure.clone()));
    failure
}

fn failure(site: &Site, error: &DataFusionError) -> Failure {
    let first: &(dyn std::error::Error + 'static) = error;
    let causes = || std::iter::successors(Some(first), |cause| cause.source());
    match causes().find_map(|cause| cause.downcast_ref()) {
        // Ballista's errors do not implement `source`.
        Some(BallistaError::DataFusionError(inner)) => failure(site, inner),
        Some(cause @ BallistaError::FetchFailed(..)) => Failure::Interrupted(format!(
            "{} cannot fetch rows from another: {cause}",
            site.name
        )),
        Some(cause) => Failure::Refused(format!("on {}: {cause}", site.name)),
        None => match causes().find_map(|cause| cause.downcast_ref::<Error>()) {
            Some(ours) => Failure::at(&site.name, ours.clone()),
            None => {
                let message = query_message(error);
                Failure::within(&message).unwrap_or(match error.find_root() {
                    DataFusionError::NotImplemented(_) => Failure::Unsupported(message),
                    DataFusionError::Internal(_) => Failure::Internal(message),
                    _ => Failure::Query(message),
                })
            }
        },
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl QueryStageExecutor for Task {
    async fn execute_query_stage(
        &self,
        task: usize,
        context: Arc<TaskContext>,
    ) -> DfResult<Vec<ShuffleWritePartition>> {
        let done = self.threads.spawn(self.clone().run(task, context)).await;
        let done =
            done.unwrap_or_else(|panic| Err(Failure::at(&self.site.name, Error::internal(panic))));
        Ok(done.map_err(logged)?)
    }

    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        let own = ExecutionPlanMetricsSet::new();
        for (name, value) in counters::of_task(&self.site.meter, &self.executor) {
            MetricBuilder::new(&own)
                .counter(name, 0)
                .add(value as usize);
        }
        let mut sets = vec![own.clone_inner()];
        sets.resize_with(self.metric_sets, MetricsSet::new);
        sets
    }
}
