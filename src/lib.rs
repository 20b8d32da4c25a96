//! Incremental models over Parquet tables with a Delta log, in process, on DataFusion.
//!
//! A [`Model`] is a query and a [`strategy`] that says how its rows change a table. An
//! [`Engine`] runs it as one atomic commit, and reads and writes only what the change touches.
//!
//! ```
//! use accrete::strategy::Merge;
//! use accrete::{Engine, Model};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let lake = tempfile::tempdir()?;
//! let engine = Engine::open(&lake)?;
//! let orders = |rows| Model::sql("orders", rows).incremental(Merge::new("id"));
//!
//! engine.run(&orders("select 1 as id, 'open' as status")).await?;
//! let outcome = engine.run(&orders("select 1 as id, 'paid' as status")).await?;
//! assert_eq!(outcome.figures.rows_updated, 1);
//!
//! engine.query("select * from orders").await?.show().await?;
//! # Ok(())
//! # }
//! ```
//!
//! # Tasks
//!
//! | To | Start at |
//! |---|---|
//! | Upsert, append or replace partitions | [`Model::incremental`] with [`Merge`](strategy::Merge), [`Append`](strategy::Append) or [`InsertOverwrite`](strategy::InsertOverwrite) |
//! | Select only the rows above a watermark | [`Model::new`] and [`ModelContext`] |
//! | Keep a materialized view up to date | [`strategy::Auto`] |
//! | Build by time window, or keep each row's history | [`Model::microbatch`], [`Model::snapshot`] |
//! | Feed in Arrow data or a function | [`Engine::register_batches`], [`Engine::register_udf`] |
//! | Read the lake, or an earlier version of it | [`Engine::query`], [`Engine::serve`], [`Engine::query_as_of`] |
//! | Run `insert`, `update`, `delete` or `merge` | [`Engine::execute`], [`Connection`] |
//! | Test rows before they commit | [`Model::check`], [`Model::publish_after`] |
//! | Find the rows that a filter has missed | [`Engine::audit`] |
//! | See what the next run would do | [`Engine::explain`] |
//! | React to one kind of failure | [`Error`], [`Warning`] |
//! | Use S3, GCS or Azure | [`Engine::open_with`], [`Stores`] |
//! | Set memory, settings or optimizer rules | [`Engine::with_memory`], [`Engine::with_setting`], [`Engine::with_optimizer_rule`] |
//! | Write a strategy | [`strategy::Strategy`] |
#![cfg_attr(
    feature = "dbt",
    doc = "| Run a dbt project | [`Project`] and [`Invocation`] |"
)]
//!
//! `docs/guides/embedding.md` has code for these, and `examples/` has two whole programs.
//!
//! # Features
//!
//! - `dbt` (default): projects, Jinja, packages and artifacts.
//! - `cli` (default): the `accrete` binary.
//! - `cluster`: runs large models on Apache Ballista.
//!
//! With `default-features = false` you get the engine alone. It needs a Tokio runtime, and installs
//! no allocator, logger or signal handler. [`datafusion`] is re-exported, and with it Arrow.
//!
//! Structs of options, such as [`RunOptions`], gain fields over time. Fill them in with `..Default::default()`.

// The engine has private parts that only `dbt/` calls. The default build still finds dead code.
#![cfg_attr(not(feature = "dbt"), allow(dead_code, unused_imports))]

mod arrays;
mod catalog;
#[cfg(feature = "dbt")]
mod dbt;
mod delta;
#[cfg(feature = "cluster")]
mod distributed;
mod drift;
mod engine;
mod error;
mod exec;
mod figures;
mod insight;
mod ivm;
mod metrics;
mod phase;
mod prune;
mod redact;
mod scan;
mod sources;
mod sql;
mod storage;
pub mod strategy;
mod table;
mod task;
mod warning;
mod write;

pub use async_trait::async_trait;
pub use catalog::{ColumnInfo, Definition, Definitions, RelationKind, TableName};
#[cfg(feature = "dbt")]
pub use dbt::project::packages::{DepsOptions, install as install_packages};
#[cfg(feature = "dbt")]
pub use dbt::project::{IndirectSelection, ProjectOptions, WarnError};
#[cfg(feature = "dbt")]
pub use dbt::run::{
    Command, Event, Invocation, ListFormat, Listing, NodeResult, Operation, Preview, Project,
    RunResults, SourceAge, Status, Unfinished, clean, init,
};
pub use drift::DriftKind;
pub use engine::{
    Action, Batches, ClusterKey, Connection, Engine, Executed, Model, ModelContext, ModelName,
    Outcome, Restored, RunOptions,
};
pub use error::{Error, FailedBatch, FailedBatches, Result};
pub use exec::memory::{Memory, MemoryLimit};
pub use exec::{OperatorProfile, PlanProfile};
pub use figures::{Figures, Timings};
pub use insight::{
    Advice, AdviceOptions, Analysis, Audit, AuditOptions, AuditStatus, Explanation, Finding,
    LeftOut, PrunedScan, Repair, Statement, Topic,
};
pub use redact::{escape_controls, printable};
pub use scan::PruningStep;
pub use sql::{to_json, to_text};
pub use storage::{Meter, Stores};
pub use table::{AsOf, ClusterMethod, FileSizes, VacuumOptions, Vacuumed, Version};
pub use task::THREAD_STACK_BYTES;
pub use warning::Warning;
pub use {chrono, chrono_tz, datafusion, object_store};

#[cfg(feature = "cluster")]
pub mod cluster {
    //! Runs large models on [Apache Ballista](https://datafusion.apache.org/ballista/).
    //!
    //! An engine that is [given a cluster](crate::Engine::with_cluster) is its *driver*. It plans and
    //! prunes as ever, and hands each large plan to the [`Scheduler`] as a job. [`Executor`]s read and
    //! write the lake themselves, and the driver commits their files.
    //!
    //! ```no_run
    //! use accrete::cluster::Cluster;
    //! use accrete::{Engine, Model};
    //!
    //! # async fn example() -> accrete::Result<()> {
    //! let engine = Engine::open("s3://analytics/lake")?.with_cluster(Cluster::new("10.0.0.5:50050")?);
    //! let events = Model::sql("events", "from read_parquet('s3://analytics/raw/*.parquet')");
    //! println!("{:?}", engine.run(&events).await?.cluster_tasks);
    //! # Ok(())
    //! # }
    //! ```

    pub use crate::distributed::{Cluster, Executor, Scheduler};
}

/// Compiles the guide's examples.
#[cfg(all(doctest, feature = "dbt"))]
#[doc = include_str!("../docs/guides/embedding.md")]
struct EmbeddingGuide;
