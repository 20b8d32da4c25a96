//! What a model's function is given.

use std::fmt;
use std::sync::Arc;

use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::DataFrame;

use super::ModelName;
use crate::catalog::{Scope, TableName};
use crate::error::Result;
use crate::table::Snapshot;

/// The lake as one attempt at a model sees it: one version of each table.
#[derive(Clone)]
pub struct ModelContext {
    pub(super) scope: Scope,
    pub(super) name: TableName,
    /// The table that the run adds to. `None` when it is built afresh.
    pub(super) stored: Option<Arc<Snapshot>>,
}

impl fmt::Debug for ModelContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelContext")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl ModelContext {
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
        Ok(self.frame(self.scope.plan(query).await?))
    }

    /// A table, view or registered data, by name.
    pub async fn table(&self, name: impl Into<ModelName>) -> Result<DataFrame> {
        Ok(self.frame(self.scope.named(&name.into().0).await?))
    }

    fn frame(&self, plan: LogicalPlan) -> DataFrame {
        DataFrame::new(self.scope.state().as_ref().clone(), plan)
    }
}
