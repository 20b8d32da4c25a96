//! Which entries and checkpoints a log's folder holds.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;

use super::{FOLDER, Log, checkpoint_name};
use crate::error::{Error, Result};

/// The versions that have files. While others commit, a listing may show an entry and miss the one before.
#[derive(Default)]
pub(crate) struct LogListing {
    pub entries: BTreeSet<u64>,
    /// Those that are one Parquet file with the classic name, as ours are.
    pub checkpoints: BTreeSet<u64>,
    /// The files of those that are named by an id, or in several parts.
    other_checkpoints: BTreeMap<u64, Vec<String>>,
    /// The parts found so far, by their version and the number of parts in all.
    parts: BTreeMap<(u64, usize), Vec<String>>,
}

impl LogListing {
    /// The entry from which on none has been cleaned up. Other tools delete those before a checkpoint.
    pub fn first(&self) -> u64 {
        let Some(checkpoint) = self.checkpoint_for(u64::MAX) else {
            return 0;
        };
        let gone = (0..=checkpoint).rfind(|version| !self.entries.contains(version));
        gone.map_or(0, |gone| gone + 1)
    }

    /// The version from which on each can be replayed.
    pub fn oldest(&self) -> u64 {
        let Some(gone) = self.first().checked_sub(1) else {
            return 0;
        };
        let classic = self.checkpoints.range(gone..).next();
        let other = self.other_checkpoints.range(gone..).next().map(|it| it.0);
        classic.into_iter().chain(other).min().copied().unwrap_or(0)
    }

    pub fn latest(&self) -> Option<u64> {
        let entry = self.entries.last().copied();
        entry.max(self.checkpoint_for(u64::MAX))
    }

    /// The latest checkpoint of any kind from which `version` can be replayed.
    pub fn checkpoint_for(&self, version: u64) -> Option<u64> {
        let classic = self.checkpoints.range(..=version).next_back();
        let other = self.other_checkpoints.range(..=version).next_back();
        classic.max(other.map(|it| it.0)).copied()
    }

    /// The paths of the files of one checkpoint of `version`, without its sidecars.
    pub(super) fn checkpoint_files(&self, version: u64) -> Vec<String> {
        match self.other_checkpoints.get(&version) {
            Some(files) if !self.checkpoints.contains(&version) => files.clone(),
            _ => vec![checkpoint_name(version)],
        }
    }

    fn add(&mut self, name: &str) -> Option<()> {
        let (number, kind) = name.split_at_checked(20)?;
        let (version, path) = (number.parse().ok()?, || format!("{FOLDER}/{name}"));
        match kind.split('.').collect::<Vec<_>>()[..] {
            ["", "json"] => _ = self.entries.insert(version),
            ["", "checkpoint", "parquet"] => _ = self.checkpoints.insert(version),
            ["", "checkpoint", _id, "parquet" | "json"] => {
                self.other_checkpoints.insert(version, vec![path()]);
            }
            // One that lacks a part is still being written, or never was finished.
            ["", "checkpoint", _part, count, "parquet"] => {
                let count = count.parse().ok()?;
                let found = self.parts.entry((version, count)).or_default();
                found.push(path());
                if found.len() == count {
                    self.other_checkpoints.insert(version, found.clone());
                }
            }
            _ => return None,
        }
        Some(())
    }
}

impl Log<'_> {
    /// The files of version `from` and later. Some stores list nothing past an offset, but all do from 0.
    pub async fn list(self, from: u64) -> Result<LogListing> {
        let folder = self.0.join(FOLDER)?;
        let offset = folder.join(&format!("{from:020}"))?;
        let mut files = match from {
            0 => folder.store().list(Some(folder.path())),
            _ => (folder.store()).list_with_offset(Some(folder.path()), offset.path()),
        };
        let unlisted = |cause| Error::file(&folder, format!("cannot list the log: {cause}"));
        let mut listing = LogListing::default();
        while let Some(file) = files.try_next().await.map_err(unlisted)? {
            let below = file.location.prefix_match(folder.path());
            if let [name] = &below.into_iter().flatten().collect::<Vec<_>>()[..] {
                listing.add(name.as_ref());
            }
        }
        Ok(listing)
    }
}
