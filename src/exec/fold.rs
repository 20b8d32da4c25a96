//! Computes a query's single values first, and puts them into the plan as literals.
//!
//! `where ts > (select max(ts) from this)` prunes nothing while the bound is a subquery. As
//! `where ts > '2024-03-09 13:00:00'` it skips every old file. The same goes for a one-row CTE that
//! is joined in. The `max` itself comes from the table's bounds where it can.

mod aggregates;
mod repeats;

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, JoinType, ScalarValue, plan_err};
use datafusion::datasource::source_as_provider;
use datafusion::error::Result as DfResult;
use datafusion::execution::SessionState;
use datafusion::logical_expr::expr::{Exists, InSubquery};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, find_out_reference_exprs};
use datafusion::logical_expr::{
    Aggregate, Expr, Join, LogicalPlan, LogicalPlanBuilder, Subquery, lit,
};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use itertools::Itertools;

use super::execution::collect_as;
use crate::error::Result;
use crate::exec::Planner;
use crate::scan::{FileSet, FileTable, MinMax};
use crate::sql::FunctionId;
use repeats::Repeats;

/// Each part has partitions of its own, so a few fill the cores while another is planned or ends.
const PARTS_AT_ONCE: usize = 4;

type Row = Vec<ScalarValue>;

/// A part of a plan that has one row.
enum Part {
    /// Aggregates that bounds and row counts can answer.
    Summary(Vec<Statistic>),
    Query(LogicalPlan),
}

enum Statistic {
    Count(Arc<FileSet>),
    MinMax(Arc<FileSet>, FieldRef, MinMax),
}

/// `plan`, which must be analyzed, with its single values folded in. Those that read a shared subplan
/// stay until the plan runs, and that has been computed.
pub(crate) fn fold(planner: &Planner, plan: LogicalPlan) -> BoxFuture<'_, Result<LogicalPlan>> {
    fold_parts(&planner.state, plan, true)
}

/// The same, with none left for later.
pub(super) fn fold_all(
    state: &Arc<SessionState>,
    plan: LogicalPlan,
) -> BoxFuture<'_, Result<LogicalPlan>> {
    fold_parts(state, plan, false)
}

fn fold_parts(
    state: &Arc<SessionState>,
    mut plan: LogicalPlan,
    may_wait: bool,
) -> BoxFuture<'_, Result<LogicalPlan>> {
    async move {
        if !may_have_parts(&plan)? {
            return Ok(plan);
        }
        let mut repeats = Repeats::of(&plan, may_wait)?;
        if let Some(subplans) = &repeats.subplans
            && let Some(merged) = aggregates::merged(state, subplans, &repeats.waits).await?
        {
            repeats = Repeats::of(&merged, may_wait)?;
            plan = merged;
        }
        // Rewriting cannot wait for I/O, so one pass finds the parts, and a second replaces them.
        let mut parts = Vec::new();
        replace_parts(plan.clone(), &mut repeats, &mut |part| {
            parts.push(part);
            None
        })?;
        if parts.is_empty() {
            return Ok(plan);
        }
        let (mut work, mut positions, mut known) = (Vec::new(), Vec::new(), HashMap::new());
        for part in parts {
            let id = match &part {
                Part::Query(plan) => repeats.id(plan),
                Part::Summary(_) => None,
            };
            let position = id.map_or(work.len(), |id| *known.entry(id).or_insert(work.len()));
            if position == work.len() {
                work.push(compute(state, part));
            }
            positions.push(position);
        }
        let rows = futures::stream::iter(work).buffered(PARTS_AT_ONCE);
        let rows: Vec<_> = rows.collect().await;
        // A part that fails stays in the plan, to fail there only if its value is needed.
        let mut rows = (positions.into_iter()).map(|at| rows[at].as_ref().ok()?.clone());
        Ok(replace_parts(plan, &mut repeats, &mut |_| {
            rows.next().flatten()
        })?)
    }
    .boxed()
}

/// A quick test that most plans fail.
fn may_have_parts(plan: &LogicalPlan) -> DfResult<bool> {
    let walk = plan.apply_with_subqueries(|node| {
        let found = match node {
            LogicalPlan::Subquery(_) => true,
            LogicalPlan::Aggregate(aggregate) => aggregate.group_expr.is_empty(),
            LogicalPlan::Join(join) => single_side(join)?.is_some(),
            _ => false,
        };
        Ok(match found {
            true => TreeNodeRecursion::Stop,
            false => TreeNodeRecursion::Continue,
        })
    });
    Ok(walk? == TreeNodeRecursion::Stop)
}

fn compute(state: &Arc<SessionState>, part: Part) -> BoxFuture<'_, Result<Option<Row>>> {
    Box::pin(compute_part(state, part))
}

async fn compute_part(state: &Arc<SessionState>, part: Part) -> Result<Option<Row>> {
    match part {
        Part::Summary(statistics) => {
            let mut row = Vec::new();
            for statistic in statistics {
                row.push(match statistic {
                    Statistic::Count(files) => {
                        files.count_as_stored();
                        Some((files.live_rows().await? as i64).into())
                    }
                    Statistic::MinMax(files, field, extreme) => {
                        files.extreme(&field, extreme).await?
                    }
                });
            }
            Ok(row.into_iter().collect())
        }
        Part::Query(plan) => {
            let plan = fold_parts(state, plan, true).await?;
            if let Some(row) = constant_row(state, &plan) {
                return Ok(Some(row));
            }
            let plan = LogicalPlanBuilder::new(plan).limit(0, Some(2))?.build()?;
            let rows = collect_as(state, &plan, "compute a subquery").await?;
            let values = rows
                .columns()
                .iter()
                .map(|values| ScalarValue::try_from_array(values, 0));
            Ok(if rows.num_rows() == 1 {
                Some(values.collect::<DfResult<_>>()?)
            } else {
                None
            })
        }
    }
}

/// The row of a plan that only computes on constants, as a watermark does once its `max` is known.
fn constant_row(state: &SessionState, plan: &LogicalPlan) -> Option<Row> {
    let mut rows = plan;
    while let LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) = rows {
        rows = rows.inputs().pop()?;
    }
    if !matches!(rows, LogicalPlan::EmptyRelation(it) if it.produce_one_row) {
        return None;
    }
    let LogicalPlan::Projection(row) = state.optimize(plan).ok()? else {
        return None;
    };
    let value = |expr: Expr| expr.unalias_nested().data.as_literal().cloned();
    row.expr.into_iter().map(value).collect()
}

/// Offers each outermost part to `value`, in an order that does not depend on its answers.
fn replace_parts(
    plan: LogicalPlan,
    repeats: &mut Repeats,
    value: &mut dyn FnMut(Part) -> Option<Row>,
) -> DfResult<LogicalPlan> {
    let skip = |plan, transformed| Ok(Transformed::new(plan, transformed, TreeNodeRecursion::Jump));
    let rewritten = plan.transform_down(|plan| {
        match &plan {
            // Its value changes from one round to the next.
            LogicalPlan::RecursiveQuery(_) => return skip(plan, false),
            LogicalPlan::Aggregate(aggregate) => {
                refuse_outer_aggregate(aggregate)?;
                if let Some(statistics) = summary(aggregate) {
                    let Some(row) = value(Part::Summary(statistics)) else {
                        return skip(plan, false);
                    };
                    return skip(literal_row(plan.schema(), row)?, true);
                }
            }
            LogicalPlan::Join(join) => {
                if let Some((single, other)) = single_side(join)?
                    && !repeats.waits(single)
                {
                    let row = value(Part::Query(single.clone()));
                    let other = replace_parts(other.clone(), repeats, value)?;
                    return match row {
                        Some(row) => skip(
                            without_join(join, other, literals(single.schema(), row)?)?,
                            true,
                        ),
                        None => skip(plan, false),
                    };
                }
            }
            _ => {}
        }
        let names = NamePreserver::new(&plan);
        plan.map_expressions(|expr| {
            let name = names.save(&expr);
            let folded = expr.transform_down(|expr| replace_subquery(expr, repeats, value))?;
            Ok(folded.update_data(|expr| name.restore(expr)))
        })
    });
    Ok(rewritten?.data)
}

fn replace_subquery(
    mut expr: Expr,
    repeats: &mut Repeats,
    value: &mut dyn FnMut(Part) -> Option<Row>,
) -> DfResult<Transformed<Expr>> {
    match &mut expr {
        Expr::ScalarSubquery(Subquery { subquery, .. })
            if !is_correlated(subquery)? && !repeats.waits(subquery) =>
        {
            let data_type = subquery.schema().field(0).data_type().clone();
            if let Some(found) =
                value(Part::Query(subquery.as_ref().clone())).and_then(|row| row.into_iter().next())
            {
                expr = lit(found.cast_to(&data_type)?);
            }
        }
        Expr::ScalarSubquery(inner)
        | Expr::InSubquery(InSubquery {
            subquery: inner, ..
        })
        | Expr::Exists(Exists {
            subquery: inner, ..
        }) => {
            let rows = inner.subquery.as_ref().clone();
            inner.subquery = Arc::new(replace_parts(rows, repeats, value)?);
        }
        _ => return Ok(Transformed::no(expr)),
    }
    Ok(Transformed::yes(expr))
}

/// In `ts > (select max(ts) from this)`, where the table calls that column something else, SQL
/// takes `ts` from the outer query. DataFusion would fail on it much later, and obscurely.
fn refuse_outer_aggregate(aggregate: &Aggregate) -> DfResult<()> {
    for call in aggregate
        .aggr_expr
        .iter()
        .filter(|call| !call.any_column_refs())
    {
        if let Some(Expr::OuterReferenceColumn(_, column)) = find_out_reference_exprs(call).first()
        {
            let columns = aggregate
                .input
                .schema()
                .fields()
                .iter()
                .map(|field| field.name())
                .join(", ");
            return plan_err!(
                "\"{}\" is not a column of the table that the subquery aggregates, which has {columns}",
                column.name
            );
        }
    }
    Ok(())
}

/// Whether `plan` may use the columns of a query around it.
fn is_correlated(plan: &LogicalPlan) -> DfResult<bool> {
    let mut correlated = false;
    plan.apply_with_subqueries(|node| {
        correlated |= node.contains_outer_reference();
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(correlated)
}

/// The one-row side of an inner join, and the other.
fn single_side(join: &Join) -> DfResult<Option<(&LogicalPlan, &LogicalPlan)>> {
    let sides = [(&*join.right, &*join.left), (&*join.left, &*join.right)];
    let sides = sides
        .into_iter()
        .find(|(single, _)| single.max_rows() == Some(1));
    let Some((single, other)) =
        sides.filter(|_| join.join_type == JoinType::Inner && join.on.is_empty())
    else {
        return Ok(None);
    };
    // A lateral join's right side needs the join, for the left side's columns.
    Ok((!is_correlated(&join.right)? && !is_correlated(single)?).then_some((single, other)))
}

/// `join` as a projection of `other` and the literal `row`, through which filters are pushed.
fn without_join(join: &Join, other: LogicalPlan, row: Vec<Expr>) -> DfResult<LogicalPlan> {
    let own = other.schema().columns().into_iter().map(Expr::Column);
    let joined = LogicalPlanBuilder::new(other.clone()).project(own.chain(row))?;
    let joined = match conjunction(join.filter.clone()) {
        Some(filter) => joined.filter(filter)?,
        None => joined,
    };
    joined
        .project(join.schema.columns().into_iter().map(Expr::Column))?
        .build()
}

fn literal_row(columns: &DFSchema, row: Row) -> DfResult<LogicalPlan> {
    (LogicalPlanBuilder::empty(true).project(literals(columns, row)?)?).build()
}

fn literals(columns: &DFSchema, row: Row) -> DfResult<Vec<Expr>> {
    let literal =
        |((qualifier, field), value): ((Option<&_>, &FieldRef), ScalarValue)| {
            Ok(lit(value.cast_to(field.data_type())?)
                .alias_qualified(qualifier.cloned(), field.name()))
        };
    columns.iter().zip(row).map(literal).collect()
}

fn summary(aggregate: &Aggregate) -> Option<Vec<Statistic>> {
    let statistic = |expr: &Expr| {
        let expr = expr.clone().unalias_nested().data;
        let Expr::AggregateFunction(call) = &expr else {
            return None;
        };
        if call.params.filter.is_some() || call.params.distinct {
            return None;
        }
        let (column, extreme) = match (FunctionId::of(&expr), call.params.args.as_slice()) {
            (FunctionId::Count, [Expr::Literal(value, _)]) if !value.is_null() => {
                return Some(Statistic::Count(origin(&aggregate.input, None)?.0));
            }
            (FunctionId::Max, [Expr::Column(column)]) => (column, MinMax::Max),
            (FunctionId::Min, [Expr::Column(column)]) => (column, MinMax::Min),
            _ => return None,
        };
        let (files, field) = origin(&aggregate.input, Some(column))?;
        Some(Statistic::MinMax(files, field?, extreme))
    };
    aggregate
        .group_expr
        .is_empty()
        .then(|| aggregate.aggr_expr.iter().map(statistic).collect())?
}

/// The files whose live rows are exactly those of `plan`, and the field behind its `column`.
fn origin(plan: &LogicalPlan, column: Option<&Column>) -> Option<(Arc<FileSet>, Option<FieldRef>)> {
    let position = match column {
        Some(column) => Some(plan.schema().maybe_index_of_column(column)?),
        None => None,
    };
    match plan {
        LogicalPlan::SubqueryAlias(alias) => {
            let inner = position
                .map(|position| Column::from(alias.input.schema().qualified_field(position)));
            origin(&alias.input, inner.as_ref())
        }
        LogicalPlan::Projection(projection) => {
            match position.map(|position| projection.expr[position].clone().unalias_nested().data) {
                Some(Expr::Column(inner)) => origin(&projection.input, Some(&inner)),
                Some(_) => None,
                None => origin(&projection.input, None),
            }
        }
        LogicalPlan::TableScan(scan) if scan.filters.is_empty() && scan.fetch.is_none() => {
            let table = source_as_provider(&scan.source).ok()?;
            let files = table.downcast_ref::<FileTable>()?.whole()?.clone();
            Some((
                files,
                position.map(|position| plan.schema().fields()[position].clone()),
            ))
        }
        _ => None,
    }
}
