//! `create unique index`, and the other rules that a table keeps.

use accrete::strategy::{Append, DeleteInsert, OnSchemaChange};
use accrete::{Model, ModelContext};
use serde_json::json;

use crate::errors::is_constraint;
use crate::lake::Lake;
use crate::support::TestProject;

/// Each line holds a script, and a part of its error if it fails. They run in turn, on one table.
const SCRIPTS: &str = "
create table t as from (values (1, 'a', 0.0::double), (null, 'A', 1), (null, 'b', 2), (2, null, 3), (2, null, 4)) v(id, v, f)
create unique index once on t (id) => the unique index once of lake.main.t is violated, so nothing is written: two rows would have id = 2
create unique index once on t (lower(v)) => lower(v) = 'a'
create unique index pair on t using art (id desc nulls last, \"v\")
create unique index PAIR on t (f) => already exists
create unique index pair on t (id, \"v\")
create unique index if not exists pair on t (id)
insert into t values (1, 'a', 5) => id = 1, \"v\" = 'a'
insert into t values (7, 'x', 5), (7, 'x', 6) => id = 7
insert into t values (1, 'c', 5), (2, null, 6), (null, 'b', 7)
update t set v = 'a' where v = 'c' => id = 1
update t set v = case v when 'a' then 'c' else 'a' end where id = 1
merge into t using (select 1 as id, 'a' as v, 8 as f) s on false when not matched then insert => id = 1
delete from t where v = 'a'; insert into t values (1, 'a', 8)
create unique index sum on t (t.id + f)
insert into t values (3, 'z', 6) => t.id + f = 9
create unique index floats on t (f)
insert into t values (null, 'z', -0.0::double) => floats
alter table t add column n int; insert into t (id, v) values (1, 'a') => id = 1
drop index main.Pair; drop index if exists never; insert into t (id, v) values (1, 'a')
insert into t (f) values (8) => floats
alter table t rename to u; insert into u (f) values (8) => t.id + f
drop index sum; alter table t rename to u; insert into u (f) values (8) => floats
create or replace table t as from t; insert into t (f) values (8)
create table c (id int check (id > 0)) => not supported
create table c (id int, check (id > 0)) => not supported
create table c (id int references t (id)) => not supported
create table c (id int, constraint k foreign key (id) references t (id)) => not supported
alter table t add primary key (id) => not supported
alter table t alter id set not null => not supported
alter table t add column k int unique => not supported
create unique index i on t (nope) => nope
create unique index i on t (random()) => depend on the row's columns
create unique index i on t ((select 1)) => subquery
create unique index i on t (id) where id > 1 => where` is not supported
create unique index i on nope (id) => does not exist
create view w as from t; create unique index i on w (id) => is a view
create temp table k as from t; create unique index i on k (id) => temporary table
";

#[tokio::test]
async fn statements_obey_an_index_until_it_is_dropped() {
    let lake = Lake::new();
    for line in SCRIPTS.trim().lines() {
        let (script, words) = line.split_once(" => ").unwrap_or((line, ""));
        let files = lake.files("t", "parquet");
        match lake.engine.execute(script).await {
            Ok(_) => assert_eq!(words, "", "{script}"),
            Err(error) => {
                let error = error.to_string();
                assert!(
                    !words.is_empty() && error.contains(words),
                    "{script}: {error}"
                );
                assert_eq!(lake.files("t", "parquet"), files, "{script}");
            }
        }
    }
}

#[tokio::test]
async fn a_models_runs_obey_the_rules_of_its_table() {
    let lake = Lake::new();
    lake.execute("create table t (id int primary key, v text); create unique index names on t (v)")
        .await;
    let rows = |values: &str| Model::sql("t", format!("from (values {values}) r(id, v)"));
    lake.run(&rows("(1, 'a'), (2, 'b')").incremental(Append))
        .await;
    lake.run(&rows("(1, 'b'), (2, 'a')").incremental(DeleteInsert::new("id")))
        .await;
    for (values, column, value) in [
        ("(1, 'z')", "id", "1"),
        ("(3, 'a')", "v", "'a'"),
        ("(null::int, 'z')", "id", "NULL"),
    ] {
        let error = lake.error(&rows(values).incremental(Append)).await;
        assert!(is_constraint(&error, column, value), "{error}");
    }
    let narrower = Model::sql("t", "select 3 as id").incremental(Append);
    let message = lake
        .refusal(&narrower.on_schema_change(OnSchemaChange::SyncAllColumns))
        .await;
    assert!(message.contains("the unique index names"), "{message}");
    assert_eq!(lake.rows("from t").await, ["1|b", "2|a"]);
    lake.run(&rows("(1, 'a'), (1, 'a')")).await;
}

#[tokio::test]
async fn an_index_costs_what_changed() {
    for key in ["range * 7", "md5(range::text)"] {
        let lake = Lake::new();
        let model = |ids: &str| {
            let hook = async |context: ModelContext| {
                let sql = "create unique index if not exists once on t (id)";
                context.connection().execute(sql).await.map(drop)
            };
            let rows = Model::sql("t", format!("select {key} as id from range({ids})"));
            rows.incremental(Append).post_hook(hook)
        };
        let built = lake.run(&model("60000")).await.figures;
        let stored = std::fs::metadata(&lake.files("t", "parquet")[0])
            .unwrap()
            .len();
        assert!(built.bytes_read >= stored / 2);
        let added = lake.run(&model("60000, 60005")).await.figures;
        assert!(
            added.bytes_read < 10_000 + stored / 5,
            "{key}: {added:?} of {stored}"
        );
        assert_eq!(lake.run(&model("0")).await.version, Some(1));
        let error = lake.error(&model("4321, 4322")).await;
        assert!(
            matches!(error, accrete::Error::Constraint { .. }),
            "{error}"
        );
    }
}

#[test]
fn the_indexes_config_and_hooks_bind_a_project() {
    let model = "{{ config(materialized='incremental', indexes=[{'columns': ['v']}, {'columns': ['id', 'v'], 'unique': true}]) }}
        select {{ var('id') }} as id, 'a' as v";
    let hooked = "{{ config(materialized='table', schema='gold', pre_hook='drop index if exists once',
        post_hook='create unique index once on {{ this }} (id)') }} select id % 2 as id from {{ ref('m') }}";
    let project = TestProject::new(&[("models/m.sql", model), ("models/hooked.sql", hooked)]);
    let build = |id: u32| project.run(&["build", "--vars", &format!("{{id: {id}}}")]);
    build(1).exits(0);
    build(2).exits(0);
    build(1)
        .exits(1)
        .says(&["the unique index (id, v)", "id = 1, v = 'a'"]);
    build(3).exits(1).says(&["the unique index once", "id = 1"]);
    assert_eq!(project.rows("select count(*) from hooked"), json!([[2]]));
}

#[test]
fn a_contract_binds_the_rows_that_hooks_write() {
    let model = "{{ config(materialized='incremental', on_schema_change='fail', contract={'enforced': true},
        pre_hook=\"{{ var('pre', '') }}\", post_hook=\"{{ var('post', '') }}\") }} select {{ var('id', 2) }} as id";
    let contract = "models: [{name: m, columns: [{name: id, data_type: int, constraints: [{type: primary_key}]}]}]";
    let project = TestProject::new(&[("models/m.sql", model), ("models/m.yml", contract)]);
    let build = |vars: &str| project.run(&["build", "--vars", vars]);
    build("{id: 1}").exits(0);
    for vars in [
        "{pre: insert into m values (null)}",
        "{post: insert into m values (null)}",
        "{post: update m set id = 1}",
    ] {
        build(vars).exits(1).says(&["primary_key (id) is violated"]);
    }
    build("{post: insert into m values (3)}").exits(0);
    assert_eq!(project.rows("select count(*) from m"), json!([[3]]));
}

#[test]
fn an_index_goes_with_its_entry_in_the_config_but_one_of_a_hook_stays() {
    for strategy in ["append", "merge", "auto"] {
        let project = TestProject::new(&[]);
        let run = |config: &str, rows: &str| {
            let head = format!(
                "materialized='incremental', incremental_strategy='{strategy}', unique_key='id'"
            );
            project.write(
                "models/m.sql",
                format!("{{{{ config({head}, {config}) }}}} from (values {rows}) t(id, a, b, c)"),
            );
            project.run(&["run"])
        };
        let on = |columns: &[&str]| {
            let entries = columns
                .iter()
                .map(|it| json!({"columns": [it], "unique": true}));
            format!("indexes={}", json!(entries.collect::<Vec<_>>()))
        };
        let hook = "post_hook='create unique index on {{ this }} (c)'";
        run(&format!("{}, {hook}", on(&["a", "b"])), "(1, 1, 1, 1)").exits(0);
        let same_a = "(2, 2, 2, 2), (3, 2, 3, 3)";
        run(&on(&["a", "b"]), same_a)
            .exits(1)
            .says(&["index (a)", "remove it from the config `indexes`"]);
        run(&on(&["b"]), same_a).exits(0);
        let same_b = "(4, 4, 4, 4), (5, 5, 4, 5)";
        run(&on(&["b"]), same_b).exits(1).says(&["index (b)"]);
        run("tags=[]", same_b).exits(0);
        assert_eq!(
            project.rows("select count(*) from m where b = 4"),
            json!([[2]])
        );
        // An `auto` table is rebuilt when its SQL changes.
        if strategy != "auto" {
            let same_c = "(6, 6, 6, 5)";
            run("tags=[]", same_c)
                .exits(1)
                .says(&["drop index \"(c)\""]);
            run("pre_hook='drop index \"(c)\"'", same_c).exits(0);
        }
    }
}
