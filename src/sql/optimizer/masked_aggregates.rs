//! Turns `sum(x) filter (where f)` with no `GROUP BY` into `sum(case when f then x end)`.
//!
//! DataFusion would copy the rows that pass, in all columns, for each such call. The `CASE` only sets NULLs.

use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::functions::core::nullif;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::{Expr, LogicalPlan, lit, when};

use crate::sql::FunctionId;

pub(super) fn mask_aggregates(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    if !matches!(&plan, LogicalPlan::Aggregate(node) if node.group_expr.is_empty()) {
        return Ok(Transformed::no(plan));
    }
    let names = NamePreserver::new(&plan);
    plan.map_expressions(|mut call| {
        let name = names.save(&call);
        let is_masked = mask(&mut call).is_some();
        Ok(Transformed::new_transformed(name.restore(call), is_masked))
    })
}

/// `None` if the call stays as it is.
fn mask(call: &mut Expr) -> Option<()> {
    use FunctionId::{Count, Max, Min, Sum};
    let id = FunctionId::of(call).clone();
    let params = match call {
        Expr::Alias(alias) => return mask(&mut alias.expr),
        Expr::AggregateFunction(call) if matches!(id, Count | Sum | Min | Max) => &mut call.params,
        _ => return None,
    };
    let ([value], false) = (&mut params.args[..], params.distinct) else {
        return None;
    };
    let value = within_casts(value);
    let filter = *params.filter.clone().filter(|it| !it.is_volatile())?;
    *value = match &*value {
        Expr::Column(_) => when(filter, value.clone()).end().ok()?,
        // A constant would be spelled out for each row.
        Expr::Literal(constant, _) if id == Count && !constant.is_null() => {
            nullif().call(vec![filter, lit(false)])
        }
        _ => return None,
    };
    params.filter = None;
    Some(())
}

fn within_casts(value: &mut Expr) -> &mut Expr {
    match value {
        Expr::Cast(cast) => within_casts(&mut cast.expr),
        other => other,
    }
}
