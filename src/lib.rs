//! dbt's incremental models without a warehouse: DataFusion plans over Parquet tables with a Delta log.
//!
//! [`Project`] runs a dbt project. [`Engine`] runs typed [`Model`]s with no project, and the
//! [`strategy`] module says how their batches are applied.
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

mod auto;
mod catalog;
#[cfg(feature = "cluster")]
pub mod cluster;
mod drift;
mod error;
mod figures;
mod insight;
mod memory;
mod model;
mod project;
mod prune;
mod redact;
mod run;
mod sql;
mod storage;
pub mod strategy;
mod table;
mod task;
mod template;
#[cfg(feature = "cluster")]
mod wire;
mod write;

pub use async_trait::async_trait;
pub use catalog::{ColumnInfo, Definition, Definitions, RelationKind, TableName};
pub use drift::DriftKind;
pub use error::{Error, FailedBatch, FailedBatches, Result};
pub use figures::Figures;
pub use insight::{
    Advice, AdviceOptions, Audit, AuditOptions, AuditStatus, Explanation, Finding, LeftOut,
    PrunedScan, Repair, Statement, Topic,
};
pub use memory::{Memory, MemoryLimit};
pub use model::{
    Action, Batches, Connection, Engine, Executed, Model, ModelContext, ModelName, Outcome,
    Restored, RunOptions,
};
pub use project::packages::{DepsOptions, install as install_packages};
pub use project::{IndirectSelection, ProjectOptions, WarnError};
pub use redact::{escape_controls, printable};
pub use run::{
    Command, Event, Invocation, ListFormat, Listing, NodeResult, Operation, Preview, Project,
    RunResults, SourceAge, Status, Unfinished, clean, init,
};
pub use sql::{to_json, to_text};
pub use storage::{Meter, Stores};
pub use table::{AsOf, PruningStep, VacuumOptions, Vacuumed, Version};
pub use write::{ClusterMethod, FileSizes};
pub use {chrono, chrono_tz, datafusion, object_store};
