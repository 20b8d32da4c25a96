//! Window: each partition that has a changed row is recomputed from all its rows.
//!
//! The functions' results are never known, and only the partition keys pass down.

use datafusion::common::NullEquality;
use datafusion::logical_expr::{Expr, LogicalPlan, Window};
use futures::future::BoxFuture;

use super::{Rule, regroup};
use crate::error::Result;
use crate::ivm::delta::Weighted;
use crate::ivm::determinism::{Ties, breaks_ties};
use crate::ivm::keys::Part;
use crate::ivm::lookup::{Lookup, is_plain, pushed_down};
use crate::ivm::node::Node;
use crate::ivm::plans::{columns, merged, positions, select, union, with_inputs};
use crate::ivm::{DeltaPlanner, Keys};

/// How the rows that a window function changes are identified.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::ivm) enum Windows {
    /// By their partition keys, which takes no reading.
    ByPartition,
    /// By all their columns, for which their partitions are read.
    ByRow,
}

impl Rule for Window {
    fn is_known(&self, node: &Node<'_>, at: usize) -> bool {
        let keys = known_partition_keys(self, node);
        node.inputs[0].known.get(at) == Some(&true)
            && match node.windows {
                Windows::ByPartition => keys.contains(&columns(node.plan, &[at])[0]),
                Windows::ByRow => !keys.is_empty(),
            }
    }

    fn is_insert_only(&self, _: &Node<'_>) -> bool {
        false
    }

    fn obstacle(&self) -> &'static str {
        match partition_keys(self).is_empty() {
            true => "a window with no partition",
            false => "a window whose partitions are themselves computed from many rows",
        }
    }

    fn group_keys(&self) -> Option<Vec<Expr>> {
        Some(partition_keys(self))
    }

    fn has_delta(&self, _: &Node<'_>) -> bool {
        true
    }

    fn describe(&self, _: &Node<'_>) -> Option<String> {
        regroup::describe("window", "partitions", &partition_keys(self))
    }

    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(regroup::delta(planner, node, partition_keys(self)))
    }

    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move {
            if node.windows == Windows::ByPartition {
                return planner.affected_by_input(node, wanted, None).await;
            }
            let (plan, input, keys) =
                (node.plan, &node.inputs[0], known_partition_keys(self, node));
            let needed = merged(wanted, &positions(input.plan, &keys));
            let changed = planner.affected(input, &needed).await?;
            let changed = planner.spool(changed).await?.plan();
            let partitions = planner.keys(changed.clone(), &keys).await?;
            let neighbours = planner.rows_with(input.plan, &partitions, keys).await?;
            let own = |rows| select(rows, columns(plan, wanted), plan, wanted);
            union(vec![own(changed)?, own(neighbours)?], plan, wanted)
        })
    }

    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move {
            let shared = partition_keys(self);
            let mut pushed = parts.to_vec();
            pushed.retain(|(_, value)| {
                let mut used = value.column_refs().into_iter();
                shared.contains(value) || used.all(|it| shared.contains(&Expr::Column(it.clone())))
            });
            if pushed.is_empty() {
                return by_partitions(planner, plan, self, keys, parts).await;
            }
            let is_replaced = keys.are_replaced && pushed.len() == keys.width();
            let mut found = planner.lookup_groups(plan, keys, parts, pushed).await?;
            // Partitions that are replaced whole may break their ties in any way.
            if is_replaced && planner.ties != Ties::Allowed && breaks_ties(plan) {
                let input = planner.checked(found.rows.inputs()[0].clone())?;
                let rows = planner.planner.evaluate(with_inputs(plan, [input])?);
                found.rows = rows.await?.plan();
            }
            Ok(found)
        })
    }
}

/// The lookup by other columns than the partition keys: the rows that have `keys` name the partitions to compute.
async fn by_partitions(
    planner: &DeltaPlanner,
    plan: &LogicalPlan,
    window: &Window,
    keys: &Keys,
    parts: &[Part],
) -> Result<Lookup> {
    let (input, mut shared) = (&*window.input, partition_keys(window));
    shared.retain(|key| is_plain(input, key));
    let own = pushed_down(plan, input, parts);
    if own.is_empty() || shared.is_empty() || !planner.is_large(input) {
        return Ok(Lookup::superset(plan.clone()));
    }
    let rows = planner.lookup_exactly(input, keys, own).await?;
    let equal = shared.into_iter().map(|key| (key.clone(), key)).collect();
    let partitions = planner
        .matching(input, &rows, equal, NullEquality::NullEqualsNull)
        .await?;
    with_inputs(plan, [partitions]).map(Lookup::superset)
}

fn known_partition_keys(window: &Window, node: &Node<'_>) -> Vec<Expr> {
    let mut keys = partition_keys(window);
    keys.retain(|key| node.inputs[0].knows(key));
    keys
}

/// The expressions by which all of a node's window functions are partitioned.
fn partition_keys(window: &Window) -> Vec<Expr> {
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
