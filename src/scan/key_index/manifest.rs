//! The list of a table's indexes and their segments.
//!
//! A segment states facts about immutable data files, so any manifest is right for any version of the
//! table. It is therefore no part of a commit. It is put after one, and the last writer wins.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use futures::StreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use uuid::Uuid;

use super::{IndexedKey, Segment};
use crate::delta::checksum::{Checksum, Integrity};
use crate::delta::log::read;
use crate::error::{Error, Result};
use crate::scan::DataFile;
use crate::storage::{Location, dispensable};

const MANIFEST: &str = "_accrete/keys/manifest.json";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub indexes: Vec<Index>,
}

/// A key by which rows are looked up.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Index {
    /// Its [signature](IndexedKey::signature).
    pub key: Vec<(String, String)>,
    /// Whether it needs an index. If not, it has no segments.
    pub needed: bool,
    /// The table's live rows and its version when that was decided.
    pub rows: u64,
    pub version: u64,
    pub segments: Vec<Segment>,
}

impl Manifest {
    pub fn index_of(&self, key: &IndexedKey) -> Option<&Index> {
        let signature = key.signature();
        self.indexes.iter().find(|index| index.key == signature)
    }

    /// The indexes whose columns are all among `columns` of `schema`, the longest key first.
    pub fn within(&self, columns: &[&str], schema: &Schema) -> Vec<(IndexedKey, &Index)> {
        let fitting = self.indexes.iter().filter_map(|index| {
            let names = index.key.iter().map(|(name, _)| name.as_str());
            let names = names.filter(|name| columns.contains(name));
            let fields = names.filter_map(|name| schema.field_with_name(name).ok().cloned());
            let key = IndexedKey::new(fields)?;
            (index.needed && key.signature() == index.key).then_some((key, index))
        });
        let mut fitting: Vec<_> = fitting.collect();
        fitting.sort_by_key(|(key, _)| std::cmp::Reverse(key.columns().len()));
        fitting
    }
}

impl Index {
    /// For each segment, the position in `files` of each file that it lists. None is given twice.
    pub fn positions(&self, files: &[Arc<DataFile>]) -> Vec<Vec<Option<usize>>> {
        let ids = files.iter().enumerate();
        let mut left: HashMap<_, _> = (ids.filter_map(|(at, it)| Some((it.id()?, at)))).collect();
        let positions = |segment: &Segment| {
            let position = |(id, rows): &(u64, u32)| {
                let has_rows = |at: &usize| {
                    (files[*at].stats.num_records).is_none_or(|own| own == u64::from(*rows))
                };
                left.remove(id).filter(has_rows)
            };
            segment.files.iter().map(position).collect()
        };
        self.segments.iter().map(positions).collect()
    }
}

/// The manifest as one version of a table sees it. It is read at most once.
#[derive(Debug, Default)]
pub(crate) struct KeyIndexes {
    manifest: OnceCell<Manifest>,
    /// For a manifest that is not stored yet, the segments that it has replaced.
    replaced: Option<Vec<Uuid>>,
    /// Whether each segment that has been read proved sound.
    soundness: Mutex<HashMap<Uuid, bool>>,
}

impl KeyIndexes {
    /// A manifest that is missing or damaged lists nothing.
    pub async fn manifest(&self, table: &Location) -> Result<&Manifest> {
        let load = || async {
            let found = read(&table.join(MANIFEST)?).await?.map(|(_, bytes)| bytes);
            let found = found.filter(|bytes| Checksum::OBJECT.verify(bytes) == Integrity::Valid);
            let found = found.and_then(|bytes| serde_json::from_slice::<Manifest>(&bytes).ok());
            let is_whole = |it: &Segment| it.pages > 0 && !it.parts.is_empty();
            let is_whole = |it: &Index| it.segments.iter().all(is_whole);
            let found = found.filter(|it| it.indexes.iter().all(is_whole));
            Ok(found.unwrap_or_default())
        };
        self.manifest.get_or_try_init(load).await
    }

    /// The successor that has `manifest`, and no longer needs the segments `replaced`.
    pub fn followed_by(&self, manifest: Manifest, mut replaced: Vec<Uuid>) -> Self {
        replaced.extend(self.replaced.iter().flatten());
        Self {
            manifest: OnceCell::new_with(Some(manifest)),
            replaced: Some(replaced),
            soundness: Mutex::new(self.soundness.lock().clone()),
        }
    }

    pub fn is_stored(&self) -> bool {
        self.replaced.is_none()
    }

    /// Puts a new manifest, and deletes the segments that it replaces. Whoever still reads one of
    /// those falls back on the data files.
    pub async fn store(&self, table: &Location) -> Result<()> {
        let Some((manifest, replaced)) = self.manifest.get().zip(self.replaced.as_ref()) else {
            return Ok(());
        };
        let text = serde_json::to_string(manifest).map_err(Error::internal)?;
        let (file, text) = (table.join(MANIFEST)?, Checksum::OBJECT.add(&text));
        let store = table.store();
        (store.put_opts(file.path(), text.into(), dispensable())).await?;
        let files = replaced.iter().map(|id| table.join(&Segment::path(*id)));
        let paths: Vec<_> = files.flatten().map(|it| Ok(it.path().clone())).collect();
        if !paths.is_empty() {
            // A vacuum deletes any that stay.
            let paths = futures::stream::iter(paths).boxed();
            store.delete_stream(paths).count().await;
        }
        Ok(())
    }

    /// `None` if the segment has not been read.
    pub fn is_sound(&self, segment: Uuid) -> Option<bool> {
        self.soundness.lock().get(&segment).copied()
    }

    /// Notes how a read of the segment went. One that failed outweighs all others.
    pub fn note(&self, segment: Uuid, is_sound: bool) {
        *self.soundness.lock().entry(segment).or_insert(true) &= is_sound;
    }
}
