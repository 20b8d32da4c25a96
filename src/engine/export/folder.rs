//! Writes a folder of partitions, and deletes what earlier writes left there.

use datafusion::arrow::array::{Array, AsArray, RecordBatch};
use datafusion::arrow::compute::partition;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident};
use futures::TryStreamExt;
use itertools::Itertools;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use uuid::Uuid;

use super::file::OpenFile;
use super::record::{self, Paths, Pending, RECORD};
use super::{Export, PARTITION, file_columns, stream};
use crate::catalog::Scope;
use crate::error::{Result, Warning};
use crate::storage::Location;

const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// Which files readers find after a write.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Holds {
    Nothing,
    /// Only those of that write, which have its columns and types.
    New,
    Others,
}

pub(super) struct Folder<'a> {
    pub export: &'a Export,
    pub scope: &'a Scope,
    pub place: Location,
}

impl Folder<'_> {
    /// Writes `rows`, whose partition values follow the columns of `schema`, and counts them.
    /// The new files stay pending if earlier ones are kept.
    pub async fn write(
        &self,
        rows: LogicalPlan,
        schema: &SchemaRef,
        id: Uuid,
    ) -> Result<(u64, Holds, Option<Pending>)> {
        let keys = rows.schema().fields().iter().skip(schema.fields().len());
        let keys = keys.map(|field| field.name().clone()).collect_vec();
        // All of the query runs before any file is replaced, since it may fail, or read them.
        let spool = self.scope.planner().evaluate(rows).await?;
        let name = self.export.file_name(id);
        let planned = match spool.rows() {
            0 => Paths::new(),
            _ => self.paths(spool.plan(), &keys, &name).await?,
        };
        let begun = Pending::begin(self.export, &self.place, id, &planned, self.scope.meter());
        let (pending, found) = begun.await?;
        if let Err(error) = self.write_files(spool.plan(), schema, &keys, &name).await {
            // What cannot be deleted now stays pending for the next write.
            _ = pending.settle(false).await;
            return Err(error);
        }
        let (rows, holds) = (spool.rows() as u64, self.tidy(planned, found).await?);
        if self.export.keeps_earlier {
            return Ok((rows, holds, Some(pending)));
        }
        pending.settle(true).await?;
        Ok((rows, holds, None))
    }

    /// The file of each partition that `rows` have.
    async fn paths(&self, rows: LogicalPlan, keys: &[String], name: &str) -> Result<Paths> {
        if keys.is_empty() {
            return Ok(Paths::from([name.to_owned()]));
        }
        let partitions = LogicalPlanBuilder::new(rows)
            .aggregate(keys.iter().map(ident), Vec::<Expr>::new())?
            .build()?;
        let partitions = self.scope.planner().collect(partitions).await?;
        let path = |row| partition_path(keys, &partitions, row) + name;
        Ok((0..partitions.num_rows()).map(path).collect())
    }

    async fn write_files(
        &self,
        rows: LogicalPlan,
        schema: &SchemaRef,
        keys: &[String],
        name: &str,
    ) -> Result<()> {
        let mut sorted = LogicalPlanBuilder::new(rows);
        if !keys.is_empty() {
            sorted = sorted.sort(keys.iter().map(|key| ident(key).sort(true, false)))?;
        }
        let mut batches = stream(self.scope, &sorted.build()?).await?;
        let mut open = None::<(String, OpenFile)>;
        while let Some(batch) = batches.try_next().await? {
            let runs = match &batch.columns()[schema.fields().len()..] {
                _ if batch.num_rows() == 0 => continue,
                [] => std::iter::once(0..batch.num_rows()).collect(),
                keys => partition(keys)?.ranges(),
            };
            for run in runs {
                let path = partition_path(keys, &batch, run.start) + name;
                if let Some((_, full)) = open.take_if(|(last, _)| *last != path) {
                    full.finish().await?;
                }
                if open.is_none() {
                    let file = OpenFile::new(self.export, self.place.join(&path)?, schema)?;
                    open = Some((path, file));
                }
                if let Some((_, file)) = &mut open {
                    let rows = batch.slice(run.start, run.len());
                    file.write(&file_columns(&rows, schema)?).await?;
                }
            }
        }
        match open {
            Some((_, last)) => last.finish().await,
            None => Ok(()),
        }
    }

    /// Deletes those of the files `found` that earlier writes left and this one did not replace.
    async fn tidy(&self, written: Paths, found: Paths) -> Result<Holds> {
        let (export, earlier) = (self.export, record::get(&self.place, RECORD).await?);
        let (mut ours, mut foreign) = (written.clone(), Vec::new());
        for path in &found - &written {
            if !earlier.contains(&path) {
                foreign.extend(export.is_read(&path).then_some(path));
            } else if export.keeps_earlier {
                ours.insert(path);
            } else {
                record::delete(&self.place, &path).await?;
            }
        }
        record::put(&self.place, RECORD, &ours).await?;
        if let Some(path) = foreign.first().filter(|_| !export.keeps_earlier) {
            let cause = format!(
                "that accrete did not write, such as {path}; they are left, and are read with the new rows"
            );
            let location = export.location.clone();
            self.scope
                .meter()
                .warn(Warning::StrayFiles { location, cause });
        }
        let has_others =
            !foreign.is_empty() || (&ours - &written).iter().any(|path| export.is_read(path));
        Ok(match (has_others, written.is_empty()) {
            (true, _) => Holds::Others,
            (false, false) => Holds::New,
            (false, true) => Holds::Nothing,
        })
    }
}

/// `key=value/` for each partition value of a row. They are its last columns.
fn partition_path(keys: &[String], rows: &RecordBatch, row: usize) -> String {
    let values = &rows.columns()[rows.num_columns() - keys.len()..];
    let folders = keys.iter().zip(values).map(|(key, values)| {
        let key = utf8_percent_encode(key.strip_prefix(PARTITION).unwrap_or(key), ESCAPED);
        match values.as_string_view_opt().filter(|it| it.is_valid(row)) {
            Some(values) => format!("{key}={}/", escaped(values.value(row))),
            None => format!("{key}={NULL_PARTITION}/"),
        }
    });
    folders.collect()
}

/// Readers look for the names of NULL before they decode escapes, so text that has such a name
/// gets its first letter escaped.
fn escaped(text: &str) -> String {
    match text {
        "NULL" => "%4EULL".to_owned(),
        NULL_PARTITION => format!("%5F{}", &text[1..]),
        _ => utf8_percent_encode(text, ESCAPED).to_string(),
    }
}
