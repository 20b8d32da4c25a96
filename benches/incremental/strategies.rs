//! The same batch into tables of three sizes: a full refresh against each strategy, and a merge
//! with and without clustering.

use std::cell::LazyCell;

use accrete::strategy::{Append, DeleteInsert, InsertOverwrite, Merge, PartitionBy};
use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::events::{Order, ROWS_PER_DAY, land_day, land_history};
use crate::fixture::{Fixture, NEWLY_LOADED, events, measure, report, scale};

const LAST_DAYS: &str = "event_date >= (select max(event_date) - 2 from events)";

struct Case {
    name: &'static str,
    model: Model,
    history: Order,
    corrected_days: i64,
}

fn cases() -> Vec<Case> {
    let case = |name, model, history, corrected_days| Case {
        name,
        model,
        history,
        corrected_days,
    };
    let clustered = || events(NEWLY_LOADED).cluster_by(["occurred_at"]);
    let by_day = InsertOverwrite::new(vec![PartitionBy::column("event_date")]);
    vec![
        case("full_refresh", clustered(), Order::Time, 0),
        case("append", clustered().incremental(Append), Order::Time, 0),
        case(
            "merge",
            clustered().incremental(Merge::new("event_id")),
            Order::Time,
            3,
        ),
        case(
            "delete_insert",
            clustered().incremental(DeleteInsert::new("event_id")),
            Order::Time,
            3,
        ),
        case(
            "insert_overwrite",
            events(LAST_DAYS).incremental(by_day),
            Order::Time,
            0,
        ),
        // History that lands in time order is clustered anyway, so these two get it shuffled.
        case(
            "shuffled_merge_clustered",
            clustered().incremental(Merge::new("event_id")),
            Order::Shuffled,
            3,
        ),
        case(
            "shuffled_merge_unclustered",
            events(NEWLY_LOADED).incremental(Merge::new("event_id")),
            Order::Shuffled,
            3,
        ),
    ]
}

pub fn bench(criterion: &mut Criterion) {
    let mut rows = Vec::new();
    let mut group = criterion.benchmark_group("strategies");
    for case in cases() {
        for days in [15, 50, 150].map(|days| days * scale()) {
            let fixture = LazyCell::new(|| {
                let fixture = Fixture::new();
                land_history(&fixture.landing(), days, case.history);
                fixture.run(&case.model, RunOptions::default());
                land_day(&fixture.landing(), days, case.corrected_days);
                fixture
            });
            let id = BenchmarkId::new(case.name, days * ROWS_PER_DAY);
            if let Some(trial) = measure(&mut group, id, || {
                fixture.trial(&case.model, RunOptions::default())
            }) {
                let (run, stored) = (trial.figures, days * ROWS_PER_DAY);
                rows.push(format!(
                    "{},{stored},{:.1},{},{},{}",
                    case.name,
                    trial.millis(),
                    run.bytes_read / 1000,
                    run.files_read,
                    run.files_total
                ));
            }
        }
    }
    group.finish();
    report(
        "strategies",
        "strategy,rows,ms,kb_read,files_read,files_total",
        &rows,
    );
}
