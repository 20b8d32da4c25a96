//! Projection: a changed row passes through the same expressions.
//!
//! A column is known if all that it is computed from is. A key on it becomes a key on its expression.

use datafusion::logical_expr::{Expr, LogicalPlan, Projection};
use futures::future::BoxFuture;

use super::{Rule, moved};
use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::Weighted;
use crate::ivm::node::Node;
use crate::ivm::plans::project;

impl Rule for Projection {
    fn input_expr(&self, _: &LogicalPlan, at: usize) -> Option<Expr> {
        self.expr.get(at).cloned()
    }

    fn has_delta(&self, _: &Node<'_>) -> bool {
        true
    }

    fn describe(&self, node: &Node<'_>) -> Option<String> {
        moved::describe(node)
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(moved::delta(planner, node, |plan, rows| {
            let mut values = plan.expressions();
            values.push(rows.weight());
            project(rows.rows, values).map(Weighted::from)
        }))
    }
}
