//! Lets a commit record which rows it changes, so that the change feed need not derive them from its files.

use bytes::Bytes;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_64;

use super::Staged;
use crate::delta::log::{Add, RowChangeFiles};
use crate::delta::stats::FileStats;
use crate::error::Result;
use crate::storage::dispensable;

fn live_rows<'a>(files: impl IntoIterator<Item = &'a Add>) -> Option<u64> {
    let live = |add: &Add| {
        let dead = add.deletion_vector.as_ref().map_or(0, |it| it.cardinality);
        (FileStats::of_action(add).num_records?).checked_sub(dead as u64)
    };
    files.into_iter().map(live).sum()
}

impl Staged {
    /// Keeps `parquet`, a file of all the `rows` that this change retires. Call it once the change is complete.
    /// It does nothing if the files that were staged show another number.
    pub async fn keep_retired(&self, parquet: Bytes, rows: u64) -> Result<()> {
        let Some(added) = self.new_files_beside(rows) else {
            return Ok(());
        };
        let changes = RowChangeFiles {
            added,
            retired: format!("_accrete/retired-{}.parquet", Uuid::new_v4()),
            rows,
            xxh3: format!("{:016x}", xxh3_64(&parquet)),
        };
        let file = self.reserve(&changes.retired)?;
        let put = (file.store()).put_opts(file.path(), parquet.into(), dispensable());
        put.await?;
        self.edits.lock().row_changes = Some(changes);
        Ok(())
    }

    /// The paths of the files with new rows, if the other edits take away just `retired` rows.
    fn new_files_beside(&self, retired: u64) -> Option<Vec<String>> {
        let (edits, base) = (self.edits.lock(), self.base.as_ref()?);
        let new = || (edits.arrived.iter()).flat_map(|files| &edits.added[files.clone()]);
        let before = live_rows(edits.removed.keys().map(|&file| &base.adds[file]))?;
        let survivors = live_rows(&edits.added)? - live_rows(new())?;
        (before == survivors + retired).then(|| new().map(|add| add.path.to_string()).collect())
    }

    /// What one of `steps` has recorded, if no other touches a file or a column.
    pub(super) fn row_changes_of(steps: &[&Self]) -> Option<RowChangeFiles> {
        let mut writing = steps.iter().filter(|step| {
            let edits = step.edits.lock();
            let keeps_columns = (step.base.as_ref()).is_some_and(|it| *it.schema() == step.schema);
            !(keeps_columns && edits.added.is_empty() && edits.removed.is_empty())
        });
        let only = writing.next().filter(|_| writing.next().is_none())?;
        only.edits.lock().row_changes.clone()
    }
}
