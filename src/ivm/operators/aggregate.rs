//! Aggregate with no state: each group that has a changed row is recomputed from all its rows.
//!
//! Only the group keys are known, and of grouping sets only those that all sets share.

use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{Aggregate, Expr, GroupingSet, LogicalPlan};
use futures::future::BoxFuture;

use super::{Rule, regroup};
use crate::error::Result;
use crate::ivm::delta::Weighted;
use crate::ivm::keys::Part;
use crate::ivm::lookup::{Lookup, pushed_down};
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};

impl Rule for Aggregate {
    fn input_expr(&self, _: &LogicalPlan, at: usize) -> Option<Expr> {
        group_key(self, at).cloned()
    }

    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    fn obstacle(&self) -> &'static str {
        if self.group_expr.is_empty() {
            "an aggregate over all rows"
        } else if has_grand_total(self) {
            "a grand total"
        } else {
            "an aggregate whose groups are themselves computed from many rows"
        }
    }

    fn group_keys(&self) -> Option<Vec<Expr>> {
        Some(shared_keys(self))
    }

    fn has_delta(&self, _: &Node<'_>) -> bool {
        true
    }

    fn describe(&self, _: &Node<'_>) -> Option<String> {
        regroup::describe("aggregate", "groups", &shared_keys(self))
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(regroup::delta(planner, node, shared_keys(self)))
    }

    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move {
            // A grand total has its row even if no input row is left.
            if has_grand_total(self) {
                return Ok(Lookup::superset(plan.clone()));
            }
            let pushed = pushed_down(plan, &self.input, parts);
            planner.lookup_groups(plan, keys, parts, pushed).await
        })
    }
}

/// What the aggregate's column `at` groups by, if every grouping set has it.
fn group_key(aggregate: &Aggregate, at: usize) -> Option<&Expr> {
    let key = *grouping_set_to_exprlist(&aggregate.group_expr)
        .ok()?
        .get(at)?;
    match &aggregate.group_expr[..] {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
            sets.iter().all(|set| set.contains(key)).then_some(key)
        }
        [Expr::GroupingSet(_)] => None,
        _ => Some(key),
    }
}

fn shared_keys(aggregate: &Aggregate) -> Vec<Expr> {
    let keys = (0..aggregate.schema.fields().len()).filter_map(|at| group_key(aggregate, at));
    keys.map(|key| key.clone().unalias()).collect()
}

fn has_grand_total(aggregate: &Aggregate) -> bool {
    shared_keys(aggregate).is_empty()
}
