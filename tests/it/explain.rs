//! `accrete explain`.

use accrete::strategy::Merge;
use accrete::{FileSizes, Model, RunOptions};
use itertools::Itertools;
use serde_json::json;

use crate::lake::{Lake, block_on};
use crate::support::TestProject;

fn model(config: &str, condition: &str) -> String {
    format!(
        "{{{{ config(materialized='incremental', {config}) }}}} select * from 'landing/*.parquet' where id > 0 {{% if is_incremental() %}} and {condition} {{% endif %}}"
    )
}

fn land(project: &TestProject, day: u32) {
    let rows =
        format!("select {day} * 10 + range as id, date '2024-01-0{day}' as day from range(3)");
    project.land(&format!("landing/{day}.parquet"), &rows);
}

#[test]
fn the_two_decisions_are_shown_with_their_values_and_nothing_is_written() {
    let config = "incremental_strategy='insert_overwrite', partition_by='day', pre_hook='create or replace table note as select 1 as n'";
    let project = TestProject::new(&[(
        "models/m.sql",
        &model(config, "day >= (select max(day) - 1 from {{ this }})"),
    )]);
    (1..4).for_each(|day| land(&project, day));
    project
        .ok(&["explain", "m"])
        .prints(&["not incremental, since the table does not exist"]);
    assert!(project.lake_files().is_empty());
    project.ok(&["run"]);
    land(&project, 4);
    let before = project.lake_files();
    let ran = project.ok(&["explain", "m"]).prints(&[
        "is incremental, since the table exists",
        "Filter      day >= 2024-01-02\n              selects 9 rows",
        "Strategy    insert_overwrite by day",
        "retires 6 stored rows",
        "3 partitions: 2024-01-02; 2024-01-03; 2024-01-04",
        "Pruning of landing",
    ]);
    assert!(!ran.stdout.contains("DataSourceExec") && !ran.stdout.contains("Warning"));
    project.ok(&["explain", "m", "--plan"]).prints(&[
        "logical plan",
        "DataSourceExec",
        "Rows that retire",
    ]);
    project
        .ok(&["explain", "-s", "m", "--full-refresh"])
        .prints(&["not incremental, since a full refresh"]);
    let steps = &project.ok(&["explain", "m", "--output", "json"]).json()[0]["scans"][0]["steps"];
    assert_eq!(
        (&steps[0]["files"], &steps[2]["files"]),
        (&json!(4), &json!(3))
    );
    assert_eq!(project.lake_files(), before);
    project.run(&["explain"]).exits(2);
    project.run(&["explain", "typo"]).exits(1).says(&["typo"]);
}

#[test]
fn due_batches_are_listed() {
    let config =
        "incremental_strategy='microbatch', event_time='day', batch_size='day', begin='2024-01-01'";
    let project = TestProject::new(&[("models/m.sql", &model(config, "true"))]);
    land(&project, 1);
    let window = [
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-03",
    ];
    project.ok(&[&["run"], &window[..]].concat());
    project
        .ok(&[&["explain", "m"], &window[..]].concat())
        .prints(&["2 batches: 2024-01-01; 2024-01-02"]);
}

#[test]
fn each_step_of_pruning_leaves_what_the_run_then_reads() {
    block_on(async {
        let lake = Lake::new();
        let sizes = FileSizes {
            file_rows: 1000,
            row_group_rows: 250,
            page_rows: 50,
        };
        let model = |ids: &str| {
            Model::sql(
                "m",
                format!("select id, md5(id::text) as name from ({ids}) r(id)"),
            )
            .incremental(Merge::new("id"))
            .file_sizes(sizes)
        };
        lake.run(&model("from range(10000)")).await;
        let batch = model("values (5::bigint), (7300), (7600)");
        let told = lake
            .engine
            .explain(&batch, &RunOptions::default(), false)
            .await
            .unwrap();
        let steps = &told.scans[0].steps;
        let left = steps
            .iter()
            .map(|it| (it.files, it.row_groups))
            .collect_vec();
        assert_eq!(
            left,
            [(10, 40), (2, 8), (2, 3), (2, 3), (2, 3), (2, 3)],
            "{told}"
        );
        assert!(
            steps[4].bytes * 4 < steps[3].bytes && steps[5].bytes * 4 < steps[4].bytes,
            "{told}"
        );
        let figures = lake.run(&batch).await.figures;
        assert_eq!(
            (Some(figures.rows_updated), figures.files_read),
            (told.rows_retired, 2)
        );
    });
}
