//! Changes that are staged one on top of another, and commit as one.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::{ENABLE_VECTORS, Edit, Edits, LOGIC, PINNED_PREFIX, Staged};
use crate::delta::log::Replay;
use crate::error::Result;
use crate::scan::FileTable;
use crate::table::TableVersion;
use crate::table::state::StateFile;

/// The pinned setting of a table that a trial run built, whose rows are not to be trusted.
pub(crate) const TRIAL: &str = "trial";
/// The pinned setting that holds the query of a view that is kept in the lake.
pub(crate) const QUERY: &str = "query";

impl Staged {
    /// The table as it will be once this commits, as the base for one more change.
    pub async fn next(&self) -> Result<Arc<TableVersion>> {
        let preview = self.preview()?;
        let replay = Replay {
            version: preview.version,
            protocol: preview.protocol,
            metadata: preview.metadata,
            files: preview.adds,
        };
        let mut next = TableVersion::new(self.location.clone(), replay, &self.meter)?;
        // The log knows nothing of this version, and so could not name its state.
        let (name, mut state) = (self.edits.lock().state.clone(), None);
        if let Some((name, _)) = name {
            let file = self.location.join(&name)?;
            let bytes = file.store().get(file.path()).await?.bytes().await?;
            state = Some(StateFile::of_bytes(name, &bytes));
        }
        next.state = OnceCell::new_with(Some(state));
        Ok(Arc::new(next))
    }

    /// One change with the effect of `self` and then of `later`, each of which is staged on the
    /// [`next`](Self::next) of the one before. Their files stay theirs to discard.
    pub fn and_then(&self, later: &[&Self]) -> Result<Self> {
        let last = later.last().copied().unwrap_or(self);
        let (mut edits, mut metadata) = (Edits::default(), last.metadata.clone());
        edits.state.clone_from(&last.edits.lock().state);
        edits.only_retains_state = !(later.iter().copied().chain([self])).any(Self::brings_state);
        if later.is_empty() {
            let own = self.edits.lock();
            (edits.added, edits.removed) = (own.added.clone(), own.removed.clone());
            edits.windows.clone_from(&own.windows);
        } else {
            let before = self.base.iter().flat_map(|base| &base.adds).enumerate();
            let mut gone: HashMap<_, _> = before
                .map(|(position, add)| (&add.path, (position, &add.deletion_vector)))
                .collect();
            for mut add in last.preview()?.adds {
                if (gone.get(&add.path)).is_some_and(|(_, dead)| **dead == add.deletion_vector) {
                    gone.remove(&add.path);
                } else {
                    add.data_change = true;
                    edits.added.push(add);
                }
            }
            edits.removed = gone.values().map(|(file, _)| (*file, Edit::Rows)).collect();
            if let Some((_, is_new)) = &mut edits.state {
                *is_new = self.has_new_state() || later.iter().any(|step| step.has_new_state());
            }
            // A vector may have come and gone, and the feature is listed only with one.
            let before = self.base.as_ref().map(|base| &base.metadata.configuration);
            if !before.is_some_and(|before| before.contains_key(ENABLE_VECTORS)) {
                metadata.configuration.remove(ENABLE_VECTORS);
            }
        }
        Ok(Self {
            id: Uuid::new_v4(),
            time: last.time,
            location: self.location.clone(),
            meter: self.meter.clone(),
            base: self.base.clone(),
            schema: last.schema.clone(),
            metadata,
            edits: Mutex::new(edits),
        })
    }

    /// Deletes those of this step's data files that later steps took out again before `whole` committed.
    pub async fn discard_outside(&self, whole: &Self) {
        let kept: HashSet<_> = (whole.edits.lock().added.iter())
            .map(|add| add.path.clone())
            .collect();
        let unused: Vec<_> = {
            let edits = self.edits.lock();
            let unused = edits.added.iter().filter(|add| !kept.contains(&add.path));
            let unused = unused.filter_map(|add| self.location.join(&add.path).ok());
            unused
                .filter(|file| edits.written.iter().any(|own| own.path() == file.path()))
                .collect()
        };
        if !unused.is_empty() {
            self.delete_files(unused).await;
        }
    }

    /// The version that this change follows.
    pub fn base(&self) -> Option<&Arc<TableVersion>> {
        self.base.as_ref()
    }

    /// Whether this change may write deletion vectors. We switch them on only in a table that we
    /// made, and only once: whoever switches them off has readers that do not know them.
    pub fn may_write_vectors(&self) -> bool {
        self.base.as_ref().is_none_or(|base| {
            let is_undecided = !base.metadata.configuration.contains_key(ENABLE_VECTORS)
                && !base.protocol.lists_vectors();
            base.allows_vectors() || is_undecided && base.metadata.is_ours()
        })
    }

    /// A setting that [`pin`](Self::pin) has recorded, now or earlier.
    pub fn pinned(&self, setting: &str) -> Option<&str> {
        let properties = &self.metadata.configuration;
        Some(properties.get(&format!("{PINNED_PREFIX}{setting}"))?)
    }

    /// Whether any stored file goes, or loses rows.
    pub fn takes_out(&self) -> bool {
        !self.edits.lock().removed.is_empty()
    }

    fn brings_state(&self) -> bool {
        self.has_new_state() && !self.edits.lock().only_retains_state
    }

    fn has_new_state(&self) -> bool {
        matches!(self.edits.lock().state, Some((_, true)))
    }
}

impl TableVersion {
    /// A setting that [`Staged::pin`] recorded.
    pub fn pinned(&self, setting: &str) -> Option<&str> {
        let properties = &self.metadata.configuration;
        Some(properties.get(&format!("{PINNED_PREFIX}{setting}"))?)
    }

    /// What [`Staged::set_logic`] recorded.
    pub fn logic(&self) -> Option<&str> {
        self.metadata.configuration.get(LOGIC).map(String::as_str)
    }

    pub fn is_trial(&self) -> bool {
        self.pinned(TRIAL).is_some()
    }

    /// Whether this is a table, or a view that is kept here, rather than the mark of one that is gone.
    pub fn is_readable(&self) -> bool {
        !self.is_view() || self.pinned(QUERY).is_some()
    }

    /// Whether deletion vectors are switched on, so that the table's readers know them.
    pub fn allows_vectors(&self) -> bool {
        let value = self.metadata.configuration.get(ENABLE_VECTORS);
        value.is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub fn number(&self) -> u64 {
        self.version
    }

    /// The rows of the files that `earlier` did not have.
    pub fn files_since(&self, earlier: Option<&Self>) -> FileTable {
        let earlier = earlier.iter().flat_map(|earlier| &earlier.adds);
        let earlier: HashSet<_> = earlier.map(|add| &add.path).collect();
        let new = self.adds.iter().enumerate();
        let new = new.filter(|(_, add)| !earlier.contains(&add.path));
        FileTable::new(self.files().clone())
            .only(new.map(|(file, _)| (file, RoaringTreemap::new())).collect())
    }
}
