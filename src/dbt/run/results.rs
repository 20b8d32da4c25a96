//! What a run reports.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Project, SourceAge};
use crate::dbt::project::Node;
use crate::redact;
use crate::{Action, Error, FailedBatches, Figures, Meter, Outcome, TableName, Timings, Warning};

/// Something that happens during a run.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// The selection is known, and nodes are about to start. Each will get a [`Finished`](Self::Finished) event.
    Planned {
        /// How many models there are. An analysis counts as one.
        models: usize,
        /// How many snapshots.
        snapshots: usize,
        /// How many seeds.
        seeds: usize,
        /// How many data tests and unit tests.
        tests: usize,
        /// How many sources have their freshness checked.
        sources: usize,
        /// How many entries of `on-run-start` and `on-run-end`.
        hooks: usize,
    },
    /// A warning about the project or the selection.
    Warning(String),
    /// A node has started.
    Started {
        /// dbt's id of the node.
        unique_id: &'a str,
        /// Its name.
        name: &'a str,
        /// Its live counters, to poll for progress.
        meter: Arc<Meter>,
    },
    /// A template called `log(..., info=true)` or `print`.
    Log {
        /// The node's name.
        name: &'a str,
        /// What it logged.
        message: String,
    },
    /// A node has succeeded, failed or been skipped.
    Finished(&'a NodeResult),
}

impl Project {
    /// Removes from `text` the values of `DBT_ENV_SECRET*` variables, and the credentials in URLs.
    ///
    /// Errors, warnings, events and results are already redacted. Use this for text of your own.
    pub fn without_secrets(text: &str) -> String {
        redact::without_secrets(text)
    }

    /// The engine's `message` as the command prints it: [without secrets](Self::without_secrets), and with
    /// flags such as `--full-refresh` where it names the Rust API. A [`Status`](crate::Status) is already so.
    pub fn reword(message: impl ToString) -> String {
        crate::dbt::wording::reword(message)
    }
}

/// How a node ended.
#[derive(Debug)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "most nodes succeed")]
pub enum Status {
    /// It was built.
    Success(Outcome),
    /// Its SQL was rendered, and the command does not run it.
    Compiled,
    /// The hook or macro ran.
    Executed,
    /// The test passed, or the source is fresh.
    Pass,
    /// The test or freshness check reached its warning threshold.
    Warn(String),
    /// The test failed, or the source is stale.
    Fail(String),
    /// It could not be run, and its table is unchanged. The message names the file and the cause.
    Error(String),
    /// Some of its batches are committed. The message names those that failed.
    PartialSuccess(String),
    /// It did not start.
    Skipped {
        /// The ancestor, test or hook that failed, or under `--fail-fast` any node.
        after: String,
    },
}

/// The result of one node.
#[derive(Debug)]
#[non_exhaustive]
pub struct NodeResult {
    /// dbt's id, such as `model.<package>.<name>`.
    pub unique_id: String,
    /// The node's name.
    pub name: String,
    /// As dbt spells it: `model`, `seed`, `test`, `unit_test` and so on.
    pub resource_type: &'static str,
    /// The file that defines it, from the project's folder.
    pub path: String,
    /// Its table or view, or that of a test's failures; `None` if it has none.
    pub relation: Option<TableName>,
    /// How it ended.
    pub status: Status,
    /// The test's failure count if it warned or failed, and 0 if it passed.
    pub failures: Option<i64>,
    /// How old a source's rows are.
    pub age: Option<SourceAge>,
    /// Which batches of a microbatch model were built and which were not, if any failed.
    pub failed_batches: Option<FailedBatches>,
    /// Why it could not be run, if its status is [`Status::Error`] or [`Status::PartialSuccess`].
    pub error: Option<Error>,
    /// Warnings from its config, its templates and the engine.
    pub warnings: Vec<Warning>,
    /// Its compiled SQL, if it was rendered, without the credentials in URLs.
    pub compiled_sql: Option<String>,
    /// Where that SQL was saved.
    pub compiled_path: Option<PathBuf>,
    /// When it started.
    pub started_at: DateTime<Utc>,
    /// How long it took.
    pub elapsed: Duration,
    /// That time by phase. All zero for a skipped node and for an operation.
    pub timings: Timings,
    /// dbt's thread number, from 1. It is 0 for a hook or a skipped node.
    pub(super) thread: usize,
    /// The rows and I/O of a node that has no [`Outcome`].
    pub(super) cost: Option<Figures>,
    /// How much a data test had to read.
    pub(super) check_method: Option<crate::engine::CheckMethod>,
}

impl NodeResult {
    pub(super) fn new(node: &Node, status: Status) -> Self {
        let has_relation = node.resource.is_refable() && !node.is_ephemeral();
        Self {
            resource_type: node.resource.name(),
            relation: node.table().filter(|_| has_relation).cloned(),
            ..Self::operation(&node.unique_id, &node.name, &node.path, status)
        }
    }

    pub(super) fn operation(unique_id: &str, name: &str, path: &str, status: Status) -> Self {
        Self {
            unique_id: unique_id.to_owned(),
            name: name.to_owned(),
            resource_type: "operation",
            path: path.to_owned(),
            relation: None,
            status,
            failures: None,
            age: None,
            failed_batches: None,
            error: None,
            warnings: Vec::new(),
            compiled_sql: None,
            compiled_path: None,
            started_at: Utc::now(),
            elapsed: Duration::ZERO,
            timings: Timings::default(),
            thread: 0,
            cost: None,
            check_method: None,
        }
    }

    /// The same node, stopped by `error`. `message` tells that with the file to blame.
    pub(super) fn failed(mut self, error: Error, message: impl ToString) -> Self {
        let message = Project::reword(message);
        self.status = match &error {
            Error::Batches(batches) if !batches.built.is_empty() => Status::PartialSuccess(message),
            _ => Status::Error(message),
        };
        if let Error::Batches(batches) = &error {
            self.failed_batches = Some(FailedBatches::clone(batches));
        }
        self.error = Some(error);
        self
    }

    /// What the engine did, if the node was built.
    pub fn outcome(&self) -> Option<&Outcome> {
        match &self.status {
            Status::Success(outcome) => Some(outcome),
            _ => None,
        }
    }

    /// The rows that it changed and the I/O that it did, if it reached the lake.
    pub fn figures(&self) -> Option<&Figures> {
        (self.outcome().map(|outcome| &outcome.figures))
            .or(self.failed_batches.as_ref().map(|batches| &batches.figures))
            .or(self.cost.as_ref())
    }

    /// Whether it neither failed nor was skipped. A warning is a success.
    pub fn is_success(&self) -> bool {
        !matches!(
            self.status,
            Status::Fail(_) | Status::Error(_) | Status::PartialSuccess(_) | Status::Skipped { .. }
        )
    }

    /// The status as dbt's artifacts and logs spell it, such as `success` or `fail`.
    pub fn status_name(&self) -> &'static str {
        let is_source = self.resource_type == "source";
        match self.status {
            Status::Success(_) | Status::Compiled | Status::Executed => "success",
            Status::Pass => "pass",
            Status::Warn(_) => "warn",
            Status::Fail(_) if is_source => "error",
            Status::Fail(_) => "fail",
            Status::Error(_) | Status::Skipped { .. } if is_source => "runtime error",
            Status::Error(_) => "error",
            Status::PartialSuccess(_) => "partial success",
            Status::Skipped { .. } => "skipped",
        }
    }

    /// A short description of how it ended, such as `merge` or `unchanged`, or the error. Secrets are redacted.
    pub fn message(&self) -> String {
        redact::message(&Project::reword(self.words()))
    }

    fn words(&self) -> String {
        match &self.status {
            Status::Success(outcome) => match &outcome.action {
                Action::Built => "built",
                Action::Incremented { strategy } => strategy,
                Action::Rebuilt { reason } => return format!("rebuilt, since {reason}"),
                Action::Repaired => "repaired",
                Action::Unchanged => "unchanged",
                Action::Optimized {
                    files_before,
                    files_after,
                } => return format!("optimized, {files_before} files to {files_after}"),
                Action::Exported { location } => return format!("exported to {location}"),
                Action::View => "view",
            }
            .to_owned(),
            Status::Compiled => "compiled".to_owned(),
            Status::Executed => "executed".to_owned(),
            Status::Pass => "passed".to_owned(),
            Status::Warn(message)
            | Status::Fail(message)
            | Status::Error(message)
            | Status::PartialSuccess(message) => message.clone(),
            Status::Skipped { after } => format!("skipped because {after} failed"),
        }
    }
}

/// The results of a whole run.
#[derive(Debug)]
#[non_exhaustive]
pub struct RunResults {
    /// The selected nodes and the project's hooks, in the order in which they ended.
    pub results: Vec<NodeResult>,
    /// Warnings about the project or the selection.
    pub warnings: Vec<String>,
    /// How long the run took.
    pub elapsed: Duration,
}

impl RunResults {
    /// Whether no node failed or was skipped.
    pub fn is_success(&self) -> bool {
        self.results.iter().all(NodeResult::is_success)
    }

    /// The result of the node called `name`, if it was selected.
    pub fn get(&self, name: &str) -> Option<&NodeResult> {
        self.results.iter().find(|result| result.name == name)
    }
}
