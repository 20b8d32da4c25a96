//! Plans that are computed twice, and must give the same rows both times: a CTE with two readers,
//! and the outer rows of a correlated subquery.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, Sort};
use datafusion::optimizer::optimize_projections::OptimizeProjections;
use datafusion::optimizer::{OptimizerContext, OptimizerRule};

use super::join::is_series;
use super::nodes;
use crate::sql::functions::compare::sort_key;

/// `plan` with each `LIMIT` choosing among ties by the other columns, and not by what comes first.
pub(super) fn repeatable(plan: LogicalPlan) -> Result<LogicalPlan> {
    let settled = plan.transform_up(|node| {
        let LogicalPlan::Limit(mut limit) = node else {
            return Ok(Transformed::no(node));
        };
        let (mut expr, input, fetch) = match &*limit.input {
            LogicalPlan::Sort(sort) => (sort.expr.clone(), Arc::clone(&sort.input), sort.fetch),
            _ => (Vec::new(), Arc::clone(&limit.input), None),
        };
        if matches!(*input, LogicalPlan::Limit(_)) || !is_stored(&input)? {
            return Ok(Transformed::no(LogicalPlan::Limit(limit)));
        }
        for key in nodes::typed_columns(&input).into_iter().map(sort_key) {
            if expr.iter().all(|known| known.expr != key) {
                expr.push(key.sort(true, false));
            }
        }
        limit.input = Arc::new(LogicalPlan::Sort(Sort { expr, input, fetch }));
        Ok(Transformed::yes(LogicalPlan::Limit(limit)))
    });
    Ok(settled?.data)
}

/// Whether the rows come from a table, in any order. A series or a recursion may end only at the limit.
fn is_stored(plan: &LogicalPlan) -> Result<bool> {
    let is_table =
        |node: &LogicalPlan| Ok(matches!(node, LogicalPlan::TableScan(scan) if !is_series(scan)));
    Ok(plan.exists(is_table)?
        && !plan.exists(|node| Ok(matches!(node, LogicalPlan::RecursiveQuery(_))))?)
}

/// Whether the rows of `plan` need a random value. A column of them that it drops does not count.
pub(in crate::sql) fn is_nondeterministic(plan: &LogicalPlan) -> Result<bool> {
    let draws = |plan: &LogicalPlan| {
        plan.exists(|node| Ok(node.expressions().iter().any(Expr::is_volatile)))
    };
    if !draws(plan)? {
        return Ok(false);
    }
    let needed = OptimizeProjections::new().rewrite(plan.clone(), &OptimizerContext::new())?;
    draws(&needed.data)
}
