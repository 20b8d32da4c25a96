//! One maintenance rule for each operator. To add one, implement [`Rule`] and list it in [`rule`].
//!
//! The defaults suit an operator that maps each input row to output rows by itself.

mod aggregate;
mod distinct;
mod filter;
mod join;
mod limit;
mod moved;
mod projection;
mod regroup;
mod scan;
mod union;
mod unnest;
mod unsupported;
mod window;

use datafusion::logical_expr::{Distinct, Expr, LogicalPlan};
use futures::future::BoxFuture;
use itertools::Itertools;

use super::delta::Weighted;
use super::keys::Part;
use super::lookup::Lookup;
use super::node::Node;
use super::plans::{columns, with_inputs};
use super::{DeltaPlanner, Keys};
use crate::error::Result;
pub(super) use filter::keeps_columns;
pub(super) use join::Side;
pub(super) use limit::counts_up_to;
pub(super) use moved::Flips;
use unsupported::Unsupported;
pub(super) use window::Windows;

const UNSUPPORTED: &str = "an operator that changes are not followed through";

/// How changes pass up through an operator, and how keys pass down.
pub(super) trait Rule: Sync {
    /// The output column `at` as an expression over one row of `input`, if it is one.
    fn input_expr(&self, input: &LogicalPlan, at: usize) -> Option<Expr> {
        (at < input.schema().fields().len()).then(|| columns(input, &[at]).remove(0))
    }

    /// Whether the column `at` of a changed node is [known](Node::known).
    fn is_known(&self, node: &Node<'_>, at: usize) -> bool {
        node.inputs.iter().all(|input| {
            let expr = self.input_expr(input.plan, at);
            expr.is_some_and(|expr| input.knows(&expr))
        })
    }

    /// Whether the node only gains rows, given that its inputs do.
    fn is_insert_only(&self, _node: &Node<'_>) -> bool {
        true
    }

    /// What a rebuild's reason calls the operator, when it leaves no column to use as a key.
    fn obstacle(&self) -> &'static str {
        "a result in which no column tells the groups apart, floats and nested values aside"
    }

    /// For an operator that needs whole groups of its input's rows, the keys that those share.
    fn group_keys(&self) -> Option<Vec<Expr>> {
        None
    }

    /// Whether [`delta`](Self::delta) serves for this changed node.
    fn has_delta(&self, node: &Node<'_>) -> bool {
        !node.has_moved
    }

    /// What it does with the changes, for `explain`.
    fn describe(&self, _node: &Node<'_>) -> Option<String> {
        None
    }

    /// The rows that a changed node has gained and lost, or `None` if there prove to be none.
    fn delta<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
    ) -> BoxFuture<'a, Result<Option<Weighted>>> {
        Box::pin(async move {
            let changes = planner.delta(&node.inputs[0]).await?;
            changes.map(|it| passed_through(node.plan, it)).transpose()
        })
    }

    /// For each row that the node has gained or lost, a row with its values in the known columns
    /// `wanted`. More rows only cost time; a missing one leaves the table wrong.
    fn affected<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        node: &'a Node<'_>,
        wanted: &'a [usize],
    ) -> BoxFuture<'a, Result<LogicalPlan>> {
        Box::pin(async move { planner.affected_by_input(node, wanted, None).await })
    }

    /// At least those current rows of `plan` that have one of `keys` in `parts`.
    fn lookup<'a>(
        &'a self,
        planner: &'a DeltaPlanner,
        plan: &'a LogicalPlan,
        keys: &'a Keys,
        parts: &'a [Part],
    ) -> BoxFuture<'a, Result<Lookup>> {
        Box::pin(async move { planner.lookup_rows(plan, keys, parts).await })
    }
}

/// The rule for the operator at the top of `plan`.
pub(super) fn rule(plan: &LogicalPlan) -> &dyn Rule {
    match plan {
        LogicalPlan::TableScan(scan) => scan,
        LogicalPlan::Projection(projection) => projection,
        LogicalPlan::Unnest(unnest) => unnest,
        LogicalPlan::Union(union) => union,
        LogicalPlan::Join(join) => join,
        LogicalPlan::Aggregate(aggregate) => aggregate,
        LogicalPlan::Window(window) => window,
        LogicalPlan::Distinct(Distinct::All(_)) => &distinct::DistinctRows,
        _ if keeps_columns(plan) => &filter::FilterRows,
        LogicalPlan::Limit(limit) => limit,
        LogicalPlan::Sort(_) => &Unsupported("a limit"),
        LogicalPlan::RecursiveQuery(_) => &Unsupported("a recursive query"),
        _ => &Unsupported(UNSUPPORTED),
    }
}

/// `plan`, which passes on the columns that it does not use, over `rows`.
fn passed_through(plan: &LogicalPlan, rows: Weighted) -> Result<Weighted> {
    with_inputs(plan, [rows.rows]).map(Weighted::from)
}

/// The columns that `keys` are computed from, for a message.
pub(super) fn names(keys: &[Expr]) -> String {
    let used = keys
        .iter()
        .flat_map(|key| key.column_refs().into_iter().sorted());
    format!("({})", used.map(|it| it.name()).unique().join(", "))
}
