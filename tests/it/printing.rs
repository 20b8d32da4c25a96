//! Values that Arrow's formatter cannot print, in each place that shows values.

use serde_json::json;

use crate::support::TestProject;

const ENDS: &str = "select 'infinity'::date as d, '-infinity'::timestamp as t, 'infinity'::timestamptz as z,
    'infinity'::timestamp_ns as n, time '24:00:00' as midnight, date '300000-01-01' as far,
    ['infinity'::date, date '2024-01-02'] as l, {'t': '-infinity'::timestamp} as s, map {'infinity'::date: 1} as m";

#[test]
fn every_output_format_prints_infinite_dates() {
    let project = TestProject::new(&[]);
    let row = json!({
        "d": "infinity", "t": "-infinity", "z": "infinity", "n": "infinity", "midnight": "24:00:00",
        "far": "300000-01-01", "l": ["infinity", "2024-01-02"], "s": {"t": "-infinity"}, "m": {"infinity": 1},
    });
    assert_eq!(project.query(ENDS), json!([row]));
    let shown = project.ok(&["show", "--inline", ENDS, "--output", "json"]);
    assert_eq!(shown.json()["show"], json!([row]));
    for format in ["table", "csv"] {
        (project.ok(&["query", ENDS, "--output", format])).prints(&[
            "24:00:00",
            "[infinity, 2024-01-02]",
            "{'t': -infinity}",
        ]);
    }
}

#[test]
fn many_batches_are_printed_in_order() {
    let project = TestProject::new(&[]);
    let query = "select range as n from range(50000) order by n desc";
    let numbers = (0..50000).rev();
    let rows: Vec<_> = numbers.clone().map(|n| json!({ "n": n })).collect();
    assert_eq!(project.query(query), json!(rows));
    let lines: Vec<_> = numbers.map(|n| n.to_string()).collect();
    let printed = project.ok(&["query", query, "--output", "csv"]);
    printed.prints(&[&format!("n\n{}\n", lines.join("\n"))]);
}

#[test]
fn templates_get_infinite_dates_as_text() {
    let model = format!(
        "{{% set query %}} {ENDS} {{% endset %}}
         select $${{{{ run_query(query)[0].values() | join('|') if execute }}}}$$ as seen"
    );
    let project = TestProject::new(&[("models/m.sql", &model)]);
    project.ok(&["run"]);
    let seen = r#"infinity|-infinity|infinity|infinity|24:00:00|300000-01-01|["infinity", "2024-01-02"]|{"t": "-infinity"}|{infinity: 1}"#;
    assert_eq!(project.rows("from m"), json!([[seen]]));
}

#[test]
fn messages_and_unit_tests_name_infinite_dates() {
    let merge =
        "{{ config(materialized='incremental', incremental_strategy='merge', unique_key='day') }}
        select 'infinity'::date as day from range(2)";
    let test =
        "unit_tests: [{name: ends, model: v, given: [], expect: {rows: [{day: '2024-01-02'}]}}]";
    let project = TestProject::new(&[
        ("models/m.sql", merge),
        ("models/v.sql", "select 'infinity'::date as day"),
        ("models/tests.yml", test),
    ]);
    for command in [["run", "-s", "m"], ["test", "-s", "v"]] {
        let failed = project.run(&command).exits(1).says(&["infinity"]);
        assert!(!failed.stderr.contains("Cast error"), "{}", failed.stderr);
    }
}
