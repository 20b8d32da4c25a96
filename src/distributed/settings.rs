//! What the driver, the scheduler and the executors must agree on.

use ballista_core::config::BallistaConfig;
use datafusion::prelude::SessionConfig;

/// The most that protobuf allows. One message holds a plan, key sets included, for each of an executor's tasks.
pub(super) const MESSAGE_BYTES: usize = i32::MAX as usize;

/// The setting that carries the URL of the marker, a file that the driver has just written. An executor
/// that does not find it sees different storage at that URL, and what it wrote there would be lost.
pub(super) const MARKER: &str = ballista_core::config::BALLISTA_JOB_NAME;

/// The settings of each job, before the driver adds its own.
pub(super) fn session_config() -> SessionConfig {
    let config = crate::sql::session().config().take().unwrap_or_default();
    config
        .with_option_extension(BallistaConfig::default())
        .with_round_robin_repartition(false)
        .with_repartition_file_scans(false)
        .set_usize("ballista.scheduler.max_partitions_per_task", 1)
        .set_usize("ballista.client.grpc_max_message_size", MESSAGE_BYTES)
        .set_usize("ballista.client.io_retry_wait_time_ms", 500)
}
