//! Keeps DataFusion from carrying what it knows of an input past the NULLs that pad it.
//!
//! It skips a sort, or groups without a hash table, where its equivalence properties say that a column
//! is constant, sorted or equal to another. Three of its claims are false:
//!
//! - After `left join p on p.id = o.id and p.status = 'paid'`, that `p.status` is still a constant.
//! - After any hash join of two sorted inputs, that rows which tie on the probe side's order are in the build side's.
//! - After `where a = b group by cube (a, b)`, that the keys are still equal, constant or sorted.
//!
//! It also moves a sort below a union, shortens it by each branch's constants and equal columns, and then
//! refuses its own plan, since it cannot tell that the branches are still in order.
//!
//! Where a limit's order suits a sort above it, it passes the limit's row count to the sort below, and forgets the offset.
//!
//! `tests/sql/padding.slt` has queries for each of these.
//!
//! ```text
//! select o.n from (select n, 7 as mark from (values (3)) t(n)) p
//! right join (values (1), (3)) o(n) on p.n = o.n order by mark, o.n
//! right: 3 | 1
//! DataFusion: 1 | 3
//! ```
//!
//! ```text
//! select n, m from (select n, m from (values (4, 6), (2, 8), (5, 7), (1, 6), (3, 9)) t(n, m)
//!   order by n limit 3 offset 1) order by n, m
//! right: 2; 8 | 3; 9 | 4; 6
//! DataFusion: 2; 8 | 3; 9
//! ```

use std::fmt;
use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::equivalence::{EquivalenceClass, EquivalenceGroup};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExprRef};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, PhysicalGroupBy};
use datafusion::physical_plan::execution_plan::CardinalityEffect;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs,
    replace_children_if_necessary,
};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

type Plan = Arc<dyn ExecutionPlan>;

/// It must run once the sides of each join are settled, and before sorts and shuffles are chosen.
#[derive(Debug)]
pub(crate) struct GuardEquivalences;

impl PhysicalOptimizerRule for GuardEquivalences {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let guarded = plan.transform_up(|node| {
            if let Some(join) = node.downcast_ref::<HashJoinExec>() {
                guard_join(&node, *join.join_type()).map(Transformed::yes)
            } else if let Some(join) = node.downcast_ref::<NestedLoopJoinExec>() {
                guard_join(&node, *join.join_type()).map(Transformed::yes)
            } else if node.is::<UnionExec>()
                || (node.downcast_ref::<GlobalLimitExec>()).is_some_and(|it| it.skip() > 0)
            {
                BarrierExec::over(node, Passes::Keys).map(Transformed::yes)
            } else if let Some(aggregate) = node.downcast_ref::<AggregateExec>()
                && aggregate.group_expr().has_grouping_set()
            {
                guard_grouping_sets(aggregate).map(Transformed::yes)
            } else {
                Ok(Transformed::no(node))
            }
        });
        Ok(guarded?.data)
    }

    fn name(&self) -> &str {
        "guard_equivalences"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// A probe side that is never padded keeps its order, which can save a sort.
fn guard_join(join: &Plan, kind: JoinType) -> Result<Plan> {
    let guarded = match kind {
        JoinType::Inner | JoinType::Right => [true, false],
        JoinType::Left | JoinType::Full => [true, true],
        _ => [false, false],
    };
    let sides = join.children().into_iter().zip(guarded);
    let sides = sides.map(|(side, is_guarded)| match is_guarded {
        true => BarrierExec::over(side.clone(), Passes::Keys),
        false => Ok(side.clone()),
    });
    replace_children_if_necessary(join.clone(), sides.try_collect()?)
}

/// Groups by copies of the keys, of which a sort for `list(x order by key)` says nothing either.
fn guard_grouping_sets(aggregate: &AggregateExec) -> Result<Plan> {
    let (input, sets) = (aggregate.input(), aggregate.group_expr());
    let column = |name: &str, at| Arc::new(Column::new(name, at)) as PhysicalExprRef;
    let schema = input.schema();
    let mut columns = (schema.fields().iter().enumerate())
        .map(|(at, field)| (column(field.name(), at), field.name().clone()))
        .collect_vec();
    let mut keys = Vec::new();
    for (key, name) in sets.expr() {
        let copy = format!("__accrete_set_key_{}", keys.len());
        keys.push((column(&copy, columns.len()), name.clone()));
        columns.push((key.clone(), copy));
    }
    let copies = Arc::new(ProjectionExec::try_new(columns, input.clone())?);
    let input = BarrierExec::over(copies, Passes::Nothing)?;
    Ok(Arc::new(AggregateExec::try_new(
        *aggregate.mode(),
        PhysicalGroupBy::new(keys, sets.null_expr().into(), sets.groups().into(), true),
        aggregate.aggr_expr().into(),
        aggregate.filter_expr().into(),
        input.clone(),
        input.schema(),
    )?))
}

/// What stays known of the rows that cross a barrier.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Passes {
    /// Their partitioning, and which columns are equal, since a join pads those together.
    /// A chain of joins on one key so still shuffles once.
    Keys,
    Nothing,
}

/// Its input's rows, without their constants, orderings and exact statistics.
#[derive(Debug)]
pub(crate) struct BarrierExec {
    input: Plan,
    pub passes: Passes,
    properties: Arc<PlanProperties>,
}

impl BarrierExec {
    pub fn over(input: Plan, passes: Passes) -> Result<Plan> {
        let mut properties = PlanProperties::clone(input.properties());
        let mut known = EquivalenceProperties::new(input.schema());
        match passes {
            Passes::Keys => {
                let classes = properties.eq_properties.eq_group().iter().map(|class| {
                    EquivalenceClass::new(class.iter().filter(|it| it.is::<Column>()).cloned())
                });
                known.add_equivalence_group(EquivalenceGroup::new(classes))?;
            }
            Passes::Nothing => {
                let count = properties.partitioning.partition_count();
                properties.partitioning = Partitioning::UnknownPartitioning(count);
            }
        }
        Ok(Arc::new(Self {
            input,
            passes,
            properties: Arc::new(properties.with_eq_properties(known)),
        }))
    }
}

impl DisplayAs for BarrierExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "BarrierExec: passes={:?}", self.passes)
    }
}

impl ExecutionPlan for BarrierExec {
    fn name(&self) -> &str {
        "BarrierExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn cardinality_effect(&self) -> CardinalityEffect {
        CardinalityEffect::Equal
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&PhysicalExprRef) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Self::over(children.swap_remove(0), self.passes)
    }

    fn child_stats_requests(&self, partition: Option<usize>) -> Vec<ChildStats> {
        vec![ChildStats::At(partition)]
    }

    /// A filter takes a column whose exact minimum is its maximum for a constant.
    fn statistics_from_inputs(
        &self,
        inputs: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Statistics::clone(&inputs[0]).to_inexact()))
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        self.input.execute(partition, context)
    }
}
