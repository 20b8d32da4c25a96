//! Runs a stateful strategy, such as `auto`: tells it what its last run read, and commits what this one reads.

use std::collections::BTreeMap;

use datafusion::common::TableReference;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::attempt::Attempt;
use super::logic::MIRROR;
use super::model::Materialization;
use super::transaction::StagedWrite;
use super::{Action, Model};
use crate::catalog::{Input, InputVersion, Paths, SourceFiles};
use crate::error::{Error, Result};
use crate::exec::{fold, scans};
use crate::ivm;
use crate::sql::lineage::varying_function;
use crate::strategy::{Change, Increment, LastRun, RebuildReason, Strategy, WriteMode};
use crate::table::{Staged, TableVersion};
use crate::write::Rewrite;

/// The table's state file.
#[derive(Default, Serialize, Deserialize)]
struct State {
    /// Whether any other change to the rows ends it.
    #[serde(default)]
    fragile: bool,
    #[serde(rename = "auto", skip_serializing_if = "Option::is_none")]
    consumed: Option<Consumed>,
    /// The source files behind a mirror's rows. They stay on record when the rest ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    sources: Option<Paths>,
    /// The strategy's own state, under its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    strategy: BTreeMap<String, Value>,
}

/// What the table's rows were computed from.
#[derive(Serialize, Deserialize)]
struct Consumed {
    logic: String,
    inputs: BTreeMap<String, InputVersion>,
}

/// What a run is to do. Nothing has been written yet.
pub(crate) struct Decision {
    pub change: Change,
    pub query: LogicalPlan,
    /// What the strategy was given, if it was asked.
    pub increment: Option<(Increment, Rewrite)>,
    consumed: Consumed,
}

/// The source files that a mirror's rows came from, if that is still known.
pub(super) async fn recorded_files(table: &TableVersion) -> Result<Option<SourceFiles>> {
    let state: State = table.last_state().await?.unwrap_or_default();
    let inputs = state.consumed.iter().flat_map(|it| it.inputs.values());
    Ok(match state.sources {
        Some(paths) => Some(SourceFiles::recorded(paths, inputs).only_with_paths()),
        None if state.consumed.is_some() => Some(SourceFiles::recorded(Paths::new(), inputs)),
        None => None,
    })
}

impl Model {
    /// That of an incremental model or a snapshot. A microbatch model has settings instead.
    pub(super) fn strategy(&self) -> Option<&dyn Strategy> {
        match &self.materialization {
            Materialization::Incremental(strategy) => Some(strategy.as_ref()),
            Materialization::Snapshot(snapshot) => Some(snapshot.as_ref()),
            _ => None,
        }
    }

    /// Whether its strategy keeps the table equal to the query.
    pub(super) fn is_mirror(&self) -> bool {
        self.strategy().map(|it| it.write_mode()) == Some(WriteMode::Mirror)
    }

    pub(super) fn is_stateful(&self) -> bool {
        self.is_mirror() || self.strategy().is_some_and(|it| it.is_stateful())
    }
}

impl Attempt {
    pub fn stage_stateful<'a>(
        &'a self,
        strategy: &'a dyn Strategy,
        increments: bool,
    ) -> BoxFuture<'a, Result<Option<StagedWrite>>> {
        Box::pin(async move {
            let Decision {
                mut change,
                query,
                increment,
                consumed,
            } = self.decide(strategy, increments).await?;
            if change.is_no_op() {
                return Ok(None);
            }
            let is_mirror = self.model.is_mirror();
            let mut state = State {
                fragile: true,
                consumed: Some(consumed),
                ..State::default()
            };
            if is_mirror {
                state.sources = Some(self.source_files(&query)?.paths);
            }
            let write = match (change.rebuild.take(), increment) {
                (None, Some((mut increment, rewrite))) => {
                    let earlier = increment.last_run.take().and_then(|it| it.state);
                    let own = change.state.take().or(earlier);
                    (state.strategy).extend(own.map(|own| (strategy.name().to_owned(), own)));
                    let write = self.stage_change(strategy, &increment, &query, change, rewrite);
                    write.await?
                }
                // This query was planned for an incremental run.
                (Some(reason), Some(_)) if !is_mirror => {
                    return self.rebuild(reason).await.map(Some);
                }
                (reason, _) => {
                    let rows = fold(&self.planner(), query).await?;
                    let mut write = self.build(Some(strategy), rows).await?;
                    if let Some(reason) = reason.filter(|it| *it != RebuildReason::FullBuild) {
                        write.action = Action::Rebuilt { reason };
                    }
                    write
                }
            };
            let kept = write.staged.keep_state(state).await;
            write.unless_failed(kept).await.map(Some)
        })
    }

    /// Asks `strategy` for its change, unless the table must be built whatever it says.
    pub fn decide<'a>(
        &'a self,
        strategy: &'a dyn Strategy,
        increments: bool,
    ) -> BoxFuture<'a, Result<Decision>> {
        Box::pin(async move {
            let is_mirror = self.model.is_mirror();
            let before = self.table().await?.filter(|_| increments && !is_mirror);
            self.warn_of_changed_logic(before.as_deref());
            // Its single values are not folded in, since what they are computed from may change.
            let query = self.unfolded(self.context(before.clone())).await?;
            if is_mirror && scans(&query).iter().any(|it| self.name.is_scanned_by(it)) {
                return Err(Error::Config("an auto model cannot read its own table; remove the use of its name or ModelContext::this, since it needs no filter".into()));
            }
            let inputs = self.inputs_of(&query);
            let tracked = inputs.iter().filter_map(|(_, input)| input.as_ref());
            let mut decision = Decision {
                change: Change::rebuild(RebuildReason::FullBuild),
                increment: None,
                consumed: Consumed {
                    logic: ivm::fingerprint(&query)
                        + self.model.logic.as_deref().unwrap_or_default(),
                    inputs: tracked.map(|it| (it.id.clone(), it.seen())).collect(),
                },
                query,
            };
            let keeps_rows = increments && (is_mirror || before.is_some());
            let Some(stored) = self.table().await?.filter(|_| keeps_rows) else {
                return Ok(decision);
            };
            let mut state: State = stored.state().await?.unwrap_or_default();
            let last_run = LastRun {
                inputs: self.followed(&stored, state.consumed.as_ref(), &decision, inputs),
                versions: state.consumed.map(|it| it.inputs).unwrap_or_default(),
                state: state.strategy.remove(strategy.name()),
                state_tables: BTreeMap::new(),
                duration: None,
                file_sizes: self.model.file_sizes,
                refresh_mode: crate::strategy::RefreshMode::Auto,
                has_hidden_order: false,
            };
            if let (true, Err(reason)) = (is_mirror, &last_run.inputs) {
                decision.change = Change::rebuild(reason.clone());
            } else {
                let query = decision.query.clone();
                let rows = match is_mirror {
                    true => query,
                    false => fold(&self.planner(), query).await?,
                };
                let (mut increment, rewrite) = self.incrementing(strategy, &stored, rows)?;
                increment.last_run = Some(last_run);
                decision.change = strategy.plan(&increment).await?;
                decision.increment = Some((increment, rewrite));
            }
            // A source file that has gone always leads here.
            if is_mirror && decision.change.rebuild.is_some() {
                self.refuse_to_lose_history(&stored, &decision.query)
                    .await?;
            }
            Ok(decision)
        })
    }

    /// `inputs`, if their changes since `before` are all that `stored` has missed.
    fn followed(
        &self,
        stored: &TableVersion,
        before: Option<&Consumed>,
        now: &Decision,
        inputs: Vec<(TableReference, Option<Input>)>,
    ) -> Result<Vec<(TableReference, Input)>, RebuildReason> {
        let is_mirror = self.model.is_mirror();
        if is_mirror && stored.logic() != Some(MIRROR) {
            return Err(RebuildReason::StrategyChanged);
        }
        let before = before.ok_or(RebuildReason::TableChanged)?;
        if let Some(function) = varying_function(&now.query).filter(|_| is_mirror) {
            return Err(RebuildReason::VolatileFunction { function });
        }
        let mut tracked = Vec::new();
        for (scan, input) in inputs {
            let input = input.ok_or_else(|| RebuildReason::UntrackedInput {
                input: scan.to_string(),
            })?;
            tracked.push((scan, input));
        }
        match is_mirror && before.logic != now.consumed.logic {
            true => Err(RebuildReason::LogicChanged),
            false => Ok(tracked),
        }
    }

    /// What each scan in `query` reads, but for those of the model's own table. `None` for registered data and the like.
    pub fn inputs_of(&self, query: &LogicalPlan) -> Vec<(TableReference, Option<Input>)> {
        (scans(query).iter())
            .filter(|scan| !self.name.is_scanned_by(scan))
            .map(|scan| (scan.table_name.clone(), self.scope.input(scan)))
            .collect()
    }

    /// Ends the state of a mirror that a repair has given rows of `query`, beside those of `kept`.
    pub(super) async fn keep_sources(
        &self,
        staged: &Staged,
        query: &LogicalPlan,
        kept: Option<&TableVersion>,
    ) -> Result<()> {
        let mut sources = self.source_files(query)?.paths;
        if let Some(table) = kept {
            // A record of only some of the files would hide the loss of the others.
            let Some(earlier) = table.last_state::<State>().await?.and_then(|it| it.sources) else {
                return Ok(());
            };
            sources.extend(earlier);
        }
        let state = State {
            sources: Some(sources),
            ..State::default()
        };
        staged.keep_state(state).await
    }
}
