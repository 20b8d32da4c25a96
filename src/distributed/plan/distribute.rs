//! Adds shuffles and sorts to a plan whose leaves are steps, and makes steps of its operators.

use std::sync::Arc;

use ballista_core::execution_plans::UnresolvedShuffleExec;
use datafusion::common::config::ConfigOptions;
use datafusion::common::plan_err;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{
    Distribution, LexOrdering, OrderingRequirements, Partitioning, PhysicalExprRef,
};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::combine_partial_final_agg::CombinePartialFinalAggregate;
use datafusion::physical_optimizer::ensure_requirements::EnsureRequirements;
use datafusion::physical_optimizer::join_selection::JoinSelection;
use datafusion::physical_optimizer::output_requirements::OutputRequirements;
use datafusion::physical_optimizer::sanity_checker::SanityCheckPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, replace_children_if_necessary,
};
use itertools::Itertools;

use super::pinned::PinnedExec;
use super::{Plan, Site, StepExec, StepKind};
use crate::exec::join_order::SwapNullSafeJoins;
use crate::sql::workarounds::conjuncts::GuardConjuncts;
use crate::sql::workarounds::equivalences::{BarrierExec, GuardEquivalences};

/// A join side below this size is broadcast to every task, and the other is not shuffled.
const BROADCAST_BYTES: usize = 16 << 20;

/// `plan` as it is sent, with `partitions` after each shuffle.
pub(super) fn distribute(mut plan: Plan, partitions: usize, site: &Arc<Site>) -> Result<Plan> {
    let mut options = ConfigOptions::clone(site.state.config_options());
    options.execution.target_partitions = partitions;
    options.optimizer.repartition_file_scans = false;
    options.optimizer.hash_join_single_partition_threshold = BROADCAST_BYTES;
    // The other rules save little here, and give forms that are not all encoded in full.
    let apply = |rule: &dyn PhysicalOptimizerRule, plan| rule.optimize(plan, &options);
    plan = apply(&SwapNullSafeJoins, plan)?;
    plan = apply(&GuardConjuncts, plan)?;
    plan = apply(&OutputRequirements::new_add_mode(), plan)?;
    plan = apply(&JoinSelection::new(), plan)?;
    plan = apply(&GuardEquivalences, plan)?;
    plan = (plan.transform_up(|node| PinnedExec::if_needed(node).map(Transformed::yes)))?.data;
    plan = apply(&EnsureRequirements::new(), plan)?;
    plan = apply(&CombinePartialFinalAggregate::new(), plan)?;
    plan = apply(&OutputRequirements::new_remove_mode(), plan)?;
    plan = apply(&SanityCheckPlan::new(), plan)?;
    Ok(Encoder(site).send(&plan)?.sent)
}

/// Whether `input` is all rows of an earlier stage.
pub(super) fn is_gathered(input: &Plan) -> bool {
    input.is::<CoalescePartitionsExec>()
}

/// A subplan in two forms.
#[derive(Clone)]
struct Subplan {
    /// As steps, for the scheduler.
    sent: Plan,
    /// As an executor will decode it, with no known ordering or constants after a shuffle.
    seen: Plan,
}

struct Encoder<'a>(&'a Arc<Site>);

impl Encoder<'_> {
    #[recursive::recursive]
    fn send(&self, node: &Plan) -> Result<Subplan> {
        if node.is::<StepExec>() {
            let (sent, seen) = (node.clone(), node.clone());
            return Ok(Subplan { sent, seen });
        }
        let mut inputs: Vec<_> =
            (node.children().into_iter().map(|it| self.send(it))).try_collect()?;
        if let Some(shuffle) = node.downcast_ref::<RepartitionExec>() {
            return match shuffle.partitioning() {
                Partitioning::Hash(keys, count) => self.shuffled(inputs.remove(0), keys, *count),
                other => plan_err!("rows cannot be divided as {other}"),
            };
        }
        if node.is::<CoalescePartitionsExec>() {
            let all = gathered(inputs.remove(0));
            return match node.fetch() {
                None => Ok(all),
                fetch => self.over(all, |rows| Ok(GlobalLimitExec::new(rows, 0, fetch))),
            };
        }
        if let Some(merge) = node.downcast_ref::<SortPreservingMergeExec>() {
            // The scheduler drops a merge whose input it does not know to be in order.
            let sort =
                |rows| Ok(SortExec::new(merge.expr().clone(), rows).with_fetch(merge.fetch()));
            return self.over(gathered(inputs.remove(0)), sort);
        }
        if let Some(barrier) = node.downcast_ref::<BarrierExec>() {
            let Subplan { sent, seen } = inputs.remove(0);
            let seen = BarrierExec::over(seen, barrier.passes)?;
            let step = StepExec::new(
                StepKind::Barrier(barrier.passes),
                node.schema(),
                vec![sent],
                self.0,
            );
            let sent = Arc::new(step);
            return Ok(Subplan { sent, seen });
        }
        let node = node
            .downcast_ref()
            .map_or(node, |it: &PinnedExec| &it.inner);
        if node.is::<UnionExec>() {
            let (sent, seen) = inputs.into_iter().map(|it| (it.sent, it.seen)).unzip();
            let (sent, seen) = (UnionExec::try_new(sent)?, UnionExec::try_new(seen)?);
            return Ok(Subplan { sent, seen });
        }
        // Every task of a join reads the same build side, so that is a stage of its own.
        let needs = node.input_distribution_requirements();
        if let ([left, _], Some(Distribution::SinglePartition)) =
            (&mut inputs[..], needs.child_distribution(0))
            && !is_gathered(&left.sent)
        {
            *left = gathered(left.clone());
        }
        for (input, order) in inputs.iter_mut().zip(node.required_input_ordering()) {
            *input = self.in_order(input.clone(), order)?;
        }
        let seen = inputs.iter().map(|it| it.seen.clone()).collect();
        self.step(replace_children_if_necessary(node.clone(), seen)?, inputs)
    }

    /// Sorts `input` if the optimizer left a sort out because of something that a shuffle hides, such
    /// as a column that a filter made constant.
    fn in_order(&self, input: Subplan, order: Option<OrderingRequirements>) -> Result<Subplan> {
        let Some(OrderingRequirements::Hard(orders)) = order else {
            return Ok(input);
        };
        // Only the first alternative is safe: a window's second omits its partition keys.
        let (known, order) = (input.seen.equivalence_properties(), orders[0].clone());
        if known.ordering_satisfy_requirement(order.clone())? {
            return Ok(input);
        }
        let order = LexOrdering::from(order);
        self.over(input, |rows| {
            Ok(SortExec::new(order, rows).with_preserve_partitioning(true))
        })
    }

    /// Ballista encodes a shuffle's keys without our functions, so keys that are computed become columns.
    fn shuffled(&self, input: Subplan, keys: &[PhysicalExprRef], count: usize) -> Result<Subplan> {
        if keys.iter().all(|key| key.is::<Column>()) {
            let by = Partitioning::Hash(keys.to_vec(), count);
            return Ok(Subplan {
                seen: shuffle(&input.seen, by.clone()),
                sent: Arc::new(RepartitionExec::try_new(input.sent, by)?),
            });
        }
        let column = |(at, name): (usize, &String)| {
            (
                Arc::new(Column::new(name, at)) as PhysicalExprRef,
                name.clone(),
            )
        };
        let schema = input.seen.schema();
        let own = schema.fields().iter().map(|field| field.name());
        let own = own.enumerate().map(column).collect_vec();
        let names = (0..keys.len())
            .map(|at| format!("__accrete_key_{at}"))
            .collect_vec();
        let all = own
            .iter()
            .cloned()
            .chain(keys.iter().cloned().zip(names.clone()));
        let keyed = self.over(input, |rows| ProjectionExec::try_new(all, rows))?;
        let keys = (own.len()..)
            .zip(&names)
            .map(|key| column(key).0)
            .collect_vec();
        self.over(self.shuffled(keyed, &keys, count)?, |rows| {
            ProjectionExec::try_new(own, rows)
        })
    }

    fn over<T: ExecutionPlan>(
        &self,
        input: Subplan,
        operator: impl FnOnce(Plan) -> Result<T>,
    ) -> Result<Subplan> {
        self.step(Arc::new(operator(input.seen.clone())?), vec![input])
    }

    fn step(&self, seen: Plan, inputs: Vec<Subplan>) -> Result<Subplan> {
        let inputs = inputs.into_iter().map(|it| it.sent).collect();
        let sent = Arc::new(StepExec::of_operator(&seen, inputs, self.0)?);
        Ok(Subplan { sent, seen })
    }
}

fn gathered(input: Subplan) -> Subplan {
    Subplan {
        seen: shuffle(&input.seen, Partitioning::UnknownPartitioning(1)),
        sent: Arc::new(CoalescePartitionsExec::new(input.sent)),
    }
}

fn shuffle(input: &Plan, partitioning: Partitioning) -> Plan {
    Arc::new(UnresolvedShuffleExec::new(0, input.schema(), partitioning))
}
