//! The scheduler, which reads no table and runs no function.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_scheduler::cluster::{BallistaCluster, ClusterStateEvent};
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion::common::runtime::SpawnedTask;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use futures::StreamExt;

use crate::distributed::Site;
use crate::distributed::plan::Codec;
use crate::distributed::settings::{self, MESSAGE_BYTES};
use crate::error::{Error, Result};
use crate::storage::Stores;

const MIN_TIMEOUT: Duration = Duration::from_secs(7);

/// A Ballista scheduler for accrete's jobs. It authenticates no one, and encrypts nothing.
#[derive(Debug)]
pub struct Scheduler {
    listener: TcpListener,
    address: SocketAddr,
    executor_timeout: Duration,
}

impl Scheduler {
    /// Listens on `address`. Port 0 takes any that is free.
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let (listener, address) = super::listen(address)?;
        Ok(Self {
            listener,
            address,
            executor_timeout: Duration::from_secs(30),
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// How long an executor may be silent before its tasks go to others: 30 seconds by default, and at least 7.
    pub fn with_executor_timeout(self, executor_timeout: Duration) -> Result<Self> {
        if executor_timeout < MIN_TIMEOUT {
            return Err(Error::Config(
                "the executor timeout must be at least 7s, since a busy executor reports only every 5s".into(),
            ));
        }
        Ok(Self {
            executor_timeout,
            ..self
        })
    }

    /// Serves drivers and executors for as long as the process lives.
    pub async fn run(self) -> Result<()> {
        let (name, state) = ("the scheduler", Arc::new(crate::sql::session().build()));
        let site = Site::new(name, state, Stores::default(), Arc::default());
        let config = SchedulerConfig {
            bind_host: self.address.ip().to_string(),
            bind_port: self.address.port(),
            // With push scheduling, an executor that refuses a task is dropped and its error is lost.
            scheduling_policy: TaskSchedulingPolicy::PullStaged,
            executor_timeout_seconds: self.executor_timeout.as_secs(),
            no_executors_grace_period_seconds: self.executor_timeout.as_secs(),
            expire_dead_executor_interval_seconds: 1,
            finished_job_state_clean_up_interval_seconds: 300,
            grpc_server_max_decoding_message_size: MESSAGE_BYTES as u32,
            grpc_server_max_encoding_message_size: MESSAGE_BYTES as u32,
            override_config_producer: Some(Arc::new(settings::session_config)),
            override_physical_codec: Some(Arc::new(Codec(Arc::new(site)))),
            ..SchedulerConfig::default()
        };
        let serving = async {
            let cluster = BallistaCluster::new_from_config(&config).await?;
            let changes = cluster.cluster_state().cluster_state_events().await?;
            let _telling = SpawnedTask::spawn(changes.for_each(|change| async move {
                match change {
                    ClusterStateEvent::RegisteredExecutor { executor_id } => {
                        log::info!("The executor {executor_id} has joined");
                    }
                    ClusterStateEvent::RemovedExecutor { executor_id } => {
                        log::info!("The executor {executor_id} is gone");
                    }
                }
            }));
            let scheduler =
                create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config));
            self.listener.set_nonblocking(true)?;
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            start_grpc_service_with_listener(listener, scheduler.await?).await
        };
        let stopped = |cause| Error::Cluster(format!("the scheduler has stopped: {cause}"));
        serving.await.map_err(stopped)
    }
}
