//! Lossless casts, for writing rows into a table's column types.
//!
//! A value that was rounded or truncated on write would differ from its source for ever, and would pass a filter such
//! as `ts > max(ts)` again on every run.

use std::sync::Arc;

use datafusion::arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, ListArray, MapArray, RecordBatch, RecordBatchOptions,
    StructArray, make_array, new_null_array,
};
use datafusion::arrow::compute::kernels::cmp::distinct;
use datafusion::arrow::compute::{cast, nullif};
use datafusion::arrow::datatypes::{DataType, Field, Fields, Float64Type, SchemaRef, TimeUnit};
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

use super::{find_field, type_name};
use crate::error::{Error, Result};
use crate::sql;

/// One value, for a message.
pub(crate) fn show_value(values: &dyn Array, row: usize) -> String {
    let options = FormatOptions::new().with_null("NULL");
    let text = sql::printable(&values.slice(row, 1))
        .ok()
        .and_then(|value| {
            let formatter = ArrayFormatter::try_new(&value, &options).ok()?;
            Some(formatter.value(0).to_string())
        });
    let text: String = text.unwrap_or_default().chars().take(200).collect();
    if values.data_type().is_string() && values.is_valid(row) {
        format!("'{text}'")
    } else {
        text
    }
}

/// Casts the leading columns of `batch` to the types of `schema`, with [`cast_exact`].
pub(crate) fn cast_batch(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = schema.fields().iter().zip(batch.columns());
    let columns =
        columns.map(|(field, values)| cast_exact(field.name(), values, field.data_type()));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        columns.collect::<Result<_>>()?,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )?)
}

/// Casts `values` to `to`, or names the first value that would change.
///
/// Struct fields are matched by name: those that `to` lacks are left out, and those that `values`
/// lacks are NULL.
pub(crate) fn cast_exact(column: &str, values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    if values.data_type() == to {
        return Ok(values.clone());
    }
    if values.logical_null_count() == values.len() {
        return Ok(new_null_array(to, values.len()));
    }
    match (values.data_type(), to) {
        (Dictionary(_, inner), _) => cast_exact(column, &cast(values, inner)?, to),
        (RunEndEncoded(_, inner), _) => cast_exact(column, &cast(values, inner.data_type())?, to),
        (Struct(_), Struct(fields)) => {
            Ok(Arc::new(cast_struct(column, values.as_struct(), fields)?))
        }
        (
            LargeList(item) | FixedSizeList(item, _) | ListView(item) | LargeListView(item),
            List(_),
        ) => cast_exact(column, &cast(values, &List(item.clone()))?, to),
        (List(_), List(item)) => {
            let list = values.as_list::<i32>();
            let items = cast_exact(column, list.values(), item.data_type())?;
            Ok(Arc::new(ListArray::try_new(
                item.clone(),
                list.offsets().clone(),
                items,
                list.nulls().cloned(),
            )?))
        }
        (Map(..), Map(entries, _)) => cast_map(column, values.as_map(), entries),
        _ => cast_scalars(column, values, to),
    }
}

fn cast_struct(column: &str, values: &StructArray, fields: &Fields) -> Result<StructArray> {
    let member = |field: &Arc<Field>| match find_field(values.fields(), field.name()) {
        Some((index, _)) => {
            // The fields of a NULL struct hold arbitrary values, which must not fail the cast.
            let member = values.column(index);
            let member = match values.nulls() {
                Some(nulls)
                    if member.data_type() != field.data_type() && !member.data_type().is_null() =>
                {
                    nullif(member, &BooleanArray::new(!nulls.inner(), None))?
                }
                _ => member.clone(),
            };
            cast_exact(
                &format!("{column}.{}", field.name()),
                &member,
                field.data_type(),
            )
        }
        None => Ok(new_null_array(field.data_type(), values.len())),
    };
    let members = fields.iter().map(member).collect::<Result<_>>()?;
    Ok(StructArray::try_new(
        fields.clone(),
        members,
        values.nulls().cloned(),
    )?)
}

fn cast_map(column: &str, map: &MapArray, entries: &Arc<Field>) -> Result<ArrayRef> {
    let DataType::Struct(pair) = entries.data_type() else {
        return Ok(make_array(map.to_data()));
    };
    let halves = map.entries().columns().iter().zip(pair);
    let halves = halves
        .map(|(half, field)| cast_exact(column, half, field.data_type()))
        .collect::<Result<_>>()?;
    let pairs = StructArray::try_new(pair.clone(), halves, None)?;
    Ok(Arc::new(MapArray::try_new(
        entries.clone(),
        map.offsets().clone(),
        pairs,
        map.nulls().cloned(),
        false,
    )?))
}

/// Types within which a cast keeps the meaning. Arrow alone would also turn a number into a date.
#[derive(PartialEq)]
pub(crate) enum Family {
    Number,
    Instant,
    Text,
    Bytes,
    Other,
}

impl Family {
    pub fn of(data_type: &DataType) -> Self {
        use DataType::*;
        match data_type {
            Date32 | Date64 | Timestamp(..) => Self::Instant,
            Utf8 | LargeUtf8 | Utf8View => Self::Text,
            Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Self::Bytes,
            Boolean => Self::Number,
            other if other.is_numeric() => Self::Number,
            _ => Self::Other,
        }
    }
}

fn cast_scalars(column: &str, values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    let values = &in_utc(values)?;
    let from = values.data_type();
    let refuse = |row: usize| Error::Column {
        column: column.into(),
        cause: format!(
            "holds the {} value {}, which {to} cannot hold unchanged. If the value may change, select cast({column} as {to}). \
             If not, change the column's type with RunOptions::full_refresh or on_schema_change='sync_all_columns'. \
             In a snapshot, cast it to a wider type that also holds the stored values, or give it another name",
            type_name(from),
            show_value(values, row),
            to = type_name(to),
            column = crate::sql::spell(column),
        ),
    };
    let first_value = || {
        (0..values.len())
            .find(|&row| values.is_valid(row))
            .unwrap_or(0)
    };
    let families = (Family::of(from), Family::of(to));
    if families.0 == Family::Instant && families.1 == Family::Instant {
        return cast_instants(values, to, refuse);
    }

    let result = match &families {
        (Family::Other, _) | (_, Family::Other) => None,
        (Family::Instant, Family::Text) => {
            let text = sql::to_text(values, &DataType::Utf8View).ok();
            text.and_then(|text| cast(&text, to).ok())
        }
        (a, b) if a == b || [a, b].contains(&&Family::Text) => cast(values, to).ok(),
        _ => None,
    };
    let result = result.ok_or_else(|| refuse(first_value()))?;
    // A safe cast turns what does not fit into NULL.
    if result.null_count() > values.null_count() {
        return Err(refuse(
            (0..values.len())
                .find(|&row| values.is_valid(row) && result.is_null(row))
                .unwrap_or(0),
        ));
    }
    let changed = match families {
        (_, Family::Text) | (Family::Bytes, Family::Bytes) => return Ok(result),
        (Family::Text, _) if !to.is_integer() => parsed_differently(values, &result)?,
        _ => differs(values, &cast(&result, from)?)?,
    };
    let row = changed.values().set_indices().next();
    row.map_or(Ok(result), |row| Err(refuse(row)))
}

/// Casts between dates and timestamps without rounding. It uses SQL's cast, since Arrow's overflows on `infinity`.
fn cast_instants(
    values: &ArrayRef,
    to: &DataType,
    refuse: impl Fn(usize) -> Error,
) -> Result<ArrayRef> {
    let exact = |values: &ArrayRef| {
        let result = sql::convert(values, to).ok()?;
        let back = sql::convert(&result, values.data_type()).ok()?;
        (back.to_data() == values.to_data()).then_some(result)
    };
    exact(values).ok_or_else(|| {
        let changed = (0..values.len()).find(|&row| exact(&values.slice(row, 1)).is_none());
        refuse(changed.unwrap_or(0))
    })
}

/// Sets the time zone to UTC, since Arrow would otherwise apply the zone in a cast to a date.
fn in_utc(values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        DataType::Timestamp(unit, Some(_)) => {
            cast(values, &DataType::Timestamp(*unit, Some("UTC".into())))?
        }
        _ => values.clone(),
    })
}

fn differs(left: &ArrayRef, right: &ArrayRef) -> Result<BooleanArray> {
    if !left.data_type().is_floating() {
        return Ok(distinct(left, right)?);
    }
    // Arrow compares floats bit by bit, which tells -0.0 from 0.0 and one NaN from another.
    let (left, right) = (
        cast(left, &DataType::Float64)?,
        cast(right, &DataType::Float64)?,
    );
    let pairs = left
        .as_primitive::<Float64Type>()
        .iter()
        .zip(right.as_primitive::<Float64Type>());
    let same = |(a, b): (Option<f64>, Option<f64>)| {
        a == b || a.is_some_and(f64::is_nan) && b.is_some_and(f64::is_nan)
    };
    Ok(pairs.map(|pair| Some(!same(pair))).collect())
}

/// Which rows lost precision when parsed. `'1.5'` and `'1.50'` are one value, so compare with a more precise cast.
fn parsed_differently(text: &ArrayRef, parsed: &ArrayRef) -> Result<BooleanArray> {
    let (finer, parsed) = match parsed.data_type() {
        DataType::Boolean | DataType::Binary => return Ok(BooleanArray::from(Vec::<bool>::new())),
        number if number.is_numeric() => {
            (DataType::Decimal256(76, 38), cast(parsed, &DataType::Utf8)?)
        }
        _ => (
            DataType::Timestamp(TimeUnit::Microsecond, None),
            parsed.clone(),
        ),
    };
    // Nanosecond timestamps cover too few years to compare by, so look for extra digits in the text.
    let spelled = cast(text, &DataType::Utf8View)?;
    let past_micros = |row| {
        let fraction = spelled
            .as_string_view()
            .value(row)
            .split_once('.')
            .map_or("", |(_, fraction)| fraction);
        finer.is_temporal()
            && fraction
                .chars()
                .take_while(char::is_ascii_digit)
                .skip(6)
                .any(|digit| digit != '0')
    };
    let (text, parsed) = (cast(text, &finer)?, cast(&parsed, &finer)?);
    let comparable = |row| text.is_valid(row) && parsed.is_valid(row);
    let changed = distinct(&text, &parsed)?;
    Ok((0..text.len())
        .map(|row| Some(comparable(row) && (changed.value(row) || past_micros(row))))
        .collect())
}

#[cfg(test)]
mod tests {
    use datafusion::common::ScalarValue as V;

    use super::*;

    fn attempt(value: V, to: &DataType) -> Option<String> {
        let cast = cast_exact("c", &value.to_array().unwrap(), to).ok()?;
        Some(show_value(&cast, 0))
    }

    #[test]
    fn only_casts_that_keep_the_value_pass() {
        use DataType::*;
        let micros = Timestamp(TimeUnit::Microsecond, None);
        let cases = [
            (V::from(2.0), Int32, Some("2")),
            (V::from(-0.0), Int32, Some("0")),
            (V::from(2.5), Int32, None),
            (V::from(f64::NAN), Int64, None),
            (V::from(f64::NAN), Float32, Some("NaN")),
            (V::from(0.1), Float32, None),
            (V::from(0.1), Decimal128(5, 2), Some("0.10")),
            (V::from(0.125), Decimal128(5, 2), None),
            (V::from(1i64 << 40), Int32, None),
            (V::from((1i64 << 53) + 1), Float64, None),
            (
                V::from(u64::MAX),
                Decimal128(20, 0),
                Some("18446744073709551615"),
            ),
            (V::Decimal128(Some(1234), 6, 3), Decimal128(6, 2), None),
            (
                V::Decimal128(Some(1230), 6, 3),
                Decimal128(6, 2),
                Some("1.23"),
            ),
            (V::from(2), Boolean, None),
            (V::from(19000), Date32, None),
            (V::from(7), Utf8View, Some("'7'")),
            (V::from("7"), Int32, Some("7")),
            (V::from("007"), Int32, None),
            (V::from("oops"), Int32, None),
            (V::from("1.5"), Decimal128(5, 2), Some("1.50")),
            (V::from("1.555"), Decimal128(5, 2), None),
            (V::from("2024-01-02"), Date32, Some("2024-01-02")),
            (V::from("2024-01-02 03:00:00"), Date32, None),
            (V::from("3000-01-01 00:00:00.0000005"), micros.clone(), None),
            (
                V::TimestampNanosecond(Some(5_000), None),
                micros.clone(),
                Some("1970-01-01 00:00:00.000005"),
            ),
            (V::TimestampNanosecond(Some(5_001), None), micros, None),
            (V::TimestampMicrosecond(Some(1), None), Date32, None),
            (V::from("9999-12-31 23:59:59"), Date32, None),
            (
                V::TimestampMicrosecond(Some(500_000), None),
                Utf8View,
                Some("'1970-01-01 00:00:00.5'"),
            ),
            (V::Null, Date32, Some("NULL")),
        ];
        for (value, to, expected) in cases {
            assert_eq!(
                attempt(value.clone(), &to).as_deref(),
                expected,
                "{value:?} as {to}"
            );
        }
    }
}
