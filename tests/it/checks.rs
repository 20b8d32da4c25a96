//! Data tests and contracts read only what has changed, and keep their records out of the way.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::TestProject;

/// Its column `code` takes 4.8 MB, and `amount` over 300 kB.
fn rows(ids: &str) -> String {
    format!(
        "select range as id, md5(range::text) as code, range // 3 * 1000003 % 1000000007 as parent_id,
            'kind ' || hash(range) % 300 as kind, (hash(range, 1) % 1000000)::int as amount from range({ids})"
    )
}

const APPENDED: &str = "select * from 'in/*.parquet' {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}";

/// The entry in the last run of the node whose name starts with `name`.
fn entry(project: &TestProject, name: &str) -> Value {
    let is_named = |it: &Value| {
        let id = it["unique_id"].as_str().unwrap();
        id.split('.').nth(2).unwrap().starts_with(name)
    };
    project.results().into_iter().find(is_named).unwrap()
}

fn method(project: &TestProject, name: &str) -> Value {
    entry(project, name)["adapter_response"]["check"].clone()
}

fn figure(entry: &Value, name: &str) -> u64 {
    entry["adapter_response"][name].as_u64().unwrap()
}

/// Checks that each test of the last run took this way, and read at most so much.
#[track_caller]
fn assert_tests(project: &TestProject, method: &str, bytes: u64) {
    let mut tests = project.results();
    tests.retain(|it| it["unique_id"].as_str().unwrap().starts_with("test."));
    assert!(!tests.is_empty());
    for test in tests {
        let (id, response) = (&test["unique_id"], &test["adapter_response"]);
        assert_eq!(response["check"], method, "{id}");
        assert!(figure(&test, "bytes_read") <= bytes, "{id}: {response}");
    }
}

fn records(project: &TestProject) -> Vec<PathBuf> {
    let files = project.lake_files().into_iter().map(|(path, _)| path);
    Vec::from_iter(files.filter(|it| it.parent().unwrap().ends_with(".accrete-tests")))
}

#[test]
fn tests_read_what_has_changed_whether_they_pass_or_not() {
    let tests = "
models:
  - name: m
    columns:
      - {name: code, data_tests: [unique, {not_null: {config: {store_failures: true}}}]}
      - {name: id, data_tests: [{relationships: {to: \"ref('m')\", field: id, config: {where: amount > 5}}}]}
";
    let warns = |sql: &str| format!("{{{{ config(severity='warn') }}}} {sql}");
    let project = TestProject::new(&[
        (
            "models/m.sql",
            &format!("{{{{ config(materialized='incremental') }}}} {APPENDED}"),
        ),
        ("models/m.yml", tests),
        (
            "tests/standing.sql",
            &warns("from {{ ref('m') }} where amount % 10 = 0"),
        ),
        (
            "tests/groups.sql",
            &warns("select kind from {{ ref('m') }} group by 1 having count(*) > 2"),
        ),
        (
            "tests/total.sql",
            "select sum(amount) as s from {{ ref('m') }} having s <> (select sum(amount) from 'in/*.parquet')",
        ),
        (
            "tests/dated.sql",
            "from {{ ref('m') }} where date '2000-01-01' + amount % 100 > current_date",
        ),
    ]);
    project.land("in/0.parquet", &rows("150000"));
    project.ok(&["build"]);
    assert_tests(&project, "full", u64::MAX);
    let standing = entry(&project, "standing")["failures"].as_u64().unwrap();

    let before = project.lake_files();
    std::fs::remove_dir_all(project.root().join("target")).unwrap();
    project.ok(&["test"]);
    for test in project.results() {
        let figures = ["files_read", "bytes_written"].map(|name| figure(&test, name));
        assert_eq!(figures, [0, 0], "{test}");
    }
    assert_eq!(project.lake_files(), before);
    assert_eq!(entry(&project, "standing")["failures"], standing);

    let new = |id: u32, code: u32| {
        let values = format!("{id}::bigint as id, md5('{code}') as code, 10 as amount");
        format!("select * replace ({values}) from ({})", rows("1"))
    };
    project.land("in/1.parquet", &new(150_000, 150_000));
    project.ok(&["build", "--exclude", "dated"]);
    assert_tests(&project, "incremental", 150_000);
    assert_eq!(entry(&project, "standing")["failures"], standing + 1);
    assert_eq!(entry(&project, "groups")["failures"], 300);

    // The test of the date has missed a run.
    project.land("in/2.parquet", &new(150_001, 7));
    project.run(&["build"]).exits(1).says(&["unique_m_code"]);
    assert!(figure(&entry(&project, "unique"), "bytes_read") < 400_000);
    assert_eq!(entry(&project, "dated")["status"], "pass");
    project.run(&["retry"]).exits(1).says(&["Got 1 result"]);
    assert_tests(&project, "unchanged", 20_000);
    for flags in [&["--full-refresh"][..], &["--refresh-mode", "full"]] {
        let command = [&["test", "-s", "unique_m_code"], flags].concat();
        project.run(&command).exits(1).says(&["Got 1 result"]);
        assert_tests(&project, "full", u64::MAX);
    }
    project.ok(&["restore", "m", "--to", "1"]);
    project.ok(&["test", "-s", "unique_m_code"]);
    assert_tests(&project, "incremental", 400_000);
}

#[test]
fn a_staged_table_is_checked_by_its_changes_even_after_a_refusal() {
    let properties = "
models:
  - name: m
    config: {contract: {enforced: true}, on_schema_change: fail}
    columns:
      - {name: id, data_type: bigint, constraints: [{type: foreign_key, expression: main.m (id)}]}
      - {name: code, data_type: varchar, constraints: [{type: primary_key}]}
      - {name: parent_id, data_type: bigint}
      - {name: kind, data_type: varchar, data_tests: [{accepted_values: {values: [none], config: {where: amount < 0}}}]}
      - {name: amount, data_type: int}
";
    let config = "materialized='incremental', publish='after_tests', post_hook='delete from {{ this }} where id = 150000'";
    let project = TestProject::new(&[
        (
            "models/m.sql",
            &format!("{{{{ config({config}) }}}} {APPENDED}"),
        ),
        ("models/m.yml", properties),
    ]);
    project.land("in/0.parquet", &rows("150000"));
    project.ok(&["run"]);
    let land = |name: &str, ids: &str, values: &str| {
        let query = format!("select * replace ({values}) from ({})", rows(ids));
        project.land(&format!("in/{name}.parquet"), &query);
    };
    let is_cheap = || figure(&entry(&project, "m"), "bytes_read") < 500_000;
    for (name, ids) in [("1", "150000, 150002"), ("2", "150002, 150004")] {
        land(name, ids, "-1 as amount");
        project.run(&["run"]).exits(1).says(&["not published"]);
        land(name, ids, "md5('7') as code");
        project.run(&["run"]).exits(1).says(&["primary_key (code)"]);
        land(name, ids, "1 as amount");
        project.ok(&["build"]);
        assert_eq!(method(&project, "accepted_values"), "incremental");
        assert!(is_cheap(), "{}", entry(&project, "m"));
    }
}

#[test]
fn a_table_is_held_to_its_constraints_as_its_rebuild_would_be() {
    let properties = |constraint: &str| {
        format!(
            "models: [{{name: m, config: {{contract: {{enforced: true}}}}, columns: [{{name: id, data_type: int, constraints: [{constraint}]}}]}}]"
        )
    };
    let key = "{type: foreign_key, to: \"ref('ids')\", to_columns: [id]}";
    let project = TestProject::new(&[
        (
            "models/m.sql",
            "{{ config(materialized='table') }} select id::int as id from 'm.csv'",
        ),
        ("models/m.yml", &properties(key)),
        ("m.csv", "id\n1\n2\n"),
        ("seeds/ids.csv", "id\n1\n2\n"),
    ]);
    project.ok(&["build"]);
    project.write("seeds/ids.csv", "id\n1\n");
    for _ in 0..2 {
        (project.run(&["build"]).exits(1)).says(&["foreign_key (id)", "id = 2"]);
    }
    let check = "{type: check, expression: id > 1}";
    project.write("models/m.yml", properties(check));
    project.run(&["build"]).exits(1).says(&["id = 1"]);
}

#[test]
fn what_has_no_version_is_checked_every_time() {
    let project = TestProject::new(&[
        ("seeds/s.csv", "id\n1\n"),
        ("tests/chance.sql", "from {{ ref('s') }} where random() > 2"),
        (
            "tests/clock.sql",
            "from {{ ref('s') }} where to_timestamp(id) > now()",
        ),
        (
            "tests/catalog.sql",
            "from information_schema.tables where table_name = 'none'",
        ),
        (
            "tests/configured.sql",
            "{{ config(refresh_mode='full') }} from {{ ref('s') }} where id > 1",
        ),
    ]);
    project.ok(&["build"]);
    project.ok(&["build"]);
    assert_tests(&project, "full", u64::MAX);
}

#[test]
fn a_record_holds_only_for_its_query_and_thresholds() {
    let project = TestProject::new(&[("seeds/s.csv", "id\n1\n2\n3\n")]);
    project.ok(&["seed"]);
    let other = "error_if=\"> (from 'most.csv')\", warn_if='< 0'";
    for (config, sql, most, status, failures) in [
        ("", "where id > 3", 0, "pass", 0),
        ("", "where id > 1", 0, "fail", 2),
        ("limit=1", "where id > 1", 0, "fail", 1),
        ("error_if='> 2'", "where id > 1", 0, "warn", 2),
        ("fail_calc='sum(id)'", "where id > 1", 0, "fail", 5),
        ("fail_calc='max(id)'", "where id > 1", 0, "fail", 3),
        (other, "where id > 1", 2, "pass", 0),
        (other, "where id > 1", 1, "fail", 2),
        ("", ", range(2)", 0, "fail", 6),
        ("", ", range(3)", 0, "fail", 9),
    ] {
        let test = format!("{{{{ config({config}) }}}} from {{{{ ref('s') }}}} {sql}");
        project.write("tests/t.sql", test);
        project.write("most.csv", format!("n\n{most}\n"));
        for _ in 0..2 {
            project.run(&["test"]);
            let found = project.result("t");
            let found = json!([found["status"], found["failures"]]);
            assert_eq!(found, json!([status, failures]), "{config} {sql}");
        }
        assert_eq!(method(&project, "t"), "unchanged");
    }
}

#[test]
fn records_are_derived_data_and_go_with_their_tests() {
    let test = "from {{ ref('s') }} where id = 1";
    let project = TestProject::new(&[("seeds/s.csv", "id\n1\n"), ("tests/old.sql", test)]);
    project.ok(&["seed"]);
    project.ok(&["test", "--empty"]);
    assert!(records(&project).is_empty());
    project.run(&["test"]).exits(1);
    let record = records(&project).remove(0);
    let tables = "select table_schema, table_name from information_schema.tables";
    assert_eq!(project.rows(tables), json!([["main", "s"]]));

    let text = std::fs::read_to_string(&record).unwrap();
    assert!(text.contains("\"rows\":1"));
    for damaged in [text.replace("\"rows\":1", "\"rows\":0"), String::new()] {
        std::fs::write(&record, damaged).unwrap();
        project.run(&["test"]).exits(1);
        assert_eq!(method(&project, "old"), "full");
    }

    let age = |days: u64| {
        let file = std::fs::File::options().write(true).open(&record).unwrap();
        let then = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
        file.set_modified(then).unwrap();
    };
    let add = |name: &str| {
        project.write(&format!("tests/{name}.sql"), test);
        project.run(&["test", "-s", name]).exits(1);
        record.exists()
    };
    age(30);
    assert!(add("a"));
    std::fs::remove_file(project.root().join("tests/old.sql")).unwrap();
    age(1);
    assert!(add("b"));
    age(30);
    assert!(!add("c"));
    assert_eq!(records(&project).len(), 3);

    // No record can be read or written here.
    let folder = record.parent().unwrap();
    std::fs::remove_dir_all(folder).unwrap();
    std::fs::write(folder, "").unwrap();
    project.run(&["test"]).exits(1);
    assert_eq!(project.statuses(), "a fail, b fail, c fail");
}
