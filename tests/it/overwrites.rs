//! `insert_overwrite` never replaces a partition by a part of itself, and safe filters cost nothing more.

use accrete::strategy::{Granularity, InsertOverwrite, PartitionBy};
use accrete::{Model, ModelContext};
use itertools::Itertools;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use crate::lake::{Lake, block_on, seeded};
use crate::support::TestProject;

const ROWS: &str = "select *, ts::date as day from 'in/*.parquet' where #";

/// `query`, with `filter` for each `#` on an incremental run.
fn model(name: &str, query: &str, filter: &str, strategy: InsertOverwrite) -> Model {
    let (whole, batch) = (query.replace('#', "true"), query.replace('#', filter));
    let model = Model::new(name, move |context: ModelContext| {
        let query = if context.is_incremental() {
            &batch
        } else {
            &whole
        }
        .clone();
        async move { context.sql(&query).await }
    });
    model.incremental(strategy)
}

fn by(column: &str) -> InsertOverwrite {
    InsertOverwrite::new(vec![PartitionBy::column(column)])
}

fn by_time(column: &str, unit: Granularity) -> InsertOverwrite {
    InsertOverwrite::new(vec![PartitionBy::time(column, unit)])
}

fn by_tens() -> InsertOverwrite {
    InsertOverwrite::new(vec![PartitionBy::range("id", 0, 10)])
}

/// A row for each of `ids`, six hours apart from January 28 on.
async fn land(lake: &Lake, file: &str, ids: &str) {
    lake.execute(&format!(
        "copy (select id::int as id, timestamp '2024-01-28' + to_hours(id * 6) as ts, id % 3 as shop from {ids} r(id)) to 'in/{file}.parquet'"
    ))
    .await;
}

#[tokio::test]
async fn a_filter_that_passes_whole_partitions_reads_nothing_more() {
    use Granularity::*;
    let listed = |strategy: InsertOverwrite, value: &str| strategy.partitions(vec![value.into()]);
    let two = InsertOverwrite::new(["shop", "day"].map(PartitionBy::column).into());
    let totals =
        "select ts::date as day, count(*) as n from 'in/*.parquet' where id >= 0 and # group by 1";
    let latest = format!("{ROWS} qualify row_number() over (partition by id order by ts desc) = 1");
    let joined = format!(
        "with a as ({ROWS}), b as ({ROWS}) select a.*, b.id as other from a join b on a.day = b.day"
    );
    let stacked = format!("{ROWS} union all {ROWS}");
    let months = "select *, date_trunc('month', ts) as month from 'in/*.parquet' where #";
    let derived = "select *, strftime(ts, '%Y-%m') as label, date_trunc('week', ts) as week, year(ts) as y, month(ts) as mo from 'in/*.parquet' where #";
    let year_and_month = InsertOverwrite::new(["y", "mo"].map(PartitionBy::column).into());
    for (query, filter, strategy) in [
        (derived, "ts >= '2024-02-01'", by("label")),
        (derived, "ts >= '2024-01-29'", by("week")),
        (derived, "ts >= '2024-02-01'", year_and_month),
        (ROWS, "true", by("day")),
        (ROWS, "day >= (select max(day) - 1 from m)", by("day")),
        (ROWS, "ts >= (select max(day) from m)", by("day")),
        (
            ROWS,
            "ts >= date_trunc('day', now()) - interval 9 year",
            by("day"),
        ),
        (
            ROWS,
            "ts >= '2024-02-01' and ts < '2024-02-03'",
            by_time("ts", Day),
        ),
        (
            ROWS,
            "ts::date in ('2024-01-29', '2024-02-02')",
            by_time("ts", Day),
        ),
        (
            ROWS,
            "ts::date in (select ts::date from 'in/*.parquet' where id > 18)",
            by("day"),
        ),
        (
            ROWS,
            "ts >= '2024-02-01' or ts is null",
            by_time("day", Month),
        ),
        (
            ROWS,
            "day between '2024-02-01' and '2024-02-29'",
            listed(by_time("day", Month), "date '2024-02-15'"),
        ),
        (ROWS, "id >= 10", by_tens()),
        (ROWS, "id between 10 and 19", listed(by_tens(), "15")),
        (ROWS, "shop = 1 and day >= '2024-02-01'", two),
        (months, "ts >= '2024-02-01'", by("month")),
        (totals, "ts >= '2024-02-01'", by("day")),
        (&latest, "ts >= '2024-02-01'", by("day")),
        (&joined, "ts >= '2024-02-01'", by("day")),
        (&stacked, "ts >= '2024-02-01'", by("day")),
    ] {
        let mut costs = Vec::new();
        for is_checked in [true, false] {
            let (lake, checked) = (Lake::new(), model("m", query, filter, strategy.clone()));
            land(&lake, "a", "range(22)").await;
            lake.run(&checked).await;
            land(&lake, "b", "range(22, 30)").await;
            // With the same query on every run, there is nothing to check.
            let plain = Model::sql("m", query.replace('#', filter)).incremental(strategy.clone());
            let figures = lake
                .run(if is_checked { &checked } else { &plain })
                .await
                .figures;
            assert!(figures.rows_deleted > 0, "{filter}");
            costs.push((
                figures.bytes_read,
                [figures.files_read, figures.files_total],
            ));
        }
        let (checked, plain) = (costs[0], costs[1]);
        // The log holds durations, whose digits vary.
        assert!(
            checked.0 < plain.0 + 10 && checked.1 == plain.1,
            "{filter} in {query}: {costs:?}"
        );
    }
}

#[tokio::test]
async fn each_way_to_split_a_partition_stops_the_run() {
    let new = "ts > '2024-02-02 06:00'";
    let total = |value: &str| {
        format!("select ts::date as day, {value} as n from 'in/*.parquet' where # group by 1")
    };
    let month = by_time("day", Granularity::Month);
    let marked = "with mark as (select case when # then 0 else 21 end as id) select e.*, ts::date as day from 'in/*.parquet' e, mark where e.id > mark.id";
    let half = format!("{ROWS} union all {}", ROWS.replace('#', "id > 27"));
    for (query, filter, strategy, partition) in [
        (ROWS, new, by("day"), "day = 2024-02-02"),
        (
            ROWS,
            "id not in (select id from m)",
            by("day"),
            "day = 2024-02-02",
        ),
        (
            ROWS,
            "not exists (select 1 from (select id as stored from m) where stored = id)",
            by("day"),
            "day = 2024-02-02",
        ),
        (
            ROWS,
            "day >= '2024-02-02'",
            month.clone(),
            "day = 2024-02-01",
        ),
        (
            ROWS,
            "day = '2024-02-02'",
            month.partitions(vec!["date '2024-02-02'".into()]),
            "day = 2024-02-01",
        ),
        (
            ROWS,
            "id = 15",
            by_tens().partitions(vec!["15".into()]),
            "id = 10",
        ),
        (
            ROWS,
            "shop = 1",
            by("shop").partitions(vec!["1".into(), "2".into()]),
            "shop = 2",
        ),
        (ROWS, "id <> 15", by_tens(), "id = 10"),
        (
            "select ts::date as day from 'in/*.parquet' where #",
            new,
            by("day"),
            "day = 2024-02-02",
        ),
        (&total("count(*)"), new, by("day"), "day = 2024-02-02"),
        (&total("sum(id / 7)"), new, by("day"), "day = 2024-02-02"),
        (&total("min(ts)"), new, by("day"), "day = 2024-02-02"),
        (marked, "false", by("day"), "day = 2024-02-02"),
        (&half, new, by("day"), "day = 2024-02-02"),
    ] {
        let (lake, model) = (Lake::new(), model("m", query, filter, strategy));
        land(&lake, "a", "range(22)").await;
        lake.run(&model).await;
        let before = (lake.rows("from m").await, lake.files("m", "parquet"));
        land(&lake, "b", "range(22, 30)").await;
        let refusal = lake
            .engine
            .run(&model)
            .await
            .expect_err(&format!("{filter} in {query}"));
        assert!(
            matches!(&refusal, accrete::Error::PartialPartition { partition: found, .. } if found.starts_with(partition)),
            "{filter} in {query}: {refusal}"
        );
        assert_eq!(
            (lake.rows("from m").await, lake.files("m", "parquet")),
            before
        );
    }
}

#[tokio::test]
async fn a_bad_row_in_a_new_partition_does_not_hide_a_split_one() {
    let query = "select id, part from 'in/*.parquet' where case when # then v::int >= 0 end";
    let (lake, model) = (
        Lake::new(),
        model("m", query, "id not in (15, 21)", by("part")),
    );
    let rows = "select range as id, range // 10 as part, if(range = 21, 'bad', '1') as v from";
    lake.execute(&format!("copy ({rows} range(20)) to 'in/a.parquet'"))
        .await;
    lake.run(&model).await;
    lake.execute(&format!("copy ({rows} range(20, 22)) to 'in/b.parquet'"))
        .await;
    let refusal = lake.refusal(&model).await;
    assert!(refusal.contains("the partition part = 1"), "{refusal}");
}

#[tokio::test]
async fn rows_that_the_query_no_longer_produces_or_never_stored_stop_nothing() {
    let query = "select *, ts::date as day, random() as luck, row_number() over () as n from 'in/*.parquet' where #";
    let (lake, model) = (Lake::new(), model("m", query, "id >= 1", by("day")));
    land(&lake, "a", "(values (1), (2))").await;
    lake.run(&model).await;
    land(&lake, "a", "(values (2), (3))").await;
    assert!(lake.run(&model).await.warnings.is_empty());
    land(&lake, "late", "(values (0))").await;
    assert!(lake.run(&model).await.warnings.is_empty());
    assert_eq!(lake.rows("select id from m").await, ["2", "3"]);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_run_stops_exactly_when_a_stored_row_would_go(
        partition in select(vec!["day", "date_trunc('month', ts)", "id // 10", "week(ts)", "month(ts)"]),
        subject in select(vec!["ts", "day", "date_trunc('month', ts)", "id"]),
        test in select(vec!["@ >= $", "@ > $", "@ <= $", "@ = $", "@ <> $", "not @ < $", "@ >= $ and shop < 2", "@ >= $ or shop = 1"]),
        bound in select(vec![10, 12, 13, 16, 19, 20]),
        ids in vec((0..30, any::<bool>()), 8..24),
    ) {
        block_on(async {
            let strategy = match partition {
                "day" => by("day"),
                "id // 10" => by_tens(),
                "week(ts)" | "month(ts)" => by("part"),
                _ => by_time("ts", Granularity::Month),
            };
            let bound = match subject {
                "id" => bound.to_string(),
                _ => format!("timestamp '2024-01-28' + to_hours({bound} * 6)"),
            };
            let query = ROWS.replace(" from", &format!(", {} as part from", partition.replace("day", "ts::date")));
            let filter = test.replace('@', subject).replace('$', &bound);
            let (lake, model) = (Lake::new(), model("m", &query, &filter, strategy));
            let values = |is_old| {
                let ids = ids.iter().filter(|it| it.1 == is_old).map(|it| format!(", ({})", it.0));
                format!("(values (14){})", ids.format(""))
            };
            land(&lake, "a", &values(true)).await;
            lake.run(&model).await;
            land(&lake, "b", &values(false)).await;
            let replaced = format!("select {partition} from ({})", ROWS.replace('#', &filter));
            let lost = lake.rows(&format!("from m where {partition} in ({replaced}) and not ({filter})")).await;
            assert_eq!(lake.engine.run(&model).await.is_ok(), lost.is_empty(), "{filter}");
        });
    }
}

#[test]
fn the_check_leaves_no_trace_and_allow_deletes_overrules_it() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='incremental', incremental_strategy='insert_overwrite', partition_by='day') }}
         {% if execute and not is_incremental() %}
           {{ log('from scratch', info=true) }} {% do run_query('create or replace table note as select 1 as n') %}
         {% endif %}
         select id // 10 as day, id from 'in/*.parquet'
         {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
    )]);
    project.land("in/a.parquet", "select 1 as id");
    project.ok(&["run"]);
    project.land("in/b.parquet", "select 2 as id");
    let before = project.lake_files();
    let ran = project.run(&["run"]).exits(1).says(&[
        "models/m.sql",
        "the partition day = 0",
        "--allow-deletes",
    ]);
    assert!(!(ran.stderr + &ran.stdout).contains("from scratch"));
    assert_eq!(project.lake_files(), before);
    project
        .ok(&["run", "--allow-deletes"])
        .says(&["the rest is deleted"]);
    assert!(
        project
            .read("target/compiled/shop/models/m.sql")
            .contains("max(id)")
    );
    assert_eq!(project.rows("select id from m"), json!([[2]]));
}
