//! The commands around a run, the project's hooks, and the flags that orchestrators pass.

use serde_json::{Value, json};

use crate::support::{Ran, TestProject};

fn shop() -> TestProject {
    TestProject::new(&[
        ("seeds/s.csv", "id\n1\n2\n3\n"),
        (
            "models/marts/m.sql",
            "select id * {{ var('k', 1) }} as n from {{ ref('s') }} order by n desc",
        ),
        ("tests/t.sql", "select * from {{ ref('m') }} where n < 0"),
    ])
}

#[test]
fn init_gives_a_project_that_builds_and_replaces_nothing() {
    let home = TestProject::new(&[("../2 new/.gitignore", "mine")]);
    home.run(&["init"])
        .exits(2)
        .says(&["dbt_project.yml", "exists"]);
    assert!(!home.root().join("models").exists());
    home.ok(&["init", "../2 new"]);
    assert_eq!(home.read("../2 new/.gitignore"), "mine");
    let inside = |args: &[&str]| {
        Ran::of(home.command(args).current_dir(home.root().join("../2 new"))).exits(0)
    };
    inside(&["build"]).says(&["project_2_new", "6 ok, 0 failed"]);
    inside(&["build"]).says(&["unchanged"]);
    assert_eq!(
        inside(&["query", "from revenue", "-o", "csv"]).stdout,
        "customer,orders,revenue\nAda,2,27.25\n"
    );
}

#[test]
fn clean_deletes_outputs_and_nothing_else() {
    let project = shop();
    project.write("../outside/file", "");
    project.ok(&["build", "--lake", "out/tables"]);
    for entry in [
        ".",
        "..",
        "../outside",
        "models",
        "models/marts",
        "dbt_project.yml",
        "out",
        "out/tables/shop/main/s/_delta_log",
    ] {
        project.write(
            "dbt_project.yml",
            format!("name: shop\nclean-targets: [target, '{entry}']"),
        );
        project
            .run(&["clean"])
            .exits(2)
            .says(&["nothing is deleted"]);
        assert!(project.root().join(entry).exists() && project.root().join("target").exists());
    }
    project.write(
        "dbt_project.yml",
        "name: shop\nclean-targets: [target/, link, absent]",
    );
    #[cfg(unix)]
    std::os::unix::fs::symlink("../outside", project.root().join("link")).unwrap();
    project.ok(&["clean"]);
    assert!(!project.root().join("target").exists() && !project.root().join("link").exists());
    assert_eq!(project.read("../outside/file"), "");
}

#[test]
fn ls_names_nodes_in_four_ways() {
    let project = shop();
    let ls = |args: &[&str]| project.ok(&[&["ls"], args].concat()).stdout;
    assert_eq!(ls(&[]), "shop.marts.m\nshop.s\nshop.t\n");
    assert_eq!(ls(&["-s", "m", "--output", "name"]), "m\nt\n");
    assert_eq!(ls(&["-m", "m", "--output", "path"]), "models/marts/m.sql\n");
    assert_eq!(
        ls(&[
            "--resource-type",
            "seed",
            "--output",
            "json",
            "--output-keys",
            "name config.materialized"
        ]),
        "{\"name\":\"s\",\"config.materialized\":\"seed\"}\n"
    );
}

#[test]
fn show_and_compile_take_a_node_or_inline_sql() {
    let project = shop();
    let out = |args: &[&str]| project.ok(args).stdout;
    assert_eq!(
        out(&["show", "-s", "s", "--limit", "1", "--output", "csv"]),
        "id\n1\n"
    );
    project.ok(&["seed"]);
    let shown = out(&[
        "show", "-s", "m", "--limit", "2", "--vars", "k: 2", "--output", "json",
    ]);
    assert_eq!(
        serde_json::from_str::<Value>(&shown).unwrap(),
        json!({"node": "m", "show": [{"n": 6}, {"n": 4}]})
    );
    let inline = "select count(*) as n from {{ ref('m') }}";
    assert_eq!(
        out(&["show", "--inline", inline, "--limit", "-1"]),
        "n\n-\n3\n(1 row)\n"
    );
    assert_eq!(
        out(&["compile", "--inline", inline]),
        "select count(*) as n from \"shop\".\"main\".\"m\"\n"
    );
    assert!(out(&["compile", "-s", "m"]).starts_with("select id * 1"));
    project.run(&["show"]).exits(2);
    project.run(&["show", "--inline", "select nope"]).exits(1);
}

#[test]
fn run_operation_calls_a_macro_and_saves_no_secret() {
    let project = TestProject::new(&[(
        "macros/m.sql",
        "{% macro note(n, token='') %}
           {% do run_query('create or replace table notes as select ' ~ n ~ ' as n') %}{{ print('n is ' ~ n) }}
         {% endmacro %}",
    )]);
    let ran = project.ok(&["-q", "run-operation", "note", "--args", "{n: 3}"]);
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("n is 3\n", ""));
    assert_eq!(project.rows("from notes"), json!([[3]]));
    project
        .run(&[
            "run-operation",
            "note",
            "--args",
            "{n: nope, token: hunter2}",
        ])
        .exits(1);
    assert!(!project.read("target/run_results.json").contains("hunter2"));
    project.run(&["retry"]).exits(2).says(&["secrets"]);
    project
        .run(&["run-operation", "nte"])
        .exits(2)
        .says(&["note"]);
}

#[test]
fn hooks_run_around_the_nodes() {
    let project = shop();
    project.write(
        "dbt_project.yml",
        r#"
name: shop
on-run-start: "create table if not exists audit (line {{ var('type', 'text') }})"
on-run-end:
  - "{% for r in results if r.node.resource_type != 'operation' %} insert into audit values ('{{ r.node.name }} {{ r.status }}'); {% endfor %}"
  - "{{ log('schemas ' ~ schemas | join(','), info=true) }}"
"#,
    );
    project.ok(&["build"]).says(&["3 hooks", "schemas main"]);
    assert_eq!(
        project.rows("from audit order by 1"),
        json!([["m success"], ["s success"], ["t pass"]])
    );
    project.run(&["seed", "--vars", "type: (("]).exits(1);
    assert_eq!(
        project.statuses(),
        "s skipped, shop-on-run-end-0 success, shop-on-run-end-1 success, shop-on-run-start-0 error"
    );
}

#[test]
fn fail_fast_starts_nothing_after_a_failure() {
    let mut project = TestProject::new(&[
        ("models/a.sql", "select nope"),
        ("models/b.sql", "select 1"),
    ]);
    project.run(&["run", "-x", "--threads", "1"]).exits(1);
    assert_eq!(project.statuses(), "a error, b skipped");
    project.set_env("DBT_ENGINE_FAIL_FAST", "true");
    project.run(&["run", "--threads", "1"]).exits(1);
    assert_eq!(project.statuses(), "a error, b skipped");
    project
        .run(&["--no-fail-fast", "run", "--threads", "1"])
        .exits(1);
    assert_eq!(project.statuses(), "a error, b success");
}

#[test]
fn orchestrators_get_json_lines_and_their_flags_are_taken() {
    let mut project = shop();
    let flags = "--no-partial-parse --no-use-colors --log-format json --log-path logs --debug build \
                 --no-send-anonymous-usage-stats --printer-width 120 --no-defer --no-write-json";
    let ran = project.ok(&flags.split(' ').collect::<Vec<_>>());
    let events: Vec<Value> = ran
        .stderr
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let test = events
        .iter()
        .find(|event| event["info"]["name"] == "LogTestResult")
        .unwrap();
    assert_eq!(test["data"]["node_info"]["unique_id"], "test.shop.t");
    assert_eq!(test["data"]["status"], "pass");
    assert!(!project.root().join("target/run_results.json").exists());
    project
        .run(&["build", "--defer"])
        .exits(2)
        .says(&["--defer"]);
    project
        .run(&["docs", "generate", "--static"])
        .exits(2)
        .says(&["not supported"]);
    assert!(
        project
            .ok(&["completions", "bash"])
            .stdout
            .contains("run-operation")
    );
    assert!(project.ok(&["debug"]).stdout.contains("All checks passed"));

    project.set_env("DBT_WRITE_JSON", "false");
    project.ok(&["parse"]);
    assert!(!project.root().join("target/manifest.json").exists());
    assert_eq!(
        project
            .ok(&["--write-json", "parse", "--log-level", "warn"])
            .stderr,
        ""
    );
    assert!(
        project
            .read("target/manifest.json")
            .contains("model.shop.m")
    );
}

#[test]
fn a_refused_hook_shows_and_saves_no_password() {
    let hook = "create secret (type s3, secret '{{ env_var('KEY') }}')";
    let settings = format!("name: shop\non-run-start: [\"{hook}\"]\n");
    let mut project =
        TestProject::new(&[("dbt_project.yml", &settings), ("models/m.sql", "select 1")]);
    project.set_env("KEY", "hunter2");
    let ran = project.run(&["run"]).exits(1).says(&["create secret"]);
    let saved = ["target/run_results.json", "target/manifest.json"].map(|file| project.read(file));
    for text in saved.iter().chain([&ran.stderr]) {
        assert!(!text.contains("hunter2"), "{text}");
    }
}
