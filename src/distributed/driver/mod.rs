//! The driver's side: which plans of a run go to the cluster, and what is done with their results.

mod client;
mod job;
mod write;

use std::sync::Arc;

use bytesize::ByteSize;
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::plan::DraftPlan;
use super::wire::url;
use super::{Cluster, Site};
use crate::error::{Result, Warning};
use crate::exec::workers::{Job, Workers};
use crate::storage::{Location, Meter, Stores};

/// The number of tasks for a plan just above the threshold.
const MIN_TASKS: usize = 4;

/// The driver of one run of one model.
#[derive(Debug)]
pub(crate) struct Driver {
    cluster: Cluster,
    stores: Stores,
    meter: Arc<Meter>,
    /// The folder of its scratch files, whose names begin with `id`.
    folder: Location,
    id: String,
    /// For `explain`: it notes where plans would run, and takes none.
    is_dry: bool,
    /// Set once the first job is about to start.
    is_ready: OnceCell<()>,
    /// Where the highest-ranking plan so far runs, and why.
    verdict: Mutex<(Rank, String)>,
}

/// Whether the cluster takes a plan, and how many bytes it reads.
type Rank = (bool, u64);

impl Driver {
    pub fn new(
        cluster: Cluster,
        table: &Location,
        stores: Stores,
        meter: Arc<Meter>,
        is_dry: bool,
    ) -> Result<Self> {
        Ok(Self {
            cluster,
            stores,
            meter,
            folder: table.join("_accrete/scratch")?,
            id: uuid::Uuid::new_v4().to_string(),
            is_dry,
            is_ready: OnceCell::new(),
            verdict: Mutex::new(((false, 0), "in this process".into())),
        })
    }

    /// The URL prefix of its scratch files.
    fn prefix(&self) -> Result<String> {
        Ok(format!("{}/{}-", url(&self.folder)?, self.id))
    }

    /// The URL of the file that executors must find. It is written anew if a vacuum has taken it.
    async fn marker(&self) -> Result<String> {
        let file = self.folder.join(&format!("{}-marker", self.id))?;
        let url = url(&file)?;
        let ready = || client::await_executors(&self.cluster);
        self.is_ready.get_or_try_init(ready).await?;
        // Some stores limit how often one file is written.
        if file.store().head(file.path()).await.is_err() {
            file.store().put(file.path(), "".into()).await?;
        }
        Ok(url)
    }

    /// The plan, if it goes to the cluster, and the least number of tasks for it.
    async fn place(
        &self,
        plan: &LogicalPlan,
        site: Arc<Site>,
        is_write: bool,
        is_one_of_many: bool,
    ) -> Result<Option<(DraftPlan, usize)>> {
        let threshold = self.cluster.threshold;
        let is_large = |bytes| bytes >= threshold.max(1) || threshold == 0 && is_write;
        let is_worth = |bytes| is_large(bytes) || is_one_of_many && bytes > 0;
        let mut draft = DraftPlan::new(plan, site).await?;
        let all = draft.size.bytes;
        if is_worth(all) {
            draft = draft.divided()?;
        }
        let bytes = draft.size.bytes;
        let is_taken = is_worth(bytes) && (bytes > 0 || draft.obstacle.is_none());
        let least = if is_large(bytes) { MIN_TASKS } else { 1 };
        let shown = |bytes| ByteSize(bytes).display().si();
        let verdict = match (&draft.obstacle, is_taken) {
            (_, true) => format!(
                "on the cluster at {}, which decodes about {} in {} tasks",
                self.cluster,
                shown(bytes),
                draft.size.tasks(least),
            ),
            (Some(obstacle), _) => format!("in this process, since {obstacle}"),
            _ => format!(
                "in this process, since it decodes about {} of Parquet, and the cluster's threshold is {}",
                shown(bytes),
                shown(threshold),
            ),
        };
        if let Some(obstacle) = draft.obstacle.as_ref().filter(|_| is_worth(all - bytes)) {
            self.meter.warn(Warning::RanLocally(obstacle.to_string()));
        }
        let mut latest = self.verdict.lock();
        if (is_taken, all) >= latest.0 {
            *latest = ((is_taken, all), verdict);
        }
        Ok(is_taken.then_some((draft, least)))
    }
}

impl Workers for Driver {
    fn offer<'a>(
        self: Arc<Self>,
        state: &'a Arc<SessionState>,
        plan: &'a LogicalPlan,
        is_write: bool,
        is_one_of_many: bool,
    ) -> BoxFuture<'a, Result<Option<Box<dyn Job>>>> {
        Box::pin(async move {
            let (stores, meter) = (self.stores.clone(), self.meter.clone());
            let site = Arc::new(Site::new("the driver", state.clone(), stores, meter));
            let placed = self
                .place(plan, site.clone(), is_write, is_one_of_many)
                .await?;
            let job = placed
                .filter(|_| !self.is_dry)
                .map(|(draft, min_tasks)| job::ClusterJob {
                    driver: self.clone(),
                    site,
                    logical: plan.clone(),
                    draft,
                    min_tasks,
                });
            Ok(job.map(|job| Box::new(job) as _))
        })
    }

    fn verdict(&self) -> String {
        self.verdict.lock().1.clone()
    }

    /// Once the marker is deleted, a task that starts late writes nothing. A vacuum deletes any leftovers.
    fn finish(&self) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            if !self.is_ready.initialized() {
                return;
            }
            let (store, id) = (self.folder.store(), self.id.clone());
            let files = store
                .list(Some(self.folder.path()))
                .map_ok(|file| file.location);
            let own = files.try_filter(move |file| {
                std::future::ready(file.filename().is_some_and(|name| name.starts_with(&id)))
            });
            store.delete_stream(own.boxed()).count().await;
        })
    }
}
