//! One memory limit for all work: the pool that enforces it, and the spill files behind it.

pub(crate) mod budget;
pub(crate) mod disk;
mod pool;
mod spill;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::memory_pool::MemoryPool;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use sysinfo::{MemoryRefreshKind, System};

pub(crate) use budget::{Budget, BufferedRows, logical_size, stream_of};
pub(in crate::exec) use spill::SpillWriter;
pub(crate) use spill::SpilledRows;

use crate::error::{Error, Result};
use disk::Disk;
use pool::Pool;

/// Untracked memory may add 50% to the limit, which makes 90% of the machine.
const DEFAULT_PERCENT: f64 = 60.0;
const LEAST_BYTES: u64 = 1_000_000;
/// Each partition of a plan holds row groups of its own, as it reads and as it writes.
const PARTITION_BYTES: usize = 256 << 20;

static OF_PROCESS: OnceLock<Memory> = OnceLock::new();

/// An amount of memory, parsed from a size such as `4GB` or `512MiB`, or from a share such as `80%`
/// of the machine's memory. In a container, that is the container's.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MemoryLimit(usize);

impl MemoryLimit {
    /// The limit in bytes.
    pub fn bytes(self) -> usize {
        self.0
    }

    fn share(percent: f64) -> Self {
        let mut system = System::new();
        system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
        let total = match system.total_memory() {
            // The system does not say.
            0 => 4 << 30,
            machine => (system.cgroup_limits()).map_or(machine, |group| group.total_memory),
        };
        Self(((total as f64 * percent / 100.0) as usize).max(LEAST_BYTES as usize))
    }
}

/// 60% of the machine's or container's memory.
impl Default for MemoryLimit {
    fn default() -> Self {
        Self::share(DEFAULT_PERCENT)
    }
}

impl FromStr for MemoryLimit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let limit = match text.trim().strip_suffix('%') {
            Some(percent) => (percent.trim().parse().ok())
                .filter(|percent| *percent > 0.0 && *percent <= 100.0)
                .map(Self::share),
            None => (text.trim().parse().ok())
                .filter(|size: &ByteSize| size.0 >= LEAST_BYTES)
                .map(|size| Self(size.0.min(isize::MAX as u64) as usize)),
        };
        limit.ok_or_else(|| {
            Error::Config(format!(
                "\"{text}\" is no memory limit; give a size of at least 1MB, such as 4GB or 512MiB, or a share such as 80%"
            ))
        })
    }
}

/// A memory limit, and the folder for rows that do not fit. Clones share both, so the limit holds
/// for all their work together.
///
/// Engines use [the process's](Self::of_process) unless they are [given one](crate::Engine::with_memory).
///
/// ```
/// # fn main() -> accrete::Result<()> {
/// let memory = accrete::Memory::new("2GB".parse()?);
/// let engine = accrete::Engine::open("lake")?.with_memory(&memory);
/// assert_eq!(memory.bytes_spilled(), 0);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Memory {
    pool: Arc<Pool>,
    disk: Arc<Disk>,
}

impl Memory {
    /// Spills to `TMPDIR` if that is set, and else to `/var/tmp`, since `/tmp` is often in memory.
    pub fn new(limit: MemoryLimit) -> Self {
        Self {
            pool: Arc::new(Pool::new(limit.0)),
            disk: Arc::new(Disk::new(None)),
        }
    }

    /// Spills to `folder`, which is created when it is first needed.
    pub fn with_spill_dir(self, folder: impl Into<PathBuf>) -> Self {
        let disk = Arc::new(Disk::new(Some(folder.into())));
        Self { disk, ..self }
    }

    /// The one that all engines share by default.
    pub fn of_process() -> &'static Self {
        OF_PROCESS.get_or_init(|| Self::new(MemoryLimit::default()))
    }

    /// Makes this [the process's](Self::of_process). Call it before any engine or project is opened.
    pub fn install(self) -> Result<()> {
        OF_PROCESS.set(self).map_err(|_| {
            Error::Config("the process's memory limit is already in use; set it before opening an engine, or call Engine::with_memory".into())
        })
    }

    /// The limit.
    pub fn limit(&self) -> MemoryLimit {
        MemoryLimit(self.pool.limit)
    }

    /// Bytes that running work counts against the limit now.
    pub fn bytes_held(&self) -> usize {
        self.pool.reserved()
    }

    /// Bytes written to the spill folder so far.
    pub fn bytes_spilled(&self) -> u64 {
        self.disk.bytes_written()
    }

    /// Bytes that the spill folder holds now.
    pub fn bytes_on_disk(&self) -> u64 {
        self.disk.bytes_held()
    }

    /// `session`, with its plans held to this limit.
    pub(crate) fn configure_session(
        &self,
        mut session: SessionStateBuilder,
    ) -> SessionStateBuilder {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let config = session.config().get_or_insert_default();
        config.options_mut().execution.target_partitions =
            (self.pool.limit / PARTITION_BYTES).max(2).min(cores);
        session.with_runtime_env(self.runtime())
    }

    #[expect(clippy::expect_used, reason = "only making folders can fail")]
    fn runtime(&self) -> Arc<RuntimeEnv> {
        let disk = DiskManagerBuilder::default()
            .with_temp_file_factory(Arc::new(disk::SpillFileFactory(self.disk.clone())));
        RuntimeEnvBuilder::new()
            .with_memory_pool(self.pool.clone())
            .with_disk_manager_builder(disk)
            .build_arc()
            .expect("a runtime with no folders of its own")
    }
}
