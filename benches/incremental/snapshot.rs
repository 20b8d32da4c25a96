//! The same changes to the same open versions, over little closed history and over ten times as much.

use std::cell::LazyCell;

use accrete::strategy::{HardDeletes, Snapshot};
use accrete::{Model, RunOptions};
use criterion::{BenchmarkId, Criterion};

use crate::fixture::{Fixture, measure};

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
    let figures = [SHARE, 10 * SHARE].map(|runs| {
        let fixture = LazyCell::new(|| {
            let fixture = Fixture::new();
            (0..=runs).for_each(|run| _ = fixture.run(&customers(run), RunOptions::default()));
            fixture
        });
        let id = BenchmarkId::new("closed_versions", runs * KEYS / SHARE);
        measure(&mut group, id, || {
            fixture.trial(&customers(runs + 1), RunOptions::default())
        })
    });
    group.finish();
    if let [Some(little), Some(much)] = figures {
        let (little, much) = (little.bytes_read, much.bytes_read);
        println!(
            "the snapshot read {} kB, and {} kB over ten times the history: {:.2}x",
            little / 1000,
            much / 1000,
            much as f64 / little as f64
        );
    }
}
