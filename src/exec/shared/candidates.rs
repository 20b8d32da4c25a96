//! Which repeated subplans cost more to compute again than to keep.

use std::collections::HashSet;

use datafusion::catalog::MemTable;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{LogicalPlan, TableScan, TableType};

use super::subplans::{Subplan, Subplans};
use crate::scan::FileTable;

/// A subplan that may be computed once for all its readers.
pub(in crate::exec) struct Candidate {
    pub id: usize,
    /// Whether its rows stream from a Parquet scan through joins. A reader could then skip most of them.
    pub is_pipelined: bool,
    /// Whether it must read all its input before it gives a row, so that a limit would save nothing.
    pub is_blocking: bool,
}

#[derive(Clone, Copy, Default)]
struct Facts {
    /// The nodes that read it.
    parents: usize,
    /// How often it would be computed.
    runs: usize,
    /// Whether it has costly work that nothing reads but through it.
    is_costly: bool,
    is_pipelined: bool,
    is_blocking: bool,
    /// Whether some copy is a part of a recursive query.
    is_in_recursion: bool,
}

impl Subplans {
    /// The candidates but for the `declined`, each before those that it reads.
    pub fn candidates(&self, declined: &HashSet<usize>) -> Vec<Candidate> {
        let nodes = &self.nodes[..=self.root];
        let mut facts = vec![Facts::default(); nodes.len()];
        for &input in nodes.iter().flat_map(|node| &node.inputs) {
            facts[input].parents += 1;
        }
        for (id, node) in nodes.iter().enumerate() {
            facts[id] = Facts {
                parents: facts[id].parents,
                ..Facts::of(node, &facts)
            };
        }
        let mut found = Vec::new();
        facts[self.root].runs = 1;
        for (id, node) in nodes.iter().enumerate().rev() {
            let own = facts[id];
            let repeats = own.runs > 1 && node.is_closed();
            // `fold` computes it once and makes literals of it, but does not enter a recursion.
            let is_one_row = repeats && !own.is_in_recursion && node.plan.max_rows() == Some(1);
            let is_worth = repeats
                && own.is_costly
                && is_whole(&node.plan)
                && !is_one_row
                && !declined.contains(&id);
            let is_shared = is_worth || node.is_materialized() && id != self.root;
            if is_shared {
                found.push(Candidate {
                    id,
                    is_pipelined: own.is_pipelined,
                    is_blocking: own.is_blocking,
                });
            }
            let runs = if is_shared || is_one_row { 1 } else { own.runs };
            let is_recursion = matches!(node.plan, LogicalPlan::RecursiveQuery(_));
            for (at, &input) in node.inputs.iter().enumerate() {
                let more = runs.saturating_add(usize::from(is_recursion && at == 1));
                facts[input].runs = facts[input].runs.saturating_add(more);
                facts[input].is_in_recursion |= is_recursion || own.is_in_recursion && !is_shared;
            }
        }
        found
    }
}

impl Facts {
    fn of(node: &Subplan, known: &[Self]) -> Self {
        use LogicalPlan as Node;
        let subqueries = node.inputs.len() - node.plan.inputs().len();
        let inputs = || node.inputs[subqueries..].iter().map(|&id| known[id]);
        let holds_rows = match &node.plan {
            Node::Aggregate(_) | Node::Window(_) | Node::Distinct(_) => true,
            Node::Sort(_) | Node::RecursiveQuery(_) => true,
            Node::TableScan(scan) => parses_text(scan),
            _ => false,
        };
        let is_scan = matches!(node.plan, Node::TableScan(_)) && !node.is_materialized();
        Self {
            is_costly: holds_rows
                || matches!(node.plan, Node::Join(_))
                || inputs().any(|it| it.is_costly && it.parents == 1),
            is_pipelined: !holds_rows && (is_scan || inputs().any(|it| it.is_pipelined)),
            is_blocking: match node.plan {
                Node::Aggregate(_) => true,
                Node::RecursiveQuery(_) => false,
                _ => inputs().len() > 0 && inputs().all(|it| it.is_blocking),
            },
            ..Self::default()
        }
    }
}

/// Whether it is more than a name, or a part of the node above it, as a join is of its `WHERE` and a sort of its `LIMIT`.
fn is_whole(plan: &LogicalPlan) -> bool {
    use LogicalPlan::{Join, Sort, Subquery, SubqueryAlias};
    !matches!(plan, Join(_) | Sort(_) | Subquery(_) | SubqueryAlias(_))
}

/// Whether it reads stored rows that are not Parquet.
fn parses_text(scan: &TableScan) -> bool {
    source_as_provider(&scan.source).is_ok_and(|table| {
        table.table_type() == TableType::Base
            && !(table.is::<FileTable>() || table.is::<MemTable>() || crate::sql::is_series(scan))
    })
}
