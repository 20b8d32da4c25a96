//! Several writers on one table, and readers beside them.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::datafusion::arrow::array::{ArrayRef, Int64Array, RecordBatch};
use accrete::strategy::{Append, Granularity, Merge, Microbatch};
use accrete::{Batches, Engine, Model, ModelContext, Outcome, RunOptions, VacuumOptions};
use deltalake_core::writer::{DeltaWriter, RecordBatchWriter};
use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::json;

use crate::lake::{Lake, TINY, lines};
use crate::support::TestProject;

fn merge(ids: &str, value: i64) -> Model {
    let query = format!("select range as id, {value} as v from range({ids})");
    Model::sql("t", query)
        .incremental(Merge::new("id"))
        .file_sizes(TINY)
}

fn keeping(retain: Duration) -> VacuumOptions {
    VacuumOptions {
        retain: Some(retain),
        dry_run: false,
    }
}

/// `model`, with `rival` run once between its staging and its commit. Also counts its attempts.
fn overtaken(model: Model, rival: BoxFuture<'static, ()>) -> (Model, Arc<AtomicU32>) {
    let (rival, attempts) = (Mutex::new(Some(rival)), Arc::new(AtomicU32::new(0)));
    let counted = attempts.clone();
    let hook = move |_| {
        counted.fetch_add(1, Relaxed);
        let rival = rival.lock().take();
        futures::future::OptionFuture::from(rival).map(|_| Ok(()))
    };
    (model.post_hook(hook), attempts)
}

#[test]
fn processes_that_run_the_same_models_all_succeed_as_if_in_turn() {
    // The template itself reads the high-water mark, so a loser must render it again.
    let counter = "{{ config(materialized='incremental') }}
        {% if is_incremental() %}
            select {{ run_query('select max(n) from ' ~ this).columns[0][0] + 1 }} as n
        {% else %} select 1 as n {% endif %}";
    let events = "{{ config(materialized='incremental') }} select range as id from range(100)
        {% if is_incremental() %} where range > (select max(id) from {{ this }}) {% endif %}";
    let history =
        "{% snapshot history %} {{ config(unique_key='id', strategy='check', check_cols='all') }}
        select 1 as id, 'a' as v {% endsnapshot %}";
    let project = TestProject::new(&[
        ("models/counter.sql", counter),
        ("models/events.sql", events),
        ("snapshots/history.sql", history),
    ]);
    let start = |_| project.command(&["build"]).stderr(Stdio::piped()).spawn();
    for run in (0..6).map(start).collect::<Vec<_>>() {
        let ended = run.unwrap().wait_with_output().unwrap();
        assert!(ended.status.success(), "{ended:?}");
    }
    let found = "select list(n order by n), (select count(*) from events), (select count(*) from history) from counter";
    assert_eq!(project.rows(found), json!([[[1, 2, 3, 4, 5, 6], 100, 1]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn writers_optimize_and_a_vacuum_that_keeps_nothing_all_run_at_once() {
    let lake = Lake::new();
    lake.run(&merge("40", 0)).await;
    let increment = Model::sql("t", "select id, v + 1 as v from t where id % 9 = 0");
    let increment = increment.incremental(Merge::new("id")).file_sizes(TINY);
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..5 {
        let (engine, model) = (lake.engine.clone(), increment.clone());
        tasks.spawn(async move {
            for _ in 0..5 {
                match task {
                    0 => engine.vacuum("t", keeping(Duration::ZERO)).await.map(drop),
                    1 => engine.optimize(&model, &Arc::default()).await.map(drop),
                    _ => engine.run(&model).await.map(drop),
                }
                .unwrap();
            }
        });
    }
    tasks.join_all().await;
    let counts = "select v, count(*) from t group by v";
    assert_eq!(lake.rows(counts).await, ["0|35", "15|5"]);
}

#[tokio::test]
async fn a_vacuum_costs_a_running_writer_nothing_unless_it_keeps_less_than_the_run_has_taken() {
    for (keeps_nothing, expected_attempts) in [(false, 1), (true, 2)] {
        let lake = Lake::new();
        for model in [merge("8", 0), merge("16", 1)] {
            lake.run(&model).await;
        }
        // Files' times are coarse.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let (engine, started) = (lake.engine.clone(), std::time::Instant::now());
        let vacuum = async move {
            let retain = match keeps_nothing {
                true => Duration::ZERO,
                false => started.elapsed() + Duration::from_millis(50),
            };
            let done = engine.vacuum("t", keeping(retain)).await.unwrap();
            assert!(!done.files.is_empty());
        };
        let (model, attempts) = overtaken(merge("15, 18", 2), vacuum.boxed());
        assert_eq!(lake.run(&model).await.version, Some(3));
        assert_eq!(attempts.load(Relaxed), expected_attempts);
        let counts = "select v, count(*) from t group by v";
        assert_eq!(lake.rows(counts).await, ["1|15", "2|3"]);
    }
}

#[tokio::test]
async fn a_run_outlasts_a_vacuum_that_takes_its_files() {
    let lake = Lake::new();
    lake.run(&merge("5, 6", 0)).await;
    let engine = lake.engine.clone();
    let vacuum = async move {
        let done = engine.vacuum("t", keeping(Duration::ZERO)).await;
        assert_eq!(done.unwrap().files.len(), 1);
    };
    // This hook then fails to read what the attempt has staged.
    let read = |context: ModelContext| async move {
        context.sql("from t").await?.collect().await?;
        Ok(())
    };
    let (model, _) = overtaken(merge("5", 1), vacuum.boxed());
    lake.run(&model.post_hook(read)).await;
    assert_eq!(lake.rows("select sum(id) from t").await, ["15"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn macros_that_are_created_at_once_all_stay() {
    let folder = tempfile::tempdir().unwrap();
    let engine = || Engine::open(&folder).unwrap();
    let create = async |n| {
        engine()
            .execute(&format!("create macro m{n}() as {n}"))
            .await
    };
    futures::future::try_join_all((1..5).map(create))
        .await
        .unwrap();
    let sum = engine().query("select m1() + m2() + m3() + m4()").await;
    assert_eq!(lines(sum.unwrap()).await, ["10"]);
}

#[tokio::test]
async fn a_reader_keeps_its_version() {
    let lake = Lake::new();
    lake.run(&merge("40", 0)).await;
    lake.run(&merge("3, 5", 1)).await;
    let before = lake.rows("from t").await;
    let reader = lake.engine.query("from t").await.unwrap();
    lake.run(&merge("2, 7", 2)).await;
    let optimized = lake.engine.optimize(&merge("0", 0), &Arc::default()).await;
    assert_eq!(optimized.unwrap().version, Some(3));
    lake.run(&Model::sql("t", "select 1 as other")).await;
    let options = VacuumOptions::default();
    lake.engine.vacuum("t", options).await.unwrap();
    assert_eq!(lines(reader).await, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_by_delta_rs_between_and_during_runs_are_respected() {
    let folder = tempfile::tempdir().unwrap();
    let engine = Engine::open(&folder).unwrap();
    let table = url::Url::from_directory_path(folder.path().join("lake/main/t")).unwrap();
    let append = |id: i64| {
        let table = table.clone();
        let work = async move {
            let mut table = deltalake_core::open_table(table).await.unwrap();
            let mut writer = RecordBatchWriter::for_table(&table).unwrap();
            let ids: ArrayRef = Arc::new(Int64Array::from(vec![id]));
            let batch = RecordBatch::try_new(writer.arrow_schema(), vec![ids]).unwrap();
            writer.write(batch).await.unwrap();
            writer.flush_and_commit(&mut table).await.unwrap();
        };
        work.boxed()
    };
    let first = Model::sql("t", "select 1::bigint as id");
    engine.run(&first).await.unwrap();
    append(10).await;
    let next = Model::sql("t", "select max(id) + 1 as id from t").incremental(Append);
    engine.run(&next).await.unwrap();
    engine.run(&overtaken(next, append(20)).0).await.unwrap();
    let rows = lines(engine.query("from t").await.unwrap()).await;
    assert_eq!(rows, ["1", "10", "11", "20", "21"]);
}

fn day(days: i64) -> NaiveDateTime {
    "2024-01-01T00:00:00".parse::<NaiveDateTime>().unwrap() + TimeDelta::days(days)
}

/// A microbatch model over `events` that counts how often a batch is planned.
fn daily(plans: &Arc<AtomicU32>, rival: Option<BoxFuture<'static, ()>>) -> Model {
    let (plans, rival) = (plans.clone(), Mutex::new(rival));
    let query = move |context: ModelContext| {
        plans.fetch_add(1, Relaxed);
        let rival = futures::future::OptionFuture::from(rival.lock().take());
        async move {
            let events = context.table("events").await?;
            rival.await;
            let context = context.with_batch_of("batch", events, "at").await?;
            context.sql("from batch").await
        }
    };
    Model::new("t", query).microbatch(Microbatch::new("at", day(0), Granularity::Day))
}

async fn backfill(engine: &Engine, model: &Model, days: std::ops::Range<i64>) -> Outcome {
    let options = RunOptions {
        batches: Batches::Between(day(days.start)..day(days.end)),
        ..RunOptions::default()
    };
    engine.run_with(model, options).await.unwrap()
}

fn events(value: i64) -> Model {
    let at = "timestamp '2024-01-01' + to_days(range::int)";
    Model::sql(
        "events",
        format!("select {at} as at, {value} as v from range(10)"),
    )
}

#[tokio::test]
async fn backfills_redo_only_windows_that_a_rival_has_built_and_never_put_back_older_rows() {
    // The rival's days, how often the loser plans a batch, and the rows of each value.
    let cases = [(5..9, 5, ["1|5", "2|4"]), (4..9, 9, ["1|1", "2|8"])];
    for (theirs, expected_plans, expected) in cases {
        let lake = Lake::new();
        lake.set_clock(day(10));
        lake.run(&events(1)).await;
        let plain = daily(&Arc::default(), None);
        backfill(&lake.engine, &plain, 0..1).await;
        let (engine, model) = (lake.engine.clone(), plain.clone());
        let rival = async move {
            engine.run(&events(2)).await.unwrap();
            backfill(&engine, &model, theirs).await;
        };
        let plans = Arc::default();
        backfill(&lake.engine, &daily(&plans, Some(rival.boxed())), 1..5).await;
        // One more than the batches, for the check before any is built.
        assert_eq!(plans.load(Relaxed), expected_plans);
        let counts = "select v, count(*) from t group by v";
        assert_eq!(lake.rows(counts).await, expected);
        // Neither run's record is lost, so only the last days are due.
        let due = lake.run(&plain).await.batches;
        assert_eq!(due[0].start, day(8).and_utc());
    }
}
