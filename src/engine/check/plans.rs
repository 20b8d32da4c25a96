//! Small steps on a check's plan.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{EmptyRelation, Expr, ExprSchemable, LogicalPlan};

use crate::error::Result;
use crate::exec::has_subquery;
use crate::prune::supports_min_max;

/// Floats are left out, since 0.0 and -0.0 are one value to some operators and two to others.
pub(super) fn is_plain_key(key: &[Expr], rows: &LogicalPlan) -> bool {
    let is_plain = |part: &Expr| {
        !matches!(part, Expr::GroupingSet(_))
            && !has_subquery(part)
            && (part.get_type(rows.schema())).is_ok_and(|it| supports_min_max(&it))
    };
    !key.is_empty() && key.iter().all(is_plain)
}

pub(super) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    let columns = plan.schema().columns().into_iter();
    columns.map(Expr::Column).collect()
}

/// `plan` with `rows` in place of its `part`.
pub(super) fn replaced(
    plan: LogicalPlan,
    part: &LogicalPlan,
    rows: &LogicalPlan,
) -> Result<LogicalPlan> {
    let replaced = plan.transform_down(|node| {
        Ok(match node == *part {
            true => Transformed::new(rows.clone(), true, TreeNodeRecursion::Jump),
            false => Transformed::no(node),
        })
    });
    Ok(replaced?.data)
}

/// No rows, with the columns of `like`.
pub(super) fn nothing(like: &LogicalPlan) -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: false,
        schema: like.schema().clone(),
    })
}

pub(super) fn is_nothing(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::EmptyRelation(it) if !it.produce_one_row)
}
