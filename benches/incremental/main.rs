//! Scale experiments over generated events. `ACCRETE_BENCH_SCALE=10` gives the tables of `strategies`,
//! `history`, `lookups`, `changed_share`, `audit`, `auto`, `pipeline` and `memory` ten times the history.
//! `cargo bench --bench incremental -- NAME` runs only the experiment of the module with that name.

#![allow(clippy::expect_used, clippy::unwrap_used)]

mod apart;
mod audit;
mod auto;
mod backfill;
mod breadth;
mod changed_share;
mod events;
mod fixture;
mod history;
mod latency;
mod library;
mod lookups;
mod many_runs;
mod memory;
#[cfg(feature = "dbt")]
mod pipeline;
mod snapshot;
mod strategies;

use std::time::Duration;

use criterion::Criterion;

/// As in the `accrete` command.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    if apart::run_own_step() {
        return;
    }
    let mut criterion = Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    strategies::bench(&mut criterion);
    library::bench(&mut criterion);
    backfill::bench(&mut criterion);
    snapshot::bench(&mut criterion);
    history::bench(&mut criterion);
    many_runs::bench(&mut criterion);
    changed_share::bench(&mut criterion);
    latency::bench(&mut criterion);
    audit::bench();
    auto::bench();
    #[cfg(feature = "dbt")]
    pipeline::bench();
    lookups::bench();
    memory::bench();
    breadth::bench();
    criterion.final_summary();
}
