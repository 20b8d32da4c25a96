//! `union all`: the changed rows are those of all branches.
//!
//! A column is known if it is in each branch, and keys pass down to all of them.

use async_trait::async_trait;
use datafusion::logical_expr::{LogicalPlan, Union};

use super::Rule;
use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, union};

#[async_trait]
impl Rule for Union {
    async fn inserted(&self, planner: &DeltaPlanner, node: &Node<'_>) -> Result<LogicalPlan> {
        let mut branches = Vec::new();
        for input in node.changed_inputs() {
            branches.push(planner.inserted(input).await?);
        }
        union(branches, node.plan, &all_positions(node.plan))
    }

    async fn affected(
        &self,
        planner: &DeltaPlanner,
        node: &Node<'_>,
        wanted: &[usize],
    ) -> Result<LogicalPlan> {
        let mut branches = Vec::new();
        for input in node.changed_inputs() {
            branches.push(planner.affected(input, wanted).await?);
        }
        union(branches, node.plan, wanted)
    }
}
