//! Which entries and checkpoints a log's folder holds.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;

use super::{FOLDER, Log, checkpoint_name};
use crate::error::{Error, Result};

/// The versions in the log's folder. During concurrent commits, a listing may show an entry but miss the previous one.
#[derive(Default)]
pub(crate) struct LogListing {
    pub entries: BTreeSet<u64>,
    /// Classic checkpoints: one Parquet file named by its version, as ours are.
    pub checkpoints: BTreeSet<u64>,
    /// The files of V2 and multi-part checkpoints.
    other_checkpoints: BTreeMap<u64, Vec<String>>,
    /// The parts of multi-part checkpoints found so far, by version and total number of parts.
    parts: BTreeMap<(u64, usize), Vec<String>>,
}

impl LogListing {
    /// The first version after the entries that log clean-up has deleted. Other tools delete those before a checkpoint.
    pub fn first(&self) -> u64 {
        let Some(checkpoint) = self.checkpoint_for(u64::MAX) else {
            return 0;
        };
        let gone = (0..=checkpoint).rfind(|version| !self.entries.contains(version));
        gone.map_or(0, |gone| gone + 1)
    }

    /// The oldest version that can still be replayed.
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
            // A checkpoint counts only once all its parts are there.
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
    /// Lists the files of version `from` and later. Some stores fail to list from an offset, so callers fall back to 0.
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
