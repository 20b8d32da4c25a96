//! Key pushdown: computes one side of a join first, and prunes the other side's scan by its keys.
//!
//! The keys skip files, row groups and pages. A few rows with other keys may remain, so the join
//! itself must still run. Merges, snapshots, views and unique checks name their keys themselves;
//! [`join`] finds them in a plan. Any other hash join hands its keys to the scans as it runs: see [`rule`].

mod collect;
mod join;
mod rule;

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::compute::{cast, concat_batches};
use datafusion::arrow::datatypes::{DataType, Date32Type, FieldRef};
use datafusion::logical_expr::{Expr, LogicalPlan};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::memory::logical_size;
use super::{Planner, execute, select};
use crate::error::Result;
use crate::prune::{Bucket, CoarseKeys, KeySet};
use crate::scan::FileTable;

pub(super) use rule::PushIntoScans;

/// What a scan needs for each key beside copies of it: hashes, a filter, and an index's hits.
const KEY_OVERHEAD: usize = 48;

/// One equality of a join: a wanted row's `column` lies in the same `bucket` as `value`.
pub(crate) struct JoinKey {
    /// An expression over the side that is computed first.
    pub value: Expr,
    pub column: FieldRef,
    pub bucket: Bucket,
}

impl JoinKey {
    /// `column` equals `value`.
    pub fn equal(value: Expr, column: FieldRef) -> Self {
        Self {
            value,
            column,
            bucket: Bucket::Value,
        }
    }

    /// `values` in the column's type, or `None` if pruning by those could lose a row.
    fn cast(&self, values: &ArrayRef) -> Option<ArrayRef> {
        let to = self.column.data_type();
        match self.bucket == Bucket::Value && is_same_kind(values.data_type(), to) {
            // An integer that the column cannot hold becomes NULL, and matched no row anyway.
            true => cast(values, to).ok(),
            false => lossless_cast(values, to),
        }
    }
}

impl Planner {
    /// `table`, pruned by the keys that occur in `rows`.
    pub(crate) async fn push_down_keys(
        &self,
        rows: LogicalPlan,
        on: Vec<JoinKey>,
        table: FileTable,
    ) -> Result<FileTable> {
        Ok(match on.is_empty() {
            true => table,
            false => table.near(Arc::new(self.key_set(rows, on).await?)),
        })
    }

    /// The keys that occur in `rows`: all of them while they fit in memory, and else a summary.
    pub(crate) fn key_set(
        &self,
        rows: LogicalPlan,
        on: Vec<JoinKey>,
    ) -> BoxFuture<'_, Result<KeySet>> {
        Box::pin(async move {
            let on = (on.into_iter().unique_by(|key| key.column.name().clone())).collect_vec();
            if on.is_empty() {
                return Ok(KeySet::default());
            }
            let plan = select(rows, on.iter().map(|key| key.value.clone()).collect())?.build()?;
            let partitions = execute(&self.state, &plan, "collect keys for pruning").await?;
            let budget = self.budget();
            let schema =
                (partitions.first()).map_or(plan.schema().inner().clone(), |it| it.schema());
            let mut input = futures::stream::select_all(partitions);
            let (account, mut batches, mut coarse) = (budget.account("keys"), Vec::new(), None);
            while let Some(batch) = input.try_next().await? {
                let bytes = 2 * logical_size(&batch) + KEY_OVERHEAD * batch.num_rows();
                batches.push(batch);
                if coarse.is_none() && !budget.charge(&account, bytes) {
                    account.resize(budget.limit() / 16);
                    coarse = Some(CoarseKeys::new(account.size()));
                }
                let Some(coarse) = &mut coarse else {
                    continue;
                };
                for batch in batches.drain(..) {
                    // A summary hashes whole keys, so every batch must give it the same columns.
                    let (keys, true) = keys_in(&batch, &on)? else {
                        return Ok(KeySet::default());
                    };
                    coarse.extend(&keys)?;
                }
            }
            let keys = match coarse {
                Some(coarse) => coarse.finish()?,
                None => keys_in(&concat_batches(&schema, &batches)?, &on)?.0,
            };
            Ok(keys.charged_to(Arc::new(account)))
        })
    }
}

/// The keys whose values are the columns of `batch`, and whether each column could be used.
fn keys_in(batch: &RecordBatch, on: &[JoinKey]) -> Result<(KeySet, bool)> {
    let (mut keys, mut is_complete) = (KeySet::default(), true);
    for (key, values) in on.iter().zip(batch.columns()) {
        match key.cast(values) {
            Some(values) => {
                let buckets = key.bucket.apply(&values)?;
                keys = keys.with_buckets(key.column.name(), key.bucket, buckets)?;
            }
            None => is_complete = false,
        }
    }
    Ok((keys, is_complete))
}

/// Whether a cast between the two types keeps each value that it does not refuse.
fn is_same_kind(a: &DataType, b: &DataType) -> bool {
    a == b || a.is_integer() && b.is_integer() || a.is_string() && b.is_string()
}

/// `values` in the type `to`, unless that would change one of them.
pub(crate) fn lossless_cast(values: &ArrayRef, to: &DataType) -> Option<ArrayRef> {
    // Arrow multiplies days unchecked, and `infinity` is a date.
    if let Some(days) = values.as_primitive_opt::<Date32Type>()
        && to != values.data_type()
        && (days.iter().flatten()).any(|day| day.unsigned_abs() >= 10_000_000)
    {
        return None;
    }
    let converted = cast(values, to).ok()?;
    (cast(&converted, values.data_type()).ok()?.to_data() == values.to_data()).then_some(converted)
}
