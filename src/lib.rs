//! dbt's incremental models without a warehouse.

mod catalog;
mod error;
mod model;
mod project;
mod prune;
mod run;
mod sql;
mod storage;
pub mod strategy;
mod table;
mod task;
mod template;
mod write;

pub use async_trait::async_trait;
pub use catalog::{Definition, Definitions, TableName};
pub use datafusion;
pub use error::{Error, Result};
pub use model::{Action, Engine, Figures, Model, ModelContext, ModelName, Outcome, RunOptions};
pub use project::ProjectOptions;
pub use run::{Command, Event, Invocation, NodeResult, Project, RunResults, Status};
pub use storage::Meter;
pub use write::FileSizes;
