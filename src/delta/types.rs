//! The column types that a table can store. A type that Delta lacks is widened, as `UInt8` is to `Int16`.

use std::sync::Arc;

use datafusion::arrow::datatypes::{
    DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit,
};
use itertools::Itertools;

use crate::error::{Error, Result};
use crate::sql::type_name;

/// Finds a field as SQL does: by its exact name, or else ignoring case.
pub(crate) fn find_field<'a>(fields: &'a Fields, name: &str) -> Option<(usize, &'a FieldRef)> {
    fields.find(name).or_else(|| {
        let folded = name.to_lowercase();
        fields
            .iter()
            .enumerate()
            .find(|(_, field)| field.name().to_lowercase() == folded)
    })
}

/// The schema of a table that stores rows of `schema`. Every column can hold NULL.
pub(crate) fn stored_schema(schema: &Schema) -> Result<SchemaRef> {
    if schema.fields().is_empty() {
        return Err(Error::Config("the model selects no columns".into()));
    }
    let fields = stored_fields(schema.fields(), |field| {
        stored_type(field.name(), field.data_type())
    })?;
    Ok(Arc::new(Schema::new(fields)))
}

/// The type of a stored column that holds values of `data_type`.
pub(crate) fn stored_type(column: &str, data_type: &DataType) -> Result<DataType> {
    Ok(match stored(column, data_type)? {
        // String views make scans and filters cheaper. Nested strings stay `Utf8`, since few nested functions take
        // views.
        DataType::Utf8 => DataType::Utf8View,
        other => other,
    })
}

/// Fails if two fields have the same name, ignoring case.
pub(crate) fn check_distinct_names(fields: &Fields) -> Result<()> {
    if let Some(twice) = fields
        .iter()
        .duplicates_by(|field| field.name().to_lowercase())
        .next()
    {
        let cause = "appears twice (names ignore case); give one of them another name".into();
        return Err(Error::Column {
            column: twice.name().clone(),
            cause,
        });
    }
    Ok(())
}

fn stored_fields(fields: &Fields, store: impl Fn(&Field) -> Result<DataType>) -> Result<Fields> {
    check_distinct_names(fields)?;
    fields
        .iter()
        .map(|field| Ok(Field::new(field.name(), store(field)?, true)))
        .collect()
}

fn stored(column: &str, data_type: &DataType) -> Result<DataType> {
    use DataType::*;
    let refuse = |way_out: &str| Error::Column {
        column: column.into(),
        cause: format!(
            "has the type {}, which a Delta table cannot store; {way_out}",
            type_name(data_type)
        ),
    };
    Ok(match data_type {
        Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 | Date32 => data_type.clone(),
        UInt8 => Int16,
        // A bare NULL is an INTEGER, as in DuckDB.
        UInt16 | Null => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Float16 => Float32,
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => {
            let digits = i16::from(*digits) - i16::from(*scale).min(0);
            Decimal128(digits.min(38) as u8, (*scale).clamp(0, 38))
        }
        Utf8 | Utf8View => Utf8,
        // JSON, which the log marks as such.
        LargeUtf8 => LargeUtf8,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Date64 => Date32,
        Timestamp(_, zone) => Timestamp(TimeUnit::Microsecond, zone.as_ref().map(|_| "UTC".into())),
        Dictionary(_, values) => stored(column, values)?,
        RunEndEncoded(_, values) => stored(column, values.data_type())?,
        List(item)
        | LargeList(item)
        | FixedSizeList(item, _)
        | ListView(item)
        | LargeListView(item) => List(Arc::new(Field::new(
            "element",
            stored(column, item.data_type())?,
            true,
        ))),
        Struct(fields) if !fields.is_empty() => Struct(stored_fields(fields, |field| {
            stored(&format!("{column}.{}", field.name()), field.data_type())
        })?),
        Map(entries, _) => match entries.data_type() {
            Struct(pair) if pair.len() == 2 => {
                let key = Field::new("key", stored(column, pair[0].data_type())?, false);
                let value = Field::new("value", stored(column, pair[1].data_type())?, true);
                Map(
                    Arc::new(Field::new_struct("key_value", vec![key, value], false)),
                    false,
                )
            }
            _ => return Err(refuse("select its keys and values as lists")),
        },
        Struct(_) | Union(..) => return Err(refuse("select its members as columns")),
        Duration(_) | Interval(_) => {
            let column = crate::sql::spell(column);
            let ways =
                format!("select epoch({column}) for its seconds, or cast({column} as varchar)");
            return Err(refuse(&ways));
        }
        Time32(_) | Time64(_) => {
            let column = crate::sql::spell(column);
            return Err(refuse(&format!("select cast({column} as varchar) instead")));
        }
    })
}
