//! `explain`: what a model's next run would do, and why.

use std::fmt;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::displayable;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use serde::Serialize;

use super::Analysis;
use super::examine::BuiltModel;
use super::words::{self, counted};
use crate::delta::show_value;
use crate::engine::{Inspection, REFRESH};
use crate::error::{Result, Warning};
use crate::exec::{Offload, Workers};
use crate::scan::{PruningMetrics, PruningStep};
use crate::strategy::{Change, Microbatch, RebuildReason, Strategy};
use crate::table::TableVersion;
use crate::write::count_retired;
use crate::{Engine, Model, RunOptions};

/// Planning each batch of a long backfill would take as long as building it.
const MOST_PLANNED_BATCHES: usize = 62;
const MOST_LISTED: usize = 12;

/// What a model's next run would do. It displays as `accrete explain` prints it.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// The model's table.
    pub table: String,
    /// Whether the run keeps stored rows.
    pub is_incremental: bool,
    /// Why it does or does not.
    pub reason: String,
    /// Which rows it selects: the filter's conditions with their values, or what has changed upstream.
    pub filter: Vec<String>,
    /// What it does with them.
    pub strategy: String,
    /// Where it runs and why, if the engine has a cluster.
    pub placement: Option<String>,
    /// How many rows it selects, where that is known without building the table.
    pub rows_selected: Option<u64>,
    /// How many stored rows it updates or deletes.
    pub rows_retired: Option<u64>,
    /// The batches that it builds.
    pub batches: Vec<String>,
    /// The partitions that it has rows for.
    pub partitions: Vec<String>,
    /// What pruning leaves of each table and Parquet source.
    pub scans: Vec<PrunedScan>,
    /// What may give wrong rows.
    pub warnings: Vec<Warning>,
    /// DataFusion's plans, each with its title, if they were asked for.
    pub plans: Vec<(String, String)>,
    /// What a run measured, from [`Engine::explain_analyze`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub analysis: Option<Analysis>,
}

/// How much of one table or source a run reads.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct PrunedScan {
    /// Its folder.
    pub location: String,
    /// What is left after each step.
    pub steps: Vec<PruningStep>,
}

impl Engine {
    /// Says what a run of `model` with `options` would do. It computes the selected rows, and writes nothing.
    pub async fn explain(
        &self,
        model: &Model,
        options: &RunOptions,
        with_plans: bool,
    ) -> Result<Explanation> {
        let workers = self.workers(model, &options.meter, true)?;
        let work = |model| Explainer::run(model, workers.clone(), with_plans);
        let (mut explanation, outcome) = self.inspect(model, options, work).await?;
        explanation.warnings.extend(outcome.warnings);
        explanation.placement = workers.map(|workers| workers.verdict());
        Ok(explanation)
    }
}

struct Explainer {
    /// Its scans are noted.
    model: Inspection,
    /// Its scans are not, since a run would not make them.
    aside: Inspection,
    with_plans: bool,
    told: Explanation,
}

impl Explainer {
    fn run(
        aside: Inspection,
        workers: Option<Arc<dyn Workers>>,
        with_plans: bool,
    ) -> BoxFuture<'static, Result<Explanation>> {
        Box::pin(async move {
            let pruning_metrics = Arc::new(PruningMetrics::default());
            let model = (workers.iter()).fold(
                aside.clone().telling(&pruning_metrics),
                Inspection::offering,
            );
            let table = model.table().await?;
            let (is_incremental, reason) = match &table {
                _ if model.is_table() && !model.is_mirror() => {
                    (false, RebuildReason::FullRefreshMode.to_string())
                }
                _ if !(model.is_incremental() || model.is_snapshot() || model.is_table()) => (
                    false,
                    format!("the model is materialized as {}", model.kind()),
                ),
                None => (false, "the table does not exist yet".into()),
                Some(_) if model.is_full_refresh() && !model.is_snapshot() => (
                    false,
                    "a full refresh is asked for, by RunOptions::full_refresh".into(),
                ),
                Some(table) => (
                    true,
                    format!(
                        "the table exists, at version {}, and no full refresh is asked for",
                        table.number()
                    ),
                ),
            };
            let table = table.filter(|_| is_incremental);
            let told = Explanation {
                table: model.name().to_string(),
                strategy: "all rows of the query become the table".into(),
                warnings: table
                    .iter()
                    .filter(|it| model.has_other_logic(it))
                    .map(|_| model.logic_warning())
                    .collect(),
                is_incremental,
                reason,
                ..Explanation::default()
            };
            (model.prepare(table.clone().filter(|_| !model.is_table()))).await?;
            let mut own = Self {
                model: model.clone(),
                aside,
                with_plans,
                told,
            };
            match (model.microbatch(), model.stateful_strategy(), table) {
                (Some(settings), _, table) => own.batches(settings, table).boxed().await?,
                (_, Some(strategy), Some(table)) => own.stateful(strategy, &table).boxed().await?,
                (.., Some(table)) => own.increment(table).boxed().await?,
                (.., None) => own.plan("Query", &model.query(None).await?).await?,
            }
            let scans = pruning_metrics
                .steps()
                .into_iter()
                .map(|(location, steps)| PrunedScan { location, steps });
            Ok(Explanation {
                scans: scans.collect(),
                ..own.told
            })
        })
    }

    async fn increment(&mut self, table: Arc<TableVersion>) -> Result<()> {
        let whole = self.aside.query(None).await?;
        let BuiltModel {
            filter, hazards, ..
        } = BuiltModel::new(self.aside.clone(), table.clone(), whole).await?;
        self.told
            .warnings
            .extend(hazards.into_iter().map(|it| Warning::Filter(it.text)));
        self.told.filter = filter.conditions;
        if filter.looks_up_stored_rows {
            self.told
                .filter
                .push("rows are compared with the stored ones".into());
        }
        let rows = self.model.query(Some(table.clone())).await?;
        self.plan("Query", &rows).await?;
        let model = self.model.clone();
        let Some(strategy) = model.strategy().filter(|_| !model.is_scripted()) else {
            self.told.strategy = format!(
                "{}: statements from a macro apply the selected rows",
                model.kind()
            );
            return Ok(());
        };
        let planned = model.plan_increment(strategy, &table, rows).await?;
        self.told.filter.extend(planned.notes);
        if !self.tell_answer(strategy, &planned.change) {
            return Ok(());
        }
        (self.told.rows_selected, self.told.rows_retired) =
            (Some(planned.selected), Some(planned.retired));
        if let Some(partitions) = planned.partitions {
            let rows = model.planner().collect(partitions).await?;
            let partition = |row| {
                rows.columns()
                    .iter()
                    .map(|values| show_value(values, row))
                    .join(", ")
            };
            self.told.partitions = (0..rows.num_rows()).map(partition).collect();
        }
        self.plan_change(&planned.change).await
    }

    async fn batches(
        &mut self,
        settings: &Microbatch,
        table: Option<Arc<TableVersion>>,
    ) -> Result<()> {
        let batches = self.model.due_batches(settings).await?;
        self.model.offer(settings, &batches).await?;
        let event_time = &settings.event_time;
        self.told.strategy =
            format!("microbatch on {event_time}: replaces the rows of each batch that is due");
        self.told.filter.push(match settings.follows_inputs {
            true => "the batches that were never built, and those that the inputs' changes touch".into(),
            false => format!("the current batch, the {} before it, and any that is unfinished, unless event-time flags name others", settings.lookback),
        });
        if let Some((first, last)) = batches.first().zip(batches.last()) {
            self.told.filter.push(format!(
                "{event_time} >= {} and {event_time} < {}, one batch at a time",
                first.start().format("%F %T"),
                last.end().format("%F %T")
            ));
        }
        self.told.batches = batches.iter().map(ToString::to_string).collect();
        if batches.len() > MOST_PLANNED_BATCHES {
            self.told.warnings.push(Warning::Other(format!(
                "pruning is shown for the last {MOST_PLANNED_BATCHES} batches only"
            )));
        }
        for (turn, batch) in batches
            .into_iter()
            .rev()
            .take(MOST_PLANNED_BATCHES)
            .enumerate()
        {
            let title = format!("Query of the batch {batch}");
            let rows = self
                .model
                .batch_query(settings, table.clone(), &batch)
                .await?;
            self.plan(&title, &rows).await?;
            self.with_plans &= turn > 0;
        }
        Ok(())
    }

    async fn stateful(&mut self, strategy: &dyn Strategy, table: &TableVersion) -> Result<()> {
        let decision = self.model.decide(strategy).await?;
        if let Some((increment, _)) = decision.increment {
            self.told.filter = increment.notes.into_inner();
        }
        let change = &decision.change;
        if self.tell_answer(strategy, change) {
            let state = self.model.planner().state;
            self.told.rows_retired = match &change.whole {
                Some(_) => change.difference.map(|(_, lost)| lost),
                None => Some(count_retired(&state, table.files(), &change.retire).await?),
            };
            self.plan_change(change).await?;
        } else if change.rebuild.is_some() {
            self.plan("Query", &decision.query).await?;
        }
        Ok(())
    }

    /// Says which kind of answer `change` is. True if it is rows to apply.
    fn tell_answer(&mut self, strategy: &dyn Strategy, change: &Change) -> bool {
        if let Some(reason) = &change.rebuild {
            (self.told.is_incremental, self.told.reason) = (false, reason.to_string());
            return false;
        }
        let name = match self.model.is_table() {
            true => REFRESH,
            false => strategy.name(),
        };
        if change.is_no_op() {
            if self.model.is_mirror() {
                self.told.reason = "no input has changed, so nothing is read or written".into();
            }
            self.told.strategy = format!("{name}: has nothing to do");
            return false;
        }
        self.told.strategy = strategy.describe().replacen(strategy.name(), name, 1);
        true
    }

    async fn plan_change(&mut self, change: &Change) -> Result<()> {
        for rows in &change.retire {
            self.plan("Rows that retire", rows).await?;
        }
        if let Some(rows) = &change.whole {
            self.plan("All rows", rows).await?;
        }
        match &change.arrive {
            Some(rows) => self.plan("Rows that arrive", rows).await,
            None => Ok(()),
        }
    }

    /// Planning a scan prunes it.
    async fn plan(&mut self, title: &str, rows: &LogicalPlan) -> Result<()> {
        let state = self.model.planner().state;
        Offload::offer(&state, rows, true).await?;
        let physical = crate::exec::physical_plan(&state, rows).await?;
        if self.with_plans {
            let logical = state.optimize(rows)?.display_indent().to_string();
            let physical = displayable(physical.as_ref()).indent(false).to_string();
            self.told.plans.extend([
                (format!("{title}, logical plan"), logical),
                (format!("{title}, physical plan"), physical),
            ]);
        }
        Ok(())
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.is_incremental {
            "incremental"
        } else {
            "not incremental"
        };
        writeln!(
            f,
            "{}: the next run is {verdict}, since {}",
            self.table, self.reason
        )?;
        let filter = if self.filter.is_empty() {
            "none, so all rows are selected".into()
        } else {
            self.filter.join("\n              ")
        };
        writeln!(f, "  Filter      {filter}")?;
        if let Some(rows) = self.rows_selected {
            writeln!(f, "              selects {}", counted(rows, "row"))?;
        }
        writeln!(f, "  Strategy    {}", self.strategy)?;
        if let Some(rows) = self.rows_retired {
            writeln!(f, "              retires {}", counted(rows, "stored row"))?;
        }
        for (list, kind) in [(&self.batches, "batch"), (&self.partitions, "partition")] {
            let shown = match list.len() {
                0 => continue,
                1..=MOST_LISTED => list.join("; "),
                count => format!(
                    "{}; ... {}",
                    list[..MOST_LISTED - 1].join("; "),
                    list[count - 1]
                ),
            };
            writeln!(
                f,
                "  Replaces    {}: {shown}",
                counted(list.len() as u64, kind)
            )?;
        }
        if let Some(placement) = &self.placement {
            writeln!(f, "  Runs        {placement}")?;
        }
        for warning in &self.warnings {
            writeln!(f, "  Warning     {warning}")?;
        }
        for scan in &self.scans {
            writeln!(
                f,
                "\n  Pruning of {}\n    {:<18}{:>8}{:>12}{:>12}",
                scan.location, "left after", "files", "row groups", "bytes"
            )?;
            for step in &scan.steps {
                writeln!(
                    f,
                    "    {:<18}{:>8}{:>12}{:>12}",
                    step.step,
                    step.files,
                    step.row_groups,
                    words::bytes(step.bytes)
                )?;
            }
        }
        for (title, plan) in &self.plans {
            writeln!(f, "\n  {title}")?;
            plan.lines()
                .try_for_each(|line| writeln!(f, "    {line}"))?;
        }
        self.analysis.iter().try_for_each(|it| write!(f, "\n{it}"))
    }
}
