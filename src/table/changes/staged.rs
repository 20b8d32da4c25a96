//! The steps that lead to a staged version. They stand in for the log entry that it does not have yet.

use std::sync::Arc;

use super::commits::{Commit, Files, keeps_columns};
use crate::delta::log::{Actions, Add, Remove, RowChangeFiles};
use crate::error::{Error, Result};
use crate::table::TableVersion;

/// What one step does to a table's files.
#[derive(Debug)]
pub(in crate::table) struct Step {
    pub added: Vec<Add>,
    /// Each with Delta's `dataChange`.
    pub removed: Vec<(Add, bool)>,
    pub row_changes: Option<RowChangeFiles>,
}

#[derive(Debug, Clone)]
pub(in crate::table) struct StagedSteps {
    /// The version before the first step. `None` for a new table.
    committed: Option<Arc<TableVersion>>,
    steps: Vec<Arc<Step>>,
    /// Whether every column of `committed` reads the same after them.
    keeps_columns: bool,
}

impl TableVersion {
    /// Notes that this version is what `step` makes of `base`.
    pub(in crate::table) fn follow_step(&mut self, base: Option<&Arc<Self>>, step: Step) {
        let earlier = base.and_then(|base| base.staged.clone());
        let mut staged = earlier.unwrap_or_else(|| StagedSteps {
            committed: base.cloned(),
            steps: Vec::new(),
            keeps_columns: true,
        });
        staged.keeps_columns &= base.is_some_and(|it| keeps_columns(&it.metadata, &self.metadata));
        if !step.added.is_empty() || !step.removed.is_empty() {
            staged.steps.push(Arc::new(step));
        }
        self.staged = Some(staged);
    }

    /// The number of a version in the log that has these files, once they are committed. All steps commit as one.
    pub fn logged_number(&self) -> u64 {
        let Some(staged) = &self.staged else {
            return self.version;
        };
        let commits = u64::from(!staged.steps.is_empty());
        (staged.committed.as_ref()).map_or(0, |it| it.version + commits)
    }
}

impl StagedSteps {
    /// See [`TableVersion::commits_since`].
    pub(super) async fn since(&self, number: u64, digest: &str) -> Result<(Files, Vec<Commit>)> {
        let committed = self.committed.as_ref().filter(|_| self.keeps_columns);
        let committed =
            committed.ok_or_else(|| Error::NotFound("its columns have changed".into()))?;
        let (files, mut commits) = if committed.digest() == digest {
            let files = committed.adds.iter();
            let files = files.map(|add| (add.path.clone(), add.clone()));
            (files.collect(), Vec::new())
        } else {
            committed.commits_since(number, digest).await?
        };
        commits.extend(self.steps.iter().map(|step| {
            let (mut actions, removed) = (Actions::default(), step.removed.iter());
            actions.added.clone_from(&step.added);
            (actions.removed)
                .extend(removed.map(|(add, is_change)| Remove::of(add, *is_change, 0)));
            Commit {
                actions,
                row_changes: step.row_changes.clone(),
                oldest_kept: 0,
            }
        }));
        Ok((files, commits))
    }
}
