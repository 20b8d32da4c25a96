//! Compares windows with DataFusion's own operators, over partitions of all sizes.

use itertools::Itertools;

use crate::exec::operators::sort::tests::{Table, memory};

const PARTITIONS: [&str; 3] = ["", "partition by few", "partition by s, b"];

/// Compares `calls` over each kind of partition, with `rest` of the window.
async fn compare(table: &Table, partitions: &[&str], calls: &[&str], rest: &str) {
    for partition in partitions {
        let calls = calls.iter().map(|it| it.replace('@', "over w")).join(", ");
        let query = format!("select id, {calls} from t window w as ({partition} {rest})");
        table.compare(&memory("1GB"), &query, false).await;
    }
}

#[tokio::test]
async fn ranks_and_neighbours_agree_with_datafusion() {
    let table = Table::new(400);
    for (calls, order) in [
        (&["rank() @", "dense_rank() @"][..], "many desc, b"),
        (&["rank() @", "percent_rank() @", "cume_dist() @"], "odd"),
        (
            &[
                "row_number() @",
                "lag(s) @",
                "lead(x, 3, 0.5) @",
                "lag(money, -2) @",
                "lag(id, 70) @",
            ],
            "id",
        ),
        (
            &[
                "ntile(7) @",
                "lag(s, 2, 'none' ignore nulls) @",
                "lead(x ignore nulls) @",
            ],
            "id desc",
        ),
    ] {
        compare(&table, &PARTITIONS, calls, &format!("order by {order}")).await;
    }
    compare(
        &Table::new(0),
        &PARTITIONS[..2],
        &["lag(s) @"],
        "order by id",
    )
    .await;
}

#[tokio::test]
async fn frames_agree_with_datafusion() {
    let table = Table::new(300);
    let totals = [
        "count(*) @",
        "count(s) @",
        "sum(money) @",
        "sum(x) @",
        "min(s) @",
        "max(many) @",
    ];
    let picks = [
        "first_value(s) @",
        "last_value(x ignore nulls) @",
        "max(x) @",
        "sum(wide) @",
    ];
    let all = [&totals[..], &picks].concat();
    for (at, frame) in [
        "unbounded preceding and current row",
        "unbounded preceding and 3 preceding",
        "2 preceding and current row",
        "40 preceding and 5 following",
        "2 following and 4 following",
        "1 following and unbounded following",
    ]
    .into_iter()
    .enumerate()
    {
        let partitions = [PARTITIONS[at % 2], PARTITIONS[2]];
        compare(
            &table,
            &partitions,
            &all,
            &format!("order by id rows between {frame}"),
        )
        .await;
    }
    for rest in [
        "",
        "order by s, b",
        "order by many groups between 2 preceding and 1 following",
        "order by many groups between unbounded preceding and 1 preceding",
        "order by many desc range between 9 preceding and 2 following",
        "order by money nulls first range between 1.5 preceding and 0.25 preceding",
        "order by ts range between interval 1 day preceding and current row",
        "order by huge range between 1 preceding and 1 following",
    ] {
        compare(&table, &PARTITIONS[..2], &totals, rest).await;
    }
}

#[tokio::test]
async fn other_aggregates_agree_with_datafusion() {
    let table = Table::new(300);
    let calls = [
        "nth_value(s, 3 ignore nulls) @",
        "round(avg(x) @, 6)",
        "round(stddev(x) @, 6)",
        "round(var_pop(x) @, 6)",
        "median(x) @",
        "count(distinct many) @",
        "bit_xor(many) @",
        "sum(money) filter (where b) @",
        "bit_or(many) filter (where b) @",
    ];
    for frame in [
        "unbounded preceding and unbounded following",
        "unbounded preceding and current row",
        "4 preceding and 1 following",
    ] {
        compare(
            &table,
            &PARTITIONS[1..],
            &calls,
            &format!("order by id rows between {frame}"),
        )
        .await;
    }
}

#[tokio::test]
async fn reversed_and_stacked_windows_agree_with_datafusion() {
    let (table, memory) = (Table::new(300), memory("1GB"));
    let over =
        |order: &str| format!("over (partition by few order by id {order} rows 5 preceding)");
    let (up, down) = (over("asc nulls last"), over("desc nulls first"));
    let calls = [
        "lag(s, 2 ignore nulls)",
        "first_value(s)",
        "nth_value(s, 2)",
        "sum(many)",
    ];
    let calls = calls.iter().map(|it| format!("{it} {down}")).join(", ");
    let query = format!("select id, lag(id) {up}, {calls}, count(*) over (partition by s) from t");
    let plan = table.compare(&memory, &query, false).await;
    assert_eq!(plan.matches("SortExec").count(), 2, "{plan}");
    let totals = "(select id, many, sum(x) over (partition by many) as total from t)";
    let query =
        format!("select a.id, b.id, a.total from {totals} a full join {totals} b using (many)");
    table.compare(&memory, &query, false).await;
}

#[tokio::test]
async fn a_partition_need_not_fit_in_memory() {
    let table = Table::new(1500);
    let whole = "rows between unbounded preceding and unbounded following";
    for calls in [
        "sum(x) over w, first_value(s) over w".to_owned(),
        "avg(x) over w".to_owned(),
        format!(
            "ntile(9) over w, percent_rank() over w, lag(s) over w, avg(money) over (w {whole}), \
             last_value(s ignore nulls) over (w {whole}), count(distinct s) over (w {whole})"
        ),
    ] {
        let query = format!(
            "select id, length(long), {calls} from (select *, repeat(id::text, 1500) as long from t) \
             where long <> '' window w as (partition by few order by id)"
        );
        table.compare(&memory("1MB"), &query, false).await;
    }
}
