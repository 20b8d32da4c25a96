//! Join: its exact delta, the keys that a change affects, and its lookup each have a file.

mod affected;
mod delta;
mod lookup;
mod side;

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, Join, LogicalPlan};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::{Rule, names};
use crate::error::Result;
use crate::ivm::delta::Weighted;
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};
use affected::Link;
pub(in crate::ivm) use side::Side;

impl Rule for Join {
    /// A row of a join comes from two inputs, so none of the defaults apply.
    fn input_expr(&self, _: &LogicalPlan, _: usize) -> Option<Expr> {
        None
    }

    fn is_known(&self, node: &Node<'_>, at: usize) -> bool {
        Side::of_column(self, at).is_some_and(|(side, at)| {
            let (own, other) = side.pick(&node.inputs);
            !self.null_aware
                && own.known[at]
                && (!other.is_changed || Link::new(self, &node.inputs).is_some())
        })
    }

    fn is_insert_only(&self, node: &Node<'_>) -> bool {
        let is_alone = |side: Side| !side.pick(&node.inputs).1.is_changed;
        (Side::BOTH.into_iter()).any(|side| is_alone(side) && side.stands_alone(self))
    }

    fn obstacle(&self) -> &'static str {
        match self.join_type == JoinType::Inner && self.on.is_empty() {
            true => "a join with no equality",
            false => "a join that compares with a result of many rows",
        }
    }

    fn describe(&self, node: &Node<'_>) -> Option<String> {
        let kind = self.join_type.to_string().to_lowercase();
        let changed = match (node.inputs[0].is_changed, node.inputs[1].is_changed) {
            (true, true) => "each side's",
            (true, false) => "the left side's",
            _ => "the right side's",
        };
        let keys = self.on.iter().map(|it| it.0.clone()).collect_vec();
        Some(match keys.is_empty() {
            true => format!("{kind} join: pairs {changed} changes with all rows of the other"),
            false => format!(
                "{kind} join on {}: looks up the matches of {changed} changes",
                names(&keys)
            ),
        })
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(delta::delta(planner, node, self))
    }

    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(affected::affected(planner, node, self, wanted))
    }

    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(lookup::lookup(planner, plan, self, keys, parts))
    }
}
