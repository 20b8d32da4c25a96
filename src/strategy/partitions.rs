//! Retires the stored rows of some partitions: the part that `insert_overwrite` and microbatch share.

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::JoinType;
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::key::column_of;
use super::{Change, DEST, Increment, KeySet, SOURCE};
use crate::error::Result;
use crate::exec::{join_null_safe, numbered};
use crate::prune::{Bucket, MinMaxStats, Nulls};
use crate::scan::{FileSet, FileTable};

/// Columns by their stored names, and how each falls into partitions.
#[derive(Debug, Clone)]
pub(crate) struct Partitioning(pub Vec<(String, Bucket)>);

/// The partitions that an `insert_overwrite` replaces.
#[derive(Debug, Clone)]
pub(crate) struct Overwritten {
    pub by: Partitioning,
    /// One a row.
    pub partitions: LogicalPlan,
    /// The same, with how many rows the batch has in each, if they have been counted.
    pub sizes: Option<LogicalPlan>,
    /// Whether they were listed, rather than found in the batch.
    pub is_listed: bool,
    /// The batch as it was computed, qualified by [`SOURCE`].
    pub batch: LogicalPlan,
}

impl Overwritten {
    pub(super) async fn retire(self, increment: &Increment) -> Result<Change> {
        let change = self.by.retire(increment, &self.partitions).await?;
        Ok(Change {
            overwritten: Some(self),
            ..change
        })
    }
}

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

    /// Retires the partitions that the rows of `files`, which were just written, lie in.
    pub async fn retire_those_of(
        &self,
        increment: &Increment,
        files: &Arc<FileSet>,
    ) -> Result<Change> {
        let scan = |rows: Arc<dyn TableProvider>| {
            LogicalPlanBuilder::scan(SOURCE, provider_as_source(rows), None)?.build()
        };
        let batch = scan(Arc::new(FileTable::new(files.clone())))?;
        let one_each = self.one_row_each(files)?;
        let is_counted = one_each.is_none();
        let rows = match one_each {
            Some(rows) => scan(Arc::new(MemTable::try_new(
                rows.schema(),
                vec![vec![rows]],
            )?))?,
            None => batch.clone(),
        };
        let sizes = LogicalPlanBuilder::new(rows)
            .aggregate(numbered(self.of(SOURCE)), [count_all().alias("rows")])?;
        let sizes = increment.planner().evaluate(sizes.build()?).await?.plan();
        let keys = sizes.schema().iter().take(self.0.len()).map(Expr::from);
        let overwritten = Overwritten {
            by: self.clone(),
            partitions: LogicalPlanBuilder::new(sizes.clone())
                .project(keys)?
                .build()?,
            sizes: is_counted.then_some(sizes),
            is_listed: false,
            batch,
        };
        overwritten.retire(increment).await
    }

    /// A row in the partition of each file, if bounds show that none has two.
    fn one_row_each(&self, files: &FileSet) -> Result<Option<RecordBatch>> {
        let mut columns = Vec::new();
        for (name, bucket) in &self.0 {
            let Some(MinMaxStats { min, max, nulls }) =
                files.bounds(files.schema.field_with_name(name)?)
            else {
                return Ok(None);
            };
            let is_known = nulls.iter().all(|it| *it == Nulls::None) && min.null_count() == 0;
            if !is_known || bucket.apply(&min)?.as_ref() != bucket.apply(&max)?.as_ref() {
                return Ok(None);
            }
            columns.push((name, min));
        }
        let columns = columns.into_iter().unique_by(|(name, _)| *name);
        Ok(Some(RecordBatch::try_from_iter(columns)?))
    }

    /// Retires all stored rows in `partitions`: whole files unread, and else row by row.
    pub async fn retire(&self, increment: &Increment, partitions: &LogicalPlan) -> Result<Change> {
        let values = increment
            .planner()
            .collect_as(partitions.clone(), "list the partitions")
            .await?;
        let mut keys = KeySet::default();
        for ((column, bucket), values) in self.0.iter().zip(values.columns()) {
            keys = keys.with_buckets(column, *bucket, values.clone())?;
        }
        let (change, shared_files) = increment.retire_files_within(keys)?;
        change.retire(self.join(partitions, JoinType::RightSemi, (shared_files, DEST))?)
    }
}
