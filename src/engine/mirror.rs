//! Stages the change of a table that equals its query: its rows and its state at once, or else a rebuild.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::attempt::{Attempt, arrivals};
use super::final_order::FinalOrder;
use super::layout::stored_layout;
use super::stateful::{Decision, State};
use super::statements::enforce;
use super::transaction::StagedWrite;
use super::{Action, ClusterKey};
use crate::catalog::{InputRecorder, ReadBudget};
use crate::delta::stored_schema;
use crate::error::{Error, Result, Warning};
use crate::exec::fold;
use crate::figures::Figures;
use crate::ivm::Obstacle;
use crate::sql::statement::Rules;
use crate::strategy::{Auto, Change, Increment, RebuildReason, RefreshMode, Strategy};
use crate::table::{NewSchema, StagedState, TableVersion};
use crate::write::Rewrite;

/// What a table's increments are called in its run's line and its history, since its model names no strategy.
pub(crate) const REFRESH: &str = "refresh";

const BREAKS_AN_INDEX: &str = "its new rows break a unique index that a hook or statement made";

/// One run of a mirror.
pub(super) struct Mirror<'a> {
    attempt: &'a Attempt,
    strategy: &'a dyn Strategy,
    query: LogicalPlan,
    order: FinalOrder,
    /// What to commit, without the strategy's part.
    state: State,
    recorder: InputRecorder,
    started: Instant,
}

impl<'a> Mirror<'a> {
    /// Carries out `decision`, which the run began to make when it `started`.
    pub fn stage(
        attempt: &'a Attempt,
        strategy: &'a dyn Strategy,
        decision: Decision,
        started: Instant,
    ) -> BoxFuture<'a, Result<StagedWrite>> {
        Box::pin(async move {
            let (mut change, order) = (decision.change, FinalOrder::of(&decision.query));
            // A wrong setting is to fail before any state is computed or written.
            let schema = stored_schema(decision.query.schema().as_arrow())?;
            stored_layout(&attempt.model, &attempt.planner(), &schema).await?;
            let mut state = State::new(decision.consumed);
            state.order = order.terms();
            if !attempt.model.is_table() {
                state.sources = Some(attempt.source_files(&decision.query)?.paths);
            }
            let mut mirror = Self {
                attempt,
                strategy,
                query: decision.query,
                order,
                state,
                recorder: decision.recorder,
                started,
            };
            let (reason, whole) = match (change.rebuild.take(), decision.increment) {
                (None, Some((increment, _))) => {
                    let stored = increment.table.clone();
                    let reason = match mirror.refresh(increment, change).await {
                        Ok(write) => match mirror.unless_refused(write).await? {
                            Some(write) => return Ok(write),
                            None => RebuildReason::Other(BREAKS_AN_INDEX.into()),
                        },
                        Err(error) => rebuild_after(error)?,
                    };
                    (attempt.refuse_to_lose_history(&stored, &mirror.query)).await?;
                    (reason, None)
                }
                (reason, increment) => {
                    let whole = change.whole.is_some().then_some((change, increment));
                    (reason.unwrap_or(RebuildReason::FullBuild), whole)
                }
            };
            let built = match whole {
                Some((change, increment)) => {
                    let last_run = increment.and_then(|it| it.0.last_run);
                    let stored = last_run.map(|it| it.state_tables).unwrap_or_default();
                    match mirror.build(change, &stored).await {
                        Ok(write) => Ok(write),
                        // Its rows may have come from the stored state.
                        Err(error) => {
                            rebuild_after(error)?;
                            mirror.rebuild(&reason, decision.keeps_state).await
                        }
                    }
                }
                None => mirror.rebuild(&reason, decision.keeps_state).await,
            };
            let action = match reason {
                RebuildReason::FullBuild => Action::Built,
                reason => Action::Rebuilt { reason },
            };
            Ok(StagedWrite { action, ..built? })
        })
    }

    /// Builds the table from nothing. State is derived data, so a query whose state cannot be built goes without.
    async fn rebuild(&mut self, reason: &RebuildReason, keeps_state: bool) -> Result<StagedWrite> {
        let (attempt, none) = (self.attempt, BTreeMap::new());
        let (planner, model) = (attempt.planner(), &attempt.model);
        self.started = Instant::now();
        if keeps_state && self.strategy.name() == Auto.name() {
            let (query, reason) = (self.query.clone(), reason.clone());
            let change = Auto::rebuild(
                &planner,
                query,
                model.file_sizes,
                model.refresh_mode,
                reason,
            );
            let error = match change.await {
                Ok(change) if change.state_tables.is_empty() => {
                    return self.build(change, &none).await;
                }
                Ok(change) => match self.build(change, &none).await {
                    Ok(write) => return Ok(write),
                    Err(error) => error,
                },
                Err(error) => error,
            };
            rebuild_after(error)?;
        }
        let rows = fold(&planner, self.query.clone()).await?;
        if !keeps_state && model.is_table() {
            return attempt.build(None, rows).await;
        }
        if !keeps_state {
            self.state.forget_logic();
        }
        let whole = Some(rows);
        let change = Change {
            whole,
            ..Change::none()
        };
        self.build(change, &none).await
    }

    async fn build(
        &self,
        mut change: Change,
        stored: &BTreeMap<String, Arc<TableVersion>>,
    ) -> Result<StagedWrite> {
        let rows = change.whole.take();
        let rows = rows.ok_or_else(|| Error::internal("a rebuild has no rows"))?;
        let rows = self.attempt.scope.analyze(rows)?;
        let rows = Box::pin(self.attempt.build(Some(self.strategy), rows));
        self.with_state(rows, change, stored).await
    }

    async fn refresh(&self, mut increment: Increment, mut change: Change) -> Result<StagedWrite> {
        let (mut own, mut stored) = (Change::none(), BTreeMap::new());
        own.state_tables = std::mem::take(&mut change.state_tables);
        if let Some(last_run) = increment.last_run.take() {
            own.state = change.state.take().or(last_run.state);
            stored = last_run.state_tables;
        }
        let rows: BoxFuture<'_, _> = match change.whole.take() {
            Some(rows) => Box::pin(self.replace(&increment.table, rows, change.difference)),
            None => Box::pin(self.edit(&increment, change)),
        };
        let mut write = self.with_state(rows, own, &stored).await?;
        if self.attempt.model.is_table() {
            let strategy = REFRESH.into();
            write.action = Action::Incremented { strategy };
            if write.staged.adds_first_vectors() {
                self.attempt.scope.meter().warn(Warning::DeletionVectors);
            }
        }
        Ok(write)
    }

    /// Gives up a plain table's refresh if it breaks an index that a rebuild would drop. The hook that made the index
    /// may no longer do so, or only after another has removed the duplicates.
    async fn unless_refused(&self, write: StagedWrite) -> Result<Option<StagedWrite>> {
        let attempt = self.attempt;
        let rules = Rules::parse(write.staged.pinned(Rules::SETTING));
        let has_index = rules.is_ok_and(|it| it.indexes.iter().any(|index| !index.configured));
        if !has_index || !attempt.model.is_table() {
            return Ok(Some(write));
        }
        let step = attempt.step(write);
        let Err(error) = enforce(&attempt.transaction, &attempt.scope, &step).await else {
            return Ok(Some(step.write));
        };
        step.write.staged.discard().await;
        match error {
            Error::Constraint { .. } => Ok(None),
            error => Err(error),
        }
    }

    /// Stages `rows` in place of all of `stored`, which gains and loses only the rows of `difference`.
    async fn replace(
        &self,
        stored: &TableVersion,
        rows: LogicalPlan,
        difference: Option<(u64, u64)>,
    ) -> Result<StagedWrite> {
        let (attempt, files) = (self.attempt, stored.files());
        let rows = arrivals(self.strategy, attempt.scope.analyze(rows)?, &files.schema)?;
        let next = NewSchema::Keep(files.schema.clone());
        let writer = attempt.writer(Some(self.strategy), next).await?;
        (0..files.files.len()).for_each(|file| writer.staged.remove(file));
        let written = async {
            let all = writer.build(&rows).await?;
            let (gained, lost) = match difference {
                Some(difference) => difference,
                None => (all, files.live_rows().await?),
            };
            Ok(Figures::of_change(lost, gained, u64::MAX))
        };
        let strategy = self.strategy.name().into();
        let action = Action::Incremented { strategy };
        StagedWrite::of(&writer.staged, action, written.await).await
    }

    /// Stages the rows that retire and arrive, in the query's order.
    async fn edit(&self, increment: &Increment, change: Change) -> Result<StagedWrite> {
        let mut attempt = self.attempt.clone();
        (attempt.model).then_order_by(self.order.keys.iter().cloned().map(ClusterKey::Expr));
        let is_small = increment.files.live_rows().await? < attempt.model.file_sizes.small_rows();
        let rewrite = match is_small && !self.order.keys.is_empty() {
            true => Rewrite::InOrder,
            false => Rewrite::AsNeeded,
        };
        (attempt.stage_change(self.strategy, increment, &self.query, change, rewrite)).await
    }

    /// Stages `rows`, and beside them the state that `change` makes of the `stored` state tables.
    fn with_state<'b>(
        &'b self,
        rows: BoxFuture<'b, Result<StagedWrite>>,
        change: Change,
        stored: &'b BTreeMap<String, Arc<TableVersion>>,
    ) -> BoxFuture<'b, Result<StagedWrite>> {
        Box::pin(async move {
            let (attempt, mut state) = (self.attempt, self.state.clone());
            let (scope, name) = (&attempt.scope, self.strategy.name());
            let staged =
                StagedState::new(&scope.catalog().location(&attempt.name)?, scope.meter())?;
            (state.strategy).extend(change.state.map(|own| (name.to_owned(), own)));
            let writing = async {
                let tables = attempt.write_state_tables(&staged, change.state_tables, stored);
                state.tables = tables.await?;
                let base = scope.version(&attempt.name).await?;
                if let Some(inputs) = state.inputs() {
                    let owner = Some(staged.owner());
                    (self.recorder.add_contents(inputs, ReadBudget::SMALL, owner)).await;
                }
                staged.write(base.as_deref(), &state).await
            };
            match futures::join!(rows, writing) {
                (Ok(write), written) => {
                    write.staged.adopt(staged, self.started.elapsed());
                    let amended = async {
                        written?;
                        (attempt.amend_inputs(&self.recorder, state, &write.staged)).await
                    };
                    let amended = amended.await;
                    write.unless_failed(amended).await
                }
                (Err(error), _) => {
                    staged.discard().await;
                    Err(error)
                }
            }
        })
    }
}

impl super::Model {
    /// Whether it is a plain table, maintained or not.
    pub(crate) fn is_table(&self) -> bool {
        matches!(self.materialization, super::Materialization::Table)
    }

    /// Whether it is a plain table that follows the changes to its inputs.
    pub(super) fn is_maintained_table(&self) -> bool {
        self.is_table() && self.refresh_mode != RefreshMode::Full
    }
}

/// Why to rebuild after a refresh has failed with `error`, unless a rebuild would not help.
pub(super) fn rebuild_after(error: Error) -> Result<RebuildReason> {
    Obstacle::of(error).map(RebuildReason::from)
}
