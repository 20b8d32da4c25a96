//! SQL statements on the lake, through the library.

use accrete::datafusion::prelude::SessionContext;
use accrete::strategy::Append;
use accrete::{Executed, Model, RelationKind, TableName};

use crate::errors::is_constraint;
use crate::lake::{Lake, TINY, lines};

/// A lake with `t` (1 a, 2 b) and `s` (1 x, 3 y).
async fn two_tables() -> Lake {
    let lake = Lake::new();
    let script = "create table t as from (values (1, 'a'), (2, 'b')) v(id, v);
                  create table s as from (values (1, 'x'), (3, 'y')) v(id, v)";
    lake.engine.execute(script).await.unwrap();
    lake
}

async fn answer(executed: Executed) -> Vec<String> {
    lines(SessionContext::new().read_batch(executed.rows).unwrap()).await
}

/// Each line holds a script, the rows of `t` after it, and the rows inserted, updated and deleted.
/// The rows are DuckDB's.
const EDITS: &str = "
insert into t values (2.5, 1), ('4', 'x'), (default, date '2020-01-01') => 1|a 2|b 3|1 4|x NULL|2020-01-01 => 3 0 0
insert into t (v) select id from s => 1|a 2|b NULL|1 NULL|3 => 2 0 0
insert into t by name select 'n' as V, 5 as ID => 1|a 2|b 5|n => 1 0 0
insert into main.t (select * from t) => 1|a 1|a 2|b 2|b => 2 0 0
insert into t default values => 1|a 2|b NULL|NULL => 1 0 0
with w as (select 7 as id) insert into t select id, null from w => 1|a 2|b 7|NULL => 1 0 0
update t set id = id + 1, v = id => 2|1 3|2 => 0 2 0
update t set (id, v) = (2.5, default) where id = 1 => 2|b 3|NULL => 0 1 0
update t x set v = s.v from s where x.id = s.id => 1|x 2|b => 0 1 0
update t set v = 'hit' from s where t.id <= s.id => 1|hit 2|hit => 0 2 0
update t set v = (select max(v) from s where s.id = t.id) => 1|x 2|NULL => 0 2 0
delete from t where id in (select id from s) => 2|b => 0 0 1
delete from t where id not in (select id from s) or v = 'z' => 1|a => 0 0 1
delete from t as d where exists (select 1 from s where s.id = d.id) and v = 'a' => 2|b => 0 0 1
delete from t where (id, v) in (select id, 'a' from s) => 2|b => 0 0 1
delete from t using s where lake.main.t.id < s.id =>  => 0 0 2
delete from t where id = (select max(id) from t) => 1|a => 0 0 1
truncate t; insert into t from s => 1|x 3|y => 2 0 2
insert into t from s; update t set v = v || '!' where id > 1; delete from t where id = 1 => 2|b! 3|y! => 2 2 2
merge into t using s on t.id = s.id when matched then update when not matched then insert => 1|x 2|b 3|y => 1 1 0
merge into t using (select 1 a, 'z' b) s on t.id = s.a when matched then update set * => 1|z 2|b => 0 1 0
merge into t using (select 'z' v, id from s) s using (id) when matched then update by name when not matched then insert by name => 1|z 2|b 3|z => 1 1 0
merge into t using s on t.id = s.id when not matched and v = 'y' then insert (id, v) values (id, default) => 1|a 2|b 3|NULL => 1 0 0
merge into t using s on t.id = s.id when not matched by source and v = 'b' then update set v = v || '!' => 1|a 2|b! => 0 1 0
merge into t using s on t.id = s.id when matched and s.v = 'x' then do nothing when matched then delete when not matched by source then delete => 1|a => 0 0 1
merge into t using s on false when not matched by source then delete when not matched by target then insert * => 1|x 3|y => 2 0 2
merge into t using (values (1, 'p'), (1, 'q')) s(id, v) on t.id = s.id when matched and s.v = 'q' then update => 1|q 2|b => 0 1 0
merge into t using (values (1), (1)) s(id) on t.id = s.id when matched then delete => 2|b => 0 0 1
merge into t using (values (1, '5'), (8, 'text')) s(id, v) on t.id = s.id when matched and s.v::int > 1 then delete => 2|b => 0 0 1
with x as (select 2::bigint id) merge into t using x on t.id = x.id when matched and x.id = 9 then error when matched then delete => 1|a => 0 0 1
create temp table k as from s; delete from k where id = 3; insert into t from k; drop table k => 1|a 1|x 2|b => 1 0 0
begin; analyze t; create index i on t (id); grant select on t to r; set threads = 2; set timezone = 'UTC'; commit -- none => 1|a 2|b => 0 0 0
create macro twice(x, n := 2) as x * n; update t set id = twice(id + 1) + twice(1, n := 100) => 104|a 106|b => 0 2 0
create macro part(p) as p.x; update t set id = part({'x': id * 2}) => 2|a 4|b => 0 2 0
delete from t where id in (select id from s) and (select count(*) from s where s.id >= t.id) = 2 => 2|b => 0 0 1
alter table t add column n int; update t set n = id where id = 2 => 1|a|NULL 2|b|2 => 0 1 0
drop table t; alter table s rename to t => 1|x 3|y => 2 0 0
";

#[tokio::test]
async fn edits_mean_what_they_do_on_duckdb() {
    for case in EDITS.trim().lines() {
        let [script, rows, counts] = case.split(" => ").collect::<Vec<_>>()[..] else {
            panic!("{case}");
        };
        let lake = two_tables().await;
        let done = lake.engine.execute(script).await;
        let done = done
            .unwrap_or_else(|error| panic!("{script}: {error}"))
            .figures;
        assert_eq!(lake.rows("from t").await.join(" "), rows, "{script}");
        let (inserted, updated, deleted) =
            (done.rows_inserted, done.rows_updated, done.rows_deleted);
        assert_eq!(
            format!("{inserted} {updated} {deleted}"),
            counts,
            "{script}"
        );
    }
}

/// Each line holds a statement and a part of its error.
const REFUSALS: &str = "
insert into t select 1 => 1 values for 2 columns
insert into t (id, nope) values (1, 2) => \"nope\" is not in the table, which has id, v
insert into t values ('x', 'y') => 'x'
insert into nope values (1) => lake.main.nope does not exist
update t set v = 1, V = 2 => given two values
update t set t.v = 1 => bare name
update t set v = s.v from s where t.id <= s.id and t.id = 1 => more than one source row
merge into t using (values (1, 'p'), (1, 'q')) s(id, v) on t.id = s.id when matched then update => lake.main.t with id = 1,
merge into t using (values (1, 'p'), (1, 'q')) s(id, v) on t.id = s.id when matched and s.v = 'p' then delete when matched then update => id = 1
merge into t using s on t.id = s.id when matched then error 'got ' || s.v => WHEN MATCHED THEN ERROR: got x
merge into t using s on t.id = s.id when matched then update set v = v => ambiguous
merge into t using s on t.id = s.id when matched then delete when matched then update => no row could reach
merge into t using s on t.id = s.id when not matched then delete => INSERT, DO NOTHING or ERROR
insert into t values (1, 'a') on conflict do nothing => `on conflict` is not supported
insert or replace into t values (1, 'a') => `insert or replace` is not supported
delete from t returning * => `returning` is not supported
set timezone = 'Asia/Tokyo' => `set timezone` is not supported
attach 'postgres://me:hunter2@localhost/db' => `attach` is not supported
create sequence n => `create sequence` is not supported
alter table t drop column v => drop` is not supported
rollback => `rollback` is not supported
create table s (id int) => already exists
create table u (id int check (id > 0)) => check` is not supported
drop view s => is a table
drop schema main => add `cascade`
create macro f(x) as f(x); select f(1) => calls itself
";

#[tokio::test]
async fn a_script_that_fails_changes_nothing_and_leaves_no_files() {
    let lake = two_tables().await;
    for case in REFUSALS.trim().lines() {
        let (statement, words) = case.split_once(" => ").unwrap();
        let script =
            format!("insert into t values (9, 'z'); delete from s where id = 0; {statement}");
        let error = lake
            .engine
            .execute(&script)
            .await
            .expect_err(statement)
            .to_string();
        assert!(
            error.contains(words) && !error.contains("hunter2"),
            "{statement}: {error}"
        );
        assert_eq!(lake.rows("from t").await, ["1|a", "2|b"], "{statement}");
        assert_eq!(lake.files("t", "parquet").len(), 1, "{statement}");
    }
}

#[tokio::test]
async fn a_script_is_one_commit_that_names_only_its_last_files() {
    let lake = two_tables().await;
    let script = "insert into t from s; update t set v = 'u'; delete from t where id = 2; select count(*) from t";
    assert_eq!(
        answer(lake.engine.execute(script).await.unwrap()).await,
        ["3"]
    );
    let log = lake.table_folder("t").join("_delta_log");
    assert_eq!(std::fs::read_dir(log).unwrap().count(), 2);
    let entry = lake.log_entry("t", 1);
    assert_eq!(entry.matches("{\"remove\"").count(), 1, "{entry}");
    let added = entry.matches("{\"add\"").count();
    assert_eq!(lake.files("t", "parquet").len(), 1 + added, "{entry}");
    assert!(!entry.contains("eletionVectors"), "{entry}");
}

#[tokio::test]
async fn equalities_prune_by_their_keys() {
    let lake = Lake::new();
    let model = Model::new("t", |context| async move {
        let rows = if context.is_incremental() { 0 } else { 400 };
        let query = format!("select range::int as id, 0 as n from range({rows})");
        context.sql(&query).await
    });
    let model = model
        .incremental(Append)
        .cluster_by(["id"])
        .file_sizes(TINY);
    lake.run(&model).await;
    let keys = "(values (3::bigint), (390), (5000000000)) k(id)";
    for statement in [
        format!("update t set n = 1 from {keys} where t.id = k.id"),
        format!("merge into t using {keys} on t.id = k.id when matched then update set n = 2"),
        format!("update t set n = 3 where (id, n) in (select id, 2 from {keys})"),
        format!("update t set n = 4 where exists (select 1 from {keys} where k.id = t.id)"),
        format!("delete from t where id in (select id from {keys})"),
    ] {
        // As a hook, so that upkeep leaves the tiny files alone.
        let sql = statement.clone();
        let hooked = model.clone().pre_hook(move |context| {
            let sql = sql.clone();
            async move { context.connection().execute(&sql).await.map(drop) }
        });
        let done = lake.run(&hooked).await.figures;
        assert_eq!(done.rows_updated + done.rows_deleted, 2, "{statement}");
        assert!(
            done.files_total > 20 && done.files_read <= 6,
            "{statement}: {done:?}"
        );
    }
}

#[tokio::test]
async fn a_created_table_keeps_its_defaults_and_constraints() {
    let lake = Lake::new();
    let create = "create table if not exists audit.log (id int primary key, note varchar default 'it''s' not null, n decimal(4,1))";
    for id in [1, 2] {
        let script = format!(
            "create schema if not exists audit; {create}; insert into audit.log (id) values ({id})"
        );
        lake.engine.execute(&script).await.unwrap();
    }
    for (statement, column, value) in [
        ("insert into audit.log (id) values (2)", "id", "2"),
        ("update audit.log set note = null", "note", "NULL"),
    ] {
        let error = lake.engine.execute(statement).await.unwrap_err();
        assert!(is_constraint(&error, column, value), "{error}");
    }
    assert_eq!(
        lake.rows("from audit.log").await,
        ["1|it's|NULL", "2|it's|NULL"]
    );
}

#[tokio::test]
async fn a_dropped_table_keeps_its_files_and_frees_its_name() {
    let lake = two_tables().await;
    let script =
        "drop table if exists t, nope cascade; create view t as select id * 2 as id from s -- all";
    lake.engine.execute(script).await.unwrap();
    assert_eq!(lake.files("t", "parquet").len(), 1);
    assert_eq!(lake.rows("from t").await, ["2", "6"]);
    lake.engine
        .execute("drop schema main cascade")
        .await
        .unwrap();
    let error = lake.engine.query("from s").await.unwrap_err().to_string();
    assert!(error.contains("dropped"), "{error}");
}

#[tokio::test]
async fn the_lake_describes_itself() {
    let lake = two_tables().await;
    let connection = lake.engine.connection();
    let script = "drop table s; create schema empty; create view other.v as select 1.5 as d, [id] as ids from t";
    connection.execute(script).await.unwrap();
    let name = |schema, name| TableName::new("lake", schema, name).unwrap();
    assert_eq!(
        connection.kind(&name("main", "T")).await.unwrap(),
        Some(RelationKind::Table)
    );
    assert_eq!(connection.kind(&name("main", "s")).await.unwrap(), None);
    assert_eq!(connection.columns(&name("main", "s")).await.unwrap(), None);
    assert_eq!(
        connection.schemas("LAKE").await.unwrap(),
        ["empty", "main", "other"]
    );
    assert_eq!(
        lake.rows("from lake.information_schema.tables").await,
        ["lake|main|t|BASE TABLE", "lake|other|v|VIEW"]
    );
    let columns = "select ordinal_position, column_name, data_type, numeric_scale \
                   from information_schema.columns where upper(table_name) = 'V'";
    assert_eq!(
        lake.rows(columns).await,
        ["1|d|DECIMAL(2,1)|1", "2|ids|INTEGER[]|NULL"]
    );
    assert_eq!(
        lake.rows("describe t").await,
        [
            "id|INTEGER|YES|NULL|NULL|NULL",
            "v|VARCHAR|YES|NULL|NULL|NULL"
        ]
    );
}

#[tokio::test]
async fn temporary_tables_belong_to_one_connection() {
    let lake = two_tables().await;
    let connection = lake.engine.connection();
    connection
        .execute("create temporary table t as select 5 as id")
        .await
        .unwrap();
    connection
        .execute("update t set id = id + 1")
        .await
        .unwrap();
    assert_eq!(
        answer(connection.execute("from t").await.unwrap()).await,
        ["6"]
    );
    assert_eq!(lake.rows("from t").await, ["1|a", "2|b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn rival_scripts_each_apply_once() {
    let lake = two_tables().await;
    let script = "update t set id = id + 10 where v = 'a'; insert into s values (0, 'once')";
    let rivals = (0..4).map(|_| lake.engine.execute(script));
    futures::future::try_join_all(rivals).await.unwrap();
    assert_eq!(lake.rows("from t").await, ["2|b", "41|a"]);
    assert_eq!(
        lake.rows("select count(*) from s where v = 'once'").await,
        ["4"]
    );
}
