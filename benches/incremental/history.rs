//! The same day's batch into a hundred times as much history, by a rising key and by a UUID.

use std::cell::LazyCell;

use accrete::strategy::Merge;
use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::events::{Order, ROWS_PER_DAY, land_day, land_history};
use crate::fixture::{Fixture, NEWLY_LOADED, events, measure, report, scale};

pub fn merge_by(key: &str) -> Model {
    events(NEWLY_LOADED)
        .cluster_by(["occurred_at"])
        .incremental(Merge::new(key))
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("history");
    let mut rows = Vec::new();
    for days in [5, 50, 500].map(|days| days * scale()) {
        // Built by UUID, so that it has the index. A merge by `event_id` makes no use of that.
        let fixture = LazyCell::new(|| {
            let fixture = Fixture::new();
            land_history(&fixture.landing(), days, Order::Time);
            fixture.run(&merge_by("event_uuid"), RunOptions::default());
            fixture
        });
        let cases = [
            ("rising_key", merge_by("event_id"), 3),
            ("uuid", merge_by("event_uuid"), 3),
            ("uuid_scattered", merge_by("event_uuid"), days.min(365)),
            (
                "uuid_scattered_no_index",
                merge_by("event_uuid").key_index(false),
                days.min(365),
            ),
        ];
        for (name, model, corrected_days) in cases {
            let landed = LazyCell::new(|| {
                fixture.expire_landing();
                land_day(&fixture.landing(), days, corrected_days);
                &*fixture
            });
            let id = BenchmarkId::new(name, days * ROWS_PER_DAY);
            if let Some(trial) = measure(&mut group, id, || {
                landed.trial(&model, RunOptions::default())
            }) {
                rows.push(format!(
                    "{name},{},{:.1},{}",
                    days * ROWS_PER_DAY,
                    trial.millis(),
                    trial.figures.bytes_read / 1000
                ));
            }
        }
    }
    group.finish();
    report("history", "merge,rows,ms,kb_read", &rows);
}
