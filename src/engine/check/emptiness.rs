//! Shows that a query that had no rows still has none, which takes less than its exact changes.
//!
//! | The query keeps | It is enough that |
//! |---|---|
//! | Rows that meet a condition | No added row meets it |
//! | Keys that repeat | No added row's key repeats |
//! | Rows with no match | The keys that one side gained and the other lost still have a match, or no row |
//!
//! An input's added rows may include some that it has lost again. Those can only make a proof fail.

use std::iter::successors;
use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{
    Aggregate, Expr, FetchType, Join, LogicalPlan, LogicalPlanBuilder, Projection, SkipType,
    TableScan, ident,
};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::duplicates::repeating_groups;
use super::inputs::{InputChanges, has_unknown_losses};
use super::plans::{columns, is_nothing, is_plain_key, maps_each_row, nothing, replaced};
use crate::error::Result;
use crate::exec::select;
use crate::ivm::DeltaPlanner;
use crate::strategy::may_repeat;

/// Looking a key up costs about ten times as much as a full check spends on a row.
const MOST_LOOKED_UP: f64 = 0.1;

pub(super) struct Proof<'a> {
    pub ivm: &'a DeltaPlanner,
    pub changes: &'a InputChanges,
}

#[derive(Clone, Copy, PartialEq)]
enum Rows {
    Added,
    Retired,
}

impl Proof<'_> {
    /// True only if the prepared `query`, which had no rows before the changes, has none now.
    pub fn stays_empty<'b>(&'b self, query: &'b LogicalPlan) -> BoxFuture<'b, Result<bool>> {
        Box::pin(async move {
            let mut parts = vec![query];
            while let Some(part) = parts.pop() {
                if is_empty_with_its_inputs(part) {
                    parts.extend(part.inputs());
                } else if self.changes.reach(part) && !self.part_stays_empty(part).await? {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    async fn part_stays_empty(&self, plan: &LogicalPlan) -> Result<bool> {
        if let Some(groups) = repeating_groups(plan) {
            return self.stays_unique(plan, groups).await;
        }
        let chain = successors(Some(plan), |node| {
            let inputs = node.inputs().into_iter();
            inputs.exactly_one().ok().filter(|_| maps_each_row(node))
        });
        let suspects = match chain.last() {
            Some(node @ LogicalPlan::Join(join)) => match self.unmatched(node, join).await? {
                Some(rows) if !is_nothing(&rows) => Some(replaced(plan.clone(), node, &rows)?),
                other => other,
            },
            _ if self.changes.exceed(plan, 1.0) => None,
            _ => self.changed(plan, Rows::Added)?,
        };
        match suspects {
            Some(rows) if is_nothing(&rows) => Ok(true),
            Some(rows) => {
                let first = LogicalPlanBuilder::new(rows).limit(0, Some(1))?;
                Ok(self.ivm.planner.count(first).await? == 0)
            }
            None => Ok(false),
        }
    }

    /// Whether `groups`, of which none had several rows, still has no such group.
    async fn stays_unique(&self, plan: &LogicalPlan, groups: &Aggregate) -> Result<bool> {
        let key = (groups.group_expr.iter().cloned().map(Expr::unalias)).collect_vec();
        let Some(added) = self.changed(&groups.input, Rows::Added)? else {
            return Ok(false);
        };
        if is_nothing(&added) {
            return Ok(true);
        }
        if !is_plain_key(&key, &groups.input) || self.changes.exceed(plan, MOST_LOOKED_UP) {
            return Ok(false);
        }
        let keys = self.ivm.keys(added, &key).await?;
        if keys.count() == 0 {
            return Ok(true);
        }
        let rows = self.ivm.rows_with(&groups.input, &keys, key.clone());
        let found = select(rows.await?, key)?;
        Ok(!may_repeat(&self.ivm.planner.state, found.plan()).await?)
    }

    /// At least the rows that `plan`, which is `join`, has gained. `None` unless it is an anti join.
    async fn unmatched(&self, plan: &LogicalPlan, join: &Join) -> Result<Option<LogicalPlan>> {
        let (left_key, right_key): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
        let ((child, child_key), (parent, parent_key)) = match join.join_type {
            JoinType::LeftAnti => ((&join.left, left_key), (&join.right, right_key)),
            JoinType::RightAnti => ((&join.right, right_key), (&join.left, left_key)),
            _ => return Ok(None),
        };
        if join.filter.is_some()
            || join.null_aware
            || !is_plain_key(&child_key, child)
            || !is_plain_key(&parent_key, parent)
        {
            return Ok(None);
        }
        let added = self.changed(child, Rows::Added)?;
        let Some((added, retired)) = added.zip(self.changed(parent, Rows::Retired)?) else {
            return Ok(None);
        };
        let mut doubtful: Option<LogicalPlanBuilder> = None;
        for (rows, key) in [(added, &child_key), (retired, &parent_key)] {
            if !is_nothing(&rows) {
                let keys = select(rows, key.clone())?;
                doubtful = Some(match doubtful {
                    Some(others) => others.union(keys.build()?)?,
                    None => keys,
                });
            }
        }
        let Some(doubtful) = doubtful else {
            return Ok(Some(nothing(plan)));
        };
        if self.changes.exceed(plan, MOST_LOOKED_UP) {
            return Ok(None);
        }
        let (mut doubtful, mut matches) = (doubtful.build()?, parent.as_ref().clone());
        if !self.changes.weighs_cost || self.changes.input_bytes(parent) > self.ivm.small_bytes() {
            let keys = self.ivm.keys(doubtful.clone(), &columns(&doubtful)).await?;
            if keys.count() == 0 {
                return Ok(Some(nothing(plan)));
            }
            let found = self.ivm.rows_with(parent, &keys, parent_key.clone());
            (doubtful, matches) = (keys.plan(), found.await?);
        }
        let key = columns(&doubtful);
        let missing = LogicalPlan::Join(Join::try_new(
            Arc::new(doubtful),
            Arc::new(matches),
            key.iter().cloned().zip(parent_key).collect(),
            None,
            JoinType::LeftAnti,
            join.join_constraint,
            join.null_equality,
            false,
        )?);
        let missing = self.ivm.keys(missing, &key).await?;
        Ok(Some(match missing.count() {
            0 => nothing(plan),
            _ => self.ivm.rows_with(child, &missing, child_key).await?,
        }))
    }

    /// At least the rows that `plan` has gained, or lost. `None` if they are not known.
    fn changed(&self, plan: &LogicalPlan, which: Rows) -> Result<Option<LogicalPlan>> {
        let (mut is_known, mut has_rows) = (true, false);
        let changed = plan.clone().transform_down(|node| {
            let difference = match &node {
                LogicalPlan::TableScan(scan) if scan.fetch.is_none() => {
                    (self.changes.differences.get(&scan.table_name)).map(|found| (scan, found))
                }
                _ => None,
            };
            let rows = match difference {
                Some((scan, found)) => {
                    is_known &= which == Rows::Added || !has_unknown_losses(found);
                    let rows = match which {
                        Rows::Added => &found.added,
                        Rows::Retired => &found.retired,
                    };
                    rows.as_ref().map(|it| as_scanned(it, scan)).transpose()?
                }
                None if !self.changes.reach(&node) => None,
                None if maps_each_row(&node) => return Ok(Transformed::no(node)),
                None => {
                    is_known = false;
                    None
                }
            };
            has_rows |= rows.is_some();
            let rows = rows.unwrap_or_else(|| nothing(&node));
            Ok(Transformed::new(rows, true, TreeNodeRecursion::Jump))
        })?;
        Ok(is_known.then(|| match has_rows {
            true => changed.data,
            false => nothing(plan),
        }))
    }
}

/// Whether `plan` has rows exactly if one of its inputs has.
fn is_empty_with_its_inputs(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    match plan {
        Projection(_) | SubqueryAlias(_) | Union(_) | Distinct(_) | Window(_) => true,
        Sort(sort) => sort.fetch != Some(0),
        Limit(limit) => {
            matches!(limit.get_skip_type(), Ok(SkipType::Literal(0)))
                && matches!(limit.get_fetch_type(), Ok(FetchType::Literal(rows)) if rows != Some(0))
        }
        Aggregate(groups) => {
            let is_set = |key: &Expr| matches!(key, Expr::GroupingSet(_));
            !groups.group_expr.is_empty() && !groups.group_expr.iter().any(is_set)
        }
        _ => false,
    }
}

/// `rows`, which have all the columns of an input, with those of its `scan`.
fn as_scanned(rows: &LogicalPlan, scan: &TableScan) -> datafusion::error::Result<LogicalPlan> {
    let columns = (scan.projected_schema.iter())
        .map(|(table, field)| ident(field.name()).alias_qualified(table.cloned(), field.name()));
    Projection::try_new(columns.collect(), Arc::new(rows.clone())).map(LogicalPlan::Projection)
}
