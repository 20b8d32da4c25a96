//! Helpers for building and inspecting logical plans.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, JoinConstraint, JoinType, NullEquality};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, TableScan};
use indexmap::IndexMap;
use itertools::Itertools;

use crate::delta::find_field;
use crate::error::{Error, Result};
use crate::sql::Materialized;

pub(crate) fn filter(rows: LogicalPlan, condition: Expr) -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::new(rows).filter(condition)?.build()?)
}

/// A projection whose columns need no names, and may repeat.
pub(crate) fn select(rows: LogicalPlan, columns: Vec<Expr>) -> Result<LogicalPlanBuilder> {
    Ok(LogicalPlanBuilder::new(rows).project(numbered(columns))?)
}

pub(crate) fn numbered(columns: Vec<Expr>) -> Vec<Expr> {
    columns
        .into_iter()
        .enumerate()
        .map(|(position, column)| column.alias(format!("__accrete_{position}")))
        .collect()
}

/// A name without the quotes of any adapter.
pub(crate) fn unquoted(name: &str) -> &str {
    let name = name.trim();
    let inside = |quote| name.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('`')).unwrap_or(name)
}

/// The position of the column that a setting names.
pub(crate) fn column_position(setting: &str, name: &str, schema: &DFSchema) -> Result<usize> {
    let found = find_field(schema.fields(), unquoted(name)).map(|(position, _)| position);
    found.ok_or_else(|| {
        let columns = schema.fields().iter().map(|field| field.name()).join(", ");
        Error::Config(format!(
            "{setting} names \"{name}\", which is not one of the model's columns: {columns}"
        ))
    })
}

/// An equijoin in which NULL matches NULL.
pub(crate) fn join_null_safe(
    left: LogicalPlan,
    kind: JoinType,
    right: LogicalPlan,
    on: Vec<(Expr, Expr)>,
) -> Result<LogicalPlan> {
    let join = Join::try_new(
        Arc::new(left),
        Arc::new(right),
        on,
        None,
        kind,
        JoinConstraint::On,
        NullEquality::NullEqualsNull,
        false,
    )?;
    Ok(LogicalPlan::Join(join))
}

/// Every scan of a table in `plan`, with those in its subqueries and in the plans that it materializes.
pub(crate) fn scans(plan: &LogicalPlan) -> Vec<TableScan> {
    let mut scans = IndexMap::new();
    Materialized::visit(plan, &mut |node| {
        if let LogicalPlan::TableScan(scan) = node {
            scans
                .entry(scan.table_name.clone())
                .or_insert_with(|| scan.clone());
        }
    });
    scans.into_values().collect()
}

pub(crate) fn has_subquery(expr: &Expr) -> bool {
    use Expr::{Exists, InSubquery, ScalarSubquery, SetComparison};
    let found = expr.exists(|part| {
        Ok(matches!(
            part,
            Exists(_) | InSubquery(_) | ScalarSubquery(_) | SetComparison(_)
        ))
    });
    found.unwrap_or(true)
}

/// A user's `expr` over the columns of `schema`, whose names match in any case. An error names `setting`.
pub(crate) fn bind_columns(setting: &str, expr: &Expr, schema: &DFSchema) -> Result<Expr> {
    let bound = expr.clone().unalias().transform(|part| {
        let Expr::Column(column) = &part else {
            return Ok(Transformed::no(part));
        };
        let position = column_position(setting, &column.name, schema)?;
        Ok(Transformed::yes(schema.qualified_field(position).into()))
    });
    Ok(bound?.data)
}
