//! Hooks, and how they commit with their model.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use accrete::strategy::Append;
use accrete::{Model, ModelContext};
use serde_json::json;

use crate::lake::Lake;
use crate::support::TestProject;

#[test]
fn a_pre_hook_moves_the_high_water_mark_and_commits_with_the_model() {
    let model = "{{ config(materialized='incremental',
        pre_hook=\"{% if is_incremental() %}delete from {{ this }} where id >= 2{% endif %}\",
        post_hook=\"update {{ this }} set run = -run where id = 3\") }}
      select id, {{ var('run') }} as run from (values (1), (2), (3)) v(id)
      {% if is_incremental() %} where id > (select max(id) from {{ this }}) {% endif %}";
    let project = TestProject::new(&[("models/m.sql", model)]);
    project.ok(&["run", "--vars", "run: 1"]);
    project.ok(&["run", "--vars", "run: 2"]);
    let rows = json!([[1, 1], [2, 2], [3, -2]]);
    assert_eq!(project.rows("from m order by id"), rows);
    let figures = &project.result("m")["adapter_response"];
    let counts =
        ["rows_inserted", "rows_updated", "rows_deleted"].map(|name| figures[name].clone());
    assert_eq!(counts, [2, 1, 2]);
    let log = project.root().join("lake/shop/main/m/_delta_log");
    assert_eq!(std::fs::read_dir(log).unwrap().count(), 2);

    project.run(&["run", "--vars", "run: nope"]).exits(1);
    project.write("models/m.sql", model.replace("-run", "'x' || run"));
    project
        .run(&["run", "--vars", "run: 3"])
        .exits(1)
        .says(&["post_hook 1"]);
    assert_eq!(project.rows("from m order by id"), rows);
}

#[test]
fn every_kind_of_node_writes_to_one_audit_log() {
    let hooks = "{+pre-hook: [{sql: \"{{ note('outside') }}\", transaction: false}, \"{{ note('before') }}\"], +post-hook: \"{{ note('after') }}\"}";
    let file = format!(
        "name: shop\non-run-start: \"create table if not exists audit.log (node text, event text, at timestamp default now())\"\n\
         models: {hooks}\nseeds: {hooks}\nsnapshots: {hooks}\n"
    );
    let project = TestProject::new(&[
        ("dbt_project.yml", &file),
        (
            "macros/note.sql",
            "{% macro note(event) %}insert into audit.log (node, event) values ('{{ this.name }}', '{{ event }}'){% endmacro %}",
        ),
        ("seeds/seed.csv", "id\n1\n"),
        ("models/view.sql", "select 1 as id"),
        (
            "models/table.sql",
            "{{ config(materialized='table') }} select 1 as id",
        ),
        (
            "models/broken.sql",
            "{{ config(materialized='table') }} select nope",
        ),
        (
            "snapshots/snap.sql",
            "{% snapshot snap %}{{ config(unique_key='id', strategy='check', check_cols='all') }} select 1 as id, 2 as v{% endsnapshot %}",
        ),
    ]);
    project.run(&["build", "--threads", "4"]).exits(1);
    assert_eq!(
        project.rows("select node, count(*), count(\"at\") from audit.log group by 1 order by 1"),
        json!([
            ["broken", 1, 1],
            ["seed", 3, 3],
            ["snap", 3, 3],
            ["table", 3, 3],
            ["view", 3, 3]
        ])
    );
}

#[test]
fn a_microbatch_model_runs_its_hooks_once() {
    let model = "{{ config(materialized='incremental', incremental_strategy='microbatch', event_time='day', batch_size='day', begin='2024-01-01',
        pre_hook=[\"create table if not exists log (event text)\", \"insert into log values ('{{ model.batch.id }}')\", var('extra', '')],
        post_hook=\"insert into log select count(*) from {{ this }}\") }}
      select date '2024-01-01' + range::int as day from range(3), (select count(*) from log)";
    let project = TestProject::new(&[("models/m.sql", model)]);
    let window = [
        "run",
        "--event-time-start",
        "2024-01-01",
        "--event-time-end",
        "2024-01-04",
    ];
    project.ok(&window);
    assert_eq!(
        project.rows("from log order by 1"),
        json!([["20240101"], ["3"]])
    );

    let failing = [
        &window[..],
        &["--vars", "extra: 'delete from m; select nope'"],
    ]
    .concat();
    project
        .run(&failing)
        .exits(1)
        .says(&["3 of 3 batches failed"]);
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
}

#[test]
fn a_macro_outlasts_the_run_that_created_it() {
    let project = TestProject::new(&[
        (
            "dbt_project.yml",
            "name: shop\non-run-start: create or replace macro cents(x) as x * 100\n",
        ),
        ("models/v.sql", "select cents(1 + 2) as n"),
        (
            "models/t.sql",
            "{{ config(materialized='table', pre_hook=\"attach 'other.db'\") }} select 1 as n",
        ),
    ]);
    project
        .run(&["run"])
        .exits(1)
        .says(&["models/t.sql", "`attach` is not supported"]);
    assert_eq!(project.rows("from v"), json!([[300]]));
}

/// A rival commits to the model's table during the first attempt, and to the log during the second.
#[tokio::test]
async fn lost_commits_repeat_no_hook() {
    let lake = Lake::new();
    let setup = "create table m as select 1 as id; create table log as select 0::bigint as seen";
    lake.engine.execute(setup).await.unwrap();
    let (engine, attempts) = (lake.engine.clone(), Arc::new(AtomicUsize::new(0)));
    let counted = attempts.clone();
    let model = Model::sql("m", "select max(id) + 1 as id from m")
        .incremental(Append)
        .pre_hook(|context: ModelContext| async move {
            let script = "create temp table n as select count(*) as n from m; insert into log from n; \
                          insert into m values (0); insert into log select count(*) from m";
            context.connection().execute(script).await.map(drop)
        })
        .post_hook(move |_| {
            let (engine, attempt) = (engine.clone(), counted.fetch_add(1, Ordering::Relaxed));
            let rival = ["insert into m values (10)", "insert into log values (99)"][attempt];
            async move { engine.execute(rival).await.map(drop) }
        });
    lake.run(&model).await;
    assert_eq!(attempts.load(Ordering::Relaxed), 2);
    assert_eq!(lake.rows("from m").await, ["0", "1", "10", "11"]);
    assert_eq!(lake.rows("from log").await, ["0", "2", "3", "99"]);
}
