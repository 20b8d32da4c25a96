//! A Grace hash join. If the build side does not fit, both sides are split on disk by the hash of
//! their keys, and each pair of parts is joined in memory.
//!
//! Rows that can match lie in the same pair, so every kind of join gives the rows that it would in
//! memory. A part that is still too large is split again. One that has a single key, or none, cannot
//! be, and is joined a block at a time with all of the other side.

use std::sync::Arc;

use datafusion::common::JoinType;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream as Rows, async_try_stream};
use datafusion::physical_expr::PhysicalExprRef;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt};

use super::spec::JoinSpec;
use super::{Join, follows_each_row};
use crate::exec::memory::{SpilledRows, stream_of};

impl Join {
    /// Puts one side on disk, in parts. Each `depth` splits it in another way.
    pub(super) async fn scatter(
        &self,
        rows: Rows,
        keys: &[PhysicalExprRef],
        depth: u64,
    ) -> Result<Vec<SpilledRows>> {
        // One NULL anywhere decides a `not in` for every row.
        match keys.is_empty() || self.spec.null_aware {
            true => Ok(vec![self.budget.spill(rows).await?]),
            false => self.budget.scatter(rows, keys, depth).await,
        }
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
