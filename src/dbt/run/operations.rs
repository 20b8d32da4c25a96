//! SQL and macros outside the graph: `on-run-start`, `on-run-end` and `run-operation`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use itertools::Itertools;
use serde_json::{Value as Json, json};
use tokio::sync::mpsc;

use super::task::{NodeRun, RunContext};
use super::warnings::NodeWarnings;
use super::{Event, NodeResult, Status, artifacts};
use crate::dbt::project::{Log, NodeId, NodeKind, RenderOptions, RunPhase};
use crate::dbt::template::{Map, did_you_mean};
use crate::error::{Error, Result};
use crate::{Connection, redact};

/// The hooks of one run.
pub(super) struct RunHooks<'a> {
    pub task: &'a RunContext,
    pub connection: &'a Connection,
    pub hooks: &'a [NodeId],
}

impl RunHooks<'_> {
    /// Runs those of `phase` in turn, until one fails, and adds to `results`.
    pub async fn run(
        &self,
        phase: RunPhase,
        results: &mut Vec<NodeResult>,
        on_event: &mut impl FnMut(Event),
    ) {
        let nodes = &self.task.project.manifest.graph.nodes;
        let (mut globals, mut failed) = (None, None::<String>);
        for &id in self.hooks {
            let node = &nodes[id];
            if !matches!(node.kind, NodeKind::Operation(its) if its == phase) {
                continue;
            }
            let mut result = match failed.clone() {
                Some(after) => NodeResult::new(node, Status::Skipped { after }),
                None => {
                    let globals = globals.get_or_insert_with(|| self.globals(phase, results));
                    let (globals, connection) = (Arc::clone(globals), self.connection.clone());
                    let start =
                        |log| hook(self.task.job(id, Arc::default(), log), connection, globals);
                    let blank = NodeResult::new(node, Status::Executed);
                    watch(blank, start, on_event).await
                }
            };
            result.failures = Some(i64::from(!result.is_success()));
            if !result.is_success() {
                failed.get_or_insert_with(|| node.name.clone());
            }
            on_event(Event::Finished(&result));
            results.push(result);
        }
    }

    /// The Jinja globals for a phase. `on-run-end` also gets `results`, `schemas` and `database_schemas`.
    fn globals(&self, phase: RunPhase, results: &[NodeResult]) -> Arc<Map> {
        let (project, invocation) = (&self.task.project, &self.task.invocation);
        if phase == RunPhase::Start {
            return Arc::clone(&project.globals);
        }
        let shown = (results.iter())
            .filter(|it| it.resource_type != "operation" || matches!(it.status, Status::Error(_)))
            .map(|result| {
                let mut entry = artifacts::node_result(result, invocation);
                let id = project.manifest.graph.by_id(&result.unique_id);
                entry["node"] = id.map_or(Json::Null, |id| project.manifest.node_json(id));
                entry
            });
        let folders: BTreeSet<(&str, &str)> = (results.iter().filter(|it| it.is_success()))
            .filter_map(|result| result.relation.as_ref())
            .map(|table| (table.database(), table.schema()))
            .collect();
        let schemas = folders.iter().map(|(_, schema)| *schema).unique();
        let mut globals = Map::clone(&project.globals);
        globals.insert("results".to_owned(), shown.collect());
        globals.insert("schemas".to_owned(), schemas.collect());
        globals.insert("database_schemas".to_owned(), json!(folders));
        Arc::new(globals)
    }
}

async fn hook(job: NodeRun, connection: Connection, globals: Arc<Map>) -> NodeResult {
    let node = job.node();
    let ended = async {
        let rendering = RenderOptions {
            globals,
            ..job.rendering(&connection)
        };
        let sql = (job.manifest()).render(Some(job.id), &node.path, &node.code, rendering)?;
        job.warnings.check()?;
        let executed = connection.execute(&sql).await?;
        // Save the SQL only after it succeeded: statements that we refuse, such as `create secret`, may hold passwords.
        job.keep_sql(&sql)?;
        job.warnings.extend(executed.warnings);
        Ok(NodeResult {
            cost: Some(executed.figures),
            ..NodeResult::new(node, Status::Executed)
        })
    };
    job.finish(ended.await)
}

/// Calls the invocation's macro. An error means that there is no such macro.
pub(super) async fn call(
    task: &RunContext,
    on_event: &mut impl FnMut(Event),
) -> Result<NodeResult> {
    let missing = || Error::Config("run-operation needs the name of a macro".to_owned());
    let operation = task.invocation.operation.clone().ok_or_else(missing)?;
    let (manifest, name) = (&task.project.manifest, operation.name.as_str());
    let macros = manifest.templates.macros();
    let found = macros.find(&manifest.name, name);
    // Here, unlike in a template, a package's macro needs no prefix.
    let Some(found) = found.or_else(|| macros.iter().find(|it| it.name == name)) else {
        let hint = did_you_mean(name, macros.iter().map(|it| it.name.as_str()));
        return Err(Error::NotFound(format!("there is no macro `{name}`{hint}")));
    };
    let full_name = format!("{}.{}", found.package, found.name);
    let (unique_id, name, path) = (
        format!("macro.{full_name}"),
        found.name.clone(),
        found.path.clone(),
    );
    let blank = NodeResult::operation(&unique_id, &name, &path, Status::Executed);
    let warnings = NodeWarnings::new(&task.invocation, Arc::default(), Vec::new());
    let task = task.warning(&warnings);
    let start = |log: Log| async move {
        let rendering = task.project.rendering(&task.connection(), &log);
        let mut result = NodeResult::operation(&unique_id, &name, &path, Status::Executed);
        if let Err(error) =
            (task.project.manifest).run_macro(&full_name, &operation.args, rendering)
        {
            result = result.failed(error.clone(), error);
        }
        warnings.conclude(result)
    };
    let mut result = watch(blank, start, on_event).await;
    result.failures = Some(i64::from(!result.is_success()));
    on_event(Event::Finished(&result));
    Ok(result)
}

/// Spawns `start` and times it, forwarding its log messages as they come. `blank` is the node's initial result.
async fn watch<F: Future<Output = NodeResult> + Send + 'static>(
    blank: NodeResult,
    start: impl FnOnce(Log) -> F,
    on_event: &mut impl FnMut(Event),
) -> NodeResult {
    let (started_at, started) = (Utc::now(), Instant::now());
    on_event(Event::Started {
        unique_id: &blank.unique_id,
        name: &blank.name,
        meter: Arc::default(),
    });
    let (sender, mut logs) = mpsc::unbounded_channel::<String>();
    let mut running = tokio::spawn(start(Arc::new(move |message: String| {
        drop(sender.send(redact::message(&message)))
    })));
    let joined = loop {
        tokio::select! {
            biased;
            Some(message) = logs.recv() => on_event(Event::Log { name: &blank.name, message }),
            joined = &mut running => break joined,
        }
    };
    let panicked = |error: tokio::task::JoinError| {
        let message = format!("{}: {error}", blank.name);
        blank.failed(Error::internal(error), message)
    };
    NodeResult {
        started_at,
        elapsed: started.elapsed(),
        ..joined.unwrap_or_else(panicked)
    }
}
