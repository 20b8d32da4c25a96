//! A Grace hash join. If the build side does not fit, both sides are split on disk by the hash of
//! their keys, and each pair of parts is joined in memory.
//!
//! Rows that can match lie in the same pair, so every kind of join gives the rows that it would in
//! memory. A part that is still too large is split again. One that has a single key, or none, cannot
//! be, and is joined a block at a time with all of the other side.

use std::sync::Arc;

use datafusion::arrow::compute::interleave_record_batch;
use datafusion::common::JoinType;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;

use super::spec::JoinSpec;
use super::{Join, follows_each_row};
use crate::exec::memory::{SpillWriter, SpilledRows, logical_size, stream_of};
use crate::exec::operators::columns::batch_of;
use crate::exec::operators::keys::{Keys, mix};

/// The parts into which a side is split at a time.
const FAN_OUT: usize = 32;

impl Join {
    /// Puts one side on disk, in parts by the hash of `keys`. Each `depth` splits it in another way.
    pub(super) async fn scatter(
        &self,
        mut input: Rows,
        keys: &[PhysicalExprRef],
        depth: u64,
    ) -> Result<Vec<SpilledRows>> {
        let (budget, schema) = (&self.budget, input.schema());
        // One NULL anywhere decides a `not in` for every row.
        if keys.is_empty() || self.spec.null_aware {
            return Ok(vec![budget.spill(input).await?]);
        }
        let files = (0..FAN_OUT).map(|_| SpillWriter::new(budget, schema.clone()));
        let mut files: Vec<_> = files.try_collect()?;
        let (account, seed, mut has_ended) = (budget.account("scatter"), mix(0, depth), false);
        while !has_ended {
            // Enough rows at a time that each part gets a batch of some size.
            let (mut batches, mut parts) = (Vec::new(), vec![Vec::new(); FAN_OUT]);
            while account.size() < budget.least().clamp(1 << 20, 8 << 20) {
                let Some(batch) = input.try_next().await? else {
                    has_ended = true;
                    break;
                };
                account.grow(logical_size(&batch) + 16 * batch.num_rows());
                for (row, hash) in Keys::evaluate(keys, &batch)?.hashes().iter().enumerate() {
                    parts[(mix(seed, *hash) >> 32) as usize % FAN_OUT].push((batches.len(), row));
                }
                batches.push(batch);
            }
            let batches = batches.iter().collect_vec();
            for (file, rows) in files.iter_mut().zip(parts) {
                match schema.fields().len() {
                    _ if rows.is_empty() => {}
                    // A key can be a constant.
                    0 => file.write(&batch_of(&schema, Vec::new(), rows.len())?)?,
                    _ => file.write(&interleave_record_batch(&batches, &rows)?)?,
                }
            }
            account.free();
        }
        files.into_iter().map(SpillWriter::finish).collect()
    }

    /// Joins the parts of the build side that were made at `depth`.
    pub(super) fn join_parts(&self, build: Vec<SpilledRows>, probe: Rows, depth: u64) -> Rows {
        let join = self.clone();
        let pairs = async move {
            let probe = join.scatter(probe, &join.spec.probe_keys, depth).await?;
            let all: usize = build.iter().map(|part| part.rows).sum();
            let pairs = futures::stream::iter(build.into_iter().zip(probe));
            let pairs = pairs.then(move |(build, probe)| {
                let is_one_key = build.rows * 10 > all * 9;
                (join.clone()).pair(build, probe, (!is_one_key).then_some(depth + 1))
            });
            Ok::<_, DataFusionError>(pairs.try_flatten())
        };
        stream_of(
            self.spec.schema.clone(),
            futures::stream::once(pairs).try_flatten(),
        )
    }

    /// Joins two parts. `depth` is that of a further split, if one would help.
    fn pair(
        self,
        build: SpilledRows,
        probe: SpilledRows,
        depth: Option<u64>,
    ) -> BoxFuture<'static, Result<Rows>> {
        Box::pin(async move {
            let mut rest = build.read();
            let (held, fits) = self.budget.hold(&mut rest).await?;
            match depth {
                _ if fits => self.in_memory(self.spec.clone(), held, probe.read()),
                Some(depth) => {
                    let parts = self
                        .scatter(held.followed_by(rest), &self.spec.build_keys, depth)
                        .await?;
                    Ok(self.join_parts(parts, probe.read(), depth))
                }
                None => Ok(self.block_nested_loop(build, probe)),
            }
        })
    }

    /// Joins each block of one side that fits in memory with the whole of the other side.
    fn block_nested_loop(&self, build: SpilledRows, probe: SpilledRows) -> Rows {
        let (join, spec) = (self.clone(), JoinSpec::clone(&self.spec));
        let passes = match spec.kind {
            // No side of a full join can be taken in blocks, but those of its two halves can.
            JoinType::Full => {
                let unmatched = JoinSpec {
                    kind: JoinType::LeftAnti,
                    ..spec.swapped()
                };
                let left = JoinSpec {
                    kind: JoinType::Left,
                    ..spec
                };
                vec![
                    (left, build.clone(), probe.clone()),
                    (unmatched, probe, build),
                ]
            }
            kind if !follows_each_row(kind)
                || kind == JoinType::Inner && probe.bytes < build.bytes =>
            {
                vec![(spec.swapped(), probe, build)]
            }
            _ => vec![(spec, build, probe)],
        };
        let batches = async_try_stream(move |mut output| async move {
            for (spec, blocks, other) in passes {
                let (spec, mut blocks, mut is_last) = (Arc::new(spec), blocks.read(), false);
                while !is_last {
                    let held;
                    (held, is_last) = join.budget.hold(&mut blocks).await?;
                    let mut rows = join.in_memory(spec.clone(), held, other.read())?;
                    while let Some(batch) = rows.try_next().await? {
                        output.emit(batch).await;
                    }
                }
            }
            Ok(())
        });
        stream_of(self.spec.schema.clone(), batches)
    }
}
