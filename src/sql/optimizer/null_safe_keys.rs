//! Joins the sides of an `INTERSECT` or `EXCEPT` on their columns, and not on those encoded as bytes.
//!
//! Only inner joins need the encoding of [`null_keys`](crate::sql::workarounds::null_keys).

use datafusion::common::tree_node::Transformed;
use datafusion::common::{JoinType, NullEquality, Result};
use datafusion::logical_expr::utils::can_hash;
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan};
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule};

use crate::sql::FunctionId;
use crate::sql::functions::compare::has_several_forms;

#[derive(Debug)]
pub(super) struct NullSafeKeys;

impl OptimizerRule for NullSafeKeys {
    fn name(&self) -> &str {
        "null_safe_keys"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::BottomUp)
    }

    fn rewrite(
        &self,
        mut plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        if let LogicalPlan::Join(join) = &mut plan
            && let Some(keys) = plain_keys(join)
        {
            (join.on, join.null_equality) = (keys, NullEquality::NullEqualsNull);
            return Ok(Transformed::yes(plan));
        }
        Ok(Transformed::no(plan))
    }
}

fn plain_keys(join: &Join) -> Option<Vec<(Expr, Expr)>> {
    let [(key @ Expr::ScalarFunction(left), Expr::ScalarFunction(right))] = &join.on[..] else {
        return None;
    };
    let filters = matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti);
    if !filters || *FunctionId::of(key) != FunctionId::RowKey || left.func != right.func {
        return None;
    }
    let pairs = left.args.iter().zip(&right.args).map(|(left, right)| {
        let own = left.get_type(join.left.schema()).ok()?;
        let is_plain = can_hash(&own)
            && !(own.is_nested() || own.is_null() || has_several_forms(&own))
            && own == right.get_type(join.right.schema()).ok()?;
        is_plain.then(|| (left.clone(), right.clone()))
    });
    pairs.collect()
}
