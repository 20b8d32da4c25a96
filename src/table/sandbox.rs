//! Stands in for the Delta log during `explain --analyze`, so that a whole run changes nothing.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::execution::SessionState;
use parking_lot::Mutex;

use super::{Commit, Staged, TableVersion};
use crate::error::Result;
use crate::storage::Location;

/// As an extension of a session's config, it takes the session's commits. Only that session sees them.
#[derive(Debug, Default)]
pub(crate) struct Sandbox {
    /// The latest version of each table that was committed to, by its location.
    versions: Mutex<HashMap<String, Arc<TableVersion>>>,
    /// The owners of those versions' new files.
    staged: Mutex<Vec<Arc<Staged>>>,
}

impl Sandbox {
    pub fn of(state: &SessionState) -> Option<Arc<Self>> {
        state.config().get_extension()
    }

    pub fn version(&self, table: &Location) -> Option<Arc<TableVersion>> {
        self.versions.lock().get(&table.to_string()).cloned()
    }

    /// Takes the place of [`Staged::commit`] for `whole`, whose files belong to `steps`.
    pub async fn commit(
        &self,
        table: &Location,
        whole: &Staged,
        steps: Vec<Arc<Staged>>,
    ) -> Result<Commit> {
        self.staged.lock().extend(steps);
        let next = whole.next().await?;
        let version = next.number();
        self.versions.lock().insert(table.to_string(), next);
        Ok(Commit::Done { version })
    }

    /// Deletes the files of all its commits.
    pub async fn discard(&self) {
        let all = std::mem::take(&mut *self.staged.lock());
        for staged in all {
            staged.discard().await;
        }
    }
}
