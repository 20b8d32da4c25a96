//! Limit: a change may affect any row, so it runs again over all its rows.
//!
//! Those are few where `state/top_k.rs` keeps the first rows. No column is known and no key passes down.

use datafusion::logical_expr::{Expr, FetchType, Limit, LogicalPlan, SkipType};
use futures::future::BoxFuture;

use super::{Rule, regroup};
use crate::error::Result;
use crate::ivm::delta::Weighted;
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};

impl Rule for Limit {
    fn input_expr(&self, _: &LogicalPlan, _: usize) -> Option<Expr> {
        None
    }

    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    fn obstacle(&self) -> &'static str {
        "a limit"
    }

    fn group_keys(&self) -> Option<Vec<Expr>> {
        Some(Vec::new())
    }

    fn has_delta(&self, node: &Node<'_>) -> bool {
        !node.inputs[0].has_moved
    }

    fn describe(&self, _: &Node<'_>) -> Option<String> {
        regroup::describe("limit", "rows", &[])
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(regroup::delta(planner, node, Vec::new()))
    }

    fn lookup<'a>(
        &'a self,
        _: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        _: &'a Keys,
        _: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move { Ok(Lookup::superset(plan.clone())) })
    }
}

/// If `plan` is a limit of rows that have no columns, how many it needs. With it `in` asks whether a subquery has any.
pub(in crate::ivm) fn counts_up_to(plan: &LogicalPlan) -> Option<usize> {
    let LogicalPlan::Limit(limit) = plan else {
        return None;
    };
    match (limit.get_skip_type().ok()?, limit.get_fetch_type().ok()?) {
        (SkipType::Literal(skip), FetchType::Literal(Some(fetch))) => {
            (plan.schema().fields().is_empty()).then(|| skip.saturating_add(fetch))
        }
        _ => None,
    }
}
