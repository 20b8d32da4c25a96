//! The common supertype of several values, by DuckDB's rules.

use datafusion::arrow::datatypes::{Field, Fields, TimeUnit};

use super::prelude::*;
use super::record;
use crate::sql::types::JSON;

/// Where the values are combined, which decides how text mixes with other types.
#[derive(Clone, Copy, PartialEq)]
enum Context {
    /// The results of a `CASE` and the like: only a text literal adapts.
    Results,
    /// `<` and `BETWEEN`: text is also read as a date or timestamp.
    Ordering,
    /// `=` and `IN`: text is read as any type.
    Equality,
    /// Set operations: anything beside text becomes text.
    Union,
}

/// The type of a result that may be any of `values`, if DuckDB finds one without a cast.
pub(in crate::sql) fn common_type(values: &[Typed]) -> Option<DataType> {
    meet(values, Context::Results)
}

/// [`common_type`], or an error that names `usage`.
pub(in crate::sql) fn required(values: &[Typed], usage: &str) -> Result<DataType> {
    require(values, Context::Results, usage)
}

pub(in crate::sql) fn for_equality(values: &[Typed]) -> Result<DataType> {
    require(values, Context::Equality, "a comparison")
}

pub(in crate::sql) fn for_ordering(values: &[Typed]) -> Result<DataType> {
    require(values, Context::Ordering, "a comparison")
}

pub(in crate::sql) fn for_union(values: &[Typed]) -> Result<DataType> {
    require(values, Context::Union, "a set operation")
}

/// The values, cast to their common type.
pub(in crate::sql) fn unified(values: Vec<Typed>, usage: &str) -> Result<Vec<Expr>> {
    let to = required(&values, usage)?;
    Ok(values.into_iter().map(|x| convert(x, &to)).collect())
}

fn require(values: &[Typed], context: Context, usage: &str) -> Result<DataType> {
    meet(values, context).ok_or_else(|| {
        let known = values.iter().filter(|value| !value.data_type.is_null());
        let mut names = known.map(|value| types::name(&value.data_type)).unique();
        plan_datafusion_err!("cannot mix {} in {usage}; add a cast", names.join(" and "))
    })
}

fn meet(values: &[Typed], context: Context) -> Option<DataType> {
    let adapts = context != Context::Union;
    let (texts, firm): (Vec<&Typed>, Vec<&Typed>) = values
        .iter()
        .partition(|value| adapts && value.text_literal().is_some());
    let widest = |values: &[&Typed]| {
        let mut types = values.iter().map(|value| value.value_type());
        types.try_fold(DataType::Null, |so_far, next| pair(&so_far, next, context))
    };
    // An integer literal takes the type of the other integers if it fits.
    let (integers, others): (Vec<&Typed>, Vec<&Typed>) = firm
        .iter()
        .copied()
        .partition(|value| adapts && integer_literal(value).is_some());
    if let Some(to) = widest(&others).filter(DataType::is_integer)
        && integers
            .iter()
            .filter_map(|value| integer_literal(value))
            .all(|literal| literal.cast_to(&to).is_ok())
    {
        return Some(to);
    }
    match widest(&firm)? {
        DataType::Null if !texts.is_empty() => Some(TEXT),
        found => Some(found),
    }
}

fn integer_literal(value: &Typed) -> Option<&ScalarValue> {
    use ScalarValue::{Int32, Int64};
    let literal = value.expr.as_literal();
    literal.filter(|literal| matches!(literal, Int32(Some(_)) | Int64(Some(_))))
}

fn pair(a: &DataType, b: &DataType, context: Context) -> Option<DataType> {
    use DataType::*;
    let both = |test: fn(&DataType) -> bool| test(a) && test(b);
    let compares = matches!(context, Context::Equality | Context::Ordering);
    Some(match (a, b) {
        (Null, Null) => Null,
        (Null, other) | (other, Null) => pair(other, other, context)?,
        (Date32 | Date64, Date32 | Date64) => Date32,
        _ if both(is_instant) => timestamp([a, b]),
        _ if both(is_interval) => INTERVAL,
        _ if a == b => a.clone(),
        (LargeUtf8, other) | (other, LargeUtf8) if compares && !other.is_string() => other.clone(),
        (LargeUtf8, _) | (_, LargeUtf8) => JSON,
        (Utf8 | Utf8View, other) | (other, Utf8 | Utf8View) => match context {
            _ if other.is_string() => TEXT,
            Context::Union => TEXT,
            Context::Equality => pair(other, other, context)?,
            Context::Ordering if is_instant(other) => pair(other, other, context)?,
            _ => return None,
        },
        (Boolean, other) | (other, Boolean) => {
            let forced =
                matches!(context, Context::Equality | Context::Union) && other.is_numeric();
            (is_whole(other) || forced).then(|| other.clone())?
        }
        _ if both(DataType::is_numeric) => number(a, b, compares),
        _ if both(is_time) => TIME,
        _ if both(DataType::is_binary) => Binary,
        (Struct(a), Struct(b)) => Struct(members(a, b, context)?),
        (Map(..), Map(..)) => {
            let ([key, value], [other_key, other_value]) = (types::entry(a)?, types::entry(b)?);
            record::map_type(
                &pair(key, other_key, context)?,
                &pair(value, other_value, context)?,
            )
        }
        _ => DataType::new_list(pair(types::item(a)?, types::item(b)?, context)?, true),
    })
}

/// Where 38 digits cannot hold both decimals, a comparison keeps the fraction and a result the rest.
fn number(a: &DataType, b: &DataType, compares: bool) -> DataType {
    use DataType::*;
    if [a, b].contains(&&Float64) {
        return Float64;
    }
    if a.is_floating() || b.is_floating() {
        return Float32;
    }
    if a.is_integer() && b.is_integer() {
        let unsigned = a.is_unsigned_integer() && b.is_unsigned_integer();
        let bytes = |found: &DataType| {
            let doubled = found.is_unsigned_integer() && !unsigned;
            found.primitive_width().unwrap_or(8) << usize::from(doubled)
        };
        return match (bytes(a).max(bytes(b)), unsigned) {
            (1, false) => Int8,
            (2, false) => Int16,
            (4, false) => Int32,
            (8, false) => Int64,
            (1, true) => UInt8,
            (2, true) => UInt16,
            (4, true) => UInt32,
            (8, true) => UInt64,
            _ => HUGEINT,
        };
    }
    let ((p1, s1), (p2, s2)) = (types::digits(a), types::digits(b));
    let whole = (p1 as i8 - s1).max(p2 as i8 - s2);
    let scale = match s1.max(s2) {
        scale if compares || is_whole(a) || is_whole(b) => scale,
        scale => scale.min(38 - whole),
    };
    Decimal128((whole + scale).min(38) as u8, scale)
}

/// The fields of both structs, matched by name, or by position if one has no names.
fn members(a: &Fields, b: &Fields, context: Context) -> Option<Fields> {
    let mut merged: Vec<Field> = Vec::new();
    if record::is_unnamed(a) || record::is_unnamed(b) {
        let (named, other) = if record::is_unnamed(a) {
            (b, a)
        } else {
            (a, b)
        };
        for (field, other) in named.iter().zip(other.iter()) {
            let to = pair(field.data_type(), other.data_type(), context)?;
            merged.push(Field::new(field.name(), to, true));
        }
        return (a.len() == b.len()).then(|| merged.into());
    }
    for field in a.iter().chain(b.iter()) {
        let same = |known: &Field| known.name().eq_ignore_ascii_case(field.name());
        match merged.iter().position(same) {
            Some(at) => {
                let to = pair(merged[at].data_type(), field.data_type(), context)?;
                merged[at].set_data_type(to);
            }
            None => merged.push(Field::new(field.name(), field.data_type().clone(), true)),
        }
    }
    Some(merged.into())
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
