//! Generic and singular tests, and the freshness of sources.

use serde_json::{Value, json};

use crate::support::TestProject;

const ROWS: (&str, &str) = ("seeds/s.csv", "id,kind\n1,a\n2,a\n2,b\n3,\n");

#[test]
fn in_a_build_a_failed_test_stops_descendants_until_a_retry_passes_it() {
    let project = TestProject::new(&[
        ROWS,
        ("models/child.sql", "from {{ ref('s') }}"),
        ("models/apart.sql", "select 1 as id"),
        (
            "seeds/s.yml",
            "seeds: [{name: s, columns: [{name: id, data_tests: [unique, not_null]}]}]",
        ),
    ]);
    (project.run(&["build"]).exits(1)).says(&["seeds/s.yml: unique_s_id failed: Got 1 result"]);
    assert_eq!(
        project.statuses(),
        "apart success, child skipped, not_null_s_id pass, s success, unique_s_id fail"
    );
    project.run(&["retry"]).exits(1);
    assert_eq!(project.statuses(), "child skipped, unique_s_id fail");
    project.write("seeds/s.csv", "id\n1\n");
    project.ok(&["seed", "--no-write-json"]);
    project.ok(&["retry"]);
    assert_eq!(project.statuses(), "child success, unique_s_id pass");
    project.ok(&["retry"]).says(&["Nothing to retry"]);
}

#[test]
fn a_search_for_duplicates_finds_the_groups_that_a_query_does() {
    let rows = "select range as id, range % 9999 as once, range::text as name, if(range < 2, null, range) as nulls,
        if(range = 1, -0.0::double, range) as zeros, [range // 2] as pairs from range(10000)";
    let project = TestProject::new(&[("models/m.sql", rows)]);
    let cases = [
        ("id", "> 1", 0),
        ("id", "> 0", 10000),
        ("once", "> 1", 1),
        ("once, name", "> 1", 0),
        ("nulls", "> 1", 1),
        ("zeros", "> 1", 1),
        ("pairs", "> 1", 5000),
        ("rollup (id)", "> 1", 1),
        ("()", "> 1", 1),
    ];
    for (at, (key, count, _)) in cases.iter().enumerate() {
        let sql = format!(
            "select count(*) from {{{{ ref('m') }}}} group by {key} having count(*) {count}"
        );
        project.write(&format!("tests/t{at}.sql"), sql);
    }
    project.run(&["build"]).exits(1);
    for (at, (key, _, failures)) in cases.iter().enumerate() {
        assert_eq!(
            project.result(&format!("t{at}"))["failures"],
            *failures,
            "{key}"
        );
    }
}

#[test]
fn the_unique_test_makes_groups_only_after_hashes_have_repeated() {
    let columns = "[{name: twice, data_tests: [unique]}]";
    let project = TestProject::new(&[
        (
            "models/m.sql",
            "{{ config(materialized='table') }} select md5((range // 2)::text) as twice from range(20000)",
        ),
        (
            "models/m.yml",
            &format!("models: [{{name: m, columns: {columns}}}]"),
        ),
        (
            "tests/plain.sql",
            "select twice from {{ ref('m') }} group by 1 having count(*) >= 2",
        ),
    ]);
    project.run(&["build"]).exits(1);
    let read = |result: &Value| result["adapter_response"]["bytes_read"].as_f64().unwrap();
    let is_unique = |result: &Value| result["unique_id"].as_str().unwrap().contains(".unique_m");
    let unique = project.results().into_iter().find(is_unique).unwrap();
    assert!(read(&unique) > 1.5 * read(&project.result("plain")));
}

#[test]
fn thresholds_decide_between_pass_warn_and_fail() {
    let project = TestProject::new(&[ROWS]);
    project.ok(&["seed"]);
    for (name, config) in [
        ("a", "error_if='> 3'"),
        ("b", "error_if='> 4'"),
        ("c", "severity='warn'"),
        ("d", "error_if='> 4', warn_if='> 4'"),
        ("e", "limit=2, error_if='> 2', warn_if='> 2'"),
        ("f", "fail_calc='sum(id)', error_if='= 8'"),
        ("g", "fail_calc='id'"),
    ] {
        let sql = format!("{{{{ config({config}) }}}} select * from {{{{ ref('s') }}}};");
        project.write(&format!("tests/{name}.sql"), sql);
    }
    project
        .run(&["test"])
        .exits(1)
        .says(&["`fail_calc` must give one number"]);
    assert_eq!(
        project.statuses(),
        "a fail, b warn, c warn, d pass, e pass, f fail, g error"
    );
    assert_eq!(project.result("f")["failures"], 8);
    project
        .ok(&["test", "-s", "b", "d"])
        .says(&["1 ok, 1 warned, 0 failed"]);
    project
        .run(&["--warn-error", "test", "-s", "b", "d"])
        .exits(1);
    assert_eq!(project.statuses(), "b fail, d pass");
    project
        .run(&["test", "-s", "nope", "--warn-error"])
        .exits(2);
}

#[test]
fn failing_rows_are_stored_on_request() {
    let test = |config| {
        format!("{{{{ config({config}) }}}} select * from {{{{ ref('s') }}}} where kind is null")
    };
    let project = TestProject::new(&[
        ROWS,
        ("tests/asked.sql", &test("severity='warn'")),
        ("tests/never.sql", &test("store_failures=false")),
        ("tests/viewed.sql", &test("store_failures_as='view'")),
    ]);
    project.run(&["build"]).exits(1);
    assert!(
        !project
            .root()
            .join("lake/shop/main_dbt_test__audit/asked")
            .exists()
    );
    project.run(&["test", "--store-failures"]).exits(1);
    for table in ["asked", "viewed"] {
        let rows = project.rows(&format!("from main_dbt_test__audit.{table}"));
        assert_eq!(rows, json!([[3, null]]));
    }
    assert!(!project.has_table("main_dbt_test__audit/never"));
    assert!(!project.has_table("main_dbt_test__audit/viewed"));
}

#[test]
fn freshness_compares_the_newest_row_with_its_limits() {
    let project = TestProject::new(&[
        ("raw.csv", "id,seen\n1,2001-01-01 00:00:00\n2,9001-01-01 00:00:00\n"),
        (
            "models/sources.yml",
            "
sources:
  - name: raw
    config:
      meta: {external_location: raw.csv}
    tables:
      - {name: unchecked}
      - {name: fresh, config: {loaded_at_field: seen, freshness: {error_after: {count: 1, period: day}}}}
      - {name: late, config: {loaded_at_field: seen, freshness: {warn_after: {count: 1, period: day}, filter: id = 1}}}
      - {name: stale, config: {loaded_at_query: 'select min(seen) from {{ this }}', freshness: {error_after: {count: 2, period: hour}}}}
      - {name: wrong, config: {loaded_at_field: nope, freshness: {error_after: {count: 1, period: day}}}}
",
        ),
    ]);
    (project.run(&["source", "freshness"]).exits(1)).says(&[
        "2001-01-01 00:00:00 UTC, and `error_after` is 2 hours",
        "nope",
    ]);
    let document: Value = serde_json::from_str(&project.read("target/sources.json")).unwrap();
    let mut results = document["results"].as_array().unwrap().clone();
    results.sort_by_key(|result| result["unique_id"].to_string());
    let statuses: Value = results
        .iter()
        .map(|result| result["status"].clone())
        .collect();
    assert_eq!(statuses, json!(["pass", "warn", "error", "runtime error"]));
    assert_eq!(results[1]["max_loaded_at"], "2001-01-01T00:00:00.000000Z");
    project.ok(&["source", "freshness", "-s", "source:raw.late"]);
}
