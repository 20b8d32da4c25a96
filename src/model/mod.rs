//! Runs one typed model or script: plan, stage, commit, and again if another writer got there first.
//!
//! This is the library's entry. It knows nothing of dbt's files.

mod attempt;
mod auto;
mod batches;
mod commit;
mod compare;
mod connection;
mod context;
mod definition;
mod dry_run;
mod engine;
mod expiry;
mod export;
mod file_types;
mod fold;
mod hooks;
mod inspection;
mod layout;
mod logic;
mod marks;
mod outcome;
mod overwrite;
mod placement;
mod recovery;
mod retry;
mod script;
mod statements;
mod transaction;
mod view;
mod widening;

pub(crate) use auto::Course;
pub(crate) use batches::BatchState;
pub use batches::Batches;
pub use connection::{Connection, Executed};
pub use context::ModelContext;
pub use definition::{Model, ModelName};
pub(crate) use dry_run::DryRun;
pub use engine::{Engine, RunOptions};
pub(crate) use expiry::Expiring;
pub(crate) use export::{Export, Format};
pub(crate) use fold::fold;
pub(crate) use inspection::{Inspection, Rebuild};
pub use outcome::{Action, Outcome};
pub use recovery::Restored;
pub(crate) use script::Script;
