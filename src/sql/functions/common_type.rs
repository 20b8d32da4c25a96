//! The type in which values of several types meet, where DuckDB's choice is not DataFusion's.

use datafusion::arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::binary::binary_numeric_coercion;

use super::Typed;
use super::cast::convert;
use crate::sql::types::{self, is_instant, is_zoned};

/// The common type of numbers, or of dates and timestamps. `None` leaves the choice to DataFusion.
///
/// DataFusion would make a decimal of a double, and nanoseconds, which end in 2262, of a date.
pub(in crate::sql) fn common_type(values: &[Typed]) -> Option<DataType> {
    let known = || values.iter().filter(|value| !value.data_type.is_null());
    let types = || known().map(Typed::value_type);
    if types().any(|found| matches!(found, DataType::Timestamp(..))) {
        let fits = types().all(|found| is_instant(found) || found.is_string());
        return fits.then(|| timestamp(types()));
    }
    if types().any(is_instant) {
        return types()
            .all(|found| is_instant(found) || found.is_string())
            .then_some(DataType::Date32);
    }
    if !types().all(DataType::is_numeric) {
        return None;
    }
    if let Some(float) = types().filter(|found| found.is_floating()).max() {
        return Some(float.clone());
    }
    // An integer literal takes the type of the other integers if it fits.
    let columns = known().filter(|value| integer_literal(value).is_none());
    if let Some(to) = widest(columns.map(Typed::value_type)).filter(DataType::is_integer)
        && known()
            .filter_map(integer_literal)
            .all(|literal| literal.cast_to(&to).is_ok())
    {
        return Some(to);
    }
    widest(types())
}

/// The values, cast to their common type if they have one.
pub(super) fn unify(values: Vec<Typed>) -> Vec<Expr> {
    let to = common_type(&values);
    values
        .into_iter()
        .map(|value| match &to {
            Some(to) => convert(value, to),
            None => value.expr,
        })
        .collect()
}

fn integer_literal(value: &Typed) -> Option<&ScalarValue> {
    value
        .expr
        .as_literal()
        .filter(|literal| matches!(literal, ScalarValue::Int32(Some(_))))
}

fn widest<'a>(mut types: impl Iterator<Item = &'a DataType>) -> Option<DataType> {
    let first = types.next()?.clone();
    types.try_fold(first, |widest, next| binary_numeric_coercion(&widest, next))
}

/// The timestamp type that cuts none of `types`.
pub(super) fn timestamp<'a>(types: impl IntoIterator<Item = &'a DataType>) -> DataType {
    let (mut unit, mut zoned) = (TimeUnit::Microsecond, false);
    for found in types {
        zoned |= is_zoned(found);
        if let DataType::Timestamp(TimeUnit::Nanosecond, _) = found {
            unit = TimeUnit::Nanosecond;
        }
    }
    types::timestamp(unit, zoned)
}

/// The decimal type that `number` has in arithmetic whose operands meet in `common`.
pub(super) fn decimal(number: &DataType, common: &DataType) -> DataType {
    use DataType::*;
    let (precision, scale) = match *number {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => (p, s),
        _ => (1, 0),
    };
    match common {
        Decimal256(..) => Decimal256(precision, scale),
        _ => Decimal128(precision, scale),
    }
}
