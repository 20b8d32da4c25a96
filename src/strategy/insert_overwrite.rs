//! `insert_overwrite`: whole partitions retire, and the batch arrives.

use async_trait::async_trait;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::{DFSchema, JoinType, ScalarValue};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::conform::stored_as;
use super::key::{column_of, join_null_safe};
use super::planner::{column_position, select};
use super::{Bucket, Change, DEST, Granularity, Increment, KeySet, Planner, SOURCE, Strategy};
use crate::error::{Error, Result};
use crate::table::type_name;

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
            bucket: Bucket::Time(granularity),
        }
    }

    /// Partitions of `interval` integers each, one of which begins at `start`.
    pub fn range(name: impl Into<String>, start: i64, interval: i64) -> Self {
        Self {
            column: name.into(),
            bucket: Bucket::Range { start, interval },
        }
    }

    /// The partition of each of the rows that have `columns`.
    pub(crate) fn expr(&self, columns: &DFSchema) -> Result<Expr> {
        let position = column_position("partition_by", &self.column, columns)?;
        self.field(columns)?;
        Ok(self
            .bucket
            .expr(Expr::from(columns.qualified_field(position))))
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
                "insert_overwrite needs partition_by; to replace the whole table, use materialized='table'".into(),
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

    /// The partition of each row that `relation` qualifies.
    fn of(&self, fields: &[FieldRef], relation: &str) -> Vec<Expr> {
        self.partition_by
            .iter()
            .zip(fields)
            .map(|(by, field)| by.bucket.expr(column_of(relation, field.name())))
            .collect()
    }

    /// The listed partitions, one a row.
    async fn listed(&self, planner: &Planner, field: &FieldRef) -> Result<Option<LogicalPlan>> {
        let mut rows = Vec::new();
        for text in &self.partitions {
            let value = stored_as(
                planner.expr("partitions", text, &DFSchema::empty()).await?,
                field,
            );
            let row = select(
                LogicalPlanBuilder::empty(true).build()?,
                vec![self.partition_by[0].bucket.expr(value)],
            )?;
            let row = planner
                .collect(row.build()?)
                .await
                .map_err(|cause| Error::Config(format!("partitions \"{text}\": {cause}")))?;
            rows.push(vec![Expr::Literal(
                ScalarValue::try_from_array(row.column(0), 0)?,
                None,
            )]);
        }
        Ok(if rows.is_empty() {
            None
        } else {
            Some(LogicalPlanBuilder::values(rows)?.build()?)
        })
    }
}

#[async_trait]
impl Strategy for InsertOverwrite {
    fn name(&self) -> &str {
        "insert_overwrite"
    }

    async fn plan(&self, increment: &Increment) -> Result<Change> {
        let planner = increment.planner();
        let fields = self.fields(increment.batch().schema())?;
        let listed = self.listed(planner, &fields[0]).await?;
        let batch = planner.evaluate(increment.batch()).await?;
        let within = |rows, relation, kind, partitions: &LogicalPlan| {
            let on = partitions
                .schema()
                .columns()
                .into_iter()
                .map(Expr::Column)
                .zip(self.of(&fields, relation));
            join_null_safe(partitions.clone(), kind, rows, on.collect())
        };
        let partitions = match listed {
            Some(listed) => {
                let outside = within(batch.plan(), SOURCE, JoinType::RightAnti, &listed)?;
                if let Some(partition) = planner.example(outside, self.of(&fields, SOURCE)).await? {
                    return Err(Error::Rows(format!(
                        "the batch has rows in the partition {} = {}, which is not among partitions, so each run would add \
                         them again; filter the model to the listed partitions, or list this one too",
                        fields[0].name(),
                        partition.iter().join(", "),
                    )));
                }
                listed
            }
            None if batch.rows() == 0 => return Ok(Change::none()),
            None => planner
                .evaluate(
                    select(batch.plan(), self.of(&fields, SOURCE))?
                        .distinct()?
                        .build()?,
                )
                .await?
                .plan(),
        };

        let values = planner.collect(partitions.clone()).await?;
        let mut keys = KeySet::default();
        for ((by, field), values) in self.partition_by.iter().zip(&fields).zip(values.columns()) {
            keys = keys.with_buckets(field.name(), by.bucket, values.clone())?;
        }
        let (change, shared_files) = increment.retire_files_within(keys)?;
        change
            .retire(within(
                shared_files,
                DEST,
                JoinType::RightSemi,
                &partitions,
            )?)?
            .arrive(batch.plan())
    }

    async fn build(&self, _: &Planner, batch: LogicalPlan) -> Result<LogicalPlan> {
        self.fields(batch.schema())?;
        Ok(batch)
    }

    fn partition_by(&self) -> &[PartitionBy] {
        &self.partition_by
    }
}
