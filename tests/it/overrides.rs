//! A project's own form of a materialization or macro that dbt builds with is honoured or refused, never ignored.

use serde_json::json;

use crate::support::TestProject;

const PROJECT: &str = "name: shop\nprofile: p\n";

/// One node of each kind, a package with a model, and `text` as the macros in `folder`.
fn project(folder: &str, text: &str) -> TestProject {
    TestProject::new(&[
        ("dbt_project.yml", PROJECT),
        (
            "profiles.yml",
            "p: {outputs: {default: {type: duckdb, path: shop.duckdb}}}",
        ),
        ("models/v.sql", "select 1 as id"),
        (
            "models/t.sql",
            "{{ config(materialized='table') }} select 1 as id",
        ),
        (
            "models/i.sql",
            "{{ config(materialized='incremental') }} select 1 as id",
        ),
        ("seeds/s.csv", "id\n1\n"),
        (
            "snapshots/h.sql",
            "{% snapshot h %}{{ config(strategy='check', check_cols='all', unique_key='id') }} select 1 as id{% endsnapshot %}",
        ),
        ("tests/q.sql", "select 1 where false"),
        ("dbt_packages/kit/dbt_project.yml", "name: kit"),
        (
            "dbt_packages/kit/models/k.sql",
            "{{ config(materialized='table') }} select 1 as id",
        ),
        (&format!("{folder}/macros/own.sql"), text),
    ])
}

/// The names of the nodes that are refused for the sake of `own.sql`.
fn refused(project: &TestProject) -> String {
    let said = project.ok(&["parse"]).stderr;
    let lines = said.lines().filter(|line| line.contains("macros/own.sql"));
    let name = |line: &str| {
        let file = line.split(": ").nth(1).unwrap().rsplit('/').next().unwrap();
        file.split('.').next().unwrap().to_owned()
    };
    let mut names: Vec<_> = lines.map(name).collect();
    names.sort();
    names.join(" ")
}

fn materialization(tag: &str) -> String {
    format!("{{% materialization {tag} %}}{{% endmaterialization %}}")
}

fn own(name: &str) -> String {
    format!("{{% macro {name}() %}}{{% endmacro %}}")
}

#[test]
fn only_the_nodes_that_dbt_would_build_with_it_are_refused() {
    let kit = "dbt_packages/kit";
    for (folder, text, expected) in [
        (".", materialization("test, default"), "q"),
        (".", materialization("seed, adapter='duckdb'"), "s"),
        (
            ".",
            materialization("table, adapter=\"duckdb\", supported_languages=['sql', 'python']"),
            "k t",
        ),
        // dbt-duckdb's own is nearer than the project's default.
        (".", materialization("table, default"), ""),
        (".", materialization("table, adapter='snowflake'"), ""),
        (kit, materialization("test, default"), ""),
        (kit, materialization("table, adapter='duckdb'"), ""),
        (".", own("create_table_as"), "h i k t"),
        (".", own("default__create_table_as"), "h i k t"),
        (".", own("duckdb__create_view_as"), "v"),
        (".", own("snowflake__create_table_as"), ""),
        (kit, own("create_table_as"), "k"),
        (kit, own("duckdb__create_table_as"), ""),
        (".", own("default__get_test_sql"), "q"),
        (".", own("duckdb__load_csv_rows"), "s"),
        (".", own("should_full_refresh"), "i"),
        (".", own("default__should_full_refresh"), ""),
        (".", own("default__current_timestamp"), "h"),
        (".", own("snapshot_timestamp_strategy"), ""),
        (".", own("default__persist_docs"), ""),
    ] {
        assert_eq!(
            refused(&project(folder, &text)),
            expected,
            "{folder}: {text}"
        );
    }
}

#[test]
fn a_package_counts_once_the_project_lets_it() {
    let text = materialization("test, default") + &own("default__create_view_as");
    let project = project("dbt_packages/kit", &text);
    project.ok(&["build"]);
    let settings = "flags: {require_explicit_package_overrides_for_builtin_materializations: false}\n\
                    dispatch: [{macro_namespace: dbt, search_order: [shop, kit, dbt]}]";
    project.write("dbt_project.yml", format!("{PROJECT}{settings}"));
    project
        .run(&["build"])
        .exits(1)
        .says(&["materialization `test`", "`default__create_view_as`"]);
    assert_eq!(
        project.statuses(),
        "h success, i success, k success, q error, s success, t success, v error"
    );
}

#[test]
fn stored_failures_and_freshness_are_refused_when_they_are_asked_for() {
    let project = project(
        ".",
        &(own("default__get_create_sql") + &own("collect_freshness")),
    );
    project.write(
        "models/p.yml",
        "sources: [{name: raw, loaded_at_field: at, freshness: {warn_after: {count: 1, period: day}}, tables: [{name: a}]}]",
    );
    project.ok(&["test"]);
    project
        .run(&["test", "--store-failures"])
        .exits(1)
        .says(&["get_create_sql"]);
    project
        .run(&["source", "freshness"])
        .exits(1)
        .says(&["collect_freshness"]);
}

#[test]
fn a_packages_strategy_macro_applies_to_its_own_models() {
    let nothing = "{% macro get_incremental_default_sql(arg_dict) %}select 1{% endmacro %}";
    let project = project("dbt_packages/kit", nothing);
    project.write(
        "dbt_packages/kit/models/k.sql",
        project.read("models/i.sql"),
    );
    (0..2).for_each(|_| drop(project.ok(&["run", "-s", "i", "k"])));
    assert_eq!(
        project.rows("select (select count(*) from i), (select count(*) from k) as k"),
        json!([[2, 1]])
    );
}
