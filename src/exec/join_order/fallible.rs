//! Tells which conditions can be moved to rows that they would not have seen.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};

use crate::sql::FunctionId;

const ARITHMETIC: [&str; 4] = ["add", "subtract", "multiply", "divide"];
/// Functions that are common in keys and sums, and have a result for any argument.
const TOTAL_FUNCTIONS: [&str; 13] = [
    "avg",
    "btrim",
    "concat",
    "contains",
    "lower",
    "md5",
    "positive_nan",
    "sort_key",
    "starts_with",
    "substring",
    "trim",
    "upper",
    "widen",
];

/// Whether `expr` may fail on some row. Its columns are among those of `schemas`.
pub(super) fn may_fail(expr: &Expr, schemas: &[&DFSchema]) -> bool {
    let type_of = |value: &Expr| schemas.iter().find_map(|it| value.get_type(*it).ok());
    let widens =
        |value: &Expr, to: &DataType| type_of(value).is_some_and(|it| holds_all_of(to, &it));
    let is_total = |part: &Expr| match part {
        Expr::BinaryExpr(binary) => {
            use Operator::*;
            let compares = matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq);
            compares
                || matches!(
                    binary.op,
                    And | Or | IsDistinctFrom | IsNotDistinctFrom | StringConcat
                )
        }
        Expr::Cast(cast) => widens(&cast.expr, cast.field.data_type()),
        Expr::Like(like) => like.pattern.as_literal().is_some(),
        Expr::ScalarFunction(call) => match FunctionId::of(part) {
            FunctionId::Cast(to) => call.args.iter().all(|value| widens(value, to)),
            FunctionId::TryCast(_)
            | FunctionId::Truncate(_)
            | FunctionId::Extract(_)
            | FunctionId::RowKey
            | FunctionId::Field(_)
            | FunctionId::Coalesce
            | FunctionId::Greatest
            | FunctionId::Least => true,
            // Floats never overflow, and a decimal result has room unless its precision was capped.
            _ if ARITHMETIC.contains(&call.name()) => match type_of(part) {
                Some(DataType::Decimal128(precision, _)) => precision != 18 && precision != 38,
                other => other == Some(DataType::Float64),
            },
            _ => TOTAL_FUNCTIONS.contains(&call.name()),
        },
        // A subquery that is still here is computed once, before any row.
        Expr::ScalarSubquery(_) => true,
        Expr::Alias(_) | Expr::Column(_) | Expr::Literal(..) | Expr::TryCast(_) => true,
        Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::IsTrue(_) => true,
        Expr::IsFalse(_) | Expr::IsNotTrue(_) | Expr::IsNotFalse(_) => true,
        Expr::Between(_) | Expr::InList(_) | Expr::Case(_) => true,
        _ => false,
    };
    expr.exists(|part| Ok(!is_total(part))).unwrap_or(true)
}

/// Whether a cast to the type `to` has a result for every value of the type `from`.
fn holds_all_of(to: &DataType, from: &DataType) -> bool {
    use DataType::{Date32, Decimal128, Float64, Timestamp};
    let digits = |it: &DataType| match it {
        Decimal128(precision, scale) => Some(i32::from(*precision) - i32::from(*scale)),
        _ if it.is_integer() => Some((it.primitive_width()? as i32 * 5 + 1) / 2),
        _ => None,
    };
    match (from, to) {
        (Date32, Timestamp(..)) | (Timestamp(..), Date32) => true,
        (_, Float64) => from.is_numeric(),
        (Decimal128(_, from), Decimal128(_, to)) if from > to => false,
        (_, Decimal128(..)) => digits(from).is_some_and(|from| Some(from) <= digits(to)),
        _ if to.is_signed_integer() => {
            from.is_integer() && from.primitive_width() < to.primitive_width()
        }
        _ => to.is_string() && (from.is_string() || from.is_integer()),
    }
}
