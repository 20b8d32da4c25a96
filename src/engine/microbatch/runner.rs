//! Commits a microbatch model's batches, and keeps count of how they went.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use super::conflicts::ConflictChecker;
use super::groups::{Group, Groups, in_batch};
use super::plan::{BatchPlan, InputChanges};
use super::schedule::{Batches, Schedule};
use super::source::BatchSource;
use super::state::BatchState;
use crate::catalog::Scope;
use crate::delta::stored_schema;
use crate::engine::attempt::Attempt;
use crate::engine::commit::commit;
use crate::engine::hooks::Place;
use crate::engine::retry::Backoff;
use crate::engine::transaction::StagedWrite;
use crate::engine::{Action, Outcome};
use crate::error::{Error, FailedBatch, FailedBatches, Result, Warning};
use crate::exec::Spool;
use crate::figures::Figures;
use crate::strategy::{Batch, Microbatch};
use crate::table::NewSchema;
use crate::write::Writer;

/// Fewer batches than this gain nothing from keeping decoded row groups.
const BACKFILL: usize = 8;

/// Whether a commit's attempt sees the run's inputs, or has opened them anew.
enum Inputs {
    Pinned,
    Fresh,
}

pub(in crate::engine) struct Runner<'a> {
    /// Its inputs stay pinned for the whole run, unless a vacuum takes their files. Only the model's own table is opened anew.
    attempt: Attempt,
    settings: &'a Microbatch,
    conflicts: ConflictChecker,
    /// The batch states of the microbatch tables that the model reads.
    upstream: Vec<BatchState>,
    inherited: Vec<Batch>,
    changes: Option<InputChanges>,
    built: Vec<Batch>,
    failed: Vec<(Batch, Error)>,
    outcome: Option<Outcome>,
    /// Counts the times that a vacuum took an input's files from under the run.
    backoff: Backoff,
}

impl<'a> Runner<'a> {
    pub async fn run(
        mut attempt: Attempt,
        settings: &'a Microbatch,
        choice: &Batches,
        rebuild: bool,
    ) -> Result<Outcome> {
        let conflicts =
            ConflictChecker::since(attempt.scope.version(&attempt.name).await?.as_deref());
        let mut backoff = Backoff::default();
        let (source, plan) = loop {
            let source = BatchSource::new(attempt.clone(), settings, rebuild).await?;
            let plan = BatchPlan::new(&source, choice).await;
            if plan.is_ok()
                || !reopen_vacuumed(&mut attempt, &source.attempt.scope, &mut backoff).await?
            {
                break (source, plan?);
            }
        };
        attempt.warn_of_changed_logic(source.stored.as_deref());
        let BatchPlan {
            schedule: Schedule { build, inherited },
            changes,
        } = plan;
        // The query may read what a pre-hook has yet to create.
        let checked = source.check(&build).await;
        if attempt.model.hooks.pre.is_empty() {
            checked?;
        }
        attempt.scope = source.scope_for(&build).boxed().await;
        let mut upstream = Vec::new();
        for table in attempt.scope.other_tables(&attempt.name) {
            upstream.extend(BatchState::stored_in(&table).await?);
        }
        attempt.scope.meter().expect_batches(build.len());
        if let (Some(first), Some(last)) = (inherited.first(), inherited.last()) {
            attempt.scope.meter().warn(Warning::InheritedBatches {
                count: inherited.len(),
                first: first.to_string(),
                last: last.to_string(),
            });
        }
        let mut runner = Self {
            attempt,
            settings,
            conflicts,
            upstream,
            inherited,
            changes,
            built: Vec::new(),
            failed: Vec::new(),
            outcome: None,
            backoff,
        };
        if rebuild {
            let place = Place::whole_run(false, build.first().cloned());
            let outcome = loop {
                let stage = |attempt, _| runner.stage_whole(attempt, &build);
                let result = runner.commit(place.clone(), &build, stage).await;
                if result.is_ok() || !runner.was_vacuumed().await? {
                    break result?;
                }
            };
            runner.note(build, Ok(outcome));
        } else {
            runner.extend(build.into()).await?;
        }
        runner.finish()
    }

    /// Replaces the windows of `batches`, one by one until there is a table, or if each must see the
    /// last. As in dbt, the first carries the pre-hooks and the last the post-hooks, so those go alone.
    async fn extend(&mut self, mut batches: VecDeque<Batch>) -> Result<()> {
        let hooks = &self.attempt.model.hooks;
        let (has_pre, has_post) = (!hooks.pre.is_empty(), !hooks.post.is_empty());
        let (mut exists, mut is_first) = (self.attempt.table().await?.is_some(), true);
        while (!(exists && self.settings.concurrent) || is_first && has_pre)
            && let Some(batch) = batches.pop_front()
        {
            let result = self.build_alone(&batch, is_first, batches.is_empty()).await;
            exists |= result.is_ok();
            let mut built = vec![batch];
            if is_first && has_pre {
                // No batch may be built without the pre-hooks, and each must see what they changed.
                if result.is_err() {
                    built.extend(batches.drain(..));
                }
                self.attempt.scope = self.attempt.scope.unpinned();
            }
            self.note(built, result);
            is_first = false;
        }
        let last = if has_post { batches.pop_back() } else { None };
        let mut waiting = Vec::from(batches);
        while !waiting.is_empty() {
            waiting = self.build_concurrently(waiting).await?;
        }
        if let Some(batch) = last {
            let result = self.build_alone(&batch, false, true).await;
            self.note(vec![batch], result);
        }
        Ok(())
    }

    /// Gives the batches that are left to build, if a vacuum has cut it short.
    async fn build_concurrently(&mut self, batches: Vec<Batch>) -> Result<Vec<Batch>> {
        let source = BatchSource::new(self.reopened(batches.len()), self.settings, false).await?;
        let seen = source.attempt.scope.clone();
        let (mut groups, mut taken) = (Groups::new(source, batches.clone()), 0);
        while let Some(Group {
            built,
            rows,
            failed,
        }) = groups.next().await
        {
            let size = built.len() + failed.len();
            if !failed.is_empty()
                && reopen_vacuumed(&mut self.attempt, &seen, &mut self.backoff).await?
            {
                return Ok(batches[taken..].to_vec());
            }
            taken += size;
            self.failed.extend(failed);
            if !built.is_empty() {
                let stage = |attempt, inputs| match inputs {
                    Inputs::Pinned => self.stage(attempt, &built, &rows).boxed(),
                    Inputs::Fresh => self.compute_and_stage(attempt, &built).boxed(),
                };
                let result = self.commit(Place::default(), &built, stage).await;
                // A test before the commit may read an input too.
                if result.is_err() && self.was_vacuumed().await? {
                    return Ok([&built[..], &batches[taken..]].concat());
                }
                self.note(built, result);
            }
        }
        Ok(Vec::new())
    }

    async fn build_alone(
        &mut self,
        batch: &Batch,
        is_first: bool,
        is_last: bool,
    ) -> Result<Outcome> {
        let place = Place {
            is_first,
            is_last,
            increments: true,
            batch: Some(batch.clone()),
        };
        let batches = std::slice::from_ref(batch);
        loop {
            let stage = |attempt, _| self.compute_and_stage(attempt, batches);
            let result = self.commit(place.clone(), batches, stage).await;
            if result.is_ok() || !self.was_vacuumed().await? {
                return result;
            }
        }
    }

    /// Whether a failure is worth another attempt, on inputs that have been [opened anew](reopen_vacuumed).
    async fn was_vacuumed(&mut self) -> Result<bool> {
        let seen = self.attempt.scope.clone();
        reopen_vacuumed(&mut self.attempt, &seen, &mut self.backoff).await
    }

    async fn compute_and_stage(&self, attempt: Attempt, batches: &[Batch]) -> Result<StagedWrite> {
        let source = BatchSource::new(attempt.clone(), self.settings, false).await?;
        let mut rows = Vec::new();
        for batch in batches {
            rows.push(source.evaluate(batch).await?);
        }
        self.stage(attempt, batches, &rows).await
    }

    async fn stage(
        &self,
        attempt: Attempt,
        batches: &[Batch],
        rows: &[Spool],
    ) -> Result<StagedWrite> {
        let strategy = self.settings.replacing(batches);
        let (table, rows) = (attempt.table().await?, Spool::concat(rows)?.plan());
        let state = self.updated(
            BatchState::of(table.as_deref(), self.settings).await?,
            batches,
        );
        let write = match table {
            Some(table) => attempt.increment(&strategy, table, rows).await?,
            None => attempt.build(Some(&strategy), rows).await?,
        };
        (write.staged).replaces_windows(batches.iter().map(|batch| batch.span.clone()));
        let kept = write.staged.keep_state(state.into_state()).await;
        write.unless_failed(kept).await
    }

    /// Stages all of `batches` as the whole table. One that fails, fails them all.
    async fn stage_whole(&self, attempt: Attempt, batches: &[Batch]) -> Result<StagedWrite> {
        let (first, rest) = batches
            .split_first()
            .ok_or_else(|| Error::Config("a full refresh needs at least one batch".into()))?;
        let mut source = BatchSource::new(attempt.clone(), self.settings, true).await?;
        let rows = source.evaluate(first).await.map_err(in_batch(first))?;
        let schema = stored_schema(rows.plan().schema().as_arrow())?;
        let (strategy, next) = (
            self.settings.replacing(batches),
            NewSchema::Replace(schema.clone()),
        );
        let writer = attempt.writer(Some(&strategy), next).await?;
        source.schema = Some(schema);
        let written = async {
            let mut rows_inserted = write_batches(&writer, &[rows]).await?;
            if self.settings.concurrent {
                source.attempt.scope = source
                    .attempt
                    .scope
                    .with_row_group_cache(rest.len() >= BACKFILL);
                let mut groups = Groups::new(source, rest.to_vec());
                while let Some(group) = groups.next().await {
                    rows_inserted += write_batches(&writer, &group.all_rows()?).await?;
                }
            } else {
                for batch in rest {
                    source.attempt.scope = attempt
                        .scope
                        .seeing(&attempt.name, Some(Arc::new(writer.staged.preview()?)));
                    let rows = source.evaluate(batch).await.map_err(in_batch(batch))?;
                    rows_inserted += write_batches(&writer, &[rows]).await?;
                }
            }
            let state = self.updated(BatchState::of(None, self.settings).await?, batches);
            writer.staged.keep_state(state.into_state()).await?;
            Ok(Figures {
                rows_inserted,
                ..Figures::default()
            })
        };
        StagedWrite::of(&writer.staged, Action::Built, written.await).await
    }

    /// `state` once `batches` are built, and with what else this run has learnt.
    fn updated(&self, mut state: BatchState, batches: &[Batch]) -> BatchState {
        if let Some(changes) = &self.changes {
            state.apply_changes(changes);
        }
        (self.inherited.iter()).for_each(|batch| state.record(batch, true));
        (self.failed.iter()).for_each(|(batch, _)| state.record(batch, false));
        let now = self.attempt.planner().now().timestamp_micros();
        for batch in batches {
            let lookback = self
                .settings
                .calendar
                .span(batch.period + i64::from(self.settings.lookback));
            state.record(
                batch,
                self.settings.follows_inputs
                    || !self.upstream.iter().any(|input| input.may_change(batch))
                        && lookback.is_some_and(|last| last.end <= now),
            );
            state.trust(batch);
        }
        state
    }

    /// Commits what `stage` makes of `batches`, from fresh inputs if another writer has changed any of them.
    async fn commit<F: Future<Output = Result<StagedWrite>> + Send>(
        &self,
        place: Place,
        batches: &[Batch],
        stage: impl Fn(Attempt, Inputs) -> F + Sync,
    ) -> Result<Outcome> {
        let (name, place, stage) = (&self.attempt.name, &place, &stage);
        let with = |scope: Scope, transaction| {
            let work = async move {
                let table = scope.version(name).await?;
                let (scope, inputs) =
                    match self.conflicts.touched(table.as_deref(), batches).await? {
                        true => (scope.unpinned().seeing(name, table), Inputs::Fresh),
                        false => (scope, Inputs::Pinned),
                    };
                let attempt = self.attempt.within(scope, transaction);
                let change = stage(attempt.clone(), inputs).map_ok(Some).boxed();
                attempt.between_hooks(place.clone(), change).await
            };
            work.boxed()
        };
        let scope = || self.attempt.scope.seeing(name, None);
        let ((), outcome) = commit(&self.attempt.transaction, scope, with).await?;
        self.conflicts.note_own_commit(outcome.version).await;
        Ok(outcome)
    }

    /// The attempt for computing `batches` concurrently, on the table's latest version.
    fn reopened(&self, batches: usize) -> Attempt {
        let scope = self
            .attempt
            .scope
            .seeing(&self.attempt.name, None)
            .with_row_group_cache(batches >= BACKFILL);
        Attempt {
            scope,
            ..self.attempt.clone()
        }
    }

    fn note(&mut self, batches: Vec<Batch>, result: Result<Outcome>) {
        match result {
            Err(error) => self
                .failed
                .extend(batches.into_iter().map(|batch| (batch, error.clone()))),
            Ok(mut outcome) => {
                self.built.extend(batches);
                if let Some(earlier) = self.outcome.take() {
                    outcome.figures.add_rows(earlier.figures);
                    if earlier.action != Action::Unchanged {
                        outcome.action = earlier.action;
                    }
                }
                self.outcome = Some(outcome);
            }
        }
    }

    fn finish(mut self) -> Result<Outcome> {
        if let rows @ 1.. = self.attempt.scope.meter().rows_left_out() {
            self.attempt
                .scope
                .meter()
                .warn(Warning::OutsideBatch { rows });
        }
        let (action, version, rows) = self
            .outcome
            .map_or((Action::Unchanged, None, Figures::default()), |done| {
                (done.action, done.version, done.figures)
            });
        let mut outcome = Outcome::new(action, version, rows, self.attempt.scope.meter());
        outcome.batches = self.built.iter().map(Batch::window).collect();
        if self.failed.is_empty() {
            return Ok(outcome);
        }
        self.failed.sort_by_key(|(batch, _)| batch.period);
        let failed = self.failed.into_iter().map(|(batch, cause)| FailedBatch {
            name: batch.to_string(),
            window: batch.window(),
            cause,
        });
        let Outcome {
            batches: built,
            figures,
            warnings,
            ..
        } = outcome;
        Err(Error::Batches(Box::new(FailedBatches {
            failed: failed.collect(),
            built,
            figures,
            warnings,
        })))
    }
}

/// Moves `attempt` on to the latest version of each table that was vacuumed since `seen` opened it,
/// and tells whether there is any. Source files stay as they were listed, since some may have expired.
fn reopen_vacuumed<'a>(
    attempt: &'a mut Attempt,
    seen: &'a Scope,
    backoff: &'a mut Backoff,
) -> BoxFuture<'a, Result<bool>> {
    Box::pin(async move {
        let mut has_any = false;
        while let Some(table) = backoff.vacuumed(seen, &[]).await {
            backoff.wait(&table).await?;
            attempt.scope = attempt.scope.seeing(&table, None);
            attempt.scope.version(&table).await?;
            has_any = true;
        }
        Ok(has_any)
    })
}

/// Adds batches to a table that is being built, whose columns the first batch has settled.
async fn write_batches(writer: &Writer, batches: &[Spool]) -> Result<u64> {
    let rows = Spool::concat(batches)?.plan();
    if stored_schema(rows.schema().as_arrow())? != *writer.staged.schema() {
        return Err(Error::SchemaChange(
            "the batches of a full refresh select different columns; make them all select the same"
                .into(),
        ));
    }
    writer.build(&rows).await
}
