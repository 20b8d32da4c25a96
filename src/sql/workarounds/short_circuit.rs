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

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, when};

use crate::sql::functions::kernel::Kernel;

pub(in crate::sql) fn guard(binary: &mut BinaryExpr) -> Result<()> {
    let fallible = |expr: &Expr| {
        expr.exists(|part| Ok(Kernel::may_fail(part)))
            .unwrap_or(true)
    };
    if !fallible(&binary.right) {
        return Ok(());
    }
    let mut tests = split_binary(&binary.left, binary.op);
    tests.retain(|test| test.any_column_refs() && !test.is_volatile() && !fallible(test));
    let guarded = std::mem::take(&mut *binary.right).transform_down(|call| {
        if matches!(call, Expr::Lambda(_)) {
            return Ok(Transformed::new(call, false, TreeNodeRecursion::Jump));
        }
        if !Kernel::may_fail(&call) {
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
