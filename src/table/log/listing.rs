//! Which entries and checkpoints a log's folder holds.

use std::collections::BTreeSet;

use futures::TryStreamExt;

use super::{FOLDER, Log};
use crate::error::{Error, Result};

/// The versions that have files. While others commit, a listing may show an entry and miss the one before.
#[derive(Default)]
pub(in crate::table) struct Listing {
    pub entries: BTreeSet<u64>,
    /// Those that are one Parquet file with the classic name, as ours are.
    pub checkpoints: BTreeSet<u64>,
    /// Those that are in several parts, or named by an id.
    pub other_checkpoints: BTreeSet<u64>,
    /// Whether some checkpoint keeps its rows in other files.
    pub has_sidecars: bool,
}

impl Listing {
    /// The oldest entry that is left. Other tools delete old ones.
    pub fn first(&self) -> u64 {
        self.entries.first().copied().unwrap_or(0)
    }

    pub fn latest(&self) -> Option<u64> {
        let kinds = [&self.entries, &self.checkpoints, &self.other_checkpoints];
        kinds.into_iter().filter_map(BTreeSet::last).max().copied()
    }

    /// The latest checkpoint of any kind from which `version` can be replayed.
    pub fn checkpoint_for(&self, version: u64) -> Option<u64> {
        let kinds = [&self.checkpoints, &self.other_checkpoints].into_iter();
        let latest = kinds.filter_map(|kind| kind.range(..=version).next_back());
        latest.max().copied()
    }

    fn add(&mut self, name: &str) -> Option<()> {
        let (number, kind) = name.split_at_checked(20)?;
        let versions = match kind {
            ".json" => &mut self.entries,
            ".checkpoint.parquet" => &mut self.checkpoints,
            _ if kind.starts_with(".checkpoint.")
                && (kind.ends_with(".parquet") || kind.ends_with(".json")) =>
            {
                &mut self.other_checkpoints
            }
            _ => return None,
        };
        versions.insert(number.parse().ok()?);
        Some(())
    }
}

impl Log<'_> {
    /// The files of version `from` and later.
    pub async fn list(self, from: u64) -> Result<Listing> {
        let folder = self.0.join(FOLDER)?;
        let offset = folder.join(&format!("{from:020}"))?;
        let mut files = (folder.store()).list_with_offset(Some(folder.path()), offset.path());
        let unlisted = |cause| Error::file(&folder, format!("cannot list the log: {cause}"));
        let mut listing = Listing::default();
        while let Some(file) = files.try_next().await.map_err(unlisted)? {
            let below = file.location.prefix_match(folder.path());
            match &below.into_iter().flatten().collect::<Vec<_>>()[..] {
                [name] => _ = listing.add(name.as_ref()),
                [folder, ..] => listing.has_sidecars |= folder.as_ref() == "_sidecars",
                [] => {}
            }
        }
        Ok(listing)
    }
}
