//! Tells which expressions can be moved to rows that they would not have seen.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};

use super::graph::JoinGraph;
use crate::exec::estimate::magnitude_of;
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
/// Nested arithmetic takes cubic time to check, so a larger expression counts as fallible.
const MOST_CALLS: usize = 64;
/// Days from 1970 within which all arithmetic on dates has a result.
const ORDINARY_DAYS: f64 = 1e6;

impl JoinGraph {
    /// Whether `expr` may fail on some combination of the relations' rows.
    pub fn may_fail(&self, expr: &Expr) -> bool {
        let mut calls = 0;
        let is_large = expr.exists(|part| {
            calls += usize::from(matches!(part, Expr::ScalarFunction(_)));
            Ok(calls > MOST_CALLS)
        });
        is_large.unwrap_or(true) || expr.exists(|part| Ok(!self.is_total(part))).unwrap_or(true)
    }

    /// Whether it has a result whenever its operands have one.
    fn is_total(&self, expr: &Expr) -> bool {
        use Operator::*;
        match expr {
            Expr::BinaryExpr(binary) => {
                matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | And | Or)
                    || matches!(binary.op, IsDistinctFrom | IsNotDistinctFrom | StringConcat)
            }
            Expr::Cast(cast) => self.converts(&cast.expr, cast.field.data_type()),
            Expr::Like(like) => like.pattern.as_literal().is_some(),
            Expr::ScalarFunction(call) => match FunctionId::of(expr) {
                FunctionId::Cast(to) => call.args.iter().all(|value| self.converts(value, to)),
                FunctionId::TryCast(_)
                | FunctionId::Truncate(_)
                | FunctionId::Extract(_)
                | FunctionId::RowKey
                | FunctionId::Field(_)
                | FunctionId::Coalesce
                | FunctionId::Greatest
                | FunctionId::Least => true,
                _ if ARITHMETIC.contains(&call.name()) => expr.get_type(self).is_ok_and(|to| {
                    to == DataType::Float64 || fits(self.greatest_result(expr), &to)
                }),
                _ => TOTAL_FUNCTIONS.contains(&call.name()),
            },
            // A subquery that is still here is computed once, before any row.
            Expr::ScalarSubquery(_) => true,
            Expr::Alias(_) | Expr::Column(_) | Expr::Literal(..) | Expr::TryCast(_) => true,
            Expr::Not(_) | Expr::IsNull(_) | Expr::IsNotNull(_) | Expr::IsTrue(_) => true,
            Expr::IsFalse(_) | Expr::IsNotTrue(_) | Expr::IsNotFalse(_) => true,
            Expr::Between(_) | Expr::InList(_) | Expr::Case(_) => true,
            _ => false,
        }
    }

    fn converts(&self, value: &Expr, to: &DataType) -> bool {
        use DataType::{Date32, Float64, Timestamp};
        value.get_type(self).is_ok_and(|from| match (&from, to) {
            (Date32, Timestamp(..)) | (Timestamp(..), Date32) => true,
            (_, Float64) => from.is_numeric(),
            _ if to.is_string() => from.is_string() || from.is_integer(),
            // It may round up.
            _ => from.is_numeric() && to.is_numeric() && fits(self.magnitude(value) + 1.0, to),
        })
    }

    /// A sure bound on the absolute value of a number or a date, from its type and the tables' bounds.
    fn magnitude(&self, expr: &Expr) -> f64 {
        let own = expr.get_type(self).unwrap_or(DataType::Null);
        let known = match expr {
            _ if limit(&own).is_none() => None,
            Expr::Column(column) => self.estimate_of(column).map(|it| it.magnitude),
            Expr::Literal(value, _) => magnitude_of(value),
            _ => Some(self.greatest_result(expr)),
        };
        // A date can lie beyond the ordinary ones.
        let of_type = limit(&own).filter(|_| own != DataType::Date32);
        (known.into_iter().chain(of_type)).fold(f64::INFINITY, f64::min)
    }

    /// A bound on what an operation gives, if its type has room for that.
    fn greatest_result(&self, expr: &Expr) -> f64 {
        let is_number = |it: &Expr| it.get_type(self).is_ok_and(|it| it.is_numeric());
        match expr {
            Expr::Cast(cast) if is_number(&cast.expr) => self.magnitude(&cast.expr) + 1.0,
            Expr::ScalarFunction(call) => match (call.name(), &call.args[..]) {
                ("add" | "subtract", [a, b]) => self.magnitude(a) + self.magnitude(b),
                ("multiply", [a, b]) => self.magnitude(a) * self.magnitude(b),
                (_, [value])
                    if matches!(FunctionId::of(expr), FunctionId::Cast(_)) && is_number(value) =>
                {
                    self.magnitude(value) + 1.0
                }
                _ => f64::INFINITY,
            },
            _ => f64::INFINITY,
        }
    }
}

/// The absolute value up to which a type has room.
fn limit(kind: &DataType) -> Option<f64> {
    match kind {
        DataType::Decimal128(precision, scale) => {
            Some(10_f64.powi(i32::from(*precision) - i32::from(*scale)))
        }
        DataType::Date32 => Some(ORDINARY_DAYS),
        _ if kind.is_signed_integer() => Some(2_f64.powi(kind.primitive_width()? as i32 * 8 - 1)),
        _ => None,
    }
}

/// It leaves a margin for the rounding of floats.
fn fits(magnitude: f64, kind: &DataType) -> bool {
    limit(kind).is_some_and(|limit| magnitude < limit * 0.99)
}
