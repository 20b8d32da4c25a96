//! One attempt at a model: from its query to a staged change.

use std::sync::Arc;

use datafusion::common::TableReference;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::fold::fold;
use super::layout::layout;
use super::{Action, Figures, Model, ModelContext};
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::storage::Meter;
use crate::strategy::{Evolution, Increment, Planner, SOURCE, Strategy, conform, reconcile};
use crate::table::{NewSchema, Snapshot, Staged, find_field, stored_schema};
use crate::write::{Rewrite, Writer};

/// A change that is ready to commit.
pub(super) struct Proposal {
    pub staged: Arc<Staged>,
    pub action: Action,
    pub rows: Figures,
}

pub(super) struct Attempt<'a> {
    model: &'a Model,
    name: &'a TableName,
    meter: &'a Arc<Meter>,
    scope: Scope,
    planner: Planner,
}

impl<'a> Attempt<'a> {
    pub fn new(model: &'a Model, name: &'a TableName, meter: &'a Arc<Meter>, scope: Scope) -> Self {
        let planner = Planner {
            state: scope.state().clone(),
            relations: Arc::new(scope.clone()),
        };
        Self {
            model,
            name,
            meter,
            scope,
            planner,
        }
    }

    pub async fn stage(&self, full_refresh: bool) -> Result<Proposal> {
        let base = self.scope.snapshot(self.name).await?;
        let stored = base.clone().filter(|base| !base.is_view() && !full_refresh);
        let increment = self.model.strategy.as_deref().zip(stored);
        let stored = increment.as_ref().map(|(_, stored)| stored.clone());
        let context = ModelContext {
            scope: self.scope.clone(),
            name: self.name.clone(),
            stored,
        };
        let rows = (self.model.query)(context).await?.into_unoptimized_plan();
        let rows = fold(&self.planner, self.scope.analyze(rows)?).await?;
        match increment {
            Some((strategy, stored)) => self.increment(strategy, stored, rows).await,
            None => self.build(base, rows).await,
        }
    }

    async fn build(&self, base: Option<Arc<Snapshot>>, rows: LogicalPlan) -> Result<Proposal> {
        let schema = stored_schema(rows.schema().as_arrow())?;
        let mut rows = as_source(conform(rows, &schema)?)?;
        if let Some(strategy) = &self.model.strategy {
            rows = strategy.build(&self.planner, rows).await?;
        }
        // A strategy may add columns of its own.
        let writer = self
            .writer(
                base,
                NewSchema::Replace(stored_schema(rows.schema().as_arrow())?),
            )
            .await?;
        let written = async {
            let rows_inserted = writer.build(&rows).await?;
            if let Some(strategy) = &self.model.strategy {
                let staged = as_source(Scope::scan(self.name, &writer.staged.preview()?)?)?;
                strategy.check_build(&self.planner, staged).await?;
            }
            Ok(Figures {
                rows_inserted,
                ..Figures::default()
            })
        };
        propose(&writer, Action::Built, written.await).await
    }

    async fn increment(
        &self,
        strategy: &dyn Strategy,
        stored: Arc<Snapshot>,
        rows: LogicalPlan,
    ) -> Result<Proposal> {
        stored.files().count_as_stored();
        let Evolution {
            schema,
            rewrite,
            missing,
            warnings,
        } = reconcile(
            stored.schema(),
            rows.schema().as_arrow(),
            self.model.on_schema_change,
            strategy.keeps_missing_columns(),
        )?;
        warnings
            .into_iter()
            .for_each(|warning| self.meter.warn(warning));
        let files = Arc::new(stored.files().read_as(schema.clone()));
        let writer = self
            .writer(Some(stored), NewSchema::Keep(schema.clone()))
            .await?;
        let batch = as_source(conform(rows, &schema)?)?;
        let change = strategy
            .plan(&Increment {
                planner: self.planner.clone(),
                batch,
                files: files.clone(),
                missing,
            })
            .await?;

        let arrive = change.arrive.map(|rows| {
            let lacking = schema
                .fields()
                .iter()
                .map(|field| field.name())
                .filter(|name| find_field(rows.schema().fields(), name).is_none());
            match lacking.collect_vec().iter().join(", ") {
                lacking if lacking.is_empty() => conform(rows, &schema),
                lacking => Err(Error::Config(format!(
                    "the rows that the strategy {} adds lack {lacking}",
                    strategy.name()
                ))),
            }
        });
        let rewrite = if rewrite {
            Rewrite::All
        } else {
            Rewrite::AsNeeded
        };
        let written = writer
            .increment(
                &files,
                &change.retire,
                arrive.transpose()?.as_ref(),
                rewrite,
            )
            .await;
        let rows = written.map(|(retired, arrived)| {
            let rows_updated = if change.updates {
                retired.min(arrived)
            } else {
                0
            };
            Figures {
                rows_inserted: arrived - rows_updated,
                rows_updated,
                rows_deleted: retired - rows_updated,
                ..Figures::default()
            }
        });
        propose(
            &writer,
            Action::Incremented {
                strategy: strategy.name().into(),
            },
            rows,
        )
        .await
    }

    async fn writer(&self, base: Option<Arc<Snapshot>>, next: NewSchema) -> Result<Writer<'_>> {
        let staged = Staged::new(
            &self.scope.catalog().location(self.name)?,
            base,
            next,
            self.meter,
        )?;
        let layout = layout(self.model, &self.planner, staged.schema()).await?;
        Ok(Writer {
            state: &self.planner.state,
            staged: Arc::new(staged),
            layout: Arc::new(layout),
        })
    }
}

/// A failed attempt leaves no files behind.
async fn propose(writer: &Writer<'_>, action: Action, rows: Result<Figures>) -> Result<Proposal> {
    if rows.is_err() {
        writer.staged.discard().await;
    }
    Ok(Proposal {
        staged: writer.staged.clone(),
        action,
        rows: rows?,
    })
}

fn as_source(rows: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(rows)
        .alias(TableReference::bare(SOURCE))?
        .build()?)
}
