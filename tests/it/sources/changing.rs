//! Deliveries that lack a column, outgrow its type, or bring its first value.

use serde_json::json;

use super::remembered::{deliver, merging};
use crate::support::TestProject;

#[test]
fn a_key_that_the_model_names_is_null_when_no_file_has_it() {
    let columns = "id, Coupon, n * 2 as n, loc.zip as zip";
    for (model, view) in [(columns, "*"), ("*", columns)] {
        let project = merging(&format!("select {model} from {{{{ ref('v') }}}}"), "fail");
        project.write("models/v.sql", format!("select {view} from 'p.jsonl'"));
        let deliveries = [
            r#"{"id": 1, "coupon": "X", "n": 1, "loc": {"zip": 7, "x": 1}}"#,
            r#"{"id": 2, "loc": {"x": 1}}"#,
            r#"{"id": 3}"#,
            r#"{"id": 4, "coupon": 1.10}"#,
        ];
        deliver(&project, "p.jsonl", &deliveries);
        assert_eq!(
            project.rows("from m order by id"),
            json!([
                [1, "X", 2, 7],
                [2, null, null, null],
                [3, null, null, null],
                [4, "1.10", null, null]
            ])
        );
        project.write("p.jsonl", r#"{"error": "rate limited"}"#);
        project.run(&["run"]).exits(1).says(&["not found"]);
        project.write("p.jsonl", r#"{"id": 5, "voucher": "Y"}"#);
        project
            .ok(&["run"])
            .says(&["`coupon`", "`voucher`", "renamed"]);
    }
}

#[test]
fn a_csv_may_lack_a_named_column_unless_it_looks_renamed() {
    for query in [
        "select id, coupon from 'p.csv'",
        "from read_csv('p.csv', types={'coupon': 'varchar'})",
    ] {
        let project = merging(query, "fail");
        deliver(&project, "p.csv", &["id,coupon\n1,X\n"]);
        project.write("p.csv", "id,voucher\n1,X\n");
        project.run(&["run"]).exits(1).says(&["coupon", "voucher"]);
        project.write("p.csv", "id\n2\n");
        project.ok(&["run"]).says(&["p.csv", "`coupon`", "NULL"]);
        assert_eq!(
            project.rows("from m order by id"),
            json!([[1, "X"], [2, null]])
        );
    }
}

#[test]
fn a_column_that_the_model_does_not_name_is_removed() {
    for (path, first, second) in [
        ("p.csv", "id,n,old\n1,1,1\n", "id\n2\n"),
        ("p.jsonl", r#"{"id": 1, "n": 1, "old": 1}"#, r#"{"id": 2}"#),
    ] {
        let landed = |mode: &str| {
            let project = merging(
                &format!("select * replace (n + 1 as n) from '{path}'"),
                mode,
            );
            deliver(&project, path, &[first]);
            project.write(path, second);
            project
        };
        landed("fail")
            .run(&["run"])
            .exits(1)
            .says(&["(removed: old)"]);
        let project = landed("sync_all_columns");
        project.ok(&["run"]);
        assert_eq!(
            project.rows("from m order by id"),
            json!([[1, 2], [2, null]])
        );
    }
}

fn snapshot(project: &TestProject, query: &str) {
    let config = "{{ config(unique_key='id', strategy='check', check_cols='all') }}";
    project.write(
        "snapshots/s.sql",
        format!("{{% snapshot s %}}{config} {query} {{% endsnapshot %}}"),
    );
}

#[test]
fn a_snapshot_widens_a_column_for_a_value_that_needs_it() {
    let project = TestProject::new(&[]);
    snapshot(&project, "from 'p.csv'");
    let deliveries = [
        "id,price,day\n1,8,2024-01-01\n2,5,2024-01-01\n",
        "id,price,day\n1,9,2024-01-01\n2,5,2024-01-01\n",
        "id,price,day\n1,9.5,2024-01-01 10:00:00\n2,5,2024-01-01\n",
        "id,price,day\n1,10,2024-01-01\n2,5,2024-01-01\n",
    ];
    deliver(&project, "p.csv", &deliveries);
    assert_eq!(
        project.rows("select id, price, hour(day), dbt_valid_to is null from s order by id, price"),
        json!([
            [1, 8.0, 0, false],
            [1, 9.0, 0, false],
            [1, 9.5, 10, false],
            [1, 10.0, 0, true],
            [2, 5.0, 0, true]
        ])
    );

    let project = TestProject::new(&[]);
    snapshot(&project, "from 'p.jsonl'");
    let deliveries = [
        r#"{"id": 1, "loc": {"x": [1]}}"#,
        r#"{"id": 1, "loc": {"x": [1.5]}}"#,
    ];
    deliver(&project, "p.jsonl", &deliveries);
    assert_eq!(
        project.rows("select loc.x[1] from s order by 1"),
        json!([[1.0], [1.5]])
    );
}

#[test]
fn a_snapshot_keeps_a_type_that_holds_the_new_values_or_alone_holds_the_old() {
    let project = TestProject::new(&[]);
    let run = |value: &str| {
        snapshot(&project, &format!("select 1 as id, {value} as n"));
        project.run(&["build"])
    };
    run("9007199254740993").exits(0);
    run("2::double").exits(0);
    run("2.5::double")
        .exits(1)
        .says(&["2.5", "also holds the stored values"]);
    assert_eq!(
        project.rows("select n from s order by n"),
        json!([[2], [9007199254740993_i64]])
    );
    run("2.5::decimal(20, 1)").exits(0);
    assert_eq!(
        project.rows("select n::varchar from s order by s.n"),
        json!([["2.0"], ["2.5"], ["9007199254740993.0"]])
    );
}

#[test]
fn sql_that_took_a_blank_column_for_text_fails_with_the_way_out() {
    for value in ["nullif(x, '')", "trim(x)"] {
        for stage in ["ephemeral", "view", "table"] {
            let project = merging("from {{ ref('v') }}", "fail");
            let reading = |options: &str| {
                let query = format!("select id, {value} as x from read_csv('p.csv'{options})");
                project.write(
                    "models/v.sql",
                    format!("{{{{ config(materialized='{stage}') }}}} {query}"),
                );
            };
            reading("");
            deliver(&project, "p.csv", &["id,x\n1,\n"]);
            project.write("p.csv", "id,x\n2,9\n");
            let words = match stage {
                "table" => ["`x`", "types="],
                _ => ["p.csv: line 2: '9'", "types={'x': 'varchar'}"],
            };
            project.run(&["run"]).exits(1).says(&words);
            reading(", types={'x': 'varchar'}");
            project.ok(&["run"]);
            assert_eq!(
                project.rows("from m order by id"),
                json!([[1, null], [2, "9"]])
            );
        }
    }
}
