//! One attempt at a model: from its query to a staged change.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Fields, Schema};
use datafusion::common::TableReference;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use futures::FutureExt;
use itertools::Itertools;

use super::commit::Proposal;
use super::fold::fold;
use super::layout::layout;
use super::{Action, Model, ModelContext};
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::strategy::{Evolution, Increment, Planner, SOURCE, Strategy, conform, reconcile};
use crate::table::{NewSchema, Staged, TableVersion, find_field, stored_schema};
use crate::write::{Rewrite, Writer};

const STILL_EMPTY: &str = "the table is still empty; if the model filters by a max of its own rows, that is NULL and passes nothing, \
                           so wrap it in coalesce, or run with --full-refresh";

/// A model, and one version of each table.
#[derive(Clone)]
pub(super) struct Attempt {
    pub model: Model,
    pub name: TableName,
    pub scope: Scope,
}

impl Attempt {
    pub fn planner(&self) -> Planner {
        self.scope.planner()
    }

    /// The model's table, unless there is none or it only marks a view.
    pub async fn table(&self) -> Result<Option<Arc<TableVersion>>> {
        Ok(self
            .scope
            .version(&self.name)
            .await?
            .filter(|table| !table.is_view()))
    }

    /// What the model's function is given. `stored` is the table that the run adds to.
    pub fn context(&self, stored: Option<Arc<TableVersion>>) -> ModelContext {
        ModelContext::new(self.scope.clone(), self.name.clone(), stored)
    }

    /// Runs the model's query, and stages its rows as the table or applies them with `strategy`.
    pub async fn stage(&self, strategy: Option<&dyn Strategy>, rebuild: bool) -> Result<Proposal> {
        let stored = self
            .table()
            .await?
            .filter(|_| strategy.is_some() && !rebuild);
        let rows = self.rows(self.context(stored.clone())).await?;
        match strategy.zip(stored) {
            Some((strategy, stored)) => {
                let was_empty = stored.files().files.is_empty();
                let proposal = self.increment(strategy, stored, rows).await?;
                if was_empty && proposal.rows.rows_inserted == 0 {
                    self.scope.meter().warn(STILL_EMPTY.into());
                }
                Ok(proposal)
            }
            None => self.build(strategy, rows).await,
        }
    }

    /// The model's plan, with its types final and its single values folded in.
    pub async fn rows(&self, context: ModelContext) -> Result<LogicalPlan> {
        let rows = (self.model.query)(context).await?.into_unoptimized_plan();
        fold(&self.planner(), self.scope.analyze(rows)?).await
    }

    /// Stages `rows` as the whole table.
    pub async fn build(
        &self,
        strategy: Option<&dyn Strategy>,
        rows: LogicalPlan,
    ) -> Result<Proposal> {
        let schema = stored_schema(rows.schema().as_arrow())?;
        let mut rows = as_source(conform(rows, &schema)?)?;
        if let Some(strategy) = strategy {
            rows = self
                .scope
                .analyze(strategy.build(&self.planner(), rows).await?)?;
        }
        // A strategy may add columns of its own.
        let writer = self
            .writer(
                strategy,
                NewSchema::Replace(stored_schema(rows.schema().as_arrow())?),
            )
            .await?;
        let written = async {
            let rows_inserted = writer.build(&rows).await?;
            if let Some(strategy) = strategy {
                let staged = as_source(Scope::scan(&self.name, &writer.staged.preview()?)?)?;
                strategy.check_build(&self.planner(), staged).await?;
            }
            Ok(Figures {
                rows_inserted,
                ..Figures::default()
            })
        };
        Proposal::of(&writer.staged, Action::Built, written.await).await
    }

    /// How a table of `stored` columns follows a model that selects `rows`. The columns that
    /// `strategy` maintains itself are no change, and count as missing from the batch.
    pub fn evolution(
        &self,
        strategy: &dyn Strategy,
        stored: &Schema,
        rows: &LogicalPlan,
    ) -> Result<Evolution> {
        let selected = rows.schema().fields();
        let own = strategy.own_columns();
        let own = own
            .iter()
            .filter(|name| find_field(selected, name).is_none());
        let own: Vec<_> = own
            .filter_map(|name| Some(find_field(stored.fields(), name)?.1))
            .collect();
        let expected = Schema::new(
            selected
                .iter()
                .chain(own.iter().copied())
                .cloned()
                .collect::<Fields>(),
        );
        let mut evolution = reconcile(
            stored,
            &expected,
            self.model.on_schema_change,
            strategy.keeps_missing_columns(),
        )?;
        evolution
            .missing
            .extend(own.iter().map(|field| field.name().clone()));
        evolution
            .warnings
            .drain(..)
            .for_each(|warning| self.scope.meter().warn(warning));
        Ok(evolution)
    }

    /// Stages what `strategy` makes of the batch `rows`.
    pub async fn increment(
        &self,
        strategy: &dyn Strategy,
        stored: Arc<TableVersion>,
        rows: LogicalPlan,
    ) -> Result<Proposal> {
        stored.files().count_as_stored();
        let Evolution {
            schema,
            rewrite,
            added,
            missing,
            ..
        } = self.evolution(strategy, stored.schema(), &rows)?;
        let files = Arc::new(stored.files().read_as(
            schema.clone(),
            self.model.key_index && !strategy.key_columns().is_empty(),
        ));
        let selected = rows.schema().fields().clone();
        let batch = as_source(conform(rows, &schema)?)?;
        let increment = Increment {
            planner: self.planner(),
            batch,
            files: files.clone(),
            selected,
            added,
            missing,
        };
        let change = strategy.plan(&increment).await?;
        let arrive = change
            .arrive
            .map(|rows| arrivals(strategy, self.scope.analyze(rows)?, &schema))
            .transpose()?;

        let writer = self.writer(Some(strategy), NewSchema::Keep(schema)).await?;
        let rewrite = if rewrite {
            Rewrite::All
        } else {
            Rewrite::AsNeeded
        };
        let written = async {
            let (mut retire, mut arriving) =
                (change.retire, writer.arrive(arrive.as_ref()).boxed());
            if let Some(partitions) = change.replaces {
                let arrived = arriving.await?;
                if arrived > 0 {
                    let rows =
                        as_source(Scope::scan(&self.name, &writer.staged.preview_added()?)?)?;
                    retire.extend(partitions.retire_those_of(&increment, rows).await?.retire);
                }
                arriving = futures::future::ok(arrived).boxed();
            }
            writer.increment(&files, &retire, arriving, rewrite).await
        };
        let rows = written.await.map(|(retired, arrived)| {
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
        Proposal::of(
            &writer.staged,
            Action::Incremented {
                strategy: strategy.name().into(),
            },
            rows,
        )
        .await
    }

    /// Stages the table with all its upkeep done.
    pub async fn optimize(&self, strategy: Option<&dyn Strategy>) -> Result<Proposal> {
        let missing = || {
            Error::NotFound(format!(
                "the table {} does not exist; build it first",
                self.name
            ))
        };
        let stored = self.table().await?.ok_or_else(missing)?;
        stored.files().count_as_stored();
        let writer = self
            .writer(strategy, NewSchema::Keep(stored.schema().clone()))
            .await?;
        let written =
            futures::try_join!(writer.optimize(stored.files()), writer.staged.carry_state());
        let files_after = writer.staged.preview()?.files().files.len();
        let action = Action::Optimized {
            files_before: stored.files().files.len(),
            files_after,
        };
        Proposal::of(&writer.staged, action, written.map(|_| Figures::default())).await
    }

    pub async fn writer(&self, strategy: Option<&dyn Strategy>, next: NewSchema) -> Result<Writer> {
        let base = self.scope.version(&self.name).await?;
        let mut staged = Staged::new(
            &self.scope.catalog().location(&self.name)?,
            base,
            next,
            self.scope.meter(),
        )?;
        if let Some(strategy) = strategy {
            for (name, value) in strategy
                .pinned_settings(&self.planner(), &staged.schema().clone().try_into()?)
                .await?
            {
                staged.pin(&name, value)?;
            }
        }
        let layout = layout(&self.model, strategy, &self.planner(), staged.schema()).await?;
        Ok(Writer {
            state: self.scope.state().clone(),
            staged: Arc::new(staged),
            layout: Arc::new(layout),
        })
    }
}

/// A strategy's arriving rows in the table's order and types. None may be left to default to NULL.
fn arrivals(strategy: &dyn Strategy, rows: LogicalPlan, table: &Schema) -> Result<LogicalPlan> {
    let names = table.fields().iter().map(|field| field.name());
    let lacking = names
        .filter(|name| find_field(rows.schema().fields(), name).is_none())
        .join(", ");
    if !lacking.is_empty() {
        return Err(Error::Config(format!(
            "the rows that the strategy {} adds lack {lacking}",
            strategy.name()
        )));
    }
    conform(rows, table)
}

fn as_source(rows: LogicalPlan) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(rows)
        .alias(TableReference::bare(SOURCE))?
        .build()?)
}
