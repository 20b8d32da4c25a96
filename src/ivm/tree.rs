//! Which nodes of a plan a change arrives at, and which of their columns can be told for the rows that it reaches.

use datafusion::common::JoinType;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::utils::grouping_set_to_exprlist;
use datafusion::logical_expr::{
    Aggregate, Distinct, Expr, GroupingSet, LogicalPlan, Unnest, Window,
};
use itertools::Itertools;

use super::joins::{Link, Side};
use super::{Changed, Changes, plans};
use crate::exec::scans;

/// How the rows that a window function changes are told.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Windows {
    /// By the columns of their partition, which takes no reading.
    ByPartition,
    /// By all their columns, for which their partitions are read.
    ByRow,
}

pub(super) struct Node<'a> {
    pub plan: &'a LogicalPlan,
    pub inputs: Vec<Node<'a>>,
    pub windows: Windows,
    /// Of a scan.
    pub change: Option<&'a Changed>,
    pub is_changed: bool,
    /// Whether it has only gained rows: those that it gives for what its inputs have gained.
    pub only_gains: bool,
    /// For each column, whether its value can be told for every row that has come or gone.
    pub known: Vec<bool>,
    reads_changed_value: bool,
}

impl<'a> Node<'a> {
    #[recursive::recursive]
    pub fn new(plan: &'a LogicalPlan, changes: &'a Changes, windows: Windows) -> Self {
        let inputs = plan
            .inputs()
            .into_iter()
            .map(|input| Self::new(input, changes, windows))
            .collect_vec();
        let change = match plan {
            LogicalPlan::TableScan(scan) => changes.get(&scan.table_name),
            _ => None,
        };
        let mut reads_changed_value = false;
        _ = plan.apply_subqueries(|subquery| {
            reads_changed_value |= scans(subquery)
                .iter()
                .any(|scan| changes.contains_key(&scan.table_name));
            Ok(TreeNodeRecursion::Continue)
        });
        let is_changed =
            change.is_some() || reads_changed_value || inputs.iter().any(|it| it.is_changed);
        let mut node = Self {
            known: vec![!is_changed; plan.schema().fields().len()],
            only_gains: false,
            plan,
            inputs,
            windows,
            change,
            is_changed,
            reads_changed_value,
        };
        if is_changed && !reads_changed_value {
            node.only_gains = node.passes_gains();
            node.known = (0..node.known.len())
                .map(|at| node.knows_column(at))
                .collect();
        }
        node
    }

    /// Whether `expr`, which is over this node's columns, can be told.
    pub fn knows(&self, expr: &Expr) -> bool {
        plans::positions(self.plan, [expr])
            .into_iter()
            .all(|at| self.known[at])
    }

    fn knows_column(&self, at: usize) -> bool {
        let input = || &self.inputs[0];
        match self.plan {
            LogicalPlan::TableScan(scan) => scan.fetch.is_none(),
            LogicalPlan::Projection(node) => input().knows(&node.expr[at]),
            LogicalPlan::Aggregate(node) => {
                group_key(node, at).is_some_and(|key| input().knows(key))
            }
            LogicalPlan::Window(node) => {
                let keys = self.known_partition_keys(node);
                input().known.get(at) == Some(&true)
                    && match self.windows {
                        Windows::ByPartition => keys.contains(&plans::columns(self.plan, &[at])[0]),
                        Windows::ByRow => !keys.is_empty(),
                    }
            }
            LogicalPlan::Unnest(node) => carried(node, at).is_some_and(|from| input().known[from]),
            LogicalPlan::Union(_) => self.inputs.iter().all(|input| input.known[at]),
            LogicalPlan::Join(join) => Side::of_column(join, at).is_some_and(|(side, at)| {
                let (own, other) = side.pick(&self.inputs);
                !join.null_aware
                    && own.known[at]
                    && (!other.is_changed || Link::new(join, &self.inputs).is_some())
            }),
            plan => keeps_columns(plan) && input().known[at],
        }
    }

    fn passes_gains(&self) -> bool {
        let mut changed = self.inputs.iter().filter(|it| it.is_changed);
        changed.all(|it| it.only_gains)
            && match self.plan {
                LogicalPlan::TableScan(scan) => {
                    scan.fetch.is_none() && self.change.is_some_and(|it| it.only_gained)
                }
                LogicalPlan::Projection(_) | LogicalPlan::Unnest(_) | LogicalPlan::Union(_) => true,
                LogicalPlan::Join(join) => Side::BOTH
                    .into_iter()
                    .any(|side| !side.pick(&self.inputs).1.is_changed && side.stands_alone(join)),
                LogicalPlan::Distinct(_) => false,
                plan => keeps_columns(plan),
            }
    }

    /// Those of a window's partition keys that can be told for its input.
    pub fn known_partition_keys(&self, window: &Window) -> Vec<Expr> {
        partition_keys(window)
            .into_iter()
            .filter(|key| self.inputs[0].knows(key))
            .collect()
    }

    /// The part of the plan at which the last known column is lost.
    #[recursive::recursive]
    pub fn obstacle(&self) -> &'static str {
        if let Some(input) = self
            .inputs
            .iter()
            .find(|it| it.is_changed && !it.known.contains(&true))
        {
            return input.obstacle();
        }
        match self.plan {
            _ if self.reads_changed_value => "a subquery whose one value every row may depend on",
            LogicalPlan::Aggregate(node) if node.group_expr.is_empty() => {
                "an aggregate over all rows"
            }
            LogicalPlan::Aggregate(node) if group_keys(node).is_empty() => "a grand total",
            LogicalPlan::Aggregate(_) => {
                "an aggregate whose groups are themselves computed from many rows"
            }
            LogicalPlan::Window(node) if partition_keys(node).is_empty() => {
                "a window with no partition"
            }
            LogicalPlan::Window(_) => {
                "a window whose partitions are themselves computed from many rows"
            }
            LogicalPlan::Limit(_)
            | LogicalPlan::Sort(datafusion::logical_expr::Sort { fetch: Some(_), .. }) => "a limit",
            LogicalPlan::Join(join) if join.join_type == JoinType::Inner && join.on.is_empty() => {
                "a join with no equality"
            }
            LogicalPlan::Join(_) => "a join that compares with a result of many rows",
            LogicalPlan::RecursiveQuery(_) => "a recursive query",
            LogicalPlan::Projection(_)
            | LogicalPlan::Union(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::TableScan(_) => {
                "a result in which no column tells the groups apart, floats and nested values aside"
            }
            _ => "an operator that changes are not followed through",
        }
    }
}

/// Whether each of a node's rows is one of its input's, and stays or goes whatever the other rows are.
pub(super) fn keeps_columns(plan: &LogicalPlan) -> bool {
    match plan {
        LogicalPlan::Sort(sort) => sort.fetch.is_none(),
        LogicalPlan::Filter(_)
        | LogicalPlan::SubqueryAlias(_)
        | LogicalPlan::Repartition(_)
        | LogicalPlan::Distinct(Distinct::All(_)) => true,
        _ => false,
    }
}

/// What the aggregate's column `at` groups by, if every grouping set has it.
pub(super) fn group_key(aggregate: &Aggregate, at: usize) -> Option<&Expr> {
    let key = *grouping_set_to_exprlist(&aggregate.group_expr)
        .ok()?
        .get(at)?;
    match &aggregate.group_expr[..] {
        [Expr::GroupingSet(GroupingSet::GroupingSets(sets))] => {
            sets.iter().all(|set| set.contains(key)).then_some(key)
        }
        [Expr::GroupingSet(_)] => None,
        _ => Some(key),
    }
}

pub(super) fn group_keys(aggregate: &Aggregate) -> Vec<&Expr> {
    (0..aggregate.schema.fields().len())
        .filter_map(|at| group_key(aggregate, at))
        .collect()
}

/// The expressions by which all of a node's window functions are partitioned.
pub(super) fn partition_keys(window: &Window) -> Vec<Expr> {
    let keys = window
        .window_expr
        .iter()
        .map(|call| match call.clone().unalias_nested().data {
            Expr::WindowFunction(call) => call.params.partition_by,
            _ => Vec::new(),
        });
    keys.reduce(|shared, keys| {
        shared
            .into_iter()
            .filter(|key| keys.contains(key))
            .collect()
    })
    .unwrap_or_default()
}

/// The input's column that the column `at` repeats, unless it is one that is unnested.
pub(super) fn carried(unnest: &Unnest, at: usize) -> Option<usize> {
    let from = unnest.dependency_indices[at];
    let is_unnested = unnest.struct_type_columns.contains(&from)
        || unnest
            .list_type_columns
            .iter()
            .any(|(list, _)| *list == from);
    (!is_unnested).then_some(from)
}
