//! JSON stays JSON from one model to the next, and is a string to other Delta readers.

use std::sync::Arc;

use accrete::datafusion::arrow::array::{ArrayRef, LargeStringArray, RecordBatch};
use accrete::datafusion::arrow::datatypes::DataType;
use accrete::datafusion::prelude::SessionContext;
use accrete::{Engine, Model};
use serde_json::{Value, json};

use crate::support::TestProject;

const ROWS: &str = "select {{ var('id', 1) }} as id, '[10,20]'::json as j, {'j': j, 't': '[1]'} as s, [j] as l, map {'k': [j]} as m";
const READ: &str = "select distinct j[1]::text, json_object('k', j)::text, s.j[0]::int, typeof(s.t), l[1][1]::int, m['k'][1][0]::int from";

#[test]
fn each_materialization_keeps_json() {
    for config in [
        "materialized='table'",
        "materialized='view'",
        "materialized='incremental'",
        "materialized='incremental', unique_key='id', incremental_strategy='merge', on_schema_change='fail'",
        "materialized='incremental', unique_key='j'",
        "materialized='materialized_view'",
        "materialized='external'",
        "materialized='external', format='json'",
    ] {
        let project = TestProject::new(&[
            (
                "models/stored.sql",
                &format!("{{{{ config({config}) }}}} {ROWS}"),
            ),
            (
                "snapshots/history.sql",
                "{% snapshot history %} {{ config(unique_key='id', strategy='check', check_cols='all') }} from {{ ref('stored') }} {% endsnapshot %}",
            ),
        ]);
        for id in ["id: 1", "id: 2"] {
            project.ok(&["build", "--vars", id]);
            for table in ["stored", "history"] {
                let expected = json!([["20", "{\"k\":[10,20]}", 10, "VARCHAR", 20, 10]]);
                assert_eq!(
                    project.rows(&format!("{READ} {table}")),
                    expected,
                    "{config}"
                );
            }
        }
    }
}

#[test]
fn the_log_calls_json_a_string() {
    let project = TestProject::new(&[(
        "models/t.sql",
        &format!("{{{{ config(materialized='table') }}}} {ROWS}"),
    )]);
    project.ok(&["run"]);
    let entry = project.read("lake/shop/main/t/_delta_log/00000000000000000000.json");
    let actions = entry
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let schema =
        actions.filter_map(|it| it["metaData"]["schemaString"].as_str().map(str::to_owned));
    let schema: Value = serde_json::from_str(&schema.collect::<String>()).unwrap();
    let fields = &schema["fields"];
    assert_eq!(fields[1]["type"], "string");
    assert_eq!(fields[1]["metadata"], json!({"accrete.json": "$"}));
    assert_eq!(
        fields[4]["metadata"],
        json!({"accrete.json": "$.value.element"})
    );

    project.write(
        "models/t.sql",
        "{{ config(materialized='table') }} select 1 as id, 'text' as j",
    );
    project.ok(&["run"]);
    assert_eq!(
        project.rows("select typeof(j) from t"),
        json!([["VARCHAR"]])
    );
}

#[test]
fn a_text_column_takes_json_without_a_schema_change() {
    for (mode, expected) in [
        ("fail", "VARCHAR"),
        ("ignore", "VARCHAR"),
        ("sync_all_columns", "JSON"),
    ] {
        let model = format!(
            "{{{{ config(materialized='incremental', on_schema_change='{mode}') }}}} select '[1]'::{{{{ var('type') }}}} as j, [j] as l"
        );
        let project = TestProject::new(&[("models/t.sql", &model)]);
        project.ok(&["run", "--vars", "type: text"]);
        project.ok(&["run", "--vars", "type: json"]);
        assert_eq!(project.result("t")["adapter_response"]["rows_inserted"], 1);
        let rows = project.rows("select typeof(j), typeof(l[1]), j::text from t");
        assert_eq!(
            rows,
            json!([[expected, expected, "[1]"], [expected, expected, "[1]"]])
        );
    }
}

#[test]
fn a_json_column_takes_only_text_that_is_json() {
    let model =
        "{{ config(materialized='incremental') }} select {{ var('j', \"'1'::json\") }} as j";
    let project = TestProject::new(&[("models/t.sql", model)]);
    project.ok(&["run"]);
    project.ok(&["run", "--vars", "j: \"'[2]'\""]);
    (project.run(&["run", "--vars", "j: \"'oops'\""]))
        .exits(1)
        .says(&["'oops'", "is JSON"]);
    assert_eq!(
        project.rows("select json_array(j)::text from t order by 1"),
        json!([["[1]"], ["[[2]]"]])
    );
}

#[test]
fn files_and_seeds_give_json() {
    let csv = "id,j\n1,\"[10, 20]\"\n2,\n";
    let project = TestProject::new(&[
        ("seeds/seeded.csv", csv),
        (
            "seeds/seeds.yml",
            "seeds: [{name: seeded, config: {column_types: {j: json}}}]",
        ),
        ("a.csv", csv),
        ("a.json", "{\"j\": [10, 20]}\n{\"j\": \"word\"}\n"),
        ("bad.csv", "j\n[1]\noops\n"),
    ]);
    project.ok(&["seed"]);
    for (from, last) in [
        ("seeded", "null"),
        ("read_csv('a.csv', types={'j': 'json'})", "null"),
        ("read_json('a.json', columns={'j': 'json'})", "\"word\""),
        ("'a.json'", "\"word\""),
    ] {
        let rows = project.rows(&format!(
            "select j[1]::int, json_array(j)::text from {from}"
        ));
        assert_eq!(
            rows,
            json!([[20, "[[10,20]]"], [null, format!("[{last}]")]]),
            "{from}"
        );
    }
    let bad = project.run(&["query", "from read_csv('bad.csv', types={'j': 'json'})"]);
    bad.exits(1).says(&["bad.csv", "line 3", "'oops'"]);
}

#[tokio::test]
async fn statements_see_json_and_callers_see_text() {
    let lake = tempfile::tempdir().unwrap();
    let engine = Engine::open(&lake).unwrap();
    let script = "create table t (j json, n int); insert into t values ('[1, 2]', 0); update t set n = j[1]::int; from t where n = 2";
    let rows = engine.execute(script).await.unwrap().rows;
    assert_eq!(
        (rows.num_rows(), rows.column(0).data_type()),
        (1, &DataType::Utf8View)
    );
    assert!(
        engine
            .execute("insert into t values ('oops', 0)")
            .await
            .is_err()
    );

    let large: ArrayRef = Arc::new(LargeStringArray::from(vec!["no json"]));
    let large = RecordBatch::try_from_iter([("j", large)]).unwrap();
    engine
        .register_batches("given", vec![large.clone()])
        .unwrap();
    let own = Model::new("own", move |_| {
        let rows = SessionContext::new().read_batch(large.clone());
        async move { Ok(rows?) }
    });
    engine.run(&own).await.unwrap();
    for table in ["given", "own"] {
        let columns = engine.connection().describe(&format!("from {table}")).await;
        assert_eq!(columns.unwrap()[0].sql_type, "VARCHAR");
    }
}

#[test]
fn extractions_that_share_a_pass_give_what_each_gives_alone() {
    let documents = r#"select * from (values (1, '{"a": {"b": [1, 2.50, "x\n"]}, "a": 0, "n": 7}'),
        (2, '{"a": null}'), (3, '[{"a": 1}]'), (4, null), (5, '{"n": "8"}'), (6, '{oops')) t(id, j)"#;
    let calls = [
        "j ->> '$.a.b[2]'",
        "(j -> 'a' -> 'b' -> -2)::text",
        "j -> 0 ->> 'a'",
        "(j ->> 'n')::int + 1",
        "json_exists(j -> 'a', 'b')",
        "json_array_length(j, '/a/b')",
        "json_type(j -> 'a')",
    ];
    let shared = format!(
        "select {} from {{{{ ref('d') }}}} where id < 6",
        calls.join(", ")
    );
    let project = TestProject::new(&[
        (
            "models/d.sql",
            &format!("{{{{ config(materialized='table') }}}} {documents}"),
        ),
        (
            "models/shared.sql",
            &format!("{{{{ config(materialized='table') }}}} {shared}"),
        ),
    ]);
    project.ok(&["run", "-s", "d"]);
    let plan = project
        .ok(&["explain", "--analyze", "-s", "shared", "--output", "json"])
        .stdout;
    assert!(plan.contains("json_extract_all"), "{plan}");
    // A CASE keeps each call to itself, and the malformed document from all of them.
    let alone = calls.map(|call| format!("case when id < 6 then {call} end"));
    let mut expected = project.rows(&format!("select {} from d order by id", alone.join(", ")));
    expected.as_array_mut().unwrap().pop();
    assert_eq!(
        expected[0],
        json!(["x\n", "2.5", null, 8, true, 3, "OBJECT"])
    );
    let together = format!(
        "select {} from d where id < 6 order by id",
        calls.join(", ")
    );
    assert_eq!(project.rows(&together), expected);
}
