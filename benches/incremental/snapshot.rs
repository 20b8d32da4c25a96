//! The same changes to the same open versions, over little closed history and over ten times as much.

use std::cell::LazyCell;

use accrete::strategy::{HardDeletes, Snapshot};
use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::fixture::{Fixture, measure, report};

const KEYS: u32 = 200_000;
/// Each run changes one key in this many.
const SHARE: u32 = 4;

/// The customers as of `run`, which are computed, so that every byte read is the snapshot's own.
fn customers(run: u32) -> Model {
    let changed_in = format!("({run} - ({run} + range) % {SHARE})");
    let query = format!(
        "select md5(range::text) as id, md5((range * {changed_in})::text) as address, \
         timestamp '2015-01-01' + {changed_in} * interval '1 day' as updated_at from range({KEYS})"
    );
    Model::sql("customers", query)
        .snapshot(Snapshot::timestamp("id", "updated_at").hard_deletes(HardDeletes::Invalidate))
}

pub fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("snapshot");
    let rows = [SHARE, 10 * SHARE].map(|runs| {
        let fixture = LazyCell::new(|| {
            let fixture = Fixture::new();
            (0..=runs).for_each(|run| _ = fixture.run(&customers(run), RunOptions::default()));
            fixture
        });
        let id = BenchmarkId::new("closed_versions", runs * KEYS / SHARE);
        let trial = measure(&mut group, id, || {
            fixture.trial(&customers(runs + 1), RunOptions::default())
        })?;
        Some(format!(
            "{},{:.1},{}",
            runs * KEYS / SHARE,
            trial.millis(),
            trial.figures.bytes_read / 1000
        ))
    });
    group.finish();
    report(
        "snapshot",
        "closed_versions,ms,kb_read",
        &rows.into_iter().flatten().collect::<Vec<_>>(),
    );
}
