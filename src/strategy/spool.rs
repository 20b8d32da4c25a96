//! Rows that were computed once and are read several times.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::datasource::provider_as_source;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableType, ident};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::StreamExt;
use itertools::Itertools;

use crate::error::Result;
use crate::memory::{Budget, Held, Spilled, logical_size, stream_of};
use crate::table::cast_exact;
use crate::task::side_by_side;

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
        budget: &Budget,
    ) -> Result<Self> {
        let schema = numbered(&columns);
        let parts = side_by_side(
            inputs
                .into_iter()
                .map(|input| Part::fill(schema.clone(), input, budget.clone()))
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
            let batches = parts
                .iter()
                .filter(|part| part.rows > 0)
                .map(|part| part.held.batches.clone())
                .pad_using(1, |_| Vec::new());
            Arc::new(InMemory {
                table: MemTable::try_new(schema.clone(), batches.collect())?,
                _parts: parts.clone(),
            })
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

/// Rows that count against the memory limit for as long as a plan can read them.
#[derive(Debug)]
struct InMemory {
    table: MemTable,
    _parts: Vec<Arc<Part>>,
}

#[async_trait]
impl TableProvider for InMemory {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> datafusion::error::Result<Arc<dyn ExecutionPlan>> {
        self.table.scan(state, projection, filters, limit).await
    }
}

/// One partition's rows: the first in memory, then any more on disk.
#[derive(Debug)]
struct Part {
    held: Held,
    spill: Option<Spilled>,
    rows: usize,
    bytes: usize,
}

impl Part {
    async fn fill(
        schema: SchemaRef,
        input: SendableRecordBatchStream,
        budget: Budget,
    ) -> Result<Self> {
        let own = schema.clone();
        let batches = input.map(move |batch| {
            let batch = batch?;
            let columns = own.fields().iter().zip(batch.columns());
            let columns =
                columns.map(|(field, values)| cast_exact(field.name(), values, field.data_type()));
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(
                own.clone(),
                columns.collect::<Result<_>>()?,
                &options,
            )?)
        });
        let (held, spill) = budget.keep(stream_of(schema, batches)).await?;
        let (rows, bytes) = spill.as_ref().map_or((0, 0), |it| (it.rows, it.bytes));
        Ok(Self {
            rows: rows + held.rows(),
            bytes: bytes + held.batches.iter().map(logical_size).sum::<usize>(),
            held,
            spill,
        })
    }
}

impl PartitionStream for Part {
    fn schema(&self) -> &SchemaRef {
        &self.held.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let held = futures::stream::iter(self.held.batches.clone()).map(Ok);
        let spilled = futures::stream::iter(self.spill.as_ref().map(Spilled::read));
        stream_of(self.held.schema.clone(), held.chain(spilled.flatten()))
    }
}
