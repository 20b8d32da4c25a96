//! A built table to which the same batch is applied again and again.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use accrete::{Engine, Figures, Model, ModelContext, RunOptions};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, SamplingMode};
use tempfile::TempDir;
use tokio::runtime::Runtime;
use walkdir::WalkDir;

pub const NEWLY_LOADED: &str = "loaded_at > (select max(loaded_at) from events)";

/// By how much `ACCRETE_BENCH_SCALE` multiplies the tables' history.
pub fn scale() -> i64 {
    std::env::var("ACCRETE_BENCH_SCALE").map_or(1, |scale| {
        scale
            .parse()
            .expect("ACCRETE_BENCH_SCALE is a whole number")
    })
}

/// The landed events, of which an incremental run takes those that pass `filter`.
pub fn events(filter: &'static str) -> Model {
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

/// One run, or the median of several.
#[derive(Clone, Copy)]
pub struct Trial {
    pub elapsed: Duration,
    pub figures: Figures,
}

impl Trial {
    pub fn millis(&self) -> f64 {
        self.elapsed.as_secs_f64() * 1000.0
    }
}

pub struct Fixture {
    pub engine: Engine,
    folder: TempDir,
    runtime: Runtime,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with_engine(|folder| Engine::open(folder.path().join("lake")).unwrap())
    }

    pub fn with_engine(engine: impl FnOnce(&TempDir) -> Engine) -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            engine: engine(&folder).with_base_dir(folder.path()),
            folder,
            runtime: Runtime::new().unwrap(),
        }
    }

    pub fn landing(&self) -> PathBuf {
        self.folder.path().join("landing")
    }

    /// Empties the landing folder, so that later runs meet only the table's history.
    pub fn expire_landing(&self) {
        std::fs::remove_dir_all(self.landing()).unwrap();
    }

    pub fn run(&self, model: &Model, options: RunOptions) -> Trial {
        let started = Instant::now();
        let figures = self
            .runtime
            .block_on(self.engine.run_with(model, options))
            .unwrap()
            .figures;
        Trial {
            elapsed: started.elapsed(),
            figures,
        }
    }

    pub fn query(&self, query: &str) -> Trial {
        let started = Instant::now();
        self.runtime.block_on(async {
            self.engine
                .query(query)
                .await
                .unwrap()
                .collect()
                .await
                .unwrap()
        });
        Trial {
            elapsed: started.elapsed(),
            figures: Figures::default(),
        }
    }

    /// One run, which is then taken back. A table's files never change, so that only means
    /// deleting the new ones, and the pointer to the latest version.
    pub fn trial(&self, model: &Model, options: RunOptions) -> Trial {
        let before = self.lake_files();
        let trial = self.run(model, options);
        for file in self.lake_files() {
            if !before.contains(&file) || file.ends_with("head.json") {
                std::fs::remove_file(file).unwrap();
            }
        }
        trial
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

/// Has Criterion time `trial`. Returns the median one, unless a filter skipped it.
pub fn measure(
    group: &mut BenchmarkGroup<WallTime>,
    id: BenchmarkId,
    trial: impl Fn() -> Trial,
) -> Option<Trial> {
    let mut trials = Vec::new();
    group
        .sampling_mode(SamplingMode::Flat)
        .bench_function(id, |bencher| {
            // Criterion sizes its samples by the clock on the wall, so build the fixture before it looks.
            if trials.is_empty() {
                trials.push(trial());
            }
            bencher.iter_custom(|count| {
                (0..count)
                    .map(|_| trial())
                    .inspect(|trial| trials.push(*trial))
                    .map(|trial| trial.elapsed)
                    .sum()
            });
        });
    trials.sort_by_key(|trial| trial.elapsed);
    trials.get(trials.len() / 2).copied()
}

/// Prints an experiment's rows, and saves them for `benches/plot.py`.
pub fn report(name: &str, header: &str, rows: &[String]) {
    if !rows.is_empty() {
        let file = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}.csv"));
        let text = format!("{header}\n{}\n", rows.join("\n"));
        std::fs::write(&file, &text).unwrap();
        println!("{}:\n{text}", file.display());
    }
}
