//! The physical rule that hands work down to our scans, once a plan's shape is settled.
//!
//! A filter that stands on a scan moves into it. The keys of each hash join, and the bound of each
//! top-k sort, become dynamic filters of the scans that the column comes from. And a scan learns
//! whether the order of its rows matters.

use std::sync::Arc;

use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{JoinSide, JoinType, NullEquality};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_expr::PhysicalExprRef;
use datafusion::physical_expr::expressions::{CastExpr, Column, DynamicFilterPhysicalExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateInputMode};
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::joins::utils::build_join_schema;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowAggExec};
use datafusion::physical_plan::{
    ChildrenPropertiesMode, ExecutionPlan, ReplaceChildrenOptions, WindowExpr,
};
use itertools::Itertools;

use super::collect::CollectKeysExec;
use super::is_same_kind;
use crate::scan::exec::Scan;
use crate::scan::{FilterSource, JoinKeys};
use crate::sql::fallible::may_fail;
use crate::sql::workarounds::equivalences::BarrierExec;

type Plan = Arc<dyn ExecutionPlan>;

/// Plans give the same rows without it.
#[derive(Debug)]
pub(crate) struct PushIntoScans;

impl PhysicalOptimizerRule for PushIntoScans {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        push(&plan, Demand::default())
    }

    fn name(&self) -> &str {
        "push_into_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

/// What the operators above a node ask of its rows.
#[derive(Clone, Default)]
struct Demand {
    filters: Vec<Filter>,
    any_order: bool,
    /// Whether the node may run more than once, so that nothing which one run learns holds for it.
    repeats: bool,
}

/// A dynamic filter on a column of a node's output.
#[derive(Clone)]
struct Filter {
    column: usize,
    source: FilterSource,
    /// Whether something that may fail is computed on the way up. It must see no row that it would
    /// not have seen, such as the sum of half a group, or a row that has lost its match.
    is_fallible: bool,
    /// Whether either all rows of a key must be dropped or none, for that reason.
    whole_keys: bool,
}

impl Filter {
    /// The filter on the column of `input` that `value` is a copy of.
    fn on(&self, value: &PhysicalExprRef, input: &Plan) -> Option<Self> {
        if let Some(cast) = value.downcast_ref::<CastExpr>() {
            let from = cast.expr().data_type(&input.schema()).ok()?;
            let keeps_values = is_same_kind(&from, cast.cast_type()) && self.is_of_join();
            return self.on(cast.expr(), input).filter(|_| keeps_values);
        }
        Some(self.at(value.downcast_ref::<Column>()?.index()))
    }

    fn at(&self, column: usize) -> Self {
        Self {
            column,
            ..self.clone()
        }
    }

    fn is_of_join(&self) -> bool {
        matches!(self.source, FilterSource::Join(_))
    }

    fn below(mut self, is_fallible: bool) -> Self {
        self.is_fallible |= is_fallible;
        self
    }

    /// The filter below an operator that computes its rows from all those of a key.
    fn below_groups(mut self) -> Option<Self> {
        self.whole_keys |= self.is_fallible;
        // A sort gets no row from such an operator while the scan is still running.
        self.is_of_join().then_some(self)
    }
}

impl Demand {
    fn map(&self, below: impl Fn(&Filter) -> Option<Filter>) -> Self {
        Self {
            filters: self.filters.iter().filter_map(below).collect(),
            ..*self
        }
    }

    fn in_any_order(self, any_order: bool) -> Self {
        Self { any_order, ..self }
    }

    /// For the input of an operator through which nothing passes.
    fn stopped(&self) -> Self {
        self.map(|_| None).in_any_order(false)
    }
}

#[recursive::recursive]
fn push(plan: &Plan, demand: Demand) -> Result<Plan> {
    let demand = match plan.fetch() {
        Some(_) => demand.stopped(),
        None => demand,
    };
    if let Some(mut scan) = filtered_scan(plan)? {
        for filter in demand.filters {
            scan = scan.with_dynamic_filter(filter.column, filter.source, filter.whole_keys);
        }
        let scan = scan.sharing_work(demand.any_order && !demand.repeats);
        let scan: Plan = DataSourceExec::from_data_source(scan);
        return Ok(match plan.is::<FilterExec>() {
            true => Arc::new(CooperativeExec::new(scan)),
            false => scan,
        });
    }
    let children = match plan.downcast_ref() {
        Some(join) => push_into_join(join, &demand)?,
        None => {
            let children = plan.children().into_iter();
            let children = children.map(|child| push(child, demand_on(plan, &demand)));
            children.try_collect()?
        }
    };
    if (plan.children().into_iter().zip(&children)).all(|(old, new)| Arc::ptr_eq(old, new)) {
        return Ok(plan.clone());
    }
    let same = ReplaceChildrenOptions::new(ChildrenPropertiesMode::Keep);
    plan.clone().replace_children(children, same)
}

/// `plan` as one of our scans, if it is one or a filter that one can take over.
fn filtered_scan(plan: &Plan) -> Result<Option<Scan>> {
    fn scan(plan: &Plan) -> Option<&Scan> {
        let source = plan.downcast_ref::<DataSourceExec>()?.data_source();
        source.downcast_ref()
    }
    let Some(filter) = plan.downcast_ref::<FilterExec>() else {
        return Ok(scan(plan).cloned());
    };
    let input = filter.input();
    let input = (input.downcast_ref()).map_or(input, CooperativeExec::input);
    scan(input).map_or(Ok(None), |scan| scan.with_filter(filter))
}

/// What `plan`, which is no hash join, asks of its inputs.
fn demand_on(plan: &Plan, demand: &Demand) -> Demand {
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
        let values = projection.expr();
        let computes = values.iter().any(|it| !it.expr.children().is_empty());
        demand.map(|it| {
            Some(
                it.on(&values[it.column].expr, projection.input())?
                    .below(computes),
            )
        })
    } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
        let column = |at: usize| filter.projection().as_ref().map_or(at, |all| all[at]);
        let is_fallible = may_fail(filter.predicate());
        demand.map(|it| Some(it.at(column(it.column)).below(is_fallible)))
    } else if let Some(aggregate) = plan.downcast_ref() {
        demand_of_aggregate(aggregate, demand)
    } else if let Some(window) = plan.downcast_ref::<WindowAggExec>() {
        demand_of_window(window.window_expr(), demand)
    } else if let Some(window) = plan.downcast_ref::<BoundedWindowAggExec>() {
        demand_of_window(window.window_expr(), demand)
    } else if let Some(sort) = plan.downcast_ref::<SortExec>() {
        demand_of_sort(sort, demand)
    } else if plan.is::<UnionExec>() || plan.is::<InterleaveExec>() {
        demand.map(|it| (!it.whole_keys).then(|| it.clone()))
    } else if is_exchange(plan) || plan.is::<SortPreservingMergeExec>() {
        demand.clone()
    } else {
        Demand {
            repeats: demand.repeats || plan.is::<RecursiveQueryExec>(),
            ..demand.stopped()
        }
    }
}

/// Whether it only passes batches on, perhaps to other partitions.
fn is_exchange(plan: &Plan) -> bool {
    plan.is::<RepartitionExec>()
        || plan.is::<BarrierExec>()
        || plan.is::<CoalescePartitionsExec>()
        || plan.is::<CooperativeExec>()
}

fn demand_of_aggregate(aggregate: &AggregateExec, demand: &Demand) -> Demand {
    let (groups, input) = (aggregate.group_expr(), aggregate.input());
    let is_plain = groups.is_single() && aggregate.limit_options().is_none();
    let reads_rows = aggregate.mode().input_mode() == AggregateInputMode::Raw;
    // A sum of floats depends on their order.
    let any_order = aggregate.aggr_expr().iter().all(|function| {
        ["count", "sum", "avg", "min", "max"].contains(&function.fun().name())
            && !function.field().data_type().is_floating()
    });
    let below = demand.map(|filter| {
        let (key, _) = groups.expr().get(filter.column).filter(|_| is_plain)?;
        Some(filter.on(key, input)?.below_groups()?.below(reads_rows))
    });
    below.in_any_order(any_order && aggregate.limit_options().is_none())
}

fn demand_of_window(functions: &[Arc<dyn WindowExpr>], demand: &Demand) -> Demand {
    let below = demand.map(|filter| {
        let is_own =
            |key: &PhysicalExprRef| key.downcast_ref().map(Column::index) == Some(filter.column);
        let is_key = (functions.iter()).all(|it| it.partition_by().iter().any(is_own));
        // A function's own arguments, such as an offset, do not depend on the other rows.
        Some(is_key.then(|| filter.clone())?.below_groups()?.below(true))
    });
    below.in_any_order(false)
}

fn demand_of_sort(sort: &SortExec, demand: &Demand) -> Demand {
    let computes = sort.expr().iter().any(|key| !key.expr.is::<Column>());
    let mut below = demand.map(|filter| Some(filter.clone().below(computes)));
    let first = sort.expr().first();
    let bound = sort.dynamic_expressions_produced().pop();
    let bound = bound.and_then(|it| {
        let any: Arc<dyn std::any::Any + Send + Sync> = it;
        any.downcast::<DynamicFilterPhysicalExpr>().ok()
    });
    if let (Some(bound), Some(column)) = (bound, first.expr.downcast_ref::<Column>())
        && sort.fetch().is_some()
        && !demand.repeats
        && !sort.schema().field(column.index()).data_type().is_nested()
    {
        below.any_order = true;
        below.filters.push(Filter {
            column: column.index(),
            source: FilterSource::TopK(bound, column.clone(), first.options),
            // Unlike a join, it may want a row that has lost its match.
            is_fallible: true,
            whole_keys: false,
        });
    }
    below
}

/// Whether a row on the right gives nothing unless it has a match.
fn needs_match_on_right(kind: JoinType) -> bool {
    use JoinType::{Inner, Left, LeftAnti, LeftMark, LeftSemi, RightSemi};
    matches!(
        kind,
        Inner | Left | LeftSemi | RightSemi | LeftAnti | LeftMark
    )
}

/// The two inputs of `join`, with the filters from above and with its own.
fn push_into_join(join: &HashJoinExec, demand: &Demand) -> Result<Vec<Plan>> {
    let (kind, inputs) = (join.join_type, [&join.left, &join.right]);
    let mut sides = [
        demand.map(|_| None).in_any_order(true),
        demand.map(|_| None),
    ];
    let keys = || join.on.iter().map(|(left, right)| [left, right]);
    let computes_keys = keys().flatten().any(|key| !key.is::<Column>());
    let is_fallible = computes_keys
        || join
            .filter
            .as_ref()
            .is_some_and(|it| may_fail(it.expression()));

    // A NULL on either side of `not in` decides for rows that it does not match.
    if !join.null_aware && !demand.filters.is_empty() {
        let (_, columns) = build_join_schema(&join.left.schema(), &join.right.schema(), &kind);
        // Dropping rows on one side leaves some on the other without their match.
        let is_unseen = [kind, kind.swap()].map(needs_match_on_right);
        for filter in &demand.filters {
            let column = &columns
                [(join.projection.as_ref()).map_or(filter.column, |all| all[filter.column])];
            let (own, other) = match column.side {
                JoinSide::Left => (0, 1),
                JoinSide::Right => (1, 0),
                JoinSide::None => continue,
            };
            let below = filter.at(column.index).below(is_fallible);
            let equal = keys().filter(|_| !filter.whole_keys).find_map(|key| {
                let is_own = below.on(key[own], inputs[own])?.column == column.index;
                below.on(key[other], inputs[other]).filter(|_| is_own)
            });
            for (side, below) in [(own, Some(below)), (other, equal)] {
                if is_unseen[side] || !filter.is_fallible {
                    sides[side].filters.extend(below);
                }
            }
        }
    }

    let mut collected = Vec::new();
    let is_source = needs_match_on_right(kind)
        && !join.null_aware
        && join.null_equality == NullEquality::NullEqualsNothing
        && !demand.repeats;
    for [build, probe] in keys().filter(|_| is_source) {
        if build.exists(|part| Ok(part.is_volatile_node()))? {
            continue;
        }
        let target = Arc::new(JoinKeys::default());
        let filter = Filter {
            column: 0,
            source: FilterSource::Join(target.clone()),
            is_fallible: computes_keys,
            whole_keys: false,
        };
        sides[1].filters.extend(filter.on(probe, &join.right));
        collected.push((build.clone(), target));
    }
    let [left, right] = sides;
    let (left, right) = (push(&join.left, left)?, push(&join.right, right)?);
    collected.retain(|(_, target)| target.most() > 0);
    Ok(vec![collecting(left, collected)?, right])
}

/// `build`, with its keys collected where it still has all its partitions.
fn collecting(build: Plan, keys: Vec<(PhysicalExprRef, Arc<JoinKeys>)>) -> Result<Plan> {
    match build.children()[..] {
        _ if keys.is_empty() => Ok(build),
        [input] if is_exchange(&build) && build.fetch().is_none() => {
            let input = collecting(input.clone(), keys)?;
            replace_children_if_necessary(build, vec![input])
        }
        _ => Ok(Arc::new(CollectKeysExec::new(build, keys))),
    }
}
