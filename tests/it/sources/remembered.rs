//! Tables that outlast their files keep those files' types, and follow their new columns.

use serde_json::json;

use crate::support::TestProject;

/// A project whose model `m` merges `query` by `id`, under `on_schema_change`.
pub(super) fn merging(query: &str, on_schema_change: &str) -> TestProject {
    let model = format!(
        "{{{{ config(materialized='incremental', unique_key='id', on_schema_change='{on_schema_change}') }}}} {query}"
    );
    TestProject::new(&[("models/m.sql", &model)])
}

/// Puts each delivery in the place of the last, and runs the project. None may cause a warning.
#[track_caller]
pub(super) fn deliver(project: &TestProject, path: &str, deliveries: &[&str]) {
    for text in deliveries {
        project.write(path, text);
        project.ok(&["build", "--warn-error"]);
    }
}

#[test]
fn text_stays_text_through_views_and_ephemeral_models_until_a_full_refresh() {
    let project = merging("select id, upper(code) as sku from {{ ref('e') }}", "fail");
    project.write("models/v.sql", "select id, sku as code from 'p.csv'");
    project.write(
        "models/e.sql",
        "{{ config(materialized='ephemeral') }} select id, code::varchar as code from {{ ref('v') }}",
    );
    deliver(
        &project,
        "p.csv",
        &["id,sku\n1,a1\n", "id,sku\n2,1.10\n3,12e3\n"],
    );
    let skus = "select sku from m order by id";
    assert_eq!(project.rows(skus), json!([["A1"], ["1.10"], ["12E3"]]));
    project.ok(&["run", "--full-refresh"]);
    assert_eq!(project.rows(skus), json!([["1.1"], ["12000.0"]]));
}

#[test]
fn a_view_and_its_tests_pass_with_the_types_that_its_reader_remembers() {
    let project = merging("select * from {{ ref('v') }}", "fail");
    project.write(
        "models/v.sql",
        "select id, upper(sku) as sku, day from 'p.csv'",
    );
    project.write(
        "models/v.yml",
        "models: [{name: v, columns: [{name: id, data_tests: [not_null]}]}]",
    );
    deliver(
        &project,
        "p.csv",
        &[
            "id,sku,day\n1,a1,25/03/2024\n",
            "id,sku,day\n2,1.10,01/02/2024\n",
        ],
    );
    assert_eq!(
        project.rows("from m where id = 2"),
        json!([[2, "1.10", "2024-02-01"]])
    );
}

#[test]
fn a_first_delivery_of_no_rows_leaves_every_column_untyped() {
    let query = "from 'p.csv' {% if is_incremental() %} where id > (select coalesce(max(id), 0) from {{ this }}) {% endif %}";
    let project = merging(query, "fail");
    project.write(
        "models/total.sql",
        "{{ config(materialized='table') }} select sum(n) * 2 as n from {{ ref('m') }}",
    );
    deliver(
        &project,
        "p.csv",
        &["id,n\n", "id,n\n9,1\n", "id,n\n100,2\n", "id,n\n"],
    );
    assert_eq!(
        project.rows("from m order by id"),
        json!([[9, 1], [100, 2]])
    );
    assert_eq!(project.rows("select n::int from total"), json!([[6]]));
    project.write("p.csv", "");
    project.run(&["run"]).exits(1).says(&["holds no data"]);
}

#[test]
fn every_kind_of_lasting_table_remembers() {
    let select = "select * from 'p.csv'";
    let model =
        |config: &str| format!("{{{{ config(materialized='incremental', {config}) }}}} {select}");
    let batches = "incremental_strategy='microbatch', event_time='day', batch_size='year', begin='2024-01-01', lookback=99";
    let snapshot = format!(
        "{{% snapshot s %}}{{{{ config(unique_key='id', strategy='check', check_cols='all') }}}} {select} {{% endsnapshot %}}"
    );
    let project = TestProject::new(&[
        (
            "models/appended.sql",
            &model("incremental_strategy='append'"),
        ),
        ("models/followed.sql", &model("incremental_strategy='auto'")),
        ("models/batched.sql", &model(batches)),
        ("snapshots/s.sql", &snapshot),
    ]);
    for row in ["1,25/03/2024,A1,", "2,01/02/2024,1.10,9"] {
        project.write("p.csv", format!("id,day,sku,rebate\n{row}\n"));
        project.ok(&["build"]);
    }
    for table in ["appended", "followed", "batched", "s"] {
        let rows = project.rows(&format!(
            "select day, sku, rebate from {table} where id = 2"
        ));
        assert_eq!(rows, json!([["2024-02-01", "1.10", 9]]), "{table}");
    }
}

#[test]
fn an_audit_reads_files_as_a_run_does() {
    let project = merging("select * from 'p.csv'", "ignore");
    deliver(
        &project,
        "p.csv",
        &["id,sku,rebate\n1,A1,\n", "id,sku,rebate\n1,1.10,\n"],
    );
    project.ok(&["audit"]);
    project.write("p.csv", "id,sku,rebate\n1,2.50,9\n");
    project.ok(&["audit", "--repair", "--allow-deletes"]);
    assert_eq!(project.rows("from m"), json!([[1, "2.50", 9]]));
}

#[test]
fn types_follow_a_path_that_a_var_chooses() {
    let project = merging(
        "select id, sku::varchar || '' as sku from '{{ var(\"file\") }}'",
        "fail",
    );
    for (id, (file, sku)) in [("d1.csv", "A1"), ("d2.csv", "1.10"), ("late.csv", "2.50")]
        .iter()
        .enumerate()
    {
        project.write(file, format!("id,sku\n{id},{sku}\n"));
        project.ok(&["run", "--vars", &format!("{{file: {file}}}")]);
    }
    assert_eq!(
        project.rows("select sku from m order by id"),
        json!([["A1"], ["1.10"], ["2.50"]])
    );
}

#[test]
fn a_table_that_remembers_nothing_lends_its_own_types() {
    let project = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='incremental') }} select 1::bigint as id, 'A1' as code, null::varchar as rebate",
    )]);
    project.ok(&["run"]);
    project.write(
        "models/m.sql",
        "{{ config(materialized='incremental', on_schema_change='fail') }} select id, sku as code, rebate from 'p.csv'",
    );
    project.write("p.csv", "id,sku,rebate\n2,1.10,9\n");
    project.ok(&["run"]);
    assert_eq!(
        project.rows("from m order by id"),
        json!([[1, "A1", null], [2, "1.10", 9]])
    );
}

#[test]
fn numbers_keep_their_type_where_it_holds_them() {
    let project = merging("select * from 'p.csv'", "fail");
    let deliveries = [
        "id,price,n,ok\n1,1.5,5,true\n",
        "id,price,n,ok\n2,2,6.0,no\n",
        "id,price,n,ok\n3,,,\n",
    ];
    deliver(&project, "p.csv", &deliveries);
    assert_eq!(
        project.rows("from m order by id"),
        json!([[1, 1.5, 5, true], [2, 2.0, 6, false], [3, null, null, null]])
    );
}

#[test]
fn one_odd_value_does_not_make_a_maximum_compare_text() {
    let project = merging(
        "select id, max(n) as top from 'p.csv' group by id",
        "ignore",
    );
    deliver(&project, "p.csv", &["id,n\n1,5\n"]);
    project.write("p.csv", "id,n\n1,9\n1,100\n1,0-5\n");
    let words = [
        "p.csv",
        "line 4",
        "'0-5'",
        "`n`",
        "bigint",
        "--full-refresh",
    ];
    project.run(&["run"]).exits(1).says(&words);
    assert_eq!(project.rows("from m"), json!([[1, 5]]));
}

#[test]
fn a_column_widens_for_a_model_that_casts_it_or_syncs() {
    let cast = merging("select id, try_cast(n as double) as n from 'p.csv'", "fail");
    deliver(&cast, "p.csv", &["id,n\n1,5\n", "id,n\n2,5.5\n"]);
    cast.write("p.csv", "id,n\n3,n/a\n");
    cast.ok(&["run"]).says(&["line 2", "'n/a'", "varchar"]);
    assert_eq!(
        cast.rows("select n from m order by id"),
        json!([[5.0], [5.5], [null]])
    );

    let synced = merging("select * from 'p.csv'", "sync_all_columns");
    deliver(
        &synced,
        "p.csv",
        &["id,n\n1,5\n", "id,n\n2,5.5\n", "id,n\n3,6\n"],
    );
    assert_eq!(
        synced.rows("select n from m order by id"),
        json!([[5.0], [5.5], [6.0]])
    );
}

#[test]
fn a_blank_column_takes_its_first_values_type_in_every_mode() {
    for mode in ["ignore", "fail", "append_new_columns", "sync_all_columns"] {
        let project = merging("select * from 'p.csv'", mode);
        let header = "id,rebate,day,note\n";
        let deliveries = [
            "1,,,\n",
            "2,,,\n",
            "3,9,2024-01-02,A1\n4,100,,\n",
            "5,,,1.10\n",
        ];
        for rows in deliveries {
            deliver(&project, "p.csv", &[&format!("{header}{rows}")]);
        }
        let rows = project.rows("select max(rebate), max(day) + 1, min(note), count(*) from m");
        assert_eq!(rows, json!([[100, "2024-01-03", "1.10", 5]]), "{mode}");
    }
}

#[test]
fn a_blank_column_stays_untyped_in_the_tables_that_read_it() {
    let project = merging("select id, rebate as off from {{ ref('t') }}", "fail");
    project.write(
        "models/t.sql",
        "{{ config(materialized='table') }} from 'p.csv'",
    );
    let deliveries = [
        "id,rebate\n1,\n",
        "id,rebate\n2,9\n3,100\n",
        "id,rebate\n4,\n",
    ];
    deliver(&project, "p.csv", &deliveries);
    assert_eq!(
        project.rows("select max(off), count(*) from m"),
        json!([[100, 4]])
    );
}

#[test]
fn a_blank_column_can_be_computed_with() {
    let query = "select id, rebate * 2 as twice, coalesce(rebate, 0) as off, upper(note) as note from 'p.csv'";
    let project = merging(query, "fail");
    deliver(
        &project,
        "p.csv",
        &["id,rebate,note\n1,,\n", "id,rebate,note\n2,1.25,a\n"],
    );
    assert_eq!(
        project.rows("from m order by id"),
        json!([[1, null, 0.0, null], [2, 2.5, 1.25, "A"]])
    );
}

#[test]
fn a_blank_column_does_not_make_text_of_a_union() {
    let project = merging("from 'p.csv' union all from 'q.csv'", "fail");
    project.write("q.csv", "id,rebate,note\n1,,\n");
    deliver(
        &project,
        "p.csv",
        &["id,rebate,note\n2,,\n", "id,rebate,note\n3,9,\n"],
    );
    deliver(&project, "q.csv", &["id,rebate,note\n4,100,A1\n"]);
    assert_eq!(
        project.rows("select max(rebate), max(note), count(*) from m"),
        json!([[100, "A1", 4]])
    );
}

#[test]
fn a_null_that_the_model_has_typed_is_no_untyped_column() {
    let project = merging("select id, null::varchar as note from 'p.csv'", "fail");
    deliver(&project, "p.csv", &["id,blank\n1,\n"]);
    project.write(
        "models/m.sql",
        "{{ config(materialized='incremental', on_schema_change='fail') }} select id, 5 as note from 'p.csv'",
    );
    project.run(&["run"]).exits(1).says(&["retyped: note"]);
}

#[test]
fn a_first_value_beyond_the_sample_still_types_its_column() {
    let project = merging("select * from read_csv('p.csv', sample_size=2)", "fail");
    deliver(&project, "p.csv", &["id,rebate\n1,\n2,\n3,\n4,9\n5,100\n"]);
    assert_eq!(
        project.rows("select max(rebate), count(*) from m"),
        json!([[100, 5]])
    );
}

#[test]
fn json_keeps_its_types_at_every_depth() {
    let project = merging("select * from 'p.jsonl'", "fail");
    let deliveries = [
        r#"{"id": 1, "code": "A1", "n": 1, "off": null, "tags": [], "at": {"x": 1.5, "zip": null}}"#,
        r#"{"id": 2, "code": 1.10, "n": "2", "off": 9, "tags": [3], "at": {"x": 2, "zip": 7}}"#,
        r#"{"id": 3, "code": "2024-01-02T03:04", "n": null, "off": null, "tags": [], "at": null}"#,
    ];
    deliver(&project, "p.jsonl", &deliveries);
    assert_eq!(
        project.rows("from m order by id"),
        json!([
            [1, "A1", 1, null, [], {"x": 1.5, "zip": null}],
            [2, "1.10", 2, 9, [3], {"x": 2.0, "zip": 7}],
            [3, "2024-01-02T03:04", null, null, [], null],
        ])
    );
}

#[test]
fn hive_folders_keep_their_types() {
    let project = merging("select * from 'in/*/*/*.csv'", "fail");
    deliver(&project, "in/month=12/shop=A1/a.csv", &["id\n1\n"]);
    std::fs::remove_dir_all(project.root().join("in")).unwrap();
    deliver(&project, "in/month=01/shop=7/a.csv", &["id\n2\n"]);
    assert_eq!(
        project.rows("from m order by id"),
        json!([[1, 12, "A1"], [2, 1, "7"]])
    );
}

#[test]
fn a_column_of_later_files_reaches_on_schema_change() {
    for format in ["parquet", "csv"] {
        let landed = |mode: &str| {
            let project = merging("select * from {{ ref('v') }}", mode);
            project.write("models/v.sql", format!("from 'in/*.{format}'"));
            project.land(&format!("in/1.{format}"), "select 1 as id");
            project.ok(&["run"]);
            project.land(
                &format!("in/2.{format}"),
                "select 2 as id, 'SAVE' as coupon",
            );
            project
        };
        landed("ignore")
            .ok(&["run"])
            .says(&["new columns are left out of the table: coupon"]);
        landed("fail")
            .run(&["run"])
            .exits(1)
            .says(&["added: coupon"]);
        let project = landed("append_new_columns");
        for run in [&["run"][..], &["run", "--full-refresh"]] {
            project.ok(&[run, &["--warn-error"]].concat());
            assert_eq!(
                project.rows("from m order by id"),
                json!([[1, null], [2, "SAVE"]])
            );
        }
        // A column that files have always had must not turn to NULL unnoticed.
        project.land(&format!("in/3.{format}"), "select 3 as key");
        project
            .run(&["run"])
            .exits(1)
            .says(&[&format!("3.{format}"), "union_by_name"]);
    }
}

#[test]
fn a_new_column_is_found_in_a_file_whose_name_sorts_first() {
    let project = merging("select * from 'in/*.parquet'", "append_new_columns");
    project.land("in/b.parquet", "select 1 as id");
    project.ok(&["run"]);
    project.land("in/a.parquet", "select 2 as id, 0.5::double as rate");
    project.ok(&["run"]);
    assert_eq!(
        project.rows("from m order by id"),
        json!([[1, null], [2, 0.5]])
    );
}

#[test]
fn a_source_that_joins_the_model_takes_no_types_from_one_with_the_same_columns() {
    let config = "{{ config(materialized='incremental', incremental_strategy='auto') }}";
    for query in [
        "select max(b.amount) as top from 'sales.csv' a, 'refunds.csv' b",
        "select max(b.amount) as top from 'refunds.csv' b, 'sales.csv' a",
        "select max(b.amount * 1) as top from 'refunds.csv' b, {{ ref('v') }} a",
    ] {
        let project = TestProject::new(&[
            ("sales.csv", "id,amount\n1,none\n"),
            ("refunds.csv", "id,amount\n1,9\n2,100\n"),
            ("models/v.sql", "from 'sales.csv'"),
        ]);
        project.write("models/m.sql", format!("{config} from 'sales.csv'"));
        project.ok(&["run"]);
        project.write("models/m.sql", format!("{config} {query}"));
        for _ in 0..2 {
            project.ok(&["run"]);
            assert_eq!(project.rows("from m"), json!([[100]]), "{query}");
        }
    }
}
