//! Reading the rest of a project: packages, versions, tests in YAML, and files as people keep them.

use serde_json::json;

use crate::support::TestProject;

#[test]
fn a_package_brings_its_nodes_and_the_project_has_the_last_word() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop
vars: {a: root, b: root, kit: {b: scoped}}
models: {kit: {+schema: vendor, spare: {+enabled: false}}}",
        ),
        ("packages.yml", "packages: [{local: kit}]"),
        (
            "models/m.sql",
            "select *, {{ kit.twice(2) }} as n from {{ ref('kit', 'report') }}",
        ),
        ("models/base.sql", "select 'root' as base"),
        (
            "models/s.yml",
            "sources: [{name: raw, overrides: kit, tables: [{name: t, identifier: other}]}]",
        ),
        ("other.csv", "id\n7\n"),
    ]);
    project.run(&["build"]).exits(2).says(&["accrete deps"]);
    for (path, text) in [
        (
            "dbt_project.yml",
            "name: kit\nvars: {a: own, b: own, c: own}\nmodels: {kit: {+materialized: table}}",
        ),
        ("macros/m.sql", "{% macro twice(n) %}{{ n * 2 }}{% endmacro %}"),
        ("seeds/codes.csv", "code\nx\n"),
        ("models/base.sql", "{{ config(alias='kit_base') }} select 'own' as base"),
        ("models/spare.sql", "from {{ ref('absent') }}"),
        (
            "models/report.sql",
            "{{ config(schema='own') }} select '{{ var('a') }} {{ var('b') }} {{ var('c') }}' as vars, *
             from {{ ref('base') }}, {{ ref('codes') }}, {{ source('raw', 't') }}",
        ),
        (
            "models/p.yml",
            "sources: [{name: raw, meta: {external_location: '{identifier}.csv'}, tables: [{name: t}]}]
models: [{name: report, columns: [{name: id, tests: [not_null]}]}]",
        ),
    ] {
        project.write(&format!("dbt_packages/kit/{path}"), text);
    }
    project.ok(&["build"]);
    assert!(project.statuses().contains("not_null_report_id pass"));
    assert!(project.has_table("main_vendor/report"));
    assert_eq!(
        project.rows("from m"),
        json!([["root scoped own", "root", "x", 7, 4]])
    );
}

#[test]
fn versions_are_tables_of_their_own() {
    let project = TestProject::new(&[
        ("models/dim_v1.sql", "select 1 as id"),
        ("models/dim.sql", "select 2 as id, 0 as extra"),
        ("models/next.sql", "select 3 as id, 0 as extra"),
        (
            "models/m.sql",
            "select a.id as a, b.id as b, c.id as c from {{ ref('dim') }} a, {{ ref('dim', v=1) }} b, {{ ref('dim', version='3') }} c",
        ),
        (
            "models/p.yml",
            "models:
  - name: dim
    latest_version: 2
    config: {materialized: table}
    columns: [{name: extra, data_tests: [not_null]}]
    versions:
      - {v: 1, columns: [{include: all, exclude: [extra]}]}
      - {v: 2, config: {alias: dim}}
      - {v: 3, defined_in: next}",
        ),
    ]);
    project.ok(&["build"]);
    assert_eq!(project.rows("from m"), json!([[2, 1, 3]]));
    assert!(
        ["dim", "dim_v1", "dim_v3"]
            .iter()
            .all(|name| project.has_table(&format!("main/{name}")))
    );
    assert!(
        project
            .statuses()
            .ends_with("not_null_dim_v2_extra pass, not_null_dim_v3_extra pass")
    );
    project.write("models/m.sql", "from {{ ref('dim', v=4) }}");
    project
        .run(&["run"])
        .exits(2)
        .says(&["models/m.sql:1", "version='3'"]);
}

#[test]
fn generic_tests_are_read_in_every_spelling() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\ntests: {shop: {+severity: warn}}",
        ),
        ("models/m.sql", r#"select 1 as id, null::int as "a b""#),
        (
            "models/gone.sql",
            "{{ config(enabled=false) }} select 1 as id",
        ),
        (
            "macros/t.sql",
            "{% test strict(model) %}{{ config(severity='error') }} from {{ model }}{% endtest %}",
        ),
        (
            "models/p.yml",
            r#"models:
  - name: m
    tests:
      - strict
      - strict: {name: lenient, severity: warn}
      - {test_name: unique, column_name: id + 1}
    columns:
      - name: a b
        quote: true
        data_tests: [not_null]
      - name: id
        data_tests:
          - accepted_values: {values: [1], quote: false}
          - accepted_values: {arguments: {values: [2]}, config: {where: "id > {{ var('n', 1) }}"}}
          - relationships: {to: ref('gone'), field: id}
          - relationships: {to: ref('absent'), field: id}
          - not_null: {config: {enabled: false}}
          - uniqe
"#,
        ),
    ]);
    (project.run(&["build"]).exits(1)).says(&[
        "models/p.yml:16",
        "is left out",
        "models/p.yml:18",
        "did you mean `unique`",
    ]);
    let expected = "accepted_values_m_id__2 pass, accepted_values_m_id__False__1 pass, lenient warn, m success, \
        not_null_m__a_b_ warn, strict_m_ fail, uniqe_m_id error, unique_m_id_1 pass";
    assert_eq!(project.statuses(), expected);
}

#[test]
fn mistakes_in_yaml_show_their_line() {
    for (text, words) in [
        (
            "models:\n- name: m\n  columns:\n  - name: id\n    tests:\n    - accepted_values:\n      values: [1]",
            &["p.yml:6", "indent its arguments", "- accepted_values:"][..],
        ),
        (
            "models:\n- name: m\n  tests: unique",
            &["p.yml:3", "must be a list"],
        ),
        ("models:\n- name: m\n- name: m", &["also described"]),
        ("models:\n- name: m\n\tconfig: {}", &["p.yml:3", "not tabs"]),
        (
            "models:\n- name: m\n  config: {alias: \"{{ env_var('UNSET') }}\"}",
            &["p.yml:3", "UNSET"],
        ),
        (
            "unit_tests:\n- name: t\n  model: n",
            &["p.yml:3", "did you mean `m`"],
        ),
        (
            "models:\n- name: m\n  config: {access: private, group: inner}",
            &["models/reader.sql:2", "private to the group `inner`"],
        ),
    ] {
        let project = TestProject::new(&[
            ("models/m.sql", "select 1 as id"),
            ("models/reader.sql", "select id\nfrom {{ ref('m') }}"),
            ("models/p.yml", text),
        ]);
        project.run(&["build"]).exits(2).says(words);
    }
}

#[test]
fn untidy_projects_load() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nrequire-dbt-version: '>=9'\nsource-paths: [sql]\ndata-paths: [data]\nseeds:\nvars:",
        ),
        ("vars.yml", "vars: {n: 5}"),
        (".dbtignore", "# drafts\nwip/\n*.old.sql\n!keep.old.sql\n"),
        ("sql/wip/a.sql", "{% broken"),
        ("sql/b.old.sql", "{% broken"),
        (
            "sql/keep.old.sql",
            "{{ config(alias='keep') }} select {{ var('n') }} as n",
        ),
        ("sql/blank.sql", "\n"),
        ("data/codes.csv", "id\n1\n"),
        (
            "sql/p.yml",
            r#"version: 2
anchors: [&key {name: id, tests: [unique]}]
models:
  - {name: codes, description: a, description: b, columns: [*key]}
semantic_models: [{name: s, model: "ref('codes')"}]
metrics: [{name: n, filter: "{{ Dimension('s__id') }} > 0"}]
exposures: [{name: e, type: ml, owner: {name: A}, depends_on: ["metric('n')"]}]
"#,
        ),
    ]);
    project
        .ok(&["build"])
        .says(&["stands twice", "belongs under `seeds:`"]);
    assert!(
        project
            .statuses()
            .ends_with("keep success, unique_codes_id pass")
    );
    assert!(!project.statuses().contains("blank"));
    assert_eq!(project.rows("from keep"), json!([[5]]));
}

#[test]
fn what_needs_duckdb_itself_fails_its_nodes_alone() {
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop"),
        (
            "profiles.yml",
            "shop: {target: dev, outputs: {dev: {type: duckdb, path: shop.duckdb, attach: [{path: crm.sqlite, type: sqlite}]}}}",
        ),
        (
            "models/s.yml",
            "sources:
  - {name: crm, database: crm, tables: [{name: t}]}
  - {name: sheets, meta: {plugin: excel}, tables: [{name: t}]}",
        ),
        ("models/fine.sql", "select 1 as id"),
        ("models/reads.sql", "from {{ source('crm', 't') }}"),
        (
            "models/writes.sql",
            "{{ config(database='CRM') }} select 1 as id",
        ),
        ("models/sheet.sql", "from {{ source('sheets', 't') }}"),
        (
            "models/frame.py",
            "def model(dbt, session):\n    return dbt.ref(\"fine\")",
        ),
        ("models/after.sql", "from {{ ref('frame') }}"),
    ]);
    (project.run(&["build"]).exits(1)).says(&[
        "`crm` is an attached database",
        "`excel`",
        "Python models",
    ]);
    let expected =
        "after skipped, fine success, frame error, reads error, sheet error, writes error";
    assert_eq!(project.statuses(), expected);
    assert_eq!(
        project.ok(&["ls", "-s", "+frame"]).stdout,
        "shop.fine\nshop.frame\n"
    );
}

#[test]
fn a_package_that_is_switched_off_runs_nothing_and_lends_its_properties() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nmodels: {kit: {+enabled: false}}\nseeds: {kit: {+enabled: false}}",
        ),
        ("seeds/codes.csv", "id\n1\n"),
        (
            "dbt_packages/kit/dbt_project.yml",
            "name: kit\non-run-end: select nope",
        ),
        ("dbt_packages/kit/models/m.sql", "select 1 as id"),
        ("dbt_packages/kit/analyses/a.sql", "from {{ ref('m') }}"),
        ("dbt_packages/kit/seeds/codes.csv", "id\n"),
        (
            "dbt_packages/kit/seeds/p.yml",
            "seeds: [{name: codes, config: {column_types: {id: varchar}}}]",
        ),
    ]);
    project.ok(&["build"]);
    assert_eq!(project.statuses(), "codes success");
    assert_eq!(project.rows("from codes"), json!([["1"]]));
}
