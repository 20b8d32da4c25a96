//! Compares our sorts with Arrow's comparators, and whole queries with DataFusion's own operators.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::compute::{
    LexicographicalComparator, SortColumn, SortOptions, cast, concat_batches,
};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::{MemTable, provider_as_source};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{LogicalPlan, LogicalPlanBuilder};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::col;
use datafusion::physical_plan::{collect, common, displayable};
use fastrand::Rng;
use futures::future::BoxFuture;
use itertools::Itertools;

use super::{sort_indices, sort_together};
use crate::exec::memory::{Memory, stream_of};
use crate::sql::{self, Relation, Relations};

/// Text of all lengths, with long common prefixes and zero bytes.
fn text(random: &mut Rng) -> String {
    let prefix = [0, 0, 5, 11, 30, 70][random.usize(..6)];
    let rest = (0..random.usize(..4)).map(|_| ['\0', 'a', 'b', 'é'][random.usize(..4)]);
    "p".repeat(prefix) + &String::from_iter(rest)
}

fn sometimes<T>(
    random: &mut Rng,
    rows: usize,
    mut value: impl FnMut(&mut Rng) -> T,
) -> Vec<Option<T>> {
    (0..rows)
        .map(|_| (random.u8(..6) > 0).then(|| value(random)))
        .collect()
}

/// `id` is unique, `few` has a frequent value, and all but `id` have NULLs.
fn random_rows(seed: u64, rows: usize) -> RecordBatch {
    let random = &mut Rng::with_seed(seed);
    let mut ids = (0..rows as i64).collect_vec();
    random.shuffle(&mut ids);
    let odd = [
        f64::NAN,
        f64::INFINITY,
        f64::NEG_INFINITY,
        -0.0,
        0.0,
        1e-300,
        -2.5,
    ];
    let huge = [i64::MIN, i64::MAX, i64::MAX - 1, -1, 0];
    let many = Int64Array::from(sometimes(random, rows, |it| it.i64(-150..150)));
    let hours = many.unary::<_, datafusion::arrow::datatypes::Int64Type>(|it| it * 3_600_000_000);
    let money = Decimal128Array::from(sometimes(random, rows, |it| it.i128(-999..999)));
    let wide = sometimes(random, rows, |it| it.i128(-3..3) << it.u8(..100));
    let columns: [(_, ArrayRef); 11] = [
        ("id", Arc::new(Int64Array::from(ids))),
        (
            "few",
            Arc::new(Int32Array::from(sometimes(random, rows, |it| {
                it.i32(-9..3).max(0)
            }))),
        ),
        ("many", Arc::new(many)),
        (
            "ts",
            cast(&hours, &DataType::Timestamp(TimeUnit::Microsecond, None)).unwrap(),
        ),
        (
            "s",
            Arc::new(StringViewArray::from(sometimes(random, rows, text))),
        ),
        (
            "x",
            Arc::new(Float64Array::from(sometimes(random, rows, |it| {
                f64::from(it.i8(..)) / 4.0
            }))),
        ),
        (
            "odd",
            Arc::new(Float64Array::from(sometimes(random, rows, |it| {
                odd[it.usize(..7)]
            }))),
        ),
        (
            "huge",
            Arc::new(Int64Array::from(sometimes(random, rows, |it| {
                huge[it.usize(..5)]
            }))),
        ),
        (
            "money",
            Arc::new(money.with_precision_and_scale(9, 2).unwrap()),
        ),
        (
            "wide",
            Arc::new(
                Decimal128Array::from(wide)
                    .with_precision_and_scale(38, 0)
                    .unwrap(),
            ),
        ),
        (
            "b",
            Arc::new(BooleanArray::from(sometimes(random, rows, Rng::bool))),
        ),
    ];
    RecordBatch::try_from_iter(columns).unwrap()
}

#[test]
fn indices_are_in_the_stable_order_of_arrows_comparators() {
    use DataType as T;
    let all = random_rows(1, 700);
    let converted = [
        ("s", T::Utf8),
        ("s", T::Binary),
        ("s", T::Dictionary(T::Int32.into(), T::Utf8.into())),
        ("odd", T::Float32),
        ("few", T::UInt8),
        ("few", T::Date32),
        ("many", T::UInt32),
        ("huge", T::UInt64),
        ("wide", T::Decimal256(50, 0)),
        ("many", T::new_list(T::Int64, true)),
    ];
    let converted = converted.map(|(name, to)| cast(&all[name], &to).unwrap());
    let unique = (0..700).map(|row| format!("{}{}", "q".repeat(row % 80), row * row % 650));
    let unique: ArrayRef = Arc::new(StringViewArray::from_iter_values(unique));
    let columns = [all.columns(), &converted, &[unique]].concat();
    let mut random = Rng::with_seed(2);
    for _ in 0..200 {
        let (start, rows) = (random.usize(..100), [0, 1, 100, 600][random.usize(..4)]);
        let key = |_| SortColumn {
            values: columns[random.usize(..columns.len())].slice(start, rows),
            options: Some(SortOptions::new(random.bool(), random.bool())),
        };
        let keys = (0..=start % 4).map(key).collect_vec();
        let compare = LexicographicalComparator::try_new(&keys).unwrap();
        let expected = (0..rows as u32).sorted_by(|a, b| compare.compare(*a as _, *b as _));
        let expected = Some(expected.collect_vec()).filter(|it| !it.is_sorted());
        assert_eq!(sort_indices(&keys, rows).unwrap(), expected, "{keys:?}");
    }
}

/// Random rows as the table `t`, in uneven batches and partitions.
pub(in crate::exec::operators) struct Table(LogicalPlan);

impl Relations for Table {
    fn resolve<'a>(&'a self, _: &'a Relation) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async { Ok(self.0.clone()) })
    }

    fn collect<'a>(&'a self, _: LogicalPlan) -> BoxFuture<'a, Result<RecordBatch>> {
        Box::pin(async { not_impl_err!("no query here needs rows to be planned") })
    }
}

impl Table {
    pub fn new(rows: usize) -> Self {
        let (all, mut random) = (random_rows(3, rows), Rng::with_seed(4));
        let (mut partitions, mut start) = (vec![Vec::new(); 3], 0);
        while start < rows {
            let length = random.usize(..120).min(rows - start);
            let batch = crate::arrays::compact_batch(&all.slice(start, length)).unwrap();
            partitions[random.usize(..3)].push(batch);
            start += length;
        }
        let table = Arc::new(MemTable::try_new(all.schema(), partitions).unwrap());
        let scan = LogicalPlanBuilder::scan("t", provider_as_source(table), None);
        Self(scan.unwrap().build().unwrap())
    }

    /// The plan, and the rows as text.
    async fn run(&self, mut state: SessionState, query: &str) -> Result<(String, Vec<String>)> {
        *state.config_mut() =
            (state.config().clone().with_target_partitions(3)).with_batch_size(37);
        let plan = sql::plan_query(&state, query, self).await?;
        let plan = state.create_physical_plan(&plan).await?;
        let shown = displayable(plan.as_ref()).indent(false).to_string();
        let rows = concat_batches(&plan.schema(), &collect(plan, state.task_ctx()).await?)?;
        let cell = |column: &ArrayRef, row| match column.is_null(row) {
            true => "NULL".to_owned(),
            false => array_value_to_string(column, row).unwrap(),
        };
        let line = |row| rows.columns().iter().map(|it| cell(it, row)).join("|");
        Ok((shown, (0..rows.num_rows()).map(line).collect()))
    }

    /// Runs `query` with our operators, whose plan it gives, and with DataFusion's.
    pub async fn compare(&self, memory: &Memory, query: &str, is_ordered: bool) -> String {
        let ours = self.run(crate::exec::session(memory), query).await;
        let (plan, mut ours) = ours.unwrap_or_else(|error| panic!("{query}: {error}"));
        let (_, mut theirs) = self.run(sql::session().build(), query).await.unwrap();
        if !is_ordered {
            ours.sort();
            theirs.sort();
        }
        let differs = ours.iter().zip(&theirs).find(|(a, b)| a != b);
        assert_eq!(
            (ours.len(), differs),
            (theirs.len(), None),
            "{query}\n{plan}"
        );
        assert_eq!(memory.bytes_held(), 0, "{query}");
        plan
    }
}

pub(in crate::exec::operators) fn memory(limit: &str) -> Memory {
    Memory::new(limit.parse().unwrap())
}

#[tokio::test]
async fn sorts_agree_with_datafusion() {
    let (table, memory) = (Table::new(1200), memory("1GB"));
    for order in [
        "id",
        "few, s desc nulls first, id",
        "s, wide desc, id",
        "odd desc, huge, id % 7, id",
        "[few, many], id desc",
        "b, id limit 5",
        "s desc, id limit 3 offset 2",
        "many desc, id limit 100 offset 7",
    ] {
        let query = format!("select id, s, money from t order by {order}");
        table.compare(&memory, &query, true).await;
    }
    let plan = (table.compare(&memory, "select few from t order by few", true)).await;
    assert!(!plan.contains("Merge"), "{plan}");
    (Table::new(0).compare(&memory, "from t order by s", true)).await;
    assert_eq!(memory.bytes_spilled(), 0);
}

#[tokio::test]
async fn rows_that_do_not_fit_are_spilled() {
    let table = Table::new(1500);
    let rows = "(select *, repeat(id::text, 300) as long from t)";
    for (clause, is_ordered) in [
        ("order by s, id + 1", true),
        (
            "qualify row_number() over (partition by many order by id) <= 2",
            false,
        ),
        (
            "qualify lag(long) over (partition by s order by id) > long",
            false,
        ),
    ] {
        let (memory, query) = (
            memory("1MB"),
            format!("from {rows} where long <> '' {clause}"),
        );
        table.compare(&memory, &query, is_ordered).await;
        assert!(memory.bytes_spilled() > 0, "{query}");
    }
}

#[tokio::test]
async fn ties_keep_their_order_through_several_merges() {
    let batch = |start: i64| {
        let ids = || start..start + 64;
        let keys = Int64Array::from_iter_values(ids().map(|id| id % 3));
        let text = StringViewArray::from_iter_values(ids().map(|id| format!("{id:3000}")));
        RecordBatch::try_from_iter([
            ("key", Arc::new(keys) as ArrayRef),
            ("text", Arc::new(text)),
        ])
    };
    let batches: Vec<_> = (0..1500).step_by(64).map(batch).try_collect().unwrap();
    let (schema, memory) = (batches[0].schema(), memory("1MB"));
    let order = [PhysicalSortExpr::new_default(col("key", &schema).unwrap())];
    let input = stream_of(
        schema.clone(),
        futures::stream::iter(batches.into_iter().map(Ok)),
    );
    let context = crate::exec::session(&memory).task_ctx();
    let sorted = sort_together(vec![input], &order, &context, &Default::default()).unwrap();
    let sorted = concat_batches(&schema, &common::collect(sorted).await.unwrap()).unwrap();
    let ids = sorted["text"].as_string_view().iter().flatten();
    let ids = ids
        .map(|id| id.trim().parse::<i64>().unwrap())
        .collect_vec();
    assert_eq!(ids, (0..1536).sorted_by_key(|id| id % 3).collect_vec());
    assert!(memory.bytes_spilled() > 3000 * 1536 * 3 / 2);
}

#[tokio::test]
async fn first_rows_agree_with_datafusion() {
    let (table, memory) = (Table::new(1200), memory("1GB"));
    for (rank, bound) in [
        (
            "row_number() over (partition by many order by s desc, id)",
            "= 1",
        ),
        ("row_number() over (partition by id order by ts)", "= 1"),
        (
            "row_number() over (partition by few order by id desc)",
            "<= 3",
        ),
        (
            "row_number() over (partition by b, odd order by s, id)",
            "= 2",
        ),
        ("rank() over (partition by few order by huge)", "= 1"),
        ("rank() over (partition by b order by many desc)", "<= 6"),
        ("dense_rank() over (partition by s order by few)", "<= 2"),
    ] {
        let query = format!("select id, s, {rank} as n from t qualify n {bound}");
        let plan = table.compare(&memory, &query, false).await;
        assert!(
            plan.contains("TopPerKeyExec") && !plan.contains("Sort"),
            "{plan}"
        );
    }
    let latest = "(from t qualify row_number() over (partition by many order by id) <= 2)";
    for (query, is_ordered) in [
        (
            "select id from t qualify row_number() over (order by x, id) < 5".to_owned(),
            false,
        ),
        (
            "select distinct on (many) id from t order by many, id desc".to_owned(),
            true,
        ),
        (
            format!("select many, count(*), min(id) from {latest} group by many"),
            false,
        ),
        (
            format!("select id, lag(id) over (partition by many order by id) from {latest}"),
            false,
        ),
        (
            format!("select a.id, b.id from {latest} a full join {latest} b using (many)"),
            false,
        ),
    ] {
        let plan = table.compare(&memory, &query, is_ordered).await;
        assert!(plan.contains("TopPerKeyExec"), "{plan}");
    }
    let any = "select count(*), count(distinct few) from (select distinct on (few) * from t)";
    table.compare(&memory, any, false).await;
}
