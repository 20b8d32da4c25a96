//! Tests for duplicates nearly always pass, and an index or hashes show that at a fraction of the cost of groups.

use std::iter::successors;
use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::execution::SessionState;
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Aggregate, Expr, Filter, LogicalPlan, cast, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::plans::{nothing, replaced};
use crate::error::Result;
use crate::exec::select;
use crate::strategy::may_repeat;

/// `plan`, where a `group by … having count(*) > 1` near its root is not run if it has no rows.
pub(super) fn without_unique_groups<'a>(
    state: &'a Arc<SessionState>,
    plan: LogicalPlan,
) -> BoxFuture<'a, Result<LogicalPlan>> {
    Box::pin(async move {
        let mut chain = successors(Some(&plan), |node| {
            node.inputs().into_iter().exactly_one().ok()
        });
        let Some((having, groups)) =
            chain.find_map(|node| Some((node.clone(), repeating_groups(node)?.clone())))
        else {
            return Ok(plan);
        };
        let keys = groups.group_expr.into_iter().map(Expr::unalias).collect();
        let keys = select(Arc::unwrap_or_clone(groups.input), keys)?;
        if may_repeat(state, keys.plan()).await? {
            return Ok(plan);
        }
        replaced(plan, &having, &nothing(&having))
    })
}

/// The aggregate of which `plan` keeps the groups with several rows.
pub(super) fn repeating_groups(plan: &LogicalPlan) -> Option<&Aggregate> {
    let LogicalPlan::Filter(Filter {
        predicate, input, ..
    }) = plan
    else {
        return None;
    };
    let mut input = input.as_ref();
    // The optimizer drops unused columns between the two.
    while let LogicalPlan::Projection(node) = input
        && node.expr.iter().all(|it| it.try_as_col().is_some())
    {
        input = &node.input;
    }
    let LogicalPlan::Aggregate(groups) = input else {
        return None;
    };
    let is_count = |call: &Expr| call.clone().unalias() == count_all().unalias();
    let at = groups.group_expr.len() + groups.aggr_expr.iter().position(is_count)?;
    let has_sets = matches!(groups.group_expr.first()?, Expr::GroupingSet(_));
    let count = Expr::from(groups.schema.qualified_field(at));
    let mut ones = [cast(lit(1), DataType::Int64), lit(1_i64)].into_iter();
    let predicate = predicate.clone().unalias_nested().data;
    (ones.any(|one| predicate == count.clone().gt(one)) && !has_sets).then_some(groups)
}
