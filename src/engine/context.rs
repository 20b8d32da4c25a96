//! What a model's function is given.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::prelude::DataFrame;
use parking_lot::Mutex;

use super::connection::Lake;
use super::fingerprint::Trace;
use super::transaction::Transaction;
use super::{Connection, ModelName};
use crate::catalog::{Dependencies, Scope, TableName};
use crate::error::{Error, Result};
use crate::sql;
use crate::strategy::Batch;
use crate::table::TableVersion;

/// The lake as one attempt at a model sees it: one version of each table.
#[derive(Clone)]
pub struct ModelContext {
    scope: Scope,
    transaction: Transaction,
    /// Whether the query is wanted only to check a batch against, so that nobody need hear of it.
    pub(crate) is_aside: bool,
    name: TableName,
    /// The table that the run adds to. `None` when it is built afresh.
    stored: Option<Arc<TableVersion>>,
    pub(super) batch: Option<Batch>,
    pub(super) timed_inputs: Arc<Mutex<Vec<TimedInput>>>,
    /// Set if the query's fingerprint is wanted.
    pub(super) trace: Option<Arc<Mutex<Trace>>>,
    /// Whether a frame that it gave out has JSON.
    gave_json: Arc<AtomicBool>,
}

/// An input that was cut to the batch.
pub(super) struct TimedInput {
    pub name: String,
    pub rows: LogicalPlan,
    pub event_time: Expr,
}

impl fmt::Debug for ModelContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelContext")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl ModelContext {
    pub(super) fn new(
        scope: Scope,
        transaction: Transaction,
        name: TableName,
        stored: Option<Arc<TableVersion>>,
    ) -> Self {
        Self {
            scope,
            transaction,
            is_aside: false,
            name,
            stored,
            batch: None,
            timed_inputs: Arc::default(),
            trace: None,
            gave_json: Arc::default(),
        }
    }

    /// The model's table.
    pub fn name(&self) -> &TableName {
        &self.name
    }

    /// Whether the rows will be applied to a stored table, rather than become it.
    pub fn is_incremental(&self) -> bool {
        self.stored.is_some()
    }

    /// The stored table on an incremental run, and `None` otherwise.
    pub fn this(&self) -> Result<Option<DataFrame>> {
        self.stored
            .as_ref()
            .map(|stored| Ok(self.frame(Scope::scan(&self.name, stored)?)))
            .transpose()
    }

    /// Plans a query over the lake's tables, registered data and files.
    pub async fn sql(&self, query: &str) -> Result<DataFrame> {
        let used = Arc::default();
        let plan = self.noting(&used).plan(query).await?;
        Ok(self.traced(plan, &used))
    }

    /// Runs statements whose changes this context sees at once, and that commit with the model.
    pub fn connection(&self) -> Connection {
        Connection {
            lake: Lake::Pinned(Arc::new(self.scope.clone())),
            transaction: self.transaction.clone(),
        }
    }

    /// Runs checks on the tables as this context sees them.
    pub(crate) fn checker(&self) -> super::Checker {
        super::Checker {
            scope: self.scope.clone(),
            is_staged: true,
            is_trial: self.transaction.trial || self.transaction.is_dry,
        }
    }

    /// A table, view or registered data, by name.
    pub async fn table(&self, name: impl Into<ModelName>) -> Result<DataFrame> {
        let used = Arc::default();
        let plan = self.noting(&used).named(&name.into().0).await?;
        Ok(self.traced(plan, &used))
    }

    fn noting(&self, used: &Arc<Mutex<Dependencies>>) -> Scope {
        match self.trace {
            Some(_) => self.scope.noting(used),
            None => self.scope.clone(),
        }
    }

    fn traced(&self, plan: LogicalPlan, used: &Mutex<Dependencies>) -> DataFrame {
        if let Some(trace) = &self.trace {
            let used = std::mem::take(&mut *used.lock());
            trace.lock().queries.push((plan.clone(), used));
        }
        self.frame(plan)
    }

    /// The window that a microbatch model is being built for.
    pub fn batch(&self) -> Option<&Batch> {
        self.batch.as_ref()
    }

    /// A context in whose SQL `name` stands for those of `rows` whose `event_time` lies in the
    /// [`batch`](Self::batch), or for all of them if there is none. The filter prunes their files.
    pub async fn with_batch_of(
        &self,
        name: &str,
        rows: DataFrame,
        event_time: &str,
    ) -> Result<Self> {
        let mut rows = self.plan_of(rows)?;
        if let Some(batch) = &self.batch {
            let within = |cause: Error| cause.within(name);
            let event_time = self
                .scope
                .planner()
                .column_or_expr("event_time", event_time, rows.schema())
                .await
                .map_err(within)?;
            self.timed_inputs.lock().push(TimedInput {
                name: name.to_owned(),
                rows: rows.clone(),
                event_time: event_time.clone(),
            });
            rows = batch.filter(rows, event_time).map_err(within)?;
        }
        Ok(Self {
            scope: self.scope.with_local(name, rows),
            ..self.clone()
        })
    }

    /// The plan of a model's `rows`. Their `LargeUtf8` is plain text, unless the model has read JSON.
    pub(super) fn plan_of(&self, rows: DataFrame) -> Result<LogicalPlan> {
        let rows = rows.into_unoptimized_plan();
        match self.gave_json.load(Ordering::Relaxed) {
            true => Ok(rows),
            false => Ok(sql::json_as_text(rows)?),
        }
    }

    pub(super) fn frame(&self, plan: LogicalPlan) -> DataFrame {
        let has_json = sql::has_json_column(plan.schema().as_arrow());
        self.gave_json.fetch_or(has_json, Ordering::Relaxed);
        DataFrame::new(self.scope.state().as_ref().clone(), plan)
    }
}
