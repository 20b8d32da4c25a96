//! Plain tables, which follow the changes to their inputs unless something speaks against it.

mod order;
mod projects;
mod state;

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use accrete::datafusion::arrow::datatypes::DataType;
use accrete::datafusion::logical_expr::{ColumnarValue, ScalarUDF, Volatility, create_udf};
use accrete::datafusion::prelude::{col, lit};
use accrete::datafusion::scalar::ScalarValue;
use accrete::strategy::{Auto, Merge, RebuildReason, RefreshMode};
use accrete::{
    Action, AuditOptions, AuditStatus, FileSizes, Model, ModelContext, RunOptions, Warning,
};

use crate::lake::{Lake, TINY};

async fn with_source(rows: u32) -> Lake {
    let lake = Lake::new();
    let create = format!("create table s as select range as id, range % 3 as k from range({rows})");
    lake.execute(&create).await;
    lake
}

fn refreshed() -> Action {
    let strategy = "refresh".into();
    Action::Incremented { strategy }
}

fn rebuilt(reason: RebuildReason) -> Action {
    Action::Rebuilt { reason }
}

/// Runs `query` as the table `t`, which must then have its rows.
async fn run(lake: &Lake, query: &str) -> Action {
    let action = lake.run(&Model::sql("t", query)).await.action;
    assert_eq!(lake.rows("from t").await, lake.rows(query).await, "{query}");
    action
}

#[tokio::test]
async fn a_table_follows_its_inputs_and_rests_when_they_do() {
    let (lake, query) = (
        with_source(9).await,
        "select k, sum(id) as n from s group by k",
    );
    assert_eq!(run(&lake, query).await, Action::Built);
    let idle = lake.run(&Model::sql("t", query)).await;
    assert_eq!((idle.action, idle.version), (Action::Unchanged, Some(0)));
    assert_eq!(
        (idle.figures.files_read, idle.figures.bytes_written),
        (0, 0)
    );
    lake.execute("insert into s values (9, 0), (10, 7)").await;
    assert_eq!(run(&lake, query).await, refreshed());
    let history = lake.engine.history("t", 1).await.unwrap();
    let figures = history[0].figures.unwrap();
    assert_eq!(history[0].operation, "REFRESH");
    assert_eq!((figures.rows_inserted, figures.rows_updated), (1, 1));
}

#[tokio::test]
async fn a_full_refresh_and_the_full_mode_build_it() {
    let (lake, model) = (with_source(3).await, Model::sql("t", "from s"));
    let with = async |model: &Model, full_refresh, refresh_mode| {
        let options = RunOptions {
            full_refresh,
            refresh_mode,
            ..RunOptions::default()
        };
        lake.engine.run_with(model, options).await.unwrap().action
    };
    let off = model.clone().refresh_mode(RefreshMode::Full);
    assert_eq!(with(&model, false, None).await, Action::Built);
    assert_eq!(with(&model, true, None).await, Action::Built);
    assert_eq!(
        with(&off, false, Some(RefreshMode::Auto)).await,
        Action::Unchanged
    );
    assert_eq!(
        with(&model, false, Some(RefreshMode::Full)).await,
        Action::Built
    );
    assert!(!lake.log_entry("t", 2).contains("_accrete/state"));
    assert_eq!(with(&off, false, None).await, Action::Built);
    assert_eq!(with(&model, false, None).await, Action::Built);
    assert_eq!(with(&model, false, None).await, Action::Unchanged);

    let view = Model::sql("v", "from s").materialized_view();
    lake.run(&view).await;
    let full = Some(RefreshMode::Full);
    assert_eq!(
        with(&view, false, full).await,
        rebuilt(RebuildReason::FullRefreshMode)
    );
    assert_eq!(
        with(&view, false, None).await,
        rebuilt(RebuildReason::StateLost)
    );
    assert_eq!(with(&view, false, None).await, Action::Unchanged);
}

#[tokio::test]
async fn any_edit_but_one_of_comments_and_spacing_is_other_logic() {
    let (lake, changed) = (with_source(4).await, rebuilt(RebuildReason::LogicChanged));
    for (before, after) in [
        ("select 'a' as v", "select 'A' as v"),
        (
            "select to_json({a: 1})::text as v",
            "select to_json({A: 1})::text as v",
        ),
        ("select ['a'',''b'] as v", "select ['a','b'] as v"),
        ("from range(3)", "from range(4)"),
        ("from (select 1e1_0) t(v)", "from (select 1e1 _0) t(v)"),
    ] {
        run(&lake, before).await;
        let spaced = format!(
            "-- a comment\n {}  /* and one */;",
            before.replace(' ', "\n ")
        );
        assert_eq!(run(&lake, &spaced).await, Action::Unchanged, "{before}");
        assert_eq!(run(&lake, after).await, changed, "{after}");
    }
}

#[tokio::test]
async fn what_its_names_stand_for_is_part_of_its_logic() {
    let (lake, changed) = (with_source(4).await, rebuilt(RebuildReason::LogicChanged));
    let query = "select twice(id) as v from a union all select id + 100 from b";
    lake.execute(
        "create macro plus(x, y) as x + y; create macro twice(x) as plus(x, x);
         create view a as from s where k = 0; create view b as from s where k = 1",
    )
    .await;
    run(&lake, query).await;
    lake.execute("create macro unused(x) as x").await;
    assert_eq!(run(&lake, query).await, Action::Unchanged);
    for edit in [
        "create or replace macro plus(x, y) as x + y + 1",
        "create or replace view a as from s where k = 1; create or replace view b as from s where k = 0",
        "create or replace table s as select id::int as id, k from s",
    ] {
        lake.execute(edit).await;
        assert_eq!(run(&lake, query).await, changed, "{edit}");
    }
}

#[tokio::test]
async fn values_that_planning_computes_are_part_of_its_logic() {
    let lake = with_source(4).await;
    let days = "from range(date_diff('day', date '2024-10-01', current_date))";
    let pivot = "pivot s on k using sum(id)";
    run(&lake, days).await;
    assert_eq!(run(&lake, days).await, Action::Unchanged);
    lake.set_clock("2024-10-09T00:00:00".parse().unwrap());
    assert_ne!(run(&lake, days).await, Action::Unchanged);
    run(&lake, pivot).await;
    lake.execute("insert into s values (5, 5)").await;
    assert_ne!(run(&lake, pivot).await, Action::Unchanged);
}

/// The constant is what a release raises on purpose. Any other change would rebuild every user's tables.
#[tokio::test]
async fn the_fingerprint_of_a_query_is_the_same_in_every_build() {
    let lake = with_source(4).await;
    run(
        &lake,
        "select k, sum(id) as n, 'é' as v from s where id <> 1e1 group by all",
    )
    .await;
    let states = std::fs::read_dir(lake.table_folder("t").join("_accrete")).unwrap();
    let texts = states.filter_map(|it| std::fs::read_to_string(it.unwrap().path()).ok());
    let state = texts
        .filter(|text| text.contains("logic"))
        .collect::<String>();
    let state: serde_json::Value = serde_json::from_str(&state).unwrap();
    assert_eq!(state["auto"]["logic"], "6a86af0257e534d3e389b168791baa06");
}

#[tokio::test]
async fn a_query_whose_rows_may_differ_from_run_to_run_is_rebuilt_and_keeps_no_state() {
    let lake = with_source(4).await;
    let frame = lake.engine.query("from s").await.unwrap();
    lake.engine.register_dataframe("held", frame);
    let temporary = |context: ModelContext| async move {
        let create = "create temp table scratch as from s where false";
        context.connection().execute(create).await.map(drop)
    };
    let untracked = |input: &str| RebuildReason::UntrackedInput {
        input: input.into(),
    };
    let function = "random".into();
    for (query, reason) in [
        (
            "select id from s where random() < 2",
            RebuildReason::VolatileFunction { function },
        ),
        (
            "select max(id) + 1 as id from t",
            RebuildReason::ReadsItself,
        ),
        (
            "select id from held union all select id from s",
            untracked("held"),
        ),
        ("select id from scratch", untracked("scratch")),
        (
            "select count(*) as id from information_schema.tables",
            untracked("information_schema.tables"),
        ),
    ] {
        run(&lake, "select id from s").await;
        let model = Model::sql("t", query).pre_hook(temporary);
        for _ in 0..2 {
            let outcome = lake.run(&model).await;
            assert_eq!(outcome.action, rebuilt(reason.clone()), "{query}");
            assert!(
                !lake
                    .log_entry("t", outcome.version.unwrap())
                    .contains("_accrete/state")
            );
        }
        let audit = lake.engine.audit(&model, &AuditOptions::default()).await;
        assert_eq!(audit.unwrap().status, AuditStatus::Skipped);
    }
}

fn setting(value: &Arc<AtomicI64>) -> ScalarUDF {
    let value = value.clone();
    let body = move |_: &[ColumnarValue]| Ok(ScalarValue::from(value.load(Relaxed)).into());
    let (number, body) = (DataType::Int64, Arc::new(body));
    create_udf(
        "setting",
        vec![number.clone()],
        number,
        Volatility::Immutable,
        body,
    )
}

#[tokio::test]
async fn a_function_of_the_callers_own_needs_a_version() {
    let (lake, value) = (with_source(1).await, Arc::new(AtomicI64::new(0)));
    lake.engine.register_udf(setting(&value));
    lake.execute("create macro through(x) as setting(x)").await;
    let function = setting(&value);
    let framed = Model::new("t", move |context| {
        let call = function.call(vec![col("id")]).alias("v");
        async move { Ok(context.table("s").await?.select([call])?) }
    });
    for model in [
        Model::sql("t", "select SETTING(id) as v from s"),
        Model::sql("t", "select [through(x) for x in [id]][1] as v from s"),
        framed,
    ] {
        lake.run(&model).await;
        let next = value.fetch_add(1, Relaxed) + 1;
        let function = "setting".into();
        let reason = RebuildReason::UnversionedFunction { function };
        assert_eq!(lake.run(&model).await.action, rebuilt(reason));
        assert_eq!(lake.rows("from t").await, [next.to_string()]);
        lake.run(&model.clone().logic("1")).await;
        assert_eq!(
            lake.run(&model.clone().logic("1")).await.action,
            Action::Unchanged
        );
        let outcome = lake.run(&model.logic("2")).await;
        assert_eq!(outcome.action, rebuilt(RebuildReason::LogicChanged));
    }
}

#[tokio::test]
async fn a_model_of_dataframes_is_known_by_its_plan() {
    let lake = with_source(4).await;
    let model = |series: usize, least: i64| {
        Model::new("t", move |context| async move {
            let all = [
                context.sql("from range(3)").await?,
                context.sql("from range(5)").await?,
            ];
            let rows = all[series].clone().filter(col("range").gt_eq(lit(least)))?;
            Ok(rows.union(context.table("s").await?.select_columns(&["id"])?)?)
        })
    };
    lake.run(&model(0, 0)).await;
    assert_eq!(lake.run(&model(0, 0)).await.action, Action::Unchanged);
    for (other, rows) in [(model(0, 1), 6), (model(1, 1), 8)] {
        assert_eq!(
            lake.run(&other).await.action,
            rebuilt(RebuildReason::LogicChanged)
        );
        assert_eq!(lake.rows("from t").await.len(), rows);
    }
    // This frame reads the version that `s` had, under the same name.
    let earlier = lake.engine.query("from s").await.unwrap();
    let held = Model::new("t", move |context| {
        let earlier = earlier.clone();
        async move { context.table("s").await.map(|_| earlier) }
    });
    lake.run(&held).await;
    lake.execute("insert into s values (9, 9)").await;
    lake.run(&held).await;
    assert_eq!(lake.rows("from t").await.len(), 4);
}

#[tokio::test]
async fn hooks_always_run_and_only_one_that_changes_the_table_makes_it_rebuild() {
    let lake = with_source(4).await;
    lake.execute("create table log (incremental boolean)").await;
    let model = Model::sql("t", "select id, k from s").post_hook(|context| async move {
        let flag = context.is_incremental();
        let script = format!("insert into log values ({flag}); delete from t where id > 50");
        context.connection().execute(&script).await.map(drop)
    });
    lake.run(&model).await;
    let idle = lake.run(&model).await;
    assert_eq!((idle.action, idle.version), (Action::Unchanged, Some(0)));
    assert_eq!(lake.rows("from log").await, ["false"; 2]);
    lake.execute("insert into s values (99, 0), (-1, 0)").await;
    lake.run(&model).await;
    assert_eq!(lake.rows("select max(id) from t").await, ["3"]);
    let without = run(&lake, "select id, k from s").await;
    assert_eq!(without, rebuilt(RebuildReason::TableChanged));
}

#[tokio::test]
async fn a_pre_hook_may_change_an_input() {
    let lake = with_source(2).await;
    let model = Model::sql("t", "select count(*) from s").pre_hook(|context| async move {
        let script = "insert into s values (7, 7); insert into s values (8, 8)";
        context.connection().execute(script).await.map(drop)
    });
    for rows in ["4", "6", "8"] {
        lake.run(&model).await;
        assert_eq!(lake.rows("from t").await, [rows]);
    }
}

#[tokio::test]
async fn other_settings_and_other_writers_make_it_rebuild() {
    let (lake, model) = (with_source(4).await, Model::sql("t", "from s"));
    lake.run(&model).await;
    for other in [
        model.clone().cluster_by(["k"]),
        model.clone().deletion_vectors(false),
        model.clone().file_sizes(TINY),
    ] {
        assert_eq!(
            lake.run(&other).await.action,
            rebuilt(RebuildReason::SettingsChanged)
        );
        assert_eq!(lake.run(&other).await.action, Action::Unchanged);
    }
    for statement in ["update t set k = 9", "alter table t add column more int"] {
        lake.execute(statement).await;
        assert_eq!(
            run(&lake, "from s").await,
            rebuilt(RebuildReason::TableChanged)
        );
    }
}

#[tokio::test]
async fn a_table_keeps_no_history_so_any_materialization_may_follow_another() {
    let (lake, table) = (with_source(4).await, Model::sql("t", "from s"));
    lake.run(&table.clone().incremental(Merge::new("id"))).await;
    lake.execute("delete from s where id = 0").await;
    assert_eq!(run(&lake, "from s").await, Action::Built);
    lake.execute("delete from s where id = 1").await;
    assert_eq!(run(&lake, "from s").await, refreshed());
    lake.execute("delete from s where id = 2").await;
    let auto = lake.run(&table.incremental(Auto)).await;
    assert_eq!(auto.action, rebuilt(RebuildReason::StrategyChanged));
    assert_eq!(run(&lake, "from s").await, Action::Built);
}

#[tokio::test]
async fn only_a_large_table_gets_deletion_vectors_and_it_says_so_once() {
    let sizes = FileSizes {
        file_rows: 100,
        row_group_rows: 25,
        page_rows: 5,
    };
    let lake = with_source(40).await;
    let model = |name, query| {
        let model = Model::sql(name, query).file_sizes(sizes);
        model.refresh_mode(RefreshMode::Incremental)
    };
    let (small, large) = (
        model("small", "from s where id < 19"),
        model("large", "from s"),
    );
    let merged = model("merged", "from s where id < 19").incremental(Merge::new("id"));
    let mut notes = Vec::new();
    for edit in [
        "select 1",
        "update s set k = 7 where id = 1",
        "update s set k = 7 where id = 2",
    ] {
        lake.execute(edit).await;
        assert_eq!(lake.run(&small).await.warnings, []);
        lake.run(&merged).await;
        notes.push(lake.run(&large).await.warnings);
    }
    assert_eq!(notes, [vec![], vec![Warning::DeletionVectors], vec![]]);
    assert!(lake.files("small", "bin").is_empty() && lake.files("merged", "bin").is_empty());

    // Once it has shrunk, no file is left with a vector.
    lake.execute("delete from s where id >= 18").await;
    let version = lake.run(&large).await.version.unwrap();
    let entry = lake.log_entry("large", version);
    let mut added = entry.lines().filter(|line| line.starts_with(r#"{"add""#));
    assert!(entry.contains("deletionVector") && added.all(|it| !it.contains("deletionVector")));
    assert_eq!(lake.rows("from large").await, lake.rows("from s").await);
}
