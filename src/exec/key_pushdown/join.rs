//! Finds the join by whose keys a scan can be pruned.
//!
//! The optimizer makes one join of `where id in (...)`, `where exists (...)`, `using` and `on`
//! alike, so this looks at the optimized plan.

use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::{JoinKey, is_same_kind};
use crate::error::Result;
use crate::exec::Planner;
use crate::scan::FileTable;

impl Planner {
    /// `plan` with its scan named `scan` pruned by the keys that it is joined to, and the names of
    /// the key's columns. The scan reads `table`.
    pub(crate) fn push_down_join_keys<'a>(
        &'a self,
        plan: LogicalPlan,
        scan: &'a str,
        table: FileTable,
    ) -> BoxFuture<'a, Result<(LogicalPlan, Vec<String>)>> {
        Box::pin(async move {
            let plan = crate::exec::share(&self.state, &plan).await;
            let (optimized, probe) = (self.state.optimize(&plan)?, Probe(scan));
            let (mut found, mut scans) = (None, 0);
            optimized.apply_with_subqueries(|node| {
                match node {
                    LogicalPlan::Join(join) if found.is_none() => found = probe.build_side(join),
                    LogicalPlan::TableScan(_) if probe.is_in(node) => scans += 1,
                    _ => {}
                }
                Ok(TreeNodeRecursion::Continue)
            })?;
            // A correlated subquery may read the table again, and one join's keys do not hold for both scans.
            let Some((build, on)) = found.filter(|_| scans == 1) else {
                return Ok((plan, Vec::new()));
            };

            let rows = self.evaluate(build).await?.plan();
            let names = on.iter().map(|key| key.column.name().clone());
            let names = names.unique().collect_vec();
            let table = self.push_down_keys(rows.clone(), on, table).await?;
            let source = provider_as_source(Arc::new(table));
            let pruned = optimized.transform_up(|node| {
                Ok(Transformed::yes(match node {
                    LogicalPlan::TableScan(mut node) if node.table_name.table() == scan => {
                        node.source = source.clone();
                        LogicalPlan::TableScan(node)
                    }
                    // The join reads the rows that gave the keys, in case they were picked at random.
                    LogicalPlan::Join(mut join) if probe.build_side(&join).is_some() => {
                        match probe.is_in(&join.left) {
                            true => join.right = Arc::new(rows.clone()),
                            false => join.left = Arc::new(rows.clone()),
                        }
                        LogicalPlan::Join(join).recompute_schema()?
                    }
                    other => other.recompute_schema()?,
                }))
            })?;
            Ok((pruned.data, names))
        })
    }
}

/// The name of the scan to prune.
#[derive(Clone, Copy)]
struct Probe<'a>(&'a str);

impl Probe<'_> {
    /// The other side of `join` and its keys, if the join drops each scanned row that matches none.
    fn build_side(self, join: &Join) -> Option<(LogicalPlan, Vec<JoinKey>)> {
        use JoinType::{Inner, LeftSemi, RightSemi};
        if !matches!(join.join_type, Inner | LeftSemi | RightSemi) {
            return None;
        }
        let is_left = self.is_in(&join.left);
        let (probe, build) = match is_left {
            true => (&join.left, &join.right),
            false => (&join.right, &join.left),
        };
        let on = join.on.iter().filter_map(|(left, right)| {
            let (own, value) = match is_left {
                true => (left, right),
                false => (right, left),
            };
            let column = self.column(probe, own)?;
            is_same_kind(column.data_type(), &value.get_type(build.schema()).ok()?)
                .then(|| JoinKey::equal(value.clone(), column))
        });
        let on = on.collect_vec();
        (!on.is_empty()).then(|| (build.as_ref().clone(), on))
    }

    fn is_in(self, plan: &LogicalPlan) -> bool {
        match plan {
            LogicalPlan::TableScan(scan) => scan.table_name.table() == self.0,
            other => other.inputs().into_iter().any(|input| self.is_in(input)),
        }
    }

    /// The scanned column that `value` is a copy of, if `plan` only filters and renames the scan's rows.
    fn column(self, plan: &LogicalPlan, value: &Expr) -> Option<FieldRef> {
        let position = match value {
            Expr::Column(column) => plan.schema().maybe_index_of_column(column)?,
            Expr::Alias(alias) => return self.column(plan, &alias.expr),
            Expr::Cast(cast) => {
                let from = cast.expr.get_type(plan.schema()).ok()?;
                let keeps_values = is_same_kind(&from, cast.field.data_type());
                return self.column(plan, &cast.expr).filter(|_| keeps_values);
            }
            _ => return None,
        };
        let below = |input: &LogicalPlan| {
            let column = Column::from(input.schema().qualified_field(position));
            self.column(input, &Expr::Column(column))
        };
        match plan {
            LogicalPlan::TableScan(_) if self.is_in(plan) => {
                Some(plan.schema().fields()[position].clone())
            }
            LogicalPlan::Projection(node) => self.column(&node.input, &node.expr[position]),
            LogicalPlan::SubqueryAlias(node) => below(&node.input),
            LogicalPlan::Filter(node) => below(&node.input),
            _ => None,
        }
    }
}
