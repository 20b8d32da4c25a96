//! The files under `target/`. Only `retry` reads one back, so they can be deleted at any time.

use std::path::{Component, Path, PathBuf};

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value as Json, json};

use super::Invocation;
use super::arguments::Arguments;
use super::results::{NodeResult, RunResults, Status};
use super::retry::BatchResults;
use crate::error::{Error, Result};
use crate::project::{self, Manifest, Node};

pub(super) const RUN_RESULTS: &str = "run_results.json";

/// Saves a model's SQL where dbt does, and returns the path.
pub(super) fn write_compiled(manifest: &Manifest, node: &Node, sql: &str) -> Result<PathBuf> {
    // A model path outside the project must not lead out of `target/`, and onto the model itself.
    let parts = Path::new(&node.path).components();
    let inside: PathBuf = parts
        .filter(|part| matches!(part, Component::Normal(_)))
        .collect();
    let mut path = manifest
        .target_dir
        .join("compiled")
        .join(&manifest.name)
        .join(inside);
    if node.is_snapshot() {
        // Its file may define several.
        path.push(format!("{}.sql", node.name.replace(['/', '\\'], "_")));
    }
    write(manifest, &path, sql)?;
    Ok(path)
}

/// Writes `run_results.json` in version 6 of dbt's schema.
pub(super) fn write_run_results(
    manifest: &Manifest,
    invocation: &Invocation,
    run: &RunResults,
) -> Result<()> {
    let args =
        serde_json::to_value(Arguments::new(manifest, invocation)).map_err(Error::external)?;
    let results = run
        .results
        .iter()
        .map(|result| node_result(result, invocation));
    let document = json!({
        "metadata": {
            "dbt_schema_version": "https://schemas.getdbt.com/dbt/run-results/v6.json",
            "dbt_version": env!("CARGO_PKG_VERSION"),
            "generated_at": timestamp(Utc::now()),
            "invocation_id": manifest.invocation_id,
            "invocation_started_at": timestamp(manifest.started_at),
            "env": {},
        },
        "results": results.collect::<Vec<_>>(),
        "elapsed_time": run.elapsed.as_secs_f64(),
        "args": args,
    });
    write(
        manifest,
        &manifest.target_dir.join(RUN_RESULTS),
        &format!("{document:#}\n"),
    )
}

fn batch_results(result: &NodeResult, invocation: &Invocation) -> Option<BatchResults> {
    match (result.outcome(), &result.failed_batches) {
        (Some(outcome), _) => BatchResults::new(&outcome.batches, &[]),
        (None, Some(batches)) => {
            let failed: Vec<_> = batches
                .failed
                .iter()
                .map(|batch| batch.window.clone())
                .collect();
            BatchResults::new(&batches.built, &failed)
        }
        // A retry that did not get as far as its batches leaves them to the next.
        (None, None) => BatchResults::new(&[], invocation.failed_batches(&result.unique_id)),
    }
}

fn node_result(result: &NodeResult, invocation: &Invocation) -> Json {
    let mut response = json!({});
    let partial = result
        .failed_batches
        .as_ref()
        .map(|batches| &batches.figures);
    if let Some(figures) = result.outcome().map(|outcome| &outcome.figures).or(partial) {
        response = json!(figures);
        response["_message"] = result.message().into();
        response["rows_affected"] =
            (figures.rows_inserted + figures.rows_updated + figures.rows_deleted).into();
    }
    let step = |name: &str| {
        json!([{
            "name": name,
            "started_at": timestamp(result.started_at),
            "completed_at": timestamp(result.started_at + result.elapsed),
        }])
    };
    let (status, timing) = match result.status {
        Status::Success(_) => ("success", step("execute")),
        Status::Compiled => ("success", step("compile")),
        Status::Error(_) => ("error", step("execute")),
        Status::PartialSuccess(_) => ("partial success", step("execute")),
        Status::Skipped { .. } => ("skipped", json!([])),
    };
    json!({
        "status": status,
        "timing": timing,
        "thread_id": format!("Thread-{}", result.thread),
        "execution_time": result.elapsed.as_secs_f64(),
        "adapter_response": response,
        "message": result.message(),
        "failures": null,
        "unique_id": result.unique_id,
        "compiled": result.compiled_sql.is_some(),
        "compiled_code": result.compiled_sql,
        "relation_name": result.relation.as_ref().map(|table| table.quoted()),
        "batch_results": batch_results(result, invocation),
    })
}

fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}

/// Replaces the file in one step, so that an orchestrator never reads half of it.
fn write(manifest: &Manifest, path: &Path, text: &str) -> Result<()> {
    let partial = path.with_extension(&manifest.invocation_id);
    std::fs::create_dir_all(path.parent().unwrap_or(&manifest.target_dir))
        .and_then(|()| std::fs::write(&partial, text))
        .and_then(|()| std::fs::rename(&partial, path))
        .map_err(|error| {
            drop(std::fs::remove_file(&partial));
            Error::File {
                path: project::display(path, &manifest.root),
                cause: format!("could not be written: {error}"),
            }
        })
}
