//! Scan: the changed rows are those that the input has gained or lost, and all their columns are known.
//!
//! Keys prune its files, row groups and pages.

use std::sync::Arc;

use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan, ident};
use futures::future::BoxFuture;

use super::Rule;
use crate::error::{Error, Result};
use crate::ivm::keys::Part;
use crate::ivm::lookup::{Lookup, file_table};
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, renamed};
use crate::ivm::{DeltaPlanner, Keys};

impl Rule for TableScan {
    fn is_known(&self, _: &Node<'_>, _: usize) -> bool {
        self.fetch.is_none()
    }

    fn is_insert_only(&self, node: &Node<'_>) -> bool {
        self.fetch.is_none() && node.delta.is_some_and(|delta| delta.is_insert_only)
    }

    fn inserted<'a>(
        &'a self,
        _: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move { changed_rows(node, &all_positions(node.plan)) })
    }

    fn affected<'a>(
        &'a self,
        _: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move { changed_rows(node, wanted) })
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

/// The scan's own filters are not applied: the filter above it still tests them.
fn changed_rows(node: &Node<'_>, wanted: &[usize]) -> Result<LogicalPlan> {
    let delta = (node.delta).ok_or_else(|| Error::internal("the scan has not changed"))?;
    let names = (wanted.iter()).map(|&at| ident(node.plan.schema().field(at).name()));
    let rows = LogicalPlanBuilder::new(delta.rows.clone()).project(names)?;
    renamed(rows.build()?, node.plan, wanted)
}
