//! Runs a dbt project: the library's counterpart of `accrete build`.

mod arguments;
mod artifacts;
mod results;
mod retry;
mod schedule;
mod task;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use chrono::{DateTime, NaiveDateTime, Utc};
use serde::{Deserialize, Serialize};

pub use results::{Event, NodeResult, RunResults, Status};

use crate::Engine;
use crate::error::{Error, Result};
use crate::project::{Manifest, NodeId, ProjectDefinitions, ProjectOptions, Resource};
use task::Task;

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
}

/// What to do with the selected models and snapshots.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Command {
    /// Build both, and warn of the seeds and tests that dbt would also run.
    #[default]
    Build,
    /// Build the models.
    Run,
    /// Update the snapshots.
    Snapshot,
    /// Tidy the files of their tables, as [`Engine::optimize`] does.
    Optimize,
    /// Render their SQL, and write nothing to the lake.
    Compile,
}

/// What a run left undone, by dbt's id of each node. A microbatch model that got as far as its
/// batches has the windows of those that failed.
pub type Unfinished = BTreeMap<String, Vec<Range<DateTime<Utc>>>>;

/// A command with its selection. The default builds everything.
#[derive(Debug, Clone, Default)]
pub struct Invocation {
    /// What to do.
    pub command: Command,
    /// Selectors in dbt's syntax, such as `+orders` or `tag:daily`. Empty means every model.
    pub select: Vec<String>,
    /// Selectors of models to leave out.
    pub exclude: Vec<String>,
    /// Whether incremental models are rebuilt from nothing.
    pub full_refresh: bool,
    /// The stretch that microbatch models build, in each one's own time zone. By default, what is due.
    pub event_time: Option<Range<NaiveDateTime>>,
    /// What to run in place of the selection. [`Project::load_retry`] sets it.
    pub unfinished: Option<Unfinished>,
    /// How many models may run at once. By default the target's `threads`, or else one per core.
    pub threads: Option<usize>,
}

impl Invocation {
    /// Adds a selector.
    pub fn select(mut self, selector: impl Into<String>) -> Self {
        self.select.push(selector.into());
        self
    }

    /// The batches of the node `unique_id` that are retried.
    fn failed_batches(&self, unique_id: &str) -> &[Range<DateTime<Utc>>] {
        let windows = self
            .unfinished
            .as_ref()
            .and_then(|nodes| nodes.get(unique_id));
        windows.map_or(&[], Vec::as_slice)
    }
}

impl Project {
    /// Reads the project's files and checks its graph. Touches no table.
    pub fn load(options: &ProjectOptions) -> Result<Self> {
        let manifest = Arc::new(Manifest::load(options)?);
        let target = &manifest.target;
        let engine = Engine::open(&target.lake)?
            .with_defaults(&target.database, &target.schema)
            .with_base_dir(&manifest.root)
            .with_definitions(Arc::new(ProjectDefinitions(Arc::clone(&manifest))));
        Ok(Self { manifest, engine })
    }

    /// The engine that runs the models. Functions and data registered with it are visible to
    /// them, and its queries can name the project's models and sources.
    pub fn engine(&self) -> &Engine {
        &self.engine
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

    /// Where the tables lie.
    pub fn lake(&self) -> &str {
        &self.manifest.target.lake
    }

    /// Runs the selected models in the graph's order, and writes `run_results.json` and the
    /// compiled SQL under the project's `target-path`.
    ///
    /// An error means that no model was started. A model that fails is reported in the results,
    /// and its descendants are skipped.
    pub async fn run(&self, invocation: &Invocation) -> Result<RunResults> {
        self.run_with(invocation, |_| {}).await
    }

    /// As [`Self::run`], and tells `on_event` what happens as it happens.
    pub async fn run_with(
        &self,
        invocation: &Invocation,
        mut on_event: impl FnMut(Event),
    ) -> Result<RunResults> {
        let started = Instant::now();
        let mut warnings = self.manifest.warnings.clone();
        let selected = self.prepare(invocation, &mut warnings).await?;
        let nodes = &self.manifest.graph.nodes;
        let snapshots = selected
            .iter()
            .filter(|id| nodes[**id].is_snapshot())
            .count();
        on_event(Event::Planned {
            models: selected.len() - snapshots,
            snapshots,
        });
        warnings
            .iter()
            .cloned()
            .map(Event::Warning)
            .for_each(&mut on_event);

        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (invocation.threads.filter(|threads| *threads > 0))
            .or(self.manifest.target.threads)
            .unwrap_or_else(cores);
        let task = Task {
            project: self.clone(),
            invocation: Arc::new(invocation.clone()),
        };
        let mut results = RunResults {
            results: schedule::run(&task, &selected, threads, &mut on_event).await,
            warnings,
            elapsed: started.elapsed(),
        };
        // The tables are committed by now, and a full disk under `target/` must not deny that.
        if let Err(error) = artifacts::write_run_results(&self.manifest, invocation, &results) {
            on_event(Event::Warning(error.to_string()));
            results.warnings.push(error.to_string());
        }
        Ok(results)
    }

    /// The models to run, once it is known to be safe to run them.
    async fn prepare(
        &self,
        invocation: &Invocation,
        warnings: &mut Vec<String>,
    ) -> Result<Vec<NodeId>> {
        if let Some(Range { start, end }) = &invocation.event_time
            && start >= end
        {
            return Err(Error::Config(format!(
                "--event-time-start ({start}) must be before --event-time-end ({end}), which is not included"
            )));
        }
        let writes = invocation.command != Command::Compile;
        if let Some(hook) = self.manifest.run_hook.filter(|_| writes) {
            return Err(Error::File {
                path: "dbt_project.yml".to_owned(),
                cause: format!(
                    "`{hook}` is not supported yet, and ignoring it could give other rows; remove it"
                ),
            });
        }
        let selected = self.select(invocation, warnings)?;
        if invocation.command == Command::Build {
            warnings.extend(self.manifest.left_out_of_build());
        }
        if selected.is_empty() {
            let kind = match invocation.command {
                Command::Snapshot => Resource::Snapshot,
                _ => Resource::Model,
            };
            warnings.push(format!("Nothing to do: no {} is selected", kind.name()));
        }
        if writes {
            self.manifest.guard(&selected).await?;
        }
        Ok(selected)
    }

    /// The chosen nodes that the command acts on, sorted.
    fn select(&self, invocation: &Invocation, warnings: &mut Vec<String>) -> Result<Vec<NodeId>> {
        let graph = &self.manifest.graph;
        let chosen = match &invocation.unfinished {
            None => graph.select(&invocation.select, &invocation.exclude, warnings)?,
            Some(unfinished) => (unfinished.keys())
                .filter_map(|unique_id| {
                    let id = graph
                        .nodes
                        .iter()
                        .position(|node| node.unique_id == *unique_id);
                    if id.is_none() {
                        warnings.push(format!(
                            "{unique_id} is no longer in the project, and is not retried"
                        ));
                    }
                    id
                })
                .collect(),
        };
        let is_wanted = |id: &NodeId| {
            graph.nodes[*id]
                .model()
                .is_some_and(|model| match invocation.command {
                    Command::Compile => true,
                    Command::Optimize => model.is_stored(),
                    Command::Build => !model.is_ephemeral(),
                    Command::Run => !model.is_ephemeral() && model.resource == Resource::Model,
                    Command::Snapshot => model.resource == Resource::Snapshot,
                })
        };
        Ok(chosen.into_iter().filter(is_wanted).collect())
    }
}
