//! Multi-statement transactions: each step is staged on top of the previous one, and all commit as one version.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::{ENABLE_VECTORS, Edit, Edits, LOGIC, PINNED_PREFIX, Staged};
use crate::delta::log::ReplayedLog;
use crate::error::Result;
use crate::scan::FileTable;
use crate::table::TableVersion;
use crate::table::changes::staged::Step;
use crate::table::state::StateFile;

/// The pinned setting that marks a table built by `--empty` or `--sample`, whose rows are incomplete.
pub(crate) const TRIAL: &str = "trial";
/// The pinned setting that holds the SQL of a view stored in the lake.
pub(crate) const QUERY: &str = "query";

impl Staged {
    /// The table as it will be after the commit, to serve as the base of the next step.
    pub async fn next(&self) -> Result<Arc<TableVersion>> {
        let preview = self.preview()?;
        let replay = ReplayedLog {
            version: preview.version,
            protocol: preview.protocol,
            metadata: preview.metadata,
            files: preview.adds,
        };
        let next = TableVersion::new(self.location.clone(), replay, &self.meter)?;
        let mut next = next.with_key_indexes(Some(self.key_indexes()));
        // This version is not in the log, so its state cannot be looked up there later.
        let (name, mut state) = (self.edits.lock().state.clone(), None);
        if let Some((name, _)) = name {
            let file = self.location.join(&name)?;
            let bytes = file.store().get(file.path()).await?.bytes().await?;
            state = Some(StateFile {
                duration: self.edits.lock().duration,
                ..StateFile::of_bytes(name, &bytes)
            });
        }
        next.state = OnceCell::new_with(Some(state));
        next.follow_step(self.base.as_ref(), self.step());
        Ok(Arc::new(next))
    }

    fn step(&self) -> Step {
        let edits = self.edits.lock();
        let removed = self.base.iter().flat_map(|base| {
            let removed = edits.removed.iter();
            removed.map(|(&file, &edit)| (base.adds[file].clone(), edit == Edit::Rows))
        });
        Step {
            added: edits.added.clone(),
            removed: removed.collect(),
            row_changes: edits.row_changes.clone(),
        }
    }

    /// Combines `self` and the `later` steps, each staged on the [`next`](Self::next) of the previous one, into one
    /// change. Each step still owns its files, and must discard them on rollback.
    pub fn and_then(&self, later: &[&Self]) -> Result<Self> {
        let last = later.last().copied().unwrap_or(self);
        let (mut edits, mut metadata) = (Edits::default(), last.metadata.clone());
        edits.indexes = Some(last.key_indexes());
        edits.state.clone_from(&last.edits.lock().state);
        edits.duration = last.edits.lock().duration;
        for step in later.iter().copied().chain([self]) {
            let step = step.edits.lock();
            if step.state_name() == edits.state_name() {
                edits.state_files.extend(step.state_files.iter().cloned());
            }
        }
        edits.only_retains_state = !(later.iter().copied().chain([self])).any(Self::brings_state);
        edits.row_changes = Self::row_changes_of(&[&[self], later].concat());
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
            // A later step may have removed the only deletion vector. The property is set again if one remains.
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

    /// Deletes this step's data files and state that a later step removed, and that the committed `whole` therefore lacks.
    pub async fn discard_outside(&self, whole: &Self) {
        let kept: HashSet<_> = (whole.edits.lock().added.iter())
            .map(|add| add.path.clone())
            .collect();
        let state = whole.edits.lock().state_name().map(str::to_owned);
        let unused: Vec<_> = {
            let edits = self.edits.lock();
            let unused = edits.added.iter().filter(|add| !kept.contains(&add.path));
            let mut unused: Vec<&str> = unused.map(|add| &*add.path).collect();
            if edits.state_name() != state.as_deref() {
                unused.extend(edits.state_name());
                unused.extend(edits.state_files.iter().map(String::as_str));
                unused.extend(edits.copies.iter().map(String::as_str));
            }
            let unused = (unused.into_iter()).filter_map(|path| self.location.join(path).ok());
            unused
                .filter(|file| edits.written.iter().any(|own| own.path() == file.path()))
                .collect()
        };
        if !unused.is_empty() {
            self.delete_files(unused).await;
        }
    }

    pub fn base(&self) -> Option<&Arc<TableVersion>> {
        self.base.as_ref()
    }

    /// Whether this change may write deletion vectors. We enable them only on a table that we created, and never again
    /// once someone has disabled them, since their readers may not support them.
    pub fn may_write_vectors(&self) -> bool {
        self.base.as_ref().is_none_or(|base| {
            let is_undecided = !base.metadata.configuration.contains_key(ENABLE_VECTORS)
                && !base.protocol.lists_vectors();
            base.allows_vectors() || is_undecided && base.metadata.is_ours()
        })
    }

    /// Whether this change gives the table deletion vectors, which it has never had.
    pub fn adds_first_vectors(&self) -> bool {
        let had_them = (self.base.as_ref()).is_some_and(|base| base.protocol.lists_vectors());
        !had_them && (self.edits.lock().added.iter()).any(|add| add.deletion_vector.is_some())
    }

    /// A setting that [`pin`](Self::pin) has recorded, now or earlier.
    pub fn pinned(&self, setting: &str) -> Option<&str> {
        let properties = &self.metadata.configuration;
        Some(properties.get(&format!("{PINNED_PREFIX}{setting}"))?)
    }

    /// Whether this change removes a stored file, or deletes rows from one.
    pub fn removes_rows(&self) -> bool {
        !self.edits.lock().removed.is_empty()
    }

    fn brings_state(&self) -> bool {
        self.has_new_state() && !self.edits.lock().only_retains_state
    }

    fn has_new_state(&self) -> bool {
        matches!(self.edits.lock().state, Some((_, true)))
    }
}

impl Edits {
    fn state_name(&self) -> Option<&str> {
        self.state.as_ref().map(|(name, _)| name.as_str())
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

    /// False for the empty version left by a dropped table, or by a model that became a view defined in the project.
    pub fn is_readable(&self) -> bool {
        !self.is_view() || self.pinned(QUERY).is_some()
    }

    /// Whether deletion vectors are enabled on the table.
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
