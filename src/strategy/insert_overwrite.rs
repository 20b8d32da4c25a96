//! `insert_overwrite`: whole partitions retire, and the batch arrives.

use async_trait::async_trait;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::partitions::{Overwritten, Partitioning};
use super::{Change, Granularity, Increment, SOURCE, Strategy, WriteMode};
use crate::delta::type_name;
use crate::error::{Error, Result};
use crate::exec::conform::stored_as;
use crate::exec::{Planner, column_position};
use crate::prune::{Bucket, Calendar};

/// A column, and how its values fall into partitions. NULL is a partition like any other.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PartitionBy {
    column: String,
    bucket: Bucket,
}

impl PartitionBy {
    /// One partition for each value.
    pub fn column(name: impl Into<String>) -> Self {
        Self {
            column: name.into(),
            bucket: Bucket::Value,
        }
    }

    /// One partition for each hour, day, month or year of a date or timestamp, in UTC.
    pub fn time(name: impl Into<String>, granularity: Granularity) -> Self {
        Self {
            column: name.into(),
            bucket: Bucket::Time(Calendar::utc(granularity)),
        }
    }

    /// Partitions of `interval` integers each, one of which begins at `start`.
    pub fn range(name: impl Into<String>, start: i64, interval: i64) -> Self {
        Self {
            column: name.into(),
            bucket: Bucket::Range { start, interval },
        }
    }

    fn field(&self, columns: &DFSchema) -> Result<FieldRef> {
        let field =
            columns.fields()[column_position("partition_by", &self.column, columns)?].clone();
        if self.bucket.accepts(field.data_type()) {
            return Ok(field);
        }
        let needed = match self.bucket {
            Bucket::Value => "a column that is not nested",
            Bucket::Time(_) => "a date or timestamp",
            Bucket::Range { .. } => "an integer, and an interval above zero",
        };
        Err(Error::Config(format!(
            "partition_by needs {needed}, but \"{}\" is {}; cast it in the model, or correct partition_by",
            field.name(),
            type_name(field.data_type()),
        )))
    }
}

/// Replaces the partitions that the batch has rows in, or else a listed set of them.
///
/// A run fails if the batch has only a part of what the model gives for such a partition on a full
/// refresh. To find that out, the model's function may be called again, as for a first build.
#[derive(Debug, Clone)]
pub struct InsertOverwrite {
    partition_by: Vec<PartitionBy>,
    partitions: Vec<String>,
}

impl InsertOverwrite {
    /// Replaces each combination of these partitions that occurs in the batch.
    pub fn new(partition_by: Vec<PartitionBy>) -> Self {
        Self {
            partition_by,
            partitions: Vec::new(),
        }
    }

    /// Replaces exactly the partitions that hold these SQL values, even where the batch has no rows.
    pub fn partitions(self, partitions: Vec<String>) -> Self {
        Self { partitions, ..self }
    }

    fn fields(&self, columns: &DFSchema) -> Result<Vec<FieldRef>> {
        if self.partition_by.is_empty() {
            return Err(Error::Config(
                "insert_overwrite needs partition_by; to replace the whole table, leave out Model::incremental".into(),
            ));
        }
        if self.partition_by.len() > 1 && !self.partitions.is_empty() {
            return Err(Error::Config(
                "partitions can only be listed for a single partition_by column".into(),
            ));
        }
        self.partition_by
            .iter()
            .map(|by| by.field(columns))
            .collect()
    }

    /// The listed partitions, one a row.
    async fn listed(&self, planner: &Planner, field: &FieldRef) -> Result<Option<LogicalPlan>> {
        let mut rows = Vec::new();
        for text in &self.partitions {
            let partition = |value| self.partition_by[0].bucket.expr(stored_as(value, field));
            rows.push(vec![lit(planner
                .value("partitions", text, partition)
                .await?)]);
        }
        Ok(if rows.is_empty() {
            None
        } else {
            Some(LogicalPlanBuilder::values(rows)?.build()?)
        })
    }

    fn change<'a>(&'a self, increment: &'a Increment) -> BoxFuture<'a, Result<Change>> {
        Box::pin(async move {
            let planner = increment.planner();
            let fields = self.fields(increment.batch().schema())?;
            let listed = self.listed(planner, &fields[0]).await?;
            let by = Partitioning(
                fields
                    .iter()
                    .zip(&self.partition_by)
                    .map(|(field, by)| (field.name().clone(), by.bucket))
                    .collect(),
            );
            let Some(listed) = listed else {
                // The batch streams to its files, however large it is.
                return Ok(Change {
                    replace: Some((by, increment.batch())),
                    ..Change::none()
                });
            };
            let batch = planner.evaluate(increment.batch()).await?;
            let outside = by.join(&listed, JoinType::RightAnti, (batch.plan(), SOURCE))?;
            if let Some(partition) = planner.example(outside, by.of(SOURCE)).await? {
                return Err(Error::Rows(format!(
                    "the batch has rows in the partition {} = {}, which is not among partitions, so each run would add \
                     them again; filter the model to the listed partitions, or list this one too",
                    fields[0].name(),
                    partition.iter().join(", "),
                )));
            }
            let overwritten = Overwritten {
                by,
                partitions: listed,
                sizes: None,
                is_listed: true,
                batch: batch.plan(),
            };
            overwritten.retire(increment).await?.arrive(batch.plan())
        })
    }
}

#[async_trait]
impl Strategy for InsertOverwrite {
    fn name(&self) -> &str {
        "insert_overwrite"
    }

    fn describe(&self) -> String {
        let columns = self.partition_by.iter().map(|by| &by.column).join(", ");
        let which = match self.partitions.is_empty() {
            true => "each partition that has a selected row".to_owned(),
            false => format!("the partitions {}", self.partitions.join(", ")),
        };
        format!("insert_overwrite by {columns}: replaces {which}")
    }

    fn write_mode(&self) -> WriteMode {
        WriteMode::ReplacePartitions
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        self.change(increment).await
    }

    async fn partitions(&self, _: &Planner, columns: &DFSchema) -> Result<Vec<Expr>> {
        let fields = self.fields(columns)?;
        Ok(self
            .partition_by
            .iter()
            .zip(fields)
            .map(|(by, field)| by.bucket.expr(ident(field.name())))
            .collect())
    }
}
