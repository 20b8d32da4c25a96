//! A thousand small merges in a row, upkeep included, and a scan of what they leave.

use std::cell::LazyCell;

use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};
use itertools::Itertools;

use crate::events::{Order, ROWS_PER_DAY, land_batch, land_history};
use crate::fixture::{Fixture, measure, report};
use crate::history::merge_by;

const DAYS: i64 = 150;
const RUNS: i64 = 1000;
const NEW_ROWS: i64 = 2000;

pub fn bench(criterion: &mut Criterion) {
    let fixture = LazyCell::new(|| {
        let (fixture, model) = (Fixture::new(), merge_by("event_id"));
        land_history(&fixture.landing(), DAYS, Order::Time);
        fixture.run(&model, RunOptions::default());
        let runs = (0..RUNS).map(|run| {
            let first = DAYS * ROWS_PER_DAY + run * NEW_ROWS;
            fixture.expire_landing();
            land_batch(
                &fixture.landing(),
                first..first + NEW_ROWS,
                NEW_ROWS * 3 / 10,
                3 * NEW_ROWS,
            );
            fixture.run(&model, RunOptions::default())
        });
        let runs = runs.collect_vec();
        let rows = runs.chunks(100).enumerate().map(|(hundred, runs)| {
            let (mean, slowest) = (
                runs.iter().map(|run| run.millis()).sum::<f64>() / 100.0,
                runs.iter().map(|run| run.elapsed).max().unwrap(),
            );
            format!(
                "{},{mean:.1},{},{}",
                (hundred + 1) * 100,
                slowest.as_millis(),
                runs[99].figures.files_total
            )
        });
        report(
            "many_runs",
            "run,mean_ms,slowest_ms,files",
            &rows.collect_vec(),
        );
        fixture.run(
            &Model::sql("fresh", "select * from events").cluster_by(["occurred_at"]),
            RunOptions::default(),
        );
        fixture
    });
    let mut group = criterion.benchmark_group("many_runs");
    let scans = ["events", "fresh"].into_iter().filter_map(|table| {
        let scan =
            format!("select kind, count(*), sum(amount), max(user_id) from {table} group by kind");
        let trial = measure(&mut group, BenchmarkId::new("scan", table), || {
            fixture.query(&scan)
        })?;
        Some(format!("{table},{:.1}", trial.millis()))
    });
    report("scan_after_many_runs", "table,ms", &scans.collect_vec());
    group.finish();
}
