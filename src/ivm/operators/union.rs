//! `union all`: the changed rows are those of all branches.
//!
//! A column is known if it is in each branch, and keys pass down to all of them.

use datafusion::logical_expr::{LogicalPlan, Union};
use futures::future::BoxFuture;

use super::Rule;
use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::Weighted;
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, named, project, union};

impl Rule for Union {
    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(async move {
            let mut branches = Vec::new();
            for input in node.changed_inputs() {
                if let Some(changes) = planner.delta(input).await? {
                    let own = named(changes.values(), node.plan, &all_positions(node.plan));
                    let values = own.chain([changes.weight()]).collect();
                    branches.push(project(changes.rows, values)?.into());
                }
            }
            Weighted::sum(branches)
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
