//! Observes a model's run: its span and timings, and for `explain --analyze` its plans.

use std::sync::Arc;

use datafusion::prelude::SessionContext;
use futures::future::BoxFuture;
use tracing::field::Empty;
use tracing::{Instrument, info_span};

use super::{Engine, Model, Outcome, RunOptions};
use crate::error::Result;
use crate::exec::{PlanProfile, Profiler};
use crate::phase;
use crate::table::Sandbox;

impl Engine {
    /// Awaits `run` within the span of `model`, and gives its outcome the time by phase.
    pub(super) fn observed<'a>(
        &self,
        model: &Model,
        run: BoxFuture<'a, Result<Outcome>>,
    ) -> BoxFuture<'a, Result<Outcome>> {
        let name = self.catalog.complete(&model.name.0).ok();
        let span = info_span!(
            target: "accrete",
            "run",
            model = name.map(tracing::field::display),
            version = Empty,
            rows_inserted = Empty,
            rows_updated = Empty,
            rows_deleted = Empty,
            files_read = Empty,
            bytes_read = Empty,
            bytes_written = Empty,
        );
        Box::pin(async move {
            let (outcome, timings) = phase::measure(run).instrument(span.clone()).await;
            let outcome = outcome?;
            span.record("version", outcome.version)
                .record("rows_inserted", outcome.figures.rows_inserted)
                .record("rows_updated", outcome.figures.rows_updated)
                .record("rows_deleted", outcome.figures.rows_deleted)
                .record("files_read", outcome.figures.files_read)
                .record("bytes_read", outcome.figures.bytes_read)
                .record("bytes_written", outcome.figures.bytes_written);
            Ok(Outcome { timings, ..outcome })
        })
    }

    /// Runs `model` in this process with its commits in a [`Sandbox`], and gives the plans that ran.
    pub(crate) async fn profile(
        &self,
        model: &Model,
        options: RunOptions,
    ) -> Result<(Outcome, Vec<PlanProfile>)> {
        let (sandbox, profiler) = (Arc::new(Sandbox::default()), Arc::new(Profiler::default()));
        let (mut engine, mut model) = (self.apart(), model.clone());
        engine.session = {
            let mut state = self.session.state();
            state.config_mut().set_extension(sandbox.clone());
            state.config_mut().set_extension(profiler.clone());
            SessionContext::new_with_state(state)
        };
        // A test before publishing may store its failures, through an engine with no sandbox.
        model.hooks.gates.clear();
        let run = engine.run_model(&model, options);
        let outcome = self.observed(&model, run).await;
        sandbox.discard().await;
        Ok((outcome?, profiler.plans()))
    }
}
