//! The delta of an operator that needs whole groups of rows, and has no state.
//!
//! The groups that have a changed row are looked up. Less the input's delta, those are the rows that
//! they had: `delta = op(rows now) - op(rows before)`. With no key, the one group is all rows.

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use crate::error::Result;
use crate::ivm::DeltaPlanner;
use crate::ivm::delta::Weighted;
use crate::ivm::node::Node;
use crate::ivm::plans::with_inputs;

/// `keys` are over the node's input, and no group has two values of one.
pub(super) async fn delta(
    planner: &DeltaPlanner,
    node: &Node<'_>,
    keys: Vec<Expr>,
) -> Result<Option<Weighted>> {
    let input = &node.inputs[0];
    let changes = planner.consolidated(input).await?;
    let rows = match &changes {
        _ if node.has_moved => input.plan.clone(),
        // Enough are left once the added ones are taken away, unless these are all.
        Some(changes) if let Some(needed) = super::counts_up_to(node.plan) => {
            let fetch = changes.counts.map(|it| needed.saturating_add(it.added));
            let rows = LogicalPlanBuilder::new(input.plan.clone());
            rows.limit(0, fetch)?.build()?
        }
        Some(changes) => {
            let equal = keys.into_iter().map(|key| (key.clone(), key)).collect_vec();
            planner
                .matching(
                    input.plan,
                    &changes.rows,
                    equal,
                    NullEquality::NullEqualsNull,
                )
                .await?
        }
        None => return Ok(None),
    };
    tracing::debug!(rule = "regroup");
    let now = planner.counted(rows).await?;
    let before = match &changes {
        Some(changes) => planner.earlier(&now, changes).await?,
        None => now.unweighted()?,
    };
    let term = |plan: &LogicalPlan, rows, weight| Weighted::all(over(plan, rows)?, weight);
    let terms = [
        term(node.plan, now.unweighted()?, 1)?,
        term(node.before, before, -1)?,
    ];
    planner.consolidate(Weighted::sum(terms)?).await
}

/// `plan` over `rows` in the place of its input. A limit's input is the sort whose order it needs.
fn over(plan: &LogicalPlan, rows: LogicalPlan) -> Result<LogicalPlan> {
    match plan {
        LogicalPlan::Limit(limit) if matches!(*limit.input, LogicalPlan::Sort(_)) => {
            with_inputs(plan, [with_inputs(&limit.input, [rows])?])
        }
        _ => with_inputs(plan, [rows]),
    }
}

/// A line for `explain`, about an operator that is called `name` and whose groups are called `groups`.
pub(super) fn describe(name: &str, groups: &str, keys: &[Expr]) -> Option<String> {
    Some(match keys {
        [] => format!("{name}: computes its result from all its rows"),
        _ => format!(
            "{name} by {}: computes the {groups} that have a changed row",
            super::names(keys)
        ),
    })
}
