//! Deals the batches of a scan with few partitions to all cores, where their order cannot matter.
//!
//! A CSV or JSON file is one partition, and so is a Parquet row group, however large. DataFusion's own
//! round-robin repartitioning is off, since it would also shuffle rows whose order is seen.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties, Partitioning};

type Plan = Arc<dyn ExecutionPlan>;

/// Fewer rows are not worth the threads.
const LEAST_ROWS: usize = 1 << 18;
/// The aggregates that give the same for rows in any order, but for the rounding of floats.
const UNORDERED: [&str; 7] = ["avg", "bool_and", "bool_or", "count", "max", "min", "sum"];

#[derive(Debug)]
pub(super) struct RepartitionBelowAggregates;

impl PhysicalOptimizerRule for RepartitionBelowAggregates {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        let cores = options.execution.target_partitions;
        let plan = plan.transform_up(|node| {
            let parallel = in_parallel(&node, cores)?;
            Ok(parallel.map_or(Transformed::no(node), Transformed::yes))
        });
        Ok(plan?.data)
    }

    fn name(&self) -> &str {
        "RepartitionBelowAggregates"
    }

    fn schema_check(&self) -> bool {
        false
    }
}

/// For an ungrouped aggregate in one step, or for the exchange above a partial one.
fn in_parallel(node: &Plan, cores: usize) -> Result<Option<Plan>> {
    let is_exchange = node.is::<RepartitionExec>() || node.is::<CoalescePartitionsExec>();
    let first = if is_exchange {
        node.children()[0]
    } else {
        node
    };
    let Some(first) = first.downcast_ref::<AggregateExec>() else {
        return Ok(None);
    };
    let (keys, calls) = (first.group_expr(), first.aggr_expr());
    let fits = match first.mode() {
        AggregateMode::Partial => is_exchange,
        AggregateMode::Single => !is_exchange && keys.is_true_no_grouping(),
        _ => false,
    };
    let is_ordered = first.limit_options().is_some()
        || first.properties().output_ordering().is_some()
        || (calls.iter())
            .any(|it| !UNORDERED.contains(&it.fun().name()) || !it.order_bys().is_empty());
    if !fits || is_ordered {
        return Ok(None);
    }
    let Some(input) = repartitioned(first.input(), cores)? else {
        return Ok(None);
    };
    let step = |mode, keys, input| -> Result<Plan> {
        let (filters, schema) = (first.filter_expr().to_vec(), first.input_schema());
        Ok(Arc::new(AggregateExec::try_new(
            mode,
            keys,
            calls.to_vec(),
            filters,
            input,
            schema,
        )?))
    };
    let partial = step(AggregateMode::Partial, keys.clone(), input)?;
    Ok(Some(match is_exchange {
        true => replace_children_if_necessary(Arc::clone(node), vec![partial])?,
        false => {
            let states = Arc::new(CoalescePartitionsExec::new(partial));
            step(AggregateMode::Final, keys.as_final(), states)?
        }
    }))
}

/// `node` with a partition for each core, if it streams a large scan that leaves at least half of them idle.
fn repartitioned(node: &Plan, cores: usize) -> Result<Option<Plan>> {
    if node.output_partitioning().partition_count() * 2 > cores || node.fetch().is_some() {
        return Ok(None);
    }
    if let Some(scan) = node.downcast_ref::<DataSourceExec>() {
        let rows = scan.data_source().partition_statistics(None)?.num_rows;
        if rows.get_value().is_none_or(|&rows| rows < LEAST_ROWS) {
            return Ok(None);
        }
        let dealt =
            RepartitionExec::try_new(Arc::clone(node), Partitioning::RoundRobinBatch(cores));
        return Ok(Some(Arc::new(dealt?)));
    }
    let streamed = match node.downcast_ref::<HashJoinExec>() {
        Some(join) if join.mode == PartitionMode::CollectLeft => 1,
        _ if node.is::<ProjectionExec>()
            || node.is::<FilterExec>()
            || node.is::<CooperativeExec>() =>
        {
            0
        }
        _ => return Ok(None),
    };
    let mut children: Vec<_> = node.children().into_iter().cloned().collect();
    let Some(child) = repartitioned(&children[streamed], cores)? else {
        return Ok(None);
    };
    children[streamed] = child;
    replace_children_if_necessary(Arc::clone(node), children).map(Some)
}

#[cfg(test)]
mod tests {
    use datafusion::arrow::array::{Int64Array, RecordBatch};
    use datafusion::execution::SessionStateBuilder;
    use datafusion::physical_plan::{collect, displayable};
    use datafusion::prelude::{SessionConfig, SessionContext};

    use super::*;

    /// The rows of a query over one large partition, and whether that was repartitioned.
    async fn run(sql: &str, has_rule: bool) -> (Vec<RecordBatch>, bool) {
        let config = SessionConfig::new()
            .with_target_partitions(3)
            .with_round_robin_repartition(false);
        let mut state = SessionStateBuilder::new_with_default_features()
            .with_config(config.with_repartition_file_scans(false));
        if has_rule {
            state = state.with_physical_optimizer_rule(Arc::new(RepartitionBelowAggregates));
        }
        let context = SessionContext::from(state.build());
        let values = Int64Array::from_iter_values(0..LEAST_ROWS as i64);
        let rows = RecordBatch::try_from_iter([("v", Arc::new(values) as _)]).unwrap();
        context.register_batch("t", rows).unwrap();
        let plan = context
            .sql(sql)
            .await
            .unwrap()
            .create_physical_plan()
            .await
            .unwrap();
        let shown = displayable(&*plan).indent(false).to_string();
        let rows = collect(plan, context.task_ctx()).await.unwrap();
        (rows, shown.contains("RoundRobinBatch(3)"))
    }

    #[tokio::test]
    async fn only_aggregates_that_see_no_order_get_it_changed() {
        for (sql, is_repartitioned) in [
            (
                "select sum(v), count(*) filter (where v < 50) from t where v % 64 = 0",
                true,
            ),
            (
                "select v % 3, max(v) from t where v % 64 = 0 group by 1 order by 1",
                true,
            ),
            (
                "select count(*) from (values (1), (9000)) k(v) right join t using (v) where k.v is null",
                true,
            ),
            ("select sum(v), last_value(v) from t", false),
            (
                "select sum(v) from (select v from t where v > 5 limit 9000)",
                false,
            ),
        ] {
            assert_eq!(
                run(sql, true).await,
                (run(sql, false).await.0, is_repartitioned),
                "{sql}"
            );
        }
    }
}
