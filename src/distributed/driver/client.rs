//! Runs one job through Ballista's own client calls, and starts it again if an executor is lost.
//!
//! Ballista's ready-made client hides the job id, which we need to fetch metrics and to cancel.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::operator_metric::Metric;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobMetricsParams, KeyValuePair,
    PartitionLocation,
};
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_endpoint};
use ballista_core::version::insert_version_header;
use datafusion::execution::SendableRecordBatchStream as Rows;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use tonic::transport::Channel;

use crate::distributed::failure::Failure;
use crate::distributed::plan::{Plan, to_bytes};
use crate::distributed::settings::{MARKER, MESSAGE_BYTES};
use crate::distributed::wire::counters;
use crate::distributed::{Cluster, Site, peers};
use crate::error::{Error, Result};
use crate::exec::memory::{Budget, stream_of};

const ATTEMPTS: usize = 3;
const CONCURRENT_FETCHES: usize = 16;
/// How long a scheduler may be silent, or without executors at the start of a run.
const TIMEOUT: Duration = Duration::from_secs(10);

type Client = SchedulerGrpcClient<Channel>;

/// The rows of each partition of `plan`, in order.
pub(super) async fn run(
    cluster: &Cluster,
    plan: Plan,
    marker: &str,
    site: &Arc<Site>,
) -> Result<Vec<Rows>> {
    // The plan holds the files that its tasks read, and must stay until they have.
    let (bytes, mut attempts) = (to_bytes(plan.clone(), site)?, 0);
    let partitions = plan.properties().partitioning.partition_count();
    loop {
        attempts += 1;
        let mut job = JobHandle::connect(cluster).await?;
        match job.run(bytes.clone(), partitions, marker, site).await {
            Err(Failure::Interrupted(_)) if attempts < ATTEMPTS => {}
            Err(Failure::Interrupted(cause)) => {
                return Err(Error::Cluster(format!(
                    "the cluster at {cluster} lost rows on each of {ATTEMPTS} attempts, and nothing of them is committed: {cause}; \
                     check that executors stay up, and that they and this machine can reach each one's port"
                )));
            }
            done => return Ok(done?),
        }
    }
}

/// A job would wait for ever on a scheduler that has no executor.
pub(super) async fn await_executors(cluster: &Cluster) -> Result<()> {
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_built_in_root_certs(false);
    let http = http
        .redirect(reqwest::redirect::Policy::none())
        .timeout(TIMEOUT)
        .build();
    let (http, pause) = (http.map_err(Error::internal)?, TIMEOUT / 50);
    for _ in 0..50 {
        let answer = http.get(format!("{cluster}/readyz")).send().await;
        match answer
            .map_err(|cause| unreachable(cluster, &cause))?
            .status()
        {
            reqwest::StatusCode::SERVICE_UNAVAILABLE => tokio::time::sleep(pause).await,
            _ => return Ok(()),
        }
    }
    Err(Error::Cluster(format!(
        "the scheduler at {cluster} has no executor; start one with `accrete executor --cluster {cluster}`"
    )))
}

fn unreachable(cluster: &Cluster, cause: &dyn std::error::Error) -> Error {
    let root = std::iter::successors(Some(cause), |cause| cause.source()).last();
    Error::Cluster(format!(
        "cannot reach the scheduler at {cluster}: {}; start it with `accrete scheduler`, or run without Engine::with_cluster",
        root.unwrap_or(cause)
    ))
}

/// A job, which is cancelled if it is dropped while it runs.
struct JobHandle<'a> {
    cluster: &'a Cluster,
    client: Client,
    running: Option<String>,
}

impl<'a> JobHandle<'a> {
    async fn connect(cluster: &'a Cluster) -> Result<Self> {
        let config = GrpcClientConfig {
            connect_timeout_seconds: TIMEOUT.as_secs(),
            http2_keepalive_interval_seconds: TIMEOUT.as_secs(),
            timeout_seconds: 120,
            ..GrpcClientConfig::default()
        };
        let fail = |cause| unreachable(cluster, &cause);
        let endpoint = create_grpc_client_endpoint(cluster.to_string(), Some(&config));
        let client = Client::new(endpoint.map_err(fail)?.connect().await.map_err(fail)?)
            .max_encoding_message_size(MESSAGE_BYTES)
            .max_decoding_message_size(MESSAGE_BYTES);
        Ok(Self {
            cluster,
            client,
            running: None,
        })
    }

    async fn run(
        &mut self,
        plan: Vec<u8>,
        partitions: usize,
        marker: &str,
        site: &Site,
    ) -> Result<Vec<Rows>, Failure> {
        let (job_id, locations) = self.execute(plan, marker).await?;
        let budget = Budget::new(site.state.runtime_env());
        let fetches = latest_attempts(locations, partitions)?.into_iter();
        let fetches = fetches
            .map(|location| fetch(location, &budget))
            .collect_vec();
        let rows = futures::stream::iter(fetches).buffered(CONCURRENT_FETCHES);
        let rows = rows.try_collect().await;
        // Errors below are ignored: the rows are valid without metrics, and the scheduler cleans up later.
        let asked = GetJobMetricsParams {
            job_id: job_id.clone(),
        };
        let stages = self.client.get_job_metrics(asked).await.into_iter();
        let operators = stages
            .flat_map(|it| it.into_inner().stages)
            .flat_map(|it| it.operators);
        for metric in operators.flat_map(|it| it.metrics) {
            if let Some(Metric::Count(count)) = metric.metric {
                counters::add(&site.meter, &count.name, count.value);
            }
        }
        let all = CleanJobDataParams {
            job_id,
            remove_stage_ids: Vec::new(),
        };
        _ = self.client.clean_job_data(all).await;
        rows
    }

    async fn execute(
        &mut self,
        plan: Vec<u8>,
        marker: &str,
    ) -> Result<(String, Vec<PartitionLocation>), Failure> {
        let cluster = self.cluster;
        let id = uuid::Uuid::new_v4().to_string();
        let mut request = tonic::Request::new(ExecuteQueryParams {
            query: Some(Query::PhysicalPlan(plan)),
            settings: vec![KeyValuePair {
                key: MARKER.into(),
                value: Some(marker.into()),
            }],
            session_id: id.clone(),
            operation_id: id,
        });
        insert_version_header(request.metadata_mut());
        let lost = || {
            Failure::Refused(format!(
                "the scheduler at {cluster} was lost while a job ran, and nothing of that job is committed; \
                 start the scheduler and run the model again"
            ))
        };
        let refused = |text: &str, what: &str| {
            let plain = || Failure::Refused(format!("the scheduler at {cluster} {what}: {text}"));
            Failure::within(text).unwrap_or_else(plain)
        };
        let mut statuses = match self.client.execute_query_push(request).await {
            Ok(statuses) => statuses.into_inner(),
            // A transport error has a source. A status that the scheduler sent has none.
            Err(status) if std::error::Error::source(&status).is_some() => return Err(lost()),
            Err(status) => {
                let what =
                    "does not take the job, so it may not be `accrete scheduler` of this version";
                return Err(refused(status.message(), what));
            }
        };
        loop {
            let next = statuses.message().await.ok().flatten().ok_or_else(lost)?;
            let Some(job) = next.status else { continue };
            self.running = None;
            match job.status {
                Some(Status::Successful(done)) => return Ok((job.job_id, done.partition_location)),
                Some(Status::Failed(failed)) => {
                    return Err(refused(&failed.error, "gave the job up"));
                }
                _ => self.running = Some(job.job_id),
            }
        }
    }
}

impl Drop for JobHandle<'_> {
    fn drop(&mut self) {
        if let (Some(job_id), Ok(runtime)) =
            (self.running.take(), tokio::runtime::Handle::try_current())
        {
            let mut client = self.client.clone();
            runtime.spawn(async move { client.cancel_job(CancelJobParams { job_id }).await });
        }
    }
}

/// The output of the latest attempt at each partition, in order. Ballista also lists the output of
/// a lost executor, although it has run those tasks again.
fn latest_attempts(
    all: Vec<PartitionLocation>,
    partitions: usize,
) -> Result<Vec<PartitionLocation>> {
    let partition = |it: &PartitionLocation| it.partition_id.as_ref().map(|id| id.partition_id);
    // `map_partition_id` holds the task's id, which rises with each attempt.
    let all = all
        .into_iter()
        .sorted_by_key(|it| (partition(it), Reverse(it.map_partition_id)));
    let last = all
        .dedup_by(|a, b| partition(a) == partition(b))
        .collect_vec();
    match last
        .iter()
        .map(partition)
        .eq((0..partitions as u32).map(Some))
    {
        true => Ok(last),
        false => Err(Error::Cluster(format!(
            "the scheduler reports {} of a job's {partitions} parts, and nothing of the job is committed",
            last.len()
        ))),
    }
}

/// Buffers a whole partition, so that no row is consumed from a job that may yet start again.
async fn fetch(location: PartitionLocation, budget: &Budget) -> Result<Rows, Failure> {
    let (layout, file) = (location.layout(), location.file_id);
    let executor = location.executor_meta.unwrap_or_default();
    let partition = location.partition_id.unwrap_or_default().into();
    let (host, port) = (&executor.host, executor.port as u16);
    let lost = |cause: &dyn std::fmt::Display| {
        Failure::Interrupted(format!(
            "cannot fetch results from the executor {host}:{port}: {cause}"
        ))
    };
    let fetching = async {
        let mut client = peers::connect(host, port).await?;
        client
            .fetch_partition(&executor.id, &partition, file, layout, false)
            .await
    };
    let rows = fetching.await.map_err(|cause| lost(&cause))?;
    let (held, spilled) = budget
        .keep(rows)
        .await
        .map_err(|error| match Error::from(error) {
            own @ Error::File { .. } => own.into(),
            other => lost(&other),
        })?;
    let rest = futures::stream::iter(spilled.map(|rest| rest.read())).flatten();
    let rest = stream_of(held.schema.clone(), rest);
    Ok(held.followed_by(rest))
}
