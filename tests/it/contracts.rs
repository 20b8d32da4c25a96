//! Enforced contracts.

use serde_json::json;

use crate::support::TestProject;

fn properties(constraints: &str) -> String {
    format!(
        "
models:
  - name: m
    config: {{contract: {{enforced: true}}, on_schema_change: fail}}
    constraints: [{constraints}]
    columns:
      - {{name: id, data_type: int, constraints: [{{type: primary_key}}]}}
      - {{name: kind, data_type: string}}
"
    )
}

#[test]
fn columns_must_match_and_take_the_contracts_order() {
    let project = TestProject::new(&[("models/m.yml", &properties(""))]);
    for materialized in ["view", "table"] {
        let model = |sql| format!("{{{{ config(materialized='{materialized}') }}}} {sql}");
        project.write(
            "models/m.sql",
            model("select 1::bigint as id, true as extra"),
        );
        project.run(&["run"]).exits(1).says(&[
            "`id` is bigint in the model and integer in the contract",
            "`kind` is in the contract",
            "`extra` (boolean) is not",
        ]);
        project.write("models/m.sql", model("select 'a' as kind, 1::int as id"));
        project.ok(&["run"]);
    }
    assert_eq!(project.rows("from m"), json!([[1, "a"]]));
}

#[test]
fn a_violated_constraint_commits_nothing() {
    let constraints =
        "{type: check, name: short, expression: length(kind) = 1}, {type: unique, columns: [kind]},
        {type: foreign_key, columns: [id], to: \"ref('ids')\", to_columns: [id]}";
    let project = TestProject::new(&[
        ("models/m.yml", &properties(constraints)),
        ("models/ids.sql", "from (values (1), (2), (3), (4)) t(id)"),
        (
            "models/m.sql",
            "{{ config(materialized='incremental') }} select id::int as id, kind::text as kind from (values ({{ var('row') }})) t(id, kind)",
        ),
    ]);
    let add = |row: &str| project.run(&["run", "--vars", &json!({"row": row}).to_string()]);
    for row in ["1, 'a'", "2, null", "3, null"] {
        add(row).exits(0);
    }
    for (row, words) in [
        ("1, 'b'", ["primary_key (id)", "id = 1"]),
        ("null, 'b'", ["primary_key (id)", "holds NULL"]),
        ("4, 'a'", ["unique (kind)", "same key"]),
        ("4, 'bb'", ["short", "bb"]),
        ("5, 'b'", ["foreign_key (id)", "id = 5"]),
    ] {
        add(row).exits(1).says(&words);
    }
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
    project.write(
        "models/m.yml",
        properties("{type: custom, expression: default 1}"),
    );
    add("4, 'b'").exits(1).says(&["custom", "not supported"]);
}

#[test]
fn an_external_model_is_held_to_its_constraints_too() {
    let project = TestProject::new(&[
        ("models/m.yml", &properties("")),
        (
            "models/m.sql",
            "{{ config(materialized='external') }} select id::int as id, 'a' as kind from (values (1), ({{ var('id') }})) t(id)",
        ),
    ]);
    (project.run(&["run", "--vars", "id: 1"]).exits(1)).says(&["primary_key (id)"]);
    assert!(!project.root().join("m.parquet").exists());
    project.ok(&["run", "--vars", "id: 2"]);
    assert!(project.root().join("m.parquet").exists());
}
