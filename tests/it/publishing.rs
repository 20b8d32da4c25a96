//! `publish='after_tests'`.

use serde_json::json;

use crate::support::TestProject;

const ORDERS: &str = "{{ config(materialized='incremental', unique_key='id', publish='after_tests') }}
    select * from 'landing/*.csv' {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}";

#[test]
fn rows_that_fail_are_never_seen_and_are_selected_again() {
    let tests = "models: [{name: orders, columns: [{name: v, data_tests: [{not_null: {config: {store_failures: true}}}, {unique: {config: {severity: warn}}}]}]}]";
    let project = TestProject::new(&[
        ("models/orders.sql", ORDERS),
        (
            "models/after.sql",
            "{{ config(materialized='table') }} from {{ ref('orders') }}",
        ),
        ("models/tests.yml", tests),
        ("tests/small.sql", "from {{ ref('orders') }} where v > 100"),
        (
            "tests/copied.sql",
            "from {{ ref('orders') }} except from {{ ref('after') }}",
        ),
        ("landing/1.csv", "id,v\n1,1\n2,\n"),
    ]);
    project
        .run(&["build"])
        .exits(1)
        .says(&["not_null_orders_v", "not published"]);
    assert!(!project.has_table("main/orders"));
    project.write("landing/1.csv", "id,v\n1,1\n");
    project.ok(&["build"]);
    assert!(project.statuses().contains("not_null_orders_v pass"));

    // Whatever the command, and whether or not the tests are selected.
    for (rows, test, command) in [
        ("2,\n3,3", "not_null_orders_v", "build"),
        ("2,200", "small", "run"),
    ] {
        project.write("landing/2.csv", format!("id,v\n{rows}\n"));
        project.run(&[command]).exits(1).says(&[test]);
        assert!(project.statuses().contains("after skipped"));
        assert_eq!(project.rows("from orders"), json!([[1, 1]]));
        if command == "build" {
            assert_eq!(
                project.rows("select id from main_dbt_test__audit.not_null_orders_v"),
                json!([[2]])
            );
        }
    }
    project
        .run(&["audit", "--repair"])
        .exits(1)
        .prints(&["small", "not published"]);
    let data = project
        .lake_files()
        .into_iter()
        .filter(|(path, _)| path.parent().unwrap().ends_with("orders"));
    assert_eq!(data.count(), 1);
    project.write("landing/2.csv", "id,v\n2,1\n");
    project.ok(&["run"]).says(&["unique_orders_v"]);
    assert_eq!(
        project.rows("from orders order by 1"),
        json!([[1, 1], [2, 1]])
    );
}

#[test]
fn a_test_waits_for_the_other_table_that_it_reads() {
    let tests = "models: [{name: orders, columns: [{name: v, data_tests: [{relationships: {arguments: {to: ref('people'), field: id}}}]}]}]";
    let project = TestProject::new(&[
        ("models/orders.sql", ORDERS),
        (
            "models/people.sql",
            "{{ config(materialized='table') }} select 7 as id",
        ),
        ("models/tests.yml", tests),
        ("landing/1.csv", "id,v\n1,7\n"),
    ]);
    project.ok(&["build", "--threads", "1"]);
    project.write("landing/2.csv", "id,v\n2,8\n");
    project
        .run(&["build"])
        .exits(1)
        .says(&["relationships_orders"]);
    project.write("models/orders.sql", ORDERS.replace("after_tests", "later"));
    project
        .run(&["build"])
        .exits(1)
        .says(&["`publish`", "after_tests"]);
}

#[test]
fn each_commit_of_a_microbatch_model_is_tested() {
    let config = "materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2023-01-01', publish='after_tests'";
    let project = TestProject::new(&[
        (
            "models/m.sql",
            &format!("{{{{ config({config}) }}}} from 'landing/*.csv'"),
        ),
        ("tests/small.sql", "from {{ ref('m') }} where v > 100"),
        ("landing/1.csv", "day,v\n2023-05-01,1\n2024-05-01,200\n"),
    ]);
    project.run(&["run"]).exits(1).says(&["small"]);
    assert_eq!(project.rows("select v from m"), json!([[1]]));
}

#[test]
fn tests_that_would_wait_for_each_other_run_afterwards() {
    let entry = |name: &str, other: &str| {
        format!(
            "{{name: {name}, columns: [{{name: id, data_tests: [{{relationships: {{arguments: {{to: ref('{other}'), field: id}}}}}}]}}]}}"
        )
    };
    let tests = format!("models: [{}, {}]", entry("a", "b"), entry("b", "a"));
    let project = TestProject::new(&[
        ("models/a.sql", ORDERS),
        ("models/b.sql", ORDERS),
        ("models/tests.yml", &tests),
    ]);
    for id in 1..3 {
        project.write(&format!("landing/{id}.csv"), format!("id,v\n{id},0\n"));
        project.ok(&["build"]);
    }
    assert_eq!(
        project.rows("select count(*) from a join b using (id)"),
        json!([[2]])
    );
}
