//! A view keeps the `--vars` that it was built with.

use serde_json::json;

use crate::support::TestProject;

fn project(view: &str) -> TestProject {
    let reader = "{{ config(materialized='incremental', unique_key='id') }} from {{ ref('v') }}";
    TestProject::new(&[
        ("models/v.sql", view),
        ("models/m.sql", reader),
        (
            "macros/rate.sql",
            "{% macro rate() %}{{ var('rate', 1) }}{% endmacro %}",
        ),
    ])
}

#[test]
fn later_commands_read_a_view_as_it_was_built() {
    let project = project("select 1 as id, {{ rate() }} as rate");
    project.ok(&["run", "--vars", "rate: 2"]);
    project.ok(&["run", "-s", "m", "--warn-error"]);
    project.ok(&["audit"]);
    project.ok(&["run", "-s", "v", "--empty"]);
    for name in ["v", "m"] {
        assert_eq!(project.rows(&format!("from {name}")), json!([[1, 2]]));
    }
    project.ok(&["run", "-s", "m", "--vars", "rate: 3"]);
    assert_eq!(
        project.rows("select v.rate, m.rate as r from v, m"),
        json!([[2, 3]])
    );
    project.ok(&["run", "-s", "v"]);
    assert_eq!(project.rows("from v"), json!([[1, 1]]));
}

#[test]
fn a_var_with_no_default_need_not_be_given_again() {
    let project = project("select {{ var('id') }} as id");
    project.ok(&["run", "-s", "v", "--vars", "id: 5"]);
    project.ok(&["run", "-s", "m"]);
    assert_eq!(project.rows("from m"), json!([[5]]));
}

#[test]
fn a_secret_is_not_saved_and_its_default_does_not_stand_in() {
    let project = project("select md5('{{ var('salt', '') }}') as id");
    project.ok(&[
        "run",
        "-s",
        "v",
        "--vars",
        "{salt: hunter2, unread: hunter2}",
    ]);
    for (file, _) in project.lake_files() {
        assert!(!std::fs::read_to_string(file).unwrap().contains("hunter2"));
    }
    let refused = project.run(&["run", "-s", "m"]).exits(1);
    refused.says(&["v.sql", "`salt`", "--vars"]);
    project.ok(&["run", "-s", "m", "--vars", "salt: hunter2"]);
}
