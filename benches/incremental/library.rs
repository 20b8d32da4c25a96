//! A program's calls on rows that it holds in memory, for a few rows and for many. The table has ten times as many.

use std::cell::LazyCell;
use std::ops::Range;

use accrete::strategy::{Append, Merge};
use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};
use itertools::Itertools;

use crate::events::events;
use crate::fixture::{Fixture, measure, report};

const TOTALS: &str = "select kind, count(*), sum(amount) from";

fn register(fixture: &Fixture, ids: Range<i64>) {
    let ids = ids.collect_vec();
    let batches = ids.chunks(8192).map(|ids| events(ids, None)).collect_vec();
    fixture.engine.register_batches("batch", batches).unwrap();
}

pub fn bench(criterion: &mut Criterion) {
    let (mut group, mut lines) = (criterion.benchmark_group("library"), Vec::new());
    for rows in [100, 200_000] {
        let model = |name: &str| Model::sql(name, "from batch");
        let fixture = LazyCell::new(|| {
            let fixture = Fixture::new();
            register(&fixture, 0..10 * rows);
            fixture.run(&model("events"), RunOptions::default());
            // Half of its keys are stored.
            register(&fixture, 10 * rows - rows / 2..10 * rows + rows / 2);
            fixture
        });
        let run = |model: Model| fixture.trial(&model, RunOptions::default());
        let calls: [(_, &dyn Fn() -> _); 5] = [
            ("build", &|| run(model("new"))),
            ("append", &|| run(model("events").incremental(Append))),
            ("merge", &|| {
                run(model("events").incremental(Merge::new("event_id")))
            }),
            ("query_batch", &|| {
                fixture.query(&format!("{TOTALS} batch group by kind"))
            }),
            ("query_table", &|| {
                fixture.query(&format!("{TOTALS} events group by kind"))
            }),
        ];
        for (name, call) in calls {
            let trial = measure(&mut group, BenchmarkId::new(name, rows), call);
            lines.extend(trial.map(|trial| format!("{name},{rows},{:.1}", trial.millis())));
        }
    }
    group.finish();
    report("library", "call,rows,ms", &lines);
}
