//! `accrete audit`: causes, what it leaves out, windows, and what a repair may touch.

mod repair;

use serde_json::{Value, json};

use crate::support::TestProject;

const FEED: &str = "from 'landing/*.parquet'";

fn project(config: &str, query: &str) -> TestProject {
    let project = TestProject::new(&[]);
    set_model(&project, config, query);
    project
}

fn set_model(project: &TestProject, config: &str, query: &str) {
    project.write(
        "models/m.sql",
        format!("{{{{ config(materialized='incremental', {config}) }}}}\n{query}"),
    );
}

fn filtered(condition: &str) -> String {
    format!("select * {FEED} {{% if is_incremental() %}} where {condition} {{% endif %}}")
}

/// Rows of `id`, the day of January and `v`.
fn land(project: &TestProject, file: &str, rows: &str) {
    let rows =
        format!("select id, date '2023-12-31' + day as day, v from (values {rows}) r(id, day, v)");
    project.land(&format!("landing/{file}.parquet"), &rows);
}

/// Each kind of difference with its count.
fn found(project: &TestProject, args: &[&str]) -> Value {
    let ran = project.run(&[&["audit", "--output", "json"], args].concat());
    let audit = &ran.json()[0];
    assert_ne!(audit["status"], "error", "{audit}");
    assert_eq!(ran.code, Some(i32::from(audit["status"] == "drifted")));
    let findings = audit["findings"].as_array().unwrap().iter();
    Value::Object(
        findings
            .map(|it| (it["kind"].as_str().unwrap().to_owned(), it["rows"].clone()))
            .collect(),
    )
}

#[test]
fn each_kind_has_its_keys_and_its_cause_and_a_repair_is_one_commit() {
    let project = project(
        "incremental_strategy='append', unique_key='id'",
        &filtered("day >= (select max(day) from {{ this }})"),
    );
    land(&project, "a", "(1, 1, 0), (2, 5, 0), (4, 2, 0)");
    project.ok(&["run"]);
    project
        .ok(&["audit"])
        .prints(&["m: equal to a full refresh (3 rows)"]);
    land(&project, "a", "(2, 5, 0), (3, 2, 0), (4, 2, 9)");
    project.ok(&["run"]);
    let before = project.lake_files();
    project.run(&["audit", "m"]).exits(1).prints(&[
        "never selected: 1 row\n    id = 3\n    likely cause: 1 row arrived later than the lookback",
        "lies 3 days below",
        "inserted twice: 1 row\n    id = 2\n    likely cause: `>=` with append",
        "no longer produced: 1 row\n    id = 1",
        "changed: 1 row, in v\n    id = 4",
    ]);
    assert_eq!(project.lake_files(), before);

    project.run(&["audit", "--repair"]).exits(1).prints(&[
        "version 2: 1 inserted, 1 updated, 1 deleted",
        "--allow-deletes",
    ]);
    assert_eq!(
        project.rows("select id, v from m order by 1"),
        json!([[1, 0], [2, 0], [3, 0], [4, 9]])
    );
    project.run(&["audit", "--allow-deletes"]).exits(2);
    project.ok(&["audit", "--repair", "--allow-deletes"]);
    assert_eq!(found(&project, &[]), json!({}));
    project.run(&["audit", "--select", "typo"]).exits(2);
}

#[test]
fn a_key_that_moved_between_partitions_is_named() {
    let project = project(
        "incremental_strategy='insert_overwrite', partition_by='day'",
        &filtered("day >= (select max(day) from {{ this }})"),
    );
    project.write(
        "models/m.yml",
        "models: [{name: m, columns: [{name: id, data_tests: [unique]}]}]",
    );
    land(&project, "a", "(1, 1, 0), (2, 5, 0)");
    project.ok(&["run"]);
    land(&project, "a", "(1, 6, 0), (2, 5, 0)");
    project.ok(&["run"]);
    project.run(&["audit"]).exits(1).prints(&[
        "inserted twice: 1 row\n    id = 1",
        "moved between partitions",
    ]);
    // The stale copy lies in the window, and the row that it repeats does not.
    let window = [
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-03",
    ];
    assert_eq!(found(&project, &window), json!({"inserted_twice": 1}));
    assert_eq!(
        found(
            &project,
            &[
                "--event-time-start",
                "2024-01-03",
                "--event-time-end",
                "2024-01-06"
            ]
        ),
        json!({})
    );
    project.ok(&[&["audit", "--repair"], &window[..]].concat());
    assert_eq!(
        project.rows("select id, day from m order by 1"),
        json!([[1, "2024-01-06"], [2, "2024-01-05"]])
    );
}

#[test]
fn columns_of_the_clock_or_chance_are_left_out_and_named() {
    let query = "select *, now() as seen, uuid() as tag, '{{ run_started_at }}' as started, '{{ invocation_id }}' as run from {{ ref('feed') }}";
    let project = project("unique_key='id', audit_ignore=['v']", query);
    project.write(
        "models/feed.sql",
        format!("select *, '{{{{ modules.datetime.datetime.now() }}}}' as fed {FEED}"),
    );
    land(&project, "a", "(1, 1, 0)");
    project.ok(&["run"]);
    land(&project, "a", "(1, 1, 5)");
    let audit = project.ok(&["audit", "--output", "json"]).json();
    let mut left_out: Vec<_> = audit[0]["left_out"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["column"].as_str().unwrap())
        .collect();
    left_out.sort();
    assert_eq!(left_out, ["fed", "run", "seen", "started", "tag", "v"]);
    // A repair leaves the stored value of a column that is meant to differ.
    land(&project, "a", "(1, 2, 5)");
    project.ok(&["audit", "--repair"]);
    assert_eq!(
        project.rows("select day, v from m"),
        json!([["2024-01-02", 0]])
    );

    set_model(&project, "unique_key='id', audit=false", "select 9 as id");
    project.ok(&["audit"]).prints(&["skipped", "audit=false"]);
    set_model(&project, "unique_key='id', audit_ignore='w'", query);
    project
        .run(&["audit"])
        .exits(1)
        .prints(&["\"w\"", "not one of the model's columns"]);
}

#[test]
fn a_repair_backfills_a_new_column_with_or_without_a_key() {
    for config in [
        "unique_key='id'",
        "incremental_strategy='append'",
        "incremental_strategy='append', on_schema_change='append_new_columns'",
    ] {
        let model = |columns: &str| {
            format!(
                "select {columns} {FEED} {{% if is_incremental() %}} where id > (select max(id) from {{{{ this }}}}) {{% endif %}}"
            )
        };
        let project = project(config, &model("id, day"));
        land(&project, "a", "(1, 1, 10), (2, 1, 20), (3, 2, null)");
        project.ok(&["run"]);
        set_model(&project, config, &model("id, day, v"));
        land(&project, "b", "(4, 3, 40)");
        project.ok(&["run"]).says(&["--full-refresh"]);
        let changed = if config.contains("append_new") { 2 } else { 3 };
        assert_eq!(
            found(&project, &["--repair"]),
            json!({"changed": changed}),
            "{config}"
        );
        assert_eq!(
            project.rows("select id, v from m order by 1"),
            json!([[1, 10], [2, 20], [3, null], [4, 40]])
        );
        assert!(!project.ok(&["run"]).stderr.contains("logic"));
    }
}

#[test]
fn rows_of_a_group_are_not_given_up_as_changed() {
    let project = project(
        "incremental_strategy='delete+insert', unique_key='day'",
        &filtered("false"),
    );
    land(&project, "a", "(1, 1, 0), (2, 1, 0), (3, 1, 0)");
    project.ok(&["run"]);
    land(&project, "a", "(4, 1, 0)");
    assert_eq!(
        found(&project, &["--repair"]),
        json!({"never_selected": 1, "no_longer_produced": 3})
    );
    assert_eq!(project.rows("select count(*) from m"), json!([[4]]));
}

#[test]
fn totals_are_matched_by_their_groups_and_may_differ_by_rounding() {
    let query = format!(
        "select day, sum(v::double) as total {FEED} {{% if is_incremental() %}} where false {{% endif %}} group by day"
    );
    let project = project(
        "incremental_strategy='insert_overwrite', partition_by='day'",
        &query,
    );
    land(
        &project,
        "a",
        "(1, 1, 0.1), (2, 1, 0.2), (3, 1, -0.3), (4, 2, 1e15), (5, 2, 0.3), (6, 2, 0.3), (7, 3, 1)",
    );
    project.ok(&["run"]);
    land(
        &project,
        "a",
        "(3, 1, -0.3), (2, 1, 0.2), (1, 1, 0.1), (6, 2, 0.3), (5, 2, 0.3), (4, 2, 1e15), (7, 3, 2)",
    );
    assert_eq!(found(&project, &["--repair"]), json!({"changed": 1}));
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
}

#[test]
fn a_rebuild_has_its_hooks_and_its_batches_and_leaves_no_trace() {
    let hooks = "unique_key='id', post_hook=['delete from {{ this }} where v < 0', \"copy {{ this }} to 'out.csv'\", 'create or replace table log as from {{ this }}']";
    let project = project(hooks, &filtered("true"));
    land(&project, "a", "(1, 1, 0), (2, 1, -1)");
    project.ok(&["run"]);
    std::fs::remove_file(project.root().join("out.csv")).unwrap();
    let before = project.lake_files();
    assert_eq!(found(&project, &[]), json!({}));
    assert_eq!(
        (
            project.lake_files(),
            project.root().join("out.csv").exists()
        ),
        (before, false)
    );

    set_model(
        &project,
        "incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2024-01-01', lookback=0",
        &format!("select * {FEED}"),
    );
    project.ok(&["run", "--full-refresh"]);
    land(&project, "b", "(3, 9, 0), (4, 400, 0)");
    assert_eq!(
        found(
            &project,
            &[
                "--event-time-start",
                "2024-06-01",
                "--event-time-end",
                "2024-06-02"
            ]
        ),
        json!({"never_selected": 1})
    );
    assert_eq!(found(&project, &["--repair"]), json!({"never_selected": 2}));
    // The record of finished batches has outlasted the repair.
    project.ok(&["run"]).says(&["1 batch"]);
}

#[test]
fn a_window_of_batches_leaves_the_other_batches_alone() {
    let config = "incremental_strategy='microbatch', event_time='day', batch_size='month', begin='2024-01-01'";
    let project = project(
        config,
        "select id, min(day) as day, count(*) as n from {{ ref('feed') }} group by id",
    );
    project.write(
        "models/feed.sql",
        format!("{{{{ config(event_time='day') }}}} select * {FEED}"),
    );
    land(&project, "a", "(1, 1, 0), (1, 40, 0), (1, 70, 0)");
    let window = |start, end| ["--event-time-start", start, "--event-time-end", end];
    project.ok(&[&["run"], &window("2024-01-01", "2024-04-01")[..]].concat());
    land(&project, "b", "(1, 41, 0)");
    let repair = [&["--repair"], &window("2024-02-01", "2024-03-01")[..]].concat();
    assert_eq!(found(&project, &repair), json!({"changed": 1}));
    assert_eq!(
        project.rows("select n from m order by day"),
        json!([[1], [2], [1]])
    );
}

#[test]
fn a_repair_that_would_double_rows_or_lose_history_needs_leave() {
    let append = "incremental_strategy='append'";
    let doubled = |v: &str| filtered("false").replacen('*', &format!("id, {v} as v"), 1);
    let stamped = format!("select id, now() as taken {FEED}");
    for (before, after, words, rows) in [
        (doubled("v"), doubled("v * 2"), "beside its old one", 1),
        (stamped.clone(), stamped, "may be meant", 2),
    ] {
        let project = project(append, &before);
        land(&project, "a", "(1, 1, 5)");
        project.ok(&["run"]);
        set_model(&project, append, &after);
        project.ok(&["run"]);
        project
            .run(&["audit", "--repair"])
            .exits(1)
            .prints(&[words, "--allow-deletes"]);
        assert_eq!(project.rows("select count(*) from m"), json!([[rows]]));
        project.ok(&["audit", "--repair", "--allow-deletes"]);
        assert_eq!(project.rows("select count(*) from m"), json!([[1]]));
    }
}

#[test]
fn totals_that_outlive_some_of_their_rows_are_history() {
    let query = format!("select day, sum(v) as total {FEED} group by day");
    let project = project("unique_key='day'", &query);
    land(&project, "a", "(1, 1, 100)");
    land(&project, "b", "(2, 1, 3)");
    project.ok(&["run"]);
    std::fs::remove_file(project.root().join("landing/a.parquet")).unwrap();
    project
        .run(&["audit"])
        .exits(1)
        .prints(&["lower totals, older versions or lost values in 1 row"]);
    set_model(&project, "incremental_strategy='auto'", &query);
    project
        .run(&["run"])
        .exits(1)
        .says(&["lower totals", "--full-refresh"]);
    assert_eq!(project.rows("select total::int from m"), json!([[103]]));
}

#[test]
fn a_repair_does_not_make_a_table_auto() {
    let project = project("incremental_strategy='append'", &filtered("false"));
    land(&project, "a", "(1, 1, 0)");
    project.ok(&["run"]);
    land(&project, "a", "(2, 1, 0)");
    set_model(
        &project,
        "incremental_strategy='auto'",
        &format!("select * {FEED}"),
    );
    project.run(&["audit", "--repair"]).exits(1);
    project.run(&["run"]).exits(1).says(&["--full-refresh"]);
    assert_eq!(
        project.rows("select id from m order by 1"),
        json!([[1], [2]])
    );
}

#[test]
fn a_change_of_type_is_named() {
    let project = project("unique_key='id'", &format!("select id, v {FEED}"));
    land(&project, "a", "(1, 1, 0)");
    project.ok(&["run"]);
    set_model(
        &project,
        "unique_key='id'",
        &format!("select id, v::double as v {FEED}"),
    );
    project
        .ok(&["audit"])
        .prints(&["change the type of v from"]);
    set_model(
        &project,
        "unique_key='id'",
        &format!("select id, v + 0.5 as v {FEED}"),
    );
    project
        .run(&["audit"])
        .exits(1)
        .prints(&["changed the type of v", "--full-refresh"]);
}
