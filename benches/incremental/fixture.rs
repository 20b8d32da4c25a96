//! A built table to which the same batch is applied again and again.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use accrete::{Engine, Figures, Model, RunOptions};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, SamplingMode};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use walkdir::WalkDir;

/// The history of the smallest table. The others have three and ten times as much.
pub fn sizes_in_days() -> [i64; 3] {
    let scale = std::env::var("ACCRETE_BENCH_SCALE").map_or(1, |scale| {
        scale
            .parse()
            .expect("ACCRETE_BENCH_SCALE is a whole number")
    });
    [30, 90, 300].map(|days| days * scale)
}

pub struct Fixture {
    engine: Engine,
    folder: TempDir,
    runtime: Runtime,
}

impl Fixture {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::open(folder.path().join("lake"))
            .unwrap()
            .with_base_dir(folder.path());
        Self {
            engine,
            folder,
            runtime: Runtime::new().unwrap(),
        }
    }

    pub fn landing(&self) -> PathBuf {
        self.folder.path().join("landing")
    }

    pub fn run(&self, model: &Model, options: RunOptions) -> Figures {
        self.runtime
            .block_on(self.engine.run_with(model, options))
            .unwrap()
            .figures
    }

    /// Times one run, then takes it back. A table's files never change, so that only means
    /// deleting the new ones.
    pub fn trial(&self, model: &Model, options: RunOptions) -> (Duration, Figures) {
        let before = self.lake_files();
        let started = Instant::now();
        let figures = self.run(model, options);
        let elapsed = started.elapsed();
        self.lake_files()
            .difference(&before)
            .for_each(|file| std::fs::remove_file(file).unwrap());
        (elapsed, figures)
    }

    fn lake_files(&self) -> HashSet<PathBuf> {
        let entries = WalkDir::new(self.folder.path().join("lake"))
            .into_iter()
            .flatten();
        entries
            .filter(|entry| entry.file_type().is_file())
            .map(|entry| entry.into_path())
            .collect()
    }
}

/// Has Criterion time `trial`. Returns its figures, unless a filter skipped it.
pub fn measure(
    group: &mut BenchmarkGroup<WallTime>,
    id: BenchmarkId,
    trial: impl Fn() -> (Duration, Figures),
) -> Option<Figures> {
    let mut seen = None;
    group
        .sampling_mode(SamplingMode::Flat)
        .bench_function(id, |bencher| {
            // Criterion sizes its samples by the clock on the wall, so build the fixture before it looks.
            seen.get_or_insert_with(|| trial().1);
            bencher.iter_custom(|count| (0..count).map(|_| trial().0).sum());
        });
    seen
}
