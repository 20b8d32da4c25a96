//! Keeps deep SQL from overflowing the stack.
//!
//! Planning gets a stack that fits the text. Optimizing and running happen on threads that are not
//! ours, so what is too deep for those is refused.

use std::ops::ControlFlow;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::{Expr, Visit, Visitor};

/// Brackets, calls and subqueries within each other.
pub(super) const MAX_NESTING: usize = 128;
/// Operators above each other, as in `a + b + c`.
const MAX_EXPR_DEPTH: usize = 256;
/// Plan nodes above each other. A CTE takes two or three, a join one.
const MAX_PLAN_DEPTH: usize = 600;

/// Runs `work` on a stack large enough for any tree that `sql` can spell. Untouched pages are free.
pub(super) fn with_stack_for<T>(sql: &str, work: impl FnOnce() -> T) -> T {
    let size = (64 << 20) + sql.len().min(1 << 20) * 1024;
    stacker::grow(size, work)
}

pub(super) fn check_syntax(node: &impl Visit) -> Result<()> {
    struct Depth(usize);
    impl Visitor for Depth {
        type Break = ();

        fn pre_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 += 1;
            if self.0 > MAX_EXPR_DEPTH {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
    }
    node.visit(&mut Depth(0)).continue_value().ok_or_else(|| {
        plan_datafusion_err!(
            "an expression is more than {MAX_EXPR_DEPTH} operators deep; \
             group its terms in brackets, or use IN or concat()"
        )
    })
}

pub(super) fn check_plan(plan: &LogicalPlan) -> Result<()> {
    let mut pending = vec![(plan, 0)];
    while let Some((plan, depth)) = pending.pop() {
        if depth > MAX_PLAN_DEPTH {
            return plan_err!(
                "the query is more than {MAX_PLAN_DEPTH} steps deep; store a part of it as a table"
            );
        }
        pending.extend(plan.inputs().into_iter().map(|input| (input, depth + 1)));
    }
    Ok(())
}
