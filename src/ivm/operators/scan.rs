//! Scan: the changed rows are those that the input has gained or lost, and all their columns are known.
//!
//! Keys prune its files, row groups and pages.

use std::sync::Arc;

use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use futures::future::BoxFuture;

use super::Rule;
use crate::error::Result;
use crate::ivm::keys::Part;
use crate::ivm::lookup::{Lookup, file_table};
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};

impl Rule for TableScan {
    /// Its own changes are a [leaf](Node::leaf).
    fn has_delta(&self, _: &Node<'_>) -> bool {
        false
    }

    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        _: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move {
            let mut scan = self.clone();
            if let Some(table) = file_table(&scan).filter(|_| scan.fetch.is_none()) {
                scan.source =
                    provider_as_source(Arc::new(planner.prune(table, keys, parts).await?));
            }
            Ok(Lookup::superset(LogicalPlan::TableScan(scan)))
        })
    }
}
