//! `lookback='auto'`: microbatch builds the batches that its inputs' changes touch.

use accrete::chrono::NaiveDate;
use accrete::strategy::{Granularity, Microbatch};
use accrete::{Batches, Error, Model, ModelContext, Outcome, RunOptions};
use itertools::Itertools;

use crate::lake::{Lake, block_on};

const FILES: &str = "from 'landing/*.parquet'";

fn day(day: u32) -> accrete::chrono::NaiveDateTime {
    NaiveDate::from_ymd_opt(2024, 1, day).unwrap().into()
}

fn daily(source: &'static str, query: &'static str, auto: bool) -> Model {
    let settings = Microbatch::new("at", day(1), Granularity::Day);
    let model = Model::new("m", move |context: ModelContext| async move {
        let rows = context.sql(source).await?;
        context
            .with_batch_of("batch", rows, "at")
            .await?
            .sql(query)
            .await
    });
    model.microbatch(if auto {
        settings.auto_lookback()
    } else {
        settings
    })
}

fn lake() -> Lake {
    let lake = Lake::new();
    lake.set_clock(day(9) + accrete::chrono::TimeDelta::hours(12));
    lake
}

fn events(ids_and_days: &str) -> String {
    format!(
        "select id, timestamp '2023-12-31 06:00:00' + to_days(day) as at from (values {ids_and_days}) r(id, day)"
    )
}

async fn land(lake: &Lake, file: &str, rows: &str) {
    lake.execute(&format!(
        "copy ({}) to 'landing/{file}.parquet'",
        events(rows)
    ))
    .await;
}

fn expire(lake: &Lake, file: &str) {
    std::fs::remove_file(lake.folder.path().join(format!("landing/{file}.parquet"))).unwrap();
}

fn backfill(allow_deletes: bool) -> RunOptions {
    RunOptions {
        batches: Batches::Between(day(1)..day(9)),
        allow_deletes,
        ..RunOptions::default()
    }
}

/// Goes on without the late rows, by naming a time that has none.
async fn pass_over(lake: &Lake, model: &Model) {
    let options = RunOptions {
        batches: Batches::Between(day(8)..day(9)),
        ..RunOptions::default()
    };
    lake.engine.run_with(model, options).await.unwrap();
}

fn days(outcome: &Outcome) -> String {
    outcome
        .batches
        .iter()
        .map(|batch| batch.start.format("%-d").to_string())
        .sorted()
        .join(" ")
}

/// The source files that `error` blames for a loss of history.
#[track_caller]
fn gone_files(error: Error) -> Vec<String> {
    match error {
        Error::HistoryLoss { files, .. } => files,
        other => panic!("{other}"),
    }
}

#[test]
fn exactly_the_touched_batches_are_built() {
    block_on(async {
        let (lake, model) = (lake(), daily(FILES, "from batch", true));
        land(&lake, "a", "(1, 1), (2, 5)").await;
        assert_eq!(lake.run(&model).await.batches.len(), 9);
        let idle = lake.run(&model).await;
        assert_eq!(
            (
                days(&idle),
                idle.figures.bytes_written,
                idle.figures.files_read
            ),
            ("".into(), 0, 0)
        );
        land(&lake, "b", "(3, 2), (4, 7), (5, 11)").await;
        assert_eq!(days(&lake.run(&model).await), "2 7");
        // A replaced file touches the batches that it had rows in, too.
        land(&lake, "b", "(3, 3), (5, 11)").await;
        assert_eq!(days(&lake.run(&model).await), "2 3 7");
        lake.set_clock(day(11) + accrete::chrono::TimeDelta::hours(12));
        assert_eq!(days(&lake.run(&model).await), "10 11");
        assert_eq!(lake.rows("from m").await, lake.rows(FILES).await);
    });
}

#[test]
fn changes_to_tables_and_dimensions_are_followed() {
    block_on(async {
        let query = "select date_trunc('day', at) as at, name, count(*) as n from batch left join names using (id) group by all";
        let (lake, model) = (lake(), daily("from events", query, true));
        lake.execute(&format!(
            "create table events as {}; create table names as select 1 as id, 'a' as name",
            events("(1, 1), (2, 4), (3, 6)")
        ))
        .await;
        lake.run(&model).await;
        for (statement, touched) in [
            (
                "update events set at = at + interval 1 day where id = 3",
                "6 7",
            ),
            ("insert into names values (2, 'b')", "4"),
            ("delete from events where id = 1", "1"),
        ] {
            lake.execute(statement).await;
            assert_eq!(days(&lake.run(&model).await), touched, "{statement}");
            assert_eq!(
                lake.rows("from m").await,
                lake.rows(&query.replace("batch", "events")).await
            );
        }
    });
}

#[test]
fn a_batch_whose_files_have_expired_keeps_its_rows() {
    block_on(async {
        let (lake, model) = (lake(), daily(FILES, "from batch", true));
        land(&lake, "a", "(1, 1)").await;
        land(&lake, "b", "(2, 5)").await;
        lake.run(&model).await;
        expire(&lake, "a");
        assert_eq!(days(&lake.run(&model).await), "");
        land(&lake, "c", "(3, 1), (4, 5)").await;
        for _ in 0..2 {
            assert_eq!(gone_files(lake.error(&model).await), ["landing/a.parquet"]);
            assert_eq!(lake.rows("select id from m").await, ["1", "2"]);
        }
        pass_over(&lake, &model).await;
        for touched in ["5", ""] {
            let outcome = lake.run(&model).await;
            assert_eq!(days(&outcome), touched);
            assert!(
                outcome
                    .warnings
                    .iter()
                    .any(|it| matches!(it, accrete::Warning::HistoryKept { files, .. } if files == &["landing/a.parquet"])),
                "{outcome:?}"
            );
            assert_eq!(lake.rows("select id from m").await, ["1", "2", "4"]);
        }
        let refusal = lake.engine.run_with(&model, backfill(false)).await;
        assert_eq!(gone_files(refusal.unwrap_err()), ["landing/a.parquet"]);
        assert_eq!(lake.rows("select id from m").await, ["1", "2", "4"]);
        lake.engine.run_with(&model, backfill(true)).await.unwrap();
        assert_eq!(lake.rows("select id from m").await, ["2", "3", "4"]);
        assert!(lake.run(&model).await.warnings.is_empty());
    });
}

#[test]
fn files_that_expired_before_the_switch_cost_no_rows_either() {
    block_on(async {
        let (lake, model) = (lake(), daily(FILES, "from batch", true));
        land(&lake, "a", "(1, 1)").await;
        land(&lake, "b", "(2, 5)").await;
        lake.run(&daily(FILES, "from batch", false)).await;
        expire(&lake, "a");
        assert_eq!(days(&lake.run(&model).await), "8 9");
        land(&lake, "c", "(3, 1), (4, 5)").await;
        assert!(gone_files(lake.error(&model).await).is_empty());
        pass_over(&lake, &model).await;
        let outcome = lake.run(&model).await;
        assert_eq!((days(&outcome), outcome.warnings.len()), ("5".into(), 1));
        assert_eq!(lake.rows("select id from m").await, ["1", "2", "4"]);
        let options = RunOptions {
            allow_deletes: true,
            ..RunOptions::default()
        };
        lake.engine.run_with(&model, options).await.unwrap();
        assert_eq!(lake.rows("select id from m").await, ["2", "3", "4"]);
    });
}

#[test]
fn a_touched_batch_that_fails_stays_due() {
    block_on(async {
        let lake = lake();
        let model = |query| daily(FILES, query, true);
        land(&lake, "a", "(1, 1)").await;
        lake.run(&model("from batch")).await;
        land(&lake, "b", "(2, 2), (3, 3)").await;
        let failing = model("select if(id = 2, error('no'), id)::int as id, at from batch");
        let error = lake.error(&failing).await;
        assert!(
            matches!(&error, Error::Batches(it) if (it.failed.len(), it.built.len()) == (1, 1)),
            "{error}"
        );
        assert_eq!(days(&lake.run(&model("from batch")).await), "2");
    });
}

#[test]
fn an_expired_file_with_no_event_time_empties_no_batch() {
    block_on(async {
        let query = "select id, batch.at from batch join 'landing/paid*.parquet' using (id)";
        let (lake, model) = (lake(), daily("from 'landing/a.parquet'", query, true));
        land(&lake, "a", "(1, 1), (2, 5), (3, 5)").await;
        land(&lake, "paid1", "(1, 1)").await;
        land(&lake, "paid2", "(2, 1)").await;
        lake.run(&model).await;
        expire(&lake, "paid1");
        land(&lake, "paid3", "(3, 1)").await;
        assert_eq!(lake.run(&model).await.warnings.len(), 1);
        assert_eq!(lake.rows("select id from m").await, ["1", "2", "3"]);
    });
}

#[test]
fn an_input_that_is_also_read_whole_touches_every_batch() {
    block_on(async {
        let query = "select id, at, first from batch join (select id, min(at) as first from 'landing/*.parquet' group by id) using (id)";
        let (lake, model) = (lake(), daily(FILES, query, true));
        land(&lake, "a", "(1, 5)").await;
        lake.run(&model).await;
        land(&lake, "b", "(1, 2)").await;
        lake.run(&model).await;
        assert_eq!(lake.rows("select day(first) from m").await, ["2", "2"]);
    });
}

#[test]
fn a_pre_hook_may_create_what_the_query_reads() {
    block_on(async {
        let create = |context: ModelContext| async move {
            let statement = "create table if not exists wanted as select 1 as id";
            context.connection().execute(statement).await.map(drop)
        };
        let model = daily(FILES, "from batch semi join wanted using (id)", true);
        let (lake, model) = (lake(), model.pre_hook(create));
        land(&lake, "a", "(1, 1), (2, 5)").await;
        for _ in 0..2 {
            lake.run(&model).await;
        }
        assert_eq!(lake.rows("select id from m").await, ["1"]);
        assert_eq!(days(&lake.run(&model).await), "");
    });
}

#[test]
fn a_repair_does_not_lower_a_total_whose_files_have_expired() {
    block_on(async {
        let query = "select at, count(*) as n from batch group by at";
        let (lake, model) = (lake(), daily(FILES, query, true));
        land(&lake, "a", "(1, 1)").await;
        land(&lake, "b", "(2, 1)").await;
        lake.run(&model).await;
        expire(&lake, "a");
        let repair = accrete::AuditOptions {
            repair: true,
            ..Default::default()
        };
        // Whether or not a run has seen the file go.
        for _ in 0..2 {
            let audit = lake.engine.audit(&model, &repair).await.unwrap();
            let left = audit.repair.unwrap();
            assert_eq!(left.rows_left, 1);
            assert_eq!(left.gone_files, ["landing/a.parquet"]);
            lake.run(&model).await;
        }
        assert_eq!(lake.rows("select n from m").await, ["2"]);
    });
}

#[test]
fn a_file_that_is_back_lets_its_batch_take_late_rows() {
    block_on(async {
        let query = "select at, count(*) as n from batch group by at";
        let (lake, model) = (lake(), daily(FILES, query, true));
        land(&lake, "a", "(1, 1)").await;
        lake.run(&model).await;
        expire(&lake, "a");
        // The total would rise, and yet lack a row.
        land(&lake, "b", "(2, 1), (3, 1), (4, 5)").await;
        assert_eq!(gone_files(lake.error(&model).await), ["landing/a.parquet"]);
        pass_over(&lake, &model).await;
        assert_eq!(days(&lake.run(&model).await), "5");
        assert!(lake.engine.run_with(&model, backfill(false)).await.is_err());
        land(&lake, "a", "(1, 1)").await;
        assert!(lake.run(&model).await.warnings.is_empty());
        assert_eq!(lake.rows("select n from m").await, ["1", "3"]);
        lake.engine.run_with(&model, backfill(false)).await.unwrap();
    });
}

#[test]
fn a_respelt_path_and_merged_files_are_no_expiry() {
    block_on(async {
        let lake = lake();
        land(&lake, "a", "(1, 1)").await;
        land(&lake, "b", "(2, 5)").await;
        lake.run(&daily(FILES, "from batch", true)).await;
        let model = daily("from './landing/*.parquet'", "from batch", true);
        assert_eq!(days(&lake.run(&model).await), "");
        land(&lake, "a", "(3, 1)").await;
        assert_eq!(days(&lake.run(&model).await), "1");
        land(&lake, "merged", "(3, 1), (2, 5), (4, 5)").await;
        expire(&lake, "a");
        expire(&lake, "b");
        assert!(lake.run(&model).await.warnings.is_empty());
        assert_eq!(lake.rows("select id from m").await, ["2", "3", "4"]);
    });
}

#[test]
fn recent_batches_of_another_strategy_keep_their_expired_rows() {
    block_on(async {
        let lake = lake();
        land(&lake, "a", "(1, 9)").await;
        land(&lake, "b", "(2, 8)").await;
        lake.run(&Model::sql("m", FILES).incremental(accrete::strategy::Append))
            .await;
        expire(&lake, "a");
        let model = daily(FILES, "from batch", true);
        for _ in 0..2 {
            assert!(!lake.run(&model).await.warnings.is_empty());
            assert_eq!(lake.rows("select id from m").await, ["1", "2"]);
        }
    });
}

#[test]
fn a_vacuum_of_an_input_fails_no_batch() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering};

    for (concurrent, full_refresh) in [(true, false), (false, false), (true, true)] {
        block_on(async {
            let lake = lake();
            let rows = events("(1, 1), (2, 5), (3, 7)");
            lake.execute(&format!("create table events as {rows}"))
                .await;
            let (engine, is_done) = (lake.engine.clone(), Arc::new(AtomicBool::new(false)));
            let model = Model::new("m", move |context: ModelContext| {
                let (engine, is_done) = (engine.clone(), is_done.clone());
                async move {
                    let is_midway = context.batch().unwrap().id() == "20240105";
                    if is_midway && !is_done.swap(true, Ordering::SeqCst) {
                        engine
                            .execute("create or replace table events as from events")
                            .await?;
                        let all = accrete::VacuumOptions {
                            retain: Some(std::time::Duration::ZERO),
                            dry_run: false,
                        };
                        assert!(!engine.vacuum("events", all).await?.files.is_empty());
                    }
                    context.sql("from events").await
                }
            });
            let settings = Microbatch::new("at", day(1), Granularity::Day);
            let model = model.microbatch(settings.concurrent(concurrent));
            let options = RunOptions {
                full_refresh,
                ..RunOptions::default()
            };
            let outcome = lake.engine.run_with(&model, options).await.unwrap();
            assert_eq!(outcome.batches.len(), 9);
            assert_eq!(lake.rows("select id from m").await, ["1", "2", "3"]);
        });
    }
}

#[test]
fn no_order_of_landing_replacing_and_expiry_loses_a_row_unasked() {
    const SPELLINGS: [&str; 2] = [FILES, "from './landing/*.parquet'"];
    let models: [fn(&'static str) -> Model; 2] = [
        |files| daily(files, "from batch", true),
        |files| Model::sql("m", files).incremental(accrete::strategy::Auto),
    ];
    for (seed, model) in (0..3).cartesian_product(models) {
        block_on(async {
            let (lake, mut random) = (lake(), fastrand::Rng::with_seed(seed));
            land(&lake, "stays", "(0, 9)").await;
            lake.run(&model(FILES)).await;
            // Each file has one row. `history` has the stored ones whose files have gone.
            let (mut files, mut history) = (Vec::<(u32, u32)>::new(), Vec::new());
            for id in 1..10 {
                let before = lake.rows("select id from m").await;
                let chosen = (random.bool() && !files.is_empty())
                    .then(|| files.remove(random.usize(..files.len())));
                match chosen {
                    Some((file, old)) if random.bool() => {
                        expire(&lake, &file.to_string());
                        history.extend(Some(old.to_string()).filter(|it| before.contains(it)));
                    }
                    _ => {
                        let file = chosen.map_or(id, |(file, _)| file);
                        let row = format!("({id}, {})", random.u32(1..3));
                        land(&lake, &file.to_string(), &row).await;
                        files.push((file, id));
                    }
                }
                let model = model(SPELLINGS[random.usize(..2)]);
                let ran = lake.engine.run(&model).await;
                let stored = lake.rows("select id from m").await;
                let landed = lake.rows(&format!("select id {FILES}")).await;
                let Err(refusal) = ran else {
                    let all = landed.iter().chain(&history).cloned().sorted();
                    assert_eq!(stored, all.collect_vec(), "seed {seed}, step {id}");
                    continue;
                };
                assert!(!history.is_empty(), "seed {seed}, step {id}: {refusal}");
                assert!(refusal.to_string().contains("have gone (landing/"));
                assert_eq!(stored, before);
                let options = RunOptions {
                    allow_deletes: true,
                    ..RunOptions::default()
                };
                lake.engine.run_with(&model, options).await.unwrap();
                let stored = lake.rows("select id from m").await;
                history.retain(|id| stored.contains(id));
                let all = landed.iter().chain(&history).cloned().sorted();
                assert_eq!(stored, all.collect_vec(), "seed {seed}, step {id}");
            }
        });
    }
}
