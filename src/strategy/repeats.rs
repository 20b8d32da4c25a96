//! Finds duplicate keys. It keeps only an 8-byte hash of each key, and spills those if need be.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, RecordBatch, UInt64Array};
use datafusion::arrow::datatypes::UInt64Type;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, ident, lit};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use futures::TryStreamExt;
use itertools::Itertools;

use super::indexed_keys::are_proven_distinct;
use super::key::KeyParts;
use super::{NullKeys, SOURCE};
use crate::error::Result;
use crate::exec::memory::{Budget, SpilledRows, stream_of};
use crate::exec::operators::Runs;
use crate::exec::{Offload, Planner, execute, select};
use crate::prune::hash_rows;
use crate::task::try_join_spawned;

/// The parts of some `key` that occurs more than once in `rows`, for a message.
pub(crate) async fn repeated_key(
    planner: &Planner,
    rows: LogicalPlan,
    key: Vec<Expr>,
) -> Result<Option<Vec<String>>> {
    let keys = select(rows, key)?;
    if !may_repeat(&planner.state, keys.plan()).await? {
        return Ok(None);
    }
    // Equal hashes may be a collision, so compare the keys themselves.
    let parts = keys
        .schema()
        .columns()
        .into_iter()
        .map(Expr::Column)
        .collect_vec();
    let repeated = keys
        .aggregate(parts.clone(), [count_all().alias("rows")])?
        .filter(ident("rows").gt(lit(1i64)))?;
    planner.example(repeated.build()?, parts).await
}

/// False only if all rows of `keys` differ.
pub(crate) async fn may_repeat(state: &Arc<SessionState>, keys: &LogicalPlan) -> Result<bool> {
    if are_proven_distinct(keys).await? {
        return Ok(false);
    }
    // On a cluster, counting the keys there is faster than fetching them all.
    if Offload::job(state, keys).await?.is_some() {
        return Ok(true);
    }
    let partitions = execute(state, keys, "check for duplicate keys").await?;
    let budget = Budget::new(state.runtime_env());
    let hashing = (partitions.into_iter()).map(|keys| Hashes::of(keys, budget.clone()));
    let parts = try_join_spawned(hashing.collect_vec()).await?;
    if parts.iter().all(|part| part.spilled.is_empty()) {
        let rows: usize = parts.iter().flat_map(|it| &it.held).map(Vec::len).sum();
        let (parts, tasks) = (Arc::new(parts), rows.div_ceil(TASK_ROWS).min(BUCKETS));
        let search = |task| {
            let parts = parts.clone();
            async move { Ok(has_repeat(&parts, (task..BUCKETS).step_by(tasks))) }
        };
        let found = try_join_spawned((0..tasks).map(search).collect_vec()).await?;
        return Ok(found.contains(&true));
    }
    let mut runs = Runs::default();
    for mut part in parts {
        part.spill(&budget).await?;
        part.spilled.into_iter().for_each(|run| runs.push(run));
    }
    let order = [PhysicalSortExpr::new_default(Arc::new(Column::new(
        "hash", 0,
    )))]
    .into();
    let (mut all, mut last) = (runs.merge(&order, &state.task_ctx(), &budget).await?, None);
    while let Some(batch) = all.try_next().await? {
        let mut hashes = batch.column(0).as_primitive::<UInt64Type>().values().iter();
        if hashes.any(|&hash| last.replace(hash) == Some(hash)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Hashes are radix-partitioned by their leading bits, so that each bucket's set fits the CPU cache.
const BUCKETS: usize = 1 << 10;
/// About as many hashes are searched by one task.
const TASK_ROWS: usize = 1 << 20;

fn has_repeat(parts: &[Hashes], mut buckets: impl Iterator<Item = usize>) -> bool {
    let mut seen = hashbrown::HashSet::new();
    buckets.any(|bucket| {
        seen.clear();
        let mut hashes = parts.iter().flat_map(|part| &part.held[bucket]);
        hashes.any(|hash| !seen.insert(*hash))
    })
}

/// The hashes of one partition's keys, in buckets and in sorted runs on disk.
struct Hashes {
    held: Vec<Vec<u64>>,
    spilled: Vec<SpilledRows>,
    account: MemoryReservation,
}

impl Hashes {
    async fn of(mut keys: SendableRecordBatchStream, budget: Budget) -> Result<Self> {
        let mut hashes = Self {
            held: vec![Vec::new(); BUCKETS],
            spilled: Vec::new(),
            account: budget.account("hashes"),
        };
        while let Some(batch) = keys.try_next().await? {
            for hash in hash_rows(batch.columns())? {
                hashes.held[(hash >> (u64::BITS - BUCKETS.ilog2())) as usize].push(hash);
            }
            // Three times the hashes' size, since a vector that grows is copied into one twice as large.
            if !budget.charge(&hashes.account, 24 * batch.num_rows()) {
                hashes.spill(&budget).await?;
            }
        }
        Ok(hashes)
    }

    async fn spill(&mut self, budget: &Budget) -> Result<()> {
        let mut sorted = Vec::with_capacity(self.held.iter().map(Vec::len).sum());
        for mut bucket in self.held.iter_mut().map(std::mem::take) {
            bucket.sort_unstable();
            sorted.extend(bucket);
        }
        let hashes = UInt64Array::from(sorted);
        let run = RecordBatch::try_from_iter([("hash", Arc::new(hashes) as _)])?;
        let run = stream_of(run.schema(), futures::stream::iter([Ok(run)]));
        self.spilled.push(budget.spill(run).await?);
        self.account.free();
        Ok(())
    }
}

/// A key that `batch` holds twice, for a message. Two wholly NULL keys that nothing decides are an
/// error, whatever the strategy would do with a repeat.
pub(super) async fn repeated_batch_key(
    planner: &Planner,
    key: &KeyParts,
    batch: LogicalPlan,
) -> Result<Option<Vec<String>>> {
    let Some(values) = repeated_key(
        planner,
        key.matchable(batch.clone(), SOURCE)?,
        key.of(SOURCE),
    )
    .await?
    else {
        return Ok(None);
    };
    refuse_repeated_null(planner, key, batch).await?;
    Ok(Some(values))
}

/// Fails if two rows of `batch` have a wholly NULL key, unless the key's settings say what that means.
pub(super) async fn refuse_repeated_null(
    planner: &Planner,
    key: &KeyParts,
    batch: LogicalPlan,
) -> Result<()> {
    if key.null_keys != NullKeys::Error {
        return Ok(());
    }
    let nulls = crate::exec::filter(batch, key.wholly_null(SOURCE))?;
    match repeated_key(planner, nulls, key.of(SOURCE)).await? {
        Some(_) => Err(key.null_key_error("another")),
        None => Ok(()),
    }
}
