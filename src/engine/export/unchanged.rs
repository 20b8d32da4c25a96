//! Leaves an external model's files as they are while they still equal its query, so that their readers see no change.

use datafusion::logical_expr::LogicalPlan;
use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::Export;
use crate::catalog::{Copies, InputRecorder, InputVersions, ReadBudget, hash_of};
use crate::engine::attempt::Attempt;
use crate::engine::fingerprint::Fingerprint;
use crate::error::Result;
use crate::sources::stamp_of_all;
use crate::sql::lineage::varying_function;
use crate::strategy::RefreshMode;
use crate::table::{Sandbox, Staged};

/// The state of the version that marks the model's name.
#[derive(Serialize, Deserialize)]
struct State {
    export: Option<Exported>,
}

#[derive(Serialize, Deserialize)]
struct Exported {
    /// A hash of the query and of the export's options.
    logic: String,
    inputs: InputVersions,
    /// A hash of the stamps of the files that were written.
    output: String,
}

/// An export that gives the same files for as long as its inputs do not change.
pub(in crate::engine) struct Repeatable<'a> {
    attempt: &'a Attempt,
    export: &'a Export,
    logic: String,
    recorder: InputRecorder,
}

impl<'a> Repeatable<'a> {
    pub fn of(
        attempt: &'a Attempt,
        export: &'a Export,
        query: &LogicalPlan,
        fingerprint: Fingerprint,
    ) -> Option<Self> {
        let is_versioned = fingerprint.function.is_none() || attempt.model.logic.is_some();
        let is_repeatable = is_versioned
            && fingerprint.untracked.is_none()
            && varying_function(query).is_none()
            && attempt.model.refresh_mode != RefreshMode::Full
            && !(export.keeps_earlier || attempt.transaction.trial)
            && Sandbox::of(attempt.scope.state()).is_none();
        let inputs = attempt.inputs_of(query).into_iter().filter_map(|it| it.1);
        is_repeatable.then(|| Self {
            attempt,
            export,
            logic: format!(
                "{:032x}",
                hash_of([fingerprint.hash, format!("{export:?}")])
            ),
            recorder: InputRecorder::new(inputs, Copies::None),
        })
    }

    async fn output(&self) -> Result<String> {
        let scope = &self.attempt.scope;
        let place = scope.catalog().locate(&self.export.location)?;
        stamp_of_all(&place, self.export.is_folder(), scope.meter()).await
    }

    /// Whether the last run has written what this one would, and nothing has touched its files since.
    pub fn is_up_to_date(&mut self) -> BoxFuture<'_, Result<bool>> {
        Box::pin(async move {
            let Some(mark) = self.attempt.scope.version(&self.attempt.name).await? else {
                return Ok(false);
            };
            let state: Option<State> = mark.state().await.unwrap_or_default();
            let Some(last) = state.and_then(|it| it.export) else {
                return Ok(false);
            };
            self.recorder.before = last.inputs;
            Ok(last.logic == self.logic
                && self.recorder.is_unchanged().await
                && self.output().await.is_ok_and(|it| it == last.output))
        })
    }

    /// Has `mark` record the files, which have just been written.
    pub fn record<'b>(&'b self, mark: &'b Staged) -> BoxFuture<'b, Result<()>> {
        Box::pin(async move {
            let mut inputs = self.recorder.versions();
            (self
                .recorder
                .add_contents(&mut inputs, ReadBudget::SMALL, None))
            .await;
            self.recorder.confirm(&mut inputs).await;
            // The credentials may allow no more than writing.
            let Ok(output) = self.output().await else {
                return Ok(());
            };
            let logic = self.logic.clone();
            let export = Some(Exported {
                logic,
                inputs,
                output,
            });
            mark.keep_state(State { export }).await
        })
    }
}
