//! A snapshot's source, of which most rows are only compared and never stored.

use datafusion::common::tree_node::TreeNode;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{Expr, LogicalPlan, ident};

use super::Detection;
use super::versions::{TIME, Versions};
use crate::error::{Result, Warning};
use crate::exec::{Planner, Spool, filter, has_subquery};
use crate::scan::FileTable;
use crate::strategy::SOURCE;
use crate::strategy::matches::keep_columns;
use crate::strategy::repeats::repeated_batch_key;

/// Smaller files are read whole in less time than a second scan takes to start.
const SMALL_BYTES: u64 = 1 << 20;

/// The source's rows with their times. No key repeats in them.
pub(super) struct Source {
    pub held: Spool,
    /// The same rows with all columns, if `held` has only some.
    pub whole: Option<LogicalPlan>,
}

impl Source {
    /// Holds at least the key, the time and the columns of `compared`.
    pub async fn checked(
        versions: &Versions<'_>,
        planner: &Planner,
        batch: LogicalPlan,
        compared: Vec<Expr>,
    ) -> Result<Self> {
        let (key, whole) = (&versions.key, versions.timed(batch)?);
        let needed = [key.of(SOURCE), vec![ident(TIME)], compared].concat();
        let narrow = keep_columns(whole.clone(), &needed)?;
        let is_narrower = narrow.schema().fields().len() < whole.schema().fields().len();
        let (held, whole) = match is_narrower && is_plain_scan(&whole)? {
            true => (narrow, Some(whole)),
            false => (whole, None),
        };
        let held = planner.evaluate(held).await?;
        if let Some(repeated) = repeated_batch_key(planner, key, held.plan()).await? {
            return Err(key.duplicate_error(&repeated, |key| format!(
                "the snapshot's source holds more than one row with {key}; select each key once, add a column to unique_key, \
                 or use strategy='changes' if the source is a log"
            )));
        }
        if matches!(versions.settings.detection, Detection::Timestamp) {
            let undated = filter(held.plan(), ident(TIME).is_null())?;
            if let Some(row) = planner.example(undated, key.of(SOURCE)).await? {
                let key = key.describe(&row);
                planner.warn(Warning::NullUpdatedAt { key });
            }
        }
        Ok(Self { held, whole })
    }
}

/// Whether `plan` takes large Parquet files row by row. It then gives the same rows each time, and
/// costs only as much as the columns and rows that are asked of it.
fn is_plain_scan(plan: &LogicalPlan) -> Result<bool> {
    let is_other = plan.exists(|node| match node {
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            let mut exprs = node.expressions().into_iter();
            Ok(exprs.any(|expr| has_subquery(&expr) || expr.is_volatile()))
        }
        LogicalPlan::TableScan(scan) => {
            let table = source_as_provider(&scan.source).ok();
            let bytes = table.and_then(|it| it.downcast_ref().map(FileTable::bytes));
            Ok(scan.fetch.is_some() || bytes.is_none_or(|bytes| bytes < SMALL_BYTES))
        }
        _ => Ok(true),
    });
    Ok(!is_other?)
}
