//! Runs one model or snapshot of a project on the engine.

use std::sync::Arc;
use std::time::Instant;

use chrono::Utc;
use datafusion::prelude::DataFrame;
use parking_lot::Mutex;

use super::results::{NodeResult, Status};
use super::{Command, Invocation, Project, artifacts};
use crate::error::{Error, Result};
use crate::project::{Compiled, Log, Materialization, ModelNode, Node, NodeId, Rendering, Stored};
use crate::strategy::Batch;
use crate::{Batches, Meter, Model, ModelContext, RunOptions};

/// What all models of a run have in common.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) project: Project,
    pub(super) invocation: Arc<Invocation>,
}

/// Renders one model, and remembers the last SQL for the artifacts.
#[derive(Clone)]
struct Compiler {
    task: Task,
    id: NodeId,
    log: Log,
    meter: Arc<Meter>,
    last: Arc<Mutex<Option<String>>>,
}

impl Compiler {
    fn compile(&self, is_incremental: bool, batch: Option<Batch>) -> Result<Compiled> {
        let rendering = Rendering {
            is_incremental,
            full_refresh: self.task.invocation.full_refresh,
            batch,
            log: Some(Arc::clone(&self.log)),
        };
        let compiled = self.task.project.manifest.compile(self.id, rendering)?;
        *self.last.lock() = Some(compiled.sql.clone());
        Ok(compiled)
    }

    /// The model's rows. It is rendered for each batch, and on each attempt, since a lost commit
    /// may have changed `is_incremental()`.
    async fn rows(self, mut context: ModelContext, is_incremental: bool) -> Result<DataFrame> {
        let Compiled { sql, inputs } = self.compile(is_incremental, context.batch().cloned())?;
        if context.batch().is_some() && inputs.is_empty() {
            self.meter.warn(
                "no ref or source of this microbatch model is filtered, so each batch's query sees all of their rows; \
                 give the large ones an `event_time` config".to_owned(),
            );
        }
        for input in inputs {
            let rows = context.sql(&input.query).await?;
            context = context
                .with_batch_of(&input.name, rows, &input.event_time)
                .await?;
        }
        context.sql(&sql).await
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
            meter,
            last: Arc::default(),
        };
        let mut result = match self.execute(model, &compiler).await {
            Ok(status) => NodeResult::new(node, status),
            Err(error) => failure(node, error),
        };
        let from_engine = (result.outcome().map(|outcome| &outcome.warnings)).or(result
            .failed_batches
            .as_ref()
            .map(|batches| &batches.warnings));
        result.warnings = (model
            .warnings
            .iter()
            .chain(from_engine.into_iter().flatten()))
        .cloned()
        .collect();
        result.compiled_sql = compiler.last.lock().take();
        if let Some(sql) = &result.compiled_sql {
            match artifacts::write_compiled(manifest, node, sql) {
                Ok(path) => result.compiled_path = Some(path),
                // The file is all that `compile` is for.
                Err(error) if self.invocation.command == Command::Compile => {
                    result.status = Status::Error(error.to_string())
                }
                Err(error) => result.warnings.push(error.to_string()),
            }
        }
        result.started_at = started_at;
        result.elapsed = started.elapsed();
        result
    }

    async fn execute(&self, node: &ModelNode, compiler: &Compiler) -> Result<Status> {
        let engine = &self.project.engine;
        let materialization = node.materialization.as_ref();
        let materialization = materialization.map_err(|message| Error::Config(message.clone()))?;
        let outcome = match (materialization, self.invocation.command) {
            (Materialization::Stored(stored), Command::Compile) => {
                let is_incremental = stored.is_incremental()
                    && !stored.full_refresh(self.invocation.full_refresh)
                    && engine.is_table(&node.table).await?;
                return compiler
                    .compile(is_incremental, None)
                    .map(|_| Status::Compiled);
            }
            (Materialization::Ephemeral, _) | (_, Command::Compile) => {
                return compiler.compile(false, None).map(|_| Status::Compiled);
            }
            (Materialization::View, _) => {
                let sql = compiler.compile(false, None)?.sql;
                engine.run_view(&node.table, &sql).await?
            }
            (Materialization::Stored(stored), _) => {
                let options = self.options(stored, compiler);
                let (compiler, may_increment) = (compiler.clone(), stored.is_incremental());
                let model = Model::new(node.table.clone(), move |context: ModelContext| {
                    let is_incremental = may_increment && context.is_incremental();
                    compiler.clone().rows(context, is_incremental)
                });
                match (stored.configure(model), self.invocation.command) {
                    (model, Command::Optimize) => engine.optimize(&model, &options.meter).await?,
                    (model, _) => engine.run_with(&model, options).await?,
                }
            }
        };
        Ok(Status::Success(outcome))
    }

    fn options(&self, stored: &Stored, compiler: &Compiler) -> RunOptions {
        let node = &self.project.manifest.graph.nodes[compiler.id];
        let failed = self.invocation.failed_batches(&node.unique_id);
        let (batches, full_refresh) = if stored.is_microbatch() && !failed.is_empty() {
            // A full refresh of these alone would drop all the others.
            (Batches::Only(failed.to_vec()), false)
        } else {
            let event_time = self.invocation.event_time.clone();
            (
                event_time.map_or(Batches::Due, Batches::Between),
                stored.full_refresh(self.invocation.full_refresh),
            )
        };
        RunOptions {
            full_refresh,
            batches,
            meter: Arc::clone(&compiler.meter),
        }
    }
}

fn failure(node: &Node, error: Error) -> NodeResult {
    let mut message = error.to_string();
    if !message.starts_with(&node.path) {
        message = format!("{}: {message}", node.path);
    }
    let Error::Batches(batches) = error else {
        return NodeResult::new(node, Status::Error(message));
    };
    let status = if batches.built.is_empty() {
        Status::Error(message)
    } else {
        Status::PartialSuccess(message)
    };
    NodeResult {
        failed_batches: Some(*batches),
        ..NodeResult::new(node, status)
    }
}
