//! Join: the affected rows are each side's changed rows, paired with their matches on the other side.
//!
//! A side's earlier rows all lie among its current and its changed ones, so those two stand in for
//! them and no old version is read. An outer join adds the rows that may have found their first
//! match or lost their last. A lookup narrows one side by the keys, and the other by the first's rows.

use std::sync::Arc;

use datafusion::common::{JoinConstraint, JoinType};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::Rule;
use crate::error::{Error, Result};
use crate::ivm::keys::Part;
use crate::ivm::lookup::Lookup;
use crate::ivm::node::Node;
use crate::ivm::plans::{
    all_positions, columns, is_of, merged, null_like, one_row, positions, select, union,
    with_inputs,
};
use crate::ivm::{DeltaPlanner, Keys};
use crate::sql::FunctionId;

impl Rule for Join {
    /// A row of a join comes from two inputs, so none of the defaults apply.
    fn input_expr(&self, _: &LogicalPlan, _: usize) -> Option<Expr> {
        None
    }

    fn is_known(&self, node: &Node<'_>, at: usize) -> bool {
        Side::of_column(self, at).is_some_and(|(side, at)| {
            let (own, other) = side.pick(&node.inputs);
            !self.null_aware
                && own.known[at]
                && (!other.is_changed || Link::new(self, &node.inputs).is_some())
        })
    }

    fn is_insert_only(&self, node: &Node<'_>) -> bool {
        let is_alone = |side: Side| !side.pick(&node.inputs).1.is_changed;
        (Side::BOTH.into_iter()).any(|side| is_alone(side) && side.stands_alone(self))
    }

    fn obstacle(&self) -> &'static str {
        match self.join_type == JoinType::Inner && self.on.is_empty() {
            true => "a join with no equality",
            false => "a join that compares with a result of many rows",
        }
    }

    fn inserted<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let side = match node.inputs[0].is_changed {
                true => Side::Left,
                false => Side::Right,
            };
            let rows = planner.inserted(side.pick(&node.inputs).0).await?;
            let others = side.other().of(self).clone();
            join_from(planner, node.plan, self, side, rows, others).await
        })
    }

    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let origins = wanted
                .iter()
                .filter_map(|&at| Side::of_column(self, at))
                .collect_vec();
            let wanted_of = |side| {
                origins
                    .iter()
                    .filter(|it| it.0 == side)
                    .map(|it| it.1)
                    .collect_vec()
            };
            // The wanted columns of `rows`, where only those of `sides` have values.
            let padded = |rows: LogicalPlan, sides: &[Side]| {
                let value = |&(side, at): &(Side, usize)| match sides.contains(&side) {
                    true => Ok(columns(side.of(self), &[at]).remove(0)),
                    false => null_like(side.of(self), at),
                };
                select(
                    rows,
                    origins.iter().map(value).collect::<Result<_>>()?,
                    node.plan,
                    wanted,
                )
            };
            let mut branches = Vec::new();
            for side in Side::BOTH {
                let (own, other) = side.pick(&node.inputs);
                if !own.is_changed {
                    continue;
                }
                let (own_wanted, other_wanted) = (wanted_of(side), wanted_of(side.other()));
                // A row of the other side may have found its first match, or lost its last.
                let unmatches_others = side.other().is_padded_when_unmatched(self);
                if other_wanted.is_empty() {
                    branches.push(padded(planner.affected(own, &own_wanted).await?, &[side])?);
                    branches.extend(
                        unmatches_others
                            .then(|| padded(one_row()?, &[]))
                            .transpose()?,
                    );
                    continue;
                }
                let unlinked = || Error::internal("a join's sides are not linked");
                let link = Link::new(self, &node.inputs).ok_or_else(unlinked)?;
                let own_needed = merged(&own_wanted, &link.columns_of(own.plan));
                let other_needed = merged(&other_wanted, &link.columns_of(other.plan));
                let changed = LogicalPlanBuilder::new(planner.affected(own, &own_needed).await?)
                    .distinct()?;
                let changed = planner.spool(changed.build()?).await?;
                let present = planner
                    .matchable(other.plan, &changed, side.equalities(&link.on))
                    .await?;
                let mut others = vec![select(
                    present,
                    columns(other.plan, &other_needed),
                    other.plan,
                    &other_needed,
                )?];
                if other.is_changed {
                    others.push(planner.affected(other, &other_needed).await?);
                }
                let others = union(others, other.plan, &other_needed)?;
                let mut pairs = link.pairs(self, side.turn((changed.clone(), others)))?;
                if unmatches_others && !own_wanted.is_empty() {
                    pairs = planner.spool(pairs).await?;
                    branches.push(padded(pairs.clone(), &[side.other()])?);
                }
                branches.push(padded(pairs, &Side::BOTH)?);
                if side.is_padded_when_unmatched(self) {
                    branches.push(padded(changed, &[side])?);
                }
            }
            union(branches, node.plan, wanted)
        })
    }

    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move {
            let parts_of = |side: Side| -> Vec<Part> {
                let own = |(key, value): &Part| match side.stands_alone(self) {
                    true => is_of(side.of(self), value).then(|| (key.clone(), value.clone())),
                    false => Some((key.clone(), shared_key(self, value, side)?)),
                };
                parts.iter().filter_map(own).collect()
            };
            // The side with more distinct keys is likelier to narrow the other.
            let mut first = (Side::Left, 0);
            for side in Side::BOTH
                .into_iter()
                .filter(|side| side.stands_alone(self))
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
                .lookup_exactly(side.of(self), keys, parts_of(side))
                .await?;
            let others = planner
                .lookup_exactly(side.other().of(self), keys, parts_of(side.other()))
                .await?;
            Ok(Lookup {
                is_exact: first.1 == usize::MAX,
                rows: match has_first {
                    true => join_from(planner, plan, self, side, rows, others).await?,
                    false => with_inputs(plan, [rows, others])?,
                },
            })
        })
    }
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
        rows = planner.spool(rows).await?;
        let equal = side.equalities(&join.on);
        others = planner.matchable(&others, &rows, equal).await?;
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

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Left,
    Right,
}

impl Side {
    const BOTH: [Self; 2] = [Self::Left, Self::Right];

    fn other(self) -> Self {
        match self {
            Self::Left => Self::Right,
            Self::Right => Self::Left,
        }
    }

    /// Left and right as this side and the other, or the other way round.
    fn turn<T>(self, (a, b): (T, T)) -> (T, T) {
        match self {
            Self::Left => (a, b),
            Self::Right => (b, a),
        }
    }

    /// This side and the other.
    fn pick<T>(self, sides: &[T]) -> (&T, &T) {
        self.turn((&sides[0], &sides[1]))
    }

    fn of(self, join: &Join) -> &LogicalPlan {
        self.turn((&join.left, &join.right)).0
    }

    /// The side from which the join's column `at` comes, and its position there. A mark has none.
    fn of_column(join: &Join, at: usize) -> Option<(Self, usize)> {
        use JoinType::*;
        let sides: &[Self] = match join.join_type {
            Inner | Left | Right | Full => &Self::BOTH,
            LeftSemi | LeftAnti | LeftMark => &[Self::Left],
            RightSemi | RightAnti | RightMark => &[Self::Right],
        };
        let columns = sides.iter().flat_map(|&side| {
            all_positions(side.of(join))
                .into_iter()
                .map(move |at| (side, at))
        });
        columns.into_iter().nth(at)
    }

    /// Whether each row of the result belongs to one row of this side, and needs no other of them.
    fn stands_alone(self, join: &Join) -> bool {
        use JoinType::*;
        !join.null_aware
            && match self {
                Self::Left => matches!(
                    join.join_type,
                    Inner | Left | LeftSemi | LeftAnti | LeftMark
                ),
                Self::Right => matches!(
                    join.join_type,
                    Inner | Right | RightSemi | RightAnti | RightMark
                ),
            }
    }

    /// Whether its rows that have no match are kept, beside NULLs.
    fn is_padded_when_unmatched(self, join: &Join) -> bool {
        join.join_type == JoinType::Full
            || join.join_type == self.turn((JoinType::Left, JoinType::Right)).0
    }

    /// The pairs of this side's and the other's values that `on` wants equal.
    fn equalities(self, on: &[(Expr, Expr)]) -> Vec<(Expr, Expr)> {
        let pairs = on.iter().flat_map(|pair| match pair {
            // This is how SQL's planner has NULL match NULL.
            (Expr::ScalarFunction(a), Expr::ScalarFunction(b))
                if *FunctionId::of(&pair.0) == FunctionId::RowKey && a.func == b.func =>
            {
                a.args.iter().cloned().zip(b.args.iter().cloned()).collect()
            }
            _ => vec![pair.clone()],
        });
        pairs.map(|pair| self.turn(pair)).collect()
    }
}

/// Those of a join's conditions that use only known columns. Every pair that matches meets them.
struct Link {
    on: Vec<(Expr, Expr)>,
    filters: Vec<Expr>,
}

impl Link {
    /// `None` if too little is left of the conditions to find a row's matches by.
    fn new(join: &Join, sides: &[Node]) -> Option<Self> {
        let is_known = |expr: &Expr| sides.iter().all(|side| side.knows(expr));
        let filters = join.filter.iter().flat_map(split_conjunction).collect_vec();
        let link = Self {
            on: join
                .on
                .iter()
                .filter(|(a, b)| is_known(a) && is_known(b))
                .cloned()
                .collect(),
            filters: filters
                .iter()
                .copied()
                .filter(|it| is_known(it))
                .cloned()
                .collect(),
        };
        let is_whole =
            join.on.is_empty() && !filters.is_empty() && link.filters.len() == filters.len();
        (!link.on.is_empty() || is_whole).then_some(link)
    }

    /// The positions of the columns of `side` that it needs.
    fn columns_of(&self, side: &LogicalPlan) -> Vec<usize> {
        positions(
            side,
            self.on
                .iter()
                .flat_map(|(a, b)| [a, b])
                .chain(&self.filters),
        )
    }

    fn pairs(&self, join: &Join, (left, right): (LogicalPlan, LogicalPlan)) -> Result<LogicalPlan> {
        Ok(LogicalPlan::Join(Join::try_new(
            Arc::new(left),
            Arc::new(right),
            self.on.clone(),
            conjunction(self.filters.clone()),
            JoinType::Inner,
            JoinConstraint::On,
            join.null_equality,
            false,
        )?))
    }
}
