//! Reads a checkpoint as the actions that it sums up.

use bytes::Bytes;
use datafusion::arrow::json::LineDelimitedWriter;
use datafusion::parquet::arrow::ProjectionMask;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::errors::ParquetError;
use deltalake_core::kernel::Snapshot;
use futures::TryStreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::Actions;
use super::{Listing, Log, checkpoint_name, log_store, read};
use crate::error::{Error, Result};

impl Log<'_> {
    pub(super) async fn checkpointed(self, listing: &Listing, version: u64) -> Result<Actions> {
        if !listing.has_sidecars && listing.checkpoints.contains(&version) {
            let file = self.0.join(&checkpoint_name(version))?;
            let gone = || Error::file(&file, "the checkpoint was deleted just now; try again");
            let (_, bytes) = read(&file).await?.ok_or_else(gone)?;
            let damaged = |cause: &dyn std::fmt::Display| {
                let cause = format!(
                    "this checkpoint is cut short or damaged ({cause}); move it away, and the log's entries are read instead"
                );
                Error::file(&file, cause)
            };
            // The decoder panics on some damaged pages.
            let lines = std::panic::catch_unwind(move || as_lines(bytes));
            let lines = lines.map_err(|_| damaged(&"a page cannot be decoded"))?;
            if let Some(lines) = lines.map_err(|cause| damaged(&cause))? {
                return Actions::parse(&lines).map_err(|cause| damaged(&cause));
            }
        }
        self.through_delta_rs(version).await
    }

    /// It knows the checkpoints of other tools: those in several files, and those with typed statistics.
    pub(super) async fn through_delta_rs(self, version: u64) -> Result<Actions> {
        let store = log_store(self.rooted())?;
        let snapshot = Snapshot::try_new(store.as_ref(), Some(version)).await;
        let snapshot = snapshot.map_err(|cause| self.unreadable(cause))?;
        #[expect(deprecated, reason = "nothing else gives a file's tags")]
        let files = snapshot
            .file_views(store.as_ref(), None)
            .map_ok(|file| file.add_action());
        let files = files.try_collect().await;
        Ok(Actions {
            protocol: Some(transcode(snapshot.protocol())?),
            metadata: Some(transcode(snapshot.metadata())?),
            added: files.map_err(|cause| self.unreadable(cause))?,
            removed: Vec::new(),
        })
    }
}

/// The rows of a plain checkpoint in the form of an entry, which spares delta-rs's set-up.
fn as_lines(bytes: Bytes) -> Result<Option<Vec<u8>>, ParquetError> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(bytes)?;
    let leaves = reader.parquet_schema();
    if (leaves.columns().iter())
        .any(|leaf| leaf.path().parts().iter().any(|it| it.ends_with("_parsed")))
    {
        return Ok(None);
    }
    let wanted = ProjectionMask::columns(leaves, ["add", "metaData", "protocol"]);
    let mut lines = LineDelimitedWriter::new(Vec::new());
    for batch in reader.with_projection(wanted).build()? {
        lines.write(&batch?)?;
    }
    Ok(Some(lines.into_inner()))
}

/// delta-rs keeps these actions' fields private, but they have one JSON form.
fn transcode<T: DeserializeOwned>(action: &impl Serialize) -> Result<T> {
    serde_json::to_value(action)
        .and_then(serde_json::from_value)
        .map_err(Error::external)
}
