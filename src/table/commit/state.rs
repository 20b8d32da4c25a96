//! Stages a table's state and its state tables apart from its rows, so that both can be written at once.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::{NewSchema, Staged};
use crate::error::Result;
use crate::storage::{Location, Meter};
use crate::table::{STATE_TABLES, StateTable, TableVersion};

/// The files of a state that no change has [adopted](Staged::adopt) yet.
pub(crate) struct StagedState(Staged);

impl StagedState {
    pub fn new(table: &Location, meter: &Arc<Meter>) -> Result<Self> {
        Staged::new(table, None, NewSchema::View, meter).map(Self)
    }

    /// Starts a state table, or its version after `base`. It must be [finished](Self::finish), even if it fails.
    pub fn start(&self, base: Option<Arc<TableVersion>>, next: NewSchema) -> Result<Staged> {
        // The folder's traffic is counted already, and these are no rows of the model's.
        let folder = self.0.location.join(STATE_TABLES)?;
        Staged::new(&folder, base, next, &Arc::default())
    }

    /// Takes over the files of a state table.
    pub fn finish(&self, table: &Staged) -> Result<StateTable> {
        let written = std::mem::take(&mut table.edits.lock().written);
        let added = table.files_beyond_base().into_iter();
        let mut edits = self.0.edits.lock();
        edits.written.extend(written);
        (edits.state_files).extend(added.map(|name| STATE_TABLES.to_owned() + &name));
        Ok(StateTable::of(&table.preview()?))
    }

    /// Writes the state, unless `base` has the same.
    pub async fn write(&self, base: Option<&TableVersion>, state: impl Serialize) -> Result<()> {
        self.0.keep_state_after(base, state).await
    }

    /// What owns its files until they are adopted.
    pub fn owner(&self) -> &Staged {
        &self.0
    }

    pub async fn discard(&self) {
        self.0.discard().await;
    }
}

impl Staged {
    /// Like [`reserve`](Self::reserve), for a file that the state lists, and that goes if a later step ends it.
    pub fn reserve_for_state(&self, name: &str) -> Result<Location> {
        self.edits.lock().copies.push(name.to_owned());
        self.reserve(name)
    }

    /// Commits `state` in place of the one that was [adopted](Self::adopt).
    pub async fn amend_state(&self, state: impl Serialize) -> Result<()> {
        let earlier = self.edits.lock().state.take();
        self.keep_state(state).await?;
        if let Some((name, true)) = earlier {
            self.delete_files(vec![self.location.join(&name)?]).await;
        }
        Ok(())
    }

    /// Commits `state` with the rows, which took `duration` to stage, and deletes its files on rollback.
    pub fn adopt(&self, state: StagedState, duration: Duration) {
        let (state, mut edits) = (state.0.edits.into_inner(), self.edits.lock());
        (edits.state, edits.state_files) = (state.state, state.state_files);
        edits.written.extend(state.written);
        edits.copies.extend(state.copies);
        edits.duration = Some(duration);
    }
}
