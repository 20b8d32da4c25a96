//! What a run of a microbatch model is to build, and how its batches stand.

use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::expired::without_history_loss;
use super::groups::Groups;
use super::lookback::{InputRecord, find_changes};
use super::schedule::{Batches, Schedule, all_batches};
use super::source::BatchSource;
use super::state::{BatchState, Spans};
use crate::catalog::Scope;
use crate::engine::attempt::Attempt;
use crate::error::Result;
use crate::exec::Spool;
use crate::strategy::{Batch, Microbatch};

pub(super) struct BatchPlan {
    pub schedule: Schedule,
    pub changes: Option<InputChanges>,
}

/// What a run with `lookback='auto'` has learnt of its inputs. It commits with the first batches.
pub(super) struct InputChanges {
    /// The input record from which it started.
    pub before: Option<InputRecord>,
    pub watch: InputRecord,
    pub touched: Spans,
    /// The part of it in which new or replaced source files have rows.
    pub landed: Spans,
}

impl InputChanges {
    pub fn of<'a>(
        attempt: &'a Attempt,
        settings: &'a Microbatch,
        state: &'a BatchState,
        has_table: bool,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let mut changes =
                match find_changes(attempt, settings.clone(), state.watch.clone()).await {
                    // The query may read what a pre-hook has yet to create.
                    Err(_) if !attempt.model.hooks.pre.is_empty() => {
                        let (settings, watch) = (settings.clone(), state.watch.clone());
                        attempt
                            .after_dry_hooks(move |dry| find_changes(dry, settings, watch))
                            .await?
                    }
                    seen => seen?,
                };
            if changes.before.is_none() && has_table {
                let all = all_batches(settings, &attempt.planner())?;
                let current = Batch::new(settings.calendar, all.end - 1)?.span;
                if changes.watch.has_files() {
                    changes.watch.unwatched.set(&(i64::MIN..current.end), true);
                }
                // The input record commits with a batch.
                changes.touched.set(&current, true);
            }
            Ok(changes)
        })
    }
}

impl BatchPlan {
    pub fn new<'a>(source: &'a BatchSource, choice: &'a Batches) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let (attempt, settings, stored) =
                (&source.attempt, &source.settings, source.stored.as_ref());
            let mut state = BatchState::of(stored.map(Arc::as_ref), settings).await?;
            let mut changes = None;
            if settings.follows_inputs {
                let found = InputChanges::of(attempt, settings, &state, stored.is_some()).await?;
                state.apply_changes(&found);
                changes = Some(found);
            }
            let rows = stored
                .map(|table| Scope::scan(&attempt.name, table))
                .transpose()?;
            let mut schedule = Schedule::new(
                settings,
                choice,
                &attempt.planner(),
                rows.map(|rows| (rows, &state)),
            )
            .await?;
            if let Some(changes) = changes.as_ref().filter(|_| !attempt.may_lose_history()) {
                schedule.build =
                    without_history_loss(source, choice, changes, schedule.build).await?;
            }
            Ok(Self { schedule, changes })
        })
    }
}

/// The batches that a run would build.
pub(in crate::engine) async fn due(
    attempt: &Attempt,
    settings: &Microbatch,
    choice: &Batches,
    rebuild: bool,
) -> Result<Vec<Batch>> {
    let source = BatchSource::new(attempt.clone(), settings, rebuild).await?;
    Ok(BatchPlan::new(&source, choice).await?.schedule.build)
}

/// The rows that a full refresh of the batches `choice` would give.
pub(in crate::engine) fn whole<'a>(
    attempt: &'a Attempt,
    settings: &'a Microbatch,
    choice: &'a Batches,
) -> BoxFuture<'a, Result<LogicalPlan>> {
    Box::pin(async move {
        let batches = Schedule::new(settings, choice, &attempt.planner(), None)
            .await?
            .build;
        let mut source = BatchSource::new(attempt.clone(), settings, true).await?;
        source.attempt.scope = source.attempt.scope.with_row_group_cache(batches.len() > 1);
        let (mut groups, mut rows) = (Groups::new(source, batches), Vec::new());
        while let Some(group) = groups.next().await {
            rows.extend(group.all_rows()?);
        }
        Ok(Spool::concat(&rows)?.plan())
    })
}

/// How a batch stands in its table's batch state.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BatchStatus {
    Finished,
    /// Built or tried, and due again.
    Open,
    Missing,
}

pub(in crate::engine) async fn states(
    attempt: &Attempt,
    settings: &Microbatch,
    most: usize,
) -> Result<Vec<(Batch, BatchStatus)>> {
    let state = BatchState::of(attempt.table().await?.as_deref(), settings).await?;
    let all = all_batches(settings, &attempt.planner())?;
    let status = |batch: Batch| match (state.is_finished(&batch), state.has_record(&batch)) {
        (true, _) => (batch, BatchStatus::Finished),
        (_, true) => (batch, BatchStatus::Open),
        _ => (batch, BatchStatus::Missing),
    };
    let periods = all.start.max(all.end - most as i64)..all.end;
    periods
        .map(|period| Batch::new(settings.calendar, period).map(status))
        .collect()
}
