//! Every warning reaches `run_results.json`, and obeys `--warn-error` and its options.

use serde_json::{Value, json};

use crate::support::TestProject;

const TABLE: &str = "{{ config(materialized='table') }}";

type Files = Vec<(&'static str, String)>;

/// A warning's name and words, and the files of a project whose node `m` gives it.
fn sources() -> Vec<(&'static str, &'static str, Files)> {
    let model = |text: &str| ("models/m.sql", format!("{TABLE} {text}"));
    let ephemeral = |text: &str| {
        let own = format!("{{{{ config(materialized='ephemeral') }}}} {text} select 1 as id");
        vec![("models/e.sql", own), model("from {{ ref('e') }}")]
    };
    let csv = || {
        [
            ("in/1.csv", "id\n1\n".to_owned()),
            ("in/2.csv", "id,v\n2,a\n".to_owned()),
        ]
    };
    let reading = |file: (&'static str, String)| [&csv()[..], &[file]].concat();
    let hook = |hook: &str| model(&format!("{{{{ config({hook}) }}}} select 1 as id"));
    let (jinja, engine) = ("JinjaLogWarning", "AdapterEventWarning");
    vec![
        ("ValidationWarning", "wibble", vec![hook("wibble=1")]),
        (
            "ValidationWarning",
            "wibble",
            ephemeral("{{ config(wibble=1) }}"),
        ),
        (
            jinja,
            "mind",
            vec![model("{{ exceptions.warn('mind') if execute }} select 1")],
        ),
        (
            jinja,
            "mind",
            vec![model(
                "{{ exceptions.warn('mind') if not execute }} select 1",
            )],
        ),
        (
            jinja,
            "mind",
            ephemeral("{{ exceptions.warn('mind') if execute }}"),
        ),
        (
            jinja,
            "mind",
            vec![hook("post_hook=\"{{ exceptions.warn('mind') }}\"")],
        ),
        (engine, "left out", reading(model("from 'in/*.csv'"))),
        (
            engine,
            "left out",
            reading(hook("pre_hook=before_begin(\"from 'in/*.csv'\")")),
        ),
        (
            engine,
            "left out",
            reading(model("{% do run_query(\"from 'in/*.csv'\") %} select 1")),
        ),
    ]
}

fn warnings(result: &Value) -> String {
    result["adapter_response"]["warnings"].to_string()
}

#[test]
fn a_nodes_warning_is_recorded_or_silenced_or_stops_it_before_it_commits() {
    for (name, words, files) in sources() {
        let project = TestProject::new(&[]);
        files
            .iter()
            .for_each(|(path, text)| project.write(path, text));
        project
            .run(&["run", "--warn-error"])
            .exits(1)
            .says(&[words, name]);
        assert!(!project.has_table("main/m"), "{files:?}");
        assert!(warnings(&project.result("m")).contains(words), "{files:?}");

        let run = |options: String| project.run(&["run", "--warn-error-options", &options]);
        run(format!("{{error: [{name}]}}")).exits(1);
        run(format!("{{error: all, warn: [{name}]}}"))
            .exits(0)
            .says(&[words]);
        assert!(warnings(&project.result("m")).contains(words), "{files:?}");
        let silent = run(format!("{{error: all, silence: [{name}]}}")).exits(0);
        assert!(!silent.stderr.contains(words), "{}", silent.stderr);
        assert_eq!(warnings(&project.result("m")), "null");
    }
}

#[test]
fn a_warning_about_the_batch_leaves_the_stored_rows() {
    let model =
        |columns: &str| format!("{{{{ config(materialized='incremental') }}}} select {columns}");
    let project = TestProject::new(&[("models/m.sql", &model("1 as id"))]);
    project.ok(&["run", "--warn-error"]);
    let files = project.lake_files();
    project.write("models/m.sql", model("2 as id, 'a' as v"));
    project.run(&["run", "--warn-error"]).exits(1);
    assert_eq!(project.lake_files(), files);
    project.ok(&["run"]).says(&["warning"]);
    assert_eq!(project.rows("from m order by id"), json!([[1], [2]]));
}

#[test]
fn a_warning_after_the_commit_fails_the_node_and_says_so() {
    let hook = "post_hook=after_commit(\"{{ exceptions.warn('late') }}\")";
    let model = format!("{{{{ config(materialized='table', {hook}) }}}} select 1");
    let project = TestProject::new(&[("models/m.sql", &model)]);
    project
        .run(&["run", "--warn-error"])
        .exits(1)
        .says(&["late", "stays"]);
    assert!(project.has_table("main/m"));
}

#[test]
fn the_projects_warnings_have_dbts_names() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nmodels: {shop: {gone: {+tags: a}}}",
        ),
        ("models/m.sql", "select 1"),
        ("models/p.yml", "models: [{name: absent}]"),
    ]);
    project.ok(&["run"]);
    let results: Value = serde_json::from_str(&project.read("target/run_results.json")).unwrap();
    assert_eq!(results["args"]["warnings"].as_array().unwrap().len(), 2);
    let ran = project.run(&["run", "--warn-error-options", "{error: [NoNodeForYamlKey]}"]);
    assert!(!ran.exits(2).says(&["absent"]).stderr.contains("gone"));
    project.write(
        "dbt_project.yml",
        "name: shop\nflags: {warn_error_options: {silence: [NoNodeForYamlKey]}}",
    );
    project.ok(&["run", "--warn-error"]);
}

#[test]
fn the_other_commands_obey_too() {
    let warns = "{{ exceptions.warn('mind') }}";
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\non-run-end: '{{ op() }}'"),
        (
            "macros/op.sql",
            &format!("{{% macro op() %}}{warns}{{% endmacro %}}"),
        ),
        ("models/m.sql", "select 1"),
        ("models/v.sql", "{{ op() }} select 1"),
        ("in/1.csv", "id\n1\n"),
        ("in/2.csv", "id,v\n2,a\n"),
    ]);
    for (command, words) in [
        (&["run-operation", "op"][..], "mind"),
        (&["run", "-s", "m"], "mind"),
        (&["parse"], "mind"),
        (&["show", "-s", "v"], "mind"),
        (&["compile", "--inline", warns], "mind"),
        (&["show", "--inline", "from 'in/*.csv'"], "left out"),
        (&["query", "from 'in/*.csv'"], "left out"),
    ] {
        project.ok(command).says(&[words]);
        let strict = project.run(&[command, &["--warn-error"]].concat());
        assert_ne!(strict.says(&[words]).code, Some(0), "{command:?}");
    }
    project.ok(&["run-operation", "op"]);
    assert_eq!(warnings(&project.result("op")), r#"["mind"]"#);
}
