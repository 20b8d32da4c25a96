//! A spool: rows that are computed once and read several times, spilled to disk if they are many.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::common::stats::Precision;
use datafusion::common::{DFSchema, DFSchemaRef, Statistics};
use datafusion::execution::{SendableRecordBatchStream, SessionState, TaskContext};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, TableType, Union};
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::batch_filter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use itertools::Itertools;

use crate::delta::cast_batch;
use crate::error::Result;
use crate::exec::memory::{Budget, BufferedRows, SpilledRows, logical_size, stream_of};
use crate::exec::{Kept, Runnable};
use crate::metrics::OperatorMetrics;
use crate::phase::Phase;
use crate::storage::Meter;
use crate::task::try_join_spawned;

/// What the rows of a spool are for.
pub(crate) enum Purpose {
    /// Several plans read them. Those that fail the condition are left out, and counted on the meter.
    Reuse(Option<(PhysicalExprRef, Arc<Meter>)>),
    /// They stand for a subplan. If they come as one stream, as those of a CSV file do, they keep its order.
    Subplan,
}

impl Purpose {
    pub fn title(&self) -> &'static str {
        match self {
            Self::Reuse(_) => "spool rows for reuse",
            Self::Subplan => "compute a shared subplan",
        }
    }
}

/// The rows of a plan, from [`Planner::evaluate`](super::Planner::evaluate).
#[derive(Debug, Clone)]
pub struct Spool {
    plan: LogicalPlan,
    parts: Vec<Arc<Part>>,
    /// The rows that workers have computed.
    kept: Vec<Kept>,
}

impl Spool {
    /// How many rows it holds.
    pub fn rows(&self) -> usize {
        let parts = self.parts.iter().map(|part| part.rows);
        parts.chain(self.kept.iter().map(|kept| kept.rows)).sum()
    }

    /// A plan that reads the rows, with the columns and qualifiers of the plan that gave them.
    pub fn plan(&self) -> LogicalPlan {
        self.plan.clone()
    }

    /// Roughly how much room the rows take in this process.
    pub(crate) fn bytes(&self) -> usize {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// The rows that are in this process, which are all if it is [held](super::Planner::hold). Each call gives the same order.
    pub(crate) fn stream(&self) -> SendableRecordBatchStream {
        let parts = futures::stream::iter(self.parts.clone());
        let schema = Self::schema(self.plan.schema());
        stream_of(schema, parts.flat_map(|part| part.stream()))
    }

    /// The rows of `spools`, which have the same columns.
    pub(crate) fn concat(spools: &[Self]) -> Result<Self> {
        let columns = spools
            .first()
            .map(|first| first.plan.schema().clone())
            .unwrap_or_else(|| DFSchema::empty().into());
        Self::new(
            &columns,
            spools.iter().flat_map(|it| it.parts.clone()).collect(),
            spools.iter().flat_map(|it| it.kept.clone()).collect(),
            false,
        )
    }

    /// Runs `plan`, on the session's workers if they take it.
    pub(crate) fn of<'a>(
        state: &'a Arc<SessionState>,
        plan: &'a LogicalPlan,
        purpose: Purpose,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            let columns = plan.schema().clone();
            let title = purpose.title();
            let (condition, keeps_order) = match purpose {
                Purpose::Reuse(condition) => (condition, false),
                Purpose::Subplan => (None, true),
            };
            let plan = Runnable::new(state, plan).await;
            if let Some(job) = plan.job(false).await? {
                let kept = job.keep(Self::schema(&columns), condition.map(|it| it.0));
                let kept = vec![Phase::Evaluate.time(kept).await?];
                return Self::new(&columns, Vec::new(), kept, keeps_order);
            }
            let filtered = |rows: SendableRecordBatchStream| {
                let Some((condition, meter)) = condition.clone() else {
                    return rows;
                };
                let schema = rows.schema();
                let kept = rows.map(move |all| {
                    let all = all?;
                    let kept = batch_filter(&all, &condition)?;
                    meter.left_out_rows(all.num_rows() - kept.num_rows());
                    Ok(kept)
                });
                stream_of(schema, kept)
            };
            let metrics = OperatorMetrics::default();
            let fill = |inputs: Vec<SendableRecordBatchStream>| {
                let inputs = inputs.into_iter().map(filtered).collect();
                let budget = Budget::new(state.runtime_env());
                Self::fill(columns, inputs, budget, keeps_order, &metrics).boxed()
            };
            let execution = plan.start(Phase::Evaluate, title).await?;
            execution.consume("Spool", &metrics, fill).await
        })
    }

    pub(super) async fn fill(
        columns: DFSchemaRef,
        inputs: Vec<SendableRecordBatchStream>,
        budget: Budget,
        keeps_order: bool,
        metrics: &OperatorMetrics,
    ) -> Result<Self> {
        let (schema, budget) = (Self::schema(&columns), budget.with_metrics(metrics));
        let fill = |input| metrics.timed(Part::fill(schema.clone(), input, budget.clone()));
        let parts = try_join_spawned(inputs.into_iter().map(fill).collect_vec()).await?;
        let parts = parts.into_iter().map(Arc::new).collect();
        let spool = Self::new(&columns, parts, Vec::new(), keeps_order)?;
        metrics.record_output(spool.rows(), spool.bytes());
        Ok(spool)
    }

    /// The columns as they are held. A join's two sides may share names, which a table's may not.
    pub(crate) fn schema(columns: &DFSchema) -> SchemaRef {
        let field = |(position, field): (usize, &Arc<Field>)| {
            Field::new(format!("_{position}"), field.data_type().clone(), true)
        };
        let fields = columns.fields().iter().enumerate().map(field);
        Arc::new(Schema::new(fields.collect::<Fields>()))
    }

    fn new(
        columns: &DFSchema,
        parts: Vec<Arc<Part>>,
        mut kept: Vec<Kept>,
        keeps_order: bool,
    ) -> Result<Self> {
        let schema = Self::schema(columns);
        kept.retain(|kept| kept.rows > 0);
        let table = |table, rows, parts| {
            Arc::new(SpoolTable {
                table,
                rows,
                _parts: parts,
            })
        };
        let tables = kept
            .iter()
            .map(|kept| table(kept.table.clone(), kept.rows, Vec::new()));
        let mut tables = tables.collect_vec();
        if tables.is_empty() || parts.iter().any(|part| part.rows > 0) {
            let rows = parts.iter().map(|part| part.rows).sum();
            tables.push(table(
                table_of(&schema, &parts, keeps_order)?,
                rows,
                parts.clone(),
            ));
        }
        let scan = |table: Arc<SpoolTable>| crate::sql::unique_scan("spool", table);
        let mut scans: Vec<_> = tables.into_iter().map(scan).try_collect()?;
        let rows = match scans.len() {
            1 => scans.remove(0),
            _ => LogicalPlan::Union(Union::try_new(scans.into_iter().map(Arc::new).collect())?),
        };
        let named = columns.iter().zip(rows.schema().iter());
        let named = named.map(|((qualifier, field), own)| {
            Expr::from(own).alias_qualified(qualifier.cloned(), field.name())
        });
        let plan = LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(rows))?);
        Ok(Self { plan, parts, kept })
    }
}

fn table_of(
    schema: &SchemaRef,
    parts: &[Arc<Part>],
    keeps_order: bool,
) -> Result<Arc<dyn TableProvider>> {
    // DataFusion would deal the batches of a table in memory to several partitions.
    let is_one_stream = keeps_order && matches!(parts, [only] if only.held.batches.len() > 1);
    if is_one_stream || parts.iter().any(|part| part.spill.is_some()) {
        let parts = parts
            .iter()
            .map(|part| part.clone() as Arc<dyn PartitionStream>);
        return Ok(Arc::new(StreamingTable::try_new(
            schema.clone(),
            parts.collect(),
        )?));
    }
    let batches = parts
        .iter()
        .filter(|part| part.rows > 0)
        .map(|part| part.held.batches.clone())
        .pad_using(1, |_| Vec::new());
    Ok(Arc::new(MemTable::try_new(
        schema.clone(),
        batches.collect(),
    )?))
}

/// Rows whose number is known. They count against the memory limit for as long as a plan can read them.
#[derive(Debug)]
struct SpoolTable {
    table: Arc<dyn TableProvider>,
    rows: usize,
    _parts: Vec<Arc<Part>>,
}

#[async_trait]
impl TableProvider for SpoolTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn statistics(&self) -> Option<Statistics> {
        let unknown = Statistics::new_unknown(&self.schema());
        Some(unknown.with_num_rows(Precision::Exact(self.rows)))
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
    held: BufferedRows,
    spill: Option<SpilledRows>,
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
        let batches = input.map(move |batch| Ok(cast_batch(&batch?, &own)?));
        let (held, spill) = budget.keep(stream_of(schema, batches)).await?;
        let (rows, bytes) = spill.as_ref().map_or((0, 0), |it| (it.rows, it.bytes));
        Ok(Self {
            rows: rows + held.rows(),
            bytes: bytes + held.batches.iter().map(logical_size).sum::<usize>(),
            held,
            spill,
        })
    }

    fn stream(&self) -> SendableRecordBatchStream {
        let held = futures::stream::iter(self.held.batches.clone()).map(Ok);
        let spilled = futures::stream::iter(self.spill.as_ref().map(SpilledRows::read));
        stream_of(self.held.schema.clone(), held.chain(spilled.flatten()))
    }
}

impl PartitionStream for Part {
    fn schema(&self) -> &SchemaRef {
        &self.held.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        self.stream()
    }
}
