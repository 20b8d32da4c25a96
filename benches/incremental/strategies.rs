//! The same batch into tables of three sizes: a full refresh against each strategy, and a merge
//! with and without clustering.

use std::cell::LazyCell;

use accrete::strategy::{Append, DeleteInsert, InsertOverwrite, Merge, PartitionBy};
use accrete::{Figures, Model, ModelContext, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::events::{Order, ROWS_PER_DAY, land_day, land_history};
use crate::fixture::{Fixture, measure, sizes_in_days};

const NEWLY_LOADED: &str = "loaded_at > (select max(loaded_at) from events)";
const LAST_DAYS: &str = "event_date >= (select max(event_date) - 2 from events)";

struct Case {
    name: &'static str,
    model: Model,
    history: Order,
    corrections: bool,
}

fn events(filter: &'static str) -> Model {
    Model::new("events", move |context: ModelContext| async move {
        let filter = if context.is_incremental() {
            filter
        } else {
            "true"
        };
        context
            .sql(&format!("select * from 'landing/*.parquet' where {filter}"))
            .await
    })
}

fn cases() -> Vec<Case> {
    let case = |name, model, history, corrections| Case {
        name,
        model,
        history,
        corrections,
    };
    let clustered = || events(NEWLY_LOADED).cluster_by(["occurred_at"]);
    let by_day = InsertOverwrite::new(vec![PartitionBy::column("event_date")]);
    vec![
        case("full_refresh", clustered(), Order::Time, false),
        case(
            "append",
            clustered().incremental(Append),
            Order::Time,
            false,
        ),
        case(
            "merge",
            clustered().incremental(Merge::new("event_id")),
            Order::Time,
            true,
        ),
        case(
            "delete_insert",
            clustered().incremental(DeleteInsert::new("event_id")),
            Order::Time,
            true,
        ),
        case(
            "insert_overwrite",
            events(LAST_DAYS).incremental(by_day),
            Order::Time,
            false,
        ),
        // History that lands in time order is clustered anyway, so these two get it shuffled.
        case(
            "shuffled_merge_clustered",
            clustered().incremental(Merge::new("event_id")),
            Order::Shuffled,
            true,
        ),
        case(
            "shuffled_merge_unclustered",
            events(NEWLY_LOADED).incremental(Merge::new("event_id")),
            Order::Shuffled,
            true,
        ),
    ]
}

pub fn bench(criterion: &mut Criterion) {
    let mut table = Vec::new();
    let mut group = criterion.benchmark_group("strategies");
    for case in cases() {
        let figures = sizes_in_days().map(|days| {
            let fixture = LazyCell::new(|| {
                let fixture = Fixture::new();
                land_history(&fixture.landing(), days, case.history);
                fixture.run(&case.model, RunOptions::default());
                land_day(&fixture.landing(), days, case.corrections);
                fixture
            });
            let id = BenchmarkId::new(case.name, days * ROWS_PER_DAY);
            measure(&mut group, id, || {
                fixture.trial(&case.model, RunOptions::default())
            })
        });
        if let [Some(small), Some(middle), Some(large)] = figures {
            table.push((case.name, [small, middle, large]));
        }
    }
    group.finish();
    report(&table);
}

fn report(table: &[(&str, [Figures; 3])]) {
    let [small, middle, large] = sizes_in_days().map(|days| days * ROWS_PER_DAY);
    println!(
        "| kB read (files read of stored) | {small} rows | {middle} rows | {large} rows | growth |\n|---|---|---|---|---|"
    );
    for (name, sizes) in table {
        let cells = sizes.map(|run| {
            format!(
                "{} ({} of {})",
                run.bytes_read / 1000,
                run.files_read,
                run.files_total
            )
        });
        println!(
            "| {name} | {} | {:.2}x |",
            cells.join(" | "),
            sizes[2].bytes_read as f64 / sizes[0].bytes_read as f64
        );
    }
}
