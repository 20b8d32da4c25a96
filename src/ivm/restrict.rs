//! Narrows a plan to the rows that have certain keys, by passing the keys down to its scans.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan, TableScan};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::joins::Side;
use super::keys::Part;
use super::plans::{columns, is_of, with_inputs};
use super::tree::{carried, group_key, group_keys, keeps_columns, partition_keys};
use super::{DeltaPlanner, Keys};
use crate::error::Result;
use crate::exec::{join_null_safe, scans};
use crate::prune::has_bounds;
use crate::scan::FileTable;
use crate::sql::lineage::replace_columns;

/// Some of a plan's rows, with all those that have the keys.
struct Cut {
    rows: LogicalPlan,
    /// Whether there are no others.
    is_exact: bool,
}

impl DeltaPlanner {
    /// The rows of `plan` in which `values` are one of `keys`. NULL is a value like any other.
    pub async fn rows_with(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        values: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        self.exactly(plan, keys, keys.parts(values)).await
    }

    /// Some rows of `plan`, with all that could match one of `rows`. Each pair has a value of `rows` first.
    pub(super) async fn matchable(
        &self,
        plan: &LogicalPlan,
        rows: &LogicalPlan,
        mut equal: Vec<(Expr, Expr)>,
    ) -> Result<LogicalPlan> {
        equal.retain(|(_, value)| is_plain(plan, value));
        if equal.is_empty() || !self.is_large(plan) {
            return Ok(plan.clone());
        }
        let (own, values): (Vec<_>, _) = equal.into_iter().unzip();
        let keys = self.keys(rows.clone(), &own).await?;
        Ok(self.cut(plan, &keys, keys.parts(values)).await?.rows)
    }

    /// `plan`, which is `join`, between `rows` on one `side` and as few of `others` as they need.
    pub(super) async fn join_from(
        &self,
        plan: &LogicalPlan,
        join: &Join,
        side: Side,
        mut rows: LogicalPlan,
        mut others: LogicalPlan,
    ) -> Result<LogicalPlan> {
        if !join.on.is_empty() && self.is_large(&others) {
            rows = self.planner.evaluate(rows).await?.plan();
            others = self
                .matchable(&others, &rows, side.equalities(&join.on))
                .await?;
        }
        with_inputs(plan, <[_; 2]>::from(side.turn((rows, others))))
    }

    fn is_large(&self, plan: &LogicalPlan) -> bool {
        scans(plan)
            .iter()
            .filter_map(file_table)
            .map(|table| table.bytes())
            .sum::<u64>()
            > self.small_bytes
    }

    async fn exactly(
        &self,
        plan: &LogicalPlan,
        keys: &Keys,
        parts: Vec<Part>,
    ) -> Result<LogicalPlan> {
        match self.cut(plan, keys, parts.clone()).await? {
            Cut {
                rows,
                is_exact: true,
            } => Ok(rows),
            Cut { rows, .. } => join_null_safe(keys.plan(), JoinType::RightSemi, rows, parts),
        }
    }

    fn cut<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: Vec<Part>,
    ) -> BoxFuture<'a, Result<Cut>> {
        Box::pin(async move {
            let whole = || Cut {
                rows: plan.clone(),
                is_exact: parts.is_empty(),
            };
            // The parts in terms of an input, where `value` gives each column that can be.
            let lowered = |value: &dyn Fn(usize) -> Option<Expr>| -> Vec<Part> {
                let of = |column: &_| {
                    Some(value(plan.schema().maybe_index_of_column(column)?)?.unalias())
                };
                let parts = parts
                    .iter()
                    .filter(|(_, own)| own.column_refs().into_iter().all(|it| of(it).is_some()));
                parts
                    .map(|(key, own)| (key.clone(), replace_columns(own, of)))
                    .collect()
            };
            let same = |input: &LogicalPlan| lowered(&|at| columns(input, &[at]).pop());
            let (below, takes_groups) = match plan {
                _ if parts.is_empty() => return Ok(whole()),
                LogicalPlan::TableScan(scan) => return self.cut_scan(scan, keys, &parts).await,
                LogicalPlan::Join(join) => return self.cut_join(plan, join, keys, &parts).await,
                LogicalPlan::Projection(node) => {
                    (vec![lowered(&|at| node.expr.get(at).cloned())], false)
                }
                LogicalPlan::Unnest(node) => (
                    vec![lowered(&|at| {
                        columns(&node.input, &[carried(node, at)?]).pop()
                    })],
                    false,
                ),
                LogicalPlan::Union(node) => {
                    (node.inputs.iter().map(|input| same(input)).collect(), false)
                }
                // A total over all rows is there even if they are not.
                LogicalPlan::Aggregate(node) if group_keys(node).is_empty() => return Ok(whole()),
                LogicalPlan::Aggregate(node) => {
                    (vec![lowered(&|at| group_key(node, at).cloned())], true)
                }
                LogicalPlan::Window(node) => {
                    let shared = partition_keys(node);
                    let is_shared = |value: &Expr| {
                        shared.contains(value)
                            || value
                                .column_refs()
                                .into_iter()
                                .all(|it| shared.contains(&Expr::Column(it.clone())))
                    };
                    (
                        vec![
                            parts
                                .iter()
                                .filter(|(_, value)| is_shared(value))
                                .cloned()
                                .collect(),
                        ],
                        true,
                    )
                }
                _ if keeps_columns(plan) => (vec![same(plan.inputs()[0])], false),
                _ => return Ok(whole()),
            };
            let (mut inputs, mut is_exact) = (Vec::new(), true);
            for (input, mut below) in plan.inputs().into_iter().zip(below) {
                // A join's key cannot hold a subquery.
                below.retain(|(_, value)| !has_subquery(value));
                is_exact &= below.len() == parts.len();
                // Part of a group would give a wrong row.
                inputs.push(if takes_groups {
                    self.exactly(input, keys, below).await?
                } else {
                    let cut = self.cut(input, keys, below).await?;
                    is_exact &= cut.is_exact;
                    cut.rows
                });
            }
            Ok(Cut {
                rows: with_inputs(plan, inputs)?,
                is_exact,
            })
        })
    }

    async fn cut_scan(&self, scan: &TableScan, keys: &Keys, parts: &[Part]) -> Result<Cut> {
        let mut scan = scan.clone();
        if let Some(table) = file_table(&scan).filter(|_| scan.fetch.is_none())
            && let Some(set) = self.key_set(keys, parts, &scan.source.schema()).await?
        {
            scan.source = provider_as_source(Arc::new(table.near(Arc::new(set))));
        }
        Ok(Cut {
            rows: LogicalPlan::TableScan(scan),
            is_exact: false,
        })
    }

    fn cut_join<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        join: &'a Join,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Cut>> {
        Box::pin(async move {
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
                    _ => self.keys(keys.plan(), &own).await?.count() + 1,
                };
                first = std::cmp::max_by_key((side, count), first, |it| it.1);
            }
            let (side, has_first) = (first.0, first.1 > 0);
            let rows = self.exactly(side.of(join), keys, parts_of(side)).await?;
            let others = self
                .exactly(side.other().of(join), keys, parts_of(side.other()))
                .await?;
            Ok(Cut {
                is_exact: first.1 == usize::MAX,
                rows: match has_first {
                    true => self.join_from(plan, join, side, rows, others).await?,
                    false => with_inputs(plan, [rows, others])?,
                },
            })
        })
    }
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

/// Whether two values of `value` that are equal in a join are the same key to us.
fn is_plain(plan: &LogicalPlan, value: &Expr) -> bool {
    value
        .get_type(plan.schema())
        .is_ok_and(|found| has_bounds(&found))
        && !has_subquery(value)
}

fn has_subquery(value: &Expr) -> bool {
    use datafusion::common::tree_node::TreeNode;
    let found = value.exists(|part| {
        Ok(matches!(
            part,
            Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_)
        ))
    });
    found.unwrap_or(true)
}

fn file_table(scan: &TableScan) -> Option<FileTable> {
    source_as_provider(&scan.source)
        .ok()?
        .downcast_ref()
        .cloned()
}
