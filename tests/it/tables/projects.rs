//! Maintained tables in a dbt project.

use serde_json::json;

use crate::support::TestProject;

fn project(config: &str) -> TestProject {
    let project = TestProject::new(&[]);
    project.write("in/1.csv", "id,day\n1,2024-02-01\n2,2024-04-03\n");
    configure(&project, config);
    project
}

fn configure(project: &TestProject, config: &str) {
    let query = "from 'in/*.csv' {% if is_incremental() %} where false {% endif %}";
    let model = format!("{{{{ config(materialized='table', {config}) }}}} {query}");
    project.write("models/m.sql", model);
}

#[track_caller]
fn message(project: &TestProject, args: &[&str]) -> String {
    project.ok(args);
    project.result("m")["message"].as_str().unwrap().to_owned()
}

#[test]
fn each_run_says_what_it_did_and_explain_says_it_before() {
    let project = project("full_refresh=false");
    assert!(message(&project, &["run"]).starts_with("built"));
    let files = project.lake_files();
    (project.ok(&["explain", "m"])).prints(&["no input has changed", "refresh: has nothing to do"]);
    assert!(message(&project, &["run"]).starts_with("unchanged"));
    project.write("in/2.csv", "id,day\n3,2024-06-05\n");
    project
        .ok(&["explain", "m"])
        .prints(&["the next run is incremental", "Strategy    refresh: "]);
    project.ok(&["explain", "m", "--analyze"]);
    project.run(&["audit"]).exits(1).prints(&["m: differs"]);
    assert_eq!(project.lake_files(), files);
    project
        .ok(&["run"])
        .says(&["refresh: 1 inserted, 0 updated, 0 deleted"]);
    project
        .ok(&["audit"])
        .prints(&["m: equal to a full refresh (3 rows)"]);
    assert!(message(&project, &["run", "--full-refresh"]).starts_with("built"));

    std::fs::remove_file(project.root().join("in/1.csv")).unwrap();
    project.ok(&["run"]);
    assert_eq!(project.rows("select id from m"), json!([[3]]));
}

#[test]
fn a_config_a_flag_and_a_variable_turn_maintenance_off() {
    let mut project = project("refresh_mode='full'");
    project.ok(&["run"]);
    project
        .ok(&["explain", "m"])
        .prints(&["its refresh mode is full"]);
    assert!(message(&project, &["run"]).starts_with("built"));
    configure(&project, "refresh_mode='Auto'");
    project.ok(&["run"]);
    assert!(message(&project, &["run"]).starts_with("unchanged"));
    assert!(message(&project, &["build", "--refresh-mode", "full"]).starts_with("built"));
    project.ok(&["run"]);
    project
        .run(&["run", "--refresh-mode", "off"])
        .exits(2)
        .says(&["auto, incremental or full"]);
    project.set_env("ACCRETE_REFRESH_MODE", "full");
    assert!(message(&project, &["run"]).starts_with("built"));
    configure(&project, "refresh_mode='never'");
    assert!(project.run(&["run"]).stderr.contains("refresh_mode"));
}

#[test]
fn a_new_file_may_change_how_the_others_are_read() {
    let project = project("");
    project.ok(&["run"]);
    project.write("in/2.csv", "id,day\n3.5,soon\n");
    project.ok(&["run"]);
    let rows = json!([[1.0, "2024-02-01"], [2.0, "2024-04-03"], [3.5, "soon"]]);
    assert_eq!(project.rows("from m order by id"), rows);
}

#[test]
fn an_index_goes_with_the_hook_that_made_it() {
    let project = project("post_hook='create unique index once on {{ this }} (id)'");
    project.ok(&["run"]);
    assert!(message(&project, &["run"]).starts_with("unchanged"));
    project.write("in/2.csv", "id,day\n1,2024-02-01\n");
    project
        .run(&["run"])
        .exits(1)
        .says(&["the unique index once"]);
    configure(&project, "");
    project.ok(&["run"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
}

#[test]
fn a_hooks_index_judges_only_the_rows_that_the_hooks_before_it_leave() {
    let project = project(
        "post_hook=['delete from {{ this }} where year(day) > 2024', 'create unique index once on {{ this }} (id)']",
    );
    project.ok(&["run"]);
    project.write("in/2.csv", "id,day\n1,2025-02-01\n");
    project
        .ok(&["run"])
        .says(&["rebuilt, since its new rows break"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[2]]));
}

#[test]
fn a_new_constraint_is_checked_on_the_stored_rows() {
    let project = project("contract={'enforced': true}");
    let contract = |constraints: &str| {
        let columns = format!(
            "[{{name: id, data_type: bigint, constraints: [{constraints}]}}, {{name: day, data_type: date}}]"
        );
        project.write(
            "models/schema.yml",
            format!("models: [{{name: m, columns: {columns}}}]"),
        );
    };
    contract("{type: check, expression: 'id > 0'}");
    project.ok(&["run"]);
    assert!(message(&project, &["run"]).starts_with("unchanged"));
    contract("{type: check, expression: 'id > 1'}");
    project.run(&["run"]).exits(1).says(&["id > 1"]);
}

#[test]
fn the_note_on_deletion_vectors_fails_no_run() {
    let model = "{{ config(materialized='table', refresh_mode='incremental') }}
        from 'in/*.parquet' qualify row_number() over (partition by id order by v desc) = 1";
    let project = TestProject::new(&[("models/m.sql", model)]);
    project.land(
        "in/1.parquet",
        "select range as id, 1 as v from range(110000)",
    );
    project.ok(&["run"]);
    project.land("in/2.parquet", "select 5::bigint as id, 2 as v");
    (project.ok(&["--warn-error", "run"])).says(&["note: m: ", "deletion_vectors=false"]);
}
