//! Runs a dbt project: the library's counterpart of `accrete build`.

mod arguments;
mod artifacts;
mod checks;
mod clean;
mod contract;
mod data_test;
mod freshness;
mod hooks;
mod indexes;
mod init;
mod inspect;
mod invocation;
mod materialize;
mod operations;
mod recovery;
mod results;
mod retry;
mod schedule;
mod seed;
mod selected_models;
mod selection;
mod sql_error;
mod task;
mod unit_test;
mod warnings;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use serde_json::json;

pub use clean::clean;
pub use freshness::SourceAge;
pub use init::init;
pub use inspect::{ListFormat, Listing, Preview};
pub use invocation::{Command, Invocation, Operation, Unfinished};
pub use results::{Event, NodeResult, RunResults, Status};
pub(crate) use selected_models::SelectedModel;

use crate::dbt::project::{
    Log, Manifest, NodeId, ProjectDefinitions, ProjectOptions, RenderOptions, RunPhase, WarnError,
};
use crate::dbt::template::Map;
use crate::error::{Error, Result};
use crate::{Connection, Engine};
use arguments::Arguments;
use task::RunContext;
use warnings::NodeWarnings;

/// A dbt project, read for one target and one set of vars.
///
/// ```no_run
/// use accrete::{Invocation, Project, ProjectOptions};
///
/// # async fn example() -> accrete::Result<()> {
/// let project = Project::load(&ProjectOptions::new("shop").with_vars("{month: 3}")?)?;
/// let results = project.run(&Invocation::default().select("orders+")).await?;
/// assert!(results.is_success());
/// project.engine().query("select count(*) from orders").await?.show().await?;
/// # Ok(())
/// # }
/// ```
///
/// Loading fixes `invocation_id` and `run_started_at`, so load the project again for each run
/// whose models use them.
#[derive(Clone)]
pub struct Project {
    manifest: Arc<Manifest>,
    engine: Engine,
    /// The Jinja globals of the current run.
    globals: Arc<Map>,
    freezes_clock: bool,
    /// The warnings of the node that is running.
    warnings: Option<Arc<NodeWarnings>>,
}

impl std::fmt::Debug for Project {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Project")
            .field("name", &self.name())
            .field("target", &self.target())
            .finish_non_exhaustive()
    }
}

impl Project {
    /// Reads the project's files and checks its graph. Touches no table.
    pub fn load(options: &ProjectOptions) -> Result<Self> {
        // A session takes about as long to set up as a small project takes to read.
        let session = std::thread::Builder::new().spawn(Engine::new_session);
        let manifest = Arc::new(Manifest::load(options)?);
        let session = session.ok().and_then(|thread| thread.join().ok());
        let session = session.unwrap_or_else(Engine::new_session);
        let target = &manifest.target;
        let engine = Engine::open_in(session, target.lake.as_ref(), target.stores.clone())?
            .with_defaults(&target.database, &target.schema)
            .with_base_dir(&manifest.root);
        let engine = match &target.cluster {
            Some(url) => engine.with_cluster_at(url, target.cluster_threshold)?,
            None => engine,
        };
        Ok(Self {
            engine: ProjectDefinitions::install(&manifest, engine, RenderOptions::default()),
            manifest,
            globals: Arc::default(),
            freezes_clock: false,
            warnings: None,
        })
    }

    /// The engine that runs the models. Functions and data registered with it are visible to
    /// them, and its queries can name the project's models and sources.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Changes the project's engine, for example to add [settings](Engine::with_setting) or optimizer rules.
    pub fn with_engine(self, change: impl FnOnce(Engine) -> Result<Engine>) -> Result<Self> {
        let engine = change(self.engine)?;
        Ok(Self {
            engine: ProjectDefinitions::install(&self.manifest, engine, RenderOptions::default()),
            ..self
        })
    }

    /// The project's name.
    pub fn name(&self) -> &str {
        &self.manifest.name
    }

    /// The project's folder.
    pub fn root(&self) -> &Path {
        &self.manifest.root
    }

    /// The name of the target in use.
    pub fn target(&self) -> &str {
        &self.manifest.target.name
    }

    /// The lake's path or URL.
    pub fn lake(&self) -> &str {
        &self.manifest.target.lake
    }

    /// The scheduler of the cluster that large models go to, if there is one.
    pub fn cluster(&self) -> Option<&str> {
        self.manifest.target.cluster.as_deref()
    }

    /// The id that templates, logs and artifacts give for this load of the project.
    pub fn invocation_id(&self) -> &str {
        &self.manifest.invocation_id
    }

    /// Runs the selected nodes in the graph's order, between the project's `on-run-start` and
    /// `on-run-end`, and writes dbt's artifacts and the compiled SQL under its `target-path`.
    ///
    /// A node that fails is reported in the results, and its descendants are skipped. An error means
    /// that no node was started, or under `--warn-error` that the artifacts could not be written.
    pub async fn run(&self, invocation: &Invocation) -> Result<RunResults> {
        self.run_with(invocation, |_| {}).await
    }

    /// Like [`Self::run`], and calls `on_event` as the run progresses.
    pub async fn run_with(
        &self,
        invocation: &Invocation,
        mut on_event: impl FnMut(Event),
    ) -> Result<RunResults> {
        let started = Instant::now();
        let invocation = invocation.over(&self.manifest.flags)?;
        let plan = selection::RunPlan::new(&self.manifest, &invocation).await?;
        on_event(plan.event(&self.manifest));
        (plan.warnings.iter().cloned().map(Event::Warning)).for_each(&mut on_event);

        let task = self.task(invocation, &plan.nodes)?;
        let mut results = Vec::new();
        if task.invocation.command == Command::RunOperation {
            results.push(operations::call(&task, &mut on_event).await?);
        } else {
            // Temporary tables last from the first hook to the last.
            let connection = task.connection();
            let hooks = operations::RunHooks {
                task: &task,
                connection: &connection,
                hooks: &plan.hooks,
            };
            hooks
                .run(RunPhase::Start, &mut results, &mut on_event)
                .await;
            schedule::run(&task, &plan.nodes, &mut results, &mut on_event).await;
            task.forget_removed_checks().await;
            hooks.run(RunPhase::End, &mut results, &mut on_event).await;
        }
        let mut run = RunResults {
            results,
            warnings: plan.warnings,
            elapsed: started.elapsed(),
        };
        // The tables are already committed, so failing to write artifacts is only a warning.
        if let Err(error) = artifacts::write_json(&self.manifest, &task.invocation, &run) {
            let options = task.invocation.warning_options();
            for warning in options.check([error.to_string().into()])? {
                on_event(Event::Warning(warning.clone()));
                run.warnings.push(warning);
            }
        }
        Ok(run)
    }

    /// The context that all nodes of one run share.
    fn task(&self, invocation: Invocation, selected: &[NodeId]) -> Result<RunContext> {
        let manifest = &self.manifest;
        manifest.view_vars.forget();
        let arguments = Arguments::new(manifest, &invocation);
        let arguments = serde_json::to_value(arguments).map_err(Error::internal)?;
        let flags = json!({
            "WHICH": invocation.command,
            "EMPTY": invocation.empty,
            "STORE_FAILURES": invocation.store_failures,
            "FAIL_FAST": invocation.fail_fast == Some(true),
            "WARN_ERROR": invocation.warning_options().error == WarnError::all().error,
            "WRITE_JSON": invocation.write_json != Some(false),
        });
        let selected = selected
            .iter()
            .map(|id| manifest.graph.nodes[*id].unique_id.as_str());
        let globals = Arc::new(Map::from_iter([
            ("flags".to_owned(), flags),
            ("invocation_args_dict".to_owned(), arguments),
            ("selected_resources".to_owned(), selected.collect()),
        ]));
        let substitute = task::narrowing(manifest, &invocation);
        let views = RenderOptions {
            globals: Arc::clone(&globals),
            substitute: substitute.clone(),
            freezes_clock: self.freezes_clock,
            ..RenderOptions::default()
        };
        Ok(RunContext {
            project: Self {
                engine: ProjectDefinitions::install(manifest, self.engine.clone(), views.clone()),
                globals,
                ..self.clone()
            },
            invocation: Arc::new(invocation),
            substitute,
            views,
            passed: Arc::default(),
            has_new_records: Arc::default(),
        })
    }

    /// Fails if the running node has had a warning that `--warn-error` makes an error.
    fn check_warnings(&self) -> Result<()> {
        (self.warnings.iter()).try_for_each(|warnings| warnings.check().map(drop))
    }

    /// What every template of the run is rendered with.
    fn rendering(&self, connection: &Connection, log: &Log) -> RenderOptions {
        RenderOptions {
            connection: Some(connection.clone()),
            log: Some(Arc::clone(log)),
            warn: self.warnings.as_ref().map(NodeWarnings::sink),
            globals: Arc::clone(&self.globals),
            freezes_clock: self.freezes_clock,
            ..RenderOptions::default()
        }
    }
}
