//! Keeps a column that may fail behind the joins that guard it.
//!
//! To push `v > 0` through `select s::int as v from a join b using (k)` would cast all rows of `a`,
//! also those that the join drops. DataFusion would also regroup the joins below a key such as `s::int`.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan};
use datafusion::optimizer::eliminate_cross_join::EliminateCrossJoin;
use datafusion::optimizer::push_down_filter::PushDownFilter;
use datafusion::optimizer::{OptimizerConfig, OptimizerRule};

use crate::sql::fallible::needs_guard;

/// DataFusion's rule for one node, but the terms that read such a column stay above its projection.
pub(super) fn push_down_filter(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    // The rule merges filters that stand on one another, and pushes them in the same step.
    let (mut terms, mut rows) = (Vec::new(), &plan);
    while let LogicalPlan::Filter(filter) = rows {
        terms.extend(split_conjunction(&filter.predicate));
        rows = &filter.input;
    }
    let reads_guarded = |term: &&Expr| match rows {
        LogicalPlan::Projection(node) if joins_drop_rows(&node.input) => {
            let columns = term.column_refs().into_iter();
            let mut read = columns.filter_map(|it| node.schema.maybe_index_of_column(it));
            read.any(|at| needs_guard(&node.expr[at]))
        }
        // A grand total has its row even if no other passes.
        LogicalPlan::Aggregate(node) => {
            matches!(node.group_expr[..], [] | [Expr::GroupingSet(_)]) && !term.any_column_refs()
        }
        _ => false,
    };
    let (held, free): (Vec<_>, Vec<_>) = terms.into_iter().partition(reads_guarded);
    let Some(held) = conjunction(held.into_iter().cloned()) else {
        return PushDownFilter::new().rewrite(plan, config);
    };
    let filter = |test, rows| LogicalPlan::Filter(Filter::new(test, Arc::new(rows)));
    // The walk comes to the lower filter next.
    let tests = conjunction(free.into_iter().cloned())
        .into_iter()
        .chain([held]);
    Ok(Transformed::yes(
        tests.fold(rows.clone(), |rows, test| filter(test, rows)),
    ))
}

/// Whether a filter on `plan` could pass a join that drops some of the filtered side's rows.
fn joins_drop_rows(mut plan: &LogicalPlan) -> bool {
    loop {
        plan = match plan {
            LogicalPlan::Join(join) => match join.join_type {
                JoinType::Left | JoinType::LeftMark => &join.left,
                JoinType::Right | JoinType::RightMark => &join.right,
                kind => return kind != JoinType::Full,
            },
            LogicalPlan::Filter(node) => &node.input,
            LogicalPlan::Projection(node) => &node.input,
            LogicalPlan::SubqueryAlias(node) => &node.input,
            _ => return false,
        }
    }
}

/// DataFusion's rule, for a tree of inner joins that has a cross join. It would lift the conditions
/// of any tree above all its keys.
pub(super) fn eliminate_cross_join(
    plan: LogicalPlan,
    config: &dyn OptimizerConfig,
) -> Result<Transformed<LogicalPlan>> {
    let joins = match &plan {
        LogicalPlan::Filter(filter) => &filter.input,
        other => other,
    };
    if !has_cross_join(joins) {
        return Ok(Transformed::no(plan));
    }
    let joined = EliminateCrossJoin::new().rewrite(plan, config)?;
    Ok(Transformed::new(joined.data, true, TreeNodeRecursion::Jump))
}

#[recursive::recursive]
fn has_cross_join(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Join(join) if join.join_type == JoinType::Inner
        && (join.on.is_empty() && join.filter.is_none()
            || has_cross_join(&join.left)
            || has_cross_join(&join.right)))
}
