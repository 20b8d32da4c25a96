//! Chooses the build side of the joins in which NULL matches NULL.
//!
//! Strategies join a batch and stored rows in that way. Their scans are pruned by the batch's keys,
//! so the physical plan knows the size of both sides, and no statistics need be gathered.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{NullEquality, Result};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::{ExecutionPlan, StatisticsArgs, StatisticsContext};

type Plan = Arc<dyn ExecutionPlan>;

/// It must run before `JoinSelection`, which decides how the sides are partitioned.
#[derive(Debug)]
pub(crate) struct SwapNullSafeJoins;

impl PhysicalOptimizerRule for SwapNullSafeJoins {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let swapped = plan.transform_up(|node| match node.downcast_ref::<HashJoinExec>() {
            Some(join)
                if join.null_equality() == NullEquality::NullEqualsNull
                    && !join.null_aware
                    && is_larger(join.left(), join.right())? =>
            {
                (join.swap_inputs(*join.partition_mode())).map(Transformed::yes)
            }
            _ => Ok(Transformed::no(node)),
        });
        Ok(swapped?.data)
    }

    fn name(&self) -> &str {
        "swap_null_safe_joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// By bytes if both are known, or else by rows. A side of unknown size is larger than a small one.
fn is_larger(left: &Plan, right: &Plan) -> Result<bool> {
    const FEW_ROWS: usize = 128 << 10;
    let of = |side: &Plan| StatisticsContext::new().compute(side.as_ref(), &StatisticsArgs::new());
    let (left, right) = (of(left)?, of(right)?);
    let bytes = (left.total_byte_size.get_value()).zip(right.total_byte_size.get_value());
    let rows = (left.num_rows.get_value(), right.num_rows.get_value());
    Ok(match (bytes, rows) {
        (Some((left, right)), _) | (_, (Some(left), Some(right))) => left > right,
        (_, (None, Some(right))) => *right < FEW_ROWS,
        _ => false,
    })
}
