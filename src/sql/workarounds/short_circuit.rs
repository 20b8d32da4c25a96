//! Keeps `s <> '' and s::int > 0` from failing.
//!
//! DuckDB evaluates the right side of `AND` or `OR` only in the rows that the left leaves open, and
//! DataFusion mostly in all. The guard goes around the call that may fail and reads no other columns,
//! so the condition still splits into terms that prune and keys that join.
//!
//! ```text
//! select v <> '' and v::int > 1 from (values ('1'), ('2'), ('')) t(v)
//! right: false | true | false
//! DataFusion: error: Cannot cast string ''
//! ```

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Case, Expr, ExprSchemable, Operator, lit, when};

use crate::sql::fallible::{needs_guard, node_needs_guard};

pub(in crate::sql) fn guard(binary: &mut BinaryExpr) -> Result<()> {
    if !needs_guard(&binary.right) {
        return Ok(());
    }
    let mut tests = split_binary(&binary.left, binary.op);
    tests.retain(|test| test.any_column_refs() && !test.is_volatile() && !needs_guard(test));
    let guarded = std::mem::take(&mut *binary.right).transform_down(|call| {
        if matches!(call, Expr::Lambda(_)) {
            return Ok(Transformed::new(call, false, TreeNodeRecursion::Jump));
        }
        if !node_needs_guard(&call) {
            return Ok(Transformed::no(call));
        }
        let read = call.column_refs();
        let related = tests
            .iter()
            .filter(|test| test.column_refs().is_subset(&read));
        let open = related.map(|&test| match binary.op {
            Operator::And => test.clone().is_not_false(),
            _ => test.clone().is_not_true(),
        });
        let call = match open.reduce(Expr::and) {
            Some(open) => when(open, call).end()?,
            None => call,
        };
        Ok(Transformed::new(call, true, TreeNodeRecursion::Jump))
    })?;
    *binary.right = guarded.data;
    Ok(())
}

/// The optimizer turns a `CASE` of booleans into `AND` and `OR`, whose terms may then go to different
/// tables. So it does with one of constants that is compared. It leaves `CASE true WHEN` whole.
pub(in crate::sql) fn guard_case(case: &mut Case, schema: &DFSchema) -> Result<()> {
    let (None, Some((_, first))) = (&case.expr, case.when_then_expr.first()) else {
        return Ok(());
    };
    let parts = case.when_then_expr.iter().flat_map(|(a, b)| [a, b]);
    if parts
        .skip(1)
        .chain(&case.else_expr)
        .any(|it| needs_guard(it))
        && (first.as_literal().is_some() || first.get_type(schema)? == DataType::Boolean)
    {
        case.expr = Some(Box::new(lit(true)));
    }
    Ok(())
}
