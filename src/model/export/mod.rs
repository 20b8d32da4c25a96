//! Writes a query's rows as plain files outside the lake.
//!
//! Each file appears whole. A folder of partitions holds a record of the files that were written
//! to it, and only those are ever deleted.

mod file;
mod options;

use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::partition;
use datafusion::arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::physical_plan::{SendableRecordBatchStream, execute_stream};
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use uuid::Uuid;

pub(crate) use options::{Export, Format};

use self::file::OpenFile;
use crate::catalog::{Scope, TableName};
use crate::error::{Error, Result};
use crate::sql;
use crate::storage::Location;
use crate::table::{cast_exact, check_distinct_names, find_field};

const RECORD: &str = ".accrete-files.json";
const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

pub(super) struct Written {
    pub rows: u64,
    /// A query for what the location now holds.
    pub query: String,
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
                scope.meter().warn(format!(
                    "{} is for the files of ordinary runs, so this trial leaves it as it is",
                    self.location
                ));
                return Ok(None);
            }
            let (rows, schema) = self.shaped(rows)?;
            let (rows, has_files) = if self.is_folder() {
                self.write_folder(scope, &place, rows, &schema, id).await?
            } else {
                let rows = self.write_file(scope, place, &rows, &schema).await?;
                (rows, rows > 0 || self.format == Format::Parquet)
            };
            scope.forget_files();
            scope.meter().wrote_rows(rows);
            let query = match has_files {
                true => self.reader(schema.fields()),
                false => options::no_rows(&columns),
            };
            Ok(Some(Written { rows, query }))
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
                (Format::Json, time) if time.is_temporal() => Some(DataType::Utf8View),
                (_, DataType::Null) => Some(DataType::Int32),
                _ => None,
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
            let name = format!("__partition {}", own.field(position).name());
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

    /// How many rows were written, and whether readers will find any file.
    async fn write_folder(
        &self,
        scope: &Scope,
        folder: &Location,
        rows: LogicalPlan,
        schema: &SchemaRef,
        id: Uuid,
    ) -> Result<(u64, bool)> {
        let width = schema.fields().len();
        let keys = rows.schema().fields().iter().skip(width);
        let keys = keys.map(|field| field.name().clone()).collect_vec();
        // All of the query runs before any file is replaced, since it may fail, or read them.
        let spool = scope.planner().evaluate(rows).await?;
        let mut sorted = LogicalPlanBuilder::new(spool.plan());
        if !keys.is_empty() {
            sorted = sorted.sort(keys.iter().map(|key| ident(key).sort(true, false)))?;
        }
        let (mut batches, name) = (stream(scope, &sorted.build()?).await?, self.file_name(id));
        let (mut written, mut open) = (BTreeSet::new(), None::<OpenFile>);
        let earlier = recorded(folder).await?;
        while let Some(batch) = batches.try_next().await? {
            let runs = match &batch.columns()[width..] {
                _ if batch.num_rows() == 0 => continue,
                [] => std::iter::once(0..batch.num_rows()).collect(),
                keys => partition(keys)?.ranges(),
            };
            for run in runs {
                let rows = batch.slice(run.start, run.len());
                let path = partition_path(&keys, &rows, width) + &name;
                if written.insert(path.clone()) {
                    let next = OpenFile::new(self, folder.join(&path)?, schema)?;
                    if let Some(full) = open.replace(next) {
                        full.finish().await?;
                    }
                }
                if let Some(file) = &mut open {
                    file.write(&file_columns(&rows, schema)?).await?;
                }
            }
        }
        if let Some(last) = open {
            last.finish().await?;
        }
        let has_files = self.tidy(scope, folder, written, earlier).await?;
        Ok((spool.rows() as u64, has_files))
    }

    /// Deletes what earlier writes left and this one did not replace. Tells whether any file remains to be read.
    async fn tidy(
        &self,
        scope: &Scope,
        folder: &Location,
        mut ours: BTreeSet<String>,
        earlier: BTreeSet<String>,
    ) -> Result<bool> {
        let mut foreign = Vec::new();
        for path in files_in(folder).await? {
            if ours.contains(&path) {
                continue;
            } else if !earlier.contains(&path) {
                foreign.extend(self.is_read(&path).then_some(path));
            } else if self.keeps_earlier {
                ours.insert(path);
            } else {
                folder.store().delete(folder.join(&path)?.path()).await?;
            }
        }
        let record = serde_json::to_vec_pretty(&ours).map_err(Error::external)?;
        folder
            .store()
            .put(folder.join(RECORD)?.path(), record.into())
            .await?;
        if let Some(path) = foreign.first().filter(|_| !self.keeps_earlier) {
            scope.meter().warn(format!(
                "{} holds files that accrete did not write, such as {path}; they are left, and are read with the new rows",
                self.location
            ));
        }
        Ok(!foreign.is_empty() || ours.iter().any(|path| self.is_read(path)))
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
    let plan = scope.state().create_physical_plan(rows).await?;
    Ok(execute_stream(plan, scope.state().task_ctx())?)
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

/// `key=value/` for each partition value of the first row. They follow `width` other columns.
fn partition_path(keys: &[String], rows: &RecordBatch, width: usize) -> String {
    let folders = keys
        .iter()
        .zip(&rows.columns()[width..])
        .map(|(key, values)| {
            let key = utf8_percent_encode(key.trim_start_matches("__partition "), ESCAPED);
            match values
                .as_string_view_opt()
                .filter(|values| values.is_valid(0))
            {
                Some(values) => format!("{key}={}/", utf8_percent_encode(values.value(0), ESCAPED)),
                None => format!("{key}={NULL_PARTITION}/"),
            }
        });
    folders.collect()
}

/// The paths of the files below `folder`, from there.
async fn files_in(folder: &Location) -> Result<Vec<String>> {
    let files: Vec<_> = folder
        .store()
        .list(Some(folder.path()))
        .try_collect()
        .await?;
    let paths = files.iter().filter_map(|file| {
        let mut below = file
            .location
            .prefix_match(folder.path())?
            .map(|it| it.as_ref().to_owned());
        Some(below.join("/"))
    });
    Ok(paths.collect())
}

/// The files that earlier writes recorded. Without a record that can be read, none is ours.
async fn recorded(folder: &Location) -> Result<BTreeSet<String>> {
    let file = folder.join(RECORD)?;
    match file.store().get(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(BTreeSet::new()),
        found => Ok(serde_json::from_slice(&found?.bytes().await?).unwrap_or_default()),
    }
}
