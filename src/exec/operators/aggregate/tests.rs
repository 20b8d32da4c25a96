//! Our aggregate against DataFusion's, on seeded random rows.

use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BooleanArray, Decimal128Array, Float64Array, Int32Array, Int64Array, RecordBatch,
    StringViewArray,
};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::MemTable;
use datafusion::execution::SessionStateBuilder;
use datafusion::functions_aggregate::array_agg::array_agg_udaf;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{collect, collect_partitioned, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use itertools::Itertools;

use super::super::columns::slices;
use super::super::feed::{Plan, StreamSourceExec};
use super::{replacement, with_radix_aggregates};
use crate::exec::memory::Memory;
use crate::sql::functions::aggregate::OrderedList;

/// `k` has about `groups` values, and each other key is a function of it.
fn rows(seed: u64, count: usize, groups: u64) -> RecordBatch {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut draw = |below: u64| {
        let value = |_| (random.u8(..20) > 0).then(|| random.u64(..below) as i64);
        (0..count).map(value).collect_vec()
    };
    let (k, v, w) = (draw(groups), draw(50), draw(1 << 40));
    let text = |value: i64| format!("{}{value}", "é".repeat(value as usize % 11));
    let float = |value: i64| [f64::NAN, 0.5, 0.0, -1e-310, value as f64][value as usize % 5];
    let far = |value: i64| [i64::MIN + value, i64::MAX - value, -value][value as usize % 3];
    let wide = |value: i64| i128::from(value - 9) << (value % 2 * 70);
    macro_rules! column {
        ($array:ty, $from:expr, $map:expr) => {
            Arc::new(<$array>::from_iter($from.iter().map(|it| it.map($map)))) as ArrayRef
        };
    }
    let mut ids = (0..count as i64).map(Some).collect_vec();
    fastrand::Rng::with_seed(seed).shuffle(&mut ids);
    let columns = [
        ("id", column!(Int64Array, ids, |it| it)),
        ("k", column!(Int64Array, k, |it| it - 7)),
        ("small", column!(Int32Array, k, |it| it as i32 % 4 - 2)),
        ("far", column!(Int64Array, k, far)),
        ("name", column!(StringViewArray, k, text)),
        ("ratio", column!(Float64Array, k, float)),
        ("wide", column!(Decimal128Array, k, wide)),
        ("v", column!(Int64Array, v, |it| it - 20)),
        ("t", column!(StringViewArray, v, text)),
        ("ok", column!(BooleanArray, v, |it| it % 3 == 0)),
        ("d", column!(Decimal128Array, w, i128::from)),
        ("u", column!(StringViewArray, w, text)),
    ];
    let nullable = columns.map(|(name, values)| (name, values, true));
    RecordBatch::try_from_iter_with_nullable(nullable).unwrap()
}

fn context(all: &RecordBatch, partitions: usize, memory: Option<&Memory>) -> SessionContext {
    let mut state = SessionStateBuilder::new().with_default_features();
    state = state.with_config(SessionConfig::new());
    if let Some(memory) = memory {
        state = memory.configure_session(state);
    }
    let mut state = state.build();
    state.config_mut().options_mut().execution.target_partitions = partitions;
    let context = SessionContext::new_with_state(state);
    context.register_udaf(match memory {
        Some(_) => OrderedList::default().into(),
        None => array_agg_udaf().as_ref().clone(),
    });
    let mut parts = vec![Vec::new(); partitions];
    for (at, batch) in slices(all.clone(), 700).enumerate() {
        parts[at % partitions].push(batch);
    }
    let table = MemTable::try_new(all.schema(), parts).unwrap();
    context.register_table("t", Arc::new(table)).unwrap();
    context
}

async fn planned(context: &SessionContext, query: &str) -> Plan {
    let frame = context.sql(query).await.unwrap();
    frame.create_physical_plan().await.unwrap()
}

fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let line = |batch: &RecordBatch, row| {
        let cell = |column: &ArrayRef| array_value_to_string(column, row).unwrap();
        batch.columns().iter().map(cell).join("|")
    };
    let all = batches.iter();
    let all = all.flat_map(|batch| (0..batch.num_rows()).map(move |row| line(batch, row)));
    all.sorted().collect()
}

async fn expected(all: &RecordBatch, query: &str) -> Vec<String> {
    let context = context(all, 1, None);
    let plan = planned(&context, query).await;
    lines(&collect(plan, context.task_ctx()).await.unwrap())
}

async fn actual(context: &SessionContext, query: &str) -> Vec<String> {
    let plan = with_radix_aggregates(planned(context, query).await).unwrap();
    let shown = displayable(plan.as_ref()).indent(false).to_string();
    assert!(shown.contains("RadixAggregateExec"), "{shown}");
    lines(&collect(plan, context.task_ctx()).await.unwrap())
}

fn memory(limit: &str) -> Memory {
    Memory::new(limit.parse().unwrap())
}

const CALLS: &str = "count(*), sum(v), sum(d), sum(d::decimal(60, 10)) filter (where ok), min(t), max(u), min(v), \
    round(covar_pop(v, id) + 0.1234567, 3), round(covar_samp(id, v) filter (where ok) + 0.1234567, 3), \
    count(distinct t), count(distinct v) filter (where v > 0), sum(distinct d), \
    array_agg(u order by t desc nulls first, id), array_agg(distinct t order by t desc), array_sort(array_agg(v)), \
    first_value(u order by d, id), last_value(t order by t, id desc) filter (where ok), first_value([t] order by id desc)";

#[tokio::test]
async fn every_key_and_call_gives_datafusions_rows() {
    let keys = [
        "k",
        "far",
        "name",
        "ratio",
        "wide, small",
        "small, ok, name, far, k",
        "[name]",
        "rollup (small, name)",
        "grouping sets ((small), (ok), (small), ())",
    ];
    for (seed, keys) in keys.into_iter().enumerate() {
        let shown = match keys.contains('(') {
            true => "small",
            false => keys,
        };
        let query = format!("select {shown}, {CALLS} from t group by {keys}");
        for (count, groups, partitions) in [(0, 1, 2), (1500, 6, 1), (2000, 400, 3)] {
            let all = rows(seed as u64, count, groups);
            let context = context(&all, partitions, Some(&memory("1GB")));
            let found = actual(&context, &query).await;
            assert_eq!(
                found,
                expected(&all, &query).await,
                "{count} rows by {keys}"
            );
        }
    }
}

#[tokio::test]
async fn no_keys_give_one_row() {
    let query = format!("select {CALLS} from t");
    for count in [0, 1500] {
        let all = rows(1, count, 5);
        let found = actual(&context(&all, 2, Some(&memory("1GB"))), &query).await;
        assert_eq!(found, expected(&all, &query).await);
    }
}

#[tokio::test]
async fn either_step_works_with_datafusions_other() {
    let (all, query) = (
        rows(2, 4000, 900),
        format!("select name, {CALLS} from t group by 1"),
    );
    let wanted = expected(&all, &query).await;
    for mode in [AggregateMode::Partial, AggregateMode::FinalPartitioned] {
        // With little memory, the first step passes rows by.
        for limit in ["1MB", "1GB"] {
            let context = context(&all, 2, Some(&memory(limit)));
            // Each step is a stage of its own, as on a cluster.
            let run_alone = |node: Plan| {
                let stage = match node.downcast_ref::<AggregateExec>() {
                    Some(it) if *it.mode() == mode => {
                        (replacement(it)?.unwrap(), context.task_ctx())
                    }
                    None if !node.is::<RepartitionExec>() => return Ok(Transformed::no(node)),
                    _ => (node, Arc::default()),
                };
                let source = StreamSourceExec::like(&stage.0);
                for partition in 0..2 {
                    source.give(partition, stage.0.execute(partition, stage.1.clone())?);
                }
                Ok(Transformed::yes(source as Plan))
            };
            let plan = planned(&context, &query).await.transform_up(run_alone);
            let found = collect(plan.unwrap().data, Arc::default()).await.unwrap();
            assert_eq!(lines(&found), wanted, "{mode:?} in {limit}");
        }
    }
}

#[tokio::test]
async fn groups_that_do_not_fit_spill() {
    let all = rows(3, 12_000, 5000);
    for keys in ["name", "rollup (small, v)"] {
        let calls = "count(*), sum(d), max(u), count(distinct u), array_agg(u order by id)";
        let query = format!("select {calls} from t group by {keys}");
        let memory = memory("1MB");
        let found = actual(&context(&all, 2, Some(&memory)), &query).await;
        assert_eq!(found, expected(&all, &query).await, "{keys}");
        assert!(memory.bytes_spilled() > 0);
        assert_eq!(memory.bytes_held(), 0);
    }
}

#[tokio::test]
async fn calls_with_no_order_see_one_input_in_order() {
    let all = rows(8, 40_000, 9000);
    let query = "select first_value(id), last_value(id), array_agg(id) from t group by name";
    let found = actual(&context(&all, 1, Some(&memory("1MB"))), query).await;
    assert!(found == expected(&all, query).await);
}

#[tokio::test]
async fn distinct_values_of_one_group_need_not_fit() {
    let (all, memory) = (rows(4, 40_000, 1), memory("1MB"));
    let query = "select count(distinct repeat(u, 9)), sum(distinct d), count(*) from t group by k";
    let found = actual(&context(&all, 2, Some(&memory)), query).await;
    assert_eq!(found, expected(&all, query).await);
}

#[tokio::test]
async fn a_list_that_does_not_fit_is_an_error() {
    let context = context(&rows(5, 5000, 1), 2, Some(&memory("1MB")));
    let plan = planned(
        &context,
        "select array_agg(repeat(u, 99)) from t group by k",
    )
    .await;
    let failed = collect(with_radix_aggregates(plan).unwrap(), context.task_ctx()).await;
    let message = failed.unwrap_err().to_string();
    assert!(message.contains("an aggregate needs at least"), "{message}");
}

/// A partitioned join above it relies on that.
#[tokio::test]
async fn each_group_is_in_the_partition_that_datafusion_gives_it() {
    for partitions in [2, 3] {
        let context = context(&rows(6, 50_000, 1 << 20), partitions, None);
        let run = async |plan| {
            let parts = collect_partitioned(plan, context.task_ctx()).await.unwrap();
            parts.iter().map(|it| lines(it)).collect_vec()
        };
        let query = "select name, small, count(*) from t group by 1, 2";
        let ours = with_radix_aggregates(planned(&context, query).await).unwrap();
        assert_eq!(run(ours).await, run(planned(&context, query).await).await);
    }
}

#[tokio::test]
async fn a_sum_carries_beyond_128_bits() {
    let query = "select sum((v::decimal(38, 0) * '4000000000000000000000000000000000000'::decimal(38, 0))::decimal(76, 0)) \
        from t where v between -20 and 24 group by small";
    let all = rows(7, 3000, 9);
    let found = actual(&context(&all, 2, Some(&memory("1GB"))), query).await;
    assert_eq!(found, expected(&all, query).await);
}
