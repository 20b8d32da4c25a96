//! Swaps our operators in for DataFusion's sorts, the exchanges around them, and windows.

use std::sync::Arc;

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{FieldRef, Schema};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::Operator as Comparison;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, Literal, lit};
use datafusion::physical_expr::{
    Distribution, EquivalenceProperties, Partitioning, PhysicalExprRef, PhysicalSortExpr,
    split_conjunction,
};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::union::InterleaveExec;
use datafusion::physical_plan::{
    ExecutionPlan, InputOrderMode, PlanProperties, replace_children_if_necessary,
};
use itertools::Itertools;

use super::exec::{Operator, OrderedExec, first_rows, partitions};
use super::reread::Reread;
use super::top::Top;
use crate::exec::operators::feed::Plan;
use crate::exec::operators::window::Window;

/// Up to this limit DataFusion's heap is faster, and its bound filters the scan.
const HEAP_ROWS: usize = if cfg!(test) { 20 } else { 8192 };

pub(in crate::exec::operators) fn with_own_sorts(plan: Plan) -> Result<Plan> {
    let needs = Needs {
        order: partitions(plan.properties()) == 1,
        ..Needs::default()
    };
    rewrite(plan, needs)
}

#[recursive::recursive]
fn rewrite(node: Plan, needs: Needs) -> Result<Plan> {
    let node = if let Some(window) = Window::of(&node) {
        let (input, properties) = (node.children()[0], node.properties());
        OrderedExec::plan(Operator::Window(window), input, false, properties)
    } else if let Some(sort) = Sort::of(&node) {
        sort.replace(&node, needs)?
    } else if let Some(filter) = node.downcast_ref::<FilterExec>()
        && let Some(input) = cheaper_input(filter, needs.of_inputs(&node))?
    {
        replace_children_if_necessary(node.clone(), vec![input])?
    } else {
        node
    };
    let needs = needs.of_inputs(&node);
    let inputs = node
        .children()
        .into_iter()
        .map(|it| rewrite(it.clone(), needs));
    let inputs = inputs.try_collect()?;
    replace_children_if_necessary(node, inputs)
}

/// What the nodes above rely on, of what a node promises about its rows.
#[derive(Debug, Clone, Copy, Default)]
struct Needs {
    order: bool,
    /// That rows with equal keys are in one partition.
    grouping: bool,
    /// That it is the partition which their hash names, where they meet those of another input.
    hash: bool,
}

impl Needs {
    fn of_inputs(self, node: &Plan) -> Self {
        let only_order = |order| Self {
            order,
            ..Self::default()
        };
        let is_limited = node.fetch().is_some() || node.is::<GlobalLimitExec>();
        if let Some(node) = node.downcast_ref::<OrderedExec>() {
            let (order, grouping) = match node.operator {
                Operator::Window(_) => (true, true),
                Operator::Sort { .. } | Operator::Top(.., Some(_)) if node.is_exchange => {
                    return Self::default();
                }
                Operator::Sort { .. } => (false, self.grouping),
                Operator::Top(..) => (self.order, self.grouping || !node.is_exchange),
                Operator::Thin(..) | Operator::Reread(_) => (self.order, self.grouping),
            };
            return Self {
                order,
                grouping,
                ..self
            };
        }
        if let Some(exchange) = node.downcast_ref::<RepartitionExec>() {
            return only_order(
                exchange.preserve_order() || self.order && node.maintains_input_order()[0],
            );
        }
        if let Some(exchange) = node.downcast_ref::<CoalescePartitionsExec>() {
            let is_single = partitions(exchange.input().properties()) == 1;
            return only_order(is_single && (self.order || is_limited));
        }
        if node.is::<SortPreservingMergeExec>() {
            return only_order(true);
        }
        let order = match node.downcast_ref::<AggregateExec>() {
            Some(aggregate) => {
                *aggregate.input_order_mode() != InputOrderMode::Linear
                    || (aggregate.aggr_expr().iter()).any(|it| !it.order_bys().is_empty())
            }
            None if node.is::<SortExec>() => false,
            None => {
                self.order
                    || is_limited
                    || node.required_input_ordering().iter().any(Option::is_some)
            }
        };
        let is_keyed = node.is::<InterleaveExec>()
            || (node
                .input_distribution_requirements()
                .per_child_distributions())
            .any(|it| {
                !matches!(
                    it,
                    Distribution::UnspecifiedDistribution | Distribution::SinglePartition
                )
            });
        Self {
            order,
            grouping: self.grouping || is_keyed,
            hash: self.hash || is_keyed && node.children().len() > 1,
        }
    }
}

/// A sort, with the exchange that feeds it or that merges its partitions.
struct Sort<'a> {
    node: &'a SortExec,
    fetch: Option<usize>,
    /// What is below both.
    input: &'a Plan,
    exchange: Option<Exchange<'a>>,
}

#[derive(Clone, Copy)]
enum Exchange<'a> {
    Gather,
    Hash(&'a [PhysicalExprRef]),
}

impl<'a> Sort<'a> {
    fn of(plan: &'a Plan) -> Option<Self> {
        if let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() {
            let node = merge.input().downcast_ref::<SortExec>()?;
            let fetch = merge.fetch();
            let is_one_sort = node.expr() == merge.expr() && node.fetch() == fetch;
            return (is_one_sort && fetch.is_none_or(|it| it > HEAP_ROWS)).then_some(Self {
                node,
                fetch,
                input: node.input(),
                exchange: Some(Exchange::Gather),
            });
        }
        let node = plan.downcast_ref::<SortExec>()?;
        let (below, fetch) = (node.input(), node.fetch());
        let (input, exchange) = if let Some(it) = below.downcast_ref::<CoalescePartitionsExec>()
            && it.fetch().is_none()
        {
            (it.input(), Some(Exchange::Gather))
        } else if let Some(it) = below.downcast_ref::<RepartitionExec>()
            && let Partitioning::Hash(keys, _) = it.partitioning()
        {
            (it.input(), Some(Exchange::Hash(keys)))
        } else {
            (below, None)
        };
        Some(Self {
            node,
            fetch,
            input,
            exchange,
        })
    }

    fn replace(&self, plan: &Plan, needs: Needs) -> Result<Plan> {
        let (order, below, fetch) = (self.node.expr().to_vec(), self.node.input(), self.fetch);
        if let Some(fetch @ ..=HEAP_ROWS) = fetch {
            // Input in the opposite order would send every row through the heap. A sorted prefix ends it early.
            let is_sorted =
                (below.properties().eq_properties).ordering_satisfy([order[0].clone()])?;
            if is_sorted || order.iter().any(|key| is_volatile(&key.expr)) {
                return Ok(plan.clone());
            }
            let thin = Operator::Thin(order, first_rows(fetch));
            let thin = OrderedExec::plan(thin, below, false, below.properties());
            return replace_children_if_necessary(plan.clone(), vec![thin]);
        }
        // Ranges of the leading keys group rows as well as a hash of them does.
        let leads = |keys: &[PhysicalExprRef]| {
            let leading = order.iter().take(keys.len()).map(|key| &key.expr);
            leading.clone().all(|it| keys.contains(it)) && leading.count() == keys.len()
        };
        let grouped = match self.exchange {
            Some(Exchange::Gather) => Some(0),
            Some(Exchange::Hash(keys)) if !needs.hash && fetch.is_none() && leads(keys) => {
                Some(keys.len())
            }
            _ => None,
        };
        let mut input = if grouped.is_some() { self.input } else { below }.clone();
        if let (Some(fetch), 1) = (fetch, partitions(plan.properties())) {
            input = Reread::plan(&input, &order, first_rows(fetch))?.unwrap_or(input);
        }
        let sort = Operator::Sort {
            order,
            grouped: grouped.unwrap_or(0),
            fetch,
        };
        Ok(OrderedExec::plan(
            sort,
            &input,
            grouped.is_some(),
            plan.properties(),
        ))
    }
}

/// A cheaper input for `filter`, if that bounds a rank for which its input sorts.
fn cheaper_input(filter: &FilterExec, needs: Needs) -> Result<Option<Plan>> {
    let bounds = split_conjunction(filter.predicate()).into_iter();
    let mut inputs = (bounds.filter_map(upper_bound).sorted())
        .map(|(column, limit)| top_per_key(filter.input(), column, limit, needs));
    inputs.find_map(Result::transpose).transpose()
}

/// `node`, perhaps without the rows whose `column` is a rank beyond `limit`.
fn top_per_key(node: &Plan, column: usize, limit: u32, needs: Needs) -> Result<Option<Plan>> {
    if let Some(projection) = node.downcast_ref::<ProjectionExec>()
        && let Some(column) = projection.expr()[column].expr.downcast_ref::<Column>()
    {
        let input = top_per_key(projection.input(), column.index(), limit, needs)?;
        return (input.map(|it| replace_children_if_necessary(node.clone(), vec![it]))).transpose();
    }
    if column + 1 != node.schema().fields().len() {
        return Ok(None);
    }
    let Some((rank, window)) = Window::of(node).and_then(|it| Some((it.rank()?, it))) else {
        return Ok(None);
    };
    let Some(sort) = Sort::of(node.children()[0]).filter(|it| it.fetch.is_none()) else {
        return Ok(None);
    };
    let (keys, ascending) = (window.keys().partition_by(), SortOptions::new(false, false));
    let (grouped, limit) = (keys.len(), limit.max(1) as usize);
    let order = keys
        .iter()
        .map(|it| PhysicalSortExpr::new(it.clone(), ascending));
    let order = order.chain(window.keys().order_by().to_vec()).collect_vec();
    let (input, is_exchange) = (sort.input, sort.exchange.is_some());
    let top = Top {
        grouped,
        rank,
        limit,
    };
    let winners = match is_exchange || partitions(input.properties()) == 1 {
        true => Reread::plan(input, &order, top)?,
        false => None,
    };
    if needs.order {
        // The winners are sorted and ranked as all rows would have been.
        if order.iter().any(|key| is_volatile(&key.expr)) {
            return Ok(None);
        }
        let top = Operator::Top(order, top, None);
        let winners = winners
            .unwrap_or_else(|| OrderedExec::plan(top, input, is_exchange, input.properties()));
        let replaced = node.clone().transform_down(|it| {
            Ok(match Arc::ptr_eq(&it, input) {
                true => Transformed::new(winners.clone(), true, TreeNodeRecursion::Stop),
                false => Transformed::no(it),
            })
        });
        return Ok(Some(replaced?.data));
    }
    let (own, promised) = (node.properties(), &node.properties().partitioning);
    let top = match winners {
        Some(winners) if limit == 1 && partitions(winners.properties()) == partitions(own) => {
            with_first_rank(winners, &node.schema())?
        }
        winners => {
            let input = winners.as_ref().unwrap_or(input);
            let mut known = EquivalenceProperties::new(node.schema())
                .extend(input.properties().eq_properties.clone())?;
            known.clear_orderings();
            let mut partitioning = promised.clone();
            if is_exchange {
                known.clear_per_partition_constants();
                partitioning = Partitioning::UnknownPartitioning(partitions(own));
            }
            let own = PlanProperties::new(known, partitioning, own.emission_type, own.boundedness);
            let top = Operator::Top(order, top, Some(node.schema()));
            OrderedExec::plan(top, input, is_exchange, &own.into())
        }
    };
    Ok(Some(match sort.exchange {
        Some(Exchange::Hash(_)) if needs.grouping => {
            Arc::new(RepartitionExec::try_new(top, promised.clone())?)
        }
        _ => top,
    }))
}

/// `rows` in `schema`, whose last column is a rank of 1.
fn with_first_rank(rows: Plan, schema: &Schema) -> Result<Plan> {
    let width = rows.schema().fields().len();
    let value = |(at, field): (usize, &FieldRef)| match at < width {
        true => (
            Arc::new(Column::new(field.name(), at)) as _,
            field.name().clone(),
        ),
        false => (lit(1_u64), field.name().clone()),
    };
    let values = schema.fields().iter().enumerate().map(value);
    Ok(Arc::new(ProjectionExec::try_new_with_schema_metadata(
        values, rows, schema,
    )?))
}

/// The unsigned column that `test` bounds, and its greatest value for which that can hold.
fn upper_bound(test: &PhysicalExprRef) -> Option<(usize, u32)> {
    let test = test.downcast_ref::<BinaryExpr>()?;
    let (value, comparison, bound) = match test.left().is::<Literal>() {
        true => (test.right(), test.op().swap()?, test.left()),
        false => (test.left(), *test.op(), test.right()),
    };
    let ScalarValue::UInt64(Some(bound)) = bound.downcast_ref::<Literal>()?.value() else {
        return None;
    };
    let bound = match comparison {
        Comparison::Eq | Comparison::LtEq => *bound,
        Comparison::Lt => bound.saturating_sub(1),
        _ => return None,
    };
    Some((
        value.downcast_ref::<Column>()?.index(),
        bound.try_into().ok()?,
    ))
}
