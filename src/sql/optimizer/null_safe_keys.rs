//! Joins the sides of an `INTERSECT` or `EXCEPT` on their columns, and not on those encoded as bytes.
//!
//! Only inner joins need the encoding of [`null_keys`](crate::sql::workarounds::null_keys).

use datafusion::common::{JoinType, NullEquality};
use datafusion::logical_expr::utils::can_hash;
use datafusion::logical_expr::{Expr, ExprSchemable, Join, LogicalPlan};

use crate::sql::FunctionId;
use crate::sql::functions::compare::has_several_forms;

pub(super) fn null_safe_keys(join: &Join) -> Option<LogicalPlan> {
    Some(LogicalPlan::Join(Join {
        on: plain_keys(join)?,
        null_equality: NullEquality::NullEqualsNull,
        ..join.clone()
    }))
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
