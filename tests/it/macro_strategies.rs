//! Strategies that come from macros, and merges with clauses.

use serde_json::{Value, json};

use crate::support::TestProject;

const FIRST: &str = "(1, 'a', 1), (2, 'b', 1), (3, 'c', 1)";
const SECOND: &str = "(1, 'x', 2), (2, 'gone', 2), (4, 'd', 2), (5, 'gone', 2)";

fn project(config: &str, macros: &str) -> TestProject {
    let model = format!(
        "{{{{ config(materialized='incremental', {config}) }}}} from (values {{{{ var('rows') }}}}) v(id, v, n)"
    );
    TestProject::new(&[("models/m.sql", &model), ("macros/own.sql", macros)])
}

fn load(project: &TestProject, rows: &str) -> crate::support::Ran {
    project.run(&["run", "--vars", &json!({"rows": rows}).to_string()])
}

/// The rows after both loads, and the second's counts of those inserted, updated and deleted.
#[track_caller]
fn after_both(config: &str, macros: &str) -> (Value, [Value; 3]) {
    let project = project(config, macros);
    load(&project, FIRST).exits(0);
    load(&project, SECOND).exits(0);
    let figures = &project.result("m")["adapter_response"];
    let counts =
        ["rows_inserted", "rows_updated", "rows_deleted"].map(|name| figures[name].clone());
    let rows = project.rows("select id || v || n from m order by 1");
    (
        rows.as_array()
            .unwrap()
            .iter()
            .map(|row| row[0].clone())
            .collect(),
        counts,
    )
}

#[test]
fn a_macro_gets_dbts_arguments_and_its_statements_commit_as_one() {
    let own = "{% macro get_incremental_cdc_sql(arg_dict) %}
        {% set target, temp = arg_dict['target_relation'], arg_dict['temp_relation'] %}
        delete from {{ target }} where {{ arg_dict.unique_key }} in (select id from {{ temp }}) and {{ arg_dict.incremental_predicates[0] }};
        delete from {{ temp }} where v = '{{ config.get('tombstone') }}';
        {{ get_insert_into_sql(target, temp, arg_dict.dest_columns) }};
        {{ var('more', '') }}
      {% endmacro %}";
    let config = "incremental_strategy='cdc', unique_key='id', tombstone='gone', incremental_predicates=['n > 0']";
    let (rows, counts) = after_both(config, own);
    assert_eq!(rows, json!(["1x2", "3c1", "4d2"]));
    assert_eq!(counts, [2, 0, 2]);

    let project = project(config, own);
    load(&project, FIRST).exits(0);
    let vars = json!({"rows": SECOND, "more": "select nope"}).to_string();
    project
        .run(&["run", "--vars", &vars])
        .exits(1)
        .says(&["cdc strategy", "nope"]);
    load(&project, "(1.5, 'x', 2)")
        .exits(1)
        .says(&["\"id\"", "1.5"]);
    assert_eq!(
        project.rows("select count(*), max(n) from m"),
        json!([[3, 1]])
    );
}

#[test]
fn dbts_own_macros_are_there_to_call() {
    for (call, key, expected) in [
        (
            "get_incremental_merge_sql(a)",
            "'id'",
            json!(["1x2", "2gone2", "3c1", "4d2", "5gone2"]),
        ),
        (
            "get_incremental_delete_insert_sql(a)",
            "['id', 'n']",
            json!(["1a1", "1x2", "2b1", "2gone2", "3c1", "4d2", "5gone2"]),
        ),
        (
            "get_delete_insert_merge_sql(a.target_relation, a.temp_relation, a.unique_key, a.dest_columns, ['id > 1'])",
            "'id'",
            json!(["1a1", "1x2", "2gone2", "3c1", "4d2", "5gone2"]),
        ),
    ] {
        let own = format!(
            "{{% macro get_incremental_own_sql(a) %}}{{{{ return({call}) }}}}{{% endmacro %}}"
        );
        let config = format!("incremental_strategy='own', unique_key={key}");
        assert_eq!(after_both(&config, &own).0, expected, "{call}");
    }
}

#[test]
fn a_replaced_built_in_is_obeyed() {
    let own = "{% macro duckdb__get_merge_sql(target, source, unique_key, dest_columns, incremental_predicates) %}
        insert into {{ target }} select * from {{ source }} where id not in (select id from {{ target }}){% endmacro %}";
    let (rows, _) = after_both("incremental_strategy='merge', unique_key='id'", own);
    assert_eq!(rows, json!(["1a1", "2b1", "3c1", "4d2", "5gone2"]));
}

#[test]
fn merges_take_dbt_duckdbs_clauses() {
    let gone = "'condition': \"DBT_INTERNAL_SOURCE.v = 'gone'\"";
    let clauses = format!(
        "merge_clauses={{'when_matched': [{{'action': 'delete', {gone}}}, {{'action': 'update', 'mode': 'explicit', 'update': {{'include': ['n']}}}}],
          'when_not_matched': [{{'action': 'do_nothing', {gone}}}, {{'action': 'insert', 'mode': 'by_name'}},
                               {{'action': 'update', 'by': 'source', 'set_expressions': {{'n': '0'}}}}]}}"
    );
    for (config, expected, changed) in [
        (&*clauses, json!(["1a2", "3c0", "4d2"]), [1, 2, 1]),
        (
            "merge_insert_condition='id < 5', merge_update_set_expressions={'n': 'DBT_INTERNAL_DEST.n + DBT_INTERNAL_SOURCE.n'}",
            json!(["1x3", "2gone3", "3c1", "4d2"]),
            [1, 2, 0],
        ),
        (
            "merge_on_using_columns=['id', 'v']",
            json!(["1a1", "1x2", "2b1", "2gone2", "3c1", "4d2", "5gone2"]),
            [4, 0, 0],
        ),
    ] {
        let (rows, counts) = after_both(
            &format!("incremental_strategy='merge', unique_key='id', {config}"),
            "",
        );
        assert_eq!(rows, expected, "{config}");
        assert_eq!(counts, changed, "{config}");
    }
}

#[test]
fn a_merge_with_clauses_keeps_the_rules_for_keys() {
    let config =
        "incremental_strategy='merge', unique_key=['id', 'v'], merge_insert_condition='n > 0'";
    let project = project(config, "");
    load(&project, "(1, null::text, 1)").exits(0);
    load(&project, "(1, null::text, 2)").exits(0);
    load(&project, "(7, 'a', 1), (7, 'a', 2)")
        .exits(1)
        .says(&["id = 7"]);
    assert_eq!(project.rows("from m"), json!([[1, null, 2]]));
}

#[test]
fn a_mistake_in_a_clause_is_not_placed_in_the_query() {
    let config = "incremental_strategy='merge', unique_key='id', merge_insert_condition='nope > 0'";
    let project = project(config, "");
    load(&project, FIRST).exits(0);
    load(&project, SECOND)
        .exits(1)
        .says(&["in a merge clause", "nope > 0"]);
}

#[test]
fn mistakes_fail_the_first_run() {
    let merge = "incremental_strategy='merge', unique_key='id'";
    for (config, macros, words) in [
        (
            "incremental_strategy='marge'".to_owned(),
            "",
            "get_incremental_marge_sql",
        ),
        (
            format!("{merge}, merge_clauses={{'when_matched': [{{'action': 'insert'}}]}}"),
            "",
            "`action` cannot be `insert`",
        ),
        (
            format!(
                "{merge}, merge_update_columns=['v'], merge_clauses={{'when_matched': [{{'action': 'delete'}}]}}"
            ),
            "",
            "would override `merge_update_columns`",
        ),
        (
            "incremental_strategy='append', merge_insert_condition='n > 0'".to_owned(),
            "",
            "would ignore",
        ),
        (
            merge.to_owned(),
            "{% materialization incremental, default %}{% endmaterialization %}",
            "macros/own.sql",
        ),
    ] {
        load(&project(&config, macros), FIRST)
            .exits(1)
            .says(&[words]);
    }
}
