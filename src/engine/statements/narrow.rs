//! Prunes a statement's scan of its table by the keys that it is joined to.
//!
//! The optimizer makes one join of `where id in (...)`, `where exists (...)`, `using` and `on`
//! alike. The other side of that join is computed first, and its keys then skip files, row groups
//! and pages, as a batch's keys do.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, JoinType};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder};
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::error::Result;
use crate::exec::Planner;
use crate::scan::{FileSet, FileTable};
use crate::sql::statement::TARGET;

/// A join that keeps no stored row unless its key occurs in `other`.
struct Lookup {
    other: Arc<LogicalPlan>,
    /// Stored columns, with what they must equal.
    keys: Vec<(FieldRef, Expr)>,
}

/// `plan` with its scan of `files` pruned, and the columns by which it is. An index is used only
/// for `indexed`, the model's own key, or a later step would build one for any column.
pub(super) fn narrow<'a>(
    planner: &'a Planner,
    plan: LogicalPlan,
    files: &'a FileSet,
    indexed: &'a [String],
) -> BoxFuture<'a, Result<(LogicalPlan, Vec<String>)>> {
    Box::pin(async move {
        let optimized = planner.state.optimize(&plan)?;
        let (mut found, mut scans) = (None, 0);
        optimized.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::Join(join) if found.is_none() => found = lookup(join),
                LogicalPlan::TableScan(_) if scans_target(node) => scans += 1,
                _ => {}
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        // A correlated subquery may read the table again, and one join cannot speak for both scans.
        let Some(Lookup { other, keys }) = found.filter(|_| scans == 1) else {
            return Ok((plan, Vec::new()));
        };

        let rows = planner.evaluate(other.as_ref().clone()).await?.plan();
        let values = keys
            .iter()
            .map(|(field, value)| value.clone().alias(field.name()));
        let values = LogicalPlanBuilder::new(rows.clone()).project(values)?;
        let stored = keys.iter().map(|(field, _)| Some(field.clone())).collect();
        let (set, _) = planner.keys_of(values.build()?, stored).await?;
        let names = keys.iter().map(|it| it.0.name().clone()).collect_vec();
        let is_indexed = names.iter().sorted().eq(indexed.iter().sorted());
        let table = FileTable::new(Arc::new(files.read_as(files.schema.clone(), is_indexed)));
        let source = provider_as_source(Arc::new(table.near(Arc::new(set)).with_addresses()));

        let narrowed = optimized.transform_up(|node| {
            Ok(Transformed::yes(match node {
                LogicalPlan::TableScan(mut scan) if scan.table_name.table() == TARGET => {
                    scan.source = source.clone();
                    LogicalPlan::TableScan(scan)
                }
                // The same rows that gave the keys, even if they were picked at random.
                LogicalPlan::Join(mut join) if lookup(&join).is_some() => {
                    match scans_target(&join.left) {
                        true => join.right = Arc::new(rows.clone()),
                        false => join.left = Arc::new(rows.clone()),
                    }
                    LogicalPlan::Join(join).recompute_schema()?
                }
                other => other.recompute_schema()?,
            }))
        })?;
        Ok((narrowed.data, names))
    })
}

fn lookup(join: &Join) -> Option<Lookup> {
    use JoinType::{Inner, LeftSemi, RightSemi};
    if !matches!(join.join_type, Inner | LeftSemi | RightSemi) {
        return None;
    }
    let is_left = scans_target(&join.left);
    let (stored, other) = match is_left {
        true => (&join.left, &join.right),
        false => (&join.right, &join.left),
    };
    let keys = join.on.iter().filter_map(|(left, right)| {
        let (own, value) = if is_left {
            (left, right)
        } else {
            (right, left)
        };
        let (field, compared) = (origin(stored, own)?, value.get_type(other.schema()).ok()?);
        let both = |kind: fn(&DataType) -> bool| kind(field.data_type()) && kind(&compared);
        let fits = *field.data_type() == compared
            || both(DataType::is_integer)
            || both(DataType::is_string);
        fits.then(|| (field, value.clone()))
    });
    let keys = keys.unique_by(|it| it.0.name().clone()).collect_vec();
    (!keys.is_empty()).then(|| Lookup {
        other: other.clone(),
        keys,
    })
}

fn scans_target(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::TableScan(scan) => scan.table_name.table() == TARGET,
        other => other.inputs().into_iter().any(scans_target),
    }
}

/// The stored column whose values `value` has, if `plan` only filters and renames the table's rows.
fn origin(plan: &LogicalPlan, value: &Expr) -> Option<FieldRef> {
    let position = match value {
        Expr::Column(column) => plan.schema().maybe_index_of_column(column)?,
        Expr::Alias(alias) => return origin(plan, &alias.expr),
        // Such a cast changes no value: it keeps it, or fails.
        Expr::Cast(widened) => {
            let (from, to) = (
                widened.expr.get_type(plan.schema()),
                value.get_type(plan.schema()),
            );
            let (from, to) = (from.ok()?, to.ok()?);
            let keeps = from.is_integer() && to.is_integer() || from.is_string() && to.is_string();
            return origin(plan, &widened.expr).filter(|_| keeps);
        }
        _ => return None,
    };
    let below = |input: &LogicalPlan| {
        let column = Column::from(input.schema().qualified_field(position));
        origin(input, &Expr::Column(column))
    };
    match plan {
        LogicalPlan::TableScan(scan) if scan.table_name.table() == TARGET => {
            Some(plan.schema().fields()[position].clone())
        }
        LogicalPlan::Projection(node) => origin(&node.input, &node.expr[position]),
        LogicalPlan::SubqueryAlias(node) => below(&node.input),
        LogicalPlan::Filter(node) => below(&node.input),
        _ => None,
    }
}
