//! A filter or projection whose parameter has moved, as the bound of `day > current_date - 7` does at midnight.
//!
//! Only the rows for which some comparison has flipped are computed again, and those can be pruned for:
//! `delta = before(Δ input) + now(flipped rows) - before(flipped rows)`.

use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::disjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, LogicalPlan, Operator, binary_expr, lit};

use crate::error::Result;
use crate::exec::filter;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::Weighted;
use crate::ivm::node::Node;

/// Where the expressions of a node differ from those that it had.
#[derive(Default)]
pub(in crate::ivm) struct Flips {
    /// Each holds for the rows in which a comparison has another result.
    tests: Vec<Expr>,
    /// What those compare with a bound that has moved.
    pub compared: Vec<Expr>,
    /// Whether a value that has moved is used in some other way, and so matters to every row.
    pub reaches_all: bool,
}

impl Flips {
    pub fn of(node: &Node<'_>) -> Self {
        let mut flips = Self::default();
        for (now, before) in node
            .plan
            .expressions()
            .iter()
            .zip(&node.before.expressions())
        {
            flips.add(now, before);
        }
        flips
    }

    #[recursive::recursive]
    fn add(&mut self, now: &Expr, before: &Expr) {
        use Operator::{Eq, Gt, GtEq, Lt, LtEq, NotEq};
        if now == before {
            return;
        }
        if let (Expr::BinaryExpr(a), Expr::BinaryExpr(b)) = (now, before)
            && matches!(a.op, Eq | NotEq | Lt | LtEq | Gt | GtEq)
        {
            let (now, before) = (now.clone(), before.clone());
            self.tests.push(match compared(a, b) {
                Some((value, bounds)) => {
                    self.compared.push(value.clone());
                    // Unlike `is distinct from`, this form prunes.
                    let flips = (now.clone().and(!before.clone())).or(before.and(!now));
                    let [a, b] = bounds.map(|bound| bound.clone().is_null());
                    flips.or(a).or(b)
                }
                None => binary_expr(now, Operator::IsDistinctFrom, before),
            });
            return;
        }
        let (own, earlier) = (children(now), children(before));
        let is_alike = std::mem::discriminant(now) == std::mem::discriminant(before);
        self.reaches_all |=
            !is_alike || own.is_empty() || own.len() != earlier.len() || own == earlier;
        own.iter()
            .zip(earlier)
            .for_each(|(now, before)| self.add(now, before));
    }

    /// Whether all flips are of values against bounds.
    pub fn are_bounded(&self) -> bool {
        !self.reaches_all && self.tests.len() == self.compared.len()
    }
}

/// The value that two comparisons share, and the constants that they compare it with.
fn compared<'a>(a: &'a BinaryExpr, b: &'a BinaryExpr) -> Option<(&'a Expr, [&'a Expr; 2])> {
    let sides = [
        (&a.left, &b.left, [&*a.right, &*b.right]),
        (&a.right, &b.right, [&*a.left, &*b.left]),
    ];
    let is_bounded = |bounds: &[&Expr; 2]| !bounds.iter().any(|it| it.any_column_refs());
    let found =
        (sides.into_iter()).find(|(now, before, bounds)| now == before && is_bounded(bounds));
    found.map(|(value, _, bounds)| (&**value, bounds))
}

fn children(expr: &Expr) -> Vec<&Expr> {
    let mut children = Vec::new();
    _ = expr.apply_children(|child| {
        children.push(child);
        Ok(TreeNodeRecursion::Continue)
    });
    children
}

/// The delta of a filter or projection. `apply` runs one form of it over weighted rows.
pub(super) async fn delta(
    planner: &DeltaPlanner,
    node: &Node<'_>,
    apply: fn(&LogicalPlan, Weighted) -> Result<Weighted>,
) -> Result<Option<Weighted>> {
    let input = &node.inputs[0];
    let changes = planner.delta(input).await?;
    let mut terms = Vec::from_iter(changes.map(|it| apply(node.before, it)).transpose()?);
    if !node.has_moved {
        return Weighted::sum(terms);
    }
    tracing::debug!(rule = "moved bound");
    let flips = Flips::of(node);
    let test = disjunction(flips.tests).filter(|_| !flips.reaches_all);
    let flipped = filter(input.plan.clone(), test.unwrap_or(lit(true)))?;
    let flipped = planner.counted(flipped).await?;
    terms.push(apply(node.plan, flipped.clone())?);
    terms.push(apply(node.before, flipped.negated()?)?);
    planner.consolidate(Weighted::sum(terms)?).await
}

pub(super) fn describe(node: &Node<'_>) -> Option<String> {
    node.has_moved.then(|| match Flips::of(node).reaches_all {
        true => "a value from the clock or a subquery has changed: computes all its rows again".into(),
        false => "a bound from the clock or a subquery has moved: reads the rows between the old and the new".into(),
    })
}
