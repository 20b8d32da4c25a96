//! The engine as explain, audit and advise see it. Nothing commits, except a repair.

use std::ops::Range;
use std::sync::Arc;

use chrono::NaiveDateTime;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan, ident};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::attempt::Attempt;
use super::commit::{commit, discard};
use super::hooks::Place;
use super::layout::stored_layout;
use super::logic::MIRROR;
use super::microbatch::{self, BatchStatus, Batches};
use super::model::Materialization;
use super::stateful::Decision;
use super::transaction::Transaction;
use super::{Action, DryRun, Engine, Model, Outcome, RunOptions};
use crate::catalog::{Input, Scope, TableName};
use crate::drift::{Comparison, Expiry};
use crate::error::{Result, Warning};
use crate::exec::{Planner, Workers};
use crate::ivm::DeltaPlanner;
use crate::scan::PruningMetrics;
use crate::strategy::{
    Auto, Batch, Change, Evolution, Microbatch, RebuildReason, Strategy, WriteMode,
};
use crate::table::{NewSchema, TableVersion};
use crate::write::{Writer, count_retired};

/// A model, and one version of each table. What its templates and hooks change is never committed.
#[derive(Clone)]
pub(crate) struct Inspection {
    attempt: Attempt,
    options: RunOptions,
    /// The transaction in which a repair commits.
    transaction: Transaction,
}

/// What a full refresh would give.
pub(crate) struct Rebuild {
    pub rows: LogicalPlan,
    /// The model's query, or that of one of its batches.
    pub query: LogicalPlan,
}

/// What a strategy would do with a batch.
pub(crate) struct PlannedIncrement {
    pub selected: u64,
    pub retired: u64,
    /// The partitions that the batch has rows in, one a row.
    pub partitions: Option<LogicalPlan>,
    pub change: Change,
    /// What the strategy gave to `explain`.
    pub notes: Vec<String>,
}

impl Engine {
    /// Gives `work` an inspection, and again if a repair of its loses to another writer.
    pub(crate) async fn inspect<'a, T>(
        &self,
        model: &Model,
        options: &RunOptions,
        work: impl Fn(Inspection) -> BoxFuture<'a, Result<T>> + Sync,
    ) -> Result<(T, Outcome)>
    where
        T: Send + 'a,
    {
        let engine = self.apart();
        let base = engine.attempt(model, options)?;
        let stage = |scope, transaction: Transaction| {
            let dry = transaction.dry();
            let attempt = base.within(scope, dry.clone());
            let work = work(Inspection {
                attempt,
                options: options.clone(),
                transaction,
            });
            let clean_up = discard_later(dry);
            let stage = async move {
                let done = work.await;
                clean_up.await;
                done
            };
            stage.boxed()
        };
        let scope = || engine.scope(&options.meter);
        let done = Box::pin(commit(&base.transaction, scope, stage)).await;
        done.map_err(|error| error.in_table(&base.name))
    }
}

fn discard_later(transaction: Transaction) -> BoxFuture<'static, ()> {
    Box::pin(async move { discard(&transaction.end()).await })
}

impl Inspection {
    pub fn name(&self) -> &TableName {
        &self.attempt.name
    }

    pub fn planner(&self) -> Planner {
        self.attempt.planner()
    }

    pub fn delta_planner(&self) -> DeltaPlanner {
        self.attempt.delta_planner()
    }

    pub fn input(&self, scan: &TableScan) -> Option<Input> {
        self.attempt.scope.input(scan)
    }

    pub fn is_full_refresh(&self) -> bool {
        self.options.full_refresh
    }

    /// The same, with scans that tell `pruning_metrics` what they prune.
    pub fn telling(mut self, pruning_metrics: &Arc<PruningMetrics>) -> Self {
        self.attempt.scope = self.attempt.scope.telling(pruning_metrics);
        self
    }

    /// The same, with plans that are offered to `workers`.
    pub fn offering(mut self, workers: &Arc<dyn Workers>) -> Self {
        self.attempt.scope = self.attempt.scope.offering(workers);
        self
    }

    /// Offers `batches` as a whole, as a run does.
    pub async fn offer(&self, settings: &Microbatch, batches: &[Batch]) -> Result<()> {
        let source =
            microbatch::BatchSource::new(self.attempt.clone(), settings, self.is_full_refresh());
        source.await?.scope_for(batches).boxed().await;
        Ok(())
    }

    pub async fn table(&self) -> Result<Option<Arc<TableVersion>>> {
        self.attempt.table().await
    }

    pub fn scan(&self, table: &TableVersion) -> Result<LogicalPlan> {
        Scope::scan(self.name(), table)
    }

    /// Of an incremental model or a snapshot. A microbatch model has [settings](Self::microbatch) instead.
    pub fn strategy(&self) -> Option<&dyn Strategy> {
        self.attempt.model.strategy()
    }

    /// What a run does to the stored rows.
    pub fn write_mode(&self) -> WriteMode {
        match (self.strategy(), &self.attempt.model.script) {
            _ if self.microbatch().is_some() => WriteMode::ReplacePartitions,
            _ if self.is_mirror() => WriteMode::Mirror,
            // A script under a name of its own may do anything; the strategy only makes its first build.
            (Some(strategy), Some(script)) if script.name != strategy.name() => WriteMode::Other,
            (strategy, _) => strategy.map_or(WriteMode::Other, |it| it.write_mode()),
        }
    }

    pub fn microbatch(&self) -> Option<&Microbatch> {
        match &self.attempt.model.materialization {
            Materialization::Microbatch(settings) => Some(settings),
            _ => None,
        }
    }

    /// `table`, `view`, `external`, or the name of its strategy. It is only for display.
    pub fn kind(&self) -> &str {
        let model = &self.attempt.model;
        match (&model.materialization, &model.script) {
            (_, Some(script)) => &script.name,
            (Materialization::Microbatch(_), _) => "microbatch",
            (Materialization::View, _) => "view",
            (Materialization::Files(_), _) => "external",
            _ => self.strategy().map_or("table", Strategy::name),
        }
    }

    /// Whether a full refresh and a run could differ.
    pub fn is_incremental(&self) -> bool {
        use Materialization::*;
        matches!(
            self.attempt.model.materialization,
            Incremental(_) | Microbatch(_)
        )
    }

    pub fn is_mirror(&self) -> bool {
        self.attempt.model.is_mirror()
    }

    /// Whether it is a plain table, maintained or not.
    pub fn is_table(&self) -> bool {
        self.attempt.model.is_table()
    }

    /// The strategy that is told of the changes to its inputs, which for a maintained table is [`Auto`].
    pub fn stateful_strategy(&self) -> Option<&dyn Strategy> {
        (self.is_stateful()).then(|| self.strategy().unwrap_or(&Auto))
    }

    /// Why each run rebuilds a mirror, if it does.
    pub async fn obstacle(&self) -> Result<Option<RebuildReason>> {
        let found = self.attempt.after_dry_hooks(|attempt| {
            Box::pin(async move {
                let (query, fingerprint) = attempt.fingerprinted(attempt.context(None)).await?;
                attempt.obstacle(&query, &fingerprint)
            })
        });
        found.await
    }

    /// What is wrong with a mirror's state tables, each as a clause.
    pub async fn audit_state(&self) -> Result<Vec<String>> {
        match self
            .stateful_strategy()
            .is_some_and(|it| it.name() == Auto.name())
        {
            true => self.attempt.after_dry_hooks(Attempt::audit_state).await,
            false => Ok(Vec::new()),
        }
    }

    pub fn is_stateful(&self) -> bool {
        self.attempt.model.is_stateful()
    }

    pub fn is_snapshot(&self) -> bool {
        matches!(
            self.attempt.model.materialization,
            Materialization::Snapshot(_)
        )
    }

    /// Whether statements from a macro apply its batches.
    pub fn is_scripted(&self) -> bool {
        self.attempt.model.script.is_some()
    }

    /// Whether statements or merge clauses decide what becomes of each row.
    pub fn has_clauses(&self) -> bool {
        self.is_scripted() || self.strategy().is_some_and(|it| it.for_dry_run().is_some())
    }

    /// Whether a run may change stored rows that its batch lacks, in a way that a full refresh does not.
    pub fn edits_each_run(&self) -> bool {
        let hooks = &self.attempt.model.hooks;
        self.has_clauses() || !(self.is_mirror() || hooks.pre.is_empty() && hooks.post.is_empty())
    }

    pub fn dry_run(&self, table: &Arc<TableVersion>, evolution: &Evolution) -> DryRun {
        DryRun::new(&self.attempt, table, evolution.schema.clone())
    }

    /// Which of the table's rows may have been made of source files that have gone.
    /// `query` is the [plain one](Self::plain_query).
    pub fn expiry<'a>(
        &'a self,
        table: &'a TableVersion,
        query: &'a LogicalPlan,
        evolution: &'a Evolution,
    ) -> BoxFuture<'a, Result<Expiry>> {
        Box::pin(async move {
            let columns = evolution.schema.clone().try_into()?;
            self.attempt.expiry(table, query, &columns).await
        })
    }

    pub fn has_other_logic(&self, table: &TableVersion) -> bool {
        self.attempt.model.logic_differs_from(table)
    }

    pub fn logic_warning(&self) -> Warning {
        self.attempt.model.logic_warning()
    }

    /// The columns by which the table's files are sorted, partitions first, and how many are partitions.
    pub async fn order(&self, table: &TableVersion) -> Result<(Vec<String>, usize)> {
        let layout = stored_layout(&self.attempt.model, &self.planner(), table.schema()).await?;
        let columns = layout
            .order
            .iter()
            .flat_map(|key| datafusion::physical_expr::utils::collect_columns(&key.expr));
        let curve = layout
            .curve
            .iter()
            .flat_map(Expr::column_refs)
            .map(|it| it.name.clone());
        Ok((
            columns
                .map(|it| it.name().to_owned())
                .chain(curve)
                .collect(),
            layout.partition_keys,
        ))
    }

    /// The partition of each of the table's rows, if it has any.
    pub async fn partitions(&self, columns: &DFSchema) -> Result<Vec<Expr>> {
        match (self.microbatch(), self.strategy()) {
            (Some(settings), _) => {
                settings
                    .replacing(&[])
                    .partitions(&self.planner(), columns)
                    .await
            }
            (_, Some(strategy)) => strategy.partitions(&self.planner(), columns).await,
            _ => Ok(Vec::new()),
        }
    }

    /// Runs the pre-hooks, which may create what the query reads.
    pub async fn prepare(&self, stored: Option<Arc<TableVersion>>) -> Result<()> {
        self.attempt.run_pre_hooks(stored).await
    }

    /// The query of a run that adds to `stored`, or else of a full refresh, with its single values folded in.
    pub async fn query(&self, stored: Option<Arc<TableVersion>>) -> Result<LogicalPlan> {
        self.attempt.rows(self.attempt.context(stored)).await
    }

    /// The query of one of a microbatch model's batches.
    pub async fn batch_query(
        &self,
        settings: &Microbatch,
        stored: Option<Arc<TableVersion>>,
        batch: &Batch,
    ) -> Result<LogicalPlan> {
        let source =
            microbatch::BatchSource::new(self.attempt.clone(), settings, stored.is_none()).await?;
        Ok(source.plan(batch).await?.0)
    }

    /// The query of a full refresh, as it is written.
    pub async fn plain_query(&self) -> Result<LogicalPlan> {
        let mut context = self.attempt.context(None);
        context.batch = self.microbatch().map(Microbatch::first_batch).transpose()?;
        self.attempt.unfolded(context).await
    }

    /// A microbatch model builds only the batches of `window`.
    pub fn rebuild(&self, window: Option<Range<NaiveDateTime>>) -> BoxFuture<'_, Result<Rebuild>> {
        Box::pin(async move {
            let scope = self
                .attempt
                .scope
                .seeing(self.name(), self.attempt.scope.version(self.name()).await?);
            let own = Self {
                attempt: self.attempt.within(scope, self.attempt.transaction.clone()),
                ..self.clone()
            };
            let attempt = &own.attempt;
            if let Some(settings) = self.microbatch() {
                own.prepare(None).await?;
                let rows = microbatch::whole(
                    attempt,
                    settings,
                    &window.map_or(Batches::Due, Batches::Between),
                )
                .await?;
                return Ok(Rebuild {
                    rows,
                    query: own.plain_query().await?,
                });
            }
            // A post-hook may change the rows, so they are staged for it.
            if !attempt.model.hooks.post.is_empty() {
                let place = Place::whole_run(false, None);
                attempt
                    .clone()
                    .between_hooks(place, attempt.clone().stage(false))
                    .await?;
                if let Some(table) = attempt.table().await? {
                    return Ok(Rebuild {
                        rows: self.scan(&table)?,
                        query: own.plain_query().await?,
                    });
                }
            }
            own.prepare(None).await?;
            let query = own.query(None).await?;
            Ok(Rebuild {
                rows: attempt.first_rows(self.strategy(), query.clone()).await?,
                query,
            })
        })
    }

    /// Compares `table` with `rebuild`, by `key` or else by the one that the model has or implies.
    pub async fn compare(
        &self,
        table: &TableVersion,
        rebuild: &Rebuild,
        key: &[String],
    ) -> Result<(Comparison, Evolution, Vec<String>)> {
        let compared = self
            .attempt
            .compare(table, &rebuild.query, rebuild.rows.clone(), key);
        let (mut comparison, evolution, key) = compared.await?;
        comparison.columns_added_since_build = [
            table.columns_added_since_build().await?,
            evolution.added.clone(),
        ]
        .concat();
        Ok((comparison, evolution, key))
    }

    /// Stages `change`, which comes from a [comparison](Self::compare). `is_whole` says that the table then
    /// has the model's logic, and `keeps_history` that rows may stay which a rebuild lacks.
    pub fn repair<'a>(
        &'a self,
        table: &'a TableVersion,
        evolution: &'a Evolution,
        change: Change,
        is_whole: bool,
        keeps_history: bool,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let attempt = &self.attempt;
            let mut staged = attempt
                .staged(NewSchema::Keep(evolution.schema.clone()))
                .await?;
            // Only a run may make a table a mirror, since it checks that no history goes.
            if !self.is_mirror()
                && let Some(logic) = attempt.model.logic_after(Some(table).filter(|_| !is_whole))
            {
                staged.set_logic(&logic);
            }
            if self.is_mirror() && table.logic() == Some(MIRROR) {
                let (query, kept) = (
                    self.plain_query().await?,
                    Some(table).filter(|_| keeps_history),
                );
                attempt.keep_sources(&staged, &query, kept).await?;
            } else if !keeps_history
                && !self.is_stateful()
                && matches!(
                    attempt.model.materialization,
                    Materialization::Incremental(_)
                )
            {
                attempt
                    .reset_landing(&staged, &self.plain_query().await?)
                    .await?;
            } else {
                staged.carry_state(crate::table::Edit::Rows).await?;
            }
            let writer = Writer {
                layout: Arc::new(
                    stored_layout(&attempt.model, &self.planner(), &evolution.schema).await?,
                ),
                state: attempt.scope.state().clone(),
                staged: Arc::new(staged),
            };
            let files = Arc::new(table.files().read_as(evolution.schema.clone(), false));
            let rewrite = evolution.rewritten_files();
            let write = attempt
                .apply(writer, &files, change, rewrite, Action::Repaired)
                .await?;
            // It has no hooks, but passes the same checks and tests as a run.
            let place = Place {
                increments: true,
                ..Place::default()
            };
            attempt
                .within(attempt.scope.frozen(), self.transaction.clone())
                .between_hooks(place, std::future::ready(Ok(Some(write))).boxed())
                .await
        })
    }

    /// What `strategy` would make of the batch `rows`.
    pub fn plan_increment<'a>(
        &'a self,
        strategy: &'a dyn Strategy,
        table: &'a Arc<TableVersion>,
        rows: LogicalPlan,
    ) -> BoxFuture<'a, Result<PlannedIncrement>> {
        Box::pin(async move {
            let (planner, mut increment) = (
                self.planner(),
                self.attempt.incrementing(strategy, table, rows)?.0,
            );
            let batch = planner.evaluate(increment.batch()).await?;
            increment.batch = batch.plan();
            let mut change = strategy.plan(&increment).await?;
            let values = strategy.partitions(&planner, batch.plan().schema()).await?;
            let mut partitions = None;
            if !values.is_empty() && !self.is_snapshot() {
                let order = (0..values.len()).map(|at| ident(format!("__accrete_{at}")));
                let rows =
                    LogicalPlanBuilder::new(batch.plan()).project(crate::exec::numbered(values))?;
                partitions = Some(
                    rows.distinct()?
                        .sort_by(order.collect::<Vec<_>>())?
                        .build()?,
                );
            }
            if let Some(((by, rows), partitions)) = change.replace.take().zip(partitions.as_ref()) {
                change
                    .retire
                    .extend(by.retire(&increment, partitions).await?.retire);
                change = change.arrive(rows)?;
            }
            Ok(PlannedIncrement {
                selected: batch.rows() as u64,
                retired: count_retired(&planner.state, &increment.files, &change.retire).await?,
                partitions,
                change,
                notes: increment.notes.into_inner(),
            })
        })
    }

    /// What the next run of a stateful strategy would do.
    pub async fn decide(&self, strategy: &dyn Strategy) -> Result<Decision> {
        self.attempt
            .decide(strategy, !self.options.full_refresh)
            .await
    }

    /// The batches that the next run of a microbatch model would build.
    pub async fn due_batches(&self, settings: &Microbatch) -> Result<Vec<Batch>> {
        microbatch::due(
            &self.attempt,
            settings,
            &self.options.batches,
            self.options.full_refresh,
        )
        .await
    }

    /// At most the last `most` batches up to now, and how each stands.
    pub async fn batch_states(
        &self,
        settings: &Microbatch,
        most: usize,
    ) -> Result<Vec<(Batch, BatchStatus)>> {
        microbatch::states(&self.attempt, settings, most).await
    }
}
