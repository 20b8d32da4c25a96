//! Completes what a stateful run records of its source files, once it has read their rows.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::attempt::Attempt;
use super::model::Materialization;
use super::stateful::State;
use super::transaction::StagedWrite;
use super::{Action, Model, REFRESH};
use crate::catalog::{InputRecorder, InputVersions, ReadBudget};
use crate::error::Result;
use crate::figures::Figures;
use crate::table::{Edit, NewSchema, Staged};

impl Model {
    /// Whether a later run asks what has changed in the inputs of this one.
    pub(super) fn records_inputs(&self) -> bool {
        match &self.materialization {
            Materialization::Microbatch(settings) => settings.follows_inputs,
            Materialization::Files(_) => true,
            _ => self.is_stateful(),
        }
    }
}

impl State {
    pub(super) fn inputs(&mut self) -> Option<&mut InputVersions> {
        Some(&mut self.consumed.as_mut()?.inputs)
    }
}

impl Attempt {
    /// Adds the hashes and copies that the run's size has earned, and drops those of files that changed under it.
    /// Tells whether that has changed `state`.
    async fn complete(&self, recorder: &InputRecorder, state: &mut State, staged: &Staged) -> bool {
        let Some(inputs) = state.inputs() else {
            return false;
        };
        let before = inputs.clone();
        if let Some(budget) = ReadBudget::after_writing(self.scope.meter().bytes_written()) {
            recorder.add_contents(inputs, budget, Some(staged)).await;
        }
        recorder.confirm(inputs).await;
        *inputs != before
    }

    /// Completes `state`, which was written beside the rows of `staged`.
    pub(super) fn amend_inputs<'a>(
        &'a self,
        recorder: &'a InputRecorder,
        mut state: State,
        staged: &'a Staged,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match self.complete(recorder, &mut state, staged).await {
                true => staged.amend_state(state).await,
                false => Ok(()),
            }
        })
    }

    /// Completes `state`, and commits it with the rows of `staged`.
    pub(super) fn keep_inputs<'a>(
        &'a self,
        recorder: &'a InputRecorder,
        mut state: State,
        staged: &'a Staged,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            if let Some(inputs) = state.inputs() {
                recorder.add_contents(inputs, ReadBudget::SMALL, None).await;
            }
            self.complete(recorder, &mut state, staged).await;
            staged.keep_state(state).await
        })
    }

    /// For a run with nothing to do. If it had to read much to see that, it records the files' new stamps, and
    /// spares the next run the same.
    pub(super) fn restamp<'a>(
        &'a self,
        recorder: &'a InputRecorder,
    ) -> BoxFuture<'a, Result<Option<StagedWrite>>> {
        Box::pin(async move {
            let versions = recorder.restamped().filter(|_| !self.transaction.trial);
            let Some((versions, table)) = versions.zip(self.table().await?) else {
                return Ok(None);
            };
            let mut state: State = table.state().await?.unwrap_or_default();
            let Some(inputs) = state.inputs() else {
                return Ok(None);
            };
            *inputs = versions;
            let staged = Arc::new(self.staged(NewSchema::Keep(table.schema().clone())).await?);
            let kept = async {
                staged.carry_state(Edit::Layout).await?;
                staged.keep_state(state).await?;
                Ok(Figures::default())
            };
            let strategy = self.model.strategy().map_or(REFRESH, |it| it.name()).into();
            let action = Action::Incremented { strategy };
            StagedWrite::of(&staged, action, kept.await).await.map(Some)
        })
    }
}
