//! Keeps `lookback='auto'` from building a batch again that would lose the rows of expired files.

use datafusion::common::DFSchema;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, ident, lit};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::lookback::InputRecord;
use super::plan::InputChanges;
use super::schedule::Batches;
use super::source::BatchSource;
use super::state::{BatchState, Spans};
use crate::catalog::Scope;
use crate::drift::Expiry;
use crate::engine::attempt::Attempt;
use crate::error::{Error, Result, Warning};
use crate::strategy::{Batch, Microbatch};

/// More spans than this are taken as one, to keep an expression shallow.
const MOST_SPANS: usize = 64;

/// Those of `batches` that can be rebuilt without losing history. The others are skipped with a
/// warning, but the run fails if it asked for one of them, or if one has late rows.
pub(super) fn without_history_loss<'a>(
    source: &'a BatchSource,
    choice: &'a Batches,
    changes: &'a InputChanges,
    batches: Vec<Batch>,
) -> BoxFuture<'a, Result<Vec<Batch>>> {
    Box::pin(async move {
        let (mut build, mut kept, watch) = (Vec::new(), Vec::new(), &changes.watch);
        for batch in batches {
            let has_expired = watch.expired.overlaps(&batch.span);
            // A batch that is still due was compared when the change came, and need not be on each run.
            let was_compared =
                has_expired && *choice == Batches::Due && !changes.touched.overlaps(&batch.span);
            let would_lose = (has_expired || watch.unwatched.overlaps(&batch.span))
                && has_rows(source, &batch).await?
                && (was_compared || loses_rows(source, &batch, has_expired).await?);
            match would_lose {
                true => kept.push(batch),
                false => build.push(batch),
            }
        }
        if kept.is_empty() {
            return Ok(build);
        }
        let loss = |files, message| Error::HistoryLoss {
            table: source.attempt.name.to_string(),
            rows: None,
            files,
            message,
        };
        if matches!(choice, Batches::Between(_)) {
            let (which, cause, files) = describe(&kept, watch);
            return Err(loss(
                files,
                format!(
                    "{which} rows that would be dropped or changed, since {cause}, and the table may hold their only copy. Nothing was written; \
                 bring the files back, leave that time out of Batches::Between, or add RunOptions::allow_deletes to give those rows up"
                ),
            ));
        }
        let late = kept.iter().filter(|it| changes.landed.overlaps(&it.span));
        let late = late.cloned().collect_vec();
        if !late.is_empty() {
            let (which, cause, files) = describe(&late, watch);
            return Err(loss(
                files,
                format!(
                    "{which} late rows, but {cause}, and building it again would lose rows of which the table may hold the only copy. Nothing was written; \
                 bring the files back, or run with RunOptions::allow_deletes to give the stored rows up. \
                 To go on without the late rows, run once with a Batches::Between that leaves that time out"
                ),
            ));
        }
        let (which, cause, files) = describe(&kept, watch);
        let message = format!(
            "{which} late rows or other changes, which are left out, since {cause} and building it again would lose their rows; \
             bring the files back, or run with RunOptions::allow_deletes to give those rows up"
        );
        (source.attempt.scope.meter()).warn(Warning::HistoryKept { files, message });
        Ok(build)
    })
}

/// The start of a sentence about `batches`, the reason why they would lose rows, and the files that have gone.
fn describe(batches: &[Batch], watch: &InputRecord) -> (String, String, Vec<String>) {
    let which = match batches {
        [first, .., last] => format!("{} batches from {first} to {last} have", batches.len()),
        _ => format!("the batch {} has", batches.iter().format("")),
    };
    let gone = watch.gone_files(|fed| batches.iter().any(|batch| fed.overlaps(&batch.span)));
    let cause = match gone.is_empty() {
        true => "source files of that time may have gone".to_owned(),
        false => format!("source files of that time have gone ({gone})"),
    };
    (which, cause, gone.paths)
}

async fn has_rows(source: &BatchSource, batch: &Batch) -> Result<bool> {
    let Some(table) = &source.stored else {
        return Ok(false);
    };
    let rows = Scope::scan(&source.attempt.name, table)?;
    let (event_time, _) = source.settings.column(rows.schema())?;
    let first = LogicalPlanBuilder::new(batch.filter(rows, event_time)?).limit(0, Some(1))?;
    Ok(source.attempt.planner().count(first).await? > 0)
}

async fn loses_rows(source: &BatchSource, batch: &Batch, has_expired: bool) -> Result<bool> {
    match compare(source.clone(), batch.clone(), has_expired).await {
        // The query may read what a pre-hook has yet to create.
        Err(_) if !source.attempt.model.hooks.pre.is_empty() => {
            let (own, batch) = (source.clone(), batch.clone());
            let compared = source.attempt.after_dry_hooks(move |dry| {
                let attempt = dry.clone();
                compare(BatchSource { attempt, ..own }, batch, has_expired)
            });
            compared.await
        }
        loses => loses,
    }
}

fn compare(
    source: BatchSource,
    batch: Batch,
    has_expired: bool,
) -> BoxFuture<'static, Result<bool>> {
    Box::pin(async move {
        let Some(table) = &source.stored else {
            return Ok(false);
        };
        let (rows, _) = source.plan(&batch).await?;
        let lost = source
            .attempt
            .rows_lost(table, &rows, Some(&batch), has_expired);
        Ok(lost.await? > 0)
    })
}

/// Which of the rows of a model that follows its inputs were made of files that have gone.
pub(in crate::engine) fn expiry<'a>(
    attempt: &'a Attempt,
    settings: &'a Microbatch,
    columns: &'a DFSchema,
) -> BoxFuture<'a, Result<Expiry>> {
    Box::pin(async move {
        let table = attempt.table().await?;
        let state = BatchState::of(table.as_deref(), settings).await?;
        let watch = InputChanges::of(attempt, settings, &state, true)
            .await?
            .watch;
        let event_time = ident(settings.column(columns)?.1.name());
        let within = |spans: &Spans| -> Result<Expr> {
            let all = Batch::all_time(settings.calendar).span;
            let spans = spans
                .iter()
                .map(|it| it.start.max(all.start)..it.end.min(all.end));
            let mut spans = spans.collect_vec();
            if spans.len() > MOST_SPANS {
                spans = Vec::from_iter(Some(spans[0].start..spans[spans.len() - 1].end));
            }
            spans.into_iter().try_fold(lit(false), |others, span| {
                let window = Batch::spanning(settings.calendar, span);
                Ok(others.or(window.holds(event_time.clone(), columns)?))
            })
        };
        let mut perhaps = watch.unwatched.clone();
        perhaps.add(&watch.expired);
        Ok(Expiry {
            perhaps: within(&perhaps)?,
            surely: within(&watch.expired)?,
            gone: watch.gone_files(|_| true),
            ..Expiry::of_all(false, false)
        })
    })
}
