//! The terms of a filter with their constant parts computed, and the bounds that they set.

use chrono::{DateTime, TimeDelta, Utc};
use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::logical_expr::simplify::SimplifyContext;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Filter, Operator};
use datafusion::optimizer::simplify_expressions::ExprSimplifier;

use super::lineage::{Origin, replace_columns};
use crate::sql::FunctionId;

/// A time with no zone may be a local one, and clocks are up to 14 hours ahead of UTC.
const AHEAD: TimeDelta = TimeDelta::hours(15);

/// One term of a `where`.
pub(crate) struct Term {
    pub written: Expr,
    /// With its constant parts computed.
    pub expr: Expr,
    pub origin: Origin,
    /// That of each side, if it is a comparison.
    sides: Vec<Origin>,
}

/// A condition that passes the rows above some value, such as `loaded_at > '2024-03-09'`.
#[derive(Clone)]
pub(crate) struct LowerBound {
    /// What is compared.
    pub subject: Expr,
    pub origin: Origin,
    pub value: ScalarValue,
    /// Whether `value` itself passes.
    pub is_inclusive: bool,
}

impl Term {
    pub fn all_of(filter: &Filter, now: DateTime<Utc>) -> Vec<Self> {
        let (schema, columns) = (filter.input.schema(), Origin::of_columns(&filter.input));
        let term = |term: &Expr| {
            let inlined = replace_columns(term, |column| {
                columns[schema.maybe_index_of_column(column)?]
                    .constant
                    .clone()
            });
            // Only the constant parts, since a comparison with NULL would vanish whole.
            let known = inlined.clone().transform_down(|part| {
                Ok(match part.any_column_refs() {
                    true => Transformed::no(part),
                    false => Transformed::new(computed(part, now)?, true, TreeNodeRecursion::Jump),
                })
            });
            let expr = known.map_or(inlined, |it| it.data);
            let sides = match &expr {
                Expr::BinaryExpr(sides) => [&sides.left, &sides.right]
                    .map(|side| Origin::of(without_widening(side), schema, &columns))
                    .into(),
                _ => Vec::new(),
            };
            Self {
                written: term.clone(),
                origin: Origin::of(term, schema, &columns),
                expr,
                sides,
            }
        };
        let terms = split_conjunction(&filter.predicate);
        terms.into_iter().map(term).collect()
    }

    pub fn lower_bound(&self) -> Option<LowerBound> {
        let Expr::BinaryExpr(BinaryExpr { left, op, right }) = &self.expr else {
            return None;
        };
        let (subject, origin, op, bound) = match (left.as_literal(), right.as_literal()) {
            (None, Some(bound)) => (left, &self.sides[0], *op, bound),
            (Some(bound), None) => (right, &self.sides[1], op.swap()?, bound),
            _ => return None,
        };
        matches!(op, Operator::Gt | Operator::GtEq).then(|| LowerBound {
            subject: (**subject).clone(),
            origin: origin.clone(),
            value: bound.clone(),
            is_inclusive: op == Operator::GtEq,
        })
    }
}

/// `constant`, which uses no column, as a literal if it can be computed.
pub(crate) fn computed(constant: Expr, now: DateTime<Utc>) -> Result<Expr> {
    let context = SimplifyContext::builder().with_query_execution_start_time(Some(now));
    ExprSimplifier::new(context.build()).simplify(constant)
}

/// A date that is compared with a timestamp is still that date, and likewise an integer.
fn without_widening(side: &Expr) -> &Expr {
    match side {
        Expr::Cast(cast) => &cast.expr,
        Expr::ScalarFunction(call)
            if matches!(
                FunctionId::of(side),
                FunctionId::Cast(DataType::Timestamp(..))
            ) =>
        {
            &call.args[0]
        }
        other => other,
    }
}

/// Whether `value` is a date or timestamp, or the text of one, that no clock shows yet.
pub(crate) fn lies_in_future(value: &ScalarValue, now: DateTime<Utc>) -> bool {
    let latest = ScalarValue::TimestampMicrosecond(Some((now + AHEAD).timestamp_micros()), None);
    match value.data_type() {
        own @ (DataType::Date32 | DataType::Timestamp(..)) => {
            latest.cast_to(&own).is_ok_and(|latest| *value > latest)
        }
        own if own.is_string() => (value
            .cast_to(&DataType::Timestamp(TimeUnit::Microsecond, None)))
        .is_ok_and(|value| value > latest),
        _ => false,
    }
}
