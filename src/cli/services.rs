//! `accrete scheduler` and `accrete executor`.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;

use super::{Failure, Session};

#[derive(Args)]
pub(super) struct SchedulerArgs {
    /// The address to listen on. Whoever reaches it can run anything on the executors
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind: IpAddr,
    /// The port, or 0 for any that is free
    #[arg(long, default_value = "50050")]
    port: u16,
    /// How long an executor may be silent before its tasks go to others; at least 7s
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = humantime::parse_duration)]
    executor_timeout: Duration,
}

#[derive(Args)]
pub(super) struct ExecutorArgs {
    /// The address to listen on. Whoever reaches it can read the rows of running jobs
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind: IpAddr,
    /// The port, or 0 for any that is free
    #[arg(long, default_value = "50051")]
    port: u16,
    /// The name by which the driver and other executors reach this one [default: its address]
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// How many tasks run at once [default: one per core]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroUsize>,
    /// The folder for shuffle files [default: TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    work_dir: Option<std::path::PathBuf>,
}

#[cfg(feature = "cluster")]
pub(super) use running::{executor, scheduler};

#[cfg(not(feature = "cluster"))]
pub(super) use {lacking as executor, lacking as scheduler};

#[cfg(not(feature = "cluster"))]
pub(super) async fn lacking<T>(_: &Session, _: T) -> Result<(), Failure> {
    Err(Failure::invocation(
        "this build of accrete has no cluster support; install it with `--features cluster`",
    ))
}

#[cfg(feature = "cluster")]
mod running {
    use accrete::Project;
    use accrete::cluster::{Cluster, Executor, Scheduler};

    use super::super::globals::Level;
    use super::super::log::Logger;
    use super::*;

    pub async fn scheduler(session: &Session, args: SchedulerArgs) -> Result<(), Failure> {
        let scheduler = Scheduler::bind((args.bind, args.port).into())?;
        let scheduler = scheduler.with_executor_timeout(args.executor_timeout)?;
        let line = format!("The scheduler listens at http://{}", scheduler.address());
        session.log.note(&line);
        start_log(&session.log, args.bind);
        scheduler.run().await.map_err(Failure::query)
    }

    pub async fn executor(session: &Session, args: ExecutorArgs) -> Result<(), Failure> {
        let (engine, project) = session.engine()?;
        let named = session.options.cluster.as_deref();
        let named = named.or(project.as_ref().and_then(Project::cluster));
        if named.is_some_and(|url| url.eq_ignore_ascii_case("none")) {
            return Err(Failure::invocation(
                "an executor needs a scheduler; give its URL as --cluster",
            ));
        }
        let cluster = Cluster::new(named.unwrap_or("127.0.0.1"))?;
        let mut executor = Executor::bind((args.bind, args.port).into(), cluster)?;
        if let Some(host) = args.advertise {
            executor = executor.with_advertised_host(host);
        }
        if let Some(tasks) = args.tasks {
            executor = executor.with_tasks(tasks);
        }
        if let Some(folder) = args.work_dir {
            executor = executor.with_work_dir(folder);
        }
        start_log(&session.log, args.bind);
        engine.run_executor(executor).await.map_err(Failure::query)
    }

    fn start_log(logger: &Logger, address: IpAddr) {
        if !address.is_loopback() {
            logger.warning("Ballista authenticates no one and encrypts nothing; let only trusted machines reach this port");
        }
        _ = log::set_logger(Box::leak(Box::new(Relay(logger.clone()))));
        log::set_max_level(log::LevelFilter::Info);
    }

    /// Passes on what the services log. Ballista's own lines are many and raw, and need `--debug`.
    struct Relay(Logger);

    impl log::Log for Relay {
        fn enabled(&self, about: &log::Metadata<'_>) -> bool {
            let from = |name| about.target().starts_with(name);
            from("accrete") || from("ballista") && self.0.shows(Level::Debug)
        }

        fn log(&self, record: &log::Record<'_>) {
            match record.level() {
                _ if !self.enabled(record.metadata()) => {}
                log::Level::Error | log::Level::Warn => self.0.warning(&record.args().to_string()),
                _ => self.0.note(&record.args().to_string()),
            }
        }

        fn flush(&self) {}
    }
}
