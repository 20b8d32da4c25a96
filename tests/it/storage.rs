//! What is stored: types, files, deletion vectors and the log.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use accrete::datafusion::arrow::array::AsArray;
use accrete::datafusion::arrow::datatypes::Int64Type;
use accrete::datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use accrete::strategy::{Append, Merge};
use accrete::{Action, FileSizes, Model, ModelContext, TableName};
use itertools::Itertools;

use crate::lake::{Lake, TINY};

fn merge(query: &str) -> Model {
    Model::sql("t", query).incremental(Merge::new("id"))
}

#[tokio::test]
async fn nested_columns_are_stored_and_merged() {
    let lake = Lake::new();
    let row = |id, text| {
        format!(
            "select {id} as id, {{'Tags': ['{text}', null], 'at': {{'x': {id}}}}} as s, [[{id}], []] as l, map(['k'], ['{text}']) as m"
        )
    };
    lake.run(&merge(
        &[row(1, "a"), row(2, "b"), row(3, "c")].join(" union all "),
    ))
    .await;
    lake.run(&merge(&row(2, "new"))).await;
    let expected = [
        "1|{Tags: [a, NULL], at: {x: 1}}|[[1], []]|{k: a}",
        "2|{Tags: [new, NULL], at: {x: 2}}|[[2], []]|{k: new}",
    ];
    assert_eq!(lake.rows("select * from t where id < 3").await, expected);
}

#[tokio::test]
async fn types_that_delta_lacks_are_widened_or_refused() {
    let lake = Lake::new();
    let widened = "select arrow_cast('18446744073709551615', 'UInt64') as big, arrow_cast(255, 'UInt8') as small, \
                   arrow_cast(5000, 'Timestamp(Nanosecond, None)') as at, timestamp '9999-12-31' as far, null as nothing";
    lake.run(&Model::sql("t", widened)).await;
    assert_eq!(
        lake.rows("from t").await,
        ["18446744073709551615|255|1970-01-01T00:00:00.000005|9999-12-31T00:00:00|NULL"]
    );
    for (query, words) in [
        (
            "select arrow_cast(5001, 'Timestamp(Nanosecond, None)') as at",
            "cast(at as timestamp)",
        ),
        ("select time '10:00:00' as clock", "cast(clock as varchar)"),
    ] {
        let message = lake.refusal(&Model::sql("t", query)).await;
        assert!(message.contains(words), "{message}");
    }
    assert_eq!(lake.files("t", "parquet").len(), 1);
}

#[tokio::test]
async fn every_file_is_sorted_whatever_the_order_of_the_input() {
    let inputs = [
        "range",
        "(range * 7919) % 30000",
        "case when range < 20000 then range else 49999 - range end",
    ];
    for input in inputs {
        let lake = Lake::new();
        let sizes = FileSizes {
            file_rows: 5000,
            row_group_rows: 1000,
            page_rows: 100,
        };
        lake.run(
            &Model::sql("t", format!("select {input} as id from range(30000)"))
                .cluster_by(["id"])
                .file_sizes(sizes),
        )
        .await;
        let ids = |file| {
            let batches = ParquetRecordBatchReaderBuilder::try_new(File::open(file).unwrap())
                .unwrap()
                .build()
                .unwrap();
            batches
                .flat_map(|batch| {
                    batch
                        .unwrap()
                        .column(0)
                        .as_primitive::<Int64Type>()
                        .values()
                        .to_vec()
                })
                .collect_vec()
        };
        let all = lake
            .files("t", "parquet")
            .into_iter()
            .flat_map(ids)
            .collect_vec();
        assert_eq!(all, (0..30000).collect_vec(), "{input}");
    }
}

#[tokio::test]
async fn deletion_vectors_are_declared_once_written_and_a_mostly_dead_file_is_rewritten() {
    let lake = Lake::new();
    let ids = |from, to| {
        merge(&format!(
            "select range as id, {from} as v from range({from}, {to})"
        ))
        .file_sizes(crate::lake::NEVER_SMALL)
    };
    lake.run(&ids(0, 100)).await;
    assert!(!lake.log_entry("t", 0).contains("deletionVectors"));
    lake.run(&ids(10, 20)).await;
    assert!(lake.log_entry("t", 1).contains("\"deletionVectors\""));
    lake.run(&ids(20, 30)).await;
    assert!(lake.log_entry("t", 2).contains("\"cardinality\":20"));
    lake.run(&ids(30, 80)).await;
    assert_eq!(lake.files("t", "bin").len(), 2);
    assert_eq!(
        lake.rows("select v, count(*) from t group by v").await,
        ["0|30", "10|10", "20|10", "30|50"]
    );
}

#[tokio::test]
async fn many_small_runs_leave_few_files_and_survive_checkpoints() {
    let lake = Lake::new();
    let model = Model::new("t", |context: ModelContext| async move {
        let last = if context.is_incremental() {
            "(select max(at) from t)"
        } else {
            "timestamp '2024-01-01'"
        };
        context
            .sql(&format!("select {last} + interval '1 microsecond' as at"))
            .await
    });
    let model = model.incremental(Append).cluster_by(["at"]);
    for _ in 0..39 {
        lake.run(&model).await;
    }
    let last = lake.run(&model).await;
    assert!(
        last.figures.files_total <= 13 && last.warnings.is_empty(),
        "{last:?}"
    );
    assert_eq!(
        lake.rows("select count(distinct at), max(at) from t").await,
        ["40|2024-01-01T00:00:00.000040"]
    );
    assert!(
        lake.table_folder("t")
            .join("_delta_log/00000000000000000032.checkpoint.parquet")
            .exists()
    );
}

#[tokio::test]
async fn exact_bounds_outlive_a_checkpoint() {
    let lake = Lake::new();
    let sizes = FileSizes {
        file_rows: 1,
        ..TINY
    };
    for step in 0..18 {
        let query = format!("select timestamp '2024-01-01' - interval '{step} microseconds' as at");
        lake.run(&Model::sql("t", query).incremental(Append).file_sizes(sizes))
            .await;
    }
    assert_eq!(
        lake.run(&Model::sql("top", "select max(at) as at from t"))
            .await
            .figures
            .files_read,
        0
    );
    assert_eq!(lake.rows("from top").await, ["2024-01-01T00:00:00"]);
}

#[tokio::test]
async fn the_loser_of_a_commit_plans_again_from_the_winners_rows() {
    let lake = Lake::new();
    let next = "select max(id) + 1 as id from t";
    lake.run(&Model::sql("t", "select 1::bigint as id")).await;
    let (calls, rival) = (Arc::new(AtomicU32::new(0)), lake.engine.clone());
    let seen = calls.clone();
    let model = Model::new("t", move |context: ModelContext| {
        let (first, rival) = (seen.fetch_add(1, Ordering::Relaxed) == 0, rival.clone());
        async move {
            if first {
                rival
                    .run(&Model::sql("t", next).incremental(Append))
                    .await?;
            }
            context.sql(next).await
        }
    });
    assert_eq!(lake.run(&model.incremental(Append)).await.version, Some(2));
    assert_eq!(calls.load(Ordering::Relaxed), 2);
    assert_eq!(lake.rows("from t").await, ["1", "2", "3"]);
    assert_eq!(lake.files("t", "parquet").len(), 3);
}

#[tokio::test]
async fn a_table_that_becomes_a_view_keeps_no_rows_and_is_built_afresh_afterwards() {
    let lake = Lake::new();
    let model = Model::sql("t", "select 1 as id").incremental(Append);
    lake.run(&model).await;
    let name = TableName::new("lake", "main", "T").unwrap();
    lake.engine.run_view(&name, "select 2 as id").await.unwrap();
    assert!(!lake.engine.is_table(&name).await.unwrap());
    assert!(lake.log_entry("t", 1).contains("\"remove\""));
    assert_eq!(lake.run(&model).await.action, Action::Built);
    assert_eq!(lake.rows("from t").await, ["1"]);
}

#[tokio::test]
async fn a_table_with_a_feature_that_we_cannot_honour_is_refused_by_name() {
    let lake = Lake::new();
    lake.run(&merge("select 1 as id")).await;
    crate::other_tools::set_property(&lake, "delta.appendOnly", "true");
    assert!(
        lake.refusal(&merge("select 1 as id"))
            .await
            .contains("appendOnly")
    );
    assert_eq!(lake.rows("from t").await, ["1"]);
}
