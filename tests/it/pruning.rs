//! Pruned reads against the same query over rows in memory, and the bytes that pruning saves.

use accrete::strategy::{Append, Granularity, InsertOverwrite, Merge, PartitionBy};
use accrete::{Action, FileSizes, Model, ModelContext};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::lake::{Lake, TINY, block_on, seeded};

/// Each column, and how a value of it follows from the number `#`.
const COLUMNS: [(&str, &str); 8] = [
    ("i", "cast(# as integer)"),
    ("s", "repeat('é', 30 + abs(#) % 5) || cast(# as varchar)"),
    (
        "f",
        "case when # = 3 then 'nan'::double when # = 0 then -0.0::double else cast(# as double) end",
    ),
    (
        "d",
        "cast(12345678901234567.00 + # * 0.01 as decimal(20, 2))",
    ),
    ("day", "date '1970-01-01' + cast(# as integer)"),
    (
        "ts",
        "timestamp '1970-01-01' + # * interval '400 microseconds'",
    ),
    (
        "tz",
        "cast(timestamp '2024-01-01' + # * interval '7 hours' as timestamptz)",
    ),
    ("flag", "# > 2"),
];

fn value(form: &str, number: impl ToString) -> String {
    format!(
        "({})",
        form.replace('#', &format!("({})", number.to_string()))
    )
}

fn comparison() -> impl Strategy<Value = String> {
    let operator = select(vec![
        "=",
        "<>",
        "<",
        "<=",
        ">",
        ">=",
        "is distinct from",
        "is not distinct from",
    ]);
    (
        select(COLUMNS.to_vec()),
        operator,
        -7..8i32,
        -7..8i32,
        0..12,
    )
        .prop_map(|((column, form), operator, x, y, shape)| {
            let (first, second) = (value(form, x), value(form, y));
            match shape {
                0 => format!("{column} is null"),
                1 => format!("{column} is not null"),
                2 => format!("{column} between {first} and {second}"),
                3 => format!("{column} in ({first}, {second}, null)"),
                4 => format!("cast({column} as varchar) {operator} cast({first} as varchar)"),
                5 => format!("cast(i as boolean) {operator} {}", x > 0),
                6 => format!("cast(tz as date) {operator} date '2024-01-01' + {x}"),
                7 => format!(
                    "s like '{}%'",
                    "é".repeat(30 + x.unsigned_abs() as usize % 5)
                ),
                9 => format!(
                    "date_trunc('{}', tz) {operator} {}",
                    ["day", "week", "month"][y.unsigned_abs() as usize % 3],
                    value(COLUMNS[6].1, x)
                ),
                8 => format!("{column} {operator} (select max({column}) from this)"),
                _ => format!("{column} {operator} {first}"),
            }
        })
}

fn predicate() -> impl Strategy<Value = String> {
    comparison().prop_recursive(2, 4, 2, |inner| {
        prop_oneof![
            (inner.clone(), select(vec!["and", "or"]), inner.clone())
                .prop_map(|(a, word, b)| format!("({a}) {word} ({b})")),
            inner.prop_map(|inner| format!("not ({inner})")),
        ]
    })
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn pruned_reads_equal_unpruned_ones(
        loads in vec(vec((0..60i32, proptest::option::weighted(0.85, -6..7i32)), 1..50), 1..4),
        cluster_by in select(vec!["id", "i", "s", "f"]),
        predicates in vec(predicate(), 16),
    ) {
        block_on(async {
            let lake = Lake::new();
            for load in loads {
                let rows: Vec<_> = load.iter().map(|(id, x)| format!("({id}, {})", x.map_or("null::integer".into(), |x| x.to_string()))).collect();
                let columns: Vec<_> = COLUMNS.iter().map(|(name, form)| format!("{} as {name}", value(form, "x"))).collect();
                let query = format!("select id, {} from (values {}) v(id, x)", columns.join(", "), rows.join(", "));
                let merge = Merge::new("id").keep_latest_by("id");
                lake.run(&Model::sql("t", query).incremental(merge).cluster_by([cluster_by]).file_sizes(TINY)).await;
            }
            let all = lake.engine.query("from t").await.unwrap().collect().await.unwrap();
            lake.engine.register_batches("plain", all).unwrap();
            let summaries = COLUMNS.iter().map(|(name, _)| format!("select min({name}), max({name}), count(*) from this"));
            for query in predicates.iter().map(|predicate| format!("select id from this where {predicate}")).chain(summaries) {
                assert_eq!(lake.rows(&query.replace("this", "t")).await, lake.rows(&query.replace("this", "plain")).await, "{query}");
            }
        });
    }
}

const SMALL: FileSizes = FileSizes {
    file_rows: 8000,
    row_group_rows: 2000,
    page_rows: 250,
};

/// Rows `from..to`, in time order, with a payload that does not compress.
fn events(from: u32, to: u32) -> String {
    format!(
        "select range as id, timestamp '2024-01-01' + range * interval '60 seconds' as at, \
         md5(cast(range as varchar)) as payload from range({from}, {to})"
    )
}

#[tokio::test]
async fn a_merge_reads_only_the_pages_of_its_keys() {
    let lake = Lake::new();
    let model = |query: String| {
        Model::sql("t", query)
            .incremental(Merge::new("payload"))
            .cluster_by(["payload"])
            .file_sizes(SMALL)
    };
    let built = lake.run(&model(events(0, 40_000))).await.figures;
    let merged = lake
        .run(&model(format!(
            "{} union all {}",
            events(7, 9),
            events(50_000, 50_001)
        )))
        .await
        .figures;
    assert_eq!(
        (
            merged.rows_inserted,
            merged.rows_updated,
            merged.rows_deleted
        ),
        (1, 2, 0)
    );
    assert!(
        merged.files_total >= 5 && merged.files_read <= 3,
        "{merged:?}"
    );
    assert!(
        merged.bytes_read * 15 < built.bytes_written,
        "{merged:?} of {built:?}"
    );
    assert!(merged.bytes_written < 10_000, "{merged:?}");
    assert_eq!(
        lake.rows("select count(*), count(distinct id) from t")
            .await,
        ["40001|40001"]
    );
}

#[tokio::test]
async fn the_high_water_mark_reads_no_rows_and_skips_old_files() {
    let filters = [
        "where at > (select max(at) from t)",
        "where at > (select coalesce(max(at), '1900-01-01') from t x)",
        "where at - interval 0 day > '2000-01-01' and id in (select id from landed where at > (select max(at) from t)) and id > (select max(id) - 5 from t)",
        "where date_trunc('minute', at) > (select max(at) from t)",
        ", (select max(at) as mark from t) marks where at > marks.mark",
    ];
    for filter in filters {
        let lake = Lake::new();
        let land = |from, to| {
            Model::sql("landed", events(from, to))
                .incremental(Append)
                .file_sizes(SMALL)
        };
        let model = Model::new("t", move |context: ModelContext| async move {
            context
                .sql(&format!(
                    "select landed.* from landed {}",
                    if context.is_incremental() { filter } else { "" }
                ))
                .await
        });
        let model = model.incremental(Append).file_sizes(SMALL);
        lake.run(&land(0, 20_000)).await;
        lake.run(&model).await;
        lake.run(&land(20_000, 20_010)).await;
        let figures = lake.run(&model).await.figures;
        assert_eq!(figures.rows_inserted, 10, "{filter}");
        assert!(
            figures.files_total >= 7 && figures.files_read <= 2,
            "{filter}: {figures:?}"
        );
        let idle = lake.run(&model).await;
        assert_eq!(
            (idle.action, idle.figures.bytes_written),
            (Action::Unchanged, 0),
            "{filter}"
        );
    }
}

#[tokio::test]
async fn an_overwrite_drops_whole_files_unread() {
    let lake = Lake::new();
    let by_day = InsertOverwrite::new(vec![PartitionBy::time("at", Granularity::Day)]);
    let model = |query| {
        Model::sql("t", query)
            .incremental(by_day.clone())
            .file_sizes(FileSizes {
                file_rows: 4000,
                ..SMALL
            })
    };
    lake.run(&model(events(0, 1440))).await;
    lake.run(&model(events(1440, 4 * 1440))).await;
    let figures = lake
        .run(&model(events(2 * 1440, 2 * 1440 + 5)))
        .await
        .figures;
    assert_eq!(
        (
            figures.rows_inserted,
            figures.rows_deleted,
            figures.files_read
        ),
        (5, 1440, 0)
    );
    assert!(lake.files("t", "bin").is_empty());
    assert_eq!(
        lake.rows("select count(*) from t where id >= 0").await,
        [(3 * 1440 + 5).to_string()]
    );
}

#[tokio::test]
async fn folded_values_are_those_of_the_plain_query() {
    let lake = Lake::new();
    lake.run(&Model::sql(
        "t",
        "select range as id, range * 10 as v from range(1, 5)",
    ))
    .await;
    let cases = [
        (
            "with s as (select *, v / (select max(v) from t) as share from t) select max(id) from s union all select min(id) from t",
            "1,4",
        ),
        (
            "select id from t where id > (select id from t where v = 20) and id in (select id from t where v < (select max(v) from t))",
            "3",
        ),
        (
            "select x.id from (select max(id) as m from t) w, lateral (select * from t where t.id < w.m) x",
            "1,2,3",
        ),
        (
            "select id from t, (select v as top from t where false limit 1) none",
            "",
        ),
        (
            "select id from t where (select max(v) from t u where u.id = t.id) > (select min(v) + 20 from t)",
            "4",
        ),
    ];
    for (query, expected) in cases {
        assert_eq!(lake.rows(query).await.join(","), expected, "{query}");
    }
}

#[tokio::test]
async fn source_files_are_pruned_by_the_values_that_a_query_sees() {
    let lake = Lake::new();
    lake.run(&Model::sql("t", "select 7 as k, range as id from range(48)").file_sizes(TINY))
        .await;
    let folder = lake.folder.path().join("landed/k=1");
    std::fs::create_dir_all(&folder).unwrap();
    for file in lake.files("t", "parquet") {
        std::fs::copy(&file, folder.join(file.file_name().unwrap())).unwrap();
    }
    assert_eq!(
        lake.rows("select count(id) from 'landed/*/*.parquet' where k = 1")
            .await,
        ["48"]
    );
    assert_eq!(
        lake.run(&Model::sql(
            "top",
            "select max(id) as id from 'landed/*/*.parquet'"
        ))
        .await
        .figures
        .files_read,
        1
    );
}
