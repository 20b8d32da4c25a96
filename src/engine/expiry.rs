//! Keeps a run from dropping rows because their source files have gone.
//!
//! The table may be the only copy of such rows. So where files have gone, or may have, the rows
//! that a rebuild would give are compared with the stored ones before anything is written.

use std::sync::Arc;

use datafusion::common::DFSchema;
use datafusion::logical_expr::{LogicalPlan, ident};
use futures::future::BoxFuture;
use indicatif::HumanCount;

use super::attempt::Attempt;
use super::logic::MIRROR;
use super::microbatch;
use super::model::Materialization;
use super::stateful::{is_maintained, recorded_files};
use crate::catalog::{GoneFiles, SourceFiles};
use crate::drift::Expiry;
use crate::error::{Error, Result};
use crate::exec::fold;
use crate::strategy::Batch;
use crate::table::TableVersion;

impl Attempt {
    /// `query` is that of a full refresh, and `columns` are those that the table is read with.
    pub(super) async fn expiry(
        &self,
        table: &TableVersion,
        query: &LogicalPlan,
        columns: &DFSchema,
    ) -> Result<Expiry> {
        let recorded = match &self.model.materialization {
            Materialization::Microbatch(settings) if settings.follows_inputs => {
                return microbatch::expiry(self, settings, columns).await;
            }
            Materialization::Table => return Ok(Expiry::of_all(false, false)),
            _ if self.model.is_mirror() => self.gone_files(table, query).await?,
            Materialization::Incremental(_) if self.has_lost_files(table, query).await? => {
                let rows = fold(&self.planner(), query.clone()).await?;
                return Expiry::of_some(&self.planner(), &rows).await;
            }
            _ => None,
        };
        let is_possible = match &recorded {
            Some(gone) => !gone.is_empty(),
            None => !self.source_files(query)?.is_empty(),
        };
        let all = Expiry::of_all(is_possible, is_possible && recorded.is_some());
        let gone = recorded.unwrap_or_default();
        Ok(Expiry { gone, ..all })
    }

    /// The source files that `query` reads, but for a model's own output, which does not expire.
    pub(super) fn source_files(&self, query: &LogicalPlan) -> Result<SourceFiles> {
        let inputs = self.inputs_of(query);
        let inputs = inputs.iter().flat_map(|(_, input)| input);
        SourceFiles::of(inputs.filter(|it| !it.is_output), self.scope.catalog())
    }

    /// All files that `query` reads.
    pub(super) fn input_files(&self, query: &LogicalPlan) -> Result<SourceFiles> {
        let inputs = self.inputs_of(query);
        SourceFiles::of(
            inputs.iter().flat_map(|(_, input)| input),
            self.scope.catalog(),
        )
    }

    /// The files that a mirror was built from and that have gone. `None` if it has no record of them.
    async fn gone_files(
        &self,
        table: &TableVersion,
        query: &LogicalPlan,
    ) -> Result<Option<GoneFiles>> {
        let Some(recorded) = recorded_files(table).await? else {
            return Ok(None);
        };
        let catalog = self.scope.catalog();
        let missing = recorded.missing_in(&self.source_files(query)?, catalog)?;
        Ok(Some(recorded.gone(&missing, catalog).await))
    }

    /// Whether the run may drop rows whose files have gone. A trial commits none of its rows to a real table.
    pub(super) fn may_lose_history(&self) -> bool {
        self.allow_deletes || self.transaction.trial
    }

    /// Whether a mirror's `table` may lose the rows of files that have gone, in this run.
    pub(super) fn follows_files(&self, table: &TableVersion) -> bool {
        let is_view = table.logic() == Some(MIRROR) && self.model.mirrors_files;
        self.may_lose_history() || self.model.is_table() || is_view
    }

    /// Fails if `query` would lose history, were its rows to replace those of a mirror.
    pub(super) fn refuse_to_lose_history<'a>(
        &'a self,
        table: &'a Arc<TableVersion>,
        query: &'a LogicalPlan,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let was_mirror = table.logic() == Some(MIRROR);
            if self.follows_files(table) {
                return Ok(());
            }
            if !was_mirror {
                return self.refuse_to_take_over(table, query).await;
            }
            let gone = self.gone_files(table, query).await?;
            let cause = match &gone {
                Some(gone) if gone.is_empty() => return Ok(()),
                Some(gone) => format!("source files have gone ({gone})"),
                None if self.source_files(query)?.is_empty() => return Ok(()),
                None => {
                    "the table's record of its source files is lost, so some may have gone".into()
                }
            };
            let rows = fold(&self.planner(), query.clone()).await?;
            match self.rows_lost(table, &rows, None, gone.is_some()).await? {
                0 => Ok(()),
                rows => Err(Error::HistoryLoss {
                    table: self.name.to_string(),
                    rows: Some(rows),
                    files: gone.map(|it| it.paths).unwrap_or_default(),
                    message: format!(
                        "{cause}, and a rebuild would drop or change {} of the table's rows, of which it may hold the only copy. \
                     Nothing was written; bring the files back, or run with RunOptions::allow_deletes to give those rows up. \
                     A materialized_view always follows its files, and merge or microbatch keeps their history",
                        HumanCount(rows)
                    ),
                }),
            }
        })
    }

    /// Fails if turning another strategy's table into a mirror would drop rows, of which it may hold the only copy.
    async fn refuse_to_take_over(&self, table: &TableVersion, query: &LogicalPlan) -> Result<()> {
        let runs = table.history(1).await?;
        let is_built = runs.first().is_some_and(|last| last.is_build());
        if table.logic().is_none() && (is_built || is_maintained(table).await?) {
            return Ok(());
        }
        let rows = fold(&self.planner(), query.clone()).await?;
        let compared = self.compare(table, &rows, rows.clone(), &self.model.former_key);
        let (comparison, ..) = compared.await?;
        match comparison.run().await?.history().await? {
            0 => Ok(()),
            rows => Err(Error::HistoryLoss {
                table: self.name.to_string(),
                rows: Some(rows),
                files: Vec::new(),
                message: format!(
                    "the query no longer produces {rows} of the table's rows, or gives lower totals for them; the table may be their only copy, and an auto model would drop them; \
                 keep the earlier strategy, or run once with RunOptions::allow_deletes or RunOptions::full_refresh to give them up"
                ),
            }),
        }
    }

    /// How many of the table's rows, or of those in `batch`, would be lost if `rows` took their place.
    pub(super) fn rows_lost<'a>(
        &'a self,
        table: &'a TableVersion,
        rows: &'a LogicalPlan,
        batch: Option<&'a Batch>,
        files_have_gone: bool,
    ) -> BoxFuture<'a, Result<u64>> {
        Box::pin(async move {
            let compared = self.compare(table, rows, rows.clone(), &self.model.former_key);
            let (mut comparison, evolution, _) = match compared.await {
                // Rows that cannot be compared are not known to stay.
                Err(Error::SchemaChange(_)) => return table.files().live_rows().await,
                compared => compared?,
            };
            (evolution.added.iter()).for_each(|column| comparison.leave_out(column));
            if let (Some(batch), Materialization::Microbatch(settings)) =
                (batch, &self.model.materialization)
            {
                let columns = evolution.schema.clone().try_into()?;
                let (_, field) = settings.column(&columns)?;
                comparison.cut_to(batch.holds(ident(field.name()), &columns)?)?;
            }
            let drift = match comparison.run().await {
                Err(error) if !evolution.retyped.is_empty() && !error.is_outage() => {
                    return table.files().live_rows().await;
                }
                drift => drift?,
            };
            drift.rows_lost(files_have_gone).await
        })
    }
}
