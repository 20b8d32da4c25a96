//! Runs a stateful strategy, such as `auto`: tells it what its last run read, and commits what this one reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use datafusion::common::TableReference;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Model;
use super::attempt::Attempt;
use super::final_order::FinalOrder;
use super::fingerprint::Fingerprint;
use super::logic::MIRROR;
use super::mirror::{Mirror, rebuild_after};
use super::model::Materialization;
use super::transaction::StagedWrite;
use crate::catalog::{
    Copies, Input, InputRecorder, InputVersions, Paths, SourceFiles, hash_of, spelled,
};
use crate::delta::stored_schema;
use crate::error::{Error, Result};
use crate::exec::{fold, scans};
use crate::ivm::chance_function;
use crate::sql::lineage::varying_function;
use crate::sql::statement::Rules;
use crate::strategy::{
    Auto, Change, Increment, LastRun, RebuildReason, RefreshMode, Strategy, WriteMode,
};
use crate::table::{Edit, Staged, StateTable, TableVersion};
use crate::write::Rewrite;

/// The table's state file.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct State {
    /// Whether any other change to the rows ends it.
    #[serde(default)]
    fragile: bool,
    #[serde(rename = "auto", skip_serializing_if = "Option::is_none")]
    pub consumed: Option<Consumed>,
    /// The source files behind a mirror's rows. They stay on record when the rest ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sources: Option<Paths>,
    /// The strategy's own state, under its name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub strategy: BTreeMap<String, Value>,
    /// A mirror's state tables, by their ids.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tables: BTreeMap<String, StateTable>,
    /// The columns of the query's final `order by`, for work that does not plan the query.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub order: Vec<String>,
}

impl State {
    pub fn new(consumed: Consumed) -> Self {
        Self {
            fragile: true,
            consumed: Some(consumed),
            ..Self::default()
        }
    }

    /// Keeps the next run from following changes from here.
    pub fn forget_logic(&mut self) {
        self.consumed.iter_mut().for_each(|it| it.logic.clear());
    }

    /// That of the table's last run, even if it has ended. A damaged one is empty.
    async fn last_of(table: &TableVersion) -> Result<Self> {
        match table.has_damaged_state().await? {
            true => Ok(Self::default()),
            false => Ok(table.last_state().await?.unwrap_or_default()),
        }
    }
}

/// What the table's rows were computed from.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Consumed {
    logic: String,
    /// Only a plain table has these two hashes.
    #[serde(skip_serializing_if = "Option::is_none")]
    settings: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    hooks: Option<String>,
    pub inputs: InputVersions,
}

/// What a run is to do. Nothing has been written yet.
pub(crate) struct Decision {
    pub change: Change,
    pub query: LogicalPlan,
    /// What the strategy was given, if it was asked.
    pub increment: Option<(Increment, Rewrite)>,
    /// False if the next run is to rebuild the table too, so that state would be wasted.
    pub(super) keeps_state: bool,
    pub(super) consumed: Consumed,
    pub(super) recorder: InputRecorder,
}

/// Whether `table` is a plain one that its last run left equal to its query.
pub(super) async fn is_maintained(table: &TableVersion) -> Result<bool> {
    let state: Option<State> = table.state().await.unwrap_or_default();
    Ok((state.and_then(|it| it.consumed)).is_some_and(|it| it.settings.is_some()))
}

/// The terms of `cluster_by` that give the order of a mirror's query.
pub(super) async fn recorded_order(table: &TableVersion) -> Result<Vec<String>> {
    Ok(State::last_of(table).await?.order)
}

/// The source files that a mirror's rows came from, if that is still known.
pub(super) async fn recorded_files(table: &TableVersion) -> Result<Option<SourceFiles>> {
    let state = State::last_of(table).await?;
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

    /// Whether runs keep the table equal to the query, by following the changes to its inputs.
    pub(super) fn is_mirror(&self) -> bool {
        self.is_maintained_table()
            || self.strategy().map(|it| it.write_mode()) == Some(WriteMode::Mirror)
    }

    pub(super) fn is_snapshot(&self) -> bool {
        matches!(self.materialization, Materialization::Snapshot(_))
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
            let started = Instant::now();
            let decision = self.decide(strategy, increments).await?;
            if decision.change.is_no_op() {
                return self.restamp(&decision.recorder).await;
            }
            if self.model.is_mirror() {
                let staged = Mirror::stage(self, strategy, decision, started);
                return staged.await.map(Some);
            }
            let (mut change, query) = (decision.change, decision.query);
            let mut state = State::new(decision.consumed);
            let (recorder, is_snapshot) = (&decision.recorder, self.model.is_snapshot());
            let write = match (change.rebuild.take(), decision.increment) {
                (None, Some((mut increment, rewrite))) => {
                    let earlier = increment.last_run.take().and_then(|it| it.state);
                    let own = change.state.take().or(earlier);
                    (state.strategy).extend(own.map(|own| (strategy.name().to_owned(), own)));
                    let write = self.stage_change(strategy, &increment, &query, change, rewrite);
                    write.await?
                }
                // This query was planned for an incremental run.
                (Some(reason), Some(_)) => return self.rebuild(reason).await.map(Some),
                (_, None) => {
                    let rows = fold(&self.planner(), query).await?;
                    self.build(Some(strategy), rows).await?
                }
            };
            let kept = if is_snapshot && !decision.keeps_state {
                Ok(())
            // To compare a small source again costs less than a commit.
            } else if is_snapshot && write.staged.is_empty() && recorder.is_small() {
                write.staged.carry_state(Edit::Layout).await
            } else {
                self.keep_inputs(recorder, state, &write.staged).await
            };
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
            let (model, is_mirror) = (&self.model, self.model.is_mirror());
            let before = self.table().await?.filter(|_| increments && !is_mirror);
            self.warn_of_changed_logic(before.as_deref());
            // Its single values are not folded in, since what they are computed from may change.
            let (query, fingerprint) = self.fingerprinted(self.context(before.clone())).await?;
            // A scan that is no input, such as that of a series, gives the same rows while the fingerprint stands.
            let inputs = self.inputs_of(&query).into_iter();
            let inputs: Vec<_> = inputs.filter_map(|it| Some((it.0, it.1?))).collect();
            let obstacle = self.obstacle(&query, &fingerprint)?;
            let mut decision = Decision {
                change: Change::rebuild(RebuildReason::FullBuild),
                increment: None,
                keeps_state: obstacle.is_none(),
                recorder: InputRecorder::new(
                    inputs.iter().map(|it| it.1.clone()),
                    match model.refresh_mode {
                        _ if !is_mirror || obstacle.is_some() => Copies::None,
                        RefreshMode::Incremental => Copies::All,
                        _ => Copies::Small,
                    },
                ),
                consumed: Consumed {
                    logic: fingerprint.hash,
                    settings: model.is_table().then(|| model.settings_hash()),
                    hooks: (model.is_table() && !model.hook_texts.is_empty())
                        .then(|| format!("{:032x}", hash_of(&model.hook_texts))),
                    inputs: (inputs.iter().map(|(_, it)| (it.id.clone(), it.seen()))).collect(),
                },
                query,
            };
            let keeps_rows = increments && (is_mirror || before.is_some());
            let Some(stored) = self.table().await?.filter(|_| keeps_rows) else {
                return Ok(decision);
            };
            let mut state =
                match (is_mirror || model.is_snapshot()) && stored.has_damaged_state().await? {
                    true => State::default(),
                    false => stored.state().await?.unwrap_or_default(),
                };
            let before = state.consumed.as_ref().map(|it| it.inputs.clone());
            decision.recorder.before = before.unwrap_or_default();
            let obstacle = match obstacle {
                None => self.staleness(&stored, &state, &decision).await?,
                obstacle => obstacle,
            };
            if let Some(reason) = obstacle.clone().filter(|_| is_mirror) {
                decision.change = Change::rebuild(reason);
            } else {
                let open = |(id, listed)| Ok((id, Arc::new(stored.state_table(listed)?)));
                let last_run = LastRun {
                    inputs: obstacle.map_or(Ok(inputs), Err),
                    versions: state.consumed.map(|it| it.inputs).unwrap_or_default(),
                    follows_replaced_files: is_mirror || model.is_snapshot(),
                    may_lose_files: self.follows_files(&stored),
                    state: state.strategy.remove(strategy.name()),
                    state_tables: state.tables.into_iter().map(open).collect::<Result<_>>()?,
                    duration: stored.staging_time().await?,
                    file_sizes: model.file_sizes,
                    refresh_mode: model.refresh_mode,
                    has_hidden_order: model.cluster_by.is_empty()
                        && FinalOrder::of(&decision.query).is_hidden,
                };
                let query = decision.query.clone();
                let rows = match is_mirror || model.is_snapshot() {
                    true => query,
                    false => fold(&self.planner(), query).await?,
                };
                let (mut increment, rewrite) = self.incrementing(strategy, &stored, rows)?;
                increment.last_run = Some(last_run);
                decision.change = match strategy.plan(&increment).await {
                    Err(error) if strategy.name() == Auto.name() => {
                        Change::rebuild(rebuild_after(error)?)
                    }
                    change => change?,
                };
                decision.increment = Some((increment, rewrite));
            }
            decision.consumed.inputs = decision.recorder.versions();
            // A source file that has gone always leads here, unless its rows may go.
            if is_mirror && (decision.change.rebuild.is_some() || decision.change.whole.is_some()) {
                self.refuse_to_lose_history(&stored, &decision.query)
                    .await?;
            }
            Ok(decision)
        })
    }

    /// Why no run can follow the changes to the inputs of `query`, if none can.
    pub fn obstacle(
        &self,
        query: &LogicalPlan,
        fingerprint: &Fingerprint,
    ) -> Result<Option<RebuildReason>> {
        let model = &self.model;
        if model.is_mirror() || model.is_snapshot() {
            if scans(query).iter().any(|it| self.name.is_scanned_by(it)) {
                return match model.is_table() || model.is_snapshot() {
                    true => Ok(Some(RebuildReason::ReadsItself)),
                    false => Err(Error::Config("an auto model cannot read its own table; remove the use of its name or ModelContext::this, since it needs no filter".into())),
                };
            }
            if model.refresh_mode == RefreshMode::Full {
                return Ok(Some(RebuildReason::FullRefreshMode));
            }
            let function = match model.strategy().is_none_or(|it| it.name() == Auto.name()) {
                true => chance_function(query),
                false => varying_function(query),
            };
            if let Some(function) = function {
                return Ok(Some(RebuildReason::VolatileFunction { function }));
            }
        }
        let is_unversioned = (model.is_table() || model.is_snapshot()) && model.logic.is_none();
        Ok(
            match (fingerprint.untracked.clone(), fingerprint.function.clone()) {
                (Some(input), _) => Some(RebuildReason::UntrackedInput { input }),
                (_, Some(function)) if is_unversioned => {
                    Some(RebuildReason::UnversionedFunction { function })
                }
                _ => None,
            },
        )
    }

    /// What `stored` has missed beside the changes to its inputs, if anything.
    async fn staleness(
        &self,
        stored: &TableVersion,
        state: &State,
        now: &Decision,
    ) -> Result<Option<RebuildReason>> {
        use RebuildReason::*;
        let is_table = self.model.is_table();
        if !self.model.is_mirror() {
            return Ok(match &state.consumed {
                None => Some(TableChanged),
                Some(before) if self.model.is_snapshot() && before.logic != now.consumed.logic => {
                    Some(LogicChanged)
                }
                Some(_) => None,
            });
        }
        Ok(Some(match &state.consumed {
            _ if is_table && stored.logic().is_some() => FullBuild,
            _ if !is_table && stored.logic() != Some(MIRROR) => StrategyChanged,
            None if stored.has_damaged_state().await? => StateLost,
            // The last run did not maintain it.
            None if is_table
                && self.model.hooks.post.is_empty()
                && (stored.history(1).await?.iter()).all(|last| last.is_build()) =>
            {
                FullBuild
            }
            None => TableChanged,
            Some(before) if before.logic.is_empty() => StateLost,
            Some(before) if before.logic != now.consumed.logic => LogicChanged,
            Some(before) if before.settings != now.consumed.settings => SettingsChanged,
            // The indexes that earlier hooks have made go only with a rebuild.
            Some(before)
                if before.hooks != now.consumed.hooks
                    && stored.pinned(Rules::SETTING).is_some() =>
            {
                SettingsChanged
            }
            // Another tool may change the columns and leave the rows.
            Some(_)
                if !spelled(stored.schema().fields()).eq(spelled(
                    stored_schema(now.query.schema().as_arrow())?.fields(),
                )) || is_table && stored.check_extendable().is_err() =>
            {
                TableChanged
            }
            Some(_) => return Ok(None),
        }))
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
            let Some(earlier) = State::last_of(table).await?.sources else {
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
