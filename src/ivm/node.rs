//! A plan annotated with where changes arrive, and with what can be known of the rows that they affect.

use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, LogicalPlan};
use itertools::Itertools;

use super::delta::{Changed, Leaf};
use super::determinism::exact_columns;
use super::operators::{Windows, rule};
use super::plans::positions;
use super::state::is_state;
use crate::sql::Materialized;

pub(super) struct Node<'a> {
    pub plan: &'a LogicalPlan,
    /// The same plan with the values that the clock and its subqueries had in the last run.
    pub before: &'a LogicalPlan,
    pub inputs: Vec<Node<'a>>,
    pub changed: &'a Changed,
    pub windows: Windows,
    /// Set for an input or a state table that has changed.
    pub leaf: Option<Leaf>,
    /// Whether its own expressions differ from those in `before`.
    pub has_moved: bool,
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
    pub fn new(
        plan: &'a LogicalPlan,
        before: &'a LogicalPlan,
        changed: &'a Changed,
        windows: Windows,
    ) -> Self {
        let inputs = plan.inputs().into_iter().zip(before.inputs());
        let inputs = (inputs.filter(|_| !is_state(plan)))
            .map(|(input, before)| Self::new(input, before, changed, windows))
            .collect_vec();
        let leaf = changed.leaf(plan);
        let has_moved = !std::ptr::eq(plan, before) && plan.expressions() != before.expressions();
        let hidden_change = hidden_change(plan, changed);
        let is_changed = leaf.is_some()
            || has_moved
            || hidden_change.is_some()
            || inputs.iter().any(|it| it.is_changed);
        let mut node = Self {
            known: vec![true; plan.schema().fields().len()],
            is_insert_only: false,
            plan,
            before,
            inputs,
            changed,
            windows,
            leaf,
            has_moved,
            is_changed,
            hidden_change,
        };
        let rule = rule(plan);
        if !is_changed {
            if !node.inputs.is_empty() {
                node.known = exact_columns(plan, &node.inputs);
            }
        } else if has_moved || hidden_change.is_some() {
            node.known.fill(false);
        } else if let Some(leaf) = &node.leaf {
            node.is_insert_only = leaf.counts().is_some_and(|it| it.retired == 0);
        } else {
            node.is_insert_only = node.changed_inputs().iter().all(|it| it.is_insert_only)
                && rule.is_insert_only(&node);
            let known = (0..node.known.len()).map(|at| rule.is_known(&node, at));
            node.known = known.collect();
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
            None => self.own_obstacle(),
        }
    }

    fn own_obstacle(&self) -> &'static str {
        match self.hidden_change {
            None if self.has_moved => "the clock or a subquery, whose value has changed",
            hidden => hidden.unwrap_or(rule(self.plan).obstacle()),
        }
    }

    /// The first changed part of the plan that has no rule for its delta.
    #[recursive::recursive]
    pub fn without_delta(&self) -> Option<&'static str> {
        let has_rule = self.hidden_change.is_none()
            && (self.leaf.is_some() || rule(self.plan).has_delta(self));
        let mut inputs = self.changed_inputs().into_iter();
        (inputs.find_map(Self::without_delta)).or((!has_rule).then(|| self.own_obstacle()))
    }

    /// Adds a line for each changed operator that does more than pass its rows on, inputs first.
    #[recursive::recursive]
    pub fn describe(&self, lines: &mut Vec<String>) {
        (self.changed_inputs().iter()).for_each(|input| input.describe(lines));
        if self.leaf.is_none() {
            lines.extend(rule(self.plan).describe(self));
        }
    }
}

fn hidden_change(plan: &LogicalPlan, changed: &Changed) -> Option<&'static str> {
    let mut found = match plan {
        LogicalPlan::TableScan(scan) if Materialized::of(scan).is_some() => (changed.reaches(plan))
            .then_some(
                "a chain of CTEs or views that is too large to copy for each of its readers",
            ),
        LogicalPlan::TableScan(scan) if scan.fetch.is_some() => {
            changed.leaf(plan).map(|_| "a limit")
        }
        _ => None,
    };
    _ = plan.apply_subqueries(|subquery| {
        if changed.reaches(subquery) {
            found = Some("a subquery whose one value every row may depend on");
        }
        Ok(TreeNodeRecursion::Continue)
    });
    found
}
