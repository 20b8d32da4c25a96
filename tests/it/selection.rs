//! Choosing nodes, and the order in which they run.

use itertools::Itertools;

use crate::support::TestProject;

/// A project with a node of every kind.
pub fn shop() -> TestProject {
    TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nprofile: shop\nmodels: {shop: {marts: {+materialized: table, +tags: [mart]}}}",
        ),
        (
            "profiles.yml",
            "shop: {target: dev, outputs: {dev: {type: duckdb, path: shop.duckdb}}}",
        ),
        (
            "dbt_packages/kit/dbt_project.yml",
            "name: kit\nversion: '1.0'",
        ),
        ("dbt_packages/kit/models/rates.sql", "select 1 as id"),
        (
            "macros/m.sql",
            "{% macro cents(c) %}{{ scaled(c) }}{% endmacro %}\n{% macro scaled(c) %}{{ c }} * 100{% endmacro %}",
        ),
        ("seeds/codes.csv", "id\n1\n"),
        ("raw/people.csv", "id\n1\n"),
        (
            "models/stage/stg_a.sql",
            "select id from {{ ref('codes') }}",
        ),
        (
            "models/stage/stg_b.sql",
            "select id from {{ source('raw', 'people') }}",
        ),
        (
            "models/marts/orders.sql",
            "{{ config(tags='daily', meta={'owner': 'ann'}) }}\nselect id, {{ cents('id') }} as cents from {{ ref('stg_a') }} join {{ ref('kit', 'rates') }} using (id)",
        ),
        (
            "models/marts/dim_v1.sql",
            "select id from {{ ref('orders') }}",
        ),
        (
            "models/marts/dim.sql",
            "select id from {{ ref('orders') }} join {{ ref('stg_b') }} using (id)",
        ),
        ("models/report.sql", "select id from {{ ref('dim', v=1) }}"),
        (
            "models/old.sql",
            "{{ config(enabled=false) }} select 1 as id",
        ),
        (
            "snapshots/history.sql",
            "{% snapshot snap %}
{{ config(unique_key='id', strategy='check', check_cols='all') }}
from {{ ref('stg_b') }}
{% endsnapshot %}",
        ),
        ("analyses/look.sql", "from {{ ref('orders') }}"),
        (
            "tests/both.sql",
            "from {{ ref('stg_a') }} except from {{ ref('stg_b') }}",
        ),
        (
            "models/marts/schema.yml",
            r#"groups: [{name: finance, owner: {name: Ann}}]
sources:
  - name: raw
    config: {tags: [loaded], meta: {external_location: 'raw/{name}.csv'}}
    tables: [{name: people, columns: [{name: id, data_tests: [{not_null: {name: has_id}}]}]}]
models:
  - {name: old, columns: [{name: id, data_tests: [unique]}]}
  - name: orders
    config: {group: finance, access: public}
    columns:
      - name: id
        config: {tags: [key]}
        data_tests:
          - unique
          - relationships:
              name: known
              arguments: {to: "ref('stg_a')", field: id}
              config: {severity: warn}
  - {name: dim, latest_version: 2, versions: [{v: 1}, {v: 2}]}
unit_tests:
  - {name: copies, model: stg_a, given: [{input: "ref('codes')", rows: [{id: 3}]}], expect: {rows: [{id: 3}]}}
exposures:
  - {name: board, type: dashboard, owner: {name: Bo}, depends_on: ["ref('report')"]}
"#,
        ),
        (
            "selectors.yml",
            "selectors:
  - name: marts
    definition:
      union:
        - {method: tag, value: daily, children: true, children_depth: 1, indirect_selection: empty}
        - 'path:snapshots'
        - exclude: [{test_type: data}, 'version:old']
  - name: tables
    definition:
      intersection:
        - {method: selector, value: marts}
        - {method: config.materialized, value: table}
",
        ),
    ])
}

/// The names that `ls` prints for `arguments`, sorted.
#[track_caller]
fn names(project: &TestProject, arguments: &str) -> String {
    let command = ["ls", "--output", "name"].into_iter();
    let command: Vec<_> = command.chain(arguments.split(' ')).collect();
    project.ok(&command).stdout.lines().sorted().join(" ")
}

fn edit(project: &TestProject, path: &str, old: &str, new: &str) {
    let text = project.read(path);
    assert!(text.contains(old), "no `{old}` in {path}");
    project.write(path, text.replace(old, new));
}

/// The expected names are those that `dbt ls` prints for the same project.
#[test]
fn criteria_choose_what_dbt_chooses() {
    let project = shop();
    for (arguments, expected) in [
        ("-s orders", "known orders unique_orders_id"),
        (
            "-s +orders --resource-type model seed",
            "codes orders rates stg_a",
        ),
        (
            "-s 1+orders+1 --indirect-selection empty --resource-type model",
            "dim.v1 dim.v2 orders rates stg_a",
        ),
        (
            "-s @dim.v2 --resource-type model source",
            "dim.v2 orders rates raw.people stg_a stg_b",
        ),
        ("-s stg_a --indirect-selection cautious", "copies stg_a"),
        (
            "-s stg_a stg_b --indirect-selection cautious",
            "both copies stg_a stg_b",
        ),
        (
            "-s orders --indirect-selection buildable",
            "known orders unique_orders_id",
        ),
        (
            "-s stg_a --exclude test_type:singular test_type:unit",
            "known stg_a",
        ),
        (
            "-s stage.* --exclude-resource-type test",
            "copies stg_a stg_b",
        ),
        ("-s stg_? --indirect-selection empty", "stg_a stg_b"),
        (
            "-s shop.marts,tag:mart --indirect-selection empty",
            "dim.v1 dim.v2 orders",
        ),
        ("-s dim", "dim.v1 dim.v2"),
        ("-s dim_v1", "dim.v1"),
        (
            "-s tag:key tag:loaded --indirect-selection empty",
            "known raw.people unique_orders_id",
        ),
        ("-s source:raw.people+1", "both has_id raw.people stg_b"),
        ("-s models/stage --resource-type model", "stg_a stg_b"),
        (
            "-s path:models/marts/schema.yml --resource-type model",
            "dim.v1 dim.v2 orders",
        ),
        ("-s codes.csv file:history", "codes snap"),
        ("-s package:kit", "rates"),
        (
            "-s config.materialized:snapshot config.severity:WARN",
            "known snap",
        ),
        (
            "-s config.meta.owner:ann --indirect-selection empty",
            "orders",
        ),
        ("-s resource_type:analysis --resource-type all", "look"),
        (
            "-s test_name:unique unit_test:cop*",
            "copies unique_orders_id",
        ),
        ("-s 1+exposure:board", "board report"),
        (
            "-s group:finance,access:public --resource-type model",
            "orders",
        ),
        ("-s version:latest", "dim.v2"),
        ("--selector marts", "dim.v2 orders snap"),
        ("--selector tables", "dim.v2 orders"),
    ] {
        assert_eq!(names(&project, arguments), expected, "{arguments}");
    }
}

#[test]
fn each_listed_line_selects_its_node() {
    let project = shop();
    for line in project.ok(&["ls"]).stdout.lines() {
        let again = project.ok(&["ls", "-s", line, "--indirect-selection", "empty"]);
        assert_eq!(again.stdout.trim(), line);
    }
}

#[test]
fn a_default_selector_applies_when_nothing_is_named() {
    let project = shop();
    let default = "name: tables\n    default: \"{{ target.name == 'dev' }}\"";
    edit(&project, "selectors.yml", "name: tables", default);
    assert_eq!(names(&project, "--resource-type model"), "dim.v2 orders");
    assert_eq!(names(&project, "-s report"), "report");
}

#[test]
fn mistakes_in_a_selection_are_named() {
    let project = shop();
    (project.ok(&["ls", "-s", "ordres+"])).says(&["does not match", "did you mean `orders`"]);
    project.write("damaged/manifest.json", "{\"nodes\": ");
    for (arguments, words) in [
        ("-s tags:daily", "did you mean `tag`"),
        ("-s @orders+", "leave out the `+`"),
        ("-s test_type:fast", "generic, singular, unit"),
        ("--resource-type table", "model, snapshot, seed"),
        ("--selector mart", "did you mean `marts`"),
        ("-s state:modified", "pass --state"),
        ("-s state:modified --state absent", "absent/manifest.json"),
        ("-s state:modified --state damaged", "is damaged"),
    ] {
        let command: Vec<_> = ["ls"].into_iter().chain(arguments.split(' ')).collect();
        project.run(&command).exits(2).says(&[words]);
    }
    edit(&project, "selectors.yml", "value: marts", "value: tables");
    (project.run(&["ls", "--selector", "tables"]).exits(2))
        .says(&["selectors.yml:", "above this one"]);
}

#[test]
fn state_tells_what_changed() {
    let schema = "models/marts/schema.yml";
    let cases = [
        (
            "models/report.sql",
            "select id",
            "select id + 1",
            "body",
            "report",
        ),
        ("seeds/codes.csv", "1", "2", "body", "codes"),
        (
            "snapshots/history.sql",
            "from",
            "select id from",
            "body",
            "snap",
        ),
        ("macros/m.sql", "100", "1000", "macros", "orders"),
        (
            "dbt_project.yml",
            "table",
            "view",
            "configs",
            "dim.v1 dim.v2 orders",
        ),
        (
            "dbt_project.yml",
            "+tags: [mart]",
            "+schema: gold",
            "relation",
            "dim.v1 dim.v2 orders",
        ),
        ("dbt_project.yml", "[mart]", "[other]", "configs", ""),
        (
            schema,
            "severity: warn",
            "severity: error",
            "configs",
            "known",
        ),
        (schema, "raw/{name}", "new/{name}", "configs", "raw.people"),
        (
            schema,
            "expect: {rows: [{id: 3}]}",
            "expect: {rows: []}",
            "",
            "copies",
        ),
        (
            schema,
            "access: public",
            "access: public, event_time: at",
            "configs",
            "orders",
        ),
    ];
    let project = shop();
    project.ok(&["parse", "--target-path", "before"]);
    let changed = |value: &str| {
        names(
            &project,
            &format!("-s state:{value} --state before --indirect-selection empty"),
        )
    };
    assert_eq!(changed("modified"), "");
    for (path, old, new, aspect, expected) in cases {
        let original = project.read(path);
        edit(&project, path, old, new);
        assert_eq!(changed("modified"), expected, "{new}");
        if !aspect.is_empty() {
            assert_eq!(changed(&format!("modified.{aspect}")), expected, "{new}");
        }
        project.write(path, original);
    }
    project.write("models/extra.sql", "select 1 as id");
    assert_eq!([changed("new"), changed("modified")], ["extra", "extra"]);
}

#[test]
fn results_and_freshness_of_an_earlier_run_select() {
    let project = shop();
    edit(
        &project,
        "models/marts/dim_v1.sql",
        "select id",
        "select nope",
    );
    project.run(&["build", "--target-path", "before"]).exits(1);
    assert_eq!(names(&project, "-s result:error --state before"), "dim.v1");
    assert_eq!(
        names(
            &project,
            "-s result:skipped --state before --resource-type model"
        ),
        "report"
    );

    let checked = |time: &str| {
        format!(
            r#"{{"results": [{{"unique_id": "source.shop.raw.people", "max_loaded_at": "{time}"}}]}}"#
        )
    };
    project.write("before/sources.json", checked("2024-01-01T12:00:00+00:00"));
    for (time, expected) in [
        ("2024-01-01T13:00:00+02:00", ""),
        ("2024-01-01T13:00:00Z", "has_id raw.people"),
    ] {
        project.write("target/sources.json", checked(time));
        assert_eq!(
            names(&project, "-s source_status:fresher --state before"),
            expected
        );
    }
}

#[test]
fn a_test_of_two_nodes_stops_only_what_reads_both() {
    let project = shop();
    project.write("raw/people.csv", "id\n2\n");
    project.run(&["build"]).exits(1);
    let expected = "both fail, codes success, copies pass, dim skipped, dim success, has_id pass, known pass, \
        orders success, rates success, report success, snap success, stg_a success, stg_b success, unique_orders_id pass";
    assert_eq!(project.statuses().replace("board no-op, ", ""), expected);
}

#[test]
fn a_seed_is_loaded_before_the_source_that_names_its_table() {
    let project = TestProject::new(&[
        ("seeds/codes.csv", "id\n1\n"),
        (
            "models/s.yml",
            "sources: [{name: raw, schema: main, tables: [{name: codes}]}]",
        ),
        (
            "models/a.sql",
            "{{ config(materialized='table') }} from {{ source('raw', 'codes') }}",
        ),
    ]);
    project.ok(&["build", "--threads", "1"]);
    assert_eq!(project.statuses(), "a success, codes success");
}
