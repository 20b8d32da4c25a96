//! The values that a node's changed rows have in some of its known columns.
//!
//! Each step may give too many, which costs time, and never too few. A node's earlier rows all lie
//! among its present ones and its changed ones, so those two stand in for them in a join.

use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, ident};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::joins::{Link, Side};
use super::plans::{columns, merged, null_like, one_row, positions, renamed, select, union};
use super::tree::{Node, Windows, carried, group_key};
use super::{Changed, DeltaPlanner};
use crate::error::{Error, Result};

impl DeltaPlanner {
    /// For each row that `node` has gained or lost, a row with the same values in the known columns `wanted`.
    pub(super) fn reach<'a>(
        &'a self,
        node: &'a Node<'a>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            let plan = node.plan;
            let values: Vec<Expr> = match (plan, node.change) {
                _ if wanted.is_empty() => return one_row(),
                (_, Some(change)) => return change.as_scan(plan, wanted),
                (LogicalPlan::Join(join), _) => return self.reach_join(node, join, wanted).await,
                (LogicalPlan::Union(_), _) => {
                    let mut branches = Vec::new();
                    for input in node.inputs.iter().filter(|it| it.is_changed) {
                        branches.push(self.reach(input, wanted).await?);
                    }
                    return union(branches, plan, wanted);
                }
                (LogicalPlan::Window(window), _) if node.windows == Windows::ByRow => {
                    let (input, keys) = (&node.inputs[0], node.known_partition_keys(window));
                    let needed = merged(wanted, &positions(input.plan, &keys));
                    let changed = self
                        .planner
                        .evaluate(self.reach(input, &needed).await?)
                        .await?
                        .plan();
                    let partitions = self.keys(changed.clone(), &keys).await?;
                    let neighbours = self.rows_with(input.plan, &partitions, keys).await?;
                    let own = |rows| select(rows, columns(plan, wanted), plan, wanted);
                    return union(vec![own(changed)?, own(neighbours)?], plan, wanted);
                }
                (LogicalPlan::Projection(own), _) => {
                    wanted.iter().map(|&at| own.expr[at].clone()).collect()
                }
                (LogicalPlan::Aggregate(own), _) => wanted
                    .iter()
                    .filter_map(|&at| group_key(own, at).cloned())
                    .collect(),
                (LogicalPlan::Unnest(own), _) => columns(
                    &own.input,
                    &wanted
                        .iter()
                        .filter_map(|&at| carried(own, at))
                        .collect_vec(),
                ),
                _ => columns(node.inputs[0].plan, wanted),
            };
            let input = &node.inputs[0];
            let terms = match plan {
                LogicalPlan::Filter(filter) => split_conjunction(&filter.predicate),
                _ => Vec::new(),
            };
            let condition =
                conjunction(terms.into_iter().filter(|term| input.knows(term)).cloned());
            let needed = positions(input.plan, values.iter().chain(&condition));
            let mut rows = LogicalPlanBuilder::new(self.reach(input, &needed).await?);
            if let Some(condition) = condition {
                rows = rows.filter(condition)?;
            }
            select(rows.build()?, values, plan, wanted)
        })
    }

    fn reach_join<'a>(
        &'a self,
        node: &'a Node<'a>,
        join: &'a Join,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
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
            let mut branches = Vec::new();
            for side in Side::BOTH {
                let (own, other) = side.pick(&node.inputs);
                if !own.is_changed {
                    continue;
                }
                let (own_wanted, other_wanted) = (wanted_of(side), wanted_of(side.other()));
                // A row of the other side may have found its first match, or lost its last.
                let unmatches_others = side.other().is_padded_when_unmatched(join);
                if other_wanted.is_empty() {
                    branches.push(padded(self.reach(own, &own_wanted).await?, &[side])?);
                    branches.extend(
                        unmatches_others
                            .then(|| padded(one_row()?, &[]))
                            .transpose()?,
                    );
                    continue;
                }
                let unlinked = || Error::internal("a join's sides are not linked");
                let link = Link::new(join, &node.inputs).ok_or_else(unlinked)?;
                let own_needed = merged(&own_wanted, &link.columns_of(own.plan));
                let other_needed = merged(&other_wanted, &link.columns_of(other.plan));
                let changed =
                    LogicalPlanBuilder::new(self.reach(own, &own_needed).await?).distinct()?;
                let changed = self.planner.evaluate(changed.build()?).await?.plan();
                let present = self
                    .matchable(other.plan, &changed, side.equalities(&link.on))
                    .await?;
                let mut others = vec![select(
                    present,
                    columns(other.plan, &other_needed),
                    other.plan,
                    &other_needed,
                )?];
                if other.is_changed {
                    others.push(self.reach(other, &other_needed).await?);
                }
                let others = union(others, other.plan, &other_needed)?;
                let mut pairs = link.pairs(join, side.turn((changed.clone(), others)))?;
                if unmatches_others && !own_wanted.is_empty() {
                    pairs = self.planner.evaluate(pairs).await?.plan();
                    branches.push(padded(pairs.clone(), &[side.other()])?);
                }
                branches.push(padded(pairs, &Side::BOTH)?);
                if side.is_padded_when_unmatched(join) {
                    branches.push(padded(changed, &[side])?);
                }
            }
            union(branches, node.plan, wanted)
        })
    }
}

impl Changed {
    /// The changed rows, as the columns `wanted` of `scan`. The filter above it still tests what was pushed into it.
    pub(super) fn as_scan(&self, scan: &LogicalPlan, wanted: &[usize]) -> Result<LogicalPlan> {
        let names = wanted
            .iter()
            .map(|&at| ident(scan.schema().field(at).name()));
        renamed(
            LogicalPlanBuilder::new(self.rows.clone())
                .project(names)?
                .build()?,
            scan,
            wanted,
        )
    }
}
