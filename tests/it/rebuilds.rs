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
fn a_first_build_replaces_no_rows_though_its_hook_deletes_some() {
    let config = "materialized='table', post_hook='delete from {{ this }} where n < 5'";
    let project = TestProject::new(&[("models/m.sql", &model(config, 12))]);
    project
        .ok(&["run"])
        .says(&["12 inserted, 0 updated, 5 deleted; read"]);
    project
        .ok(&["run"])
        .says(&["(all rows replaced, by as many)"]);
}

#[test]
fn a_view_counts_the_rows_of_the_table_that_it_replaces() {
    let project = TestProject::new(&[("models/m.sql", &model("materialized='table'", 12))]);
    project.ok(&["run"]);
    project.write("models/m.sql", model("materialized='view'", 12));
    project.ok(&["run"]).says(&["12 deleted"]);
    assert!(!project.ok(&["run"]).stderr.contains("deleted"));
}

#[test]
fn auto_microbatch_external_models_and_seeds_count_them_too() {
    let days = |config: &str, rows: u32| {
        format!(
            "{{{{ config({config}) }}}} select current_date - range::int as day from range({rows})"
        )
    };
    let batches = "materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2020-01-01'";
    for (config, args) in [
        (
            "materialized='incremental', incremental_strategy='auto'",
            &["run"][..],
        ),
        (batches, &["run", "--full-refresh"]),
        ("materialized='external', location='m.parquet'", &["run"]),
    ] {
        let first = if config.contains("external") {
            "materialized='table'"
        } else {
            config
        };
        let project = TestProject::new(&[("models/m.sql", &days(first, 400))]);
        project.ok(&["run"]);
        project.write("models/m.sql", days(config, 3));
        project
            .ok(args)
            .says(&["3 inserted, 0 updated, 400 deleted"]);
    }
    let project = TestProject::new(&[("seeds/s.csv", "n\n1\n2\n3\n")]);
    project.ok(&["seed"]);
    project.write("seeds/s.csv", "n\n1\n");
    project
        .ok(&["seed"])
        .says(&["1 inserted, 0 updated, 3 deleted"]);
}

#[test]
fn full_refresh_false_protects_an_incremental_table_from_every_other_materialization() {
    let protected =
        |kind: &str, rows| model(&format!("materialized='{kind}', full_refresh=false"), rows);
    let project = TestProject::new(&[("models/m.sql", &protected("incremental", 1200))]);
    project.ok(&["run"]);
    let before = project.lake_files();
    for kind in ["table", "view", "external", "materialized_view"] {
        project.write("models/m.sql", protected(kind, 1));
        project
            .run(&["run", "--full-refresh", "--allow-deletes"])
            .exits(1)
            .says(&["models/m.sql", "full_refresh=false"]);
    }
    std::fs::remove_file(project.root().join("models/m.sql")).unwrap();
    project.write("seeds/m.csv", "n\n1\n");
    project.write(
        "dbt_project.yml",
        "name: shop\nseeds: {+full_refresh: false}\nmodels: {+full_refresh: false}\n",
    );
    project
        .run(&["seed"])
        .exits(1)
        .says(&["protects its rows (1,200)"]);
    assert_eq!(project.lake_files(), before);

    std::fs::remove_file(project.root().join("seeds/m.csv")).unwrap();
    project.write(
        "models/m.sql",
        model("materialized='table', full_refresh=true", 5),
    );
    project.ok(&["run"]).says(&["1,200 deleted"]);
    // A table that was built as one has nothing to protect.
    project.write("models/m.sql", protected("table", 2));
    project.ok(&["run"]).says(&["5 deleted"]);
}
