//! The flags of a project and the settings of a profile that change results.

use serde_json::json;

use crate::support::TestProject;

#[test]
fn behaviour_flags_reach_dbts_macros() {
    let model = "select typeof(1::{{ dbt.type_float() }}) as t, {{ dbt.equals('null::int', 'null::int') }} as e";
    let project = TestProject::new(&[("models/m.sql", model)]);
    assert_eq!(project.rows("from m"), json!([["FLOAT", null]]));
    project.write(
        "dbt_project.yml",
        "name: shop\nflags: {duckdb_float_as_double: true, enable_truthy_nulls_equals_macro: true}",
    );
    assert_eq!(project.rows("from m"), json!([["DOUBLE", true]]));
}

#[test]
fn freshness_can_do_without_the_projects_hooks() {
    let sources = "sources: [{name: raw, tables: [{name: t, config: {external_location: t.csv, loaded_at_field: ts, \
        freshness: {warn_after: {count: 1, period: day}}}}]}]";
    let project = TestProject::new(&[
        ("models/s.yml", sources),
        ("t.csv", "ts\n2024-01-01 10:00:00\n"),
    ]);
    for is_on in [false, true] {
        let flags = format!("flags: {{source_freshness_run_project_hooks: {is_on}}}");
        let hook = "on-run-end: create table ran as select 1 as id";
        project.write("dbt_project.yml", format!("name: shop\n{hook}\n{flags}"));
        project.ok(&["source", "freshness"]);
        assert_eq!(project.run(&["query", "from ran"]).code == Some(0), is_on);
    }
}

#[test]
fn a_profiles_config_and_settings_are_not_passed_over() {
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop"),
        ("tests/t.sql", "{{ config(severity='warn') }} select 1"),
    ]);
    let profile = |config: &str, settings: &str| {
        let target = format!("{{type: duckdb, settings: {{{settings}}}}}");
        let text =
            format!("config: {{{config}}}\nshop: {{target: dev, outputs: {{dev: {target}}}}}");
        project.write("profiles.yml", text);
        project.run(&["test"])
    };
    profile("", "search_path: main").exits(0);
    profile("warn_error: true", "").exits(1);
    for setting in ["null_order", "search_path", "file_search_path"] {
        profile("", &format!("{setting}: other"))
            .exits(2)
            .says(&[setting]);
    }
}
