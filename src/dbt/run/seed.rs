//! Loads a seed.

use std::sync::Arc;

use datafusion::arrow::array::{Array, RecordBatch};
use datafusion::arrow::datatypes::DataType;
use datafusion::prelude::DataFrame;
use itertools::Itertools;
use xxhash_rust::xxh3::Xxh3;

use super::task::NodeRun;
use super::{Command, materialize};
use crate::dbt::project::{NodeId, SeedNode, StoredConfig};
use crate::delta::{show_value, stored_type};
use crate::error::{Error, Result, Warning};
use crate::exec::row_hashes;
use crate::sources::seed::Seed;
use crate::sql::quote;
use crate::{Action, Figures, Model, Outcome, RunOptions, sql};

pub(super) async fn load(job: &NodeRun, seed: &SeedNode) -> Result<Outcome> {
    let (project, invocation) = (&job.task.project, &job.task.invocation);
    if invocation.command == Command::Optimize {
        return optimize(job, seed).await;
    }
    let mut rows = read(job, job.id, seed).await?;
    if invocation.empty {
        rows = rows.slice(0, 0);
    }
    let (name, version) = (format!("{} (rows)", job.node().unique_id), version(&rows));
    project.engine.register_with_json(&name, rows)?;
    let query = format!("select * from {}", quote(&name));
    let mut model = Model::sql(seed.table.clone(), query);
    model.data_version = version;
    let (model, stored) = (
        super::data_test::before_publishing(job, model)?,
        StoredConfig::table(),
    );
    let options = RunOptions {
        full_refresh: seed.full_refresh.unwrap_or(invocation.full_refresh),
        ..job.options(&stored)
    };
    let mut outcome =
        materialize::stored(project, job.id, &stored, model, options, &job.log).await?;
    // A seed is always loaded whole, which needs no reason.
    if let Action::Rebuilt { .. } = outcome.action {
        outcome.action = Action::Built;
    }
    Ok(outcome)
}

/// A hash of `rows` in their order, however their file spells them.
fn version(rows: &RecordBatch) -> Option<String> {
    let mut hasher = Xxh3::new();
    for hash in row_hashes(rows.columns(), rows.num_rows()).ok()? {
        hasher.update(&hash.to_le_bytes());
    }
    Some(format!("{:032x}", hasher.digest128()))
}

/// The rows of the seed `id`, in their types.
pub(super) async fn read(job: &NodeRun, id: NodeId, seed: &SeedNode) -> Result<RecordBatch> {
    let node = &job.manifest().graph.nodes[id];
    let fail = |cause: String| Error::file(&node.path, cause);
    let flags = &job.manifest().flags;
    let float_is_double = flags
        .get("duckdb_float_as_double")
        .is_some_and(|on| *on == true);
    let (mut types, mut spellings) = (Vec::new(), Vec::new());
    for (column, written) in &seed.column_types {
        let spelling = match written.trim() {
            float if float_is_double && float.eq_ignore_ascii_case("float") => "double",
            other => other,
        };
        let data_type = declared_type(spelling)
            .map_err(|cause| fail(format!("`column_types` of `{column}`: {cause}")))?;
        if stored_type(column, &data_type).is_err() {
            return Err(fail(format!(
                "`column_types` of `{column}`: a Delta table cannot store the type {spelling}; use varchar, and cast it in a model"
            )));
        }
        types.push((column.as_str(), data_type));
        spellings.push(spelling);
    }
    let bytes = tokio::fs::read(&seed.file).await;
    let bytes = bytes.map_err(|error| fail(format!("cannot be read: {error}")))?;
    let file = Seed::read(&bytes, seed.delimiter.as_deref(), &types).map_err(fail)?;
    for warning in &file.warnings {
        job.meter.warn(Warning::file(&node.path, warning));
    }
    let fields = file.rows.schema_ref().fields();
    let casts: Vec<Option<&str>> = (fields.iter().zip(&file.declared))
        .map(|(field, place)| {
            let ((_, to), spelling) = types.get((*place)?).zip(spellings.get((*place)?))?;
            (field.data_type() != to).then_some(*spelling)
        })
        .collect();
    if casts.iter().all(Option::is_none) {
        return Ok(file.rows);
    }
    let columns = fields.iter().zip(&casts).map(|(field, cast)| {
        let name = quote(field.name());
        match cast {
            None => name,
            // `try_cast` would turn a bad element into a nested NULL, which the check below would miss.
            Some(to) if declared_type(to).is_ok_and(|it| it.is_nested()) => {
                format!("cast({name} as {to}\n) as {name}")
            }
            Some(to) => format!("try_cast({name} as {to}\n) as {name}"),
        }
    });
    let (engine, name) = (
        &job.task.project.engine,
        format!("{} (text)", node.unique_id),
    );
    let query = format!("select {} from {}", columns.format(", "), quote(&name));
    engine.register_batches(&name, vec![file.rows.clone()])?;
    let rows = collect(engine.query_with_json(&query, &Arc::default()).await?).await?;
    for (field, texts, values, cast) in
        itertools::izip!(fields, file.rows.columns(), rows.columns(), casts)
    {
        let mut lines = file.lines.iter().enumerate().take(values.len());
        if let Some(to) = cast
            && let Some((row, line)) =
                lines.find(|(row, _)| texts.is_valid(*row) && values.is_null(*row))
        {
            return Err(fail(format!(
                "line {line}: {} in column `{}` cannot be read as {to}; correct it, or change `column_types`",
                show_value(texts.as_ref(), row),
                field.name()
            )));
        }
    }
    Ok(rows)
}

/// Compacts a seed's table. An unchanged seed is never reloaded, so nothing else would.
async fn optimize(job: &NodeRun, seed: &SeedNode) -> Result<Outcome> {
    let engine = &job.task.project.engine;
    if !engine.is_table(&seed.table).await? {
        return Ok(unchanged(job));
    }
    let query = format!("from {}", seed.table.quoted());
    let model = Model::sql(seed.table.clone(), query);
    engine.optimize(&model, &job.meter).await
}

fn unchanged(job: &NodeRun) -> Outcome {
    Outcome {
        action: Action::Unchanged,
        version: None,
        figures: job.meter.figures(Figures::default()),
        timings: Default::default(),
        cluster_tasks: job.meter.cluster_tasks(),
        warnings: Vec::new(),
        batches: Vec::new(),
    }
}

/// A type as a YAML file names it.
pub(super) fn declared_type(name: &str) -> Result<DataType> {
    Ok(sql::data_type(name)?)
}

/// All rows as one batch.
pub(super) async fn collect(rows: DataFrame) -> Result<RecordBatch> {
    let (state, plan) = rows.into_parts();
    crate::exec::collect(&state.into(), &plan).await
}
