//! Converts Arrow arrays to the Python values that dbt's result tables hold.

use bigdecimal::BigDecimal;
use chrono::TimeDelta;
use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{
    DataType, IntervalMonthDayNanoType, IntervalUnit, TimeUnit, TimestampMicrosecondType,
};
use datafusion::arrow::error::ArrowError;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};

use crate::dbt::template::python::datetime::{Delta, Moment};
use crate::dbt::template::python::json::Dump;
use crate::dbt::template::python::{EvalError, Object, Result, Value, number};
use crate::delta::show_value;
use crate::sql;

/// A column's values, and the name of agate's type for them. As in dbt, a float becomes a decimal,
/// an interval becomes text, and a list or struct becomes JSON text.
pub(super) fn column(array: &dyn Array) -> Result<(Vec<Value>, &'static str)> {
    let values = values(array).map_err(|error| EvalError::error(error.to_string()))?;
    let cell = |value: Value| match &value {
        Value::Float(float) => {
            Ok((number::float_text(*float).parse::<BigDecimal>()).map_or(value, Value::from))
        }
        Value::List(_) | Value::Dict(_) => {
            let dump = Dump {
                sort_keys: false,
                indent: None,
            };
            dump.text(&Value::from(&value.to_json()?)).map(Value::from)
        }
        _ => Ok(value),
    };
    let kind = match array.data_type() {
        DataType::Boolean => "Boolean",
        DataType::Date32 | DataType::Date64 => "Date",
        DataType::Timestamp(..) => "DateTime",
        other if other.is_integer() => "Integer",
        other if other.is_numeric() => "Number",
        _ => "Text",
    };
    Ok((values.into_iter().map(cell).collect::<Result<_>>()?, kind))
}

fn values(array: &dyn Array) -> std::result::Result<Vec<Value>, ArrowError> {
    let options = FormatOptions::default();
    let each = |value: &dyn Fn(usize) -> std::result::Result<Value, ArrowError>| {
        let nulls = array.logical_nulls();
        let is_null = |row| nulls.as_ref().is_some_and(|nulls| nulls.is_null(row));
        (0..array.len())
            .map(|row| {
                if is_null(row) {
                    Ok(Value::None)
                } else {
                    value(row)
                }
            })
            .collect()
    };
    let read = |parse: fn(&str) -> Option<Value>| {
        let printable = sql::printable(&array.slice(0, array.len()))?;
        let formatter = ArrayFormatter::try_new(&printable, &options)?;
        each(&|row| {
            let text = formatter.value(row).try_to_string()?;
            Ok(parse(&text).unwrap_or_else(|| text.into()))
        })
    };
    match array.data_type() {
        DataType::Boolean => each(&|row| Ok(array.as_boolean().value(row).into())),
        DataType::Dictionary(_, plain) => values(&cast(array, plain)?),
        DataType::Float16 | DataType::Float32 => values(&cast(array, &DataType::Float64)?),
        DataType::Float64 => read(|text| text.parse().ok().map(Value::Float)),
        // A sum of integers is a decimal with scale 0 here, but an integer in Python.
        other if other.is_numeric() => read(|text| {
            (text.parse().ok().map(Value::Int))
                .or_else(|| text.parse::<BigDecimal>().ok().map(Value::from))
        }),
        DataType::Date32 => read(|text| Some(Value::object(Moment::date(text.parse().ok()?)))),
        DataType::Timestamp(_, zone) => {
            let micros = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
            let micros = sql::convert(&array.slice(0, array.len()), &micros)?;
            let micros = micros.as_primitive::<TimestampMicrosecondType>();
            each(&|row| match micros.value_as_datetime(row) {
                Some(time) if zone.is_some() => Ok(Value::object(Moment::from(time.and_utc()))),
                Some(time) => Ok(Value::object(Moment::from(time))),
                None => Ok(show_value(array, row).into()),
            })
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => each(&|row| {
            let parts = array.as_primitive::<IntervalMonthDayNanoType>().value(row);
            let days = TimeDelta::try_days(i64::from(parts.months) * 30 + i64::from(parts.days));
            let whole =
                days.and_then(|it| it.checked_add(&TimeDelta::nanoseconds(parts.nanoseconds)));
            Ok(whole.map(|it| Delta(it).text()).into())
        }),
        DataType::List(_) => {
            each(&|row| values(&array.as_list::<i32>().value(row)).map(Value::from))
        }
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
            values(&cast(array, &DataType::List(item.clone()))?)
        }
        DataType::Struct(fields) => {
            let columns = array.as_struct().columns().iter().map(|it| values(it));
            let columns = columns.collect::<std::result::Result<Vec<_>, _>>()?;
            each(&|row| {
                let members = fields.iter().zip(&columns);
                Ok(Value::dict(members.map(|(field, it)| {
                    (field.name().as_str(), it.get(row).cloned().into())
                })))
            })
        }
        _ => read(|_| None),
    }
}
