//! Microbatch models and `retry`, through the binary. Every run names its window, so none depends on the date.

use serde_json::json;

use crate::support::{Ran, TestProject};

const DAILY: &str = "{{ config(materialized='incremental', incremental_strategy='microbatch', \
    event_time='ts', batch_size='day', begin='2024-01-01') }}";
const SOURCES: &str = "sources: [{name: raw, config: {event_time: ts}, \
    tables: [{name: events, meta: {external_location: events.csv}}]}]";
const EVENTS: &str = "v,ts\n1,2024-01-01 01:00:00\n2,2024-01-02 01:00:00\n3,2024-01-03 01:00:00\n";
const FROM_EVENTS: &str = "from {{ source('raw', 'events') }}";

/// A project whose daily model `m` is `query`.
fn daily(query: &str) -> TestProject {
    TestProject::new(&[
        ("models/sources.yml", SOURCES),
        ("events.csv", EVENTS),
        ("models/m.sql", &format!("{DAILY} {query}")),
    ])
}

/// Builds 1 to 3 January.
fn backfill(project: &TestProject, args: &[&str]) -> Ran {
    let window = [
        "build",
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-03T12:00:00",
    ];
    project.run(&[&window[..], args].concat())
}

#[test]
fn only_direct_inputs_with_an_event_time_are_cut_to_the_batch() {
    let project = daily(
        "with timed as (select * from {{ ref('timed') }})
         select ts, v, total,
                (select count(*) from {{ ref('timed').render() }}) as rendered,
                (select count(*) from {{ ref('untimed') }}) as untimed,
                (select count(*) from {{ source('raw', 'events') }}) as sourced
         from timed",
    );
    project.write(
        "dbt_project.yml",
        "name: shop\nmodels: {shop: {timed: {+event_time: ts, +materialized: ephemeral}}}",
    );
    project.write(
        "models/timed.sql",
        format!("select *, (select count(*) {FROM_EVENTS}) as total {FROM_EVENTS}"),
    );
    project.write("models/untimed.sql", FROM_EVENTS);
    backfill(&project, &[]).exits(0).says(&["3 batches"]);
    assert_eq!(
        project.rows("select v, total, rendered, untimed, sourced from m order by v"),
        json!([[1, 3, 3, 3, 1], [2, 3, 3, 3, 1], [3, 3, 3, 3, 1]])
    );
    assert_eq!(
        project.result("m")["batch_results"]["successful"][0],
        json!(["2024-01-01T00:00:00Z", "2024-01-02T00:00:00Z"])
    );
}

#[test]
fn the_batch_prints_as_in_python_and_in_its_own_zone() {
    let project = daily(
        "{{ config(batch_timezone='America/New_York', begin=modules.datetime.datetime(2024, 1, 1)) }}
         {% set start = model.batch.event_time_start %}
         select date '{{ start.date() }}' as ts,
                '{{ model.batch.id }}|{{ start }}|{{ model.batch.event_time_end.isoformat() }}|{{ start.strftime('%d/%m') }}|{{ start.replace(tzinfo=none) }}|{{ model.config.batch_size }}' as said",
    );
    backfill(&project, &[]).exits(0).says(&["no ref or source"]);
    assert_eq!(
        project.rows("select said from m order by ts limit 1"),
        json!([[
            "20240101|2024-01-01 00:00:00-05:00|2024-01-02T00:00:00-05:00|01/01|2024-01-01 00:00:00|day"
        ]])
    );
    project.ok(&["compile"]);
}

#[test]
fn a_model_that_reaches_this_through_a_macro_runs_in_order() {
    let project = daily(&format!(
        "select ts, v + {{{{ so_far() }}}} as total {FROM_EVENTS}"
    ));
    project.write(
        "macros/m.sql",
        "{% macro so_far() %}{% if is_incremental() %}(select max(total) from {{ this }}){% else %}0{% endif %}{% endmacro %}",
    );
    backfill(&project, &[]).exits(0);
    assert_eq!(
        project.rows("select total from m order by ts"),
        json!([[1], [3], [6]])
    );
}

#[test]
fn retry_builds_the_failed_batches_and_what_was_skipped() {
    // The window of a full refresh would be all that is left of the table.
    let project = daily(&format!(
        "{{{{ config(full_refresh=false) }}}} select ts, cast(v as int) * {{{{ var('n') }}}} as v {FROM_EVENTS}"
    ));
    project.write(
        "models/after.sql",
        "{{ config(materialized='table') }} select count(*) as n from {{ ref('m') }}",
    );
    project.write(
        "models/apart.sql",
        "{{ config(materialized='table') }} select 1 as id",
    );
    project.write("events.csv", EVENTS.replace("\n2,", "\noops,"));
    backfill(
        &project,
        &["--vars", "n: 10", "--lake", "elsewhere", "--full-refresh"],
    )
    .exits(1)
    .says(&["1 of 3 batches failed", "2024-01-02", "accrete retry"]);
    let failed = json!([["2024-01-02T00:00:00Z", "2024-01-03T00:00:00Z"]]);
    assert_eq!(project.result("m")["status"], "partial success");
    assert_eq!(project.result("m")["batch_results"]["failed"], failed);
    assert_eq!(project.result("after")["status"], "skipped");

    project
        .run(&["retry", "--lake", "lake"])
        .exits(2)
        .says(&["--lake"]);
    project
        .run(&["retry"])
        .exits(1)
        .says(&["1 of 1 batches failed"]);
    assert_eq!(project.result("m")["status"], "error");
    std::fs::remove_file(project.root().join("events.csv")).unwrap();
    project.run(&["retry"]).exits(1).says(&["events.csv"]);
    assert_eq!(project.result("m")["batch_results"]["failed"], failed);

    project.write("events.csv", EVENTS.replace("\n1,", "\n7,"));
    project.write(
        "models/m.sql",
        project.read("models/m.sql").replace("=false", "=true"),
    );
    project.ok(&["retry"]);
    assert_eq!(project.results().len(), 2);
    let sql = "select v, n from m, after order by ts";
    let rows = project.ok(&["query", sql, "-o", "csv", "--lake", "elsewhere"]);
    assert_eq!(rows.stdout, "v,n\n10,3\n20,3\n30,3\n");
    project.ok(&["retry"]).says(&["Nothing to retry"]);
}

#[test]
fn retry_needs_the_results_and_the_secret_vars() {
    let project = TestProject::new(&[("models/m.sql", "select nope")]);
    project
        .run(&["retry"])
        .exits(2)
        .says(&["run_results.json", "no run to retry"]);
    project
        .run(&["run", "--vars", "{api_token: hunter2, n: 1}"])
        .exits(1);
    assert!(!project.read("target/run_results.json").contains("hunter2"));
    project.write("models/m.sql", "select {{ var('n') }} as n");
    project
        .run(&["retry"])
        .exits(2)
        .says(&["api_token", "--vars"]);
    project.ok(&["retry", "--vars", "api_token: hunter2"]);
    project.write("target/run_results.json", "{\"results\": [");
    project
        .run(&["retry"])
        .exits(2)
        .says(&["run_results.json", "damaged"]);
}

#[test]
fn bad_settings_name_their_file_and_write_nothing() {
    let project = daily(FROM_EVENTS);
    for (config, words) in [
        ("event_time=none", "needs `event_time`"),
        ("begin=none", "needs `begin`"),
        ("begin='01/02/2024'", "`begin` cannot be"),
        ("batch_size='week'", "hour, day, month, year"),
        ("lookback='all'", "or 'auto'"),
        ("lookback=-1", "`lookback` cannot be"),
        (
            "batch_timezone='Europe/Pariss'",
            "did you mean `Europe/Paris`",
        ),
        ("unique_key='v'", "does not use `unique_key`"),
        ("incremental_predicates=['v > 1']", "would ignore"),
    ] {
        project.write(
            "models/m.sql",
            format!("{DAILY} {{{{ config({config}) }}}} {FROM_EVENTS}"),
        );
        backfill(&project, &[])
            .exits(1)
            .says(&["models/m.sql", words]);
    }
    for (flags, words) in [
        ("--event-time-start 2024-01-02", "go together"),
        (
            "--event-time-start 2024-01-02 --event-time-end 2024-01-02",
            "must be before",
        ),
        (
            "--event-time-start 24-01-02 --event-time-end 2024-01-03",
            "2024-03-09",
        ),
    ] {
        project
            .run(&[vec!["run"], flags.split(' ').collect()].concat())
            .exits(2)
            .says(&[words]);
    }
    assert!(!project.root().join("lake").exists());
}

#[test]
fn a_unique_key_follows_the_adapter() {
    for (adapter, key, code) in [
        ("snowflake", "v", 0),
        ("postgres", "v", 1),
        ("postgres", "v, ts", 0),
    ] {
        let project = daily(&format!(
            "{{{{ config(unique_key='{key}', partition_by='ts') }}}} {FROM_EVENTS}"
        ));
        project.write("dbt_project.yml", "name: shop\nprofile: shop");
        project.write(
            "profiles.yml",
            format!("shop: {{outputs: {{default: {{type: {adapter}}}}}}}"),
        );
        backfill(&project, &[])
            .exits(code)
            .says(&["does not use `unique_key`"]);
    }
}
