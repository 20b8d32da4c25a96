//! Recursive queries and every operator with no rule: a change may affect any row.
//!
//! No column is known and no key passes down. Over unchanged inputs they are computed in full.

use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::future::BoxFuture;

use super::Rule;
use crate::error::Result;
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};

/// Holds what to call the operator.
pub(super) struct Unsupported(pub &'static str);

impl Rule for Unsupported {
    fn input_expr(&self, _: &LogicalPlan, _: usize) -> Option<Expr> {
        None
    }

    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    fn has_delta(&self, _: &Node<'_>) -> bool {
        false
    }

    fn obstacle(&self) -> &'static str {
        self.0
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
