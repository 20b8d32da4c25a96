//! Small steps on a check's plan.

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{EmptyRelation, Expr, ExprSchemable, JoinType, LogicalPlan};

use crate::error::Result;
use crate::exec::{Estimates, Planner, has_subquery};
use crate::prune::supports_min_max;

/// The rows of a group that is still small.
const FEW_ROWS: f64 = 64.0;

/// Whether each row of `plan` comes from one row of an input, and from nothing else.
pub(super) fn maps_each_row(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    match plan {
        Filter(filter) => !has_subquery(&filter.predicate),
        Projection(projection) => !projection.expr.iter().any(has_subquery),
        SubqueryAlias(_) | Union(_) | Unnest(_) => true,
        _ => false,
    }
}

/// Whether the rows of `plan` meet others only in anti joins by a key, and in groups that are estimated to be small.
pub(super) async fn has_small_groups(planner: &Planner, plan: &LogicalPlan) -> Result<bool> {
    let (mut nodes, mut aggregates) = (vec![plan], Vec::new());
    while let Some(node) = nodes.pop() {
        match node {
            LogicalPlan::Aggregate(groups) => aggregates.push((node, groups.input.as_ref())),
            LogicalPlan::Join(join)
                if matches!(join.join_type, JoinType::LeftAnti | JoinType::RightAnti)
                    && !join.on.is_empty()
                    && !join.null_aware => {}
            LogicalPlan::TableScan(_) => {}
            _ if maps_each_row(node) => {}
            _ => return Ok(false),
        }
        nodes.extend(node.inputs());
    }
    if aggregates.is_empty() {
        return Ok(true);
    }
    let estimates = Estimates::load(planner, plan).await?;
    let mut aggregates = aggregates.into_iter();
    Ok(
        aggregates
            .all(|(groups, input)| estimates.rows(input) <= FEW_ROWS * estimates.rows(groups)),
    )
}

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
