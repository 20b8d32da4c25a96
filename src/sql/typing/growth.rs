//! Keeps DataFusion's simplifier from multiplying the size of an expression.
//!
//! It spells `CASE WHEN a THEN 1 WHEN b THEN 2 ... END = 2` out as `b AND NOT a`, by way of a term for each
//! pair of branches. And it repeats each argument of `coalesce`, which doubles with each level of nesting.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{Case, Expr, ExprSchemable, cast, lit};

use crate::sql::FunctionId;
use crate::sql::functions::{self, Typed, lookup};
use crate::sql::workarounds::opaque;

/// Up to this many branches, the spelled-out condition is worth its size, since it may prune.
const MAX_BRANCHES: usize = 16;

/// `expr` with its long `CASE`s of constants hidden from the simplifier.
pub(super) fn hide_long_cases(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let hidden = expr.transform_up(|part| match part {
        Expr::Case(case) if is_long_mapping(&case) => hide(case, schema).map(Transformed::yes),
        other => Ok(Transformed::no(other)),
    });
    Ok(hidden?.data)
}

fn is_long_mapping(case: &Case) -> bool {
    let is_constant = |then: &Expr| {
        let varies = then.exists(|it| Ok(matches!(it, Expr::Column(_) | Expr::LambdaVariable(_))));
        varies.is_ok_and(|varies| !varies)
    };
    case.expr.is_none()
        && case.when_then_expr.len() > MAX_BRANCHES
        && (case.when_then_expr.iter()).all(|(_, then)| is_constant(then))
}

fn hide(mut case: Case, schema: &DFSchema) -> Result<Expr> {
    let data_type = case.when_then_expr[0].1.get_type(schema)?;
    if data_type != DataType::Boolean {
        return Ok(opaque::value(Typed::of(Expr::Case(case), data_type)));
    }
    let results = case.when_then_expr.iter_mut().map(|(_, then)| then);
    for result in results.chain(&mut case.else_expr) {
        **result = cast(std::mem::take(&mut **result), DataType::Int8);
    }
    Ok(opaque::value(Typed::of(Expr::Case(case), DataType::Int8)).eq(lit(1_i8)))
}

/// A call of `coalesce` around another as one that computes all its arguments, if the later ones cost nothing.
pub(super) fn eager_coalesce(mut expr: Expr) -> Result<Expr> {
    let is_coalesce = |part: &Expr| Ok(*FunctionId::of(part) == FunctionId::Coalesce);
    let is_free = |arg: &Expr| matches!(arg, Expr::Column(_) | Expr::Literal(..));
    if let Expr::ScalarFunction(ScalarFunction { func, args }) = &mut expr
        && let ("coalesce", [first, _, ..]) | ("ifnull" | "nvl", [first, _]) = (func.name(), &args[..])
        && lookup::expansion(func).is_some()
        && args[1..].iter().all(is_free)
        // One directly within another is merged with it.
        && !is_coalesce(first)?
        && first.exists(is_coalesce)?
        && let Some(eager) = functions::named("__eager_coalesce")
    {
        *func = eager;
    }
    Ok(expr)
}
