//! A radix-partitioned hash aggregate, in the place of DataFusion's partial aggregate, hash
//! repartition and final aggregate.
//!
//! Each input is aggregated in a small table for as long as that makes it smaller (`partial`). What
//! comes out, states or rows that were passed by, is partitioned by its keys into parts that fit
//! the cache, and each part is aggregated on its own (`finish`). Parts spill when memory is short,
//! and one that is too large is split again, so only a single group's values must fit.

mod accumulator;
mod exec;
mod finish;
mod input;
mod partial;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, Partitioning};

use super::feed::Plan;
use accumulator::Kind;
use exec::RadixAggregateExec;
use input::Input;

/// `plan` with our aggregate wherever it is the better one.
pub(super) fn with_radix_aggregates(plan: Plan) -> Result<Plan> {
    let swapped = plan.transform_down(|node| {
        let ours = node.downcast_ref().map(replacement).transpose()?.flatten();
        Ok(ours.map_or(Transformed::no(node), Transformed::yes))
    });
    Ok(swapped?.data)
}

fn replacement(last: &AggregateExec) -> Result<Option<Plan>> {
    use AggregateMode::{Final, FinalPartitioned, Partial, PartialReduce};
    // With a limit, DataFusion's keeps only so many groups.
    if last.limit_options().is_some() || *last.mode() == PartialReduce {
        return Ok(None);
    }
    let exchanged = exchange_input(last);
    let below = exchanged.unwrap_or(last.input());
    let partial = below.downcast_ref::<AggregateExec>().filter(|it| {
        matches!(last.mode(), Final | FinalPartitioned)
            && *it.mode() == Partial
            && it.limit_options().is_none()
    });
    let (first, child) = partial.map_or((last, below), |it| (it, it.input()));
    let Some(input) = Input::of(first, last.schema())? else {
        return Ok(None);
    };
    // DataFusion's is faster for one group, and streams ordered groups, unless they keep values.
    let order = last.properties().output_ordering();
    let keeps_values = input.aggregation.calls.iter().any(|call| match call.kind {
        Kind::List | Kind::Distinct(_) => true,
        Kind::FirstOrLast { .. } => order.is_some() || !call.function.order_bys().is_empty(),
        Kind::DataFusion | Kind::Sum | Kind::Covariance { .. } | Kind::MinOrMax { .. } => false,
    });
    if !keeps_values && (order.is_some() || first.group_expr().is_true_no_grouping()) {
        return Ok(None);
    }
    let exchanges = exchanged.is_some();
    let ours = RadixAggregateExec::new(first, last, child.clone(), input, exchanges);
    Ok(Some(match order {
        None => Arc::new(ours),
        Some(order) => {
            let sort = SortExec::new(order.clone(), Arc::new(ours));
            Arc::new(sort.with_preserve_partitioning(true))
        }
    }))
}

/// The input of the node below `aggregate`, if all that it does is to bring each group's rows together.
fn exchange_input(aggregate: &AggregateExec) -> Option<&Plan> {
    let (input, keys) = (aggregate.input(), aggregate.group_expr());
    if *aggregate.mode() == AggregateMode::Partial || input.fetch().is_some() {
        return None;
    }
    if let Some(gather) = input.downcast_ref::<CoalescePartitionsExec>() {
        return Some(gather.input());
    }
    let shuffle = input.downcast_ref::<RepartitionExec>()?;
    let is_by_keys = |by: &Vec<_>| keys.is_single() && *by == keys.input_exprs();
    matches!(shuffle.partitioning(), Partitioning::Hash(by, _) if is_by_keys(by))
        .then(|| shuffle.input())
}
