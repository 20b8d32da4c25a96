//! Lets each step of a recursive CTE read its working table any number of times.
//!
//! DataFusion's working table gives its rows away to one scan. A step with several scans reads the
//! table of [`shared_table`] instead, and [`ShareWorkTable`] puts an operator above it that takes the
//! rows once and hands them down in the task's context.
//!
//! ```text
//! with recursive r(n) as (select 1 union all select a.n + b.n from r a, r b where a.n < 4)
//! select n from r order by n
//! right: 1 | 2 | 4
//! DataFusion: error: Multiple recursive references
//! ```

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::work_table::WorkTableExec;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, collect,
};
use futures::{TryStreamExt, stream};

type Plan = Arc<dyn ExecutionPlan>;

/// The rows of the working tables that are in sight, by the names of their CTEs.
#[derive(Clone, Default)]
struct WorkTables(HashMap<String, Vec<RecordBatch>>);

/// The working table of the CTE `name`, which a step may scan more than once.
pub(in crate::sql) fn shared_table(
    name: &str,
    schema: SchemaRef,
) -> Result<Arc<dyn TableProvider>> {
    let rows = SharedRows {
        name: name.to_owned(),
        schema: Arc::clone(&schema),
    };
    Ok(Arc::new(StreamingTable::try_new(
        schema,
        vec![Arc::new(rows)],
    )?))
}

#[derive(Debug)]
struct SharedRows {
    name: String,
    schema: SchemaRef,
}

impl PartitionStream for SharedRows {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, context: Arc<TaskContext>) -> SendableRecordBatchStream {
        let tables = context.session_config().get_extension::<WorkTables>();
        let relabel = |batch: &RecordBatch| -> Result<RecordBatch> {
            Ok(RecordBatch::try_new(
                Arc::clone(&self.schema),
                batch.columns().to_vec(),
            )?)
        };
        let batches = match tables.as_ref().and_then(|tables| tables.0.get(&self.name)) {
            Some(batches) => batches.iter().map(relabel).collect(),
            None => vec![Err(internal_datafusion_err!(
                "a recursive CTE is read outside its steps"
            ))],
        };
        let schema = Arc::clone(&self.schema);
        Box::pin(RecordBatchStreamAdapter::new(schema, stream::iter(batches)))
    }
}

/// It runs after DataFusion's rules, which have given each step one partition.
#[derive(Debug)]
pub(in crate::sql) struct ShareWorkTable;

impl PhysicalOptimizerRule for ShareWorkTable {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let shared = plan.transform_up(|node| {
            let Some(query) = node.downcast_ref::<RecursiveQueryExec>() else {
                return Ok(Transformed::no(node));
            };
            let (name, step) = (query.name().to_owned(), Arc::clone(query.recursive_term()));
            let is_own_table = |part: &Plan| {
                Ok(part
                    .downcast_ref::<WorkTableExec>()
                    .is_some_and(|table| table.name() == name))
            };
            if step.exists(is_own_table)? {
                return Ok(Transformed::no(node));
            }
            let table = Arc::new(WorkTableExec::new(name.clone(), node.schema(), None)?);
            let step = Arc::new(SharedWorkTableExec {
                name: name.clone(),
                table,
                step,
            });
            let (first, distinct) = (Arc::clone(query.static_term()), query.is_distinct());
            let query = RecursiveQueryExec::try_new(name, node.schema(), first, step, distinct)?;
            Ok(Transformed::yes(Arc::new(query) as Plan))
        });
        Ok(shared?.data)
    }

    fn name(&self) -> &str {
        "share_work_table"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// Runs `step` with the rows of `table` in its context.
#[derive(Debug)]
struct SharedWorkTableExec {
    name: String,
    table: Plan,
    step: Plan,
}

impl DisplayAs for SharedWorkTableExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "SharedWorkTableExec: name={}", self.name)
    }
}

impl ExecutionPlan for SharedWorkTableExec {
    fn name(&self) -> &str {
        "SharedWorkTableExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.step.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.table, &self.step]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Arc::new(Self {
            name: self.name.clone(),
            table: children.remove(0),
            step: children.remove(0),
        }))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (name, table, step) = (self.name.clone(), self.table.clone(), self.step.clone());
        let rows = stream::once(async move {
            let rows = collect(table, Arc::clone(&context)).await?;
            step.execute(partition, with_table(&context, name, rows))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            rows.try_flatten(),
        )))
    }
}

/// A running plan holds its functions, so the context needs none.
fn with_table(context: &TaskContext, name: String, rows: Vec<RecordBatch>) -> Arc<TaskContext> {
    let config = context.session_config().clone();
    let mut tables = Arc::unwrap_or_clone(config.get_extension::<WorkTables>().unwrap_or_default());
    tables.0.insert(name, rows);
    Arc::new(TaskContext::new(
        context.task_id(),
        context.session_id(),
        config.with_extension(Arc::new(tables)),
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        HashMap::new(),
        context.runtime_env(),
    ))
}
