//! A year of daily batches over a time-ordered source, against one full build of the same rows.

use std::cell::LazyCell;

use accrete::chrono::{NaiveDate, NaiveTime, TimeDelta};
use accrete::strategy::{Granularity, Microbatch};
use accrete::{Batches, Model, ModelContext, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::events::{FIRST_DAY, Order, ROWS_PER_DAY, land_history};
use crate::fixture::{Fixture, Trial, measure, report};

const DAYS: i64 = 365;

pub fn bench(criterion: &mut Criterion) {
    let fixture = LazyCell::new(|| {
        let fixture = Fixture::new();
        land_history(&fixture.landing(), DAYS, Order::Time);
        fixture
    });
    let events = Model::new("events", |context: ModelContext| async move {
        let landed = context.sql("select * from 'landing/*.parquet'").await?;
        context
            .with_batch_of("landed", landed, "occurred_at")
            .await?
            .sql("select * from landed")
            .await
    });
    let begin = NaiveDate::from_epoch_days(FIRST_DAY as i32)
        .unwrap()
        .and_time(NaiveTime::MIN);
    let daily = events
        .clone()
        .microbatch(Microbatch::new("occurred_at", begin, Granularity::Day));
    let year = || RunOptions {
        batches: Batches::Between(begin..begin + TimeDelta::days(DAYS)),
        ..RunOptions::default()
    };

    let mut group = criterion.benchmark_group("backfill");
    let [whole, batched] = [("full_build", events), ("365_batches", daily)].map(|(name, model)| {
        measure(
            &mut group,
            BenchmarkId::new(name, DAYS * ROWS_PER_DAY),
            || fixture.trial(&model, year()),
        )
    });
    group.finish();
    if let (Some(whole), Some(batched)) = (whole, batched) {
        assert_eq!(whole.figures.rows_inserted, batched.figures.rows_inserted);
        let source: u64 = std::fs::read_dir(fixture.landing())
            .unwrap()
            .map(|file| file.unwrap().metadata().unwrap().len())
            .sum();
        let row = |name, run: Trial| {
            format!(
                "{name},{:.0},{:.2}",
                run.millis(),
                run.figures.bytes_read as f64 / source as f64
            )
        };
        report(
            "backfill",
            "run,ms,times_the_source_read",
            &[row("full_build", whole), row("365_batches", batched)],
        );
    }
}
