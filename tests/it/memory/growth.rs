//! Ordinary queries whose work or memory must grow in step with their rows. Each would run for hours,
//! or pass its limit, if it did not.

use accrete::datafusion::arrow::array::AsArray;
use accrete::datafusion::prelude::DataFrame;
use accrete::strategy::DeleteInsert;
use accrete::{Memory, Model};

use crate::lake::{Lake, lines};

fn lake_within(limit: &str) -> (Lake, Memory) {
    let (memory, mut lake) = (Memory::new(limit.parse().unwrap()), Lake::new());
    lake.engine = lake.engine.clone().with_memory(&memory);
    (lake, memory)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subquery_takes_each_repeated_key_once() {
    let lake = Lake::new();
    lake.execute(
        "create table few as select range % 2 as k, range as n from range(100_000);
         create table many as select range % 3 as k, range as n from range(150_000)",
    )
    .await;
    let related = "from many m where m.k = f.k";
    let cases = [
        ("few f where k in (select k from many)".to_owned(), 100_000),
        ("many where k in (select k from few)".into(), 100_000),
        ("many where k not in (select k from few)".into(), 50_000),
        (
            "many where n = 2 or k in (select k from few)".into(),
            100_001,
        ),
        (
            "many m left join few f on f.k = m.k where f.k is null".into(),
            50_000,
        ),
        (
            "few f right join many m using (k) where f.k is null and m.n > 5".into(),
            49_998,
        ),
        ("(select k from many except select k from few)".into(), 1),
        (
            format!("few f where exists ({related} and m.n <> f.n)"),
            100_000,
        ),
        (
            format!("few f where not exists ({related} and m.n < f.n)"),
            2,
        ),
        (
            format!("few f where exists ({related} and m.n - 100_000 > f.n)"),
            49_998,
        ),
        (
            "many m where not exists (from few f where m.k = f.k and f.n >= m.n)".into(),
            83_334,
        ),
    ];
    for (rows, count) in cases {
        for shared_up_to in [0, usize::MAX] {
            let query = format!("select count(*) from {rows}");
            let (mut state, plan) = lake.engine.query(&query).await.unwrap().into_parts();
            let optimizer = &mut state.config_mut().options_mut().optimizer;
            optimizer.hash_join_single_partition_threshold = shared_up_to;
            optimizer.hash_join_single_partition_threshold_rows = shared_up_to;
            assert_eq!(
                lines(DataFrame::new(state, plan)).await,
                [count.to_string()],
                "{rows}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_join_searches_for_its_ranges() {
    let lake = Lake::new();
    lake.execute(
        "create table e as select range % 2 as k, range as t from range(100_000);
         create table v as select range % 2 as k, range as low, if(range < 99_998, range + 2, null) as high from range(100_000)",
    )
    .await;
    for (rows, count) in [
        ("e asof join v on e.k = v.k and t > low", 99_998),
        (
            "e join v on e.k = v.k and t >= low and (t < high or high is null)",
            100_000,
        ),
        ("e left join v on t >= low and t < high", 199_997),
        // One long interval holds all the others.
        (
            "e join v on t >= low and t < if(low = 0, 200_000, low + 1)",
            199_999,
        ),
        (
            "e where exists (from v where low > t + 5 and low < t + 90_000)",
            99_994,
        ),
    ] {
        let found = lake.rows(&format!("select count(*) from {rows}")).await;
        assert_eq!(found, [count.to_string()], "{rows}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn delete_insert_replaces_one_large_group() {
    for limit in ["1GB", "2MB"] {
        let (lake, _) = lake_within(limit);
        for run in [1, 2] {
            let rows = format!("select 'a day' as day, {run} as run from range(200_000)");
            lake.run(&Model::sql("t", rows).incremental(DeleteInsert::new("day")))
                .await;
        }
        assert_eq!(
            lake.rows("select run, count(*) from t group by run").await,
            ["2|200000"]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_delete_meets_each_repeated_key_once() {
    let lake = Lake::new();
    lake.execute("create table gone as select range % 2 as k from range(150_000)")
        .await;
    for statement in [
        "delete from t using gone where t.k = gone.k",
        "delete from t where k in (select k from gone)",
        "merge into t using gone on t.k = gone.k when matched then delete",
    ] {
        lake.execute(&format!(
            "create or replace table t as select range % 3 as k from range(150_000); {statement}"
        ))
        .await;
        let left = lake.rows("select k, count(*) from t group by k").await;
        assert_eq!(left, ["2|50000"], "{statement}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn text_that_is_carried_through_joins_keeps_few_buffers() {
    let lake = Lake::new();
    lake.execute(
        "create table c as select range as id, 'customer number ' || range as name from range(30_000);
         create table f as select range as id, range as v from range(30_000)",
    )
    .await;
    let joins: String = (0..8)
        .map(|at| format!(" left join f f{at} using (id)"))
        .collect();
    let sum = (0..8)
        .map(|at| format!("f{at}.v"))
        .collect::<Vec<_>>()
        .join(" + ");
    let query = format!("select name, {sum} = 8 * id as is_right from c{joins}");
    let batches = lake
        .engine
        .query(&query)
        .await
        .unwrap()
        .collect()
        .await
        .unwrap();
    let right = batches
        .iter()
        .map(|it| it.column(1).as_boolean().true_count());
    assert_eq!(right.sum::<usize>(), 30_000);
    for batch in batches {
        let buffers = batch.column(0).as_string_view().data_buffers().len();
        assert!(buffers < 200, "{buffers}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn distinct_counts_over_many_groups_need_no_table_each() {
    let rows = "select range // 4 as g, nullif(range * 7 % 11 % 3, 0) as v from range(60_000)";
    let counts = |value: &str, from: &str| {
        format!(
            "select g, count(*), count(distinct {value}), count(distinct {value}) filter (v > 1) from ({from}) group by g"
        )
    };
    let (lake, memory) = lake_within("30MB");
    let (tight, short) = lake_within("1MB");
    let expected = lake.rows(&counts("v", rows)).await;
    for value in [
        "'more than twelve bytes ' || v",
        "date '2024-01-01' + v::int",
        "if(v > 0, [v], null)",
    ] {
        assert_eq!(lake.rows(&counts(value, rows)).await, expected, "{value}");
        // Groups that come in order are given out as they end.
        let sorted = format!("{rows} order by g limit 60000");
        assert_eq!(
            lake.rows(&counts(value, &sorted)).await,
            expected,
            "{value}"
        );
    }
    assert_eq!(memory.bytes_spilled(), 0);
    let shuffled = "select range % 150_000 as g, repeat('x', 40) || range as s from range(300_000)";
    let query = format!(
        "select min(n), max(n), sum(c) from (select count(distinct s) as n, count(*) as c from ({shuffled}) group by g)"
    );
    assert_eq!(tight.rows(&query).await, ["2|2|300000"]);
    assert!(short.bytes_spilled() > 0);
}
