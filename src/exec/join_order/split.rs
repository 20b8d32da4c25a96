//! Splits an aggregate into partial aggregates, and what merges those into its result.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::functions_aggregate::{count::count_udaf, sum::sum_udaf};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::{Aggregate, AggregateUDF, Expr, LogicalPlan, cast, lit, when};
use itertools::Itertools;

use super::Region;
use super::padding::strict_operands;
use crate::sql::functions::lookup::is_built_in;

/// Expressions are copied out of the projections above the joins only up to this many nodes.
const MOST_NODES: usize = 100;

/// Where the conditions of `sum(case when ...)` and of `filter (where ...)` are tested.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Conditions {
    InPartials,
    /// Each branch gets a partial of its own, and the columns that the conditions read become keys.
    InMerge,
}

/// An aggregate in two steps, over the columns of a graph's relations.
#[derive(Default)]
pub(super) struct Split {
    /// The input columns that the groups are made of, and their values.
    pub keys: Vec<(Column, Expr)>,
    /// Calls, whose results are the columns [`partial_column`].
    pub partials: Vec<Expr>,
    /// Functions and their arguments, whose results are the columns [`merged_column`].
    pub merges: Vec<(Arc<AggregateUDF>, Expr)>,
    /// The value of each of the original calls.
    pub finals: Vec<Expr>,
}

pub(super) fn partial_column(position: usize) -> Column {
    Column::new_unqualified(format!("__accrete_partial_{position}"))
}

pub(super) fn merged_column(position: usize) -> Column {
    Column::new_unqualified(format!("__accrete_merged_{position}"))
}

impl Split {
    pub fn of(aggregate: &Aggregate, region: &Region, conditions: Conditions) -> Option<Self> {
        let inline = |expr: Expr| inline(expr, &aggregate.input, region);
        let mut split = Self::default();
        for call in &aggregate.aggr_expr {
            let Expr::AggregateFunction(call) = inline(call.clone().unalias_nested().data)? else {
                return None;
            };
            let params = &call.params;
            if params.distinct
                || !params.order_by.is_empty()
                || !is_built_in(call.func.name(), call.func.inner().as_ref())
            {
                return None;
            }
            let mut merged = |partial, merge| split.add(&call, partial, merge, conditions);
            let value = match call.func.name() {
                "sum" | "min" | "max" | "bool_and" | "bool_or" => {
                    merged(call.func.clone(), call.func.clone())?
                }
                "count" => {
                    let count = merged(count_udaf(), sum_udaf())?;
                    when(count.clone().is_not_null(), count)
                        .otherwise(lit(0_i64))
                        .ok()?
                }
                "avg" => {
                    let count = cast(merged(count_udaf(), sum_udaf())?, DataType::Float64);
                    merged(sum_udaf(), sum_udaf())? / count
                }
                _ => return None,
            };
            split.finals.push(value);
        }
        let keys = aggregate.group_expr.iter().flat_map(Expr::column_refs);
        for key in keys.unique().sorted() {
            split.keys.push((key.clone(), inline(key.clone().into())?));
        }
        // The partials also see the rows that a later join drops.
        let fails = |call: &Expr| {
            let found = call.apply_children(|operand| match region.graph.may_fail(operand) {
                true => Ok(TreeNodeRecursion::Stop),
                false => Ok(TreeNodeRecursion::Continue),
            });
            !matches!(found, Ok(TreeNodeRecursion::Continue))
        };
        let is_volatile = aggregate.group_expr.iter().any(Expr::is_volatile);
        (!is_volatile && !split.partials.iter().any(fails)).then_some(split)
    }

    /// The result of `merge` over the results of `partial`, which takes the operands of `call`.
    fn add(
        &mut self,
        call: &AggregateFunction,
        partial: Arc<AggregateUDF>,
        merge: Arc<AggregateUDF>,
        conditions: Conditions,
    ) -> Option<Expr> {
        let (value, filter) = (
            call.params.args.iter().exactly_one().ok()?,
            call.params.filter.clone(),
        );
        let mut partial_of = |value: Expr, filter| {
            let call = AggregateFunction::new_udf(
                partial.clone(),
                vec![value],
                false,
                filter,
                Vec::new(),
                None,
            );
            let call = Expr::AggregateFunction(call);
            let position = self.partials.iter().position(|other| *other == call);
            Expr::Column(partial_column(position.unwrap_or_else(|| {
                self.partials.push(call);
                self.partials.len() - 1
            })))
        };
        let argument = match (conditions, filter) {
            (Conditions::InPartials, filter) => partial_of(value.clone(), filter),
            (_, None) => in_branches(value.clone(), &mut |value| partial_of(value, None))?,
            (_, Some(filter)) => when(*filter, partial_of(value.clone(), None)).end().ok()?,
        };
        self.merges.push((merge, argument));
        Some(merged_column(self.merges.len() - 1).into())
    }
}

/// `value` with `each` applied to its branches if it is a `CASE`, perhaps under casts, and else to all of it.
fn in_branches(value: Expr, each: &mut dyn FnMut(Expr) -> Expr) -> Option<Expr> {
    let mut inner = &value;
    while let [operand] = strict_operands(inner) {
        inner = operand;
    }
    let Expr::Case(case) = inner else {
        return Some(each(value));
    };
    let mut case = case.clone();
    let results = case.when_then_expr.iter_mut().map(|(_, result)| result);
    for result in results.chain(&mut case.else_expr) {
        let converted = value.clone().transform_down(|part| match part {
            Expr::Case(_) => Ok(Transformed::new(
                *result.clone(),
                true,
                TreeNodeRecursion::Stop,
            )),
            other => Ok(Transformed::no(other)),
        });
        **result = each(converted.ok()?.data);
    }
    Some(Expr::Case(case))
}

/// `expr`, which is over the columns of `rows`, in terms of those of the region's relations.
fn inline(mut expr: Expr, mut rows: &LogicalPlan, region: &Region) -> Option<Expr> {
    for depth in (0..=region.depth).rev() {
        let below = rows.inputs().pop()?;
        let value = |position: usize| match rows {
            _ if depth == 0 => region.graph.output[position].expr.clone(),
            LogicalPlan::Projection(node) => node.expr[position].clone().unalias_nested().data,
            _ => Expr::from(below.schema().qualified_field(position)),
        };
        let (mut is_whole, mut nodes) = (true, 0);
        let replaced = expr.transform_up(|part| {
            let position = part
                .try_as_col()
                .map(|it| rows.schema().maybe_index_of_column(it));
            match position.map(|it| it.filter(|_| nodes <= MOST_NODES).map(value)) {
                Some(Some(value)) => {
                    value.apply(|_| {
                        nodes += 1;
                        Ok(TreeNodeRecursion::Continue)
                    })?;
                    return Ok(Transformed::yes(value));
                }
                Some(None) => is_whole = false,
                None => {}
            }
            Ok(Transformed::no(part))
        });
        expr = replaced.ok().filter(|_| is_whole)?.data;
        rows = below;
    }
    (!expr.is_volatile()).then_some(expr)
}
