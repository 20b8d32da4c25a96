//! Which expressions may fail, and so must not be moved to rows that they would not have seen.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, Operator, ScalarUDF};
use datafusion::physical_expr::expressions::{BinaryExpr, CastExpr};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};

use crate::sql::FunctionId;
use crate::sql::functions::kernel::{Fails, Kernel};

/// Whether `expr` fails on values that queries commonly rule out, as a cast of text does. Only such
/// an expression is worth a guard that hinders the optimizer.
pub(crate) fn needs_guard(expr: &Expr) -> bool {
    let found = expr.exists(|part| Ok(node_needs_guard(part)));
    found.unwrap_or(true)
}

/// The same for the node itself, whatever its operands are.
pub(crate) fn node_needs_guard(node: &Expr) -> bool {
    Kernel::called_by(node).is_some_and(|kernel| kernel.fails == Fails::Commonly)
}

/// Whether the node itself may fail on any values at all.
pub(crate) fn node_may_fail(node: &Expr) -> bool {
    match node {
        Expr::BinaryExpr(binary) => operator_may_fail(binary.op),
        Expr::ScalarFunction(call) => function_may_fail(&call.func),
        Expr::Like(like) => like.pattern.as_literal().is_none(),
        // A subquery that the optimizer has left is computed once, before any row.
        Expr::ScalarSubquery(_) => false,
        Expr::Alias(_) | Expr::Column(_) | Expr::Literal(..) | Expr::TryCast(_) => false,
        Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::IsTrue(_) => false,
        Expr::IsFalse(_) | Expr::IsNotTrue(_) | Expr::IsNotFalse(_) => false,
        Expr::Between(_) | Expr::InList(_) | Expr::Case(_) => false,
        _ => true,
    }
}

/// Whether a physical expression may fail on any values at all.
pub(crate) fn may_fail(expr: &Arc<dyn PhysicalExpr>) -> bool {
    let found = expr.exists(|part| {
        Ok(
            if let Some(call) = part.downcast_ref::<ScalarFunctionExpr>() {
                function_may_fail(call.fun())
            } else if let Some(binary) = part.downcast_ref::<BinaryExpr>() {
                operator_may_fail(*binary.op())
            } else {
                part.is::<CastExpr>()
            },
        )
    });
    found.unwrap_or(true)
}

pub(crate) fn operator_may_fail(op: Operator) -> bool {
    use Operator::*;
    !matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or)
        && !matches!(op, IsDistinctFrom | IsNotDistinctFrom | StringConcat)
}

fn function_may_fail(function: &ScalarUDF) -> bool {
    use FunctionId::*;
    let kernel = function.inner().downcast_ref::<Kernel>();
    let id = kernel.map_or_else(|| FunctionId::of_built_in(function.name()), |it| &it.id);
    !(kernel.is_some_and(|kernel| kernel.fails == Fails::Never)
        || matches!(
            id,
            TryCast(_) | Truncate(_) | Extract(_) | RowKey | Field(_)
        )
        || matches!(id, Coalesce | Greatest | Least))
}
