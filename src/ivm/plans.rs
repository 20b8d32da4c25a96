//! Small steps on plans, which keep the names that the query's own expressions use.

use std::sync::Arc;

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, Projection, Union, lit};
use itertools::Itertools;

use crate::error::Result;

/// The columns of `plan` at these positions.
pub(super) fn columns(plan: &LogicalPlan, positions: &[usize]) -> Vec<Expr> {
    positions
        .iter()
        .map(|&at| Expr::from(plan.schema().qualified_field(at)))
        .collect()
}

pub(super) fn all_positions(plan: &LogicalPlan) -> Vec<usize> {
    (0..plan.schema().fields().len()).collect()
}

/// The positions in `plan` of the columns that `exprs` use, in order. Those that it lacks are left out.
pub(super) fn positions<'a>(
    plan: &LogicalPlan,
    exprs: impl IntoIterator<Item = &'a Expr>,
) -> Vec<usize> {
    let used = exprs.into_iter().flat_map(Expr::column_refs);
    used.filter_map(|it| plan.schema().maybe_index_of_column(it))
        .sorted()
        .dedup()
        .collect()
}

/// Whether `expr` uses some column, and only columns of `plan`.
pub(super) fn is_of(plan: &LogicalPlan, expr: &Expr) -> bool {
    let used = expr.column_refs();
    !used.is_empty() && used.iter().all(|it| plan.schema().has_column(it))
}

pub(super) fn merged(a: &[usize], b: &[usize]) -> Vec<usize> {
    a.iter().chain(b).copied().sorted().dedup().collect()
}

pub(super) fn project(rows: LogicalPlan, values: Vec<Expr>) -> Result<LogicalPlan> {
    let projection = Projection::try_new(values, Arc::new(rows))?;
    Ok(LogicalPlan::Projection(projection))
}

/// `values` of `rows`, under the names of the columns `wanted` of `like`.
pub(super) fn select(
    rows: LogicalPlan,
    values: Vec<Expr>,
    like: &LogicalPlan,
    wanted: &[usize],
) -> Result<LogicalPlan> {
    project(rows, named(values, like, wanted).collect())
}

/// Each of `values` under the name of the next of the columns `wanted` of `like`.
pub(super) fn named(
    values: Vec<Expr>,
    like: &LogicalPlan,
    wanted: &[usize],
) -> impl Iterator<Item = Expr> + use<> {
    let named = values.into_iter().zip(wanted).map(|(value, &at)| {
        let (qualifier, field) = like.schema().qualified_field(at);
        match value == Expr::from((qualifier, field)) {
            true => value,
            false => (value.unalias()).alias_qualified(qualifier.cloned(), field.name()),
        }
    });
    named.collect_vec().into_iter()
}

/// The columns of `rows`, in order, under the names of the columns `wanted` of `like`.
pub(super) fn renamed(
    rows: LogicalPlan,
    like: &LogicalPlan,
    wanted: &[usize],
) -> Result<LogicalPlan> {
    let values = columns(&rows, &all_positions(&rows));
    select(rows, values, like, wanted)
}

/// The rows of all `branches`, of which there is at least one, named as in [`renamed`].
pub(super) fn union(
    branches: Vec<LogicalPlan>,
    like: &LogicalPlan,
    wanted: &[usize],
) -> Result<LogicalPlan> {
    let branches = match <[_; 1]>::try_from(branches) {
        Ok([only]) => return renamed(only, like, wanted),
        Err(branches) => branches,
    };
    // A union drops qualifiers, after which names could repeat.
    let numbered = branches.into_iter().map(|rows| {
        let values = crate::exec::numbered(columns(&rows, &all_positions(&rows)));
        project(rows, values).map(Arc::new)
    });
    let all = Union::try_new_with_loose_types(numbered.collect::<Result<_>>()?)?;
    renamed(LogicalPlan::Union(all), like, wanted)
}

/// The rows of all `branches`, of which there is at least one, under the first one's names.
pub(super) fn stacked(branches: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    let like = branches[0].clone();
    union(branches, &like, &all_positions(&like))
}

pub(super) fn null_like(plan: &LogicalPlan, column: usize) -> Result<Expr> {
    Ok(lit(ScalarValue::try_new_null(
        plan.schema().field(column).data_type(),
    )?))
}

pub(super) fn one_row() -> Result<LogicalPlan> {
    Ok(LogicalPlanBuilder::empty(true).build()?)
}

/// `plan` over other inputs, which have the same columns as its own.
pub(super) fn with_inputs(
    plan: &LogicalPlan,
    inputs: impl IntoIterator<Item = LogicalPlan>,
) -> Result<LogicalPlan> {
    let mut inputs = inputs.into_iter();
    let plan = plan
        .clone()
        .map_children(|own| Ok(Transformed::yes(inputs.next().unwrap_or(own))))?;
    Ok(plan.data.recompute_schema()?)
}
