//! Runs one node of a project on the engine.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use chrono::Utc;
use datafusion::prelude::DataFrame;
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tracing::Instrument;

use super::contract::Contract;
use super::results::{NodeResult, Status};
use super::warnings::NodeWarnings;
use super::{
    Command, Invocation, Project, artifacts, data_test, freshness, materialize, seed, sql_error,
    unit_test,
};
use crate::dbt::project::{
    Compiled, Log, Manifest, Materialization, ModelNode, Node, NodeId, NodeKind,
    ProjectDefinitions, RenderOptions, StoredConfig, Substitute,
};
use crate::dbt::template::Probe;
use crate::error::{Error, Result, Warning};
use crate::{Batches, Connection, Meter, Model, ModelContext, Outcome, RunOptions, redact};

/// The context that all nodes of a run share.
#[derive(Clone)]
pub(super) struct RunContext {
    pub project: Project,
    pub invocation: Arc<Invocation>,
    /// Filters the inputs of models, under `--empty` and `--sample`.
    pub substitute: Option<Substitute>,
    /// What views and ephemeral models are rendered with when they are read.
    pub views: RenderOptions,
    /// The results of tests that ran before their model committed, and need not run again.
    pub passed: Arc<Mutex<HashMap<NodeId, NodeResult>>>,
    /// Whether a test or a contract has been recorded for the first time.
    pub has_new_records: Arc<AtomicBool>,
}

impl RunContext {
    /// A connection in autocommit mode.
    pub fn connection(&self) -> Connection {
        let connection = self.project.engine.connection();
        connection.trial(self.invocation.is_trial())
    }

    pub fn job(&self, id: NodeId, meter: Arc<Meter>, log: Log) -> NodeRun {
        let known = self.project.manifest.graph.warnings_of_run(id);
        let warnings = NodeWarnings::new(&self.invocation, Arc::clone(&meter), known);
        NodeRun {
            task: self.warning(&warnings),
            id,
            log,
            meter,
            warnings,
            sql: Arc::default(),
        }
    }

    /// A copy whose templates and hooks send their warnings to `warnings`.
    pub fn warning(&self, warnings: &Arc<NodeWarnings>) -> Self {
        let mut task = self.clone();
        let views = RenderOptions {
            warn: Some(warnings.sink()),
            ..self.views.clone()
        };
        let project = &mut task.project;
        project.engine =
            ProjectDefinitions::install(&project.manifest, project.engine.clone(), views);
        project.warnings = Some(Arc::clone(warnings));
        task
    }
}

/// The subquery that replaces each input under `--empty` or `--sample`.
pub(super) fn narrowing(manifest: &Arc<Manifest>, invocation: &Invocation) -> Option<Substitute> {
    if invocation.empty {
        return Some(Arc::new(|_: NodeId, sql: &str| {
            Ok(Some(format!("(select * from {sql} where false limit 0)")))
        }));
    }
    let sample = invocation.sample.as_ref()?;
    let [start, end] = [sample.start, sample.end].map(|time| time.format("%F %T%.6f").to_string());
    let manifest = Arc::clone(manifest);
    Some(Arc::new(move |id: NodeId, sql: &str| {
        let input = &manifest.graph.nodes[id];
        let time = input.config.text("event_time");
        let time = time.map_err(|cause| format!("{}: {cause}", input.path))?;
        Ok(time.map(|time| {
            format!(
                "(select * from {sql} where {time} >= timestamp '{start}' and {time} < timestamp '{end}')"
            )
        }))
    }))
}

/// One node's run.
#[derive(Clone)]
pub(super) struct NodeRun {
    pub task: RunContext,
    pub id: NodeId,
    pub log: Log,
    pub meter: Arc<Meter>,
    pub warnings: Arc<NodeWarnings>,
    /// The SQL that was rendered last.
    sql: Arc<Mutex<Option<String>>>,
}

impl NodeRun {
    pub fn manifest(&self) -> &Arc<Manifest> {
        &self.task.project.manifest
    }

    pub fn node(&self) -> &Node {
        &self.manifest().graph.nodes[self.id]
    }

    pub fn rendering(&self, connection: &Connection) -> RenderOptions {
        RenderOptions {
            full_refresh: self.task.invocation.full_refresh,
            ..self.task.project.rendering(connection, &self.log)
        }
    }

    /// Renders the node `id`, and keeps its SQL for this node's artifacts.
    pub fn compile(&self, id: NodeId, rendering: RenderOptions) -> Result<Compiled> {
        let compiled = self.manifest().compile(id, rendering)?;
        self.keep_sql(&compiled.sql)?;
        Ok(compiled)
    }

    /// Saves rendered SQL for the artifacts. Fails if rendering gave a warning that `--warn-error` makes an error.
    pub fn keep_sql(&self, sql: &str) -> Result<()> {
        *self.sql.lock() = Some(sql.to_owned());
        self.warnings.check().map(drop)
    }

    pub fn last_sql(&self) -> Option<String> {
        self.sql.lock().clone()
    }

    /// The node's query as a run would render it now.
    pub async fn query(&self) -> Result<String> {
        self.probed_query(None).await
    }

    async fn probed_query(&self, probe: Option<Arc<Probe>>) -> Result<String> {
        let invocation = &self.task.invocation;
        let mut is_incremental = false;
        if let Some(model) = self.node().model()
            && let Ok(Materialization::Stored(stored)) = &model.materialization
            && stored.is_incremental()
            && !stored.full_refresh(invocation.full_refresh)
        {
            is_incremental = self.task.project.engine.is_table(&model.table).await?;
        }
        let rendering = RenderOptions {
            is_incremental,
            probe,
            // As in dbt, a test reads all of its inputs under `--sample`.
            substitute: (self.task.substitute.clone())
                .filter(|_| invocation.empty || self.node().model().is_some()),
            ..self.rendering(&self.task.connection())
        };
        Ok(self.compile(self.id, rendering)?.sql)
    }

    pub fn run(self) -> BoxFuture<'static, NodeResult> {
        Box::pin(async move {
            let (started_at, id) = (Utc::now(), &self.node().unique_id);
            let span = tracing::info_span!(target: "accrete", "node", unique_id = id.as_str());
            let running = crate::phase::measure(self.execute().boxed());
            let (mut ended, timings) = running.instrument(span).await;
            if let Ok(Status::Success(outcome)) = ended.as_mut().map(|it| &mut it.status) {
                outcome.timings = timings;
            }
            NodeResult {
                started_at,
                elapsed: timings.total(),
                timings,
                ..self.finish(ended)
            }
        })
    }

    /// The node's result, with its warnings and its SQL.
    pub fn finish(&self, ended: Result<NodeResult>) -> NodeResult {
        let (node, invocation) = (self.node(), &self.task.invocation);
        let sql = self.sql.lock().take();
        let mut result = ended.unwrap_or_else(|error| {
            let message = sql_error::message(self.manifest(), node, sql.as_deref(), &error);
            NodeResult::new(node, Status::Executed).failed(error, message)
        });
        result.compiled_sql = sql.map(|sql| redact::without_credentials(&sql).into_owned());
        if let Some(sql) = &result.compiled_sql {
            match artifacts::write_compiled(self.manifest(), node, sql) {
                Ok(path) => result.compiled_path = Some(path),
                // Writing the file is the whole purpose of `compile`, so there it is an error.
                Err(error) if invocation.command == Command::Compile => {
                    result = result.failed(error.clone(), error)
                }
                Err(error) => self.warnings.add(Warning::Other(error.to_string())),
            }
        }
        self.warnings.conclude(result)
    }

    async fn execute(&self) -> Result<NodeResult> {
        let node = self.node();
        if let Some(fault) = &node.fault {
            return Err(Error::Config(fault.clone()));
        }
        self.warnings.check()?;
        let built = |outcome| NodeResult::new(node, Status::Success(outcome));
        let runs = self.task.invocation.command != Command::Compile && !node.is_ephemeral();
        match &node.kind {
            NodeKind::Model(model) if runs => self.build(model).boxed().await.map(built),
            NodeKind::Seed(seed) => seed::load(self, seed).boxed().await.map(built),
            NodeKind::Test(test) if runs => data_test::run(self, test).boxed().await,
            NodeKind::UnitTest(test) => unit_test::run(self, test).boxed().await,
            NodeKind::Source(source) => freshness::check(self, source).boxed().await,
            _ => (self.query().await).map(|_| NodeResult::new(node, Status::Compiled)),
        }
    }

    async fn build(&self, node: &ModelNode) -> Result<Outcome> {
        let RunContext {
            project,
            invocation,
            ..
        } = &self.task;
        let materialization = node.materialization.as_ref();
        let materialization = materialization.map_err(|message| Error::Config(message.clone()))?;
        let contract = Contract::of(self, node)?.map(Arc::new);
        let Materialization::Stored(stored) = materialization else {
            let probe = Arc::new(Probe::default());
            let query = async {
                let sql = self.probed_query(Some(Arc::clone(&probe))).await?;
                if let Some(contract) = &contract {
                    contract.check_view(self, &sql).await?;
                }
                Ok(sql)
            };
            let (query, trial) = (query.boxed(), invocation.is_trial());
            let outcome = materialize::view(project, self.id, query, trial, &self.log).await?;
            if !trial {
                self.manifest().keep_vars(self.id, &probe).await?;
            }
            return Ok(outcome);
        };
        let model = self.model(node, stored, contract.clone());
        if invocation.command == Command::Optimize {
            return project
                .engine
                .optimize(&stored.configure(model), &self.meter)
                .await;
        }
        materialize::stored(
            project,
            self.id,
            stored,
            self.guarded(model, contract)?,
            self.options(stored),
            &self.log,
        )
        .await
    }

    /// Adds to `model` the constraints and tests that its staged rows must pass.
    pub fn guarded(&self, mut model: Model, contract: Option<Arc<Contract>>) -> Result<Model> {
        if let Some(contract) = contract.filter(|contract| contract.checks_staged_rows()) {
            model = model
                .check(move |context, written| Arc::clone(&contract).check_rows(context, written));
        }
        data_test::before_publishing(self, model)
    }

    /// The model with its query and logic fingerprint, but none of its settings.
    pub fn model(
        &self,
        node: &ModelNode,
        stored: &StoredConfig,
        contract: Option<Arc<Contract>>,
    ) -> Model {
        let (job, may_increment) = (self.clone(), stored.is_incremental());
        let model = Model::new(node.table.clone(), move |context: ModelContext| {
            let is_incremental = may_increment && context.is_incremental();
            job.clone().rows(context, is_incremental, contract.clone())
        });
        let model = model.indexed(self.manifest().graph.looked_up_keys(self.id));
        match may_increment
            .then(|| self.manifest().logic(self.id))
            .flatten()
        {
            Some(logic) => model.logic(&logic.text).chosen_by(logic.chosen_by),
            None => model,
        }
    }

    /// Renders and plans the model. This runs for each batch and each attempt, since a commit conflict may change
    /// `is_incremental()`.
    fn rows(
        self,
        mut context: ModelContext,
        is_incremental: bool,
        contract: Option<Arc<Contract>>,
    ) -> BoxFuture<'static, Result<DataFrame>> {
        Box::pin(async move {
            let rendering = RenderOptions {
                is_incremental,
                batch: context.batch().cloned(),
                substitute: self.task.substitute.clone(),
                ..self.rendering(&context.connection())
            };
            let Compiled { sql, inputs } = if context.is_aside {
                let quiet = RenderOptions {
                    log: None,
                    warn: None,
                    ..rendering
                };
                self.manifest().compile(self.id, quiet)?
            } else {
                self.compile(self.id, rendering)?
            };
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
            let rows = context.sql(&sql).await?;
            self.warnings.check()?;
            match contract {
                Some(contract) => contract.conform(context, rows).await,
                None => Ok(rows),
            }
        })
    }

    pub fn options(&self, stored: &StoredConfig) -> RunOptions {
        let invocation = &self.task.invocation;
        let failed = invocation.failed_batches(&self.node().unique_id);
        let (batches, full_refresh) = if stored.is_microbatch() && !failed.is_empty() {
            // Never a full refresh: with only the failed batches, it would drop all the others.
            (Batches::Only(failed.to_vec()), false)
        } else {
            let event_time = invocation.sample.clone().or(invocation.event_time.clone());
            (
                event_time.map_or(Batches::Due, Batches::Between),
                stored.full_refresh(invocation.full_refresh),
            )
        };
        RunOptions {
            full_refresh,
            refresh_mode: (invocation.refresh_mode).filter(|_| self.node().model().is_some()),
            allow_deletes: invocation.allow_deletes,
            batches,
            trial: invocation.is_trial(),
            meter: Arc::clone(&self.meter),
        }
    }
}

/// Wraps a query in brackets, without changing its line numbers.
pub(super) fn subquery(sql: &str) -> String {
    format!("({}\n)", sql.trim_end().trim_end_matches(';'))
}
