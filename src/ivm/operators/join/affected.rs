//! The rows of a join that may have changed: each side's changed rows, paired with their matches on the other side.
//!
//! A side's earlier rows all lie among its current and its changed ones, so those two stand in for
//! them. An outer join adds the rows that may have found their first match or lost their last.

use std::sync::Arc;

use datafusion::common::{JoinConstraint, JoinType};
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::side::{Side, null_equality};
use crate::error::{Error, Result};
use crate::ivm::DeltaPlanner;
use crate::ivm::node::Node;
use crate::ivm::plans::{columns, merged, null_like, one_row, positions, select, union};

pub(super) async fn affected(
    planner: &DeltaPlanner,
    node: &Node<'_>,
    join: &Join,
    wanted: &[usize],
) -> Result<LogicalPlan> {
    let origins = wanted
        .iter()
        .filter_map(|&at| Side::of_column(join, at))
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
            true => Ok(columns(side.of(join), &[at]).remove(0)),
            false => null_like(side.of(join), at),
        };
        select(
            rows,
            origins.iter().map(value).collect::<Result<_>>()?,
            node.plan,
            wanted,
        )
    };
    // Each side's changed rows are found once, or a chain of joins would double the work with each.
    let is_paired =
        |side: Side| side.pick(&node.inputs).0.is_changed && !wanted_of(side.other()).is_empty();
    let link = Link::new(join, &node.inputs).filter(|_| Side::BOTH.into_iter().any(is_paired));
    let needed = |side: Side| {
        let linked = link.iter().flat_map(|link| link.columns_of(side.of(join)));
        merged(&wanted_of(side), &linked.collect_vec())
    };
    let mut changes = Vec::new();
    for (side, input) in Side::BOTH.into_iter().zip(&node.inputs) {
        let mut rows = None;
        if input.is_changed {
            let mut own = planner.affected(input, &needed(side)).await?;
            if link.is_some() && !needed(side).is_empty() {
                let distinct = LogicalPlanBuilder::new(own).distinct()?;
                own = planner.spool(distinct.build()?).await?.plan();
            }
            rows = Some(own);
        }
        changes.push(rows);
    }
    let mut branches = Vec::new();
    for side in Side::BOTH {
        let (Some(changed), other_changes) = side.pick(&changes) else {
            continue;
        };
        // A row of the other side may have found its first match, or lost its last.
        let unmatches_others = side.other().is_padded_when_unmatched(join);
        let (own_wanted, changed) = (wanted_of(side), changed.clone());
        if !is_paired(side) {
            branches.push(padded(changed, &[side])?);
            if unmatches_others {
                branches.push(padded(one_row()?, &[])?);
            }
            continue;
        }
        let link =
            (link.as_ref()).ok_or_else(|| Error::internal("a join's sides are not linked"))?;
        let (other, other_needed) = (side.other().of(join), needed(side.other()));
        let equal = side.equalities(&link.on);
        let present = planner.matchable(other, &changed, equal, null_equality(join));
        let present = select(
            present.await?,
            columns(other, &other_needed),
            other,
            &other_needed,
        )?;
        let others = [present].into_iter().chain(other_changes.clone()).collect();
        let others = union(others, other, &other_needed)?;
        let mut pairs = link.pairs(join, side.turn((changed.clone(), others)))?;
        if unmatches_others && !own_wanted.is_empty() {
            pairs = planner.spool(pairs).await?.plan();
            branches.push(padded(pairs.clone(), &[side.other()])?);
        }
        branches.push(padded(pairs, &Side::BOTH)?);
        if side.is_padded_when_unmatched(join) {
            branches.push(padded(changed, &[side])?);
        }
    }
    union(branches, node.plan, wanted)
}

/// Those of a join's conditions that use only known columns. Every pair that matches meets them.
pub(super) struct Link {
    on: Vec<(Expr, Expr)>,
    filters: Vec<Expr>,
}

impl Link {
    /// `None` if too little is left of the conditions to find a row's matches by.
    pub fn new(join: &Join, sides: &[Node]) -> Option<Self> {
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
