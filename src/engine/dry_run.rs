//! Runs a model's strategy and hooks in a transaction that is rolled back, for the audit.

use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::LogicalPlan;
use futures::FutureExt;
use futures::future::BoxFuture;

use super::Action;
use super::attempt::Attempt;
use super::hooks::Place;
use super::model::Materialization;
use super::transaction::StagedWrite;
use crate::error::Result;
use crate::strategy::{Batch, Change, OnSchemaChange, stored_rows};
use crate::table::{NewSchema, TableVersion};
use crate::write::Rewrite;

/// Each step sees the table as the one before left it, and gives the table's rows afterwards.
pub(crate) struct DryRun {
    attempt: Attempt,
    /// The columns with which rows are read.
    schema: SchemaRef,
    /// Whether even an empty batch may change rows.
    has_clauses: bool,
}

impl DryRun {
    /// The transaction of `attempt` must be a dry one.
    pub(super) fn new(attempt: &Attempt, table: &Arc<TableVersion>, schema: SchemaRef) -> Self {
        let scope = attempt.scope.seeing(&attempt.name, Some(table.clone()));
        let mut attempt = attempt.within(scope.frozen(), attempt.transaction.clone());
        attempt.model.on_schema_change = OnSchemaChange::AppendNewColumns;
        // The rows that are tried are no batch of the model's, and need not meet the rules for one.
        let mut has_clauses = attempt.model.script.is_some();
        if let Materialization::Incremental(strategy) = &mut attempt.model.materialization
            && let Some(lenient) = strategy.for_dry_run()
        {
            (*strategy, has_clauses) = (lenient, true);
        }
        Self {
            attempt,
            schema,
            has_clauses,
        }
    }

    /// Applies `batch` as the model's strategy would.
    pub fn merge(&self, batch: LogicalPlan) -> BoxFuture<'_, Result<LogicalPlan>> {
        Box::pin(async move {
            self.apply(batch).await?;
            self.rows().await
        })
    }

    /// Writes `change`, whose addresses are in the table as it stands.
    pub fn edit(&self, change: Change) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (attempt, table) = (&self.attempt, self.table().await?);
            let files = Arc::new(table.files().read_as(self.schema.clone(), false));
            let next = NewSchema::Keep(self.schema.clone());
            let writer = attempt.writer(None, next).await?;
            let edited = attempt.apply(writer, &files, change, Rewrite::AsNeeded, Action::Repaired);
            self.advance(Some(edited.await?)).await
        })
    }

    /// Runs the hooks of an incremental run, around the batch `no_rows` if statements or clauses apply the model's batches.
    pub fn idle(&self, no_rows: LogicalPlan) -> BoxFuture<'_, Result<LogicalPlan>> {
        self.between_hooks(Box::pin(async move {
            match self.has_clauses {
                true => self.apply(no_rows).await,
                false => Ok(()),
            }
        }))
    }

    /// The next incremental run of any model but a microbatch one.
    pub fn run(&self) -> BoxFuture<'_, Result<LogicalPlan>> {
        self.between_hooks(Box::pin(async move {
            let write = self.attempt.clone().stage(true).await?;
            self.advance(write).await
        }))
    }

    fn between_hooks<'a>(
        &'a self,
        change: BoxFuture<'a, Result<()>>,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            // The hooks may create them again.
            self.attempt.scope.catalog().temporary.write().clear();
            let place = Place::whole_run(true, self.current_batch()?);
            let change = change.map(|done| done.map(|()| None)).boxed();
            self.attempt.clone().between_hooks(place, change).await?;
            self.rows().await
        })
    }

    fn current_batch(&self) -> Result<Option<Batch>> {
        let Materialization::Microbatch(settings) = &self.attempt.model.materialization else {
            return Ok(None);
        };
        let now = self.attempt.planner().now().timestamp_micros();
        settings.batch_at(now).map(Some)
    }

    fn apply(&self, batch: LogicalPlan) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let (attempt, table) = (&self.attempt, self.table().await?);
            let Some(strategy) = attempt
                .model
                .strategy()
                .filter(|_| !attempt.model.is_mirror())
            else {
                return Ok(());
            };
            if let Some(script) = &attempt.model.script {
                return (attempt.scripted(script, strategy, table, batch)).await;
            }
            let write = attempt.increment(strategy, table, batch).await?;
            self.advance(Some(write)).await
        })
    }

    async fn advance(&self, write: Option<StagedWrite>) -> Result<()> {
        let attempt = &self.attempt;
        match write.map(|it| attempt.step(it)) {
            Some(step) => attempt.transaction.advance(&attempt.scope, step).await,
            None => Ok(()),
        }
    }

    async fn table(&self) -> Result<Arc<TableVersion>> {
        let attempt = &self.attempt;
        let table = attempt.table().await?;
        table.ok_or_else(|| attempt.scope.missing(&attempt.name))
    }

    async fn rows(&self) -> Result<LogicalPlan> {
        let table = self.table().await?;
        stored_rows(Arc::new(table.files().read_as(self.schema.clone(), false)))
    }
}
