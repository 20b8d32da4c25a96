//! Plans expressions over the rows of a plan that was built without SQL.

use datafusion::common::{DFSchema, Result, internal_err};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::sql::sqlparser::ast::{Query, SelectItem, SetExpr};
use itertools::Itertools;

use super::Planner;
use super::scope::Scope;
use crate::sql::names::same;

impl Planner<'_> {
    /// The select list of `query` over the `columns` of `rows`, and `rows` joined with its subqueries.
    /// A bare name among `using` means the first column of that name.
    pub(in crate::sql) fn over_rows(
        &mut self,
        query: &Query,
        mut rows: LogicalPlan,
        columns: &DFSchema,
        using: &[String],
    ) -> Result<(LogicalPlan, Vec<Expr>)> {
        let SetExpr::Select(select) = &*query.body else {
            return internal_err!("expressions must come as a select list");
        };
        // An earlier call may have widened `rows` with generated names, which these must not repeat.
        self.names.0.set(rows.schema().fields().len() << 16);
        self.count_readers(query);
        if let Some(with) = &query.with {
            for cte in &with.cte_tables {
                self.define(cte, with.recursive)?;
            }
        }
        self.scope = Scope::of_schema(columns);
        for name in using {
            let columns = &mut self.scope.columns;
            let second = columns.iter().positions(|it| same(&it.name, name)).nth(1);
            if let Some(second) = second {
                columns.remove(second);
            }
        }
        let mut values = Vec::new();
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { expr, .. } = item {
                let mut value = self.bind(expr.clone())?;
                self.forbid(&mut value, "a merge clause")?;
                values.push(self.evaluate(&mut rows, value)?.expr);
            }
        }
        Ok((rows, values))
    }
}
