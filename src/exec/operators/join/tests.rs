//! Compares the join with DataFusion's own operators on seeded random input.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringViewArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::execution::{SessionStateBuilder, TaskContext};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, IsNullExpr, lit};
use datafusion::physical_expr::utils::conjunction_opt;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::utils::{ColumnIndex, JoinFilter};
use datafusion::physical_plan::joins::{
    CrossJoinExec, HashJoinExecBuilder, NestedLoopJoinExec, PartitionMode,
};
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{Partitioning, collect_partitioned};
use fastrand::Rng;
use itertools::Itertools;

use crate::exec::memory::Memory;
use crate::exec::operators::UseOwnOperators;
use crate::exec::operators::feed::Plan;

const KINDS: [JoinType; 10] = {
    use JoinType::*;
    [
        Inner, Left, Right, Full, LeftSemi, RightSemi, LeftAnti, RightAnti, LeftMark, RightMark,
    ]
};
/// Each side has a row number, two keys, the ends of an interval, and text.
const NAMES: [&str; 6] = ["row", "k1", "k2", "low", "high", "text"];

/// How the numbers of a column become its values.
#[derive(Debug, Clone)]
struct Shape {
    data_type: DataType,
    distinct: i64,
    scale: i64,
    has_nulls: bool,
}

impl Shape {
    fn random(rng: &mut Rng) -> Self {
        use DataType::*;
        let types = [
            Int64,
            Int64,
            Int32,
            Int32,
            UInt64,
            Int16,
            Float64,
            Float32,
            Decimal128(30, 2),
            Utf8View,
            Utf8,
        ];
        Self {
            data_type: rng.choice(types).unwrap(),
            distinct: rng.choice([1, 4, 30, 2000]).unwrap(),
            scale: rng.choice([1, 1, 1, 9, 1000, i64::MAX / 2]).unwrap(),
            has_nulls: rng.bool(),
        }
    }

    fn column(&self, numbers: &[i64], rng: &mut Rng) -> ArrayRef {
        let numbers = numbers
            .iter()
            .map(|it| (it - self.distinct / 3).saturating_mul(self.scale));
        let numbers = numbers
            .map(|it| (!self.has_nulls || rng.u8(..8) > 0).then_some(it))
            .collect_vec();
        let array: ArrayRef = if self.data_type.is_floating() {
            let mut float = |it| match it {
                0 if rng.bool() => -0.0,
                2 => f64::NAN,
                _ => it as f64,
            };
            Arc::new(
                numbers
                    .iter()
                    .map(|it| it.map(&mut float))
                    .collect::<Float64Array>(),
            )
        } else if self.data_type.is_string() {
            let text = |it: i64| {
                format!(
                    "{}{it}",
                    if it % 2 == 0 {
                        "a long common start "
                    } else {
                        ""
                    }
                )
            };
            Arc::new(
                numbers
                    .iter()
                    .map(|it| it.map(text))
                    .collect::<StringViewArray>(),
            )
        } else {
            Arc::new(Int64Array::from(numbers))
        };
        cast(&array, &self.data_type).unwrap()
    }
}

/// `partitions` of sliced batches of all sizes.
fn side(rows: usize, shapes: &[Shape; 3], text: usize, partitions: usize, rng: &mut Rng) -> Plan {
    let is_unique = rng.u8(..3) == 0;
    let mut numbers = |shape: &Shape| (0..rows).map(|_| rng.i64(0..shape.distinct)).collect_vec();
    let [mut k1, k2, low] = shapes.each_ref().map(&mut numbers);
    if is_unique {
        k1 = (0..rows as i64).collect();
        rng.shuffle(&mut k1);
    }
    let longest = rng.choice([0, 5, 500]).unwrap();
    let high = low
        .iter()
        .map(|it| it + 1 + rng.i64(0..=longest))
        .collect_vec();
    let text = (0..rows).map(|row| Some(format!("{row:text$}")));
    let columns: [ArrayRef; 6] = [
        Arc::new(Int64Array::from_iter_values(0..rows as i64)),
        shapes[0].column(&k1, rng),
        shapes[1].column(&k2, rng),
        shapes[2].column(&low, rng),
        shapes[2].column(&high, rng),
        Arc::new(text.collect::<StringViewArray>()),
    ];
    let columns = NAMES
        .into_iter()
        .zip(columns)
        .map(|(name, it)| (name, it, true));
    let all = RecordBatch::try_from_iter_with_nullable(columns).unwrap();
    let (mut batches, mut start) = (vec![Vec::new(); partitions], 0);
    while start < rows {
        let count = rng.choice([0, 1, 7, 40, 200]).unwrap().min(rows - start);
        batches[rng.usize(..partitions)].push(all.slice(start, count));
        start += count;
    }
    MemorySourceConfig::try_new_exec(&batches, all.schema(), None).unwrap()
}

fn column(name: &str, offset: usize) -> PhysicalExprRef {
    let at = NAMES.iter().position(|it| *it == name).unwrap();
    Arc::new(Column::new(name, offset + at))
}

fn binary(left: PhysicalExprRef, op: Operator, right: PhysicalExprRef) -> PhysicalExprRef {
    Arc::new(BinaryExpr::new(left, op, right))
}

fn filter_of(terms: Vec<PhysicalExprRef>, schema: &Schema) -> Option<JoinFilter> {
    let columns = itertools::iproduct!([JoinSide::Left, JoinSide::Right], 0..NAMES.len());
    let columns = columns
        .map(|(side, index)| ColumnIndex { index, side })
        .collect();
    let fields = schema
        .fields()
        .iter()
        .chain(schema.fields())
        .cloned()
        .collect_vec();
    conjunction_opt(terms).map(|it| JoinFilter::new(it, columns, Arc::new(Schema::new(fields))))
}

fn random_term(rng: &mut Rng) -> PhysicalExprRef {
    use Operator::{Gt, GtEq, Lt, LtEq, NotEq, Or};
    let mut operands =
        [0, NAMES.len()].map(|side| column(rng.choice(["low", "high"]).unwrap(), side));
    rng.shuffle(&mut operands);
    let [left, right] = operands;
    let term = binary(
        left,
        rng.choice([Lt, LtEq, Gt, GtEq, NotEq]).unwrap(),
        right.clone(),
    );
    match rng.u8(..4) {
        0 => binary(term, Or, Arc::new(IsNullExpr::new(right))),
        _ => term,
    }
}

/// A join of about `rows` on each side, and whether it keeps the probe side's order.
fn random_join(seed: u64, rows: [usize; 2], text: usize) -> (Plan, bool) {
    let rng = &mut Rng::with_seed(seed);
    let kind = KINDS[seed as usize % KINDS.len()];
    let shapes = [(); 3].map(|()| Shape::random(rng));
    let [left, right] = rows.map(|rows| {
        rng.choice([0, 1, 3, rows / 4, rows, rows, rows, rows])
            .unwrap()
    });
    let (mut left, mut right) = (
        side(left, &shapes, text, 1, rng),
        side(right, &shapes, text, rng.usize(1..4), rng),
    );
    let terms = (0..rng.usize(..4)).map(|_| random_term(rng)).collect_vec();
    let filter = filter_of(terms, &left.schema());
    let keys = NAMES[1..1 + rng.usize(..3)]
        .iter()
        .map(|it| column(it, 0))
        .collect_vec();
    if keys.is_empty() && filter.is_none() && kind == JoinType::Inner {
        return (Arc::new(CrossJoinExec::new(left, right)), false);
    } else if keys.is_empty() {
        return (
            Arc::new(NestedLoopJoinExec::try_new(left, right, filter, &kind, None).unwrap()),
            false,
        );
    }
    let null_aware = kind == JoinType::LeftAnti && keys.len() == 1 && rng.bool();
    let is_partitioned = !null_aware && rng.u8(..4) == 0;
    if is_partitioned {
        let by_key = |side| {
            Arc::new(RepartitionExec::try_new(side, Partitioning::Hash(keys.clone(), 2)).unwrap())
        };
        (left, right) = (by_key(left), by_key(right));
    }
    let on = keys.iter().map(|key| (key.clone(), key.clone())).collect();
    let join = HashJoinExecBuilder::new(left, right, on, kind)
        .with_filter(filter)
        .with_null_aware(null_aware)
        .with_partition_mode(if is_partitioned {
            PartitionMode::Partitioned
        } else {
            PartitionMode::CollectLeft
        })
        .with_null_equality(match !null_aware && rng.u8(..3) == 0 {
            true => NullEquality::NullEqualsNull,
            false => NullEquality::NullEqualsNothing,
        });
    let join = join.build_exec().unwrap();
    let keeps_order = !is_partitioned && join.maintains_input_order()[1];
    (join, keeps_order)
}

/// Each partition's rows, by their row numbers, first keys and marks.
async fn rows_of(plan: Plan, context: &Arc<TaskContext>) -> Vec<Vec<Vec<String>>> {
    let schema = plan.schema();
    let read = schema
        .fields()
        .iter()
        .positions(|it| ["row", "k1", "mark"].contains(&it.name().as_str()));
    let read = read.collect_vec();
    let rows = |batch: RecordBatch| {
        let row = |row| {
            read.iter()
                .map(|at| array_value_to_string(batch.column(*at), row).unwrap())
                .collect()
        };
        (0..batch.num_rows()).map(row).collect_vec()
    };
    let partitions = collect_partitioned(plan, context.clone()).await.unwrap();
    partitions
        .into_iter()
        .map(|it| it.into_iter().flat_map(rows).collect())
        .collect()
}

fn context(memory: &Memory) -> Arc<TaskContext> {
    memory
        .configure_session(SessionStateBuilder::new())
        .build()
        .task_ctx()
}

fn ours(plan: Plan) -> Plan {
    UseOwnOperators.optimize(plan, &Default::default()).unwrap()
}

async fn agree(seed: u64, rows: [usize; 2], text: usize, memory: &Memory) {
    let (plan, keeps_order) = random_join(seed, rows, text);
    let expected = rows_of(plan, &Arc::default()).await;
    let spilled = memory.bytes_spilled();
    let found = rows_of(ours(random_join(seed, rows, text).0), &context(memory)).await;
    if keeps_order && memory.bytes_spilled() == spilled {
        let probe_row = |row: &Vec<String>| {
            row[if row.len() == 4 { 2 } else { 0 }]
                .parse::<i64>()
                .unwrap()
        };
        assert!(
            found.iter().all(|it| it.iter().map(probe_row).is_sorted()),
            "seed {seed}"
        );
    }
    let [found, expected] =
        [found, expected].map(|it| it.into_iter().flatten().sorted().collect_vec());
    assert!(
        found == expected,
        "seed {seed}: {} rows for {}",
        found.len(),
        expected.len()
    );
    assert_eq!(memory.bytes_held(), 0, "seed {seed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_join_agrees_with_datafusion() {
    let memory = Memory::new("1GB".parse().unwrap());
    for seed in 0..600 {
        agree(seed, [150, 100], 0, &memory).await;
    }
    assert_eq!(memory.bytes_spilled(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_join_agrees_from_disk() {
    let memory = Memory::new("1MB".parse().unwrap());
    for seed in 1000..1100 {
        agree(seed, [200, 12], 3000, &memory).await;
    }
    assert!(memory.bytes_spilled() > 0);
}

#[tokio::test]
async fn an_inequality_may_fail_in_rows_whose_keys_match_nothing() {
    let input = |keys: Vec<i64>, low: Vec<i64>| -> Plan {
        let [keys, low] = [keys, low].map(|it| Arc::new(Int64Array::from(it)) as ArrayRef);
        let columns = NAMES.map(|name| {
            (
                name,
                if name == "k1" {
                    keys.clone()
                } else {
                    low.clone()
                },
            )
        });
        let batch = RecordBatch::try_from_iter(columns).unwrap();
        MemorySourceConfig::try_new_exec(&[vec![batch.clone()]], batch.schema(), None).unwrap()
    };
    for zero in [[0, 1], [1, 0]] {
        let left = input(vec![1, 1, 1, 1, 1, 2], vec![1, 2, 3, 4, 6, zero[0]]);
        let right = input(vec![1, 3], vec![3, zero[1]]);
        let [a, b] =
            [0, NAMES.len()].map(|side| binary(lit(12_i64), Operator::Divide, column("low", side)));
        let filter = filter_of(vec![binary(a, Operator::Gt, b)], &left.schema());
        let join = HashJoinExecBuilder::new(
            left,
            right,
            vec![(column("k1", 0), column("k1", 0))],
            JoinType::Inner,
        );
        let join = join
            .with_filter(filter)
            .with_partition_mode(PartitionMode::CollectLeft);
        let rows = rows_of(ours(join.build_exec().unwrap()), &Arc::default()).await;
        let lows = rows
            .iter()
            .flatten()
            .map(|row| &row[0])
            .sorted()
            .collect_vec();
        assert_eq!(lows, ["1", "2"]);
    }
}
