//! Columns as DuckDB describes them.

use datafusion::arrow::datatypes::{DataType, Fields, TimeUnit};
use itertools::Itertools;

/// A column of a table or query.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ColumnInfo {
    /// Its name, in its original case.
    pub name: String,
    /// Its type in Arrow.
    pub data_type: DataType,
    /// Its type as DuckDB names it, such as `VARCHAR` or `DECIMAL(18,3)`.
    pub sql_type: String,
}

impl ColumnInfo {
    pub(crate) fn of(fields: &Fields) -> Vec<Self> {
        let columns = fields.iter().map(|field| Self {
            name: field.name().clone(),
            data_type: field.data_type().clone(),
            sql_type: sql_type(field.data_type()),
        });
        columns.collect()
    }
}

/// DuckDB's name for a type.
pub(crate) fn sql_type(data_type: &DataType) -> String {
    use DataType::*;
    let name = match data_type {
        Boolean => "BOOLEAN",
        Int8 => "TINYINT",
        Int16 => "SMALLINT",
        // A column of bare NULLs is stored so.
        Int32 | Null => "INTEGER",
        Int64 => "BIGINT",
        UInt8 => "UTINYINT",
        UInt16 => "USMALLINT",
        UInt32 => "UINTEGER",
        UInt64 => "UBIGINT",
        Float16 | Float32 => "FLOAT",
        Float64 => "DOUBLE",
        Utf8 | Utf8View => "VARCHAR",
        LargeUtf8 => "JSON",
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "BLOB",
        Date32 | Date64 => "DATE",
        Time32(_) | Time64(_) => "TIME",
        Duration(_) | Interval(_) => "INTERVAL",
        Timestamp(_, Some(_)) => "TIMESTAMP WITH TIME ZONE",
        Timestamp(TimeUnit::Second, None) => "TIMESTAMP_S",
        Timestamp(TimeUnit::Millisecond, None) => "TIMESTAMP_MS",
        Timestamp(TimeUnit::Microsecond, None) => "TIMESTAMP",
        Timestamp(TimeUnit::Nanosecond, None) => "TIMESTAMP_NS",
        Union(..) => "UNION",
        Decimal32(digits, scale)
        | Decimal64(digits, scale)
        | Decimal128(digits, scale)
        | Decimal256(digits, scale) => return format!("DECIMAL({digits},{scale})"),
        List(item)
        | LargeList(item)
        | ListView(item)
        | LargeListView(item)
        | FixedSizeList(item, _) => return format!("{}[]", sql_type(item.data_type())),
        Dictionary(_, values) => return sql_type(values),
        RunEndEncoded(_, values) => return sql_type(values.data_type()),
        Struct(fields) => {
            let members = fields.iter();
            let members =
                members.map(|it| format!("{} {}", word(it.name()), sql_type(it.data_type())));
            return format!("STRUCT({})", members.format(", "));
        }
        Map(entries, _) => match entries.data_type() {
            Struct(pair) => {
                let sides = pair.iter().map(|side| sql_type(side.data_type()));
                return format!("MAP({})", sides.format(", "));
            }
            _ => "MAP",
        },
    };
    name.to_owned()
}

/// A name, in quotes if it needs them.
fn word(name: &str) -> String {
    let is_plain = name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    match is_plain {
        true => name.to_owned(),
        false => crate::sql::quote(name),
    }
}
