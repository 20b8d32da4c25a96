//! The engine: a lake, a SQL session, and the loop that commits a model.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::MemTable;
use datafusion::common::TableReference;
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{AggregateUDF, LogicalPlan, LogicalPlanBuilder, ScalarUDF};
use datafusion::prelude::{DataFrame, SessionContext};
use serde_json::json;

use super::attempt::{Attempt, Proposal};
use super::fold::fold;
use super::{Action, Figures, Model, Outcome};
use crate::catalog::{Catalog, Definitions, Scope, TableName};
use crate::error::{Error, Result};
use crate::sql;
use crate::storage::{Location, Meter};
use crate::strategy::Planner;
use crate::table::{Commit, NewSchema, Staged};

const ATTEMPTS: u32 = 20;

/// Settings for one run of a model.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    /// Rebuilds an incremental model's table from its query alone.
    pub full_refresh: bool,
    /// Counts the run's work as it happens. Use a new one for each run.
    pub meter: Arc<Meter>,
}

/// Runs models and queries on one lake. Clones share their registered data and functions.
#[derive(Clone)]
pub struct Engine {
    catalog: Catalog,
    session: SessionContext,
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("lake", &self.catalog.lake.to_string())
            .finish_non_exhaustive()
    }
}

impl Engine {
    /// An engine on the lake in the folder `lake`, which the first commit creates.
    ///
    /// A name with no database or schema means `lake.main`, unless [`with_defaults`](Self::with_defaults) says otherwise.
    pub fn open(lake: impl AsRef<Path>) -> Result<Self> {
        let mut state = sql::session_state();
        // Dealing batches out in turn would shuffle ordered input, and force a clustered write to sort.
        state
            .config_mut()
            .options_mut()
            .optimizer
            .enable_round_robin_repartition = false;
        let catalog = Catalog {
            lake: Location::parse(&lake.as_ref().to_string_lossy(), Path::new("."))?,
            defaults: ("lake".into(), "main".into()),
            base_dir: ".".into(),
            definitions: None,
            registered: Arc::default(),
        };
        Ok(Self {
            catalog,
            session: SessionContext::new_with_state(state),
        })
    }

    /// Sets the database and schema of names that give none.
    pub fn with_defaults(mut self, database: &str, schema: &str) -> Self {
        self.catalog.defaults = (database.into(), schema.into());
        self
    }

    /// Sets the folder at which relative file paths in SQL start, instead of the current one.
    pub fn with_base_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.catalog.base_dir = folder.into();
        self
    }

    /// Adds views and aliases, such as those of a project.
    pub fn with_definitions(mut self, definitions: Arc<dyn Definitions>) -> Self {
        self.catalog.definitions = Some(definitions);
        self
    }

    /// Makes a function available to SQL.
    pub fn register_udf(&self, function: ScalarUDF) {
        self.session.register_udf(function);
    }

    /// Makes an aggregate function available to SQL.
    pub fn register_udaf(&self, function: AggregateUDF) {
        self.session.register_udaf(function);
    }

    /// Makes Arrow data available under `name`, in place of any earlier. For no rows, give one empty batch.
    pub fn register_batches(&self, name: &str, batches: Vec<RecordBatch>) -> Result<()> {
        let no_schema = || {
            Error::Config(format!(
                "{name} has no batch to take its columns from; give an empty one"
            ))
        };
        let table = MemTable::try_new(
            batches.first().ok_or_else(no_schema)?.schema(),
            vec![batches],
        )?;
        let scan = LogicalPlanBuilder::scan(
            TableReference::bare(name),
            provider_as_source(Arc::new(table)),
            None,
        )?;
        self.register(name, scan.build()?);
        Ok(())
    }

    /// Makes a `DataFrame` available under `name`. It runs each time that it is read.
    pub fn register_dataframe(&self, name: &str, rows: DataFrame) {
        self.register(name, rows.into_unoptimized_plan());
    }

    /// Runs a model, as one atomic and durable commit.
    pub async fn run(&self, model: &Model) -> Result<Outcome> {
        self.run_with(model, RunOptions::default()).await
    }

    /// Like [`run`](Self::run), with settings.
    pub async fn run_with(&self, model: &Model, options: RunOptions) -> Result<Outcome> {
        let (name, meter) = (&self.catalog.complete(&model.name.0)?, &options.meter);
        let stage = |scope| async move {
            Attempt::new(model, name, meter, scope)
                .stage(options.full_refresh)
                .await
        };
        self.commit(name, meter, stage).await
    }

    /// Checks that a view's query can be planned. A table of that name gets an empty version that
    /// is marked as a view, so that no reader takes its rows for current.
    pub async fn run_view(&self, name: &TableName, query: &str) -> Result<Outcome> {
        let meter = &Arc::default();
        let scope = self.scope(meter);
        scope.analyze(scope.plan(query).await?)?;
        if self.is_table(name).await? {
            let stage = |scope: Scope| async move {
                let gone =
                    || Error::NotFound(format!("the table {name} was deleted during the run"));
                let base = scope.snapshot(name).await?.ok_or_else(gone)?;
                let next = NewSchema::View(base.schema().clone());
                let staged = Arc::new(Staged::new(
                    &self.catalog.location(name)?,
                    Some(base),
                    next,
                    meter,
                )?);
                Ok(Proposal {
                    staged,
                    action: Action::View,
                    rows: Figures::default(),
                })
            };
            self.commit(name, meter, stage).await?;
        }
        Ok(Outcome {
            action: Action::View,
            version: None,
            figures: Figures::default().metered(meter),
            warnings: meter.warnings(),
        })
    }

    /// Whether the lake holds a table of that name.
    pub async fn is_table(&self, name: &TableName) -> Result<bool> {
        Ok(self
            .scope(&Arc::default())
            .snapshot(name)
            .await?
            .is_some_and(|table| !table.is_view()))
    }

    /// Plans a query over the latest version of the lake's tables, registered data and files.
    pub async fn query(&self, query: &str) -> Result<DataFrame> {
        self.query_with(query, &Arc::default()).await
    }

    /// Like [`query`](Self::query), with its reads and warnings noted on `meter`.
    pub async fn query_with(&self, query: &str, meter: &Arc<Meter>) -> Result<DataFrame> {
        let scope = self.scope(meter);
        let plan = scope.analyze(scope.plan(query).await?)?;
        let planner = Planner {
            state: scope.state().clone(),
            relations: Arc::new(scope),
        };
        Ok(DataFrame::new(
            planner.state.as_ref().clone(),
            fold(&planner, plan).await?,
        ))
    }

    /// Lets `context` read the lake's tables and views as `database.schema.name`. Each of its
    /// queries sees their latest version. Call it again for schemas that are created later.
    pub async fn serve(&self, context: &SessionContext) -> Result<()> {
        self.catalog.serve(Arc::new(self.state()), context).await
    }

    /// Stages and commits a change. The loser of a commit starts again from the winner's version.
    async fn commit<F>(
        &self,
        name: &TableName,
        meter: &Arc<Meter>,
        stage: impl Fn(Scope) -> F,
    ) -> Result<Outcome>
    where
        F: Future<Output = Result<Proposal>>,
    {
        let outcome = |action, version, rows: Figures| Outcome {
            action,
            version,
            figures: rows.metered(meter),
            warnings: meter.warnings(),
        };
        for attempt in 0..ATTEMPTS {
            let Proposal {
                staged,
                action,
                rows,
            } = stage(self.scope(meter)).await?;
            if staged.is_empty() && action != Action::Built {
                return Ok(outcome(Action::Unchanged, staged.base_version(), rows));
            }
            let operation = match &action {
                Action::Incremented { strategy } => strategy.to_uppercase(),
                Action::View => "REPLACE WITH VIEW".into(),
                _ => "CREATE OR REPLACE TABLE AS SELECT".into(),
            };
            if let Commit::Done { version } = staged
                .commit(&operation, json!(rows.metered(meter)))
                .await?
            {
                return Ok(outcome(action, Some(version), rows));
            }
            // A random share of a growing wait keeps rivals from meeting again.
            let share = f64::from(uuid::Uuid::new_v4().as_bytes()[0]) / 255.0;
            tokio::time::sleep(Duration::from_millis(10 << attempt.min(8)).mul_f64(share)).await;
        }
        Err(Error::Contended {
            table: self.catalog.location(name)?.to_string(),
            attempts: ATTEMPTS,
        })
    }

    fn register(&self, name: &str, plan: LogicalPlan) {
        self.catalog
            .registered
            .write()
            .insert(name.to_lowercase(), plan);
    }

    /// The session, with its clock read now.
    fn state(&self) -> SessionState {
        self.session.state()
    }

    fn scope(&self, meter: &Arc<Meter>) -> Scope {
        Scope::new(self.catalog.clone(), Arc::new(self.state()), meter.clone())
    }
}
