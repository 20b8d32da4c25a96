//! `--empty` and `--sample`.

use serde_json::{Value, json};

use crate::support::TestProject;

fn events() -> TestProject {
    TestProject::new(&[
        ("dbt_project.yml", "name: shop\nseeds: {+event_time: day}"),
        (
            "seeds/s.csv",
            "id,day\n1,2024-01-01\n2,2024-01-02\n3,2024-01-03\n",
        ),
        ("models/v.sql", "from {{ ref('s') }}"),
        (
            "models/t.sql",
            "{{ config(materialized='table') }} from {{ ref('v') }}",
        ),
        (
            "models/i.sql",
            "{{ config(materialized='incremental') }} select * from {{ ref('s') }}
             {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}",
        ),
    ])
}

fn counts(project: &TestProject) -> Value {
    project
        .rows("select (select count(*) from s), (select count(*) from t), (select count(*) from i)")
        [0]
    .clone()
}

#[test]
fn a_trial_fills_only_its_own_tables_and_an_ordinary_run_rebuilds_them() {
    let project = events();
    project.ok(&["build", "--empty"]);
    assert_eq!(counts(&project), json!([0, 0, 0]));
    let sample = [
        "build",
        "-f",
        "--sample",
        "{start: 2024-01-02, end: 2024-01-03}",
    ];
    project.ok(&sample);
    assert_eq!(counts(&project), json!([3, 1, 1]));
    project.ok(&["build"]);
    assert_eq!(counts(&project), json!([3, 3, 3]));
    project.ok(&sample);
    project.ok(&["build", "--empty", "-f"]);
    assert_eq!(counts(&project), json!([3, 3, 3]));
}

#[test]
fn a_trial_checks_models_and_stays_a_trial_when_retried() {
    let project = events();
    project.ok(&["build"]);
    let model = |column| {
        format!("{{{{ config(materialized='table') }}}} select {column} from {{{{ ref('s') }}}}")
    };
    project.write("models/t.sql", model("nope"));
    project.run(&["run", "--empty"]).exits(1).says(&["nope"]);
    project.write("models/t.sql", model("id"));
    project.ok(&["retry"]);
    assert_eq!(project.rows("select count(day) from t"), json!([[3]]));
    project.write("models/t.sql", "select 1 as id");
    project.ok(&["run", "--empty"]);
    let stored = "select count(*) from delta_scan('lake/shop/main/t')";
    assert_eq!(project.rows(stored), json!([[3]]));
}

#[test]
fn an_ordinary_run_neither_reads_nor_changes_a_trials_table() {
    let project = events();
    project.write(
        "macros/add.sql",
        "{% macro add() %}{% do run_query('insert into s (id) values (9)') %}{% endmacro %}",
    );
    project.ok(&["build"]);
    project.write("seeds/extra.csv", "id\n2\n");
    let joined = "from {{ ref('s') }} semi join {{ ref('extra') }} using (id)";
    project.write(
        "models/t.sql",
        format!("{{{{ config(materialized='table') }}}} {joined}"),
    );
    project.ok(&["build", "--empty"]);
    let refusal = ["extra", "--empty"];
    project.run(&["run"]).exits(1).says(&refusal);
    assert_eq!(counts(&project), json!([3, 3, 3]));
    let insert = project.read("macros/add.sql").replace(" s ", " extra ");
    project.write("macros/add.sql", insert);
    let added = project.run(&["run-operation", "add"]);
    added.exits(1).says(&refusal);
    project.ok(&["build"]);
    assert_eq!(counts(&project), json!([3, 1, 3]));
}
