//! Keeps deep SQL from overflowing the stack.
//!
//! Planning gets a stack that fits the text. Optimizing and running happen on threads that are not
//! ours, so what is too deep for those is refused.

use std::iter::successors;
use std::ops::ControlFlow;
use std::pin::pin;

use datafusion::common::{Result, plan_datafusion_err};
use datafusion::sql::sqlparser::ast::{BinaryOperator, Expr, VisitMut, VisitorMut};
use itertools::Itertools;

use crate::sql::syntax;

/// Brackets, calls and subqueries within each other.
pub(in crate::sql) const MAX_NESTING: usize = 128;
/// Operators above each other, as in `a + b + c`.
const MAX_EXPR_DEPTH: usize = 128;
/// Terms that a chain may have before it is balanced. No balanced tree is this deep.
const MAX_UNBALANCED_CHAIN: usize = 32;
/// Parts of an expression that an alias may stand for. Each reuse can double them.
pub(in crate::sql) const MAX_REUSED_PARTS: usize = 10_000;
/// Plan nodes above each other. A CTE takes two or three, a join one.
pub(in crate::sql) const MAX_PLAN_DEPTH: usize = 2000;
/// What the optimizer's hungriest rule needs for a plan node in a debug build, with some to spare.
const STACK_PER_NODE: usize = 10 << 10;
/// The same for one level of an expression.
const STACK_PER_OPERATOR: usize = 32 << 10;

/// The deepest plan that a thread like this one can optimize: about 200 nodes on Rust's default stack.
pub(in crate::sql) fn plan_limit() -> usize {
    stacker::remaining_stack().map_or(MAX_PLAN_DEPTH, |bytes| {
        MAX_PLAN_DEPTH.min(bytes / STACK_PER_NODE)
    })
}

/// Runs `work` on a stack large enough for any tree that `sql` can spell. Untouched pages are free.
pub(in crate::sql) fn with_stack_for<T>(sql: &str, work: impl FnOnce() -> T) -> T {
    let needed = (48 << 20) + sql.len().min(1 << 20) * 1024;
    stacker::maybe_grow(needed, needed + (16 << 20), work)
}

/// Awaits `work` with room for the deepest plan. A view is planned within the planning of its reader,
/// so a chain of views is a chain of calls.
pub(in crate::sql) async fn with_room<T>(work: impl Future<Output = T>) -> T {
    let (mut work, room) = (pin!(work), 2 * MAX_PLAN_DEPTH * STACK_PER_NODE);
    std::future::poll_fn(|context| {
        stacker::maybe_grow(room, 2 * room, || work.as_mut().poll(context))
    })
    .await
}

/// Raises DataFusion's stack margin if a plan with these depths could use half of a default stack.
///
/// DataFusion moves to a new stack when less than the margin is left, but some of its recursion, such
/// as naming an expression, never checks. The margin is global, so ordinary SQL leaves it alone.
pub(super) fn ensure_stack_margin(plan_depth: usize, expr_depth: usize) {
    const MARGIN: usize = 1 << 20;
    if plan_depth * STACK_PER_NODE + expr_depth * STACK_PER_OPERATOR > MARGIN {
        recursive::set_minimum_stack_size(recursive::get_minimum_stack_size().max(MARGIN));
        recursive::set_stack_allocation_size(
            recursive::get_stack_allocation_size().max(16 * MARGIN),
        );
    }
}

/// Balances long chains of `AND`, `OR` and `||`, and refuses expressions that are still too deep.
pub(in crate::sql) fn limit_syntax(node: &mut impl VisitMut) -> Result<()> {
    struct Depth(usize);
    impl VisitorMut for Depth {
        type Break = ();

        fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
            balance(expr);
            self.0 += 1;
            if self.0 > MAX_EXPR_DEPTH {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        }

        fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<()> {
            self.0 -= 1;
            ControlFlow::Continue(())
        }
    }
    node.visit(&mut Depth(0)).continue_value().ok_or_else(|| {
        plan_datafusion_err!(
            "an expression is more than {MAX_EXPR_DEPTH} operators deep; group its terms in brackets"
        )
    })
}

/// Whether an expression is too deep to copy again, or has more than `max_parts`.
pub(in crate::sql) fn is_too_large(expr: &mut Expr, max_parts: usize) -> bool {
    let (mut pending, mut parts) = (vec![(expr, 0)], 0);
    while let Some((part, depth)) = pending.pop() {
        parts += 1;
        if depth > MAX_EXPR_DEPTH || parts > max_parts {
            return true;
        }
        let below = syntax::children(part).into_iter();
        pending.extend(below.map(|child| (child, depth + 1)));
    }
    false
}

fn balance(expr: &mut Expr) {
    use BinaryOperator::{And, Or, StringConcat};
    let Expr::BinaryOp {
        op: chained @ (And | Or | StringConcat),
        ..
    } = &*expr
    else {
        return;
    };
    let chained = chained.clone();
    let links = successors(Some(&*expr), |link| match link {
        Expr::BinaryOp { left, op, .. } if *op == chained => Some(left),
        _ => None,
    });
    if links.count() <= MAX_UNBALANCED_CHAIN {
        return;
    }
    let mut terms = Vec::new();
    let mut rest = syntax::take(expr);
    loop {
        match rest {
            Expr::BinaryOp { left, op, right } if op == chained => {
                terms.push(*right);
                rest = *left;
            }
            first => break terms.push(first),
        }
    }
    let join = |left, right| syntax::binary(left, chained.clone(), right);
    if let Some(tree) = terms.into_iter().rev().tree_reduce(join) {
        *expr = tree;
    }
}
