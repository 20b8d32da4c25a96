//! Writes a segment a few parts at a time.

use datafusion::execution::SessionState;
use futures::StreamExt;
use futures::future::BoxFuture;
use object_store::buffered::BufWriter;
use tokio::io::AsyncWriteExt;

use crate::error::{Error, Result};
use crate::exec::memory::Budget;
use crate::scan::key_index::{Segment, Shape};
use crate::storage::dispensable;
use crate::table::Staged;
use crate::task::spawn;

/// What an entry takes while its part is read, sorted and sent.
pub(super) const WORKING_BYTES: usize = 48;

/// The entries of a part, or `None` if they cannot be read.
type Parts = dyn Fn(usize) -> BoxFuture<'static, Option<Vec<u128>>> + Send + Sync;

/// Writes the segment that covers `files`. `None` if one of its parts could not be read.
pub(super) fn upload<'a>(
    state: &'a SessionState,
    staged: &'a Staged,
    shape: Shape,
    files: Vec<(u64, u32)>,
    entries_of: &'a Parts,
) -> BoxFuture<'a, Result<Option<Segment>>> {
    Box::pin(async move {
        let mut segment = Segment {
            id: shape.id,
            files,
            pages: shape.pages,
            parts: Vec::new(),
            distinct: true,
        };
        let budget = Budget::new(state.runtime_env());
        let part_bytes = WORKING_BYTES * (segment.rows() as usize / shape.parts).max(1);
        let tasks = state.config().target_partitions().min(shape.parts);
        let tasks = (budget.limit() / 4 / part_bytes).clamp(1, tasks);
        let account = budget.account("index parts");
        account.grow(tasks * part_bytes);
        let file = staged.reserve(&Segment::path(shape.id))?;
        // Checksums tell what a power cut has left of it.
        let mut upload = BufWriter::new(file.store().clone(), file.path().clone())
            .with_extensions(dispensable().extensions)
            .with_max_concurrency(2);
        let encode = |part: usize| {
            let entries = entries_of(part);
            let encoded = spawn(async move {
                let entries = entries.await?;
                Some((entries.len() as u32, shape.encode(part, &entries)))
            });
            encoded.join()
        };
        let mut parts = futures::stream::iter(0..shape.parts)
            .map(encode)
            .buffered(tasks);
        while let Some(part) = parts.next().await {
            let Some((entries, (bytes, is_distinct))) = part.map_err(Error::internal)? else {
                return Ok(None);
            };
            segment.parts.push(entries);
            segment.distinct &= is_distinct;
            for bytes in bytes {
                upload.put(bytes).await?;
            }
        }
        upload.shutdown().await.map_err(Error::upload)?;
        Ok(Some(segment))
    })
}
