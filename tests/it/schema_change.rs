//! `on_schema_change`, under every strategy.

use accrete::strategy::{
    Append, DeleteInsert, Granularity, InsertOverwrite, Merge, Microbatch, OnSchemaChange,
    PartitionBy,
};
use accrete::{Batches, Error, Model, Outcome, RunOptions};

use crate::lake::Lake;

const STRATEGIES: [&str; 5] = [
    "append",
    "merge",
    "delete+insert",
    "insert_overwrite",
    "microbatch",
];

/// Adds one row with `columns`, under a key, partition and batch of its own.
async fn add(
    lake: &Lake,
    strategy: &str,
    mode: OnSchemaChange,
    id: u32,
    columns: &str,
) -> Result<Outcome, Error> {
    let day = |id| format!("2024-01-0{id}T00:00:00").parse().unwrap();
    let model = Model::sql(
        "t",
        format!("select date '2024-01-0{id}' as day, {columns}"),
    )
    .on_schema_change(mode);
    let model = match strategy {
        "append" => model.incremental(Append),
        "merge" => model.incremental(Merge::new("day")),
        "delete+insert" => model.incremental(DeleteInsert::new("day")),
        "insert_overwrite" => {
            model.incremental(InsertOverwrite::new(vec![PartitionBy::column("day")]))
        }
        _ => model.microbatch(Microbatch::new("day", day(1), Granularity::Day)),
    };
    lake.engine
        .run_with(
            &model,
            RunOptions {
                batches: Batches::Between(day(id)..day(id + 1)),
                ..RunOptions::default()
            },
        )
        .await
}

async fn rows(lake: &Lake) -> Vec<String> {
    lake.rows("select * from t")
        .await
        .iter()
        .map(|row| row["2024-01-0".len()..].to_owned())
        .collect()
}

/// A microbatch model gives an error for each of its batches.
fn cause_of(error: &accrete::Error) -> &accrete::Error {
    match error {
        accrete::Error::Batches(batches) => &batches.failed[0].cause,
        other => other,
    }
}

#[tokio::test]
async fn new_columns_and_fields_come_with_the_rows_and_rewrite_no_file() {
    for strategy in STRATEGIES {
        let (lake, mode) = (Lake::new(), OnSchemaChange::AppendNewColumns);
        add(&lake, strategy, mode, 1, "1 as a, [{'x': 1}] as s")
            .await
            .unwrap();
        let outcome = add(
            &lake,
            strategy,
            mode,
            2,
            "[{'y': 'new', 'X': 2}] as s, 'b' as b",
        )
        .await
        .unwrap();
        assert_eq!(outcome.version, Some(1), "{strategy}");
        assert!(!lake.log_entry("t", 1).contains("\"remove\""), "{strategy}");
        assert_eq!(
            rows(&lake).await,
            ["1|1|[{x: 1, y: NULL}]|NULL", "2|NULL|[{x: 2, y: new}]|b"],
            "{strategy}"
        );
    }
}

#[tokio::test]
async fn a_dropped_columns_values_never_come_back() {
    for strategy in STRATEGIES {
        let (lake, mode) = (Lake::new(), OnSchemaChange::SyncAllColumns);
        add(
            &lake,
            strategy,
            mode,
            1,
            "1 as a, 'secret' as gone, {'x': 1, 'y': 'secret'} as s",
        )
        .await
        .unwrap();
        assert_eq!(
            add(&lake, strategy, mode, 2, "2.5::double as a, {'x': 2} as s")
                .await
                .unwrap()
                .version,
            Some(1)
        );
        add(
            &lake,
            strategy,
            mode,
            3,
            "3::double as a, {'x': 3, 'y': 'back'} as s, 'back' as gone",
        )
        .await
        .unwrap();
        let expected = [
            "1|1.0|{x: 1, y: NULL}|NULL",
            "2|2.5|{x: 2, y: NULL}|NULL",
            "3|3.0|{x: 3, y: back}|back",
        ];
        assert_eq!(rows(&lake).await, expected, "{strategy}");

        let error = add(&lake, strategy, mode, 4, "4 as a").await.unwrap_err();
        assert!(
            matches!(cause_of(&error), accrete::Error::File { cause, .. } if cause.contains("\"a\" holds the double value 2.5")),
            "{error}"
        );
        assert_eq!(rows(&lake).await, expected, "{strategy}");
    }
}

#[tokio::test]
async fn fail_lists_every_difference() {
    for strategy in STRATEGIES {
        let (lake, mode) = (Lake::new(), OnSchemaChange::Fail);
        add(&lake, strategy, mode, 1, "1 as a, 1 as b, {'x': 1} as s")
            .await
            .unwrap();
        add(&lake, strategy, mode, 2, "{'x': 1} as S, null as b, 1 as A")
            .await
            .unwrap();
        let message = add(
            &lake,
            strategy,
            mode,
            3,
            "1::bigint as a, 1 as c, {'x': 1, 'y': 2} as s",
        )
        .await
        .unwrap_err()
        .to_string();
        assert!(
            message.contains("added: s.y, c; removed: b; retyped: a from integer to bigint"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn ignore_names_what_it_leaves_out_and_changes_no_value() {
    for strategy in STRATEGIES {
        let (lake, mode) = (Lake::new(), OnSchemaChange::Ignore);
        add(&lake, strategy, mode, 1, "1 as a, {'x': 1} as s")
            .await
            .unwrap();
        let outcome = add(
            &lake,
            strategy,
            mode,
            2,
            "2.0::double as a, {'x': 2, 'y': 2} as s, time '10:00' as c",
        )
        .await
        .unwrap();
        let ignored = accrete::Warning::NewColumnsIgnored(vec!["s.y".into(), "c".into()]);
        assert_eq!(outcome.warnings[0], ignored);
        let error = add(&lake, strategy, mode, 3, "1 as a, {'x': 2.5} as s")
            .await
            .unwrap_err();
        assert!(
            matches!(cause_of(&error), accrete::Error::Column { column, .. } if column == "s.x"),
            "{error}"
        );
        assert_eq!(
            rows(&lake).await,
            ["1|1|{x: 1}", "2|2|{x: 2}"],
            "{strategy}"
        );
        assert_eq!(
            add(&lake, strategy, mode, 1, "{'x': 1} as s").await.is_ok(),
            strategy == "merge"
        );
        assert_eq!(
            rows(&lake).await,
            ["1|1|{x: 1}", "2|2|{x: 2}"],
            "{strategy}"
        );
    }
}

#[tokio::test]
async fn a_merge_keeps_the_fields_that_the_model_no_longer_selects() {
    let (lake, mode) = (Lake::new(), OnSchemaChange::AppendNewColumns);
    add(
        &lake,
        "merge",
        mode,
        1,
        "{'a': 1, 'b': 2, 'in': {'c': 3, 'd': 4}} as s, 5 as z",
    )
    .await
    .unwrap();
    add(&lake, "merge", mode, 1, "{'a': 9, 'in': {'d': 8}} as s")
        .await
        .unwrap();
    assert_eq!(rows(&lake).await, ["1|{a: 9, b: 2, in: {c: 3, d: 8}}|5"]);
}

#[tokio::test]
async fn a_rename_is_refused_by_default() {
    for strategy in STRATEGIES {
        let (lake, mode) = (Lake::new(), OnSchemaChange::Ignore);
        add(&lake, strategy, mode, 1, "5 as amount").await.unwrap();
        let error = add(&lake, strategy, mode, 2, "7 as amt").await.unwrap_err();
        assert!(matches!(error, accrete::Error::SchemaChange(_)), "{error}");
    }
}
