//! Checks: queries for rows that should not exist, such as data tests and a contract's constraints.
//!
//! A check's record says how many rows it found in which versions of its inputs. The next run reads
//! only what those have gained and lost since. Wherever that is not known or would cost more, the
//! whole query runs.

mod changes;
mod duplicates;
mod emptiness;
mod inputs;
mod plans;
mod record;
mod summary;
mod totals;

use std::sync::Arc;

use datafusion::arrow::array::AsArray;
use datafusion::arrow::datatypes::{Int64Type, SchemaRef};
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use futures::future::BoxFuture;

use super::Engine;
use crate::catalog::{Scope, TableName};
use crate::delta::stored_schema;
use crate::error::Result;
use crate::exec::{collect, fold, select};
use crate::storage::Meter;
use crate::strategy::RefreshMode;
use crate::table::Sandbox;
use duplicates::without_unique_groups;
use inputs::Tracked;
use record::{Count, Finding, Record};
pub(crate) use summary::FAILING_ROWS;
use summary::Summary;

/// Rows are counted this far beyond a limit, so that the limit is still known to be reached after some have gone.
const BEYOND_LIMIT: u64 = 100_000;

/// A query for wrong rows, and what is wanted of them.
pub(crate) struct Check<'a> {
    /// Names the record, together with `part`.
    pub owner: &'a str,
    /// Tells the checks of one owner apart.
    pub part: usize,
    pub query: &'a str,
    /// Only so many of its rows count.
    pub limit: Option<u64>,
    /// A query over [`FAILING_ROWS`] that gives one row of numbers.
    pub summary: Option<&'a str>,
    pub mode: RefreshMode,
}

/// What a check has found.
pub(crate) struct Checked {
    /// How many rows its query has, up to the limit.
    pub rows: u64,
    /// `None` for a value that is not one number.
    pub summary: Vec<Option<f64>>,
    pub method: CheckMethod,
    /// Whether the lake has gained a record.
    pub is_first: bool,
    columns: SchemaRef,
}

/// How much a check had to read.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CheckMethod {
    /// Nothing, since no input has changed.
    Unchanged,
    /// The changed rows, and those that share their keys.
    Incremental,
    #[default]
    Full,
}

/// Runs checks on one version of each table.
pub(crate) struct Checker {
    pub(super) scope: Scope,
    /// Whether those versions may never commit.
    pub(super) is_staged: bool,
    /// A trial leaves no record.
    pub(super) is_trial: bool,
}

impl Engine {
    /// A checker on the latest versions.
    pub(crate) fn checker(&self, meter: &Arc<Meter>, is_trial: bool) -> Checker {
        Checker {
            scope: self.scope(meter),
            is_staged: false,
            is_trial,
        }
    }
}

impl Checker {
    pub fn run<'a>(&'a self, check: &'a Check<'a>) -> BoxFuture<'a, Result<Checked>> {
        Box::pin(async move {
            let (scope, made_from) = (&self.scope, Arc::default());
            let query = scope.analyze(scope.noting(&made_from).plan(check.query).await?)?;
            let columns = query.schema().inner().clone();
            let summary = match check.summary {
                Some(sql) => Some(Summary::plan(scope, sql, &columns).await?),
                None => None,
            };
            let used = summary.as_ref().map_or(&[][..], |it| &it.used);
            let (rows, limit) = needed_rows(query, used, check.limit)?;
            let settings = format!("{used:?} {:?}", check.limit.filter(|_| !used.is_empty()));
            let tracked = Tracked::of(scope, &rows, &made_from.lock(), settings)?;
            let (mut record, mut followed) = (None, changes::Followed::default());
            if let Some(tracked) = &tracked {
                let record = record.insert(Record::load(scope, check, &tracked.logic).await?);
                followed = changes::follow(scope, tracked, record.findings(), check.mode).await?;
            }

            let within_limit = |count: Count| count.rows.min(limit.unwrap_or(u64::MAX));
            let known = followed.count.filter(|count| count.decides(limit));
            let mut numbers = None;
            if let (Some(summary), Some(base), Some(count)) = (&summary, &followed.base, known)
                && (followed.has_same_rows || used.is_empty())
            {
                numbers = summary.recorded(base, within_limit(count));
            }
            let known = known.filter(|it| it.rows == 0 || used.is_empty() || numbers.is_some());
            let method = match known.is_some() || followed.rows.is_some() {
                true => followed.method,
                false => CheckMethod::Full,
            };
            let (rows, mut values) = (followed.rows.unwrap_or(rows), None);
            let count = match known {
                Some(count) => count,
                None if used.is_empty() => self.count(rows, limit).await?,
                None => {
                    let rows = fold(&scope.planner(), rows).await?;
                    let rows = without_unique_groups(scope.state(), rows).await?;
                    let rows = values.insert(scope.planner().evaluate(rows).await?);
                    Count::exactly(rows.rows() as u64)
                }
            };
            let rows = within_limit(count);
            if let Some(summary) = summary.as_ref().filter(|_| numbers.is_none()) {
                numbers = Some(summary.compute(scope, rows, values).await?);
            }
            let numbers = numbers.unwrap_or_default();

            let mut is_first = false;
            if let Some((tracked, record)) = tracked.zip(record).filter(|_| self.keeps_records()) {
                let finding = Finding {
                    inputs: tracked.versions(),
                    count,
                    summary: summary.and_then(|it| it.to_record(rows, &numbers)),
                    totals: followed.totals,
                };
                // If these versions never commit, the next run goes on from where this one did.
                let fallback = followed.base.filter(|_| self.is_staged);
                is_first = record.save(finding, fallback).await;
            }
            Ok(Checked {
                rows,
                summary: numbers,
                method,
                is_first,
                columns,
            })
        })
    }

    /// Whether `table` holds the rows of a check that found none.
    pub async fn is_stored(&self, checked: &Checked, table: &TableName) -> Result<bool> {
        let stored = self.scope.version(table).await?;
        let Some(stored) = stored.filter(|it| !it.is_view() && !it.is_trial()) else {
            return Ok(false);
        };
        Ok(checked.rows == 0
            && stored_schema(&checked.columns).is_ok_and(|it| it == *stored.schema())
            && stored.files().live_rows().await? == 0)
    }

    fn keeps_records(&self) -> bool {
        !self.is_trial && Sandbox::of(self.scope.state()).is_none()
    }

    /// The full check.
    fn count(&self, rows: LogicalPlan, limit: Option<u64>) -> BoxFuture<'_, Result<Count>> {
        Box::pin(async move {
            let most = limit.map(|limit| limit.saturating_add(BEYOND_LIMIT));
            let count = limited(rows, most)?.aggregate(Vec::<Expr>::new(), [count_all()])?;
            let state = self.scope.state();
            let count = fold(&self.scope.planner(), count.build()?).await?;
            let count = collect(state, &without_unique_groups(state, count).await?).await?;
            let rows = count.column(0).as_primitive::<Int64Type>().value(0) as u64;
            Ok(Count {
                rows,
                is_lower_bound: Some(rows) == most,
            })
        })
    }
}

/// The columns `used` of `query`, and the limit that is still to be applied to its count. Where
/// values are used, it matters which rows a limit keeps, so it is part of the plan.
fn needed_rows(
    query: LogicalPlan,
    used: &[usize],
    limit: Option<u64>,
) -> Result<(LogicalPlan, Option<u64>)> {
    if used.is_empty() {
        return Ok((select(query, vec![lit(true)])?.build()?, limit));
    }
    let column = |at: &usize| Expr::from(query.schema().qualified_field(*at));
    let columns = used.iter().map(column).collect();
    let rows = select(limited(query, limit)?.build()?, columns)?;
    Ok((rows.build()?, None))
}

fn limited(rows: LogicalPlan, limit: Option<u64>) -> Result<LogicalPlanBuilder> {
    let rows = LogicalPlanBuilder::new(rows);
    Ok(match limit {
        Some(limit) => rows.limit(0, Some(limit.min(i64::MAX as u64) as usize))?,
        None => rows,
    })
}
