//! Finds a key that occurs twice, in eight bytes a row however wide the key.

use datafusion::functions_aggregate::count::count_all;
use datafusion::logical_expr::{Expr, LogicalPlan, ident, lit};
use futures::TryStreamExt;
use itertools::Itertools;

use super::Planner;
use super::planner::select;
use crate::error::Result;
use crate::prune::hash_rows;
use crate::task::side_by_side;

/// The parts of some `key` that occurs more than once in `rows`, for a message.
pub(super) async fn repeated_key(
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
