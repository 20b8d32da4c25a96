//! Tells which expressions may fail. The tables' bounds rule that out for most casts and arithmetic.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{Expr, ExprSchemable, Operator};

use super::graph::JoinGraph;
use crate::exec::estimate::magnitude_of;
use crate::sql::FunctionId;
use crate::sql::fallible::node_may_fail;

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
        match (expr, FunctionId::of(expr)) {
            _ if !node_may_fail(expr) => true,
            (Expr::Cast(cast), _) => self.converts(&cast.expr, cast.field.data_type()),
            (Expr::ScalarFunction(call), FunctionId::Cast(to)) => {
                call.args.iter().all(|value| self.converts(value, to))
            }
            (_, FunctionId::Arithmetic(_)) => expr
                .get_type(self)
                .is_ok_and(|to| to == DataType::Float64 || fits(self.greatest_result(expr), &to)),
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
        use FunctionId::{Arithmetic, Cast};
        use Operator::{Minus, Multiply, Plus};
        let is_number = |it: &Expr| it.get_type(self).is_ok_and(|it| it.is_numeric());
        match expr {
            Expr::Cast(cast) if is_number(&cast.expr) => self.magnitude(&cast.expr) + 1.0,
            Expr::ScalarFunction(call) => match (FunctionId::of(expr), &call.args[..]) {
                (Arithmetic(Plus | Minus), [a, b]) => self.magnitude(a) + self.magnitude(b),
                (Arithmetic(Multiply), [a, b]) => self.magnitude(a) * self.magnitude(b),
                (Cast(_), [value]) if is_number(value) => self.magnitude(value) + 1.0,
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
