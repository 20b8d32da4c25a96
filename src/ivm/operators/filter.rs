//! Filter, and the operators that keep all rows (alias, sort, repartition): the changed rows are
//! those of the input that pass.
//!
//! A condition on a column that is not known is left out, which only lets more rows pass.

use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Distinct, LogicalPlan};
use futures::future::BoxFuture;

use super::{Rule, moved, passed_through};
use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::Weighted;
use crate::ivm::node::Node;
use crate::ivm::plans::{all_positions, named, project};

pub(super) struct FilterRows;

impl Rule for FilterRows {
    fn has_delta(&self, _: &Node<'_>) -> bool {
        true
    }

    fn describe(&self, node: &Node<'_>) -> Option<String> {
        moved::describe(node).filter(|_| matches!(node.plan, LogicalPlan::Filter(_)))
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(async move {
            if let LogicalPlan::Filter(_) = node.plan {
                return moved::delta(planner, node, passed_through).await;
            }
            let changes = planner.delta(&node.inputs[0]).await?;
            let (LogicalPlan::SubqueryAlias(_), Some(changes)) = (node.plan, changes.clone())
            else {
                return Ok(changes);
            };
            let own = named(changes.values(), node.plan, &all_positions(node.plan));
            let values = own.chain([changes.weight()]).collect();
            let rows = project(changes.rows, values)?;
            Ok(Some(Weighted { rows, ..changes }))
        })
    }

    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let mut terms = match node.plan {
                LogicalPlan::Filter(filter) => split_conjunction(&filter.predicate),
                _ => Vec::new(),
            };
            terms.retain(|term| node.inputs[0].knows(term));
            let condition = conjunction(terms.into_iter().cloned());
            planner.affected_by_input(node, wanted, condition).await
        })
    }
}

/// Whether each of a node's rows is one of its input's, and stays or goes whatever the other rows are.
pub(in crate::ivm) fn keeps_columns(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(sort) => sort.fetch.is_none(),
        LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Repartition(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => true,
        _ => false,
    }
}
