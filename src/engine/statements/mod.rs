//! Runs SQL statements in a transaction. One that changes a table stages its files through the same
//! writer as a strategy, and later statements see them before anything commits.

mod define;
mod edit;
mod index;
mod rules;

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use datafusion::arrow::datatypes::Schema;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

pub(super) use rules::{drop_unlisted_indexes, enforce};

use super::Model;
use super::export::{Export, Format};
use super::layout::{layout, stored_layout};
use super::transaction::{StagedWrite, Step, Transaction};
use crate::catalog::{Scope, TableName, description, table_names};
use crate::error::{Error, Result};
use crate::exec::fold;
use crate::figures::Figures;
use crate::sql::statement::{Existing, Query, Statement};
use crate::table::{NewSchema, Staged, TRIAL, TableVersion};
use crate::write::Writer;

#[derive(Clone, Copy)]
pub(super) struct Executor<'a> {
    pub scope: &'a Scope,
    pub transaction: &'a Transaction,
}

/// A statement's result, and the rows that it changed.
type Output = (RecordBatch, Figures);

impl<'a> Executor<'a> {
    /// The last statement's result, and the rows that all of them changed.
    pub async fn script(self, script: &'a [Arc<Statement>]) -> Result<Output> {
        let (mut last, mut all) = nothing();
        for statement in script {
            let (rows, figures) = self.run(statement).await?;
            all.add_rows(figures);
            last = rows;
        }
        Ok((last, all))
    }

    pub fn run(self, statement: &'a Arc<Statement>) -> BoxFuture<'a, Result<Output>> {
        Box::pin(async move {
            let (scope, catalog) = (self.scope, self.scope.catalog());
            let rows = match &**statement {
                Statement::Query(query) => {
                    let rows = plan(scope, query.clone()).await?;
                    scope
                        .planner()
                        .collect(crate::sql::json_as_text(rows)?)
                        .await?
                }
                Statement::Describe(query) => {
                    description(&scope.describe(scope.plan_parsed(query.clone()).await?)?)?
                }
                Statement::ShowTables => {
                    let (database, schema) = &catalog.defaults;
                    table_names(&scope.relations(database, Some(schema)).await?)?
                }
                Statement::Edit(edit) => return counted(self.edit(statement, edit).await?),
                Statement::Copy { .. }
                | Statement::CreateMacro { .. }
                | Statement::DropMacro { .. }
                    if self.is_dry() =>
                {
                    return Ok(nothing());
                }
                Statement::Copy {
                    rows,
                    path,
                    options,
                } => {
                    let export = Export::new(path, options, Format::Csv)?;
                    let rows = plan(scope, rows.clone()).await?;
                    let (trial, id) = (self.transaction.trial, uuid::Uuid::new_v4());
                    let mut written = export.write(scope, rows, trial, id).await?;
                    if let Some(pending) = written.as_mut().and_then(|it| it.pending.take()) {
                        pending.settle(true).await?;
                    }
                    return Ok((count(written.map_or(0, |it| it.rows))?, Figures::default()));
                }
                Statement::CreateMacro {
                    name,
                    existing,
                    definition,
                } => {
                    match (catalog.macros().await?.contains_key(name), existing) {
                        (true, Existing::Refuse) => return Err(taken("macro", name)),
                        (true, Existing::Keep) => {}
                        _ => catalog.set_macro(name, Some(definition)).await?,
                    }
                    return Ok(nothing());
                }
                Statement::DropMacro { name, if_exists } => {
                    if !if_exists && !catalog.macros().await?.contains_key(name) {
                        return Err(Error::NotFound(format!("the macro {name} does not exist")));
                    }
                    return catalog.set_macro(name, None).await.map(|()| nothing());
                }
                Statement::Skipped => return Ok(nothing()),
                _ => return self.define(statement).await,
            };
            Ok((rows, Figures::default()))
        })
    }

    /// The table in the lake that a statement means by `name`.
    fn table(self, name: &[String]) -> Result<TableName> {
        self.scope.catalog().table(name)?.ok_or_else(|| {
            Error::Config(format!(
                "{} is one of the project's views or file sources, which no statement can change",
                name.join(".")
            ))
        })
    }

    /// The table's version, which must hold rows of its own.
    async fn stored(self, table: &TableName) -> Result<Arc<TableVersion>> {
        match self.scope.version(table).await? {
            Some(version) if version.is_trial() && !self.transaction.trial => {
                Err(super::commit::only_a_trial(table))
            }
            Some(version) if !version.is_view() => Ok(version),
            Some(view) if view.is_readable() => Err(Error::Config(format!(
                "{table} is a view, and has no rows of its own to change"
            ))),
            _ => Err(self.scope.missing(table)),
        }
    }

    /// A writer for the table's next version, which lays files out as the table's model does if that is running.
    fn writer(self, table: &'a TableName, next: NewSchema) -> BoxFuture<'a, Result<Writer>> {
        Box::pin(async move {
            let (scope, planner) = (self.scope, self.scope.planner());
            let base = scope.version(table).await?;
            // Without the model's settings, write deletion vectors only if the table already allows them.
            let plain = Model::sql(table.clone(), "")
                .deletion_vectors(base.as_ref().is_some_and(|base| base.allows_vectors()));
            let location = scope.catalog().location(table)?;
            let mut staged = Staged::new(&location, base, next, scope.meter())?;
            if self.transaction.trial {
                staged.pin(TRIAL, Some("true".into()))?;
            }
            if let Some(model) = self.transaction.model_of(table) {
                drop_unlisted_indexes(model, &mut staged)?;
            }
            // Before the model has run, its settings may name columns that the table still lacks.
            let own = match self.transaction.model_of(table) {
                Some(model) => stored_layout(model, &planner, staged.schema()).await.ok(),
                None => None,
            };
            let layout = match own {
                Some(own) => own,
                None => layout(&plain, None, &planner, staged.schema()).await?,
            };
            Ok(Writer {
                state: scope.state().clone(),
                staged: Arc::new(staged),
                layout: Arc::new(layout),
            })
        })
    }

    /// Adds what `statement` made of `table` to the transaction.
    async fn advance(
        self,
        statement: &Arc<Statement>,
        table: &TableName,
        write: StagedWrite,
    ) -> Result<Figures> {
        let rows = write.rows;
        let step = Step {
            table: table.clone(),
            write,
            origin: Some((statement.clone(), self.scope.frozen())),
        };
        self.transaction.advance(self.scope, step).await?;
        Ok(rows)
    }
}

/// A query's plan, analyzed, and with its scalar subqueries computed so that they prune.
fn plan(scope: &Scope, query: Query) -> BoxFuture<'_, Result<LogicalPlan>> {
    Box::pin(async move {
        let rows = scope.analyze(scope.plan_parsed(query).await?)?;
        fold(&scope.planner(), rows).await
    })
}

fn nothing() -> Output {
    let rows = RecordBatch::new_empty(Arc::new(Schema::empty()));
    (rows, Figures::default())
}

fn count(rows: u64) -> Result<RecordBatch> {
    let count: ArrayRef = Arc::new(Int64Array::from(vec![rows as i64]));
    Ok(RecordBatch::try_from_iter([("Count", count)])?)
}

fn counted(rows: Figures) -> Result<Output> {
    let changed = rows.rows_inserted + rows.rows_updated + rows.rows_deleted;
    Ok((count(changed)?, rows))
}

fn taken(kind: &str, name: impl std::fmt::Display) -> Error {
    Error::Config(format!(
        "the {kind} {name} already exists; write `create or replace`, or add `if not exists`"
    ))
}
