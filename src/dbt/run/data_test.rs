//! Runs a generic or singular test.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::task::{NodeRun, subquery};
use super::{Command, Invocation, NodeResult, Status};
use crate::dbt::project::{NodeId, NodeKind, Severity, StoreFailures, TestNode, Warning};
use crate::engine::{Check, FAILING_ROWS};
use crate::error::{Error, Result};
use crate::sql::quote;
use crate::strategy::RefreshMode;
use crate::{Model, ModelContext, RunOptions};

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
    let TestNode {
        fail_calc,
        warn_if,
        error_if,
        ..
    } = test;
    let verdict = format!(
        "select {fail_calc} as failures, {fail_calc} {warn_if} as should_warn, {fail_calc} {error_if} as should_error \
         from {} dbt_internal_test",
        quote(FAILING_ROWS)
    );
    let query = format!("select * from {}", subquery(sql));
    let check = Check {
        query: &query,
        limit: test.limit,
        summary: (!test.fails_on_any_row()).then_some(&verdict),
        ..job.check(test.refresh_mode)
    };
    let latest = || engine.checker(&job.meter, invocation.is_trial());
    let checker = staged.map_or_else(latest, ModelContext::checker);
    let mut checked = job.run_check(&checker, &check).await?;
    let method = checked.method;
    let failing = |limit: Option<u64>| match limit {
        Some(limit) => format!("{query} limit {limit}"),
        None => query.clone(),
    };
    match storage {
        StoreFailures::Table if checker.is_stored(&checked, &test.table).await? => {}
        StoreFailures::Table if checked.rows == 0 => {
            store(job, test, failing(Some(0)), RefreshMode::Full, staged).await?;
        }
        StoreFailures::Table => {
            store(job, test, failing(test.limit), check.mode, staged).await?;
            // The query may give other rows each time, and the verdict is on those that are kept.
            if staged.is_none() && !invocation.is_trial() {
                let stored = Check {
                    part: 1,
                    query: &format!("select * from {}", test.table.quoted()),
                    ..check
                };
                checked = job.run_check(&latest(), &stored).await?;
            }
        }
        // This would empty the failures table of an earlier run, which a trial run must not touch.
        StoreFailures::View if !invocation.is_trial() => {
            engine.run_view(&test.table, &failing(test.limit)).await?;
        }
        _ => {}
    }
    let number = |column: usize| match check.summary {
        Some(_) => *checked.summary.get(column)?,
        None => Some(checked.rows as f64),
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
        check_method: Some(method),
        cost: Some(job.meter.figures(Default::default())),
        ..NodeResult::new(job.node(), status)
    })
}

/// Makes the test's table hold the rows of `query`.
async fn store(
    job: &NodeRun,
    test: &TestNode,
    query: String,
    mode: RefreshMode,
    staged: Option<&ModelContext>,
) -> Result<()> {
    let (model, mode) = match staged {
        Some(staged) => {
            let rows = staged.sql(&query).await?;
            let rows = move |_| std::future::ready(Ok(rows.clone()));
            (Model::new(test.table.clone(), rows), RefreshMode::Full)
        }
        None => (Model::sql(test.table.clone(), query), mode),
    };
    let options = RunOptions {
        trial: job.task.invocation.is_trial(),
        refresh_mode: Some(mode),
        meter: job.meter.clone(),
        ..RunOptions::default()
    };
    let engine = &job.task.project.engine;
    engine.run_with(&model, options).await.map(drop)
}
