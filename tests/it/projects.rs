//! Reading dbt projects: configs, sources, profiles, and mistakes in them.

use std::sync::Arc;

use accrete::{Invocation, Project, ProjectOptions};
use datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use serde_json::json;

use crate::support::TestProject;

const WHO: &str = "{{ config(materialized='table') }} select '{{ target.name }}' as who";

/// A project whose one table holds the name of the target that built it.
fn with_targets(dev: &str, prod: &str) -> TestProject {
    let profile =
        format!("shop:\n  target: dev\n  outputs:\n    dev: {{{dev}}}\n    prod: {{{prod}}}\n");
    TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop\n"),
        ("profiles.yml", &profile),
        ("models/m.sql", WHO),
    ])
}

#[test]
fn configs_and_vars_take_dbts_precedence() {
    let mut project = TestProject::new(&[
        (
            "dbt_project.yml",
            "\u{feff}name: shop\r\nmodel-paths: [sql]\r\nvars: {a: 1, b: 1, c: 1, shop: {b: 2, c: 2}}\r\n\
             models:\r\n  shop:\r\n    +materialized: table\r\n    marts:\r\n      +schema: \"{{ env_var('LAYER') }}\"\r\n      \
             +alias: from_tree\r\n    old:\r\n      +enabled: no\r\n",
        ),
        (
            "sql/marts/a.sql",
            "\u{feff}select {{ var('a') }} as a, {{ var('b') }} as b, {{ var('c') }} as c",
        ),
        ("sql/marts/b.sql", "select '{{ this.identifier }}' as name"),
        (
            "sql/marts/c.sql",
            "{{ config(alias='from_file', database='Other') }} from {{ ref('b') }}",
        ),
        (
            "sql/marts/p.yml",
            "models:\n- {name: b, config: &c {alias: from_yaml}}\n- {name: c, config: {<<: *c}}",
        ),
        ("sql/old/d.sql", "from {{ ref('gone') }}"),
        ("sql/empty.yml", ""),
        ("sql/.hidden.sql", "{% broken"),
        ("sql/marts/a.sql~", "{% broken"),
        ("sql/.ipynb_checkpoints/a.sql", "{% broken"),
    ]);
    project
        .run(&["build"])
        .exits(2)
        .says(&["dbt_project.yml", "LAYER"]);
    project.set_env("LAYER", "gold");
    assert!(
        !project
            .ok(&["build", "--vars", "c: 3"])
            .stderr
            .contains("warning")
    );
    assert_eq!(project.rows("from main_gold.from_tree"), json!([[1, 2, 3]]));
    assert!(
        project
            .root()
            .join("lake/other/main_gold/from_file/_delta_log")
            .is_dir()
    );
    for name in ["c", "from_file", "OTHER.main_gold.from_file"] {
        assert_eq!(
            project.rows(&format!("from {name}")),
            json!([["from_yaml"]])
        );
    }
}

#[test]
fn sources_views_and_ephemeral_models_are_planned_when_read() {
    let project = TestProject::new(&[
        ("raw/orders.csv", "id\n1\n"),
        (
            "models/sources.yml",
            "sources:
               - {name: raw, meta: {external_location: 'raw/{name}.csv'}, tables: [{name: orders}]}
               - {name: stored, schema: main, tables: [{name: t, identifier: kept}]}",
        ),
        (
            "models/inline.sql",
            "{{ config(materialized='ephemeral') }} from {{ source('raw', 'orders') }}",
        ),
        (
            "models/v.sql",
            "select {{ twice('id') }} as id from {{ ref('inline') }}",
        ),
        (
            "models/kept.sql",
            "{{ config(materialized='table') }} from {{ ref('v') }}",
        ),
        (
            "macros/twice.sql",
            "{% macro twice(column) %}{{ column }} * 2{% endmacro %}",
        ),
    ]);
    project.ok(&["run", "-s", "kept"]);
    project.write("raw/orders.csv", "id\n5\n");
    let sql = "select a.id as a, b.id as b, c.id as c from raw.orders a, v b, stored.t c";
    assert_eq!(project.rows(sql), json!([[5, 10, 2]]));
    project.write(
        "models/inline.sql",
        "{{ config(materialized='ephemeral') }} select nope",
    );
    project
        .run(&["run", "-s", "kept"])
        .exits(1)
        .says(&["models/inline.sql", "nope"]);
    assert_eq!(project.rows("from kept"), json!([[2]]));
}

#[test]
fn naming_macros_are_followed() {
    let project = TestProject::new(&[
        (
            "models/m.sql",
            "{{ config(materialized='table', schema='gold') }} select 1 as id",
        ),
        (
            "macros/names.sql",
            "{% macro generate_schema_name(custom, node) %}\n {{ custom or target.schema }}_{{ node.name }}\n{% endmacro %}",
        ),
    ]);
    project.ok(&["run"]);
    assert!(project.root().join("lake/shop/gold_m/m").is_dir());
}

#[test]
fn mistakes_in_the_graph_stop_the_run() {
    let cases: [(&str, &str, &[&str]); 9] = [
        (
            "models/m.sql",
            "from {{ ref('ordres') }}",
            &["did you mean `orders`"],
        ),
        (
            "models/m.sql",
            "from {{ ref('off') }}",
            &["disabled", "models/off.sql"],
        ),
        (
            "models/m.sql",
            "from {{ source('raw', 'x') }}",
            &["source('raw', 'x')"],
        ),
        ("models/m.sql", "from {{ ref('m') }}", &["cycle: m -> m"]),
        ("models/m.sql", "select\n{% if %}", &["models/m.sql:2"]),
        (
            "models/m.sql",
            "{{ config(alias='ORDERS') }} select 1",
            &["models/orders.sql", "alias"],
        ),
        (
            "models/m.sql",
            "{{ config(alias='../up') }} select 1",
            &["../up"],
        ),
        ("models/sub/orders.sql", "select 1", &["models/orders.sql"]),
        ("models/p.yml", "models:\n  - name: [", &["line 2"]),
    ];
    for (path, text, words) in cases {
        let project = TestProject::new(&[
            ("models/orders.sql", WHO),
            ("models/off.sql", "{{ config(enabled=false) }}"),
            (path, text),
        ]);
        project.run(&["build"]).exits(2).says(&[path]).says(words);
        assert!(!project.root().join("lake").exists());
    }
}

#[test]
fn what_would_be_ignored_fails_its_model_alone() {
    let cases = [
        (
            "incremental_strategy='upsert'",
            "append, merge, delete+insert, insert_overwrite",
        ),
        ("incremental_strategy='microbatch'", "needs `event_time`"),
        ("materialized='cube'", "view, table, incremental"),
        ("post_hook=3", "must be SQL"),
        ("on_schema_change='sync'", "sync_all_columns"),
        ("null_keys='skip'", "error, match, append"),
        ("unique_keys='id'", "did you mean `unique_key`"),
        ("materialised='table'", "did you mean `materialized`"),
        ("unique_key=id", "needs quotes"),
        ("full_refresh='never'", "true or false"),
        ("keep_latest_by='id'", "add a `unique_key`"),
        (
            "incremental_strategy='delete+insert', unique_key='id', merge_update_columns=['id']",
            "would ignore",
        ),
        (
            "unique_key='id', merge_update_columns='a', merge_exclude_columns='b'",
            "keep one",
        ),
        (
            "incremental_strategy='insert_overwrite'",
            "needs `partition_by`",
        ),
        (
            "incremental_strategy='insert_overwrite', partition_by={'field': 'id', 'granularity': 'week'}",
            "hour, day",
        ),
        ("access='open'", "private, protected, public"),
    ];
    let project = TestProject::new(&[
        ("models/fine.sql", WHO),
        ("models/py.py", "def model(): ..."),
    ]);
    for (index, (config, _)) in cases.iter().enumerate() {
        let text = format!(
            "{{{{ config(materialized='incremental') }}}} {{{{ config({config}) }}}} select 1 as id"
        );
        project.write(&format!("models/m{index}.sql"), text);
    }
    project
        .run(&["build"])
        .exits(1)
        .says(&["1 ok", "Python models"]);
    for (index, (_, words)) in cases.iter().enumerate() {
        let message = project.result(&format!("m{index}"))["message"].to_string();
        assert!(
            message.contains(words) && message.contains(&format!("models/m{index}.sql")),
            "{message}"
        );
    }
}

#[test]
fn what_has_no_effect_is_said() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\nmodel-path: [x]\nmodels: {shopp: {+materialized: table}}",
        ),
        ("snapshots/s.sql", "select 1"),
        (
            "tests/t.sql",
            "{{ config(severty='warn') }} select 1 where false",
        ),
        ("models/m.sql", "{{ config(owner='me') }} select 1 as id"),
        (
            "models/p.yml",
            "models: [{name: m, unique_key: id, columns: [{name: id, test: [unique]}]}, {name: n}]",
        ),
    ]);
    let words = [
        "no {% snapshot name %} block",
        "model-paths",
        "models.shopp",
        "`owner`",
        "under `config:`",
        "did you mean `tests`",
        "did you mean `severity`",
        "no model `n`",
    ];
    project.ok(&["build"]).says(&words);
}

#[test]
fn a_ref_hidden_from_parsing_asks_for_a_hint() {
    let model = "{% if execute %} from {{ ref('z') }} {% endif %}";
    let project = TestProject::new(&[("models/m.sql", model), ("models/z.sql", WHO)]);
    project
        .run(&["run"])
        .exits(1)
        .says(&["-- depends_on: {{ ref('z') }}"]);
    project.write(
        "models/m.sql",
        format!("-- depends_on: {{{{ ref('z') }}}}\n{model}"),
    );
    project.ok(&["run"]);
}

#[test]
fn the_default_strategy_follows_the_adapter() {
    for (adapter, strategy) in [
        ("duckdb", "delete+insert"),
        ("snowflake", "merge"),
        ("spark", "append"),
    ] {
        let project = with_targets(&format!("type: {adapter}, database: dev"), "");
        project.write(
            "models/m.sql",
            "{{ config(materialized='incremental', unique_key='a, b') }} select 1 as a, 2 as b, '{{ invocation_id }}' as c",
        );
        project.ok(&["run"]);
        project.ok(&["run"]);
        assert_eq!(project.result("m")["message"], strategy);
    }
}

#[test]
fn profiles_are_found_where_dbt_looks() {
    let profile = |name: &str| {
        format!("shop: {{target: t, outputs: {{t: {{type: duckdb, path: {name}.duckdb}}}}}}")
    };
    let mut project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop"),
        ("models/m.sql", WHO),
    ]);
    project
        .run(&["run"])
        .exits(2)
        .says(&["profile `shop` was not found"]);
    for (dir, database) in [("../.dbt", "home"), (".", "beside"), ("conf", "named")] {
        project.write(&format!("{dir}/profiles.yml"), profile(database));
        if dir == "conf" {
            project.set_env("DBT_PROFILES_DIR", dir);
        }
        project.ok(&["run"]);
        assert!(
            project
                .root()
                .join("lake")
                .join(database)
                .join("main/m")
                .is_dir()
        );
    }
    project
        .run(&["run", "-t", "prod"])
        .exits(2)
        .says(&["conf/profiles.yml", "no target `prod`"]);
    project.write("dbt_project.yml", "name: shop");
    project
        .run(&["run", "-t", "prod"])
        .exits(2)
        .says(&["no `profile:`"]);
}

#[test]
fn targets_that_would_share_a_folder_are_refused() {
    for (dev, prod) in [
        (
            "type: duckdb, path: shop.duckdb",
            "type: duckdb, path: Shop.db",
        ),
        (
            "type: duckdb, path: shop.duckdb",
            "type: duckdb, path: \"{{ env_var('UNSET') }}/shop.duckdb\", lake: lake",
        ),
        ("type: duckdb", "type: duckdb, path: ':memory:'"),
        (
            "type: duckdb, path: a/x.db, lake: ./data",
            "type: duckdb, path: b/x.db, lake: other/../data/",
        ),
        (
            "type: postgres, host: a, dbname: db, schema: s",
            "type: postgres, host: b, database: DB, schema: S",
        ),
        (
            "type: snowflake, account: a, database: db",
            "type: snowflake, account: \"{{ env_var('UNSET') }}\", database: db",
        ),
    ] {
        let project = with_targets(dev, prod);
        project
            .run(&["run"])
            .exits(2)
            .says(&["`dev`", "`prod`", "`lake:`"]);
        assert!(!project.root().join("lake").exists());
    }
    let project = with_targets(
        "type: duckdb, path: dev.duckdb",
        "type: duckdb, path: prod.duckdb",
    );
    project.ok(&["run"]);
    project.write("models/n.sql", "{{ config(database='shared') }} select 1");
    project.run(&["run"]).exits(2).says(&["shared/main"]);
}

#[test]
fn targets_that_lie_apart_keep_their_own_tables() {
    for (dev, prod) in [
        (
            "type: duckdb, path: dev/shop.duckdb",
            "type: duckdb, path: prod/shop.duckdb",
        ),
        (
            "type: postgres, host: a, dbname: db, schema: me",
            "type: postgres, host: b, dbname: db, schema: all",
        ),
        (
            "type: bigquery, project: my-dev, dataset: d",
            "type: bigquery, project: my-prod, dataset: d",
        ),
    ] {
        let mut project = with_targets(dev, prod);
        project.ok(&["run", "--target", "prod"]);
        project.ok(&["run"]);
        assert_eq!(project.rows("from m"), json!([["dev"]]));
        project.set_env("DBT_TARGET", "prod");
        assert_eq!(project.rows("from m"), json!([["prod"]]));
    }
}

#[test]
fn a_folder_remembers_its_target_where_the_profile_cannot_tell() {
    let mut project = with_targets(
        "type: duckdb, path: shop.duckdb",
        "type: duckdb, path: \"{{ env_var('PROD') }}\"",
    );
    project.set_env("ACCRETE_LAKE", "common");
    project.run(&["run", "-t", "prod"]).exits(2).says(&["PROD"]);
    project.set_env("PROD", "live/shop.duckdb");
    project.ok(&["run", "-t", "prod"]);
    project.run(&["run"]).exits(2).says(&["`prod`", "`lake:`"]);
    assert_eq!(project.rows("from m"), json!([["prod"]]));
    project.ok(&["run", "--lake", "mine"]);
}

#[test]
fn secrets_reach_neither_output_nor_artifacts() {
    let secret = "\"{{ env_var('DBT_ENV_SECRET_X') }}\"";
    let dev = format!(
        "type: duckdb, path: 'md:shop?motherduck_token=hunter2', password: hunter2, user: {secret}, host: {secret}"
    );
    let mut project = with_targets(&dev, &format!("type: duckdb, schema: {secret}"));
    project.set_env("DBT_ENV_SECRET_X", "hunter2");
    project.write(
        "models/m.sql",
        "{{ log(target, true) }} select 1 as id -- {{ target }}",
    );
    let said = [
        project.ok(&["run"]).says(&["md:shop"]).stderr,
        project.read("target/run_results.json"),
        project.read("target/manifest.json"),
        project.read("lake/shop/main/.accrete-target"),
        project.run(&["run", "-t", "prod"]).exits(2).stderr,
    ];
    assert!(!said.concat().contains("hunter2"), "{said:?}");
}

#[tokio::test]
async fn the_library_runs_a_project_over_the_callers_data() {
    let files = TestProject::new(&[(
        "models/m.sql",
        "{{ config(materialized='table') }} select * from live where id > {{ var('n') }}",
    )]);
    let project =
        Project::load(&ProjectOptions::new(files.root()).with_vars("n: 1").unwrap()).unwrap();
    let ids: ArrayRef = Arc::new(Int64Array::from(vec![1, 2, 3]));
    let batch = RecordBatch::try_from_iter([("id", ids)]).unwrap();
    project
        .engine()
        .register_batches("live", vec![batch])
        .unwrap();
    // Spawned, to hold the future to being `Send`.
    let run = tokio::spawn(async move { project.run(&Invocation::default().select("m")).await });
    let results = run.await.unwrap().unwrap();
    assert_eq!(
        results
            .get("m")
            .unwrap()
            .outcome()
            .unwrap()
            .figures
            .rows_inserted,
        2
    );
}

#[test]
fn a_profile_setting_that_changes_rows_is_refused() {
    let profile = |zone| {
        format!(
            "shop: {{target: dev, outputs: {{dev: {{type: duckdb, settings: {{TimeZone: {zone}}}}}}}}}"
        )
    };
    let project = TestProject::new(&[
        ("dbt_project.yml", "name: shop\nprofile: shop"),
        ("profiles.yml", &profile("UTC")),
    ]);
    project.ok(&["run"]);
    project.write("profiles.yml", profile("America/New_York"));
    project
        .run(&["run"])
        .exits(2)
        .says(&["profiles.yml", "TimeZone"]);
}

#[test]
fn a_views_json_stays_json() {
    let project = TestProject::new(&[
        (
            "models/a.sql",
            r#"select '[{"s":"a"}]'::json as it, '[1]'::json::varchar as text order by 1"#,
        ),
        (
            "models/b.sql",
            "select it[0] as first, json_array(it, text) as both from {{ ref('a') }}",
        ),
    ]);
    project.ok(&["run"]);
    let expected = json!([[r#"{"s":"a"}"#, r#"[[{"s":"a"}],"[1]"]"#]]);
    assert_eq!(project.rows("from b"), expected);
}
