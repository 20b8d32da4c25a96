//! Scan: the changed rows are those that the input has gained or lost, and all their columns are known.
//!
//! Keys prune its files, row groups and pages.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, TableScan, ident};

use super::Rule;
use crate::error::{Error, Result};
use crate::ivm::keys::Part;
use crate::ivm::lookup::{Lookup, file_table};
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, renamed};
use crate::ivm::{DeltaPlanner, Keys};

#[async_trait]
impl Rule for TableScan {
    fn is_known(&self, _: &Node<'_>, _: usize) -> bool {
        self.fetch.is_none()
    }

    fn is_insert_only(&self, node: &Node<'_>) -> bool {
        self.fetch.is_none() && node.delta.is_some_and(|delta| delta.is_insert_only)
    }

    async fn inserted(&self, _: &DeltaPlanner, node: &Node<'_>) -> Result<LogicalPlan> {
        changed_rows(node, &all_positions(node.plan))
    }

    async fn affected(
        &self,
        _: &DeltaPlanner,
        node: &Node<'_>,
        wanted: &[usize],
    ) -> Result<LogicalPlan> {
        changed_rows(node, wanted)
    }

    async fn lookup(
        &self,
        planner: &DeltaPlanner,
        _: &LogicalPlan,
        keys: &Keys,
        parts: &[Part],
    ) -> Result<Lookup> {
        let mut scan = self.clone();
        if let Some(table) = file_table(&scan).filter(|_| scan.fetch.is_none()) {
            scan.source = provider_as_source(Arc::new(planner.prune(table, keys, parts).await?));
        }
        Ok(Lookup::superset(LogicalPlan::TableScan(scan)))
    }
}

/// The scan's own filters are not applied: the filter above it still tests them.
fn changed_rows(node: &Node<'_>, wanted: &[usize]) -> Result<LogicalPlan> {
    let delta = (node.delta).ok_or_else(|| Error::internal("the scan has not changed"))?;
    let names = (wanted.iter()).map(|&at| ident(node.plan.schema().field(at).name()));
    let rows = LogicalPlanBuilder::new(delta.rows.clone()).project(names)?;
    renamed(rows.build()?, node.plan, wanted)
}
