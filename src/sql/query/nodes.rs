//! Plan nodes, built directly. `LogicalPlanBuilder` would search the whole plan for each column.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, NullEquality, Result, TableReference, UnnestOptions};
use datafusion::functions_window::row_number::row_number_udwf;
use datafusion::logical_expr::expr::WindowFunction;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    Aggregate, EmptyRelation, Expr, Filter, Join, JoinConstraint, JoinType, LogicalPlan,
    Projection, SortExpr, SubqueryAlias, Union, Unnest, Window, WindowFrame,
};

use crate::sql::functions::Typed;
use crate::sql::functions::cast::convert;
use crate::sql::functions::compare::sort_key;
use crate::sql::workarounds::opaque;

pub(super) fn one_row() -> LogicalPlan {
    LogicalPlan::EmptyRelation(EmptyRelation {
        produce_one_row: true,
        schema: Arc::new(DFSchema::empty()),
    })
}

pub(super) fn is_one_row(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::EmptyRelation(empty)
        if empty.produce_one_row && empty.schema.fields().is_empty())
}

/// The column of this name, letter for letter, that has no qualifier.
pub(in crate::sql) fn column(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

pub(in crate::sql) fn columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().iter().map(Expr::from).collect()
}

pub(in crate::sql) fn typed_columns(plan: &LogicalPlan) -> Vec<Typed> {
    let columns = plan
        .schema()
        .iter()
        .map(|column| Typed::of(Expr::from(column), column.1.data_type().clone()));
    columns.collect()
}

/// Whether `expr` uses no columns but those of `schema`.
pub(in crate::sql) fn is_over(expr: &Expr, schema: &DFSchema) -> bool {
    !expr.contains_outer() && expr.column_refs().iter().all(|it| schema.has_column(it))
}

pub(super) fn names(plan: &LogicalPlan) -> Vec<String> {
    let fields = plan.schema().fields().iter();
    fields.map(|field| field.name().clone()).collect()
}

/// `expr` under `name`, with an alias only if it needs one.
pub(super) fn named(expr: Expr, name: &str) -> Expr {
    match expr {
        Expr::Column(column) if column.name == name => Expr::Column(column),
        other => other.alias(name),
    }
}

pub(in crate::sql) fn project(input: LogicalPlan, exprs: Vec<Expr>) -> Result<LogicalPlan> {
    Projection::try_new(exprs, Arc::new(input)).map(LogicalPlan::Projection)
}

/// The columns of `input`, and then `more`.
pub(in crate::sql) fn extend(input: LogicalPlan, more: Vec<Expr>) -> Result<LogicalPlan> {
    if more.is_empty() {
        return Ok(input);
    }
    let mut exprs = columns(&input);
    exprs.extend(more);
    project(input, exprs)
}

/// Gives the plan's first columns these names and types, and drops the rest.
pub(super) fn reshape(plan: LogicalPlan, wanted: Vec<(String, DataType)>) -> Result<LogicalPlan> {
    let fields = plan.schema().fields();
    let mut pairs = fields.iter().zip(&wanted);
    if fields.len() == wanted.len()
        && pairs.all(|(field, (name, to))| field.name() == name && field.data_type() == to)
    {
        return Ok(plan);
    }
    let pairs = typed_columns(&plan).into_iter().zip(wanted);
    let exprs = pairs.map(|(column, (name, to))| named(convert(column, &to), &name));
    project(plan, exprs.collect())
}

/// Gives the plan's first columns these names, and drops the rest.
pub(super) fn rename(plan: LogicalPlan, names: Vec<String>) -> Result<LogicalPlan> {
    let fields = plan.schema().fields().iter();
    let types = fields.map(|field| field.data_type().clone());
    let wanted = names.into_iter().zip(types).collect();
    reshape(plan, wanted)
}

pub(super) fn alias(plan: LogicalPlan, name: &str) -> Result<LogicalPlan> {
    let input = match plan {
        LogicalPlan::SubqueryAlias(inner) => inner.input,
        other => Arc::new(other),
    };
    SubqueryAlias::try_new(input, TableReference::bare(name)).map(LogicalPlan::SubqueryAlias)
}

pub(in crate::sql) fn filter(input: LogicalPlan, test: Expr) -> Result<LogicalPlan> {
    Filter::try_new(test, Arc::new(input)).map(LogicalPlan::Filter)
}

pub(in crate::sql) fn aggregate(
    input: LogicalPlan,
    keys: Vec<Expr>,
    calls: Vec<Expr>,
) -> Result<LogicalPlan> {
    Aggregate::try_new(Arc::new(input), keys, calls).map(LogicalPlan::Aggregate)
}

/// All `calls` must have the same partitions and order.
pub(super) fn window(input: LogicalPlan, calls: Vec<Expr>) -> Result<LogicalPlan> {
    Window::try_new(calls, Arc::new(input)).map(LogicalPlan::Window)
}

/// Adds the column `name`, which counts each partition's rows from 1.
pub(super) fn number_rows(
    input: LogicalPlan,
    partition_by: Vec<Expr>,
    order_by: Vec<SortExpr>,
    name: &str,
) -> Result<LogicalPlan> {
    let mut call = WindowFunction::new(row_number_udwf(), Vec::new());
    call.params.window_frame = WindowFrame::new((!order_by.is_empty()).then_some(true));
    for key in partition_by {
        let key = sort_key(Typed::new(key, input.schema())?);
        call.params.partition_by.push(key);
    }
    call.params.order_by = order_by;
    window(input, vec![Expr::from(call).alias(name)])
}

/// The optimizer finds the keys among the `conditions`.
pub(in crate::sql) fn join(
    left: LogicalPlan,
    right: LogicalPlan,
    kind: JoinType,
    conditions: Vec<Expr>,
) -> Result<LogicalPlan> {
    let join = Join::try_new(
        Arc::new(left),
        Arc::new(right),
        Vec::new(),
        conjunction(conditions),
        kind,
        JoinConstraint::On,
        NullEquality::NullEqualsNothing,
        false,
    );
    join.map(LogicalPlan::Join)
}

/// The `branches` must agree in names and types.
pub(in crate::sql) fn union(mut branches: Vec<LogicalPlan>) -> Result<LogicalPlan> {
    if branches.len() == 1 {
        return Ok(branches.remove(0));
    }
    let branches = branches.into_iter().map(Arc::new).collect();
    Union::try_new_with_loose_types(branches).map(LogicalPlan::Union)
}

/// Replaces each of the `lists` with its items, side by side.
pub(in crate::sql) fn unnest(
    input: LogicalPlan,
    lists: Vec<Column>,
    options: UnnestOptions,
) -> Result<LogicalPlan> {
    let input = opaque::without_unique_keys(input)?;
    Unnest::try_new(Arc::new(input), lists, options).map(LogicalPlan::Unnest)
}
