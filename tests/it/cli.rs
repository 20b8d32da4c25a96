//! Commands, their output and their exit codes.

use std::io::Read;
use std::process::Stdio;

use serde_json::json;

use crate::support::{Ran, TestProject};

const TABLE: &str = "{{ config(materialized='table') }}";

#[test]
fn a_run_reports_its_figures_on_stderr_and_in_run_results() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='incremental', unique_key='id') }} {{ log('hello', info=true) }}
         select * from (values (1, {{ var('n') }}), ({{ var('n') }}, 0)) t(id, n)",
    )]);
    project.ok(&["build", "--vars", "n: 2"]);
    let ran = project.ok(&["run", "--vars", r#"{"n": 3}"#]);
    assert_eq!(ran.stdout, "");
    assert!(!ran.stderr.contains('\x1b'));
    ran.says(&[
        "merge: 1 inserted, 1 updated, 0 deleted; read 1 of 1 files",
        "m: hello",
    ]);
    let result = project.result("m");
    assert_eq!(result["unique_id"], "model.shop.m");
    assert_eq!(result["status"], "success");
    assert_eq!(result["adapter_response"]["rows_updated"], 1);
    assert_eq!(result["adapter_response"]["rows_affected"], 2);
    assert!(
        project
            .read("target/compiled/shop/models/m.sql")
            .contains("(3, 0)")
    );
    assert_eq!(project.ok(&["run", "-q", "--vars", "n: 3"]).stderr, "");
    project
        .run(&["run", "--vars", "{n:3}"])
        .exits(2)
        .says(&["--vars", "space"]);
}

#[test]
fn a_failure_skips_descendants_even_across_unselected_models() {
    let project = TestProject::new(&[
        ("models/bad.sql", &format!("{TABLE} select nope")),
        ("models/between.sql", "select * from {{ ref('bad') }}"),
        (
            "models/after.sql",
            &format!("{TABLE} from {{{{ ref('between') }}}}"),
        ),
        ("models/apart.sql", &format!("{TABLE} select 1 as id")),
    ]);
    let ran = project.run(&["build", "--exclude", "between", "--threads", "1"]);
    ran.exits(1)
        .says(&["models/bad.sql", "nope", "1 ok, 1 failed, 1 skipped"]);
    assert_eq!(project.result("bad")["status"], "error");
    assert_eq!(project.result("after")["status"], "skipped");
    assert_eq!(project.rows("from apart"), json!([[1]]));
}

#[test]
fn compile_follows_the_table_and_builds_nothing() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='incremental') }} select {{ is_incremental() }} as again",
    )]);
    assert_eq!(
        project.ok(&["compile", "-s", "m"]).stdout,
        "select False as again\n"
    );
    assert!(!project.root().join("lake").exists());
    project.ok(&["run"]);
    assert_eq!(
        project.ok(&["compile", "-s", "m"]).stdout,
        "select True as again\n"
    );
    assert_eq!(
        project.ok(&["compile", "-s", "m", "-f"]).stdout,
        "select False as again\n"
    );
}

#[test]
fn selection_follows_dbt() {
    let project = TestProject::new(&[
        (
            "models/sources.yml",
            "sources: [{name: raw, tables: [{name: t}]}]",
        ),
        ("models/staging/stg_a.sql", "from {{ source('raw', 't') }}"),
        (
            "models/staging/stg_b.sql",
            "{{ config(tags='daily') }} select 1",
        ),
        (
            "models/marts/c.sql",
            "{{ config(tags=['daily']) }} from {{ ref('stg_a') }}, {{ ref('stg_b') }}",
        ),
        ("models/marts/d.sql", "from {{ ref('c') }}"),
    ]);
    for (args, expected) in [
        ("c", "c"),
        ("stg_*", "stg_a stg_b"),
        ("staging d", "d stg_a stg_b"),
        ("shop.marts.*", "c d"),
        ("+c", "c stg_a stg_b"),
        ("1+d", "c d"),
        ("stg_a+1", "c stg_a"),
        ("@stg_a", "c d stg_a stg_b"),
        ("tag:daily,path:models/marts", "c"),
        ("./models/marts/ --exclude d.sql", "c"),
        ("source:raw.t+", "c d stg_a"),
        ("config.tags:daily", "c stg_b"),
    ] {
        project.ok(&[vec!["compile", "-s"], args.split(' ').collect()].concat());
        let name = |result: &serde_json::Value| {
            result["unique_id"]
                .as_str()
                .unwrap()
                .replace("model.shop.", "")
        };
        let mut names: Vec<_> = project.results().iter().map(name).collect();
        names.sort();
        assert_eq!(names.join(" "), expected, "{args}");
    }
    project
        .ok(&["run", "-s", "nope"])
        .says(&["'nope' does not match", "Nothing to do"]);
    project
        .run(&["run", "-s", "state:modified"])
        .exits(2)
        .says(&["--state"]);
}

#[test]
fn query_prints_three_formats() {
    let project = TestProject::new(&[]);
    let print = |sql: &str, format| project.ok(&["query", sql, "--output", format]).stdout;
    let sql =
        "select 12345678901234567.89 as d, 'a,\"b\"' as s, null::int as n, 'NaN'::double as f,
               timestamp '2024-01-02 03:04:05' as t";
    assert_eq!(
        print(sql, "json"),
        "[{\"d\":12345678901234567.89,\"s\":\"a,\\\"b\\\"\",\"n\":null,\"f\":\"NaN\",\"t\":\"2024-01-02 03:04:05\"}]\n"
    );
    assert_eq!(
        print(sql, "csv"),
        "d,s,n,f,t\n12345678901234567.89,\"a,\"\"b\"\"\",,nan,2024-01-02 03:04:05\n"
    );
    assert_eq!(
        print("select 'a' || chr(10) as s, 7 as num", "table"),
        "s   | num\n----+----\na\\n |   7\n(1 row)\n"
    );
    assert_eq!(print("select 1 as a where false", "json"), "[]\n");
    assert_eq!(print("select 1 as a where false", "csv"), "a\n");
    assert_eq!(
        project.query("select null as a, [1, null] as b"),
        json!([{"a": null, "b": [1, null]}])
    );
    assert_eq!(
        project
            .run(&["query", "from nope", "-o", "json"])
            .exits(1)
            .says(&["nope"])
            .stdout,
        ""
    );
}

#[test]
fn query_works_outside_a_project() {
    let project = TestProject::new(&[
        ("models/m.sql", &format!("{TABLE} select 1 as id")),
        ("../a.csv", "id\n2\n"),
    ]);
    project.ok(&["run"]);
    let outside =
        |args: &[&str]| Ran::of(project.command(args).current_dir(project.root().join("..")));
    let sql = "select id from shop.main.m union all select id from 'a.csv' order by id";
    assert_eq!(
        outside(&["query", sql, "-o", "csv", "--lake", "my shop/lake"])
            .exits(0)
            .stdout,
        "id\n1\n2\n"
    );
    outside(&["build"])
        .exits(2)
        .says(&["dbt_project.yml", "--project-dir"]);
    outside(&["build", "--project-dir", "my shop"]).exits(0);
}

#[test]
fn a_closed_pipe_ends_a_query_quietly() {
    let project = TestProject::new(&[]);
    let mut command = project.command(&["query", "select * from range(100000000)", "-o", "csv"]);
    let mut child = command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut [0; 10])
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
}

#[test]
fn optimize_tidies_tables_and_runs_no_model() {
    let model = "{{ config(materialized='incremental', cluster_by='a, b', cluster_method='zorder', key_index=false) }} select 1 as a, 2 as b";
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop"),
        ("models/t.sql", model),
        ("models/v.sql", "select 1 as a"),
    ]);
    project.ok(&["run"]);
    project.ok(&["run"]);
    project.ok(&["optimize"]).says(&["optimized, 2 files to 1"]);
    assert_eq!(project.query("select count(a) as n from t")[0]["n"], 2);
}

#[test]
fn a_sql_error_shows_the_line_of_the_users_file() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(\n  materialized='table'\n) }}\nselect id,\n  idd + {{ 1 }} as next\nfrom (select 1 as id)",
    )]);
    (project.run(&["run"]).exits(1)).says(&["models/m.sql:5: ", "5 | idd + {{ 1 }} as next"]);
}
