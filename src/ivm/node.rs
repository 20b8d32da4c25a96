//! A plan annotated with where changes arrive, and with what can be known of the rows that they affect.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::operators::{Windows, rule};
use super::plans::{one_row, positions, select};
use super::{Delta, DeltaPlanner, Deltas};
use crate::error::Result;
use crate::exec::scans;
use crate::sql::Materialized;

pub(super) struct Node<'a> {
    pub plan: &'a LogicalPlan,
    pub inputs: Vec<Node<'a>>,
    pub windows: Windows,
    /// Set for a scan of an input that has changed.
    pub delta: Option<&'a Delta>,
    pub is_changed: bool,
    /// Whether it has lost no row, and its new ones can be computed from its inputs' new ones.
    pub is_insert_only: bool,
    /// For each column, whether its value can be computed for every row that has come or gone.
    /// Such a column can be the key by which those rows are recomputed.
    pub known: Vec<bool>,
    /// What it reads beside its inputs, if that has changed.
    hidden_change: Option<&'static str>,
}

impl<'a> Node<'a> {
    #[recursive::recursive]
    pub fn new(plan: &'a LogicalPlan, deltas: &'a Deltas, windows: Windows) -> Self {
        let inputs = plan.inputs().into_iter();
        let inputs = inputs
            .map(|input| Self::new(input, deltas, windows))
            .collect_vec();
        let delta = match plan {
            LogicalPlan::TableScan(scan) => deltas.get(&scan.table_name),
            _ => None,
        };
        let mut hidden_change = match plan {
            LogicalPlan::TableScan(scan)
                if Materialized::of(scan).is_some() && reads_any(plan, deltas) =>
            {
                Some("a chain of CTEs or views that is too large to copy for each of its readers")
            }
            _ => None,
        };
        _ = plan.apply_subqueries(|subquery| {
            if reads_any(subquery, deltas) {
                hidden_change = Some("a subquery whose one value every row may depend on");
            }
            Ok(TreeNodeRecursion::Continue)
        });
        let is_changed =
            delta.is_some() || hidden_change.is_some() || inputs.iter().any(|it| it.is_changed);
        let mut node = Self {
            known: vec![!is_changed; plan.schema().fields().len()],
            is_insert_only: false,
            plan,
            inputs,
            windows,
            delta,
            is_changed,
            hidden_change,
        };
        if is_changed && hidden_change.is_none() {
            let rule = rule(plan);
            node.is_insert_only = node.changed_inputs().iter().all(|it| it.is_insert_only)
                && rule.is_insert_only(&node);
            node.known = (0..node.known.len())
                .map(|at| rule.is_known(&node, at))
                .collect();
        }
        node
    }

    pub fn changed_inputs(&self) -> Vec<&Self> {
        self.inputs.iter().filter(|it| it.is_changed).collect()
    }

    /// Whether all of this node's columns that `expr` uses are known.
    pub fn knows(&self, expr: &Expr) -> bool {
        let mut used = positions(self.plan, [expr]).into_iter();
        used.all(|at| self.known[at])
    }

    /// The part of the plan at which the last known column is lost.
    #[recursive::recursive]
    pub fn obstacle(&self) -> &'static str {
        let mut inputs = self.changed_inputs().into_iter();
        match inputs.find(|it| !it.known.contains(&true)) {
            Some(input) => input.obstacle(),
            None => self.hidden_change.unwrap_or(rule(self.plan).obstacle()),
        }
    }
}

/// Whether `plan` reads any input that has changed.
pub(super) fn reads_any(plan: &LogicalPlan, deltas: &Deltas) -> bool {
    (scans(plan).iter()).any(|scan| deltas.contains_key(&scan.table_name))
}

impl DeltaPlanner {
    /// See [`Rule::inserted`](super::operators::Rule::inserted).
    pub(super) async fn inserted(&self, node: &Node<'_>) -> Result<LogicalPlan> {
        rule(node.plan).inserted(self, node).await
    }

    /// See [`Rule::affected`](super::operators::Rule::affected).
    pub(super) async fn affected(&self, node: &Node<'_>, wanted: &[usize]) -> Result<LogicalPlan> {
        match wanted.is_empty() {
            true => one_row(),
            false => rule(node.plan).affected(self, node, wanted).await,
        }
    }

    /// The columns `wanted` of a node, computed from those affected rows of its one input that meet `condition`.
    pub(super) async fn affected_by_input(
        &self,
        node: &Node<'_>,
        wanted: &[usize],
        condition: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let input = &node.inputs[0];
        let value = |at: &usize| rule(node.plan).input_expr(input.plan, *at);
        let values = wanted.iter().filter_map(value).collect_vec();
        let needed = positions(input.plan, values.iter().chain(&condition));
        let mut rows = LogicalPlanBuilder::new(self.affected(input, &needed).await?);
        if let Some(condition) = condition {
            rows = rows.filter(condition)?;
        }
        select(rows.build()?, values, node.plan, wanted)
    }
}
