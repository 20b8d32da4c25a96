//! `delete+insert`: rows whose key is in the batch retire, and the batch arrives.

use async_trait::async_trait;
use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;

use super::matches::{Matcher, Pairing};
use super::{Change, Increment, Key, Strategy, WriteMode};
use crate::error::Result;
use crate::exec::Planner;

/// Replaces all stored rows of each key in the batch. A key may stand for a group, such as a day.
#[derive(Debug, Clone)]
pub struct DeleteInsert {
    key: Key,
}

impl DeleteInsert {
    /// Replaces by `key`.
    pub fn new(key: impl Into<Key>) -> Self {
        Self { key: key.into() }
    }

    fn change<'a>(&'a self, increment: &'a Increment) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            let batch = increment.planner().evaluate(increment.batch()).await?;
            let planner = increment.planner().with_batch(&batch);
            let matcher =
                Matcher::new(&planner, &self.key, Pairing::Groups, batch.plan().schema()).await?;
            if batch.rows() == 0 {
                return Ok(Change::none());
            }
            let replaced = matcher.find(increment, &batch, &[]).await?;
            let change = (Change::none().retire(replaced.plan())?).arrive(batch.plan())?;
            let differs = replaced.rows() != batch.rows();
            increment.unless_same(change, &replaced, differs).await
        })
    }
}

#[async_trait]
impl Strategy for DeleteInsert {
    fn name(&self) -> &str {
        "delete+insert"
    }

    fn describe(&self) -> String {
        let key = self.key.parts.join(", ");
        format!("delete+insert on {key}: replaces all stored rows of each selected key")
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::ReplaceGroups
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        self.change(increment).await
    }

    async fn build(&self, planner: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        self.key.resolve(planner, batch.schema()).await?;
        Ok(batch)
    }

    fn key_columns(&self) -> &[String] {
        &self.key.parts
    }
}
