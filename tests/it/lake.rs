//! A temporary lake for tests of the library.

use std::path::PathBuf;
use std::sync::Arc;

use accrete::chrono::{NaiveDateTime, TimeDelta};
use accrete::datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use accrete::datafusion::prelude::DataFrame;
use accrete::{Engine, FileSizes, Model, Outcome};
use parking_lot::Mutex;
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

/// So small that a few dozen rows span several files, row groups and pages.
pub const TINY: FileSizes = FileSizes {
    file_rows: 16,
    row_group_rows: 8,
    page_rows: 2,
};

/// Sizes at which a table of any size gets deletion vectors, and still has one file for each write.
pub const NEVER_SMALL: FileSizes = FileSizes {
    file_rows: 1 << 21,
    row_group_rows: 4,
    page_rows: 4,
};

/// The same `cases` on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` ask for others.
pub fn seeded(cases: u32) -> Config {
    let given = Config::default();
    let asked = |variable| std::env::var_os(variable).is_some();
    Config {
        cases: if asked("PROPTEST_CASES") {
            given.cases
        } else {
            cases
        },
        rng_seed: if asked("PROPTEST_RNG_SEED") {
            given.rng_seed
        } else {
            RngSeed::Fixed(2013)
        },
        failure_persistence: None,
        max_shrink_iters: 200,
        ..given
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(work)
}

pub struct Lake {
    pub engine: Engine,
    pub folder: TempDir,
    clock: Arc<Mutex<NaiveDateTime>>,
}

impl Lake {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let engine = Engine::open(folder.path().join("my läke 100%"))
            .unwrap()
            .with_base_dir(folder.path());
        let clock = Arc::new(Mutex::new(
            NaiveDateTime::default() + TimeDelta::days(20_000),
        ));
        let time = clock.clone();
        Self {
            engine: engine.with_clock(move || time.lock().and_utc()),
            folder,
            clock,
        }
    }

    /// Sets the engine's clock, which stands still in between.
    pub fn set_clock(&self, utc: NaiveDateTime) {
        *self.clock.lock() = utc;
    }

    pub async fn run(&self, model: &Model) -> Outcome {
        self.engine.run(model).await.unwrap()
    }

    pub async fn execute(&self, sql: &str) {
        self.engine.execute(sql).await.unwrap();
    }

    pub async fn error(&self, model: &Model) -> accrete::Error {
        self.engine.run(model).await.unwrap_err()
    }

    /// The message with which `model` fails.
    pub async fn refusal(&self, model: &Model) -> String {
        self.error(model).await.to_string()
    }

    /// The rows of a query as sorted lines, such as `1|a|NULL`.
    pub async fn rows(&self, query: &str) -> Vec<String> {
        lines(self.engine.query(query).await.unwrap()).await
    }

    pub fn table_folder(&self, table: &str) -> PathBuf {
        self.folder
            .path()
            .join("my läke 100%/lake/main")
            .join(table)
    }

    /// The files in a table's folder that end with `extension`, whether a version holds them or not.
    pub fn files(&self, table: &str, extension: &str) -> Vec<PathBuf> {
        let entries = std::fs::read_dir(self.table_folder(table))
            .into_iter()
            .flatten();
        let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        files.retain(|file| file.extension().is_some_and(|own| own == extension));
        files.sort();
        files
    }

    /// The text of one entry of a table's log.
    pub fn log_entry(&self, table: &str, version: u64) -> String {
        std::fs::read_to_string(
            self.table_folder(table)
                .join(format!("_delta_log/{version:020}.json")),
        )
        .unwrap()
    }
}

pub async fn lines(rows: DataFrame) -> Vec<String> {
    let mut lines = lines_in_order(rows).await.unwrap();
    lines.sort();
    lines
}

pub async fn lines_in_order(rows: DataFrame) -> accrete::datafusion::error::Result<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let mut lines = Vec::new();
    for batch in rows.collect().await? {
        let columns = batch
            .columns()
            .iter()
            .map(|column| ArrayFormatter::try_new(column, &options).unwrap());
        let columns: Vec<_> = columns.collect();
        let line = |row| {
            columns
                .iter()
                .map(|column| column.value(row).to_string())
                .collect::<Vec<_>>()
                .join("|")
        };
        lines.extend((0..batch.num_rows()).map(line));
    }
    Ok(lines)
}
