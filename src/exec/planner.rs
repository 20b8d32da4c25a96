//! The public way for a strategy to plan SQL expressions and to run plans.

use std::fmt;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use datafusion::arrow::array::AsArray;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::Int64Type;
use datafusion::common::{DFSchema, DFSchemaRef, ScalarValue};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use futures::future::BoxFuture;

use super::execution::collect_as;
use super::spool::Purpose;
use super::{Spool, execute, select, unquoted};
use crate::delta::{find_field, show_value};
use crate::error::{Error, Result, Warning};
use crate::exec::memory::Budget;
use crate::metrics::OperatorMetrics;
use crate::sql::{self, Relations};
use crate::storage::Meter;

/// Plans and runs SQL within one run of a model, on the same table versions and the same clock.
#[derive(Clone)]
pub struct Planner {
    pub(crate) state: Arc<SessionState>,
    pub(crate) relations: Arc<dyn Relations>,
    pub(crate) meter: Arc<Meter>,
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner").finish_non_exhaustive()
    }
}

/// Faulty SQL is a fault of the setting that holds it. Any other `cause` keeps its kind.
fn in_setting(setting: &str, text: &str, cause: Error) -> Error {
    let message = format!("{setting} \"{text}\": {cause}");
    match cause {
        Error::Query(_) if !cause.is_outage() => Error::Config(message),
        _ => cause.with_message(message),
    }
}

impl Planner {
    /// Plans a user's SQL expression over `schema`. An error names `setting` as its origin.
    pub fn expr<'a>(
        &'a self,
        setting: &'a str,
        text: &'a str,
        schema: &'a DFSchema,
    ) -> BoxFuture<'a, Result<Expr>> {
        Box::pin(async move {
            let planned = sql::plan_expr(&self.state, text, schema, self.relations.as_ref()).await;
            planned.map_err(|cause| in_setting(setting, text, cause.into()))
        })
    }

    /// Like [`expr`](Self::expr), but a column's bare name needs no quotes, whatever it holds.
    pub async fn column_or_expr(
        &self,
        setting: &str,
        text: &str,
        schema: &DFSchema,
    ) -> Result<Expr> {
        match find_field(schema.fields(), unquoted(text)) {
            Some((position, _)) => Ok(Expr::from(schema.qualified_field(position))),
            None => self.expr(setting, text, schema).await,
        }
    }

    /// The time of the run, which `now()` gives too.
    pub fn now(&self) -> DateTime<Utc> {
        self.state
            .execution_props()
            .query_execution_start_time
            .unwrap_or_else(Utc::now)
    }

    /// Adds a [`Warning`], or any text, to the run's outcome.
    pub fn warn(&self, warning: impl Into<Warning>) {
        self.meter.warn(warning);
    }

    pub(crate) fn budget(&self) -> Budget {
        Budget::new(self.state.runtime_env())
    }

    /// The value of a user's SQL expression that uses no column, after `convert`.
    pub(crate) async fn value(
        &self,
        setting: &str,
        text: &str,
        convert: impl FnOnce(Expr) -> Expr,
    ) -> Result<ScalarValue> {
        let value = convert(self.expr(setting, text, &DFSchema::empty()).await?);
        let row = self
            .collect(select(LogicalPlanBuilder::empty(true).build()?, vec![value])?.build()?)
            .await;
        let row = row.map_err(|cause| match cause {
            Error::Column { column, .. } => Error::Config(format!(
                "{setting} \"{text}\" is no value of the column \"{column}\"; it is SQL, so write a date as \"date '2024-01-02'\""
            )),
            _ => in_setting(setting, text, cause),
        })?;
        Ok(ScalarValue::try_from_array(row.column(0), 0)?)
    }

    /// Runs `plan` once and keeps its rows, on disk if they are many, for use in several plans.
    pub async fn evaluate(&self, plan: LogicalPlan) -> Result<Spool> {
        self.spool(plan, None).await
    }

    /// Like [`evaluate`](Self::evaluate), but never leaves the rows with workers, so they can outlast the run.
    /// Rows that come as one stream, as sorted ones do, keep its order.
    pub(crate) fn hold(&self, plan: LogicalPlan) -> BoxFuture<'_, Result<Spool>> {
        Box::pin(async move {
            let inputs = execute(&self.state, &plan, Purpose::Reuse(None).title()).await?;
            self.hold_streams(plan.schema().clone(), inputs).await
        })
    }

    /// The same for rows that are computed already, and have these `columns`.
    pub(crate) async fn hold_streams(
        &self,
        columns: DFSchemaRef,
        inputs: Vec<SendableRecordBatchStream>,
    ) -> Result<Spool> {
        let metrics = OperatorMetrics::default();
        Spool::fill(columns, inputs, self.budget(), true, &metrics).await
    }

    /// Like [`evaluate`](Self::evaluate), but rows that fail `condition` are left out and counted on
    /// the meter. In the plan, the optimizer would mix the condition with the model's own filters.
    pub(crate) async fn evaluate_where(&self, plan: LogicalPlan, condition: Expr) -> Result<Spool> {
        self.spool(plan, Some(condition)).await
    }

    fn spool(&self, plan: LogicalPlan, condition: Option<Expr>) -> BoxFuture<'_, Result<Spool>> {
        Box::pin(async move {
            let condition = condition.map(|it| self.state.create_physical_expr(it, plan.schema()));
            let condition = condition.transpose()?.map(|it| (it, self.meter.clone()));
            Spool::of(&self.state, &plan, Purpose::Reuse(condition)).await
        })
    }

    /// Runs `plan` and returns all its rows in memory.
    pub fn collect(&self, plan: LogicalPlan) -> BoxFuture<'_, Result<RecordBatch>> {
        self.collect_as(plan, "query")
    }

    /// Like [`collect`](Self::collect), with the plan's title for `explain --analyze`.
    pub(crate) fn collect_as(
        &self,
        plan: LogicalPlan,
        title: &'static str,
    ) -> BoxFuture<'_, Result<RecordBatch>> {
        Box::pin(async move { collect_as(&self.state, &plan, title).await })
    }

    /// How many rows `rows` has.
    pub(crate) async fn count(&self, rows: LogicalPlanBuilder) -> Result<u64> {
        let count = rows.aggregate(Vec::<Expr>::new(), [count_all()])?;
        let count = self.collect_as(count.build()?, "count rows").await?;
        Ok(count.column(0).as_primitive::<Int64Type>().value(0) as u64)
    }

    /// The values of `columns` in some row of `rows`, for a message. `None` if it has no rows.
    pub(crate) async fn example(
        &self,
        rows: LogicalPlan,
        columns: Vec<Expr>,
    ) -> Result<Option<Vec<String>>> {
        let row = self
            .collect(select(rows, columns)?.limit(0, Some(1))?.build()?)
            .await?;
        Ok((row.num_rows() > 0).then(|| {
            row.columns()
                .iter()
                .map(|values| show_value(values, 0))
                .collect()
        }))
    }

    pub(crate) async fn execute(
        &self,
        plan: &LogicalPlan,
    ) -> Result<Vec<SendableRecordBatchStream>> {
        execute(&self.state, plan, "query").await
    }
}
