//! DuckDB's type names as Arrow types.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef, IntervalUnit, TimeUnit};
use datafusion::common::datatype::DataTypeExt;
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::planner::TypePlanner;
use datafusion::sql::sqlparser::ast::{
    ArrayElemTypeDef, DataType as Sql, ExactNumberInfo, TimezoneInfo,
};

pub(super) const UTC: &str = "UTC";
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

#[derive(Debug)]
pub(super) struct Types;

impl TypePlanner for Types {
    fn plan_type_field(&self, sql_type: &Sql) -> Result<Option<FieldRef>> {
        Ok(Some(to_arrow(sql_type)?.into_nullable_field_ref()))
    }
}

pub(super) fn to_arrow(sql_type: &Sql) -> Result<DataType> {
    Ok(match sql_type {
        Sql::Boolean | Sql::Bool => DataType::Boolean,
        Sql::TinyInt(_) => DataType::Int8,
        Sql::SmallInt(_) | Sql::Int2(_) | Sql::Int16 => DataType::Int16,
        Sql::Int(_) | Sql::Integer(_) | Sql::Int4(_) | Sql::Int32 | Sql::Signed => DataType::Int32,
        Sql::BigInt(_) | Sql::Int8(_) | Sql::Int64 => DataType::Int64,
        Sql::HugeInt | Sql::Int128 => DataType::Decimal128(38, 0),
        Sql::UTinyInt | Sql::UInt8 => DataType::UInt8,
        Sql::USmallInt | Sql::UInt16 => DataType::UInt16,
        Sql::UInt32 => DataType::UInt32,
        Sql::UBigInt | Sql::UInt64 => DataType::UInt64,
        Sql::Float(ExactNumberInfo::Precision(25..)) => DataType::Float64,
        Sql::Float(_) | Sql::Real | Sql::Float4 => DataType::Float32,
        Sql::Double(_) | Sql::DoublePrecision | Sql::Float8 => DataType::Float64,
        Sql::Decimal(digits) | Sql::Numeric(digits) | Sql::Dec(digits) => decimal(digits)?,
        Sql::Varchar(_)
        | Sql::Nvarchar(_)
        | Sql::Char(_)
        | Sql::Character(_)
        | Sql::CharacterVarying(_)
        | Sql::Text
        | Sql::String(_) => DataType::Utf8View,
        Sql::Blob(_) | Sql::Bytea | Sql::Binary(_) | Sql::Varbinary(_) => DataType::Binary,
        Sql::Date => DataType::Date32,
        Sql::Time(None, TimezoneInfo::None | TimezoneInfo::WithoutTimeZone) => {
            DataType::Time64(TimeUnit::Microsecond)
        }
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
        Sql::Array(ArrayElemTypeDef::SquareBracket(item, _)) => {
            DataType::new_list(to_arrow(item)?, true)
        }
        Sql::Struct(fields, _) => {
            let fields = fields.iter().map(|field| {
                let name = field.field_name.as_ref().map_or("", |name| &name.value);
                Ok(Arc::new(Field::new(
                    name,
                    to_arrow(&field.field_type)?,
                    true,
                )))
            });
            DataType::Struct(fields.collect::<Result<_>>()?)
        }
        other => match other.to_string().to_lowercase().as_str() {
            "long" => DataType::Int64,
            "uinteger" => DataType::UInt32,
            "timestamp_s" => timestamp(TimeUnit::Second, false),
            "timestamp_ms" => timestamp(TimeUnit::Millisecond, false),
            "timestamp_us" => TIMESTAMP,
            "timestamp_ns" => timestamp(TimeUnit::Nanosecond, false),
            _ => return plan_err!("the type {other} is not supported"),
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
