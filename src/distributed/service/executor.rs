//! An executor, which has the functions, stores and memory limit of the engine that runs it.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::terminate::sig_term;
use datafusion::execution::SessionState;
use tempfile::TempDir;

use super::runtime::OwnedRuntime;
use super::task::TaskEngine;
use crate::distributed::plan::Codec;
use crate::distributed::settings::{self, MESSAGE_BYTES};
use crate::distributed::{Cluster, Site};
use crate::error::{Error, Result};
use crate::exec::memory::disk::usual_spill_dir;
use crate::storage::Stores;

/// A Ballista executor for accrete's jobs, which [an engine runs](crate::Engine::run_executor).
///
/// It does whatever its scheduler sends, with the rights of its process, and gives the rows of its
/// shuffles to anyone who asks.
#[derive(Debug)]
pub struct Executor {
    cluster: Cluster,
    listener: Option<TcpListener>,
    address: SocketAddr,
    advertised: Option<String>,
    tasks: Option<NonZeroUsize>,
    work_dir: Option<PathBuf>,
}

impl Executor {
    /// An executor of `cluster` that listens on `address`. Port 0 takes any that is free.
    pub fn bind(address: SocketAddr, cluster: Cluster) -> Result<Self> {
        let (listener, address) = super::listen(address)?;
        Ok(Self {
            cluster,
            listener: Some(listener),
            address,
            advertised: None,
            tasks: None,
            work_dir: None,
        })
    }

    /// The host by which others reach it. By default that is the address it listens on or, if it
    /// listens on all, the one that the scheduler sees.
    pub fn with_advertised_host(self, host: impl Into<String>) -> Self {
        let advertised = Some(host.into());
        Self { advertised, ..self }
    }

    /// How many tasks it runs at once. By default one per core, and fewer under a low memory limit.
    pub fn with_tasks(self, tasks: NonZeroUsize) -> Self {
        let tasks = Some(tasks);
        Self { tasks, ..self }
    }

    /// Where its shuffles lie: `TMPDIR` by default, or else `/var/tmp`.
    pub fn with_work_dir(self, folder: impl Into<PathBuf>) -> Self {
        let work_dir = Some(folder.into());
        Self { work_dir, ..self }
    }

    /// Its host and port, as messages and [`Outcome::cluster_tasks`](crate::Outcome::cluster_tasks) give them.
    pub fn name(&self) -> String {
        let host = self.host().or_else(sysinfo::System::host_name);
        format!("{}:{}", host.unwrap_or_default(), self.address.port())
    }

    fn host(&self) -> Option<String> {
        let own = (!self.address.ip().is_unspecified()).then(|| self.bound_host());
        self.advertised.clone().or(own)
    }

    fn bound_host(&self) -> String {
        match self.address {
            SocketAddr::V4(address) => address.ip().to_string(),
            SocketAddr::V6(address) => format!("[{}]", address.ip()),
        }
    }

    pub(crate) async fn run(mut self, state: SessionState, stores: Stores) -> Result<()> {
        let (name, cluster) = (
            format!("the executor {}", self.name()),
            self.cluster.clone(),
        );
        let site = Arc::new(Site::new(&name, Arc::new(state), stores, Arc::default()));
        // Ballista binds the port itself, so it must be free again.
        self.listener = None;
        loop {
            let (work_dir, threads) = (self.new_work_dir()?, OwnedRuntime::new()?);
            let config = self.config(&site, work_dir.path())?;
            let health = config.health.clone();
            log::info!(
                "The executor {} waits for the scheduler at {cluster}",
                self.name()
            );
            let running = threads.spawn(start_executor_process(Arc::new(config)));
            let is_lost = async {
                // Ballista handles signals only once it has joined a scheduler.
                tokio::select! {
                    () = until(|| health.is_ready()) => {}
                    Ok(()) = tokio::signal::ctrl_c() => return false,
                    Ok(()) = sig_term() => return false,
                }
                log::info!("It has joined");
                until(|| !health.is_ready()).await;
                true
            };
            tokio::select! {
                ended = running => {
                    let stopped = |cause| Error::Cluster(format!("{name} has stopped: {cause}"));
                    return ended.map_err(Error::internal)?.map_err(stopped);
                }
                // A failed call may have carried tasks or results, and Ballista resends neither. So the
                // executor restarts under a new id, and the scheduler reassigns the old one's work.
                is_lost = is_lost => match is_lost {
                    true => log::warn!("the scheduler does not answer; running tasks are given up"),
                    false => return Ok(()),
                },
            }
            threads.stop().await;
        }
    }

    fn new_work_dir(&self) -> Result<TempDir> {
        let (parent, mut folder) = (
            self.work_dir.clone().unwrap_or_else(usual_spill_dir),
            tempfile::Builder::new(),
        );
        #[cfg(unix)]
        folder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        std::fs::create_dir_all(&parent)
            .and_then(|()| folder.prefix("accrete-executor-").tempdir_in(&parent))
            .map_err(|cause| {
                Error::file(
                    parent.display(),
                    format!("cannot keep shuffles here: {cause}"),
                )
            })
    }

    fn config(&self, site: &Arc<Site>, work_dir: &Path) -> Result<ExecutorProcessConfig> {
        let (runtime, cores) = (
            site.state.runtime_env().clone(),
            site.state.config().target_partitions(),
        );
        Ok(ExecutorProcessConfig {
            executor_id: format!("{} ({:08x})", self.name(), fastrand::u32(..)),
            bind_host: self.bound_host(),
            port: self.address.port(),
            // The scheduler calls this port to cancel tasks. The default may be another program's.
            grpc_port: self.address.port(),
            external_host: self.host(),
            scheduler_host: self.cluster.host.clone(),
            scheduler_port: self.cluster.port,
            // An executor may start before its scheduler.
            scheduler_connect_timeout_seconds: u16::MAX,
            task_scheduling_policy: TaskSchedulingPolicy::PullStaged,
            vcores: self.tasks.map_or(cores, usize::from),
            work_dir: Some(work_dir.to_string_lossy().into_owned()),
            // For the shuffles of jobs that a lost scheduler has forgotten.
            job_data_clean_up_interval_seconds: 3600,
            job_data_ttl_seconds: 24 * 3600,
            grpc_max_decoding_message_size: MESSAGE_BYTES as u32,
            grpc_max_encoding_message_size: MESSAGE_BYTES as u32,
            // Ballista adds no pool of its own, so all tasks share the engine's limit.
            memory_pool_size: Some(0),
            override_runtime_producer: Some(Arc::new(move |_| Ok(runtime.clone()))),
            override_config_producer: Some(Arc::new(settings::session_config)),
            override_physical_codec: Some(Arc::new(Codec(site.clone()))),
            override_execution_engine: Some(Arc::new(TaskEngine::new(self.name(), site.clone())?)),
            ..ExecutorProcessConfig::default()
        })
    }
}

/// Polls often enough to see a failed call, after which Ballista is not ready for 50 ms.
async fn until(test: impl Fn() -> bool) {
    while !test() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
