//! A merge of a growing share of a table's rows, against rebuilding the table.

use std::cell::LazyCell;

use accrete::RunOptions;
use criterion::{BenchmarkId, Criterion};

use crate::events::{Order, ROWS_PER_DAY, land_corrections, land_history};
use crate::fixture::{Fixture, measure, report, scale};
use crate::history::merge_by;

pub fn bench(criterion: &mut Criterion) {
    let (days, model) = (100 * scale(), merge_by("event_id"));
    let fixture = LazyCell::new(|| {
        let fixture = Fixture::new();
        land_history(&fixture.landing(), days, Order::Time);
        fixture.run(&model, RunOptions::default());
        fixture
    });
    let mut group = criterion.benchmark_group("changed_share");
    let rebuild = || {
        fixture.trial(
            &model,
            RunOptions {
                full_refresh: true,
                ..RunOptions::default()
            },
        )
    };
    let rebuild = measure(
        &mut group,
        BenchmarkId::new("rebuild", days * ROWS_PER_DAY),
        rebuild,
    );
    let mut rows = Vec::new();
    for percent in [0.01, 0.1, 1.0, 10.0, 25.0, 50.0, 75.0, 100.0] {
        let landed = LazyCell::new(|| {
            fixture.expire_landing();
            land_corrections(&fixture.landing(), days, percent / 100.0);
            &*fixture
        });
        let merge = measure(
            &mut group,
            BenchmarkId::new("merge_percent", percent),
            || landed.trial(&model, RunOptions::default()),
        );
        if let Some((merge, rebuild)) = merge.zip(rebuild) {
            rows.push(format!(
                "{percent},{:.1},{:.1}",
                merge.millis(),
                rebuild.millis()
            ));
        }
    }
    group.finish();
    report("changed_share", "percent,merge_ms,rebuild_ms", &rows);
}
