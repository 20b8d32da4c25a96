//! The rule that gives a join one build side for all its partitions.
//!
//! DataFusion repartitions both inputs unless the left is tiny. In one process that copies every
//! column for nothing, and undoes the probe side's order.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};

use crate::exec::operators::feed::Plan;

/// What a build row takes at least, with its key's entry in the table.
const LEAST_ROW_BYTES: usize = 64;

#[derive(Debug)]
pub(in crate::exec) struct ShareBuildSides {
    /// A larger build side will spill, which partitions do best each with its own keys.
    most_rows: usize,
}

impl ShareBuildSides {
    /// Adds it once the sides are settled, and before repartitioning is planned.
    pub fn add_to(mut session: SessionStateBuilder, memory_limit: usize) -> SessionStateBuilder {
        let rules = &mut session.physical_optimizers().get_or_insert_default().rules;
        if let Some(at) = rules
            .iter()
            .rposition(|it| it.name() == JoinSelection::new().name())
        {
            let most_rows = memory_limit / 2 / LEAST_ROW_BYTES;
            rules.insert(at + 1, Arc::new(Self { most_rows }));
        }
        session
    }
}

impl PhysicalOptimizerRule for ShareBuildSides {
    fn optimize(&self, plan: Plan, options: &ConfigOptions) -> Result<Plan> {
        // A caller who allows no shared build side gets none.
        if options.optimizer.hash_join_single_partition_threshold == 0 {
            return Ok(plan);
        }
        let shared = plan.transform_up(|node| {
            let join = node.downcast_ref::<HashJoinExec>();
            let Some(join) = join.filter(|it| it.mode == PartitionMode::Partitioned) else {
                return Ok(Transformed::no(node));
            };
            let build =
                StatisticsContext::new().compute(join.left.as_ref(), &StatisticsArgs::new())?;
            if build
                .num_rows
                .get_value()
                .is_some_and(|rows| *rows > self.most_rows)
            {
                return Ok(Transformed::no(node));
            }
            let join = join
                .builder()
                .with_partition_mode(PartitionMode::CollectLeft);
            join.build_exec().map(Transformed::yes)
        });
        Ok(shared?.data)
    }

    fn name(&self) -> &str {
        "ShareBuildSides"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
