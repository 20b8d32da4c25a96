//! Records which of an export folder's files accrete wrote. No other file is ever deleted.
//!
//! A record lists the files of finished writes. A write that is under way first lists the files that
//! it will create in a pending record, so that they can be deleted however it fails.

use std::collections::BTreeSet;
use std::fs::TryLockError;

use futures::TryStreamExt;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use uuid::Uuid;

use super::Export;
use crate::error::{Error, Result, Warning};
use crate::storage::{FolderLock, Location, Meter};

pub(super) const RECORD: &str = ".accrete-files.json";
const PENDING: &str = ".accrete-pending-";

/// Paths below the folder.
pub(super) type Paths = BTreeSet<String>;

/// A write whose new files can still be taken back.
pub(in crate::engine) struct Pending {
    folder: Location,
    record: String,
    /// A shared lock on a local folder, by which other writes tell this one from a killed one.
    _lock: Option<FolderLock>,
}

impl Pending {
    /// Starts the write `id` of the files `planned`. Also gives the files that the folder holds,
    /// once those of killed writes are gone.
    pub(super) async fn begin(
        export: &Export,
        folder: &Location,
        id: Uuid,
        planned: &Paths,
        meter: &Meter,
    ) -> Result<(Self, Paths)> {
        if let Some(path) = folder.local_path() {
            // The first write into it reports a folder that cannot be made.
            _ = std::fs::create_dir_all(path);
        }
        let alone = folder.try_lock();
        let is_alone = match &alone {
            Ok(_) => Some(true),
            Err(TryLockError::WouldBlock) => Some(false),
            Err(TryLockError::Error(_)) => None,
        };
        let mut found = files_in(folder).await?;
        let records = found.iter().filter(|path| path.starts_with(PENDING));
        for record in records.cloned().collect_vec() {
            let mut created = &get(folder, &record).await? & &found;
            if export.keeps_earlier {
                // A name without that write's id may hold a later write's rows by now.
                let id = record.trim_start_matches(PENDING).trim_end_matches(".json");
                created.retain(|path| path.contains(id));
            }
            if is_alone.unwrap_or(!export.keeps_earlier) {
                undo(folder, &record, &created).await?;
                found = &found - &created;
            } else if let (None, Some(path)) = (is_alone, created.first()) {
                let cause = format!(
                    "of a run that has not finished, such as {path}; if it was killed, delete {record} and the files that it lists"
                );
                let location = export.location.clone();
                meter.warn(Warning::StrayFiles { location, cause });
            }
        }
        drop(alone);
        let pending = Self {
            folder: folder.clone(),
            record: format!("{PENDING}{id}.json"),
            _lock: folder.lock_shared().await,
        };
        put(folder, &pending.record, &(planned - &found)).await?;
        Ok((pending, found))
    }

    /// Ends the write. Unless it `succeeded`, the files that it created are deleted.
    pub async fn settle(self, succeeded: bool) -> Result<()> {
        let (folder, record) = (&self.folder, &self.record);
        let created = match succeeded {
            true => Paths::new(),
            false => &get(folder, record).await? & &files_in(folder).await?,
        };
        undo(folder, record, &created).await
    }
}

/// The record goes last, so that a later write can finish the job.
async fn undo(folder: &Location, record: &str, created: &Paths) -> Result<()> {
    for path in created {
        delete(folder, path).await?;
    }
    delete(folder, record).await
}

/// Without a record that can be read, no file is ours.
pub(super) async fn get(folder: &Location, record: &str) -> Result<Paths> {
    let file = folder.join(record)?;
    match file.store().get(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(Paths::new()),
        found => Ok(serde_json::from_slice(&found?.bytes().await?).unwrap_or_default()),
    }
}

pub(super) async fn put(folder: &Location, record: &str, paths: &Paths) -> Result<()> {
    let file = folder.join(record)?;
    let text = serde_json::to_vec_pretty(paths).map_err(Error::internal)?;
    file.store().put(file.path(), text.into()).await?;
    Ok(())
}

pub(super) async fn delete(folder: &Location, path: &str) -> Result<()> {
    let file = folder.join(path)?;
    match file.store().delete(file.path()).await {
        Err(object_store::Error::NotFound { .. }) => Ok(()),
        deleted => Ok(deleted?),
    }
}

/// The paths of the files below `folder`, from there.
pub(super) async fn files_in(folder: &Location) -> Result<Paths> {
    let files: Vec<_> = folder
        .store()
        .list(Some(folder.path()))
        .try_collect()
        .await?;
    let paths = files.iter().filter_map(|file| {
        let mut below = file
            .location
            .prefix_match(folder.path())?
            .map(|it| it.as_ref().to_owned());
        Some(below.join("/"))
    });
    Ok(paths.collect())
}
