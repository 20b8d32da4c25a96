//! The SQL name of an Arrow type.

use datafusion::arrow::datatypes::{DataType, FieldRef, TimeUnit};
use itertools::Itertools;

use super::{entry, item};
use crate::sql::functions::record;
use crate::sql::quote;

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Value,
    Column,
    Short,
}

/// As `typeof` names the type of a value.
pub(in crate::sql) fn name(data_type: &DataType) -> String {
    styled(data_type, Style::Value)
}

/// As `describe` names the type of a column, which is the type that it is stored as.
pub(crate) fn sql_type(data_type: &DataType) -> String {
    styled(data_type, Style::Column)
}

/// As users write it, in lower case. Tables store these for their source files, so they must not change.
pub(crate) fn type_name(data_type: &DataType) -> String {
    styled(data_type, Style::Short)
}

fn styled(data_type: &DataType, style: Style) -> String {
    use DataType::*;
    use Style::*;
    let name = |inner: &DataType| styled(inner, style);
    let cased = |word: &str| match style {
        Short => word.to_lowercase(),
        _ => word.to_owned(),
    };
    let member = |field: &FieldRef| {
        let label = field.name();
        let is_plain = label.starts_with(|c: char| !c.is_ascii_digit())
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        match is_plain || style == Short {
            true => format!("{label} {}", name(field.data_type())),
            false => format!("{} {}", quote(label), name(field.data_type())),
        }
    };
    cased(match (data_type, style) {
        (Null, Value) => "\"NULL\"",
        (Decimal128(38, 0), Value) => "HUGEINT",
        (Struct(fields), Value) if record::is_unnamed(fields) => {
            let mut types = fields.iter().map(|field| name(field.data_type()));
            return format!("TUPLE({})", types.join(", "));
        }
        (Null, Column) => "INTEGER",
        (Union(..), Column) => "UNION",
        (RunEndEncoded(_, values), Column) => return name(values.data_type()),
        (LargeUtf8, Short) => "VARCHAR",
        (Timestamp(_, Some(_)), Short) => "TIMESTAMPTZ",
        (Timestamp(TimeUnit::Second | TimeUnit::Millisecond, _), Short) => "TIMESTAMP",
        (Map(entries, _), Short) => return name(entries.data_type()).replacen("struct", "map", 1),
        (UInt8 | UInt16 | UInt32 | UInt64 | Float16 | FixedSizeBinary(_), Short)
        | (Dictionary(..) | FixedSizeList(..), Short) => return cased(&data_type.to_string()),

        (Boolean, _) => "BOOLEAN",
        (Int8, _) => "TINYINT",
        (Int16, _) => "SMALLINT",
        (Int32, _) => "INTEGER",
        (Int64, _) => "BIGINT",
        (UInt8, _) => "UTINYINT",
        (UInt16, _) => "USMALLINT",
        (UInt32, _) => "UINTEGER",
        (UInt64, _) => "UBIGINT",
        (Float16 | Float32, _) => "FLOAT",
        (Float64, _) => "DOUBLE",
        (Utf8 | Utf8View, _) => "VARCHAR",
        (LargeUtf8, _) => "JSON",
        (Binary | LargeBinary | BinaryView | FixedSizeBinary(_), _) => "BLOB",
        (Date32 | Date64, _) => "DATE",
        (Time32(_) | Time64(_), _) => "TIME",
        (Timestamp(_, Some(_)), _) => "TIMESTAMP WITH TIME ZONE",
        (Timestamp(TimeUnit::Second, _), _) => "TIMESTAMP_S",
        (Timestamp(TimeUnit::Millisecond, _), _) => "TIMESTAMP_MS",
        (Timestamp(TimeUnit::Microsecond, _), _) => "TIMESTAMP",
        (Timestamp(TimeUnit::Nanosecond, _), _) => "TIMESTAMP_NS",
        (Interval(_) | Duration(_), _) => "INTERVAL",
        (Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s), _) => {
            return cased(&format!("DECIMAL({p},{s})"));
        }
        (Dictionary(_, values), _) => return name(values),
        (Struct(fields), _) => {
            let members = fields.iter().map(member).join(", ");
            return format!("{}({members})", cased("STRUCT"));
        }
        _ if let Some(item) = item(data_type) => return format!("{}[]", name(item)),
        _ if let Some([key, value]) = entry(data_type) => {
            return format!("MAP({}, {})", name(key), name(value));
        }
        _ => return cased(&data_type.to_string()),
    })
}
