//! The key indexes of a staged version. Their segments are staged files, and their manifest follows the commit.

use std::sync::Arc;

use super::Staged;
use crate::error::Result;
use crate::scan::IndexedKey;
use crate::scan::key_index::{KeyIndexes, Segment};

/// A segment that no manifest lists yet, after the [signature](IndexedKey::signature) of its key.
pub(super) type NewSegment = (Vec<(String, String)>, Segment);

impl Staged {
    pub fn key_indexes(&self) -> Arc<KeyIndexes> {
        let stored = || Some(self.base.as_ref()?.files().indexes.as_ref()?.clone());
        let mut edits = self.edits.lock();
        (edits
            .indexes
            .get_or_insert_with(|| stored().unwrap_or_default()))
        .clone()
    }

    pub fn set_key_indexes(&self, indexes: KeyIndexes) {
        self.edits.lock().indexes = Some(Arc::new(indexes));
    }

    /// Takes over a segment, which is deleted on rollback.
    pub fn add_segment(&self, key: Vec<(String, String)>, segment: Segment) -> Result<()> {
        if !self.has_written(&segment) {
            self.reserve(&Segment::path(segment.id))?;
        }
        self.edits.lock().segments.push((key, segment));
        Ok(())
    }

    /// The segments that have been added since the last call.
    pub fn take_all_segments(&self) -> Vec<NewSegment> {
        std::mem::take(&mut self.edits.lock().segments)
    }

    /// The same for one key.
    pub fn take_segments(&self, key: &IndexedKey) -> Vec<Segment> {
        let signature = key.signature();
        let all = self.take_all_segments().into_iter();
        let (own, others): (Vec<_>, Vec<_>) = all.partition(|(key, _)| *key == signature);
        self.edits.lock().segments.extend(others);
        own.into_iter().map(|(_, segment)| segment).collect()
    }

    pub fn has_written(&self, segment: &Segment) -> bool {
        let file = self.location.join(&Segment::path(segment.id));
        file.is_ok_and(|file| (self.edits.lock().written.iter()).any(|it| it.path() == file.path()))
    }

    /// Stores the manifest, if it has changed. A rollback then leaves the segments alone.
    pub async fn store_key_indexes(&self) -> Result<()> {
        let indexes = self.key_indexes();
        if !indexes.is_stored() {
            indexes.store(&self.location).await?;
            (self.edits.lock().written).retain(|file| file.path().extension() != Some("idx"));
        }
        Ok(())
    }
}
