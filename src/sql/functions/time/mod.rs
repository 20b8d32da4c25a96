//! Dates, times and intervals. They are computed in microseconds and in UTC.

mod arithmetic;
pub mod civil;
mod distance;
mod fast_path;
mod foreign;
pub mod interval;
mod make;
mod operand;
mod part;
mod strftime;
mod strptime;
mod truncate;
mod unit;
pub mod zone;

use datafusion::arrow::datatypes::DataType::{self, Date32};
use datafusion::arrow::datatypes::TimeUnit;

use super::Expand;
use super::convert::OnFailure::{Error, Null};
use crate::sql::types::{TIME, TIMESTAMP};
pub use arithmetic::{moved, negate, operator};
pub use civil::MICROS_PER_DAY;
use operand::micros;
pub use part::is_finite;
pub(crate) use strptime::{TimeDialect, TimeFormat};
pub(crate) use unit::Unit;

const NANOS: DataType = DataType::Timestamp(TimeUnit::Nanosecond, None);

pub(super) const MACROS: &[(&str, Expand)] = by_name! {
    "__interval" => interval::literal,
    "age" => distance::age,
    "ago" => make::ago,
    "century" => |args| part::named(Unit::Century, args),
    "current_date" | "today" => |args| make::current(Date32, args),
    "current_localtime" | "localtime" => |args| make::current(TIME, args),
    "current_localtimestamp" | "localtimestamp" => make::local_now,
    "current_time" | "get_current_time" => make::current_time,
    "current_timestamp" | "get_current_timestamp" | "now" | "transaction_timestamp" => make::now,
    "date" => foreign::date,
    "date_add" => arithmetic::date_add,
    "date_diff" | "datediff" => distance::date_diff,
    "date_part" | "datepart" => part::date_part,
    "date_sub" | "datesub" => distance::date_sub,
    "date_trunc" | "datetrunc" => truncate::date_trunc,
    "day" | "dayofmonth" => |args| part::named(Unit::Day, args),
    "dayname" => part::dayname,
    "dayofweek" | "weekday" => |args| part::named(Unit::DayOfWeek, args),
    "dayofyear" => |args| part::named(Unit::DayOfYear, args),
    "days_in_month" => part::days_in_month,
    "decade" => |args| part::named(Unit::Decade, args),
    "epoch" => |args| part::named(Unit::Epoch, args),
    "epoch_ms" => part::epoch_ms,
    "epoch_ns" => |args| part::to_epoch("epoch_ns", 1, args),
    "epoch_us" => |args| part::to_epoch("epoch_us", 1000, args),
    "era" => |args| part::named(Unit::Era, args),
    "hour" => |args| part::named(Unit::Hour, args),
    "isodow" => |args| part::named(Unit::IsoDayOfWeek, args),
    "isoyear" => |args| part::named(Unit::IsoYear, args),
    "julian" => |args| part::named(Unit::Julian, args),
    "last_day" => part::last_day,
    "make_date" => make::date,
    "make_time" => make::time,
    "make_timestamp" => make::timestamp,
    "make_timestamp_ms" => |args| part::from_epoch(args, 1000, TIMESTAMP),
    "make_timestamp_ns" => |args| part::from_epoch(args, 1, NANOS),
    "make_timestamptz" => make::timestamptz,
    "microsecond" => |args| part::named(Unit::Microsecond, args),
    "millennium" => |args| part::named(Unit::Millennium, args),
    "millisecond" => |args| part::named(Unit::Millisecond, args),
    "minute" => |args| part::named(Unit::Minute, args),
    "month" => |args| part::named(Unit::Month, args),
    "monthname" => part::monthname,
    "nanosecond" => part::nanosecond,
    "normalized_interval" => interval::normalized,
    "quarter" => |args| part::named(Unit::Quarter, args),
    "second" => |args| part::named(Unit::Second, args),
    "strftime" => strftime::strftime,
    "strptime" => |args| strptime::strptime(args, Error),
    "time_bucket" => truncate::time_bucket,
    "timezone" => zone::timezone,
    "timezone_hour" | "timezone_minute" => |args| part::named(Unit::Offset, args),
    "to_centuries" => |args| interval::to(Unit::Century, args),
    "to_days" => |args| interval::to(Unit::Day, args),
    "to_decades" => |args| interval::to(Unit::Decade, args),
    "to_hours" => |args| interval::to(Unit::Hour, args),
    "to_microseconds" => |args| interval::to(Unit::Microsecond, args),
    "to_millennia" => |args| interval::to(Unit::Millennium, args),
    "to_milliseconds" => |args| interval::to(Unit::Millisecond, args),
    "to_minutes" => |args| interval::to(Unit::Minute, args),
    "to_months" => |args| interval::to(Unit::Month, args),
    "to_quarters" => |args| interval::to(Unit::Quarter, args),
    "to_seconds" => |args| interval::to(Unit::Second, args),
    "to_timestamp" => foreign::to_timestamp,
    "to_weeks" => |args| interval::to(Unit::Week, args),
    "to_years" => |args| interval::to(Unit::Year, args),
    "try_strptime" => |args| strptime::strptime(args, Null),
    "week" | "weekofyear" => |args| part::named(Unit::Week, args),
    "year" => |args| part::named(Unit::Year, args),
    "yearweek" => |args| part::named(Unit::YearWeek, args),
    // Snowflake's and BigQuery's.
    "add_months" => foreign::add_months,
    "convert_timezone" => foreign::convert_timezone,
    "current_datetime" | "sysdate" => make::local_now,
    "date_from_parts" => make::date,
    "dateadd" | "timeadd" | "timestampadd" => foreign::dateadd,
    "datetime_add" | "timestamp_add" => arithmetic::date_add,
    "datetime_diff" => foreign::datetime_diff,
    "datetime_sub" | "timestamp_sub" => arithmetic::date_subtract,
    "datetime_trunc" | "timestamp_trunc" => foreign::timestamp_trunc,
    "dayofweekiso" => |args| part::named(Unit::IsoDayOfWeek, args),
    "format_date" | "format_datetime" | "format_timestamp" => foreign::format,
    "getdate" => make::now,
    "parse_date" => |args| foreign::parse(Date32, args),
    "parse_datetime" => |args| foreign::parse(TIMESTAMP, args),
    "parse_timestamp" => |args| foreign::parse(micros(true), args),
    "time_from_parts" => make::time,
    "timediff" | "timestampdiff" => distance::date_diff,
    "timestamp_diff" => foreign::timestamp_diff,
    "timestamp_from_parts" => make::timestamp,
    "timestamp_micros" => |args| part::from_epoch(args, 1, micros(true)),
    "timestamp_millis" => |args| part::from_epoch(args, 1000, micros(true)),
    "timestamp_seconds" => |args| part::from_epoch(args, 1_000_000, micros(true)),
    "to_char" | "to_varchar" => foreign::to_char,
    "to_date" => |args| foreign::to(Date32, Error, args),
    "to_timestamp_ntz" => |args| foreign::to(TIMESTAMP, Error, args),
    "to_timestamp_tz" => |args| foreign::to(micros(true), Error, args),
    "try_to_date" => |args| foreign::to(Date32, Null, args),
    "try_to_timestamp" | "try_to_timestamp_ntz" => |args| foreign::to(TIMESTAMP, Null, args),
    "unix_date" => |args| foreign::unix("unix_date", MICROS_PER_DAY, args),
    "unix_micros" => |args| foreign::unix("unix_micros", 1, args),
    "unix_millis" => |args| foreign::unix("unix_millis", 1000, args),
    "unix_seconds" => |args| foreign::unix("unix_seconds", 1_000_000, args),
    "weekiso" => |args| part::named(Unit::Week, args),
};

/// The position of the argument of `function` that may be a unit without quotes.
pub fn unit_argument(function: &str) -> Option<usize> {
    match function {
        "date_diff" | "date_part" | "date_trunc" | "dateadd" | "datediff" | "datepart"
        | "timeadd" | "timediff" | "timestampadd" | "timestampdiff" => Some(0),
        "datetime_trunc" | "last_day" | "timestamp_trunc" => Some(1),
        "datetime_diff" | "timestamp_diff" => Some(2),
        _ => None,
    }
}

pub fn is_unit(word: &str) -> bool {
    Unit::parse(word).is_ok()
}
