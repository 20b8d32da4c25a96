//! Runs one model of a project on the engine.

use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use parking_lot::Mutex;

use super::results::{NodeResult, Status};
use super::{Command, Project, artifacts};
use crate::error::{Error, Result};
use crate::project::{Log, Materialization, ModelNode, NodeId, Rendering};
use crate::{Meter, Model, ModelContext, RunOptions};

/// What all models of a run have in common.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) project: Project,
    pub(super) command: Command,
    pub(super) full_refresh: bool,
}

/// Renders one model, and remembers the last SQL for the artifacts.
#[derive(Clone)]
struct Compiler {
    task: Task,
    id: NodeId,
    log: Log,
    last: Arc<Mutex<Option<String>>>,
}

impl Compiler {
    fn compile(&self, is_incremental: bool) -> Result<String> {
        let rendering = Rendering {
            is_incremental,
            full_refresh: self.task.full_refresh,
            log: Some(Arc::clone(&self.log)),
        };
        let sql = self.task.project.manifest.compile(self.id, rendering)?;
        *self.last.lock() = Some(sql.clone());
        Ok(sql)
    }
}

impl Task {
    pub(super) async fn run(self, id: NodeId, meter: Arc<Meter>, log: Log) -> NodeResult {
        let (started_at, started) = (Utc::now(), Instant::now());
        let manifest = &self.project.manifest;
        let node = &manifest.graph.nodes[id];
        let Some(model) = node.model() else {
            return NodeResult::new(node, Status::Compiled);
        };
        let compiler = Compiler {
            task: self.clone(),
            id,
            log,
            last: Arc::default(),
        };
        let status = self
            .execute(model, &compiler, meter)
            .await
            .unwrap_or_else(|error| {
                let message = error.to_string();
                Status::Error(if message.starts_with(&node.path) {
                    message
                } else {
                    format!("{}: {message}", node.path)
                })
            });

        let mut result = NodeResult::new(node, status);
        let from_engine = result
            .outcome()
            .into_iter()
            .flat_map(|outcome| &outcome.warnings);
        result.warnings = model.warnings.iter().chain(from_engine).cloned().collect();
        result.compiled_sql = compiler.last.lock().take();
        if let Some(sql) = &result.compiled_sql {
            match artifacts::write_compiled(manifest, node, sql) {
                Ok(path) => result.compiled_path = Some(path),
                // The file is all that `compile` is for.
                Err(error) if self.command == Command::Compile => {
                    result.status = Status::Error(error.to_string())
                }
                Err(error) => result.warnings.push(error.to_string()),
            }
        }
        result.started_at = started_at;
        result.elapsed = started.elapsed();
        result
    }

    async fn execute(
        &self,
        node: &ModelNode,
        compiler: &Compiler,
        meter: Arc<Meter>,
    ) -> Result<Status> {
        let engine = &self.project.engine;
        let materialization = node.materialization.as_ref();
        let materialization = materialization.map_err(|message| Error::Config(message.clone()))?;
        let outcome = match (materialization, self.command) {
            (Materialization::Stored(stored), Command::Compile) => {
                let is_incremental = stored.is_incremental()
                    && !stored.full_refresh(self.full_refresh)
                    && engine.is_table(&node.table).await?;
                return compiler.compile(is_incremental).map(|_| Status::Compiled);
            }
            (Materialization::Ephemeral, _) | (_, Command::Compile) => {
                return compiler.compile(false).map(|_| Status::Compiled);
            }
            (Materialization::View, _) => {
                engine
                    .run_view(&node.table, &compiler.compile(false)?)
                    .await?
            }
            (Materialization::Stored(stored), _) => {
                let compiler = compiler.clone();
                // Rendered on each attempt, since a lost commit may have changed `is_incremental()`.
                let model = Model::new(node.table.clone(), move |context: ModelContext| {
                    let sql = compiler.compile(context.is_incremental());
                    async move { context.sql(&sql?).await }
                });
                let options = RunOptions {
                    full_refresh: stored.full_refresh(self.full_refresh),
                    meter,
                    ..RunOptions::default()
                };
                engine.run_with(&stored.configure(model), options).await?
            }
        };
        Ok(Status::Success(outcome))
    }
}
