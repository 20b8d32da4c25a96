//! The share of rows that a condition keeps, if values are spread evenly and columns are independent.

use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};
use itertools::Itertools;

use super::{ColumnEstimate, Estimate, Evidence, Lookup, MOST_ROWS, value_of};

/// For a condition of which nothing is known.
const UNKNOWN: f64 = 0.25;
/// For an equality or a pattern, on a column of which nothing is known.
const UNKNOWN_MATCH: f64 = 0.1;

impl Estimate {
    /// The rows that pass `predicate`. Each term narrows its column for the next, as the two ends of a range do.
    pub(super) fn filtered(mut self, predicate: &Expr, schema: &DFSchema) -> Self {
        let (share, narrowed) = conjunction(predicate, &|it| self.column(it, schema));
        for (column, value) in narrowed {
            if let Some(position) = schema.maybe_index_of_column(column) {
                self.columns[position] = value;
            }
        }
        let rows = self.rows * share;
        self.with_rows(rows)
    }
}

/// The share of pairs that pass a join's filter.
///
/// What it says of each table alone has been applied to that table already, so it is not taken to cut much.
pub(in crate::exec) fn join_selectivity(predicate: &Expr, lookup: &Lookup<'_>) -> f64 {
    let terms = split_conjunction(predicate).into_iter();
    terms
        .map(|term| test(term, lookup).0.max(UNKNOWN))
        .product()
}

type Narrowed<'a> = (&'a Column, ColumnEstimate);

fn conjunction<'a>(predicate: &'a Expr, lookup: &Lookup<'_>) -> (f64, Vec<Narrowed<'a>>) {
    let (mut share, mut narrowed) = (1.0, Vec::<Narrowed<'a>>::new());
    for term in split_conjunction(predicate) {
        let (kept, column) = test(term, &|column| {
            let known = narrowed.iter().find(|(other, _)| *other == column);
            known.map(|(_, value)| *value).or_else(|| lookup(column))
        });
        share *= kept.clamp(0.0, 1.0);
        if let Some(column) = column {
            narrowed.retain(|(other, _)| *other != column.0);
            narrowed.push(column);
        }
    }
    (share, narrowed)
}

/// Options that all narrow one column exclude each other, and leave it the values of any.
fn disjunction<'a>(predicate: &'a Expr, lookup: &Lookup<'_>) -> (f64, Option<Narrowed<'a>>) {
    let options = split_binary(predicate, Operator::Or).into_iter();
    let options = options.map(|it| conjunction(it, lookup)).collect_vec();
    let shares = options.iter().map(|(share, _)| share);
    let in_all = |(column, _): &Narrowed<'a>| {
        let own =
            |it: &[Narrowed<'a>]| Some(it.iter().find(|(other, _)| other == column)?.1.domain);
        let domain: f64 = options.iter().map(|(_, it)| own(it)).sum::<Option<_>>()?;
        let whole = lookup(column).filter(|whole| domain < whole.domain)?;
        Some((*column, whole.with_domain(domain)))
    };
    match options
        .first()
        .and_then(|(_, it)| it.iter().find_map(in_all))
    {
        Some(column) => (shares.sum::<f64>().min(1.0), Some(column)),
        None => (1.0 - shares.map(|share| 1.0 - share).product::<f64>(), None),
    }
}

/// The share of rows that pass `term`, and what is left of the column that it tests.
#[recursive::recursive]
fn test<'a>(term: &'a Expr, lookup: &Lookup<'_>) -> (f64, Option<Narrowed<'a>>) {
    let value = |expr| value_of(expr, MOST_ROWS, lookup);
    let whole = |expr| conjunction(expr, lookup).0;
    let of = |expr, (share, value)| (share, column_of(expr).map(|column| (column, value)));
    let share = match term {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match (op, op.swap()) {
            (Operator::Or, _) => return disjunction(term, lookup),
            _ if !right.any_column_refs() => return of(left, compare(value(left), *op, right)),
            (_, Some(op)) if !left.any_column_refs() => {
                return of(right, compare(value(right), op, left));
            }
            (Operator::Eq, _) => one_value(&value(left)).min(one_value(&value(right))),
            (Operator::NotEq | Operator::IsDistinctFrom, _) => 0.9,
            _ => 0.4,
        },
        Expr::InList(list) => {
            let (share, rest) = among(value(&list.expr), list.list.len() as f64);
            match list.negated {
                true => (1.0 - share).max(UNKNOWN_MATCH),
                false => return of(&list.expr, (share, rest)),
            }
        }
        Expr::Like(like) | Expr::SimilarTo(like) if like.negated => 1.0 - UNKNOWN_MATCH,
        Expr::Like(_) | Expr::SimilarTo(_) => UNKNOWN_MATCH,
        Expr::IsNull(tested) => value(tested).null_share.max(0.001),
        Expr::IsNotNull(tested) => 1.0 - value(tested).null_share,
        Expr::IsTrue(inner) | Expr::IsNotFalse(inner) => whole(inner),
        Expr::Not(inner) | Expr::IsFalse(inner) | Expr::IsNotTrue(inner) => {
            (1.0 - whole(inner)).max(UNKNOWN_MATCH)
        }
        Expr::Column(_) => 0.5,
        _ => UNKNOWN,
    };
    (share, None)
}

fn column_of(expr: &Expr) -> Option<&Column> {
    match expr {
        Expr::Cast(cast) if cast.field.data_type().is_integer() => cast.expr.try_as_col(),
        other => other.try_as_col(),
    }
}

/// The share of rows that have some given value.
fn one_value(column: &ColumnEstimate) -> f64 {
    match column.evidence {
        Evidence::None => UNKNOWN_MATCH,
        Evidence::UpperBound => 1.0 / column.domain.sqrt(),
        Evidence::Counted => (1.0 - column.null_share) / column.domain,
    }
}

fn among(column: ColumnEstimate, values: f64) -> (f64, ColumnEstimate) {
    let share = match column.evidence {
        Evidence::None => (values * UNKNOWN_MATCH).min(0.5),
        _ => (values * one_value(&column)).min(1.0),
    };
    let rest = ColumnEstimate {
        null_share: 0.0,
        ..column.with_domain(column.domain.min(values))
    };
    (share, rest)
}

fn compare(column: ColumnEstimate, op: Operator, constant: &Expr) -> (f64, ColumnEstimate) {
    use Operator::*;
    let range = column.range.zip(constant.as_literal().and_then(number));
    let step = f64::from(column.is_discrete);
    let ((low, high), (from, to)) = match (op, range) {
        (Eq | IsNotDistinctFrom, _) => return among(column, 1.0),
        (NotEq | IsDistinctFrom, _) => {
            return ((1.0 - one_value(&column)).max(UNKNOWN_MATCH), column);
        }
        (Lt, Some((all, bound))) => (all, (all.0, bound - step)),
        (LtEq, Some((all, bound))) => (all, (all.0, bound)),
        (Gt, Some((all, bound))) => (all, (bound + step, all.1)),
        (GtEq, Some((all, bound))) => (all, (bound, all.1)),
        _ => return (UNKNOWN, column),
    };
    let (from, to) = (from.max(low), to.min(high));
    let share = match high - low + step {
        _ if from > to => 0.0,
        width if width > 0.0 => (to - from + step) / width,
        _ => 1.0,
    };
    // The range comes from a sample, so some rows may lie outside it.
    let share = share.max(1.0 / column.domain);
    let rest = ColumnEstimate {
        domain: (column.domain * share).max(1.0),
        range: Some((from.min(to), to)),
        null_share: 0.0,
        ..column
    };
    (share * (1.0 - column.null_share), rest)
}

/// A little more than the absolute value of a number or a date, rounded up.
pub(in crate::exec) fn magnitude_of(value: &ScalarValue) -> Option<f64> {
    Some((number(value)?.abs() * 1.000_001).ceil())
}

/// A value's place on the number line, in the unit of its type.
pub(super) fn number(value: &ScalarValue) -> Option<f64> {
    use ScalarValue::*;
    Some(match value {
        Int8(it) => f64::from((*it)?),
        Int16(it) => f64::from((*it)?),
        Int32(it) | Date32(it) => f64::from((*it)?),
        UInt8(it) => f64::from((*it)?),
        UInt16(it) => f64::from((*it)?),
        UInt32(it) => f64::from((*it)?),
        UInt64(it) => (*it)? as f64,
        Int64(it)
        | TimestampSecond(it, _)
        | TimestampMillisecond(it, _)
        | TimestampMicrosecond(it, _)
        | TimestampNanosecond(it, _) => (*it)? as f64,
        Decimal128(it, _, scale) => (*it)? as f64 / 10_f64.powi(i32::from(*scale)),
        _ => return None,
    })
}
