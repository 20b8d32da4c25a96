//! Finds a key that occurs twice, in eight bytes a row however wide the key.

use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, ident, lit};
use futures::TryStreamExt;
use itertools::Itertools;

use super::key::KeyParts;
use super::planner::select;
use super::{NullKeys, Planner, SOURCE};
use crate::error::Result;
use crate::prune::hash_rows;
use crate::task::side_by_side;

/// The parts of some `key` that occurs more than once in `rows`, for a message.
pub(crate) async fn repeated_key(
    planner: &Planner,
    rows: LogicalPlan,
    key: Vec<Expr>,
) -> Result<Option<Vec<String>>> {
    let keys = select(rows, key)?;
    let runs = planner
        .execute(keys.plan())
        .await?
        .into_iter()
        .map(|mut batches| async move {
            let mut hashes = Vec::new();
            while let Some(batch) = batches.try_next().await? {
                hashes.extend(hash_rows(batch.columns())?);
            }
            hashes.sort_unstable();
            Ok(hashes)
        });
    let runs = side_by_side(runs.collect_vec()).await?;
    if runs.iter().kmerge().tuple_windows().all(|(a, b)| a != b) {
        return Ok(None);
    }
    // Equal hashes are only a suspicion.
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

/// A key that `batch` holds twice, for a message. Two wholly NULL keys that nothing decides are an
/// error, whatever the strategy would do with a repeat.
pub(super) async fn repeated_batch_key(
    planner: &Planner,
    key: &KeyParts,
    batch: LogicalPlan,
) -> Result<Option<String>> {
    let Some(values) = repeated_key(
        planner,
        key.matchable(batch.clone(), SOURCE)?,
        key.of(SOURCE),
    )
    .await?
    else {
        return Ok(None);
    };
    if key.null_keys == NullKeys::Error {
        let nulls = LogicalPlanBuilder::new(batch)
            .filter(key.wholly_null(SOURCE))?
            .build()?;
        if repeated_key(planner, nulls, key.of(SOURCE))
            .await?
            .is_some()
        {
            return Err(key.null_key_error("another"));
        }
    }
    Ok(Some(key.describe(&values)))
}
