//! The commits between two versions of a table, and the files that the earlier one had.

use std::collections::HashMap;

use datafusion::arrow::datatypes::SchemaRef;
use futures::TryStreamExt;
use itertools::Itertools;

use super::digest;
use crate::delta::log::{Actions, Add, FilePath, Log, Metadata, RowChangeFiles};
use crate::delta::stats::FileStats;
use crate::delta::stored_schema;
use crate::error::{Error, Result};
use crate::table::TableVersion;

pub(super) type Files = HashMap<FilePath, Add>;

pub(super) struct Commit {
    pub actions: Actions,
    pub row_changes: Option<RowChangeFiles>,
    pub oldest_kept: u64,
}

impl TableVersion {
    /// The files of version `number`, which must have the digest `wanted`, and the commits after it.
    pub(super) async fn commits_since(
        &self,
        number: u64,
        wanted: &str,
    ) -> Result<(Files, Vec<Commit>)> {
        let unrelated = || {
            Error::NotFound(format!(
                "it is not the table whose version {number} was read last"
            ))
        };
        if number >= self.version {
            return Err(unrelated());
        }
        let (log, mut commits) = (Log(&self.location), Vec::new());
        let mut entries = log.entries(number + 1..=self.version);
        while let Some(entry) = entries.try_next().await? {
            commits.push(Commit {
                actions: entry.actions()?,
                oldest_kept: entry.oldest_kept(),
                row_changes: entry.note.and_then(|note| note.row_changes),
            });
        }
        if let Some(files) = self.undo(&commits)
            && digest(files.values()) == wanted
        {
            return Ok((files, commits));
        }
        // A listing from 64 versions back finds a checkpoint of ours. Another tool may write them less often.
        let mut listing = log.list(number.saturating_sub(64)).await?;
        if number > 64 && listing.checkpoint_for(number).is_none() {
            listing = log.list(0).await?;
        }
        let earlier = log.replay(&listing, number).await?;
        if digest(earlier.files.iter()) != wanted {
            return Err(unrelated());
        }
        let later = commits.iter().filter_map(|it| it.actions.metadata.as_ref());
        let mut steps = std::iter::once(&earlier.metadata)
            .chain(later)
            .tuple_windows();
        if !steps.all(|(before, after)| keeps_columns(before, after)) {
            return Err(Error::NotFound("its columns have changed".into()));
        }
        let files = earlier.files.into_iter().map(|add| (add.path.clone(), add));
        Ok((files.collect(), commits))
    }

    /// The files before `commits`, without a replay of the log. `None` if these do not tell enough.
    fn undo(&self, commits: &[Commit]) -> Option<Files> {
        let files = self.adds.iter().map(|add| (add.path.clone(), add.clone()));
        let mut files: Files = files.collect();
        for Commit { actions, .. } in commits.iter().rev() {
            if actions.metadata.is_some() {
                return None;
            }
            let added = (actions.added.iter()).filter_map(|add| files.remove_entry(&add.path));
            let mut added: Files = added.collect();
            for remove in &actions.removed {
                let mut file = remove.file(!self.metadata.partition_columns.is_empty())?;
                // Only our own statistics are sure to cover the rows that were deleted.
                if let Some(later) = added.remove(&remove.path)
                    && FileStats::of_action(&later).exact
                {
                    (file.stats, file.tags) = (later.stats, later.tags);
                }
                files.insert(file.path.clone(), file);
            }
        }
        Some(files)
    }
}

/// Whether every column of `before` reads the same under `after`.
pub(super) fn keeps_columns(before: &Metadata, after: &Metadata) -> bool {
    let columns = |it: &Metadata| -> Option<SchemaRef> { stored_schema(&it.schema().ok()?).ok() };
    let has_all = |(before, after): (SchemaRef, SchemaRef)| {
        before.fields().iter().all(|old| {
            let new = after.field_with_name(old.name());
            new.is_ok_and(|new| new.data_type() == old.data_type())
        })
    };
    before.partition_columns == after.partition_columns
        && (before.schema_string == after.schema_string
            || columns(before).zip(columns(after)).is_some_and(has_all))
}
