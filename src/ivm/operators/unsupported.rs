//! Limits, recursive queries and every operator with no rule: a change may affect any row.
//!
//! No column is known and no key passes down. Over unchanged inputs they are computed in full.

use async_trait::async_trait;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::Rule;
use crate::error::Result;
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::node::Node;
use crate::ivm::{DeltaPlanner, Keys};

/// Holds what to call the operator.
pub(super) struct Unsupported(pub &'static str);

#[async_trait]
impl Rule for Unsupported {
    fn input_expr(&self, _: &LogicalPlan, _: usize) -> Option<Expr> {
        None
    }

    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    fn obstacle(&self) -> &'static str {
        self.0
    }

    async fn lookup(
        &self,
        _: &DeltaPlanner,
        plan: &LogicalPlan,
        _: &Keys,
        _: &[Part],
    ) -> Result<Lookup> {
        Ok(Lookup::superset(plan.clone()))
    }
}
