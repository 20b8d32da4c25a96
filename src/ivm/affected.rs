//! Bounds the rows that a change affects by their keys. It needs no exact delta, so it serves any query with a key.

use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder};
use itertools::Itertools;

use super::delta::Changed;
use super::node::Node;
use super::operators::{Windows, rule};
use super::plans::{columns, one_row, positions, select};
use super::{DeltaPlanner, Deltas, Keys};
use crate::error::Result;
use crate::prune::supports_min_max;

/// More columns hardly narrow the rows any further, and each must be read to find them.
const MOST_KEY_COLUMNS: usize = 6;

impl DeltaPlanner {
    /// The values that `value` has in the rows of `query` that may have changed, each once. `None` if they are not known.
    pub async fn affected_values(
        &self,
        query: &LogicalPlan,
        value: Expr,
        deltas: &Deltas,
    ) -> Result<Option<LogicalPlan>> {
        let values = LogicalPlanBuilder::new(query.clone()).project([value.alias("value")])?;
        let (values, changed) = (self.prepare(values.build()?)?, Changed::new(deltas.clone()));
        self.read_changes(&values, &changed).await?;
        let Ok((root, columns)) = bounding_columns(&values, &values, &changed) else {
            return Ok(None);
        };
        let rows = match root.is_changed {
            true => LogicalPlanBuilder::new(self.affected(&root, &columns).await?).distinct()?,
            false => LogicalPlanBuilder::new(values.clone()).limit(0, Some(0))?,
        };
        Ok(Some(rows.build()?))
    }

    /// The values of the known columns `wanted` in the rows that `node` may have gained or lost.
    pub(super) async fn keys_of(&self, node: &Node<'_>, wanted: &[usize]) -> Result<Keys> {
        let rows = self.affected(node, wanted).await?;
        self.keys(rows, &columns(node.plan, wanted)).await
    }

    /// See [`Rule::affected`](super::operators::Rule::affected).
    pub(super) async fn affected(&self, node: &Node<'_>, wanted: &[usize]) -> Result<LogicalPlan> {
        if wanted.is_empty() {
            return one_row();
        }
        match &node.leaf {
            Some(leaf) => {
                let values = columns(node.plan, wanted);
                select(leaf.rows()?, values, node.plan, wanted)
            }
            None => rule(node.plan).affected(self, node, wanted).await,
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

/// The part of a prepared `query` that keeps `deltas` from being bounded, if any does.
pub(crate) fn obstacle(query: &LogicalPlan, deltas: &Deltas) -> Option<&'static str> {
    bounding_columns(query, query, &Changed::new(deltas.clone())).err()
}

/// The known columns that serve as the key of changed rows, or else the operator that leaves none.
pub(super) fn bounding_columns<'a>(
    query: &'a LogicalPlan,
    before: &'a LogicalPlan,
    changed: &'a Changed,
) -> Result<(Node<'a>, Vec<usize>), &'static str> {
    let mut obstacle = "";
    for windows in [Windows::ByPartition, Windows::ByRow] {
        let root = Node::new(query, before, changed, windows);
        let data_type = |at: &usize| query.schema().field(*at).data_type();
        // Floats are left out, since 0.0 and -0.0 are one value to some operators and two to others.
        let columns = root.known.iter().positions(|known| *known);
        let columns = columns.filter(|at| supports_min_max(data_type(at)));
        let columns = columns.sorted_by_key(|at| data_type(at).is_string());
        let columns = columns.take(MOST_KEY_COLUMNS).sorted().collect_vec();
        if !columns.is_empty() {
            return Ok((root, columns));
        }
        obstacle = root.obstacle();
    }
    Err(obstacle)
}
