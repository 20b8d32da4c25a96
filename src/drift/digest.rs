//! Finds out where two sets of rows differ, in one pass and in fixed memory.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray};
use datafusion::arrow::datatypes::{DataType, UInt64Type};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use futures::TryStreamExt;
use itertools::Itertools;

use super::Comparison;
use crate::error::Result;
use crate::sql::function;
use crate::task::try_join_spawned;

/// At 30 million rows, a bucket that differs sends about a hundred rows to the second pass.
const BUCKETS: usize = 1 << 18;

pub(super) struct Digest {
    pub rebuilt_rows: u64,
    pub stored_rows: u64,
    differs: Arc<Vec<bool>>,
}

impl Digest {
    /// `place` is a hash that is the same for any two rows that could be matched.
    pub async fn of(comparison: &Comparison, place: &Expr) -> Result<Self> {
        let ((rebuilt_rows, rebuilt), (stored_rows, stored)) = futures::try_join!(
            sums(comparison, &comparison.rebuilt, place),
            sums(comparison, &comparison.stored, place),
        )?;
        Ok(Self {
            rebuilt_rows,
            stored_rows,
            differs: Arc::new(rebuilt.iter().zip(stored).map(|(a, b)| *a != b).collect()),
        })
    }

    pub fn differs(&self) -> bool {
        self.differs.contains(&true)
    }

    /// Whether a row's bucket differs.
    pub fn suspects(&self, place: &Expr) -> Expr {
        if !self.differs() {
            return lit(false);
        }
        let differs = self.differs.clone();
        function(
            "bucket_differs",
            DataType::Boolean,
            vec![place.clone()],
            move |args| {
                let places = args[0].as_primitive::<UInt64Type>();
                Ok(Arc::new(BooleanArray::from_unary(places, |place| {
                    differs[place as usize % BUCKETS]
                })))
            },
        )
    }
}

/// How many of `rows` lie in the window, and the sum of their hashes in each bucket.
async fn sums(
    comparison: &Comparison,
    rows: &LogicalPlan,
    place: &Expr,
) -> Result<(u64, Vec<u64>)> {
    let hash = comparison.rounded_hash(|_| true);
    let hashes = LogicalPlanBuilder::new(rows.clone())
        .filter(comparison.window.clone().unwrap_or(lit(true)))?
        .project([
            place.clone().alias("__accrete_place"),
            hash.alias("__accrete_hash"),
        ])?;
    let partitions = comparison.planner.execute(&hashes.build()?).await?;
    let sums = Arc::new(parking_lot::Mutex::new(vec![0_u64; BUCKETS]));
    let counts = partitions.into_iter().map(|mut batches| {
        let sums = sums.clone();
        async move {
            let mut rows = 0;
            while let Some(batch) = batches.try_next().await? {
                let [places, hashes] =
                    [0, 1].map(|at| batch.column(at).as_primitive::<UInt64Type>().values());
                let mut sums = sums.lock();
                for (place, hash) in places.iter().zip(hashes) {
                    let sum = &mut sums[*place as usize % BUCKETS];
                    // Odd, so that every row changes the sum.
                    *sum = sum.wrapping_add(hash | 1);
                }
                rows += batch.num_rows() as u64;
            }
            Ok(rows)
        }
    });
    let rows = try_join_spawned(counts.collect_vec())
        .await?
        .into_iter()
        .sum();
    Ok((rows, std::mem::take(&mut *sums.lock())))
}
