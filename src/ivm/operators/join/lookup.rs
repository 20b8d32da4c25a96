//! The rows of a join that have some keys: one side is narrowed by the keys, and the other by the first's rows.

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, Join, LogicalPlan};
use itertools::Itertools;

use super::side::{Side, null_equality};
use crate::error::Result;
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::plans::{is_of, with_inputs};
use crate::ivm::{DeltaPlanner, Keys};

pub(super) async fn lookup(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    join: &Join,
    keys: &Keys,
    parts: &[Part],
) -> Result<Lookup> {
    if let Some(inner) = without_padding(join, keys, parts)? {
        return planner.lookup(&inner, keys, parts).await;
    }
    let parts_of = |side: Side| -> Vec<Part> {
        let own = |(key, value): &Part| match side.stands_alone(join) {
            true => is_of(side.of(join), value).then(|| (key.clone(), value.clone())),
            false => Some((key.clone(), shared_key(join, value, side)?)),
        };
        parts.iter().filter_map(own).collect()
    };
    // The side with more distinct keys is likelier to narrow the other.
    let mut first = (Side::Left, 0);
    for side in Side::BOTH
        .into_iter()
        .filter(|side| side.stands_alone(join))
    {
        let own = parts_of(side).into_iter().map(|(key, _)| key).collect_vec();
        let count = match own.len() {
            0 => continue,
            all if all == parts.len() => usize::MAX,
            _ => planner.keys(keys.plan(), &own).await?.count() + 1,
        };
        first = std::cmp::max_by_key((side, count), first, |it| it.1);
    }
    let (side, has_first) = (first.0, first.1 > 0);
    let rows = planner
        .lookup_exactly(side.of(join), keys, parts_of(side))
        .await?;
    let others = planner
        .lookup_exactly(side.other().of(join), keys, parts_of(side.other()))
        .await?;
    Ok(Lookup {
        is_exact: first.1 == usize::MAX,
        rows: match has_first {
            true => join_from(planner, plan, join, side, rows, others).await?,
            false => with_inputs(plan, [rows, others])?,
        },
    })
}

/// An outer join as an inner one, if the rows that it pads have none of the keys.
fn without_padding(join: &Join, keys: &Keys, parts: &[Part]) -> Result<Option<LogicalPlan>> {
    let padded = match join.join_type {
        JoinType::Left => &join.right,
        JoinType::Right => &join.left,
        _ => return Ok(None),
    };
    let is_padded = |(_, value): &Part| value.try_as_col().is_some() && is_of(padded, value);
    if !keys.lack_nulls || !parts.iter().any(is_padded) {
        return Ok(None);
    }
    let inner = LogicalPlan::Join(Join {
        join_type: JoinType::Inner,
        ..join.clone()
    });
    Ok(Some(inner.recompute_schema()?))
}

/// `plan`, which is `join`, between `rows` on one `side` and as few of `others` as they need.
async fn join_from(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    join: &Join,
    side: Side,
    mut rows: LogicalPlan,
    mut others: LogicalPlan,
) -> Result<LogicalPlan> {
    if !join.on.is_empty() && planner.is_large(&others) {
        rows = planner.spool(rows).await?.plan();
        let equal = side.equalities(&join.on);
        others = planner
            .matchable(&others, &rows, equal, null_equality(join))
            .await?;
    }
    with_inputs(plan, <[_; 2]>::from(side.turn((rows, others))))
}

/// One side's part of `value`, if that is the `coalesce` of two keys that a full join compares.
fn shared_key(join: &Join, value: &Expr, side: Side) -> Option<Expr> {
    let is_value = |a: &Expr, b: &Expr| {
        let either =
            datafusion::logical_expr::when(a.clone().is_not_null(), a.clone()).otherwise(b.clone());
        *value == datafusion::functions::core::coalesce().call(vec![a.clone(), b.clone()])
            || either.is_ok_and(|it| it == *value)
    };
    let found = join
        .on
        .iter()
        .find(|(a, b)| is_value(a, b) || is_value(b, a));
    Some(
        side.turn(found.filter(|_| join.join_type == JoinType::Full)?.clone())
            .0,
    )
}
