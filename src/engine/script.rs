//! An incremental run whose batch is applied by the SQL statements of a project's own strategy.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Fields, Schema};
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::attempt::Attempt;
use super::transaction::StagedWrite;
use super::{Action, ModelContext};
use crate::catalog::ColumnInfo;
use crate::delta::{check_distinct_names, find_field};
use crate::error::Result;
use crate::exec::conform;
use crate::figures::Figures;
use crate::strategy::{OnSchemaChange, Strategy};
use crate::table::{NewSchema, TableVersion};
use crate::write::Rewrite;

type Statements = dyn Fn(&ModelContext, &str, Vec<ColumnInfo>) -> Result<String> + Send + Sync;

/// Takes the place of a strategy's plan. The strategy still makes first builds and lays out files.
#[derive(Clone)]
pub(crate) struct Script {
    /// What logs and the table's history show.
    pub name: String,
    /// Where the statements come from, for errors.
    pub origin: String,
    /// Renders the SQL, given the name of the temporary table that holds the batch, and the columns to write.
    pub statements: Arc<Statements>,
}

impl Attempt {
    /// Adds to the transaction the table's new columns, and then each of the script's statements.
    pub(super) fn scripted<'a>(
        &'a self,
        script: &'a Script,
        strategy: &'a dyn Strategy,
        stored: Arc<TableVersion>,
        rows: LogicalPlan,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (selected, mode) = (rows.schema().fields().clone(), self.model.on_schema_change);
            check_distinct_names(&selected)?;
            let next = self.reconcile(stored.schema(), rows.schema().as_arrow(), mode, true)?;
            // Under `Ignore` an extra column is no cause for a warning: the statements may use it.
            if mode != OnSchemaChange::Ignore {
                (next.warnings.into_iter()).for_each(|warning| self.scope.meter().warn(warning));
            }
            let (schema, planner) = (next.schema, self.planner());
            // With the table's types, so that no statement can round a value on its way in.
            let fields = selected.iter().map(|field| {
                find_field(schema.fields(), field.name()).map_or(field, |(_, stored)| stored)
            });
            let fields: Fields = fields.cloned().collect();
            let batch = conform(rows, &Schema::new(fields.clone()))?;
            let batch = planner.evaluate(batch).await?.plan();

            let files = Arc::new(stored.files().read_as(schema.clone(), self.model.key_index));
            let writer = self
                .writer(Some(strategy), NewSchema::Keep(schema.clone()))
                .await?;
            let written = match next.rewrite {
                true => writer
                    .increment(&files, &[], writer.arrive(None), Rewrite::All)
                    .await
                    .map(drop),
                false => Ok(()),
            };
            let action = Action::Incremented {
                strategy: script.name.clone(),
            };
            let written = written.map(|()| Figures::default());
            let step = self.step(StagedWrite::of(&writer.staged, action, written).await?);
            self.transaction.advance(&self.scope, step).await?;

            let name = format!("{}__dbt_tmp", self.name.name()).to_lowercase();
            self.scope
                .catalog()
                .temporary
                .write()
                .insert(name.clone(), batch);
            let columns = match mode {
                OnSchemaChange::Ignore => ColumnInfo::of(schema.fields()),
                _ => ColumnInfo::of(&fields),
            };
            let context = self.context(self.table().await?);
            let sql = (script.statements)(&context, &name, columns)?;
            let executed = context.connection().execute(&sql).await;
            self.scope.catalog().temporary.write().remove(&name);
            executed
                .map(drop)
                .map_err(|cause| cause.within(script.origin.clone()))
        })
    }
}
