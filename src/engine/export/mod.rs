//! Writes a query's rows as plain files outside the lake.
//!
//! Each file appears whole.

mod file;
mod folder;
mod options;
mod parquet;
mod reader;
mod record;
mod unchanged;

use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_plan::SendableRecordBatchStream;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use uuid::Uuid;

pub(crate) use options::{Export, Format};
pub(super) use record::Pending;
pub(super) use unchanged::Repeatable;

use self::file::OpenFile;
use self::folder::{Folder, Holds};
use self::record::files_in;
use crate::catalog::{Scope, TableName};
use crate::delta::{cast_exact, check_distinct_names, find_field};
use crate::error::{Error, Result, Warning};
use crate::exec::Runnable;
use crate::phase::Phase;
use crate::sql;
use crate::storage::Location;
use crate::table::Sandbox;

/// Starts the name of a column that holds a partition value as text.
const PARTITION: &str = "__partition ";

pub(super) struct Written {
    pub rows: u64,
    /// A query for what the location now holds.
    pub query: String,
    /// Files added to those of earlier writes, whose rows a second try would add again.
    pub pending: Option<Pending>,
}

impl Export {
    /// Writes `rows`. `id` is the `{uuid}` of file names, so that a second attempt replaces the first's.
    /// A trial leaves a location that holds or keeps other files as it is, and gives `None`.
    pub(super) fn write<'a>(
        &'a self,
        scope: &'a Scope,
        rows: LogicalPlan,
        trial: bool,
        id: Uuid,
    ) -> BoxFuture<'a, Result<Option<Written>>> {
        Box::pin(async move {
            let columns = rows.schema().fields().clone();
            check_distinct_names(&columns)?;
            let place = scope.catalog().locate(&self.location)?;
            check_outside_tables(scope, &place).await?;
            let place = place.metered(scope.meter());
            if trial && (self.keeps_earlier || self.is_taken(&place).await?) {
                scope.meter().warn(Warning::TrialNotWritten(format!(
                    "{} is for the files of ordinary runs, so this trial leaves it as it is",
                    self.location
                )));
                return Ok(None);
            }
            let (rows, schema) = self.shaped(rows)?;
            // A file outside the lake cannot be taken back, so the rows are only computed.
            if Sandbox::of(scope.state()).is_some() {
                let batches = stream(scope, &rows).await?;
                let rows = batches.try_fold(0, |rows, batch| {
                    std::future::ready(Ok(rows + batch.num_rows() as u64))
                });
                let query = self.reader(&columns, Holds::Nothing);
                return Ok(Some(Written {
                    rows: rows.await?,
                    query,
                    pending: None,
                }));
            }
            let (rows, holds, pending) = if self.is_folder() {
                let folder = Folder {
                    export: self,
                    scope,
                    place,
                };
                folder.write(rows, &schema, id).await?
            } else {
                match self.write_file(scope, place, &rows, &schema).await? {
                    0 if self.format != Format::Parquet => (0, Holds::Nothing, None),
                    rows => (rows, Holds::New, None),
                }
            };
            scope.forget_files();
            scope.meter().wrote_rows(rows);
            let query = self.reader(&columns, holds);
            Ok(Some(Written {
                rows,
                query,
                pending,
            }))
        })
    }

    async fn is_taken(&self, place: &Location) -> Result<bool> {
        if self.is_folder() {
            return Ok(!files_in(place).await?.is_empty());
        }
        match place.store().head(place.path()).await {
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            found => Ok(found.map(|_| true)?),
        }
    }

    /// A plan of the files' columns followed by each partition value as text, and the files' schema.
    fn shaped(&self, rows: LogicalPlan) -> Result<(LogicalPlan, SchemaRef)> {
        let own = rows.schema().clone();
        let column = |position: usize, to: Option<DataType>| {
            let value = Expr::from(own.qualified_field(position));
            match to.filter(|to| to != own.field(position).data_type()) {
                Some(to) => sql::cast(value, &own, &to),
                None => Ok(value),
            }
        };
        let keys = self.partition_by.iter().map(|name| {
            let found = find_field(own.fields(), name).map(|(position, _)| position);
            found.ok_or_else(|| {
                let names = own.fields().iter().map(|field| field.name()).join(", ");
                Error::Config(format!(
                    "partition_by names \"{name}\", but the columns are {names}"
                ))
            })
        });
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let mut values = Vec::new();
        for (position, field) in own.fields().iter().enumerate() {
            let to = match (self.format, field.data_type()) {
                _ if keys.contains(&position) && !self.writes_partition_columns => continue,
                (Format::Csv, _) => Some(DataType::Utf8View),
                (_, DataType::Null) => Some(DataType::Int32),
                (Format::Json, found) => Some(sql::map_leaf_types(found, &mut |leaf| match leaf
                    .is_temporal()
                    || leaf.is_binary()
                {
                    true => DataType::Utf8View,
                    false => leaf.clone(),
                })),
                (Format::Parquet, found) => {
                    Some(sql::map_leaf_types(found, &mut parquet::written_type))
                }
            };
            values.push(column(position, to)?.alias(field.name()));
        }
        let width = values.len();
        if width == 0 {
            return Err(Error::Config(
                "partition_by leaves no column for the files".into(),
            ));
        }
        for position in keys {
            let name = format!("{PARTITION}{}", own.field(position).name());
            values.push(column(position, Some(DataType::Utf8View))?.alias(name));
        }
        let rows = LogicalPlanBuilder::new(rows).project(values)?.build()?;
        let fields = rows.schema().fields().iter().take(width);
        let fields: Fields = fields
            .map(|it| it.as_ref().clone().with_nullable(true))
            .collect();
        Ok((rows, Arc::new(Schema::new(fields))))
    }

    async fn write_file(
        &self,
        scope: &Scope,
        place: Location,
        rows: &LogicalPlan,
        schema: &SchemaRef,
    ) -> Result<u64> {
        let (mut file, mut count) = (OpenFile::new(self, place, schema)?, 0);
        let mut batches = stream(scope, rows).await?;
        while let Some(batch) = batches.try_next().await? {
            count += batch.num_rows() as u64;
            file.write(&file_columns(&batch, schema)?).await?;
        }
        file.finish().await.map(|()| count)
    }
}

/// A file there could pass for an entry of the log, replace rows, or be removed by `vacuum`.
async fn check_outside_tables(scope: &Scope, place: &Location) -> Result<()> {
    let path = place.to_string();
    let below = path.strip_prefix(&format!("{}/", scope.catalog().lake));
    let parts = below.and_then(|below| below.split('/').next_tuple());
    let table =
        parts.and_then(|(database, schema, name)| TableName::new(database, schema, name).ok());
    let is_inside = match table {
        _ if path.to_lowercase().split('/').contains(&"_delta_log") => true,
        Some(table) => scope.version(&table).await?.is_some(),
        None => false,
    };
    if is_inside {
        let cause = "this lies in a table's folder; write files outside the lake";
        return Err(Error::file(path, cause));
    }
    Ok(())
}

async fn stream(scope: &Scope, rows: &LogicalPlan) -> Result<SendableRecordBatchStream> {
    let rows = Runnable::new(scope.state(), rows).await;
    rows.start(Phase::Write, "export rows").await?.stream()
}

fn file_columns(rows: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = rows.columns().iter().zip(schema.fields());
    let columns =
        columns.map(|(values, field)| cast_exact(field.name(), values, field.data_type()));
    Ok(RecordBatch::try_new(
        schema.clone(),
        columns.collect::<Result<_>>()?,
    )?)
}
