//! What a run reports.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};

use crate::project::Node;
use crate::{Action, FailedBatches, Meter, Outcome, TableName};

/// Something that happens during a run.
#[non_exhaustive]
pub enum Event<'a> {
    /// The selection is known, and models are about to start.
    Planned {
        /// How many will finish, one way or another.
        models: usize,
        /// How many snapshots will, besides.
        snapshots: usize,
    },
    /// A doubt about the project or the selection.
    Warning(String),
    /// A model has started.
    Started {
        /// The model's name.
        name: &'a str,
        /// Its live counters, to poll for progress.
        meter: Arc<Meter>,
    },
    /// A template called `log(..., info=true)` or `print`.
    Log {
        /// The model's name.
        name: &'a str,
        /// What it logged.
        message: String,
    },
    /// A model has succeeded, failed or been skipped.
    Finished(&'a NodeResult),
}

/// How a model ended.
#[non_exhaustive]
pub enum Status {
    /// It was built.
    Success(Outcome),
    /// Its SQL was rendered, which is all that was asked.
    Compiled,
    /// It failed, and its table is as it was. The message names the file and the cause.
    Error(String),
    /// Some of its batches are committed. The message names those that failed.
    PartialSuccess(String),
    /// It did not start.
    Skipped {
        /// The ancestor that failed.
        after: String,
    },
}

/// One model's part in a run.
#[non_exhaustive]
pub struct NodeResult {
    /// dbt's id, `model.<project>.<name>` or `snapshot.<project>.<name>`.
    pub unique_id: String,
    /// The model's name.
    pub name: String,
    /// Its table or view; `None` for an ephemeral model.
    pub relation: Option<TableName>,
    /// How it ended.
    pub status: Status,
    /// Which batches of a microbatch model were built and which were not, if any failed.
    pub failed_batches: Option<FailedBatches>,
    /// Doubts from its config and from the engine.
    pub warnings: Vec<String>,
    /// Its SQL, if it came that far.
    pub compiled_sql: Option<String>,
    /// Where that SQL was saved.
    pub compiled_path: Option<PathBuf>,
    /// When it started.
    pub started_at: DateTime<Utc>,
    /// How long it took.
    pub elapsed: Duration,
    /// Which of the run's slots it took, from 1; 0 if it did not start.
    pub(super) thread: usize,
}

impl NodeResult {
    pub(super) fn new(node: &Node, status: Status) -> Self {
        let model = node.model().filter(|model| !model.is_ephemeral());
        Self {
            unique_id: node.unique_id.clone(),
            name: node.name.clone(),
            relation: model.map(|model| model.table.clone()),
            status,
            failed_batches: None,
            warnings: Vec::new(),
            compiled_sql: None,
            compiled_path: None,
            started_at: Utc::now(),
            elapsed: Duration::ZERO,
            thread: 0,
        }
    }

    /// What the engine did, if the model was built.
    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.status {
            Status::Success(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// Whether it neither failed nor was skipped.
    pub fn is_success(&self) -> bool {
        matches!(self.status, Status::Success(_) | Status::Compiled)
    }

    /// A few words on how it ended, such as `merge` or `unchanged`, or the error.
    pub fn message(&self) -> String {
        match &self.status {
            Status::Success(outcome) => match &outcome.action {
                Action::Built => "built",
                Action::Incremented { strategy } => strategy,
                Action::Unchanged => "unchanged",
                Action::Optimized {
                    files_before,
                    files_after,
                } => return format!("optimized, {files_before} files to {files_after}"),
                Action::View => "view",
            }
            .to_owned(),
            Status::Compiled => "compiled".to_owned(),
            Status::Error(message) | Status::PartialSuccess(message) => message.clone(),
            Status::Skipped { after } => format!("skipped because {after} failed"),
        }
    }
}

/// A whole run.
#[non_exhaustive]
pub struct RunResults {
    /// The selected models, in the order in which they ended.
    pub results: Vec<NodeResult>,
    /// Doubts about the project or the selection.
    pub warnings: Vec<String>,
    /// How long the run took.
    pub elapsed: Duration,
}

impl RunResults {
    /// Whether no model failed or was skipped.
    pub fn is_success(&self) -> bool {
        self.results.iter().all(NodeResult::is_success)
    }

    /// The result of the model called `name`, if it was selected.
    pub fn get(&self, name: &str) -> Option<&NodeResult> {
        self.results.iter().find(|result| result.name == name)
    }
}
