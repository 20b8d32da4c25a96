//! The files under `target/`. Only `retry` reads one back, so they can be deleted at any time.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use chrono::{DateTime, SecondsFormat, Utc};
use serde_json::{Value as Json, json};

use super::arguments::Arguments;
use super::results::{NodeResult, RunResults, Status};
use super::retry::BatchResults;
use super::{Command, Invocation, freshness};
use crate::dbt::project::{DBT_VERSION, Manifest, Node};
use crate::error::{Error, Result};
use crate::redact::remove_credentials;

pub(super) const RUN_RESULTS: &str = "run_results.json";

/// Saves a node's SQL where dbt does, and returns the path.
pub(super) fn write_compiled(manifest: &Manifest, node: &Node, sql: &str) -> Result<PathBuf> {
    // For a model path outside the project, `..` could lead out of `target/` and overwrite the model itself.
    let below = node.compiled_path();
    let parts = Path::new(&below).components();
    let mut path = manifest.target_dir.join("compiled");
    path.extend(parts.filter(|part| matches!(part, Component::Normal(_))));
    if !std::fs::read(&path).is_ok_and(|old| old == sql.as_bytes()) {
        manifest.write_artifact(&path, |out| out.write_all(sql.as_bytes()))?;
    }
    Ok(path)
}

/// Writes `manifest.json`, and `run_results.json` or `sources.json`, in dbt's schemas.
pub(super) fn write_json(
    manifest: &Manifest,
    invocation: &Invocation,
    run: &RunResults,
) -> Result<()> {
    if invocation.write_json == Some(false) {
        return Ok(());
    }
    let results = run.results.iter();
    let mut document = json!({
        "metadata": {
            "dbt_schema_version": "https://schemas.getdbt.com/dbt/run-results/v6.json",
            "dbt_version": DBT_VERSION,
            "generated_at": timestamp(Utc::now()),
            "invocation_id": manifest.invocation_id,
            "invocation_started_at": timestamp(manifest.started_at),
            "env": {},
        },
        "elapsed_time": run.elapsed.as_secs_f64(),
    });
    let path = if invocation.command == Command::Freshness {
        document["metadata"]["dbt_schema_version"] =
            "https://schemas.getdbt.com/dbt/sources/v3.json".into();
        document["results"] = results
            .filter_map(|it| freshness::entry(manifest, it))
            .collect();
        (invocation.output.clone()).unwrap_or_else(|| manifest.target_dir.join("sources.json"))
    } else {
        document["results"] = results.map(|it| node_result(it, invocation)).collect();
        document["args"] =
            serde_json::to_value(Arguments::new(manifest, invocation)).map_err(Error::internal)?;
        // dbt's schema allows extra keys only here and in `adapter_response`.
        if !run.warnings.is_empty() {
            document["args"]["warnings"] = json!(run.warnings);
        }
        manifest.target_dir.join(RUN_RESULTS)
    };
    remove_credentials(&mut document);
    manifest.write_artifact(&path, |out| {
        serde_json::to_writer_pretty(&mut *out, &document)?;
        writeln!(out)
    })?;
    let compiled: HashMap<_, _> = (run.results.iter())
        .filter_map(|it| {
            Some((
                manifest.graph.by_id(&it.unique_id)?,
                it.compiled_sql.as_deref()?,
            ))
        })
        .collect();
    manifest.write_manifest(&compiled)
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
        // A retry that failed before its batches started passes them on to the next retry.
        (None, None) => BatchResults::new(&[], invocation.failed_batches(&result.unique_id)),
    }
}

/// A node's entry in `run_results.json`.
pub(super) fn node_result(result: &NodeResult, invocation: &Invocation) -> Json {
    let message = Some(result.message()).filter(|_| !matches!(result.status, Status::Pass));
    json!({
        "status": result.status_name(),
        "timing": timing(result),
        "thread_id": thread_id(result),
        "execution_time": result.elapsed.as_secs_f64(),
        "adapter_response": adapter_response(result),
        "message": message,
        "failures": result.failures,
        "unique_id": result.unique_id,
        "compiled": result.compiled_sql.is_some(),
        "compiled_code": result.compiled_sql,
        "relation_name": result.relation.as_ref().map(|table| table.quoted()),
        "batch_results": batch_results(result, invocation),
    })
}

pub(super) fn adapter_response(result: &NodeResult) -> Json {
    let mut response = result.figures().map_or_else(|| json!({}), |it| json!(it));
    if !result.warnings.is_empty() {
        response["warnings"] = result.warnings.iter().map(crate::Project::reword).collect();
    }
    if !result.timings.total().is_zero() {
        response["phase_seconds"] = json!(result.timings);
    }
    if let Some(method) = result.check_method {
        response["check"] = json!(method);
    }
    let Some(figures) = result.figures() else {
        return response;
    };
    response["_message"] = result.message().into();
    if let Some(outcome) = result.outcome().filter(|it| !it.cluster_tasks.is_empty()) {
        response["cluster_tasks"] = json!(outcome.cluster_tasks);
    }
    // As in dbt, `rows_affected` of a rebuild counts only the rows written.
    let deleted = match result.outcome() {
        Some(outcome) if outcome.action.replaces_all_rows() => 0,
        _ => figures.rows_deleted,
    };
    response["rows_affected"] = (figures.rows_inserted + figures.rows_updated + deleted).into();
    response
}

/// dbt's two phases. A node renders as it runs, so `compile` is the sum of its renderings, put first.
pub(super) fn timing(result: &NodeResult) -> Json {
    let entry = |name: &str, start, end| json!({"name": name, "started_at": timestamp(start), "completed_at": timestamp(end)});
    let (start, end) = (result.started_at, result.started_at + result.elapsed);
    let compiled = start + result.timings.compile;
    match result.status {
        Status::Skipped { .. } => json!([]),
        Status::Compiled => json!([entry("compile", start, end)]),
        _ => json!([
            entry("compile", start, compiled),
            entry("execute", compiled, end)
        ]),
    }
}

pub(super) fn thread_id(result: &NodeResult) -> String {
    match result.resource_type {
        "operation" => "main".to_owned(),
        _ => format!("Thread-{}", result.thread),
    }
}

pub(super) fn timestamp(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}
