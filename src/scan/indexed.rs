//! A scan's use of key indexes: which files to look up, and building an index that proved broken.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use futures::TryStreamExt;
use futures::future::BoxFuture;
use itertools::Itertools;
use tokio::sync::OnceCell;

use super::FileSet;
use super::read::{Reader, RowGroupScan};
use super::row_group::RowGroup;
use super::zip::decode;
use crate::error::Result;
use crate::prune::KeySet;
use crate::scan::key_index::{Hit, IndexBuilder, IndexedKey, Lookup, Probe};

/// The lookups of one scan, each made when the file's first row group is read.
#[derive(Debug)]
pub(crate) struct Lookups {
    pub(super) probe: Probe,
    files: HashMap<usize, OnceCell<Option<Vec<Hit>>>>,
}

impl Lookups {
    /// Looks keys up in those files of `scans` where min/max statistics have pruned little.
    pub fn new<'a>(
        files: &'a FileSet,
        keys: &'a KeySet,
        scans: &'a [RowGroupScan],
    ) -> BoxFuture<'a, Result<Option<Self>>> {
        Box::pin(async move {
            let Some(key) = Probe::key_for(keys).filter(|_| files.use_key_indexes) else {
                return Ok(None);
            };
            let mut wanted = HashMap::new();
            for (position, kept) in scans
                .iter()
                .map(|scan| (scan.file, scan.len()))
                .into_grouping_map()
                .sum()
            {
                let rows = files.files[position].rows().await?;
                if IndexedKey::suits(rows) && kept * 2 > rows {
                    wanted.insert(position, OnceCell::new());
                }
            }
            if wanted.is_empty() {
                return Ok(None);
            }
            Ok(Some(Self {
                probe: Probe::new(key, keys).await?,
                files: wanted,
            }))
        })
    }

    /// The rows of `scan` that have a wanted key, or `None` if its keys must be read.
    pub(super) async fn hits(
        &self,
        files: &FileSet,
        scan: &RowGroupScan,
    ) -> Result<Option<&[Hit]>> {
        let file = &files.files[scan.file];
        let (Some(lookup), Some((table, name))) = (self.files.get(&scan.file), &file.logged_as)
        else {
            return Ok(None);
        };
        let rows = file.rows().await?;
        let find = || async {
            match self.probe.find(table, name, rows).await {
                Lookup::Rows(hits) => return Some(hits),
                Lookup::Unindexed => {}
                Lookup::Broken => _ = file.broken_index.set(self.probe.key.clone()),
            }
            None
        };
        let before = |hits: &[Hit], row| hits.partition_point(|hit| hit.row < row);
        Ok(lookup
            .get_or_init(find)
            .await
            .as_deref()
            .map(|hits| &hits[before(hits, scan.rows.start)..before(hits, scan.rows.end)]))
    }
}

impl FileSet {
    /// Builds the index of the file at `position`, if a lookup found it missing or damaged.
    pub async fn rebuild_index(self: &Arc<Self>, position: usize) -> Result<()> {
        let file = &self.files[position];
        let (Some(key), Some((table, name))) = (file.broken_index.get(), &file.logged_as) else {
            return Ok(());
        };
        let reader = Reader::plain(self.clone(), Arc::new(Schema::new(key.columns().to_vec())));
        let (footer, mut index) = (file.footer().await?, IndexBuilder::default());
        for group in 0..footer.row_groups() {
            let scan = RowGroupScan {
                file: position,
                group,
                rows: footer.rows_of(group),
            };
            let group = RowGroup::new(&reader, &scan, footer)?;
            let rows = group.all_rows();
            let mut batches = decode(group, &reader.output, rows).await?;
            while index.wants_more()
                && let Some(batch) = batches.try_next().await?
            {
                index.push(IndexedKey::hashes(batch.columns())?);
            }
        }
        let name = key.index_of(name);
        index.store(&table.join(&name)?, &name).await
    }

    /// Reads the whole index for `key` of the file at `position`, and notes if it is missing or damaged.
    pub async fn check_index(&self, position: usize, key: &IndexedKey) -> Result<()> {
        let file = &self.files[position];
        let rows = file.rows().await?;
        if let Some((table, name)) = file.logged_as.as_ref().filter(|_| IndexedKey::suits(rows))
            && !key.is_whole(table, name, rows).await
        {
            _ = file.broken_index.set(key.clone());
        }
        Ok(())
    }
}
