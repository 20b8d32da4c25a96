//! Templates that need a project and a lake. The language is tested in `src/template`.

use accrete::{Invocation, Project, ProjectOptions};
use serde_json::json;

use crate::support::TestProject;

const TABLE: &str = "{{ config(materialized='table') }}";

#[test]
fn results_hold_pythons_values() {
    let project = TestProject::new(&[(
        "macros/show.sql",
        r#"{% macro show() %}
        {% set t = run_query("select 1 as id, 2.50 as price, 0.1::double as share, date '2024-01-02' as day,
            timestamp '2024-01-02 03:04:05.5' as at_, true as ok, null as nothing, [1, 2] as parts
            union all select 2, 1.25, 4, null, null, false, null, [3] order by id") %}
        {% set row = t.rows[0] %}
        {{ print(row | join('|')) }}
        {{ print([t | length, t.column_names[:2], t.columns['price'].values(), t.columns[0] | sum]) }}
        {{ print([row.price * 2, row['price'] / 3, t[1].share, row.day.year, dict(t.select('id')[1])]) }}
        {% do t.select(['id', 'ok']).order_by('id', reverse=true).print_table() %}
        {% call statement('count', fetch_result=true) %}select 7{% endcall %}
        {{ print(load_result('count')['data']) }}
        {% endmacro %}"#,
    )]);
    let ran = project.ok(&["run-operation", "show"]);
    let printed = ran.stdout + &ran.stderr;
    for line in [
        "1|2.50|0.1|2024-01-02|2024-01-02 03:04:05.500000|True|None|[1, 2]",
        "[2, ('id', 'price'), (Decimal('2.50'), Decimal('1.25')), 3]",
        "[Decimal('5.00'), Decimal('0.8333333333333333333333333333'), Decimal('4.0'), 2024, {'id': 2}]",
        "|  2 | False |",
        "[(7,)]",
    ] {
        assert!(printed.contains(line), "no `{line}` in:\n{printed}");
    }
}

#[test]
fn the_adapter_sees_and_changes_the_lake() {
    let probe = "{% set columns = adapter.get_columns_in_relation(ref('base')) %}
        {% set found = load_relation(ref('base')) %}
        select '{% for c in columns %}{{ c.name }} {{ c.dtype }} {{ c.is_string() }};{% endfor %}' as described,
          {{ found.is_table }} as is_table, {{ load_relation(this) is none }} as is_new,
          {{ adapter.get_missing_columns(ref('base'), this) | length }} as missing,
          {{ adapter.check_schema_exists(database, 'nowhere') }} as has_schema,
          '{{ get_columns_in_query('select 1 as a, 2 as b') | join }}' as names";
    let project = TestProject::new(&[
        (
            "models/base.sql",
            &format!("{TABLE} select 1 as id, 'x' as note"),
        ),
        ("models/probe.sql", &format!("{TABLE}{probe}")),
        (
            "macros/clear.sql",
            "{% macro clear() %}{% do adapter.drop_relation(ref('probe')) %}{% endmacro %}",
        ),
    ]);
    let row = |is_new| {
        json!([[
            "id INTEGER False;note VARCHAR True;",
            true,
            is_new,
            2,
            false,
            "ab"
        ]])
    };
    project.ok(&["run"]);
    assert_eq!(project.rows("select * from probe"), row(true));
    project.ok(&["run"]);
    assert_eq!(project.rows("select * from probe"), row(false));
    project.ok(&["run-operation", "clear"]);
    project.run(&["query", "select * from probe"]).exits(1);
}

/// Each view's template queries the view before it, which is rendered again to be read.
fn chain_of_views() -> TestProject {
    let project = TestProject::new(&[("models/v0.sql", "select 0 as n")]);
    for number in 1..=5 {
        let text = "{% set rows = run_query('select n from ' ~ ref('BEFORE')) %}
            select {{ rows[0].n + 1 if execute }} as n";
        let text = text.replace("BEFORE", &format!("v{}", number - 1));
        project.write(&format!("models/v{number}.sql"), text);
    }
    project
}

#[test]
fn a_view_can_query_whenever_it_is_read() {
    let project = chain_of_views();
    project.ok(&["run"]);
    assert_eq!(project.rows("select n from v5"), json!([[5]]));

    let text =
        "{% do load_relation(this) %} select {{ get_columns_in_relation(this) | length }} as n";
    project.write("models/v0.sql", text);
    project.ok(&["run", "-s", "v0"]);
    assert_eq!(project.rows("select n from v0"), json!([[0]]));

    project.write(
        "models/v0.sql",
        "{% do run_query('select * from ' ~ this) %} select 0 as n",
    );
    project
        .run(&["run"])
        .exits(1)
        .says(&["models/v0.sql", "queries the view itself"]);
}

#[tokio::test(flavor = "current_thread")]
async fn templates_query_on_a_runtime_with_one_thread() {
    let files = chain_of_views();
    let project = Project::load(&ProjectOptions::new(files.root())).unwrap();
    let results = project.run(&Invocation::default()).await.unwrap();
    assert!(results.is_success());
}

#[test]
fn reading_a_view_does_not_repeat_its_writes() {
    let project = TestProject::new(&[
        ("models/visits.sql", &format!("{TABLE} select 0 as n")),
        (
            "models/v.sql",
            "{% do run_query('-- count\ninsert into ' ~ ref('visits') ~ ' values (1)') %} select 1 as id",
        ),
    ]);
    project.ok(&["run"]);
    project.rows("select * from v");
    assert_eq!(project.rows("select count(*) from visits"), json!([[2]]));
}

#[test]
fn a_query_within_a_batch_sees_the_batch() {
    let project = TestProject::new(&[
        (
            "models/events.sql",
            "{{ config(materialized='table', event_time='at_') }}
             select timestamp '2024-01-01 10:00:00' as at_ union all select timestamp '2024-01-02 10:00:00'",
        ),
        (
            "models/daily.sql",
            "{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='at_', batch_size='day', begin='2024-01-01') }}
             select at_, {{ run_query('select count(*) from ' ~ ref('events'))[0][0] }} as seen from {{ ref('events') }}",
        ),
    ]);
    project.ok(&[
        "run",
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-03",
    ]);
    assert_eq!(project.rows("select seen from daily"), json!([[1], [1]]));
}

#[test]
fn templates_see_their_node_and_the_graph() {
    let text = "{{ config(materialized='table', meta={'owner': 'me'}, full_refresh=true) }}
        {% set tagged = graph.nodes.values() | selectattr('tags') | map(attribute='name') | join %}
        select '{{ model.unique_id }} {{ model.config.materialized }} {{ config.meta_get('owner') }} {{ tagged }}' as a,
          '{{ flags.WHICH }} {{ should_full_refresh() }} {{ selected_resources | join }}' as b";
    let project = TestProject::new(&[
        ("models/m.sql", text),
        (
            "models/other.sql",
            "{{ config(tags=['x']) }} select 1 as id",
        ),
    ]);
    project.ok(&["run", "-s", "m"]);
    assert_eq!(
        project.rows("select * from m"),
        json!([["model.shop.m table me other", "run True model.shop.m"]])
    );
}

#[test]
fn relations_print_as_the_project_quotes_them() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nquoting: {schema: false, identifier: false}",
        ),
        ("models/a-b.sql", "select 1 as id"),
        (
            "models/m.sql",
            "select '{{ this.include(database=false) }}_tmp {{ ref('a-b') }}' as names from {{ ref('a-b') }}",
        ),
    ]);
    project.ok(&["run"]);
    let expected = json!([[r#"main.m_tmp "shop".main."a-b""#]]);
    assert_eq!(project.rows("select * from m"), expected);
}

#[test]
fn naming_macros_can_call_the_built_in_ones() {
    let project = TestProject::new(&[
        ("models/m.sql", "{{ config(materialized='table', schema='gold') }} select 1 as id"),
        (
            "macros/names.sql",
            "{% macro generate_schema_name(custom, node) %}{{ generate_schema_name_for_env(custom, node) }}{% endmacro %}
             {% macro duckdb__generate_alias_name(custom, node) %}{{ node.config.materialized }}_{{ dbt.default__generate_alias_name(custom, node) }}{% endmacro %}",
        ),
    ]);
    project.ok(&["run"]);
    assert!(project.has_table("main/table_m"));
}

#[test]
fn a_mistake_in_a_macro_fails_only_its_callers() {
    let project = TestProject::new(&[
        (
            "macros/m.sql",
            "{% macro cents(column) %}\n{{ colunm.upper() }}{% endmacro %}\n{% macro unused() %}{% if %}{% endmacro %}",
        ),
        ("models/bad.sql", "select\n{{ cents('a') }}"),
        ("models/good.sql", "select 1 as id"),
    ]);
    project.run(&["run"]).exits(1).says(&[
        "macros/m.sql:2",
        "did you mean `column`",
        "{{ colunm.upper() }}",
        "called from models/bad.sql:2",
    ]);
    assert_eq!(project.statuses(), "bad error, good success");
}
