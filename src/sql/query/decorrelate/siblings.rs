//! Joins the subqueries of a select list that aggregate the same rows only once, as in
//! `select (select count(*) from o where o.c = c.id), (select max(at) from o where o.c = c.id) from c`.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, Projection};
use datafusion::sql::sqlparser::ast::Expr as Sql;
use indexmap::IndexMap;
use itertools::Itertools;

use crate::sql::query::repeatable::{is_nondeterministic, repeatable};
use crate::sql::query::subquery::is_subquery;
use crate::sql::query::{Planner, nodes};
use crate::sql::syntax;

/// A subquery's place in the syntax, its value, and the aggregate that this is computed from.
type Sibling<'a> = (&'a mut Sql, Expr, Aggregate);

impl Planner<'_> {
    /// Puts placeholders in the place of such subqueries in `values`. Any others stay.
    pub(in crate::sql::query) fn join_siblings(
        &mut self,
        plan: &mut LogicalPlan,
        values: Vec<&mut Sql>,
    ) -> Result<()> {
        if !self.correlated {
            return Ok(());
        }
        let mut families = IndexMap::<Arc<LogicalPlan>, Vec<Sibling<'_>>>::new();
        for call in (values.into_iter()).flat_map(|value| syntax::find(value, &is_subquery)) {
            if let Some(LogicalPlan::Projection(Projection { expr, input, .. })) =
                self.value_subquery(call)?
                && let ([value], LogicalPlan::Aggregate(node)) = (&expr[..], &*input)
                && node.group_expr.is_empty()
                && self.outer_column(&node.input, None)?.is_some()
                && !is_nondeterministic(&input)?
            {
                let sibling = (call, value.clone().unalias(), node.clone());
                families
                    .entry(node.input.clone())
                    .or_default()
                    .push(sibling);
            }
        }
        for (input, family) in families.into_iter().filter(|(_, family)| family.len() > 1) {
            let calls = family.iter().flat_map(|(_, _, node)| &node.aggr_expr);
            let calls = calls.unique().cloned().collect_vec();
            if !(calls.iter().map(|call| call.schema_name().to_string())).all_unique() {
                continue;
            }
            let row = nodes::aggregate(Arc::unwrap_or_clone(input), Vec::new(), calls)?;
            let values = family.iter().map(|(_, value, _)| value.clone());
            let values = values.map(|value| value.alias(self.names.fresh("value")));
            let row = nodes::project(row, values.collect())?;
            *plan = repeatable(plan.clone())?;
            let values = self.join_one_row(plan, &row)?.unwrap_or_default();
            for ((call, ..), value) in family.into_iter().zip(values) {
                *call = self.placeholder(value);
            }
        }
        Ok(())
    }
}
