//! Projection: a changed row passes through the same expressions.
//!
//! A column is known if all that it is computed from is. A key on it becomes a key on its expression.

use datafusion::logical_expr::{Expr, LogicalPlan, Projection};

use super::Rule;

impl Rule for Projection {
    fn input_expr(&self, _: &LogicalPlan, at: usize) -> Option<Expr> {
        self.expr.get(at).cloned()
    }
}
