//! `union all`: the changed rows are those of all branches.
//!
//! A column is known if it is in each branch, and keys pass down to all of them.

use datafusion::logical_expr::{LogicalPlan, Union};
use futures::future::BoxFuture;

use super::Rule;
use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, union};

impl Rule for Union {
    fn inserted<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let mut branches = Vec::new();
            for input in node.changed_inputs() {
                branches.push(planner.inserted(input).await?);
            }
            union(branches, node.plan, &all_positions(node.plan))
        })
    }

    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let mut branches = Vec::new();
            for input in node.changed_inputs() {
                branches.push(planner.affected(input, wanted).await?);
            }
            union(branches, node.plan, wanted)
        })
    }
}
