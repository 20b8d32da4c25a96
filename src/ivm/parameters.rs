//! The clock and a query's scalar subqueries, which are constants within a run and may differ between runs.
//!
//! A plan is bound twice, to their values now and to those of the last run. Where the two plans
//! differ, a node has moved, and `operators/moved.rs` finds the rows to which that matters.

use chrono::{DateTime, Utc};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result as DfResult;
use datafusion::functions::datetime::now::NowFunc;
use datafusion::logical_expr::expr::Placeholder;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::DeltaPlanner;
use super::delta::Changed;
use super::determinism::Ties;
use crate::error::{Error, Result};
use crate::exec::fold;
use crate::sql::lineage::varying_function;
use crate::sql::terms::computed;

const CLOCK: &str = "$accrete_clock";

/// `plan` with what `replace` gives for the outermost parts of its expressions, under their own names.
fn replace_parts(
    node: LogicalPlan,
    replace: &mut dyn FnMut(&Expr) -> DfResult<Option<Expr>>,
) -> DfResult<Transformed<LogicalPlan>> {
    let names = NamePreserver::new(&node);
    node.map_expressions(|expr| {
        let mut name = None;
        let replaced = expr.clone().transform_down(|part| match replace(&part)? {
            Some(other) => {
                name.get_or_insert_with(|| names.save(&expr));
                Ok(Transformed::new(other, true, TreeNodeRecursion::Jump))
            }
            None => Ok(Transformed::no(part)),
        })?;
        Ok(match name {
            Some(name) => replaced.update_data(|expr| name.restore(expr)),
            None => replaced,
        })
    })
}

/// `plan` with a placeholder for each `now()`, which the optimizer then leaves alone.
pub(super) fn without_clock(plan: LogicalPlan) -> Result<LogicalPlan> {
    let replaced = plan.transform_up_with_subqueries(|node| {
        let schema = node.schema().clone();
        replace_parts(node, &mut |part| match part {
            Expr::ScalarFunction(call) if call.func.inner().is::<NowFunc>() => {
                let clock =
                    Placeholder::new_with_field(CLOCK.into(), Some(part.to_field(&schema)?.1));
                Ok(Some(Expr::Placeholder(clock)))
            }
            _ => Ok(None),
        })
    });
    Ok(replaced?.data)
}

/// `plan` with the values at `time` of the constants that it computes from the clock, such as `current_date - 7`.
pub(super) fn at_time(plan: &LogicalPlan, time: DateTime<Utc>) -> Result<LogicalPlan> {
    let value = |part: Expr| match &part {
        Expr::Placeholder(Placeholder {
            field: Some(field), ..
        }) => {
            let nanos = ScalarValue::TimestampNanosecond(time.timestamp_nanos_opt(), None);
            Ok(Transformed::yes(lit(nanos.cast_to(field.data_type())?)))
        }
        _ => Ok(Transformed::no(part)),
    };
    let bound = plan.clone().transform_up_with_subqueries(|node| {
        replace_parts(node, &mut |part| {
            let is_clock = |it: &Expr| Ok(matches!(it, Expr::Placeholder(it) if it.id == CLOCK));
            if part.exists(|it| Ok(!is_constant_node(it)))? || !part.exists(is_clock)? {
                return Ok(None);
            }
            let constant = part.clone().transform_up(value)?.data;
            Ok(Some(computed(constant.clone(), time).unwrap_or(constant)))
        })
    });
    Ok(bound?.data)
}

fn is_constant_node(expr: &Expr) -> bool {
    use Expr::*;
    matches!(
        expr,
        Placeholder(_)
            | Literal(..)
            | ScalarFunction(_)
            | Cast(_)
            | TryCast(_)
            | BinaryExpr(_)
            | Negative(_)
            | Not(_)
            | Case(_)
    )
}

/// Whether `query` computes anything from the clock that differs between the two times.
pub(crate) fn clock_has_moved(
    query: &LogicalPlan,
    then: DateTime<Utc>,
    now: DateTime<Utc>,
) -> Result<bool> {
    if varying_function(query).is_none() {
        return Ok(false);
    }
    let query = without_clock(query.clone())?;
    Ok(at_time(&query, then)? != at_time(&query, now)?)
}

/// The name of a function in `query` that may give other values for the same rows, and that is not the clock.
pub(crate) fn chance_function(query: &LogicalPlan) -> Option<String> {
    let found = varying_function(query)?;
    without_clock(query.clone()).map_or(Some(found), |query| varying_function(&query))
}

/// Visits the nodes of `plan` whose subqueries have one value for the whole run.
fn with_values(
    plan: LogicalPlan,
    value: &mut dyn FnMut(&LogicalPlan) -> Option<Expr>,
) -> Result<LogicalPlan> {
    let replaced = plan.transform_down(|node| match node {
        LogicalPlan::RecursiveQuery(_) => {
            Ok(Transformed::new(node, false, TreeNodeRecursion::Jump))
        }
        _ => replace_parts(node, &mut |part| match part {
            Expr::ScalarSubquery(it) if it.outer_ref_columns.is_empty() => Ok(value(&it.subquery)),
            _ => Ok(None),
        })
        .map(|done| Transformed::new(done.data, done.transformed, TreeNodeRecursion::Continue)),
    });
    Ok(replaced?.data)
}

impl DeltaPlanner {
    /// `plan` with its parameters as they are now, and as they were at `then`, if that differs.
    pub(super) fn bind<'a>(
        &'a self,
        plan: &'a LogicalPlan,
        then: Option<DateTime<Utc>>,
        changed: &'a Changed,
    ) -> BoxFuture<'a, Result<(LogicalPlan, Option<LogicalPlan>)>> {
        Box::pin(async move {
            let mut subqueries = Vec::new();
            with_values(plan.clone(), &mut |subquery| {
                subqueries.push(subquery.clone());
                None
            })?;
            let mut values = Vec::new();
            for subquery in subqueries.into_iter().unique() {
                let found = self.values_of(&subquery, then, changed).await?;
                values.push((subquery, found));
            }
            let now = self.planner.now();
            let bound = |side: usize, time| {
                let mut value = |subquery: &LogicalPlan| {
                    let found = values.iter().find(|it| it.0 == *subquery);
                    found.map(|it| lit(it.1[side].clone()))
                };
                at_time(&with_values(plan.clone(), &mut value)?, time)
            };
            let (after, before) = (bound(0, now)?, bound(1, then.unwrap_or(now))?);
            let before = (before != after).then_some(before);
            Ok((after, before))
        })
    }

    /// The value of `subquery` now, and at `then`. Its delta has both, unless they are the same.
    async fn values_of(
        &self,
        subquery: &LogicalPlan,
        then: Option<DateTime<Utc>>,
        changed: &Changed,
    ) -> Result<[ScalarValue; 2]> {
        let ivm = self.refusing(Ties::Refused);
        if let Some(step) = ivm.assess(subquery, then, changed, None).await? {
            let root = step.node(changed);
            step.check_exact(&root)?;
            if let Some(delta) = ivm.consolidated(&root).await? {
                tracing::debug!(rule = "scalar subquery");
                let now = self.value(delta.side(1)?).await?;
                return Ok([now, self.value(delta.side(-1)?).await?]);
            }
        }
        let rows = fold(&self.planner, at_time(subquery, self.planner.now())?).await?;
        let value = self.value(ivm.checked(rows)?).await?;
        Ok([value.clone(), value])
    }

    async fn value(&self, rows: LogicalPlan) -> Result<ScalarValue> {
        let null = ScalarValue::try_new_null(rows.schema().field(0).data_type())?;
        let rows = LogicalPlanBuilder::new(rows).limit(0, Some(2))?.build()?;
        let rows = self.planner.collect_as(rows, "compute a subquery").await?;
        match rows.num_rows() {
            0 => Ok(null),
            1 => Ok(ScalarValue::try_from_array(rows.column(0), 0)?.cast_to(&null.data_type())?),
            _ => Err(Error::Rows("a scalar subquery has several rows".into())),
        }
    }
}
