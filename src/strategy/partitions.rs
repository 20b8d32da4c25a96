//! Retires the stored rows of some partitions: the part that `insert_overwrite` and microbatch share.

use datafusion::common::JoinType;
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::key::{column_of, join_null_safe};
use super::planner::select;
use super::{Change, DEST, Increment, KeySet, SOURCE};
use crate::error::Result;
use crate::prune::Bucket;

/// Columns by their stored names, and how each falls into partitions.
#[derive(Debug, Clone)]
pub(crate) struct Partitioning(pub Vec<(String, Bucket)>);

impl Partitioning {
    /// The partition of each row that `relation` qualifies.
    pub fn of(&self, relation: &str) -> Vec<Expr> {
        self.0
            .iter()
            .map(|(column, bucket)| bucket.expr(column_of(relation, column)))
            .collect()
    }

    /// Joins `partitions`, one a row, with the `rows` that lie in them.
    pub fn join(
        &self,
        partitions: &LogicalPlan,
        kind: JoinType,
        rows: (LogicalPlan, &str),
    ) -> Result<LogicalPlan> {
        let on = partitions
            .schema()
            .columns()
            .into_iter()
            .map(Expr::Column)
            .zip(self.of(rows.1));
        join_null_safe(partitions.clone(), kind, rows.0, on.collect())
    }

    /// Retires the partitions that `rows`, qualified by [`SOURCE`], lie in.
    pub async fn retire_those_of(
        &self,
        increment: &Increment,
        rows: LogicalPlan,
    ) -> Result<Change> {
        let partitions = select(rows, self.of(SOURCE))?.distinct()?.build()?;
        let partitions = increment.planner().evaluate(partitions).await?;
        self.retire(increment, &partitions.plan()).await
    }

    /// Retires all stored rows in `partitions`: whole files unread, and else row by row.
    pub async fn retire(&self, increment: &Increment, partitions: &LogicalPlan) -> Result<Change> {
        let values = increment.planner().collect(partitions.clone()).await?;
        let mut keys = KeySet::default();
        for ((column, bucket), values) in self.0.iter().zip(values.columns()) {
            keys = keys.with_buckets(column, *bucket, values.clone())?;
        }
        let (change, shared_files) = increment.retire_files_within(keys)?;
        change.retire(self.join(partitions, JoinType::RightSemi, (shared_files, DEST))?)
    }
}
