//! Requests and bytes of a run, on a store in memory that adds 30 ms to each request.

use std::cell::{Cell, LazyCell};
use std::sync::Arc;
use std::time::Duration;

use accrete::object_store::memory::InMemory;
use accrete::object_store::throttle::{ThrottleConfig, ThrottledStore};
use accrete::strategy::Append;
use accrete::{Engine, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::events::{Order, ROWS_PER_DAY, land_day, land_history};
use crate::fixture::{Fixture, NEWLY_LOADED, events, measure, report};
use crate::history::merge_by;

const WAIT: Duration = Duration::from_millis(30);
const DAYS: i64 = 300;

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("latency");
    let mut rows = Vec::new();
    let append = events(NEWLY_LOADED)
        .cluster_by(["occurred_at"])
        .incremental(Append);
    for (name, model, corrected_days) in [
        ("append", append, 0),
        ("rising_key", merge_by("event_id"), 3),
        ("uuid", merge_by("event_uuid"), 3),
    ] {
        let fixture = LazyCell::new(|| {
            let config = ThrottleConfig {
                wait_get_per_call: WAIT,
                wait_put_per_call: WAIT,
                wait_list_per_call: WAIT,
                ..ThrottleConfig::default()
            };
            let store = Arc::new(ThrottledStore::new(InMemory::new(), config));
            let fixture = Fixture::with_engine(|_| Engine::on_store(store, "lake".into()));
            land_history(&fixture.landing(), DAYS, Order::Time);
            fixture.run(&model, RunOptions::default());
            fixture
        });
        // Each trial is the next day, so the log's length and the upkeep vary as they do in use.
        let (runs, requests, read, written) =
            (Cell::new(0), Cell::new(0), Cell::new(0), Cell::new(0));
        let next_day = || {
            fixture.expire_landing();
            land_day(&fixture.landing(), DAYS + runs.get() as i64, corrected_days);
            let options = RunOptions::default();
            let (meter, trial) = (options.meter.clone(), fixture.run(&model, options));
            for (total, more) in [
                (&runs, 1),
                (&requests, meter.requests()),
                (&read, meter.bytes_read()),
                (&written, meter.bytes_written()),
            ] {
                total.set(total.get() + more);
            }
            trial
        };
        if let Some(trial) = measure(
            &mut group,
            BenchmarkId::new(name, DAYS * ROWS_PER_DAY),
            next_day,
        ) {
            let mean = |total: &Cell<u64>| total.get() / runs.get();
            rows.push(format!(
                "{name},{:.0},{},{},{}",
                trial.millis(),
                mean(&requests),
                mean(&read) / 1000,
                mean(&written) / 1000
            ));
        }
    }
    group.finish();
    report(
        "latency",
        "run,median_ms,mean_requests,mean_kb_read,mean_kb_written",
        &rows,
    );
}
