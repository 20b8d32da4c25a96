//! One attempt at a model: from its query to a staged change.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Fields, Schema};
use datafusion::common::TableReference;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use parking_lot::Mutex;

use super::export::Repeatable;
use super::file_types::Untyped;
use super::layout::{layout, stored_layout};
use super::model::Materialization;
use super::stateful::recorded_order;
use super::transaction::{StagedWrite, Transaction};
use super::view::view_mark;
use super::{Action, ClusterKey, Export, Model, ModelContext};
use crate::catalog::{Scope, TableName};
use crate::delta::{find_field, stored_schema};
use crate::error::{Error, Result, Warning};
use crate::exec::{Planner, conform, fold};
use crate::figures::Figures;
use crate::ivm::DeltaPlanner;
use crate::phase::Phase;
use crate::scan::FileSet;
use crate::strategy::{
    Auto, Change, Evolution, Increment, RebuildReason, SOURCE, Strategy, WriteMode, not_stateful,
};
use crate::table::{Edit, NewSchema, Staged, TRIAL, TableVersion};
use crate::write::{Rewrite, Writer};

/// A model, and one version of each table.
#[derive(Clone)]
pub(super) struct Attempt {
    pub model: Model,
    pub name: TableName,
    pub scope: Scope,
    pub transaction: Transaction,
    /// As in [`RunOptions`](super::RunOptions::allow_deletes).
    pub allow_deletes: bool,
    pub untyped: Arc<Mutex<Untyped>>,
}

impl Attempt {
    /// The same model, on other versions and in another transaction.
    pub fn within(&self, scope: Scope, transaction: Transaction) -> Self {
        Self {
            scope: (scope.remembering(self.scope.types.memory.clone()))
                .recording_files(self.model.records_inputs()),
            transaction,
            ..self.clone()
        }
    }

    pub fn planner(&self) -> Planner {
        self.scope.planner()
    }

    pub fn delta_planner(&self) -> DeltaPlanner {
        DeltaPlanner::new(self.planner(), self.model.file_sizes)
    }

    /// The model's table, if it has real rows. A view's marker has none, and a trial's table counts only in a trial.
    pub async fn table(&self) -> Result<Option<Arc<TableVersion>>> {
        let table = self.scope.version(&self.name).await?;
        Ok(table.filter(|it| !it.is_view() && (self.transaction.trial || !it.is_trial())))
    }

    /// What the model's function is given. `stored` is the table that the run adds to.
    pub fn context(&self, stored: Option<Arc<TableVersion>>) -> ModelContext {
        let (scope, transaction) = (self.scope.clone(), self.transaction.clone());
        ModelContext::new(scope, transaction, self.name.clone(), stored)
    }

    /// Runs the query of any model but a microbatch one, and stages what becomes of its rows.
    pub fn stage(self, increments: bool) -> BoxFuture<'static, Result<Option<StagedWrite>>> {
        Box::pin(async move {
            let strategy = self.model.strategy();
            match (&self.model.materialization, strategy) {
                (Materialization::View, _) => return self.view().await,
                (Materialization::Files(export), _) => {
                    return self.export(export, increments).await;
                }
                _ if self.model.is_maintained_table() => {
                    return self.stage_stateful(&Auto, increments).await;
                }
                (_, Some(strategy)) if self.model.is_stateful() => {
                    return self.stage_stateful(strategy, increments).await;
                }
                _ => {}
            }
            let before = (self.table().await?).filter(|_| increments && strategy.is_some());
            self.warn_of_changed_logic(before.as_deref());
            let query = self.unfolded(self.context(before.clone())).await?;
            let rows = fold(&self.planner(), query.clone()).await?;
            // The model's function may have run statements on the table.
            let stored = self.table().await?.filter(|_| before.is_some());
            let landing = self.landing(stored.as_deref(), &query, &rows).await?;
            let write = match (strategy.zip(stored), &self.model.script) {
                (Some((strategy, stored)), Some(script)) => {
                    self.scripted(script, strategy, stored, rows).await?;
                    return Ok(None);
                }
                (Some((strategy, stored)), None) => {
                    let was_empty = stored.files().files.is_empty();
                    let write = self.increment(strategy, stored, rows).await?;
                    if write.action.replaces_all_rows() {
                        return Ok(Some(write));
                    }
                    if was_empty && write.rows.rows_inserted == 0 {
                        self.scope.meter().warn(Warning::StillEmpty);
                    }
                    write
                }
                (None, _) => self.build(strategy, rows).await?,
            };
            self.check_landing(landing, write).await.map(Some)
        })
    }

    /// Checks that the query can be planned, and marks whatever the lake holds under the name as gone.
    async fn view(&self) -> Result<Option<StagedWrite>> {
        let checking = self.within(self.scope.clone().checking_view(), self.transaction.clone());
        let rows = (self.model.query)(checking.context(None)).await?;
        self.scope.analyze(rows.into_unoptimized_plan())?;
        let stored = self.scope.version(&self.name).await?;
        if !stored.is_some_and(|stored| stored.is_readable()) {
            return Ok(None);
        }
        let mark = view_mark(&self.scope, &self.name, None, self.transaction.trial);
        mark.await.map(Some)
    }

    /// Writes the files, and stages the view that reads them.
    async fn export(&self, export: &Export, increments: bool) -> Result<Option<StagedWrite>> {
        let (query, fingerprint) = self.fingerprinted(self.context(None)).await?;
        let mut repeatable = Repeatable::of(self, export, &query, fingerprint);
        if let Some(repeatable) = repeatable.as_mut().filter(|_| increments)
            && repeatable.is_up_to_date().await?
        {
            return Ok(None);
        }
        let (rows, trial) = (fold(&self.planner(), query).await?, self.transaction.trial);
        let written = export.write(&self.scope, rows, trial, self.transaction.id);
        let Some(written) = written.await? else {
            return Ok(None);
        };
        *self.transaction.exported.lock() = written.pending;
        let mut mark = view_mark(&self.scope, &self.name, Some(written.query), trial).await?;
        mark.rows.rows_inserted = written.rows;
        if let Some(repeatable) = repeatable {
            let recorded = repeatable.record(&mark.staged).await;
            mark = mark.unless_failed(recorded).await?;
        }
        Ok(Some(mark))
    }

    /// The model's plan, with its types final and its single values folded in.
    pub async fn rows(&self, context: ModelContext) -> Result<LogicalPlan> {
        fold(&self.planner(), self.unfolded(context).await?).await
    }

    pub async fn unfolded(&self, context: ModelContext) -> Result<LogicalPlan> {
        loop {
            let rows = Phase::Plan
                .time((self.model.query)(context.clone()))
                .await?;
            if let Some(trace) = &context.trace {
                trace.lock().result = Some(rows.logical_plan().clone());
            }
            let rows = self.scope.analyze(context.plan_of(rows)?)?;
            if !self.settle_types(&rows).await? {
                return Ok(rows);
            }
            context.timed_inputs.lock().clear();
            if let Some(trace) = &context.trace {
                trace.lock().queries.clear();
            }
        }
    }

    /// What `strategy` stores of the model's `rows` in a first build.
    pub async fn first_rows(
        &self,
        strategy: Option<&dyn Strategy>,
        rows: LogicalPlan,
    ) -> Result<LogicalPlan> {
        let schema = stored_schema(rows.schema().as_arrow())?;
        let rows = as_source(conform(rows, &schema)?)?;
        match strategy {
            Some(strategy) => self
                .scope
                .analyze(strategy.build(&self.planner(), rows).await?),
            None => Ok(rows),
        }
    }

    /// Stages `rows` as the whole table.
    pub async fn build(
        &self,
        strategy: Option<&dyn Strategy>,
        rows: LogicalPlan,
    ) -> Result<StagedWrite> {
        let rows = self.first_rows(strategy, rows).await?;
        // A strategy may add columns of its own.
        let writer = self
            .writer(
                strategy,
                NewSchema::Replace(stored_schema(rows.schema().as_arrow())?),
            )
            .await?;
        let written = async {
            let rows_inserted = writer.build(&rows).await?;
            if let Some(strategy) = strategy {
                let staged = as_source(Scope::scan(&self.name, &writer.staged.preview()?)?)?;
                strategy.check_build(&self.planner(), staged).await?;
            }
            Ok(Figures {
                rows_inserted,
                ..Figures::default()
            })
        };
        StagedWrite::of(&writer.staged, Action::Built, written.await).await
    }

    /// How a table of `stored` columns follows a model that selects `rows`. The columns that
    /// `strategy` maintains itself are no change, and count as missing from the batch.
    pub fn evolution(
        &self,
        strategy: &dyn Strategy,
        stored: &Schema,
        rows: &LogicalPlan,
    ) -> Result<Evolution> {
        let selected = rows.schema().fields();
        let own = strategy.own_columns();
        let own = own
            .iter()
            .filter(|name| find_field(selected, name).is_none());
        let own: Vec<_> = own
            .filter_map(|name| Some(find_field(stored.fields(), name)?.1))
            .collect();
        let expected = Schema::new(
            selected
                .iter()
                .chain(own.iter().copied())
                .cloned()
                .collect::<Fields>(),
        );
        let mut evolution = self.reconcile(
            stored,
            &expected,
            self.model.on_schema_change,
            strategy.keeps_missing_columns(),
        )?;
        evolution
            .missing
            .extend(own.iter().map(|field| field.name().clone()));
        evolution
            .warnings
            .drain(..)
            .for_each(|warning| self.scope.meter().warn(warning));
        Ok(evolution)
    }

    /// What `strategy` is given for the batch `rows`, and which stored files must be rewritten.
    pub fn incrementing(
        &self,
        strategy: &dyn Strategy,
        stored: &Arc<TableVersion>,
        rows: LogicalPlan,
    ) -> Result<(Increment, Rewrite)> {
        let evolution = match strategy.write_mode() {
            // A mirror whose columns change is rebuilt before it gets here.
            WriteMode::Mirror => Evolution::unchanged(stored.schema().clone()),
            _ => self.evolution(strategy, stored.schema(), &rows)?,
        };
        let uses_index = self.model.key_index;
        let rewrite = evolution.rewritten_files();
        let increment = Increment {
            name: self.name.clone(),
            planner: self.planner(),
            table: stored.clone(),
            selected: rows.clone(),
            batch: as_source(conform(rows, &evolution.schema)?)?,
            files: Arc::new(stored.files().read_as(evolution.schema, uses_index)),
            added: evolution.added,
            missing: evolution.missing,
            last_run: None,
            notes: Mutex::default(),
        };
        Ok((increment, rewrite))
    }

    /// Stages what `strategy` makes of the batch `rows`.
    pub async fn increment(
        &self,
        strategy: &dyn Strategy,
        stored: Arc<TableVersion>,
        rows: LogicalPlan,
    ) -> Result<StagedWrite> {
        let (increment, rewrite) = self.incrementing(strategy, &stored, rows.clone())?;
        let mut change = strategy.plan(&increment).await?;
        match change.rebuild.take() {
            Some(reason) => self.rebuild(reason).await,
            None if change.state.is_some() => Err(not_stateful()),
            None => (self.stage_change(strategy, &increment, &rows, change, rewrite)).await,
        }
    }

    /// Stages a full refresh that the strategy has asked for. The model's function is called again.
    pub async fn rebuild(&self, reason: RebuildReason) -> Result<StagedWrite> {
        let write = self.clone().stage(false).await?;
        let write = write.ok_or_else(|| Error::internal("a full refresh staged nothing"))?;
        let action = Action::Rebuilt { reason };
        Ok(StagedWrite { action, ..write })
    }

    /// Stages the `change` with which `strategy` answered `increment`, whose batch came from `rows`.
    pub async fn stage_change(
        &self,
        strategy: &dyn Strategy,
        increment: &Increment,
        rows: &LogicalPlan,
        mut change: Change,
        rewrite: Rewrite,
    ) -> Result<StagedWrite> {
        increment.files.count_as_stored();
        let schema = increment.schema();
        let stored_rows = |rows| arrivals(strategy, self.scope.analyze(rows)?, schema);
        change.arrive = change.arrive.map(stored_rows).transpose()?;
        let replace = match change.replace.take() {
            Some((partitions, rows)) => Some((partitions, stored_rows(rows)?)),
            None => None,
        };
        let writer = self
            .writer(Some(strategy), NewSchema::Keep(schema.clone()))
            .await?;
        let action = Action::Incremented {
            strategy: strategy.name().into(),
        };
        let written = async {
            let replacing = writer.arrive(replace.as_ref().map(|it| &it.1)).await?;
            if let Some((partitions, _)) = replace.filter(|_| replacing > 0) {
                let added = writer.staged.preview_added()?;
                let retiring = partitions.retire_those_of(increment, added.files()).await?;
                change.retire.extend(retiring.retire);
                change.overwritten = retiring.overwritten;
            }
            let overwritten = change
                .overwritten
                .take()
                .filter(|_| !self.transaction.is_dry);
            let figures =
                write_change(&writer, &increment.files, change, replacing, rewrite).await?;
            if let Some(overwritten) = overwritten.filter(|_| figures.rows_deleted > 0) {
                self.refuse_partial_overwrite(increment, rows, &overwritten, figures)
                    .await?;
            }
            Ok(figures)
        };
        StagedWrite::of(&writer.staged, action, written.await).await
    }

    /// Stages `change`, whose addresses are in `files` and whose rows have the table's columns.
    pub async fn apply(
        &self,
        writer: Writer,
        files: &Arc<FileSet>,
        change: Change,
        rewrite: Rewrite,
        action: Action,
    ) -> Result<StagedWrite> {
        files.count_as_stored();
        let written = write_change(&writer, files, change, 0, rewrite).await;
        StagedWrite::of(&writer.staged, action, written).await
    }

    /// Stages the table fully compacted.
    pub async fn optimize(&self) -> Result<StagedWrite> {
        let missing = || {
            Error::NotFound(format!(
                "the table {} does not exist; build it first",
                self.name
            ))
        };
        let stored = self.table().await?.ok_or_else(missing)?;
        stored.files().count_as_stored();
        let next = NewSchema::Keep(stored.schema().clone());
        let mut model = self.model.clone();
        if model.is_mirror() {
            model.then_order_by(
                recorded_order(&stored)
                    .await?
                    .into_iter()
                    .map(ClusterKey::Sql),
            );
        }
        let layout = stored_layout(&model, &self.planner(), stored.schema()).await?;
        let writer = Writer {
            layout: Arc::new(layout),
            ..self.writer(None, next).await?
        };
        let written = futures::try_join!(
            writer.optimize(stored.files()),
            writer.staged.carry_state(Edit::Layout)
        );
        let files_after = writer.staged.preview()?.files().files.len();
        let action = Action::Optimized {
            files_before: stored.files().files.len(),
            files_after,
        };
        StagedWrite::of(&writer.staged, action, written.map(|_| Figures::default())).await
    }

    /// The start of the table's next version.
    pub async fn staged(&self, next: NewSchema) -> Result<Staged> {
        let (base, location) = (
            self.scope.version(&self.name).await?,
            self.scope.catalog().location(&self.name)?,
        );
        let keeps_rows = matches!(next, NewSchema::Keep(_));
        let mut staged = Staged::new(&location, base, next, self.scope.meter())?;
        self.record_types(&mut staged, keeps_rows).await?;
        super::statements::drop_unlisted_indexes(&self.model, &mut staged)?;
        if self.transaction.trial {
            staged.pin(TRIAL, Some("true".into()))?;
        }
        Ok(staged)
    }

    pub async fn writer(&self, strategy: Option<&dyn Strategy>, next: NewSchema) -> Result<Writer> {
        let keeps_rows = matches!(next, NewSchema::Keep(_));
        let mut staged = self.staged(next).await?;
        // Compaction has no strategy, and writes no rows of the model's.
        let kept = staged.base().filter(|_| keeps_rows).cloned();
        if let Some(logic) = strategy.and(self.model.logic_after(kept.as_deref())) {
            staged.set_logic(&logic);
        }
        if let Some(strategy) = strategy {
            for (name, value) in strategy
                .pinned_settings(&self.planner(), &staged.schema().clone().try_into()?)
                .await?
            {
                staged.pin(&name, value)?;
            }
        }
        let layout = layout(&self.model, strategy, &self.planner(), staged.schema()).await?;
        Ok(Writer {
            state: self.scope.state().clone(),
            staged: Arc::new(staged),
            layout: Arc::new(layout),
        })
    }
}

/// Writes `change`, beside the `written` rows of it that are staged already, and counts its rows.
pub(super) fn write_change<'a>(
    writer: &'a Writer,
    files: &'a Arc<FileSet>,
    change: Change,
    written: u64,
    rewrite: Rewrite,
) -> BoxFuture<'a, Result<Figures>> {
    Box::pin(async move {
        let (retire, arrive) = (&change.retire, change.arrive.as_ref());
        let (retired, arrived) = if rewrite == Rewrite::InOrder {
            writer.rewrite_in_order(files, retire, arrive).await?
        } else {
            let arriving = writer.arrive(arrive).map(move |rows| Ok(rows? + written));
            let (counts, kept) = futures::try_join!(
                writer.increment(files, retire, arriving.boxed(), rewrite),
                writer.encode_retired(files, change.retired_rows.as_ref())
            )?;
            if let Some((parquet, rows)) = kept.filter(|(_, rows)| *rows == counts.0) {
                writer.staged.keep_retired(parquet, rows).await?;
            }
            counts
        };
        Ok(Figures::of_change(retired, arrived, change.updates))
    })
}

/// A strategy's arriving rows in the table's order and types. None may be left to default to NULL.
pub(super) fn arrivals(
    strategy: &dyn Strategy,
    rows: LogicalPlan,
    table: &Schema,
) -> Result<LogicalPlan> {
    let names = table.fields().iter().map(|field| field.name());
    let lacking = names
        .filter(|name| find_field(rows.schema().fields(), name).is_none())
        .join(", ");
    if !lacking.is_empty() {
        return Err(Error::Config(format!(
            "the rows that the strategy {} adds lack {lacking}",
            strategy.name()
        )));
    }
    conform(rows, table)
}

pub(super) fn as_source(rows: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(rows)
        .alias(TableReference::bare(SOURCE))?
        .build()?)
}
