//! Stages a table's next version: data files are written first, and no reader sees them until the commit.

mod indexes;
mod publish;
mod restore;
mod row_changes;
mod state;
mod steps;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::parquet::file::metadata::ParquetMetaData;
use futures::StreamExt;
use itertools::Itertools;
use object_store::ObjectStoreExt;
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use serde::Serialize;
use uuid::Uuid;

use super::state::StateFile;
use super::version::{TableVersion, VIEW_PROPERTY};
use crate::delta::deletion_vector::VectorFile;
use crate::delta::log::{Add, FilePath, Metadata, ReplayedLog, RowChangeFiles};
use crate::delta::protocol::Protocol;
use crate::delta::stats::FileStats;
use crate::error::{Error, Result};
use crate::scan::Footer;
use crate::scan::key_index::KeyIndexes;
use crate::storage::{Location, Meter};
use indexes::NewSegment;
pub(crate) use publish::{BUILD, Commit, OPTIMIZE, REPAIR};
pub(crate) use state::StagedState;
pub(crate) use steps::{QUERY, TRIAL};

/// The prefix of the table properties that hold pinned settings. See [`Staged::pin`].
const PINNED_PREFIX: &str = "accrete.pinned.";

/// The pinned setting that marks a snapshot. Its rows cannot be recomputed, so it is never replaced.
pub(crate) const HISTORY: &str = "history";

/// The table property that identifies the model logic which produced the stored rows.
const LOGIC: &str = "accrete.logic";

/// Delta allows deletion vectors only in a table with this property.
const ENABLE_VECTORS: &str = "delta.enableDeletionVectors";

/// A data file that no version holds yet.
#[derive(Debug, Serialize, serde::Deserialize)]
pub(crate) struct NewFile {
    pub add: Add,
    rows: u64,
    /// The index segments of a cluster's task, which travel with its first file.
    pub segments: Vec<NewSegment>,
}

impl NewFile {
    /// Describes a written file, with min/max statistics for `columns`.
    pub fn new<'a>(
        name: String,
        size: u64,
        footer: ParquetMetaData,
        columns: impl Iterator<Item = &'a Field>,
    ) -> Result<Self> {
        let footer = Footer::new(footer)?;
        let mut add = Add {
            path: FilePath::plain(name),
            size: size as i64,
            ..Add::default()
        };
        footer.stats(columns)?.write_to(&mut add)?;
        Ok(Self {
            add,
            rows: footer.rows(),
            segments: Vec::new(),
        })
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }
}

/// Whether an edit changes rows or only moves them between files: Delta's `dataChange`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Edit {
    Rows,
    Layout,
}

/// The schema of the next version, and what happens to the stored rows.
#[derive(Debug)]
pub(crate) enum NewSchema {
    /// Keep the stored rows, under this schema.
    Keep(SchemaRef),
    /// Remove all stored rows.
    Replace(SchemaRef),
    /// Remove all stored rows, and mark the empty table as a view.
    View,
}

/// A table's next version. Its files are on storage and can be scanned, but no reader sees them yet.
#[derive(Debug)]
pub(crate) struct Staged {
    id: Uuid,
    time: i64,
    pub location: Location,
    meter: Arc<Meter>,
    base: Option<Arc<TableVersion>>,
    schema: SchemaRef,
    metadata: Metadata,
    edits: Mutex<Edits>,
}

#[derive(Debug, Default)]
struct Edits {
    added: Vec<Add>,
    /// The positions in `added` of the files with new rows, as opposed to rewritten ones.
    arrived: Vec<Range<usize>>,
    /// By the file's position in the base version.
    removed: BTreeMap<usize, Edit>,
    /// The name of the commit's state file, and whether it differs from the base version's.
    state: Option<(String, bool)>,
    /// The paths of the files that the state's tables have gained.
    state_files: Vec<String>,
    /// The paths of its new copies of source files. Unlike those, they need not exist at the commit.
    copies: Vec<String>,
    /// How long the run that wrote the state took to stage its change.
    duration: Option<Duration>,
    /// Whether the base version's state is dropped on purpose. That alone is worth a commit.
    ends_state: bool,
    /// Whether the new state file holds only the part retained from an invalidated one. That is not worth a commit.
    only_retains_state: bool,
    /// The event-time ranges that this change replaces.
    windows: Vec<Range<i64>>,
    row_changes: Option<RowChangeFiles>,
    /// Every file that was started, so that all can be deleted on rollback.
    written: Vec<Location>,
    indexes: Option<Arc<KeyIndexes>>,
    segments: Vec<NewSegment>,
}

impl Staged {
    /// Starts the version after `base`, or a new table at `location`.
    pub fn new(
        location: &Location,
        base: Option<Arc<TableVersion>>,
        next: NewSchema,
        meter: &Arc<Meter>,
    ) -> Result<Self> {
        // Scans read files in order of modification time, so it must increase even if the clock goes back.
        let latest = base
            .iter()
            .flat_map(|base| &base.adds)
            .map(|add| add.modification_time + 1)
            .max();
        let time = chrono::Utc::now()
            .timestamp_millis()
            .max(latest.unwrap_or(0));
        let mut metadata = base
            .as_ref()
            .map_or_else(|| Metadata::new(time), |base| base.metadata.clone());
        let mut edits = Edits::default();
        let schema = &match (&next, &base) {
            (NewSchema::Keep(schema) | NewSchema::Replace(schema), _) => schema.clone(),
            (NewSchema::View, Some(base)) => base.schema().clone(),
            // A Delta schema needs at least one column.
            (NewSchema::View, None) => Arc::new(Schema::new(vec![Field::new(
                "view",
                DataType::Boolean,
                true,
            )])),
        };
        let keeps_rows = matches!(next, NewSchema::Keep(_));
        if let Some(base) = &base {
            base.check_writable()?;
            if keeps_rows {
                base.check_extendable()?;
            } else if base.pinned(HISTORY).is_some() && !base.is_trial() {
                let cause = "this table is a snapshot, and replacing it would erase its history; give the model another name, or delete the folder";
                let (table, message) = (location.to_string(), format!("{location}: {cause}"));
                return Err(Error::HistoryLoss {
                    table,
                    rows: None,
                    files: Vec::new(),
                    message,
                });
            } else {
                edits.removed = (0..base.adds.len())
                    .map(|file| (file, Edit::Rows))
                    .collect();
            }
        }
        if !keeps_rows || base.as_ref().is_none_or(|base| base.schema() != schema) {
            metadata.set_schema(schema)?;
            metadata.partition_columns.clear();
            if let Some(base) = base.as_ref().filter(|base| !base.is_view()) {
                metadata.keep_annotations(&base.metadata)?;
            }
        }
        metadata.configuration.retain(|property, _| {
            keeps_rows || !property.starts_with(PINNED_PREFIX) && property != LOGIC
        });
        match next {
            NewSchema::View => metadata
                .configuration
                .insert(VIEW_PROPERTY.into(), "true".into()),
            _ => metadata.configuration.remove(VIEW_PROPERTY),
        };
        let (location, meter) = (location.metered(meter), meter.clone());
        Ok(Self {
            id: Uuid::new_v4(),
            time,
            location,
            meter,
            base,
            schema: schema.clone(),
            metadata,
            edits: Mutex::new(edits),
        })
    }

    /// Starts a version with the same schema and properties as `base`. No new rows may be written to it.
    pub(super) fn unchanged(base: Arc<TableVersion>, meter: &Arc<Meter>) -> Result<Self> {
        base.check_writable()?;
        Ok(Self {
            id: Uuid::new_v4(),
            time: chrono::Utc::now().timestamp_millis(),
            location: base.location.clone(),
            meter: meter.clone(),
            schema: base.schema().clone(),
            metadata: base.metadata.clone(),
            base: Some(base),
            edits: Mutex::default(),
        })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn meter(&self) -> &Arc<Meter> {
        &self.meter
    }

    /// Records a setting that the stored rows depend on, such as a snapshot's `dbt_valid_to_current`. Fails if the
    /// table already has another value for it. A rebuild clears all pinned settings.
    pub fn pin(&mut self, setting: &str, value: Option<String>) -> Result<()> {
        let property = format!("{PINNED_PREFIX}{setting}");
        if let Some(stored) = self
            .metadata
            .configuration
            .get(&property)
            .filter(|stored| Some(*stored) != value.as_ref())
        {
            return Err(Error::Config(format!(
                "the table was built with {setting} = {stored}, and its rows would be misread under any other; set it back"
            )));
        }
        self.metadata
            .configuration
            .extend(value.map(|value| (property, value)));
        Ok(())
    }

    /// Like [`Self::pin`], but replaces or drops any earlier value.
    pub fn repin(&mut self, setting: &str, value: Option<String>) -> Result<()> {
        (self.metadata.configuration).remove(&format!("{PINNED_PREFIX}{setting}"));
        self.pin(setting, value)
    }

    /// Records which model logic produced the rows. That alone is not worth a commit.
    pub fn set_logic(&mut self, logic: &str) {
        self.metadata
            .configuration
            .insert(LOGIC.into(), logic.into());
    }

    /// The location for a new file in the table's folder. The file is deleted on rollback.
    pub fn reserve(&self, name: &str) -> Result<Location> {
        let file = self.location.join(name)?;
        self.edits.lock().written.push(file.clone());
        Ok(file)
    }

    /// Adds files that hold new rows.
    pub fn add(&self, files: Vec<NewFile>) {
        let mut edits = self.edits.lock();
        // Each call's files sort after those of the previous call.
        let modification_time = edits
            .added
            .iter()
            .map(|add| add.modification_time + 1)
            .fold(self.time, i64::max);
        let start = edits.added.len();
        edits.arrived.push(start..start + files.len());
        edits.added.extend(files.into_iter().map(|file| Add {
            modification_time,
            data_change: true,
            ..file.add
        }));
    }

    /// Replaces the base version's files at the positions `old` with `files`.
    pub fn replace(&self, old: &[usize], files: Vec<NewFile>, edit: Edit) {
        let times = self
            .base
            .iter()
            .flat_map(|base| old.iter().map(|&file| base.adds[file].modification_time));
        let modification_time = times.max().unwrap_or(self.time);
        let mut edits = self.edits.lock();
        edits.removed.extend(old.iter().map(|&file| (file, edit)));
        edits.added.extend(files.into_iter().map(|file| Add {
            modification_time,
            data_change: edit == Edit::Rows,
            ..file.add
        }));
    }

    /// Drops the base version's file at position `file`.
    pub fn remove(&self, file: usize) {
        self.edits.lock().removed.insert(file, Edit::Rows);
    }

    /// Gives files of the base version new deletion vectors, each of which must contain the old one.
    pub async fn add_deletion_vectors(&self, dead: Vec<(usize, RoaringTreemap)>) -> Result<()> {
        let Some(base) = self.base.as_ref().filter(|_| !dead.is_empty()) else {
            return Ok(());
        };
        let mut vectors = VectorFile::new();
        for (file, mut rows) in dead {
            rows.optimize();
            let mut add = Add {
                data_change: true,
                deletion_vector: Some(vectors.push(&rows)?),
                ..base.adds[file].clone()
            };
            // The protocol requires the row count beside a vector.
            let num_records = Some(base.files().files[file].rows().await?);
            let mut stats = FileStats::of_action(&add);
            (stats.num_records, stats.tight_bounds) = (num_records, Some(false));
            stats.write_to(&mut add)?;
            let mut edits = self.edits.lock();
            edits.removed.insert(file, Edit::Rows);
            edits.added.push(add);
        }
        let file = self.reserve(&vectors.name())?;
        file.store()
            .put(file.path(), vectors.into_bytes().into())
            .await?;
        Ok(())
    }

    /// Commits `state` with the rows. Without this call, the next version has none.
    pub async fn keep_state(&self, state: impl Serialize) -> Result<()> {
        self.keep_state_after(self.base.as_deref(), state).await
    }

    async fn keep_state_after(
        &self,
        base: Option<&TableVersion>,
        state: impl Serialize,
    ) -> Result<()> {
        let new = StateFile::new(state)?;
        let old = match base {
            Some(base) => base.state_file().await?.filter(|old| old.text == new.text),
            None => None,
        };
        if old.is_none() {
            let file = self.reserve(&new.name)?;
            file.store().put(file.path(), new.text.into()).await?;
        }
        self.edits.lock().state =
            Some(old.map_or((new.name, true), |old| (old.name.clone(), false)));
        Ok(())
    }

    /// Records the sorted event-time ranges in which rows change, so that concurrent writers can detect conflicts.
    pub fn replaces_windows(&self, windows: impl Iterator<Item = Range<i64>>) {
        self.edits.lock().windows = merge_adjacent(windows);
    }

    /// Carries the base version's state over. If `edit` invalidates it, only its list of source files is kept.
    pub async fn carry_state(&self, edit: Edit) -> Result<()> {
        let file = match &self.base {
            Some(base) => base.last_state_file().await?,
            None => None,
        };
        match file {
            Some(file) if !file.has_ended && (edit == Edit::Layout || !file.is_fragile()) => {
                let mut edits = self.edits.lock();
                (edits.state, edits.duration) = (Some((file.name.clone(), false)), file.duration);
            }
            file => {
                if let Some(retained_part) = file.and_then(StateFile::retained_part) {
                    self.keep_state(retained_part).await?;
                    self.edits.lock().only_retains_state = true;
                }
            }
        }
        Ok(())
    }

    /// Whether all files of the base version were written together.
    pub fn base_is_one_write(&self) -> bool {
        self.base
            .iter()
            .flat_map(|base| &base.adds)
            .map(|add| add.modification_time)
            .all_equal()
    }

    /// Whether committing would change nothing.
    pub fn is_empty(&self) -> bool {
        let edits = self.edits.lock();
        (edits.only_retains_state || !matches!(edits.state, Some((_, true))))
            && !edits.ends_state
            && edits.added.is_empty()
            && edits.removed.is_empty()
            && self.base.as_ref().is_some_and(|base| {
                let [mut before, mut after] = [base.metadata.clone(), self.metadata.clone()];
                before.configuration.remove(LOGIC);
                after.configuration.remove(LOGIC);
                before == after
            })
    }

    /// The table as it will be after the commit.
    pub fn preview(&self) -> Result<TableVersion> {
        let stored = self
            .base
            .iter()
            .flat_map(|base| base.adds.iter().enumerate());
        let edits = self.edits.lock();
        let kept = stored
            .filter(|(file, _)| !edits.removed.contains_key(file))
            .map(|(_, add)| add);
        let files = kept.chain(&edits.added).cloned().collect();
        drop(edits);
        self.version_of(files)
    }

    /// A table of just the files added so far.
    pub fn preview_added(&self) -> Result<TableVersion> {
        let files = self.edits.lock().added.clone();
        self.version_of(files)
    }

    /// A table of just the new rows, without those that were only rewritten.
    pub fn preview_new_rows(&self) -> Result<TableVersion> {
        let edits = self.edits.lock();
        let files = (edits.arrived.iter()).flat_map(|files| &edits.added[files.clone()]);
        let files = files.cloned().collect();
        drop(edits);
        self.version_of(files)
    }

    pub fn version_of(&self, files: Vec<Add>) -> Result<TableVersion> {
        let (protocol, metadata) = self.declarations();
        let replay = ReplayedLog {
            version: self.version(),
            protocol,
            metadata,
            files,
        };
        // Reading our own files back is part of writing them, not a read of stored data.
        let version = TableVersion::new(self.location.clone(), replay, &Arc::default())?;
        Ok(version.with_key_indexes(Some(self.key_indexes())))
    }

    /// Rolls back by deleting the written files. Failures are ignored, since no reader sees these files.
    pub async fn discard(&self) {
        let written = std::mem::take(&mut self.edits.lock().written);
        self.delete_files(written).await;
    }

    pub async fn delete_files(&self, files: Vec<Location>) {
        let paths = futures::stream::iter(files).map(|file| Ok(file.path().clone()));
        self.location
            .store()
            .delete_stream(paths.boxed())
            .count()
            .await;
    }

    pub fn base_version(&self) -> Option<u64> {
        self.base.as_ref().map(|base| base.version)
    }

    fn version(&self) -> u64 {
        self.base_version().map_or(0, |base| base + 1)
    }

    fn declarations(&self) -> (Protocol, Metadata) {
        let vectors = self
            .edits
            .lock()
            .added
            .iter()
            .any(|add| add.deletion_vector.is_some());
        let protocol = self
            .base
            .as_ref()
            .map(|base| base.protocol.clone())
            .unwrap_or_default();
        let mut metadata = self.metadata.clone();
        if vectors {
            metadata
                .configuration
                .insert(ENABLE_VECTORS.into(), "true".into());
        }
        (protocol.supporting(&self.schema, vectors), metadata)
    }
}

/// Merges sorted ranges that touch: `0..2` and `2..5` become `0..5`.
fn merge_adjacent<T: Copy + PartialEq>(ranges: impl Iterator<Item = Range<T>>) -> Vec<Range<T>> {
    let merge_adjacent = ranges.coalesce(|a, b| match a.end == b.start {
        true => Ok(a.start..b.end),
        false => Err((a, b)),
    });
    merge_adjacent.collect()
}
