//! Gives a run its workers, if the engine has a cluster.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::{Engine, Model, Outcome};
#[cfg(feature = "cluster")]
use crate::distributed::{Cluster, Executor, Run};
use crate::error::Result;
use crate::exec::Workers;
use crate::storage::Meter;

#[cfg(feature = "cluster")]
impl Engine {
    /// Sends the large plans of models to `cluster`. Queries, statements outside a model, and audits stay in process.
    pub fn with_cluster(mut self, cluster: Cluster) -> Self {
        self.cluster = Some(cluster);
        self
    }

    /// Does tasks as `executor`, until the process is told to stop. They have this engine's
    /// functions, stores and memory limit, and work on whichever lake their driver has.
    pub async fn run_executor(&self, executor: Executor) -> Result<()> {
        let running = executor.run(self.state(), self.catalog.stores.clone());
        Box::pin(running).await
    }

    /// The workers for one run of `model`. Those that are `dry` only note where its plans belong.
    pub(crate) fn workers(
        &self,
        model: &Model,
        meter: &Arc<Meter>,
        dry: bool,
    ) -> Result<Option<Arc<dyn Workers>>> {
        let Some(cluster) = self.cluster.clone() else {
            return Ok(None);
        };
        let table = self
            .catalog
            .location(&self.catalog.complete(&model.name.0)?)?;
        let run = Run::new(
            cluster,
            &table,
            self.catalog.stores.clone(),
            meter.clone(),
            dry,
        )?;
        Ok(Some(Arc::new(run)))
    }
}

impl Engine {
    #[cfg(not(feature = "cluster"))]
    pub(crate) fn workers(
        &self,
        _: &Model,
        _: &Arc<Meter>,
        _: bool,
    ) -> Result<Option<Arc<dyn Workers>>> {
        Ok(None)
    }

    /// Gives `work` this engine with workers for `model`, and clears up after them.
    pub(super) fn with_workers<'a>(
        &self,
        model: &Model,
        meter: &Arc<Meter>,
        work: impl FnOnce(Self) -> BoxFuture<'a, Result<Outcome>> + Send + 'a,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let (mut engine, workers) = (self.clone(), self.workers(model, meter, false));
        Box::pin(async move {
            let workers = workers?;
            engine.workers.clone_from(&workers);
            let outcome = work(engine).await;
            if let Some(workers) = workers {
                workers.finish().await;
            }
            outcome
        })
    }
}
