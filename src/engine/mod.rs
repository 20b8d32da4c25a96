//! Runs one typed model or script: plan, stage, commit, and again if another writer got there first.
//!
//! This is the library's entry. It knows nothing of dbt's files.

mod attempt;
mod check;
mod commit;
mod compare;
mod connection;
mod context;
mod dry_run;
mod expiry;
mod export;
mod file_types;
mod final_order;
mod fingerprint;
mod hooks;
mod input_record;
mod inspection;
mod layout;
mod logic;
mod microbatch;
mod mirror;
mod model;
mod observe;
mod outcome;
mod overwrite;
mod placement;
mod recovery;
mod retry;
mod script;
mod settings;
mod state_audit;
mod state_tables;
mod stateful;
mod statements;
mod transaction;
mod view;
mod watermark;
mod widening;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::execution::SessionState;
use datafusion::prelude::{DataFrame, SessionContext};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use object_store::ObjectStore;

use crate::catalog::{Catalog, Scope, TableName};
use crate::error::Result;
use crate::exec::fold;
use crate::exec::memory::Memory;
use crate::sql::statement::Statement;
use crate::sql::{self, statement};
use crate::storage::{Location, Meter, Stores};
use crate::strategy::{OnSchemaChange, RefreshMode};
use attempt::Attempt;
pub(crate) use check::{Check, CheckMethod, Checked, Checker, FAILING_ROWS};
use commit::commit;
use connection::Lake;
pub use connection::{Connection, Executed};
pub use context::ModelContext;
pub(crate) use dry_run::DryRun;
pub(crate) use export::{Export, Format};
use hooks::Place;
pub(crate) use inspection::{Inspection, Rebuild};
pub use layout::ClusterKey;
pub(crate) use microbatch::BatchStatus;
pub use microbatch::Batches;
use microbatch::Runner;
pub(crate) use mirror::REFRESH;
use model::Materialization;
pub use model::{Model, ModelName};
pub use outcome::{Action, Outcome};
pub use recovery::Restored;
pub(crate) use script::Script;
use transaction::Transaction;

type Clock = dyn Fn() -> DateTime<Utc> + Send + Sync;

/// Settings for one run of a model.
#[derive(Debug, Clone, Default)]
pub struct RunOptions {
    /// Rebuilds the model's table from its query alone.
    pub full_refresh: bool,
    /// Takes the place of the model's own [`refresh_mode`](Model::refresh_mode).
    pub refresh_mode: Option<RefreshMode>,
    /// Lets an `auto` model, or a microbatch model that follows its inputs, drop rows whose source
    /// files have gone, and `insert_overwrite` replace a partition by a part of it. Without it such a
    /// run fails, since the table may be their only copy.
    pub allow_deletes: bool,
    /// Which batches a microbatch model builds.
    pub batches: Batches,
    /// Says that the model's rows are only a sample. They are then committed only to a table that
    /// is new or that a trial built, and which the next ordinary run rebuilds. Any other is left as it is.
    pub trial: bool,
    /// Counts the run's work as it happens. Use a new one for each run.
    pub meter: Arc<Meter>,
}

/// Runs models and queries on one lake. Clones share their registered data and functions.
#[derive(Clone)]
pub struct Engine {
    pub(super) catalog: Catalog,
    session: SessionContext,
    clock: Arc<Clock>,
    placement: placement::Placement,
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("lake", &self.catalog.lake.to_string())
            .finish_non_exhaustive()
    }
}

impl Engine {
    /// An engine on the lake in the folder `lake`, which the first commit creates. It may be a
    /// URL such as `s3://bucket/lake`, which is reached as [the environment says](Stores).
    ///
    /// A name with no database or schema means `lake.main`, unless [`with_defaults`](Self::with_defaults) says otherwise.
    pub fn open(lake: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(lake, Stores::default())
    }

    /// Like [`open`](Self::open), with settings for the object stores of the lake and of the files that SQL names.
    pub fn open_with(lake: impl AsRef<Path>, stores: Stores) -> Result<Self> {
        Self::open_in(Self::new_session(), lake.as_ref(), stores)
    }

    pub(crate) fn new_session() -> SessionState {
        crate::exec::session(Memory::of_process())
    }

    pub(crate) fn open_in(session: SessionState, lake: &Path, stores: Stores) -> Result<Self> {
        let lake = stores.lake(&lake.to_string_lossy(), Path::new("."))?;
        Ok(Self::at(session, lake, stores))
    }

    /// An engine on the lake under `prefix` in a store of your own. Commits rest on the store
    /// refusing a put in `PutMode::Create` where the object exists, which is tried before the first write.
    pub fn on_store(store: Arc<dyn ObjectStore>, prefix: object_store::path::Path) -> Self {
        Self::at(
            Self::new_session(),
            Location::new(store, prefix).for_commits(),
            Stores::default(),
        )
    }

    fn at(state: SessionState, lake: Location, stores: Stores) -> Self {
        Self {
            catalog: Catalog::new(lake, stores),
            session: SessionContext::new_with_state(state),
            clock: Arc::new(Utc::now),
            placement: Default::default(),
        }
    }

    /// Runs a model, as one atomic and durable commit.
    pub async fn run(&self, model: &Model) -> Result<Outcome> {
        self.run_with(model, RunOptions::default()).await
    }

    /// Like [`run`](Self::run), with settings.
    pub async fn run_with(&self, model: &Model, options: RunOptions) -> Result<Outcome> {
        self.connection().run(model, options).await
    }

    /// Runs a model among the temporary tables that this engine has.
    pub(super) fn run_here<'a>(
        &'a self,
        model: &'a Model,
        options: RunOptions,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let meter = options.meter.clone();
        let run = self.with_workers(model, &meter, |engine| engine.run_model(model, options));
        self.observed(model, run)
    }

    fn run_model(self, model: &Model, options: RunOptions) -> BoxFuture<'_, Result<Outcome>> {
        Box::pin(async move {
            let mut base = self.attempt(model, &options)?;
            let increments = match &model.materialization {
                Materialization::Microbatch(settings) => {
                    return Runner::run(base, settings, &options.batches, options.full_refresh)
                        .boxed()
                        .await;
                }
                Materialization::Snapshot(_) => {
                    base.model.on_schema_change = OnSchemaChange::AppendNewColumns;
                    true
                }
                Materialization::Incremental(_)
                | Materialization::Table
                | Materialization::Files(_) => !options.full_refresh,
                _ => false,
            };
            let retry = (base.scope.types.memory.as_mut())
                .map(|it| it.retry.insert(Arc::default()).clone());
            // To its hooks, a table is never incremental.
            let place = Place::whole_run(increments && model.strategy().is_some(), None);
            let stage = |scope, transaction| -> BoxFuture<'_, _> {
                let attempt = base.within(scope, transaction);
                let change = attempt.clone().stage(increments);
                let staged = attempt.clone().between_hooks(place.clone(), change);
                Box::pin(async move {
                    staged.await?;
                    Ok(attempt.table().await?.map(|table| table.number()))
                })
            };
            let scope = || self.scope(&options.meter);
            let (seen, mut outcome) = loop {
                match commit(&base.transaction, scope, stage).await {
                    // The attempt has learnt how to read its files.
                    Err(_) if retry.as_ref().is_some_and(|it| it.take()) => {}
                    committed => break committed.map_err(|it| it.in_table(&base.name))?,
                }
            };
            match &model.materialization {
                _ if base.model.is_stateful() => outcome.version = outcome.version.or(seen),
                Materialization::View => (outcome.action, outcome.version) = (Action::View, None),
                Materialization::Files(export) if outcome.version.is_some() => {
                    let location = export.location.clone();
                    (outcome.action, outcome.version) = (Action::Exported { location }, None);
                }
                _ => {}
            }
            Ok(outcome)
        })
    }

    /// Does at once the upkeep that runs do a little at a time: rewrites the model's files that are
    /// small, hold dead rows or overlap, and mends its key indexes. The model's
    /// query is not run, and no row changes.
    pub async fn optimize(&self, model: &Model, meter: &Arc<Meter>) -> Result<Outcome> {
        let work = |engine: Self| engine.optimize_model(model, meter).boxed();
        (self.observed(model, self.with_workers(model, meter, work))).await
    }

    async fn optimize_model(self, model: &Model, meter: &Arc<Meter>) -> Result<Outcome> {
        let base = self.attempt(model, &RunOptions::default())?;
        let stage = |scope, transaction| {
            let attempt = base.within(scope, transaction);
            let work = async move {
                let stored = attempt.scope.version(&attempt.name).await?;
                // Its files lie outside the lake.
                if stored.is_some_and(|it| it.is_view() && it.is_readable()) {
                    return Ok(());
                }
                let step = attempt.step(attempt.optimize().await?);
                attempt.transaction.add(step).await
            };
            work.boxed()
        };
        let done = commit(&base.transaction, || self.scope(meter), stage);
        done.map_ok(|((), outcome)| outcome).boxed().await
    }

    /// Checks that a view's query can be planned. A table of that name gets an empty version that
    /// is marked as a view, so that no reader takes its rows for current.
    pub async fn run_view(&self, name: &TableName, query: &str) -> Result<Outcome> {
        self.run(&Model::sql(name.clone(), query).view()).await
    }

    /// Whether the lake holds a table of that name, other than one that a [trial](RunOptions::trial) built.
    pub async fn is_table(&self, name: &TableName) -> Result<bool> {
        let table = self.scope(&Arc::default()).version(name).await?;
        Ok(table.is_some_and(|table| !table.is_view() && !table.is_trial()))
    }

    /// How many rows the table has, if incremental runs have written it, and else 0.
    pub(crate) async fn incremental_rows(&self, name: &TableName) -> Result<u64> {
        match self.scope(&Arc::default()).version(name).await? {
            Some(table) if table.logic().is_some() && !table.is_trial() => {
                table.files().live_rows().await
            }
            _ => Ok(0),
        }
    }

    /// A new connection, for statements and for questions about tables.
    pub fn connection(&self) -> Connection {
        Connection {
            lake: Lake::Latest(Arc::new(self.apart())),
            transaction: Transaction::default(),
        }
    }

    /// The same engine, with temporary tables of its own.
    pub(super) fn apart(&self) -> Self {
        let mut engine = self.clone();
        engine.catalog.temporary = Arc::default();
        engine
    }

    /// Runs a script on a [new connection](Connection::execute).
    pub async fn execute(&self, sql: &str) -> Result<Executed> {
        self.connection().execute(sql).await
    }

    /// Plans a query over the latest version of the lake's tables, registered data and files.
    pub async fn query(&self, query: &str) -> Result<DataFrame> {
        self.query_with(query, &Arc::default()).await
    }

    /// Like [`query`](Self::query), with its reads and warnings noted on `meter`.
    pub async fn query_with(&self, query: &str, meter: &Arc<Meter>) -> Result<DataFrame> {
        self.query_in(&self.scope(meter), query).await
    }

    /// Like [`query_with`](Self::query_with), but JSON keeps its type.
    pub(crate) async fn query_with_json(
        &self,
        query: &str,
        meter: &Arc<Meter>,
    ) -> Result<DataFrame> {
        self.frame_in(&self.scope(meter), query).await
    }

    pub(super) async fn query_in(&self, scope: &Scope, query: &str) -> Result<DataFrame> {
        let (state, plan) = self.frame_in(scope, query).await?.into_parts();
        Ok(DataFrame::new(state, sql::json_as_text(plan)?))
    }

    async fn frame_in(&self, scope: &Scope, query: &str) -> Result<DataFrame> {
        let plan = match scope.plan(query).await {
            Err(_) if is_question(query) => {
                return Ok(self.session.read_batch(self.execute(query).await?.rows)?);
            }
            plan => scope.analyze(plan?)?,
        };
        let planner = scope.planner();
        let plan = crate::exec::share(&planner.state, &fold(&planner, plan).await?).await;
        Ok(DataFrame::new(planner.state.as_ref().clone(), plan))
    }

    /// Lets `context` read the lake's tables and views as `database.schema.name`. Each of its
    /// queries sees their latest version. Call it again for schemas that are created later.
    pub async fn serve(&self, context: &SessionContext) -> Result<()> {
        self.catalog.serve(Arc::new(self.state()), context).await
    }

    /// The session, with its clock read now.
    pub(super) fn state(&self) -> SessionState {
        let mut state = self.session.state();
        state.execution_props_mut().query_execution_start_time = Some((self.clock)());
        self.placement.configure(&mut state);
        state
    }

    pub(super) fn scope(&self, meter: &Arc<Meter>) -> Scope {
        Scope::new(self.catalog.clone(), Arc::new(self.state()), meter.clone())
    }

    /// An attempt that can read, and from which those that commit take their settings.
    fn attempt(&self, model: &Model, options: &RunOptions) -> Result<Attempt> {
        let name = self.catalog.complete(&model.name.0)?;
        let model = model.clone().refresh_mode(match options.refresh_mode {
            _ if options.trial && model.is_table() => RefreshMode::Full,
            given => given.unwrap_or(model.refresh_mode),
        });
        Ok(Attempt {
            transaction: Transaction::new(Some((name.clone(), model.clone())), options.trial),
            scope: (self.scope(&options.meter)).remembering(model.type_memory(&name, options)),
            model,
            untyped: Arc::default(),
            name,
            allow_deletes: options.allow_deletes,
        })
    }
}

/// Whether `sql` is one of the statements that are no query, but only read.
fn is_question(sql: &str) -> bool {
    let script = statement::parse(sql).unwrap_or_default();
    matches!(script[..], [Statement::Describe(_) | Statement::ShowTables])
}
