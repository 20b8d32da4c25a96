//! Rows that were computed once and are read several times.

use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{MemTable, TableProvider};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, ident};
use datafusion::physical_plan::stream::RecordBatchReceiverStream;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::TryStreamExt;
use itertools::Itertools;
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::table::cast_exact;
use crate::task::side_by_side;
use crate::write::logical_size;

/// Bytes of rows that one spool keeps in memory. The rest go to a temporary file.
const MEMORY: usize = 256 << 20;

/// The rows of a plan, from [`Planner::evaluate`](super::Planner::evaluate).
#[derive(Debug, Clone)]
pub struct Spool {
    plan: LogicalPlan,
    parts: Vec<Arc<Part>>,
}

impl Spool {
    /// How many rows it holds.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// A plan that reads the rows, with the columns and qualifiers of the plan that gave them.
    pub fn plan(&self) -> LogicalPlan {
        self.plan.clone()
    }

    /// Roughly how much room the rows take.
    pub(crate) fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// The rows of `spools`, which have the same columns, one after another.
    pub(crate) fn concat(spools: &[Self]) -> Result<Self> {
        let columns = spools
            .first()
            .map(|first| first.plan.schema().clone())
            .unwrap_or_else(|| DFSchema::empty().into());
        Self::of_parts(
            &columns,
            spools
                .iter()
                .flat_map(|spool| spool.parts.clone())
                .collect(),
        )
    }

    pub(super) async fn fill(
        columns: DFSchemaRef,
        inputs: Vec<SendableRecordBatchStream>,
    ) -> Result<Self> {
        let share = MEMORY / inputs.len().max(1);
        Self::fill_within(columns, inputs, share).await
    }

    async fn fill_within(
        columns: DFSchemaRef,
        inputs: Vec<SendableRecordBatchStream>,
        share: usize,
    ) -> Result<Self> {
        let schema = numbered(&columns);
        let parts = side_by_side(
            inputs
                .into_iter()
                .map(|input| Part::fill(schema.clone(), input, share))
                .collect_vec(),
        )
        .await?;
        Self::of_parts(&columns, parts.into_iter().map(Arc::new).collect())
    }

    fn of_parts(columns: &DFSchema, parts: Vec<Arc<Part>>) -> Result<Self> {
        let schema = numbered(columns);
        let table: Arc<dyn TableProvider> = if parts.iter().any(|part| part.spill.is_some()) {
            let parts = parts
                .iter()
                .map(|part| part.clone() as Arc<dyn PartitionStream>);
            Arc::new(StreamingTable::try_new(schema.clone(), parts.collect())?)
        } else {
            let parts = parts
                .iter()
                .filter(|part| part.rows > 0)
                .map(|part| part.batches.clone())
                .pad_using(1, |_| Vec::new());
            Arc::new(MemTable::try_new(schema.clone(), parts.collect())?)
        };
        let named = columns.iter().zip(schema.fields());
        let named = named.map(|((qualifier, field), own)| {
            ident(own.name()).alias_qualified(qualifier.cloned(), field.name())
        });
        // Plans compare scans by name alone, and may share work between those that look equal.
        let name = format!("spool_{}", uuid::Uuid::new_v4().simple());
        let plan = LogicalPlanBuilder::scan(name, provider_as_source(table), None)?
            .project(named)?
            .build()?;
        Ok(Self { plan, parts })
    }
}

/// A join's two sides may share names, which a table's columns may not.
fn numbered(columns: &DFSchema) -> SchemaRef {
    let field = |(position, field): (usize, &Arc<Field>)| {
        Field::new(format!("_{position}"), field.data_type().clone(), true)
    };
    Arc::new(Schema::new(
        columns
            .fields()
            .iter()
            .enumerate()
            .map(field)
            .collect::<Fields>(),
    ))
}

/// One partition's rows: the first in memory, then any more on disk.
#[derive(Debug)]
struct Part {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    spill: Option<Arc<NamedTempFile>>,
    rows: usize,
    bytes: usize,
}

impl Part {
    async fn fill(
        schema: SchemaRef,
        mut input: SendableRecordBatchStream,
        memory: usize,
    ) -> Result<Self> {
        let (mut batches, mut rows, mut bytes) = (Vec::new(), 0, 0);
        let mut spill: Option<StreamWriter<BufWriter<NamedTempFile>>> = None;
        while let Some(batch) = input.try_next().await? {
            rows += batch.num_rows();
            bytes += logical_size(&batch);
            let columns = schema.fields().iter().zip(batch.columns());
            let columns = columns.map(|(field, values)| {
                let values = cast_exact(field.name(), values, field.data_type())?;
                // A view would take along all of the buffers that it points into.
                Ok(match values.as_string_view_opt() {
                    Some(text) if bytes > memory => Arc::new(text.gc()) as ArrayRef,
                    _ => values,
                })
            });
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            let batch = RecordBatch::try_new_with_options(
                schema.clone(),
                columns.collect::<Result<_>>()?,
                &options,
            )?;
            if bytes > memory && spill.is_none() {
                spill = Some(StreamWriter::try_new_buffered(
                    NamedTempFile::new().map_err(no_room)?,
                    &schema,
                )?);
            }
            match &mut spill {
                Some(file) => file.write(&batch).map_err(no_room)?,
                None => batches.push(batch),
            }
        }
        let close = |file: StreamWriter<BufWriter<_>>| {
            file.into_inner()
                .map_err(no_room)?
                .into_inner()
                .map_err(no_room)
        };
        Ok(Self {
            schema,
            batches,
            spill: spill.map(close).transpose()?.map(Arc::new),
            rows,
            bytes,
        })
    }
}

fn no_room(cause: impl std::fmt::Display) -> Error {
    Error::file(
        std::env::temp_dir().display(),
        format!("cannot spill a large batch here ({cause}); set TMPDIR to a folder with room"),
    )
}

impl PartitionStream for Part {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStream::builder(self.schema.clone(), 2);
        let (sender, batches, spill) = (stream.tx(), self.batches.clone(), self.spill.clone());
        stream.spawn_blocking(move || {
            let file = spill
                .as_ref()
                .map(|file| File::open(file.path()))
                .transpose()?;
            let spilled = file
                .map(|file| StreamReader::try_new(BufReader::new(file), None))
                .transpose()?;
            for batch in batches
                .into_iter()
                .map(Ok)
                .chain(spilled.into_iter().flatten())
            {
                if sender.blocking_send(Ok(batch?)).is_err() {
                    break;
                }
            }
            Ok(())
        });
        stream.build()
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::SessionContext;

    use super::*;

    #[tokio::test]
    async fn rows_beyond_the_memory_come_back_from_disk_in_order() {
        let context = SessionContext::new();
        let rows = context.sql("select value, arrow_cast('a long enough text ' || value, 'Utf8View') as text from range(50000)").await.unwrap();
        let columns = Arc::new(rows.schema().clone());
        let input = rows.clone().sort_by(vec![ident("value")]).unwrap();
        let spool = Spool::fill_within(
            columns,
            vec![input.clone().execute_stream().await.unwrap()],
            600_000,
        )
        .await
        .unwrap();
        assert_eq!(spool.rows(), 50_000);
        let expected = input.to_string().await.unwrap();
        for _ in 0..2 {
            let read = context.execute_logical_plan(spool.plan()).await.unwrap();
            assert_eq!(read.to_string().await.unwrap(), expected);
        }
    }
}
