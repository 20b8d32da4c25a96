//! What a rebuild says of the rows that it drops.

use serde_json::json;

use crate::support::TestProject;

fn model(config: &str, rows: u32) -> String {
    format!("{{{{ config({config}) }}}} select range as n from range({rows})")
}

#[test]
fn a_rebuild_counts_the_rows_that_it_replaces_without_reading_them() {
    for config in [
        "materialized='table'",
        "materialized='incremental'",
        "materialized='materialized_view'",
        "materialized='table', pre_hook='{% if var(\"trim\", 0) %}delete from {{ this }} where n < 5{% endif %}'",
    ] {
        let project = TestProject::new(&[("models/m.sql", &model(config, 1777))]);
        project.ok(&["run"]).says(&["0 deleted; read"]);
        project.write("models/m.sql", model(config, 2));
        project
            .ok(&["run", "--full-refresh", "--vars", "trim: 1"])
            .says(&["2 inserted, 0 updated, 1,777 deleted (all rows replaced, by 1,775 fewer)"]);
        let figures = &project.result("m")["adapter_response"];
        assert_eq!(
            [&figures["rows_deleted"], &figures["rows_affected"]],
            [1777, 2]
        );
        assert!(config.contains("pre_hook") || figures["files_read"] == 0);
        let history = project.ok(&["history", "m", "--output", "json"]).json();
        assert_eq!(history[0]["rows_deleted"], json!(1777), "{config}");
    }
}

#[test]
fn a_view_counts_the_rows_of_the_table_that_it_replaces() {
    let project = TestProject::new(&[("models/m.sql", &model("materialized='table'", 12))]);
    project.ok(&["run"]);
    project.write("models/m.sql", model("materialized='view'", 12));
    project.ok(&["run"]).says(&["12 deleted"]);
    assert!(!project.ok(&["run"]).stderr.contains("deleted"));
}
