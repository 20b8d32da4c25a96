//! Where plans run: in this process, or on a cluster. No other file of the library, but for
//! `lib.rs`, depends on the `cluster` feature.

use std::sync::Arc;

use datafusion::execution::SessionState;
use futures::future::BoxFuture;

use super::{Engine, Model, Outcome};
use crate::error::Result;
use crate::exec::{Offload, Workers};
use crate::storage::Meter;

/// By default, all plans run in process.
#[derive(Clone, Default)]
pub(super) struct Placement {
    #[cfg(feature = "cluster")]
    cluster: Option<crate::distributed::Cluster>,
    /// The workers of the run in progress.
    workers: Option<Arc<dyn Workers>>,
}

impl Placement {
    /// Without a cluster, `state` stays as it is.
    pub fn configure(&self, state: &mut SessionState) {
        #[cfg(feature = "cluster")]
        if self.cluster.is_some() {
            crate::distributed::record_recipes(state);
        }
        if let Some(workers) = &self.workers {
            Offload::to(workers.clone(), state);
        }
    }
}

impl Engine {
    /// Gives `work` this engine with workers for `model`, and cleans up after them.
    pub(super) fn with_workers<'a>(
        &self,
        model: &Model,
        meter: &Arc<Meter>,
        work: impl FnOnce(Self) -> BoxFuture<'a, Result<Outcome>> + Send + 'a,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let (mut engine, workers) = (self.clone(), self.workers(model, meter, false));
        Box::pin(async move {
            let workers = workers?;
            engine.placement.workers.clone_from(&workers);
            let outcome = work(engine).await;
            if let Some(workers) = workers {
                workers.finish().await;
            }
            outcome
        })
    }
}

#[cfg(feature = "cluster")]
impl Engine {
    /// Sends the large plans of models to `cluster`. Queries, statements outside a model, and audits stay in process.
    pub fn with_cluster(mut self, cluster: crate::distributed::Cluster) -> Self {
        self.placement.cluster = Some(cluster);
        self
    }

    /// Runs tasks as `executor`, until the process is told to stop. They have this engine's
    /// functions, stores and memory limit, and work on whichever lake their driver has.
    pub async fn run_executor(&self, executor: crate::distributed::Executor) -> Result<()> {
        let running = executor.run(self.state(), self.catalog.stores.clone());
        Box::pin(running).await
    }

    #[cfg(feature = "dbt")]
    pub(crate) fn with_cluster_at(self, url: &str, threshold: Option<u64>) -> Result<Self> {
        let cluster = crate::distributed::Cluster::new(url)?;
        Ok(self.with_cluster(match threshold {
            Some(bytes) => cluster.with_threshold(bytes),
            None => cluster,
        }))
    }

    /// The workers for one run of `model`. In a `dry` run they only note where its plans would go.
    pub(crate) fn workers(
        &self,
        model: &Model,
        meter: &Arc<Meter>,
        dry: bool,
    ) -> Result<Option<Arc<dyn Workers>>> {
        let Some(cluster) = self.placement.cluster.clone() else {
            return Ok(None);
        };
        let name = self.catalog.complete(&model.name.0)?;
        let (table, stores) = (self.catalog.location(&name)?, self.catalog.stores.clone());
        let driver = crate::distributed::Driver::new(cluster, &table, stores, meter.clone(), dry)?;
        Ok(Some(Arc::new(driver)))
    }
}

#[cfg(not(feature = "cluster"))]
impl Engine {
    #[cfg(feature = "dbt")]
    pub(crate) fn with_cluster_at(self, _: &str, _: Option<u64>) -> Result<Self> {
        Err(crate::Error::unsupported(
            "a cluster is named, and this build of accrete has no cluster support; install it with `--features cluster`, \
             or run in process with `--cluster none`",
        ))
    }

    pub(crate) fn workers(
        &self,
        _: &Model,
        _: &Arc<Meter>,
        _: bool,
    ) -> Result<Option<Arc<dyn Workers>>> {
        Ok(None)
    }
}
