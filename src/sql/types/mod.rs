//! DuckDB's types as Arrow types, and their names.

pub(super) mod json;
pub(super) mod leaves;
pub(super) mod name;
pub(super) mod printing;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use datafusion::common::datatype::DataTypeExt;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, DataType as Sql, ExactNumberInfo, TimezoneInfo,
};
use itertools::Itertools;

pub(super) use super::functions::json::JSON;
use super::functions::{record, uuid};
use super::{parse, size};
use crate::sql::errors::unsupported_err;
pub(super) use name::name;

pub(super) const UTC: &str = "UTC";
pub(super) const TEXT: DataType = DataType::Utf8View;
pub(super) const HUGEINT: DataType = DataType::Decimal128(38, 0);
pub(super) const TIME: DataType = DataType::Time64(TimeUnit::Microsecond);
pub(super) const TIMESTAMP: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);
pub(super) const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);

pub(super) fn timestamp(unit: TimeUnit, zoned: bool) -> DataType {
    DataType::Timestamp(unit, zoned.then(|| UTC.into()))
}

pub(super) fn is_zoned(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

/// Whether this is a date or a timestamp.
pub(super) fn is_instant(data_type: &DataType) -> bool {
    matches!(
        data_type,
        DataType::Date32 | DataType::Date64 | DataType::Timestamp(..)
    )
}

/// Whether this is an integer type or HUGEINT.
pub(super) fn is_whole(data_type: &DataType) -> bool {
    data_type.is_integer() || *data_type == HUGEINT
}

pub(super) fn is_time(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Time32(_) | DataType::Time64(_))
}

/// Whether this is an interval, or a duration from a file.
pub(super) fn is_interval(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Interval(_) | DataType::Duration(_))
}

/// The type of the items of any kind of list.
pub(super) fn item(data_type: &DataType) -> Option<&DataType> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | FixedSizeList(item, _) => Some(item.data_type()),
        ListView(item) | LargeListView(item) => Some(item.data_type()),
        _ => None,
    }
}

/// The types of a map's keys and values.
pub(super) fn entry(data_type: &DataType) -> Option<[&DataType; 2]> {
    let DataType::Map(entries, _) = data_type else {
        return None;
    };
    let DataType::Struct(pair) = entries.data_type() else {
        return None;
    };
    pair.iter().map(|part| part.data_type()).collect_array()
}

/// The precision and scale of a decimal, or of the decimal that holds an integer type.
pub(super) fn digits(number: &DataType) -> (u8, i8) {
    use DataType::*;
    match *number {
        Int8 | UInt8 => (3, 0),
        Int16 | UInt16 => (5, 0),
        Int32 | UInt32 => (10, 0),
        Int64 => (19, 0),
        UInt64 => (20, 0),
        Decimal32(p, s) | Decimal64(p, s) | Decimal128(p, s) | Decimal256(p, s) => {
            ((p + s.min(0).unsigned_abs()).min(38), s.clamp(0, 38))
        }
        _ => (1, 0),
    }
}

#[derive(Debug)]
pub(super) struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &Sql) -> Result<Option<FieldRef>> {
        Ok(Some(to_arrow(sql_type)?.into_nullable_field_ref()))
    }
}

pub(super) fn to_arrow(sql_type: &Sql) -> Result<DataType> {
    nested(sql_type, 0)
}

/// Whether a list of a fixed length, such as `INT[3]`, is anywhere in the type.
pub(super) fn has_length(sql_type: &Sql) -> bool {
    match sql_type {
        Sql::Array(ArrayElemTypeDef::SquareBracket(_, Some(_))) => true,
        Sql::Array(
            ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
        ) => has_length(item),
        Sql::Struct(fields, _) => fields.iter().any(|field| has_length(&field.field_type)),
        Sql::Map(key, value) => has_length(key) || has_length(value),
        _ => false,
    }
}

/// For each leaf of the type, depth first, whether it is a UUID.
pub(super) fn uuid_leaves(sql_type: &Sql) -> Vec<bool> {
    match sql_type {
        Sql::Array(
            ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
        ) => uuid_leaves(item),
        Sql::Struct(fields, _) => {
            let types = fields.iter().map(|field| &field.field_type);
            types.flat_map(uuid_leaves).collect()
        }
        Sql::Map(key, value) => [uuid_leaves(key), uuid_leaves(value)].concat(),
        leaf => vec![uuid::is_type_name(&leaf.to_string())],
    }
}

/// `depth` counts the types around this one.
fn nested(sql_type: &Sql, depth: usize) -> Result<DataType> {
    size::check_type_depth(depth)?;
    let to_arrow = |member: &Sql| nested(member, depth + 1);
    Ok(match sql_type {
        Sql::Boolean | Sql::Bool => DataType::Boolean,
        Sql::TinyInt(_) => DataType::Int8,
        Sql::SmallInt(_) | Sql::Int2(_) | Sql::Int16 => DataType::Int16,
        Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) | Sql::Int32 | Sql::Signed => DataType::Int32,
        Sql::BigInt(_) | Sql::Int8(_) | Sql::Int64 => DataType::Int64,
        Sql::HugeInt | Sql::Int128 => HUGEINT,
        Sql::UTinyInt | Sql::UInt8 => DataType::UInt8,
        Sql::USmallInt | Sql::UInt16 => DataType::UInt16,
        Sql::UInt32 => DataType::UInt32,
        Sql::UBigInt | Sql::UInt64 => DataType::UInt64,
        Sql::Float(ExactNumberInfo::Precision(25..)) => DataType::Float64,
        Sql::Float(_) | Sql::Real | Sql::Float4 | Sql::Float32 => DataType::Float32,
        Sql::Double(_) | Sql::DoublePrecision | Sql::Float8 | Sql::Float64 => DataType::Float64,
        Sql::Decimal(digits) | Sql::Numeric(digits) | Sql::Dec(digits) => decimal(digits)?,
        Sql::Varchar(_)
        | Sql::Nvarchar(_)
        | Sql::Char(_)
        | Sql::Character(_)
        | Sql::CharacterVarying(_)
        | Sql::Text
        | Sql::CharVarying(_)
        | Sql::Uuid
        | Sql::String(_) => TEXT,
        Sql::JSON => JSON,
        Sql::Blob(_) | Sql::Bytea | Sql::Binary(_) | Sql::Varbinary(_) | Sql::Bytes(_) => {
            DataType::Binary
        }
        Sql::Date => DataType::Date32,
        Sql::Time(None, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => TIME,
        Sql::Timestamp(_, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => {
            timestamp(TimeUnit::Microsecond, true)
        }
        Sql::Timestamp(digits, _) | Sql::Datetime(digits) => match digits {
            Some(0) => timestamp(TimeUnit::Second, false),
            Some(1..=3) => timestamp(TimeUnit::Millisecond, false),
            None | Some(4..=6) => TIMESTAMP,
            Some(_) => timestamp(TimeUnit::Nanosecond, false),
        },
        Sql::Interval {
            fields: None,
            precision: None,
        } => INTERVAL,
        Sql::Array(
            ArrayElemTypeDef::SquareBracket(item, _) | ArrayElemTypeDef::AngleBracket(item),
        ) => DataType::new_list(to_arrow(item)?, true),
        Sql::Struct(fields, _) => {
            let fields = fields.iter().map(|field| {
                let name = field.field_name.as_ref().map_or("", |name| &name.value);
                Ok(Field::new(name, to_arrow(&field.field_type)?, true))
            });
            DataType::Struct(fields.collect::<Result<_>>()?)
        }
        Sql::Map(key, value) => record::map_type(&to_arrow(key)?, &to_arrow(value)?),
        Sql::Custom(name, digits)
            if !digits.is_empty() && name.to_string().eq_ignore_ascii_case("number") =>
        {
            let decimal = format!("decimal({})", digits.join(","));
            to_arrow(&parse::data_type(&decimal)?)?
        }
        other => match other.to_string().to_lowercase().as_str() {
            "logical" => DataType::Boolean,
            "int1" => DataType::Int8,
            "short" => DataType::Int16,
            "integral" => DataType::Int32,
            "long" | "oid" => DataType::Int64,
            "number" => HUGEINT,
            "bpchar" | "guid" => TEXT,
            "timestamp_ltz" | "timestamp_tz" => timestamp(TimeUnit::Microsecond, true),
            "uinteger" => DataType::UInt32,
            "timestamp_s" => timestamp(TimeUnit::Second, false),
            "timestamp_ms" => timestamp(TimeUnit::Millisecond, false),
            "timestamp_us" | "timestamp_ntz" => TIMESTAMP,
            "timestamp_ns" => timestamp(TimeUnit::Nanosecond, false),
            text if text.starts_with("enum") => {
                return unsupported_err!("the type ENUM is not supported; use VARCHAR");
            }
            _ => return unsupported_err!("the type {other} is not supported"),
        },
    })
}

fn decimal(digits: &ExactNumberInfo) -> Result<DataType> {
    let (precision, scale) = match *digits {
        ExactNumberInfo::None => (18, 3),
        ExactNumberInfo::Precision(precision) => (precision, 0),
        ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
    };
    if !(1..=38).contains(&precision) || !(0..=precision as i64).contains(&scale) {
        return plan_err!("DECIMAL{digits} needs 1 to 38 digits, and a scale no greater than that");
    }
    Ok(DataType::Decimal128(precision as u8, scale as i8))
}
