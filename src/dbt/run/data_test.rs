//! Runs a generic or singular test.

use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Float64Type};
use futures::future::BoxFuture;

use super::task::{NodeRun, subquery};
use super::unique_test::without_unique_groups;
use super::{Command, Invocation, NodeResult, Status};
use crate::dbt::project::{NodeId, NodeKind, Severity, StoreFailures, TestNode, Warning};
use crate::error::{Error, Result};
use crate::exec::collect;
use crate::{Action, Model, ModelContext, RunOptions};

/// Where the test's failing rows are stored. Its own config overrides `--store-failures`.
pub(super) fn storage(test: &TestNode, invocation: &Invocation) -> StoreFailures {
    test.store_failures
        .unwrap_or(match invocation.store_failures {
            true => StoreFailures::Table,
            false => StoreFailures::No,
        })
}

pub(super) async fn run(job: &NodeRun, test: &TestNode) -> Result<NodeResult> {
    let sql = job.query().await?;
    if let Some(result) = job.task.passed.lock().remove(&job.id) {
        return Ok(result);
    }
    match judge(job, test, &sql, None).await {
        // Plan the bare query, so that the error's line and column refer to the test's own SQL.
        Err(error @ (Error::Query(_) | Error::Unsupported { .. })) => Err(job
            .task
            .connection()
            .describe(&sql)
            .await
            .err()
            .unwrap_or(error)),
        judged => judged,
    }
}

/// Under `publish='after_tests'`, makes `model` commit only if its tests pass.
pub(super) fn before_publishing(job: &NodeRun, model: Model) -> Result<Model> {
    let tests = job
        .manifest()
        .graph
        .tests_before_publishing(job.id)
        .map_err(Error::Config)?;
    if tests.is_empty() {
        return Ok(model);
    }
    let job = job.clone();
    Ok(model.publish_after(move |staged| test_staged(job.clone(), tests.clone(), staged)))
}

fn test_staged(
    model: NodeRun,
    tests: Vec<NodeId>,
    staged: ModelContext,
) -> BoxFuture<'static, Result<()>> {
    Box::pin(async move {
        let (mut results, mut failures) = (Vec::new(), Vec::new());
        for id in tests {
            let job = model.task.job(id, Arc::default(), model.log.clone());
            let NodeKind::Test(test) = &job.node().kind else {
                continue;
            };
            let within = |cause: Error| cause.within(format!("the test {}", job.node().name));
            let sql = job
                .compile(id, job.rendering(&staged.connection()))
                .map_err(within)?
                .sql;
            let result = judge(&job, test, &sql, Some(&staged))
                .await
                .map_err(within)?;
            match &result.status {
                Status::Fail(_) => failures.push(result),
                Status::Warn(message) if model.task.invocation.command != Command::Build => {
                    let message = format!("the test {}: {message}", result.name);
                    model.warnings.add(Warning::new(Warning::TEST, message));
                }
                _ => results.push((id, result)),
            }
        }
        if !failures.is_empty() {
            results
                .iter()
                .for_each(|(id, _)| drop(model.task.passed.lock().remove(id)));
            let lines = failures
                .iter()
                .map(|it| format!("\n  {}: {}", it.name, it.message()));
            let message = format!(
                "the new rows fail the model's tests and are not published, so the table is as it was; mend the source or the model, and run again{}",
                lines.collect::<Vec<_>>().concat()
            );
            let tests = failures
                .into_iter()
                .map(|it| (it.name, it.failures.unwrap_or_default()));
            return Err(Error::TestsFailed {
                table: staged.name().to_string(),
                tests: tests.collect(),
                message,
            });
        }
        // A trial run may not commit what it staged, so its tests must run again.
        if !model.task.invocation.is_trial() {
            model.task.passed.lock().extend(results);
        }
        Ok(())
    })
}

/// Runs the test's query and applies its thresholds. With `staged`, it sees that model's uncommitted rows.
async fn judge(
    job: &NodeRun,
    test: &TestNode,
    sql: &str,
    staged: Option<&ModelContext>,
) -> Result<NodeResult> {
    let (engine, invocation) = (&job.task.project.engine, &job.task.invocation);
    let mut rows = subquery(sql);
    if let Some(limit) = test.limit {
        rows = format!("(select * from {rows} limit {limit})");
    }
    let storage = storage(test, invocation);
    let graph = &job.manifest().graph;
    if storage != StoreFailures::No
        && let Some(owner) = graph.model_of(&test.table).map(|id| &graph.nodes[id])
        && owner.resource.is_refable()
    {
        return Err(Error::Config(format!(
            "the test would store its failures in {}, which {} builds; give the test another `alias` or `schema`",
            test.table, owner.path
        )));
    }
    if storage == StoreFailures::Table {
        job.manifest().check_storing_failures(job.node())?;
    }
    let failing = format!("select * from {rows}");
    match storage {
        StoreFailures::Table => {
            let options = RunOptions {
                trial: invocation.is_trial(),
                refresh_mode: Some(crate::strategy::RefreshMode::Full),
                meter: job.meter.clone(),
                ..RunOptions::default()
            };
            let model = match staged {
                Some(staged) => {
                    let rows = staged.sql(&failing).await?;
                    Model::new(test.table.clone(), move |_| {
                        std::future::ready(Ok(rows.clone()))
                    })
                }
                None => Model::sql(test.table.clone(), failing),
            };
            if engine.run_with(&model, options).await?.action == Action::Built && staged.is_none() {
                rows = test.table.quoted();
            }
        }
        // This would empty the failures table of an earlier run, which a trial run must not touch.
        StoreFailures::View if !invocation.is_trial() => {
            engine.run_view(&test.table, &failing).await?;
        }
        _ => {}
    }
    let TestNode {
        fail_calc,
        warn_if,
        error_if,
        ..
    } = test;
    let query = format!(
        "select {fail_calc} as failures, {fail_calc} {warn_if} as should_warn, {fail_calc} {error_if} as should_error \
         from {rows} dbt_internal_test"
    );
    let verdict = match staged {
        Some(staged) => staged.sql(&query).await?,
        None => engine.query_with(&query, &job.meter).await?,
    };
    let (state, plan) = verdict.into_parts();
    let state = Arc::new(state);
    let verdict = collect(&state, &without_unique_groups(&state, plan).await?).await?;
    let number = |column: usize| {
        let values = cast(verdict.columns().get(column)?, &DataType::Float64).ok()?;
        let values = values.as_primitive_opt::<Float64Type>()?;
        (values.len() == 1 && values.is_valid(0)).then(|| values.value(0))
    };
    let Some(failures) = number(0) else {
        return Err(Error::Config(format!(
            "`fail_calc` must give one number, and `{fail_calc}` does not; use an aggregate, and wrap it in coalesce(.., 0) \
             if no rows make it NULL"
        )));
    };
    let holds = |column| number(column).is_some_and(|truth| truth != 0.0);
    let got = format!(
        "Got {failures} result{}",
        if failures == 1.0 { "" } else { "s" }
    );
    let status = if test.severity == Severity::Error && holds(2) {
        Status::Fail(format!("{got}, configured to fail if {error_if}"))
    } else if !holds(1) {
        Status::Pass
    } else if invocation.is_error(Warning::TEST) {
        Status::Fail(format!("{got}, configured to fail if {warn_if}"))
    } else {
        Status::Warn(format!("{got}, configured to warn if {warn_if}"))
    };
    let passed = matches!(status, Status::Pass);
    Ok(NodeResult {
        failures: Some(if passed { 0 } else { failures.round() as i64 }),
        relation: (storage != StoreFailures::No).then(|| test.table.clone()),
        cost: Some(job.meter.figures(Default::default())),
        ..NodeResult::new(job.node(), status)
    })
}
