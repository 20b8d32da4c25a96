//! Runs one typed model: plan, stage, commit, and again if another writer got there first.
//!
//! This is the library's entry. It knows nothing of dbt's files.

mod attempt;
mod batches;
mod commit;
mod context;
mod definition;
mod engine;
mod fold;
mod layout;
mod outcome;

pub use batches::Batches;
pub use context::ModelContext;
pub use definition::{Model, ModelName};
pub use engine::{Engine, RunOptions};
pub use outcome::{Action, Outcome};
