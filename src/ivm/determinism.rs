//! Whether a plan gives the same rows each time. Only then can rows that an earlier run added be subtracted.
//!
//! A sum of floats and an `any_value` do not. A `row_number` or an `arg_max` does unless rows tie in
//! its order, which is checked on the rows that a refresh reads.

use std::sync::Arc;

use datafusion::arrow::array::{AsArray, BooleanArray};
use datafusion::arrow::datatypes::{DataType, UInt64Type};
use datafusion::common::tree_node::{Transformed, TreeNodeRecursion};
use datafusion::functions_aggregate::min_max::min_udaf;
use datafusion::logical_expr::expr::{AggregateFunction, WindowFunction};
use datafusion::logical_expr::{
    Aggregate, Expr, LogicalPlan, Window, WindowFrameUnits, WindowFunctionDefinition, ident,
};
use itertools::Itertools;

use super::Obstacle;
use super::node::Node;
use super::operators::{Rule, rule};
use super::plans::{all_positions, columns, project, with_inputs};
use crate::error::{Error, Result};
use crate::exec::{filter, row_hash};
use crate::sql::{self, Materialized};

/// How the result of a function over many rows depends on their order.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// Not at all.
    Ignored,
    /// It picks or lists rows by their positions.
    Positions,
    /// By rounding, or in ways that are not known.
    Other,
}

fn of_aggregate(name: &str, result: &DataType) -> Order {
    match name {
        "count" | "min" | "max" | "bool_and" | "bool_or" | "bit_and" | "bit_or" | "bit_xor" => {
            Order::Ignored
        }
        "sum" | "avg" if !result.is_floating() => Order::Ignored,
        "first_value" | "last_value" | "array_agg" | "string_agg" => Order::Positions,
        _ => Order::Other,
    }
}

/// A call of an aggregate or a window function.
struct Call {
    order: Order,
    /// Rows that agree in these tie.
    keys: Vec<Expr>,
    /// Whether it goes by positions and is given no order, so that it takes rows as they are stored.
    is_unordered: bool,
}

fn calls(plan: &LogicalPlan) -> Vec<Call> {
    let calls = match plan {
        LogicalPlan::Aggregate(node) => &node.aggr_expr[..],
        LogicalPlan::Window(node) => &node.window_expr[..],
        _ => &[],
    };
    let fields = plan.schema().fields();
    let results = fields[fields.len() - calls.len()..].iter();
    let of = |(call, result): (&Expr, &DataType)| match (call.clone().unalias_nested().data, plan) {
        (Expr::AggregateFunction(call), LogicalPlan::Aggregate(node)) => {
            of_group(&call, node, result)
        }
        (Expr::WindowFunction(call), _) => of_window(*call, result),
        _ => Call {
            order: Order::Other,
            keys: Vec::new(),
            is_unordered: false,
        },
    };
    (calls.iter().zip(results.map(|it| it.data_type())).map(of)).collect()
}

fn of_group(call: &AggregateFunction, node: &Aggregate, result: &DataType) -> Call {
    let order = &call.params.order_by;
    // Rows that tie in any grouping set tie in the keys that all sets share.
    let shared = Rule::group_keys(node).into_iter().flatten();
    let keys = shared.chain(order.iter().map(|it| it.expr.clone()));
    let found = of_aggregate(call.func.name(), result);
    let is_unordered = found == Order::Positions && order.is_empty();
    Call {
        order: if is_unordered { Order::Other } else { found },
        keys: keys.collect(),
        is_unordered,
    }
}

fn of_window(call: WindowFunction, result: &DataType) -> Call {
    let (params, name) = (call.params, call.fun.name());
    let frame = &params.window_frame;
    let is_whole = frame.start_bound.is_unbounded() && frame.end_bound.is_unbounded();
    let order = match (&call.fun, name) {
        (_, "rank" | "dense_rank" | "percent_rank" | "cume_dist") => Order::Ignored,
        (WindowFunctionDefinition::WindowUDF(_), _) => Order::Positions,
        _ => match of_aggregate(name, result) {
            Order::Ignored if frame.units == WindowFrameUnits::Rows && !is_whole => {
                Order::Positions
            }
            found => found,
        },
    };
    let is_unordered = order == Order::Positions && params.order_by.is_empty();
    let sorted = params.order_by.into_iter().map(|it| it.expr);
    let keys = params.partition_by.into_iter().chain(sorted);
    Call {
        order,
        keys: keys.collect(),
        is_unordered,
    }
}

/// Whether the rows that a limit takes of `input` are the same whatever order they come in.
fn has_total_order(input: &LogicalPlan) -> bool {
    let all = columns(input, &all_positions(input));
    let LogicalPlan::Sort(sort) = input else {
        return all.is_empty();
    };
    let keys = sort.expr.iter().map(|it| &it.expr).collect_vec();
    keys.contains(&&row_hash(all.clone())) || all.iter().all(|it| keys.contains(&it))
}

/// The part of `plan` that may give other rows from the same input, ties aside.
pub(super) fn inexact_part(plan: &LogicalPlan) -> Option<&'static str> {
    let mut found = None;
    Materialized::visit(plan, &mut |node| {
        let own = match node {
            LogicalPlan::Limit(limit) if !has_total_order(&limit.input) => Some("a limit"),
            LogicalPlan::Sort(sort) if sort.fetch.is_some() => Some("a limit"),
            _ => (calls(node).iter().any(|it| it.order == Order::Other))
                .then_some("an aggregate whose result depends on the order of its rows"),
        };
        found = found.or(own);
    });
    found
}

/// Whether `plan` takes rows in the order in which they are stored, as `first` and `row_number() over ()` do.
pub(super) fn follows_stored_order(plan: &LogicalPlan) -> bool {
    let mut found = false;
    Materialized::visit(plan, &mut |node| {
        found |= match node {
            LogicalPlan::Limit(limit) => {
                !matches!(*limit.input, LogicalPlan::Sort(_)) && !has_total_order(&limit.input)
            }
            _ => calls(node).iter().any(|it| it.is_unordered),
        };
    });
    found
}

/// Whether rows that tie could change the result of the window at the top of `plan`.
pub(super) fn breaks_ties(plan: &LogicalPlan) -> bool {
    calls(plan).iter().any(|it| it.order == Order::Positions)
}

/// Which columns of `plan`, whose `inputs` have not changed, are sure to have the values that they had.
pub(super) fn exact_columns(plan: &LogicalPlan, inputs: &[Node<'_>]) -> Vec<bool> {
    let (width, own) = (plan.schema().fields().len(), calls(plan));
    let is_exact = |input: &Node<'_>| !input.known.contains(&false);
    let all_exact = inputs.iter().all(is_exact);
    let is_known = |at: usize| match (at + own.len()).checked_sub(width) {
        Some(call) => {
            let is_window = matches!(plan, LogicalPlan::Window(_));
            all_exact
                && (own[call].order == Order::Ignored
                    || is_window && own[call].order == Order::Positions)
        }
        None if all_exact => true,
        None if let LogicalPlan::Join(_) = plan => {
            let column = columns(plan, &[at]).remove(0);
            inputs.iter().all(|input| input.knows(&column))
        }
        None => inputs.iter().all(|input| {
            let value = rule(plan).input_expr(input.plan, at);
            value.is_some_and(|value| input.knows(&value))
        }),
    };
    (0..width).map(is_known).collect()
}

/// Which ties stop a refresh.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ties {
    Allowed,
    /// Enough where groups are replaced whole, since an aggregate's row lies within one.
    RefusedInWindows,
    Refused,
}

impl Ties {
    /// Those that make the delta of `root` unsound. Where nothing is taken away, an aggregate may choose as it likes.
    pub fn for_delta(root: &Node<'_>) -> Self {
        match root.is_insert_only {
            true => Self::RefusedInWindows,
            false => Self::Refused,
        }
    }

    /// `plan`, made to fail with [`Obstacle::Ties`] where it would choose among rows that differ.
    pub fn guard(self, plan: LogicalPlan) -> Result<LogicalPlan> {
        if self == Self::Allowed {
            return Ok(plan);
        }
        let guarded = plan.transform_up_with_subqueries(|node| {
            let mut own = calls(&node);
            let is_guarded = self == Self::Refused || matches!(node, LogicalPlan::Window(_));
            own.retain(|it| is_guarded && it.order == Order::Positions);
            if own.is_empty() {
                return Ok(Transformed::no(node));
            }
            let mut keys = own.into_iter().map(|it| it.keys).unique();
            let input = keys.try_fold(node.inputs()[0].clone(), without_ties)?;
            let node = with_inputs(&node, [input])?;
            Ok(Transformed::new(node, true, TreeNodeRecursion::Continue))
        });
        Ok(guarded?.data)
    }
}

/// `rows`, or an error if two that differ agree in all `keys`.
fn without_ties(rows: LogicalPlan, keys: Vec<Expr>) -> Result<LogicalPlan> {
    const HASH: &str = "__accrete_hash";
    const LEAST: &str = "__accrete_least_hash";
    let all = columns(&rows, &all_positions(&rows));
    let hashed = all
        .iter()
        .cloned()
        .chain([row_hash(all.clone()).alias(HASH)]);
    let mut least = WindowFunction::new(min_udaf(), vec![ident(HASH)]);
    least.params.partition_by = keys.into_iter().unique().collect();
    let least = vec![Expr::from(least).alias(LEAST)];
    let window = Window::try_new(least, Arc::new(project(rows, hashed.collect())?))?;
    let hashes = vec![ident(HASH), ident(LEAST)];
    let is_alone = sql::function("refuse_ties", DataType::Boolean, hashes, |args| {
        let [own, least] = [0, 1].map(|at| args[at].as_primitive::<UInt64Type>().values());
        match own == least {
            true => Ok(Arc::new(BooleanArray::from(vec![true; own.len()]))),
            false => Err(Error::from(Obstacle::Ties).into()),
        }
    });
    project(filter(LogicalPlan::Window(window), is_alone)?, all)
}
