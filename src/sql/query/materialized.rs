//! A CTE or view whose readers all scan one copy of its plan.
//!
//! Most are copied for each reader, so that every analysis sees through them, and `exec/shared` finds
//! the copies again. That will not do for one that draws random values, or whose copies would
//! make the plan too large.

use std::collections::HashSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::{Fields, Schema, SchemaRef};
use datafusion::catalog::streaming::StreamingTable;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::common::{DataFusionError, Result, TableReference};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableType,
};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use futures::future::BoxFuture;
use futures::{TryFutureExt, TryStreamExt, stream};
use tokio::sync::OnceCell;
use xxhash_rust::xxh3::Xxh3;

use super::nodes;
use crate::sql::lineage::Origin;
use crate::sql::size::MAX_STEPS;
use crate::sql::unique_name;

const VOLATILE: &str = "volatile";

/// The rows of a plan as a table, whose columns are named by position.
pub(crate) struct Materialized {
    pub plan: LogicalPlan,
    /// How many nodes deep the plan is, with those of the tables of this kind that it scans.
    pub(in crate::sql) depth: usize,
    schema: SchemaRef,
    origins: OnceLock<Vec<Origin>>,
    rows: OnceCell<Arc<Rows>>,
}

impl Materialized {
    /// A reader of a `plan` that draws random values.
    pub(super) fn volatile(plan: LogicalPlan, depth: usize) -> Result<LogicalPlan> {
        Self::reader(&unique_name(VOLATILE), plan, depth)
    }

    /// A reader of a large `plan`. Its name is the plan's hash, so that it changes only when the logic does.
    pub(super) fn large(plan: LogicalPlan, depth: usize) -> Result<LogicalPlan> {
        let mut hasher = Xxh3::new();
        plan.hash(&mut hasher);
        Self::reader(&format!("large_{:016x}", hasher.finish()), plan, depth)
    }

    /// A plan with the columns of `plan`, which is `depth` nodes deep, that scans its rows as the table `name`.
    pub fn reader(name: &str, plan: LogicalPlan, depth: usize) -> Result<LogicalPlan> {
        let columns = Arc::clone(plan.schema());
        let fields = columns.fields().iter().enumerate();
        let fields = fields.map(|(at, field)| field.as_ref().clone().with_name(Self::column(at)));
        let table = Self {
            plan,
            depth,
            schema: Arc::new(Schema::new(fields.collect::<Fields>())),
            origins: OnceLock::new(),
            rows: OnceCell::new(),
        };
        let table = provider_as_source(Arc::new(table));
        let scan = LogicalPlanBuilder::scan(name, table, None)?.build()?;
        let named = nodes::columns(&scan).into_iter().zip(columns.iter());
        let named =
            named.map(|(own, (table, field))| own.alias_qualified(table.cloned(), field.name()));
        nodes::project(scan, named.collect())
    }

    /// The name of the table's column at this position.
    pub fn column(at: usize) -> String {
        format!("_{at}")
    }

    pub fn of(scan: &TableScan) -> Option<&Self> {
        let source = scan.source.downcast_ref::<DefaultTableSource>()?;
        source.table_provider.downcast_ref()
    }

    /// Visits the nodes of `plan` and its subqueries. In place of the scans of such a table, it visits that one's plan once.
    pub fn visit(plan: &LogicalPlan, visit: &mut dyn FnMut(&LogicalPlan)) {
        Self::visit_unseen(plan, &mut HashSet::new(), visit);
    }

    #[recursive::recursive]
    fn visit_unseen(
        plan: &LogicalPlan,
        seen: &mut HashSet<TableReference>,
        visit: &mut dyn FnMut(&LogicalPlan),
    ) {
        _ = plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::TableScan(scan) if let Some(table) = Self::of(scan) => {
                    if seen.insert(scan.table_name.clone()) {
                        Self::visit_unseen(&table.plan, seen, visit);
                    }
                }
                _ => visit(node),
            }
            Ok(TreeNodeRecursion::Continue)
        });
    }

    /// `plan` with a copy of each [large](Self::large) table's plan for each of its readers. `None` if it
    /// reads none, or if the copies would be more than a query may have.
    pub fn inlined(plan: &LogicalPlan) -> Result<Option<LogicalPlan>> {
        let mut steps = 0;
        let inlined = plan.clone().transform_down_with_subqueries(|node| {
            steps += 1;
            match &node {
                _ if steps > MAX_STEPS => {
                    Ok(Transformed::new(node, false, TreeNodeRecursion::Stop))
                }
                LogicalPlan::TableScan(scan)
                    if let Some(table) = Self::of(scan)
                        && scan.projection.is_none()
                        && !scan.table_name.table().starts_with(VOLATILE) =>
                {
                    let copy = nodes::rename(table.plan.clone(), nodes::names(&node))?;
                    nodes::alias(copy, scan.table_name.table()).map(Transformed::yes)
                }
                _ => Ok(Transformed::no(node)),
            }
        })?;
        Ok((inlined.transformed && steps <= MAX_STEPS).then_some(inlined.data))
    }

    pub(in crate::sql) fn origins(&self) -> &[Origin] {
        self.origins.get_or_init(|| Origin::of_columns(&self.plan))
    }

    fn physical<'a>(&'a self, state: &'a dyn Session) -> BoxFuture<'a, Result<Arc<Rows>>> {
        Box::pin(async move {
            Ok(Arc::new(Rows {
                plan: state.create_physical_plan(&self.plan).await?,
                schema: self.schema(),
                held: Arc::default(),
            }))
        })
    }
}

/// Leaves the plan out, whose text may be of any length.
impl fmt::Debug for Materialized {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Materialized").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl TableProvider for Materialized {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    /// The optimizer so tells which rows each reader needs.
    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    /// Only for a plan that DataFusion runs by itself. The engine puts a spool in the scan's place.
    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let rows = self.rows.get_or_try_init(|| self.physical(state)).await?;
        let table = StreamingTable::try_new(self.schema(), vec![Arc::clone(rows) as _])?;
        table.scan(state, projection, &[], None).await
    }
}

/// Rows that the first reader computes, and that stay in memory for the others.
#[derive(Debug)]
struct Rows {
    plan: Arc<dyn ExecutionPlan>,
    schema: SchemaRef,
    held: Arc<OnceCell<(Vec<RecordBatch>, MemoryReservation)>>,
}

impl PartitionStream for Rows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (plan, schema, held) = (self.plan.clone(), self.schema.clone(), self.held.clone());
        let compute = async move {
            let consumer = MemoryConsumer::new("a CTE that is read twice");
            let (account, mut batches) = (consumer.register(context.memory_pool()), Vec::new());
            let mut input = execute_stream(plan, context)?;
            while let Some(batch) = input.try_next().await? {
                account.try_grow(batch.get_array_memory_size())?;
                let columns = batch.columns().to_vec();
                batches.push(RecordBatch::try_new(Arc::clone(&schema), columns)?);
            }
            Ok::<_, DataFusionError>((batches, account))
        };
        let rows = async move {
            let (batches, _) = held.get_or_try_init(|| compute).await?;
            Ok(stream::iter(batches.clone().into_iter().map(Ok)))
        };
        let schema = Arc::clone(&self.schema);
        Box::pin(RecordBatchStreamAdapter::new(
            schema,
            rows.try_flatten_stream(),
        ))
    }
}
