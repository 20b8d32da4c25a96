//! Microbatch through the library, on an injected clock.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::chrono_tz::Tz;
use accrete::strategy::{Append, Granularity, Microbatch};
use accrete::{Action, Batches, Error, FileSizes, Model, ModelContext, Outcome, RunOptions};
use itertools::Itertools;
use parking_lot::Mutex;
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::sample::select;

use crate::lake::{Lake, TINY, block_on, seeded};

/// Just before New York's clocks go back.
fn hour(hours: i64) -> NaiveDateTime {
    "2024-10-30T00:00:00".parse::<NaiveDateTime>().unwrap() + TimeDelta::hours(hours)
}

fn daily() -> Microbatch {
    Microbatch::new("at", hour(0), Granularity::Day)
}

/// `query` over `src`, which is cut to the batch.
fn model(query: &'static str, settings: Microbatch) -> Model {
    let rows = move |context: ModelContext| async move {
        context
            .with_batch_of("src", context.table("events").await?, "at")
            .await?
            .sql(query)
            .await
    };
    Model::new("t", rows).microbatch(settings).file_sizes(TINY)
}

/// Makes `events` hold one row at each of these hours.
async fn land(lake: &Lake, hours: impl IntoIterator<Item = i64>) {
    let rows = hours
        .into_iter()
        .map(|at| format!("({at}, timestamp '{}')", hour(at)));
    let rows = rows.chain(["(-1, null::timestamp)".into()]).join(", ");
    lake.run(
        &Model::sql("events", format!("select * from (values {rows}) v(id, at)")).file_sizes(TINY),
    )
    .await;
}

async fn run(lake: &Lake, model: &Model, batches: Batches) -> Result<Outcome, Error> {
    lake.engine
        .run_with(
            model,
            RunOptions {
                batches,
                ..RunOptions::default()
            },
        )
        .await
}

fn days(days: Range<i64>) -> Batches {
    Batches::Between(hour(24 * days.start)..hour(24 * days.end))
}

fn days_built(outcome: &Outcome) -> Vec<i64> {
    outcome
        .batches
        .iter()
        .map(|window| (window.start.naive_utc() - hour(0)).num_days())
        .collect()
}

#[derive(Debug, Clone)]
enum Step {
    Run,
    Backfill(Range<i64>),
    Retry,
    FullRefresh,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => Just(Step::Run),
        3 => (0..9i64, 1..5i64).prop_map(|(first, count)| Step::Backfill(first..first + count)),
        2 => Just(Step::Retry),
        1 => Just(Step::FullRefresh),
    ]
}

proptest! {
    #![proptest_config(seeded(16))]

    /// Rows arrive up to 20 hours late, which the lookback of one day covers.
    #[test]
    fn any_order_of_backfills_failures_and_retries_ends_as_one_full_build(
        events in vec((4..240i64, 0..20i64), 1..60),
        steps in vec((step(), 0..60i64, btree_set(0..10i64, 0..3)), 1..7),
        zone in select(vec![Tz::UTC, Tz::America__New_York]),
        concurrent in proptest::bool::weighted(0.8),
    ) {
        block_on(async {
            let lake = Lake::new();
            let broken = Arc::new(Mutex::new(BTreeSet::new()));
            let failing = broken.clone();
            let model = Model::new("t", move |context: ModelContext| {
                let day = (context.batch().unwrap().start().naive_local() - hour(0)).num_days();
                let id = if failing.lock().contains(&day) { "cast('x' || id as bigint)" } else { "cast(id as bigint)" };
                async move {
                    let context = context.with_batch_of("src", context.table("events").await?, "at").await?;
                    context.sql(&format!("select {id} as id, at from src")).await
                }
            });
            let model = model.microbatch(daily().timezone(zone).concurrent(concurrent)).file_sizes(TINY);
            let (mut now, mut failed) = (12, Vec::new());
            for (step, wait, breaks) in steps.into_iter().chain([(Step::Run, 0, BTreeSet::new())]) {
                now += wait;
                lake.set_clock(hour(now));
                land(&lake, events.iter().filter(|(at, late)| at + late < now).map(|(at, _)| *at)).await;
                *broken.lock() = breaks;
                let (batches, full_refresh) = match step {
                    Step::Backfill(range) => (days(range), false),
                    Step::Retry if !failed.is_empty() => (Batches::Only(std::mem::take(&mut failed)), false),
                    other => (Batches::Due, matches!(other, Step::FullRefresh)),
                };
                match lake.engine.run_with(&model, RunOptions { batches, full_refresh, ..RunOptions::default() }).await {
                    Err(Error::Batches(batches)) => failed = batches.failed.iter().map(|batch| batch.window.clone()).collect(),
                    Err(error) => assert!(full_refresh && !broken.lock().is_empty(), "{error}"),
                    Ok(_) => {}
                }
            }
            assert_eq!(lake.rows("select id, at from t").await, lake.rows("select id, at from events where at is not null").await);
        });
    }
}

#[tokio::test]
async fn a_run_builds_the_lookback_and_whatever_is_unfinished() {
    let lake = Lake::new();
    land(&lake, (0..240).step_by(12)).await;
    let model = model("from src", daily());
    for (now, expected) in [
        (24 * 2 + 13, 0..3),
        (24 * 2 + 14, 1..3),
        (24 * 3 + 13, 1..4),
        (24 * 8 + 1, 2..9),
        (24 * 9, 7..9),
    ] {
        lake.set_clock(hour(now));
        assert_eq!(
            days_built(&lake.run(&model).await),
            expected.collect_vec(),
            "at hour {now}"
        );
    }
}

#[tokio::test]
async fn an_idle_run_writes_nothing_and_counts_rows_with_no_event_time() {
    let lake = Lake::new();
    land(&lake, [1]).await;
    lake.set_clock(hour(24 * 5 + 1));
    let model = model("from src", daily());
    lake.run(&model).await;
    let idle = lake.run(&model).await;
    assert_eq!(
        (idle.action, idle.figures.bytes_written),
        (Action::Unchanged, 0)
    );
    assert_eq!(
        idle.warnings,
        [accrete::Warning::NullEventTime {
            input: "src".into(),
            rows: 1
        }]
    );
}

#[tokio::test]
async fn rows_that_another_strategy_built_are_left_alone_and_the_gaps_between_are_filled() {
    let lake = Lake::new();
    lake.set_clock(hour(24 * 6 + 1));
    land(&lake, [1, 49, 125]).await;
    lake.run(&Model::sql("t", "select * from events where id >= 0").incremental(Append))
        .await;
    land(&lake, [2, 26, 126]).await;
    let model = model("from src", daily());
    assert_eq!(days_built(&lake.run(&model).await), [1, 3, 4, 5, 6]);
    assert_eq!(days_built(&lake.run(&model).await), [5, 6]);
    assert_eq!(
        lake.rows("select id from t").await,
        ["1", "126", "26", "49"]
    );
}

#[tokio::test]
async fn another_tools_delete_voids_the_record_and_its_other_commits_do_not() {
    let lake = Lake::new();
    lake.set_clock(hour(24 * 4 + 1));
    land(&lake, [1]).await;
    let model = model("from src", daily());
    let version = lake.run(&model).await.version.unwrap();
    let foreign = |version: u64, entry: String| {
        std::fs::write(
            lake.table_folder("t")
                .join(format!("_delta_log/{version:020}.json")),
            entry,
        )
        .unwrap()
    };
    foreign(
        version + 1,
        r#"{"commitInfo":{"operation":"VACUUM END"}}"#.into(),
    );
    assert_eq!(days_built(&lake.run(&model).await), [3, 4]);
    let file = lake.files("t", "parquet").remove(0);
    foreign(
        version + 2,
        format!(
            r#"{{"remove":{{"path":{:?},"dataChange":true}}}}"#,
            file.file_name().unwrap()
        ),
    );
    assert_eq!(days_built(&lake.run(&model).await), [0, 1, 2, 3, 4]);
    assert_eq!(lake.rows("select id from t").await, ["1"]);
}

#[tokio::test]
async fn serial_batches_see_those_before_them_in_a_full_refresh_too() {
    let lake = Lake::new();
    lake.set_clock(hour(24 * 2 + 1));
    let model = Model::new("t", |context: ModelContext| async move {
        let start = context.batch().unwrap().start().naive_utc();
        let before = if start == hour(0) {
            "0".into()
        } else {
            format!("(select max(n) from t where at < '{start}')")
        };
        context
            .sql(&format!(
                "select timestamp '{start}' as at, {before} + 1 as n"
            ))
            .await
    });
    let model = model.microbatch(daily().concurrent(false));
    lake.run(&Model::sql(
        "t",
        format!("select timestamp '{}' as at, 50 as n", hour(1)),
    ))
    .await;
    let rebuilt = lake
        .engine
        .run_with(
            &model,
            RunOptions {
                full_refresh: true,
                ..RunOptions::default()
            },
        )
        .await
        .unwrap();
    assert_eq!(rebuilt.version, Some(1));
    lake.set_clock(hour(24 * 4 + 1));
    lake.run(&model).await;
    assert_eq!(
        lake.rows("select n from t").await,
        ["1", "2", "3", "4", "5"]
    );
}

#[tokio::test]
async fn a_date_belongs_to_the_batch_in_which_its_local_day_begins() {
    for (size, zone) in [Granularity::Hour, Granularity::Day, Granularity::Month]
        .into_iter()
        .cartesian_product([Tz::UTC, Tz::Asia__Kolkata])
    {
        let lake = Lake::new();
        lake.run(&Model::sql(
            "events",
            "select date '2024-10-30' + range::int as at from range(2)",
        ))
        .await;
        let model = model(
            "from src",
            Microbatch::new("at", hour(0), size).timezone(zone),
        );
        run(&lake, &model, Batches::Between(hour(0)..hour(26)))
            .await
            .unwrap();
        run(&lake, &model, Batches::Between(hour(23)..hour(27)))
            .await
            .unwrap();
        assert_eq!(
            lake.rows("from t").await,
            ["2024-10-30", "2024-10-31"],
            "{size:?} {zone}"
        );
    }
}

#[tokio::test]
async fn a_backfill_reads_each_row_group_about_once() {
    let lake = Lake::new();
    let query = format!(
        "select timestamp '{}' + range * interval '5 minutes' as at, md5(range::text) as v from range(8640)",
        hour(0)
    );
    let sizes = FileSizes {
        row_group_rows: 3000,
        ..FileSizes::default()
    };
    let source = lake
        .run(&Model::sql("events", query).file_sizes(sizes))
        .await
        .figures;
    let figures = run(
        &lake,
        &model("from src", daily()).file_sizes(sizes),
        days(0..30),
    )
    .await
    .unwrap()
    .figures;
    assert_eq!(figures.rows_inserted, 8640);
    assert!(
        figures.bytes_read < source.bytes_written * 3 / 2,
        "{figures:?} of {source:?}"
    );
    assert!(lake.files("t", "parquet").len() <= 3);
}

#[tokio::test]
async fn bad_input_is_refused_before_anything_is_written() {
    let lake = Lake::new();
    lake.set_clock(hour(100));
    land(&lake, [1]).await;
    let ancient = Microbatch::new(
        "at",
        "1900-01-01T00:00:00".parse().unwrap(),
        Granularity::Hour,
    );
    let cases = [
        (
            model("from src", ancient),
            Batches::Due,
            "check begin, which is 1900-01-01",
        ),
        (
            model("from src", daily()),
            Batches::Between(hour(5)..hour(1)),
            "must be after its start",
        ),
        (
            model("select id from src", daily()),
            Batches::Due,
            "event_time names \"at\"",
        ),
        (
            model("select at::text as at from src", daily()),
            Batches::Due,
            "\"at\" is varchar",
        ),
    ];
    for (model, batches, words) in cases {
        let message = run(&lake, &model, batches).await.unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert!(!lake.table_folder("t").exists());
    }
}

#[tokio::test]
async fn rows_that_leave_their_batch_are_counted() {
    let lake = Lake::new();
    land(&lake, [1, 7, 26]).await;
    let outcome = run(
        &lake,
        &model("select at - interval 5 hour as at from src", daily()),
        days(0..2),
    )
    .await
    .unwrap();
    assert_eq!(outcome.figures.rows_inserted, 1);
    assert!(
        outcome
            .warnings
            .contains(&accrete::Warning::OutsideBatch { rows: 2 }),
        "{outcome:?}"
    );
}

#[tokio::test]
async fn a_batch_is_not_finished_while_its_inputs_batch_is_not() {
    let lake = Lake::new();
    lake.set_clock(hour(24 * 6));
    land(&lake, [1, 26, 49]).await;
    let child = Model::new("child", |context: ModelContext| async move {
        context
            .with_batch_of("src", context.table("t").await?, "at")
            .await?
            .sql("from src")
            .await
    });
    let (parent, child) = (model("from src", daily()), child.microbatch(daily()));
    run(&lake, &parent, days(2..6)).await.unwrap();
    lake.run(&child).await;
    lake.run(&parent).await;
    assert_eq!(days_built(&lake.run(&child).await), [0, 1, 4, 5]);
    assert_eq!(lake.rows("select id from child").await, ["1", "26", "49"]);
}
