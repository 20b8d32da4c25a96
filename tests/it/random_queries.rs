//! A seeded query gives the same rows whether it is optimized or run one operator at a time.
//!
//! `tests/sql/README.md` tells how to run more of them, and how to compare their rows with DuckDB's.

mod generator;

use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use accrete::datafusion::arrow::array::RecordBatch;
use accrete::datafusion::arrow::compute::concat_batches;
use accrete::datafusion::arrow::datatypes::{Field, Schema};
use accrete::datafusion::common::Result;
use accrete::datafusion::common::tree_node::{Transformed, TreeNode};
use accrete::datafusion::datasource::{MemTable, provider_as_source};
use accrete::datafusion::execution::{SessionState, SessionStateBuilder};
use accrete::datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder, Projection, col};
use accrete::datafusion::optimizer::replace_distinct_aggregate::ReplaceDistinctWithAggregate;
use accrete::datafusion::optimizer::simplify_expressions::SimplifyExpressions;
use accrete::datafusion::prelude::DataFrame;
use futures::FutureExt;
use futures::future::BoxFuture;
use itertools::Itertools;

use crate::lake::{Lake, lines_in_order};
use generator::Generator;

/// How many queries share one set of tables.
const QUERIES_PER_LAKE: u64 = 50;

/// `node`'s rows as a plan of which nothing is known but the columns.
fn computed<'a>(
    node: &'a LogicalPlan,
    state: &'a SessionState,
) -> BoxFuture<'a, Result<LogicalPlan>> {
    let work = async move {
        let mut inputs = Vec::new();
        for input in node.inputs() {
            inputs.push(computed(input, state).await?);
        }
        let mut inputs = inputs.into_iter();
        let own = (node.clone()).map_children(|_| Ok(Transformed::yes(inputs.next().unwrap())))?;
        // These pass their rows on, in order.
        if matches!(
            node,
            LogicalPlan::SubqueryAlias(_) | LogicalPlan::Projection(_)
        ) {
            return Ok(own.data);
        }
        let batches = DataFrame::new(state.clone(), own.data).collect().await?;
        let names = (0..node.schema().fields().len()).map(|at| format!("c{at}"));
        let fields = (names.clone().zip(node.schema().fields()))
            .map(|(name, field)| Field::new(name, field.data_type().clone(), true));
        let schema = Arc::new(Schema::new(fields.collect_vec()));
        let rows: RecordBatch = concat_batches(&schema, &batches)?;
        let table = provider_as_source(Arc::new(MemTable::try_new(schema, vec![vec![rows]])?));
        let scan = LogicalPlanBuilder::scan("computed", table, None)?.build()?;
        let columns = names.zip(node.schema().iter());
        let columns = columns
            .map(|(own, (table, field))| col(own).alias_qualified(table.cloned(), field.name()));
        Projection::try_new(columns.collect(), Arc::new(scan)).map(LogicalPlan::Projection)
    };
    work.boxed()
}

/// With no join keys found, every join is a nested loop. The two rules that stay give `coalesce` and `distinct` their meaning.
async fn plainly(rows: DataFrame) -> Result<Vec<String>> {
    let (mut state, plan) = rows.into_parts();
    state.config_mut().options_mut().execution.target_partitions = 1;
    let state = SessionStateBuilder::new_from_existing(state)
        .with_optimizer_rules(vec![
            Arc::new(SimplifyExpressions::new()),
            Arc::new(ReplaceDistinctWithAggregate::new()),
        ])
        .build();
    let plan = computed(&plan, &state).await?;
    lines_in_order(DataFrame::new(state, plan)).await
}

/// A wrong belief about order shows only from one batch or partition to the next, so these are tiny.
async fn optimized(rows: DataFrame, seed: u64) -> Result<Vec<String>> {
    let (mut state, plan) = rows.into_parts();
    let options = state.config_mut().options_mut();
    options.set(
        "datafusion.execution.batch_size",
        ["3", "16", "8192"][(seed % 3) as usize],
    )?;
    options.execution.target_partitions = [2, 1, 3, 2, 4][(seed % 5) as usize];
    if seed.is_multiple_of(2) {
        options.optimizer.hash_join_single_partition_threshold = 0;
        options.optimizer.hash_join_single_partition_threshold_rows = 0;
    }
    lines_in_order(DataFrame::new(state, plan)).await
}

async fn compare(usual: Range<u64>) {
    let asked = std::env::var("QUERY_SEEDS").ok().map(|text| {
        let (start, end) = text
            .split_once("..")
            .expect("QUERY_SEEDS is a range such as 0..5000");
        start.parse().unwrap()..end.parse().unwrap()
    });
    let mut log = std::env::var_os("QUERY_LOG").map(|path| std::fs::File::create(path).unwrap());
    let (mut faults, mut with_rows, seeds) = (Vec::new(), 0, asked.unwrap_or(usual));
    for group in seeds
        .clone()
        .collect_vec()
        .chunk_by(|a, b| a / QUERIES_PER_LAKE == b / QUERIES_PER_LAKE)
    {
        let lake = Lake::new();
        let (tables, sizes): (Vec<_>, Vec<_>) = generator::tables(group[0] / QUERIES_PER_LAKE)
            .into_iter()
            .unzip();
        lake.execute(&tables.join(";")).await;
        for &seed in group {
            let query = Generator::query(seed, &sizes);
            let sql = &query.sql;
            let rows = lake.engine.query(sql).await;
            let rows = rows.unwrap_or_else(|error| panic!("seed {seed}: {error}\n{sql}"));
            let (found, expected) = (optimized(rows.clone(), seed).await, plainly(rows).await);
            let [found, expected] = [found, expected].map(|rows| match rows {
                Ok(rows) if query.is_ordered => Ok(rows),
                Ok(rows) => Ok(rows.into_iter().sorted().collect()),
                Err(error) => Err(error.to_string()),
            });
            if found.is_err() || found != expected {
                faults.push(format!(
                    "seed {seed}:\n{sql}\n  optimized: {found:?}\n  plain: {expected:?}"
                ));
            }
            with_rows += usize::from(found.as_ref().is_ok_and(|rows| !rows.is_empty()));
            if let (Some(log), Ok(rows)) = (&mut log, found) {
                let record = serde_json::json!({"seed": seed, "tables": tables, "sql": sql, "ordered": query.is_ordered, "rows": rows});
                writeln!(log, "{record}").unwrap();
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    assert!(2 * with_rows >= seeds.count(), "most queries gave no rows");
}

#[tokio::test(flavor = "multi_thread")]
async fn optimizing_a_chain_of_ctes_keeps_its_rows() {
    compare(0..250).await;
}
