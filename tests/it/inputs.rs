//! What a run finds to have changed in its inputs: never too little, and seldom much more.

mod change_feed;
mod files;
mod nothing_new;
mod snapshots;

use std::path::PathBuf;
use std::time::Duration;

use accrete::strategy::RefreshMode;
use accrete::{Action, Model, Outcome, VacuumOptions};

use crate::lake::Lake;

/// A table that follows each change that it can, however small its inputs are.
fn following(name: &str, query: &str) -> Model {
    Model::sql(name, query).refresh_mode(RefreshMode::Incremental)
}

/// Runs the table `m` of `query`, which must then have the query's rows.
async fn run_checked(lake: &Lake, model: &Model, query: &str) -> Outcome {
    let outcome = lake.run(model).await;
    assert_eq!(
        lake.rows("from m").await,
        lake.rows(query).await,
        "{outcome:?}"
    );
    outcome
}

#[track_caller]
fn assert_refreshed(outcome: &Outcome) {
    assert!(
        matches!(outcome.action, Action::Incremented { .. }),
        "{outcome:?}"
    );
}

#[track_caller]
fn assert_rebuilt(outcome: &Outcome) {
    assert!(
        matches!(outcome.action, Action::Rebuilt { .. }),
        "{outcome:?}"
    );
}

/// The files of `table` under `_accrete/` whose names have this `start`.
fn derived_files(lake: &Lake, table: &str, start: &str) -> Vec<PathBuf> {
    let files = std::fs::read_dir(lake.table_folder(table).join("_accrete")).unwrap();
    let files = files.map(Result::unwrap);
    let files = files.filter(|it| it.file_name().to_string_lossy().starts_with(start));
    files.map(|it| it.path()).collect()
}

async fn vacuum(lake: &Lake, table: &str) {
    let options = VacuumOptions {
        retain: Some(Duration::ZERO),
        dry_run: false,
    };
    lake.engine.vacuum(table, options).await.unwrap();
}
