//! Checkpoints. delta-rs writes ours, and we read those of any writer, including multi-part and V2 ones.

use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::json::LineDelimitedWriter;
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::basic::{ConvertedType, Type};
use datafusion::parquet::errors::ParquetError;
use datafusion::parquet::schema::types::ColumnDescriptor;
use deltalake_core::logstore::{LogStoreRef, StorageConfig, default_logstore};
use deltalake_core::{DeltaTable, checkpoints};
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;
use xxhash_rust::xxh3::xxh3_64;

use super::entry::{Actions, lines};
use super::{CONCURRENT_READS, FOLDER, Log, LogListing, read};
use crate::error::{Error, Result};
use crate::storage::Location;

const TYPED_STATS: &str = "stats_parsed";

/// The size and hash of a checkpoint of ours, kept in a separate file because its pages have no checksums.
#[derive(Serialize, Deserialize)]
struct Fingerprint {
    size: usize,
    xxh3: String,
}

impl Fingerprint {
    fn of(bytes: &[u8]) -> Self {
        Self {
            size: bytes.len(),
            xxh3: format!("{:016x}", xxh3_64(bytes)),
        }
    }

    /// A file of another size is not checked: either another writer replaced it, or it is truncated and fails to parse.
    fn contradicts(&self, bytes: &[u8]) -> bool {
        self.size == bytes.len() && self.xxh3 != Self::of(bytes).xxh3
    }
}

pub(crate) fn checkpoint_name(version: u64) -> String {
    format!("{FOLDER}/{version:020}.checkpoint.parquet")
}

/// The file that holds the checksum of that checkpoint.
pub(crate) fn checksum_name(version: u64) -> String {
    format!("_accrete/checkpoint-{version:020}.json")
}

impl Log<'_> {
    pub async fn checkpoint(self, version: u64) -> Result<()> {
        // A checksum may be left over from an earlier version with this number, whose log files the user deleted.
        let stale = self.0.join(&checksum_name(version))?;
        match stale.store().delete(stale.path()).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => {}
            Err(cause) => return Err(cause.into()),
        }
        let mut table = DeltaTable::new(self.log_store()?);
        table.load_version(version).await.map_err(Error::internal)?;
        let written = checkpoints::create_checkpoint(&table, None).await;
        written.map_err(Error::internal)?;
        match read(&self.0.join(&checkpoint_name(version))?).await? {
            Some((_, bytes)) => {
                let fingerprint = Fingerprint::of(&bytes);
                self.put_hint(&checksum_name(version), &fingerprint).await
            }
            None => Ok(()),
        }
    }

    pub(super) async fn read_checkpoint(
        self,
        listing: &LogListing,
        version: u64,
    ) -> Result<Actions> {
        let names = listing.checkpoint_files(version);
        let checksum = checksum_name(version);
        let (files, ours) = futures::try_join!(self.parts(names), self.hint(&checksum))?;
        let (mut all, ours): (_, Option<Fingerprint>) = (Actions::default(), ours);
        for (file, bytes) in &files {
            if ours.as_ref().is_some_and(|ours| ours.contradicts(bytes)) {
                return Err(damaged(file, "its checksum does not match"));
            }
            all.extend(actions(file, bytes.clone())?);
        }
        // Sidecars are always in `_sidecars`, so only the file name matters.
        let sidecars = all.sidecars.iter().filter_map(|it| it.rsplit('/').next());
        let sidecars = sidecars.map(|name| format!("{FOLDER}/_sidecars/{name}"));
        let sidecars: Vec<_> = sidecars.collect();
        for (file, bytes) in self.parts(sidecars).await? {
            all.extend(actions(&file, bytes)?);
        }
        match (files.first(), all.expected_files) {
            (Some((file, _)), Some(promised)) if all.added.len() < promised => {
                let cause = format!("it has {} of its {promised} files", all.added.len());
                Err(damaged(file, cause))
            }
            _ => Ok(all),
        }
    }

    async fn parts(self, names: Vec<String>) -> Result<Vec<(Location, Bytes)>> {
        let part = |name: String| {
            let file = self.0.join(&name);
            let part = async move {
                let file = file?;
                match read(&file).await? {
                    Some((_, bytes)) => Ok((file, bytes)),
                    None => Err(unusable(&file, "is missing")),
                }
            };
            part.boxed()
        };
        let parts = futures::stream::iter(names.into_iter().map(part).collect::<Vec<_>>());
        parts.buffered(CONCURRENT_READS).boxed().try_collect().await
    }

    /// Gives delta-rs a store rooted at the table, so that folder names are never URL-encoded. The `file` scheme tells
    /// it not to rely on sorted listings.
    pub(super) fn log_store(self) -> Result<LogStoreRef> {
        let (store, path) = (self.0.store().clone(), self.0.path().clone());
        let table: Arc<dyn ObjectStore> = Arc::new(PrefixStore::new(store, path));
        let root = Url::parse("file:///").map_err(Error::internal)?;
        let config = StorageConfig::default();
        Ok(default_logstore(table.clone(), table, &root, &config))
    }
}

/// The actions in one file of a checkpoint.
fn actions(file: &Location, bytes: Bytes) -> Result<Actions> {
    if file.path().extension() == Some("json") {
        return Actions::parse(&bytes).map_err(|cause| damaged(file, cause));
    }
    // The decoder panics on some damaged pages.
    let text = crate::task::catch_panic(move || as_lines(bytes));
    let text = text.ok_or_else(|| damaged(file, "a page cannot be decoded"))?;
    let (text, has_typed_stats) = text.map_err(|cause| damaged(file, cause))?;
    let mut actions = Actions::parse(&text).map_err(|cause| damaged(file, cause))?;
    if has_typed_stats {
        let typed = typed_stats(&text).map_err(|cause| damaged(file, cause))?;
        for (add, typed) in actions.added.iter_mut().zip(typed) {
            add.stats = add.stats.take().or(typed);
        }
    }
    Ok(actions)
}

/// A Parquet checkpoint as JSON lines, like a log entry, and whether it has `stats_parsed` columns.
fn as_lines(bytes: Bytes) -> Result<(Vec<u8>, bool), ParquetError> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes)?;
    let leaves = reader.parquet_schema().columns();
    let is_typed = |part: &String| part == TYPED_STATS;
    let has_typed_stats = (leaves.iter()).any(|leaf| leaf.path().parts().iter().any(is_typed));
    let wanted = (0..leaves.len()).filter(|&leaf| is_wanted(&leaves[leaf]));
    let wanted = ProjectionMask::leaves(reader.parquet_schema(), wanted);
    let mut lines = LineDelimitedWriter::new(Vec::new());
    for batch in reader.with_projection(wanted).build()? {
        lines.write(&batch?)?;
    }
    Ok((lines.into_inner(), has_typed_stats))
}

fn is_wanted(leaf: &ColumnDescriptor) -> bool {
    let path: Vec<_> = leaf.path().parts().iter().map(String::as_str).collect();
    match path[..] {
        // Skip INT96, which overflows outside 1677 to 2262, and binary, whose hex would be taken for text.
        ["add", TYPED_STATS, ..] => match leaf.physical_type() {
            Type::BOOLEAN | Type::INT32 | Type::INT64 => true,
            _ => leaf.converted_type() == ConvertedType::UTF8,
        },
        ["add", "partitionValues_parsed", ..] => false,
        ["add" | "metaData" | "protocol" | "checkpointMetadata", ..] | ["sidecar", "path"] => true,
        _ => false,
    }
}

/// The `stats_parsed` of each `add`, as the JSON text that `stats` would hold.
fn typed_stats(text: &[u8]) -> serde_json::Result<Vec<Option<String>>> {
    #[derive(Deserialize)]
    struct Line {
        add: Option<ParsedStats>,
    }
    #[derive(Deserialize)]
    struct ParsedStats {
        stats_parsed: Option<Box<RawValue>>,
    }
    let adds = lines::<Line>(text)?.into_iter().filter_map(|line| line.add);
    Ok(adds
        .map(|add| add.stats_parsed.map(|stats| stats.get().to_owned()))
        .collect())
}

fn damaged(file: &Location, cause: impl Display) -> Error {
    unusable(file, &format!("is cut short or damaged ({cause})"))
}

fn unusable(file: &Location, fault: &str) -> Error {
    let cause = format!(
        "this file of a checkpoint {fault}; restore it from a backup. If the log still has the entries \
         before the checkpoint, you can instead move the checkpoint away, and they are read"
    );
    Error::file(file, cause)
}
