//! `restore`: stages an earlier version's rows, columns, settings and state as the next version.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::ObjectStoreExt;

use super::{ENABLE_VECTORS, Edit, Staged};
use crate::delta::log::{Add, CommitMetadata, Metadata};
use crate::error::{Error, Result};
use crate::figures::Figures;
use crate::storage::Meter;
use crate::table::TableVersion;

const CONCURRENT_CHECKS: usize = 32;

impl Staged {
    /// Stages `earlier` as the version after `latest`, and counts the rows inserted and deleted. It writes no file, and
    /// reads only the state.
    pub async fn restore(
        latest: Arc<TableVersion>,
        earlier: &TableVersion,
        meter: &Arc<Meter>,
    ) -> Result<(Self, Figures)> {
        earlier.check_writable()?;
        let mut staged = Self::unchanged(latest.clone(), meter)?;
        (staged.schema, staged.metadata) = (
            earlier.schema().clone(),
            restored(&latest.metadata, &earlier.metadata),
        );
        let may_write_vectors = staged.may_write_vectors();
        let (now, then) = (latest.state_file().await?, earlier.state_file().await?);
        let is_new = now.map(|file| &file.name) != then.map(|file| &file.name);

        let edits = staged.edits.get_mut();
        edits.state = then.map(|file| (file.name.clone(), is_new));
        edits.duration = then.and_then(|file| file.duration);
        edits.ends_state = is_new && then.is_none();
        let mut rows = Figures::default();
        let mut gone: HashMap<_, _> = (latest.adds.iter().enumerate())
            .map(|(position, add)| (&add.path, position))
            .collect();
        for (add, file) in earlier.adds.iter().zip(&earlier.files().files) {
            let (live, mut live_now) = (file.live_rows().await?, 0);
            if let Some(position) = gone.remove(&add.path) {
                if latest.adds[position].deletion_vector == add.deletion_vector {
                    continue;
                }
                edits.removed.insert(position, Edit::Rows);
                live_now = latest.files().files[position].live_rows().await?;
            }
            if add.deletion_vector.is_some() && !may_write_vectors {
                let cause = format!(
                    "version {} has deletion vectors, which have been switched off since; set {ENABLE_VECTORS} again with the tool that did so, or choose another version",
                    earlier.version
                );
                return Err(Error::file(&latest.location, cause));
            }
            rows.rows_inserted += live.saturating_sub(live_now);
            rows.rows_deleted += live_now.saturating_sub(live);
            edits.added.push(Add {
                data_change: true,
                ..add.clone()
            });
        }
        for position in gone.into_values() {
            edits.removed.insert(position, Edit::Rows);
            rows.rows_deleted += latest.files().files[position].live_rows().await?;
        }
        staged.check_files(earlier.version).await?;
        Ok((staged, rows))
    }

    /// Checks that the files still exist, since another tool's vacuum does not log what it deletes.
    async fn check_files(&self, version: u64) -> Result<()> {
        let sizes: HashMap<_, _> = (self.edits.lock().added.iter())
            .map(|add| (add.path.to_string(), add.size as u64))
            .collect();
        let check = |name: String| {
            let (file, size) = (self.location.join(&name), sizes.get(&name).copied());
            let check = async move {
                let file = file?;
                let cause = match file.store().head(file.path()).await {
                    Ok(found) if size.is_none_or(|size| size == found.size) => return Ok(()),
                    Ok(_) => "it is not of the size that the log gives".to_owned(),
                    Err(object_store::Error::NotFound { .. }) => "it is missing".to_owned(),
                    Err(cause) => cause.to_string(),
                };
                let cause = format!(
                    "version {version} needs this file, but {cause}; restore it from a backup, or choose another version"
                );
                Err(Error::file(&file, cause))
            };
            check.boxed()
        };
        let checks = futures::stream::iter(self.files_beyond_base()).map(check);
        checks
            .buffer_unordered(CONCURRENT_CHECKS)
            .boxed()
            .try_collect()
            .await
    }
}

/// `latest` with the columns and `accrete.*` properties of `earlier`. Other properties belong to the table's owner.
fn restored(latest: &Metadata, earlier: &Metadata) -> Metadata {
    let is_ours = |key: &String| key.starts_with("accrete.");
    let theirs = latest.configuration.iter().filter(|it| !is_ours(it.0));
    let ours = earlier.configuration.iter().filter(|it| is_ours(it.0));
    let properties = theirs
        .chain(ours)
        .map(|(key, value)| (key.clone(), value.clone()));
    Metadata {
        schema_string: earlier.schema_string.clone(),
        partition_columns: earlier.partition_columns.clone(),
        configuration: properties.collect(),
        ..latest.clone()
    }
}

impl CommitMetadata {
    pub fn of_restore(version: u64, figures: Figures, elapsed: Duration) -> Self {
        Self {
            restored: Some(version),
            ..Self::new(figures, elapsed)
        }
    }
}
