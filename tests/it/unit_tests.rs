//! Unit tests of models.

use crate::support::TestProject;

fn shop(unit_tests: &str) -> TestProject {
    TestProject::new(&[
        ("seeds/s.csv", "id,name,price,day\n1,a,1.5,2024-01-01\n"),
        (
            "models/base.sql",
            "{{ config(materialized='table') }} from {{ ref('s') }}",
        ),
        (
            "models/m.sql",
            "{{ config(materialized='incremental') }}
             select id, upper(name) as name, price * {{ var('rate', 1) }} as price, day from {{ ref('base') }}
             {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
        ),
        ("tests/fixtures/two.csv", "id,name\n1,x\n2,\n"),
        ("models/tests.yml", &format!("unit_tests:{unit_tests}")),
    ])
}

#[test]
fn fixtures_take_their_types_from_inputs_that_were_never_built() {
    let project = shop(
        r#"
  - name: dict
    model: m
    overrides: {vars: {rate: 2}, macros: {is_incremental: false}}
    given: [{input: ref('base'), rows: [{id: 1, name: "o'x", price: 1.25, day: 2024-02-03}, {ID: 2}]}]
    expect: {rows: [{id: 2, name: null, price: null, day: null}, {id: 1, name: "O'X", price: 2.5, day: 2024-02-03}]}
  - name: csv
    model: m
    overrides: {macros: {is_incremental: true}}
    given: [{input: ref('base'), format: csv, fixture: two}, {input: this, rows: [{id: 1}]}]
    expect: {format: csv, rows: "id,name\n2,\n"}
  - name: sql
    model: base
    given: [{input: ref('s'), format: sql, rows: select 7 as id}]
    expect: {format: sql, rows: select 7.0 as id}
  - name: nothing
    model: m
    overrides: {macros: {is_incremental: false}}
    given: [{input: ref('base'), rows: []}]
    expect: {rows: []}
"#,
    );
    project.ok(&["test"]);
    assert_eq!(
        project.statuses(),
        "csv pass, dict pass, nothing pass, sql pass"
    );
    assert!(!project.root().join("lake").exists());
}

#[test]
fn a_difference_is_shown_and_keeps_the_model_from_being_built() {
    let project = shop(
        "
  - name: wrong
    model: m
    overrides: {macros: {is_incremental: false}}
    given: [{input: ref('base'), rows: [{id: 1, name: a}, {id: 1, name: a}, {id: 2}]}]
    expect: {rows: [{id: 1, name: A}, {id: 2, name: 'NULL'}]}
",
    );
    project.run(&["build"]).exits(1).says(&[
        "wrong failed",
        "1 missing (-), 2 unexpected (+)\n    id | name\n  + 1  | 'A'\n  - 2  | 'NULL'\n  + 2  | NULL\n",
    ]);
    assert_eq!(
        project.statuses(),
        "base success, m skipped, s success, wrong fail"
    );
}

#[test]
fn a_test_never_falls_back_on_real_rows() {
    let project = shop(
        "
  - {name: no_input, model: base, given: [], expect: {rows: []}}
  - {name: no_this, model: m, overrides: {macros: {is_incremental: true}}, given: [{input: ref('base'), rows: []}], expect: {rows: []}}
  - {name: typo, model: base, given: [{input: ref('s'), rows: [{prize: 1}]}], expect: {rows: []}}
",
    );
    project.ok(&["build", "--exclude-resource-type", "unit_test"]);
    (project.run(&["test"]).exits(1)).says(&["ref('s')", "input: this", "`prize` is not one of"]);
    assert_eq!(
        project.statuses(),
        "no_input error, no_this error, typo error"
    );
}
