//! Computes the rows of one batch.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use crate::catalog::Scope;
use crate::delta::stored_schema;
use crate::engine::attempt::Attempt;
use crate::engine::context::TimedInput;
use crate::error::{Result, Warning};
use crate::exec::{Offload, Spool, conform};
use crate::strategy::{Batch, Microbatch};
use crate::table::TableVersion;

/// A microbatch model's query, against one version of each table.
#[derive(Clone)]
pub(in crate::engine) struct BatchSource {
    pub attempt: Attempt,
    pub settings: Microbatch,
    /// The table that the run adds to.
    pub stored: Option<Arc<TableVersion>>,
    /// The columns that batches must fit. Without any, a batch keeps its own.
    pub schema: Option<SchemaRef>,
}

impl BatchSource {
    pub async fn new(attempt: Attempt, settings: &Microbatch, rebuild: bool) -> Result<Self> {
        let stored = attempt.table().await?.filter(|_| !rebuild);
        let schema = stored.as_ref().map(|table| table.schema().clone());
        Ok(Self {
            attempt,
            settings: settings.clone(),
            stored,
            schema,
        })
    }

    /// The model's rows within `batch`, as they will be stored.
    pub async fn evaluate(&self, batch: &Batch) -> Result<Spool> {
        crate::phase::step(&format!("batch {batch}"), Box::pin(self.spool(batch))).await
    }

    async fn spool(&self, batch: &Batch) -> Result<Spool> {
        let (rows, _) = self.plan(batch).await?;
        // From inputs that were cut to the batch, a row outside it is a row lost, and is counted.
        let within = batch.holds(self.settings.column(rows.schema())?.0, rows.schema())?;
        let spool = self.attempt.planner().evaluate_where(rows, within).await;
        self.attempt.scope.meter().finished_batch();
        spool
    }

    /// The scope in which to build `batches`. Each may be too small for workers, where all together are not.
    pub async fn scope_for(&self, batches: &[Batch]) -> Scope {
        let scope = self.attempt.scope.clone();
        if let [first, .., last] = batches
            && Offload::of(scope.state()).is_some()
            // An error here is one that a batch will report.
            && let Ok((whole, _)) = self.plan(&first.until(last)).await
        {
            return scope.clone().spreading(&whole).await.unwrap_or(scope);
        }
        scope
    }

    /// Fails if the model cannot be planned for either end of `batches`, rather than once for each.
    /// Warns of rows that belong to no batch.
    pub async fn check(&self, batches: &[Batch]) -> Result<()> {
        let (Some(first), Some(last)) = (batches.first(), batches.last()) else {
            return Ok(());
        };
        let (_, inputs) = match self.plan(first).await {
            Ok(planned) => planned,
            Err(error) => self.plan(last).await.map_err(|_| error)?,
        };
        for input in inputs.iter().unique_by(|input| &input.name) {
            // An error here is one that a batch will report.
            if let Ok(rows @ 1..) = self.count_undated(input).await {
                let input = input.name.to_string();
                (self.attempt.scope.meter()).warn(Warning::NullEventTime { input, rows });
            }
        }
        Ok(())
    }

    /// The batch's plan, and the inputs that were cut to it. If none was, the model's own rows are.
    pub async fn plan(&self, batch: &Batch) -> Result<(LogicalPlan, Vec<TimedInput>)> {
        let mut context = self.attempt.context(self.stored.clone());
        context.batch = Some(batch.clone());
        let inputs = context.timed_inputs.clone();
        let rows = self.attempt.rows(context).await?;
        self.settings.column(rows.schema())?;
        let schema = match &self.schema {
            Some(table) => {
                let strategy = self.settings.replacing(&[]);
                self.attempt.evolution(&strategy, table, &rows)?.schema
            }
            None => stored_schema(rows.schema().as_arrow())?,
        };
        let rows = conform(rows, &schema)?;
        let (event_time, _) = self.settings.column(rows.schema())?;
        let mut inputs = std::mem::take(&mut *inputs.lock());
        // An input that is not cut may supply the event time, and then needs the window pushed down to it.
        let all_cut = !inputs.is_empty()
            && scanned([&rows])?.is_subset(&scanned(inputs.iter().map(|input| &input.rows))?);
        if inputs.is_empty() {
            inputs.push(TimedInput {
                name: "the model's result".into(),
                rows: rows.clone(),
                event_time: event_time.clone(),
            });
        }
        match all_cut {
            true => Ok((rows, inputs)),
            false => Ok((batch.filter(rows, event_time)?, inputs)),
        }
    }

    /// Null counts prune, so this reads nothing where there are none.
    async fn count_undated(&self, input: &TimedInput) -> Result<u64> {
        let undated = LogicalPlanBuilder::new(input.rows.clone())
            .filter(input.event_time.clone().is_null())?;
        self.attempt.planner().count(undated).await
    }
}

/// The names of the tables that `plans` read.
fn scanned<'a>(plans: impl IntoIterator<Item = &'a LogicalPlan>) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    for plan in plans {
        plan.apply(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                names.insert(scan.table_name.to_string());
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    Ok(names)
}
